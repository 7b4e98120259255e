//! The loops that move a tile's elements between a register and scattered places in a buffer.
//!
//! Each takes a walk and a span of it. The walk must stay inside the buffer, and the register must hold the span.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::blocks::{SQUARE, copy_runs, fill_runs, transpose};
use crate::lanes::{LANES, Lane, vectorised};
use crate::walk::{Block, Blocks, Run, Walk};

/// The position that a walk starts from, the number of the first element, and how many there are.
pub type Span = (isize, usize, usize);

pub unsafe fn load<T: Copy>(walk: &Walk, (base, first, len): Span, source: *const T, out: *mut T) {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(blocks) = blocks_of(walk, len) {
            return walk.for_each_block(base, first, len, |done, Block { first: run, runs, apart }| {
                let (from, out) = (source.offset(run.start), out.add(done));
                match blocks {
                    Blocks::Short => copy_runs(runs, run.len * size_of::<T>(), |number| {
                        (from.offset(number as isize * apart).cast(), out.add(number * run.len).cast())
                    }),
                    Blocks::Repeats => fill_runs(from, apart, run.len, from_raw_parts_mut(out, runs * run.len)),
                    Blocks::Transposed => transpose((from, run.stride), (out, run.len as isize), [run.len, runs]),
                }
            });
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

/// How `len` elements of a walk are moved by blocks, if they have enough runs for that.
#[inline]
fn blocks_of(walk: &Walk, len: usize) -> Option<Blocks> {
    walk.blocks().filter(|_| len >= SQUARE * walk.inner().0)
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
        if let Some(blocks @ (Blocks::Short | Blocks::Transposed)) = blocks_of(walk, len).filter(|_| !value.is_splat())
        {
            return walk.for_each_block(base, first, len, |done, Block { first: run, runs, apart }| {
                let (from, out) = (value.at.cast::<T>().add(done), target.offset(run.start));
                if blocks == Blocks::Transposed {
                    return transpose((from, run.len as isize), (out, run.stride), [runs, run.len]);
                }
                copy_runs(runs, run.len * size_of::<T>(), |number| {
                    (from.add(number * run.len).cast(), out.offset(number as isize * apart).cast())
                });
            });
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
