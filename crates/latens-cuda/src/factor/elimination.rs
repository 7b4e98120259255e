//! Our own kernels for Cholesky, LU and triangular systems of short sides. Each is the whole task, in one launch.
//!
//! A library takes four launches or more, and solves for many right-hand sides one matrix at a time.

use latens_ir::factor::{Factor, Factoring};

use super::{MAX_RESULTS, WARP, address, constant, source};
use crate::codegen::Generated;

const GROUPS: &str = include_str!("../kernels/elimination.cu");
const CHOLESKY: &str = include_str!("../kernels/elimination_cholesky.cu");
const LU: &str = include_str!("../kernels/elimination_lu.cu");
const FEW_SIDES: &str = include_str!("../kernels/elimination_few_sides.cu");
const MANY_SIDES: &str = include_str!("../kernels/elimination_many_sides.cu");

const BLOCK: usize = 128;
/// The longest right-hand side that a warp keeps in registers, beside some columns of the triangle.
const MAX_SIDE_LEN: usize = 8 * WARP;
/// Each of so many right-hand sides may read the triangle for itself.
const MAX_FEW_SIDES: usize = 16;

/// Whether this module has a kernel for the task.
pub fn takes(task: &Factoring) -> bool {
    match task.factor {
        Factor::Cholesky | Factor::Lu => task.rows <= WARP,
        Factor::Substitute { .. } => task.rows <= if task.columns <= MAX_FEW_SIDES { MAX_SIDE_LEN } else { WARP },
        Factor::Qr | Factor::Svd | Factor::Eigh | Factor::Polar { .. } => false,
    }
}

pub fn kernel(task: &Factoring) -> Generated {
    let &Factoring { factor, batch, rows, columns, .. } = task;
    let lanes = if rows <= WARP / 2 { WARP / 2 } else { WARP };
    let mut constants = vec![("LANES", lanes), ("BLOCK", BLOCK)];
    let (text, operands, threads) = match factor {
        Factor::Substitute { upper, unit } => {
            constants.extend([("UPPER", upper.into()), ("UNIT", unit.into())]);
            if columns <= MAX_FEW_SIDES {
                constants.push(("SLOTS", rows.div_ceil(lanes).next_power_of_two()));
                (FEW_SIDES, 2, batch * columns * lanes)
            } else {
                constants.push(("N", rows));
                (MANY_SIDES, 2, batch * columns.next_multiple_of(BLOCK))
            }
        }
        Factor::Cholesky => (CHOLESKY, 1, batch * lanes),
        Factor::Lu => (LU, 1, batch * lanes),
        Factor::Qr | Factor::Svd | Factor::Eigh | Factor::Polar { .. } => unreachable!("it is no elimination"),
    };
    let results = operands..operands + task.result_shapes().len();
    let mut words = Vec::from_iter([0, operands - 1].into_iter().chain(results).map(|buffer| address(task, buffer)));
    words.resize(2 + MAX_RESULTS, constant(0));
    words.extend([batch, rows, columns].map(constant));
    Generated {
        source: source(task, &constants, &[GROUPS, text]),
        words,
        blocks: threads.div_ceil(BLOCK),
        threads: BLOCK,
        workspace: 0,
        starts_early: true,
        cluster: 1,
    }
}

#[cfg(test)]
mod tests {
    use latens_ir::DType;

    use super::*;
    use crate::nvrtc;

    #[test]
    #[ignore = "needs NVRTC"]
    fn every_kind_of_kernel_compiles_for_eliminations() {
        let [lower, upper] = [false, true].map(|upper| Factor::Substitute { upper, unit: !upper });
        for (factor, dtype, rows, columns) in [
            (Factor::Cholesky, DType::F32, 9, 9),
            (Factor::Lu, DType::F64, 32, 32),
            (lower, DType::F32, 16, 1),
            (upper, DType::F64, 256, 16),
            (lower, DType::F32, 3, 17),
            (upper, DType::F64, 32, 1000),
        ] {
            let task = Factoring { factor, dtype, batch: 100, rows, columns };
            let cubin = nvrtc::compile(&kernel(&task).source, 90).unwrap_or_else(|error| panic!("{task:?}: {error}"));
            assert!(takes(&task) && cubin.starts_with(b"\x7fELF"));
        }
    }
}
