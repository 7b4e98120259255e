//! Picking elements by index.

use latens_ir::layout::{MAX_RANK, broadcast_shapes, check_shape, numel};
use latens_ir::{MapOp, Number, Primitive, ReduceOp, ensure, err};

use super::make::iota;
use super::reduce::{accumulator, running_dtype};
use super::search::search;
use super::sort::sort_keys;
use crate::grad;
use crate::record::{Apply, Guard, op, with_axis};
use crate::{Axis, DType, Keep, Result, Side, Tensor, complex};

/// From so many floats for each index, a GPU is quicker to sort the indices once than to add each float atomically.
const MIN_SORTED_WIDTH: usize = 32;

/// Indexing by tensors. A negative index counts from the end. Indices are checked on the device,
/// and a bad one fails the result with kind [`Index`](crate::ErrorKind::Index).
impl Tensor {
    /// Picks one element along `axis` for each position of the other axes. `index` and the result
    /// are shaped like the tensor without `axis`.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// let device = Device::auto()?;
    /// let (scores, labels) = (Tensor::new([[1, 2], [3, 4]], &device)?, Tensor::new([1, 0], &device)?);
    /// assert_eq!(scores.index_one_hot(&labels, 1)?.to_vec::<i32>()?, [2, 3]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn index_one_hot(&self, index: &Tensor, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        op("index_one_hot", [self, index], indexed_dtype(self, index), move |[x, index]| {
            let (shape, given, axis) = (x.shape()?, index.shape()?, axis.among(x.ndim()?)?);
            let needed = [&shape[..axis], &shape[axis + 1..]].concat();
            ensure!(
                given == needed,
                Shape,
                "the index has shape {given:?}, but {shape:?} along axis {axis} needs {needed:?}"
            );
            x.take_along_axis(&index.expand_dims(axis)?, axis)?.reshaped(given)
        })
    }

    /// Picks along `axis`. The result has the index's axes in place of that one.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// let device = Device::auto()?;
    /// let (table, ids) = (Tensor::new([[1, 2], [3, 4]], &device)?, Tensor::new([1, -2, 1], &device)?);
    /// assert_eq!(table.take(&ids, 0)?.to_vec::<i32>()?, [3, 4, 1, 2, 3, 4]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn take(&self, index: &Tensor, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        op("take", [self, index], indexed_dtype(self, index), move |[x, index]| {
            let (shape, given, axis) = (x.shape()?, index.shape()?, axis.among(x.ndim()?)?);
            let around = |middle: &[usize], before: &[usize], after: &[usize]| [before, middle, after].concat();
            let (before, after, ones) = (&shape[..axis], &shape[axis + 1..], [1; MAX_RANK]);
            // The source is broadcast along the index's later axes, and that view has a limit on its elements too.
            let is_too_wide =
                check_shape(&around(&[shape[axis], numel(given.get(1..).unwrap_or_default())], before, after)).is_err();
            let flat = [numel(given)];
            let middle = if given.is_empty() || is_too_wide { &flat } else { given };
            let source = x.reshaped(&around(&with_axis(&ones[..middle.len()], 0, shape[axis]), before, after))?;
            let spread = index.reshaped(&around(middle, &ones[..before.len()], &ones[..after.len()]))?;
            checked(&spread, axis, shape[axis], |guard| gather(&source, &spread, axis, Some(guard)))?
                .reshaped(&around(given, before, after))
        })
    }

    /// Picks along `axis` at an index of the same rank. Their other axes broadcast.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let x = Tensor::new([[2, 1], [3, 4]], &device)?;
    /// assert_eq!(x.take_along_axis(&x.argsort(1)?, 1)?.to_vec::<i32>()?, [1, 2, 3, 4]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn take_along_axis(&self, index: &Tensor, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        op("take_along_axis", [self, index], indexed_dtype(self, index), move |[x, index]| {
            let axis = axis.among(x.ndim()?)?;
            checked(index, axis, x.shape()?[axis], |guard| gather(x, index, axis, Some(guard)))
        })
    }

    /// The tensor with each of `values` added at its index along `axis`. Values that share an index
    /// are summed to the same bits on every run.
    ///
    /// The index has the tensor's rank, as for [`take_along_axis`](Self::take_along_axis), or is a
    /// vector that serves every position of the other axes. `values` broadcasts to what it picks.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor};
    /// let device = Device::auto()?;
    /// let (index, values) = (Tensor::new([2, 0, 2, 2], &device)?, Tensor::new([1, 2, 3, 4], &device)?);
    /// assert_eq!(Tensor::zeros([3], DType::I32, &device)?.scatter_add(&index, &values, 0)?.to_vec::<i32>()?, [2, 0, 8]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn scatter_add(&self, index: &Tensor, values: &Tensor, axis: impl Axis) -> Result<Tensor> {
        let (axis, dtype) = (axis.number(), self.dtype().promote(values.dtype()).computed());
        op(
            "scatter_add",
            [self, index, values],
            indexed_dtype(self, index).map(|_| dtype),
            move |[x, index, values]| {
                let (shape, given, axis) = (x.shape()?, index.shape()?, axis.among(x.ndim()?)?);
                ensure!(
                    given.len() == 1 || given.len() == shape.len(),
                    Shape,
                    "an index of shape {given:?} does not fit shape {shape:?}; give it one axis, or as many"
                );
                if dtype.is_complex() {
                    let add = |parts: &[Tensor], _| parts[0].scatter_add(index, &parts[1], axis);
                    return complex::partwise(&[x.clone(), values.clone()], dtype, add);
                }
                let rule = |inputs: &[&Tensor], _: &[Tensor]| {
                    let index = inputs[1].clone();
                    grad::vjp(move |g| {
                        let picked =
                            if index.ndim()? == 1 { g.take(&index, axis) } else { g.take_along_axis(&index, axis) };
                        Ok(vec![Some(g.clone()), None, Some(picked?)])
                    })
                };
                let add = |inputs: &[&Tensor]| Ok(vec![scatter_add(inputs[0], inputs[1], inputs[2], axis, dtype)?]);
                Ok(grad::with_rule(&[x, index, values], &add, &rule)?.swap_remove(0))
            },
        )
    }

    /// For these indices, a new last axis of `classes` that is 1 at the index and 0 elsewhere.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor};
    /// # let device = Device::auto()?;
    /// assert_eq!(Tensor::new([2, 0], &device)?.one_hot(3, DType::U8)?.to_vec::<u8>()?, [0, 0, 1, 1, 0, 0]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn one_hot(&self, classes: usize, dtype: DType) -> Result<Tensor> {
        op("one_hot", [self], indexed_dtype(self, self).map(|_| dtype), move |[index]| {
            is_picked(&index.expand_dims(-1)?, index.ndim()?, classes)?.cast(dtype)
        })
    }
}

