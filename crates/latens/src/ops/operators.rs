//! Rust's operators. One that fails gives a tensor that holds the error.

use std::ops::{
    Add, AddAssign, BitAnd, BitAndAssign, BitOr, BitOrAssign, BitXor, BitXorAssign, Div, DivAssign, Mul, MulAssign,
    Neg, Not, Rem, RemAssign, Sub, SubAssign,
};

use latens_ir::{MapOp, Number};
use latens_runtime::Value;

use super::map::{map, promote, try_update};
use crate::args::Argument;
use crate::{Complex, Error, Operand, Scalar, Tensor};

#[track_caller]
#[inline]
fn operator<const N: usize>(op: MapOp, tensor: &Tensor, arguments: [Argument; N]) -> Tensor {
    map(op.name(), op, arguments).unwrap_or_else(|error| failed(op, tensor, &arguments, error))
}

#[cold]
fn failed(op: MapOp, tensor: &Tensor, arguments: &[Argument], error: Error) -> Tensor {
    let promoted = promote(arguments);
    Tensor::plain(Value::failed(&tensor.device().0, op.compute_dtype(promoted).unwrap_or(promoted), error))
}

/// Replaces `tensor` by the result of `op` on it and `other`.
#[track_caller]
fn update(tensor: &mut Tensor, op: MapOp, other: Argument, is_first: bool) {
    if !try_update(tensor, op, other, is_first) {
        let own = Argument::Tensor(tensor);
        *tensor = operator(op, tensor, if is_first { [own, other] } else { [other, own] });
    }
}

#[inline]
fn number_of(scalar: impl Scalar) -> Number {
    scalar.to_number()
}

macro_rules! binary {
    ($($op:ident: $Trait:ident $method:ident, $Assign:ident $assign:ident;)*) => {$(
        impl<R: Operand> $Assign<R> for Tensor {
            #[track_caller]
            #[inline]
            fn $assign(&mut self, right: R) {
                update(self, MapOp::$op, right.argument(), true);
            }
        }

        impl<R: Operand> $Trait<R> for Tensor {
            type Output = Tensor;

            #[track_caller]
            #[inline]
            fn $method(mut self, right: R) -> Tensor {
                self.$assign(right);
                self
            }
        }

        impl<R: Operand> $Trait<R> for &Tensor {
            type Output = Tensor;

            #[track_caller]
            #[inline]
            fn $method(self, right: R) -> Tensor {
                operator(MapOp::$op, self, [Argument::Tensor(self), right.argument()])
            }
        }

        // Any more types on the left would make `(2.0 * &x).exp()` ambiguous.
        binary!(@scalar $op, $Trait, $method, [] f64);
        binary!(@scalar $op, $Trait, $method, [] i64);
        binary!(@scalar $op, $Trait, $method, [T] Complex<T>);
    )*};
    (@scalar $op:ident, $Trait:ident, $method:ident, [$($T:ident)?] $Left:ty) => {
        impl<$($T)?> $Trait<Tensor> for $Left where $Left: Scalar {
            type Output = Tensor;

            #[track_caller]
            #[inline]
            fn $method(self, mut right: Tensor) -> Tensor {
                update(&mut right, MapOp::$op, Argument::Scalar(number_of(self)), false);
                right
            }
        }

        impl<$($T)?> $Trait<&Tensor> for $Left where $Left: Scalar {
            type Output = Tensor;

            #[track_caller]
            #[inline]
            fn $method(self, right: &Tensor) -> Tensor {
                operator(MapOp::$op, right, [Argument::Scalar(number_of(self)), Argument::Tensor(right)])
            }
        }
    };
}

binary! {
    Add: Add add, AddAssign add_assign;
    Sub: Sub sub, SubAssign sub_assign;
    Mul: Mul mul, MulAssign mul_assign;
    Div: Div div, DivAssign div_assign;
    Rem: Rem rem, RemAssign rem_assign;
    And: BitAnd bitand, BitAndAssign bitand_assign;
    Or: BitOr bitor, BitOrAssign bitor_assign;
    Xor: BitXor bitxor, BitXorAssign bitxor_assign;
}

macro_rules! unary {
    ($($Trait:ident $method:ident $T:ty;)*) => {$(
        impl $Trait for $T {
            type Output = Tensor;

            #[track_caller]
            fn $method(self) -> Tensor {
                let tensor: &Tensor = &self;
                operator(MapOp::$Trait, tensor, [Argument::Tensor(tensor)])
            }
        }
    )*};
}

unary! {
    Neg neg Tensor;
    Neg neg &Tensor;
    Not not Tensor;
    Not not &Tensor;
}

macro_rules! folds {
    ($($Trait:ident $method:ident $op:ident $(&$life:lifetime)? Tensor;)*) => {$(
        /// From the left. With no tensor to tell a shape and a device, the result holds an error. An error
        /// names a line of the standard library, which does not pass its caller's on.
        impl$(<$life>)? std::iter::$Trait<$(&$life)? Tensor> for Tensor {
            #[track_caller]
            fn $method<I: Iterator<Item = $(&$life)? Tensor>>(mut tensors: I) -> Tensor {
                let Some(mut all) = tensors.next().map(|first| AsRef::<Tensor>::as_ref(&first).clone()) else {
                    return of_nothing(stringify!($method));
                };
                for tensor in tensors {
                    update(&mut all, MapOp::$op, Argument::Tensor(tensor.as_ref()), true);
                }
                all
            }
        }
    )*};
}

folds! {
    Sum sum Add Tensor;
    Sum sum Add &'a Tensor;
    Product product Mul Tensor;
    Product product Mul &'a Tensor;
}

#[track_caller]
fn of_nothing(name: &'static str) -> Tensor {
    let error = latens_ir::err!(InvalidArgument, "there is no tensor to start from; use fold, with one of your own");
    let device = crate::Device::cpu().expect("a failed tensor needs a device, and the CPU's thread did not start");
    Tensor::plain(Value::failed(&device.0, crate::DType::F32, error.at(latens_ir::Site::here(name))))
}
