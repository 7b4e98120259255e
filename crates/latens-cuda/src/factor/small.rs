//! Our own kernels for stacks of small matrices. Each is the whole task, in one launch.
//!
//! The libraries' batched QR and Jacobi routines do not scale what they square, and so lose the
//! orthogonality of their factors on graded and rank-deficient matrices.

use latens_ir::factor::{Factor, Factoring};

use super::{MAX_RESULTS, WARP, address, constant, source};
use crate::codegen::{Generated, Word};

const TEAM: &str = include_str!("../kernels/small_team.cu");
const HOUSEHOLDER: &str = include_str!("../kernels/small_householder.cu");
const JACOBI: &str = include_str!("../kernels/small_jacobi.cu");
const QR: &str = include_str!("../kernels/small_qr.cu");
const SVD: &str = include_str!("../kernels/small_svd.cu");
const EIGH: &str = include_str!("../kernels/small_eigh.cu");
const POLAR: &str = include_str!("../kernels/polar_small.cu");

/// The most rows of a matrix that one thread keeps in registers.
const MAX_TINY_ROWS: usize = 4;
/// Such threads run long and alone, so small blocks spread a short stack over more multiprocessors.
const TINY_BLOCK: usize = 64;
/// A column up to this long gets a quarter of a warp, which shortens its sums' chain of shuffles.
const MAX_SHORT_COLUMN: usize = 64;
/// With more, a thread would have too few registers.
const MAX_BLOCK: usize = 512;
/// What the 48 KiB of static shared memory leave for matrices, beside two vectors.
const SHARED_BYTES: usize = 44 << 10;

/// The threads that take one matrix, and where they keep it. See `small_team.cu`.
struct Team {
    lanes: usize,
    groups: usize,
    width: usize,
    pitch: usize,
    on_chip: usize,
    room: usize,
}

impl Team {
    /// Sizes are rounded up to powers of two, so that one kernel serves many shapes.
    fn new(task: &Factoring, matrices: usize) -> Team {
        let &Factoring { rows, columns, .. } = task;
        if rows <= MAX_TINY_ROWS {
            return Team { lanes: 1, groups: 1, width: columns, pitch: rows, on_chip: matrices, room: rows * columns };
        }
        let lanes = if rows <= MAX_SHORT_COLUMN { WARP / 4 } else { WARP };
        let width = columns.next_power_of_two().max(8);
        // An odd multiple of the lanes puts the neighbouring groups of a warp on different banks.
        let pitch = if lanes < WARP { (rows.div_ceil(lanes) | 1) * lanes } else { rows };
        let capacity = SHARED_BYTES / task.dtype.size();
        let on_chip = matrices.min(capacity / (pitch * columns));
        let room = capacity.checked_div(on_chip).map_or(0, |most| most.min((pitch * columns).next_power_of_two()));
        Team { lanes, groups: (width / 2).min(MAX_BLOCK / lanes), width, pitch, on_chip, room }
    }
}

/// The kernel of a task that [is small](Factoring::is_small).
pub fn kernel(task: &Factoring) -> Generated {
    match task.factor {
        Factor::Qr => for_teams(task, 1, &[TEAM, HOUSEHOLDER, QR]),
        Factor::Svd => for_teams(task, 2, &[TEAM, HOUSEHOLDER, JACOBI, SVD]),
        Factor::Eigh => for_teams(task, 2, &[TEAM, JACOBI, EIGH]),
        Factor::Polar { .. } => polar(task),
        Factor::Cholesky | Factor::Lu | Factor::Substitute { .. } => unreachable!("it is never small"),
    }
}

/// `matrices` is how many the method works on.
fn for_teams(task: &Factoring, matrices: usize, texts: &[&str]) -> Generated {
    let Team { lanes, groups, width, pitch, on_chip, room } = Team::new(task, matrices);
    let is_tiny = lanes == 1;
    let threads = if is_tiny { TINY_BLOCK } else { lanes * groups };
    let constants = [
        ("LANES", lanes),
        ("GROUPS", groups),
        ("BLOCK", threads),
        ("TINY_ROWS", if is_tiny { task.rows } else { 0 }),
        ("WIDTH", width),
        ("ON_CHIP", on_chip),
        ("ROOM", room),
    ];
    let mut words = Vec::from_iter((0..=task.result_shapes().len()).map(|buffer| address(task, buffer)));
    words.resize(1 + MAX_RESULTS, constant(0));
    words.push(Word::Workspace(0));
    words.extend([task.batch, task.rows, task.columns, pitch].map(constant));
    // Off the chip, the others work in their results alone.
    let needs_copy = task.factor == Factor::Eigh && on_chip == 0;
    Generated {
        source: source(task, &constants, texts),
        words,
        blocks: if is_tiny { task.batch.div_ceil(threads) } else { task.batch },
        threads,
        workspace: if needs_copy { task.batch * task.rows * task.columns * task.dtype.size() } else { 0 },
        starts_early: false,
        cluster: 1,
    }
}

fn polar(task: &Factoring) -> Generated {
    let [threads, each] = if task.rows * task.columns <= 2 * WARP { [WARP, 2] } else { [8 * WARP, 4] };
    assert!(task.rows * task.columns <= threads * each, "the matrix fits in shared memory");
    let mut words = Vec::from([0, 1, 2].map(|buffer| address(task, buffer)));
    words.extend([task.rows, task.columns].map(constant));
    Generated {
        source: source(task, &[("THREADS", threads), ("EACH", each)], &[POLAR]),
        words,
        blocks: task.batch,
        threads,
        workspace: 0,
        starts_early: false,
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
    fn every_kind_of_kernel_compiles_for_small_matrices() {
        // In registers; with short columns; with one matrix or both in shared memory; with long columns.
        for (dtype, side) in [(DType::F32, 1), (DType::F64, 4), (DType::F32, 9), (DType::F64, 64), (DType::F64, 128)] {
            for factor in [Factor::Qr, Factor::Svd, Factor::Eigh] {
                let task = Factoring { factor, dtype, batch: 100, rows: side, columns: side };
                let source = kernel(&task).source;
                let cubin = nvrtc::compile(&source, 90).unwrap_or_else(|error| panic!("{task:?}: {error}"));
                assert!(task.is_small() && cubin.starts_with(b"\x7fELF"));
            }
        }
    }
}
