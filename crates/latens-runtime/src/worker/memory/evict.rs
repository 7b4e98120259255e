//! Chooses what to evict.
//!
//! The rule starts from Dynamic Tensor Rematerialization (Kirisame et al. 2021): evict the tensor with the lowest
//! (own cost + evicted neighbours' cost) / bytes, which spaces the survivors evenly along a chain. It differs in two
//! ways.
//!
//! - Time matters only at short range. Dividing by staleness thins out the early checkpoints that a backward sweep
//!   needs. So a tensor is only spared for being needed soon: by the queue, or else going by how lately it was used.
//! - What was made after the last tensor that had to be recomputed, and is not in the queue, has probably been passed
//!   by a backward sweep, and goes first.
//!
//! Scoring a tensor walks its neighbours, so scores are remembered. One mostly rises, as neighbours are evicted, so the
//! old one serves as a lower bound. It decays, since a score can also fall.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::cost::{Rebuild, dependents_time, rebuild};
use super::next_uses::Forecast;
use crate::graph::{Node, State, Storage, release_sources};

/// A tensor in memory that is this far down a chain of recipes keeps none, which ends the chain.
const MAX_DEPTH: u32 = 1 << 15;
/// Memory is at a low point if it is within this share of the lowest.
const LOW_POINT_SLACK: usize = 8;
/// The most candidates that are looked at for one eviction, unless all of them are costly.
const SCANNED: usize = 512;
/// The most that are scored, once one of them will do.
const SCORED: usize = 128;
/// A candidate is scored up to this many times the best so far, so that the bound stays of use for a while.
const HEADROOM: f64 = 4.0;
/// The score of a tensor whose history is out of sight is a guess, and takes long. Only a rival that may be this many
/// times cheaper is worth scoring.
const REMOTE_SLACK: f64 = 2.0;
/// A tensor is costly if it scores this many times what the last victims did. An optimiser's state is: it has whole
/// steps of training behind it.
const COSTLY_RATIO: f64 = 16.0;
/// A tensor is small if the last victims were this many times larger. It frees too little to pay for its launch.
const SMALL_RATIO: f64 = 16.0;
/// What is left of a remembered score after each eviction.
const DECAY: f64 = 0.98;
/// What the cost of a tensor that a backward sweep has passed is divided by.
const SWEPT_DISCOUNT: f64 = 8.0;
/// A tensor that is needed this many steps from now counts double.
const URGENCY: f64 = 16.0;

struct Candidate {
    node: Weak<Node>,
    born: u64,
    bytes: f64,
    /// Its time for each byte was at least this when it was last scored.
    rate: f64,
    /// The same, when it was last scored as passed by a sweep.
    swept_rate: f64,
}

/// A candidate that may be scored for this eviction.
struct Look {
    at: usize,
    bound: f64,
    next_use: Option<u64>,
    is_passed: bool,
}

/// The nodes that have had both storage and a recipe, and the clock that ages them.
#[derive(Default)]
pub struct Evictable {
    candidates: Vec<Candidate>,
    /// Empty between evictions, and kept for its memory.
    looks: Vec<Look>,
    /// Where the next scan starts, so that every node has its turn.
    cursor: usize,
    clock: u64,
    /// The highest score among recent victims.
    usual_score: f64,
    /// The most bytes among them.
    usual_bytes: f64,
    /// The deepest recipe that has been listed since history was last forgotten.
    deepest: u32,
    /// The fewest bytes in use between two windows, since that was a quarter of the limit on depth.
    least_in_use: Option<usize>,
    /// The recipes so far.
    births: u64,
    /// The births between the last tensor that had to be recomputed and that moment.
    swept: Range<u64>,
}

impl Evictable {
    /// The node's storage, for a step that uses it now.
    pub fn touch(&mut self, node: &Node) -> Option<Arc<Storage>> {
        let mut state = node.state.lock();
        state.lineage.iter_mut().for_each(|lineage| lineage.last_use = self.clock);
        state.storage().cloned()
    }

    /// The number of a new recipe.
    pub fn next_birth(&mut self) -> u64 {
        self.births += 1;
        self.births
    }

    /// Notes that an op needs a tensor that is not in memory.
    pub fn note_miss(&mut self, node: &Node) {
        self.swept = node.state.lock().lineage().born + 1..self.births + 1;
    }

    /// Notes that a node has been given storage.
    pub fn note_filled(&mut self, node: &Arc<Node>) {
        self.clock += 1;
        let mut state = node.state.lock();
        if state.lineage.is_some() {
            let sources = state.take_sources();
            drop(state);
            release_sources(sources);
            self.list(node);
        }
    }

    /// Makes a candidate of a node that has both storage and a recipe.
    pub fn list(&mut self, node: &Arc<Node>) {
        let mut state = node.state.lock();
        if !can_evict(&state) {
            return;
        }
        let depth = state.recipe().map_or(0, |recipe| recipe.op.depth);
        self.deepest = self.deepest.max(depth);
        if depth > MAX_DEPTH {
            drop(state);
            return node.forget_recipe_if_resident();
        }
        let lineage = state.lineage();
        lineage.last_use = self.clock;
        if !std::mem::replace(&mut lineage.is_listed, true) {
            let born = lineage.born;
            drop(state);
            if self.candidates.len() == self.candidates.capacity() {
                self.prune();
                self.candidates.reserve(self.candidates.len());
            }
            self.candidates.push(Candidate {
                node: Arc::downgrade(node),
                born,
                bytes: node.bytes() as f64,
                rate: 0.0,
                swept_rate: 0.0,
            });
        }
    }

