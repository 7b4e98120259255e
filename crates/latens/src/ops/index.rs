//! Picking elements by index.

use latens_ir::{Primitive, ensure, err};
use latens_runtime::Guard;

use crate::tensor::{Apply, op, with_axis};
use crate::{Axis, DType, Result, Tensor};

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
            gather(x, index, &index.expand_dims(axis)?, axis)?.reshaped(given)
        })
    }
}

/// The dtype of `x`, once `index` has proved to be one.
pub fn indexed_dtype(x: &Tensor, index: &Tensor) -> Result<DType> {
    ensure!(index.dtype().is_integer(), DType, "an index must be of integers, not {}; cast it first", index.dtype());
    Ok(x.dtype())
}

/// Calls `record` with the check that all of `index` is within `axis`, whose length is `len`.
pub fn checked<T>(index: &Tensor, axis: usize, len: usize, record: impl FnOnce(Guard) -> Result<T>) -> Result<T> {
    let bad = (index.lt(-(len as i64))? | index.ge(len)?).checked()?;
    let describe = move |index| err!(Index, "index {index} is out of range for axis {axis} of length {len}");
    record(Guard { bad: &bad.0, payload: &index.0, describe: Box::new(describe) })
}

/// Picks from `x` along `axis` at `spread`, which is a view of `index` with the result's shape.
pub fn gather(x: &Tensor, index: &Tensor, spread: &Tensor, axis: usize) -> Result<Tensor> {
    let len = x.shape()?[axis];
    // A bad index picks the first element, so there must be one.
    let x = if len == 0 { &x.sum(crate::Keep(axis))?.cast(x.dtype())? } else { x };
    debug_assert_eq!(with_axis(x.shape()?, axis, 0), with_axis(spread.shape()?, axis, 0));
    checked(index, axis, len, |guard| {
        Apply::new(Primitive::Gather(axis as u8), x.dtype()).guarded(guard).on(&[x, spread])
    })
}
