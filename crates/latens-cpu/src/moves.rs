//! The loops that move a tile's elements between a register and scattered places in a buffer.
//!
//! Each takes a walk and a span of it. The walk must stay inside the buffer, and the register must hold the span.

use std::hint::select_unpredictable as select;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::lanes::{LANES, Lane, vectorised};
use crate::walk::{Abreast, Run, Walk};

/// The position that a walk starts from, the number of the first element, and how many there are.
pub type Span = (isize, usize, usize);

pub unsafe fn load<T: Copy>(walk: &Walk, (base, first, len): Span, source: *const T, out: *mut T) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(Abreast { first: Run { start, stride, len }, count }) = walk.abreast(base, first, len) {
            for along in 0..len {
                let from = source.offset(start + along as isize * stride);
                (0..count).for_each(|run| out.add(run * len + along).write(from.add(run).read()));
            }
            return;
        }
        let is_done = walk.by_table(base, first, len, |done, start, offsets| {
            let (from, out) = (source.wrapping_offset(start), from_raw_parts_mut(out.add(done), offsets.len()));
            out.iter_mut().zip(offsets).for_each(|(out, &offset)| *out = from.wrapping_offset(offset).read());
        });
        if is_done {
            return;
        }
        vectorised(
            #[inline(always)]
            move || {
                walk.for_each(
                    base,
                    first,
                    len,
                    #[inline(always)]
                    move |done, Run { start, stride, len }| {
                        copy_strided(source.offset(start), stride, from_raw_parts_mut(out.add(done), len));
                    },
                );
            },
        );
    }
}

/// A stride that the compiler knows becomes whole loads and shuffles.
#[inline(always)]
unsafe fn copy_strided<T: Copy>(from: *const T, stride: isize, out: &mut [T]) {
    #[inline(always)]
    unsafe fn copy<T: Copy>(from: *const T, stride: isize, out: &mut [T]) {
        for (at, out) in out.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *out = unsafe { from.offset(at as isize * stride).read() };
        }
    }

    // SAFETY: the caller's promise.
    unsafe {
        match stride {
            0 => out.fill(from.read()),
            1 => from.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()),
            -1 => copy(from, -1, out),
            2 => copy(from, 2, out),
            3 => copy(from, 3, out),
            4 => copy(from, 4, out),
            _ => copy(from, stride, out),
        }
    }
}

pub unsafe fn store<T: Copy>(walk: &Walk, (base, first, len): Span, value: Lane, target: *mut T) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(Abreast { first: Run { start, stride, len }, count }) = walk.abreast(base, first, len) {
            for along in 0..len {
                let out = target.offset(start + along as isize * stride);
                (0..count).for_each(|run| out.add(run).write(value.get(run * len + along)));
            }
            return;
        }
        let is_done = walk.by_table(base, first, len, move |done, start, offsets| {
            for (at, &offset) in offsets.iter().enumerate() {
                target.offset(start + offset).write(value.get(done + at));
            }
        });
        if is_done {
            return;
        }
        walk.for_each(base, first, len, move |done, Run { start, stride, len }| {
            let out = target.offset(start);
            match stride {
                1 if value.is_splat() => from_raw_parts_mut(out, len).fill(value.get(0)),
                1 if len >= LANES => value.at.cast::<T>().add(done).copy_to(out, len),
                _ => (0..len).for_each(|at| out.offset(at as isize * stride).write(value.get(done + at))),
            }
        });
    }
}

/// Writes the positions themselves.
pub unsafe fn positions(walk: &Walk, (base, first, len): Span, out: *mut i64) {
    // SAFETY: the caller's promise.
    let out = unsafe { from_raw_parts_mut(out, len) };
    vectorised(
        #[inline(always)]
        move || {
            let is_done = walk.by_table(base, first, len, |done, start, offsets| {
                out[done..].iter_mut().zip(offsets).for_each(|(out, offset)| *out = (start + offset) as i64);
            });
            if is_done {
                return;
            }
            walk.for_each(base, first, len, |done, run| {
                let mut position = run.start as i64;
                for out in &mut out[done..done + run.len] {
                    *out = position;
                    position = position.wrapping_add(run.stride as i64);
                }
            });
        },
    );
}

/// What a gather adds to each position: `index` steps of `stride`, along an axis of `bound` elements.
#[derive(Clone, Copy)]
pub struct Picks {
    pub index: Lane,
    pub bound: usize,
    pub stride: isize,
}

