//! The CPU's one order of reduction.
//!
//! A row is cut into blocks of [`BLOCK`] elements. Within a block, element `i` goes to strand
//! `i % STRANDS`, and each strand is folded in order. The upper half of the strands is then joined
//! to the lower half until one is left. Blocks are joined pairwise, and the identity is joined last.
//! So the order depends on the row's length alone, not on strides, tiles or threads.
//! The planner writes short sums out in this order too: see its `FoldOrder`.

#[cfg(target_arch = "x86_64")]
mod columns;
mod partials;
mod rows;
mod short;
#[cfg(target_arch = "x86_64")]
pub mod widened;

use latens_ir::{DType, Error, MapOp, ReduceOp, Result, err};

use crate::compound::Compound;
use crate::lanes::{Chunk, Loop};
use crate::math::Real;
use crate::scalar_ops;
use rows::fold_rows;

pub use partials::{Pairwise, Strands, recycle, room as partial_room};
pub use rows::{Rows, TOGETHER};

/// The elements in a block.
pub const BLOCK: usize = 1024;
/// The independent accumulators in a block.
pub const STRANDS: usize = 32;
/// The longest row that [`Fold::rows`] takes.
pub const MAX_ROW: usize = 8 * BLOCK;

/// The loops of one reduction in one dtype.
#[derive(Clone, Copy)]
pub struct Fold {
    /// Folds each of the rows into an element of `out`.
    pub rows: unsafe fn(out: *mut u8, rows: Rows),
    /// Joins two partial results.
    pub join: Loop,
    /// For a dot product: the product of the first two operands, plus the third.
    multiply_add: Option<Loop>,
    identity: Chunk,
}

macro_rules! row_folder {
    ($T:ty, $identity:expr, |$x:ident, $y:ident| $join:expr) => {
        row_folder!($T, $identity, |$x, $y| $join, |$x, $y, _unused| $join)
    };
    ($T:ty, $identity:expr, |$x:ident, $y:ident| $join:expr, |$sum:ident, $a:ident, $b:ident| $step:expr) => {
        |out, rows| {
            // SAFETY: `Fold::rows` is called with rows of this type.
            unsafe {
                fold_rows::<$T>(
                    out,
                    rows,
                    $identity,
                    #[inline(always)]
                    |$x: $T, $y: $T| $join,
                    #[inline(always)]
                    |$sum: $T, $a: $T, $b: $T| $step,
                )
            }
        }
    };
}

macro_rules! integer_folder {
    ($op:ident, $T:ty) => {
        match $op {
            ReduceOp::Sum => row_folder!($T, 0, |x, y| x.wrapping_add(y)),
            ReduceOp::Dot => row_folder!($T, 0, |x, y| x.wrapping_add(y), |x, a, b| x.wrapping_add(a.wrapping_mul(b))),
            ReduceOp::Prod => row_folder!($T, 1, |x, y| x.wrapping_mul(y)),
            ReduceOp::Max => row_folder!($T, <$T>::MIN, |x, y| x.max(y)),
            ReduceOp::Min => row_folder!($T, <$T>::MAX, |x, y| x.min(y)),
            ReduceOp::Significands | ReduceOp::Norm => return Err(missing($op, stringify!($T))),
        }
    };
}

macro_rules! float_folder {
    ($op:ident, $T:ty) => {
        match $op {
            ReduceOp::Sum => row_folder!($T, 0.0, |x, y| x + y),
            ReduceOp::Dot => row_folder!($T, 0.0, |x, y| x + y, |x, a, b| a.mul_add(b, x)),
            ReduceOp::Prod => row_folder!($T, 1.0, |x, y| x * y),
            ReduceOp::Max => row_folder!($T, <$T>::NEG_INFINITY, |x, y| x.larger(y)),
            ReduceOp::Min => row_folder!($T, <$T>::INFINITY, |x, y| x.smaller(y)),
            ReduceOp::Significands => row_folder!($T, 1.0, |x, y| x.mul_significands(y)),
            ReduceOp::Norm => return Err(missing($op, stringify!($T))),
        }
    };
}

impl Fold {
    pub fn new(op: ReduceOp, dtype: DType) -> Result<Fold> {
        let rows: unsafe fn(*mut u8, Rows) = match dtype {
            DType::Bool | DType::U8 => integer_folder!(op, u8),
            DType::I32 if op == ReduceOp::Max => row_folder!(i32, i32::MIN, |x, y| x.max(y)),
            DType::I32 if op == ReduceOp::Min => row_folder!(i32, i32::MAX, |x, y| x.min(y)),
            DType::I64 if op == ReduceOp::Max => row_folder!(i64, i64::MIN, |x, y| x.max(y)),
            DType::I64 if op == ReduceOp::Min => row_folder!(i64, i64::MAX, |x, y| x.min(y)),
            // Wrapping sums and products have the same bits, signed or not.
            DType::I32 | DType::U32 => integer_folder!(op, u32),
            DType::I64 | DType::U64 => integer_folder!(op, u64),
            DType::F32 => float_folder!(op, f32),
            DType::F64 => float_folder!(op, f64),
            _ => return Err(missing(op, dtype)),
        };
        Ok(Fold {
            rows,
            join: scalar_ops::map(op.combiner(), dtype)?,
            multiply_add: (op == ReduceOp::Dot).then(|| scalar_ops::map(MapOp::MulAdd, dtype)).transpose()?,
            identity: Chunk::splat(op.identity(dtype), dtype.size()),
        })
    }
}

/// The [`Fold::rows`] of an `F32` dot product that widens operands of these dtypes as it reads them, if there is one.
pub fn widening_dot(dtypes: [DType; 2]) -> Option<unsafe fn(*mut u8, Rows)> {
    #[cfg(target_arch = "x86_64")]
    return widened::dot_of(dtypes);
    #[cfg(not(target_arch = "x86_64"))]
    return dtypes.first().and(None);
}

/// One block of a product of a matrix and a vector. The elements of each column are consecutive.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct Columns {
    /// The first column, and the elements from one to the next.
    pub matrix: (*const u8, isize),
    pub vector: (*const u8, isize),
    pub rows: usize,
    pub count: usize,
}

/// Writes one strand's total for each row.
pub type StrandFolder = unsafe fn(out: *mut u8, columns: Columns, strand: usize);

/// The loop of an `F32` dot product of a matrix and a vector of these dtypes, if there is one.
pub fn column_dot(dtypes: [DType; 2]) -> Option<StrandFolder> {
    #[cfg(target_arch = "x86_64")]
    return columns::dot_of(dtypes);
    #[cfg(not(target_arch = "x86_64"))]
    return dtypes.first().and(None);
}

fn missing(op: ReduceOp, dtype: impl std::fmt::Display) -> Error {
    err!(Internal, "the CPU has no {op:?} for {dtype}")
}
