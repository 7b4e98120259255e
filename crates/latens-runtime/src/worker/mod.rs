//! The thread behind a device. It takes windows in order, and never waits for the device on a
//! reader's behalf.

mod checks;
mod collective;
mod cost;
mod evict;
mod execute;
mod faults;
mod frame;
mod orphans;
mod overtake;
mod parked;
mod plans;
mod recipes;
mod replay;
mod split;
mod stalls;
mod waiting;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, Weak};

use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded, unbounded};
use latens_ir::backend::{Backend, Download};
use latens_ir::{Result, err};

pub use self::faults::{Armed, Fault};
pub use self::recipes::missing_ancestors;
pub use self::replay::MAX_WHOLE_BYTES;
use self::split::Part;
pub use self::waiting::await_answer;
use self::waiting::receive;
use crate::device::{Device, Shared};
use crate::failure::{Check, Order, Taint};
use crate::node::{Hold, Node};
use crate::readback::{Delivery, Read, Reply};
use crate::sync::{poll_until, thread};
use crate::trace::{self, Label};
use crate::window::{MemoryPolicy, Window};

/// NVRTC runs on the worker, and recurses deeply on long kernels.
const STACK: usize = 16 << 20;

/// What a recorder sends.
#[allow(
    clippy::large_enum_variant,
    reason = "nearly all are windows, and a box is one more allocation to pass between threads"
)]
pub enum Job {
    Window(Window),
    /// Wait until the channel closes.
    Pause(Receiver<()>),
    Fault(Armed),
}

struct Worker {
    shared: Arc<Shared>,
    backend: Box<dyn Backend>,
    capacity: usize,
    jobs: Receiver<Job>,
    /// Jobs that were taken early, to see what they will need.
    backlog: VecDeque<Job>,
    /// The current window's.
    policy: MemoryPolicy,
    plans: plans::Plans,
    /// The frames that wait for the current one to recompute something.
    frames: Vec<frame::Frame>,
    evictable: evict::Evictable,
    checks: checks::Watched,
    parked: VecDeque<parked::Parked>,
    stalls: stalls::Stalls,
    epochs: overtake::Epochs,
    hot: replay::Hot,
    faults: faults::Faults,
    /// The windows so far.
    windows: u64,
    /// The front that deferred ops expand into, and the windows that it closes.
    private: (Device, Receiver<Job>),
}

/// Starts a worker, and returns once its back end has opened.
pub fn spawn(shared: Arc<Shared>) -> Result<Sender<Job>> {
    let ((sender, jobs), (opened, outcome)) = (unbounded(), bounded(1));
    let thread = thread::Builder::new().name(format!("latens-{}", shared.hardware)).stack_size(STACK);
    let hardware = shared.hardware;
    thread.spawn(move || match hardware.open() {
        Ok(backend) => {
            _ = opened.send(Ok(()));
            serve(Worker::new(shared, backend, jobs));
        }
        Err(error) => _ = opened.send(Err(error)),
    })?;
    receive(&outcome, hardware.patience())
        .unwrap_or_else(|| Err(err!(Internal, "opening {hardware} panicked")))
        .map(|()| sender)
}

/// After a panic every request is dropped, which wakes its waiter with the reason.
fn serve(mut worker: Worker) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| worker.run())) {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let error = err!(
            Internal,
            "the worker of {} has panicked: {}. Its tensors are lost; isolated() gives a new device",
            worker.shared.hardware,
            text.unwrap_or("?")
        );
        tracing::error!(%error);
        worker.checks.abandon(worker.shared.broken.get_or_init(|| error));
        let jobs = worker.jobs.clone();
        drop(worker);
        jobs.into_iter().for_each(drop);
    }
}

impl Worker {
    fn new(shared: Arc<Shared>, backend: Box<dyn Backend>, jobs: Receiver<Job>) -> Worker {
        let (sender, private_jobs) = unbounded();
        let private = (Device::with_front(&shared, sender, None), private_jobs);
        let (backlog, policy, plans, frames, evictable, checks, parked, stalls, windows) = Default::default();
        let (epochs, hot, faults) = Default::default();
        let capacity = backend.capacity();
        Worker {
            shared,
            backend,
            capacity,
            jobs,
            backlog,
            policy,
            plans,
            frames,
            evictable,
            checks,
            parked,
            stalls,
            epochs,
            hot,
            faults,
            windows,
            private,
        }
    }

    fn run(&mut self) {
        loop {
            match self.next_job() {
                Ok(Job::Window(window)) => self.run_window(window),
                Ok(Job::Pause(release)) => {
                    self.finish_stalled();
                    _ = release.recv();
                }
                Ok(Job::Fault(armed)) => self.faults.0 = Some(armed),
                Err(TryRecvError::Disconnected) if self.parked.is_empty() => {
                    self.finish_stalled();
                    return self.checks.finish();
                }
                Err(_) => {}
            }
            self.resume_stalled();
            self.run_ready_ops();
        }
    }

