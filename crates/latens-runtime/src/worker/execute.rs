//! Runs the steps of a plan: finds their inputs, allocates their outputs, and launches them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use latens_ir::backend::{Arguments, Backend, Detached, Memory, Program, Status};
use latens_ir::layout::numel;
use latens_ir::{ErrorKind, Result, err};
use latens_plan::{Output, Step};
use smallvec::SmallVec;

use super::Worker;
use super::faults::Fault;
use super::frame::Frame;
use crate::failure::Taint;
use crate::node::{Hold, Node, Origin, State, Upload};
use crate::storage::Storage;
use crate::trace::{self, Label};

impl Worker {
    /// Runs steps until the plan ends or one needs a node that must first be recomputed.
    pub(super) fn run_steps(&mut self, frame: &mut Frame) -> Result<Option<Arc<Node>>> {
        let (compiled, mut weight) = (self.plan(frame), 0);
        while let Some(step) = compiled.plan.steps.get(frame.next) {
            if let Some(missing) = self.pin_inputs(frame, step)? {
                return Ok(Some(missing));
            }
            self.before_work(compiled.weights[frame.next], &mut weight);
            self.run_step(frame, step, &compiled.programs[frame.next])?;
            frame.next += 1;
        }
        Ok(None)
    }

    fn pin_inputs(&mut self, frame: &mut Frame, step: &Step) -> Result<Option<Arc<Node>>> {
        frame.pinned.resize(step.inputs.len(), None);
        let node = |frame: &Frame, at: usize| {
            Arc::clone(frame.ops.nodes[step.inputs[at].index()].as_ref().expect("it is held"))
        };
        for (pin, input) in frame.pinned.iter_mut().zip(&step.inputs).filter(|(pin, _)| pin.is_none()) {
            *pin = frame.ops.nodes[input.index()].as_ref().and_then(|node| self.evictable.touch(node));
        }
        while let Some(at) = frame.pinned.iter().position(Option::is_none) {
            let node = node(frame, at);
            frame.pinned[at] = Some(match self.evictable.touch(&node) {
                // A product may read one upload twice.
                Some(storage) => storage,
                None if node.state.lock().recipe().is_some() => return Ok(Some(node)),
                None => self.upload(&node, Some(frame))?,
            });
        }
        Ok(None)
    }

    fn run_step(&mut self, frame: &mut Frame, step: &Step, programs: &[Result<Box<dyn Program>>]) -> Result<()> {
        // Work that is overtaken may still be reading the inputs.
        let may_take = !frame.owes_recipes && !self.epochs.is_overtaking();
        let is_spare = |at: usize| frame.ops.nodes[step.inputs[at].index()].as_deref().is_some_and(is_last_reader);
        let bytes = |place: usize| frame.ops.graph.structure.bytes(step.outputs[place].value);
        let (mut outputs, mut taken) = (SmallVec::<[Arc<Storage>; 4]>::new(), SmallVec::<[_; 4]>::new());
        for (place, output) in step.outputs.iter().enumerate() {
            let spare = output.takeovers.iter().find_map(|&at| {
                let pin =
                    frame.pinned[at].as_ref().filter(|pin| may_take && is_spare(at) && Arc::strong_count(pin) == 2)?;
                taken.push((place, at));
                Some(pin.clone())
            });
            outputs.push(spare.map_or_else(|| self.allocate(bytes(place), Some(frame)), Ok)?);
        }
        // For a task too large to compile, a failed allocation above has said it better.
        let programs = programs.iter().map(|program| program.as_deref().map_err(Clone::clone));
        let programs = programs.collect::<Result<SmallVec<[_; 4]>>>()?;
        let (task, copies) = programs.split_at(usize::from(step.task.is_some()));
        let workspace = task.first().map(|program| program.workspace()).filter(|&bytes| bytes > 0);
        let workspace = workspace.map(|bytes| self.allocate(bytes, Some(frame))).transpose()?;
        // Making room may have given an input a new use, or taken its recipe.
        while let Some(at) = taken.iter().position(|&(_, at)| !is_spare(at)) {
            let (place, _) = taken.swap_remove(at);
            outputs[place] = self.allocate(bytes(place), Some(frame))?;
        }
        self.faults.pass(Fault::Launch)?;
        let start = trace::is_on().then(|| self.backend.stamp().ok()).flatten();
        if let (Some(seed), Some(target)) = (&step.seed, outputs.last())
            && let Some(base) = frame.pinned[seed.base].as_ref().filter(|base| !Arc::ptr_eq(base, target))
        {
            let buffers = &[&*base.memory, &*target.memory];
            for (program, &(_, offset)) in copies.iter().zip(&seed.copies) {
                program.launch(&Arguments {
                    buffers,
                    offsets: &[offset],
                    scalars: &[],
                    statuses: &[],
                    workspace: None,
                })?;
                self.shared.counters.kernels_launched.add(1);
            }
        }
        if let Some(&program) = task.first() {
            match launch(frame, step, program, &outputs, workspace.as_deref())? {
                Some(job) if frame.may_detach => {
                    let memory = frame.pinned.iter().flatten().chain(&outputs).cloned().chain(workspace).collect();
                    let value = step.outputs[0].value;
                    let site = frame.ops.sites[value.index()];
                    let job = traced(job, trace::is_on().then(|| frame.label(step)));
                    self.stalls.start(job, memory, frame.node(value).clone(), site)?;
                }
                Some(job) => job()?,
                None => {}
            }
            self.shared.counters.kernels_launched.add(1);
        }
        if let Some((start, Ok(end))) = start.map(|start| (start, self.backend.stamp())) {
            trace::launched(&self.shared.name, frame.label(step), [start, end]);
        }
        frame.pinned.clear();
        step.outputs.iter().zip(outputs).for_each(|(output, storage)| self.fill_output(frame, output, storage));
        if !frame.owes_recipes {
            step.last_uses.iter().for_each(|value| frame.ops.nodes[value.index()] = None);
        }
        Ok(())
    }

