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

use foldhash::{HashMap, HashMapExt};
use latens_plan::OpKind;

use super::cost::{dependents_cost, rebuild_cost, sources};
use super::frame::Frame;
use super::recipes::is_too_deep;
use super::{Job, Worker};
use crate::node::{Node, State, release_sources};
use crate::storage::Storage;
use crate::trace::{self, Label};

/// The most candidates that are scored for one eviction, unless all of them are dear.
const SCORED: usize = 128;
/// A tensor is dear if it costs this many times what the last victims did. An optimiser's state is: it has whole
/// steps of training behind it.
const DEARER: f64 = 16.0;
/// A tensor is small if the last victims were this many times larger. It frees too little to pay for its launch.
const SMALLER: f64 = 16.0;
/// What is left of a remembered cost after each eviction.
const FADING: f64 = 0.98;
/// What the cost of a tensor that a backward sweep has passed is divided by.
const SWEPT_DISCOUNT: u64 = 8;
/// A tensor that is needed this many steps from now counts double.
const URGENCY: f64 = 16.0;
/// How many ops of the queue are looked at.
const LOOKAHEAD: u64 = 8192;

/// How soon the running frames and the queue read each node, and how far ahead that was seen.
struct Needs {
    next_uses: HashMap<*const Node, u64>,
    horizon: u64,
}

struct Entry {
    node: Weak<Node>,
    born: u64,
    bytes: f64,
    /// Its work for each byte was at least this when it was last scored.
    rate: f64,
}

/// The nodes that have had both storage and a recipe, and the clock that ages them.
#[derive(Default)]
pub struct Evictable {
    nodes: Vec<Entry>,
    /// Where the next scan starts, so that every node has its turn.
    cursor: usize,
    clock: u64,
    /// The highest score and the most bytes among recent victims.
    usual_score: f64,
    usual_bytes: f64,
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
            let sources = state.take_sources();
            drop(state);
            release_sources(sources);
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
            let born = state.history().born;
            drop(state);
            if self.nodes.len() == self.nodes.capacity() {
                self.prune();
                self.nodes.reserve(self.nodes.len());
            }
            self.nodes.push(Entry { node: Arc::downgrade(node), born, bytes: node.bytes() as f64, rate: 0.0 });
        }
    }

    fn prune(&mut self) {
        self.nodes.retain(|entry| {
            entry.node.upgrade().is_some_and(|node| {
                let mut state = node.state.lock();
                state.history().listed = can_evict(&state);
                state.history().listed
            })
        });
    }

    /// The node to evict. The first look passes over those that are dear or small.
    fn choose(&mut self, needs: &Needs) -> Option<Arc<Node>> {
        if self.cursor >= self.nodes.len() {
            self.prune();
            self.cursor = 0;
        }
        let (score, victim) = self.cheapest(DEARER * self.usual_score, needs).or_else(|| {
            self.usual_bytes = 0.0;
            self.cheapest(f64::INFINITY, needs)
        })?;
        self.usual_score = score.max(FADING * self.usual_score);
        self.usual_bytes = f64::max(victim.bytes() as f64, FADING * self.usual_bytes);
        Some(victim)
    }

    /// The lowest score below `bar`, and its node.
    fn cheapest(&mut self, bar: f64, needs: &Needs) -> Option<(f64, Arc<Node>)> {
        let (mut least, mut victim, mut scored, len) = (bar, None, 0, self.nodes.len());
        for at in self.cursor..self.cursor + len {
            if scored >= SCORED && victim.is_some() && bar.is_finite() {
                break;
            }
            self.cursor = at + 1;
            let entry = &mut self.nodes[at % len];
            let is_swept = self.swept.contains(&entry.born);
            if SMALLER * entry.bytes < self.usual_bytes || (entry.rate > bar && !is_swept) {
                entry.rate *= FADING;
                continue;
            }
            let Some(node) = entry.node.upgrade().filter(|node| would_free(node)) else { continue };
            let (next_use, bytes) = (needs.next_uses.get(&Arc::as_ptr(&node)).copied(), entry.bytes);
            let distance = next_use.unwrap_or(needs.horizon + self.clock - node.state.lock().history().last_use);
            let weight = 1.0 + URGENCY / (distance + 1) as f64;
            // One that may be dear is costed far enough to be passed over for a while.
            let may_be_dear = bar.is_finite() && (entry.rate == 0.0 || entry.rate > FADING * bar);
            let enough = (bytes * if may_be_dear { DEARER * bar } else { least / weight }) as u64;
            let work = if next_use.is_none() && is_swept {
                let enough = enough.saturating_mul(SWEPT_DISCOUNT).saturating_add(SWEPT_DISCOUNT);
                rebuild_cost(&node, enough, |input| !input.uses().has_handles()) / SWEPT_DISCOUNT
            } else {
                let own = rebuild_cost(&node, enough, |_| true);
                own.saturating_add(enough.checked_sub(own).map_or(0, |rest| dependents_cost(&node, rest)))
            };
            (entry.rate, scored) = (work as f64 / bytes, scored + 1);
            if entry.rate * weight < least {
                (least, victim) = (entry.rate * weight, Some(node));
            }
        }
        victim.map(|victim| (least, victim))
    }
}

fn would_free(node: &Node) -> bool {
    let state = node.state.lock();
    can_evict(&state) && node.bytes() > 0 && state.storage.iter().all(|storage| Arc::strong_count(storage) == 1)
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
        let needs = self.needs(frame);
        let Some(victim) = self.evictable.choose(&needs) else { return false };
        let mut state = victim.state.lock();
        state.storage = None;
        if let Some(site) = state.recipe().map(|recipe| recipe.site) {
            tracing::debug!(device = self.shared.name, bytes = victim.bytes(), op = site.op, location = %site.location, "evicted");
            if let Some(start) = start {
                let name = format!("evict {} bytes of {} at {}", victim.bytes(), site.op, site.location);
                trace::since(start, Label::new("evict", name));
            }
        }
        drop(state);
        victim.keep(&sources(&victim));
        self.shared.counters.evictions.add(1);
        true
    }

    fn needs(&mut self, frame: Option<&Frame>) -> Needs {
        self.backlog.extend(self.jobs.try_iter());
        let (mut next_uses, mut time) = (HashMap::with_capacity(256), 0);
        let queued =
            self.backlog.iter().filter_map(|job| if let Job::Window(window) = job { Some(window) } else { None });
        let running = frame.into_iter().chain(self.frames.iter().rev());
        let all = running.map(|frame| (&frame.ops, frame.compiled.as_ref().map(|_| frame.remaining_steps()), None));
        for (ops, steps, read) in all.chain(queued.map(|window| (&window.ops, None, window.read.as_ref()))) {
            let mut note = |node: Option<&Arc<Node>>, time: u64| {
                node.into_iter().for_each(|node| _ = next_uses.entry(Arc::as_ptr(node)).or_insert(time))
            };
            for step in steps.into_iter().flatten() {
                step.inputs.iter().for_each(|input| note(ops.nodes[input.index()].as_deref(), time));
                time += 1;
            }
            // An input stands just before the op that first reads it.
            for (op, node) in ops.graph.structure.ops.iter().zip(&ops.nodes).take_while(|_| steps.is_none()) {
                if op.kind == OpKind::Input { note(node.as_deref(), time) } else { time += 1 }
            }
            note(read.map(|read| &*read.node), time);
            time += 1;
            if time > LOOKAHEAD {
                break;
            }
        }
        Needs { next_uses, horizon: time }
    }
}
