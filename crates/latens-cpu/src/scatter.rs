//! Sums by index. Terms are added in order, into running sums that keep more than the terms hold.
//! For unsigned terms, the largest stands for their sum.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use latens_ir::backend::{Arguments, Program};
use latens_ir::footprint::Footprint;
use latens_ir::memory::ALIGNMENT;
use latens_ir::task::Scatter;
use latens_ir::{DType, ReduceOp, Result, err};

use crate::lanes::vectorised;
use crate::memory::address;
use crate::running::{CompensatedSum, Running, WideSum, WrappingSum};
use crate::sequences::operand;
use crate::threads::{self, Shared};

/// The most columns that are summed side by side.
const STRIP: usize = 64;
/// The fewest terms that are worth another thread's while.
const MIN_SHARED: usize = 1 << 16;
/// A part of the terms gets sums of its own only if it has this many terms for each.
const TERMS_FOR_OWN_SUM: usize = 16;
const MAX_PARTS: usize = 16;
/// The sums that a thread takes at a time, if the indices are in order.
const BINS_IN_UNIT: usize = 1 << 11;

/// A type of term.
trait Term: Copy + Send + Sync + 'static {
    type Sum: Copy;
    const EMPTY: Self::Sum;
    /// What changes no sum.
    const NOTHING: Self;
    /// Whether a sum that has just been stored is slow to add to, beside a branch that may be mispredicted.
    const IS_SLOW: bool = false;

    /// Adds it, and gives the sum so far.
    fn add_to(self, sum: &mut Self::Sum) -> Self;
}

macro_rules! running_terms {
    ($($T:ty, $Sum:ty, $nothing:expr, $is_slow:expr;)*) => {$(
        impl Term for $T {
            type Sum = $Sum;
            const EMPTY: $Sum = <$Sum>::EMPTY;
            const NOTHING: $T = $nothing;
            const IS_SLOW: bool = $is_slow;

            #[inline(always)]
            fn add_to(self, sum: &mut $Sum) -> $T {
                sum.push(self)
            }
        }
    )*};
}

running_terms! {
    f32, WideSum, -0.0, true;
    f64, CompensatedSum, -0.0, true;
    i64, WrappingSum, 0, false;
}

impl Term for i32 {
    type Sum = i32;
    const EMPTY: i32 = 0;
    const NOTHING: i32 = 0;

    #[inline(always)]
    fn add_to(self, sum: &mut i32) -> i32 {
        *sum = sum.wrapping_add(self);
        *sum
    }
}

macro_rules! largest_terms {
    ($($T:ty)*) => {$(
        impl Term for $T {
            type Sum = $T;
            const EMPTY: $T = 0;
            const NOTHING: $T = 0;

            #[inline(always)]
            fn add_to(self, largest: &mut $T) -> $T {
                *largest = self.max(*largest);
                *largest
            }
        }
    )*};
}

largest_terms!(u32 u64);

pub fn program(task: Scatter, footprint: Footprint) -> Result<Box<dyn Program>> {
    fn of<T: Term>(task: Scatter, footprint: Footprint) -> Box<dyn Program> {
        match task.index_dtype {
            DType::I32 => Box::new(Scattering::<T, i32>::new(task, footprint)),
            DType::I64 => Box::new(Scattering::<T, i64>::new(task, footprint)),
            dtype => unreachable!("no scatter is recorded with indices of {dtype}"),
        }
    }
    match (task.op, task.dtype) {
        (ReduceOp::Sum, DType::F32) => Ok(of::<f32>(task, footprint)),
        (ReduceOp::Sum, DType::F64) => Ok(of::<f64>(task, footprint)),
        (ReduceOp::Sum, DType::I32) => Ok(of::<i32>(task, footprint)),
        (ReduceOp::Sum, DType::I64) => Ok(of::<i64>(task, footprint)),
        (ReduceOp::Max, DType::U32) => Ok(of::<u32>(task, footprint)),
        (ReduceOp::Max, DType::U64) => Ok(of::<u64>(task, footprint)),
        (op, dtype) => Err(err!(Internal, "the CPU cannot scatter {dtype} by {op:?}")),
    }
}

/// Adds terms to the sums of their bins. A sum stays in registers while its bin repeats, as a sparse matrix's row does.
#[inline(always)]
fn add_in_runs<'a, T: Term>(terms: impl Iterator<Item = (usize, &'a T)>, sums: &mut [T::Sum]) {
    let mut open = usize::MAX;
    let mut sum = T::EMPTY;
    for (bin, term) in terms {
        if bin != open {
            if let Some(closed) = sums.get_mut(open) {
                *closed = sum;
            }
            open = bin;
            sum = sums.get(bin).copied().unwrap_or(T::EMPTY);
        }
        term.add_to(&mut sum);
    }
    if let Some(closed) = sums.get_mut(open) {
        *closed = sum;
    }
}

