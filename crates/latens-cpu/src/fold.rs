//! The CPU's one order of reduction.
//!
//! A row is cut into blocks of [`BLOCK`] elements. Within a block, element `i` goes to strand
//! `i % STRANDS`, and each strand is folded in order. The upper half of the strands is then joined
//! to the lower half until one is left. Blocks are joined pairwise, and the identity is joined last.
//! So the order depends on the row's length alone, not on strides, tiles or threads.

use latens_ir::{DType, MapOp, ReduceOp, Result, err};

use crate::lanes::{Chunk, Lane, Loop, one_pass_at_a_time, vectorised};
use crate::math::Real;
use crate::{prefetch, scalar_ops};

/// The elements in a block.
pub const BLOCK: usize = 1024;
/// The independent accumulators in a block.
pub const STRANDS: usize = 32;
/// The longest row that [`Fold::rows`] takes.
pub const MAX_ROW: usize = 8 * BLOCK;

/// The loops of one reduction in one dtype.
#[derive(Clone, Copy)]
pub struct Fold {
    /// Folds `count` consecutive rows of `len` elements each into `out`.
    pub rows: unsafe fn(out: *mut u8, operands: [*const u8; 2], count: usize, len: usize),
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
        |out, operands, count, len| {
            // SAFETY: `Fold::rows` is called with `count` rows of this type in each operand.
            unsafe {
                fold_rows::<$T>(
                    (out, operands, count, len),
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
        }
    };
}

impl Fold {
    pub fn new(op: ReduceOp, dtype: DType) -> Result<Fold> {
        let rows: unsafe fn(*mut u8, [*const u8; 2], usize, usize) = match dtype {
            DType::Bool | DType::U8 => integer_folder!(op, u8),
            DType::I32 => integer_folder!(op, i32),
            DType::U32 => integer_folder!(op, u32),
            DType::I64 => integer_folder!(op, i64),
            DType::F32 => float_folder!(op, f32),
            DType::F64 => float_folder!(op, f64),
            _ => return Err(err!(Internal, "the CPU has no {op:?} for {dtype}")),
        };
        Ok(Fold {
            rows,
            join: scalar_ops::map(op.combiner(), dtype)?,
            multiply_add: (op == ReduceOp::Dot).then(|| scalar_ops::map(MapOp::MulAdd, dtype)).transpose()?,
            identity: Chunk::splat(op.identity(dtype), dtype.size()),
        })
    }

    fn lane(&self, partial: &[Chunk]) -> Lane {
        Lane { at: partial.as_ptr().cast(), step: self.join.size }
    }

    /// `into` = `into` joined with `other`, for `len` rows.
    fn join_into(&self, into: &mut [Chunk], other: Lane, len: usize) {
        let out = into.as_mut_ptr().cast::<u8>();
        // SAFETY: every partial result has room for `len` elements.
        unsafe { self.join.run(out, &[Lane { at: out, step: self.join.size }, other, Lane::UNUSED], len) };
    }
}

/// The body of [`Fold::rows`].
#[inline(always)]
unsafe fn fold_rows<T: Copy>(
    (out, operands, count, len): (*mut u8, [*const u8; 2], usize, usize),
    identity: T,
    join: impl Fn(T, T) -> T + Copy,
    step: impl Fn(T, T, T) -> T + Copy,
) {
    // SAFETY: the caller passes `count` rows of `T` in each operand.
    let [a, b] = operands.map(|at| unsafe { std::slice::from_raw_parts(at.cast::<T>(), count * len) });
    vectorised(
        #[inline(always)]
        move || {
            for (row, (a, b)) in a.chunks_exact(len).zip(b.chunks_exact(len)).enumerate() {
                let mut blocks = [identity; MAX_ROW / BLOCK];
                for (block, (a, b)) in blocks.iter_mut().zip(a.chunks(BLOCK).zip(b.chunks(BLOCK))) {
                    *block = fold_block(a, b, identity, join, step);
                }
                let mut width = len.div_ceil(BLOCK).next_power_of_two();
                while width > 1 {
                    width /= 2;
                    for at in 0..width {
                        blocks[at] = join(blocks[2 * at], blocks[2 * at + 1]);
                    }
                }
                // SAFETY: `out` has room for `count` results.
                unsafe { out.cast::<T>().add(row).write(join(blocks[0], identity)) };
            }
        },
    );
}

#[inline(always)]
fn fold_block<T: Copy>(
    a: &[T],
    b: &[T],
    identity: T,
    join: impl Fn(T, T) -> T,
    step: impl Fn(T, T, T) -> T + Copy,
) -> T {
    // The compiler vectorises reliably only from whole arrays that are loaded, combined and stored,
    // so the strands are kept in memory, and stored once in several passes.
    let mut strands = [identity; STRANDS];
    let strands = std::hint::black_box(&mut strands);
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<STRANDS>(), b.as_chunks::<STRANDS>());
    let ((a_pairs, a_odd), (b_pairs, b_odd)) = (a.as_chunks::<2>(), b.as_chunks::<2>());
    for (a, b) in a_pairs.iter().zip(b_pairs) {
        one_pass_at_a_time();
        prefetch::passed(a.as_ptr().cast(), size_of_val(a));
        *strands = advance(advance(*strands, a[0], b[0], step), a[1], b[1], step);
    }
    for (a, b) in a_odd.iter().zip(b_odd) {
        one_pass_at_a_time();
        *strands = advance(*strands, *a, *b, step);
    }
    one_pass_at_a_time();
    for ((strand, &a), &b) in strands.iter_mut().zip(a_tail).zip(b_tail) {
        *strand = step(*strand, a, b);
    }
    halve::<T, 16>(strands, &join);
    halve::<T, 8>(strands, &join);
    halve::<T, 4>(strands, &join);
    join(join(strands[0], strands[2]), join(strands[1], strands[3]))
}

