//! The launches of attention. Lengths and strides are arguments, and the kernels follow from the shape, the dtype and
//! the GPU.

mod arguments;
mod plain;
mod tensor_cores;
#[cfg(test)]
mod tests;
mod tiling;

use std::sync::LazyLock;

use latens_ir::attention::Attention;
use latens_ir::task::Call;
use latens_ir::{DType, Result};

use self::tiling::Instruction;
use crate::codegen::Generated;
use crate::driver::Chip;

/// Lets the tests run the kernels that an older GPU would get.
static MAX_ARCHITECTURE: LazyLock<Option<i32>> =
    LazyLock::new(|| std::env::var("LATENS_TEST_ARCHITECTURE").ok()?.parse().ok());

pub fn kernels(attention: Attention, call: &Call, chip: Chip) -> Result<Vec<Generated>> {
    let task = attention.task(&call.operands, &call.results)?;
    let architecture = MAX_ARCHITECTURE.map_or(chip.architecture, |max| max.min(chip.architecture));
    if architecture < 80 || !matches!(task.keys.dtype, DType::F16 | DType::BF16) {
        return Ok(plain::kernels(&task));
    }
    // Later GPUs have `mma.sync`, but not `wgmma`.
    let has_wgmma = architecture == 90 && chip.architecture == 90;
    tensor_cores::kernels(&task, if has_wgmma { Instruction::Wgmma } else { Instruction::Mma }, chip)
}
