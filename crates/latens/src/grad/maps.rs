//! The derivative of each scalar op.
//!
//! Each slope is right over the whole range of its operands, so no rule subtracts from a result that has saturated, or
//! squares what may overflow. Narrow floats are worked in `F32`, and their cotangents stay so.

use std::borrow::Cow;
use std::f64::consts::{FRAC_2_SQRT_PI, LOG2_E, LOG10_E, TAU};

use latens_ir::{MapOp, Primitive};
use smallvec::smallvec;

use super::operand_vjp::OperandVjp;
use super::rules::kept;
use crate::ops::float_limits;
use crate::record::{Apply, Constant, Input};
use crate::{DType, Result, Tensor};

/// Past this size, exp(-x²) underflows in every dtype.
const GAUSSIAN_END: f64 = 30.0;
/// Past this size an operand is shrunk by as much before it is squared.
const SQUARE_LIMIT: f64 = (1_u64 << 40) as f64;

/// The cotangent of operand number `at`, or `None` if it is zero.
#[inline]
pub fn operand_vjp(op: MapOp, inputs: &[Input], result: &Tensor, at: usize) -> Result<Option<OperandVjp>> {
    use MapOp::{Add, Copy, MulAdd, Rem, Sub};
    match (op, at) {
        (Copy | Add, _) | (Sub | Rem, 0) | (MulAdd, 2) => Ok(Some(OperandVjp::Same)),
        _ => formula_for(op, inputs, result, at),
    }
}

