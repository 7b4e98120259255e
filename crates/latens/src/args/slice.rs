//! The [`s!`](crate::s) macro, and the region that it describes.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use latens_ir::layout::{MAX_ELEMENTS, MAX_RANK, check_shape};
use latens_ir::{Dims, Layout, Result, Strides, ensure};
use smallvec::SmallVec;

use super::Axis;
use crate::record::{Region, Span};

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
/// Axes after the last item are whole. The two ends of a range may have different types, as in `i..-1`.
#[macro_export]
macro_rules! s {
    (@items [$($done:expr,)*]) => {{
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
        $crate::s!(@items [$($done,)* $crate::SliceItem::range($crate::slice_item!($crate $range), $step),] $($($rest)*)?)
    };
    (@items [$($done:expr,)*] $index:expr $(, $($rest:tt)*)?) => {
        $crate::s!(@items [$($done,)* $crate::SliceItem::of($crate::slice_item!($crate $index)),] $($($rest)*)?)
    };
    (@items $($rest:tt)*) => {
        ::core::compile_error!("each item of s! is an index, a range, `range;step`, `...` or `NewAxis`")
    };
    ($($items:tt)*) => {
        $crate::s!(@items [] $($items)*)
    };
}

/// One item of [`s!`](crate::s). A `Vec` of these serves where the items are not known in advance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

/// What [`s!`](crate::s) makes of a range with two ends. The last field says whether it includes its end.
#[doc(hidden)]
pub struct Ends<A, B>(pub A, pub B, pub bool);

impl<A: Axis, B: Axis> sealed::Range for Ends<A, B> {
    fn stepped(self, step: i128) -> SliceItem {
        SliceItem::Range { start: at(self.0), end: at(self.1), inclusive: self.2, step }
    }
}

impl<A: Axis, B: Axis> sealed::Index for Ends<A, B> {
    fn item(self) -> SliceItem {
        sealed::Range::stepped(self, 1)
    }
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

/// What a slice does next.
enum Pick {
    NewAxis,
    /// It takes these indices of the next axis.
    Range(Span),
    /// It takes this index of the next axis, which goes.
    Index(usize),
}

/// The region of `shape` that `items` describe, and its shape once axes have gone and come.
pub fn select_region(shape: &[usize], items: &[SliceItem]) -> Result<(Region, Dims)> {
    let mut region = Region(SmallVec::new());
    let mut lens = Dims::new();
    for_each_pick(shape, items, |pick| match pick {
        Pick::NewAxis => lens.push(1),
        Pick::Index(index) => region.0.push(Span::from(index, 1)),
        Pick::Range(span) => {
            region.0.push(span);
            lens.push(span.len);
        }
    })?;
    check_shape(&lens).map(|()| (region, lens))
}

/// The same as one view of `layout`.
pub fn select_layout(layout: &Layout, items: &[SliceItem]) -> Result<Layout> {
    let mut view = Layout { shape: Dims::new(), strides: Strides::new(), offset: layout.offset };
    let mut strides = layout.strides.iter().copied();
    for_each_pick(&layout.shape, items, |pick| {
        let (span, stays) = match pick {
            Pick::NewAxis => (Span::from(0, 1), true),
            Pick::Index(index) => (Span::from(index, 1), false),
            Pick::Range(span) => (span, true),
        };
        let stride = if matches!(pick, Pick::NewAxis) { 0 } else { strides.next().expect("the axes were counted") };
        view.offset = view.offset.wrapping_add_signed(span.start as isize * stride);
        if stays {
            view.shape.push(span.len);
            view.strides.push(span.step * stride);
        }
    })?;
    if view.shape.len() > MAX_RANK || view.shape.contains(&0) {
        return check_shape(&view.shape).map(|()| Layout::contiguous(&view.shape));
    }
    Ok(view)
}

#[inline]
fn for_each_pick(shape: &[usize], items: &[SliceItem], mut visit: impl FnMut(Pick)) -> Result<()> {
    let ellipses = items.iter().filter(|item| matches!(item, SliceItem::Ellipsis)).count();
    let named = items.iter().filter(|item| matches!(item, SliceItem::Index(_) | SliceItem::Range { .. })).count();
    ensure!(ellipses <= 1, InvalidArgument, "a slice can have only one `...`, not {ellipses}");
    ensure!(
        named <= shape.len(),
        Shape,
        "{named} indices are too many for shape {shape:?}; give at most one for each axis"
    );
    let mut axis = 0;
    for item in items {
        match *item {
            SliceItem::NewAxis => visit(Pick::NewAxis),
            SliceItem::Ellipsis => {
                shape[axis..][..shape.len() - named].iter().for_each(|&len| visit(Pick::Range(Span::from(0, len))));
                axis += shape.len() - named;
            }
            SliceItem::Index(index) => {
                let len = shape[axis] as i128;
                ensure!(
                    (-len..len).contains(&index),
                    Index,
                    "index {index} is out of range for axis {axis} of length {len}"
                );
                visit(Pick::Index(if index < 0 { index + len } else { index } as usize));
                axis += 1;
            }
            SliceItem::Range { start, end, inclusive, step } => {
                ensure!(step != 0, InvalidArgument, "the step of axis {axis} is 0; it must be above or below");
                visit(Pick::Range(span_of(shape[axis], [start, end], inclusive, step)));
                axis += 1;
            }
        }
    }
    shape[axis..].iter().for_each(|&len| visit(Pick::Range(Span::from(0, len))));
    Ok(())
}

/// The indices of an axis of `len` that a range has.
fn span_of(len: usize, [start, end]: [Option<i128>; 2], inclusive: bool, step: i128) -> Span {
    // No axis is this long, so larger numbers mean the same.
    let narrowed = |number: i128| number.clamp(-2 * MAX_ELEMENTS as i128, 2 * MAX_ELEMENTS as i128) as i64;
    let len = len as i64;
    let step = narrowed(step);
    let from_start = |index: i64| if index < 0 { index + len } else { index };
    let (first, past) = if step > 0 { (0, len) } else { (len - 1, -1) };
    let clamp = |index: i64| index.clamp(first.min(past), first.max(past));
    let start = start.map_or(first, |start| clamp(from_start(narrowed(start))));
    let end = end.map_or(past, |end| clamp(from_start(narrowed(end)) + i64::from(inclusive) * step.signum()));
    let count = if step == 1 { end - start } else { (end - start + step - step.signum()) / step }.max(0) as usize;
    Span {
        start: if count > 0 { start as usize } else { 0 },
        len: count,
        step: if count > 1 { step as isize } else { 1 },
    }
}