    /// Waits for a job, for a detached task to end, or for a deferred op to be ready.
    fn next_job(&mut self) -> Result<Job, TryRecvError> {
        let patience = self.shared.hardware.patience();
        if self.stalls.is_full() {
            self.stalls.wait(None, patience);
            return Err(TryRecvError::Empty);
        }
        if let Some(job) = self.backlog.pop_front() {
            return Ok(job);
        }
        if !self.parked.iter().all(parked::Parked::is_sync) {
            _ = poll_until(|| Ok(!self.jobs.is_empty() || self.stalls.can_resume() || self.has_ready_op()));
        } else if self.stalls.is_busy() {
            self.stalls.wait(Some(&self.jobs), patience);
        } else if self.parked.is_empty() {
            return receive(&self.jobs, patience).ok_or(TryRecvError::Disconnected);
        }
        self.jobs.try_recv()
    }

    fn run_window(&mut self, window: Window) {
        let Window { policy, ops, guards, uploads, read, exchange, deferred, charge, work } = window;
        let _span = trace::span(|| Label::new("window", format!("window of {} ops", ops.len())));
        // Under a limit nothing runs ahead. And another device may be waiting for a stalled read.
        if self.stalls.is_busy() && (policy.limit.is_some() || uploads.iter().any(|node| node.is_transfer())) {
            self.finish_stalled();
        }
        self.policy = policy;
        self.shrink_to_limit();
        // From here the frame's holds are the only ones, so a step can take an upload's memory over.
        let uploads: Vec<_> =
            uploads.into_iter().inspect(|node| self.receive_upload(node)).map(|node| Arc::downgrade(&node)).collect();
        let charge = Rc::new(charge);
        self.windows += 1;
        let mut part = Part { window: self.windows, policy, ops, guards, read, work, _charge: charge.clone() };
        self.overtake(&mut part);
        if self.is_heavy(&part) {
            // What is uploaded before the heavy work can be read during it.
            let is_unread = |node: &Arc<Node>| node.uses().holds() == 0;
            uploads
                .iter()
                .filter_map(Weak::upgrade)
                .filter(is_unread)
                .for_each(|node| _ = self.upload_or_fail(&Hold::to(&node)));
        }
        self.run_or_stall(part, uploads);
        exchange.into_iter().for_each(|exchange| self.run_exchange(*exchange));
        self.parked.extend(deferred.into_iter().map(|op| parked::Parked {
            op,
            policy,
            last_window: None,
            _charge: charge.clone(),
        }));
    }

    /// Does what follows a window's ops: its recipes, the uploads that no op needed, and its read.
    fn conclude(&mut self, mut finished: Option<frame::Frame>, uploads: &[Weak<Node>], read: Option<Read>) {
        let download = finished.as_mut().and_then(|frame| frame.download.take());
        let is_quick = uploads.is_empty() && read.as_ref().is_some_and(|read| read.node.is_resident());
        match (finished, read) {
            // The reader hears first, and the bookkeeping overlaps its wait for the device.
            (Some(frame), Some(read)) if is_quick => {
                let (reply, shared) = (self.start_read(&read, download), self.shared.clone());
                let _settling = shared.settling.lock();
                read.answer(reply);
                self.retire(frame);
            }
            (finished, read) => {
                finished.into_iter().for_each(|frame| self.retire(frame));
                uploads.iter().filter_map(Weak::upgrade).for_each(|node| _ = self.upload_or_fail(&Hold::to(&node)));
                if let Some(read) = read {
                    let reply = self.start_read(&read, download);
                    read.answer(reply);
                }
            }
        }
        self.free_orphans();
        self.checks.poll();
        trace::collect();
    }

    /// `download` is the read's, if it is already under way.
    fn start_read(&mut self, read: &Read, download: Option<Box<dyn Download>>) -> Reply {
        let (mut taint, shape) = (read.node.state.lock().taint.clone(), read.shape.clone());
        let deliver = || -> Result<Delivery> {
            let storage = self.make_resident(&read.node)?;
            Ok(match read.range.clone() {
                Some(range) => {
                    let download = download.map_or_else(|| self.backend.download(&*storage.memory, range), Ok)?;
                    Delivery::Device(storage, download)
                }
                None => Delivery::Fence(self.backend.fence()?),
            })
        };
        // A failure here is the read's: the tensor may yet be readable, say under a higher limit.
        let delivery = taint.failure().is_none().then(deliver).transpose().unwrap_or_else(|error| {
            taint = taint.join(&Taint::from(Check::failed(Order::next(), read.site, error)));
            None
        });
        Reply { shape, taint, delivery: delivery.unwrap_or_default() }
    }

    /// The most bytes that may be in use.
    fn budget(&self) -> usize {
        self.policy.limit.map_or(self.capacity, |limit| self.capacity.min(limit.try_into().unwrap_or(usize::MAX)))
    }

    fn bytes_in_use(&self) -> usize {
        self.shared.counters.bytes_in_use.get() as usize
    }
}
