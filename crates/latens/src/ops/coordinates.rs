//! Picking elements by an index tensor for each of several axes.

use latens_ir::layout::numel;
use latens_ir::{MapOp, Primitive, ensure};

use super::index::{checked, from_the_start, indexed_dtype};
use crate::record::{Apply, op_many};
use crate::{DType, Result, Tensor};

impl Tensor {
    /// NumPy's `x[i, j]`: picks at one index tensor for each of the leading axes. The indices broadcast, and their
    /// shape takes the place of those axes. They count and are checked as in [`take`](Self::take).
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let x = Tensor::new([[1, 2], [3, 4]], &device)?;
    /// let (rows, columns) = (Tensor::new([0, 1], &device)?, Tensor::new([-1, 0], &device)?);
    /// assert_eq!(x.index([&rows, &columns])?.to_vec::<i32>()?, [2, 3]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn index(&self, indices: impl IntoIterator<Item: AsRef<Tensor>>) -> Result<Tensor> {
        let indices = Vec::from_iter(indices.into_iter().take(latens_ir::layout::MAX_RANK + 1));
        let inputs = Vec::from_iter([self].into_iter().chain(indices.iter().map(AsRef::as_ref)));
        let dtype = inputs[1..].iter().try_fold([self.dtype()], |_, index| Ok([indexed_dtype(self, index)?]));
        let [picked] = op_many("index", &inputs, dtype, |inputs| {
            let (x, indices) = (&inputs[0], &inputs[1..]);
            let (shape, count) = (x.shape()?, indices.len());
            ensure!(
                (1..=shape.len()).contains(&count),
                Shape,
                "{count} index tensors do not fit shape {shape:?}; give at least one, and at most one for each axis"
            );
            let (indexed, rest) = shape.split_at(count);
            // Positions often pass through memory, where narrow ones take half the time.
            let dtype = if indexed.iter().chain(&[numel(indexed)]).all(|&len| i32::try_from(len).is_ok()) {
                DType::I32
            } else {
                DType::I64
            };
            let mut positions = in_range(&indices[0], 0, indexed[0], dtype)?;
            for axis in 1..count {
                positions = positions * indexed[axis] + in_range(&indices[axis], axis, indexed[axis], dtype)?;
            }
            let spread = positions.checked()?;
            let rows = x.reshaped(&[&[numel(indexed)], rest].concat())?;
            let index = spread.reshaped(&[&[spread.size()?][..], &vec![1; rest.len()]].concat())?;
            Ok([super::gather(&rows, &index, 0, None)?.reshaped(&[spread.shape()?, rest].concat())?])
        })?;
        Ok(picked)
    }
}

/// The indices from the start of `axis`, as a `dtype`, which fail unless all are within its `len`.
fn in_range(index: &Tensor, axis: usize, len: usize, dtype: DType) -> Result<Tensor> {
    let counted = from_the_start(index, len)?;
    checked(index, axis, len, |guard| Apply::new(Primitive::Map(MapOp::Copy), dtype).guarded(guard).on(&[&counted]))
}
