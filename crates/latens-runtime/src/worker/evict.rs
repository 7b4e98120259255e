//! Chooses what to evict.
//!
//! The rule starts from Dynamic Tensor Rematerialization (Kirisame et al. 2021): evict the tensor
//! with the lowest (own cost + evicted neighbours' cost) / bytes, which spaces the survivors evenly
//! along a chain. It differs in two ways.
//!
//! - Time matters only at short range. Dividing by staleness thins out the early checkpoints that a
//!   backward sweep needs. So a tensor is only spared for being needed soon: by the queue, or else
//!   going by how lately it was used.
//! - What was made after the last tensor that had to be recomputed, and is not in the queue, has
//!   probably been passed by a backward sweep, and goes first.

use std::ops::Range;
use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use latens_plan::OpKind;
use smallvec::SmallVec;

use super::frame::Frame;
use super::orphans::dependents;
use super::recipes::is_too_deep;
use super::{Job, Worker};
use crate::node::{History, Node, State};
use crate::storage::Storage;
use crate::trace::{self, Label};

/// The most candidates that are scored for one eviction.
const SCORED: usize = 128;
/// The most evicted neighbours that are counted for one candidate, in each direction.
const NEIGHBOURS: usize = 512;
/// The most unseen results that are followed from one wanted tensor to the next.
const INTERMEDIATES: usize = 12;
/// What the cost of a tensor that a backward sweep has passed is divided by.
const SWEPT_DISCOUNT: u64 = 8;
/// A tensor that is needed this many steps from now counts double.
const URGENCY: f64 = 16.0;
/// How many ops of the queue are looked at.
const LOOKAHEAD: usize = 8192;
/// What any op costs beside its elements: about one launch.
const OP_OVERHEAD: u64 = 4096;

/// The nodes that have had both storage and a recipe, and the clock that ages them.
#[derive(Default)]
pub struct Evictable {
    nodes: Vec<Weak<Node>>,
    /// Where the next scan starts, so that every node has its turn.
    cursor: usize,
    clock: u64,
    /// The recipes so far.
    births: u64,
    /// The births between the last tensor that had to be recomputed and that moment.
    swept: Range<u64>,
}

impl Evictable {
    /// The node's storage, for a step that uses it now.
    pub fn touch(&mut self, node: &Node) -> Option<Arc<Storage>> {
        let mut state = node.state.lock();
        state.history.iter_mut().for_each(|history| history.last_use = self.clock);
        state.storage.clone()
    }

    /// The number of a new recipe.
    pub fn next_birth(&mut self) -> u64 {
        self.births += 1;
        self.births
    }

    /// Notes that an op needs a tensor that is not in memory.
    pub fn note_miss(&mut self, node: &Node) {
        self.swept = node.state.lock().history().born + 1..self.births + 1;
    }

    /// Gives a node the storage that a step has written.
    pub fn fill(&mut self, node: &Arc<Node>, storage: Arc<Storage>) {
        self.clock += 1;
        let mut state = node.state.lock();
        state.storage = Some(storage);
        if state.history.is_some() {
            drop(state);
            self.adopt(node);
        }
    }

    /// Lists a node that may have just got its storage or its recipe.
    pub fn adopt(&mut self, node: &Arc<Node>) {
        let mut state = node.state.lock();
        if !can_evict(&state) {
            return;
        }
        if state.recipe().is_some_and(is_too_deep) {
            let recipe = state.take_recipe();
            return drop((state, recipe));
        }
        state.history().last_use = self.clock;
        if !std::mem::replace(&mut state.history().listed, true) {
            drop(state);
            if self.nodes.len() == self.nodes.capacity() {
                self.prune();
                self.nodes.reserve(self.nodes.len());
            }
            self.nodes.push(Arc::downgrade(node));
        }
    }

    fn prune(&mut self) {
        self.nodes.retain(|node| {
            node.upgrade().is_some_and(|node| {
                let mut state = node.state.lock();
                state.history().listed = can_evict(&state);
                state.history().listed
            })
        });
    }

    /// Some of the nodes whose eviction would free bytes now.
    fn candidates(&mut self) -> Vec<Arc<Node>> {
        if self.cursor >= self.nodes.len() {
            self.prune();
            self.cursor = 0;
        }
        let is_free = |node: &Arc<Node>| {
            let state = node.state.lock();
            can_evict(&state) && node.bytes() > 0 && state.storage.iter().all(|storage| Arc::strong_count(storage) == 1)
        };
        let (before, after) = self.nodes.split_at(self.cursor);
        let nodes = after.iter().chain(before).inspect(|_| self.cursor += 1);
        nodes.filter_map(Weak::upgrade).filter(is_free).take(SCORED).collect()
    }
}

fn can_evict(state: &State) -> bool {
    state.storage.is_some() && state.recipe().is_some()
}

