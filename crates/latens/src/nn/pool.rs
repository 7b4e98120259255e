//! Pooling, one axis after another unless `small_pool.rs` takes it.

use latens_ir::layout::numel;
use latens_ir::{ReduceOp, ensure};

use super::sliding::{MAX_AXES, PerAxis, Setting, Sliding, has_channels_last, padded};
use super::small_pool::SmallPool;
use crate::grad::with_formula;
use crate::ops::iota;
use crate::record::{op, with_axis};
use crate::{DType, Keep, Result, Tensor};

/// Up to this many taps, the gradient of a maximum is quicker from a chain of choices than from a search of each window.
const MAX_CHAINED_TAPS: usize = 8;

/// The options of [`max_pool`] and [`avg_pool`], with PyTorch's meanings and defaults.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolOptions {
    stride: Option<Setting>,
    padding: Setting,
    dilation: Setting,
    ceil_mode: bool,
    count_include_pad: bool,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            stride: None,
            padding: Setting::of(0),
            dilation: Setting::of(1),
            ceil_mode: false,
            count_include_pad: true,
        }
    }
}

impl PoolOptions {
    /// The step from one window to the next. It is the kernel's length unless it is set.
    #[must_use]
    pub fn stride(self, stride: impl PerAxis) -> Self {
        Self { stride: Some(Setting::of(stride)), ..self }
    }

    /// How far the windows reach past both ends, up to half their span.
    #[must_use]
    pub fn padding(self, padding: impl PerAxis) -> Self {
        Self { padding: Setting::of(padding), ..self }
    }

    /// The step from one element of a window to the next, for [`max_pool`].
    #[must_use]
    pub fn dilation(self, dilation: impl PerAxis) -> Self {
        Self { dilation: Setting::of(dilation), ..self }
    }

    /// Whether a last window is kept that reaches past the padding, if it starts before that.
    #[must_use]
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether [`avg_pool`] counts the padding as zeros, which it does unless this is set.
    #[must_use]
    pub fn count_include_pad(self, count_include_pad: bool) -> Self {
        Self { count_include_pad, ..self }
    }
}

/// The largest element of each window over the last axes of `x`. `kernel` has a length for each of 1 to 3 axes.
///
/// A NaN wins. Of equal elements, the first gets the gradient.
///
/// ```
/// # use latens::nn::{self, PoolOptions};
/// # use latens::{Device, Tensor};
/// let x = Tensor::new([[1, 5, 2, 0], [3, 4, 7, 6]], &Device::auto()?)?;
/// assert_eq!(nn::max_pool(&x, [2, 2], &PoolOptions::default())?.to_vec::<i32>()?, [5, 7]);
/// # latens::Result::<()>::Ok(())
/// ```
#[track_caller]
pub fn max_pool(x: &Tensor, kernel: impl AsRef<[usize]>, options: &PoolOptions) -> Result<Tensor> {
    let (kernel, options) = (kernel.as_ref().to_vec(), options.clone());
    let dtype = x.dtype().computed();
    op("max_pool", [x], Ok(dtype), move |[x]| {
        let axes = Pooled::axes(x.shape()?, &kernel, &options)?;
        pool(x, dtype, axes, ReduceOp::Max.identity(dtype), |x, axes| {
            let rank = x.ndim()?;
            let has_channels_last = axes[0].axis + axes.len() < rank;
            if has_channels_last && let Some(small) = SmallPool::of(rank, axes.iter().map(|own| own.sliding).collect())
            {
                return small.largest(&x);
            }
            // Taking the last axis first makes the first of equal elements the first in row-major order.
            axes.iter().rev().try_fold(x, |x, own| own.largest(&x))
        })
    })
}

/// The mean of each window over the last axes of `x`. `kernel` has a length for each of 1 to 3 axes.
#[track_caller]
pub fn avg_pool(x: &Tensor, kernel: impl AsRef<[usize]>, options: &PoolOptions) -> Result<Tensor> {
    let (kernel, options) = (kernel.as_ref().to_vec(), options.clone());
    let dtype = x.dtype().or_float();
    op("avg_pool", [x], Ok(dtype), move |[x]| {
        let axes = Pooled::axes(x.shape()?, &kernel, &options)?;
        ensure!(axes.iter().all(|own| own.sliding.dilation == 1), InvalidArgument, "only max_pool takes a dilation");
        let average = |x: Tensor, own: &Pooled| {
            let mut pooled = own.mean(&x)?;
            let uncounted = if options.count_include_pad { 0 } else { own.padding };
            let counted = uncounted..own.len + 2 * own.padding - uncounted;
            if counted.start > 0 || counted.end < own.sliding.reach() {
                let shape = with_axis(&vec![1; pooled.ndim()?], own.axis, own.sliding.count);
                let starts = iota(&shape, &pooled)? * own.sliding.stride;
                let counts = (&starts + own.sliding.taps).minimum(counted.end)? - starts.maximum(counted.start)?;
                pooled *= (own.sliding.taps as f64 / counts.cast(DType::F64)?).cast(dtype.widened())?;
            }
            pooled.checked()
        };
        pool(x, dtype.widened(), axes, 0, |x, axes| axes.iter().rev().try_fold(x, average))?.cast(dtype)
    })
}

