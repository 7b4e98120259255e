//! Failures that belong to tensors.
//!
//! The host learns the outcome of a check only after the device has run it. Until then each tensor
//! that depends on the check carries it in its [`Taint`].

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use latens_ir::backend::{Fence, Status};
use latens_ir::{Error, Result, Site};

#[cfg(test)]
use crate::sync::{LocalCell, thread_local};
use crate::sync::{Mutex, poll_until};

/// Makes the error for the payload that a check has reported.
pub type Describe = Box<dyn FnOnce(i64) -> Error + Send>;

/// A place in the order of recording, over all devices. What a deferred op expands to comes where
/// the op was recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order {
    call: u64,
    own: u64,
}

thread_local! {
    static EXPANDING: Cell<Option<Order>> = const { Cell::new(None) };
}

impl Order {
    pub fn next() -> Order {
        static CLOCK: AtomicU64 = AtomicU64::new(0);
        let own = CLOCK.fetch_add(1, Relaxed);
        Order { call: EXPANDING.get().map_or(own, |parent| parent.call), own }
    }

    /// Runs `body` as the expansion of the op at this place.
    pub fn expanding<T>(self, body: impl FnOnce() -> T) -> T {
        let outer = EXPANDING.replace(Some(self));
        let result = body();
        EXPANDING.set(outer);
        result
    }
}

/// Something that has failed, or that may turn out to have.
pub struct Check {
    pub order: Order,
    pub site: Site,
    outcome: OnceLock<Result<()>>,
    /// `None` once there is an outcome.
    open: Mutex<Option<Open>>,
    /// Whether a user has been given its error.
    told: AtomicBool,
}

/// What is needed to learn a check's outcome. The worker fills it in.
struct Open {
    describe: Describe,
    /// Where the device reports, once the check is armed.
    status: Option<Arc<dyn Status>>,
    /// A failure here makes the check's own inputs meaningless.
    upstream: Taint,
    /// Behind the check, once it has been launched.
    fence: Option<Arc<dyn Fence>>,
}

impl Check {
    /// A failure that the host has found.
    pub fn failed(order: Order, site: Site, error: Error) -> Arc<Check> {
        let outcome = OnceLock::from(Err(error.at(site)));
        Arc::new(Check { order, site, outcome, open: Mutex::new(None), told: AtomicBool::new(false) })
    }

    /// A check that the device is to run.
    pub fn recorded(site: Site, describe: Describe) -> Arc<Check> {
        let open = Mutex::new(Some(Open { describe, status: None, upstream: Taint::default(), fence: None }));
        Arc::new(Check { order: Order::next(), site, outcome: OnceLock::new(), open, told: AtomicBool::new(false) })
    }

    /// Gives it a record to report to.
    pub fn arm(&self, status: Arc<dyn Status>, upstream: Taint) {
        if let Some(open) = &mut *self.open.lock() {
            open.status = Some(status);
            open.upstream = upstream;
        }
    }

    /// Its record, from when it is armed until its outcome is known.
    pub fn status(&self) -> Option<Arc<dyn Status>> {
        self.open.lock().as_ref()?.status.clone()
    }

    /// Says how to know that it has run.
    pub fn launched(&self, fence: Arc<dyn Fence>) {
        if let Some(open) = &mut *self.open.lock() {
            open.fence = Some(fence);
        }
    }

    /// Says why it cannot be run.
    pub fn fail(&self, error: Error) {
        _ = self.outcome.set(Err(error.at(self.site)));
    }

    /// Fails it, because it needs the result of an op that has failed. That failure is the one to report.
    pub fn supersede(&self, failure: &Check) {
        self.told.store(true, Relaxed);
        self.fail(failure.deferred_error());
    }