impl Worker {
    /// Evicts until what is in use fits a limit that has just been lowered, or nothing more can go.
    pub(super) fn shrink_to_limit(&mut self) {
        if self.policy.limit.is_some() {
            self.hot.shrink(0, 0);
        }
        while self.bytes_in_use() > self.budget() && self.evict_one(None) {}
    }

    /// Evicts one tensor, if drop is enabled and any can go. `frame` is the one that is running.
    pub(super) fn evict_one(&mut self, frame: Option<&Frame>) -> bool {
        if !self.policy.keeps_recipes {
            return false;
        }
        let start = trace::is_on().then(std::time::Instant::now);
        let (candidates, (next_uses, horizon)) = (self.evictable.candidates(), self.next_uses(frame));
        let score = |node: &Arc<Node>| {
            let History { born, last_use, .. } = *node.state.lock().history();
            let next_use = next_uses.get(&Arc::as_ptr(node)).copied();
            let work = if next_use.is_none() && self.evictable.swept.contains(&born) {
                rebuild_cost(node, |input| !input.uses().has_handles()) / SWEPT_DISCOUNT
            } else {
                rebuild_cost(node, |_| true).saturating_add(dependents_cost(node))
            };
            let distance = next_use.unwrap_or(horizon + self.evictable.clock - last_use);
            work as f64 / node.bytes() as f64 * (1.0 + URGENCY / (distance + 1) as f64)
        };
        let scored = candidates.iter().map(|node| (score(node), node));
        let Some((_, victim)) = scored.min_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
        let mut state = victim.state.lock();
        state.storage = None;
        if let Some(site) = state.recipe().map(|recipe| recipe.site) {
            tracing::debug!(device = self.shared.name, bytes = victim.bytes(), op = site.op, location = %site.location, "evicted");
            if let Some(start) = start {
                let name = format!("evict {} bytes of {} at {}", victim.bytes(), site.op, site.location);
                trace::since(start, Label::new("evict", name));
            }
        }
        self.shared.counters.evictions.add(1);
        true
    }

    /// How soon the running frames and the queue read each node, and how far ahead that was seen.
    fn next_uses(&mut self, frame: Option<&Frame>) -> (HashMap<*const Node, u64>, u64) {
        self.backlog.extend(self.jobs.try_iter());
        let (mut uses, mut time) = (HashMap::default(), 0);
        let queued =
            self.backlog.iter().filter_map(|job| if let Job::Window(window) = job { Some(window) } else { None });
        let running = frame.into_iter().chain(self.frames.iter().rev());
        let all = running.map(|frame| (&frame.ops, frame.compiled.as_ref().map(|_| frame.remaining_steps()), None));
        for (ops, steps, read) in all.chain(queued.map(|window| (&window.ops, None, window.read.as_ref()))) {
            let mut note = |reads: &mut dyn Iterator<Item = &Arc<Node>>| {
                reads.for_each(|node| _ = uses.entry(Arc::as_ptr(node)).or_insert(time as u64));
                time += 1;
            };
            let node = |value: latens_plan::ValueId| ops.nodes[value.index()].as_deref();
            match steps {
                Some(steps) => {
                    steps.iter().for_each(|step| note(&mut step.inputs.iter().filter_map(|&input| node(input))))
                }
                None => {
                    let recorded = ops.graph.structure.ops.iter().filter(|op| op.kind != OpKind::Input);
                    recorded.for_each(|op| note(&mut op.reads().filter_map(node)));
                }
            }
            note(&mut read.iter().map(|read| &*read.node));
            if time > LOOKAHEAD {
                break;
            }
        }
        (uses, time as u64)
    }
}

/// The work of a node's own recipe.
fn cost(node: &Node) -> u64 {
    node.state.lock().recipe().map_or(0, |recipe| recipe.work.saturating_add(OP_OVERHEAD))
}

/// The work to recompute a node: its recipe, and those of the missing ancestors that `counts`.
fn rebuild_cost(node: &Arc<Node>, counts: impl Fn(&Node) -> bool) -> u64 {
    let (mut total, mut seen, mut stack) = (0_u64, HashSet::default(), vec![node.clone()]);
    while let Some(node) = stack.pop().filter(|_| seen.len() < NEIGHBOURS) {
        total = total.saturating_add(cost(&node));
        let inputs: SmallVec<[_; 3]> = node.state.lock().recipe().iter().flat_map(|r| r.inputs()).cloned().collect();
        let is_missing = |input: &Arc<Node>| !input.is_resident() && counts(input) && seen.insert(Arc::as_ptr(input));
        stack.extend(inputs.into_iter().filter(is_missing));
    }
    total
}

/// The work to recompute the missing tensors that somebody wants and that come from this node.
fn dependents_cost(node: &Arc<Node>) -> u64 {
    let (mut total, mut seen, mut stack) = (0_u64, HashSet::default(), vec![(node.clone(), 0_u64, 0)]);
    while let Some((node, on_the_way, intermediates)) = stack.pop().filter(|_| seen.len() < NEIGHBOURS) {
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
