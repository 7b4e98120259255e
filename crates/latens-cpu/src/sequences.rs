//! Tasks that walk along rows: scans, sorts and compaction.

use latens_ir::backend::{Arguments, Program};
use latens_ir::footprint::Footprint;
use latens_ir::task::{Argsort, Call, Compact, Scan};
use latens_ir::{DType, Primitive, ReduceOp, Result, ensure, err};
use rayon::prelude::*;

use crate::lanes::vectorised;
use crate::memory::address;
use crate::running::{CompensatedSum, Largest, Running, ScaledProduct, WideSum, WrappingProduct, WrappingSum};
use crate::threads::{self, Shared};

/// The fewest elements that are worth another thread's while.
const MIN_SHARED: usize = 1 << 16;
/// The columns that are scanned side by side: a page of `F64`, whose totals stay in the cache.
const SCANNED_COLUMNS: usize = 512;

pub struct Sequential {
    pub call: Call,
    pub footprint: Footprint,
}

impl Program for Sequential {
    unsafe fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.footprint.check(arguments, 0)?;
        let call = &self.call;
        // SAFETY: each task's footprint has these types and lengths, and its result is no operand.
        unsafe {
            match call.primitive {
                Primitive::Scan(op, axis) => {
                    let task = call.scan(op, axis);
                    match (op, call.dtype) {
                        (ReduceOp::Sum, DType::F32) => scan::<f32, WideSum>(task, arguments),
                        (ReduceOp::Sum, DType::F64) => scan::<f64, CompensatedSum>(task, arguments),
                        (ReduceOp::Sum, DType::I64) => scan::<i64, WrappingSum>(task, arguments),
                        (ReduceOp::Prod, DType::F32) => scan::<f32, ScaledProduct>(task, arguments),
                        (ReduceOp::Prod, DType::F64) => scan::<f64, ScaledProduct>(task, arguments),
                        (ReduceOp::Prod, DType::I64) => scan::<i64, WrappingProduct>(task, arguments),
                        (ReduceOp::Max, DType::I64) => scan::<i64, Largest>(task, arguments),
                        (op, dtype) => return Err(err!(Internal, "the CPU has no running {op:?} for {dtype}")),
                    }
                }
                Primitive::Sort(bits) => match call.dtype {
                    DType::U32 => sort::<u32>(call.argsort(bits), arguments),
                    dtype => whole(dtype).map(|()| sort::<i64>(call.argsort(bits), arguments))?,
                },
                Primitive::Argsort(bits) => argsort(call.argsort(bits), arguments)?,
                Primitive::Compact => {
                    let Compact { len, count } = call.compact();
                    let (flags, out) = (operand::<u8>(arguments, 0, len), result::<i64>(arguments, 1, count));
                    let positions = (0..).zip(flags).filter(|(_, flag)| **flag != 0).map(|(at, _)| at);
                    out.iter_mut().zip(positions.chain(std::iter::repeat(0))).for_each(|(out, at)| *out = at);
                }
                other => return Err(err!(Internal, "the CPU has no program for {other:?}")),
            }
        }
        Ok(())
    }
}

fn whole(dtype: DType) -> Result<()> {
    ensure!(dtype == DType::I64, Internal, "the CPU cannot run this task on {dtype}");
    Ok(())
}

/// # Safety
/// The buffer must hold `len` elements of type `T` from its offset.
pub unsafe fn operand<'a, T>(arguments: &Arguments<'a>, index: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe {
        std::slice::from_raw_parts(address(arguments.buffers[index]).cast::<T>().add(arguments.offsets[index]), len)
    }
}

/// # Safety
/// Buffer number `index` must be a result that holds `len` elements of type `T`, and nothing else may refer to them.
unsafe fn result<'a, T>(arguments: &Arguments<'a>, index: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(address(arguments.buffers[index]).cast(), len) }
}

/// Calls `work` with the number and the elements of each row of `out`.
fn for_each_row<T: Send>(out: &mut [T], len: usize, work: impl Fn((usize, &mut [T])) + Send + Sync) {
    match (out.len() >= MIN_SHARED).then(threads::pool).flatten() {
        Some(pool) => {
            pool.install(|| out.par_chunks_mut(len).with_min_len(MIN_SHARED / 4 / len).enumerate().for_each(work))
        }
        None => out.chunks_mut(len).enumerate().for_each(work),
    }
}