/// Pads `x` in `dtype` with the element whose bits are `filling`, and gives it to `body`. If its channels are last in
/// memory, they are its last axis there, and come after `axes`.
fn pool(
    x: &Tensor,
    dtype: DType,
    mut axes: Vec<Pooled>,
    filling: u64,
    body: impl FnOnce(Tensor, &[Pooled]) -> Result<Tensor>,
) -> Result<Tensor> {
    let mut widths = Pooled::widths(&axes);
    if !has_channels_last(x, axes.len())? {
        return body(padded(&x.cast(dtype)?, &widths, filling)?, &axes);
    }
    widths.push((0, 0));
    axes.iter_mut().for_each(|own| own.axis -= 1);
    let channels = axes[0].axis;
    body(padded(&x.moveaxis(channels, -1)?.cast(dtype)?, &widths, filling)?, &axes)?.moveaxis(-1, channels)
}

/// An axis that is pooled.
struct Pooled {
    axis: usize,
    len: usize,
    padding: usize,
    sliding: Sliding,
}

impl Pooled {
    fn axes(shape: &[usize], kernel: &[usize], options: &PoolOptions) -> Result<Vec<Pooled>> {
        let count = kernel.len();
        let fits = (1..=MAX_AXES.min(shape.len())).contains(&count) && numel(&shape[shape.len() - count..]) > 0;
        ensure!(
            fits,
            Shape,
            "a kernel of {kernel:?} needs as many last axes, 1 to 3, that are not empty, in {shape:?}"
        );
        let taps = Setting::of(kernel).along("kernel", count, 1)?;
        let stride = options.stride.as_ref().map_or(Ok(taps.clone()), |stride| stride.along("stride", count, 1))?;
        let padding = options.padding.along("padding", count, 0)?;
        let dilation = options.dilation.along("dilation", count, 1)?;
        let pooled = |at: usize| {
            let axis = shape.len() - count + at;
            let [len, padding, stride] = [shape[axis], padding[at], stride[at]];
            let overhang = if options.ceil_mode { stride - 1 } else { 0 };
            let mut sliding = Sliding::within(len + 2 * padding + overhang, taps[at], stride, dilation[at])?;
            let span = sliding.span();
            ensure!(padding <= span / 2, InvalidArgument, "a padding of {padding} is over half a window of {span}");
            if options.ceil_mode {
                sliding.count = sliding.count.min((len + padding).div_ceil(stride));
            }
            Ok(Pooled { axis, len, padding, sliding })
        };
        (0..count).map(pooled).collect()
    }

    /// The largest of each window of `x`, which has been padded.
    fn largest(&self, x: &Tensor) -> Result<Tensor> {
        let Pooled { axis, sliding, .. } = *self;
        if !x.is_traced() {
            return sliding.windows(x, axis)?.max(-1);
        }
        if sliding.taps <= MAX_CHAINED_TAPS {
            return (1..sliding.taps).try_fold(sliding.tap(x, axis, 0)?, |best, at| {
                let next = sliding.tap(x, axis, at)?;
                (next.gt(&best)? | next.isnan()?).select(next, best)
            });
        }
        let windows = sliding.windows(x, axis)?;
        // Adding -0 changes no number.
        iota(&[sliding.taps], x)?.eq(windows.untraced().argmax(Keep(-1))?)?.select(windows, -0.0)?.sum(-1)
    }

    /// The mean of each window of `x`, which has been padded.
    fn mean(&self, x: &Tensor) -> Result<Tensor> {
        let Pooled { axis, sliding, .. } = *self;
        // All of a window's taps have one cotangent, so none is stored for each.
        let spread = move |[g]: [&Tensor; 1]| {
            let shares = (g / sliding.taps).broadcast_to([&[sliding.taps], g.shape()?].concat())?;
            sliding.overlap_add(&shares, 0, axis + 1)
        };
        let reached = x.narrow(axis, 0, sliding.reach())?;
        with_formula(
            [&reached],
            |[x]| sliding.windows(x, axis)?.mean(-1),
            move |_, _, g| Ok([op("avg_pool", [g], Ok(g.dtype()), spread)?]),
        )
    }

    /// What the windows need before and after each axis.
    fn widths(axes: &[Pooled]) -> Vec<(usize, usize)> {
        axes.iter().map(|own| (own.padding, own.sliding.reach().saturating_sub(own.padding + own.len))).collect()
    }
}
