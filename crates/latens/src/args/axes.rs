//! Axes, counted from either end.

use std::ops::RangeFull;

use latens_ir::{Dims, Result, ensure};
use smallvec::SmallVec;

/// One axis: an integer, where -1 is the last.
pub trait Axis: sealed::Axis {}

/// The axes of a reduction: an [`Axis`], an array, slice or `Vec` of them, `..` for all, or
/// [`Keep`] around any of those.
pub trait Axes: sealed::Axes {}

/// Keeps the reduced axes, with length 1: `x.sum(Keep(-1))`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Keep<A>(pub A);

/// An axis that has not been checked against a shape.
#[derive(Clone, Copy)]
pub struct AxisNumber(pub i128);

impl AxisNumber {
    /// Its position among `rank` axes.
    pub fn among(self, rank: usize) -> Result<usize> {
        let (axis, count) = (self.0, rank as i128);
        ensure!(rank > 0, Shape, "axis {axis} is out of range for a scalar, which has no axes");
        ensure!(
            (-count..count).contains(&axis),
            Shape,
            "axis {axis} is out of range for {rank} axes; use -{rank} to {}",
            rank - 1
        );
        Ok(if axis < 0 { axis + count } else { axis } as usize)
    }
}

/// Axes that have not been checked against a shape.
#[derive(Clone)]
pub struct AxisList {
    /// `None` for all.
    axes: Option<SmallVec<[AxisNumber; 2]>>,
    pub keep: bool,
}

impl AxisList {
    /// Whether this is `..`.
    pub fn is_all(&self) -> bool {
        self.axes.is_none()
    }

    /// The same axes, kept with length 1 or not.
    pub fn keeping(&self, keep: bool) -> AxisList {
        AxisList { keep, ..self.clone() }
    }

    /// Their positions among `rank` axes, in the order given.
    pub fn among(&self, rank: usize) -> Result<Dims> {
        let Some(axes) = &self.axes else { return Ok((0..rank).collect()) };
        let mut positions = Dims::new();
        for axis in axes {
            let position = axis.among(rank)?;
            ensure!(!positions.contains(&position), Shape, "axis {position} is given twice");
            positions.push(position);
        }
        Ok(positions)
    }
}

pub fn list_of(axes: impl Axes) -> AxisList {
    axes.list()
}

mod sealed {
    pub trait Axis: Copy {
        fn number(self) -> super::AxisNumber;
    }

    pub trait Axes {
        fn list(&self) -> super::AxisList;
    }
}

macro_rules! integers {
    ($($T:ty),*) => {$(
        impl sealed::Axis for $T {
            fn number(self) -> AxisNumber {
                AxisNumber(self as i128)
            }
        }

        impl sealed::Axes for $T {
            fn list(&self) -> AxisList {
                AxisList { axes: Some(SmallVec::from_slice(&[AxisNumber(*self as i128)])), keep: false }
            }
        }

        impl Axis for $T {}
    )*};
}

integers!(i32, i64, isize, usize);

impl<A: Axis> sealed::Axes for [A] {
    fn list(&self) -> AxisList {
        AxisList { axes: Some(self.iter().map(|axis| axis.number()).collect()), keep: false }
    }
}

impl<A: Axis, const N: usize> sealed::Axes for [A; N] {
    fn list(&self) -> AxisList {
        self[..].list()
    }
}

impl<A: Axis> sealed::Axes for Vec<A> {
    fn list(&self) -> AxisList {
        self[..].list()
    }
}

impl<A: sealed::Axes + ?Sized> sealed::Axes for &A {
    fn list(&self) -> AxisList {
        A::list(self)
    }
}

impl sealed::Axes for RangeFull {
    fn list(&self) -> AxisList {
        AxisList { axes: None, keep: false }
    }
}

impl<A: Axes> sealed::Axes for Keep<A> {
    fn list(&self) -> AxisList {
        AxisList { keep: true, ..self.0.list() }
    }
}

impl sealed::Axes for AxisList {
    fn list(&self) -> AxisList {
        self.clone()
    }
}

impl<A: sealed::Axes> Axes for A {}