#[inline(always)]
fn advance<T: Copy>(
    mut strands: [T; STRANDS],
    a: [T; STRANDS],
    b: [T; STRANDS],
    step: impl Fn(T, T, T) -> T,
) -> [T; STRANDS] {
    for at in 0..STRANDS {
        strands[at] = step(strands[at], a[at], b[at]);
    }
    strands
}

#[inline(always)]
fn halve<T: Copy, const HALF: usize>(strands: &mut [T; STRANDS], join: &impl Fn(T, T) -> T) {
    one_pass_at_a_time();
    for at in 0..HALF {
        strands[at] = (*join)(strands[at], strands[at + HALF]);
    }
    one_pass_at_a_time();
}

/// Joins partial results pairwise, for a tile of rows at once. Each must stand for the same power
/// of two of blocks, but for the last.
#[derive(Default)]
pub struct Pairwise {
    /// Complete subtrees with their heights, tallest first.
    stack: Vec<(u32, Vec<Chunk>)>,
    spare: Vec<Vec<Chunk>>,
}

impl Pairwise {
    /// Room for a partial result of `rows` rows.
    pub fn room(&mut self, rows: usize) -> Vec<Chunk> {
        self.spare.pop().filter(|room| room.len() * crate::lanes::LANES >= rows).unwrap_or_else(|| Chunk::room(rows))
    }

    pub fn push(&mut self, fold: &Fold, mut partial: Vec<Chunk>, rows: usize) {
        let mut height = 0;
        while let Some((_, left)) = self.stack.pop_if(|(top, _)| *top == height) {
            fold.join_into(&mut partial, fold.lane(&left), rows);
            self.spare.push(left);
            height += 1;
        }
        self.stack.push((height, partial));
    }

    /// The result of all that was pushed, which must be something.
    pub fn finish(&mut self, fold: &Fold, rows: usize) -> Vec<Chunk> {
        let (_, mut total) = self.stack.pop().expect("a row is never empty");
        while let Some((_, left)) = self.stack.pop() {
            fold.join_into(&mut total, fold.lane(&left), rows);
            self.spare.push(left);
        }
        fold.join_into(&mut total, Lane::splat(&fold.identity), rows);
        total
    }
}

/// The strands of one block, for a tile of rows that is fed one column at a time.
#[derive(Default)]
pub struct Strands {
    strands: Vec<Vec<Chunk>>,
    columns: usize,
}

impl Strands {
    /// Folds in one column, and hands the block to `blocks` if it is full or `last`.
    ///
    /// # Safety
    /// Each operand must hold `rows` elements of the fold's dtype.
    pub unsafe fn push(&mut self, fold: &Fold, [a, b]: [Lane; 2], rows: usize, last: bool, blocks: &mut Pairwise) {
        let fresh = self.columns < STRANDS;
        if fresh {
            self.strands.push(blocks.room(rows));
        }
        let out = self.strands[self.columns % STRANDS].as_mut_ptr().cast::<u8>();
        let so_far = if fresh { Lane::splat(&fold.identity) } else { Lane { at: out, step: fold.join.size } };
        // SAFETY: the caller's promise, and a strand has room for `rows`.
        unsafe {
            match fold.multiply_add {
                Some(multiply_add) => multiply_add.run(out, &[a, b, so_far], rows),
                None => fold.join.run(out, &[so_far, a, Lane::UNUSED], rows),
            }
        }
        self.columns += 1;
        if self.columns == BLOCK || last {
            while let Some(upper) = self.strands.pop() {
                match self.strands.len() {
                    0 => blocks.push(fold, upper, rows),
                    at => {
                        fold.join_into(&mut self.strands[at - (1 << at.ilog2())], fold.lane(&upper), rows);
                        blocks.spare.push(upper);
                    }
                }
            }
            self.columns = 0;
        }
    }
}
