//! Follows checks until their outcome is known, and works out which results depend on which.

use std::collections::VecDeque;
use std::sync::Arc;

use latens_ir::backend::Backend;
use latens_ir::{Error, Site};
use latens_plan::{OpKind, ValueId};

use crate::graph::{Check, Order, Taint, Window};

/// With more checks open than this, the worker waits for the device.
const MAX_OPEN: usize = 4096;
/// The untold failures that `sync` remembers. Later ones still fail their own tensors.
const MAX_UNTOLD: usize = 1024;

/// The checks that `sync` may have to report.
#[derive(Default)]
pub struct Checks {
    open: VecDeque<Arc<Check>>,
    failed: Vec<Arc<Check>>,
}

impl Checks {
    /// Notes a failure that the host has found.
    pub fn fail(&mut self, order: Order, site: Site, error: Error) -> Taint {
        let check = Check::failed(order, site, error);
        self.remember(check.clone());
        check.into()
    }

    /// Arms a window's checks, gives each of its results the taints of what it needs, and takes out the ops that need
    /// something that is known to have failed.
    pub fn open(&mut self, window: &mut Window, backend: &mut dyn Backend) {
        if window.checks.is_empty() && window.inputs().all(|node| node.state.lock().taint.is_clean()) {
            return;
        }
        spread(window, |window, value, taint| {
            let Some(guard) = window.graph.op(value).guard else { return };
            let check = window.check(guard).clone();
            match taint.failure().is_none().then(|| backend.status()) {
                Some(Ok(status)) => {
                    check.arm(status, taint.clone());
                    self.open.push_back(check.clone());
                    *taint = taint.join(&check.into());
                }
                Some(Err(error)) => {
                    *taint = taint.join(&self.fail(check.order, check.site, error));
                    window.graph.skip(guard);
                }
                None => window.graph.skip(guard),
            }
        });
    }

    /// Forgets the checks that have passed.
    pub fn poll(&mut self) {
        while let Some(check) = self.open.front().cloned() {
            if self.open.len() > MAX_OPEN {
                check.wait();
            }
            if !check.poll() {
                return;
            }
            self.open.pop_front();
            if check.has_failed() {
                self.remember(check);
            }
        }
    }

    /// Those that have failed or may yet, each after those that it depends on.
    pub fn suspects(&mut self) -> Vec<Arc<Check>> {
        self.failed.retain(|check| !check.is_told());
        self.failed.iter().chain(&self.open).cloned().collect()
    }

    /// Waits until the device has finished with every record.
    pub fn finish(&mut self) {
        self.open.drain(..).for_each(|check| check.wait());
    }

    /// Fails the open checks, which may never be launched now.
    pub fn abandon(&mut self, error: &Error) {
        self.open.drain(..).for_each(|check| check.fail(error.clone()));
    }

    fn remember(&mut self, check: Arc<Check>) {
        tracing::debug!(op = check.site.op, location = %check.site.location, "an op has failed");
        if self.failed.len() == MAX_UNTOLD {
            self.failed.retain(|check| !check.is_told());
        }
        if self.failed.len() < MAX_UNTOLD {
            self.failed.push(check);
        }
    }
}

/// Takes out the ops of an open window that need something which has failed since, and fails what they were to make.
pub fn skip_failed(window: &mut Window) {
    spread(window, |window, value, taint| {
        if let (OpKind::Check, Some(failure)) = (window.graph.op(value).kind, taint.failure()) {
            window.check(value).supersede(failure);
        }
    });
}

/// Fails whatever a window that has run left unwritten, if it needs something that failed on the way.
pub fn fail_dependents(window: &mut Window) {
    spread(window, |_, _, _| {});
}

/// Passes taints along a window, and skips the ops that fail by them. `visit` may add to that of each op's operands.
fn spread(window: &mut Window, mut visit: impl FnMut(&mut Window, ValueId, &mut Taint)) {
    let mut taints = Vec::<Taint>::with_capacity(window.len());
    let mut is_skipped = vec![false; window.len()];
    for value in window.graph.values() {
        let mut taint = window.needs(value).fold(Taint::default(), |taint, need| taint.join(&taints[need.index()]));
        visit(window, value, &mut taint);
        let op = window.graph.op(value);
        // A taint can be long, so it is searched for a failure only where one can come in.
        let mut may_add_failure = op.guard.is_some() || op.kind == OpKind::Check;
        if let Some(node) = window.node(value) {
            let mut state = node.state.lock();
            if !state.taint.is_clean() {
                may_add_failure = true;
                taint = state.taint.join(&taint).pruned();
            }
            state.taint = taint.clone();
        }
        is_skipped[value.index()] =
            window.needs(value).any(|need| is_skipped[need.index()]) || (may_add_failure && taint.failure().is_some());
        if is_skipped[value.index()] {
            window.graph.skip(value);
        }
        taints.push(taint);
    }
}
