//! The contract between the runtime and a device.
//!
//! Uploads, batches, fences and downloads take effect in the order of their calls. Memory that is dropped may be
//! handed out again at once, since that order protects it.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::cost::Properties;
use crate::kernel::Bundle;
use crate::memory::{DeviceSlice, HostSource, Memory};
use crate::task::Task;
use crate::{Error, Result};

/// A device, as its worker thread drives it.
pub trait Backend {
    /// What planning and scheduling need to know of it.
    fn properties(&self) -> Properties;

    /// Memory with unspecified contents, or an `OutOfMemory` error once the cache has been freed.
    /// Memory in use and cached memory together should stay near `budget`.
    fn allocate(&mut self, bytes: usize, budget: usize) -> Result<Arc<dyn Memory>>;

    /// As [`allocate`](Self::allocate), filled with the first `bytes` of `source`.
    fn upload(&mut self, source: &dyn HostSource, bytes: usize, budget: usize) -> Result<Arc<dyn Memory>>;

    /// Prepares each task, all at once so that compilers can run in parallel. A back end that has to start a slow
    /// compiler can give it the `upcoming` tasks too.
    fn compile(&mut self, tasks: &[&Task], upcoming: Upcoming) -> Vec<Result<Box<dyn Program>>>;

    /// Hears of kernels that may soon be wanted, though perhaps at other sizes. It must not wait for them.
    fn anticipate(&mut self, _: Vec<Bundle>) {}

    /// Starts the launches of a batch, after all earlier calls and before all later ones.
    ///
    /// # Safety
    /// The programs, statuses and memory must be this back end's, and the memory must be alive. No download that is
    /// still to be read, and no detached task, may use what a launch writes. Two launches that touch the same bytes
    /// must be ordered by their streams and events, unless both only read them.
    unsafe fn run(&mut self, batch: Batch) -> Result<Ran, Stopped>;

    /// Starts to fetch some bytes.
    ///
    /// # Safety
    /// They must be this back end's, and stay alive and unchanged for as long as the download is used.
    unsafe fn download(&mut self, bytes: DeviceSlice) -> Result<Box<dyn Download>>;

    /// A fence behind all work so far.
    fn fence(&mut self) -> Result<Arc<dyn Fence>>;

    /// A clean record for one check to report to.
    fn status(&mut self) -> Result<Arc<dyn Status>>;
}

/// Works out the tasks that are likely to be compiled next.
pub type Upcoming<'a> = &'a dyn Fn() -> Vec<Task>;

/// Where a launch runs. A stream takes its launches in order, and events order those of different streams.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Below [`Properties::streams`].
    pub stream: usize,
    /// The events, by number, that it comes after.
    pub waits: SmallVec<[usize; 2]>,
    /// The event that comes after it.
    pub signal: Option<usize>,
}

/// A program with its arguments and its [`Placement`].
#[allow(missing_docs)]
pub struct Launch<'a> {
    /// `None` for a launch that only waits and signals.
    pub program: Option<&'a dyn Program>,
    pub arguments: Arguments<'a>,
    pub stream: usize,
    pub waits: &'a [usize],
    pub signal: Option<usize>,
}

/// What a back end keeps to replay a batch.
pub type Memo = Option<Box<dyn Any>>;

/// Launches that start together.
pub struct Batch<'a> {
    /// In an order in which they could run one by one.
    pub launches: &'a [Launch<'a>],
    /// How many streams they use.
    pub streams: usize,
    /// Given if such batches keep coming, with the same placements. Their programs and arguments may differ.
    pub memo: Option<&'a mut Memo>,
    /// A result that is about to be downloaded, with the promises of [`Backend::download`].
    pub read: Option<DeviceSlice>,
    /// Given if each launch is to be timed, which rules a replay out.
    pub stamps: Option<&'a mut Vec<Stamps>>,
}

/// How a batch was run.
#[derive(Default)]
pub struct Ran {
    /// Whether it was one launch of a graph.
    pub is_replay: bool,
    /// That of the batch's `read`, if the batch has seen to it.
    pub download: Option<Box<dyn Download>>,
}

/// A launch that could not be started. Those before it were started, and those after it were not.
#[derive(Debug)]
pub struct Stopped {
    /// Its place in the batch.
    pub launch: usize,
    /// Why.
    pub error: Error,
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

    /// Starts the task, once its arguments have passed its [footprint](crate::footprint::Footprint).
    ///
    /// # Safety
    /// As for [`Backend::run`].
    unsafe fn launch(&self, arguments: &Arguments) -> Result<()>;

    /// In place of a launch, the task as a job, if running it would keep the worker waiting.
    ///
    /// # Safety
    /// As for [`Backend::run`]. Until the job has ended, its memory must stay alive, and nothing else may write to
    /// that or read its results.
    unsafe fn detach(&self, _arguments: &Arguments) -> Result<Option<Detached>> {
        Ok(None)
    }
}

/// A task that comes after all earlier calls, and has finished when this returns. Any thread may run it.
pub type Detached = Box<dyn FnOnce() -> Result<()> + Send>;

/// What varies between launches of one program.
#[derive(Clone, Copy, Default)]
pub struct Arguments<'a> {
    /// The buffers that it reads, and then those that it writes.
    pub buffers: &'a [DeviceSlice],
    /// The offset of each access, in elements.
    pub offsets: &'a [usize],
    /// The bits of each scalar.
    pub scalars: &'a [u64],
    /// A record for each check.
    pub statuses: &'a [&'a dyn Status],
    /// Scratch memory.
    pub workspace: DeviceSlice,
}

/// A point in a device's work.
pub trait Fence: Send + Sync {
    /// Whether the device has passed it. This never blocks.
    fn is_done(&self) -> Result<bool>;
}

/// The fence of a device that has no work left.
pub struct Passed;

impl Fence for Passed {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }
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

/// Bytes on their way to the host. Any thread may read them, or upload them to another device, once they are done.
pub trait Download: HostSource {
    /// Whether the bytes are there. This never blocks.
    fn is_done(&self) -> Result<bool>;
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
