//! The launch of a solver for tiny matrices.

use latens_ir::tiny::{CLEAR_GAIN, Structure, TinyMethod, TinyStack};

use crate::codegen::{Generated, Word, type_of};

const TINY: &str = include_str!("../kernels/tiny.cu");

/// The threads run long and alone, so small blocks spread a short stack over more multiprocessors.
const BLOCK: usize = 64;
/// The most right-hand sides that a thread takes. With more, other threads factorise the same matrix.
const MAX_COLUMNS: usize = 8;

/// The whole task, in one launch.
pub fn kernel(task: &TinyStack) -> Generated {
    let &TinyStack { method, dtype, batch, side, columns, counts } = task;
    // The buffers that stand for `a`, `b`, `result`, `exponents` and `statuses`. A method ignores those that it lacks.
    let (name, buffers) = match method {
        TinyMethod::Cholesky => ("cholesky", [0, 0, 1, 1, 2]),
        TinyMethod::Cofactors => ("cofactors", [0, 0, 1, 1, 2]),
        TinyMethod::Determinant => ("determinant", [0, 0, 1, 2, 3]),
        TinyMethod::Solve(_) => ("solve", [0, 1, 2, 2, 3]),
    };
    let definitions = format!(
        "typedef {} T;\n#define N {side}\n#define BLOCK {BLOCK}\n#define CLEAR_GAIN {CLEAR_GAIN}\n\
         #define HAS_LOWER {}\n#define HAS_UPPER {}\n#define METHOD {name}\n",
        type_of(dtype),
        method.structure() != Structure::Upper,
        method.structure() != Structure::Lower,
    );
    let shares = columns.div_ceil(MAX_COLUMNS);
    let addresses = buffers.map(|buffer| Word::Address { buffer, access: buffer, size: dtype.size() });
    let sizes = [batch, shares, columns, counts[0], counts[1]].map(|size| Word::Constant(size as u64));
    Generated {
        source: definitions + TINY,
        words: [addresses, sizes].concat(),
        blocks: (batch * shares).div_ceil(BLOCK),
        threads: BLOCK,
        workspace: 0,
        starts_early: false,
        cluster: 1,
    }
}
