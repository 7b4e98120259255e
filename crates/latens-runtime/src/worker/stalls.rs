//! Keeps the worker going while a task that waits for the device runs on a thread of its own.
//!
//! One such task runs at a time. What depends on it is stalled, in order, and everything else overtakes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use crossbeam_channel::{Receiver, Select, Sender, bounded, unbounded};
use foldhash::HashSet;
use latens_ir::backend::Detached;
use latens_ir::{Result, Site, err};
use latens_plan::OpKind;

use super::split::{Part, may_detach};
use super::waiting::{receive, watch};
use super::{Job, STACK, Worker};
use crate::failure::Order;
use crate::node::{Hold, Node};
use crate::storage::Storage;

/// With this many windows stalled the worker takes no more, which bounds what is computed early.
const MAX_STALLED: usize = 16;

/// A task, the memory that it uses, and where its outcome goes.
type Errand = (Detached, Vec<Arc<Storage>>, Sender<Result<()>>);

struct Running {
    result: Hold,
    site: Site,
    window: u64,
    outcome: Receiver<Result<()>>,
}

#[derive(Default)]
pub struct Stalls {
    thread: Option<Sender<Errand>>,
    running: Option<Running>,
    /// There are none unless a task is running.
    stalled: Vec<Part>,
    /// The nodes that the task and those parts are to make. They hold each of them.
    pending: HashSet<*const Node>,
    /// The number of the window whose ops are being run.
    window: u64,
}

impl Stalls {
    pub fn start(&mut self, job: Detached, memory: Vec<Arc<Storage>>, result: Hold, site: Site) -> Result<()> {
        let patience = memory[0].owner.hardware.patience();
        let thread = match &self.thread {
            Some(thread) => thread,
            None => {
                let (sender, errands) = unbounded::<Errand>();
                std::thread::Builder::new().name("latens-solver".into()).stack_size(STACK).spawn(move || {
                    while let Some((job, memory, reply)) = receive(&errands, patience) {
                        let outcome = catch_unwind(AssertUnwindSafe(job));
                        drop(memory);
                        _ = reply.send(outcome.unwrap_or_else(|_| Err(err!(Internal, "a factorisation has panicked"))));
                    }
                })?;
                self.thread.insert(sender)
            }
        };
        let (reply, outcome) = bounded(1);
        // The thread outlives its channel.
        _ = thread.send((job, memory, reply));
        self.pending.insert(Arc::as_ptr(&result));
        self.running = Some(Running { result, site, window: self.window, outcome });
        Ok(())
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_full(&self) -> bool {
        self.stalled.len() >= MAX_STALLED
    }

    pub fn can_resume(&self) -> bool {
        self.running.as_ref().is_some_and(|running| !running.outcome.is_empty())
    }

    /// Whether nothing is left to do of the windows up to this one.
    pub fn has_passed(&self, window: u64) -> bool {
        self.running.iter().all(|running| running.window > window)
            && self.stalled.iter().all(|part| part.window > window)
    }

    /// Waits until the task has ended, or `jobs` has news.
    pub fn wait(&self, jobs: Option<&Receiver<Job>>, patience: Duration) {
        let mut select = Select::new();
        let Some(running) = &self.running else { return };
        select.recv(&running.outcome);
        jobs.into_iter().for_each(|jobs| _ = select.recv(jobs));
        if watch(patience, || select.try_ready().map_or(Poll::Pending, Poll::Ready)).is_pending() {
            select.ready();
        }
    }

    pub fn is_pending(&self, node: &Node) -> bool {
        self.is_busy() && self.pending.contains(&std::ptr::from_ref(node))
    }
}

impl Worker {
    /// Runs what can be run of `part`, and stalls the rest.
    pub(super) fn run_or_stall(&mut self, mut part: Part, mut uploads: Vec<Weak<Node>>) {
        (self.policy, self.stalls.window) = (part.policy, part.window);
        loop {
            let stalls = &self.stalls;
            let splits = part.policy.limit.is_none()
                && (stalls.is_busy() || part.ops.graph.structure.ops.iter().any(may_detach));
            let (ops, guards) = match splits {
                true => part.take_ready(|node| stalls.is_pending(node), stalls.is_busy()),
                false => (std::mem::take(&mut part.ops), std::mem::take(&mut part.guards)),
            };
            let is_made_later = |node: &Arc<Node>| part.made().any(|made| Arc::ptr_eq(made, node));
            let finished = (ops.len() > 0).then(|| self.run_ops(ops, guards, splits, part.read.as_ref()));
            let is_stalled =
                part.read.as_ref().is_some_and(|read| self.stalls.is_pending(&read.node) || is_made_later(&read.node));
            self.conclude(finished, &std::mem::take(&mut uploads), part.read.take_if(|_| !is_stalled));
            if part.read.is_none() && part.ops.len() == 0 {
                return;
            }
            if self.stalls.is_busy() {
                self.stalls.pending.extend(part.made().map(|node| Arc::as_ptr(node)));
                return self.stalls.stalled.push(part);
            }
        }
    }

    /// If the task has ended, runs what was waiting for it.
    #[inline]
    pub(super) fn resume_stalled(&mut self) {
        if !self.stalls.can_resume() {
            return;
        }
        let Some(Running { result, site, outcome, .. }) = self.stalls.running.take() else { return };
        if let Ok(Err(error)) = outcome.try_recv() {
            let (failure, mut state) = (self.checks.fail(Order::next(), site, error), result.state.lock());
            state.taint = state.taint.join(&failure);
        }
        drop(result);
        self.stalls.pending.clear();
        std::mem::take(&mut self.stalls.stalled).into_iter().for_each(|part| self.run_or_stall(part, Vec::new()));
    }

    pub(super) fn finish_stalled(&mut self) {
        while self.stalls.is_busy() {
            self.stalls.wait(None, self.shared.hardware.patience());
            self.resume_stalled();
        }
    }
}

impl Part {
    /// The nodes that its ops make.
    fn made(&self) -> impl Iterator<Item = &Hold> {
        let values = self.ops.graph.structure.ops.iter().zip(&self.ops.nodes);
        values.filter(|(op, _)| op.kind != OpKind::Input).flat_map(|(_, node)| node)
    }
}
