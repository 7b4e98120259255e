//! The public call that this thread is in. Every op that the call records belongs to its site.

use std::cell::Cell;

use latens_ir::{Result, Site};

#[cfg(test)]
use crate::sync::{LocalCell, thread_local};

#[derive(Clone, Copy)]
struct Call {
    site: Site,
    has_recorded: bool,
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
    struct Leave;
    impl Drop for Leave {
        #[inline]
        fn drop(&mut self) {
            set(None);
        }
    }
    let leave = CURRENT.get().is_none().then(|| {
        set(Some(Call { site, has_recorded: false }));
        Leave
    });
    body().map_err(|error| if leave.is_some() { error.at(site) } else { error })
}

/// The current site.
#[inline]
pub fn site() -> Site {
    CURRENT.get().map_or(Site::here("record"), |call| call.site)
}

/// The current site, and whether the call has yet to record an op.
#[inline]
pub(crate) fn next_op() -> (Site, bool) {
    CURRENT.get().map_or((Site::here("record"), true), |call| (call.site, !call.has_recorded))
}

/// Notes that the call has recorded an op.
#[inline]
pub(crate) fn note_op() {
    set(CURRENT.get().map(|call| Call { has_recorded: true, ..call }));
}
