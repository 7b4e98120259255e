//! `F32` dot products that widen their operands as they read them, in the [one order](super) of reduction.

use std::arch::x86_64::{
    __m256, _mm_add_ps, _mm_add_ss, _mm_cvtss_f32, _mm_movehdup_ps, _mm_movehl_ps, _mm256_add_ps,
    _mm256_castps256_ps128, _mm256_extractf128_ps, _mm256_fmadd_ps, _mm256_setzero_ps,
};

use half::{bf16, f16};
use latens_ir::DType;

use super::{BLOCK, MAX_ROW, Rows, STRANDS};
use crate::prefetch;
use crate::widening::{self, WIDTH, Widen};

/// The vectors that hold one row's strands.
const VECTORS: usize = STRANDS / WIDTH;
/// The most rows whose strands fit in the 16 registers, beside an operand of each side.
pub const MAX_TOGETHER: usize = 3;

/// See [`widening_dot`](super::widening_dot).
pub fn dot_of(dtypes: [DType; 2]) -> Option<unsafe fn(*mut u8, Rows)> {
    let rows: unsafe fn(*mut u8, Rows) = match dtypes {
        [DType::BF16, DType::BF16] => rows::<bf16, bf16>,
        [DType::BF16, DType::F32] => rows::<bf16, f32>,
        [DType::F32, DType::BF16] => rows::<f32, bf16>,
        [DType::F16, DType::F16] => rows::<f16, f16>,
        [DType::F16, DType::F32] => rows::<f16, f32>,
        [DType::F32, DType::F16] => rows::<f32, f16>,
        _ => return None,
    };
    widening::is_supported().then_some(rows)
}

/// # Safety
/// The rows must be of `A` and `B`, and `out` must have room for an `f32` for each.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn rows<A: Widen, B: Widen>(out: *mut u8, Rows { operands: [a, b], count, len }: Rows) {
    let out = out.cast::<f32>();
    // SAFETY: the caller's promise.
    unsafe {
        match (a.1, b.1) {
            (0, _) => by_vector::<A, B>(out, a.0.cast(), (b.0.cast(), b.1), count, len),
            (_, 0) => by_vector::<B, A>(out, b.0.cast(), (a.0.cast(), a.1), count, len),
            _ => {
                for row in 0..count as isize {
                    let [total] = dots::<_, _, _, false>(
                        a.0.cast::<A>().offset(row * a.1),
                        [b.0.cast::<B>().offset(row * b.1)],
                        len,
                    );
                    out.offset(row).write(total);
                }
            }
        }
    }
}

/// The product of a matrix and a vector. Rows that are far apart are read side by side, each as a stream of its own.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn by_vector<V: Widen, M: Widen>(
    out: *mut f32,
    vector: *const V,
    (matrix, stride): (*const M, isize),
    count: usize,
    len: usize,
) {
    let row = |at: usize| matrix.wrapping_offset(at as isize * stride);
    let apart = count / MAX_TOGETHER;
    // SAFETY: as for `rows`.
    unsafe {
        for first in 0..apart {
            let rows: [_; MAX_TOGETHER] = std::array::from_fn(|at| row(first + at * apart));
            for (at, total) in dots::<_, _, _, false>(vector, rows, len).into_iter().enumerate() {
                out.add(first + at * apart).write(total);
            }
        }
        for at in apart * MAX_TOGETHER..count {
            out.add(at).write(dots::<_, _, _, false>(vector, [row(at)], len)[0]);
        }
    }
}

/// The dot product of `shared` with each of `others`. Either the first comes from memory, or the others do.
///
/// # Safety
/// Each must have `len` elements, at most [`MAX_ROW`], and [`widening::is_supported`] must hold.
#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
pub unsafe fn dots<S: Widen, O: Widen, const N: usize, const STREAMS_SHARED: bool>(
    shared: *const S,
    others: [*const O; N],
    len: usize,
) -> [f32; N] {
    if len <= BLOCK {
        // SAFETY: the caller's promise.
        return unsafe { block::<S, O, N, STREAMS_SHARED>(shared, others, len) }.map(|total| total + 0.0);
    }
    let mut blocks = [[0.0; N]; MAX_ROW / BLOCK];
    for (totals, start) in blocks.iter_mut().zip((0..len).step_by(BLOCK)) {
        // SAFETY: the caller's promise.
        *totals = unsafe {
            block::<S, O, N, STREAMS_SHARED>(
                shared.add(start),
                others.map(|row| row.add(start)),
                BLOCK.min(len - start),
            )
        };
    }
    let mut width = len.div_ceil(BLOCK).next_power_of_two();
    while width > 1 {
        width /= 2;
        for at in 0..width {
            blocks[at] = std::array::from_fn(|row| blocks[2 * at][row] + blocks[2 * at + 1][row]);
        }
    }
    blocks[0].map(|total| total + 0.0)
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
unsafe fn block<S: Widen, O: Widen, const N: usize, const STREAMS_SHARED: bool>(
    shared: *const S,
    others: [*const O; N],
    len: usize,
) -> [f32; N] {
    let mut strands = [[_mm256_setzero_ps(); VECTORS]; N];
    let whole = len / STRANDS * STRANDS;
    // SAFETY: as for `dots`.
    unsafe {
        for at in (0..whole).step_by(STRANDS) {
            if STREAMS_SHARED {
                prefetch_strands(shared.add(at));
            } else {
                others.iter().for_each(|row| prefetch_strands(row.add(at)));
            }
            advance(&mut strands, shared.add(at), others.map(|row| row.add(at)));
        }
        if whole < len {
            // Adding 0 changes only the sign of a zero, as joining the identity does in the end.
            let shared = padded(shared.add(whole), len - whole);
            let others = others.map(|row| padded(row.add(whole), len - whole));
            advance(&mut strands, shared.as_ptr(), others.each_ref().map(|row| row.as_ptr()));
        }
    }
    let mut totals = [0.0; N];
    for (total, [a, b, c, d]) in totals.iter_mut().zip(strands) {
        let eight = _mm256_add_ps(_mm256_add_ps(a, c), _mm256_add_ps(b, d));
        let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        *total = _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
    }
    totals
}

#[inline(always)]
fn prefetch_strands<T>(at: *const T) {
    prefetch::ahead(at.cast(), STRANDS * size_of::<T>());
}

#[inline(always)]
unsafe fn advance<S: Widen, O: Widen, const N: usize>(
    strands: &mut [[__m256; VECTORS]; N],
    shared: *const S,
    others: [*const O; N],
) {
    for vector in 0..VECTORS {
        // SAFETY: each operand has an element for each strand.
        unsafe {
            let factor = S::load(shared.add(vector * WIDTH));
            for (strands, row) in strands.iter_mut().zip(others) {
                strands[vector] = _mm256_fmadd_ps(factor, O::load(row.add(vector * WIDTH)), strands[vector]);
            }
        }
    }
}

#[inline(always)]
unsafe fn padded<T: Widen>(at: *const T, len: usize) -> [T; STRANDS] {
    let mut copy = [T::default(); STRANDS];
    // SAFETY: there are `len` elements, fewer than the copy holds.
    unsafe { at.copy_to_nonoverlapping(copy.as_mut_ptr(), len) };
    copy
}
