//! Reports the driver, the libraries and the GPUs.

use std::ffi::{CStr, c_int};

use latens_ir::Result;

use crate::driver::{call, device_count};
use crate::library::{CUBLAS, CUDNN, CUFFT, CUSOLVER, Library, NCCL, NVRTC};
use crate::nvrtc;

/// Each thing's name, what needs it, and what was found.
pub fn survey() -> Vec<(String, &'static str, Result<String>)> {
    let mut findings = vec![
        ("driver".into(), "for any GPU", describe_driver()),
        ("NVRTC".into(), "for any GPU", describe_nvrtc()),
        ("cuBLAS".into(), "for products on a GPU", file_of(&CUBLAS)),
        ("cuSOLVER".into(), "for factorisations on a GPU", file_of(&CUSOLVER)),
        ("cuFFT".into(), "for Fourier transforms on a GPU", file_of(&CUFFT)),
        ("cuDNN".into(), "for fast 16-bit convolutions on a GPU, which are otherwise products", describe_cudnn()),
        ("NCCL".into(), "for Mesh::join on GPUs", file_of(&NCCL)),
    ];
    for ordinal in 0..device_count().unwrap_or(0) {
        findings.push((format!("cuda:{ordinal}"), "though the driver sees it", describe_gpu(ordinal)));
    }
    findings
}

fn file_of(library: &Library) -> Result<String> {
    library.load().map(|path| path.display().to_string())
}

fn describe_driver() -> Result<String> {
    Ok(format!("for CUDA {}; it sees {} GPUs", crate::library::driver_version()?, device_count()?))
}

fn describe_nvrtc() -> Result<String> {
    Ok(format!("version {}, {}", nvrtc::version()?, file_of(&NVRTC)?))
}

fn describe_cudnn() -> Result<String> {
    let [major, minor] = crate::convolution::version()?;
    Ok(format!("version {major}.{minor}, {}; it runs the convolutions of 16-bit floats", file_of(&CUDNN)?))
}

fn describe_gpu(ordinal: usize) -> Result<String> {
    let gpu = crate::open::gpu(ordinal)?;
    let mut device = 0;
    let mut name = [0_u8; 256];
    // SAFETY: the driver is initialised, and writes at most the length that it is given.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as c_int))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
    }
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy();
    Ok(format!("{name}, sm_{}, {:.1} GiB", gpu.architecture, gpu.memory as f64 / f64::from(1 << 30)))
}
