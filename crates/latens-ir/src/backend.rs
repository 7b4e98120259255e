//! The contract between the runtime and a device.
//!
//! Uploads, launches, fences and downloads take effect in the order of their calls. Memory that is
//! dropped may be handed out again at once, since that order protects it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::Result;
use crate::task::Task;

/// The alignment of every allocation.
pub const ALIGNMENT: usize = 256;

/// The most lanes that a [`Batch`] uses.
pub const LANES: usize = 8;

/// A device, as its worker thread drives it.
pub trait Backend {
    /// The bytes that the device has in all.
    fn capacity(&self) -> usize;

    /// Memory with unspecified contents, or an `OutOfMemory` error once the cache has been freed.
    /// Memory in use and cached memory together should stay near `budget`.
    fn allocate(&mut self, bytes: usize, budget: usize) -> Result<Box<dyn Memory>>;

    /// Prepares each task, all at once so that compilers can run in parallel.
    fn compile(&mut self, tasks: &[&Task]) -> Vec<Result<Box<dyn Program>>>;

    /// As [`allocate`](Self::allocate), for an upload, which need not wait for earlier work.
    fn allocate_upload(&mut self, bytes: usize, budget: usize) -> Result<Box<dyn Memory>> {
        self.allocate(bytes, budget)
    }

    /// Copies host bytes to the start of `memory`, which has just been allocated for that.
    fn upload(&mut self, memory: &dyn Memory, bytes: &[u8]) -> Result<()>;

    /// Whether [`adopt`](Self::adopt) takes this download of another device's.
    fn can_adopt(&self, _download: &dyn Download) -> bool {
        false
    }

    /// As [`upload`](Self::upload), from a finished download of `source`, without passing through the host.
    fn adopt(&mut self, _memory: &dyn Memory, _source: &dyn Memory, _download: &dyn Download) -> Result<()> {
        Err(crate::err!(Internal, "this device copies only from the host"))
    }

    /// Starts to fetch `range` of `memory`, which the caller keeps unchanged until it has read it.
    fn download(&mut self, memory: &dyn Memory, range: Range<usize>) -> Result<Box<dyn Download>>;

    /// A fence behind all work so far.
    fn fence(&mut self) -> Result<Arc<dyn Fence>>;

    /// A clean record for one check to report to.
    fn status(&mut self) -> Result<Box<dyn Status>>;

    /// A point behind all work so far, whose time is taken.
    fn stamp(&mut self) -> Result<Box<dyn Stamp>> {
        Ok(Box::new(Instant::now()))
    }

    /// Starts the launches, all after earlier calls and before later ones.
    fn run(&mut self, mut batch: Batch) -> Result<Ran> {
        for launch in batch.launches {
            let start = batch.stamps.is_some().then(|| self.stamp()).transpose()?;
            launch.program.map_or(Ok(()), |program| program.launch(&launch.arguments))?;
            if let Some((stamps, start)) = batch.stamps.as_mut().zip(start) {
                stamps.push([start, self.stamp()?]);
            }
        }
        Ok(Ran { as_graph: false, download: None })
    }

    /// Ends an epoch of calls, and returns the number of the next. The first is 0.
    fn start_epoch(&mut self) -> Result<u64> {
        Ok(0)
    }

    /// Whether earlier work is still running.
    fn is_busy(&mut self) -> bool {
        false
    }

    /// With an epoch, later calls come after only those up to its end, until this is called with none.
    /// They must write only to memory that they allocate.
    fn overtake(&mut self, _epoch: Option<u64>) -> Result<()> {
        Ok(())
    }
}

/// Where a step runs. A lane takes its steps in order, and events order those of different lanes.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// Below [`LANES`].
    pub lane: usize,
    /// The events, by number, that it comes after.
    pub waits: SmallVec<[usize; 2]>,
    /// The event that comes after it.
    pub signal: Option<usize>,
}

/// A program with its arguments and its [`Placement`].
#[allow(missing_docs)]
pub struct Launch<'a> {
    /// `None` for a step that only waits and signals.
    pub program: Option<&'a dyn Program>,
    pub arguments: Arguments<'a>,
    pub lane: usize,
    pub waits: &'a [usize],
    pub signal: Option<usize>,
}

