//! Products of floats. The exponents are kept apart, so that a partial product neither overflows nor underflows.

use std::f64::consts::LOG2_E;

use latens_ir::{MapOp, ReduceOp};

use super::make::iota;
use super::reduce::fold;
use crate::args::AxisList;
use crate::grad::{attach, curvature, vjp};
use crate::{DType, Result, Tensor};

/// The product of this many significands is below 2^120, and so finite in any dtype that is worked in.
const MAX_SHORT: usize = 120;

/// The product of the `F32` or `F64` elements over `axes`, which are kept.
pub fn product(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    let [factor, exponent] = scaled_product(x.untraced(), axes)?;
    attach(x, factor.binary(MapOp::Ldexp, exponent)?, |x, _| {
        let x = x.clone();
        let axes = axes.clone();
        vjp(move |g| Ok(vec![Some(g * product_of_others(&x, &axes)?)]))
    })
}

/// The product, as a factor of 1 or more in size and a power of two.
fn scaled_product(x: &Tensor, axes: &AxisList) -> Result<[Tensor; 2]> {
    let significands = x.unary(MapOp::Significand)?;
    if x.count_along(axes)? <= MAX_SHORT {
        return Ok([fold(ReduceOp::Prod, x.dtype(), &[&significands], axes)?, x.unary(MapOp::Exponent)?.sum(axes)?]);
    }
    // That fold drops its carries into the exponent. But the exponent is whole, so a rough logarithm gives it back.
    let significand = fold(ReduceOp::Significands, x.dtype(), &[&significands], axes)?;
    let log = fold(ReduceOp::Sum, DType::F64, &[&x.abs()?.log()?], axes)?;
    let exponent = ((log - significand.abs()?.log()?) * LOG2_E).round()?.cast(x.dtype())?;
    Ok([significand, exponent])
}

/// For each element, the product of the others along `axes`.
fn product_of_others(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    let is_zero = x.eq(0)?;
    let nonzero = is_zero.select(1, x.untraced())?;
    let [factor, exponent] = scaled_product(&nonzero, axes)?;
    let has_no_other_zero = (is_zero.sum(axes)? - &is_zero).eq(0)?;
    let others = factor / nonzero.unary(MapOp::Significand)? * has_no_other_zero;
    attach(x, others.binary(MapOp::Ldexp, exponent - nonzero.unary(MapOp::Exponent)?)?, |x, _| {
        let x = x.clone();
        let axes = axes.clone();
        vjp(move |dx| Ok(vec![Some(slope_of_others(dx, &x, &axes)?)]))
    })
}

/// The slope of those products along `dx`. Their matrix of derivatives is symmetric, so this is their rule too.
fn slope_of_others(dx: &Tensor, x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    let (folded, len) = (axes.among(x.ndim()?)?, x.count_along(axes)?);
    if len < 2 {
        return x.zeros_like();
    }
    let leading = Vec::from_iter(0..folded.len());
    let in_front = |x: &Tensor| x.cast(DType::F64)?.moveaxis(&folded[..], &leading[..]);
    let x = in_front(x)?;
    let shape = [len, x.size()? / len];
    let (rows, dx) = (x.reshape(shape)?, in_front(dx)?.reshape(shape)?);
    // Each element loses a power of two, which keeps every running product near 1.
    let logs = rows.untraced().abs()?.log2()?;
    let totals = logs.isfinite()?.select(logs, 0)?.cumsum(0)?.round()?;
    let exponents = &totals - totals.narrow(0, 0, len - 1)?.pad([(1, 0), (0, 0)], 0)?;
    let scaled = |x: &Tensor| x.binary(MapOp::Ldexp, -&exponents);
    let of_the_last = iota(&[len, 1], &rows)?.eq(len - 1)?.broadcast_to(shape)?;
    let slopes = curvature(&of_the_last, &scaled(&dx)?, &scaled(&rows)?, 0)?;
    let slopes = slopes.binary(MapOp::Ldexp, totals.narrow(0, len - 1, 1)? - &exponents)?;
    slopes.reshape(x.shape()?)?.moveaxis(&leading[..], &folded[..])
}