/// Whether `index` picks each of `len` places along `axis`, where its own length is 1.
pub fn is_picked(index: &Tensor, axis: usize, len: usize) -> Result<Tensor> {
    let all = iota(&with_axis(&[1; MAX_RANK][axis..index.ndim()?], 0, len), index)?;
    let wanted = from_the_start(index, len)?;
    checked(index, axis, len, |guard| {
        Apply::new(Primitive::Map(MapOp::Eq), DType::I64).guarded(guard).on(&[&wanted, &all])
    })
}

/// The `I64` indices along an axis of `len`, with the negative ones counted from its end.
pub fn from_the_start(index: &Tensor, len: usize) -> Result<Tensor> {
    let long = index.cast(DType::I64)?;
    index.lt(0)?.select(&long + len, &long)
}

fn scatter_add(x: &Tensor, index: &Tensor, values: &Tensor, axis: usize, dtype: DType) -> Result<Tensor> {
    let (shape, given) = (x.shape()?, index.shape()?);
    let (len, count) = (shape[axis], given[if given.len() == 1 { 0 } else { axis }]);
    ensure!(len < 1 << 32, Shape, "an axis of {len} is past the limit of 2^32 - 1 for scatter_add");
    let picked = with_axis(shape, axis, count);
    // As in an embedding's gradient, the devices' sums are then less to move than their values.
    if axis == 0 && len <= count && values.shape()? == &picked[..] && given[0] == count {
        let wide = accumulator(dtype).widened();
        let own = |[index, values]: [&Tensor; 2]| {
            scatter_add(&Tensor::zeros(shape, wide, values.device())?, index, values, 0, wide)
        };
        if let Some(sums) = Tensor::summed_over_rows([index, values], shape, own) {
            return (x + sums?).cast(dtype);
        }
    }
    let vector = with_axis(&[1; MAX_RANK][..shape.len()], axis, count);
    let index = if given.len() == 1 { index.reshaped(&vector)? } else { index.clone() };
    let terms = values.broadcast_to(&picked)?;
    let is_wide = *index.shape()? == *vector && numel(&with_axis(shape, axis, 1)) >= MIN_SORTED_WIDTH;
    let sums = if is_wide && dtype.is_float() && x.device().is_cuda() {
        sums_by_sorting(&index, &terms, axis, len, running_dtype(dtype))?
    } else {
        // Integers wrap, so their low bits need no more than those.
        let wide = if !dtype.is_float() && dtype.size() <= 4 { DType::I32 } else { running_dtype(dtype) };
        scattered(ReduceOp::Sum, &index, &values.cast(wide)?, &picked, axis, len)?
    };
    (x + sums.cast(accumulator(dtype).widened())?).cast(dtype)
}

