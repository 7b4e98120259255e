//! The few functions of cuDNN's graph interface, in which everything is a descriptor with numbered attributes.
//!
//! The numbers are those of `cudnn_graph.h`. `cudarc`'s bindings would tie the build to one version of it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use latens_ir::{Result, ensure};

use crate::driver::Stream;
use crate::exit::{self, Pass};
use crate::library::call::{Status, StatusEnum};
use crate::library::{self, CUDNN, Library};

/// The files that cuDNN opens for a convolution. It aborts the process if it cannot.
const PARTS: [&str; 4] = ["graph", "heuristic", "engines_precompiled", "engines_runtime_compiled"];
/// The statuses in the categories `BAD_PARAM` and `NOT_SUPPORTED`.
const REFUSALS: std::ops::Range<c_int> = 2000..4000;

pub type Raw = *mut c_void;

macro_rules! api {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            fn look_up() -> Result<Api> {
                // SAFETY: these are the signatures in cudnn_graph.h.
                Ok(unsafe { Api { $($name: CUDNN.function(stringify!($name))?,)* } })
            }
        }
    };
}

api! {
    cudnnGetVersion() -> usize;
    cudnnGetCudartVersion() -> usize;
    cudnnGetErrorString(c_int) -> *const c_char;
    cudnnCreate(*mut Raw) -> c_int;
    cudnnSetStream(Raw, CUstream) -> c_int;
    cudnnBackendCreateDescriptor(c_int, *mut Raw) -> c_int;
    cudnnBackendDestroyDescriptor(Raw) -> c_int;
    cudnnBackendSetAttribute(Raw, c_int, c_int, i64, *const c_void) -> c_int;
    cudnnBackendGetAttribute(Raw, c_int, c_int, i64, *mut i64, *mut c_void) -> c_int;
    cudnnBackendFinalize(Raw) -> c_int;
    cudnnBackendExecute(Raw, Raw, Raw) -> c_int;
}

/// Calls a function that returns a status, and gives that unchecked.
macro_rules! status {
    ($function:ident($($argument:expr),*)) => {{
        let _pass = Pass::new()?;
        Status::<Code>::new(stringify!($function), (Api::get()?.$function)($($argument),*))
    }};
}

impl Api {
    fn get() -> Result<&'static Api> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Api::open).as_ref().map_err(Clone::clone)
    }

    fn open() -> Result<Api> {
        let _pass = Pass::new()?;
        let api = Api::look_up()?;
        let folder = CUDNN.load()?.with_file_name("");
        for part in PARTS {
            let file = if cfg!(windows) { format!("cudnn_{part}64_9.dll") } else { format!("libcudnn_{part}.so.9") };
            CUDNN.load_dependency(&folder.join(file))?;
        }
        // SAFETY: it has no preconditions, now that the part which has it is open.
        let cuda = unsafe { (api.cudnnGetCudartVersion)() } / 1000;
        let driver = library::driver_version()?;
        ensure!(
            cuda <= driver.major as usize,
            Device,
            "cuDNN is too new: it is for CUDA {cuda}, and the driver is for CUDA {driver}. {}",
            CUDNN.remedy()
        );
        // It aborts without the cuBLASLt of its own version of CUDA too.
        let file = if cfg!(windows) { format!("cublasLt64_{cuda}.dll") } else { format!("libcublasLt.so.{cuda}") };
        CUDNN.load_dependency(file.as_ref())?;
        Ok(api)
    }
}

/// Opens cuDNN and gives its version, or says why it cannot be used.
pub fn version() -> Result<[usize; 2]> {
    let _pass = Pass::new()?;
    // SAFETY: it has no preconditions.
    let number = unsafe { (Api::get()?.cudnnGetVersion)() };
    Ok([number / 10_000, number / 100 % 100])
}

/// `cudnnStatus_t`
struct Code;

impl StatusEnum for Code {
    const LIBRARY: &'static Library = &CUDNN;
    const OUT_OF_MEMORY: c_int = 4004;

