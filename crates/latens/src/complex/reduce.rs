//! The product and the norm of complex numbers.

use latens_ir::{Dims, MapOp};

use super::arithmetic::Scaled;
use super::{Pullback, pair, with_rule};
use crate::args::AxisList;
use crate::grad::{Reach, attach, slope_of_others, vjp};
use crate::{DType, Keep, Result, Tensor};

/// The product over `axes`, which are kept.
pub fn product(z: &Tensor, axes: &AxisList) -> Result<Tensor> {
    let rule = |inputs: Vec<Tensor>, _| -> Pullback {
        let axes = axes.clone();
        Box::new(move |g| Ok(vec![g * slope_of_others(&inputs[0], &[], &axes)?.conj()?]))
    };
    with_rule(Reach::Whole, &[z], |inputs| by_halves(&inputs[0], axes), rule)
}

/// It keeps the exponents apart, so that a partial product neither overflows nor underflows.
fn by_halves(z: &Tensor, axes: &AxisList) -> Result<Tensor> {
    let shape = z.shape()?;
    let folded = axes.among(shape.len())?;
    let kept: Dims = (0..shape.len()).map(|axis| if folded.contains(&axis) { 1 } else { shape[axis] }).collect();
    let mut len = z.count_along(axes)?;
    let leading = z.moveaxis(&folded[..], Vec::from_iter(0..folded.len()))?;
    let mut factors = leading.reshaped(&[len, kept.iter().product()])?;
    let mut total = Tensor::zeros([], DType::F64, z.device())?;
    while len != 1 {
        let half = len.div_ceil(2).max(1);
        let Scaled { re, im, exponent, .. } = Scaled::of(&factors)?;
        let padded = pair([re, im])?.pad([(0, 2 * half - len), (0, 0)], 1)?;
        factors = padded.narrow(0, 0, half)? * padded.narrow(0, half, half)?;
        total += exponent.cast(DType::F64)?.sum(Keep(0))?;
        len = half;
    }
    factors.map_parts(|part| part.binary(MapOp::Ldexp, total.cast(part.dtype())?))?.reshaped(&kept)
}

/// `value`, which is untraced, with the derivatives of `factor` times the norm of `z` over `axes`. The norm of one part
/// alone has no second derivative where that part is 0.
pub fn with_slopes_of_norm(value: Tensor, z: &Tensor, axes: &AxisList, factor: f64) -> Result<Tensor> {
    let folded = Vec::from_iter([0].into_iter().chain(axes.among(z.ndim()?)?.iter().map(|axis| axis + 1)));
    let norm = Tensor::stack(z.reals(), 0)?.norm(folded)?.reshaped(value.shape()?)?;
    attach(&norm, value, |_, _| vjp(move |g| Ok(vec![Some(g * factor)])))
}
