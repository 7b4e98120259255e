//! What the transports between processes share: the bytes that they move, and how long they wait.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::backend::{Memory, poll_until};
use crate::{Result, ensure};

/// Bytes that go to another rank, or come from one. A transport that gives up leaks its parcels, since
/// its library may still use them.
pub struct Parcel {
    /// The other rank.
    pub rank: usize,
    memory: Arc<dyn Memory>,
    range: Range<usize>,
}

impl Parcel {
    /// Nothing else may write to that part of `memory`, nor read it if it is to be received.
    pub fn new(rank: usize, memory: Arc<dyn Memory>, range: Range<usize>) -> Parcel {
        assert!(range.is_empty() || range.end <= memory.bytes());
        Parcel { rank, memory, range }
    }

    /// The address and the length of each run of at most 1 GiB, which any library can count.
    pub fn runs(&self) -> impl Iterator<Item = (u64, usize)> + '_ {
        const MOST: usize = 1 << 30;
        let run = |start: usize| (self.memory.address() + start as u64, MOST.min(self.range.end - start));
        self.range.clone().step_by(MOST).map(run)
    }
}

/// Waits for other ranks, for at most `timeout`.
pub fn await_ranks(timeout: Duration, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    poll_until(|| {
        let is_done = is_done()?;
        ensure!(
            is_done || start.elapsed() < timeout,
            Device,
            "not every rank came within {timeout:?}: one has died, is stuck, or makes other collectives. If it is \
             only slow, use Mesh::set_timeout or LATENS_MESH_TIMEOUT"
        );
        Ok(is_done)
    })
}