/// The same, where the slope is not 1. Each rule names what it keeps of the operands `a`, `b` and `c` and the result `y`.
fn formula_for(op: MapOp, inputs: &[Input], result: &Tensor, at: usize) -> Result<Option<OperandVjp>> {
    let operand = |at: usize| kept_operand(inputs[at], result);
    let a = || operand(0);
    let b = || operand(1);
    let c = || operand(2);
    let y = || Result::<_>::Ok(result.clone());
    let own = || operand(at);
    let other = || operand(1 - at);
    let wide = result.dtype().widened();
    // Such a result overflows or underflows where its slope in `F32` does not.
    let has_short_range = result.dtype() == DType::F16;
    // For a formula whose ops say what they work in.
    macro_rules! widely {
        (|$wide:pat_param, $g:ident $(, $kept:ident)*| $cotangent:expr) => {
            OperandVjp::Formula {
                formula: |$wide, $g, kept| {
                    let [$($kept),*] = kept else { unreachable!("the rule has kept these") };
                    Ok($cotangent)
                },
                wide,
                kept: smallvec![$($kept()?),*],
            }
        };
    }
    // For one that only moves values.
    macro_rules! bare {
        (|$g:ident $(, $kept:ident)*| $cotangent:expr) => { widely!(|_, $g $(, $kept)*| $cotangent) };
    }
    macro_rules! rule {
        (|$g:ident $(, $kept:ident)*| $cotangent:expr) => {
            widely!(|wide, $g $(, $kept)*| {
                let $g = &*as_dtype($g, wide)?;
                $(let $kept = &*as_dtype($kept, wide)?;)*
                $cotangent
            })
        };
    }
    use MapOp::*;
    Ok(Some(match (op, at) {
        _ if is_flat(op, at) => return Ok(None),
        (Neg | Sub, _) => bare!(|g| -g),
        (Select, 1) => bare!(|g, a| a.select(g, 0)?),
        (Select, 2) => bare!(|g, a| a.select(0, g)?),
        (Mul | MulAdd, _) | (Div, 0) if let Input::Constant(scalar) = inputs[1 - at] => {
            let op = if op == Div { Div } else { Mul };
            OperandVjp::Scale { op, wide, scalar: Constant { is_literal: false, ..scalar } }
        }
        (Mul | MulAdd, _) => widely!(|wide, g, other| map_in(wide, Mul, &[g, other])?),
        (Div, 0) => widely!(|wide, g, b| map_in(wide, Div, &[g, b])?),
        (Div, _) => widely!(|wide, g, a, b| map_in(wide, DivSlope, &[g, a, b])?),
        (DivSlope, 0 | 1) => rule!(|g, other, c| g.ternary(DivSlope, other, c)?),
        (DivSlope, _) => rule!(|g, c, y| g * (y / c * -2)),
        (Mean, _) => rule!(|g, c| g / c),
        (Rem, _) => rule!(|g, a, b| -g * a.floor_div(b)?),
        // A tie is shared equally.
        (Maximum, _) => rule!(|g, own, other| own.lt(other)?.select(0, own.eq(other)?.select(g * 0.5, g)?)?),
        (Minimum, _) => rule!(|g, own, other| own.gt(other)?.select(0, own.eq(other)?.select(g * 0.5, g)?)?),
        (Abs, _) => rule!(|g, a| g * a.sign()?),
        (CopySign, _) => rule!(|g, a, y| g * a.sign()? * y.sign()?),
        (Significand, _) => rule!(|g, a| g.binary(Ldexp, -a.unary(Exponent)?)?),
        (Ldexp, _) => rule!(|g, b| g.binary(Ldexp, b)?),
        (Sqrt, _) => rule!(|g, y| g / (2 * y)),
        (Exp, _) if has_short_range => rule!(|g, a| g * a.exp()?),
        (Exp, _) | (ExpDiff, 0) => widely!(|wide, g, y| map_in(wide, Mul, &[g, y])?),
        (ExpDiff, _) => rule!(|g, y| -g * y),
        (Expm1, _) => rule!(|g, a| g * a.exp()?),
        (Log, _) => widely!(|wide, g, a| map_in(wide, Div, &[g, a])?),
        (Log1p, _) => rule!(|g, a| g / (1 + a)),
        (Log2, _) => rule!(|g, a| g * LOG2_E / a),
        (Log10, _) => rule!(|g, a| g * LOG10_E / a),
        (Pow, 0) => rule!(|g, a, b| g * power_slope(a, b)?),
        (Pow, _) if has_short_range => rule!(|g, a, b| g * (a.pow(b)? * a.eq(0)?.select(1, a)?.log()?)),
        (Pow, _) => rule!(|g, a, y| g * (y * a.eq(0)?.select(1, a)?.log()?)),
        (Erf, _) => rule!(|g, a| g * (gaussian(a)? * FRAC_2_SQRT_PI)),
        (Sin, _) => rule!(|g, a| g * a.cos()?),
        (Cos, _) => rule!(|g, a| -g * a.sin()?),
        (Tan, _) => rule!(|g, y| g * y.ternary(MulAdd, y, 1)?),
        (Asin, _) => rule!(|g, a| g / ((1 - a) * (1 + a)).sqrt()?),
        (Acos, _) => rule!(|g, a| -g / ((1 - a) * (1 + a)).sqrt()?),
        (Atan, _) => rule!(|g, a| over_one_plus_square(g, a)?),
        (Sinh, _) => rule!(|g, a| g * a.cosh()?),
        (Cosh, _) => rule!(|g, a| g * a.sinh()?),
        (Tanh, _) => widely!(|wide, g, a| map_in(wide, TanhSlope, &[a])? * g),
        (TanhSlope, _) => rule!(|g, a, y| g * (y * a.tanh()? * -2)),
        (Sigmoid, _) => rule!(|g, a| (a * 0.5).unary(TanhSlope)? * 0.25 * g),
        (Gelu, _) => widely!(|wide, g, a| map_in(wide, GeluSlope, &[a])? * g),
        (GeluSlope, _) => rule!(|g, a| g * gelu_curvature(a)?),
        (Asinh, _) => rule!(|g, a| g / a.hypot(1)?),
        (Acosh, _) => rule!(|g, a| g / (a - 1).sqrt()? / (a + 1).sqrt()?),
        (Atanh, _) => rule!(|g, a| g / ((1 - a) * (1 + a))),
        (Atan2, 0) => rule!(|g, own, other| over_squared_distance(&-g, other, own)?),
        (Atan2, _) => rule!(|g, own, other| over_squared_distance(g, other, own)?),
        (Hypot, _) => rule!(|g, own, other, y| {
            let scale = rescuing_scale(y)?;
            let own = own * &scale;
            g * over_length(&own, &own.hypot(other * scale)?)?
        }),
        _ => OperandVjp::missing(),
    }))
}