    /// Gives an output, and its repeats, the storage that has been written.
    pub(super) fn fill_output(&mut self, frame: &mut Frame, output: &Output, storage: Arc<Storage>) {
        storage.epoch.store(self.epochs.current(), Relaxed);
        for &repeat in &output.repeats {
            // Shared storage could never be evicted, and a repeat with a recipe needs none.
            let node = frame.node(repeat);
            if self.policy.limit.is_none() || node.state.lock().recipe().is_none() {
                self.evictable.fill(node, storage.clone());
            }
        }
        self.evictable.fill(frame.node(output.value), storage);
    }

    /// The storage of `node`, which is uploaded or recomputed if need be.
    pub(super) fn make_resident(&mut self, node: &Arc<Node>) -> Result<Arc<Storage>> {
        let _hold = Hold::to(node);
        let is_missing = {
            let state = node.state.lock();
            state.storage.is_none() && state.recipe().is_some()
        };
        if is_missing {
            self.recompute(node)?;
        }
        self.evictable.touch(node).map_or_else(|| self.upload(node, None), Ok)
    }

    /// Waits for the bytes of an upload from another device, or fails its node.
    pub(super) fn receive_upload(&mut self, node: &Node) {
        let Some(Upload { from, site, order }) = node.state.lock().history().upload.take().map(|upload| *upload) else {
            return;
        };
        let from = match from {
            Origin::Host(_) | Origin::Peer(..) => Ok(from),
            Origin::Device(readback) => readback.origin(&*self.backend).map_err(Taint::from),
            Origin::Fault => Err(self.checks.fail(order, site, err!(Device, "this failure was simulated"))),
        };
        let mut state = node.state.lock();
        match from {
            Ok(from) => state.history().upload = Some(Box::new(Upload { from, site, order })),
            Err(failure) => state.taint = failure,
        }
    }

    /// Does the node's upload, if it has one waiting. Returns false if that has now failed it.
    pub(super) fn upload_or_fail(&mut self, node: &Arc<Node>) -> bool {
        let is_waiting = node.state.lock().history.as_ref().is_some_and(|history| history.upload.is_some());
        let Some(Err(error)) = is_waiting.then(|| self.upload(node, None)) else { return true };
        let mut state = node.state.lock();
        if let Some(Upload { site, order, .. }) = state.history().upload.take().map(|upload| *upload) {
            state.taint = self.checks.fail(order, site, error);
        }
        false
    }

