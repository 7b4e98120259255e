//! Copies blocks of short runs, and transposes blocks. Either takes several elements with each instruction.

use std::ptr::{read_unaligned, write_unaligned};

use crate::prefetch;

/// The side of the squares that are transposed in registers.
pub const SQUARE: usize = 4;
/// Rows this far apart are asked for, this many before they are needed.
const FAR_BYTES: usize = 2048;
const ROWS_AHEAD: usize = 16;

/// Copies `count` runs of `bytes`. `ends` gives the source and the target of each.
///
/// # Safety
/// Each must be valid for as many bytes, and they must not overlap.
#[inline(always)]
pub unsafe fn copy_runs(count: usize, bytes: usize, ends: impl Fn(usize) -> (*const u8, *mut u8)) {
    /// Two pieces that overlap cover any run of `N` to `2 N` bytes.
    #[inline(always)]
    unsafe fn in_two<const N: usize>(count: usize, bytes: usize, ends: impl Fn(usize) -> (*const u8, *mut u8)) {
        for (from, to) in (0..count).map(ends) {
            for at in [0, bytes - N] {
                // SAFETY: the caller's promise.
                unsafe { write_unaligned(to.add(at).cast(), read_unaligned(from.add(at).cast::<[u8; N]>())) };
            }
        }
    }

    // SAFETY: the caller's promise.
    unsafe {
        match bytes {
            4..=8 => in_two::<4>(count, bytes, ends),
            9..=16 => in_two::<8>(count, bytes, ends),
            17..=32 => in_two::<16>(count, bytes, ends),
            33..=64 => in_two::<32>(count, bytes, ends),
            65..=128 => in_two::<64>(count, bytes, ends),
            _ => (0..count).map(ends).for_each(|(from, to)| from.copy_to_nonoverlapping(to, bytes)),
        }
    }
}

/// Fills each `len` elements of `out` with one of `from`. Those are `apart`.
///
/// # Safety
/// `from` must have an element for each run.
pub unsafe fn fill_runs<T: Copy>(from: *const T, apart: isize, len: usize, out: &mut [T]) {
    #[inline(always)]
    fn in_two<T: Copy, const N: usize>(value: impl Fn(usize) -> T, len: usize, out: &mut [T]) {
        for (number, run) in out.chunks_exact_mut(len).enumerate() {
            let value = value(number);
            run[..N].fill(value);
            run[len - N..].fill(value);
        }
    }

    // SAFETY: the caller's promise.
    let value = |number: usize| unsafe { from.offset(number as isize * apart).read() };
    match len {
        2..=4 => in_two::<T, 2>(value, len, out),
        5..=8 => in_two::<T, 4>(value, len, out),
        9..=16 => in_two::<T, 8>(value, len, out),
        17..=32 => in_two::<T, 16>(value, len, out),
        _ => out.chunks_exact_mut(len).enumerate().for_each(|(number, run)| run.fill(value(number))),
    }
}

/// Copies `rows` rows of `columns` elements, so that they become columns. Each side is given by its first element and
/// the distance between its rows.
///
/// # Safety
/// Both must be valid, and they must not overlap.
pub unsafe fn transpose<T: Copy>(from: (*const T, isize), to: (*mut T, isize), [rows, columns]: [usize; 2]) {
    let source = |row: usize, column: usize| from.0.wrapping_offset(row as isize * from.1).wrapping_add(column);
    let target = |row: usize, column: usize| to.0.wrapping_offset(column as isize * to.1).wrapping_add(row);
    if rows < SQUARE || columns < SQUARE {
        for column in 0..columns {
            // SAFETY: the caller's promise.
            (0..rows).for_each(|row| unsafe { target(row, column).write(source(row, column).read()) });
        }
        return;
    }
    // The last square overlaps the one before it.
    let starts = |len: usize| (0..len.div_ceil(SQUARE)).map(move |number| (number * SQUARE).min(len - SQUARE));
    // SAFETY: the caller's promise.
    let square = |row, column| unsafe { transpose_square((source(row, column), from.1), (target(row, column), to.1)) };
    // The side with more rows has only a few elements of each in the cache. It finishes a row before it begins the next,
    // and asks for them in advance, since no prefetcher follows so long a stride.
    if (rows, from.1.abs()) >= (columns, to.1.abs()) {
        for row in starts(rows) {
            ask_for_rows(source(row + ROWS_AHEAD, 0), from.1, columns);
            for column in starts(columns) {
                square(row, column);
            }
        }
    } else {
        for column in starts(columns) {
            ask_for_rows(target(0, column + ROWS_AHEAD), to.1, rows);
            for row in starts(rows) {
                square(row, column);
            }
        }
    }
}

