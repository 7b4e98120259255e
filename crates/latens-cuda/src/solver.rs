//! The handles of cuBLAS and cuSOLVER for one stream.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cusolver::sys::{self, cusolverStatus_t as Status};
use latens_ir::{Result, err};
use parking_lot::{Mutex, MutexGuard};

use crate::driver::Stream;
use crate::memory::Pool;
use crate::{blas, exit, library};

pub fn check(call: &str, status: Status) -> Result<()> {
    match status {
        Status::CUSOLVER_STATUS_SUCCESS => Ok(()),
        Status::CUSOLVER_STATUS_ALLOC_FAILED => Err(err!(OutOfMemory, "cuSOLVER could not allocate in {call}")),
        _ => Err(err!(Device, "cuSOLVER failed in {call}: {status:?}")),
    }
}

pub struct Libraries {
    pub blas: Arc<blas::Handle>,
    solver: Mutex<Solver>,
}

/// A handle, and the default settings of the Jacobi methods. They are null until they are needed.
pub struct Solver {
    pub raw: sys::cusolverDnHandle_t,
    pub svd: sys::gesvdjInfo_t,
    pub eigh: sys::syevjInfo_t,
}

// SAFETY: cuSOLVER's handles may be used from any thread, one at a time.
unsafe impl Send for Solver {}

impl Libraries {
    pub fn new(stream: &Arc<Stream>, pool: &Arc<Pool>) -> Result<Libraries> {
        let solver = Mutex::new(Solver { raw: null_mut(), svd: null_mut(), eigh: null_mut() });
        Ok(Libraries { blas: Arc::new(blas::Handle::new(stream, pool)?), solver })
    }

    /// Takes the stream for one task. With `needs_solver`, cuSOLVER is opened if it has not been.
    pub fn lock(&self, needs_solver: bool) -> Result<MutexGuard<'_, Solver>> {
        let (mut solver, stream) = (self.solver.lock(), &self.blas.stream);
        if needs_solver && solver.eigh.is_null() {
            let _entered = stream.gpu.enter()?;
            library::CUSOLVER.load()?;
            // SAFETY: the context is current, and the stream outlives the handle.
            unsafe {
                if solver.raw.is_null() {
                    check("cusolverDnCreate", sys::cusolverDnCreate(&mut solver.raw))?;
                    exit::precede_library();
                }
                check("cusolverDnSetStream", sys::cusolverDnSetStream(solver.raw, stream.raw.cast()))?;
                check("cusolverDnCreateGesvdjInfo", sys::cusolverDnCreateGesvdjInfo(&mut solver.svd))?;
                check("cusolverDnCreateSyevjInfo", sys::cusolverDnCreateSyevjInfo(&mut solver.eigh))?;
            }
        }
        Ok(solver)
    }
}

impl Drop for Libraries {
    fn drop(&mut self) {
        let solver = self.solver.get_mut();
        if let (false, Ok(_entered)) = (solver.eigh.is_null(), self.blas.stream.gpu.enter_alone()) {
            // SAFETY: this is their last use.
            unsafe {
                sys::cusolverDnDestroySyevjInfo(solver.eigh);
                sys::cusolverDnDestroyGesvdjInfo(solver.svd);
                sys::cusolverDnDestroy(solver.raw);
            }
        }
    }
}