    /// Ends long chains of recipes before they reach the limit on depth, at a point where least is in memory. In
    /// training that is between steps. An end within a step would leave its activations with no way to be evicted.
    pub fn forget_history_if_due(&mut self, in_use: usize) {
        if self.deepest < MAX_DEPTH / 4 {
            return;
        }
        let least = *self.least_in_use.insert(self.least_in_use.map_or(in_use, |least| least.min(in_use)));
        if self.deepest < MAX_DEPTH / 2 || in_use > least + least / LOW_POINT_SLACK {
            return;
        }
        for node in self.candidates.iter().filter_map(|candidate| candidate.node.upgrade()) {
            let is_deep = node.state.lock().recipe().is_some_and(|recipe| recipe.op.depth > MAX_DEPTH / 4);
            if is_deep {
                node.forget_recipe_if_resident();
            }
        }
        self.deepest = 0;
        self.least_in_use = None;
    }

    fn prune(&mut self) {
        self.candidates.retain(|candidate| {
            candidate.node.upgrade().is_some_and(|node| {
                let mut state = node.state.lock();
                let stays = can_evict(&state);
                state.lineage().is_listed = stays;
                stays
            })
        });
    }

    /// The node to evict. The first look passes over those that are costly or small.
    ///
    /// Work that can shrink gets none whose history is out of sight. To recompute an optimiser's state is to repeat
    /// whole steps of training, each of which would evict more of it.
    pub fn choose(&mut self, forecast: &Forecast) -> Option<Arc<Node>> {
        if self.cursor >= self.candidates.len() {
            self.prune();
            self.cursor = 0;
        }
        let (score, at) = self.cheapest(COSTLY_RATIO * self.usual_score, forecast).or_else(|| {
            self.usual_bytes = 0.0;
            self.cheapest(f64::INFINITY, forecast)
        })?;
        let is_remote = |node| rebuild(&node, f64::INFINITY, |_| true).is_remote;
        if forecast.can_shrink && self.candidates[at].node.upgrade().is_some_and(is_remote) {
            return None;
        }
        let victim = self.candidates.swap_remove(at);
        self.usual_score = score.max(DECAY * self.usual_score);
        self.usual_bytes = f64::max(victim.bytes, DECAY * self.usual_bytes);
        victim
            .node
            .upgrade()
            .inspect(|node| node.state.lock().lineage().is_listed = false)
            .or_else(|| self.choose(forecast))
    }

    /// The lowest score below `bar`, and the place of its candidate.
    fn cheapest(&mut self, bar: f64, forecast: &Forecast) -> Option<(f64, usize)> {
        let len = self.candidates.len();
        let mut best = None;
        let mut unseen = len;
        while best.is_none() && unseen > 0 {
            let count = unseen.min(if bar.is_finite() { SCANNED } else { len });
            best = self.cheapest_among((self.cursor..self.cursor + count).map(|at| at % len), bar, forecast);
            self.cursor += count;
            unseen -= count;
        }
        best
    }

    fn cheapest_among(
        &mut self,
        places: impl Iterator<Item = usize>,
        bar: f64,
        forecast: &Forecast,
    ) -> Option<(f64, usize)> {
        let mut looks = std::mem::take(&mut self.looks);
        for at in places {
            let candidate = &mut self.candidates[at];
            candidate.rate *= DECAY;
            candidate.swept_rate *= DECAY;
            let next_use = forecast.next_use(candidate.node.as_ptr());
            let is_passed = next_use.is_none() && self.swept.contains(&candidate.born);
            if SMALL_RATIO * candidate.bytes >= self.usual_bytes {
                looks.push(Look {
                    at,
                    bound: if is_passed { candidate.swept_rate } else { candidate.rate },
                    next_use,
                    is_passed,
                });
            }
        }
        looks.sort_unstable_by(|a, b| a.bound.total_cmp(&b.bound).then(a.at.cmp(&b.at)));
        let (mut best, mut slack) = (None, 1.0);
        for (scored, Look { at, bound, next_use, is_passed }) in looks.drain(..).enumerate() {
            let least = best.map_or(bar, |(score, _)| score);
            if slack * bound >= least || (scored >= SCORED && best.is_some() && bar.is_finite()) {
                break;
            }
            let candidate = &mut self.candidates[at];
            let Some(node) = candidate.node.upgrade().filter(|node| would_free(node)) else { continue };
            let staleness = self.clock - node.state.lock().lineage().last_use;
            let weight = 1.0 + URGENCY / (next_use.unwrap_or(forecast.horizon() + staleness) + 1) as f64;
            // A bound that has been outgrown is raised the further, so a costly tensor is scored seldom.
            let enough = candidate.bytes * HEADROOM * least.max(HEADROOM * bound);
            let (rate, is_remote) = if is_passed {
                let Rebuild { time, is_remote } =
                    rebuild(&node, enough * SWEPT_DISCOUNT, |input| !input.uses().has_handles());
                candidate.swept_rate = time / SWEPT_DISCOUNT / candidate.bytes;
                (candidate.swept_rate, is_remote)
            } else {
                let Rebuild { time: own, is_remote } = rebuild(&node, enough, |_| true);
                let time = own + if own <= enough { dependents_time(&node, enough - own) } else { 0.0 };
                candidate.rate = time / candidate.bytes;
                (candidate.rate, is_remote)
            };
            if rate * weight < least {
                best = Some((rate * weight, at));
                slack = if is_remote { REMOTE_SLACK } else { 1.0 };
            }
        }
        self.looks = looks;
        best
    }
}

fn would_free(node: &Node) -> bool {
    let state = node.state.lock();
    can_evict(&state) && node.bytes() > 0 && state.storage().is_some_and(|storage| Arc::strong_count(storage) == 1)
}

fn can_evict(state: &State) -> bool {
    state.storage().is_some() && state.recipe().is_some()
}
