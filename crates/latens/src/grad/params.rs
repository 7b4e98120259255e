//! The collections of tensors that a gradient can be taken for.

use std::collections::BTreeMap;

use crate::Tensor;

/// A [`Tensor`], a slice, array or `Vec` of them, or a `BTreeMap<String, Tensor>`.
pub trait Params: sealed::Params<Gradients = <Self as Params>::Grads> {
    /// Their gradients: a `Tensor`, a `Vec` for any sequence, or a map with the same names.
    type Grads;
}

impl<P: sealed::Params + ?Sized> Params for P {
    type Grads = P::Gradients;
}

mod sealed {
    use crate::Tensor;

    pub trait Params {
        type Gradients;

        fn tensors(&self) -> Vec<&Tensor>;

        /// What an error calls number `at`.
        fn name(&self, at: usize) -> String {
            at.to_string()
        }

        /// Calls `function` on a collection like this, of other tensors.
        fn with<T>(&self, tensors: Vec<Tensor>, function: impl FnOnce(&Self) -> T) -> T;

        fn grads(&self, tensors: Vec<Tensor>) -> Self::Gradients;
    }
}

impl sealed::Params for Tensor {
    type Gradients = Tensor;

    fn tensors(&self) -> Vec<&Tensor> {
        vec![self]
    }

    fn with<T>(&self, tensors: Vec<Tensor>, function: impl FnOnce(&Self) -> T) -> T {
        function(&tensors[0])
    }

    fn grads(&self, mut tensors: Vec<Tensor>) -> Tensor {
        tensors.swap_remove(0)
    }
}

macro_rules! sequences {
    ($($(const $N:ident:)? $T:ty => |$tensors:ident| $like:expr;)*) => {$(
        impl$(<const $N: usize>)? sealed::Params for $T {
            type Gradients = Vec<Tensor>;

            fn tensors(&self) -> Vec<&Tensor> {
                self.iter().collect()
            }

            fn with<T>(&self, $tensors: Vec<Tensor>, function: impl FnOnce(&Self) -> T) -> T {
                function(&$like)
            }

            fn grads(&self, tensors: Vec<Tensor>) -> Vec<Tensor> {
                tensors
            }
        }
    )*};
}

sequences! {
    [Tensor] => |tensors| tensors;
    Vec<Tensor> => |tensors| tensors;
    const N: [Tensor; N] => |tensors| std::array::from_fn(|at| tensors[at].clone());
}

impl sealed::Params for BTreeMap<String, Tensor> {
    type Gradients = Self;

    fn tensors(&self) -> Vec<&Tensor> {
        self.values().collect()
    }

    fn name(&self, at: usize) -> String {
        self.keys().nth(at).map(|name| format!("{name:?}")).unwrap_or_default()
    }

    fn with<T>(&self, tensors: Vec<Tensor>, function: impl FnOnce(&Self) -> T) -> T {
        function(&self.grads(tensors))
    }

    fn grads(&self, tensors: Vec<Tensor>) -> Self {
        self.keys().cloned().zip(tensors).collect()
    }
}
