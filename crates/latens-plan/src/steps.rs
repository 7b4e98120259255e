//! Assembles the plan, and works out how long each value lives.

use latens_ir::task::Task;

use crate::borrow::borrow;
use crate::fuse::fuse;
use crate::graph::{Demand, Fusion, OpKind, ScalarId, Structure, ValueId, ViewId};
use crate::lower::lower;
use crate::{role, written};

/// The launches that compute a window.
#[derive(Debug, Default)]
pub struct Plan {
    /// In order.
    pub steps: Vec<Step>,
    /// Held values that no step writes. The runtime keeps their recipes.
    pub unwritten: Vec<Unwritten>,
}

/// A held value that no step writes.
#[derive(Debug)]
pub struct Unwritten {
    /// The value.
    pub value: ValueId,
    /// The written values that its recipe reads.
    pub sources: Vec<ValueId>,
    /// Whether those are far smaller than it would be.
    pub is_widened: bool,
}

/// One launch, and where its arguments come from. Its buffers are the inputs, then the outputs.
#[derive(Debug, Default)]
pub struct Step {
    /// `None` if the outputs need only be allocated.
    pub task: Option<Task>,
    /// What comes before the task, if the last output is a `Put`.
    pub seed: Option<Seed>,
    /// The ops that it computes.
    pub members: Vec<ValueId>,
    /// The values that it reads.
    pub inputs: Vec<ValueId>,
    /// The values that it writes.
    pub outputs: Vec<Output>,
    /// The view whose offset each access takes. A whole value starts at 0.
    pub offsets: Vec<Option<ViewId>>,
    /// Its scalars.
    pub scalars: Vec<ScalarSource>,
    /// The checks that it runs.
    pub checks: Vec<ValueId>,
    /// The inputs and outputs that no later step reads.
    pub last_uses: Vec<ValueId>,
}

/// How a `Put` starts as its base when it cannot take the base's memory over.
#[derive(Debug)]
pub struct Seed {
    /// The base, among the inputs.
    pub base: usize,
    /// Kernels from the base to the output, each with its one offset.
    pub copies: Vec<(Task, usize)>,
}

impl Step {
    /// Its task, if it has one, and then its seed's.
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.task.iter().chain(self.seed.iter().flat_map(|seed| &seed.copies).map(|copy| &copy.0))
    }
}

/// A value that a step writes.
#[derive(Debug)]
pub struct Output {
    /// The value.
    pub value: ValueId,
    /// Repeats of it that have handles, and share its memory.
    pub repeats: Vec<ValueId>,
    /// The inputs, by position, whose memory it may take if nothing outside the window holds it.
    pub takeovers: Vec<usize>,
}

impl Output {
    pub(crate) fn new(value: ValueId) -> Output {
        Output { value, repeats: Vec::new(), takeovers: Vec::new() }
    }
}

/// Where a scalar argument comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScalarSource {
    /// The graph.
    Operand(ScalarId),
    /// These bits.
    Constant(u64),
}

/// Plans a graph whose repeats have been merged.
pub fn plan(structure: &Structure) -> Plan {
    let roles = role::assign(structure);
    let mut groups = fuse(structure, &roles);
    if structure.options.fusion == Fusion::Full {
        borrow(structure, &roles, &mut groups);
    }
    let (written, unwritten) = written::choose(structure, &roles, &groups);
    let unwritten = unwritten.into_iter().map(|value| written::describe(structure, value, &written)).collect();
    let mut plan = Plan { steps: Vec::new(), unwritten };
    for mut group in groups {
        group.members = group.needed(structure, &roles, |member| written[member.index()]);
        if !group.members.is_empty() {
            let is_result = |member: &ValueId| written[member.index()] && group.owns(*member);
            let results: Vec<_> = group.members.iter().copied().filter(is_result).collect();
            let step = lower(structure, &roles, &group, &results);
            plan.steps.push(Step { members: group.members, ..step });
        }
    }
    let mut repeats = vec![Vec::new(); structure.ops.len()];
    for value in structure.values().filter(|&value| structure.op(value).demand != Demand::Unseen) {
        if let OpKind::Same(first) = structure.op(value).kind {
            repeats[first.index()].push(value);
        }
    }
    let mut read_later = vec![false; structure.ops.len()];
    for Step { inputs, outputs, last_uses, .. } in plan.steps.iter_mut().rev() {
        for output in &mut *outputs {
            output.takeovers.retain(|&input| !read_later[inputs[input].index()]);
            output.repeats = std::mem::take(&mut repeats[output.value.index()]);
        }
        let used = inputs.iter().copied().chain(outputs.iter().map(|output| output.value));
        *last_uses = used.filter(|value| !std::mem::replace(&mut read_later[value.index()], true)).collect();
    }
    plan
}