/// Writes the sum of each run of equal indices. `out` starts at bin number `first`.
#[inline(always)]
fn sum_runs<T: Term, I: Copy + Eq + Into<i64>>(indices: &[I], terms: &[T], first: usize, out: &mut [T]) {
    let terms = &terms[..indices.len()];
    let mut at = 0;
    while let Some(&index) = indices.get(at) {
        let mut sum = T::EMPTY;
        while indices.get(at + 1) == Some(&index) {
            terms[at].add_to(&mut sum);
            at += 1;
        }
        out[index.into() as usize - first] = terms[at].add_to(&mut sum);
        at += 1;
    }
}

/// Some columns of one `[count, inner]` slab. Its sums are `[bins, width]`.
#[derive(Clone, Copy)]
struct Strip {
    slab: usize,
    column: usize,
    width: usize,
}

struct Scattering<T, I> {
    task: Scatter,
    footprint: Footprint,
    strips: usize,
    /// The parts that a strip's terms are cut into, each with sums of its own. The bits depend on this, so it follows
    /// from the scattered axis alone: not from the threads, nor from the other axes, which a mesh may cut.
    parts: usize,
    /// The sets of sums in the workspace: one for each part of each strip, or else one for each thread.
    sets: usize,
    /// The distance between them, in sums. No two share a line of the cache.
    pitch: usize,
    types: PhantomData<(T, I)>,
}

impl<T: Term, I: Copy + Ord + Into<i64> + Send + Sync> Scattering<T, I> {
    fn new(task: Scatter, footprint: Footprint) -> Self {
        let strips = task.outer * task.inner.div_ceil(STRIP);
        let part = (MIN_SHARED / 4).max(TERMS_FOR_OWN_SUM * task.bins);
        let parts = if task.count < MIN_SHARED { 1 } else { (task.count / part).clamp(1, MAX_PARTS) };
        let threads = threads::count();
        let workers = threads.min(strips).min((task.terms() + task.sums()).div_ceil(MIN_SHARED));
        let sets = if parts > 1 { strips * parts } else { workers };
        let pitch = (task.bins * task.inner.min(STRIP)).next_multiple_of(ALIGNMENT / size_of::<T::Sum>());
        Scattering { task, footprint, strips, parts, sets, pitch, types: PhantomData }
    }

    fn strip(&self, number: usize) -> Strip {
        let across = self.task.inner.div_ceil(STRIP);
        let column = number % across * STRIP;
        Strip { slab: number / across, column, width: STRIP.min(self.task.inner - column) }
    }

    /// Adds some `lines` of a strip to its `sums`.
    fn add(&self, (indices, terms): (&[I], &[T]), strip: Strip, lines: Range<usize>, sums: &mut [T::Sum]) {
        let Scatter { count, inner, bins, shares_index, has_one_term, .. } = self.task;
        let Strip { slab, column, width } = strip;
        // One that is out of range stays so.
        let bin = |index: I| {
            let index: i64 = index.into();
            (if index < 0 { index + bins as i64 } else { index }) as usize
        };
        let start = |line: usize| (slab * count + line) * inner + column;
        if inner == 1 {
            let own = start(lines.start)..start(lines.end);
            let indices = &indices[if shares_index { lines } else { own.clone() }];
            let mut add = |index: I, term: T| _ = sums.get_mut(bin(index)).map(|sum| term.add_to(sum));
            return match has_one_term {
                true => indices.iter().for_each(|&index| add(index, terms[0])),
                false if T::IS_SLOW => add_in_runs(indices.iter().map(|&index| bin(index)).zip(&terms[own]), sums),
                false => indices.iter().zip(&terms[own]).for_each(|(&index, &term)| add(index, term)),
            };
        }
        for line in lines {
            if shares_index && !has_one_term {
                let bin = bin(indices[line]);
                if bin < bins {
                    let pairs = sums[bin * width..][..width].iter_mut().zip(&terms[start(line)..]);
                    vectorised(
                        #[inline(always)]
                        || pairs.for_each(|(sum, term)| _ = term.add_to(sum)),
                    );
                }
                continue;
            }
            for (place, at) in (start(line)..).take(width).enumerate() {
                let bin = bin(indices[if shares_index { line } else { at }]);
                if bin < bins {
                    terms[if has_one_term { 0 } else { at }].add_to(&mut sums[bin * width + place]);
                }
            }
        }
    }

