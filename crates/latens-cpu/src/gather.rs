//! The loops of a gather. Their contract is that of [`moves`](crate::moves).

use std::hint::select_unpredictable as select;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use latens_ir::DType;

use crate::blocks::copy_runs;
use crate::lanes::{LANES, Lane, vectorised};
use crate::moves::Span;
use crate::walk::{Block, Run, Walk};

/// The longest axis that 32-bit indices pick from as they are. A negative one is then out of range as unsigned too.
pub const MAX_NARROW_BOUND: usize = 1 << 31;

/// The most indices that rows can share. A longer row pays for starting on its own.
pub const MAX_COLUMNS: usize = 128;
/// Neighbours are copied together if there are this many on average.
const MIN_STRETCH: usize = 4;

/// What a gather adds to each position: an index times `stride`, along an axis of `bound` elements.
#[derive(Clone, Copy)]
pub struct Picks {
    pub bound: usize,
    pub stride: isize,
    /// That of the indices: `I64`, `I32` or `U32`.
    pub dtype: DType,
    /// Whether each run of the walk is consecutive elements with one index, as a row that is picked whole is.
    pub are_runs: bool,
}

/// The bits of an index.
trait Index: Copy + Into<u64> {
    /// Whether all are at most `last`, whose top bit is clear.
    fn are_within(indices: &[Self], last: u64) -> bool;
}

impl Index for u32 {
    #[inline(always)]
    fn are_within(indices: &[u32], last: u64) -> bool {
        u64::from(indices.iter().fold(0, |most, &index| index.max(most))) <= last
    }
}

impl Index for u64 {
    /// AVX2 has no maximum of these.
    #[inline(always)]
    fn are_within(indices: &[u64], last: u64) -> bool {
        indices.iter().fold(0, |signs, &index| signs | index | last.wrapping_sub(index)).cast_signed() >= 0
    }
}

impl Picks {
    /// An index that is out of range, which a check reports, picks the first element.
    #[inline(always)]
    fn offset(self, index: impl Index) -> isize {
        let index: u64 = index.into();
        if index < self.bound as u64 {
            return index as isize * self.stride;
        }
        std::hint::cold_path();
        let index = if self.dtype == DType::I32 { (index as i32).into() } else { index.cast_signed() };
        let from_end = index.wrapping_add(self.bound as i64);
        select((from_end as u64) < self.bound as u64, from_end as isize, 0) * self.stride
    }

    /// The `len` indices from number `first`, if they are many, and none is negative or out of range.
    #[inline(never)]
    unsafe fn in_range<'a, I: Index>(self, lane: Lane, first: usize, len: usize) -> Option<&'a [I]> {
        if lane.is_splat() || len < LANES {
            return None;
        }
        let last = self.bound.checked_sub(1)? as u64;
        // SAFETY: the lane has an index for each element.
        let indices = unsafe { from_raw_parts(lane.at.cast::<I>().add(first), len) };
        let mut are_within = false;
        vectorised(
            #[inline(always)]
            || are_within = I::are_within(indices, last),
        );
        are_within.then_some(indices)
    }
}

pub unsafe fn gather<T: Copy>(walk: &Walk, span: Span, source: *const T, picks: Picks, indices: Lane, out: *mut T) {
    // SAFETY: the caller's promise.
    unsafe {
        match picks.dtype {
            DType::I64 => by_indices::<T, u64>(walk, span, source, picks, indices, out),
            _ => by_indices::<T, u32>(walk, span, source, picks, indices, out),
        }
    }
}

#[inline(never)]
unsafe fn by_indices<T: Copy, I: Index>(
    walk: &Walk,
    (base, first, len): Span,
    source: *const T,
    picks: Picks,
    indices: Lane,
    out: *mut T,
) {
    // SAFETY: the caller's promise, and every offset is one of the axis that the footprint covers.
    unsafe {
        let picked = move |element: usize| picks.offset(indices.get::<I>(element));
        if picks.are_runs {
            return walk.for_each_block(base, first, len, |done, Block { first: run, runs, apart }| {
                copy_runs(runs, run.len * size_of::<T>(), |number| {
                    let at = done + number * run.len;
                    (source.offset(run.start + number as isize * apart + picked(at)).cast(), out.add(at).cast())
                });
            });
        }
        let is_done = walk.by_table(base, first, len, move |done, start, offsets| {
            for (at, &offset) in (done..).zip(offsets) {
                out.add(at).write(source.offset(start + offset + picked(at)).read());
            }
        });
        if is_done {
            return;
        }
        walk.for_each(base, first, len, move |done, Run { start, stride, len }| {
            let (from, out) = (source.offset(start), from_raw_parts_mut(out.add(done), len));
            match picks.in_range::<I>(indices, done, len) {
                Some(indices) if (stride, picks.stride) == (0, 1) => {
                    out.iter_mut().zip(indices).for_each(|(out, &index)| *out = from.add(index.into() as usize).read());
                }
                Some(indices) => out.iter_mut().zip(indices).enumerate().for_each(|(at, (out, &index))| {
                    *out = from.offset(at as isize * stride + index.into() as isize * picks.stride).read();
                }),
                None => out.iter_mut().enumerate().for_each(|(at, out)| {
                    *out = from.offset(at as isize * stride + picked(done + at)).read();
                }),
            }
        });
    }
}

/// Picks the same columns of each run of the walk. `indices` has one for each element of a run.
#[inline(never)]
pub unsafe fn gather_columns<T: Copy>(
    walk: &Walk,
    (base, first, len): Span,
    source: *const T,
    picks: Picks,
    indices: Lane,
    out: *mut T,
) {
    let width = walk.inner().0;
    let mut offsets = [0; MAX_COLUMNS];
    // SAFETY: the caller's promise, and every offset is one of the axis that the footprint covers.
    unsafe {
        for (column, offset) in offsets[..width].iter_mut().enumerate() {
            *offset = match picks.dtype {
                DType::I64 => picks.offset(indices.get::<u64>(column)),
                _ => picks.offset(indices.get::<u32>(column)),
            };
        }
        let are_neighbours = |a: &isize, b: &isize| a + 1 == *b;
        let has_stretches = offsets[..width].chunk_by(are_neighbours).count() * MIN_STRETCH <= width;
        walk.for_each_block(base, first, len, |done, Block { first: run, runs, apart }| {
            let offsets = &offsets[(first + done) % width..][..run.len];
            let row =
                |number: usize| (source.offset(run.start + number as isize * apart), out.add(done + number * run.len));
            if !has_stretches {
                for (from, to) in (0..runs).map(row) {
                    offsets.iter().enumerate().for_each(|(at, &offset)| to.add(at).write(from.offset(offset).read()));
                }
                return;
            }
            let mut at = 0;
            for stretch in offsets.chunk_by(are_neighbours) {
                copy_runs(runs, stretch.len() * size_of::<T>(), |number| {
                    let (from, to) = row(number);
                    (from.offset(stretch[0]).cast(), to.add(at).cast())
                });
                at += stretch.len();
            }
        });
    }
}
