//! The derivatives of running sums and products.
//!
//! A product's cotangent divides by its elements. The slope of such a quotient would cancel huge terms at a tiny
//! element, so all further derivatives only multiply and add.

use latens_ir::MapOp;

use super::own_rule::{vjp, with_rule};
use crate::record::op;
use crate::{DType, Keep, Result, Tensor};

/// Twice this exponent takes the least positive `f64` to 1.
const HALF_SHIFT: i32 = 537;
/// A sum of `f64`s that is smaller may have terms that have lost bits. It is 2^-900, roughly.
const SMALL_SUM: f64 = 1e-270;

pub fn sums_from_the_end(x: &Tensor, axis: usize) -> Result<Tensor> {
    x.flip(axis)?.cumsum(axis)?.flip(axis)
}

/// The cotangent of `x`, for a gradient `g` of its running products.
pub fn running_product(g: &Tensor, x: &Tensor, axis: usize) -> Result<Tensor> {
    let varies = x.is_traced();
    let rule = |inputs: &[&Tensor], _: &[Tensor]| {
        let [g, x] = [inputs[0], inputs[1]].map(Tensor::clone);
        vjp(move |dx| {
            let of_g = Factors::of(&x, axis)?.slopes(dx)?;
            Ok(vec![Some(of_g), varies.then(|| curvature(&g, dx, &x, axis)).transpose()?])
        })
    };
    Ok(with_rule(&[g, x], &|inputs| Ok(vec![cotangent(inputs[0], inputs[1], axis)?]), &rule)?.swap_remove(0))
}

/// An element's is the sum of the later products, each times its gradient, divided by the element. The first zero's comes
/// from products that leave it out.
fn cotangent(g: &Tensor, x: &Tensor, axis: usize) -> Result<Tensor> {
    let is_zero = x.eq(0)?;
    let zeros_so_far = is_zero.cumsum(axis)?;
    let is_first_zero = &is_zero & zeros_so_far.eq(1)?;
    let without_it = is_first_zero.select(1, x)?.cast(DType::F64)?.cumprod(axis)?;
    let at_first_zero = zeros_so_far.gt(0)?.select(weighted(g, &without_it)?, 0)?.sum(Keep(axis))?.cast(x.dtype())?;
    is_first_zero.select(at_first_zero, divided_sums(g, x, &is_zero.select(1, x)?, axis)?)
}

/// A product that has overflowed adds nothing where its gradient is 0.
fn weighted(g: &Tensor, products: &Tensor) -> Result<Tensor> {
    Ok(g * (g.eq(0)? & products.isinf()?).select(0, products)?)
}

/// A sum may be out of range though its quotient is not, so the sums need twice the range of the elements.
fn divided_sums(g: &Tensor, x: &Tensor, divisors: &Tensor, axis: usize) -> Result<Tensor> {
    let sums = sums_from_the_end(&weighted(g, &x.cast(DType::F64)?.cumprod(axis)?)?, axis)?;
    let quotients = (&sums / divisors).cast(x.dtype())?;
    if x.dtype() != DType::F64 {
        return Ok(quotients);
    }
    // The same quotients, from products that start at 2 to twice the `shift`.
    let shifted = |shift: i32| {
        let products = padded(x, axis, (2, 0), 2_f64.powi(shift))?.cumprod(axis)?.narrow(axis, 2, x.shape()?[axis])?;
        let sums = sums_from_the_end(&weighted(g, &products)?, axis)?;
        (sums / divisors.unary(MapOp::Significand)?).binary(MapOp::Ldexp, -divisors.unary(MapOp::Exponent)? - 2 * shift)
    };
    let from_enlarged = shifted(HALF_SHIFT)?;
    let is_small = sums.abs()?.lt(SMALL_SUM)? & from_enlarged.isfinite()?;
    is_small.select(from_enlarged, sums.isfinite()?.select(quotients, shifted(-HALF_SHIFT)?)?)
}

/// The slope along `dx` of the cotangent of `x` for `g`. That cotangent is the product of the earlier elements, times a
/// weighted sum of products of the later ones.
fn curvature(g: &Tensor, dx: &Tensor, x: &Tensor, axis: usize) -> Result<Tensor> {
    let factors = Factors::of(x, axis)?;
    let later = factors.backwards(&g.cast(DType::F64)?)?;
    let later_slopes = factors.backwards(&factors.next(&weighted(dx, &later)?)?)?;
    let earlier_slopes = factors.delayed(&factors.slopes(dx)?, 1, 0.0)?;
    Ok(weighted(&earlier_slopes, &later)? + weighted(&later_slopes, &factors.earlier_products()?)?)
}

/// The elements of a running product, in `F64`.
struct Factors {
    x: Tensor,
    axis: usize,
    len: usize,
}

impl Factors {
    fn of(x: &Tensor, axis: usize) -> Result<Factors> {
        Ok(Factors { x: x.cast(DType::F64)?, axis, len: x.shape()?[axis] })
    }

    fn earlier_products(&self) -> Result<Tensor> {
        self.delayed(&self.x.cumprod(self.axis)?, 1, 1.0)
    }

    /// Those of the running products along `dx`.
    fn slopes(&self, dx: &Tensor) -> Result<Tensor> {
        self.recurrence(self.x.clone(), weighted(dx, &self.earlier_products()?)?)
    }

    /// Each sum is its term, plus the next element times the next sum.
    fn backwards(&self, terms: &Tensor) -> Result<Tensor> {
        self.recurrence(self.next(&self.x)?.flip(self.axis)?, terms.flip(self.axis)?)?.flip(self.axis)
    }

    /// Each sum is its term, plus its factor times the sum before it. A round doubles the terms that each sum has.
    fn recurrence(&self, mut factors: Tensor, terms: Tensor) -> Result<Tensor> {
        let mut sums = terms;
        for covered in (0..self.len.next_power_of_two().ilog2()).map(|round| 1 << round) {
            sums += weighted(&self.delayed(&sums, covered, 0.0)?, &factors)?;
            factors = weighted(&self.delayed(&factors, covered, 0.0)?, &factors)?;
        }
        Ok(sums)
    }

    /// For each place, the element that is `by` places earlier, or else `first`.
    fn delayed(&self, x: &Tensor, by: usize, first: f64) -> Result<Tensor> {
        padded(x, self.axis, (by, 0), first)?.narrow(self.axis, 0, self.len)
    }

    fn next(&self, x: &Tensor) -> Result<Tensor> {
        padded(x, self.axis, (0, 1), 0.0)?.narrow(self.axis, 1, self.len)
    }
}

fn padded(x: &Tensor, axis: usize, widths: (usize, usize), value: f64) -> Result<Tensor> {
    op("grad", [x], Ok(x.dtype()), move |[x]| {
        x.pad(Vec::from_iter((0..x.ndim()?).map(|at| if at == axis { widths } else { (0, 0) })), value)
    })
}
