//! The points at which the main stream's epochs end, for other streams to wait on.

use std::collections::VecDeque;

use latens_ir::Result;
use latens_ir::backend::Fence;

use crate::driver::{Event, Stream};

/// With more than this, those that the GPU has passed are forgotten.
const KEPT: usize = 8;

#[derive(Default)]
pub struct Epochs {
    /// The ends of the latest ones. All before those have been passed.
    ends: VecDeque<Event>,
    pub current: u64,
}

impl Epochs {
    pub fn start(&mut self, main: &Stream) -> Result<u64> {
        while self.ends.len() > KEPT && self.ends[0].is_done()? {
            self.ends.pop_front();
        }
        self.ends.push_back(Event::after(main)?);
        self.current += 1;
        Ok(self.current)
    }

    /// Holds later work on `stream` until `main` has finished `epoch`, or what it has of that now.
    pub fn order(&self, main: &Stream, epoch: u64, stream: &Stream) -> Result<()> {
        match self
            .current
            .checked_sub(epoch)
            .filter(|age| *age > 0)
            .map(|age| self.ends.len().checked_sub(age as usize))
        {
            None => stream.wait_for(&Event::after(main)?),
            Some(Some(at)) => stream.wait_for(&self.ends[at]),
            Some(None) => Ok(()),
        }
    }
}
