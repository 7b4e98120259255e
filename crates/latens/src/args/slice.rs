//! The [`s!`](crate::s) macro, and the region that it describes.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use latens_ir::layout::check_shape;
use latens_ir::{Dims, Layout, Result, Strides, ensure};

use super::Axis;

/// Describes a part of a tensor, with NumPy's meaning. Each item is for one axis:
///
/// | Item | NumPy | |
/// | --- | --- | --- |
/// | `2`, `-1` | `2`, `-1` | one index; the axis goes |
/// | `1..-1`, `..`, `..=3` | `1:-1`, `:`, `:4` | a range, clamped to the axis |
/// | `..;2`, `5..1;-1` | `::2`, `5:1:-1` | a range with a step |
/// | `...` | `...` | all the axes that no other item is for |
/// | `NewAxis` | `None` | a new axis of length 1 |
///
/// Axes after the last item are whole.
#[macro_export]
macro_rules! s {
    (@items [$($done:expr,)*]) => {{
        #[allow(clippy::reversed_empty_ranges)]
        let items: [$crate::SliceItem; _] = [$($done),*];
        items
    }};
    (@items [$($done:expr,)*] ... $(, $($rest:tt)*)?) => {
        $crate::s!(@items [$($done,)* $crate::SliceItem::Ellipsis,] $($($rest)*)?)
    };
    (@items [$($done:expr,)*] NewAxis $(, $($rest:tt)*)?) => {
        $crate::s!(@items [$($done,)* $crate::SliceItem::NewAxis,] $($($rest)*)?)
    };
    (@items [$($done:expr,)*] $range:expr ; $step:expr $(, $($rest:tt)*)?) => {
        $crate::s!(@items [$($done,)* $crate::SliceItem::range($range, $step),] $($($rest)*)?)
    };
    (@items [$($done:expr,)*] $index:expr $(, $($rest:tt)*)?) => {
        $crate::s!(@items [$($done,)* $crate::SliceItem::of($index),] $($($rest)*)?)
    };
    (@items $($rest:tt)*) => {
        ::core::compile_error!("each item of s! is an index, a range, `range;step`, `...` or `NewAxis`")
    };
    ($($items:tt)*) => {
        $crate::s!(@items [] $($items)*)
    };
}

/// One item of [`s!`](crate::s). A `Vec` of these serves where the items are not known in advance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SliceItem {
    /// One index.
    #[non_exhaustive]
    Index(i128),
    /// Evenly spaced indices.
    #[non_exhaustive]
    Range {
        /// The first.
        start: Option<i128>,
        /// Where they stop.
        end: Option<i128>,
        /// Whether `end` may be among them.
        inclusive: bool,
        /// The distance from one to the next.
        step: i128,
    },
    /// All the axes that no other item is for.
    Ellipsis,
    /// A new axis of length 1.
    NewAxis,
}

/// An integer, a [`SliceRange`] or a [`SliceItem`].
pub trait SliceIndex: sealed::Index {}
/// A range of integers, with or without either end.
pub trait SliceRange: sealed::Range {}

impl<T: sealed::Index> SliceIndex for T {}
impl<T: sealed::Range> SliceRange for T {}

mod sealed {
    pub trait Index {
        fn item(self) -> super::SliceItem;
    }

    pub trait Range {
        fn stepped(self, step: i128) -> super::SliceItem;
    }
}

impl SliceItem {
    /// The item for an index or a range.
    pub fn of(index: impl SliceIndex) -> SliceItem {
        index.item()
    }

    /// The item for a range with a step.
    pub fn range(range: impl SliceRange, step: impl Axis) -> SliceItem {
        range.stepped(step.number().0)
    }
}

impl sealed::Index for SliceItem {
    fn item(self) -> SliceItem {
        self
    }
}

impl<A: Axis> sealed::Index for A {
    fn item(self) -> SliceItem {
        SliceItem::Index(self.number().0)
    }
}

macro_rules! ranges {
    ($($T:ty $(where $A:ident)?: |$range:pat_param| $start:expr, $end:expr, $inclusive:literal;)*) => {$(
        impl$(<$A: Axis>)? sealed::Range for $T {
            fn stepped(self, step: i128) -> SliceItem {
                let $range = self;
                SliceItem::Range { start: $start, end: $end, inclusive: $inclusive, step }
            }
        }

        impl$(<$A: Axis>)? sealed::Index for $T {
            fn item(self) -> SliceItem {
                sealed::Range::stepped(self, 1)
            }
        }
    )*};
}

fn at(index: impl Axis) -> Option<i128> {
    Some(index.number().0)
}

ranges! {
    RangeFull: |_| None, None, false;
    Range<A> where A: |range| at(range.start), at(range.end), false;
    RangeFrom<A> where A: |range| at(range.start), None, false;
    RangeTo<A> where A: |range| None, at(range.end), false;
    RangeInclusive<A> where A: |range| at(*range.start()), at(*range.end()), true;
    RangeToInclusive<A> where A: |range| None, at(range.end), true;
}

/// The view of `layout` that `items` describe.
pub fn select_region(layout: &Layout, items: &[SliceItem]) -> Result<Layout> {
    let ellipses = items.iter().filter(|item| **item == SliceItem::Ellipsis).count();
    let named = items.iter().filter(|item| matches!(item, SliceItem::Index(_) | SliceItem::Range { .. })).count();
    ensure!(ellipses <= 1, InvalidArgument, "a slice can have only one `...`");
    ensure!(named <= layout.shape.len(), Shape, "{named} indices are too many for shape {:?}", layout.shape);
    let (mut axis, mut offset, mut axes) = (0, layout.offset as i128, Vec::new());
    let whole = |axis: usize| (layout.shape[axis], layout.strides[axis]);
    for item in items.iter().chain((ellipses == 0).then_some(&SliceItem::Ellipsis)) {
        let (len, stride) = layout.shape.get(axis).map_or((0, 0), |&len| (len as i128, layout.strides[axis] as i128));
        let from_start = |index: i128| if index < 0 { index + len } else { index };
        match *item {
            SliceItem::NewAxis => axes.push((1, 0)),
            SliceItem::Ellipsis => {
                axes.extend((axis..).take(layout.shape.len() - named).map(whole));
                axis += layout.shape.len() - named;
            }
            SliceItem::Index(index) => {
                ensure!(
                    (-len..len).contains(&index),
                    Index,
                    "index {index} is out of range for axis {axis} of length {len}"
                );
                (offset, axis) = (offset + from_start(index) * stride, axis + 1);
            }
            SliceItem::Range { start, end, inclusive, step } => {
                ensure!(step != 0, InvalidArgument, "the step of axis {axis} is 0");
                let (first, past) = if step > 0 { (0, len) } else { (len - 1, -1) };
                let clamp = |index: i128| index.clamp(first.min(past), first.max(past));
                let start = start.map_or(first, |start| clamp(from_start(start)));
                let end = end.map_or(past, |end| clamp(from_start(end) + i128::from(inclusive) * step.signum()));
                let count = ((end - start + step - step.signum()) / step).max(0);
                axes.push((count as usize, if count > 1 { (step * stride) as isize } else { stride as isize }));
                (offset, axis) = (offset + start * stride, axis + 1);
            }
        }
    }
    let (shape, strides): (Dims, Strides) = axes.into_iter().unzip();
    check_shape(&shape)?;
    Ok(Layout { offset: if shape.contains(&0) { 0 } else { offset as usize }, shape, strides })
}
