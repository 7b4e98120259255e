//! Matrix products, through cuBLAS.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::{Arc, Once};

use cudarc::cublas::sys::{
    self, cublasComputeType_t as Compute, cublasGemmAlgo_t, cublasMath_t, cublasOperation_t as Operation,
    cublasStatus_t as Status, cudaDataType_t as DataType,
};
use latens_ir::backend::{Arguments, Program};
use latens_ir::task::{Footprint, Matmul, MatrixStorage};
use latens_ir::{DType, Result, ensure, err};

use crate::driver::Stream;
use crate::memory::{Buffer, Pool, address};
use crate::{exit, library};

/// cuBLAS chooses kernels by the size of its workspace, so the size is fixed.
const WORKSPACE: usize = 32 << 20;

fn check(call: &str, status: Status) -> Result<()> {
    match status {
        Status::CUBLAS_STATUS_SUCCESS => Ok(()),
        Status::CUBLAS_STATUS_ALLOC_FAILED => Err(err!(OutOfMemory, "cuBLAS could not allocate in {call}")),
        _ => Err(err!(Device, "cuBLAS failed in {call}: {status:?}")),
    }
}

/// The cuBLAS handle of one stream.
pub struct Handle {
    raw: sys::cublasHandle_t,
    stream: Arc<Stream>,
    workspace: Buffer,
}

impl Handle {
    pub fn new(stream: &Arc<Stream>, pool: &Arc<Pool>) -> Result<Handle> {
        let (_entered, mut raw) = (stream.gpu.enter()?, null_mut());
        library::CUBLAS.load()?;
        let workspace = pool.allocate(WORKSPACE, usize::MAX)?;
        // SAFETY: the context is current, and the handle keeps the stream and the workspace alive.
        unsafe {
            check("cublasCreate", sys::cublasCreate_v2(&mut raw))?;
            let handle = Handle { raw, stream: stream.clone(), workspace };
            exit::precede_library();
            check("cublasSetStream", sys::cublasSetStream_v2(raw, stream.raw.cast()))?;
            let room = handle.workspace.address as *mut c_void;
            check("cublasSetWorkspace", sys::cublasSetWorkspace_v2(raw, room, WORKSPACE))?;
            let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            check("cublasSetMathMode", sys::cublasSetMathMode(raw, mode)).map(|()| handle)
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Ok(_entered) = self.stream.gpu.enter() {
            // SAFETY: this is the handle's last use.
            unsafe { sys::cublasDestroy_v2(self.raw) };
        }
    }
}

/// One operand, as cuBLAS takes it. cuBLAS is column-major, so it computes Bᵀ Aᵀ.
struct Factor {
    operation: Operation,
    leading: i32,
    batch_stride: i64,
}

impl Factor {
    fn new(shape: [usize; 2], [batch, row, column]: [isize; 3]) -> Result<Factor> {
        let (operation, leading) = match Matmul::storage(shape, [row, column]) {
            Some(MatrixStorage::RowMajor(leading)) => (Operation::CUBLAS_OP_N, leading),
            Some(MatrixStorage::ColumnMajor(leading)) => (Operation::CUBLAS_OP_T, leading),
            None => return Err(err!(Internal, "cuBLAS cannot take strides {row} and {column}")),
        };
        Ok(Factor { operation, leading: leading as i32, batch_stride: batch as i64 })
    }
}

pub struct Product {
    handle: Rc<Handle>,
    matmul: Matmul,
    factors: [Factor; 2],
    footprint: Footprint,
}

impl Product {
    pub fn new(handle: Rc<Handle>, matmul: &Matmul, footprint: Footprint) -> Result<Product> {
        let &Matmul { batch, m, n, k, a, b, .. } = matmul;
        let longest = batch.max(m).max(n).max(k);
        ensure!(longest <= i32::MAX as usize, Shape, "an axis of {longest} is past cuBLAS's limit of 2^31 - 1");
        Ok(Product {
            handle,
            matmul: matmul.clone(),
            factors: [Factor::new([m, k], a)?, Factor::new([k, n], b)?],
            footprint,
        })
    }
}

impl Program for Product {
    #[rustfmt::skip]
    fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.footprint.check(arguments)?;
        let (Matmul { dtype, batch, m, n, k, .. }, [a, b]) = (&self.matmul, &self.factors);
        let at = |index: usize| (address(arguments.buffers[index]) as usize + arguments.offsets[index] * dtype.size()) as *mut c_void;
        let (single, double) = ([1.0_f32, 0.0], [1.0_f64, 0.0]);
        let singles = single.each_ref().map(|value| std::ptr::from_ref(value).cast::<c_void>());
        let doubles = double.each_ref().map(|value| std::ptr::from_ref(value).cast::<c_void>());
        let (data, compute, [one, zero]) = match dtype {
            DType::F16 => (DataType::CUDA_R_16F, Compute::CUBLAS_COMPUTE_32F, singles),
            DType::BF16 => (DataType::CUDA_R_16BF, Compute::CUBLAS_COMPUTE_32F, singles),
            DType::F32 => (DataType::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F, singles),
            DType::F64 => (DataType::CUDA_R_64F, Compute::CUBLAS_COMPUTE_64F, doubles),
            _ => return Err(err!(Internal, "cuBLAS cannot multiply {dtype} matrices")),
        };
        let _entered = self.handle.stream.gpu.enter()?;
        // SAFETY: the footprint is inside the buffers, and the two scalars are read during the call.
        let status = unsafe {
            sys::cublasGemmStridedBatchedEx(
                self.handle.raw, b.operation, a.operation, *n as i32, *m as i32, *k as i32,
                one, at(1), data, b.leading, b.batch_stride,
                at(0), data, a.leading, a.batch_stride,
                zero, at(2), data, *n as i32, (m * n) as i64,
                *batch as i32, compute, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        static STARTED: Once = Once::new();
        STARTED.call_once(exit::precede_library);
        check("cublasGemmStridedBatchedEx", status)
    }
}
