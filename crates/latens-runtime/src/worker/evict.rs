//! Chooses what to evict.
//!
//! The rule starts from Dynamic Tensor Rematerialization (Kirisame et al. 2021): evict the tensor
//! with the lowest (own cost + evicted neighbours' cost) / (bytes × staleness). Staleness stands in
//! for the time to the next use, so where the queue shows that time, it is used instead.

use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use latens_plan::OpKind;

use super::frame::Frame;
use super::orphans::dependents;
use super::recipes::is_too_deep;
use super::{Job, Worker};
use crate::node::{Node, State};
use crate::storage::Storage;

/// The most candidates that are scored for one eviction.
const SCORED: usize = 128;
/// The most evicted neighbours that are counted for one candidate, in each direction.
const NEIGHBOURS: usize = 512;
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
}

impl Evictable {
    /// The node's storage, for a step that uses it now.
    pub fn touch(&mut self, node: &Node) -> Option<Arc<Storage>> {
        let mut state = node.state.lock();
        state.history.iter_mut().for_each(|history| history.last_use = self.clock);
        state.storage.clone()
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
        while self.bytes_in_use() > self.budget() && self.evict_one(None) {}
    }

    /// Evicts one tensor, if drop is enabled and any can go. `frame` is the one that is running.
    pub(super) fn evict_one(&mut self, frame: Option<&Frame>) -> bool {
        if !self.policy.keeps_recipes {
            return false;
        }
        let (candidates, (next_uses, horizon)) = (self.evictable.candidates(), self.next_uses(frame));
        let score = |node: &Arc<Node>| {
            let staleness = self.evictable.clock - node.state.lock().history().last_use;
            let distance = next_uses.get(&Arc::as_ptr(node)).copied().unwrap_or(horizon + staleness);
            neighbourhood_cost(node) as f64 / node.bytes() as f64 / ((distance + 1) as f64).powf(exponent())
        };
        let scored = candidates.iter().map(|node| (score(node), node));
        let Some((_, victim)) = scored.min_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
        victim.state.lock().storage = None;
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

fn exponent() -> f64 {
    std::env::var("EXPONENT").map_or(1.0, |text| text.parse().unwrap())
}

/// The work to recompute a node and the evicted nodes that it needs or that need it.
fn neighbourhood_cost(node: &Arc<Node>) -> u64 {
    let inputs =
        |node: &Arc<Node>| node.state.lock().recipe().iter().flat_map(|recipe| recipe.inputs()).cloned().collect();
    let cost = |node: &Node| node.state.lock().recipe().map_or(0, |recipe| recipe.work.saturating_add(OP_OVERHEAD));
    let mut total = cost(node);
    for next in [inputs as fn(&Arc<Node>) -> Vec<Arc<Node>>, dependents] {
        let (mut seen, mut stack) = (HashSet::default(), next(node));
        while let Some(node) = stack.pop().filter(|_| seen.len() < NEIGHBOURS) {
            if !node.is_resident() && seen.insert(Arc::as_ptr(&node)) {
                total = total.saturating_add(cost(&node));
                stack.extend(next(&node));
            }
        }
    }
    total
}
