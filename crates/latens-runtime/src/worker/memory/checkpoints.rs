//! Chooses checkpoints among tensors that nobody wants, while a long history is recomputed.
//!
//! A backward sweep may want only what branches off a loop's state, such as a roll of it. The states themselves are
//! then freed or fused away, so that no choice of victims leaves a checkpoint, and every miss would go back to the start.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use crate::graph::{Missing, Node};

/// A stretch of this many recipes gets at most one cut.
const STRETCH: usize = 128;
/// The wanted tensors of a stretch must have this many times the bytes that are live at its cut.
const MIN_GAIN: usize = 2;

/// The recipes of one recompute, in the order of their recording.
struct History<'a> {
    items: Vec<&'a Missing>,
    /// The place of each one's last reader, or else its own.
    last_read: Vec<usize>,
}

/// Cuts the `missing` nodes where least is live, and has what is live there kept for the first wanted node after it.
pub fn keep_checkpoints(missing: &[Missing]) {
    if missing.len() < 2 * STRETCH {
        return;
    }
    let history = History::new(missing);
    let live = history.live_bytes();
    for start in (0..=missing.len() - 2 * STRETCH).step_by(STRETCH) {
        let cut = (start..start + STRETCH).min_by_key(|&at| live[at]).expect("a stretch is not empty");
        let wanted = Vec::from_iter(history.wanted(cut + 1..cut + 1 + STRETCH));
        let wanted_bytes: usize = wanted.iter().map(|node| node.bytes()).sum();
        if let Some(first) = wanted.first().filter(|_| wanted_bytes >= MIN_GAIN * live[cut].all) {
            history.live_at(cut).filter(|node| !is_wanted(node)).for_each(|node| first.keep_checkpoint(node));
        }
    }
}

/// The bytes that are live at a cut. The fewest are best, and then those that would be written anyway.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Live {
    all: usize,
    unwanted: usize,
}

impl<'a> History<'a> {
    fn new(missing: &'a [Missing]) -> History<'a> {
        let mut items = Vec::from_iter(missing);
        items.sort_by_cached_key(|item| item.node.state.lock().lineage().born);
        let places = HashMap::from_iter(items.iter().enumerate().map(|(at, item)| (Arc::as_ptr(&item.node), at)));
        let mut last_read = Vec::from_iter(0..items.len());
        for (at, item) in items.iter().enumerate() {
            for &read in item.recipe.inputs().filter_map(|input| places.get(&Arc::as_ptr(input))) {
                // What reads no memory is made again wherever it is needed.
                if items[read].recipe.inputs().next().is_some() {
                    last_read[read] = at.max(read);
                }
            }
        }
        History { items, last_read }
    }

    /// For the cut after each place.
    fn live_bytes(&self) -> Vec<Live> {
        let mut ending = vec![Live::default(); self.items.len()];
        let mut live = Live::default();
        let after = |(at, item): (usize, &&Missing)| {
            let (all, end) = (item.node.bytes(), &mut ending[self.last_read[at]]);
            let unwanted = if is_wanted(&item.node) { 0 } else { all };
            *end = Live { all: end.all + all, unwanted: end.unwanted + unwanted };
            live =
                Live { all: live.all + all - ending[at].all, unwanted: live.unwanted + unwanted - ending[at].unwanted };
            live
        };
        self.items.iter().enumerate().map(after).collect()
    }

    fn live_at(&self, cut: usize) -> impl Iterator<Item = &Arc<Node>> {
        (0..=cut).filter(move |&at| self.last_read[at] > cut).map(|at| &self.items[at].node)
    }

    /// Those that a user or a window refers to.
    fn wanted(&self, places: Range<usize>) -> impl Iterator<Item = &Arc<Node>> {
        self.items[places].iter().map(|item| &item.node).filter(|node| !node.uses().is_abandoned())
    }
}

fn is_wanted(node: &Node) -> bool {
    !node.uses().is_abandoned() || node.state.lock().is_kept()
}
