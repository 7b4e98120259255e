//! Reports the driver, the libraries and the GPUs.

use std::ffi::CStr;

use latens_ir::Result;

use crate::driver::{Gpu, call, device_count};
use crate::{library, nccl, nvrtc};

/// Each thing's name, what needs it, and what was found.
pub fn survey() -> Vec<(String, &'static str, Result<String>)> {
    let present = |()| "it loads".to_owned();
    let libraries = [
        ("driver", "for any GPU", driver()),
        ("NVRTC", "for any GPU", nvrtc::version().map(|[major, minor]| format!("version {major}.{minor}"))),
        ("cuBLAS", "for products on a GPU", library::CUBLAS.load().map(present)),
        ("cuSOLVER", "for factorisations on a GPU", library::CUSOLVER.load().map(present)),
        ("NCCL", "for Mesh::join on GPUs", nccl::load().map(present)),
    ];
    let gpus = (0..device_count().unwrap_or(0)).map(|at| (format!("cuda:{at}"), "though the driver sees it", gpu(at)));
    libraries.into_iter().map(|(name, purpose, outcome)| (name.into(), purpose, outcome)).chain(gpus).collect()
}

fn driver() -> Result<String> {
    let (count, mut version) = (device_count()?, 0);
    // SAFETY: the driver is loaded.
    unsafe { call!(cuDriverGetVersion(&mut version))? };
    Ok(format!("for CUDA {}.{}; it sees {count} GPUs", version / 1000, version % 1000 / 10))
}

fn gpu(ordinal: usize) -> Result<String> {
    let (gpu, mut device, mut name) = (Gpu::get(ordinal)?, 0, [0_u8; 256]);
    // SAFETY: the driver is initialised, and writes at most the length that it is given.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    Ok(format!("{name}, sm_{}, {:.1} GiB", gpu.architecture, gpu.memory as f64 / f64::from(1 << 30)))
}
