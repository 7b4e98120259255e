//! How to run a plan as one piece: a lane for each step, and memory that is settled beforehand.
//!
//! Values that take each other's memory over share a block. A block that ends in a result is that
//! result's; any other gets a slot of scratch memory, which passes only between ordered steps.

#[cfg(test)]
mod tests;

use latens_ir::backend::Placement;
use latens_ir::task::Task;
use smallvec::SmallVec;

use crate::graph::{Demand, Structure, ValueId};
use crate::lanes::Lanes;
use crate::steps::Plan;

/// A plan's lanes and memory.
#[derive(Debug, Default)]
pub struct Schedule {
    /// How many lanes it uses.
    pub lanes: usize,
    /// Those of each step.
    pub placements: Vec<Placement>,
    /// The blocks of each step's inputs, and then of its outputs.
    pub buffers: Vec<SmallVec<[usize; 6]>>,
    /// Each after those that it may take over.
    pub blocks: Vec<Block>,
    /// The bytes of each slot.
    pub slots: Vec<usize>,
}

/// Memory that holds one value after another.
#[derive(Debug)]
pub struct Block {
    /// Where it is, unless it takes another over.
    pub home: Home,
    /// The blocks of inputs that it may take over, if nothing outside the window holds them.
    pub takeovers: SmallVec<[usize; 2]>,
}

/// Where a block's memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// This value, from outside the window.
    Input(ValueId),
    /// New memory, for the result with this step and this place among its outputs.
    Result(usize, usize),
    /// Scratch memory.
    Slot(usize),
}

/// What is known of a block while the steps are walked.
struct Use {
    bytes: usize,
    steps: SmallVec<[usize; 4]>,
    /// Whether it starts as a copy of something, unless it takes that over.
    is_seeded: bool,
}

/// `None` for a plan with a factorisation, whose library must be called afresh.
pub fn schedule(structure: &Structure, plan: &Plan) -> Option<Schedule> {
    if plan.steps.iter().any(|step| matches!(step.task, Some(Task::Factor(_)))) {
        return None;
    }
    let (lanes, is_kept) = (Lanes::assign(&plan.steps, &needs(structure, plan)), kept(structure, plan));
    let (mut schedule, mut uses) = (Schedule::default(), Vec::<Use>::new());
    let mut block_of = vec![None; structure.ops.len()];
    for (at, step) in plan.steps.iter().enumerate() {
        let add = |blocks: &mut Vec<Block>, uses: &mut Vec<Use>, value: ValueId, block, is_seeded| {
            blocks.push(block);
            uses.push(Use { bytes: structure.bytes(value), steps: SmallVec::new(), is_seeded });
            blocks.len() - 1
        };
        let mut buffers = SmallVec::<[usize; 6]>::new();
        for &input in &step.inputs {
            let block = Block { home: Home::Input(input), takeovers: SmallVec::new() };
            buffers.push(
                *block_of[input.index()]
                    .get_or_insert_with(|| add(&mut schedule.blocks, &mut uses, input, block, false)),
            );
        }
        for (place, output) in step.outputs.iter().enumerate() {
            let is_free = |block: &usize| {
                uses[*block].steps.iter().all(|&other| lanes.precedes(other, at))
                    && !buffers[step.inputs.len()..].contains(block)
            };
            let offered = output.takeovers.iter().map(|&input| buffers[input]).filter(is_free);
            let mut takeovers: SmallVec<[usize; 2]> = offered.collect();
            let is_seeded = step.seed.is_some() && place + 1 == step.outputs.len();
            // A result's address changes from run to run, and a library's arguments are slow to patch.
            let is_library = |&step: &usize| matches!(plan.steps[step].task, Some(Task::Matmul(_)));
            let may_move =
                |block: usize| is_seeded || !is_kept[output.value.index()] || !uses[block].steps.iter().any(is_library);
            let own = takeovers
                .iter()
                .copied()
                .find(|&block| matches!(schedule.blocks[block].home, Home::Slot(_)) && may_move(block));
            takeovers.retain(|block| matches!(schedule.blocks[*block].home, Home::Input(_)));
            let block = Block { home: Home::Slot(0), takeovers };
            let block = own.unwrap_or_else(|| add(&mut schedule.blocks, &mut uses, output.value, block, is_seeded));
            if is_kept[output.value.index()] {
                schedule.blocks[block].home = Home::Result(at, place);
            }
            block_of[output.value.index()] = Some(block);
            buffers.push(block);
        }
        buffers.iter().for_each(|&block| uses[block].steps.push(at));
        schedule.buffers.push(buffers);
    }
    schedule.assign_slots(&uses, &lanes);
    let count = lanes.placements.iter().map(|placement| placement.lane + 1).max().unwrap_or(1);
    Some(Schedule { lanes: count, placements: lanes.placements, ..schedule })
}

