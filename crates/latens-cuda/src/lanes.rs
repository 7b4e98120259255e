//! A device's streams, and which of them launches go to.
//!
//! Whatever leaves the main stream is joined to it again before the next call of the runtime, so
//! memory that is free in the order of the main stream is free on all.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;

use latens_ir::Result;
use latens_ir::backend::{LANES, Launch, Stamp};

use crate::codegen::MAX_TICKETS;
use crate::driver::{Event, Stream, call};
use crate::memory::{Buffer, Pool};
use crate::solver::Libraries;
use crate::stamp::Clock;

pub const MAIN: usize = 0;
/// For what overtakes the main stream.
pub const EXPRESS: usize = 1;
/// For detached tasks.
pub const SIDE: usize = 2;
/// The first of a batch's. The main stream is never captured, since readers query it.
pub const FORKED: usize = 3;
const STREAMS: usize = FORKED + LANES;

/// Each is made on first use.
#[derive(Default)]
struct Lane {
    stream: OnceCell<Arc<Stream>>,
    libraries: OnceCell<Arc<Libraries>>,
}

pub struct Lanes {
    pub pool: Arc<Pool>,
    lanes: [Lane; STREAMS],
    pub current: Cell<usize>,
    /// For each lane, counters by which a kernel's blocks find out which is last. Kernels leave them at zero.
    tickets: Buffer,
    /// One for forks and joins, and then those of a batch.
    events: RefCell<Vec<Event>>,
    clock: Clock,
}

impl Lanes {
    pub fn new(pool: Arc<Pool>) -> Result<Lanes> {
        let (main, bytes) = (pool.stream.clone(), 4 * MAX_TICKETS * STREAMS);
        let (tickets, _entered) = (pool.allocate(bytes, usize::MAX)?, main.gpu.enter()?);
        // SAFETY: the block has this size.
        unsafe { call!(cuMemsetD8Async(tickets.address, 0, bytes, main.raw))? };
        let (mut lanes, events) = (<[Lane; STREAMS]>::default(), RefCell::new(vec![Event::new(main.gpu)?]));
        lanes[MAIN].stream = main.into();
        Ok(Lanes { pool, lanes, current: Cell::new(MAIN), tickets, events, clock: Clock::default() })
    }

    pub fn stream(&self, lane: usize) -> Result<&Arc<Stream>> {
        let place = &self.lanes[lane].stream;
        if let Some(stream) = place.get() {
            return Ok(stream);
        }
        let stream = Arc::new(Stream::new(self.pool.stream.gpu, lane == EXPRESS)?);
        Ok(place.get_or_init(|| stream))
    }

    pub fn libraries(&self, lane: usize) -> Result<&Arc<Libraries>> {
        let place = &self.lanes[lane].libraries;
        if let Some(libraries) = place.get() {
            return Ok(libraries);
        }
        let libraries = Arc::new(Libraries::new(self.stream(lane)?, &self.pool)?);
        Ok(place.get_or_init(|| libraries))
    }

    /// A timed point on the current lane.
    pub fn stamp(&self) -> Result<Box<dyn Stamp>> {
        let name = match self.current.get() {
            MAIN => "main stream".into(),
            EXPRESS => "urgent stream".into(),
            lane => format!("stream {}", lane.saturating_sub(FORKED)),
        };
        self.clock.stamp(self.stream(self.current.get())?, name)
    }

    pub fn tickets(&self, lane: usize) -> u64 {
        self.tickets.address + (4 * MAX_TICKETS * lane) as u64
    }

    /// Holds later work on lane `later` until what `earlier` has now.
    pub fn order(&self, earlier: usize, later: usize) -> Result<()> {
        let event = &self.events.borrow()[0];
        event.record(self.stream(earlier)?)?;
        self.stream(later)?.wait_for(event)
    }

    /// Calls `start` for each launch, with its lane current. The `count` lanes from `first` are
    /// forked from that one, and joined to it.
    pub fn spread(
        &self,
        first: usize,
        count: usize,
        launches: &[Launch],
        mut start: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let others = first + 1..first + count;
        others.clone().try_for_each(|lane| self.order(first, lane))?;
        let outcome = launches.iter().enumerate().try_for_each(|(at, launch)| {
            let (stream, mut events) = (self.stream(first + launch.lane)?, self.events.borrow_mut());
            self.current.set(first + launch.lane);
            launch.waits.iter().try_for_each(|&event| stream.wait_for(&events[1 + event]))?;
            start(at)?;
            let Some(event) = launch.signal else { return Ok(()) };
            while events.len() <= 1 + event {
                events.push(Event::new(stream.gpu)?);
            }
            events[1 + event].record(stream)
        });
        self.current.set(MAIN);
        others.fold(outcome, |outcome, lane| outcome.and(self.order(lane, first)))
    }
}
