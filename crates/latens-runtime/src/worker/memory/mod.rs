//! The device's memory: the limit, eviction, recipes, orphans and scratch.
//!
//! It decides, and never runs anything. What has to be recomputed comes back as windows, for the executor.

mod checkpoints;
mod cost;
mod evict;
mod next_uses;
mod orphans;
mod recipes;

use std::sync::Arc;

use latens_ir::memory::Memory;
use latens_ir::{Error, ErrorKind, Result, err};
use latens_plan::{Fusion, Options};

use self::evict::Evictable;
pub use self::next_uses::{Forecast, NextUses};
pub use self::orphans::OrphanSweep;
use crate::graph::{Node, Residence, Storage};
use crate::record::{MemoryPolicy, Shared};
use crate::trace::{self, Label};

/// Gets memory from the back end, given the most bytes that it should hold in all.
pub type Allocate<'a> = &'a mut dyn FnMut(usize) -> Result<Arc<dyn Memory>>;
/// Says how soon nodes are needed. It is asked only when one has to be evicted.
pub type Foresee<'a, 'b> = &'a dyn Fn() -> Forecast<'b>;

pub struct MemoryManager {
    shared: Arc<Shared>,
    /// That of the running work.
    policy: MemoryPolicy,
    evictable: Evictable,
    /// The scratch memory of one stage after another. Its address stays, which spares a replay its patches. Like the
    /// allocator's cache, it counts as in use only while a stage has it.
    scratch: Option<Arc<dyn Memory>>,
}

impl MemoryManager {
    pub fn new(shared: &Arc<Shared>) -> MemoryManager {
        MemoryManager {
            shared: shared.clone(),
            policy: MemoryPolicy::default(),
            evictable: Evictable::default(),
            scratch: None,
        }
    }

    pub fn set_policy(&mut self, policy: MemoryPolicy) {
        if std::mem::replace(&mut self.policy, policy).limit != policy.limit {
            self.scratch = None;
        }
    }

    /// What the planner is to know of the policy.
    pub fn options(&self, fusion: Fusion) -> Options {
        Options { fusion, limit: self.policy.limit.map(|_| self.budget()), evicts: self.policy.evicts() }
    }

    /// The most bytes that may be in use.
    pub fn budget(&self) -> usize {
        let capacity = self.shared.properties.capacity;
        self.policy.limit.map_or(capacity, |limit| capacity.min(limit.try_into().unwrap_or(usize::MAX)))
    }

    fn bytes_in_use(&self) -> usize {
        self.shared.ledger.counters.bytes_in_use.get() as usize
    }

    /// The node's storage, for a step that uses it now.
    pub fn touch(&mut self, node: &Node) -> Option<Arc<Storage>> {
        self.evictable.touch(node)
    }

    /// Gives a node the storage that has been written for it.
    pub fn fill(&mut self, node: &Arc<Node>, storage: Arc<Storage>) {
        node.set_residence(Residence::Resident(storage));
        self.evictable.note_filled(node);
    }

    /// Whether a step may write over a node's `storage`, of which it has one reference.
    pub fn may_donate(node: &Arc<Node>, storage: &Arc<Storage>) -> bool {
        // The other reference is the node's. Any more would be a read, a task, or an earlier donation.
        Arc::strong_count(storage) == 2 && node.is_on_last_use() && !node.is_borrowed
    }

    /// Counted memory within the limit. It evicts, if that is allowed, until the bytes fit.
    pub fn reserve(&mut self, bytes: usize, allocate: Allocate, foresee: Foresee) -> Result<Arc<Storage>> {
        let budget = self.budget();
        loop {
            if self.bytes_in_use().saturating_add(bytes) <= budget {
                match allocate(budget) {
                    Ok(memory) => {
                        return Ok(Storage::new(memory.clone(), memory.slice().part(0..bytes), &self.shared.ledger));
                    }
                    Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                    Err(_) if self.scratch.take().is_some() => continue,
                    Err(_) => {}
                }
            }
            if bytes > budget || !(self.forget_orphans() || self.evict_one(foresee)) {
                return Err(self.out_of_memory(bytes));
            }
        }
    }

    /// The same for a stage's scratch memory, which it must let go of before the next stage asks. `allocate` takes the
    /// bytes and then the budget.
    pub fn reserve_scratch(
        &mut self,
        bytes: usize,
        allocate: &mut dyn FnMut(usize, usize) -> Result<Arc<dyn Memory>>,
        foresee: Foresee,
    ) -> Result<Arc<Storage>> {
        // Slots are bounded by the size of a stage. Only a large workspace takes more than twice that, and is not kept.
        let most = 2 * latens_plan::max_stage_bytes(&self.options(Fusion::Full), &self.shared.properties);
        if bytes > most {
            return self.reserve(bytes, &mut |budget| allocate(bytes, budget), foresee);
        }
        let mut kept = self.scratch.take().filter(|memory| memory.slice().bytes >= bytes);
        let mut obtain = |budget| match kept.take() {
            Some(memory) => Ok(memory),
            None => allocate(bytes.next_power_of_two().min(most), budget),
        };
        let storage = self.reserve(bytes, &mut obtain, foresee)?;
        self.scratch = Some(storage.memory.clone());
        Ok(storage)
    }

    /// Leaves the scratch memory to whatever still uses it.
    pub fn give_up_scratch(&mut self) {
        self.scratch = None;
    }

    /// Evicts until what is in use fits a limit that has just been lowered, or nothing more can go.
    pub fn shrink_to_limit(&mut self, foresee: Foresee) {
        while self.bytes_in_use() > self.budget() && self.evict_one(foresee) {}
    }

    /// Call between windows. History is kept while memory is more than half full, since it is then needed.
    pub fn end_window(&mut self) {
        let in_use = self.bytes_in_use();
        if self.policy.evicts() && in_use <= self.budget() / 2 {
            self.evictable.forget_history_if_due(in_use);
        }
    }

    /// Evicts one tensor, if drop is enabled and any can go.
    fn evict_one(&mut self, foresee: Foresee) -> bool {
        if !self.policy.keeps_recipes {
            return false;
        }
        let start = trace::is_on().then(std::time::Instant::now);
        let Some(victim) = self.evictable.choose(&foresee()) else { return false };
        victim.set_residence(Residence::Absent);
        if let Some(site) = victim.state.lock().recipe().map(|recipe| recipe.op.site) {
            let bytes = victim.bytes();
            tracing::debug!(device = self.shared.name, bytes, op = site.op, location = %site.location, "evicted");
            if let Some(start) = start {
                trace::since(
                    start,
                    Label::new("evict", format!("evict {bytes} bytes of {} at {}", site.op, site.location)),
                );
            }
        }
        victim.keep(&cost::sources(&victim));
        self.shared.ledger.counters.evictions.add(1);
        true
    }

    fn out_of_memory(&self, bytes: usize) -> Error {
        let hardware = self.shared.hardware;
        let in_use = self.bytes_in_use();
        let budget = self.budget();
        let whose =
            if budget < self.shared.properties.capacity { "the memory limit" } else { "the size of the device" };
        let hint = if self.policy.keeps_recipes { "" } else { "; with set_drop_enabled(true), tensors can be evicted" };
        err!(
            OutOfMemory,
            "{hardware} is out of memory: {bytes} bytes asked for, {in_use} in use, {budget} allowed by {whose}{hint}"
        )
    }
}
