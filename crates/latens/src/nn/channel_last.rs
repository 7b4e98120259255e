//! A convolution by the back end's primitive, which has its channels last in memory. Its result is a view with the
//! channels second, so a tensor that goes from one convolution to the next is never transposed.

use latens_ir::convolution::{Axis, CHANNEL_GRAIN, Convolution, Role, Sizes, Slide};
use latens_ir::layout::numel;
use latens_ir::{Dims, Primitive};
use latens_runtime::Hardware;

use super::sliding::{Sliding, padded};
use crate::ops::iota;
use crate::record::{Apply, View};
use crate::{DType, Result, Tensor};

/// Channels are padded with zeros, if that makes at most this many times the work.
const MAX_PADDED_WORK: usize = 8;
/// cuDNN's fast engines take no longer stride, and no larger tensor.
const MAX_STRIDE: usize = 32;
const MAX_ELEMENTS: usize = i32::MAX as usize;
/// The taps of the last axis become channels only up to this many in all, which bounds the copy of the input.
const MAX_FOLDED_CHANNELS: usize = 64;

/// A convolution that suits the primitive. Its channels have not been padded yet.
pub struct ChannelLast(Sizes);

impl ChannelLast {
    /// That of an input of `shape` and a `weight`, if the device has the primitive and is quick at these sizes. `other`
    /// is the other operand, and each of `axes` has its padding.
    pub fn of(
        shape: &[usize],
        [weight, other]: [&Tensor; 2],
        axes: impl Iterator<Item = (Sliding, usize)>,
        groups: usize,
    ) -> Result<Option<ChannelLast>> {
        let Hardware::Cuda(ordinal) = other.device().0.hardware() else { return Ok(None) };
        let kernel = weight.shape()?;
        let axes = shape[2..].iter().zip(axes).map(|(&len, (sliding, padding))| axis_of(len, sliding, padding));
        let Some(axes) = axes.collect() else { return Ok(None) };
        let sizes = Sizes { batch: shape[0], groups, inputs: kernel[1], outputs: kernel[0] / groups, axes };
        // A shard's part of a sum can overflow `F16` where the sum does not. A product's parts are widened.
        let may_overflow = weight.dtype() == DType::F16 && (weight.mesh().is_some() || other.mesh().is_some());
        let suits = is_quick(&sizes) && !may_overflow && latens_cuda::has_convolution(ordinal, weight.dtype());
        Ok(suits.then_some(ChannelLast(sizes)))
    }

    /// The convolution of `input` by `weight`.
    pub fn output_of(&self, input: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let mut convolution = self.primitive(Role::Output);
        let mut operands = [self.channels_last(input)?, self.filters(weight)?];
        if self.gains_by_folding() {
            operands = self.folded(&operands)?;
            convolution.slides[self.0.axes.len() - 1] = Axis::SINGLE.slide;
        }
        let [input, weight] = operands;
        let output = complete(convolution, [&with_whole_grains(&input)?, &with_whole_filters(&weight)?])?;
        channels_second(&output, self.0.outputs)
    }

    /// The transposed convolution of `output` by `weight`.
    pub fn input_of(&self, weight: &Tensor, output: &Tensor) -> Result<Tensor> {
        let weight = with_whole_filters(&self.filters(weight)?)?;
        let output = with_whole_grains(&self.channels_last(output)?)?;
        channels_second(&complete(self.primitive(Role::Input), [&weight, &output])?, self.0.inputs)
    }

    fn primitive(&self, missing: Role) -> Convolution {
        let slides = std::array::from_fn(|at| self.0.axes.get(at).map_or(Slide::default(), |axis| axis.slide));
        Convolution { missing, slides }
    }

    /// From `[batch, channels, ..]` to `[batch, .., groups, channels]`.
    fn channels_last(&self, x: &Tensor) -> Result<Tensor> {
        let shape = x.shape()?;
        let grouped = x.reshaped(&[&[shape[0], self.0.groups, shape[1] / self.0.groups], &shape[2..]].concat())?;
        grouped.view(View::Permute([0].into_iter().chain(3..=shape.len()).chain([1, 2]).collect()))
    }

    /// From `[outputs, inputs, ..]` to `[groups, outputs, .., inputs]`.
    fn filters(&self, weight: &Tensor) -> Result<Tensor> {
        weight.reshaped(&[&[self.0.groups, self.0.outputs], &weight.shape()?[1..]].concat())?.moveaxis(2, -1)
    }

    /// Whether the input, like an image, has so few channels that most of the work would be on their padding, and the
    /// taps of its last axis are neighbours.
    fn gains_by_folding(&self) -> bool {
        let Sizes { groups, inputs, ref axes, .. } = self.0;
        let Axis { taps, slide, .. } = axes[axes.len() - 1];
        let are_neighbours = groups == 1 && slide.dilation == 1;
        are_neighbours && inputs <= CHANNEL_GRAIN / 2 && taps > 1 && inputs * taps <= MAX_FOLDED_CHANNELS
    }

