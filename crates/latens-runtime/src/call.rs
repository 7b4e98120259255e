//! The public call that this thread is in. Every op that the call records belongs to its site.

use std::cell::Cell;

use latens_ir::{Result, Site};

#[cfg(test)]
use crate::sync::{LocalCell, thread_local};

#[derive(Clone, Copy)]
struct Call {
    site: Site,
    has_recorded: bool,
    is_backward: bool,
}

/// What the recorder needs to know of the call that an op belongs to.
#[derive(Clone, Copy)]
pub(crate) struct NextOp {
    pub site: Site,
    /// The place in the program, if this is the call's first op. A call's gradient has another place than the call.
    pub line: Option<usize>,
}

thread_local! {
    static CURRENT: Cell<Option<Call>> = const { Cell::new(None) };
}

/// `LocalKey::set` is not inlined, and this is on the path of every op.
#[inline]
fn set(call: Option<Call>) {
    CURRENT.with(|current| current.set(call));
}

/// Runs `body` as the call at `site`, and attributes its errors to that. Inside another call, it is
/// just a part of that one.
#[inline]
pub fn within<T>(site: Site, body: impl FnOnce() -> Result<T>) -> Result<T> {
    enter(site, false, body)
}

/// The same, for the gradient of the call at `site`.
#[inline]
pub fn within_backward<T>(site: Site, body: impl FnOnce() -> Result<T>) -> Result<T> {
    enter(site, true, body)
}

#[inline]
fn enter<T>(site: Site, is_backward: bool, body: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Leave;
    impl Drop for Leave {
        #[inline]
        fn drop(&mut self) {
            set(None);
        }
    }
    let leave = CURRENT.get().is_none().then(|| {
        set(Some(Call { site, has_recorded: false, is_backward }));
        Leave
    });
    body().map_err(|error| if leave.is_some() { error.at(site) } else { error })
}

/// The current site.
#[inline]
pub fn site() -> Site {
    CURRENT.get().map_or(Site::here("record"), |call| call.site)
}

#[inline]
pub(crate) fn next_op() -> NextOp {
    let outside = Call { site: Site::here("record"), has_recorded: false, is_backward: false };
    let Call { site, has_recorded, is_backward } = CURRENT.get().unwrap_or(outside);
    // A location is longer than a byte, so no other starts at the next address.
    let line = std::ptr::from_ref(site.location).addr() + usize::from(is_backward);
    NextOp { site, line: (!has_recorded).then_some(line) }
}

/// Notes that the call has recorded an op.
#[inline]
pub(crate) fn note_op() {
    set(CURRENT.get().map(|call| Call { has_recorded: true, ..call }));
}
