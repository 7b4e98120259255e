//! What a tensor would be recomputed from, and at what cost. Each count stops once it is past `enough`.

use std::sync::Arc;

use foldhash::HashSet;
use smallvec::SmallVec;

use super::orphans::dependents;
use crate::node::Node;

/// The most evicted neighbours that are counted for one candidate, in each direction.
const NEIGHBOURS: usize = 512;
/// The most unseen results that are followed from one wanted tensor to the next.
const INTERMEDIATES: usize = 12;
/// What any op costs beside its elements: about one launch.
const OP_OVERHEAD: u64 = 4096;

/// The work of a node's own recipe.
fn cost(node: &Node) -> u64 {
    node.state.lock().recipe().map_or(0, |recipe| recipe.work.saturating_add(OP_OVERHEAD))
}

/// The work to recompute a node: its recipe, and those of the missing ancestors that `counts`.
pub fn rebuild_cost(node: &Arc<Node>, enough: u64, counts: impl Fn(&Node) -> bool) -> u64 {
    let (mut total, mut seen, mut stack) = (cost(node), HashSet::default(), vec![node.clone()]);
    while let Some(node) = stack.pop().filter(|_| total <= enough && seen.len() < NEIGHBOURS) {
        let is_missing = |input: &Arc<Node>| !input.is_resident() && counts(input) && seen.insert(Arc::as_ptr(input));
        for input in inputs(&node).into_iter().filter(is_missing) {
            total = total.saturating_add(cost(&input));
            stack.push(input);
        }
    }
    total
}

/// The nearest ancestors of a node that are in memory.
pub fn sources(node: &Arc<Node>) -> Vec<Arc<Node>> {
    let (mut sources, mut seen, mut stack) = (Vec::new(), HashSet::default(), vec![node.clone()]);
    while let Some(node) = stack.pop().filter(|_| seen.len() < NEIGHBOURS) {
        for input in inputs(&node).into_iter().filter(|input| seen.insert(Arc::as_ptr(input))) {
            if input.is_resident() { sources.push(input) } else { stack.push(input) }
        }
    }
    sources
}

fn inputs(node: &Node) -> SmallVec<[Arc<Node>; 3]> {
    node.state.lock().recipe().iter().flat_map(|recipe| recipe.inputs()).cloned().collect()
}

/// The work to recompute the missing tensors that somebody wants and that come from this node.
pub fn dependents_cost(node: &Arc<Node>, enough: u64) -> u64 {
    let (mut total, mut seen, mut stack) = (0_u64, HashSet::default(), vec![(node.clone(), 0_u64, 0)]);
    while let Some((node, on_the_way, intermediates)) =
        stack.pop().filter(|_| total <= enough && seen.len() < NEIGHBOURS)
    {
        for next in dependents(&node).into_iter().filter(|next| !next.is_resident() && seen.insert(Arc::as_ptr(next))) {
            let (work, uses) = (on_the_way.saturating_add(cost(&next)), next.uses());
            // A frame also holds what it has yet to compute, which has never been used.
            if uses.has_handles() || (uses.holds() > 0 && next.state.lock().history().last_use > 0) {
                total = total.saturating_add(work);
                stack.push((next, 0, 0));
            } else if intermediates < INTERMEDIATES {
                stack.push((next, work, intermediates + 1));
            }
        }
    }
    total
}
