//! A tensor's data as the runtime sees it, and the two kinds of reference to it.

use std::ops::Deref;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, Weak};

use latens_cpu::HostLanes;
use latens_ir::backend::Download;
use latens_ir::layout::numel;
use latens_ir::{DType, Dims, Layout, Primitive, Site};
use latens_plan::Operand;
use smallvec::SmallVec;

use crate::failure::{Order, Taint};
use crate::readback::Readback;
use crate::storage::Storage;
use crate::sync::{AtomicU64, Mutex};
use crate::value::HostBytes;

/// A row-major array that exists, will exist, or can be made again.
pub struct Node {
    pub shape: Dims,
    pub dtype: DType,
    /// The elements of a tiny array made from host data.
    pub known: Option<Box<HostLanes>>,
    /// Its place in the window that recorded it. Only that window can tell whether it was the one.
    pub origin: AtomicU16,
    /// Its place in the last window that took it as an input. It is only a hint.
    pub last_input: AtomicU16,
    /// See [`Uses`].
    uses: AtomicU64,
    pub state: Mutex<State>,
}

/// What the worker has made of a node.
#[derive(Default)]
pub struct State {
    pub storage: Option<Arc<Storage>>,
    pub taint: Taint,
    /// What few nodes need, kept apart so that a node stays small.
    pub history: Option<Box<History>>,
}

/// Where a node's data comes from, and which recipes need it.
#[derive(Default)]
pub struct History {
    pub upload: Option<Box<Upload>>,
    pub recipe: Option<Recipe>,
    pub dependents: SmallVec<[Weak<Node>; 2]>,
    /// The number of its recipe, in order of recording.
    pub born: u64,
    /// The worker's clock when a step last used it, or 0 if it has never been in memory.
    pub last_use: u64,
    /// Whether it is in the worker's list of what can be evicted.
    pub listed: bool,
    /// Whether the planner left it unwritten, and it is far larger than what it is made from.
    pub is_widened: bool,
    /// While it is wanted and not in memory, what it is to be made from.
    sources: Vec<Weak<Node>>,
    /// How many have it among their `sources`. It can be evicted or dropped, but is not freed for want of handles.
    keepers: u32,
}

/// Data that has yet to reach the device.
pub struct Upload {
    pub from: Origin,
    pub site: Site,
    pub order: Order,
}

/// Where an upload's bytes are.
pub enum Origin {
    Host(HostBytes),
    Device(Readback),
    /// On another GPU, from which they can be copied directly.
    Peer(Arc<Storage>, Box<dyn Download>),
    /// Nowhere: the upload is to fail, for a test.
    Fault,
}

/// The op that made a node.
#[derive(Clone)]
pub struct Recipe {
    pub primitive: Primitive,
    pub compute: DType,
    pub operands: SmallVec<[Operand<Arc<Node>, Box<Layout>>; 2]>,
    pub site: Site,
    /// The length of the longest chain of recipes that ends here.
    pub depth: u32,
    /// Its estimated work.
    pub work: u64,
}

impl Recipe {
    pub fn inputs(&self) -> impl DoubleEndedIterator<Item = &Arc<Node>> {
        self.operands.iter().filter_map(|operand| if let Operand::Value(node, _) = operand { Some(node) } else { None })
    }
}

impl State {
    pub fn history(&mut self) -> &mut History {
        self.history.get_or_insert_default()
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        self.history.as_ref()?.recipe.as_ref()
    }

    pub fn is_kept(&self) -> bool {
        self.history.as_ref().is_some_and(|history| history.keepers > 0)
    }

    /// Whether it was fused away, with nobody wanting it for itself.
    pub fn is_intermediate(&self) -> bool {
        self.history.as_ref().is_none_or(|history| history.last_use == 0 && history.sources.is_empty())
    }

    /// The result must go to [`release_sources`], once this is unlocked.
    pub fn take_sources(&mut self) -> Vec<Weak<Node>> {
        self.history.as_mut().map(|history| std::mem::take(&mut history.sources)).unwrap_or_default()
    }

    pub fn take_recipe(&mut self) -> Option<Recipe> {
        self.history.as_mut()?.recipe.take()
    }
}

/// A node's counts of handles and of holds, and two flags, in one word so that one load samples all.
#[derive(Clone, Copy)]
pub struct Uses(u64);

