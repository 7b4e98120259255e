//! Roots, exponentials, logarithms and powers. The branch cut is the negative real axis, on which the sign of a zero
//! imaginary part chooses the side.

use std::f64::consts::LN_2;

use latens_ir::{MapOp, Number};

use super::arithmetic::Scaled;
use super::gradient::holomorphic;
use super::pair;
use crate::args::Argument;
use crate::ops::{MAX_MULTIPLIED, MAX_PLAIN, float_limits, multiplied};
use crate::{DType, Result, Tensor};

/// Past this size of the real part, that of a hyperbolic tangent rounds to ±1 in `F64`.
const SATURATED: f64 = 20.0;
/// Within this distance of 0, adding or subtracting 1 would lose digits.
const SMALL: f64 = 0.5;

pub fn sqrt(z: &Tensor) -> Result<Tensor> {
    let forward = |[z]: [&Tensor; 1]| {
        let [re, im] = z.parts_as(z.dtype())?;
        let scaled = Scaled::by(z, |exponent| Ok((exponent * 0.5).floor()? * 2))?;
        let larger = ((scaled.re.abs()? + scaled.square().sqrt()?) * 0.5).sqrt()?;
        let larger = larger.binary(MapOp::Ldexp, scaled.exponent * 0.5)?;
        let smaller = scaled.size.eq(0)?.select(&im, &im / (2 * &larger))?;
        let is_left = re.lt(0)?;
        let root = [is_left.select(smaller.abs()?, &larger)?, is_left.select(larger.copysign(&im)?, smaller)?];
        im.isinf()?.select(pair([im.abs()?, im])?, pair(root)?)
    };
    holomorphic([z], forward, |g, _, y| Ok([g / (2 * y)]))
}

pub fn exp(z: &Tensor) -> Result<Tensor> {
    let forward = |[z]: [&Tensor; 1]| {
        let [re, im] = z.parts_as(z.dtype())?;
        // In two factors, where the size overflows though a part may not.
        let is_large = re.gt(float_limits(re.dtype())[2].ln().floor())?;
        let first = is_large.select(&re * 0.5, &re)?.exp()?;
        let second = is_large.select(&first, 1)?;
        pair([&first * im.cos()? * &second, unless_zero(&im, first * im.sin()? * second)?])
    };
    holomorphic([z], forward, |g, _, y| Ok([g * y]))
}

pub fn expm1(z: &Tensor) -> Result<Tensor> {
    let forward = |[z]: [&Tensor; 1]| {
        let [re, im] = z.parts_as(z.dtype())?;
        let power = z.exp()?;
        let near_one = re.expm1()? * im.cos()? - 2 * (im * 0.5).sin()?.square()?;
        pair([re.lt(SMALL)?.select(near_one, power.real()? - 1)?, power.imag()?])
    };
    holomorphic([z], forward, |g, [z], _| Ok([g * z.exp()?]))
}

pub fn log(z: &Tensor) -> Result<Tensor> {
    holomorphic([z], |[z]| pair([log_size(z)?, z.angle()?]), |g, [z], _| Ok([g / z]))
}

/// The logarithm of the absolute value, with its digits kept near the unit circle.
fn log_size(z: &Tensor) -> Result<Tensor> {
    // A size from 1/2 to 2 is not scaled, or the logarithm of the scale would cancel.
    let Scaled { re, im, exponent, .. } = Scaled::by(z, |exponent| exponent.eq(-1)?.select(0, exponent))?;
    let is_infinite = re.isinf()? | im.isinf()?;
    let parts = [re.abs()?.maximum(im.abs()?)?, re.abs()?.minimum(im.abs()?)?];
    let [larger, smaller] = parts.each_ref().map(|part| part * part);
    let rounding = |part: &Tensor, square: &Tensor| part.ternary(MapOp::MulAdd, part, -square);
    let excess = (&larger - 1 + &smaller) + (rounding(&parts[0], &larger)? + rounding(&parts[1], &smaller)?);
    is_infinite.select(f64::INFINITY, excess.log1p()? * 0.5 + exponent * LN_2)
}

pub fn log1p(z: &Tensor) -> Result<Tensor> {
    let forward = |[z]: [&Tensor; 1]| {
        let [re, im] = z.parts_as(z.dtype())?;
        let is_small = re.abs()?.maximum(im.abs()?)?.lt(SMALL)?;
        let near_zero = (&re * (&re + 2) + &im * &im).log1p()? * 0.5;
        let sum = pair([re + 1, im])?;
        pair([is_small.select(near_zero, log_size(&sum)?)?, sum.angle()?])
    };
    holomorphic([z], forward, |g, [z], _| Ok([g / (z + 1)]))
}

