//! Convolution and its transpose: their options, their shapes, and the route that each takes.

use latens_ir::convolution::Role;
use latens_ir::layout::{check_shape, numel};
use latens_ir::{Dims, Number, ensure, err};

use super::channel_last::ChannelLast;
use super::correlation::Correlation;
use super::sliding::{MAX_AXES, PerAxis, Setting, Sliding, padded};
use crate::ops::fill;
use crate::record::{Region, Span, View, op};
use crate::{DType, Result, Tensor};

/// The options of [`conv`] and [`conv_transpose`], with PyTorch's meanings and defaults.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvOptions {
    stride: Setting,
    padding: Setting,
    dilation: Setting,
    output_padding: Setting,
    pub(super) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        let [zero, one] = [Setting::of(0), Setting::of(1)];
        Self { stride: one.clone(), padding: zero.clone(), dilation: one, output_padding: zero, groups: 1 }
    }
}

impl ConvOptions {
    /// The step from one window to the next.
    #[must_use]
    pub fn stride(self, stride: impl PerAxis) -> Self {
        Self { stride: Setting::of(stride), ..self }
    }

    /// The zeros at both ends of the input. A transpose cuts as much from its result.
    #[must_use]
    pub fn padding(self, padding: impl PerAxis) -> Self {
        Self { padding: Setting::of(padding), ..self }
    }

    /// The step from one element of the kernel to the next.
    #[must_use]
    pub fn dilation(self, dilation: impl PerAxis) -> Self {
        Self { dilation: Setting::of(dilation), ..self }
    }

    /// What a transpose adds to the length of its result. It must be less than the stride or the dilation.
    #[must_use]
    pub fn output_padding(self, output_padding: impl PerAxis) -> Self {
        Self { output_padding: Setting::of(output_padding), ..self }
    }

