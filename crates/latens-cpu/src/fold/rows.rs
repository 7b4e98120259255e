//! The vector loops that fold whole rows.

use super::short::fold_short;
use super::{BLOCK, MAX_ROW, STRANDS};
use crate::lanes::{one_pass_at_a_time, vectorised};
use crate::prefetch;

/// The rows that are folded side by side, if they come from memory. One core reads several places far quicker than one.
pub const TOGETHER: usize = 4;
/// With fewer elements than this, rows come from the cache.
const MIN_TOGETHER: usize = 4 * BLOCK;

/// The rows of a fold's two operands. The elements of each are consecutive.
#[derive(Clone, Copy)]
pub struct Rows {
    /// Each operand's first row, and the elements from one row to the next.
    pub operands: [(*const u8, isize); 2],
    pub count: usize,
    pub len: usize,
}

/// The body of [`Fold::rows`](super::Fold::rows).
///
/// # Safety
/// The rows must be of `T`, and `out` must have room for a result of each.
#[inline(always)]
pub unsafe fn fold_rows<T: Copy>(
    out: *mut u8,
    Rows { operands, count, len }: Rows,
    identity: T,
    join: impl Fn(T, T) -> T + Copy,
    step: impl Fn(T, T, T) -> T + Copy,
) {
    vectorised(
        #[inline(always)]
        move || {
            // SAFETY: the caller's promise.
            let (out, row) = unsafe {
                let row = |row: usize| {
                    operands
                        .map(|(at, apart)| std::slice::from_raw_parts(at.cast::<T>().offset(row as isize * apart), len))
                };
                (out.cast::<T>(), row)
            };
            if len <= STRANDS {
                // SAFETY: the caller's promise.
                return unsafe { fold_short(out, Rows { operands, count, len }, identity, join, step) };
            }
            let streamed = usize::from(operands[0].1 == 0);
            let apart = if count * len >= MIN_TOGETHER { count / TOGETHER } else { 0 };
            for first in 0..apart {
                let rows: [_; TOGETHER] = std::array::from_fn(|at| row(first + at * apart));
                for (at, total) in fold_side_by_side(rows, streamed, identity, join, step).into_iter().enumerate() {
                    // SAFETY: as above.
                    unsafe { out.add(first + at * apart).write(total) };
                }
            }
            for at in apart * TOGETHER..count {
                // SAFETY: as above.
                unsafe { out.add(at).write(fold_side_by_side([row(at)], streamed, identity, join, step)[0]) };
            }
        },
    );
}

/// The rows must have one length. Operand number `streamed` is the one that comes from memory.
#[inline(always)]
fn fold_side_by_side<T: Copy, const N: usize>(
    rows: [[&[T]; 2]; N],
    streamed: usize,
    identity: T,
    join: impl Fn(T, T) -> T + Copy,
    step: impl Fn(T, T, T) -> T + Copy,
) -> [T; N] {
    let (len, mut blocks) = (rows[0][0].len(), [[identity; MAX_ROW / BLOCK]; N]);
    for (block, start) in (0..len).step_by(BLOCK).enumerate() {
        // The compiler vectorises reliably only from whole arrays that are loaded, combined and stored,
        // so the strands are kept in memory, and stored once in several passes.
        let mut strands = [[identity; STRANDS]; N];
        let (strands, end) = (std::hint::black_box(&mut strands), len.min(start + BLOCK));
        let passes = (end - start) / (2 * STRANDS);
        for at in (0..passes).map(|pass| start + 2 * STRANDS * pass) {
            // A processor predicts the addresses of each load instruction, so each row gets instructions of its own.
            written_out::<N>(
                #[inline(always)]
                |number| {
                    one_pass_at_a_time();
                    // SAFETY: a pass is inside the rows.
                    let [a, b] = rows[number].map(|row| unsafe { &*row.as_ptr().add(at).cast::<[[T; STRANDS]; 2]>() });
                    let stream = if streamed == 0 { a } else { b };
                    match N {
                        1 => prefetch::passed(stream.as_ptr().cast(), size_of_val(stream)),
                        _ => prefetch::ahead(stream.as_ptr().cast(), size_of_val(stream)),
                    }
                    strands[number] = advance(advance(strands[number], a[0], b[0], step), a[1], b[1], step);
                },
            );
        }
        for ((strands, row), blocks) in strands.iter_mut().zip(&rows).zip(&mut blocks) {
            blocks[block] = finish(strands, row.map(|row| &row[start + 2 * STRANDS * passes..end]), join, step);
        }
    }
    let mut totals = [identity; N];
    for (total, blocks) in totals.iter_mut().zip(&mut blocks) {
        let mut width = len.div_ceil(BLOCK).next_power_of_two();
        while width > 1 {
            width /= 2;
            for at in 0..width {
                blocks[at] = join(blocks[2 * at], blocks[2 * at + 1]);
            }
        }
        *total = join(blocks[0], identity);
    }
    totals
}

/// Calls `each` with the numbers below `N`, with no loop.
#[inline(always)]
fn written_out<const N: usize>(mut each: impl FnMut(usize)) {
    const { assert!(N == 1 || N == 4) };
    each(0);
    if N == 4 {
        each(1);
        each(2);
        each(3);
    }
}

/// Folds in the last elements of a block, and joins its strands.
#[inline(always)]
fn finish<T: Copy>(
    strands: &mut [T; STRANDS],
    [a, b]: [&[T]; 2],
    join: impl Fn(T, T) -> T,
    step: impl Fn(T, T, T) -> T + Copy,
) -> T {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<STRANDS>(), b.as_chunks::<STRANDS>());
    for (a, b) in a.iter().zip(b) {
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
