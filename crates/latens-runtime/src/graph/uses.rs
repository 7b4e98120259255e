//! Who refers to a node, and what is freed when they let go.
//!
//! A [`Handle`] is a user's reference, and a [`Hold`] is a window's. A recipe has a plain `Arc`, which keeps the node
//! but not its storage.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use latens_ir::layout::is_same;
use latens_ir::{DType, Dims};

use super::lineage::release_sources;
use super::node::{Node, Residence};
use crate::sync::Mutex;

const HANDLE: u64 = 1;
const HOLD: u64 = 1 << 40;
const DROPPED: u64 = 1 << 62;
const IN_RECIPE: u64 = 1 << 63;

/// A node's counts of handles and of holds, and two flags. They share a word so that one load samples them all.
#[derive(Clone, Copy)]
pub struct Uses(u64);

impl Uses {
    pub fn has_handles(self) -> bool {
        !self.0.is_multiple_of(HOLD)
    }

    pub fn holds(self) -> u64 {
        self.0 % DROPPED / HOLD
    }

    /// Whether the user has dropped its storage and not used it since.
    pub fn is_dropped(self) -> bool {
        self.0 & DROPPED != 0
    }

    /// Whether a recipe has ever had it as an input.
    pub fn is_in_recipe(self) -> bool {
        self.0 & IN_RECIPE != 0
    }

    /// Whether only recipes can still reach it.
    pub fn is_abandoned(self) -> bool {
        self.0.is_multiple_of(DROPPED)
    }
}

impl Node {
    #[inline]
    pub fn uses(&self) -> Uses {
        Uses(self.uses.load(Acquire))
    }

    /// Whether one handle and one hold are all that there is of it.
    #[inline]
    pub fn is_unshared(self: &Arc<Self>) -> bool {
        self.uses().0 == HANDLE + HOLD && Arc::strong_count(self) == 2 && Arc::weak_count(self) == 0
    }

    /// Whether nothing will read its present storage once its one hold is let go.
    pub fn is_on_last_use(self: &Arc<Self>) -> bool {
        let uses = self.uses();
        let recipes_can_do_without = || {
            let state = self.state.lock();
            state.recipe().is_some() && !state.is_kept()
        };
        let has_no_dependents = !uses.is_in_recipe() || Arc::strong_count(self) == 1;
        !uses.has_handles() && uses.holds() == 1 && (has_no_dependents || recipes_can_do_without())
    }

    pub(super) fn mark_in_recipe(&self) {
        self.uses.fetch_or(IN_RECIPE, Relaxed);
    }

    /// Frees the storage, if it can be made again, as soon as no window needs it.
    pub fn drop_storage(self: &Arc<Self>) {
        self.uses.fetch_or(DROPPED, AcqRel);
        self.free_if_unwanted();
    }

    /// Ends the effect of [`drop_storage`](Self::drop_storage).
    #[inline]
    pub fn mark_used(&self) {
        if self.uses().is_dropped() {
            self.uses.fetch_and(!DROPPED, AcqRel);
        }
    }

    #[inline]
    fn release(self: &Arc<Self>, unit: u64) {
        let uses = Uses(self.uses.fetch_sub(unit, AcqRel) - unit);
        // Without either flag, the storage simply goes with the node.
        let has_flag = uses.0 >= DROPPED;
        if has_flag && uses.holds() == 0 && (uses.is_dropped() || !uses.has_handles()) {
            self.free_if_unwanted();
        }
    }

    /// Frees storage that nobody wants, and the sources that were kept for it.
    #[cold]
    pub(super) fn free_if_unwanted(self: &Arc<Self>) {
        release_sources(self.free_own_if_unwanted());
    }

    /// Returns the sources and checkpoints that it no longer needs. Storage that cannot be made again is left to the worker.
    pub(super) fn free_own_if_unwanted(self: &Arc<Self>) -> Vec<std::sync::Weak<Node>> {
        let mut state = self.state.lock();
        let uses = self.uses();
        let is_unwanted = uses.holds() == 0 && (uses.is_dropped() || (uses.is_abandoned() && !state.is_kept()));
        let can_be_made_again = state.recipe().is_some() || self.known.is_some();
        let mut unneeded = if uses.is_abandoned() { state.take_checkpoints() } else { Vec::new() };
        match state.storage() {
            None if is_unwanted => unneeded.append(&mut state.take_sources()),
            None => {}
            Some(_) if uses.holds() > 0 => {}
            Some(_) if can_be_made_again && is_unwanted => state.residence = Residence::Absent,
            Some(_) if can_be_made_again => {}
            Some(storage) if uses.is_abandoned() && uses.is_in_recipe() => {
                storage.ledger.orphans.lock().push(Arc::downgrade(self));
            }
            // It cannot be dropped, so the request lapses.
            Some(_) => self.mark_used(),
        }
        unneeded
    }
}

/// A counted reference to a node. `UNIT` says which count.
pub struct Reference<const UNIT: u64>(Arc<Node>);

/// A reference that a user can see the node through.
pub type Handle = Reference<HANDLE>;
/// A window's reference to a node that it reads or makes.
pub type Hold = Reference<HOLD>;

impl<const UNIT: u64> Reference<UNIT> {
    #[inline]
    pub fn to(node: &Arc<Node>) -> Self {
        node.uses.fetch_add(UNIT, Relaxed);
        Self(node.clone())
    }

    #[inline]
    pub fn new(mut node: Node) -> Self {
        *node.uses.get_mut() = UNIT;
        Self(Arc::new(node))
    }
}

/// The memory of nodes that were made and let go within one window. A window frees them all at once, which is the
/// slow case of the system's allocator.
#[derive(Default)]
pub struct SpareNodes(Vec<Arc<Node>>);

impl SpareNodes {
    /// What the largest window has.
    const CAPACITY: usize = 4096;

    /// Lets go of a node that has never had storage.
    #[inline]
    pub fn put(&mut self, hold: Hold) {
        if Arc::strong_count(&hold) == 1 && Arc::weak_count(&hold) == 0 && self.0.len() < Self::CAPACITY {
            // SAFETY: the hold is not dropped. Its count is written over when the node is used again.
            self.0.push(unsafe { std::ptr::read(&ManuallyDrop::new(hold).0) });
        }
    }

    /// The first handle and the first hold of a new node, which is to be made at place `origin` of its window.
    #[inline(always)]
    pub fn share(&mut self, shape: &[usize], dtype: DType, origin: u16) -> (Handle, Hold) {
        let mut shared = self.0.pop().unwrap_or_else(Self::allocate);
        let node = Arc::get_mut(&mut shared).expect("nothing else refers to it");
        if !is_same(&node.shape, shape) {
            node.shape = Dims::from_slice(shape);
        }
        node.dtype = dtype;
        node.state = Mutex::default();
        *node.origin.get_mut() = origin;
        *node.uses.get_mut() = HANDLE + HOLD;
        (Reference(shared.clone()), Reference(shared))
    }

    #[inline(never)]
    fn allocate() -> Arc<Node> {
        Arc::new(Node::new(Dims::new(), DType::Bool, Residence::Recorded))
    }
}

impl<const UNIT: u64> Clone for Reference<UNIT> {
    #[inline]
    fn clone(&self) -> Self {
        Self::to(&self.0)
    }
}

impl<const UNIT: u64> Deref for Reference<UNIT> {
    type Target = Arc<Node>;

    #[inline]
    fn deref(&self) -> &Arc<Node> {
        &self.0
    }
}

impl<const UNIT: u64> Drop for Reference<UNIT> {
    #[inline]
    fn drop(&mut self) {
        self.0.release(UNIT);
    }
}
