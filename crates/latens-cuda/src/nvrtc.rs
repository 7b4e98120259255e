//! Compiles CUDA source to machine code. This needs no GPU.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::Once;

use cudarc::nvrtc::sys::{self, nvrtcResult};
use latens_ir::{Error, Result, ensure, err};

use crate::exit::{self, Pass};
use crate::library;

/// Every op rounds its own result, so that fusing changes no bit.
const OPTIONS: [&CStr; 6] =
    [c"--std=c++17", c"--fmad=false", c"--prec-div=true", c"--prec-sqrt=true", c"--ftz=false", c"-default-device"];

/// Options that only save time, each with the first version that has it. The driver's cache would repeat ours.
const SHORTCUTS: [(&CStr, [i32; 2]); 2] = [(c"--minimal", [12, 4]), (c"--no-cache", [12, 9])];

/// The major and the minor version.
pub fn version() -> Result<[i32; 2]> {
    let (_pass, mut major, mut minor) = (Pass::new()?, 0, 0);
    library::NVRTC.load()?;
    // SAFETY: the library is loaded.
    check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) }).map(|()| [major, minor])
}

/// All but the source that decides the machine code.
pub fn fingerprint(architecture: i32) -> Result<String> {
    let [major, minor] = version()?;
    Ok(format!("NVRTC {major}.{minor} sm_{architecture} {OPTIONS:?}"))
}

/// The cubin of `source` for one architecture.
pub fn compile(source: &str, architecture: i32) -> Result<Vec<u8>> {
    let (version, _pass) = (version()?, Pass::new()?);
    let shortcuts = SHORTCUTS.iter().filter(|(_, since)| version >= *since).map(|(option, _)| option);
    let text = CString::new(source).map_err(Error::other)?;
    let target = CString::new(format!("--gpu-architecture=sm_{architecture}")).map_err(Error::other)?;
    let options: Vec<_> =
        OPTIONS.iter().chain(shortcuts).chain([&target.as_c_str()]).map(|option| option.as_ptr()).collect();
    let (mut program, mut size) = (Program(null_mut()), 0);
    // SAFETY: the strings outlive the calls, and each buffer has the size that NVRTC asked for.
    unsafe {
        check(sys::nvrtcCreateProgram(&mut program.0, text.as_ptr(), c"latens.cu".as_ptr(), 0, null(), null()))?;
        let outcome = sys::nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr());
        static STARTED: Once = Once::new();
        STARTED.call_once(exit::precede_library);
        if outcome != nvrtcResult::NVRTC_SUCCESS {
            check(sys::nvrtcGetProgramLogSize(program.0, &mut size))?;
            let mut log = vec![0_u8; size];
            check(sys::nvrtcGetProgramLog(program.0, log.as_mut_ptr().cast()))?;
            let log = String::from_utf8_lossy(&log[..size.saturating_sub(1)]);
            return Err(match outcome {
                nvrtcResult::NVRTC_ERROR_COMPILATION => err!(Internal, "a generated kernel does not compile:\n{log}"),
                _ => err!(Device, "NVRTC cannot compile for sm_{architecture}; a newer one may ({outcome:?}): {log}"),
            });
        }
        check(sys::nvrtcGetCUBINSize(program.0, &mut size))?;
        let mut cubin = vec![0_u8; size];
        check(sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()))?;
        Ok(cubin)
    }
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is NVRTC's, or null, which it refuses.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

fn check(result: nvrtcResult) -> Result<()> {
    ensure!(result == nvrtcResult::NVRTC_SUCCESS, Device, "NVRTC failed: {result:?}");
    Ok(())
}
