//! Element types and how they promote.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `bool`
    Bool,
    /// `u8`
    U8,
    /// `i32`
    I32,
    /// `u32`
    U32,
    /// `i64`
    I64,
    /// IEEE half precision
    F16,
    /// bfloat16
    BF16,
    /// `f32`
    F32,
    /// `f64`
    F64,
}

/// The families of dtypes, from lowest to highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Truth values.
    Bool,
    /// Whole numbers.
    Integer,
    /// Floating-point numbers.
    Float,
}

impl DType {
    /// Every dtype.
    pub const ALL: [DType; 9] = {
        use DType::*;
        [Bool, U8, I32, U32, I64, F16, BF16, F32, F64]
    };

    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether this is one of the four floating-point dtypes.
    pub const fn is_float(self) -> bool {
        matches!(self.kind(), Kind::Float)
    }

    /// Whether this is one of the four integer dtypes.
    pub const fn is_integer(self) -> bool {
        matches!(self.kind(), Kind::Integer)
    }

    /// The dtype of an op on both, as in PyTorch's `promote_types`. `I32` with `U32` gives `I64`.
    ///
    /// ```
    /// # use latens_ir::DType;
    /// assert_eq!(DType::I64.promote(DType::F16), DType::F16);
    /// ```
    pub fn promote(self, other: DType) -> DType {
        match (self, other) {
            (Self::I32, Self::U32) | (Self::U32, Self::I32) => Self::I64,
            (Self::F16, Self::BF16) | (Self::BF16, Self::F16) => Self::F32,
            _ if (self.kind(), self.size()) >= (other.kind(), other.size()) => self,
            _ => other,
        }
    }

    #[doc(hidden)]
    pub const fn kind(self) -> Kind {
        match self {
            Self::Bool => Kind::Bool,
            Self::U8 | Self::I32 | Self::U32 | Self::I64 => Kind::Integer,
            Self::F16 | Self::BF16 | Self::F32 | Self::F64 => Kind::Float,
        }
    }

    /// The dtype that arithmetic on this one runs in: the two 16-bit floats are only stored.
    #[doc(hidden)]
    pub const fn widened(self) -> DType {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            other => other,
        }
    }

    /// This dtype if it is a float, or else the default float.
    #[doc(hidden)]
    pub const fn or_float(self) -> DType {
        if self.is_float() { self } else { Self::F32 }
    }

    /// The next dtype on the way of a cast to `target`. Back ends convert 16-bit floats only to
    /// and from `F32`, and from `F64`.
    #[doc(hidden)]
    pub fn cast_step(self, target: DType) -> DType {
        if self.widened() != self {
            Self::F32
        } else if target.widened() == target || self.is_float() {
            target
        } else if self.size() == 1 {
            Self::F32
        } else {
            Self::F64
        }
    }
}

/// Prints the Rust type, such as `f32`.
impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["bool", "u8", "i32", "u32", "i64", "f16", "bf16", "f32", "f64"][*self as usize])
    }
}
