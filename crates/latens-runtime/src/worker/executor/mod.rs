//! Runs windows on the back end: plans them, finds their memory, launches them, and deals with what fails.
//!
//! There is one way to run anything. A plan goes to the device stage by stage, and a replay is a stage that the back end
//! has seen before. A stage that cannot be run whole is run as stages of one step. A step that cannot be run is planned
//! again by itself, with less fusion, until one op is left to take the blame.

mod compiled;
mod frame;
mod launch;
mod plans;
mod programs;
mod recurring;
mod rewrites;
mod stage;
mod trend;

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use latens_ir::backend::{Backend, Fence};
use latens_ir::memory::{HostSource, Memory};
use latens_ir::{Error, ErrorKind, Result, err};
use latens_plan::{Stage, Step};

use self::compiled::{Compiled, StageState};
use self::frame::{Frame, Pace, Purpose};
use self::plans::Plans;
use self::programs::Compiler;
use self::rewrites::Rewrites;
use super::checks::Checks;
use super::memory::{Forecast, MemoryManager, NextUses};
use super::queue::{HelperTask, Queue};
use crate::faults::{Armed, Fault, Faults};
use crate::graph::{Hold, Node, Order, Residence, Storage, Upload, Window};
use crate::record::{Delivery, Read, Shared};
use crate::trace::{self, Label};

pub struct Executor {
    /// First, so that programs go before their back end.
    plans: Plans,
    rewrites: Rewrites,
    backend: Box<dyn Backend>,
    faults: Faults,
    shared: Arc<Shared>,
    /// The frames that wait for the running one. Recomputes can nest too deeply for the thread's own stack.
    frames: Vec<Frame>,
}

/// The executor, with what it borrows for one piece of work.
pub struct Execution<'a> {
    executor: &'a mut Executor,
    memory: &'a mut MemoryManager,
    checks: &'a mut Checks,
    queue: &'a Queue,
    /// What the queue needs, once eviction has asked.
    queued: OnceCell<NextUses>,
    /// The bytes that are about to be read.
    wanted: Option<(*const Node, Range<usize>)>,
    outcome: Outcome,
}

/// What a window leaves to be done.
#[derive(Default)]
pub struct Outcome {
    /// That of its read, if the launches have started it.
    pub delivery: Option<Delivery>,
    /// A blocking task.
    pub task: Option<HelperTask>,
}

/// What memory is to be had for.
enum Contents<'a> {
    Unspecified,
    Scratch,
    Upload(&'a dyn HostSource),
}

impl Executor {
    pub fn new(shared: &Arc<Shared>, backend: Box<dyn Backend>) -> Executor {
        Executor {
            plans: Plans::new(shared),
            rewrites: Rewrites::new(shared),
            backend,
            faults: Faults::default(),
            shared: shared.clone(),
            frames: Vec::new(),
        }
    }

    pub fn begin<'a>(
        &'a mut self,
        memory: &'a mut MemoryManager,
        checks: &'a mut Checks,
        queue: &'a Queue,
    ) -> Execution<'a> {
        Execution {
            executor: self,
            memory,
            checks,
            queue,
            queued: OnceCell::new(),
            wanted: None,
            outcome: Outcome::default(),
        }
    }

    /// A fence behind all work so far.
    pub fn fence(&mut self) -> Result<Arc<dyn Fence>> {
        self.backend.fence()
    }

    pub fn arm(&mut self, fault: Armed) {
        self.faults.0 = Some(fault);
    }
}

