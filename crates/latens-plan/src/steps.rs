//! Decides which values are written and how long each lives, and assembles the plan.

use latens_ir::task::Task;

use crate::fuse::{Group, fuse};
use crate::graph::{Demand, OpKind, ScalarId, Structure, ValueId, ViewId};
use crate::lower::lower;
use crate::role::{self, Role, needs_memory};

/// A held intermediate smaller than this is written: that costs less than keeping its recipe.
const MIN_UNWRITTEN_BYTES: usize = 256 << 10;
/// The most ops in the recipe of an unwritten value.
const MAX_RECIPE_OPS: usize = 32;
/// The same for a recipe that reads little memory, such as a random draw's, whose value may not fit in any.
const MAX_GENERATED_OPS: usize = 256;
/// An intermediate this many times smaller than its kernel's results, such as a mask, is written too.
const SMALL_SHARE: usize = 4;

/// The launches that compute a window.
#[derive(Debug, Default)]
pub struct Plan {
    /// In order.
    pub steps: Vec<Step>,
    /// Held values that no step writes. The runtime keeps their recipes.
    pub unwritten: Vec<ValueId>,
}

/// One launch, and where its arguments come from. Its buffers are the inputs, then the outputs.
#[derive(Debug, Default)]
pub struct Step {
    /// `None` if the outputs need only be allocated.
    pub task: Option<Task>,
    /// What comes before the task, if the last output is a `Put`.
    pub seed: Option<Seed>,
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
    let groups = fuse(structure, &roles);
    let mut plan = Plan::default();
    let written = choose_written(structure, &roles, &groups, &mut plan.unwritten);
    for group in &groups {
        let results: Vec<_> = group.members.iter().copied().filter(|member| written[member.index()]).collect();
        if !results.is_empty() || group.members.iter().any(|&member| structure.op(member).kind == OpKind::Check) {
            plan.steps.push(lower(structure, &roles, group, &results));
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

/// Whether each value is written to memory. Held values that are not go to `unwritten`.
fn choose_written(structure: &Structure, roles: &[Role], groups: &[Group], unwritten: &mut Vec<ValueId>) -> Vec<bool> {
    let mut written: Vec<_> =
        structure.ops.iter().map(|op| op.kind == OpKind::Input || op.demand == Demand::Written).collect();
    let mut is_read = vec![false; written.len()];
    for group in groups {
        for &member in group.members.iter().filter(|member| roles[member.index()].reads()) {
            for (index, arg) in structure.op(member).args().enumerate() {
                let Some(read) = arg.value() else { continue };
                let made_here = roles[read.index()].is_inlined() || group.members.binary_search(&read).is_ok();
                is_read[read.index()] = true;
                written[read.index()] |=
                    !made_here || roles[member.index()] == Role::Whole || needs_memory(structure, member, index);
            }
        }
    }
    for value in structure.values().filter(|value| roles[value.index()] != Role::Idle) {
        if structure.op(value).demand == Demand::Held && !written[value.index()] {
            if is_read[value.index()] && has_cheap_recipe(structure, value, &written) {
                unwritten.push(value);
            } else {
                written[value.index()] = true;
            }
        }
    }
    unwritten.retain(|&value| {
        let group = groups.iter().find(|group| group.members.binary_search(&value).is_ok());
        let results = group.iter().flat_map(|group| &group.members).filter(|member| written[member.index()]);
        written[value.index()] =
            results.map(|&result| structure.bytes(result)).max() >= Some(SMALL_SHARE * structure.bytes(value));
        !written[value.index()]
    });
    written
}

/// Whether `value` is large, quick to make again, and keeps little memory alive that would be freed.
fn has_cheap_recipe(structure: &Structure, value: ValueId, written: &[bool]) -> bool {
    if structure.bytes(value) < MIN_UNWRITTEN_BYTES {
        return false;
    }
    let (mut seen, mut visited) = (vec![value], 0);
    let (mut ops, mut kept_bytes, mut most) = (0, 0, MAX_GENERATED_OPS);
    while let Some(&next) = seen.get(visited).filter(|_| ops <= most) {
        visited += 1;
        let op = structure.op(next);
        if !written[next.index()] {
            if !matches!(op.kind, OpKind::Primitive(_)) || op.reads().any(|read| structure.bytes(read) == 0) {
                return false;
            }
            ops += 1;
            for read in op.reads() {
                if !seen.contains(&read) {
                    seen.push(read);
                }
            }
        } else {
            most = if structure.bytes(next) < MIN_UNWRITTEN_BYTES { most } else { MAX_RECIPE_OPS };
            kept_bytes += if op.demand == Demand::Unseen { structure.bytes(next) } else { 0 };
        }
    }
    ops <= most && kept_bytes < structure.bytes(value) / 2
}