fn kept_operand(input: Input, result: &Tensor) -> Result<Tensor> {
    match input {
        Input::Tensor(tensor) => kept(tensor),
        Input::Constant(scalar) => result.scalar_beside(scalar.bits, scalar.dtype),
    }
}

/// Where the rule of a `Maximum` or a `Minimum` gives nothing to operand number `at`.
pub fn loses(op: MapOp, inputs: &[Input], result: &Tensor, at: usize) -> Result<Tensor> {
    let widely = |at: usize| kept_operand(inputs[at], result)?.detach()?.cast(result.dtype().widened());
    let [own, other] = [widely(at)?, widely(1 - at)?];
    if op == MapOp::Maximum { own.lt(other) } else { own.gt(other) }
}

fn map_in<const N: usize>(dtype: DType, op: MapOp, operands: &[&Tensor; N]) -> Result<Tensor> {
    Apply::new(Primitive::Map(op), dtype).to(&operands.map(Input::Tensor))
}

fn as_dtype(tensor: &Tensor, dtype: DType) -> Result<Cow<'_, Tensor>> {
    if tensor.dtype() == dtype { Ok(Cow::Borrowed(tensor)) } else { tensor.cast(dtype).map(Cow::Owned) }
}

/// Whether `op` is constant in operand number `at`, between its steps.
pub fn is_flat(op: MapOp, at: usize) -> bool {
    use MapOp::*;
    matches!((op, at), (FloorDiv | Floor | Ceil | Round | Trunc | Exponent, _) | (CopySign | Ldexp | Mean, 1))
}

/// A power of two by which a vector of this `length` has one that is finite and has all its bits.
pub fn rescuing_scale(length: &Tensor) -> Result<Tensor> {
    let [epsilon, least_normal, largest] = float_limits(length.dtype());
    let unless_small = length.gt(largest)?.select(epsilon, 1.0)?;
    length.lt(least_normal)?.select(1.0 / epsilon, unless_small)
}

/// A component over the `length` of its vector, which is taken as 0 for a vector of zeros.
pub fn over_length(component: &Tensor, length: &Tensor) -> Result<Tensor> {
    Ok(component / length.eq(0)?.select(f64::INFINITY, length)?)
}

/// -g `a` / (`a`² + `b`²).
fn over_squared_distance(g: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let scale = rescuing_scale(&(a.detach()?.abs()? + b.detach()?.abs()?))?;
    let a = a * &scale;
    Ok(g.ternary(MapOp::DivSlope, &a, a.hypot(b * &scale)?)? * scale)
}

fn over_one_plus_square(g: &Tensor, a: &Tensor) -> Result<Tensor> {
    let scale = a.abs()?.gt(SQUARE_LIMIT)?.select(1.0 / SQUARE_LIMIT, 1.0)?;
    let square = &scale * &scale;
    let a = a * scale;
    Ok(g / a.ternary(MapOp::MulAdd, &a, &square)? * square)
}

/// exp(-x²), with no error from the rounding of the square.
pub fn gaussian(x: &Tensor) -> Result<Tensor> {
    let x = x.clip(-GAUSSIAN_END, GAUSSIAN_END)?;
    let exponent = -&x * &x;
    let power = exponent.exp()?;
    Ok(&power - &power * x.ternary(MapOp::MulAdd, &x, exponent)?)
}

fn gelu_curvature(x: &Tensor) -> Result<Tensor> {
    let square = x.square()?.minimum(2.0 * GAUSSIAN_END * GAUSSIAN_END)?;
    Ok((&square * -0.5).exp()? * (2 - square) / TAU.sqrt())
}

/// The slope of a^b in a: b a^(b - 1). It is taken as b a^b / a where b - 1 would round, and where b is so small that
/// a^(b - 1) could overflow alone. Where b is 0 it is 0.
fn power_slope(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let lower = b - 1;
    let rounds = (&lower + 1).ne(b)? | (b - &lower).ne(1)?;
    let divides = (rounds | b.abs()?.lt(0.5)?) & a.ne(0)? & a.isfinite()?;
    let exponent = divides.select(b, (b.eq(0)? & a.eq(0)?).select(1, lower)?)?;
    Ok(b * a.pow(exponent)? / divides.select(a, 1)?)
}
