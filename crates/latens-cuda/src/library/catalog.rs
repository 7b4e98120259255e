//! The libraries: their files, how to get them, and what their statuses mean.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null;
use std::sync::OnceLock;

use cudarc::cublas::sys::cublasStatus_t;
use cudarc::cufft::sys::cufftResult;
use cudarc::cusolver::sys::cusolverStatus_t;
use cudarc::driver::sys::CUresult;
use cudarc::nvrtc::sys::nvrtcResult;

use super::call::StatusEnum;
use super::{File, Library, Version};

/// What a remedy assumes when there is no driver to ask.
pub const NEWEST_CUDA: Version = Version { major: 13, minor: 0 };

const fn file(linux: &'static str, windows: &'static str, cuda: c_int, dependencies: &'static [&'static str]) -> File {
    File { name: if cfg!(windows) { windows } else { linux }, cuda: Some(cuda), dependencies }
}

/// A file whose name does not tell its version of CUDA.
const fn unversioned(name: &'static str) -> File {
    File { name, cuda: None, dependencies: &[] }
}

/// How to get a library of the toolkit, which is also in the wheel that fits the driver.
fn toolkit_or_wheel(driver: Version, for_cuda_12: &str, for_cuda_13: &str) -> String {
    let wheel = if driver.major <= 12 { for_cuda_12 } else { for_cuda_13 };
    format!(
        "Install the toolkit for CUDA {driver}, or run `pip install --upgrade \"{wheel}\"`, and name the library's \
         folder in LATENS_CUDA_LIBRARY_PATH."
    )
}

pub static DRIVER: Library = Library {
    name: "the NVIDIA driver",
    files: &[unversioned(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }), unversioned("libcuda.so")],
    after: None,
    newest_function: "cuStreamGetCaptureInfo_v3",
    remedy: |_| {
        "Install a driver for CUDA 12.3 or later from nvidia.com/drivers or your distribution; in a container, pass \
         the GPU in (docker run --gpus all)."
            .into()
    },
    precision_variables: &[],
    opened: OnceLock::new(),
};

pub static NVRTC: Library = Library {
    name: "NVRTC",
    files: &[
        file("libnvrtc.so.13", "nvrtc64_130_0.dll", 13, &["libnvrtc-builtins.so.13", "nvrtc-builtins64_13"]),
        file("libnvrtc.so.12", "nvrtc64_120_0.dll", 12, &["libnvrtc-builtins.so.12", "nvrtc-builtins64_12"]),
        unversioned("libnvrtc.so"),
    ],
    after: None,
    newest_function: "nvrtcGetCUBIN",
    // The driver's own version knows every GPU that the driver does, and makes no code that is too new for it.
    remedy: |driver| {
        let limit = Version { minor: driver.minor + 1, ..driver };
        toolkit_or_wheel(driver, &format!("nvidia-cuda-nvrtc-cu12<{limit}"), &format!("nvidia-cuda-nvrtc<{limit}"))
    },
    precision_variables: &[],
    opened: OnceLock::new(),
};

pub static CUBLAS: Library = Library {
    name: "cuBLAS",
    files: &[
        file("libcublas.so.13", "cublas64_13.dll", 13, &["libcublasLt.so.13", "cublasLt64_13"]),
        file("libcublas.so.12", "cublas64_12.dll", 12, &["libcublasLt.so.12", "cublasLt64_12"]),
        file("libcublas.so.11", "cublas64_11.dll", 11, &["libcublasLt.so.11", "cublasLt64_11"]),
        unversioned("libcublas.so"),
    ],
    after: None,
    newest_function: "cublasSetWorkspace_v2",
    remedy: |driver| toolkit_or_wheel(driver, "nvidia-cublas-cu12", "nvidia-cublas<14"),
    precision_variables: &[
        "NVIDIA_TF32_OVERRIDE",
        "CUBLAS_EMULATE_SINGLE_PRECISION",
        "CUBLAS_EMULATE_DOUBLE_PRECISION",
    ],
    opened: OnceLock::new(),
};

pub static CUSOLVER: Library = Library {
    name: "cuSOLVER",
    files: &[
        file("libcusolver.so.12", "cusolver64_12.dll", 13, &["libnvJitLink.so.13", "libcusparse.so.12"]),
        file("libcusolver.so.11", "cusolver64_11.dll", 12, &["libnvJitLink.so.12", "libcusparse.so.12"]),
        unversioned("libcusolver.so"),
    ],
    after: Some(&CUBLAS),
    newest_function: "cusolverDnDpotrfBatched",
    remedy: |driver| toolkit_or_wheel(driver, "nvidia-cusolver-cu12", "nvidia-cusolver<13"),
    precision_variables: &[],
    opened: OnceLock::new(),
};

pub static CUFFT: Library = Library {
    name: "cuFFT",
    files: &[
        file("libcufft.so.12", "cufft64_12.dll", 13, &["libnvJitLink.so.13"]),
        file("libcufft.so.11", "cufft64_11.dll", 12, &["libnvJitLink.so.12"]),
        unversioned("libcufft.so"),
    ],
    // It may compile kernels as it plans.
    after: Some(&NVRTC),
    newest_function: "cufftMakePlanMany64",
    remedy: |driver| toolkit_or_wheel(driver, "nvidia-cufft-cu12", "nvidia-cufft<13"),
    precision_variables: &[],
    opened: OnceLock::new(),
};

