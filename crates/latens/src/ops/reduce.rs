//! Reductions.

use latens_ir::{Dims, Kind, Primitive, ReduceOp};

use super::scaled_product::product;
use crate::args::{AxisList, AxisNumber};
use crate::record::{Apply, op};
use crate::{Axes, Axis, DType, Result, Tensor, complex};

/// Reductions. Each takes an axis, several, `..` for all, or [`Keep`](crate::Keep) around those.
/// 16-bit floats are accumulated as `F32`.
impl Tensor {
    /// The sum. Integers and bools give `I64`, but `U64` stays.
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

    /// The Euclidean norm: the root of the sum of squares, without overflow or underflow on the way. Integers and bools give `F32`.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// assert_eq!(Tensor::new([[3.0, 4.0], [0.0, 2.0]], &device)?.norm(-1)?.to_vec::<f64>()?, [5.0, 2.0]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn norm(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        let dtype = self.dtype().or_float().part();
        op("norm", [self], Ok(dtype), move |[x]| match x.parts() {
            Some([re, im]) => {
                let norm = re.untraced().norm(&axes)?.hypot(im.untraced().norm(&axes)?)?;
                if re.is_traced() || im.is_traced() {
                    complex::with_slopes_of_norm(norm, x, &axes, 1.0)
                } else {
                    Ok(norm)
                }
            }
            None if x.dtype().is_float() => fold(ReduceOp::Norm, dtype, &[x], &axes),
            // No integer's square leaves the range of `F64`.
            None => fold(ReduceOp::Dot, DType::F64, &[x, x], &axes)?.sqrt()?.cast(dtype),
        })
    }

    /// The product. Integers and bools give `I64`, but `U64` stays.
    #[track_caller]
    pub fn prod(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        let dtype = accumulator(self.dtype());
        op("prod", [self], Ok(dtype), move |[x]| match dtype.is_float() {
            _ if dtype.is_complex() => complex::product(x, &axes.keeping(true))?.without_folded(&axes),
            true => product(&x.cast(dtype.widened())?, &axes.keeping(true))?.cast(dtype)?.without_folded(&axes),
            false => fold(ReduceOp::Prod, dtype, &[x], &axes),
        })
    }

    /// Whether any element is not zero.
    #[track_caller]
    pub fn any(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        op("any", [self], Ok(DType::Bool), move |[x]| match x.count_along(&axes)? {
            0 => x.count_nonzero(&axes)?.gt(0),
            _ if x.dtype().is_complex() => x.ne(0)?.any(&axes),
            _ => fold(ReduceOp::Max, DType::Bool, &[x], &axes),
        })
    }

    /// Whether no element is zero.
    #[track_caller]
    pub fn all(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        op("all", [self], Ok(DType::Bool), move |[x]| Ok(!x.logical_not()?.any(&axes)?))
    }

    /// The number of elements that are not zero, as `I64`.
    #[track_caller]
    pub fn count_nonzero(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        op("count_nonzero", [self], Ok(DType::I64), move |[x]| x.cast(DType::Bool)?.sum(&axes))
    }

    /// The running sum along `axis`. Integers and bools give `I64`, but `U64` stays.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// assert_eq!(Tensor::new([1, 2, 3], &device)?.cumsum(0)?.to_vec::<i64>()?, [1, 3, 6]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn cumsum(&self, axis: impl Axis) -> Result<Tensor> {
        self.scan("cumsum", ReduceOp::Sum, axis.number())
    }

    /// The running product along `axis`. Integers and bools give `I64`, but `U64` stays.
    #[track_caller]
    pub fn cumprod(&self, axis: impl Axis) -> Result<Tensor> {
        self.scan("cumprod", ReduceOp::Prod, axis.number())
    }

    #[track_caller]
    fn scan(&self, name: &'static str, by: ReduceOp, axis: AxisNumber) -> Result<Tensor> {
        let dtype = accumulator(self.dtype());
        op(name, [self], Ok(dtype), move |[x]| {
            let scan = Primitive::Scan(by, axis.among(x.ndim()?)? as u8);
            let running = running_dtype(dtype);
            Apply::new(scan, running).on(&[&x.cast(running)?.contiguous()?])?.cast(dtype)
        })
    }

    #[track_caller]
    fn reduction(&self, name: &'static str, by: ReduceOp, dtype: DType, axes: AxisList) -> Result<Tensor> {
        op(name, [self], Ok(dtype), move |[x]| fold(by, dtype, &[x], &axes))
    }

    /// The largest float over `axes`, or 0 if they are empty.
    pub(super) fn peak(&self, axes: &AxisList) -> Result<Tensor> {
        let by = if self.count_along(axes)? == 0 { ReduceOp::Sum } else { ReduceOp::Max };
        fold(by, self.dtype(), &[self], axes)
    }

    /// The result of a reduction that has kept `axes`, without them unless they are to stay.
    pub(crate) fn without_folded(&self, axes: &AxisList) -> Result<Tensor> {
        if axes.keep {
            return Ok(self.clone());
        }
        let shape = self.shape()?;
        let folded = axes.among(shape.len())?;
        let others: Dims = (0..shape.len()).filter(|axis| !folded.contains(axis)).map(|axis| shape[axis]).collect();
        self.reshaped(&others)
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
    match dtype.kind() {
        Kind::Float => dtype.computed(),
        Kind::Integer if dtype == DType::U64 => dtype,
        Kind::Integer | Kind::Bool => DType::I64,
    }
}

/// The dtype that a scan or a segment sum of `dtype` runs in. Sums and products of `U64` have the bits of `I64`'s.
pub fn running_dtype(dtype: DType) -> DType {
    if dtype.kind() == Kind::Float { dtype.widened() } else { DType::I64 }
}

/// The float dtype that statistics of `dtype` are worked out in.
pub fn wide_float(dtype: DType) -> DType {
    if dtype.is_float() { dtype.widened() } else { DType::F64 }
}
