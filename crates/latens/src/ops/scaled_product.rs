//! Products of floats. The exponents are kept apart, so that a partial product neither overflows nor underflows.

use std::f64::consts::LOG2_E;

use latens_ir::{MapOp, ReduceOp};

use super::reduce::fold;
use crate::args::AxisList;
use crate::grad::{attach, slope_of_others, vjp};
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
        vjp(move |dx| Ok(vec![Some(slope_of_others(&x, std::slice::from_ref(dx), &axes)?)]))
    })
}
