//! Elements, scalars and operands.

use half::{bf16, f16};
use latens_ir::{DType, Number};

use crate::Tensor;

/// A Rust type that a tensor can hold: one for each [`DType`].
pub trait Element: Scalar + sealed::Element {
    /// Its dtype.
    const DTYPE: DType;
}

/// A Rust number that can stand beside a tensor: any [`Element`], or a `usize`.
pub trait Scalar: sealed::Scalar {}

/// The other side of an element-wise op: a tensor, a [`Scalar`], or a reference to either.
///
/// A scalar takes the tensor's dtype if it is of the same kind (bool, integer, float) or a lower
/// one. A float beside integers gives `F32`, and an integer beside bools gives `I64`.
pub trait Operand: sealed::Operand {}

/// An operand, with its Rust type gone.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Tensor(&'a Tensor),
    Scalar(Number),
}

mod sealed {
    use super::{Argument, Number};

    pub trait Element: bytemuck::NoUninit + Send + Sync {
        /// The type that its bytes are read as.
        type Raw: bytemuck::Pod;
        fn from_raw(raw: Vec<Self::Raw>) -> Vec<Self>;
    }

    pub trait Scalar: Copy + 'static {
        fn to_number(self) -> Number;
        /// The same value, if this type holds it exactly.
        fn from_number(number: Number) -> Option<Self>;
    }

    pub trait Operand {
        fn argument(&self) -> Argument<'_>;
    }
}

macro_rules! scalar {
    ($T:ty, |$value:ident| $to:expr, |$number:ident| $from:expr) => {
        impl sealed::Scalar for $T {
            #[inline]
            fn to_number(self) -> Number {
                let $value = self;
                $to
            }

            fn from_number($number: Number) -> Option<$T> {
                $from
            }
        }

        impl sealed::Operand for $T {
            #[inline]
            fn argument(&self) -> Argument<'_> {
                Argument::Scalar(sealed::Scalar::to_number(*self))
            }
        }

        impl Scalar for $T {}
        impl Operand for $T {}
    };
}

macro_rules! elements {
    ($($T:ty: $dtype:ident, $kind:ident;)*) => {$(
        scalar!($T, |value| Number::$kind(value.into()), |number| {
            let bytes = number.encode_exactly(DType::$dtype)?.to_le_bytes();
            Some(bytemuck::pod_read_unaligned(&bytes[..size_of::<$T>()]))
        });

        impl sealed::Element for $T {
            type Raw = $T;

            fn from_raw(raw: Vec<$T>) -> Vec<$T> {
                raw
            }
        }

        impl Element for $T {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements! {
    u8: U8, Integer;
    i32: I32, Integer;
    u32: U32, Integer;
    i64: I64, Integer;
    f16: F16, Float;
    bf16: BF16, Float;
    f32: F32, Float;
    f64: F64, Float;
}

scalar!(usize, |value| Number::Integer(value as i128), |number| number.to_integer()?.try_into().ok());
scalar!(bool, |value| Number::Bool(value), |number| number.encode(DType::Bool).map(|bit| bit == 1));

impl sealed::Element for bool {
    type Raw = u8;

    fn from_raw(raw: Vec<u8>) -> Vec<bool> {
        raw.into_iter().map(|byte| byte != 0).collect()
    }
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Operand for Tensor {
    #[inline]
    fn argument(&self) -> Argument<'_> {
        Argument::Tensor(self)
    }
}

impl<T: Operand> sealed::Operand for &T {
    #[inline]
    fn argument(&self) -> Argument<'_> {
        T::argument(self)
    }
}

impl Operand for Tensor {}
impl<T: Operand> Operand for &T {}
