//! Compiles CUDA source to machine code. This needs no GPU.

use std::ffi::{CStr, CString, c_int};
use std::ptr::{null, null_mut};
use std::sync::Once;

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use latens_ir::{Error, ErrorKind, Result, err};

use crate::exit;
use crate::library::{NVRTC, Version, call, driver_version, status};

/// The stack that a thread needs to compile.
pub const STACK_SIZE: usize = 8 << 20;

/// What stands before every source.
const PRELUDE: &str = concat!(
    include_str!("kernels/prelude.cu"),
    include_str!("kernels/scalar_ops.cu"),
    include_str!("kernels/compound_ops.cu"),
    include_str!("kernels/fold.cu"),
);

/// Every op rounds its own result, so that fusing changes no bit.
const OPTIONS: [&CStr; 6] =
    [c"--std=c++17", c"--fmad=false", c"--prec-div=true", c"--prec-sqrt=true", c"--ftz=false", c"-default-device"];

/// Options that only save time, each with the first version that has it. The driver's cache would repeat ours.
const SHORTCUTS: [(&CStr, Version); 2] =
    [(c"--minimal", Version { major: 12, minor: 4 }), (c"--no-cache", Version { major: 12, minor: 9 })];

/// This opens the library, but does not start the compiler, which takes far longer.
pub fn version() -> Result<Version> {
    let mut version = Version { major: 0, minor: 0 };
    // SAFETY: the call fills both.
    unsafe { call!(nvrtc::nvrtcVersion(&mut version.major, &mut version.minor))? };
    Ok(version)
}

/// All but the source that decides the machine code.
pub fn fingerprint(architecture: i32) -> Result<String> {
    Ok(format!("NVRTC {} {} {OPTIONS:?}{PRELUDE}", version()?, target(architecture)))
}

/// A cubin is made for one GPU, so on Hopper it may use the instructions that later ones lack, such as `wgmma`.
fn target(architecture: i32) -> String {
    format!("sm_{architecture}{}", if architecture == 90 { "a" } else { "" })
}

/// The cubin of `source` for one architecture.
pub fn compile(source: &str, architecture: i32) -> Result<Vec<u8>> {
    let version = version()?;
    let target = CString::new(format!("--gpu-architecture={}", target(architecture))).map_err(Error::other)?;
    let shortcuts = SHORTCUTS.iter().filter(|(_, since)| version >= *since).map(|&(option, _)| option);
    let options: Vec<_> = OPTIONS.into_iter().chain(shortcuts).chain([target.as_c_str()]).map(CStr::as_ptr).collect();
    let program = Program::new(&[PRELUDE, source].concat())?;
    // SAFETY: the program and the options are alive.
    let status = unsafe { status!(nvrtc::nvrtcCompileProgram(program.0, options.len() as c_int, options.as_ptr()))? };
    static STARTED: Once = Once::new();
    STARTED.call_once(exit::precede_library);
    let is_our_fault = status.code == nvrtcResult::NVRTC_ERROR_COMPILATION as c_int;
    match status.check() {
        Ok(()) => program.cubin(),
        Err(_) if is_our_fault => Err(err!(Internal, "a generated kernel does not compile:\n{}", program.log()?)),
        Err(error) => Err(Error::new(error.kind(), format!("{error}: {}", program.log()?.trim()))),
    }
}

/// Explains why a plain kernel for `architecture` has failed to compile or to load, and says what to install.
pub fn diagnose(error: Error, architecture: i32) -> Error {
    // These errors say all that there is to say.
    let (Ok(path), Ok(version), Ok(driver)) = (NVRTC.load(), version(), driver_version()) else { return error };
    if error.kind() == ErrorKind::OutOfMemory {
        return error;
    }
    let problem = if newest_architecture().is_ok_and(|newest| newest < architecture) {
        format!("is too old for this GPU, which is sm_{architecture}")
    } else if version > driver {
        format!("is too new for the driver, which is for CUDA {driver}")
    } else {
        format!("makes no working kernel for sm_{architecture}")
    };
    err!(Device, "NVRTC {version} ({}) {problem}. {} The failure was: {error}", path.display(), NVRTC.remedy())
}

fn newest_architecture() -> Result<c_int> {
    let mut count = 0;
    // SAFETY: the call fills the count.
    unsafe { call!(nvrtc::nvrtcGetNumSupportedArchs(&mut count))? };
    let mut architectures = vec![0; count as usize];
    // SAFETY: the list has room for that many.
    unsafe { call!(nvrtc::nvrtcGetSupportedArchs(architectures.as_mut_ptr()))? };
    Ok(architectures.into_iter().max().unwrap_or(0))
}

struct Program(nvrtcProgram);

impl Program {
    fn new(source: &str) -> Result<Program> {
        let text = CString::new(source).map_err(Error::other)?;
        let mut raw = null_mut();
        // SAFETY: NVRTC copies the strings.
        unsafe { call!(nvrtc::nvrtcCreateProgram(&mut raw, text.as_ptr(), c"latens.cu".as_ptr(), 0, null(), null()))? };
        Ok(Program(raw))
    }

    fn cubin(&self) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the call fills the size.
        unsafe { call!(nvrtc::nvrtcGetCUBINSize(self.0, &mut size))? };
        let mut cubin = vec![0_u8; size];
        // SAFETY: the buffer has that size.
        unsafe { call!(nvrtc::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()))? };
        Ok(cubin)
    }

    fn log(&self) -> Result<String> {
        let mut size = 0;
        // SAFETY: the call fills the size.
        unsafe { call!(nvrtc::nvrtcGetProgramLogSize(self.0, &mut size))? };
        let mut log = vec![0_u8; size];
        // SAFETY: the buffer has that size.
        unsafe { call!(nvrtc::nvrtcGetProgramLog(self.0, log.as_mut_ptr().cast()))? };
        Ok(CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        _ = unsafe { call!(nvrtc::nvrtcDestroyProgram(&mut self.0)) };
    }
}
