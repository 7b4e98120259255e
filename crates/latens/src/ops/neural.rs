//! Activations, `rms_norm`, and `softmax` with its logarithms.
//! 16-bit floats are worked in `F32` and rounded once.

use latens_ir::{MapOp, Number, ReduceOp, ensure};

use super::map::map;
use super::{float_limits, fold, gather, iota};
use crate::args::{Argument, AxisList};
use crate::grad::{Vjp, attach, keeping, vjp, with_elementwise_formula};
use crate::record::{call, op};
use crate::{Axes, Result, Tensor};

/// Activations and normalisations. Those that need floats turn other dtypes into `F32`.
impl Tensor {
    /// `max(x, 0)`.
    #[track_caller]
    pub fn relu(&self) -> Result<Tensor> {
        call("relu", || match self.is_traced() {
            // The gradient at 0 is 0, where that of a maximum is a half.
            true => self.le(0)?.select(self.detach()?.maximum(false)?, self),
            false => self.maximum(false),
        })
    }

    /// `1 / (1 + exp(-x))`.
    #[track_caller]
    pub fn sigmoid(&self) -> Result<Tensor> {
        map("sigmoid", MapOp::Sigmoid, [Argument::Tensor(self)])
    }

    /// `x` times the standard normal distribution function of `x`.
    #[track_caller]
    pub fn gelu(&self) -> Result<Tensor> {
        map("gelu", MapOp::Gelu, [Argument::Tensor(self)])
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(&self) -> Result<Tensor> {
        self.in_wide_float("silu", |x| {
            let [_, _, largest] = float_limits(x.dtype());
            let value = |[x]: [&Tensor; 1]| {
                // The exponential has two factors, since it underflows before its product with x does.
                let root = (x.abs()? * -0.5).exp()?;
                Ok(x.lt(0)?.select(x.maximum(-largest)? * &root * &root, x)? / (root.square()? + 1))
            };
            with_elementwise_formula([x], value, move |[x], y, g| {
                Ok([(x.sigmoid()? + y.minimum(largest)? * (-x).sigmoid()?) * g])
            })
        })
    }

    /// `log(1 + exp(x))`, without overflow on the way.
    #[track_caller]
    pub fn softplus(&self) -> Result<Tensor> {
        self.in_wide_float("softplus", |x| {
            with_elementwise_formula([x], |[x]| x.logaddexp(0), |[x], _, g| Ok([x.sigmoid()? * g]))
        })
    }

    /// `x / sqrt(mean(x²) + epsilon)` over `axes`, without overflow on the way. A scale after it fuses with it.
    #[track_caller]
    pub fn rms_norm(&self, axes: impl Axes, epsilon: f64) -> Result<Tensor> {
        let axes = axes.list().keeping(true);
        call("rms_norm", || {
            ensure!(epsilon >= 0.0, InvalidArgument, "epsilon is {epsilon}, but must be 0 or more");
            self.in_wide_float("rms_norm", move |x| {
                let floor = Number::Float(epsilon.sqrt()).rounded(x.dtype());
                // A power of two, which cancels. So it needs no gradient.
                let scale = x.untraced().abs()?.peak(&axes)?.binary(MapOp::RangeScale, floor)?;
                let scaled = x * &scale;
                let mean_square = fold(ReduceOp::Dot, x.dtype(), &[&scaled, &scaled], &axes)? / x.count_along(&axes)?;
                let floor = scale * floor;
                let spread = floor.ternary(MapOp::MulAdd, &floor, mean_square)?.sqrt()?;
                // The floor's square may underflow. At a tie, `maximum` would halve the slope.
                Ok(scaled / spread.lt(&floor)?.select(floor, spread)?)
            })
        })
    }

    /// `exp(x)`, scaled to sum to 1 over `axes`.
    #[track_caller]
    pub fn softmax(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list().keeping(true);
        self.in_wide_float("softmax", move |x| {
            let peak = x.untraced().peak(&axes)?;
            let grown = x.untraced().binary(MapOp::ExpDiff, &peak)?;
            let inverse = 1.0 / grown.sum(&axes)?;
            attach(x, grown * &inverse, |_, shares| keeping([&peak, &inverse], softmax_rule(shares, &axes)))
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), without underflow on the way.
    #[track_caller]
    pub fn log_softmax(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list().keeping(true);
        self.in_wide_float("log_softmax", move |x| {
            let sum = ExponentialSum::of(x, x.untraced().peak(&axes)?, &axes)?;
            let logs = x.untraced() - &sum.peak - sum.excess.log1p()?;
            attach(x, logs, |x, _| {
                let x = x.clone();
                let sum = sum.clone();
                vjp(move |g| {
                    let shares = sum.shares(&x)?;
                    let others = g.sum(&sum.axes)? - g;
                    Ok(vec![Some(g * sum.complements(&shares)? - shares * others)])
                })
            })
        })
    }

    /// `log(sum(exp(x)))` over `axes`, without overflow on the way.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        self.in_wide_float("logsumexp", move |x| {
            let kept = axes.keeping(true);
            let peak = x.untraced().peak(&kept)?;
            let is_finite = peak.isfinite()?;
            let sum = ExponentialSum::of(x, is_finite.select(&peak, 0)?, &kept)?;
            let logs = is_finite.select(&peak + sum.excess.log1p()?, &peak)?;
            let traced = attach(x, logs, |x, _| {
                let x = x.clone();
                let sum = sum.clone();
                vjp(move |g| Ok(vec![Some(g * sum.shares(&x)?)]))
            });
            traced?.without_folded(&axes)
        })
    }