    /// Whether the outcome is known, after asking the device. The checks before it that it depends on must have been
    /// polled.
    pub fn poll(&self) -> bool {
        let mut slot = self.open.lock();
        if self.outcome.get().is_some() {
            return true;
        }
        let Some(Open { status: Some(status), fence: Some(fence), .. }) = &*slot else { return false };
        let report = match fence.is_done() {
            Ok(false) => return false,
            Ok(true) => status.read(),
            Err(error) => Err(error),
        };
        let outcome = match (report, slot.take()) {
            (Ok(Some(payload)), Some(open)) if open.upstream.failure().is_none() => Err((open.describe)(payload)),
            (report, _) => report.map(drop),
        };
        self.outcome.get_or_init(|| outcome.map_err(|error| error.at(self.site)));
        true
    }

    pub fn wait(&self) {
        _ = poll_until(|| Ok(self.poll()));
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.outcome.get(), Some(Err(_)))
    }

    fn has_passed(&self) -> bool {
        matches!(self.outcome.get(), Some(Ok(())))
    }

    pub fn is_told(&self) -> bool {
        self.told.load(Relaxed)
    }

    /// The error of a check that has failed, for a user. It is deferred unless the check was
    /// recorded after `since`, by the call that is now returning.
    pub fn tell(&self, since: Option<Order>) -> Error {
        self.told.store(true, Relaxed);
        if since.is_some_and(|since| self.order > since) { self.error() } else { self.deferred_error() }
    }

    /// The same, for the worker to pass on.
    pub fn deferred_error(&self) -> Error {
        self.error().deferred(self.site)
    }

    fn error(&self) -> Error {
        self.outcome.get().and_then(|outcome| outcome.clone().err()).expect("the check has failed")
    }
}

/// The checks that a tensor depends on and that are not known to have passed, in order.
#[derive(Clone, Default)]
pub struct Taint(Option<Arc<Vec<Arc<Check>>>>);

impl From<Arc<Check>> for Taint {
    fn from(check: Arc<Check>) -> Taint {
        Taint(Some(Arc::new(vec![check])))
    }
}

impl Taint {
    pub fn is_clean(&self) -> bool {
        self.0.is_none()
    }

    pub fn join(&self, other: &Taint) -> Taint {
        match (&self.0, &other.0) {
            (Some(a), Some(b)) if Arc::ptr_eq(a, b) || includes(a, b) => self.clone(),
            (Some(a), Some(b)) if includes(b, a) => other.clone(),
            (Some(a), Some(b)) => Self::of(a.iter().chain(b.iter())),
            (Some(_), None) => self.clone(),
            (None, _) => other.clone(),
        }
    }

    /// The same, less what has since passed.
    pub fn pruned(&self) -> Taint {
        if self.checks().any(|check| check.has_passed()) { Self::of(self.checks()) } else { self.clone() }
    }

    /// The earliest failure that is known so far.
    pub fn failure(&self) -> Option<&Arc<Check>> {
        self.checks().find(|check| check.has_failed())
    }

    /// The earliest failure, once the device has run the checks.
    pub fn wait(&self) -> Option<&Arc<Check>> {
        self.checks().inspect(|check| check.wait()).find(|check| check.has_failed())
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_settled(&self) -> bool {
        self.checks().all(|check| check.poll())
    }

    fn checks(&self) -> impl Iterator<Item = &Arc<Check>> {
        self.0.iter().flat_map(|checks| checks.iter())
    }

    fn of<'a>(checks: impl Iterator<Item = &'a Arc<Check>>) -> Taint {
        let mut checks: Vec<_> = checks.filter(|check| !check.has_passed()).cloned().collect();
        checks.sort_by_key(|check| check.order);
        checks.dedup_by(|a, b| Arc::ptr_eq(a, b));
        // Nothing after a known failure can be the earliest.
        checks.truncate(checks.iter().position(|check| check.has_failed()).map_or(usize::MAX, |at| at + 1));
        Taint((!checks.is_empty()).then(|| Arc::new(checks)))
    }
}

/// Whether `all` has each of `some`. Both are in order.
fn includes(all: &[Arc<Check>], some: &[Arc<Check>]) -> bool {
    let mut rest = all.iter();
    some.len() <= all.len() && some.iter().all(|check| rest.any(|other| Arc::ptr_eq(check, other)))
}
