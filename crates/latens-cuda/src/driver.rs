//! Contexts, streams and events, over the driver's raw calls.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use latens_ir::Result;
use latens_ir::backend::Fence;
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use crate::exit::{self, Pass};
pub(crate) use crate::library::call;
use crate::library::call::Status;
use crate::library::status;

/// The number of GPUs, or why the driver cannot say.
pub fn device_count() -> Result<usize> {
    // SAFETY: it has no preconditions.
    let started = unsafe { status!(cuInit(0))? };
    if started.code == CUresult::CUDA_ERROR_NO_DEVICE as c_int {
        return Ok(0);
    }
    started.check()?;
    let mut count = 0;
    // SAFETY: the driver is initialised.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    Ok(count as usize)
}

/// What the choice of a kernel may depend on.
#[derive(Clone, Copy, Debug)]
pub struct Chip {
    pub architecture: i32,
    pub multiprocessors: usize,
}

/// One card's primary context, and what all devices on the card share. It lasts as long as the process.
pub struct Gpu {
    pub context: sys::CUcontext,
    /// The compute capability, such as 90.
    pub architecture: i32,
    multiprocessors: usize,
    pub memory: usize,
    pub has_memory_pools: bool,
    /// Whether it has tensor cores for `F64`, on which its products are as fast as those of `F32`.
    pub has_fast_doubles: bool,
    /// Each graph capture holds this for reading.
    pub captures: RwLock<()>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn new(device: sys::CUdevice, architecture: i32) -> Result<Gpu> {
        let has_memory_pools = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        let slowdown = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)?;
        let multiprocessors = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let mut memory = 0;
        let mut context = null_mut();
        // SAFETY: each call fills its first argument.
        unsafe {
            call!(cuDeviceTotalMem_v2(&mut memory, device))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        exit::precede_library();
        Ok(Gpu {
            context,
            architecture,
            multiprocessors,
            memory,
            has_memory_pools,
            has_fast_doubles: slowdown <= 2 && architecture >= 80,
            captures: RwLock::default(),
        })
    }

    pub fn chip(&self) -> Chip {
        Chip { architecture: self.architecture, multiprocessors: self.multiprocessors }
    }

    /// Makes the context current until the guard is dropped, leaving the thread's own as it was.
    pub fn enter(&self) -> Result<Entered> {
        let (pass, outer) = (Pass::new()?, ENTERED.get());
        if outer != self.context {
            // SAFETY: the context is retained for good.
            unsafe { call!(cuCtxPushCurrent_v2(self.context))? };
            ENTERED.set(self.context);
        }
        Ok(Entered { _pass: pass, restores: (outer != self.context).then_some(outer) })
    }

    /// As [`enter`](Self::enter), for a call that waits for the whole GPU. That would destroy another thread's graph
    /// capture while it is in use, so they take turns.
    pub fn enter_alone(&self) -> Result<(Entered, RwLockWriteGuard<'_, ()>)> {
        let alone = self.captures.write();
        Ok((self.enter()?, alone))
    }
}

pub fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<c_int> {
    let mut value = 0;
    // SAFETY: the call fills the value.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device))? };
    Ok(value)
}

/// Something that all devices on a card share. Each card's is made on first use, and lasts as long as the process.
pub struct PerGpu<T: 'static>(Mutex<Vec<(&'static Gpu, &'static T)>>);

impl<T: Default> PerGpu<T> {
    pub const fn new() -> PerGpu<T> {
        PerGpu(Mutex::new(Vec::new()))
    }

    pub fn get(&self, gpu: &'static Gpu) -> &'static T {
        let mut all = self.0.lock();
        let known = all.iter().find(|(owner, _)| std::ptr::eq(*owner, gpu)).map(|(_, item)| *item);
        known.unwrap_or_else(|| {
            let item = &*Box::leak(Box::default());
            all.push((gpu, item));
            item
        })
    }
}

thread_local! {
    /// The context that the innermost [`Entered`] has made current.
    static ENTERED: Cell<sys::CUcontext> = const { Cell::new(null_mut()) };
}

/// Proof that a context is current on this thread.
pub struct Entered {
    _pass: Pass,
    restores: Option<sys::CUcontext>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(outer) = self.restores {
            ENTERED.set(outer);
            // SAFETY: this pops what `enter` pushed.
            _ = unsafe { call!(cuCtxPopCurrent_v2(&mut null_mut())) };
        }
    }
}

/// A stream that never waits for the default one.
pub struct Stream {
    pub gpu: &'static Gpu,
    pub raw: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// The blocks of an urgent stream's kernels go before any others that are waiting.
    pub fn new(gpu: &'static Gpu, is_urgent: bool) -> Result<Stream> {
        let (_entered, mut raw, flags) = (gpu.enter()?, null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the context is current.
        unsafe { call!(cuStreamCreateWithPriority(&mut raw, flags, -i32::from(is_urgent)))? };
        Ok(Stream { gpu, raw })
    }

    /// Holds later work on this stream until `event`.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    /// Whether it has finished all of its work. It fails if the context has been lost.
    pub fn is_idle(&self) -> Result<bool> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the handle is alive.
        readiness(unsafe { status!(cuStreamQuery(self.raw))? })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: this is the handle's last use; the driver lets queued work finish.
            _ = unsafe { call!(cuStreamDestroy_v2(self.raw)) };
        }
    }
}

/// A point in a stream.
pub struct Event {
    pub gpu: &'static Gpu,
    pub raw: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(gpu: &'static Gpu) -> Result<Event> {
        Event::with(gpu, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// As [`after`](Self::after), and its time is taken.
    pub fn timed(stream: &Stream) -> Result<Event> {
        let event = Event::with(stream.gpu, sys::CUevent_flags::CU_EVENT_DEFAULT)?;
        event.record(stream).map(|()| event)
    }

    fn with(gpu: &'static Gpu, flags: sys::CUevent_flags) -> Result<Event> {
        let (_entered, mut raw) = (gpu.enter()?, null_mut());
        // SAFETY: the context is current.
        unsafe { call!(cuEventCreate(&mut raw, flags as u32))? };
        Ok(Event { gpu, raw })
    }

    /// The point behind all that `stream` holds now.
    pub fn after(stream: &Stream) -> Result<Event> {
        let event = Event::new(stream.gpu)?;
        event.record(stream).map(|()| event)
    }

    /// Moves it behind all that `stream` holds now. Those that already wait for it are not affected.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: both handles are alive.
        unsafe { call!(cuEventRecord(self.raw, stream.raw)) }
    }

    /// Blocks until the GPU is past this point. It polls, so that it never holds up an exit.
    pub fn wait(&self) -> Result<()> {
        latens_ir::backend::poll_until(|| self.is_done())
    }
}

impl Fence for Event {
    fn is_done(&self) -> Result<bool> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the handle is alive.
        readiness(unsafe { status!(cuEventQuery(self.raw))? })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: this is the handle's last use; the driver keeps it until it has happened.
            _ = unsafe { call!(cuEventDestroy_v2(self.raw)) };
        }
    }
}

fn readiness(status: Status<CUresult>) -> Result<bool> {
    if status.code == CUresult::CUDA_ERROR_NOT_READY as c_int { Ok(false) } else { status.check().map(|()| true) }
}