const HANDLE: u64 = 1;
const HOLD: u64 = 1 << 40;
const DROPPED: u64 = 1 << 62;
const IN_RECIPE: u64 = 1 << 63;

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
    pub fn new(shape: Dims, dtype: DType) -> Node {
        let (origin, last_input, uses, state) = Default::default();
        Node { shape, dtype, known: None, origin, last_input, uses, state }
    }

    pub fn bytes(&self) -> usize {
        numel(&self.shape) * self.dtype.size()
    }

    #[inline]
    pub fn uses(&self) -> Uses {
        Uses(self.uses.load(Acquire))
    }

    pub fn is_resident(&self) -> bool {
        self.state.lock().storage.is_some()
    }

    /// Whether its data has yet to come from another device.
    pub fn is_transfer(&self) -> bool {
        let state = self.state.lock();
        state.history.iter().flat_map(|history| &history.upload).any(|upload| matches!(upload.from, Origin::Device(_)))
    }

    /// Whether one handle and one hold are all that there is of it.
    #[inline]
    pub fn is_unshared(self: &Arc<Self>) -> bool {
        self.uses().0 == HANDLE + HOLD && Arc::strong_count(self) == 2 && Arc::weak_count(self) == 0
    }

    pub fn mark_in_recipe(&self) {
        self.uses.fetch_or(IN_RECIPE, Relaxed);
    }

    /// Frees the storage, if it can be made again, as soon as no window needs it.
    pub fn drop_storage(self: &Arc<Self>) {
        self.uses.fetch_or(DROPPED, AcqRel);
        self.settle();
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
        if uses.0 >= DROPPED && uses.holds() == 0 && (uses.is_dropped() || !uses.has_handles()) {
            self.settle();
        }
    }

    /// Keeps `sources` in memory until it is there itself, or is no longer wanted. Otherwise they would go with
    /// their handles, and making it might take the program's whole history.
    pub fn keep(self: &Arc<Self>, sources: &[Arc<Node>]) {
        sources.iter().for_each(|source| source.state.lock().history().keepers += 1);
        self.state.lock().history().sources.extend(sources.iter().map(Arc::downgrade));
        self.settle();
    }

    #[cold]
    fn settle(self: &Arc<Self>) {
        release_sources(self.free_if_unwanted());
    }

    /// Frees storage that nobody wants. If it cannot be made again, the worker must decide. Returns the sources
    /// that it no longer needs.
    fn free_if_unwanted(self: &Arc<Self>) -> Vec<Weak<Node>> {
        let (mut state, uses) = (self.state.lock(), self.uses());
        let is_unwanted = uses.holds() == 0 && (uses.is_dropped() || (uses.is_abandoned() && !state.is_kept()));
        match &state.storage {
            None if is_unwanted => return state.take_sources(),
            None => {}
            Some(_) if uses.holds() > 0 => {}
            Some(_) if state.recipe().is_some() || self.known.is_some() => _ = state.storage.take_if(|_| is_unwanted),
            Some(storage) if uses.is_abandoned() && uses.is_in_recipe() => {
                storage.owner.orphans.lock().push(Arc::downgrade(self))
            }
            Some(_) => _ = self.uses.fetch_and(!DROPPED, AcqRel),
        }
        Vec::new()
    }
}

/// Undoes [`Node::keep`].
pub fn release_sources(mut sources: Vec<Weak<Node>>) {
    while let Some(source) = sources.pop() {
        if let Some(source) = source.upgrade() {
            source.state.lock().history().keepers -= 1;
            sources.extend(source.free_if_unwanted());
        }
    }
}

impl Drop for Node {
    /// Unlinks a chain of recipes one node at a time, since it may be too long for the stack.
    #[inline]
    fn drop(&mut self) {
        let Some(history) = &mut self.state.get_mut().history else { return };
        release_sources(std::mem::take(&mut history.sources));
        let Some(recipe) = history.recipe.take() else { return };
        let mut operands = recipe.operands;
        while let Some(operand) = operands.pop() {
            if let Operand::Value(node, _) = operand
                && let Some(recipe) = Arc::into_inner(node).and_then(|mut node| node.state.get_mut().take_recipe())
            {
                operands.extend(recipe.operands);
            }
        }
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
