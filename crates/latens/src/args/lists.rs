//! Arguments that are one or several: the tensors of a join, and the shifts of a roll.

use smallvec::SmallVec;

use super::Axis;
use crate::Tensor;

type Distances = SmallVec<[i128; 2]>;

/// The tensors of a join: anything that iterates over tensors or references to them, or a tuple that mixes the two, as
/// in `(&a, b.exp()?)`. `Form` is inferred.
pub trait Tensors<Form>: sealed::Tensors<Form> {}

/// How far to roll: an integer, or an array, slice or `Vec` of them.
pub trait Shifts: sealed::Shifts {}

impl<T: sealed::Tensors<Form>, Form> Tensors<Form> for T {}
impl<T: sealed::Shifts> Shifts for T {}

mod sealed {
    pub trait Tensors<Form> {
        fn items(self) -> impl IntoIterator<Item: AsRef<crate::Tensor>>;
    }

    pub trait Shifts {
        fn distances(&self) -> super::Distances;
    }

    pub struct Iterated;
    pub struct Tuple;
}

impl<I: IntoIterator<Item: AsRef<Tensor>>> sealed::Tensors<sealed::Iterated> for I {
    fn items(self) -> impl IntoIterator<Item: AsRef<Tensor>> {
        self
    }
}

macro_rules! tuples {
    ($(($($at:tt $T:ident),*))*) => {$(
        impl<$($T: AsRef<Tensor>),*> sealed::Tensors<sealed::Tuple> for ($($T,)*) {
            fn items(self) -> impl IntoIterator<Item: AsRef<Tensor>> {
                [$(self.$at.as_ref().clone()),*]
            }
        }
    )*};
}

tuples! {
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
}

macro_rules! integers {
    ($($T:ty),*) => {$(
        impl sealed::Shifts for $T {
            fn distances(&self) -> Distances {
                Distances::from_slice(&[*self as i128])
            }
        }
    )*};
}

integers!(i32, i64, isize, usize);

macro_rules! sequences {
    ($($(const $N:ident:)? $T:ty;)*) => {$(
        impl<A: Axis $(, const $N: usize)?> sealed::Shifts for $T {
            fn distances(&self) -> Distances {
                self.iter().map(|shift| shift.number().0).collect()
            }
        }
    )*};
}

sequences! {
    &[A];
    Vec<A>;
    &Vec<A>;
    const N: [A; N];
}
