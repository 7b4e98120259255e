//! Rewrites a graph so that values are made where they are read, and not passed through memory.
//!
//! A kernel keeps a value in a register only if it reads each element where it makes it. So a view of a map becomes a
//! map of views, and a view of a `concat` becomes a view of its part. An op that reads several parts is cut into pieces,
//! each of which reads one. Every element still comes from the same ops on the same numbers, so no bit changes.
//!
//! The result is an ordinary graph, which is planned, cached and fitted to sizes as any other.

mod anchors;
mod cones;
mod emit;
mod kinds;
mod path;
mod pieces;
mod requests;

use latens_ir::cost::{Nanos, Properties};
use latens_ir::layout::numel;

pub use self::anchors::Anchors;
use self::kinds::Kind;
use self::requests::Analysis;
pub use self::requests::can_cut;
use crate::graph::{Arg, Graph, ValueId};

/// About what it takes to rewrite an op. A window whose sizes change pays this every time.
const TIME_FOR_OP: Nanos = 2500.0;
/// What reading an assembly saves counts this many times. Stencils and integrators do that, and their loops find their
/// rewrites in the cache. The mere transposes of a model, whose batches differ in length, must pay at once.
const ASSEMBLY_WEIGHT: f64 = 5.0;

/// How a back end adds up a row of a few elements, before it adds the identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FoldOrder {
    /// From the first to the last. A dot product does not round its products.
    Sequential,
    /// The upper half is added to the lower, until one is left. A dot product rounds each product.
    Halves,
}

/// The op of the old graph that an op of the new one comes from.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// Its value.
    pub value: ValueId,
    /// Whether the new op has that very value, and not just some of its elements.
    pub is_whole: bool,
}

/// A graph that computes all that can be seen of another.
#[derive(Debug)]
pub struct Rewrite {
    /// It has the scalars of the graph that it was made from.
    pub graph: Graph,
    /// That of each of its values. They are in the order of the old graph.
    pub origins: Vec<Origin>,
    /// Those of the graph that it was made from.
    anchors: Anchors,
}

impl Rewrite {
    /// Rewrites a graph with the structure, the sizes and the [relative offsets](Anchors::relative_offsets) of the one
    /// that this was made from. `anchors` are its own.
    pub fn apply(&self, graph: &mut Graph, anchors: &Anchors) {
        graph.take_ops_of(&self.graph, |read| {
            let Origin { value, is_whole } = self.origins[read.index()];
            if is_whole { anchors.moved(&self.anchors, value) } else { 0 }
        });
    }

    /// About the host memory that it takes.
    pub fn host_bytes(&self) -> usize {
        let graph = &self.graph;
        let lists = size_of_val(graph.offsets()) + size_of_val(&self.origins[..]) + self.anchors.host_bytes();
        graph.structure().host_bytes() + graph.sizes().host_bytes() + lists
    }
}

/// The better graph, if there is one.
pub fn rewrite(graph: &Graph, device: &Properties, order: FoldOrder) -> Option<Rewrite> {
    let analysis = Analysis::of(graph, device);
    analysis.changes_anything().then(|| emit::emit(graph, &analysis, device, order))
}

/// A quick look at whether [`rewrite`] could save the device more time than it takes.
pub fn is_worth_rewriting(graph: &Graph, device: &Properties) -> bool {
    let mut saved = 0.0;
    for value in graph.values().filter(|&value| kinds::may_request(graph, value)) {
        for &arg in kinds::requested_args(graph, value) {
            let Some(read) = arg.value().filter(|&read| kinds::is_private(graph, read)) else { continue };
            let kind = kinds::local_kind(graph, read);
            let launches = match kind {
                Kind::Assembly => kinds::assembly_len(graph, read).unwrap_or(0),
                Kind::Map => usize::from(matches!(arg, Arg::View(..)) && is_moved(graph, arg, read)),
                Kind::ShortSum => 1,
                Kind::Reduction | Kind::Opaque => 0,
            };
            if launches > 0 {
                let bytes = numel(graph.arg_shape(arg)).min(numel(graph.shape(read))) * graph.op(read).dtype.size();
                let weight = if kind == Kind::Assembly { ASSEMBLY_WEIGHT } else { 1.0 };
                saved += weight * (launches as f64 * device.launch + device.time_to_move(2 * bytes));
            }
        }
    }
    saved > graph.len() as f64 * TIME_FOR_OP
}

/// Whether `arg` reads elements of `read` at other places than their own, and none of them twice.
fn is_moved(graph: &Graph, arg: Arg, read: ValueId) -> bool {
    let view = graph.layout(arg);
    !view.repeats() && !path::is_whole(&view, graph.shape(read))
}