/// What a back end keeps to run one plan again. It must not outlive the plan's programs.
pub type Memo = Option<Box<dyn Any>>;

/// The launches of a whole plan.
pub struct Batch<'a> {
    /// In an order in which they could run one by one.
    pub launches: &'a [Launch<'a>],
    /// How many lanes they use.
    pub lanes: usize,
    /// Given if the plan keeps coming back.
    pub memo: Option<&'a mut Memo>,
    /// A result that is about to be downloaded.
    pub read: Option<(&'a dyn Memory, Range<usize>)>,
    /// Given if each launch is to be timed, which rules a graph out.
    pub stamps: Option<&'a mut Vec<Stamps>>,
}

/// How a batch was run.
pub struct Ran {
    /// Whether it was one launch of a graph.
    pub as_graph: bool,
    /// That of the batch's `read`, if the batch has seen to it.
    pub download: Option<Box<dyn Download>>,
}

/// A block of device memory. Dropping it, on any thread, frees it.
pub trait Memory: Any + Send + Sync {
    /// The size that was asked for.
    fn bytes(&self) -> usize;

    /// Where it starts, in its device's address space.
    fn address(&self) -> u64;
}

/// A compiled task.
pub trait Program: Any {
    /// A hash of the generated code, which programs for other sizes may share.
    fn code_hash(&self) -> Option<u64> {
        None
    }

    /// The bytes of scratch memory that a launch needs.
    fn workspace(&self) -> usize {
        0
    }

    /// Starts the task.
    fn launch(&self, arguments: &Arguments) -> Result<()>;

    /// In place of a launch, the task as a job, if running it would keep the worker waiting.
    fn detach(&self, _arguments: &Arguments) -> Result<Option<Detached>> {
        Ok(None)
    }
}

/// A task that comes after all earlier calls, and has finished when this returns. Any thread may run
/// it. Until then the caller keeps its memory alive, and lets nothing write to that or read its result.
pub type Detached = Box<dyn FnOnce() -> Result<()> + Send>;

/// What varies between launches of one program.
pub struct Arguments<'a> {
    /// The buffers.
    pub buffers: &'a [&'a dyn Memory],
    /// The offset of each access, in elements.
    pub offsets: &'a [usize],
    /// The bits of each scalar.
    pub scalars: &'a [u64],
    /// A record for each check.
    pub statuses: &'a [&'a dyn Status],
    /// The scratch memory, if the program asked for any.
    pub workspace: Option<&'a dyn Memory>,
}

/// A point in a device's work.
pub trait Fence: Send + Sync {
    /// Whether the device has passed it. This never blocks.
    fn is_done(&self) -> Result<bool>;
}

/// A point in a stream, whose time is taken.
pub trait Stamp: Send {
    /// The stream's name.
    fn stream(&self) -> &str;

    /// When the device passed it, once it has.
    fn time(&self) -> Result<Option<Instant>>;
}

/// The start and the end of a launch.
pub type Stamps = [Box<dyn Stamp>; 2];

/// That of a device whose calls have finished when they return.
impl Stamp for Instant {
    fn stream(&self) -> &str {
        "main stream"
    }

    fn time(&self) -> Result<Option<Instant>> {
        Ok(Some(*self))
    }
}

/// Bytes on their way to the host.
pub trait Download: Any + Send {
    /// Whether [`read`](Self::read) may be called. This never blocks.
    fn is_done(&self) -> Result<bool>;

    /// Copies the bytes out, on the calling thread. `memory` is the one that was asked for.
    fn read(&self, memory: &dyn Memory, out: &mut [u8]) -> Result<()>;
}

/// Where a check reports.
pub trait Status: Any + Send + Sync {
    /// The least payload that was reported, once a fence behind the check is done.
    fn read(&self) -> Result<Option<i64>>;
}

/// Waits for a device. It spins at first, since most waits are a few microseconds, and sleeps once
/// that costs under a percent of the time already waited.
pub fn poll_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    if is_done()? {
        return Ok(());
    }
    let start = Instant::now();
    while !is_done()? {
        match start.elapsed().as_micros() {
            ..200 => std::hint::spin_loop(),
            200..20_000 => std::thread::yield_now(),
            waited => std::thread::sleep(Duration::from_micros((waited / 200).min(2000) as u64)),
        }
    }
    Ok(())
}
