//! Resampling, one axis after another. Positions are fractions of integers, so none is rounded to the wrong sample.

use latens_ir::layout::check_shape;
use latens_ir::{Dims, ensure};

use super::sliding::{MAX_AXES, has_channels_last};
use crate::ops::{gather, iota};
use crate::record::{op, with_axis};
use crate::{Result, Tensor};

/// The slope that PyTorch's and OpenCV's cubic kernel has at a distance of 1.
const CUBIC_SLOPE: f64 = -0.75;
/// The product of an axis's two lengths must leave room in an `I64`.
const MAX_PRODUCT: usize = 1 << 60;

/// How [`interpolate`] makes an element from its neighbours. Each is PyTorch's mode of that name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// The element in which the new one starts.
    #[default]
    Nearest,
    /// The element in which the new one has its centre.
    NearestExact,
    /// Linear, bilinear or trilinear.
    Linear,
    /// Cubic convolution over four neighbours along each axis.
    Cubic,
    /// The mean of the elements that the new one touches, which is adaptive average pooling.
    Area,
}

/// The options of [`interpolate`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InterpolateOptions {
    mode: Interpolation,
    align_corners: bool,
}

impl InterpolateOptions {
    /// It is [`Nearest`](Interpolation::Nearest) unless it is set.
    #[must_use]
    pub fn mode(self, mode: Interpolation) -> Self {
        Self { mode, ..self }
    }

    /// Whether the centres of the first and the last elements stay in place, and not their outer edges. Only `Linear`
    /// and `Cubic` take it.
    #[must_use]
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }
}

/// Resamples the last 1 to 3 axes of `x` to the lengths in `size`. The nearest modes keep any dtype.
#[track_caller]
pub fn interpolate(x: &Tensor, size: impl AsRef<[usize]>, options: &InterpolateOptions) -> Result<Tensor> {
    use Interpolation::{Area, Cubic, Linear, Nearest, NearestExact};
    let size = Dims::from_slice(size.as_ref());
    let InterpolateOptions { mode, align_corners } = *options;
    let only_picks = matches!(mode, Nearest | NearestExact);
    let dtype = if only_picks { x.dtype() } else { x.dtype().or_float() };
    op("interpolate", [x], Ok(dtype), move |[x]| {
        let shape = x.shape()?;
        ensure!(!align_corners || matches!(mode, Linear | Cubic), InvalidArgument, "{mode:?} has no corners to align");
        let fits = (1..=MAX_AXES.min(shape.len())).contains(&size.len());
        ensure!(fits, Shape, "a size of {size:?} needs as many last axes, 1 to 3, in shape {shape:?}");
        let first = shape.len() - size.len();
        check_shape(&[&shape[..first], &size].concat())?;
        let channels = has_channels_last(x, size.len())?.then(|| first - 1);
        let x = channels.map_or(Ok(x.clone()), |channels| x.moveaxis(channels, -1))?;
        let mut x = x.cast(if only_picks { dtype } else { dtype.widened() })?;
        for (at, &new) in size.iter().enumerate().rev() {
            let resampled = Resampled { axis: channels.unwrap_or(first) + at, old: shape[first + at], new };
            let is_possible = (1..=MAX_PRODUCT).contains(&resampled.old.saturating_mul(new));
            ensure!(is_possible, Shape, "an axis of {} cannot be resampled to {new}", resampled.old);
            x = match mode {
                _ if resampled.old == new => x,
                Nearest | NearestExact => resampled.nearest(&x, mode == NearestExact)?,
                Linear | Cubic => resampled.blend(&x, mode == Cubic, align_corners)?,
                Area => resampled.area(&x)?,
            };
        }
        let x = x.cast(dtype)?;
        channels.map_or(Ok(x.clone()), |channels| x.moveaxis(-1, channels))
    })
}

/// An axis, and its two lengths.
struct Resampled {
    axis: usize,
    old: usize,
    new: usize,
}

impl Resampled {
    /// The numbers of the new elements, along the axis.
    fn places(&self, x: &Tensor) -> Result<Tensor> {
        iota(&with_axis(&vec![1; x.ndim()?], self.axis, self.new), x)
    }

    fn nearest(&self, x: &Tensor, takes_centre: bool) -> Result<Tensor> {
        if self.new.is_multiple_of(self.old) {
            return x.repeat(self.new / self.old, self.axis);
        }
        let halves = self.places(x)? * 2 + u8::from(takes_centre);
        gather(x, &(halves * self.old).floor_div(2 * self.new)?, self.axis, None)
    }

    fn blend(&self, x: &Tensor, is_cubic: bool, align_corners: bool) -> Result<Tensor> {
        let (numerators, denominator) = match align_corners {
            true => (self.places(x)? * (self.old - 1), (self.new - 1).max(1)),
            false => ((self.places(x)? * 2 + 1) * self.old - self.new, 2 * self.new),
        };
        let before = numerators.floor_div(denominator)?;
        let past = numerators - &before * denominator;
        let term = |offset: i64| {
            let distance = (&past - offset * denominator as i64).abs()?.cast(crate::DType::F64)? / denominator;
            let weight = match offset {
                _ if !is_cubic => 1 - distance,
                0 | 1 => ((CUBIC_SLOPE + 2.0) * &distance - (CUBIC_SLOPE + 3.0)) * distance.square()? + 1,
                _ => CUBIC_SLOPE * (&distance - 1) * (distance - 2).square()?,
            };
            let neighbours = gather(x, &(&before + offset).clip(0, self.old - 1)?, self.axis, None)?;
            (neighbours * weight.cast(x.dtype())?).checked()
        };
        let inner = term(0)? + term(1)?;
        if is_cubic { Ok(inner + (term(-1)? + term(2)?)) } else { Ok(inner) }
    }

    fn area(&self, x: &Tensor) -> Result<Tensor> {
        let mut shape = with_axis(x.shape()?, self.axis, self.new);
        if self.old.is_multiple_of(self.new) {
            shape.insert(self.axis + 1, self.old / self.new);
            return x.reshaped(&shape)?.mean(self.axis + 1);
        }
        // Each new element gets an axis of as many old ones as any touches.
        let places = self.places(x)?.expand_dims(self.axis + 1)?;
        let starts = (&places * self.old).floor_div(self.new)?;
        let ends = ((places + 1) * self.old + (self.new - 1)).floor_div(self.new)?;
        let most = self.old.div_ceil(self.new) + 1;
        let index = &starts + iota(&with_axis(&vec![1; shape.len() + 1], self.axis + 1, most), x)?;
        let touched = gather(&x.expand_dims(self.axis)?, &index.minimum(self.old - 1)?, self.axis + 1, None)?;
        index.lt(&ends)?.select(touched / (ends - starts).cast(x.dtype())?, 0)?.sum(self.axis + 1)
    }
}
