//! Copies of the windows that were cut since the user last closed one. The user did not choose those cuts, so `explain`
//! looks past them.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use latens_ir::Site;
use latens_plan::{Graph, ValueId};

use crate::graph::{Node, Window};

/// The most ops that are kept, in about 100 bytes each.
const MAX_OPS: usize = 1 << 14;

/// A window, as it was handed to the worker.
#[derive(Default)]
pub struct Handed {
    pub graph: Graph,
    pub sites: Vec<Site>,
    /// Its inputs, and the results that had handles. A weak reference keeps the address from being reused.
    pub nodes: Vec<(ValueId, Weak<Node>)>,
}

#[derive(Default)]
pub struct History {
    /// From the earliest.
    windows: VecDeque<Handed>,
    ops: usize,
    /// One that has been forgotten, kept for its memory.
    spare: Handed,
}

impl History {
    pub fn windows(&self) -> impl DoubleEndedIterator<Item = &Handed> {
        self.windows.iter()
    }

    /// Notes a window whose handles have been sampled.
    pub fn note(&mut self, window: &Window) {
        self.shrink_to(MAX_OPS.saturating_sub(window.len()));
        let mut handed = std::mem::take(&mut self.spare);
        handed.graph.copy_from(&window.graph);
        handed.sites.clone_from(&window.sites);
        handed
            .nodes
            .extend(window.graph.values().filter_map(|value| Some((value, Arc::downgrade(window.node(value)?)))));
        // An empty window counts too, so that their number is bounded.
        self.ops += window.len().max(1);
        self.windows.push_back(handed);
    }

    pub fn clear(&mut self) {
        self.shrink_to(0);
    }

    fn shrink_to(&mut self, ops: usize) {
        while let Some(mut earliest) = self.windows.pop_front_if(|_| self.ops > ops) {
            self.ops -= earliest.graph.len().max(1);
            earliest.nodes.clear();
            self.spare = earliest;
        }
    }
}