    fn describe(code: c_int) -> Option<String> {
        // SAFETY: cuDNN has a static string for any code.
        Some(unsafe { CStr::from_ptr((Api::get().ok()?.cudnnGetErrorString)(code)) }.to_string_lossy().into_owned())
    }
}

/// A handle, which is never destroyed. One thread at a time may use it.
pub struct Handle(pub Raw);

// SAFETY: a handle may pass from thread to thread.
unsafe impl Send for Handle {}

impl Handle {
    /// The context must be current, as it must wherever the handle is used.
    pub fn new() -> Result<Handle> {
        let mut raw = null_mut();
        // SAFETY: the call fills it.
        unsafe { status!(cudnnCreate(&mut raw)) }.check()?;
        exit::precede_library();
        Ok(Handle(raw))
    }

    /// # Safety
    /// The addresses in `pack` must be what `plan` needs.
    pub unsafe fn execute(&mut self, stream: &Stream, plan: &Descriptor, pack: &Descriptor) -> Result<()> {
        // SAFETY: the caller's promise. The stream is used only by the launches of this call.
        unsafe {
            status!(cudnnSetStream(self.0, stream.raw)).check()?;
            status!(cudnnBackendExecute(self.0, plan.0, pack.0)).check()
        }
    }
}

/// `cudnnBackendDescriptorType_t`
#[derive(Clone, Copy)]
pub enum Kind {
    Convolution = 1,
    Engine = 2,
    Configuration = 3,
    Heuristics = 4,
    Plan = 5,
    Forward = 10,
    BackwardFilter = 11,
    BackwardData = 12,
    Graph = 15,
    VariantPack = 16,
    Tensor = 17,
}

