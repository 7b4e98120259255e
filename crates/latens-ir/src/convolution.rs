//! A convolution, its transpose and its weight's gradient, as one primitive. Only a GPU has it.
//!
//! An input, a weight and an output meet in one sum that is linear in each. The gradient of that sum for any of the
//! three is a product of the other two, so each product has the other two as its gradients.

use smallvec::{SmallVec, smallvec};

use crate::cost::{Cost, Properties};
use crate::layout::{check_shape, numel};
use crate::{DType, Dims, Result, Signature, err};

/// The most spatial axes.
pub const MAX_AXES: usize = 3;
/// Tensor cores read this many 16-bit floats at a time. They are slow unless the channels of a group, and the offset of
/// each operand, are multiples of it.
pub const CHANNEL_GRAIN: usize = 8;
/// The axes of each tensor that are not spatial.
const OTHER_AXES: usize = 3;

/// One of the three tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    /// `[batch, ..lengths, groups, inputs]`
    Input,
    /// `[groups, outputs, ..taps, inputs]`
    Weight,
    /// `[batch, ..windows, groups, outputs]`
    Output,
}

/// An axis that is not spatial. At least two of the tensors have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Index {
    Batch,
    Group,
    Input,
    Output,
}

impl Role {
    /// The other two, in order.
    pub fn others(self) -> [Role; 2] {
        match self {
            Self::Input => [Self::Weight, Self::Output],
            Self::Weight => [Self::Input, Self::Output],
            Self::Output => [Self::Input, Self::Weight],
        }
    }

    /// Where its tensor has `index`, among `rank` axes.
    pub fn axis_of(self, index: Index, rank: usize) -> Option<usize> {
        match (self, index) {
            (Self::Input | Self::Output, Index::Batch) | (Self::Weight, Index::Group) => Some(0),
            (Self::Weight, Index::Output) => Some(1),
            (Self::Input | Self::Output, Index::Group) => Some(rank - 2),
            (Self::Input | Self::Weight, Index::Input) | (Self::Output, Index::Output) => Some(rank - 1),
            (Self::Input, Index::Output) | (Self::Weight, Index::Batch) | (Self::Output, Index::Input) => None,
        }
    }
}

/// How windows move along one spatial axis. Its numbers are bytes, since every recorded op has room for a primitive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Slide {
    /// From one window to the next.
    pub stride: u8,
    /// The zeros at both ends of the input.
    pub padding: u8,
    /// From one tap to the next.
    pub dilation: u8,
    /// How much of the padded input is left after the last window. It is less than the stride.
    pub slack: u8,
}

/// The tensor in one role, from the [other two](Role::others), which are contiguous 16-bit floats. Sums are in `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// The role of the result.
    pub missing: Role,
    /// One for each spatial axis, and then any that are unused.
    pub slides: [Slide; MAX_AXES],
}

/// The lengths of all three tensors. The channels are those of one group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Sizes {
    pub batch: usize,
    pub groups: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub axes: SmallVec<[Axis; MAX_AXES]>,
}

/// A spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Axis {
    /// The input's length, without its padding.
    pub len: usize,
    pub taps: usize,
    pub windows: usize,
    pub slide: Slide,
}

impl Axis {
    /// An axis of one element and one tap, which changes no convolution.
    pub const SINGLE: Axis =
        Axis { len: 1, taps: 1, windows: 1, slide: Slide { stride: 1, padding: 0, dilation: 1, slack: 0 } };

    /// The axis that has these two of its length, its taps and its windows, if there is one.
    fn completed(slide: Slide, lens: [Option<usize>; 3]) -> Option<Axis> {
        let [stride, padding, dilation, slack] =
            [slide.stride, slide.padding, slide.dilation, slide.slack].map(usize::from);
        let between = |count: usize, step: usize| Some(count.checked_sub(1)? * step);
        // How many fit, `step` apart, in what the others leave of the padded input.
        let fitting = |len: usize, taken: usize, step: usize| {
            let room = (len + 2 * padding).checked_sub(taken + slack + 1)?;
            (room.checked_rem(step)? == 0).then(|| room / step + 1)
        };
        let [len, taps, windows] = match lens {
            [Some(len), Some(taps), _] => [len, taps, fitting(len, between(taps, dilation)?, stride)?],
            [Some(len), _, Some(windows)] => [len, fitting(len, between(windows, stride)?, dilation)?, windows],
            [_, Some(taps), Some(windows)] => {
                let padded = between(taps, dilation)? + between(windows, stride)? + slack + 1;
                [padded.checked_sub(2 * padding)?, taps, windows]
            }
            _ => return None,
        };
        Some(Axis { len, taps, windows, slide })
    }
}