impl Execution<'_> {
    /// Runs the user's ops. Whatever fails, fails only the tensors that need it. If the window `starts_task`, that is
    /// left to the caller.
    pub fn run_window(&mut self, mut window: Box<Window>, read: Option<&Read>, starts_task: bool) -> Outcome {
        self.memory.shrink_to_limit(&|| forecast(None, &self.executor.frames, self.queue, &self.queued));
        if window.len() == 0 {
            self.executor.shared.spare_windows.put(window);
            return Outcome::default();
        }
        self.checks.open(&mut window, &mut *self.executor.backend);
        let checks = window.checks.clone();
        if window.reads_borrowed() {
            window.demand_all();
        }
        let mut spliced = self.memory.splice_recipes(&mut window);
        self.executor.rewrites.apply(&mut window, &mut spliced);
        self.wanted = read.and_then(|read| Some((Arc::as_ptr(&read.node), read.range.clone()?)));
        self.executor.frames.push(Frame { spliced, may_detach: starts_task, ..Frame::new(window, Purpose::Recorded) });
        self.run_frames().expect("a recorded frame gives its failures to its tensors");
        if !checks.is_empty() {
            match self.fence() {
                Ok(fence) => checks.iter().for_each(|(_, check)| check.launched(fence.clone())),
                Err(error) => checks.iter().for_each(|(_, check)| check.fail(error.clone())),
            }
        }
        std::mem::take(&mut self.outcome)
    }

    /// The storage of `node`, which is uploaded or recomputed if need be.
    pub fn make_resident(&mut self, node: &Arc<Node>) -> Result<Arc<Storage>> {
        let _hold = Hold::to(node);
        if !node.is_resident() && node.has_recipe() {
            let _span = trace::span(|| Label::new("recompute", format!("recompute {} bytes", node.bytes())));
            self.memory.note_miss(node);
            self.push_recompute_frames(node);
            self.run_frames()?;
        }
        self.memory.touch(node).map_or_else(|| self.upload(node, None), Ok)
    }

    /// Starts to answer a read.
    pub fn deliver(&mut self, read: &Read) -> Result<Delivery> {
        let storage = self.make_resident(&read.node)?;
        if read.lends {
            return Ok(Delivery::Loan(self.fence()?, storage));
        }
        let Some(range) = read.range.clone() else { return self.fence().map(Delivery::Fence) };
        // SAFETY: the delivery holds the storage, and nothing frees or writes to storage that has another owner.
        let download = unsafe { self.executor.backend.download(storage.slice.part(range)) }?;
        Ok(Delivery::Device(download, storage))
    }

    /// Fails a staged node at once if its source is already unreadable, so that even ops which never load it fail.
    pub fn probe_upload(&mut self, node: &Node) {
        let mut state = node.state.lock();
        let Residence::Staged(upload) = &state.residence else { return };
        if let Err(error) = upload.source.read_at(0, &mut []) {
            let upload = state.take_upload().expect("it is staged");
            drop(state);
            self.fail_upload(node, &upload, error);
        }
    }

    /// Does the node's upload, if it is staged. Returns false if that has failed it.
    pub fn upload_or_fail(&mut self, node: &Arc<Node>) -> bool {
        let Some(Err(error)) = node.is_staged().then(|| self.upload(node, None)) else { return true };
        let upload = node.state.lock().take_upload();
        upload.into_iter().for_each(|upload| self.fail_upload(node, &upload, error.clone()));
        false
    }

    /// Counted memory with unspecified contents.
    pub fn allocate(&mut self, bytes: usize) -> Result<Arc<Storage>> {
        self.reserve(bytes, Contents::Unspecified, None)
    }

    /// A fence behind all work so far.
    pub fn fence(&mut self) -> Result<Arc<dyn Fence>> {
        self.executor.fence()
    }

    /// Runs the frames on the stack, from the top. It fails if a recompute does that no recorded frame asked for.
    fn run_frames(&mut self) -> Result<()> {
        while let Some(mut frame) = self.executor.frames.pop() {
            match self.run_frame(&mut frame) {
                Ok(None) => self.executor.shared.spare_windows.put(frame.finish()),
                Ok(Some(Detour::Split(child))) => self.executor.frames.extend([frame, *child]),
                Ok(Some(Detour::Recompute(node))) => {
                    if frame.purpose == Purpose::Recorded {
                        self.memory.note_miss(&node);
                    }
                    self.executor.frames.push(frame);
                    self.push_recompute_frames(&node);
                }
                Err(error) => {
                    let frames = &mut self.executor.frames;
                    let asker = frames.iter().rposition(|frame| frame.purpose == Purpose::Recorded);
                    frames.truncate(asker.map_or(0, |asker| asker + 1));
                    frames.last_mut().ok_or_else(|| error.clone())?.error = Some(error.clone());
                }
            }
        }
        Ok(())
    }

    fn push_recompute_frames(&mut self, node: &Arc<Node>) {
        let windows = self.memory.rebuild(node).into_iter();
        self.executor.frames.extend(windows.map(|window| Frame::new(window, Purpose::Recompute)));
    }

    /// Runs a frame until it ends, or something else has to run first. Only a recompute can fail.
    fn run_frame(&mut self, frame: &mut Frame) -> Result<Option<Detour>> {
        let compiled = self.plan(frame);
        let plan = &compiled.plan;
        while let Some(step) = plan.steps.get(frame.step) {
            let is_whole = frame.pace == Pace::Stages;
            let outcome = if let Some(error) = frame.error.take() {
                Err(error)
            } else if frame.pace == Pace::Wary && frame.needs_failure(step) {
                frame.pinned.clear();
                return Ok(Some(Detour::Split(Box::new(frame.split_off(&compiled, frame.fusion)))));
            } else if is_whole {
                self.run_stage(frame, &compiled, &plan.stages[frame.stage], &compiled.stages[frame.stage])
            } else {
                let stage = Stage::of_one(&frame.window.graph, &plan.steps, frame.step);
                self.run_stage(
                    frame,
                    &compiled,
                    &stage,
                    &StageState::new(&stage, &frame.window.graph, &compiled.programs),
                )
            };
            match outcome {
                Ok(None) => {}
                Ok(Some(missing)) => return Ok(Some(Detour::Recompute(missing))),
                Err(error) => {
                    if let Some(child) = self.recover(frame, &compiled, error)? {
                        return Ok(Some(Detour::Split(Box::new(child))));
                    }
                }
            }
        }
        Ok(None)
    }

    /// The frame's plan, which is looked up on first use.
    fn plan(&mut self, frame: &mut Frame) -> Rc<Compiled> {
        if let Some(compiled) = &frame.compiled {
            return compiled.clone();
        }
        let Executor { plans, backend, faults, .. } = self.executor;
        let queued = || self.queue.upcoming().filter_map(|(window, _)| Some(&window?.graph)).collect();
        let compiler = Compiler { backend: &mut **backend, faults };
        let compiled = plans.get(&frame.window.graph, self.memory.options(frame.fusion), compiler, &queued);
        self.memory.attach_recipes(&mut frame.window, &compiled.plan, frame.purpose == Purpose::Recorded);
        frame.compiled.insert(compiled).clone()
    }

    /// Goes on after the next launches have failed: with fewer at once, with less fusion, or without their results.
    fn recover(&mut self, frame: &mut Frame, compiled: &Compiled, error: Error) -> Result<Option<Frame>> {
        frame.pinned.clear();
        if frame.is_in_long_stage(compiled) {
            frame.pace = Pace::Steps;
            return Ok(None);
        }
        let step = &compiled.plan.steps[frame.step];
        if frame.needs_failure(step) {
            return Ok(Some(frame.split_off(compiled, frame.fusion)));
        }
        let room = (error.kind() == ErrorKind::OutOfMemory).then(|| self.memory.budget());
        if let Some(fusion) = frame.less_fusion(step, room) {
            return Ok(Some(frame.split_off(compiled, fusion)));
        }
        if frame.purpose == Purpose::Recompute {
            return Err(error);
        }
        frame.pace = Pace::Wary;
        // An upload that does not fit is the op at fault, and not the step that first needs it.
        if step.inputs.iter().filter_map(|&input| frame.window.node(input)).all(|node| self.upload_or_fail(node)) {
            self.fail_step(frame, step, &error);
            frame.release(step.last_uses.iter().copied());
            frame.advance(1, compiled);
        }
        Ok(None)
    }

    fn fail_step(&mut self, frame: &mut Frame, step: &Step, error: &Error) {
        // An earlier tensor keeps its recipe, for a later step to try.
        let outputs = step.outputs.iter().map(|output| output.value).filter(|value| !frame.spliced.contains(value));
        let outputs = Vec::from_iter(outputs);
        if let Some(&first) = outputs.first() {
            let failure = self.checks.fail(Order::next(), frame.window.site(first), error.clone());
            // Their recipes stay: a healthy result that one was fused into may be recomputed through it.
            outputs.iter().for_each(|&output| frame.window.ensure_node(output).add_taint(&failure));
        }
        step.checks.iter().for_each(|&check| frame.window.check(check).fail(error.clone()));
    }

    /// Copies a node's known or staged elements to the device. Only a want of memory leaves it staged.
    fn upload(&mut self, node: &Arc<Node>, frame: Option<&Frame>) -> Result<Arc<Storage>> {
        let _span = trace::span(|| Label::new("upload", format!("upload {} bytes", node.bytes())));
        let staged = node.state.lock().take_upload();
        let storage = match (staged, node.known_bytes()) {
            (Some(upload), _) => match self.reserve(node.bytes(), Contents::Upload(&*upload.source), frame) {
                Ok(storage) => storage,
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    node.set_residence(Residence::Staged(upload));
                    return Err(error);
                }
                Err(error) => {
                    self.fail_upload(node, &upload, error.clone());
                    return Err(error);
                }
            },
            (None, Some(bytes)) => self.reserve(node.bytes(), Contents::Upload(&bytes), frame)?,
            (None, None) => {
                let failure = node.state.lock().taint.failure().map(|check| check.deferred_error());
                return Err(failure.unwrap_or_else(|| err!(Internal, "a tensor of shape {:?} has no data", node.shape)));
            }
        };
        self.memory.fill(node, storage.clone());
        Ok(storage)
    }

    fn fail_upload(&mut self, node: &Node, upload: &Upload, error: Error) {
        node.add_taint(&self.checks.fail(upload.order, upload.site, error));
    }

    /// Counted memory. `running` is the frame that needs it, which is not on the stack.
    fn reserve(&mut self, bytes: usize, contents: Contents, running: Option<&Frame>) -> Result<Arc<Storage>> {
        let Executor { backend, faults, frames, .. } = self.executor;
        let mut allocate = |bytes: usize, budget: usize| -> Result<Arc<dyn Memory>> {
            faults.pass(Fault::Allocation)?;
            match contents {
                Contents::Unspecified | Contents::Scratch => backend.allocate(bytes, budget),
                Contents::Upload(source) => backend.upload(source, bytes, budget),
            }
        };
        let room = self.memory.budget();
        let foresee = || {
            // A recompute that fails hands its error to the recorded frame that asked for it.
            let is_recorded = |frame: &&Frame| frame.purpose == Purpose::Recorded;
            let asker = running.and_then(|running| frames.iter().chain([running]).rfind(is_recorded));
            let can_shrink = running.into_iter().chain(asker).any(|frame| frame.can_shrink(room));
            Forecast { can_shrink, ..forecast(running, frames, self.queue, &self.queued) }
        };
        match contents {
            Contents::Scratch => self.memory.reserve_scratch(bytes, &mut allocate, &foresee),
            _ => self.memory.reserve(bytes, &mut |budget| allocate(bytes, budget), &foresee),
        }
    }
}

/// What has to run before a frame can go on.
enum Detour {
    /// The recipes of an input.
    Recompute(Arc<Node>),
    /// One of its steps, in smaller pieces.
    Split(Box<Frame>),
}

/// How soon the frames and the queue read each node.
fn forecast<'a>(
    running: Option<&Frame>,
    frames: &[Frame],
    queue: &Queue,
    queued: &'a OnceCell<NextUses>,
) -> Forecast<'a> {
    let mut uses = NextUses::default();
    for frame in running.into_iter().chain(frames.iter().rev()) {
        if uses.is_full() {
            break;
        }
        frame.foresee(&mut uses);
    }
    let queued = queued.get_or_init(|| {
        let mut uses = NextUses::default();
        for (window, read) in queue.upcoming() {
            if uses.is_full() {
                break;
            }
            window.into_iter().for_each(|window| uses.add_window(window));
            uses.add_step(read.map(|read| &*read.node));
        }
        uses
    });
    Forecast { running: uses, queued, can_shrink: false }
}