/// Asks for the two ends of a square's rows, if they lie far apart.
#[inline(always)]
fn ask_for_rows<T>(first: *const T, apart: isize, len: usize) {
    if apart.unsigned_abs() * size_of::<T>() >= FAR_BYTES {
        for row in (0..SQUARE as isize).map(|number| first.wrapping_offset(number * apart)) {
            prefetch::ask(row.cast());
            prefetch::ask(row.wrapping_add(len - 1).cast());
        }
    }
}

#[inline(always)]
unsafe fn transpose_square<T: Copy>(from: (*const T, isize), to: (*mut T, isize)) {
    // SAFETY: the caller's promise.
    unsafe {
        let row = |number: isize| read_unaligned(from.0.offset(number * from.1).cast::<[T; SQUARE]>());
        let columns = transposed([row(0), row(1), row(2), row(3)]);
        for (number, column) in (0..).zip(columns) {
            write_unaligned(to.0.offset(number * to.1).cast(), column);
        }
    }
}

#[inline(always)]
fn transposed<T: Copy>(rows: [[T; SQUARE]; SQUARE]) -> [[T; SQUARE]; SQUARE] {
    // The compiler finds the shuffles for 8-byte elements, but not for these.
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() == 4 {
        use std::arch::x86_64::{__m128, _MM_TRANSPOSE4_PS};
        // SAFETY: the sizes are equal, shuffles keep every bit, and every x86-64 has SSE.
        return unsafe {
            let [mut a, mut b, mut c, mut d]: [__m128; SQUARE] = std::mem::transmute_copy(&rows);
            _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
            std::mem::transmute_copy(&[a, b, c, d])
        };
    }
    let column = |at: usize| [rows[0][at], rows[1][at], rows[2][at], rows[3][at]];
    [column(0), column(1), column(2), column(3)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_transposes<T: Copy + From<u8> + PartialEq + std::fmt::Debug>() {
        for (rows, columns) in (1..14).flat_map(|rows| (1..14).map(move |columns| (rows, columns))) {
            let (from_apart, to_apart) = (columns + 2, rows + 1);
            let from = Vec::from_iter((0..rows * from_apart).map(|at| T::from(at as u8 + 1)));
            let mut to = vec![T::from(0); columns * to_apart];
            // SAFETY: the vectors have these shapes.
            unsafe {
                transpose((from.as_ptr(), from_apart as isize), (to.as_mut_ptr(), to_apart as isize), [rows, columns]);
            }
            for (at, &found) in to.iter().enumerate() {
                let (column, row) = (at / to_apart, at % to_apart);
                assert_eq!(found, if row < rows { from[row * from_apart + column] } else { T::from(0) });
            }
        }
    }

    #[test]
    fn a_transpose_of_any_shape_writes_its_elements_and_no_others() {
        check_transposes::<u8>();
        check_transposes::<u32>();
        check_transposes::<u64>();
    }

    #[test]
    fn runs_of_any_length_are_copied_and_filled_exactly() {
        let from = Vec::from_iter((0..600).map(|at| (at % 251 + 1) as u8));
        for len in 1..150 {
            let mut to = vec![0; 3 * (len + 1)];
            let start = to.as_mut_ptr();
            // SAFETY: three runs fit in both.
            unsafe { copy_runs(3, len, |run| (from[run * 200..].as_ptr(), start.add(run * (len + 1)))) };
            assert_eq!(to, [0, 200, 400].map(|first| [&from[first..first + len], &[0]].concat()).concat());
            // SAFETY: `from` has the three elements.
            unsafe { fill_runs(from.as_ptr(), 7, len, &mut to[..3 * len]) };
            assert_eq!(to[..3 * len], [1, 8, 15].map(|value| vec![value; len]).concat());
        }
    }
}