    /// Copies a node's known value or waiting upload to the device.
    pub(super) fn upload(&mut self, node: &Arc<Node>, frame: Option<&Frame>) -> Result<Arc<Storage>> {
        let _span = trace::span(|| Label::new("upload", format!("upload {} bytes", node.bytes())));
        let storage =
            self.allocate_by(|backend, budget| backend.allocate_upload(node.bytes(), budget), node.bytes(), frame)?;
        if let Some(lanes) = &node.known {
            let elements = lanes[..numel(&node.shape)].iter();
            let bytes: Vec<u8> =
                elements.flat_map(|bits| bits.to_le_bytes().into_iter().take(node.dtype.size())).collect();
            self.backend.upload(&*storage.memory, &bytes)?;
        } else {
            let upload = node.state.lock().history().upload.take();
            let copied = match upload.as_ref().map(|upload| &upload.from) {
                Some(Origin::Host(bytes)) => self.backend.upload(&*storage.memory, (**bytes).as_ref()),
                Some(Origin::Peer(source, download)) => {
                    self.backend.adopt(&*storage.memory, &*source.memory, &**download)
                }
                _ => {
                    let failure = node.state.lock().taint.failure().map(|check| check.tell(None));
                    return Err(
                        failure.unwrap_or_else(|| err!(Internal, "a tensor of shape {:?} has no data", node.shape))
                    );
                }
            };
            copied.inspect_err(|_| node.state.lock().history().upload = upload)?;
        }
        storage.epoch.store(self.epochs.current(), Relaxed);
        self.evictable.fill(node, storage.clone());
        Ok(storage)
    }

    pub(super) fn allocate(&mut self, bytes: usize, frame: Option<&Frame>) -> Result<Arc<Storage>> {
        self.allocate_by(|backend, budget| backend.allocate(bytes, budget), bytes, frame)
    }

    /// Counted memory within the limit. It evicts, if that is allowed, until the bytes fit.
    fn allocate_by(
        &mut self,
        allocate: impl Fn(&mut dyn Backend, usize) -> Result<Box<dyn Memory>>,
        bytes: usize,
        frame: Option<&Frame>,
    ) -> Result<Arc<Storage>> {
        let budget = self.budget();
        loop {
            if self.bytes_in_use().saturating_add(bytes) <= budget {
                match self.faults.pass(Fault::Allocation).and_then(|()| allocate(&mut *self.backend, budget)) {
                    Ok(memory) => return Ok(Storage::new(memory, &self.shared)),
                    Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                    Err(_) => {}
                }
            }
            if bytes > budget || !(self.hot.shrink(0, 0) || self.forget_orphans() || self.evict_one(frame)) {
                let (in_use, hardware) = (self.bytes_in_use(), self.shared.hardware);
                let whose = if budget < self.capacity { "the memory limit" } else { "the size of the device" };
                let hint = if self.policy.keeps_recipes {
                    ""
                } else {
                    "; with set_drop_enabled(true), tensors can be evicted"
                };
                return Err(err!(
                    OutOfMemory,
                    "{hardware} is out of memory: {bytes} bytes asked for, {in_use} in use, {budget} allowed by {whose}{hint}"
                ));
            }
        }
    }
}

/// Whether nothing will read the node's present storage once its one hold is let go.
pub fn is_last_reader(node: &Arc<Node>) -> bool {
    let uses = node.uses();
    let can_go = |state: &State| state.recipe().is_some() && !state.is_kept();
    let is_spare = || !uses.is_in_recipe() || Arc::strong_count(node) == 1 || can_go(&node.state.lock());
    !uses.has_handles() && uses.holds() == 1 && is_spare()
}

/// The same job, as an event of the thread that runs it if it has a label.
fn traced(job: Detached, label: Option<Label>) -> Detached {
    let Some(label) = label else { return job };
    Box::new(|| {
        let _span = trace::span(|| label);
        job()
    })
}

/// Starts the step's task, unless it is one to detach.
fn launch(
    frame: &Frame,
    step: &Step,
    program: &dyn Program,
    outputs: &[Arc<Storage>],
    workspace: Option<&Storage>,
) -> Result<Option<Detached>> {
    let buffers: SmallVec<[&dyn Memory; 16]> =
        frame.pinned.iter().flatten().chain(outputs).map(|storage| &*storage.memory).collect();
    let offsets: SmallVec<[usize; 16]> = frame.offsets(step).collect();
    let scalars: SmallVec<[u64; 16]> = frame.scalars(step).collect();
    let statuses: SmallVec<[&dyn Status; 2]> = frame.statuses(step).collect();
    let workspace = workspace.map(|storage| &*storage.memory);
    let arguments =
        Arguments { buffers: &buffers, offsets: &offsets, scalars: &scalars, statuses: &statuses, workspace };
    program.detach(&arguments)?.map_or_else(|| program.launch(&arguments).map(|()| None), |job| Ok(Some(job)))
}
