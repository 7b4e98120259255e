//! The vector loops that fold rows with no more elements than there are strands.
//!
//! A row is widened to a power of two by the identity, and halved in registers. Strands that hold only the identity
//! change no bit, since it is joined last anyway.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::STRANDS;
use super::rows::Rows;
use crate::blocks::copy_runs;
use crate::lanes::one_pass_at_a_time;

/// The strands that are left of each row before vectors run across the rows.
const QUAD: usize = 4;
/// The rows that are taken to that point together.
const GROUP: usize = 32;

/// Room for a group of rows.
type Padded<T> = MaybeUninit<[[T; STRANDS]; GROUP]>;

/// As [`fold_rows`](super::rows::fold_rows), for rows of at most [`STRANDS`] elements.
///
/// # Safety
/// The rows must be of `T`, and `out` must have room for a result of each.
#[inline(always)]
pub unsafe fn fold_short<T: Copy>(
    out: *mut T,
    rows: Rows,
    identity: T,
    join: impl Fn(T, T) -> T + Copy,
    step: impl Fn(T, T, T) -> T + Copy,
) {
    let mut quads = [[identity; QUAD]; GROUP];
    let quads = std::hint::black_box(&mut quads);
    let mut padded = [const { Padded::uninit() }; 2];
    let width = rows.len.next_power_of_two().max(2 * QUAD);
    for first in (0..rows.count).step_by(GROUP) {
        let quads = &mut quads[..GROUP.min(rows.count - first)];
        let [for_a, for_b] = &mut padded;
        // SAFETY: the caller's promise, and `readable` gives rows of `width` elements.
        unsafe {
            let a = readable(rows, 0, first..first + quads.len(), width, for_a);
            let is_one = rows.operands[0] == rows.operands[1];
            let b = if is_one { a } else { readable(rows, 1, first..first + quads.len(), width, for_b) };
            match width {
                8 => to_quads::<T, 8>(quads, [a, b], rows.len, identity, join, step),
                16 => to_quads::<T, 16>(quads, [a, b], rows.len, identity, join, step),
                _ => to_quads::<T, 32>(quads, [a, b], rows.len, identity, join, step),
            }
            for (row, quad) in quads.iter().enumerate() {
                out.add(first + row).write(join(join(join(quad[0], quad[2]), join(quad[1], quad[3])), identity));
            }
        }
    }
}

/// The first of some rows of an operand, and the distance between them, where `width` elements of each can be read. They
/// are copied to `padded` unless what follows each is another of the rows.
#[inline(never)]
unsafe fn readable<T: Copy>(
    Rows { operands, count, len }: Rows,
    operand: usize,
    some: Range<usize>,
    width: usize,
    padded: &mut Padded<T>,
) -> (*const T, isize) {
    let (start, apart) = operands[operand];
    let first = start.cast::<T>().wrapping_offset(some.start as isize * apart);
    let is_followed = apart == len as isize && (count - some.end + 1) * len >= width;
    if len == width || is_followed {
        return (first, apart);
    }
    let copied = if apart == 0 { 1 } else { some.len() };
    let to = padded.as_mut_ptr().cast::<T>();
    let ends = |row: usize| (first.wrapping_offset(row as isize * apart).cast(), to.wrapping_add(row * len).cast());
    // SAFETY: the caller's promise, and there are at most `GROUP` rows.
    unsafe {
        copy_runs(copied, len * size_of::<T>(), ends);
        (copied * len..(copied - 1) * len + width).for_each(|at| to.add(at).write(first.read()));
    }
    (to, if apart == 0 { 0 } else { len as isize })
}

#[inline(always)]
unsafe fn to_quads<T: Copy, const N: usize>(
    quads: &mut [[T; QUAD]],
    [a, b]: [(*const T, isize); 2],
    len: usize,
    identity: T,
    join: impl Fn(T, T) -> T,
    step: impl Fn(T, T, T) -> T,
) {
    for (row, quad) in (0..).zip(quads) {
        one_pass_at_a_time();
        // SAFETY: the caller's promise.
        let (a, b) =
            unsafe { (a.0.offset(row * a.1).cast::<[T; N]>().read(), b.0.offset(row * b.1).cast::<[T; N]>().read()) };
        let mut strands = [identity; N];
        for at in 0..N {
            strands[at] =
                std::hint::select_unpredictable((at as u32) < len as u32, step(identity, a[at], b[at]), identity);
        }
        let mut half = N / 2;
        while half >= QUAD {
            for at in 0..half {
                strands[at] = join(strands[at], strands[at + half]);
            }
            half /= 2;
        }
        *quad = [strands[0], strands[1], strands[2], strands[3]];
    }
}
