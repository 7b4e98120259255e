//! Convolution, against a sum over its taps.

use std::ops::RangeInclusive;

use latens::nn::{self, ConvOptions};
use latens::{DType, Device, Result, SliceItem, Tensor, grad};
use proptest::prelude::*;
use proptest::sample::select;

use super::{assert_near, distance, random, with_gradients};
use crate::support::{FLOATS, device, epsilon, for_all};

#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// How much longer the padded input is than one window.
    pub slack: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub batch: usize,
    pub groups: usize,
    /// Those of one group.
    pub inputs: usize,
    pub outputs: usize,
    pub axes: Vec<Axis>,
}

impl Case {
    fn along(&self, number: impl Fn(&Axis) -> usize) -> Vec<usize> {
        self.axes.iter().map(number).collect()
    }

    pub fn options(&self) -> ConvOptions {
        let options = ConvOptions::default().groups(self.groups).stride(self.along(|axis| axis.stride));
        options.padding(self.along(|axis| axis.padding)).dilation(self.along(|axis| axis.dilation))
    }

    pub fn random(&self, dtype: DType, device: &Device) -> Result<[Tensor; 2]> {
        let lens = self.along(|axis| (axis.taps - 1) * axis.dilation + 1 + axis.slack - 2 * axis.padding);
        let x = random(&[vec![self.batch, self.groups * self.inputs], lens].concat(), dtype, 0, device)?;
        let kernel = [vec![self.groups * self.outputs, self.inputs], self.along(|axis| axis.taps)].concat();
        Ok([x, random(&kernel, dtype, 1, device)?])
    }

    /// Each tap's weights times the input's elements that they meet.
    pub fn formula(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let widths = [0, 0].into_iter().chain(self.along(|axis| axis.padding)).map(|width| (width, width));
        let x = x.pad(Vec::from_iter(widths), 0)?;
        let weights = weight.reshape((self.groups, self.outputs, self.inputs, -1))?.unstack(3)?;
        let term = |(mut tap, weights): (usize, Tensor)| {
            let mut items = Vec::new();
            for axis in self.axes.iter().rev() {
                let first = tap % axis.taps * axis.dilation;
                items.insert(0, SliceItem::range(first..=first + axis.slack, axis.stride));
                tap /= axis.taps;
            }
            items.insert(0, SliceItem::Ellipsis);
            weights.matmul(&x.slice(items)?.reshape((self.batch, self.groups, self.inputs, -1))?)
        };
        let sum = weights.into_iter().enumerate().map(term).reduce(|sum, term| Ok(sum? + term?)).unwrap()?;
        sum.reshape(
            [vec![self.batch, self.groups * self.outputs], self.along(|axis| axis.slack / axis.stride + 1)].concat(),
        )
    }

    /// The distances from the formula's of the result, of both gradients, and of the transpose.
    pub fn errors(&self, dtype: DType, device: &Device) -> Result<Vec<f64>> {
        let [x, weight] = self.random(dtype, device)?;
        let wide = [widened(&x)?, widened(&weight)?];
        let mut got = with_gradients(&[x, weight.clone()], |x| nn::conv(&x[0], &x[1], &self.options()))?;
        let mut expected = with_gradients(&wide, |x| self.formula(&x[0], &x[1]))?;
        let options = self.options().output_padding(self.along(|axis| axis.slack % axis.stride));
        got.push(nn::conv_transpose(&got[0], &weight, &options)?);
        let output = widened(&got[0])?;
        expected.push(grad(&wide[0], |x| (self.formula(x, &wide[1])? * &output).sum(..))?);
        assert!(got.iter().all(|x| x.dtype() == dtype));
        got.iter().zip(&expected).map(|(got, expected)| distance(&widened(got)?, expected)).collect()
    }
}

/// `x` where the formula is worked out: in `F64`, on the CPU.
pub fn widened(x: &Tensor) -> Result<Tensor> {
    x.to_device(&Device::cpu()?)?.cast(DType::F64)
}

pub fn cases(axes: RangeInclusive<usize>) -> impl Strategy<Value = Case> {
    let axis = (0..6_usize, 1..4_usize, 1..4_usize, 0..3_usize, 1..3_usize).prop_map(
        |(slack, taps, stride, padding, dilation)| Axis {
            slack,
            taps,
            stride,
            padding: padding.min(((taps - 1) * dilation + slack) / 2),
            dilation,
        },
    );
    // A channel to a group is a path of its own.
    let channels = prop_oneof![1 => Just([1, 1]), 2 => [1..4_usize, 1..4]];
    (1..3_usize, 1..4_usize, channels, proptest::collection::vec(axis, axes))
        .prop_map(|(batch, groups, [inputs, outputs], axes)| Case { batch, groups, inputs, outputs, axes })
}

