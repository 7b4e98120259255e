//! The derivatives of a product, real or complex, at every order.
//!
//! They never divide, so zeros and tiny elements are no corners. Every number has its exponent apart, so a derivative
//! that is in range is right even where the product is not.

use latens_ir::MapOp;

use super::support::Reach;
use crate::args::AxisList;
use crate::complex::{self, Pullback};
use crate::record::op_many;
use crate::{DType, Result, Tensor};

/// The exponent of zero. It is below that of any product, so a sum never scales to it.
const OF_ZERO: f64 = -1e30;

/// For each element of `x`, the product of the others along `axes`, differentiated along each of the `directions`.
pub fn slope_of_others(x: &Tensor, directions: &[Tensor], axes: &AxisList) -> Result<Tensor> {
    let inputs = Vec::from_iter([x].into_iter().chain(directions));
    let varies = Vec::from_iter(inputs.iter().map(|input| input.reals().iter().any(Tensor::is_traced)));
    let forward = |inputs: &[Tensor]| {
        let axes = axes.clone();
        let body = move |inputs: &[Tensor]| Ok([value(&inputs[0], &inputs[1..], &axes)?]);
        op_many("grad", &Vec::from_iter(inputs), Ok([x.dtype()]), body).map(|[slope]| slope)
    };
    // The derivatives are symmetric, so the gradient is one more direction, or takes the place of one.
    let rule = |inputs: Vec<Tensor>, _| -> Pullback {
        let (axes, varies) = (axes.clone(), varies.clone());
        Box::new(move |g| {
            let cotangent = |at: usize| {
                if !varies[at] {
                    return inputs[at].zeros_like();
                }
                let kept = (1..inputs.len()).filter(|&other| other != at).map(|other| inputs[other].clone());
                slope_of_others(&inputs[0], &Vec::from_iter(kept.chain([g.conj()?])), &axes)?.conj()
            };
            (0..inputs.len()).map(cotangent).collect()
        })
    };
    complex::with_rule(Reach::Whole, &inputs, forward, rule)
}

fn value(x: &Tensor, directions: &[Tensor], axes: &AxisList) -> Result<Tensor> {
    let (folded, len) = (axes.among(x.ndim()?)?, x.count_along(axes)?);
    if len <= directions.len() {
        return x.zeros_like();
    }
    let leading = Vec::from_iter(0..folded.len());
    let in_front = |x: &Tensor| x.moveaxis(&folded[..], &leading[..]);
    let (shape, whole) = ([len, x.size()? / len], len.next_power_of_two());
    let rows = |own: &Tensor, filler: f64| {
        let rows = in_front(&own.cast(x.dtype().promote(DType::F64))?)?.reshape(shape)?;
        Scaled::new(&rows.pad([(0, whole - len), (0, 0)], filler)?, 0.0).map(Some)
    };
    let mut elements = vec![None; 1 << directions.len()];
    elements[0] = rows(x, 1.0)?;
    for (at, direction) in directions.iter().enumerate() {
        elements[1 << at] = rows(direction, 0.0)?;
    }
    let Some(slope) = Jet(elements).others(whole)?.0.pop().flatten() else { return x.zeros_like() };
    let slope = ldexp(&slope.factor, &slope.exponent)?.narrow(0, 0, len)?.cast(x.dtype())?;
    slope.reshape(in_front(x)?.shape()?)?.moveaxis(&leading[..], &folded[..])
}

/// Rows of numbers with their mixed derivatives. The bits of an index pick the directions, and `None` stands for zeros.
struct Jet(Vec<Option<Scaled>>);

impl Jet {
    /// For each of its `len` rows, a power of two, the product of the others.
    fn others(&self, len: usize) -> Result<Jet> {
        if len == 1 {
            let own = self.0[0].as_ref().expect("it has its numbers");
            let mut one = vec![None; self.0.len()];
            one[0] = Some(Scaled::new(&own.factor.ones_like()?, 0.0)?);
            return Ok(Jet(one));
        }
        let half = len / 2;
        let [first, second] = [self.each(|x| x.narrow(0, 0, half))?, self.each(|x| x.narrow(0, half, half))?];
        let outside = first.times(&second)?.others(half)?;
        let swapped = self.each(|x| x.roll(half, 0))?;
        outside.each(|x| Tensor::concat([x, x], 0))?.times(&swapped)
    }

    /// By Leibniz's rule.
    fn times(&self, other: &Jet) -> Result<Jet> {
        let derivative = |directions: usize| {
            let shares = (0..=directions).filter(|own| own & !directions == 0);
            let pairs = shares.filter_map(|own| self.0[own].as_ref().zip(other.0[directions ^ own].as_ref()));
            pairs.map(|(a, b)| a.times(b)).reduce(|sum, term| sum?.plus(&term?)).transpose()
        };
        (0..self.0.len()).map(derivative).collect::<Result<_>>().map(Jet)
    }

    fn each(&self, rearrange: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Jet> {
        let moved = |own: &Scaled| Ok(Scaled { factor: rearrange(&own.factor)?, exponent: rearrange(&own.exponent)? });
        self.0.iter().map(|own| own.as_ref().map(moved).transpose()).collect::<Result<_>>().map(Jet)
    }
}

/// A factor near 1 in size, times a power of two.
#[derive(Clone)]
struct Scaled {
    factor: Tensor,
    exponent: Tensor,
}

impl Scaled {
    fn new(factor: &Tensor, exponent: impl crate::Operand) -> Result<Scaled> {
        let size = factor.parts().map_or_else(|| factor.abs(), |[re, im]| re.abs()?.maximum(im.abs()?))?;
        let own = size.unary(MapOp::Exponent)?;
        Ok(Scaled { factor: ldexp(factor, &-&own)?, exponent: size.eq(0)?.select(OF_ZERO, own + exponent)? })
    }

    fn times(&self, other: &Scaled) -> Result<Scaled> {
        Scaled::new(&(&self.factor * &other.factor), &self.exponent + &other.exponent)
    }

    fn plus(&self, other: &Scaled) -> Result<Scaled> {
        let top = self.exponent.maximum(&other.exponent)?;
        let aligned = |own: &Scaled| ldexp(&own.factor, &(&own.exponent - &top));
        Scaled::new(&(aligned(self)? + aligned(other)?), &top)
    }
}

fn ldexp(x: &Tensor, exponent: &Tensor) -> Result<Tensor> {
    x.map_parts(|part| part.binary(MapOp::Ldexp, exponent))
}
