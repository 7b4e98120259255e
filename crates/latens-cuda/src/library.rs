//! Finds NVIDIA's libraries. `cudarc` panics on a missing library or symbol, so each is probed first.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cudarc::{cublas, cusolver, driver, nvrtc};
use latens_ir::{Error, ErrorKind, Result};
use libloading::Library;

/// A library that this back end calls.
pub struct Needed {
    title: &'static str,
    /// The starts of the names of the files to open, in order, in a folder that the loader does
    /// not search. `cudarc` then finds the last by its name.
    files: &'static [&'static str],
    /// The newest symbol that is called.
    symbol: &'static str,
    remedy: &'static str,
    is_present: unsafe fn() -> bool,
    open: unsafe fn() -> &'static Library,
    outcome: OnceLock<Result<()>>,
}

pub static DRIVER: Needed = Needed {
    title: "the NVIDIA driver (libcuda)",
    files: &[],
    symbol: "cuStreamGetCaptureInfo_v3",
    remedy: "Install a driver for CUDA 12.3 or later from nvidia.com/drivers or your distribution; in a container, \
             pass the GPU in (docker run --gpus all).",
    is_present: driver::sys::is_culib_present,
    open: driver::sys::culib,
    outcome: OnceLock::new(),
};

pub static NVRTC: Needed = Needed {
    title: "NVRTC (libnvrtc)",
    files: &["libnvrtc-builtins.so.", "libnvrtc.so."],
    symbol: "nvrtcGetCUBIN",
    remedy: "Install the CUDA toolkit, or run `pip install nvidia-cuda-nvrtc`, and name the library's folder in \
             LATENS_CUDA_LIBRARY_PATH.",
    is_present: nvrtc::sys::is_culib_present,
    open: nvrtc::sys::culib,
    outcome: OnceLock::new(),
};

pub static CUBLAS: Needed = Needed {
    title: "cuBLAS (libcublas)",
    files: &["libcublasLt.so.", "libcublas.so."],
    symbol: "cublasSetWorkspace_v2",
    remedy: "Install the CUDA toolkit, or run `pip install nvidia-cublas`, and name the library's folder in \
             LATENS_CUDA_LIBRARY_PATH.",
    is_present: cublas::sys::is_culib_present,
    open: cublas::sys::culib,
    outcome: OnceLock::new(),
};

pub static CUSOLVER: Needed = Needed {
    title: "cuSOLVER (libcusolver)",
    files: &["libnvJitLink.so.", "libcusparse.so.", "libcusolver.so."],
    symbol: "cusolverDnDgesvdjBatched",
    remedy: "Install the CUDA toolkit, or run `pip install nvidia-cusolver`, and name the library's folder in \
             LATENS_CUDA_LIBRARY_PATH.",
    is_present: cusolver::sys::is_culib_present,
    open: cusolver::sys::culib,
    outcome: OnceLock::new(),
};

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("was not found")]
    Missing,
    #[error("is too old: it lacks {0}")]
    Old(&'static str),
}

impl Needed {
    /// Opens the library, once. After `Ok`, `cudarc` can call it.
    pub fn load(&self) -> Result<()> {
        let explain = |problem| Error::new(ErrorKind::Device, format!("{} {problem}. {}", self.title, self.remedy));
        self.outcome.get_or_init(|| self.probe().map_err(explain)).clone()
    }

    fn probe(&self) -> Result<(), Problem> {
        // SAFETY: opening a library runs its initialisers; these are NVIDIA's, or the user's choice.
        let is_present = || unsafe { (self.is_present)() };
        if !(is_present() || folders().any(|folder| self.open_in(&folder).is_some() && is_present())) {
            return Err(Problem::Missing);
        }
        // SAFETY: the library is present, and the symbol is only looked up.
        unsafe { (self.open)().get::<*const ()>(self.symbol) }.map(drop).map_err(|_| Problem::Old(self.symbol))
    }

    fn open_in(&self, folder: &Path) -> Option<()> {
        for start in self.files {
            let files = folder.read_dir().ok()?.flatten();
            let file = files.filter(|file| file.file_name().to_string_lossy().starts_with(start));
            // SAFETY: as in `probe`.
            std::mem::forget(unsafe { Library::new(file.map(|file| file.path()).max()?) }.ok()?);
        }
        Some(())
    }
}

/// Opens a library that `cudarc` has no part in, for good.
pub fn open(file: &str) -> Option<&'static Library> {
    let mut paths = std::iter::once(PathBuf::from(file)).chain(folders().map(|folder| folder.join(file)));
    // SAFETY: as in `probe`.
    paths.find_map(|path| unsafe { Library::new(path) }.ok()).map(|library| &*Box::leak(Box::new(library)))
}

/// Where to look when the loader's own search fails.
fn folders() -> impl Iterator<Item = PathBuf> {
    let listed = env::var_os("LATENS_CUDA_LIBRARY_PATH").map(|list| env::split_paths(&list).collect::<Vec<_>>());
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    listed.into_iter().flatten().chain(toolkits.flat_map(|root| [root.join("lib64"), root.join("lib")]))
}
