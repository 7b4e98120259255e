//! Opens NVIDIA's libraries at run time, and calls them.
//!
//! To add a library, describe it in `catalog.rs`, with the status that its functions return. [`call!`] does the rest.

pub mod call;
mod catalog;
mod search;

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt};

use latens_ir::{Error, Result, ensure, err};

pub(crate) use self::call::{call, status};
pub use self::catalog::{CUBLAS, CUDNN, CUFFT, CUSOLVER, DRIVER, NCCL, NVRTC};
use crate::exit::{self, Pass};

/// A version of CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: c_int,
    pub minor: c_int,
}

/// The newest version of CUDA that the driver runs.
pub fn driver_version() -> Result<Version> {
    let mut number = 0;
    // SAFETY: the call fills the number.
    unsafe { call!(cuDriverGetVersion(&mut number))? };
    Ok(Version { major: number / 1000, minor: number % 1000 / 10 })
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A library that this back end calls.
pub struct Library {
    name: &'static str,
    /// Its files, the preferred one first.
    files: &'static [File],
    /// A library that it links to, and that must be the copy which we call.
    after: Option<&'static Library>,
    /// The newest function that is called.
    newest_function: &'static str,
    /// How to get it, given the newest version of CUDA that the driver runs.
    remedy: fn(Version) -> String,
    /// Variables that would make it compute in another precision.
    precision_variables: &'static [&'static str],
    opened: OnceLock<Result<Opened>>,
}

/// One name that a library's file can have.
struct File {
    name: &'static str,
    /// The major version of CUDA that it belongs to, if the name tells.
    cuda: Option<c_int>,
    /// The starts of the names of files that it needs, and may not find by itself.
    dependencies: &'static [&'static str],
}

struct Opened {
    /// Never closed, even if it turns out to be unusable: it may have started threads.
    handle: ManuallyDrop<libloading::Library>,
    /// A bare name if the loader found it.
    path: PathBuf,
}

impl Library {
    /// Opens the library, once and for good, or says how to get it. Returns the file.
    pub fn load(&self) -> Result<&Path> {
        self.opened().map(|opened| opened.path.as_path())
    }

    /// The function `name`.
    ///
    /// # Safety
    /// `F` must be a function pointer with its signature.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        let opened = self.opened()?;
        // SAFETY: the caller's promise. The library is never closed.
        let function = unsafe { opened.handle.get::<F>(name) };
        function.map(|function| *function).map_err(|_| self.too_old(opened, name))
    }

    /// Opens a file that the library would open for itself, so that the lack of it is an error here.
    pub fn load_dependency(&self, path: &Path) -> Result<()> {
        let _pass = Pass::new()?;
        // SAFETY: opening a library runs its initialisers; these are NVIDIA's, or the user's choice.
        let opened = unsafe { libloading::Library::new(path) };
        exit::precede_library();
        opened.map(std::mem::forget).map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            err!(Device, "{} needs {}, which cannot be opened: {cause}. {}", self.name, path.display(), self.remedy())
        })
    }

    /// How to get a version that fits this machine's driver.
    pub fn remedy(&self) -> String {
        (self.remedy)(self.driver_version().unwrap_or(catalog::NEWEST_CUDA))
    }

    fn opened(&self) -> Result<&Opened> {
        let _pass = Pass::new()?;
        self.opened.get_or_init(|| self.open()).as_ref().map_err(Clone::clone)
    }

    fn open(&self) -> Result<Opened> {
        if let Some(earlier) = self.after {
            // If it is needed and missing, the loader says so below.
            _ = earlier.load();
        }
        self.precision_variables.iter().copied().for_each(turn_off);
        let driver = self.driver_version();
        let found = search::open(self.files, driver);
        let (file, opened) = found.map_err(|problem| err!(Device, "{} {problem}. {}", self.name, self.remedy()))?;
        exit::precede_library();
        if let (Some(cuda), Some(driver)) = (file.cuda, driver) {
            ensure!(
                cuda <= driver.major,
                Device,
                "{} ({}) is too new: it is for CUDA {cuda}, and the driver is for CUDA {driver}. {}",
                self.name,
                opened.path.display(),
                self.remedy()
            );
        }
        // SAFETY: the function is only looked up.
        match unsafe { opened.handle.get::<*const ()>(self.newest_function) } {
            Ok(_) => Ok(opened),
            Err(_) => Err(self.too_old(&opened, self.newest_function)),
        }
    }

    fn driver_version(&self) -> Option<Version> {
        if std::ptr::eq(self, &DRIVER) { None } else { driver_version().ok() }
    }

    fn too_old(&self, opened: &Opened, function: &str) -> Error {
        err!(Device, "{} ({}) is too old: it lacks {function}. {}", self.name, opened.path.display(), self.remedy())
    }
}

/// Sets a variable to 0, if it is set at all. These variables override the settings of a handle, and cuSOLVER makes
/// its own handle of cuBLAS, so no call would do.
fn turn_off(variable: &str) {
    if let Some(value) = env::var_os(variable).filter(|value| value != "0") {
        tracing::warn!(variable, ?value, "this would change the results of products, so it is set to 0");
        // SAFETY: other threads may be reading the environment. For a variable that exists, glibc replaces one
        // pointer, moves nothing and frees nothing. Windows takes a lock.
        unsafe { env::set_var(variable, "0") };
    }
}
