//! What a tensor would be recomputed from, and how long that would take. Each sum stops once it is past `enough`.

use std::sync::Arc;

use foldhash::HashSet;
use latens_ir::cost::Nanos;

use crate::graph::Node;

/// The most evicted neighbours that are counted for one candidate, in each direction.
const NEIGHBOURS: usize = 512;
/// The most unseen results that are followed from one wanted tensor to the next.
const INTERMEDIATES: usize = 12;

fn own_time(node: &Node) -> Nanos {
    node.state.lock().recipe().map_or(0.0, |recipe| recipe.op.time)
}

/// What it takes to recompute a node.
pub struct Rebuild {
    pub time: Nanos,
    /// Whether it has more missing ancestors than are counted, so that nothing bounds the time.
    pub is_remote: bool,
}

/// Counts the node's recipe, and those of the missing ancestors that `counts`.
pub fn rebuild(node: &Arc<Node>, enough: Nanos, counts: impl Fn(&Node) -> bool) -> Rebuild {
    let mut total = own_time(node);
    let mut seen = HashSet::default();
    let mut stack = vec![node.clone()];
    while let Some(node) = stack.pop().filter(|_| total <= enough && seen.len() < NEIGHBOURS) {
        for input in node.recipe_inputs() {
            if !input.is_resident() && counts(&input) && seen.insert(Arc::as_ptr(&input)) {
                total += own_time(&input);
                stack.push(input);
            }
        }
    }
    Rebuild { time: total, is_remote: seen.len() >= NEIGHBOURS }
}

/// The nearest ancestors of a node that are in memory.
pub fn sources(node: &Arc<Node>) -> Vec<Arc<Node>> {
    let mut sources = Vec::new();
    let mut seen = HashSet::default();
    let mut stack = vec![node.clone()];
    while let Some(node) = stack.pop().filter(|_| seen.len() < NEIGHBOURS) {
        for input in node.recipe_inputs().into_iter().filter(|input| seen.insert(Arc::as_ptr(input))) {
            if input.is_resident() { sources.push(input) } else { stack.push(input) }
        }
    }
    sources
}

/// The time to recompute the missing tensors that somebody wants and that come from this node.
pub fn dependents_time(node: &Arc<Node>, enough: Nanos) -> Nanos {
    /// A node, and the unseen results between it and the last wanted one: their time and their number.
    struct Path(Arc<Node>, Nanos, usize);
    let mut total = 0.0;
    let mut seen = HashSet::default();
    let mut stack = vec![Path(node.clone(), 0.0, 0)];
    while let Some(Path(node, on_the_way, unseen)) = stack.pop().filter(|_| total <= enough && seen.len() < NEIGHBOURS)
    {
        for next in node.dependents().into_iter().filter(|next| !next.is_resident() && seen.insert(Arc::as_ptr(next))) {
            let time = on_the_way + own_time(&next);
            let uses = next.uses();
            // A frame also holds what it has yet to compute, which has never been written.
            if uses.has_handles() || (uses.holds() > 0 && next.state.lock().was_written()) {
                total += time;
                stack.push(Path(next, 0.0, 0));
            } else if unseen < INTERMEDIATES {
                stack.push(Path(next, time, unseen + 1));
            }
        }
    }
    total
}
