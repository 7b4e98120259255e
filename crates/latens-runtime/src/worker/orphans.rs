//! Keeps recipes from becoming a leak.
//!
//! An orphan is a tensor that cannot be recomputed and that only recipes keep alive. The nearest
//! dependents that are in memory forget their recipes, and those that are not are written first if
//! that frees more than it takes.

use std::sync::Arc;

use foldhash::HashSet;

use super::Worker;
use crate::node::Node;

/// Recipes are kept while their orphans are below this fraction of what they let be evicted.
const TOLERATED_SHARE: usize = 8;
/// How many recipes are followed to weigh their orphans.
const WEIGHED_RECIPES: usize = 256;

/// The nearest dependents of an orphan that anybody can still use.
#[derive(Default)]
struct Heirs {
    resident: Vec<Arc<Node>>,
    missing: Vec<Arc<Node>>,
}

impl Worker {
    /// Frees the orphans that are worth it. This may run recipes, so no frame may be under way.
    pub(super) fn free_orphans(&mut self) {
        // Recomputing holds an orphan for a while, after which it is listed again.
        let mut seen = HashSet::default();
        while let Some(orphan) = self.next_orphan() {
            if !seen.insert(Arc::as_ptr(&orphan)) {
                continue;
            }
            let Heirs { mut resident, missing } = heirs(&orphan);
            let needed: usize = missing.iter().map(|node| node.bytes()).sum();
            if !missing.is_empty() {
                if orphan_bytes(&missing).is_some_and(|bytes| bytes <= needed) {
                    continue;
                }
                for node in missing {
                    // If it does not fit, it keeps its recipe, and nothing is lost.
                    let _hold = crate::node::Hold::to(&node);
                    if self.make_resident(&node).is_ok() {
                        forget_recipe(&node);
                    }
                }
            } else if !is_worth_freeing(&resident) {
                continue;
            }
            resident.drain(..).for_each(|node| forget_recipe(&node));
        }
    }

    /// Frees the orphans that need nothing to be recomputed, when memory is short in mid-plan.
    /// Returns whether that freed any bytes.
    pub(super) fn forget_orphans(&mut self) -> bool {
        let (before, waiting) = (self.bytes_in_use(), std::mem::take(&mut *self.shared.orphans.lock()));
        let is_waiting = |orphan: &std::sync::Weak<Node>| {
            let Some(Heirs { resident, missing }) = orphan.upgrade().map(|orphan| heirs(&orphan)) else { return false };
            if missing.is_empty() && is_worth_freeing(&resident) {
                resident.iter().for_each(|node| forget_recipe(node));
            }
            !missing.is_empty()
        };
        let waiting: Vec<_> = waiting.into_iter().filter(is_waiting).collect();
        self.shared.orphans.lock().extend(waiting);
        self.bytes_in_use() < before
    }

    fn next_orphan(&self) -> Option<Arc<Node>> {
        std::iter::from_fn(|| self.shared.orphans.lock().pop()).find_map(|orphan| orphan.upgrade())
    }
}

fn is_worth_freeing(heirs: &[Arc<Node>]) -> bool {
    let evictable: usize = heirs.iter().map(|node| node.bytes()).sum();
    orphan_bytes(heirs).is_none_or(|bytes| bytes >= evictable / TOLERATED_SHARE)
}

fn forget_recipe(node: &Node) {
    let mut state = node.state.lock();
    let recipe = state.storage.is_some().then(|| state.take_recipe());
    drop((state, recipe));
}

/// The nodes whose recipes read `node`.
pub fn dependents(node: &Arc<Node>) -> Vec<Arc<Node>> {
    let listed = node.state.lock().history.as_ref().map(|history| history.dependents.clone());
    let reads = |dependent: &Arc<Node>| dependent.state.lock().recipe().is_some();
    listed.iter().flatten().filter_map(|dependent| dependent.upgrade()).filter(reads).collect()
}

fn heirs(orphan: &Arc<Node>) -> Heirs {
    let (mut heirs, mut seen, mut stack) = (Heirs::default(), HashSet::default(), dependents(orphan));
    while let Some(node) = stack.pop() {
        if !seen.insert(Arc::as_ptr(&node)) {
            continue;
        }
        if node.is_resident() {
            heirs.resident.push(node);
        } else if node.uses().is_abandoned() || node.state.lock().taint.failure().is_some() {
            stack.extend(dependents(&node));
        } else {
            heirs.missing.push(node);
        }
    }
    heirs
}

/// The bytes of the orphans behind `heirs`, or `None` if their history is too long to weigh.
fn orphan_bytes(heirs: &[Arc<Node>]) -> Option<usize> {
    let inputs =
        |node: &Arc<Node>| node.state.lock().recipe().map(|recipe| recipe.inputs().cloned().collect::<Vec<_>>());
    let (mut bytes, mut seen) = (0, HashSet::default());
    let mut stack: Vec<_> = heirs.iter().filter_map(inputs).flatten().collect();
    while let Some(node) = stack.pop() {
        if node.uses().is_abandoned() && node.known.is_none() && seen.insert(Arc::as_ptr(&node)) {
            match inputs(&node) {
                Some(_) if seen.len() > WEIGHED_RECIPES => return None,
                Some(inputs) => stack.extend(inputs),
                None => bytes += node.bytes(),
            }
        }
    }
    Some(bytes)
}
