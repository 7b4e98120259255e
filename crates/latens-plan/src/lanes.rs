//! Puts a plan's independent branches on different lanes, which a GPU runs as streams.
//!
//! A lane runs its steps in order. Each step has a vector clock, so a wait is added only for an edge
//! that crosses lanes and that no earlier wait already covers.

use latens_ir::backend::{LANES, Placement};
use smallvec::SmallVec;

use crate::steps::Step;

/// What a launch costs, in units of [`Task::weight`](latens_ir::task::Task::weight).
const LAUNCH: u64 = 1 << 20;
/// A heavier step fills the device, so nothing gains from running beside it.
const FILLING: u64 = 8 * LAUNCH;
/// What forking and joining lanes costs.
const FORK: u64 = 6 * LAUNCH;

/// For each lane, one more than the number of its last step that is known to have finished.
type Clock = [usize; LANES];

/// Where each step runs, and what is ordered before it.
pub struct Lanes {
    pub placements: Vec<Placement>,
    clocks: Vec<Clock>,
}

impl Lanes {
    /// `needs` has the earlier steps that each must follow.
    pub fn assign(steps: &[Step], needs: &[SmallVec<[usize; 4]>]) -> Lanes {
        let allowed = if is_worth_forking(steps, needs) { LANES } else { 1 };
        let (mut lanes, mut tails) = (Lanes { placements: Vec::new(), clocks: Vec::new() }, Vec::<usize>::new());
        let mut events = 0;
        for (at, needs) in needs.iter().enumerate() {
            let is_behind = |step: usize| needs.iter().any(|&need| step == need || lanes.precedes(step, need));
            // Best is a lane that ends in what this step needs anyway. Then a new one, then the stalest.
            let free = (0..tails.len()).filter(|&lane| is_behind(tails[lane])).max_by_key(|&lane| tails[lane]);
            let new = Some(tails.len()).filter(|&lane| lane < allowed);
            let lane = free.or(new).or((0..tails.len()).min_by_key(|&lane| tails[lane])).unwrap_or(0);
            let (mut clock, mut waits) =
                (tails.get(lane).map_or([0; LANES], |&tail| lanes.clocks[tail]), SmallVec::new());
            let mut latest_first = needs.clone();
            latest_first.sort_unstable_by(|a, b| b.cmp(a));
            for need in latest_first {
                if clock[lanes.placements[need].lane] <= need {
                    waits.push(*lanes.placements[need].signal.get_or_insert_with(|| (events, events += 1).0));
                    clock.iter_mut().zip(lanes.clocks[need]).for_each(|(own, other)| *own = other.max(*own));
                }
            }
            clock[lane] = at + 1;
            tails.resize(tails.len().max(lane + 1), 0);
            tails[lane] = at;
            lanes.clocks.push(clock);
            lanes.placements.push(Placement { lane, waits, signal: None });
        }
        lanes
    }

    /// Whether step `first` has finished before step `second` starts.
    pub fn precedes(&self, first: usize, second: usize) -> bool {
        first < second && self.clocks[second][self.placements[first].lane] > first
    }
}

fn is_worth_forking(steps: &[Step], needs: &[SmallVec<[usize; 4]>]) -> bool {
    let (mut ends, mut total, mut filling) = (Vec::<u64>::new(), 0_u64, 0_u64);
    for (step, needs) in steps.iter().zip(needs) {
        let cost = step.task.as_ref().map_or(0, |task| LAUNCH + task.weight());
        ends.push(needs.iter().map(|&need| ends[need]).max().unwrap_or(0).saturating_add(cost));
        total = total.saturating_add(cost);
        filling = filling.saturating_add(if cost > FILLING { cost } else { 0 });
    }
    total - ends.into_iter().fold(filling, u64::max) >= FORK.max(total / 16)
}