    /// The number of groups that the channels are divided into. Each output sees only its own group's inputs.
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

/// Slides `weight` over `x` without flipping it, as PyTorch's `conv1d`, `conv2d` and `conv3d` do.
///
/// `x` is `[batch, inputs, ..lengths]`, or lacks the batch, and `weight` is `[outputs, inputs / groups, ..kernel]`.
///
/// ```
/// # use latens::nn::{self, ConvOptions};
/// # use latens::{Device, Tensor};
/// let device = Device::auto()?;
/// let (x, weight) = (Tensor::new([[[1.0, 2.0, 4.0]]], &device)?, Tensor::new([[[-1.0, 1.0]]], &device)?);
/// assert_eq!(nn::conv(&x, &weight, &ConvOptions::default().padding([1]))?.to_vec::<f64>()?, [1.0, 1.0, 2.0, -4.0]);
/// # latens::Result::<()>::Ok(())
/// ```
#[track_caller]
pub fn conv(x: &Tensor, weight: &Tensor, options: &ConvOptions) -> Result<Tensor> {
    batched("conv", [x, weight], options, |x, weight, axes, groups| {
        let (shape, kernel) = (x.shape()?, weight.shape()?);
        ensure!(
            Some(shape[1]) == kernel[1].checked_mul(groups) && kernel[0].is_multiple_of(groups),
            Shape,
            "a weight of shape {kernel:?} is not [outputs, inputs / groups, ..] for {} inputs in {groups} groups",
            shape[1]
        );
        let is_plain = axes.iter().all(|axis| axis.output_padding == 0);
        ensure!(is_plain, InvalidArgument, "only conv_transpose takes an output padding");
        let slide = |axis: &Axis| Sliding::within(axis.len + 2 * axis.padding, axis.taps, axis.stride, axis.dilation);
        let slidings = axes.iter().map(slide).collect::<Result<Vec<_>>>()?;
        let result = Dims::from_iter([shape[0], kernel[0]].into_iter().chain(slidings.iter().map(|axis| axis.count)));
        check_shape(&result)?;
        if numel(&result) == 0 || numel(shape) == 0 {
            return fill(&result, Number::Integer(0), x.dtype(), x);
        }
        let paddings = axes.iter().map(|axis| axis.padding);
        if let Some(route) = ChannelLast::of(shape, [weight, x], slidings.iter().copied().zip(paddings), groups)? {
            return route.output_of(x, weight);
        }
        let x = padded(x, &Vec::from_iter(axes.iter().map(|axis| (axis.padding, axis.padding))), 0)?;
        Correlation::new([x.shape()?, kernel, &result], slidings, groups).complete(Role::Output, [&x, weight])
    })
}

/// The transpose of [`conv`], which is its gradient for its input, as PyTorch's `conv_transpose1d` to `3d`.
///
/// `x` is `[batch, inputs, ..lengths]`, or lacks the batch, and `weight` is `[inputs, outputs / groups, ..kernel]`.
#[track_caller]
pub fn conv_transpose(x: &Tensor, weight: &Tensor, options: &ConvOptions) -> Result<Tensor> {
    batched("conv_transpose", [x, weight], options, |x, weight, axes, groups| {
        let (shape, kernel) = (x.shape()?, weight.shape()?);
        ensure!(
            shape[1] == kernel[0] && kernel[0].is_multiple_of(groups),
            Shape,
            "a weight of shape {kernel:?} is not [inputs, outputs / groups, ..] for {} inputs in {groups} groups",
            shape[1]
        );
        let mut uncut = Dims::from_slice(&[shape[0], kernel[1].saturating_mul(groups)]);
        let mut kept = Region::whole(&uncut);
        let mut slidings = Vec::new();
        for &Axis { len, taps, stride, padding, dilation, output_padding } in axes {
            ensure!(len > 0 && taps > 0, Shape, "shapes {shape:?} and {kernel:?} have an empty spatial axis");
            let is_short = output_padding < stride.max(dilation);
            ensure!(
                is_short,
                InvalidArgument,
                "an output padding of {output_padding} needs a larger stride or dilation"
            );
            let sliding = Sliding { taps, stride, dilation, count: len };
            let whole = sliding.reach().saturating_add(output_padding);
            ensure!(whole > 2 * padding, Shape, "a padding of {padding} leaves nothing of a result of {whole}");
            slidings.push(sliding);
            uncut.push(whole);
            kept.0.push(Span::from(padding, whole - 2 * padding));
        }
        check_shape(&uncut)?;
        if numel(&uncut) == 0 || numel(shape) == 0 {
            return fill(&kept.shape(), Number::Integer(0), x.dtype(), x);
        }
        let padded_slidings = slidings.iter().copied().zip(axes.iter().map(|axis| axis.padding));
        if let Some(route) = ChannelLast::of(&kept.shape(), [weight, x], padded_slidings, groups)? {
            return route.input_of(weight, x);
        }
        Correlation::new([&uncut, kernel, shape], slidings, groups)
            .complete(Role::Input, [weight, x])?
            .view(View::Slice(kept))
    })
}

/// What the shapes and the options say of one spatial axis.
struct Axis {
    len: usize,
    taps: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    output_padding: usize,
}

/// The op `name`. Its `body` gets an input that has a batch, a weight of the same dtype, their axes and the groups.
#[track_caller]
fn batched(
    name: &'static str,
    [x, weight]: [&Tensor; 2],
    options: &ConvOptions,
    body: fn(&Tensor, &Tensor, &[Axis], usize) -> Result<Tensor>,
) -> Result<Tensor> {
    let options = options.clone();
    let dtype = x.dtype().promote(weight.dtype()).computed();
    let checked = (dtype != DType::Bool).then_some(dtype).ok_or_else(|| err!(DType, "both are bool; cast one first"));
    op(name, [x, weight], checked, move |[x, weight]| {
        let (shape, kernel) = (x.shape()?, weight.shape()?);
        let count = kernel.len().saturating_sub(2);
        ensure!(
            (1..=MAX_AXES).contains(&count) && (count + 1..=count + 2).contains(&shape.len()),
            Shape,
            "shapes {shape:?} and {kernel:?} are not an input and a weight with the same 1 to 3 spatial axes"
        );
        ensure!(options.groups > 0, InvalidArgument, "there must be at least one group");
        let stride = options.stride.along("stride", count, 1)?;
        let padding = options.padding.along("padding", count, 0)?;
        let dilation = options.dilation.along("dilation", count, 1)?;
        let output_padding = options.output_padding.along("output padding", count, 0)?;
        let axes = Vec::from_iter((0..count).map(|at| Axis {
            len: shape[shape.len() - count + at],
            taps: kernel[2 + at],
            stride: stride[at],
            padding: padding[at],
            dilation: dilation[at],
            output_padding: output_padding[at],
        }));
        let [x, weight] = [x.cast(dtype)?, weight.cast(dtype)?];
        match shape.len() == kernel.len() {
            true => body(&x, &weight, &axes, options.groups),
            false => body(&x.expand_dims(0)?, &weight, &axes, options.groups)?.squeeze(0),
        }
    })
}
