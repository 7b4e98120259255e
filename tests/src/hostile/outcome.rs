//! The tensors in whatever a public function returns.

use std::collections::BTreeMap;
use std::ops::Range;

use latens::linalg::{Eigh, Lstsq, Polar, PolarOptions, Qr, Slogdet, Svd};
use latens::ndarray::ArrayD;
use latens::random::Rng;
use latens::shard::{Mesh, MeshStats, Placement, World};
use latens::testing::Paused;
use latens::{AsyncError, AsyncLevel, DType, Device, Error, ErrorKind, Result, SliceItem, Stats, Tensor, Unique};

pub trait Outcome {
    fn tensors(&self) -> Result<Vec<Tensor>> {
        Ok(Vec::new())
    }
}

macro_rules! outcomes {
    ($($T:ty),*; $($Struct:ident { $($field:ident),* })*) => {
        $(impl Outcome for $T {})*
        $(impl Outcome for $Struct {
            fn tensors(&self) -> Result<Vec<Tensor>> {
                Ok(vec![$(self.$field.clone()),*])
            }
        })*
    };
}

outcomes! {
    (), bool, u8, i64, u64, usize, f32, f64, str, String, Range<usize>, ArrayD<f32>, std::panic::Location<'_>,
    AsyncError, AsyncLevel, DType, Device, Error, ErrorKind, Mesh, MeshStats, Paused, Placement, PolarOptions, Rng,
    SliceItem, Stats, World;
    Eigh { eigenvalues, eigenvectors }
    Lstsq { solution, residuals, rank, singular_values }
    Polar { u, h }
    Qr { q, r }
    Slogdet { sign, logabsdet }
    Svd { u, s, vh }
    Unique { values, indices, inverse_indices, counts }
}

fn of_all<'a, T: Outcome + 'a>(parts: impl IntoIterator<Item = &'a T>) -> Result<Vec<Tensor>> {
    parts.into_iter().map(T::tensors).collect::<Result<Vec<_>>>().map(|all| all.concat())
}

macro_rules! collections {
    ($([$($generics:tt)*] $T:ty),*) => {$(
        impl<T: Outcome, $($generics)*> Outcome for $T {
            fn tensors(&self) -> Result<Vec<Tensor>> {
                of_all(self)
            }
        }
    )*};
}

collections!([] [T], [const N: usize] [T; N], [] Vec<T>, [] Option<T>);

impl Outcome for Tensor {
    fn tensors(&self) -> Result<Vec<Tensor>> {
        Ok(vec![self.clone()])
    }
}

impl Outcome for BTreeMap<String, Tensor> {
    fn tensors(&self) -> Result<Vec<Tensor>> {
        of_all(self.values())
    }
}

impl<A: Outcome, B: Outcome> Outcome for (A, B) {
    fn tensors(&self) -> Result<Vec<Tensor>> {
        Ok([self.0.tensors()?, self.1.tensors()?].concat())
    }
}

impl<T: Outcome> Outcome for Result<T> {
    fn tensors(&self) -> Result<Vec<Tensor>> {
        self.as_ref().map_err(Clone::clone)?.tensors()
    }
}

impl<T: Outcome + ?Sized> Outcome for &T {
    fn tensors(&self) -> Result<Vec<Tensor>> {
        T::tensors(self)
    }
}