    /// Minus the [`log_softmax`](Self::log_softmax) of each last axis at its label, in the widened dtype. A row whose
    /// label is negative gives 0. The `I64` labels have a last axis of 1, as does the result.
    pub(crate) fn label_losses(&self, labels: &Tensor) -> Result<Tensor> {
        let last = self.ndim()? - 1;
        let axes = crate::args::list_of(last).keeping(true);
        let x = self.cast(self.dtype().or_float().widened())?;
        let sum = ExponentialSum::of(&x, x.untraced().peak(&axes)?, &axes)?;
        let is_ignored = labels.lt(0)?;
        let own = gather(self.untraced(), labels, last, None)?.cast(x.dtype())?;
        attach(&x, is_ignored.select(0, &sum.peak - own + sum.excess.log1p()?)?, |x, _| {
            let [x, labels, is_ignored] = [x, labels, &is_ignored].map(Tensor::clone);
            let sum = sum.clone();
            vjp(move |g| {
                let shares = sum.shares(&x)?;
                let is_own = iota(&x.shape()?[last..], &x)?.eq(&labels)?;
                Ok(vec![Some(is_ignored.select(0, is_own.select(-sum.complements(&shares)?, shares)? * g)?)])
            })
        })
    }

    #[track_caller]
    fn in_wide_float(
        &self,
        name: &'static str,
        body: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let dtype = self.dtype().or_float();
        op(name, [self], Ok(dtype), move |[x]| body(&x.cast(dtype.widened())?)?.cast(dtype))
    }
}

/// The sum of exp(x - peak) over each row. It is kept less 1, for beside the peak's 1 the others may all round away.
/// Nothing here is traced, and the folded axes are kept.
#[derive(Clone)]
struct ExponentialSum {
    axes: AxisList,
    peak: Tensor,
    excess: Tensor,
    /// One over the sum, or 0 if that is 0. Only a gradient needs it.
    inverse: Option<Tensor>,
}

impl ExponentialSum {
    fn of(x: &Tensor, peak: Tensor, axes: &AxisList) -> Result<ExponentialSum> {
        let grown = x.untraced().binary(MapOp::ExpDiff, &peak)?;
        let ones = grown.floor()?;
        let excess = (grown - &ones).sum(axes)? + (ones.sum(axes)? - 1);
        // Recorded here, it joins the kernel of the sums.
        let inverse = x.is_traced().then(|| excess.eq(-1)?.select(0, 1.0 / (&excess + 1))).transpose()?;
        Ok(ExponentialSum { axes: axes.clone(), peak, excess, inverse })
    }

    fn inverse(&self) -> &Tensor {
        self.inverse.as_ref().expect("the sum was of a traced tensor")
    }

    /// The softmax of `x`, but zeros in a row whose sum is 0.
    fn shares(&self, x: &Tensor) -> Result<Tensor> {
        let shares = x.untraced().binary(MapOp::ExpDiff, &self.peak)? * self.inverse();
        attach(x, shares, |_, shares| softmax_rule(shares, &self.axes))
    }

    /// One less each of the `shares`. Only the peak's can be so near to 1 that this would cancel.
    fn complements(&self, shares: &Tensor) -> Result<Tensor> {
        let plain = shares.untraced();
        let complements = plain.gt(0.5)?.select(plain * &self.excess, 1 - plain)?;
        attach(shares, complements, |_, _| vjp(|g| Ok(vec![Some(-g)])))
    }
}

fn softmax_rule(shares: &Tensor, axes: &AxisList) -> Vjp {
    let shares = shares.clone();
    let axes = axes.clone();
    vjp(move |g| {
        let centred = |g: &Tensor| Result::<_>::Ok(g - (g * &shares).sum(&axes)?);
        // Where one share is nearly 1, the first pass leaves its element only rounding, which the second corrects.
        Ok(vec![Some(centred(&centred(g)?)? * &shares)])
    })
}
