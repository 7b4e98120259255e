//! Tensors that a chain of `UpdateSlice`s puts together in `Empty` memory, as `concat` and `stack` do.
//!
//! Their regions do not overlap, so the updates can run in any order, and in one launch.

use latens_ir::Primitive;
use latens_ir::layout::numel;

use crate::graph::{Demand, Graph, OpKind, ValueId};

/// The base of `value`, if that is an update.
#[inline]
pub fn base_of(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let is_update = matches!(graph.op(value).kind, OpKind::Primitive(Primitive::UpdateSlice));
    is_update.then(|| graph.args(value)[0].value()).flatten()
}

/// The number of elements that an update writes.
pub fn region_len(graph: &Graph, update: ValueId) -> usize {
    numel(graph.arg_shape(graph.args(update)[0]))
}

/// Whether `update` and those before it start from `Empty` memory, and write no more elements than it has.
pub fn writes_once(graph: &Graph, update: ValueId) -> bool {
    let (mut first, mut written) = (update, 0);
    while let Some(base) = base_of(graph, first) {
        written += region_len(graph, first);
        first = base;
    }
    graph.is(first, Primitive::Empty) && written <= numel(graph.shape(update))
}

/// Whether each value is a *link*: an update that only the next one sees, and whose launch that one may share.
pub fn links(graph: &Graph) -> Vec<bool> {
    let readers = graph.count_readers();
    let is_private = |value: ValueId| readers[value.index()] == 1 && graph.op(value).demand == Demand::Unseen;
    // For `Empty` memory and each update that fills it, the elements that are still to be written.
    let mut room = vec![None; graph.len()];
    let mut is_link = vec![false; graph.len()];
    for value in graph.values() {
        if graph.is(value, Primitive::Empty) {
            room[value.index()] = Some(numel(graph.shape(value)));
        }
        let Some(base) = base_of(graph, value).filter(|&base| is_private(base)) else { continue };
        let len = region_len(graph, value);
        room[value.index()] = room[base.index()].and_then(|room: usize| room.checked_sub(len));
        is_link[base.index()] =
            room[value.index()].is_some() && len > 0 && base_of(graph, base).is_some() && region_len(graph, base) > 0;
    }
    is_link
}