impl Picks {
    /// An index that is out of range, which a check reports, picks the first element.
    #[inline(always)]
    unsafe fn offset(self, element: usize) -> isize {
        // SAFETY: the lane has an index for each element.
        let index = unsafe { self.index.get::<i64>(element) };
        if (index as u64) < self.bound as u64 {
            return index as isize * self.stride;
        }
        std::hint::cold_path();
        let from_end = index.wrapping_add(self.bound as i64);
        select((from_end as u64) < self.bound as u64, from_end as isize, 0) * self.stride
    }

    /// The indices of `len` elements from number `first`, if they are many, and none is negative or out of range.
    #[inline(always)]
    unsafe fn in_range<'a>(self, first: usize, len: usize) -> Option<&'a [u64]> {
        if self.index.is_splat() || len < LANES {
            return None;
        }
        // SAFETY: as above.
        let indices = unsafe { from_raw_parts(self.index.at.cast::<u64>().add(first), len) };
        let mut is_outside = false;
        vectorised(
            #[inline(always)]
            || is_outside = indices.iter().fold(0, |most, &index| index.max(most)) >= self.bound as u64,
        );
        (!is_outside).then_some(indices)
    }

    /// Whether `len` elements from number `first` have one index, as those of a row that is picked whole do.
    #[inline(always)]
    unsafe fn are_equal(self, first: usize, len: usize) -> bool {
        if self.index.is_splat() {
            return true;
        }
        // SAFETY: as above.
        let indices = unsafe { from_raw_parts(self.index.at.cast::<i64>().add(first), len) };
        indices[0] == indices[len - 1] && indices.iter().fold(0, |any, index| any | (index ^ indices[0])) == 0
    }
}

pub unsafe fn gather<T: Copy>(walk: &Walk, (base, first, len): Span, source: *const T, picks: Picks, out: *mut T) {
    // SAFETY: the caller's promise, and every offset is one of the axis that the footprint covers.
    unsafe {
        let is_done = walk.by_table(base, first, len, move |done, start, offsets| {
            for (at, &offset) in (done..).zip(offsets) {
                out.add(at).write(source.offset(start + offset + picks.offset(at)).read());
            }
        });
        if is_done {
            return;
        }
        walk.for_each(base, first, len, move |done, Run { start, stride, len }| {
            let (from, out) = (source.offset(start), from_raw_parts_mut(out.add(done), len));
            if stride == 1 && len >= LANES && picks.are_equal(done, len) {
                return from.offset(picks.offset(done)).copy_to_nonoverlapping(out.as_mut_ptr(), len);
            }
            if (stride, picks.stride) == (0, 1)
                && let Some(indices) = picks.in_range(done, len)
            {
                return out.iter_mut().zip(indices).for_each(|(out, &index)| *out = from.add(index as usize).read());
            }
            for (at, out) in out.iter_mut().enumerate() {
                *out = from.offset(at as isize * stride + picks.offset(done + at)).read();
            }
        });
    }
}

/// Fills each row of `out` with its own element of `value`.
pub unsafe fn spread<T: Copy>(value: Lane, row_len: usize, out: &mut [T]) {
    // SAFETY: the caller's promise.
    unsafe {
        let done = match row_len {
            ..=4 => spread_short::<T, 4>(value, row_len, out),
            5..=LANES => spread_short::<T, LANES>(value, row_len, out),
            _ => 0,
        };
        out.chunks_exact_mut(row_len).enumerate().skip(done).for_each(|(at, row)| row.fill(value.get(at)));
    }
}

/// Fills `out` with the first `period` elements of `value`, again and again.
pub unsafe fn cycle<T: Copy>(value: Lane, period: usize, out: &mut [T]) {
    // SAFETY: the caller's promise.
    out[..period].copy_from_slice(unsafe { from_raw_parts(value.at.cast(), period) });
    let mut done = period;
    while done < out.len() {
        out.copy_within(..done.min(out.len() - done), done);
        done *= 2;
    }
}

/// Writes `N` elements for each row, and lets the next row overwrite the excess. It returns how many rows had room.
#[inline(always)]
unsafe fn spread_short<T: Copy, const N: usize>(value: Lane, row_len: usize, out: &mut [T]) -> usize {
    let rows = out.len().checked_sub(N).map_or(0, |room| room / row_len + 1);
    for row in 0..rows {
        // SAFETY: the lane has an element for each row, and these rows are `N` elements from the end.
        unsafe { out.as_mut_ptr().add(row * row_len).cast::<[T; N]>().write([value.get(row); N]) };
    }
    rows
}
