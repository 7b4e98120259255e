//! The windows that convolution and pooling slide along an axis.

pub use latens_ir::convolution::MAX_AXES;
use latens_ir::layout::{MAX_ELEMENTS, numel};
use latens_ir::{Dims, ensure};

use crate::record::{Region, Source, Span, View, with_axis};
use crate::{Result, Tensor};

/// A number for each spatial axis, as an array, slice or `Vec`; or one `usize` for all of them.
pub trait PerAxis: sealed::PerAxis {}

impl<P: sealed::PerAxis> PerAxis for P {}

mod sealed {
    pub trait PerAxis {
        fn numbers(&self) -> &[usize];
    }

    impl PerAxis for usize {
        fn numbers(&self) -> &[usize] {
            std::slice::from_ref(self)
        }
    }

    impl<const N: usize> PerAxis for [usize; N] {
        fn numbers(&self) -> &[usize] {
            self
        }
    }

    impl PerAxis for &[usize] {
        fn numbers(&self) -> &[usize] {
            self
        }
    }

    impl PerAxis for Vec<usize> {
        fn numbers(&self) -> &[usize] {
            self
        }
    }
}

/// An option that has a number for each spatial axis, or one for all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting(Dims);

impl Setting {
    pub fn of(numbers: impl PerAxis) -> Setting {
        Setting(numbers.numbers().into())
    }

    /// Its number for each of `axes`, none of which may be below `least`.
    pub fn along(&self, name: &str, axes: usize, least: usize) -> Result<Dims> {
        let Setting(numbers) = self;
        let fits = numbers.len() == 1 || numbers.len() == axes;
        ensure!(fits, InvalidArgument, "the {name} is {numbers:?}, but there are {axes} spatial axes");
        let is_in_range = numbers.iter().all(|number| (least..=MAX_ELEMENTS).contains(number));
        ensure!(is_in_range, InvalidArgument, "the {name} is {numbers:?}, but each must be from {least} to 2^40");
        Ok(numbers.iter().copied().cycle().take(axes).collect())
    }
}

/// `count` windows, `stride` apart, each of which has `taps` elements that are `dilation` apart.
#[derive(Clone, Copy, Debug)]
pub struct Sliding {
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub count: usize,
}

impl Sliding {
    /// As many as fit in `len`, which must be one or more.
    pub fn within(len: usize, taps: usize, stride: usize, dilation: usize) -> Result<Sliding> {
        ensure!(taps > 0, Shape, "the kernel is empty");
        let one = Sliding { taps, stride, dilation, count: 1 };
        let span = one.span();
        ensure!(span <= len, Shape, "a kernel that spans {span} does not fit an axis of {len}, with its padding");
        Ok(Sliding { count: (len - span) / stride + 1, ..one })
    }

    /// The length from a window's first element to its last.
    pub fn span(self) -> usize {
        (self.taps - 1).saturating_mul(self.dilation).saturating_add(1)
    }

    /// The length from the first window's first element to the last one's last.
    pub fn reach(self) -> usize {
        (self.count - 1).saturating_mul(self.stride).saturating_add(self.span())
    }

    /// A view of `x` that has the windows in place of `axis`, and their taps as a new last axis.
    pub fn windows(self, x: &Tensor, axis: usize) -> Result<Tensor> {
        let windows = x.narrow(axis, 0, self.reach())?.windows(axis, self.span(), self.stride)?;
        if self.dilation == 1 {
            return Ok(windows);
        }
        let mut region = Region::whole(windows.shape()?);
        region.0[x.ndim()?] = spaced(0, self.taps, self.dilation);
        windows.view(View::Slice(region))
    }

    /// The region of `shape` that has tap number `at` of each window along `axis`.
    fn tap_region(self, shape: &[usize], axis: usize, at: usize) -> Region {
        let mut region = Region::whole(shape);
        region.0[axis] = spaced(at * self.dilation, self.count, self.stride);
        region
    }

    /// Tap number `at` of each window along `axis`.
    pub fn tap(self, x: &Tensor, axis: usize, at: usize) -> Result<Tensor> {
        x.view(View::Slice(self.tap_region(x.shape()?, axis, at)))
    }

    /// The transpose of [`windows`](Self::windows): adds each element to the place that it would have come from.
    /// `tap_axis` goes, and `axis`, which comes later, becomes as long as the [`reach`](Self::reach). The sums may be
    /// in the widened dtype.
    pub fn overlap_add(self, windows: &Tensor, tap_axis: usize, axis: usize) -> Result<Tensor> {
        // Taps and windows play the same part, so the loop is over whichever are fewer.
        if self.taps > self.count {
            let swapped = Sliding { taps: self.count, stride: self.dilation, dilation: self.stride, count: self.taps };
            return swapped.overlap_add(&windows.transpose(tap_axis, axis)?, tap_axis, axis);
        }
        let tap = |at: usize| windows.narrow(tap_axis, at, 1)?.squeeze(tap_axis);
        let first = tap(0)?;
        if self.reach() == self.count && self.taps == 1 {
            return Ok(first);
        }
        let shape = with_axis(first.shape()?, axis - 1, self.reach());
        let zeros = Source::Fill(0).over(&shape, windows.dtype().widened(), &first)?;
        (0..self.taps)
            .try_fold(zeros, |sums, at| add_to_region(&sums, self.tap_region(&shape, axis - 1, at), &tap(at)?))
    }
}

/// Whether the axis before the last `count` of `x`, which has its channels, is innermost in memory, as a convolution on
/// a GPU leaves it. An op along those axes should then move the channels to the end, so that its result has them so too.
pub fn has_channels_last(x: &Tensor, count: usize) -> Result<bool> {
    if x.ndim()? <= count {
        return Ok(false);
    }
    // Any axes of examples come before the tensor's own.
    let layout = x.first_value().layout()?;
    let channels = layout.shape.len() - count - 1;
    Ok(layout.strides[channels] == 1 && layout.shape[channels] > 1 && numel(&layout.shape[channels + 1..]) > 1)
}

/// `len` indices that are `step` apart. A lone index may come with a step that would overflow as a stride.
pub fn spaced(start: usize, len: usize, step: usize) -> Span {
    Span { start, len, step: if len > 1 { step as isize } else { 1 } }
}

/// `sums` with `terms` added to a region of it.
pub fn add_to_region(sums: &Tensor, region: Region, terms: &Tensor) -> Result<Tensor> {
    let added = sums.view(View::Slice(region.clone()))? + terms;
    sums.update_slice(region, &added)
}

/// `x` inside the element whose bits are `filling`, by these `widths` along its last axes.
pub fn padded(x: &Tensor, widths: &[(usize, usize)], filling: u64) -> Result<Tensor> {
    if widths.iter().all(|&width| width == (0, 0)) {
        return Ok(x.clone());
    }
    let mut shape = Dims::from_slice(x.shape()?);
    let mut inside = Region::whole(&shape);
    for (axis, &(before, after)) in (shape.len() - widths.len()..).zip(widths) {
        shape[axis] += before + after;
        inside.0[axis].start = before;
    }
    latens_ir::layout::check_shape(&shape)?;
    Source::Fill(filling).over(&shape, x.dtype(), x)?.update_slice(inside, x)
}
