//! Reductions.

use latens_ir::{Primitive, ReduceOp};

use crate::args::AxisList;
use crate::tensor::{Apply, op};
use crate::{Axes, DType, Result, Tensor};

/// Reductions. Each takes an axis, several, `..` for all, or [`Keep`](crate::Keep) around those.
/// 16-bit floats are accumulated as `F32`.
impl Tensor {
    /// The sum. Integers and bools give `I64`.
    ///
    /// ```
    /// # use latens::{Device, Keep, Tensor};
    /// let x = Tensor::new([[1.0, 2.0], [3.0, 4.0]], &Device::auto()?)?;
    /// assert_eq!(x.sum(0)?.to_vec::<f64>()?, [4.0, 6.0]);
    /// assert_eq!(x.sum(..)?.item::<f64>()?, 10.0);
    /// assert_eq!(x.sum(Keep(-1))?.shape()?, [2, 1]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn sum(&self, axes: impl Axes) -> Result<Tensor> {
        self.reduction("sum", ReduceOp::Sum, accumulator(self.dtype()), axes.list())
    }

    /// The largest element, or NaN if there is one. An empty axis is an error.
    #[track_caller]
    pub fn max(&self, axes: impl Axes) -> Result<Tensor> {
        self.reduction("max", ReduceOp::Max, self.dtype(), axes.list())
    }

    /// The smallest element, or NaN if there is one. An empty axis is an error.
    #[track_caller]
    pub fn min(&self, axes: impl Axes) -> Result<Tensor> {
        self.reduction("min", ReduceOp::Min, self.dtype(), axes.list())
    }

    /// The mean. Integers and bools give `F32`, and an empty axis gives NaN.
    #[track_caller]
    pub fn mean(&self, axes: impl Axes) -> Result<Tensor> {
        let (axes, dtype) = (axes.list(), self.dtype().or_float());
        op("mean", [self], Ok(dtype), move |[x]| x.wide_mean(&axes)?.cast(dtype))
    }

    /// The Euclidean norm: the root of the sum of squares. Integers and bools give `F32`.
    #[track_caller]
    pub fn norm(&self, axes: impl Axes) -> Result<Tensor> {
        let (axes, dtype) = (axes.list(), self.dtype().or_float());
        op("norm", [self], Ok(dtype), move |[x]| {
            fold(ReduceOp::Dot, wide_float(x.dtype()), &[x, x], &axes)?.sqrt()?.cast(dtype)
        })
    }

    #[track_caller]
    pub(crate) fn reduction(&self, name: &'static str, by: ReduceOp, dtype: DType, axes: AxisList) -> Result<Tensor> {
        op(name, [self], Ok(dtype), move |[x]| fold(by, dtype, &[x], &axes))
    }

    /// The mean, as a [`wide_float`].
    pub(crate) fn wide_mean(&self, axes: &AxisList) -> Result<Tensor> {
        Ok(fold(ReduceOp::Sum, wide_float(self.dtype()), &[self], axes)? / self.count_along(axes)?)
    }

    /// The number of elements that a reduction over `axes` folds into one.
    pub(crate) fn count_along(&self, axes: &AxisList) -> Result<usize> {
        let shape = self.shape()?;
        Ok(axes.among(shape.len())?.iter().map(|&axis| shape[axis]).product())
    }
}

/// Records a reduction of operands whose shapes are known and equal.
pub fn fold(op: ReduceOp, compute: DType, operands: &[&Tensor], axes: &AxisList) -> Result<Tensor> {
    let folded = axes.among(operands[0].ndim()?)?.into_iter().collect();
    Apply::new(Primitive::Reduce { op, axes: folded, keep: axes.keep }, compute).on(operands)
}

/// The dtype of a sum or a product.
pub fn accumulator(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::I64 }
}

/// The float dtype that statistics of `dtype` are worked out in.
pub fn wide_float(dtype: DType) -> DType {
    if dtype.is_float() { dtype.widened() } else { DType::F64 }
}