    /// The input and the weight of the same convolution, with the taps of its last axis as further channels.
    fn folded(&self, [input, weight]: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        let inputs = self.0.inputs;
        let last = self.0.axes.len();
        let Axis { taps, windows, slide, .. } = self.0.axes[last - 1];
        let channels = taps * inputs;
        // Each window reads on to a whole grain, and is then masked. That is one pass, where padding it would be two.
        let read = channels.next_multiple_of(CHANNEL_GRAIN);
        let padding = usize::from(slide.padding);
        let input = padded(input, &[(padding, padding + (read - channels).div_ceil(inputs)), (0, 0), (0, 0)], 0)?;
        let (outer, row) = input.shape()?.split_at(last);
        let rows = input.reshaped(&[outer, &[numel(row)]].concat())?;
        let sliding = Sliding { taps: read, stride: usize::from(slide.stride) * inputs, dilation: 1, count: windows };
        let input = iota(&[read], &rows)?.lt(channels)?.select(sliding.windows(&rows, last)?, 0)?.expand_dims(-2)?;
        Ok([input, weight.reshaped(&[&weight.shape()?[..last + 1], &[1, channels]].concat())?])
    }
}

/// Records the primitive, on operands that may be any views.
pub fn complete(convolution: Convolution, [a, b]: [&Tensor; 2]) -> Result<Tensor> {
    Apply::new(Primitive::Convolution(convolution), a.dtype()).on(&[&aligned(a)?, &aligned(b)?])
}

/// `x`, contiguous and at an offset that the primitive takes.
fn aligned(x: &Tensor) -> Result<Tensor> {
    let x = x.contiguous()?;
    for piece in x.values() {
        if !piece.layout()?.offset.is_multiple_of(CHANNEL_GRAIN) {
            return x.copy()?.contiguous();
        }
    }
    Ok(x)
}

/// The axis, if the primitive has room for its numbers, and each of its windows meets the input.
fn axis_of(len: usize, sliding: Sliding, padding: usize) -> Option<Axis> {
    let Sliding { taps, stride, dilation, count } = sliding;
    let slack = len + 2 * padding - sliding.reach();
    if slack >= stride || stride > MAX_STRIDE || padding >= sliding.span() {
        return None;
    }
    let dilation = if taps > 1 { dilation } else { 1 };
    let [stride, padding, dilation, slack] = [stride, padding, dilation, slack].map(|number| u8::try_from(number).ok());
    let slide = Slide { stride: stride?, padding: padding?, dilation: dilation?, slack: slack? };
    Some(Axis { len, taps, windows: count, slide })
}

/// Whether cuDNN has engines with tensor cores for a convolution and both of its gradients.
fn is_quick(sizes: &Sizes) -> bool {
    let [inputs, outputs] = [sizes.inputs, sizes.outputs].map(|channels| channels.next_multiple_of(CHANNEL_GRAIN));
    let padded = Sizes { inputs, outputs, ..sizes.clone() };
    let fits = |role| padded.shape(role).into_iter().fold(1, usize::saturating_mul) <= MAX_ELEMENTS;
    let is_strided = sizes.axes.iter().any(|axis| axis.slide.stride > 1);
    let is_dilated = sizes.axes.iter().any(|axis| axis.slide.dilation > 1);
    [Role::Input, Role::Weight, Role::Output].into_iter().all(fits)
        && inputs * outputs <= MAX_PADDED_WORK * sizes.inputs * sizes.outputs
        // With both, the heuristics of cuDNN 9.14 can also divide by zero, which ends the process.
        && !(is_strided && is_dilated)
        && (sizes.groups == 1 || sizes.axes.len() < 3)
}

/// The zeros that make whole grains of this many channels.
fn spare(channels: usize) -> (usize, usize) {
    (0, channels.next_multiple_of(CHANNEL_GRAIN) - channels)
}

/// An input or an output, with its channels padded.
fn with_whole_grains(x: &Tensor) -> Result<Tensor> {
    padded(x, &[spare(x.shape()?[x.ndim()? - 1])], 0)
}

/// A weight, with its inputs and its outputs padded.
fn with_whole_filters(weight: &Tensor) -> Result<Tensor> {
    let shape = weight.shape()?;
    let last = shape.len() - 1;
    let width = |axis: usize| if axis == 1 || axis == last { spare(shape[axis]) } else { (0, 0) };
    padded(weight, &Vec::from_iter((0..=last).map(width)), 0)
}

/// From `[batch, .., groups, padded channels]` to `[batch, channels, ..]`, with `channels` in each group.
fn channels_second(x: &Tensor, channels: usize) -> Result<Tensor> {
    let groups_axis = x.ndim()? - 2;
    let kept = x.narrow(groups_axis + 1, 0, channels)?;
    let (places, grouped) = kept.shape()?.split_at(groups_axis);
    kept.reshaped(&Dims::from_iter(places.iter().copied().chain([numel(grouped)])))?.moveaxis(-1, 1)
}
