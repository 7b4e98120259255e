//! Follows checks until their outcome is known, and works out which results depend on which.

use std::collections::VecDeque;
use std::sync::Arc;

use latens_ir::{Error, Site};
use latens_plan::OpKind;

use super::Worker;
use super::frame::Frame;
use crate::failure::{Check, Order, Taint};
use crate::window::Guarded;

/// With more checks open than this, the worker waits for the device.
const MAX_OPEN: usize = 4096;
/// The untold failures that `sync` remembers. Later ones still fail their own tensors.
const MAX_UNTOLD: usize = 1024;

/// The checks that `sync` may have to report.
#[derive(Default)]
pub struct Watched {
    open: VecDeque<Arc<Check>>,
    failed: Vec<Arc<Check>>,
}

impl Watched {
    /// Notes a failure that the host has found.
    pub fn fail(&mut self, order: Order, site: Site, error: Error) -> Taint {
        let check = Check::failed(order, site, error);
        self.remember(check.clone());
        check.into()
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
        self.open.drain(..).for_each(|check| check.launched(Err(error.clone())));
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

impl Worker {
    /// Gives each result the taints of what it reads, opens the checks of `guards`, and takes out
    /// the ops that read something that is known to have failed.
    pub(super) fn spread_taints(&mut self, frame: &mut Frame, guards: Vec<Guarded>) {
        let ops = &mut frame.ops;
        let inputs = ops.graph.structure.ops.iter().zip(&ops.nodes).filter(|(op, _)| op.kind == OpKind::Input);
        if guards.is_empty() && inputs.flat_map(|(_, node)| node).all(|node| node.state.lock().taint.is_clean()) {
            return;
        }
        let mut guards = guards.into_iter().peekable();
        let mut taints: Vec<Taint> = Vec::with_capacity(ops.len());
        for value in ops.graph.structure.values() {
            let op = *ops.graph.structure.op(value);
            let repeated = if let OpKind::Same(first) = op.kind { Some(first) } else { None };
            let mut taint =
                op.reads().chain(repeated).fold(Taint::default(), |taint, read| taint.join(&taints[read.index()]));
            if let Some(Guarded { check, order, describe, .. }) = guards.next_if(|guard| guard.guarded == value) {
                taint = taint.join(&taints[check.index()]);
                let site = ops.sites[check.index()];
                match taint.failure().is_none().then(|| self.backend.status()) {
                    Some(Ok(status)) => {
                        let status = Arc::from(status);
                        let opened = Check::open(order, site, Arc::clone(&status), describe, taint.clone());
                        self.checks.open.push_back(opened.clone());
                        frame.checks.push((check, status, opened.clone()));
                        taint = taint.join(&opened.into());
                    }
                    refused => {
                        if let Some(Err(error)) = refused {
                            taint = taint.join(&self.checks.fail(order, site, error));
                        }
                        ops.graph.skip(check);
                    }
                }
            }
            if let Some(node) = &ops.nodes[value.index()] {
                let mut state = node.state.lock();
                state.taint = state.taint.join(&taint).pruned();
                taint = state.taint.clone();
            }
            // A failure stays, and the readers' taints hold this one or an earlier, so they go too.
            if taint.failure().is_some() {
                ops.graph.skip(value);
            }
            taints.push(taint);
        }
    }
}
