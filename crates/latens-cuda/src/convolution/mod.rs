//! Convolutions of 16-bit floats, by cuDNN. One for which it has no fit engine gets a plain kernel.

mod cudnn;
mod direct;
mod engine;
mod plan;

use std::rc::Rc;
use std::sync::Arc;

use latens_ir::backend::{Arguments, Program};
use latens_ir::convolution::{Convolution, Role, Sizes};
use latens_ir::cost::Cost;
use latens_ir::footprint::Footprint;
use latens_ir::task::Call;
use latens_ir::{DType, Result, ensure};

pub use self::cudnn::version;
use self::plan::Plan;
use crate::launch::Launcher;
use crate::memory::operand;
use crate::{modules, open};

/// The first architecture with tensor cores for `BF16`. All that are supported have them for `F16`.
const MIN_BF16_ARCHITECTURE: i32 = 80;
/// The bytes to which plans are told that each tensor is aligned.
const TENSOR_ALIGNMENT: u64 = 16;

/// Whether GPU number `ordinal` has the primitive in `dtype`. The first call opens cuDNN.
///
/// Wider floats are left to cuBLAS. Without TF32, cuDNN beats a product with the windows at some sizes and loses at
/// others, and for some weights' gradients it has no deterministic engine.
pub fn has_convolution(ordinal: usize, dtype: DType) -> bool {
    let has_tensor_cores = match dtype {
        DType::F16 => true,
        DType::BF16 => open::gpu(ordinal).is_ok_and(|gpu| gpu.architecture >= MIN_BF16_ARCHITECTURE),
        _ => false,
    };
    has_tensor_cores && version().is_ok()
}

/// All that the choice of an engine depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    missing: Role,
    dtype: DType,
    sizes: Sizes,
}

pub fn program(
    convolution: Convolution,
    call: &Call,
    launcher: &Rc<Launcher>,
    cost: Cost,
    footprint: Footprint,
) -> Result<Box<dyn Program>> {
    let gpu = launcher.streams.pool.stream.gpu;
    let sizes = convolution.sizes(&[call.shape(0), call.shape(1)])?;
    let problem = Problem { missing: convolution.missing, dtype: call.dtype, sizes };
    if let Some(plan) = plan::find(gpu, &problem)? {
        return Ok(Box::new(Convolver { launcher: launcher.clone(), problem, plan, footprint }));
    }
    tracing::debug!(%call, "cuDNN has no deterministic engine for it, so it gets a slow kernel");
    let kernel = direct::kernel(&problem);
    let function = modules::load(gpu, &kernel.source);
    Ok(Box::new(launcher.program(cost, footprint, vec![kernel], vec![function])?))
}

/// The program of a convolution that cuDNN runs.
pub struct Convolver {
    launcher: Rc<Launcher>,
    pub problem: Problem,
    plan: Arc<Plan>,
    footprint: Footprint,
}

impl Convolver {
    /// Those of the operands, the result and the workspace, once they have been checked.
    pub fn addresses(&self, arguments: &Arguments) -> Result<[u64; 4]> {
        self.footprint.check(arguments, self.workspace())?;
        let [a, b, result] = [0, 1, 2].map(|index| operand(arguments, index, self.problem.dtype));
        let is_aligned = [a, b, result].iter().all(|address| address.is_multiple_of(TENSOR_ALIGNMENT));
        ensure!(is_aligned, Internal, "a convolution was given an operand that is not aligned");
        let workspace = if self.workspace() > 0 { arguments.workspace.address } else { 0 };
        Ok([a, b, result, workspace])
    }

    /// Launches it on the current stream, with what [`addresses`](Self::addresses) has just given.
    pub fn start(&self, [a, b, result, workspace]: [u64; 4]) -> Result<()> {
        let streams = &self.launcher.streams;
        let [first, second] = self.problem.missing.others();
        let tensors = [(first, a), (second, b), (self.problem.missing, result)];
        // SAFETY: the footprint is inside the buffers, which are aligned, and the workspace is large enough.
        unsafe { self.plan.execute(streams.stream(streams.current.get())?, tensors, workspace) }
    }
}

impl Program for Convolver {
    fn workspace(&self) -> usize {
        self.plan.workspace
    }

    unsafe fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.start(self.addresses(arguments)?)
    }
}
