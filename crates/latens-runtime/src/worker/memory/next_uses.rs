//! How soon the work ahead reads each node.

use std::sync::Arc;

use foldhash::HashMap;

use crate::graph::{Node, Window};

/// How many ops ahead are looked at.
const LOOKAHEAD: u64 = 8192;

/// The first read of each node in a stretch of work. Time is counted in ops, or in steps once those are planned.
#[derive(Default)]
pub struct NextUses {
    times: HashMap<*const Node, u64>,
    now: u64,
}

impl NextUses {
    /// Adds a step that reads these nodes.
    pub fn add_step<'a>(&mut self, reads: impl IntoIterator<Item = &'a Arc<Node>>) {
        reads.into_iter().for_each(|node| self.note(node));
        self.now += 1;
    }

    /// Adds a window that has no plan yet.
    pub fn add_window(&mut self, window: &Window) {
        for value in window.graph.values() {
            // An input stands just before the op that first reads it.
            match window.node(value) {
                Some(node) if window.is_input(value) => self.note(node),
                _ => self.now += 1,
            }
        }
    }

    pub fn is_full(&self) -> bool {
        self.now > LOOKAHEAD
    }

    fn note(&mut self, node: &Arc<Node>) {
        self.times.entry(Arc::as_ptr(node)).or_insert(self.now);
    }
}

/// The work that is running, and then the work that is queued.
pub struct Forecast<'a> {
    pub running: NextUses,
    pub queued: &'a NextUses,
    /// Whether the running work can be done in smaller pieces, if it is refused its memory.
    pub can_shrink: bool,
}

impl Forecast<'_> {
    pub fn next_use(&self, node: *const Node) -> Option<u64> {
        let find = |uses: &NextUses| uses.times.get(&node).copied();
        find(&self.running).or_else(|| Some(self.running.now + find(self.queued)?))
    }

    /// How far ahead it has seen.
    pub fn horizon(&self) -> u64 {
        self.running.now + self.queued.now
    }
}