fn check_cases_along(axes: usize) {
    let device = device();
    for_all(32, (cases(axes..=axes), select(&FLOATS[..])), |(case, dtype)| {
        let errors = case.errors(dtype, &device).unwrap();
        prop_assert!(errors.iter().all(|&error| error <= 8.0 * epsilon(dtype)), "{errors:?}");
        Ok(())
    });
}

#[test]
fn values_gradients_and_transposes_agree_with_the_formula_along_one_axis() {
    check_cases_along(1);
}

#[test]
fn values_gradients_and_transposes_agree_with_the_formula_along_two_axes() {
    check_cases_along(2);
}

#[test]
fn values_gradients_and_transposes_agree_with_the_formula_along_three_axes() {
    check_cases_along(3);
}

/// The CPU cuts these along their rows, their batch and their length.
#[test]
fn a_convolution_that_is_cut_into_pieces_agrees_with_the_formula() -> Result<()> {
    let axis = |slack, taps, stride| Axis { slack, taps, stride, padding: 2, dilation: 2 };
    for (batch, axes) in
        [(2, vec![axis(460, 5, 2), axis(100, 5, 1)]), (3, vec![axis(24_000, 20, 1)]), (1, vec![axis(120_000, 20, 2)])]
    {
        let errors = Case { batch, groups: 1, inputs: 2, outputs: 2, axes }.errors(DType::F64, &device())?;
        assert!(errors.iter().all(|&error| error < 1e-13), "{errors:?}");
    }
    Ok(())
}

#[test]
fn the_windows_are_never_all_in_memory() -> Result<()> {
    let device = device();
    let len = if device.is_cuda() { 1 << 23 } else { 1 << 19 };
    let inputs = [random(&[1, 1, len], DType::F32, 0, &device)?, random(&[2, 1, 128], DType::F32, 1, &device)?];
    with_gradients(&inputs, |x| nn::conv(&x[0], &x[1], &ConvOptions::default()))?.iter().try_for_each(Tensor::wait)?;
    let windows = (len * 128 * size_of::<f32>()) as u64;
    assert!(device.stats().peak_bytes < windows / 3, "{:?}", device.stats());
    Ok(())
}

#[test]
fn second_derivatives_and_tangents_agree_with_the_formula() -> Result<()> {
    let axes = vec![Axis { slack: 4, taps: 2, stride: 3, padding: 1, dilation: 2 }; 2];
    let case = Case { batch: 2, groups: 2, inputs: 2, outputs: 3, axes };
    let inputs = case.random(DType::F64, &device())?;
    let derivatives = |convolve: &dyn Fn(&Tensor, &Tensor) -> Result<Tensor>| -> Result<Vec<Tensor>> {
        let mut all = grad(&inputs, |inputs| {
            let first = grad(inputs, |[x, weight]| convolve(x, weight)?.sin()?.sum(..))?;
            Ok(first[0].square()?.sum(..)? + first[1].square()?.sum(..)?)
        })?;
        all.push(latens::jvp(&inputs, &inputs, |[x, weight]| convolve(x, weight))?.1);
        Ok(all)
    };
    let got = derivatives(&|x, weight| nn::conv(x, weight, &case.options()))?;
    let expected = derivatives(&|x, weight| case.formula(x, weight))?;
    got.iter().zip(&expected).try_for_each(|(got, expected)| assert_near("a derivative", got, expected, 1e-13))
}

#[test]
fn integers_stay_exact_and_empty_inputs_give_zeros() -> Result<()> {
    let device = device();
    let (x, weight) = (Tensor::new([[1_i64 << 60, 1, 2]], &device)?, Tensor::new([[[1, -1]]], &device)?);
    assert_eq!(nn::conv(&x, &weight, &ConvOptions::default())?.to_vec::<i64>()?, [(1 << 60) - 1, -1]);
    let ones = |shape: [usize; 3]| Tensor::ones(shape, DType::F32, &device);
    assert_eq!(nn::conv(&ones([0, 2, 5])?, &ones([3, 2, 2])?, &ConvOptions::default())?.shape()?, [0, 3, 4]);
    assert_eq!(nn::conv(&ones([1, 0, 3])?, &ones([1, 0, 2])?, &ConvOptions::default())?.to_vec::<f32>()?, [0.0; 2]);
    Ok(())
}
