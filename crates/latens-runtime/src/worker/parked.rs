//! Deferred ops that wait on the worker, which runs other windows meanwhile.

use std::rc::Rc;
use std::sync::Arc;

use latens_ir::{Result, err};

use super::{Job, Worker};
use crate::call;
use crate::deferred::{Action, Deferred, Expand, Promise};
use crate::failure::Taint;
use crate::pressure::Charge;
use crate::readback::{Readback, Reply};
use crate::value::{Placed, Source, Value};
use crate::window::MemoryPolicy;

pub struct Parked {
    pub op: Deferred,
    pub policy: MemoryPolicy,
    /// For a sync, the number of the last window that it waits for, once that is known.
    pub last_window: Option<u64>,
    /// Its window counts as queued until its last deferred op has run.
    pub _charge: Rc<Option<Charge>>,
}

impl Parked {
    fn is_ready(&mut self) -> bool {
        let has_shape = |input: &Source| !matches!(input, Source::Promised(promise) if promise.outcome().is_none());
        self.op.inputs.iter().all(has_shape) && self.op.arrays.iter_mut().all(Readback::is_ready)
    }

    pub fn is_sync(&self) -> bool {
        matches!(self.op.action, Action::Sync(_))
    }
}

impl Worker {
    pub(super) fn has_ready_op(&mut self) -> bool {
        self.parked.iter_mut().any(|parked| !parked.is_sync() && parked.is_ready())
    }

    /// Runs every parked op that can run. Users can see what they record from the moment that it is
    /// recorded, so the private window is closed and run before any other.
    pub(super) fn run_ready_ops(&mut self) {
        let mut progress = !self.parked.is_empty();
        while std::mem::take(&mut progress) {
            for mut parked in std::mem::take(&mut self.parked) {
                if !parked.is_sync() && parked.is_ready() {
                    self.run_deferred(parked);
                    self.run_private_windows();
                    progress = true;
                } else {
                    self.parked.push_back(parked);
                }
            }
            self.close_private_window();
        }
        let Some(earliest) = self
            .parked
            .iter()
            .any(Parked::is_sync)
            .then(|| self.parked.iter().filter(|parked| !parked.is_sync()).map(|parked| parked.op.order).min())
        else {
            return;
        };
        self.free_orphans();
        for mut parked in std::mem::take(&mut self.parked) {
            let is_due = earliest.is_none_or(|order| order > parked.op.order);
            match parked.op.action {
                Action::Sync(reply)
                    if is_due && self.stalls.has_passed(*parked.last_window.get_or_insert(self.windows)) =>
                {
                    _ = reply.send((self.backend.fence(), self.checks.suspects()));
                }
                _ => self.parked.push_back(parked),
            }
        }
    }

    fn close_private_window(&mut self) {
        self.private.0.flush();
        self.run_private_windows();
    }

    fn run_private_windows(&mut self) {
        while let Ok(Job::Window(window)) = self.private.1.try_recv() {
            self.run_window(window);
        }
    }

    fn run_deferred(&mut self, Parked { op, policy, _charge, .. }: Parked) {
        let Deferred { site, order, inputs, arrays, action } = op;
        let device = self.private.0.clone();
        device.recorder().set_policy(policy);
        let mut failure = Taint::default();
        let mut values = Vec::new();
        for input in inputs {
            match placed(&input) {
                Some(Ok(placed)) => values.push(Value {
                    device: device.clone(),
                    dtype: placed.node.dtype,
                    source: Source::Placed(placed),
                }),
                Some(Err(taint)) => failure = failure.join(&taint),
                None => unreachable!("the op was ready, and no failed tensor is recorded"),
            }
        }
        let arrays = arrays.into_iter().map(Readback::array);
        let arrays =
            arrays.filter_map(|array| array.map_err(|check| failure = failure.join(&check.into())).ok()).collect();
        let mut attempt = |worker: &mut Worker, record: Box<dyn FnOnce() -> Result<()> + '_>| {
            if failure.is_clean() {
                match order.expanding(|| call::within(site, record)) {
                    Ok(()) => return None,
                    Err(error) => failure = worker.checks.fail(order, site, error),
                }
            }
            // An input may have an earlier failure, which shows once its window has run.
            worker.close_private_window();
            worker.finish_stalled();
            let nodes = values.iter().filter_map(Value::seen).map(|placed| &placed.node);
            Some(nodes.fold(failure.clone(), |taint, node| taint.join(&node.state.lock().taint)))
        };
        match action {
            Action::Expand(expand, promises) => {
                let record = || fulfil(&device, expand(&device, &values, arrays)?, &promises);
                if let Some(taint) = attempt(self, Box::new(record)) {
                    promises.iter().for_each(|promise| promise.fulfil(Err(taint.clone())));
                }
            }
            Action::Read(want, reply) => {
                let mut reply = Some(reply);
                if let (Some(taint), Some(reply)) =
                    (attempt(self, Box::new(|| values[0].read_placed(want, &mut reply))), reply)
                {
                    _ = reply.send(Reply { taint, ..Reply::default() });
                }
            }
            Action::Sync(_) => unreachable!("a sync waits for other ops, not for inputs"),
        }
    }
}

fn placed(source: &Source) -> Option<Result<Placed, Taint>> {
    match source {
        Source::Placed(placed) => Some(Ok(placed.clone())),
        Source::Promised(promise) => promise.outcome().cloned(),
        Source::Failed(_) => None,
    }
}

/// Fulfils each promise with its result. One whose shape is itself deferred is passed on later.
fn fulfil(device: &crate::Device, results: Vec<Value>, promises: &[Arc<Promise>]) -> Result<()> {
    results.iter().try_for_each(Value::check)?;
    if results.len() != promises.len() {
        return Err(err!(Internal, "a deferred op gave {} results, not {}", results.len(), promises.len()));
    }
    for (result, promise) in results.into_iter().zip(promises) {
        match result.seen() {
            Some(placed) => promise.fulfil(Ok(placed.clone())),
            None => {
                let pass_on: Expand = Box::new(|_, results, _| Ok(results.to_vec()));
                let action = Action::Expand(pass_on, vec![promise.clone()]);
                device.recorder().defer(Deferred::request(vec![result.source], action));
            }
        }
    }
    Ok(())
}
