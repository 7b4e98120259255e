//! The few views from which all others are made.

use latens_ir::{Dims, Layout};
use smallvec::SmallVec;

use super::{Apply, Input, Op};
use crate::traced::{Mark, Traced, Transform};
use crate::{Result, Tensor, grad};

/// Evenly spaced indices along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub len: usize,
    pub step: isize,
}

/// A span for each axis.
#[derive(Debug)]
pub struct Region(pub SmallVec<[Span; 4]>);

/// A derived one would copy the spans one at a time.
impl Clone for Region {
    fn clone(&self) -> Region {
        Region(SmallVec::from_slice(&self.0))
    }
}

#[derive(Clone)]
pub enum View {
    /// Axis `i` of the result is this axis.
    Permute(Dims),
    /// It copies if strides cannot express the result.
    Reshape(Dims),
    Broadcast(Dims),
    Slice(Region),
    /// The first of two axes becomes their diagonal, and the second, which comes later, goes.
    Diagonal(usize, usize),
    /// The axis numbers windows of `len` elements that start `step` apart, and a new last axis runs along each.
    Windows {
        axis: usize,
        len: usize,
        step: usize,
    },
    /// The same elements in row-major order, which it copies unless they are.
    Contiguous,
}

impl Span {
    pub fn from(start: usize, len: usize) -> Span {
        Span { start, len, step: 1 }
    }
}

impl Region {
    pub fn whole(shape: &[usize]) -> Region {
        let mut spans = SmallVec::new();
        shape.iter().for_each(|&len| spans.push(Span::from(0, len)));
        Region(spans)
    }

    /// The `len` indices from `start` along `axis` of `shape`.
    pub fn along(shape: &[usize], axis: usize, start: usize, len: usize) -> Region {
        let mut region = Region::whole(shape);
        region.0[axis] = Span::from(start, len);
        region
    }

    pub fn shape(&self) -> Dims {
        self.0.iter().map(|span| span.len).collect()
    }

    pub fn of(&self, layout: &Layout) -> Layout {
        let mut view = layout.clone();
        for ((span, len), stride) in self.0.iter().zip(&mut view.shape).zip(&mut view.strides) {
            view.offset = view.offset.wrapping_add_signed(span.start as isize * *stride);
            *len = span.len;
            *stride *= span.step;
        }
        if view.shape.contains(&0) {
            view.offset = 0;
        }
        view
    }
}

impl View {
    /// `None` if the elements must be copied first.
    pub fn of(&self, layout: &Layout) -> Result<Option<Layout>> {
        Ok(match self {
            Self::Permute(order) => Some(layout.permute(order)),
            Self::Reshape(shape) => layout.reshape(shape),
            Self::Broadcast(shape) => Some(layout.broadcast(shape)?),
            Self::Slice(region) => Some(region.of(layout)),
            &Self::Diagonal(first, second) => {
                let mut layout = layout.clone();
                layout.shape[first] = layout.shape[first].min(layout.shape.remove(second));
                layout.strides[first] += layout.strides.remove(second);
                Some(layout)
            }
            &Self::Windows { axis, len, step } => {
                let mut layout = layout.clone();
                layout.shape.push(len);
                layout.strides.push(layout.strides[axis]);
                layout.shape[axis] = (layout.shape[axis] - len) / step + 1;
                layout.strides[axis] *= step as isize;
                latens_ir::layout::check_shape(&layout.shape)?;
                Some(layout)
            }
            Self::Contiguous => layout.is_contiguous().then(|| layout.clone()),
        })
    }
}

impl Tensor {
    pub(crate) fn view(&self, view: View) -> Result<Tensor> {
        if let Some(value) = self.plain_value() {
            return super::local::view_of(value, &view).map(Tensor::plain);
        }
        if self.parts().is_some() {
            return self.map_parts(|part| part.view(view.clone()));
        }
        // The short path under a mark. The error of a view that can fail must have the shapes of one example.
        let is_ordinary = self.lone_value().is_some_and(|(value, _)| !value.is_shaped_by_data());
        let cannot_fail = matches!(view, View::Permute(_) | View::Reshape(_) | View::Slice(_));
        match self.outermost().filter(|_| is_ordinary && cannot_fail) {
            Some(Traced { inner, mark: Mark::Mapped { batch, .. } }) => Ok(batch.mark(batch.view(inner, &view)?)),
            Some(Traced { inner, mark: Mark::Taped { tape, slot } }) => {
                grad::note_view(tape, (*slot, self), &view, inner.view(view.clone())?)
            }
            _ => Apply::of(Op::View(view), self.dtype()).to(&[Input::Tensor(self)]),
        }
    }

    /// The view with two axes swapped.
    pub(crate) fn with_swapped(&self, first: usize, second: usize) -> Result<Tensor> {
        if let Some(value) = self.plain_value() {
            return super::local::swapped(value, first, second).map(Tensor::plain);
        }
        let mut order = Dims::from_iter(0..self.ndim()?);
        order.swap(first, second);
        self.view(View::Permute(order))
    }

    /// The `len` indices from `start` along `axis`.
    pub(crate) fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Tensor> {
        if let Some(value) = self.plain_value().filter(|_| len > 0) {
            let mut layout = value.layout()?.into_owned();
            layout.shape[axis] = len;
            let skipped = if layout.shape.contains(&0) { 0 } else { start as isize * layout.strides[axis] };
            layout.offset = layout.offset.wrapping_add_signed(skipped);
            return value.view(layout).map(Tensor::plain);
        }
        if let Some(Transform::Batch(batch)) = Transform::innermost([self]) {
            return Ok(batch.mark(batch.stack(self)?.narrow(axis + 1, start, len)?));
        }
        self.view(View::Slice(Region::along(self.shape()?, axis, start, len)))
    }

    /// `shape` must have as many elements.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Tensor> {
        latens_ir::layout::check_shape(shape)?;
        match self.known_shape() {
            Some(own) if latens_ir::layout::is_same(own, shape) => Ok(self.clone()),
            _ => self.view(View::Reshape(Dims::from_slice(shape))),
        }
    }

    /// The tensor with `value` in `region`.
    pub(crate) fn update_slice(&self, region: Region, value: &Tensor) -> Result<Tensor> {
        Apply::of(Op::UpdateSlice(region), self.dtype()).on(&[self, value])
    }
}

/// `shape` with `len` at `axis`.
pub fn with_axis(shape: &[usize], axis: usize, len: usize) -> Dims {
    let mut shape = Dims::from_slice(shape);
    shape[axis] = len;
    shape
}
