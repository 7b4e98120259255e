//! Binds the arguments of a stage's launches.

use std::rc::Rc;
use std::sync::Arc;

use latens_ir::backend::{Arguments, Detached, Launch, Placement, Status};
use latens_ir::memory::DeviceSlice;
use latens_ir::{Dispatch, Result};
use latens_plan::{Home, ScalarSource, Stage, Step};
use smallvec::SmallVec;

use super::compiled::{Compiled, StageState};
use super::frame::Frame;
use super::programs::StepPrograms;

/// The arguments of all of a stage's steps, one step after another.
pub struct Bindings<'a> {
    pub stage: &'a Stage,
    pub steps: &'a [Step],
    programs: &'a [Rc<StepPrograms>],
    buffers: SmallVec<[DeviceSlice; 32]>,
    offsets: SmallVec<[usize; 32]>,
    scalars: SmallVec<[u64; 32]>,
    statuses: Vec<Arc<dyn Status>>,
    /// The base and the output of each step that updates one.
    updates: SmallVec<[[DeviceSlice; 2]; 2]>,
    workspaces: SmallVec<[DeviceSlice; 8]>,
}

impl<'a> Bindings<'a> {
    /// It fails if one of the tasks did not compile.
    pub fn new(
        frame: &Frame,
        compiled: &'a Compiled,
        stage: &'a Stage,
        state: &StageState,
        scratch: DeviceSlice,
    ) -> Result<Bindings<'a>> {
        let mut bindings = Bindings {
            stage,
            steps: &compiled.plan.steps[stage.steps.clone()],
            programs: &compiled.programs[stage.steps.clone()],
            buffers: SmallVec::new(),
            offsets: SmallVec::new(),
            scalars: SmallVec::new(),
            statuses: Vec::new(),
            updates: SmallVec::new(),
            workspaces: state.workspaces.iter().map(|range| scratch.part(range.clone())).collect(),
        };
        bindings
            .programs
            .iter()
            .flat_map(|step| &step.programs)
            .try_for_each(|program| program.as_ref().map(drop).map_err(Clone::clone))?;
        let graph = &frame.window.graph;
        let slice = |&block: &usize| match (&frame.pinned[block], stage.blocks[block].home) {
            (Some(storage), _) => storage.slice,
            (None, Home::Slot(slot)) => scratch.part(state.slots[slot].clone()),
            (None, _) => unreachable!("only a slot has no storage"),
        };
        for ((step, programs), blocks) in bindings.steps.iter().zip(bindings.programs).zip(&stage.buffers) {
            // Each list gets a few items, and `extend` takes longer to start than to add them.
            blocks.iter().for_each(|block| bindings.buffers.push(slice(block)));
            for offset in &step.offsets {
                bindings.offsets.push(offset.map_or(0, |offset| graph.offset(offset)));
            }
            programs.own_offsets().iter().for_each(|&offset| bindings.offsets.push(offset));
            for source in &step.scalars {
                bindings.scalars.push(match *source {
                    ScalarSource::Operand(scalar) => graph.scalar(scalar),
                    ScalarSource::Constant(bits) => bits,
                });
            }
            for &check in &step.checks {
                bindings.statuses.push(frame.window.check(check).status().expect("a check that is planned is armed"));
            }
            if let Some(copy) = &step.base_copy {
                bindings.updates.push([&blocks[copy.base], &blocks[blocks.len() - 1]].map(slice));
            }
        }
        Ok(bindings)
    }

    /// The stage's task as a job, if it is one that would keep the worker waiting.
    pub fn detach(&self) -> Result<Option<Detached>> {
        let [Ok(program)] = &self.programs[0].programs[..] else { return Ok(None) };
        if self.steps[0].dispatch() != Dispatch::Blocking {
            return Ok(None);
        }
        let Bindings { buffers, offsets, scalars, .. } = self;
        // SAFETY: the slices are those of pinned storage, which the caller keeps until the job has ended. Its results
        // are new, and their nodes get them only then.
        unsafe {
            program.detach(&Arguments { buffers, offsets, scalars, statuses: &[], workspace: self.workspaces[0] })
        }
    }

    /// What the launches of these steps move, as [`launches`](Self::launches) lists them. A step that is there twice
    /// starts with its copy.
    pub fn bytes_moved(&self, step_of: &[usize]) -> usize {
        let of_step = |launches: &[usize]| {
            let programs = &self.programs[launches[0]];
            programs.bytes + if launches.len() > 1 { programs.copy_bytes } else { 0 }
        };
        step_of.chunk_by(|a, b| a == b).map(of_step).sum()
    }

    pub fn statuses(&self) -> Vec<&dyn Status> {
        self.statuses.iter().map(|status| &**status).collect()
    }

    /// The launches of the first `count` steps, and the step of each.
    pub fn launches<'b>(
        &'b self,
        mut statuses: &'b [&'b dyn Status],
        count: usize,
    ) -> (SmallVec<[Launch<'b>; 4]>, SmallVec<[usize; 16]>) {
        let mut buffers = &self.buffers[..];
        let mut offsets = &self.offsets[..];
        let mut scalars = &self.scalars[..];
        let mut updates = self.updates.iter();
        let mut launches = SmallVec::with_capacity(count);
        let mut step_of = SmallVec::with_capacity(count);
        for (at, step) in self.steps[..count].iter().enumerate() {
            let Placement { stream, ref waits, signal } = self.stage.placements[at];
            let mut waits = &waits[..];
            let programs = &self.programs[at];
            let program = step.task.as_ref().and_then(|_| programs.programs[0].as_deref().ok());
            let update = step.base_copy.as_ref().and_then(|_| updates.next());
            // A base that has donated its memory needs no copy.
            if let Some((pair, copy)) = update.filter(|[base, output]| base != output).zip(programs.copy()) {
                let arguments = Arguments { buffers: pair, offsets: &programs.copy_offsets, ..Arguments::default() };
                let waits = std::mem::take(&mut waits);
                launches.push(Launch { program: Some(copy), arguments, stream, waits, signal: None });
                step_of.push(at);
            }
            let arguments = Arguments {
                buffers: take(&mut buffers, self.stage.buffers[at].len()),
                offsets: take(&mut offsets, step.offsets.len() + programs.own_offsets().len()),
                scalars: take(&mut scalars, step.scalars.len()),
                statuses: take(&mut statuses, step.checks.len()),
                workspace: self.workspaces[stream],
            };
            launches.push(Launch { program, arguments, stream, waits, signal });
            step_of.push(at);
        }
        (launches, step_of)
    }
}

fn take<'a, T>(rest: &mut &'a [T], len: usize) -> &'a [T] {
    rest.split_off(..len).expect("every step has its own arguments")
}
