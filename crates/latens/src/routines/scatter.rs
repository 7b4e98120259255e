//! Scatters in which one of the values for a place wins. It has the largest key, so no order is needed.

use latens_ir::layout::MAX_RANK;
use latens_ir::{MapOp, ReduceOp, ensure, err};

use crate::args::AxisNumber;
use crate::ops::{gather, iota, scattered};
use crate::record::{op, with_axis};
use crate::{Axis, DType, Result, Tensor};

#[derive(Clone, Copy, PartialEq)]
enum Winner {
    Last,
    Largest,
    Smallest,
}

/// More scatters. They take their index and their values as [`scatter_add`](Self::scatter_add) does, and promote.
impl Tensor {
    /// The tensor with each of `values` written at its index along `axis`. Of those that share an index, the last wins.
    #[track_caller]
    pub fn scatter(&self, index: &Tensor, values: &Tensor, axis: impl Axis) -> Result<Tensor> {
        self.scatter_winners("scatter", index, values, axis.number(), Winner::Last)
    }

    /// The largest of each element and the `values` that have its index along `axis`, or NaN if one of those is.
    #[track_caller]
    pub fn scatter_max(&self, index: &Tensor, values: &Tensor, axis: impl Axis) -> Result<Tensor> {
        self.scatter_winners("scatter_max", index, values, axis.number(), Winner::Largest)
    }

    /// The smallest of each element and the `values` that have its index along `axis`, or NaN if one of those is.
    #[track_caller]
    pub fn scatter_min(&self, index: &Tensor, values: &Tensor, axis: impl Axis) -> Result<Tensor> {
        self.scatter_winners("scatter_min", index, values, axis.number(), Winner::Smallest)
    }

    #[track_caller]
    fn scatter_winners(
        &self,
        name: &'static str,
        index: &Tensor,
        values: &Tensor,
        axis: AxisNumber,
        winner: Winner,
    ) -> Result<Tensor> {
        let dtype = self.dtype().promote(values.dtype());
        let checked = index.dtype().is_integer().then_some(dtype);
        let checked =
            checked.ok_or_else(|| err!(DType, "an index must be of integers, not {}; cast it first", index.dtype()));
        op(name, [self, index, values], checked, move |[x, index, values]| {
            let shape = x.shape()?;
            let axis = axis.among(shape.len())?;
            let index = aligned_index(index, shape, axis)?;
            let picked = with_axis(shape, axis, index.shape()?[axis]);
            index.broadcast_to(&picked)?.check()?;
            let values = values.cast(dtype)?.broadcast_to(&picked)?;

            let (winning, is_set) = find_winners(&index, &values, axis, shape[axis], winner)?;
            let x = x.cast(dtype)?;
            let merged = match winner {
                Winner::Last => winning,
                Winner::Largest => x.maximum(winning)?.cast(dtype)?,
                Winner::Smallest => x.minimum(winning)?.cast(dtype)?,
            };
            is_set.select(merged, x)
        })
    }
}

/// `index` with as many axes as `shape`.
fn aligned_index(index: &Tensor, shape: &[usize], axis: usize) -> Result<Tensor> {
    ensure!(shape[axis] < 1 << 32, Shape, "an axis of {} is past the limit of 2^32 - 1 for a scatter", shape[axis]);
    match *index.shape()? {
        [count] => index.reshaped(&with_axis(&[1; MAX_RANK][..shape.len()], axis, count)),
        ref given if given.len() == shape.len() => Ok(index.clone()),
        ref given => {
            Err(err!(Shape, "an index of shape {given:?} does not fit shape {shape:?}; give it one axis, or as many"))
        }
    }
}

/// The value that wins each of `len` places, and whether one does. They fail if an index is out of range.
fn find_winners(index: &Tensor, values: &Tensor, axis: usize, len: usize, winner: Winner) -> Result<(Tensor, Tensor)> {
    let picked = values.shape()?;
    let largest = |keys: &Tensor| scattered(ReduceOp::Max, index, keys, picked, axis, len);
    // Counted from 1, since a place that gets no key has 0.
    let numbers =
        (iota(&with_axis(&[1; MAX_RANK][..picked.len()], axis, picked[axis]), values)? + 1).cast(DType::U32)?;
    let contenders = if winner == Winner::Last {
        numbers
    } else {
        let keys = key_of(&values.detach()?, winner)?;
        let best = largest(&keys)?;
        if !values.is_traced() {
            return Ok((value_of(&best, values.dtype(), winner)?, best.ne(0)?));
        }
        // The gradient goes to the last of the best.
        keys.eq(gather(&best, index, axis, None)?)?.select(numbers, 0)?
    };
    let last = largest(&contenders)?;
    Ok((gather(values, &(last.cast(DType::I64)? - 1), axis, None)?, last.ne(0)?))
}

/// The signed and the unsigned dtype of the keys of `dtype`, and the least value of the first.
fn key_dtypes(dtype: DType) -> (DType, DType, i64) {
    if dtype.size() <= 4 { (DType::I32, DType::U32, i32::MIN.into()) } else { (DType::I64, DType::U64, i64::MIN) }
}

/// Unsigned keys that are larger for the better values. That of NaN is the largest, and that of no float is 0.
fn key_of(values: &Tensor, winner: Winner) -> Result<Tensor> {
    let (signed, unsigned, least) = key_dtypes(values.dtype());
    let rising = match values.dtype().integer_range() {
        Some(range) if *range.start() == 0 => values.cast(signed)?,
        Some(_) => values.cast(signed)? ^ least,
        None => {
            let bits = values.cast(values.dtype().widened())?.unary(MapOp::ToBits)?;
            bits.lt(0)?.select(!&bits, &bits ^ least)?
        }
    };
    let keys = if winner == Winner::Smallest { !rising } else { rising };
    if values.dtype().is_float() { values.isnan()?.select(-1, keys)? } else { keys }.cast(unsigned)
}

/// The inverse of [`key_of`].
fn value_of(keys: &Tensor, dtype: DType, winner: Winner) -> Result<Tensor> {
    let (signed, _, least) = key_dtypes(dtype);
    let keys = keys.cast(signed)?;
    let rising = if winner == Winner::Smallest { !keys } else { keys };
    match dtype.integer_range() {
        Some(range) if *range.start() == 0 => rising,
        Some(_) => rising ^ least,
        None => rising.lt(0)?.select(&rising ^ least, !&rising)?.unary(MapOp::FromBits)?,
    }
    .cast(dtype)
}