impl Sizes {
    /// The shape of the tensor in `role`.
    pub fn shape(&self, role: Role) -> Dims {
        let Sizes { batch, groups, inputs, outputs, ref axes } = *self;
        let spatial = axes.iter().map(|axis| [axis.len, axis.taps, axis.windows][role as usize]);
        match role {
            Role::Input => [batch].into_iter().chain(spatial).chain([groups, inputs]).collect(),
            Role::Weight => [groups, outputs].into_iter().chain(spatial).chain([inputs]).collect(),
            Role::Output => [batch].into_iter().chain(spatial).chain([groups, outputs]).collect(),
        }
    }
}

impl Convolution {
    /// Its sizes, from the shapes of its operands.
    pub fn sizes(&self, operands: &[&[usize]]) -> Result<Sizes> {
        let [first, second] = self.missing.others();
        let sizes = match *operands {
            [a, b] => self.sizes_from([(first, a), (second, b)]),
            _ => None,
        };
        sizes.ok_or_else(|| err!(Internal, "{operands:?} do not fit {self:?}"))
    }

    /// Any two of the shapes settle the third.
    fn sizes_from(&self, given: [(Role, &[usize]); 2]) -> Option<Sizes> {
        let rank = given[0].1.len();
        let count = rank.checked_sub(OTHER_AXES).filter(|count| (1..=MAX_AXES).contains(count))?;
        if given[1].1.len() != rank {
            return None;
        }
        let len = |index| given.iter().find_map(|(role, shape)| Some(shape[role.axis_of(index, rank)?]));
        let axis = |at: usize| {
            let mut lens = [None; 3];
            for (role, shape) in given {
                let first_spatial = if role == Role::Weight { 2 } else { 1 };
                lens[role as usize] = Some(shape[first_spatial + at]);
            }
            Axis::completed(self.slides[at], lens)
        };
        let sizes = Sizes {
            batch: len(Index::Batch)?,
            groups: len(Index::Group)?,
            inputs: len(Index::Input)?,
            outputs: len(Index::Output)?,
            axes: (0..count).map(axis).collect::<Option<_>>()?,
        };
        given.iter().all(|&(role, shape)| *sizes.shape(role) == *shape).then_some(sizes)
    }
}

impl Signature for Convolution {
    fn name(&self) -> &str {
        match self.missing {
            Role::Input => "transposed convolution",
            Role::Weight => "convolution's weight gradient",
            Role::Output => "convolution",
        }
    }

    fn result_dtypes(&self, compute: DType) -> SmallVec<[DType; 4]> {
        smallvec![compute]
    }

    fn result_shapes(&self, operands: &[&[usize]]) -> Result<SmallVec<[Dims; 1]>> {
        let shape = self.sizes(operands)?.shape(self.missing);
        check_shape(&shape)?;
        Ok(smallvec![shape])
    }

    fn cost(&self, compute: DType, operand: &[usize], result: &[usize], device: &Properties) -> Cost {
        let given = [(self.missing.others()[0], operand), (self.missing, result)];
        let Some(sizes) = self.sizes_from(given) else { return Cost::default() };
        let [input, weight, output] =
            [Role::Input, Role::Weight, Role::Output].map(|role| numel(&sizes.shape(role)) as f64);
        let terms = sizes.inputs * sizes.axes.iter().map(|axis| axis.taps).product::<usize>();
        let flops = output * terms as f64 / device.half_product_speedup;
        Cost { bytes: (input + weight + output) * compute.size() as f64, flops }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_shapes_give_the_third() {
        // There are (length + 2 padding - span) / stride + 1 windows, rounded down.
        let slides = [
            Slide { stride: 3, padding: 1, dilation: 1, slack: 2 },
            Slide { stride: 2, padding: 0, dilation: 2, slack: 0 },
            Slide::default(),
        ];
        let shapes: [&[usize]; 3] = [&[2, 12, 9, 3, 8], &[3, 16, 3, 2, 8], &[2, 4, 4, 3, 16]];
        for missing in [Role::Input, Role::Weight, Role::Output] {
            let convolution = Convolution { missing, slides };
            let [a, b] = missing.others().map(|role| shapes[role as usize]);
            assert_eq!(*convolution.result_shapes(&[a, b]).unwrap()[0], *shapes[missing as usize]);
            assert!(convolution.result_shapes(&[a, &b[1..]]).is_err());
        }
        let other_groups = Convolution { missing: Role::Output, slides }.sizes(&[shapes[0], &[2, 16, 3, 2, 8]]);
        assert!(other_groups.is_err());
    }
}
