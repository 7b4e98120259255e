//! A plan at one size, ready to run.

use std::cell::{Cell, RefCell, RefMut};
use std::ops::Range;
use std::rc::Rc;

use latens_ir::backend::Memo;
use latens_ir::cost::{Nanos, Properties};
use latens_ir::memory::ALIGNMENT;
use latens_ir::task::Task;
use latens_ir::{Dispatch, Primitive};
use latens_plan::{Graph, OffsetFacts, Plan, Sizes, Stage, Step};

use super::programs::{LAUNCH_BYTES, StepPrograms, host_bytes};

/// A stage is replayed from this run on. Capturing one costs more than a few runs save.
const FIRST_REPLAY: u32 = 3;
/// Once its steps take this many launches each, a replay saves it too little to matter.
const REPLAYED_LAUNCHES: f64 = 32.0;
/// A slot's size is rounded up by at most this share, so that the slots after it stay put while a tensor grows.
const SLOT_SLACK: usize = 8;

pub struct Compiled {
    /// Those of the plan.
    pub stages: Vec<StageState>,
    pub plan: Rc<Plan>,
    /// Those of each step.
    pub programs: Vec<Rc<StepPrograms>>,
    /// What the programs were made for.
    pub sizes: Sizes,
    pub facts: OffsetFacts,
    /// About the host memory that it takes, beside what it shares with other sizes.
    pub host_bytes: usize,
    /// How many other sizes the plan has had on the way to this one.
    pub resizes: usize,
}

/// What a plan is fitted to.
pub struct Resize<'a> {
    pub graph: &'a Graph,
    pub facts: OffsetFacts,
    /// Whether memory is limited, so that slots get no slack.
    pub has_limit: bool,
    /// Whether the plan has been wanted at these sizes before.
    pub recurs: bool,
}

/// What the executor keeps for a stage.
#[derive(Default)]
pub struct StageState {
    /// Where each slot is in the stage's scratch memory.
    pub slots: Vec<Range<usize>>,
    /// The same for each stream's workspace.
    pub workspaces: Vec<Range<usize>>,
    pub scratch_bytes: usize,
    /// Shared by the sizes of the plan. A stage that is never replayed has none.
    replays: Option<Rc<Replays>>,
}

#[derive(Default)]
struct Replays {
    runs: Cell<u32>,
    memo: RefCell<Memo>,
}

impl Compiled {
    /// A new plan, at the sizes that it was made for.
    pub fn new(plan: Plan, graph: &Graph, programs: Vec<Rc<StepPrograms>>, device: &Properties) -> Compiled {
        let state = |stage: &Stage| StageState {
            replays: may_replay(&plan.steps[stage.steps.clone()], device).then(Rc::default),
            ..StageState::new(stage, graph, &programs)
        };
        let stages = plan.stages.iter().map(state).collect();
        let facts = OffsetFacts::of(graph, &plan.steps);
        let host_bytes = plan.steps.iter().flat_map(Step::tasks).map(host_bytes).sum();
        Compiled { stages, plan: Rc::new(plan), programs, sizes: graph.sizes().clone(), facts, host_bytes, resizes: 0 }
    }

    /// Whether its programs serve `graph`, which has its structure.
    pub fn suits(&self, graph: &Graph) -> bool {
        self.sizes == *graph.sizes() && self.facts == OffsetFacts::of(graph, &self.plan.steps)
    }

    /// The same plan for another graph. `changes` has the number of each step that gets one of the `new` programs, and
    /// which one.
    pub fn resized(&self, resize: Resize, new: &[Rc<StepPrograms>], changes: &[(usize, usize)]) -> Compiled {
        let Resize { graph, facts, has_limit, recurs } = resize;
        let mut programs = self.programs.clone();
        changes.iter().for_each(|&(step, place)| programs[step] = new[place].clone());
        let mut host_bytes =
            size_of_val(&programs[..]) + new.iter().flat_map(|step| &step.task).map(host_bytes).sum::<usize>();
        let rounded = |bytes: usize| bytes.next_multiple_of((bytes.next_power_of_two() / (2 * SLOT_SLACK)).max(1));
        let is_library = |step: usize| matches!(&programs[step].task, Some(Task::Call(call)) if matches!(call.primitive, Primitive::Matmul | Primitive::Convolution(_)));
        let mut stages = Vec::new();
        for (stage, old) in self.plan.stages.iter().zip(&self.stages) {
            let mut replays = old.replays.clone();
            // A library call cannot be patched to another size, so a size that comes back is worth its own graph.
            if recurs && changes.iter().any(|&(step, _)| stage.steps.contains(&step) && is_library(step)) {
                replays = replays.map(|_| Rc::new(Replays { runs: Cell::new(FIRST_REPLAY - 2), ..Replays::default() }));
                host_bytes += LAUNCH_BYTES * stage.steps.len();
            }
            let state = StageState::laid_out(stage, graph, &programs, if has_limit { |bytes| bytes } else { rounded });
            stages.push(StageState { replays, ..state });
        }
        Compiled {
            stages,
            plan: self.plan.clone(),
            programs,
            sizes: graph.sizes().clone(),
            facts,
            host_bytes,
            resizes: self.resizes + 1,
        }
    }

    /// Whether every task has compiled.
    pub fn is_whole(&self) -> bool {
        self.programs.iter().flat_map(|step| &step.programs).all(Result::is_ok)
    }
}

impl StageState {
    /// That of a stage that runs once.
    pub fn new(stage: &Stage, graph: &Graph, programs: &[Rc<StepPrograms>]) -> StageState {
        StageState::laid_out(stage, graph, programs, |bytes| bytes)
    }

    fn laid_out(stage: &Stage, graph: &Graph, programs: &[Rc<StepPrograms>], room: fn(usize) -> usize) -> StageState {
        let mut workspaces = vec![0; stage.streams];
        for (step, placement) in programs[stage.steps.clone()].iter().zip(&stage.placements) {
            let most = &mut workspaces[placement.stream];
            *most = step.programs.iter().flatten().map(|program| program.workspace()).fold(*most, usize::max);
        }
        let mut end = 0_usize;
        let mut place = |bytes: usize| {
            if bytes == 0 {
                return end..end;
            }
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + room(bytes);
            start..start + bytes
        };
        let slots = stage.slot_bytes(graph).map(|bytes| place(bytes.max(1))).collect();
        let workspaces = workspaces.into_iter().map(&mut place).collect();
        StageState { slots, workspaces, scratch_bytes: end, replays: None }
    }

    /// Counts a run. Returns what the back end keeps to replay the stage, if it should.
    pub fn count_run(&self) -> Option<RefMut<'_, Memo>> {
        let replays = self.replays.as_ref()?;
        replays.runs.set(replays.runs.get().saturating_add(1));
        (replays.runs.get() >= FIRST_REPLAY).then(|| replays.memo.borrow_mut())
    }
}

fn may_replay(steps: &[Step], device: &Properties) -> bool {
    let time: Nanos = steps.iter().map(|step| step.time(device)).sum();
    let can_capture = steps.iter().all(|step| matches!(step.dispatch(), Dispatch::Fused | Dispatch::Captured));
    can_capture && time <= steps.len() as f64 * REPLAYED_LAUNCHES * device.launch
}
