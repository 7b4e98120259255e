//! Activations and normalisations. 16-bit floats are worked in `F32` and rounded once.

use std::f64::consts::FRAC_1_SQRT_2;

use latens_ir::ensure;

use crate::args::AxisList;
use crate::grad::with_formula;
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
        self.in_wide_float("sigmoid", |x| {
            // The gradient of the formula would be 0 times infinity far to the left.
            with_formula([x], |[x]| Ok(1.0 / (1.0 + (-x).exp()?)), |_, y, g| Ok([g * y * (1.0 - y)]))
        })
    }

    /// `x` times the standard normal distribution function of `x`.
    #[track_caller]
    pub fn gelu(&self) -> Result<Tensor> {
        self.in_wide_float("gelu", |x| Ok(0.5 * x * (1.0 + (x * FRAC_1_SQRT_2).erf()?)))
    }

    /// `exp(x)`, scaled to sum to 1 over `axes`.
    #[track_caller]
    pub fn softmax(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list().keeping(true);
        self.in_wide_float("softmax", move |x| {
            let grown = (x - x.peak(&axes)?).exp()?;
            Ok(&grown / grown.sum(&axes)?)
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), without underflow on the way.
    #[track_caller]
    pub fn log_softmax(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list().keeping(true);
        self.in_wide_float("log_softmax", move |x| {
            let shifted = x - x.peak(&axes)?;
            Ok(&shifted - shifted.exp()?.sum(&axes)?.log()?)
        })
    }

    /// `log(sum(exp(x)))` over `axes`, without overflow on the way.
    #[track_caller]
    pub fn logsumexp(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        self.in_wide_float("logsumexp", move |x| {
            let peak = x.peak(&axes.keeping(true))?;
            let shift = peak.isfinite()?.select(&peak, 0)?;
            let log = (x - &shift).exp()?.sum(&axes)?.log()?;
            Ok(&log + shift.reshaped(log.shape()?)?)
        })
    }

    /// `(x - mean) / sqrt(var + epsilon)` over `axes`. A scale and a shift after it fuse with it.
    #[track_caller]
    pub fn layer_norm(&self, axes: impl Axes, epsilon: f64) -> Result<Tensor> {
        let axes = axes.list().keeping(true);
        call("layer_norm", || {
            ensure!(epsilon >= 0.0, InvalidArgument, "epsilon is {epsilon}, but must be 0 or more");
            self.in_wide_float("layer_norm", move |x| {
                let centred = x - x.mean(&axes)?;
                Ok(&centred * (centred.square()?.mean(&axes)? + epsilon).sqrt()?.reciprocal()?)
            })
        })
    }

    /// The largest element over `axes`, or 0 if they are empty. It cancels out, so it needs no gradient.
    fn peak(&self, axes: &AxisList) -> Result<Tensor> {
        if self.count_along(axes)? == 0 { self.detach()?.sum(axes) } else { self.detach()?.max(axes) }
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