/// Its files have the same names for each version of CUDA. `convolution/cudnn.rs` opens its parts, and checks that.
pub static CUDNN: Library = Library {
    name: "cuDNN",
    files: &[unversioned(if cfg!(windows) { "cudnn64_9.dll" } else { "libcudnn.so.9" })],
    after: Some(&CUBLAS),
    newest_function: "cudnnBackendExecute",
    remedy: |Version { major, .. }| {
        format!(
            "Install cuDNN 9 and cuBLAS for CUDA {major}, or run `pip install \"nvidia-cudnn-cu{major}<10\"`, and name \
             the library's folder in LATENS_CUDA_LIBRARY_PATH."
        )
    },
    precision_variables: &[],
    opened: OnceLock::new(),
};

/// `cudarc`'s bindings would tie the build to one version of it, so `nccl.rs` declares the few functions.
pub static NCCL: Library = Library {
    name: "NCCL",
    files: &[unversioned("libnccl.so.2")],
    after: None,
    newest_function: "ncclCommInitRankConfig",
    remedy: |Version { major, .. }| {
        format!(
            "Install NCCL 2.17 or later, or run `pip install nvidia-nccl-cu{major}`, and name the library's folder in \
             LATENS_CUDA_LIBRARY_PATH."
        )
    },
    precision_variables: &[],
    opened: OnceLock::new(),
};

/// # Safety
/// `text` must be a C string, or null.
unsafe fn owned(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Asks a library for the text of a status.
///
/// # Safety
/// `function` must take a status, and return a static C string or null.
unsafe fn ask(library: &Library, function: &str, code: c_int) -> Option<String> {
    // SAFETY: the caller's promise.
    unsafe { owned(library.function::<unsafe extern "C" fn(c_int) -> *const c_char>(function).ok()?(code)) }
}

impl StatusEnum for CUresult {
    const LIBRARY: &'static Library = &DRIVER;
    const OUT_OF_MEMORY: c_int = Self::CUDA_ERROR_OUT_OF_MEMORY as c_int;

    fn describe(code: c_int) -> Option<String> {
        let [text, name] = ["cuGetErrorString", "cuGetErrorName"].map(|function| {
            let mut text = null();
            // SAFETY: both have this signature, and leave a static string or null.
            unsafe {
                DRIVER.function::<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>(function).ok()?(
                    code, &mut text,
                );
                owned(text)
            }
        });
        [text, name].into_iter().flatten().reduce(|text, name| format!("{text}, {name}"))
    }
}

impl StatusEnum for nvrtcResult {
    const LIBRARY: &'static Library = &NVRTC;
    const OUT_OF_MEMORY: c_int = Self::NVRTC_ERROR_OUT_OF_MEMORY as c_int;

    fn describe(code: c_int) -> Option<String> {
        // SAFETY: it is such a function.
        unsafe { ask(&NVRTC, "nvrtcGetErrorString", code) }
    }
}

impl StatusEnum for cublasStatus_t {
    const LIBRARY: &'static Library = &CUBLAS;
    const OUT_OF_MEMORY: c_int = Self::CUBLAS_STATUS_ALLOC_FAILED as c_int;

    fn describe(code: c_int) -> Option<String> {
        // SAFETY: it is such a function.
        unsafe { ask(&CUBLAS, "cublasGetStatusName", code) }
    }
}

impl StatusEnum for cusolverStatus_t {
    const LIBRARY: &'static Library = &CUSOLVER;
    const OUT_OF_MEMORY: c_int = Self::CUSOLVER_STATUS_ALLOC_FAILED as c_int;

    /// cuSOLVER has no function for this.
    fn describe(code: c_int) -> Option<String> {
        let known = [
            Self::CUSOLVER_STATUS_NOT_INITIALIZED,
            Self::CUSOLVER_STATUS_ALLOC_FAILED,
            Self::CUSOLVER_STATUS_INVALID_VALUE,
            Self::CUSOLVER_STATUS_ARCH_MISMATCH,
            Self::CUSOLVER_STATUS_EXECUTION_FAILED,
            Self::CUSOLVER_STATUS_INTERNAL_ERROR,
            Self::CUSOLVER_STATUS_NOT_SUPPORTED,
            Self::CUSOLVER_STATUS_INVALID_WORKSPACE,
        ];
        known.iter().find(|&&status| status as c_int == code).map(|status| format!("{status:?}"))
    }
}

impl StatusEnum for cufftResult {
    const LIBRARY: &'static Library = &CUFFT;
    const OUT_OF_MEMORY: c_int = Self::CUFFT_ALLOC_FAILED as c_int;

    /// cuFFT has no function for this.
    fn describe(code: c_int) -> Option<String> {
        let known = [
            Self::CUFFT_INVALID_PLAN,
            Self::CUFFT_ALLOC_FAILED,
            Self::CUFFT_INVALID_VALUE,
            Self::CUFFT_INTERNAL_ERROR,
            Self::CUFFT_EXEC_FAILED,
            Self::CUFFT_SETUP_FAILED,
            Self::CUFFT_INVALID_SIZE,
            Self::CUFFT_NO_WORKSPACE,
            Self::CUFFT_NOT_SUPPORTED,
        ];
        known.iter().find(|&&status| status as c_int == code).map(|status| format!("{status:?}"))
    }
}
