//! Tensors that are put together from parts.

use latens_ir::layout::{MAX_RANK, check_shape};
use latens_ir::{Dims, MapOp, Number, Primitive, ensure, err};

use super::index::gather;
use super::make::{fill, iota};
use super::map::holding;
use super::search::search;
use crate::args::{Argument, select_region};
use crate::record::{Apply, Guard, Region, Span, call, defer, op, with_axis};
use crate::{Axis, DType, Operand, Result, Scalar, Side, SliceItem, Tensor};

/// The most passes of a difference, each of which is an op.
const MAX_PASSES: usize = 1 << 16;

/// What [`Tensor::pad_with`] puts beyond the ends of `1 2 3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PadMode {
    /// `1 1 | 1 2 3 | 3 3`
    Edge,
    /// `3 2 | 1 2 3 | 2 1`
    Reflect,
    /// `2 3 | 1 2 3 | 1 2`
    Wrap,
}

/// Assembling.
impl Tensor {
    /// The tensor with `value` in the part that [`s!`](crate::s) describes. `value` broadcasts, and
    /// is cast to the tensor's dtype. It works in place if nobody else can see the tensor.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor, s};
    /// let mut x = Tensor::zeros([4], DType::I32, &Device::auto()?)?;
    /// x = x.slice_set(s![1..;2], 7)?;
    /// assert_eq!(x.to_vec::<i32>()?, [0, 7, 0, 7]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn slice_set(&self, items: impl AsRef<[SliceItem]>, value: impl Operand) -> Result<Tensor> {
        let items = items.as_ref().to_vec();
        call("slice_set", || {
            let value = match value.argument() {
                Argument::Tensor(tensor) => tensor.clone(),
                Argument::Scalar(number) => self.number_beside(number, self.dtype())?,
            };
            op("slice_set", [self, &value], Ok(self.dtype()), move |[x, value]| {
                let (region, shape) = select_region(x.shape()?, &items)?;
                // If they overlap the region, the planner then has a copy of the new values to write first.
                let value = if value.first_value().shares_node(x.first_value()) { &value.copy()? } else { value };
                // As in NumPy, leading axes of length 1 may be spare.
                let spare =
                    value.shape()?.iter().take(value.ndim()?.saturating_sub(shape.len())).take_while(|len| **len == 1);
                let value = value.reshaped(&value.shape()?[spare.count()..])?;
                let (spread, lens) = (value.broadcast_to(&shape)?, region.shape());
                x.update_slice(region, &if value.size()? == 1 { value.reshaped(&[])? } else { spread.reshaped(&lens)? })
            })
        })
    }

    /// Surrounds the tensor with `value`. `widths` has the counts before and after, for each axis.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// assert_eq!(Tensor::new([1, 2], &device)?.pad([(1, 2)], 0)?.to_vec::<i32>()?, [0, 1, 2, 0, 0]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn pad(&self, widths: impl AsRef<[(usize, usize)]>, value: impl Scalar) -> Result<Tensor> {
        let (widths, value, dtype) = (widths.as_ref().to_vec(), value.to_number(), self.dtype());
        op("pad", [self], holding(value, dtype), move |[x]| {
            let (shape, inner) = (padded_shape(x.shape()?, &widths)?, x.shape()?);
            let inside = widths.iter().zip(inner).map(|(width, &len)| Span::from(width.0, len));
            fill(&shape, value, dtype, x)?.update_slice(Region(inside.collect()), x)
        })
    }

    /// As [`pad`](Self::pad), with the tensor's own elements.
    #[track_caller]
    pub fn pad_with(&self, widths: impl AsRef<[(usize, usize)]>, mode: PadMode) -> Result<Tensor> {
        let widths = widths.as_ref().to_vec();
        op("pad_with", [self], Ok(self.dtype()), move |[x]| {
            let (shape, mut padded) = (padded_shape(x.shape()?, &widths)?, x.clone());
            for (axis, &len) in x.shape()?.iter().enumerate().filter(|(axis, len)| shape[*axis] != **len) {
                ensure!(len > 0, Shape, "axis {axis} is empty, so it has no elements to pad with; pad takes a value");
                if widths[axis].0.max(widths[axis].1) < len {
                    padded = padded.with_margins(axis, widths[axis], mode)?;
                    continue;
                }
                let at = iota(&with_axis(&[1; MAX_RANK][..shape.len()], axis, shape[axis]), x)? - widths[axis].0;
                let index = match mode {
                    PadMode::Edge => at.clip(0, len - 1)?,
                    PadMode::Wrap => at % len,
                    PadMode::Reflect => ((at + (len - 1)) % (2 * len - 2).max(1) - (len - 1)).abs()?,
                };
                padded = gather(&padded, &index, axis, None)?;
            }
            Ok(padded)
        })
    }

    /// Repeats the whole tensor, `counts` times along each of the last axes.
    #[track_caller]
    pub fn tile(&self, counts: impl AsRef<[usize]>) -> Result<Tensor> {
        let counts = Dims::from_slice(counts.as_ref());
        op("tile", [self], Ok(self.dtype()), move |[x]| {
            let rank = x.ndim()?.max(counts.len());
            let widen = |lens: &[usize]| {
                std::iter::repeat_n(1, rank - lens.len()).chain(lens.iter().copied()).collect::<Dims>()
            };
            let x = x.reshaped(&widen(x.shape()?))?;
            x.repeated(&widen(&counts), false)
        })
    }

    /// Repeats each element `count` times along `axis`.
    #[track_caller]
    pub fn repeat(&self, count: usize, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        op("repeat", [self], Ok(self.dtype()), move |[x]| {
            x.repeated(&with_axis(&[1; MAX_RANK][..x.ndim()?], axis.among(x.ndim()?)?, count), true)
        })
    }

    /// Repeats each element along `axis` by its own count. The shape depends on the counts.
    #[track_caller]
    pub fn repeat_by(&self, counts: &Tensor, axis: impl Axis) -> Result<Tensor> {
        let (axis, dtype) = (axis.number(), self.dtype());
        let checked = counts.dtype().is_integer().then_some(dtype);
        let checked =
            checked.ok_or_else(|| err!(DType, "counts must be integers, not {}; cast them first", counts.dtype()));
        op("repeat_by", [self, counts], checked, move |[x, counts]| {
            let axis = axis.among(x.ndim()?)?;
            let counts = counts.broadcast_to([x.shape()?[axis]])?;
            let counted_in = counts.dtype();
            let describe = std::sync::Arc::new(move |bits: i64| {
                let count = Number::decode(bits.cast_unsigned(), counted_in);
                err!(InvalidArgument, "cannot repeat an element {count} times; a count is from 0 to 2^32 - 1")
            });
            let bad = (counts.lt(0)? | counts.gt(u32::MAX)?).checked()?;
            let guard = Guard { bad: &bad, payload: &counts, describe };
            let counts = Apply::new(Primitive::Map(MapOp::Copy), DType::I64).guarded(guard).on(&[&counts])?;
            let results = defer(&[x, &counts.cumsum(0)?], &[&counts.sum(..)?], &[dtype], move |inputs, totals| {
                let positions = iota(&[super::selection::length(&totals[0])?], &inputs[1])?;
                Ok(vec![inputs[0].take(&search(&inputs[1], &positions, Side::Right)?, axis)?])
            });
            Ok(results?.swap_remove(0))
        })
    }

    /// The differences of neighbours along `axis`, taken `times` times. Bools give whether they differ.
    #[track_caller]
    pub fn diff(&self, times: usize, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        let dtype = self.dtype().computed();
        op("diff", [self], Ok(dtype), move |[x]| {
            let x = &x.cast(dtype)?;
            let axis = axis.among(x.ndim()?)?;
            let len = x.shape()?[axis];
            if times >= len || x.size()? == 0 {
                return x.narrow(axis, 0, len.saturating_sub(times));
            }
            ensure!(times <= MAX_PASSES, InvalidArgument, "{times} passes are past the limit of {MAX_PASSES}");
            let start = if times > 1 { x.cast(dtype.widened())? } else { x.clone() };
            let differences = (len - times..len).rev().try_fold(start, |x, len| {
                let (later, earlier) = (x.narrow(axis, 1, len)?, x.narrow(axis, 0, len)?);
                if x.dtype() == DType::Bool { later.ne(earlier) } else { (later - earlier).checked() }
            });
            differences?.cast(dtype)
        })
    }

    /// Pads one axis with views of the tensor, which is longer than each margin. A stencil reads them where they lie.
    fn with_margins(&self, axis: usize, (before, after): (usize, usize), mode: PadMode) -> Result<Tensor> {
        let (shape, len) = (self.shape()?, self.shape()?[axis]);
        let edge = |at: usize, width: usize| self.narrow(axis, at, 1)?.broadcast_to(with_axis(shape, axis, width));
        let mirrored = |start: usize, width: usize| self.narrow(axis, start, width)?.flip(axis);
        let [first, last] = match mode {
            PadMode::Edge => [edge(0, before)?, edge(len - 1, after)?],
            PadMode::Reflect => [mirrored(1, before)?, mirrored(len - 1 - after, after)?],
            PadMode::Wrap => [self.narrow(axis, len - before, before)?, self.narrow(axis, 0, after)?],
        };
        Tensor::concat([&first, self, &last], axis)
    }

    /// Repeats each axis by its count: each element in turn, or else the whole axis.
    fn repeated(&self, counts: &[usize], each: bool) -> Result<Tensor> {
        let shape = self.shape()?;
        let result: Dims = shape.iter().zip(counts).map(|(len, count)| len.saturating_mul(*count)).collect();
        check_shape(&result)?;
        let pairs = shape.iter().zip(counts).flat_map(|(&len, &count)| match each {
            true => [(len, len), (1, count)],
            false => [(1, count), (len, len)],
        });
        let (own, spread): (Dims, Dims) = pairs.filter(|axis| axis.1 != 1).unzip();
        self.reshaped(&own)?.broadcast_to(spread)?.reshaped(&result)
    }
}

fn padded_shape(shape: &[usize], widths: &[(usize, usize)]) -> Result<Dims> {
    ensure!(
        widths.len() == shape.len(),
        Shape,
        "shape {shape:?} needs {} pairs of widths, not {widths:?}",
        shape.len()
    );
    let padded: Dims = shape
        .iter()
        .zip(widths)
        .map(|(len, (before, after))| len.saturating_add(*before).saturating_add(*after))
        .collect();
    check_shape(&padded).map(|()| padded)
}
