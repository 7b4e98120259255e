//! What it costs to make a map again. Its *cone* is it and the maps behind it that would share its kernel.

use latens_ir::cost::{Cost, Properties};
use latens_ir::layout::numel;
use smallvec::SmallVec;

use super::kinds::{Kind, folded_axes, is_private, unrolled_terms, walked_shape};
use super::path::is_whole;
use super::pieces::Request;
use crate::assembly::base_of;
use crate::domain::Domain;
use crate::graph::{Graph, OpKind, ValueId};
use crate::rematerialise::price;
use crate::update;

/// What is loaded again comes from a cache, which is this many times as quick as memory.
pub const CACHE_SPEEDUP: f64 = 8.0;
/// One more shift of a stencil adds about this many loads of each operand. The others are there already.
const NEW_LOADS: f64 = 2.0;
/// A strided load wastes the rest of a sector, which has about this many elements.
const SECTOR: usize = 8;
/// The price of a cone that is never worth making twice.
const PROHIBITIVE: f64 = 1e6;
/// A cone with more leaves would not fit in a kernel twice.
const MAX_LEAVES: usize = 12;

#[derive(Clone, Default)]
pub struct Cone {
    /// The time of each element, in exact ops.
    ops: f64,
    /// The values that it loads.
    leaves: SmallVec<[ValueId; 4]>,
    /// The operands that are in it too.
    inner: SmallVec<[ValueId; 3]>,
    /// Whether it reads what an update is to overwrite.
    is_overwritten: bool,
    /// The most elements of a reduction behind it whose kernel keeps its rows.
    reduced: usize,
    /// Whether it reads an assembly. Each further shift of it would then cut its readers into more pieces.
    is_cut: bool,
}

/// That of each map and short sum.
pub fn cones(graph: &Graph, kinds: &[Kind], device: &Properties) -> Vec<Cone> {
    let mut is_overwritten = vec![false; graph.len()];
    for value in graph.values().filter(|value| kinds[value.index()] == Kind::Opaque) {
        if let Some(base) = base_of(graph, value).filter(|_| !update::is_large(graph, value)) {
            is_overwritten[base.index()] = true;
        }
    }
    let readers = graph.count_readers();
    let mut cones = vec![Cone::default(); graph.len()];
    for value in graph.values() {
        let ops = match kinds[value.index()] {
            Kind::Map => price(graph, value),
            Kind::ShortSum => unrolled_terms(graph, value).len(),
            _ => continue,
        };
        let mut cone = Cone { ops: ops as f64, ..Cone::default() };
        for (at, &arg) in graph.args(value).iter().enumerate() {
            let Some(read) = arg.value().filter(|_| !graph.args(value)[..at].contains(&arg)) else { continue };
            let is_in_place = || is_whole(&graph.layout(arg), graph.shape(read));
            let is_as_large = numel(graph.shape(read)) >= numel(graph.shape(value));
            let is_made = graph.op(read).kind != OpKind::Input;
            cone.is_overwritten |= is_overwritten[read.index()];
            if kinds[read.index()] == Kind::Reduction && can_keep_rows(graph, read, device) {
                cone.reduced = cone.reduced.max(numel(walked_shape(graph, read)));
            }
            match kinds[read.index()] {
                Kind::Map | Kind::ShortSum if is_private(graph, read) && is_as_large && is_in_place() => {
                    cone.inner.push(read);
                    cone.add(&cones[read.index()], readers[read.index()]);
                }
                Kind::Assembly if is_private(graph, read) => cone.is_cut = true,
                Kind::Opaque if is_made && graph.reads(read).next().is_none() => {}
                _ if is_as_large => cone.add_leaf(read),
                _ => {
                    cone.add_anchors(&cones[read.index()]);
                    cone.add_leaf(read);
                }
            }
        }
        cones[value.index()] = cone;
    }
    cones
}

fn can_keep_rows(graph: &Graph, reduction: ValueId, device: &Properties) -> bool {
    let folded = folded_axes(graph, reduction).expect("it is a reduction");
    Domain::reduction(graph.arg_shape(graph.args(reduction)[0]), folded).can_keep_rows(device.max_kept_row)
}

impl Cone {
    /// Whether an operand of its map is in it.
    pub fn has(&self, operand: ValueId) -> bool {
        self.inner.contains(&operand)
    }

    /// Whether its map, of `count` elements, should run where it was recorded: beside a reduction whose kernel it may
    /// share, or before an update that is to overwrite what it reads.
    pub fn is_anchored(&self, count: usize) -> bool {
        self.is_overwritten || self.reduced >= count
    }

    /// The `readers` of the other cone share its price, so that it counts once where they meet again.
    fn add(&mut self, other: &Cone, readers: usize) {
        self.ops = PROHIBITIVE.min(self.ops + other.ops / readers as f64);
        self.is_cut |= other.is_cut;
        self.add_anchors(other);
        other.leaves.iter().for_each(|&leaf| self.add_leaf(leaf));
    }

    fn add_anchors(&mut self, other: &Cone) {
        self.is_overwritten |= other.is_overwritten;
        self.reduced = self.reduced.max(other.reduced);
    }

    fn add_leaf(&mut self, leaf: ValueId) {
        if self.leaves.len() == MAX_LEAVES {
            self.ops = PROHIBITIVE;
        } else if !self.leaves.contains(&leaf) {
            self.leaves.push(leaf);
        }
    }

    /// Whether it is quicker to make `value` at each of the `distinct` views among its `requests` than to write it.
    pub fn is_worth_remaking(
        &self,
        (graph, value): (&Graph, ValueId),
        requests: &[Request],
        distinct: &[&Request],
        device: &Properties,
    ) -> bool {
        let count = numel(graph.shape(value)) as f64;
        let size = graph.op(value).dtype.size() as f64;
        let share = |&leaf: &ValueId| (graph.bytes(leaf) as f64 / count).min(graph.op(leaf).dtype.size() as f64);
        let leaf_bytes: f64 = self.leaves.iter().map(share).sum();
        let spacing = |request: &Request| request.view.runs().last().map_or(1, |run| run.1.unsigned_abs().min(SECTOR));
        let elements = |request: &&Request| request.view.numel() as f64;

        let extra = distinct.iter().map(elements).sum::<f64>() - count;
        let strided: f64 =
            distinct.iter().filter(|request| spacing(request) > 1).map(|&request| elements(&request)).sum();
        // The elements that come from memory. One kernel's requests share theirs.
        let mut fetched = 0.0;
        for (at, Request { root, .. }) in requests.iter().enumerate() {
            if requests[..at].iter().all(|earlier| earlier.root != *root) {
                let own = requests.iter().filter(|request| request.root == *root);
                fetched += count.min(own.map(|request| (request.view.numel() * spacing(request)) as f64).sum());
            }
        }
        let loads = extra * NEW_LOADS / CACHE_SPEEDUP + (fetched - count) + strided;
        let remade = Cost { bytes: loads * leaf_bytes, flops: extra * self.ops };
        let written = Cost { bytes: (count + fetched + strided) * size, flops: 0.0 };
        let is_free = !(self.is_anchored(numel(graph.shape(value))) || (self.is_cut && extra > 0.0));
        is_free && device.time(remade) < device.launch + device.time(written)
    }
}
