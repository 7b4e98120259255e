//! The target of a reshape.

use latens_ir::layout::{check_shape, numel};
use latens_ir::{Dims, Result, ensure, err};
use smallvec::SmallVec;

use super::Axis;
use crate::Tensor;

/// The new shape for [`Tensor::reshape`]: an array, slice or `Vec` of `usize`; signed integers or a
/// mixed tuple, where one length may be -1; or a tensor of integers or whole floats.
pub trait NewShape: sealed::NewShape {}

impl<T: sealed::NewShape> NewShape for T {}

pub enum ShapeSource<'a> {
    Lengths(SmallVec<[i128; 4]>),
    Tensor(&'a Tensor),
}

mod sealed {
    pub trait NewShape {
        fn source(&self) -> super::ShapeSource<'_>;
    }
}

macro_rules! sequences {
    ($([$($generics:tt)*] $T:ty),*) => {$(
        impl<$($generics)*> sealed::NewShape for $T {
            fn source(&self) -> ShapeSource<'_> {
                ShapeSource::Lengths(self.iter().map(|&len| len as i128).collect())
            }
        }
    )*};
}

// Signed arrays start at length 1, so that `[]` can only be an array of `usize`.
macro_rules! signed {
    ($($T:ty),*) => {$(
        sequences!([] [$T], [] Vec<$T>, [] [$T; 1], [] [$T; 2], [] [$T; 3], [] [$T; 4], [] [$T; 5], [] [$T; 6], [] [$T; 7], [] [$T; 8]);
    )*};
}

sequences!([] [usize], [] Vec<usize>, [const N: usize] [usize; N]);
signed!(i32, i64, isize);

macro_rules! tuples {
    () => {};
    ($First:ident $($Rest:ident)*) => {
        impl<$First: Axis, $($Rest: Axis),*> sealed::NewShape for ($First, $($Rest),*) {
            #[allow(non_snake_case)]
            fn source(&self) -> ShapeSource<'_> {
                let ($First, $($Rest),*) = *self;
                ShapeSource::Lengths([$First.number().0, $($Rest.number().0),*].into_iter().collect())
            }
        }
        tuples!($($Rest)*);
    };
}

tuples!(A B C D E F G H);

impl sealed::NewShape for Tensor {
    fn source(&self) -> ShapeSource<'_> {
        ShapeSource::Tensor(self)
    }
}

impl<T: sealed::NewShape + ?Sized> sealed::NewShape for &T {
    fn source(&self) -> ShapeSource<'_> {
        T::source(self)
    }
}

/// The shape that `lengths` gives to the elements of `shape`.
pub fn resolve_shape(shape: &[usize], lengths: &[i128]) -> Result<Dims> {
    let (count, unknown) = (numel(shape), lengths.iter().filter(|&&len| len == -1).count());
    let mismatch = || {
        err!(
            Shape,
            "the {count} elements of shape {shape:?} cannot take shape {lengths:?}; the lengths must multiply to that"
        )
    };
    ensure!(unknown <= 1, Shape, "shape {lengths:?} has more than one -1; give all lengths but one");
    let given = |&len: &i128| if len == -1 { Some(1) } else { usize::try_from(len).ok() };
    let mut resolved: Dims = lengths.iter().map(given).collect::<Option<_>>().ok_or_else(mismatch)?;
    let product = resolved.iter().try_fold(1_usize, |product, &len| product.checked_mul(len)).ok_or_else(mismatch)?;
    match lengths.iter().position(|&len| len == -1) {
        Some(at) if product != 0 && count.is_multiple_of(product) => resolved[at] = count / product,
        None if product == count => {}
        _ => return Err(mismatch()),
    }
    check_shape(&resolved).map(|()| resolved)
}