pub fn sinh(z: &Tensor) -> Result<Tensor> {
    let forward = |[z]: [&Tensor; 1]| {
        let [re, im] = z.parts_as(z.dtype())?;
        pair([re.sinh()? * im.cos()?, unless_zero(&im, re.cosh()? * im.sin()?)?])
    };
    holomorphic([z], forward, |g, [z], _| Ok([g * z.cosh()?]))
}

pub fn cosh(z: &Tensor) -> Result<Tensor> {
    let forward = |[z]: [&Tensor; 1]| {
        let [re, im] = z.parts_as(z.dtype())?;
        pair([re.cosh()? * im.cos()?, unless_zero(&im, re.sinh()? * im.sin()?)?])
    };
    holomorphic([z], forward, |g, [z], _| Ok([g * z.sinh()?]))
}

pub fn tanh(z: &Tensor) -> Result<Tensor> {
    let forward = |[z]: [&Tensor; 1]| {
        let [re, im] = z.parts_as(z.dtype())?;
        let bounded = re.clip(-SATURATED, SATURATED)?;
        let [sinh, cos] = [bounded.sinh()?, im.cos()?];
        // This is |cosh z|², as a sum that cannot cancel.
        let square = sinh.square()? + cos.square()?;
        let decay = (2 * (bounded.abs()? - re.abs()?)).exp()?;
        pair([sinh * bounded.cosh()? / &square, im.sin()? * cos / square * decay])
    };
    let chain = |g: &Tensor, [z]: [&Tensor; 1], _: &Tensor| {
        let cosh = z.cosh()?;
        Ok([cosh.isinf()?.select(0, g / &cosh / &cosh)?])
    };
    holomorphic([z], forward, chain)
}

/// `product`, of which `factor` is a factor, but zero where that is, even if another is infinite.
fn unless_zero(factor: &Tensor, product: Tensor) -> Result<Tensor> {
    (factor.eq(0)? & product.isnan()?).select(factor, product)
}

/// The powers of complex numbers. A small whole exponent takes multiplications, which are exact where they can be.
pub fn power(z: &Tensor, exponent: Number) -> Result<Tensor> {
    let dtype = z.dtype();
    match exponent.to_f64() {
        0.0 => z.ones_like(),
        0.5 => z.sqrt(),
        whole if whole.fract() == 0.0 && whole.abs() <= MAX_MULTIPLIED => {
            let z = z.cast(if whole.abs() <= MAX_PLAIN { dtype } else { DType::ComplexF64 })?;
            multiplied(&if whole < 0.0 { 1 / z } else { z }, whole.abs() as u32).cast(dtype)
        }
        _ => super::map(MapOp::Pow, dtype, &[Argument::Tensor(z), Argument::Scalar(exponent)]),
    }
}

/// It works in `ComplexF64`, since the exponent multiplies the rounding errors of the base's logarithm.
pub fn general_power(base: &Tensor, exponent: &Tensor, dtype: DType) -> Result<Tensor> {
    let forward = |[z, w]: [&Tensor; 2]| {
        let logarithm = z.log()?;
        let product = w * &logarithm;
        // Unless a factor leaves the range, this has no error from the logarithm of the size. The scale gives all its
        // digits to a size that is subnormal or overflows.
        let length = z.abs()?;
        let unless_small = length.isinf()?.select(0.5, 1.0)?.cast(DType::F64)?;
        let scale = length.lt(f64::MIN_POSITIVE)?.select(1.0 / f64::EPSILON, unless_small)?;
        let of_length = (z * &scale).abs()?.pow(w.real()?)? / scale.pow(w.real()?)?;
        let of_angle = (-w.imag()? * logarithm.imag()?).exp()?;
        let size = &of_length * &of_angle;
        let is_in_range = of_length.minimum(of_angle)?.ge(f64::MIN_POSITIVE)? & size.isfinite()?;
        let direction = pair([product.imag()?.cos()?, product.imag()?.sin()?])?;
        let power = is_in_range.select(size * direction, product.exp()?)?;
        w.eq(0)?.select(1, (z.eq(0)? & w.real()?.gt(0)?).select(0, power)?)
    };
    let chain = |g: &Tensor, [z, w]: [&Tensor; 2], y: &Tensor| {
        // At an exponent of 0, z^(w - 1) could overflow alone. The quotient is 0 there, and has the right slope in w.
        let divides = w.eq(0)? & z.ne(0)? & z.isfinite()?;
        let quotient = w * y / divides.select(z, 1)?;
        let in_base = divides.select(quotient, w * z.pow(w.eq(0)?.select(0, w - 1)?)?)?;
        Ok([g * in_base, g * (y * z.eq(0)?.select(1, z)?.log()?)])
    };
    holomorphic([&base.cast(DType::ComplexF64)?, &exponent.cast(DType::ComplexF64)?], forward, chain)?.cast(dtype)
}
