//! The mean, and the deviations from it.

use latens_ir::{MapOp, Number, ReduceOp, ensure};

use super::map::map_in;
use super::reduce::{fold, wide_float};
use crate::args::{Argument, AxisList};
use crate::grad::{Cotangent, Vjp, attach, keeping, vjp, with_rule};
use crate::record::{call, op};
use crate::{Axes, DType, Result, Tensor, complex};

/// Statistics. Integers and bools give `F32`, and an empty axis gives NaN. No step on the way overflows or underflows.
impl Tensor {
    /// The mean.
    #[track_caller]
    pub fn mean(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        let dtype = self.dtype().or_float();
        op("mean", [self], Ok(dtype), move |[x]| x.map_parts(|part| mean(part, &axes))?.cast(dtype))
    }

    /// The variance, dividing by the number of elements.
    #[track_caller]
    pub fn var(&self, axes: impl Axes) -> Result<Tensor> {
        call("var", || self.var_with(axes, 0.0))
    }

    /// The variance, dividing by the number of elements less `correction`: 1 for a sample's.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let x = Tensor::new([1.0, 3.0], &device)?;
    /// assert_eq!((x.var(..)?.item::<f64>()?, x.var_with(.., 1.0)?.item::<f64>()?), (1.0, 2.0));
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn var_with(&self, axes: impl Axes, correction: f64) -> Result<Tensor> {
        self.dispersion("var_with", axes.list(), correction, Moments::variance, MapOp::Add)
    }

    /// The standard deviation, dividing by the number of elements.
    #[track_caller]
    pub fn std(&self, axes: impl Axes) -> Result<Tensor> {
        call("std", || self.std_with(axes, 0.0))
    }

    /// The root of [`var_with`](Self::var_with).
    #[track_caller]
    pub fn std_with(&self, axes: impl Axes, correction: f64) -> Result<Tensor> {
        self.dispersion("std_with", axes.list(), correction, Moments::standard_deviation, MapOp::Hypot)
    }

    /// `(x - mean) / sqrt(var + epsilon)` over `axes`. A scale and a shift after it fuse with it.
    #[track_caller]
    pub fn layer_norm(&self, axes: impl Axes, epsilon: f64) -> Result<Tensor> {
        let axes = axes.list();
        call("layer_norm", || {
            ensure!(epsilon >= 0.0, InvalidArgument, "epsilon is {epsilon}, but must be 0 or more");
            let dtype = self.dtype().or_float();
            op("layer_norm", [self], Ok(dtype), move |[x]| {
                let x = x.cast(wide_float(x.dtype()))?;
                Moments::of(&x, &axes, epsilon)?.normalised(&x)?.cast(dtype)
            })
        })
    }

    /// [`layer_norm`](Self::layer_norm) of a wide float tensor, and from the same two passes its mean and its sample
    /// variance, through which no gradient flows.
    pub(crate) fn layer_norm_with_moments(&self, axes: &AxisList, epsilon: f64) -> Result<[Tensor; 3]> {
        ensure!(epsilon >= 0.0, InvalidArgument, "epsilon is {epsilon}, but must be 0 or more");
        let moments = Moments::of(self, axes, epsilon)?;
        let mean = (&moments.mean_offset - &moments.minus_centre) / &moments.scale;
        let variance = moments.variance(self.untraced(), moments.count as f64 - 1.0)?;
        Ok([moments.normalised(self)?, mean.without_folded(axes)?, variance.without_folded(axes)?])
    }

    /// `measure` is given the degrees of freedom. `join` gives that of complex numbers from those of their parts.
    #[track_caller]
    fn dispersion(
        &self,
        name: &'static str,
        axes: AxisList,
        correction: f64,
        measure: fn(&Moments, &Tensor, f64) -> Result<Tensor>,
        join: MapOp,
    ) -> Result<Tensor> {
        let dtype = self.dtype().or_float().part();
        op(name, [self], Ok(dtype), move |[x]| {
            ensure!(correction >= 0.0, InvalidArgument, "the correction is {correction}, but must be 0 or more");
            let freedom = (x.count_along(&axes)? as f64 - correction).max(0.0);
            let of_real = |x: &Tensor| {
                let x = x.cast(wide_float(x.dtype()))?;
                measure(&Moments::of(&x, &axes, 0.0)?, &x, freedom)?.cast(dtype)?.without_folded(&axes)
            };
            match x.parts() {
                None => of_real(x),
                Some([re, im]) if join == MapOp::Hypot && (re.is_traced() || im.is_traced()) => {
                    let value = of_real(re.untraced())?.hypot(of_real(im.untraced())?)?;
                    let deviations = x - x.mean(axes.keeping(true))?;
                    complex::with_slopes_of_norm(value, &deviations, &axes, freedom.sqrt().recip())
                }
                Some([re, im]) => of_real(re)?.binary(join, of_real(im)?),
            }
        })
    }
}

/// The mean, as a [`wide_float`].
fn mean(x: &Tensor, axes: &AxisList) -> Result<Tensor> {
    let wide = wide_float(x.dtype());
    let count = x.count_along(axes)?;
    let sum = fold(ReduceOp::Sum, wide, &[x], axes)?;
    if !matches!(x.dtype(), DType::BF16 | DType::F32 | DType::F64) {
        // No sum of these can overflow.
        return Ok(sum / count);
    }
    let shrink = Argument::Scalar(Number::Float(MapOp::MEAN_SHRINK));
    let shrunk = map_in(wide, MapOp::Mul, &[Argument::Tensor(x.untraced()), shrink])?;
    sum.ternary(MapOp::Mean, fold(ReduceOp::Sum, wide, &[&shrunk], axes)?, count)
}

