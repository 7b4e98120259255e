//! Loaded kernels, found by their source: in memory, then on disk, then by compiling.

use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, OnceLock};

use cudarc::driver::sys;
use foldhash::HashMap;
use latens_ir::Result;
use parking_lot::Mutex;

use crate::disk_cache::DiskCache;
use crate::driver::{Gpu, PerGpu, Stream, call};
use crate::{blocking, nvrtc};

/// Past this much machine code and source, the kernels that no plan uses are unloaded.
const MAX_LOADED_BYTES: usize = 256 << 20;

/// A source that starts with this and a number gets that much dynamic shared memory at every launch.
pub const SHARED_BYTES: &str = "#define SHARED_BYTES ";

static DISK: LazyLock<Option<DiskCache>> = LazyLock::new(DiskCache::from_environment);

type Entry = Arc<OnceLock<Result<Arc<Function>>>>;

/// The kernels of one GPU, by their source.
#[derive(Default)]
struct Loaded {
    entries: HashMap<String, Entry>,
    /// What has been loaded since kernels were last unloaded.
    new_bytes: usize,
}

static LOADED: PerGpu<Mutex<Loaded>> = PerGpu::new();

/// The function `kernel` of a module. It takes one struct of 64-bit words.
pub struct Function {
    gpu: &'static Gpu,
    module: sys::CUmodule,
    pub raw: sys::CUfunction,
    /// Its dynamic shared memory.
    pub shared_bytes: u32,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

pub fn has_disk_cache() -> bool {
    DISK.is_some()
}

/// The machine code of `source`, from the disk if it is there.
pub fn cubin(architecture: i32, source: &str) -> Result<Vec<u8>> {
    let key = nvrtc::fingerprint(architecture)? + source;
    if let Some(cubin) = DISK.as_ref().and_then(|disk| disk.read(&key)) {
        return Ok(cubin);
    }
    let cubin = nvrtc::compile(source, architecture)?;
    tracing::debug!(bytes = cubin.len(), "NVRTC has compiled a kernel");
    if let Some(Err(error)) = DISK.as_ref().map(|disk| disk.write(&key, &cubin)) {
        tracing::warn!(%error, "a kernel could not be cached; set LATENS_CACHE_DIR to a writable folder");
    }
    Ok(cubin)
}

impl Function {
    fn new(gpu: &'static Gpu, source: &str, cubin: &[u8]) -> Result<Arc<Function>> {
        let _entered = gpu.enter()?;
        let mut module = null_mut();
        // SAFETY: the image is a whole cubin, and the context is current.
        unsafe { call!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))? };
        let declared = source.strip_prefix(SHARED_BYTES).and_then(|rest| rest.lines().next()?.parse().ok());
        let mut function = Function { gpu, module, raw: null_mut(), shared_bytes: declared.unwrap_or(0) };
        // SAFETY: the module is alive.
        unsafe { call!(cuModuleGetFunction(&mut function.raw, module, c"kernel".as_ptr()))? };
        if let Some(bytes) = declared {
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is alive.
            unsafe { call!(cuFuncSetAttribute(function.raw, limit, bytes.cast_signed()))? };
        }
        Ok(Arc::new(function))
    }

    /// # Safety
    /// `words` must be the kernel's whole argument, and every address that it leads to must be valid. One that
    /// `starts_early` must itself wait for the kernel before it.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        blocks: u32,
        threads: u32,
        starts_early: bool,
        words: &[u64],
    ) -> Result<()> {
        let (_entered, turn) = (self.gpu.enter()?, blocking::turn());
        let mut argument = words.as_ptr().cast_mut().cast();
        // SAFETY: the caller's promise; the driver copies the argument during the call. An attribute is plain data.
        unsafe {
            let mut early: sys::CUlaunchAttribute = std::mem::zeroed();
            early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            early.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: blocks,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: self.shared_bytes,
                hStream: stream.raw,
                attrs: &mut early,
                numAttrs: (starts_early && turn.is_none() && self.gpu.architecture >= 90).into(),
            };
            call!(cuLaunchKernelEx(&config, self.raw, &mut argument, null_mut()))
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        if let Ok(_entered) = self.gpu.enter_alone() {
            // SAFETY: nothing can launch it any more, and earlier launches are waited for.
            _ = unsafe { call!(cuCtxSynchronize()).and_then(|()| call!(cuModuleUnload(self.module))) };
        }
    }
}

/// Loads the `cubin` of `source`, for [`load`] to find.
pub fn insert(gpu: &'static Gpu, source: String, cubin: &[u8]) -> Result<()> {
    let function = Function::new(gpu, &source, cubin)?;
    LOADED.get(gpu).lock().entries.insert(source, Arc::new(OnceLock::from(Ok(function))));
    Ok(())
}

/// Whether the kernel in `source` is loaded, or being loaded.
pub fn is_loaded(gpu: &'static Gpu, source: &str) -> bool {
    LOADED.get(gpu).lock().entries.contains_key(source)
}

/// The kernel in `source`. Threads that want the same one share one compile.
pub fn load(gpu: &'static Gpu, source: &str) -> Result<Arc<Function>> {
    let loaded = LOADED.get(gpu);
    let known = loaded.lock().entries.get(source).cloned();
    let entry = known.unwrap_or_else(|| loaded.lock().add(source));
    let build = || {
        let cubin = cubin(gpu.architecture, source)?;
        loaded.lock().new_bytes += cubin.len() + source.len();
        Function::new(gpu, source, &cubin)
    };
    // The cause of a failure, such as a lack of memory, may pass.
    entry.get_or_init(build).clone().inspect_err(|_| drop(loaded.lock().entries.remove(source)))
}

impl Loaded {
    fn add(&mut self, source: &str) -> Entry {
        if self.new_bytes >= MAX_LOADED_BYTES {
            let is_used =
                |built: &Result<Arc<Function>>| built.as_ref().is_ok_and(|kernel| Arc::strong_count(kernel) > 1);
            self.entries.retain(|_, entry| entry.get().is_none_or(is_used));
            self.new_bytes = 0;
        }
        self.entries.entry(source.to_owned()).or_default().clone()
    }
}

/// Loads kernels in parallel, for [`load`] to find, and runs `meanwhile` on this thread.
pub fn load_ahead<'a>(gpu: &'static Gpu, sources: impl Iterator<Item = &'a str>, meanwhile: impl FnOnce()) {
    let mut missing = Vec::from_iter(sources.filter(|source| !is_loaded(gpu, source)));
    // The longest is taken first, since it is likely to be the last to end.
    missing.sort_unstable_by_key(|source| (source.len(), *source));
    missing.dedup();
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(missing.len());
    let queue = Mutex::new(missing);
    std::thread::scope(|scope| {
        for _ in 0..threads {
            // Whatever fails here, thread or compile, is tried again by `load`.
            _ = std::thread::Builder::new().stack_size(nvrtc::STACK_SIZE).spawn_scoped(scope, || {
                std::iter::from_fn(|| queue.lock().pop()).for_each(|source| _ = load(gpu, source));
            });
        }
        meanwhile();
    });
}