/// The fold by `op` of the terms that `index` sends to each of `len` places along `axis`. Both broadcast to `picked`, and
/// `index` has all its axes. The result fails if an index is out of range.
pub fn scattered(
    op: ReduceOp,
    index: &Tensor,
    terms: &Tensor,
    picked: &[usize],
    axis: usize,
    len: usize,
) -> Result<Tensor> {
    let ones = &[1; MAX_RANK][..picked.len()];
    let is_single = terms.size()? == 1 && index.size()? == numel(picked);
    let terms = if is_single { terms.reshaped(ones)? } else { terms.broadcast_to(picked)? };
    let is_shared = *index.shape()? == *with_axis(ones, axis, picked[axis]) && !is_single;
    let keys = if is_shared { index.clone() } else { index.broadcast_to(picked)? };
    let keys = keys.cast(if DType::I32.holds(index.dtype()) { DType::I32 } else { DType::I64 })?;
    let operands = [&keys.contiguous()?, &terms.contiguous()?];
    let scatter = Primitive::Scatter { op, axis: axis as u8, bins: len as u32 };
    checked(index, axis, len, |guard| Apply::new(scatter, terms.dtype()).guarded(guard).on(&operands))
}

/// The sums of `terms` in `len` places along `axis`, which is the only one that `index` has. Sorting brings the terms
/// of each place together, and each is then a range to sum.
fn sums_by_sorting(index: &Tensor, terms: &Tensor, axis: usize, len: usize, wide: DType) -> Result<Tensor> {
    let (index, last) = (index.moveaxis(axis, -1)?, index.ndim()? - 1);
    let keys = from_the_start(&index, len)?.cast(DType::U32)?.contiguous()?;
    let order = sort_keys(&keys, usize::BITS - len.leading_zeros())?;
    let targets = iota(&with_axis(keys.shape()?, last, len + 1), &keys)?;
    let bounds = search(&gather(&keys, &order, last, None)?, &targets, Side::Left)?;
    let sorted = gather(&terms.moveaxis(axis, -1)?, &order, last, None)?.cast(wide)?;
    let sum = Apply::new(Primitive::SegmentSum, wide);
    checked(&index, axis, len, |guard| sum.guarded(guard).on(&[&sorted, &bounds]))?.moveaxis(-1, axis)
}

/// The dtype of `x`, once `index` has proved to be one.
pub fn indexed_dtype(x: &Tensor, index: &Tensor) -> Result<DType> {
    ensure!(index.dtype().is_integer(), DType, "an index must be of integers, not {}; cast it first", index.dtype());
    Ok(x.dtype())
}

/// Calls `record` with the check that all of `index` is within `axis`, whose length is `len`.
pub fn checked<T>(index: &Tensor, axis: usize, len: usize, record: impl FnOnce(Guard) -> Result<T>) -> Result<T> {
    let bad = (index.lt(-(len as i64))? | index.ge(len)?).checked()?;
    let dtype = index.dtype();
    let describe = move |bits: i64| {
        let index = Number::decode(bits.cast_unsigned(), dtype);
        err!(Index, "index {index} is out of range for axis {axis} of length {len}")
    };
    record(Guard { bad: &bad, payload: index, describe: std::sync::Arc::new(describe) })
}

/// Picks from `x` along `axis`. `index` has the same rank, and their other axes broadcast.
pub fn gather(x: &Tensor, index: &Tensor, axis: usize, guard: Option<Guard>) -> Result<Tensor> {
    let (shape, given) = (x.shape()?, index.shape()?);
    let fits = shape.len() == given.len() && broadcast_shapes(&with_axis(shape, axis, 1), given).is_ok();
    ensure!(
        fits,
        Shape,
        "an index of shape {given:?} does not fit shape {shape:?} along axis {axis}; their other axes must broadcast"
    );
    // A bad index picks the first element, so there must be one.
    let x = if shape[axis] == 0 { &x.sum(Keep(axis))?.cast(x.dtype())? } else { x };
    guard.into_iter().fold(Apply::new(Primitive::Gather(axis as u8), x.dtype()), Apply::guarded).on(&[x, index])
}