impl Schedule {
    /// The bytes of its results and its slots.
    pub fn bytes(&self, structure: &Structure, plan: &Plan) -> usize {
        let results = self.blocks.iter().filter_map(|block| match block.home {
            Home::Result(step, place) => Some(structure.bytes(plan.steps[step].outputs[place].value)),
            _ => None,
        });
        results.chain(self.slots.iter().copied()).fold(0, usize::saturating_add)
    }

    fn assign_slots(&mut self, uses: &[Use], lanes: &Lanes) {
        let mut tenants = Vec::<&Use>::new();
        for (block, own) in self.blocks.iter_mut().zip(uses).filter(|(block, _)| matches!(block.home, Home::Slot(_))) {
            // A slot keeps its address from run to run, which is worth more than saving its bytes.
            block.takeovers.retain(|_| own.is_seeded);
            let is_vacant =
                |&slot: &usize| tenants[slot].steps.iter().rev().all(|&step| lanes.precedes(step, own.steps[0]));
            let slot = (0..tenants.len()).filter(is_vacant).min_by_key(|&slot| self.slots[slot].abs_diff(own.bytes));
            let slot = slot.unwrap_or_else(|| {
                self.slots.push(0);
                tenants.push(own);
                tenants.len() - 1
            });
            (block.home, tenants[slot], self.slots[slot]) = (Home::Slot(slot), own, self.slots[slot].max(own.bytes));
        }
    }
}

/// The steps that each step must follow: those that make its inputs, and for a `Put`, those that read
/// the base which it is to overwrite.
fn needs(structure: &Structure, plan: &Plan) -> Vec<SmallVec<[usize; 4]>> {
    let (mut maker, mut readers) = (vec![None; structure.ops.len()], vec![Vec::new(); structure.ops.len()]);
    let mut all = Vec::new();
    for (at, step) in plan.steps.iter().enumerate() {
        let mut needs: SmallVec<[usize; 4]> = step.inputs.iter().filter_map(|input| maker[input.index()]).collect();
        if let Some(output) = step.outputs.last().filter(|_| step.seed.is_some()) {
            needs.extend(output.takeovers.iter().flat_map(|&base| readers[step.inputs[base].index()].iter().copied()));
        }
        step.inputs.iter().for_each(|input| readers[input.index()].push(at));
        step.outputs.iter().for_each(|output| maker[output.value.index()] = Some(at));
        all.push(needs);
    }
    all
}

/// Whether each value must be in memory after the plan: for a handle, or for an unwritten one's recipe.
fn kept(structure: &Structure, plan: &Plan) -> Vec<bool> {
    let (mut is_written, mut in_recipe) = (vec![false; structure.ops.len()], vec![false; structure.ops.len()]);
    plan.steps.iter().flat_map(|step| &step.outputs).for_each(|output| is_written[output.value.index()] = true);
    plan.unwritten.iter().for_each(|unwritten| in_recipe[unwritten.value.index()] = true);
    for value in structure.values().rev().filter(|value| !is_written[value.index()]) {
        if in_recipe[value.index()] {
            structure.op(value).reads().for_each(|read| in_recipe[read.index()] = true);
        }
    }
    structure.ops.iter().zip(in_recipe).map(|(op, in_recipe)| in_recipe || op.demand != Demand::Unseen).collect()
}