/// The elements of an attribute.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Handle(&'a Handle),
    DataType(c_int),
    Integers(&'a [i64]),
    Float(f32),
    Addresses(&'a [u64]),
    ConvolutionMode(c_int),
    HeuristicMode(c_int),
    Descriptor(&'a Descriptor),
}

/// The values of `cudnnBackendAttributeType_t` that are read, as well as set.
const INTEGER_TYPE: c_int = 3;
const DESCRIPTOR_TYPE: c_int = 15;

impl Value<'_> {
    /// Its `cudnnBackendAttributeType_t`, its number of elements and their address.
    fn parts(&self) -> (c_int, usize, *const c_void) {
        match self {
            Self::Handle(Handle(raw)) => (0, 1, std::ptr::from_ref(raw).cast()),
            Self::DataType(number) => (1, 1, std::ptr::from_ref(number).cast()),
            Self::Integers(numbers) => (INTEGER_TYPE, numbers.len(), numbers.as_ptr().cast()),
            Self::Float(number) => (4, 1, std::ptr::from_ref(number).cast()),
            Self::Addresses(addresses) => (6, addresses.len(), addresses.as_ptr().cast()),
            Self::ConvolutionMode(number) => (7, 1, std::ptr::from_ref(number).cast()),
            Self::HeuristicMode(number) => (8, 1, std::ptr::from_ref(number).cast()),
            Self::Descriptor(Descriptor(raw)) => (DESCRIPTOR_TYPE, 1, std::ptr::from_ref(raw).cast()),
        }
    }
}

/// A list that an engine has of its own traits.
#[derive(Clone, Copy)]
pub enum Notes {
    Numerical,
    Behaviour,
}

/// One must outlive those that have it as an attribute.
#[repr(transparent)]
pub struct Descriptor(Raw);

// SAFETY: once it is finished, it is only read.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    fn empty(kind: Kind) -> Result<Descriptor> {
        let mut raw = null_mut();
        // SAFETY: the call fills it.
        unsafe { status!(cudnnBackendCreateDescriptor(kind as c_int, &mut raw)) }.check()?;
        Ok(Descriptor(raw))
    }

    /// One with these attributes, or `None` if cuDNN refuses what they describe.
    pub fn new(kind: Kind, attributes: &[(c_int, Value)]) -> Result<Option<Descriptor>> {
        let descriptor = Descriptor::empty(kind)?;
        for (name, value) in attributes {
            let (of_type, count, elements) = value.parts();
            // SAFETY: there are that many elements of that type, which the call copies.
            let set =
                unsafe { status!(cudnnBackendSetAttribute(descriptor.0, *name, of_type, count as i64, elements)) };
            if !is_accepted(set)? {
                return Ok(None);
            }
        }
        // SAFETY: the descriptor is alive.
        Ok(is_accepted(unsafe { status!(cudnnBackendFinalize(descriptor.0)) })?.then_some(descriptor))
    }

    /// Fills the first of `elements` from an attribute, and gives their number, which is 0 if cuDNN refuses. With no
    /// elements, it gives the number that there could be.
    ///
    /// # Safety
    /// `T` must be what `of_type` stands for.
    unsafe fn read<T>(&self, name: c_int, of_type: c_int, elements: &mut [T]) -> Result<usize> {
        let address = if elements.is_empty() { null_mut() } else { elements.as_mut_ptr().cast() };
        let room = elements.len() as i64;
        let mut count = 0;
        // SAFETY: there is room for that many.
        let got = unsafe { status!(cudnnBackendGetAttribute(self.0, name, of_type, room, &mut count, address)) };
        Ok(if is_accepted(got)? { count as usize } else { 0 })
    }

    pub fn integer(&self, name: c_int) -> Result<i64> {
        let mut number = [0_i64];
        // SAFETY: the types agree.
        let count = unsafe { self.read(name, INTEGER_TYPE, &mut number)? };
        ensure!(count == 1, Device, "cuDNN has no value for its attribute {name}");
        Ok(number[0])
    }

    /// The one descriptor of `kind` that an attribute has.
    pub fn descriptor(&self, name: c_int, kind: Kind) -> Result<Option<Descriptor>> {
        Ok(self.filled(name, kind, 1)?.pop())
    }

    /// All the descriptors of `kind` that an attribute has.
    pub fn descriptors(&self, name: c_int, kind: Kind) -> Result<Vec<Descriptor>> {
        // SAFETY: the types agree.
        let most = unsafe { self.read::<Descriptor>(name, DESCRIPTOR_TYPE, &mut [])? };
        self.filled(name, kind, most)
    }

    fn filled(&self, name: c_int, kind: Kind, most: usize) -> Result<Vec<Descriptor>> {
        let mut all = (0..most).map(|_| Descriptor::empty(kind)).collect::<Result<Vec<_>>>()?;
        // SAFETY: the types agree, and the call fills the descriptors that it is given.
        let count = unsafe { self.read(name, DESCRIPTOR_TYPE, &mut all)? };
        all.truncate(count);
        Ok(all)
    }

    /// Those of an engine. A refusal is an error, since an empty list would vouch for the engine.
    pub fn notes(&self, which: Notes) -> Result<Vec<c_int>> {
        let [name, of_type] = match which {
            Notes::Numerical => [1303, 11],
            Notes::Behaviour => [1305, 19],
        };
        // Far more than there are kinds of note.
        const ROOM: usize = 64;
        let mut notes = vec![0; ROOM];
        let address = notes.as_mut_ptr().cast();
        let mut count = 0;
        // SAFETY: a note is an enum, and there is room for that many.
        unsafe { status!(cudnnBackendGetAttribute(self.0, name, of_type, ROOM as i64, &mut count, address)) }
            .check()?;
        notes.truncate(count as usize);
        Ok(notes)
    }
}

/// Only a refusal may lead to another engine. A failure that can pass, such as a lack of memory, must not change bits.
fn is_accepted(status: Status<Code>) -> Result<bool> {
    if REFUSALS.contains(&status.code) { Ok(false) } else { status.check().map(|()| true) }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let (Ok(_pass), Ok(api)) = (Pass::new(), Api::get()) {
            // SAFETY: this is its last use.
            unsafe { (api.cudnnBackendDestroyDescriptor)(self.0) };
        }
    }
}