    /// Whether it is one long list of terms whose indices are in order, as those of a sparse matrix's rows are. Threads
    /// can then take ranges of the bins, which changes no bit.
    fn is_in_order(&self, indices: &[I]) -> bool {
        let task = self.task;
        if self.strips * self.parts * task.inner > 1 || task.has_one_term || task.count < MIN_SHARED {
            return false;
        }
        let mut is_sorted = true;
        vectorised(
            #[inline(always)]
            || {
                let has_no_descent = |first: usize| {
                    let pairs = indices[first..].iter().zip(&indices[first + 1..]).take(BINS_IN_UNIT);
                    pairs.fold(true, |holds, (a, b)| holds & (a <= b))
                };
                is_sorted = (0..indices.len()).step_by(BINS_IN_UNIT).all(has_no_descent);
            },
        );
        is_sorted && indices[0].into() >= 0
    }

    /// # Safety
    /// `result` must be the task's, and the indices [in order](Self::is_in_order).
    unsafe fn add_in_order(&self, (indices, terms): (&[I], &[T]), result: Shared<T>) {
        let bins = self.task.bins;
        let first_term = |bin: usize| indices.partition_point(|&index| index.into() < bin as i64);
        threads::share(bins.div_ceil(BINS_IN_UNIT), |queue| {
            for first in queue.map(|unit| unit * BINS_IN_UNIT) {
                let len = BINS_IN_UNIT.min(bins - first);
                // SAFETY: the caller's promise, and each unit has its own bins.
                let out = unsafe { slice::from_raw_parts_mut(result.get().add(first), len) };
                out.fill(T::NOTHING.add_to(&mut { T::EMPTY }));
                let own = first_term(first)..first_term(first + len);
                sum_runs(&indices[own.clone()], &terms[own], first, out);
            }
        });
    }

    /// # Safety
    /// `result` must be the task's, and no other thread may have this strip.
    unsafe fn store(&self, result: Shared<T>, Strip { slab, column, width }: Strip, sums: &mut [T::Sum]) {
        let Scatter { bins, inner, .. } = self.task;
        // A strip of whole lines is in one piece.
        let run = if width == inner { sums.len() } else { width };
        for (bin, sums) in sums.chunks_exact_mut(run).enumerate() {
            // SAFETY: the caller's promise.
            let out = unsafe { slice::from_raw_parts_mut(result.get().add((slab * bins + bin) * inner + column), run) };
            vectorised(
                #[inline(always)]
                || out.iter_mut().zip(&*sums).for_each(|(out, &sum)| *out = T::NOTHING.add_to(&mut { sum })),
            );
        }
    }
}

impl<T: Term, I: Copy + Ord + Into<i64> + Send + Sync + 'static> Program for Scattering<T, I> {
    fn workspace(&self) -> usize {
        self.sets * self.pitch * size_of::<T::Sum>()
    }

    unsafe fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.footprint.check(arguments, self.workspace())?;
        let &Scattering { task, strips, parts, sets, pitch, .. } = self;
        // SAFETY: the footprint has these types and lengths.
        let operands = unsafe {
            let indices = operand::<I>(arguments, 0, if task.shares_index { task.count } else { task.terms() });
            (indices, operand::<T>(arguments, 1, if task.has_one_term { 1 } else { task.terms() }))
        };
        let result = Shared::new(address(arguments.buffers[2]).cast::<T>());
        if self.is_in_order(operands.0) {
            // SAFETY: the footprint has the result.
            unsafe { self.add_in_order(operands, result) };
            return Ok(());
        }
        let workspace = Shared::new(address(arguments.workspace).cast::<T::Sum>());
        let set = |number: usize, strip: Strip| {
            std::ptr::slice_from_raw_parts_mut(workspace.get().wrapping_add(number * pitch), task.bins * strip.width)
        };
        threads::share(sets, |queue| {
            for number in queue {
                let (own, lines) = match parts {
                    1 => (strips * number / sets..strips * (number + 1) / sets, 0..task.count),
                    _ => {
                        let (strip, part) = (number / parts, number % parts);
                        (strip..strip + 1, task.count * part / parts..task.count * (part + 1) / parts)
                    }
                };
                for strip in own.map(|strip| self.strip(strip)) {
                    // SAFETY: the set is in the workspace, and its number is handed out once.
                    let sums = unsafe { &mut *set(number, strip) };
                    sums.fill(T::EMPTY);
                    self.add(operands, strip, lines.clone(), sums);
                    if parts == 1 {
                        // SAFETY: each set has its own strips.
                        unsafe { self.store(result, strip, sums) };
                    }
                }
            }
        });
        for number in (0..strips).filter(|_| parts > 1) {
            let strip = self.strip(number);
            // SAFETY: the sets are apart, and the other threads have finished.
            unsafe {
                let totals = &mut *set(number * parts, strip);
                for part in 1..parts {
                    let pairs = totals.iter_mut().zip(&mut *set(number * parts + part, strip));
                    pairs.for_each(|(total, sum)| _ = T::NOTHING.add_to(sum).add_to(total));
                }
                self.store(result, strip, totals);
            }
        }
        Ok(())
    }
}