/// What two passes over a wide float tensor tell of each of its rows. The first finds a centre and a scale. The second
/// sums the offsets from that centre and their squares, which corrects the centre's rounding. Nothing here is traced,
/// and the folded axes are kept.
#[derive(Clone)]
struct Moments {
    axes: AxisList,
    count: usize,
    /// The root of the epsilon that is added to the variance.
    floor: f64,
    /// A power of two. The rest is of the elements times this.
    scale: Tensor,
    minus_centre: Tensor,
    /// The mean less the centre.
    mean_offset: Tensor,
    /// The sum of the squared deviations from the mean.
    squares: Tensor,
}

impl Moments {
    fn of(x: &Tensor, axes: &AxisList, epsilon: f64) -> Result<Moments> {
        let x = x.untraced();
        let axes = axes.keeping(true);
        let count = x.count_along(&axes)?;
        let floor = Number::Float(epsilon.sqrt()).rounded(x.dtype());
        let sum = |operand: &Tensor| fold(ReduceOp::Sum, x.dtype(), &[operand], &axes);

        let scale = x.abs()?.peak(&axes)?.binary(MapOp::RangeScale, floor)?;
        // A power of two keeps the sum from overflowing, and leaves an exact mean exact.
        let shrink = 0.5 / count.next_power_of_two() as f64;
        let minus_centre = sum(&(x * shrink))? * &scale / (-(count as f64) * shrink);

        let offsets = x.ternary(MapOp::MulAdd, &scale, &minus_centre)?;
        let offset_sum = sum(&offsets)?;
        let offset_squares = fold(ReduceOp::Dot, x.dtype(), &[&offsets, &offsets], &axes)?;
        let squares = offset_sum.ternary(MapOp::SquaredDeviations, offset_squares, count)?;
        Ok(Moments { axes, count, floor, scale, minus_centre, mean_offset: offset_sum / count, squares })
    }

    /// The scaled deviations from the mean.
    fn deviations(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.untraced().ternary(MapOp::MulAdd, &self.scale, &self.minus_centre)? - &self.mean_offset)
    }

    fn variance(&self, x: &Tensor, freedom: f64) -> Result<Tensor> {
        let variance = &self.squares / freedom / &self.scale / &self.scale;
        attach(x, variance, |x, _| {
            let x = x.clone();
            let moments = self.clone();
            vjp(move |g| Ok(vec![Some(moments.traced_deviations(&x)? * (g * (2.0 / freedom)) / &moments.scale)]))
        })
    }

    fn traced_deviations(&self, x: &Tensor) -> Result<Tensor> {
        attach(x, self.deviations(x)?, |_, _| {
            let Moments { axes, count, scale, .. } = self.clone();
            vjp(move |g| Ok(vec![Some((g - g.sum(&axes)? / count) * &scale)]))
        })
    }

    /// Its gradient is taken as 0 where the elements are all equal.
    fn standard_deviation(&self, x: &Tensor, freedom: f64) -> Result<Tensor> {
        let deviation = (&self.squares / freedom).sqrt()? / &self.scale;
        attach(x, deviation, |x, _| {
            let x = x.clone();
            let moments = self.clone();
            vjp(move |g| {
                let cotangent = moments.normalised(&x)? * (g / (moments.count as f64 * freedom).sqrt());
                Ok(vec![Some(moments.squares.eq(0)?.select(0, cotangent)?)])
            })
        })
    }

    fn normalised(&self, x: &Tensor) -> Result<Tensor> {
        let floor = &self.scale * self.floor;
        // The floor's square may underflow.
        let spread = floor.ternary(MapOp::MulAdd, &floor, &self.squares / self.count)?.sqrt()?.maximum(&floor)?;
        let inverse = 1.0 / spread;
        let normalised = self.deviations(x)? * &inverse;
        if !x.is_traced() {
            return Ok(normalised);
        }
        // The rule needs only these two. The second is a result too, so that the rule has a gradient of its own.
        let results = [normalised, &inverse * &self.scale];
        let rule = |_: &[&Tensor], results: &[Tensor]| -> Vjp {
            let statistics = [&self.scale, &self.minus_centre, &self.mean_offset, &inverse];
            let [y, inverse] = [&results[0], &results[1]].map(Tensor::clone);
            let axes = self.axes.clone();
            let count = self.count;
            let rule: Vjp = Box::new(move |grads| {
                let mean = |terms: &Tensor| terms.sum(&axes).map(|sum| sum / count);
                let through_y = grads[0].as_ref().map(|g| Result::<_>::Ok(g - mean(g)? - &y * mean(&(g * &y))?));
                let through_inverse = grads[1].as_ref().map(|g| &y * (g * &inverse / -(count as f64)));
                let total = through_y.transpose()?.into_iter().chain(through_inverse).reduce(|sum, term| sum + term);
                Ok([total.map(|total| Cotangent::Dense(total * &inverse))].into_iter().collect())
            });
            keeping(statistics, rule)
        };
        Ok(with_rule(&[x], &|_| Ok(results.to_vec()), &rule)?.swap_remove(0))
    }
}