unsafe fn scan<T: Copy + Send + Sync, R: Running<T>>(task: Scan, arguments: &Arguments) {
    let Scan { outer, len, inner, .. } = task;
    // SAFETY: see `launch`.
    let input = unsafe { operand::<T>(arguments, 0, outer * len * inner) };
    // SAFETY: see `launch`.
    let out = unsafe { result::<T>(arguments, 1, outer * len * inner) };
    if inner == 1 {
        return for_each_row(out, len, |(row, out)| {
            let mut total = R::EMPTY;
            out.iter_mut().zip(&input[row * len..]).for_each(|(out, &element)| *out = total.push(element));
        });
    }
    let across = inner.div_ceil(SCANNED_COLUMNS);
    let (strips, out) = (outer * across, Shared::new(out.as_mut_ptr()));
    let each = MIN_SHARED.div_ceil(len * inner.min(SCANNED_COLUMNS));
    threads::share(strips.div_ceil(each), |queue| {
        let mut totals = vec![R::EMPTY; inner.min(SCANNED_COLUMNS)];
        for strip in queue.flat_map(|unit| unit * each..strips.min((unit + 1) * each)) {
            let column = strip % across * SCANNED_COLUMNS;
            let first = strip / across * len * inner + column;
            let totals = &mut totals[..SCANNED_COLUMNS.min(inner - column)];
            totals.fill(R::EMPTY);
            vectorised(
                #[inline(always)]
                || {
                    for start in (0..len).map(|line| first + line * inner) {
                        // SAFETY: each strip has its own elements of the result.
                        let out = unsafe { std::slice::from_raw_parts_mut(out.get().add(start), totals.len()) };
                        for ((out, &element), total) in out.iter_mut().zip(&input[start..]).zip(&mut *totals) {
                            *out = total.push(element);
                        }
                    }
                },
            );
        }
    });
}

unsafe fn sort<T: Copy + Ord + Send + Sync>(Argsort { rows, len, .. }: Argsort, arguments: &Arguments) {
    // SAFETY: see `launch`.
    let (keys, out) = unsafe { (operand::<T>(arguments, 0, rows * len), result::<T>(arguments, 1, rows * len)) };
    let is_long = len >= MIN_SHARED && threads::pool().is_some();
    out.copy_from_slice(keys);
    for_each_row(out, len, |(_, row)| if is_long { row.par_sort_unstable() } else { row.sort_unstable() });
}

/// Ties are broken by position, so an unstable sort, which needs no memory, gives the stable order.
unsafe fn argsort(Argsort { dtype, rows, len, .. }: Argsort, arguments: &Arguments) -> Result<()> {
    let is_long = len >= MIN_SHARED && threads::pool().is_some();
    // SAFETY: see `launch`.
    let out = unsafe { result::<u64>(arguments, 1, rows * len) };
    if dtype == DType::U32 {
        // SAFETY: see `launch`.
        let keys = unsafe { operand::<u32>(arguments, 0, rows * len) };
        for_each_row(out, len, |(row, out)| {
            out.iter_mut()
                .zip(&keys[row * len..])
                .zip(0..)
                .for_each(|((out, &key), at)| *out = u64::from(key) << 32 | at);
            if is_long {
                out.par_sort_unstable()
            } else {
                out.sort_unstable()
            }
            out.iter_mut().for_each(|out| *out &= u64::from(u32::MAX));
        });
        return Ok(());
    }
    // SAFETY: see `launch`.
    let keys = whole(dtype).map(|()| unsafe { operand::<i64>(arguments, 0, rows * len) })?;
    for_each_row(out, len, |(row, out)| argsort_long_keys(&keys[row * len..][..len], out, is_long));
    Ok(())
}

/// Sorts the leading bits of each key, packed with its position, which needs no look-up. Only where those are equal are
/// whole keys compared.
fn argsort_long_keys(keys: &[i64], out: &mut [u64], is_long: bool) {
    let (least, most) = keys.iter().fold((i64::MAX, i64::MIN), |(least, most), &key| (least.min(key), most.max(key)));
    let position_bits = keys.len().next_power_of_two().ilog2();
    let dropped_bits = position_bits.saturating_sub(most.abs_diff(least).leading_zeros());
    for ((out, key), at) in out.iter_mut().zip(keys).zip(0..) {
        *out = key.abs_diff(least) >> dropped_bits << position_bits | at;
    }
    if is_long {
        out.par_sort_unstable();
    } else {
        out.sort_unstable();
    }
    let key = |&at: &u64| (keys[at as usize], at);
    for alike in out.chunk_by_mut(|a, b| a >> position_bits == b >> position_bits) {
        alike.iter_mut().for_each(|packed| *packed &= (1 << position_bits) - 1);
        match alike.len() {
            _ if dropped_bits == 0 => {}
            MIN_SHARED.. if is_long => alike.par_sort_unstable_by_key(key),
            _ => alike.sort_unstable_by_key(key),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_that_differ_only_in_their_last_bits_are_sorted_stably() {
        let mut rng = fastrand::Rng::with_seed(0);
        for len in [1, 2, 3, 64, 1000] {
            for bases in [[0, 100], [i64::MIN, i64::MAX - 8]] {
                let keys = Vec::from_iter((0..len).map(|_| bases[rng.usize(..2)] + rng.i64(0..=8)));
                let mut expected = Vec::from_iter(0..len as u64);
                expected.sort_by_key(|&at| keys[at as usize]);
                let mut order = vec![0; len];
                super::argsort_long_keys(&keys, &mut order, false);
                assert_eq!(order, expected);
            }
        }
    }
}
