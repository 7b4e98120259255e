//! The derivative of each scalar op.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use latens_ir::{MapOp, Number};

use super::Share;
use super::rules::Pullback;
use crate::args::Argument;
use crate::ops::float_limits;
use crate::record::Input;
use crate::{DType, Result, Tensor};

/// The share of operand number `at`, or `None` if it is zero. Each rule names what it keeps of the operands
/// `a` and `b` and the result `y`.
pub fn pullback(op: MapOp, inputs: &[Input], result: &Tensor, at: usize) -> Result<Option<Pullback>> {
    let operand = |at: usize| match inputs[at] {
        Input::Tensor(tensor) => Ok(tensor.clone()),
        Input::Constant(scalar) => result.beside(Argument::Scalar(Number::decode(scalar.bits, scalar.dtype))),
    };
    let (a, b, y, dtype) = (|| operand(0), || operand(1), || Result::<_>::Ok(result.clone()), result.dtype());
    let (own, other) = (|| operand(at), || operand(1 - at));
    macro_rules! rule {
        (|$g:ident $(, $kept:ident)*| $share:expr) => {{
            $(let $kept = $kept()?;)*
            Box::new(move |$g: &Tensor| {
                $(let $kept = &if $kept.dtype() == DType::Bool && op == Select { $kept } else { $kept.cast(dtype)? };)*
                Ok(Share::Whole($share))
            })
        }};
    }
    use MapOp::*;
    Ok(Some(match (op, at) {
        (Copy | Add, _) | (Sub | Rem, 0) | (MulAdd, 2) => rule!(|g| g.clone()),
        (Neg | Sub, _) => rule!(|g| -g),
        (Select, 1) => rule!(|g, a| a.select(g, 0)?),
        (Select, 2) => rule!(|g, a| a.select(0, g)?),
        (Mul | MulAdd, _) => rule!(|g, other| g * other),
        (Div, 0) => rule!(|g, b| g / b),
        (Div, _) => rule!(|g, b, y| -(g / b) * y),
        (Rem, _) => rule!(|g, a, b| -g * a.floor_div(b)?),
        // A tie is shared equally.
        (Maximum, _) => rule!(|g, own, other| own.lt(other)?.select(0, own.eq(other)?.select(g * 0.5, g)?)?),
        (Minimum, _) => rule!(|g, own, other| own.gt(other)?.select(0, own.eq(other)?.select(g * 0.5, g)?)?),
        (Abs, _) => rule!(|g, a| g * a.sign()?),
        (CopySign, 0) => rule!(|g, a, y| g * a.sign()? * y.sign()?),
        (Sqrt, _) => rule!(|g, y| g / (2 * y)),
        (Exp, _) => rule!(|g, y| g * y),
        (Expm1, _) => rule!(|g, a| g * a.exp()?),
        (Log, _) => rule!(|g, a| g / a),
        (Log1p, _) => rule!(|g, a| g / (1 + a)),
        (Log2, _) => rule!(|g, a| g / (LN_2 * a)),
        (Log10, _) => rule!(|g, a| g / (LN_10 * a)),
        (Pow, 0) => rule!(|g, a, b| power_slope(g, a, b)?),
        (Pow, _) => rule!(|g, a, y| g * y * a.eq(0)?.select(1, a)?.log()?),
        (Erf, _) => rule!(|g, a| g * FRAC_2_SQRT_PI * (-(a * a)).exp()?),
        (Sin, _) => rule!(|g, a| g * a.cos()?),
        (Cos, _) => rule!(|g, a| -g * a.sin()?),
        (Tan, _) => rule!(|g, y| g * (1 + y * y)),
        (Asin, _) => rule!(|g, a| g / ((1 - a) * (1 + a)).sqrt()?),
        (Acos, _) => rule!(|g, a| -g / ((1 - a) * (1 + a)).sqrt()?),
        (Atan, _) => rule!(|g, a| g / (1 + a * a)),
        (Sinh, _) => rule!(|g, a| g * a.cosh()?),
        (Cosh, _) => rule!(|g, a| g * a.sinh()?),
        (Tanh, _) => rule!(|g, y| g * (1 - y * y)),
        (Asinh, _) => rule!(|g, a| g / a.hypot(1)?),
        (Acosh, _) => rule!(|g, a| g / ((a - 1).sqrt()? * (a + 1).sqrt()?)),
        (Atanh, _) => rule!(|g, a| g / ((1 - a) * (1 + a))),
        (Atan2, 0) => rule!(|g, a, b| g * (b / a.hypot(b)?) / a.hypot(b)?),
        (Atan2, _) => rule!(|g, a, b| -g * (a / a.hypot(b)?) / a.hypot(b)?),
        (Hypot, _) => rule!(|g, own, y| g * (own / y.eq(0)?.select(1, y)?)),
        _ if is_flat(op, at) => return Ok(None),
        _ => Box::new(|_| Err(super::no_rule())),
    }))
}

/// Whether `op` is constant in operand number `at`, between its steps.
pub fn is_flat(op: MapOp, at: usize) -> bool {
    use MapOp::*;
    matches!((op, at), (FloorDiv | Floor | Ceil | Round | Trunc, _) | (CopySign, 1))
}

/// The slope of a^b in a. Where b is 0 it is 0, even if 1 / a overflows.
fn power_slope(g: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let is_tiny = a.abs()?.lt(float_limits(a.dtype())[1])?;
    Ok(g * b * a.pow((b.eq(0)? & is_tiny).select(1, b - 1)?)?)
}
