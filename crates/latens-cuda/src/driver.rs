//! Contexts, streams and events, over the driver's raw calls.

use std::cell::Cell;
use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use latens_ir::backend::Fence;
use latens_ir::{Error, ErrorKind, Result, ensure};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use crate::exit::{self, Pass};
use crate::{library, mailbox, modules};

/// Turns the result of the driver's `call` into an error that names it.
pub fn check(call: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = c"unknown error".as_ptr();
    // SAFETY: the driver leaves a static string in `text`, or null.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    let kind = if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    Err(Error::new(kind, format!("CUDA's {call} failed: {text} ({result:?})")))
}

/// Calls a driver function and checks its result.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use call;

/// The number of GPUs, or why the driver cannot say.
pub fn device_count() -> Result<usize> {
    let (_pass, mut count) = (Pass::new()?, 0);
    library::DRIVER.load()?;
    // SAFETY: the driver is loaded.
    unsafe {
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
            result => check("cuInit", result)?,
        }
        call!(cuDeviceGetCount(&mut count))?;
    }
    Ok(count as usize)
}

/// Whether the GPU has tensor cores for `F64`, on which its products are as fast as those of `F32`.
pub fn has_fast_doubles(ordinal: usize) -> bool {
    Gpu::get(ordinal).is_ok_and(|gpu| gpu.has_fast_doubles && gpu.architecture >= 80)
}

/// One card's primary context, and what all devices on the card share. It lasts as long as the process.
pub struct Gpu {
    ordinal: usize,
    pub context: sys::CUcontext,
    /// The compute capability, such as 90.
    pub architecture: i32,
    pub memory: usize,
    pub has_memory_pools: bool,
    has_fast_doubles: bool,
    pub modules: modules::Cache,
    pub mailboxes: mailbox::Pool,
    /// Each graph capture holds this for reading.
    pub captures: RwLock<()>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Gpu> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let (_pass, count) = (Pass::new()?, device_count()?);
        ensure!(ordinal < count, Device, "there is no GPU {ordinal}: the driver sees {count}, numbered from 0");
        library::NVRTC.load()?;
        let (mut device, mut context, mut memory) = (0, null_mut(), 0);
        // SAFETY: the driver is initialised, and each call fills its first argument.
        let (architecture, has_memory_pools, has_fast_doubles) = unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory, device))?;
            let attribute = |attribute| {
                let mut value = 0;
                call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value)
            };
            (
                10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                    + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)? <= 2,
            )
        };
        ensure!(architecture >= 75, Device, "GPU {ordinal} is sm_{architecture}; latens needs sm_75 or newer");
        exit::precede_library();
        let (modules, mailboxes, captures) = Default::default();
        open.push(Box::leak(Box::new(Gpu {
            ordinal,
            context,
            architecture,
            memory,
            has_memory_pools,
            has_fast_doubles,
            modules,
            mailboxes,
            captures,
        })));
        Ok(open[open.len() - 1])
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
            unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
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
        readiness("cuStreamQuery", unsafe { sys::cuStreamQuery(self.raw) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: this is the handle's last use; the driver lets queued work finish.
            unsafe { sys::cuStreamDestroy_v2(self.raw) };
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
        readiness("cuEventQuery", unsafe { sys::cuEventQuery(self.raw) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter() {
            // SAFETY: this is the handle's last use; the driver keeps it until it has happened.
            unsafe { sys::cuEventDestroy_v2(self.raw) };
        }
    }
}

fn readiness(call: &str, result: CUresult) -> Result<bool> {
    if result == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(call, result).map(|()| true) }
}
