//! The vector loop of each scalar op and each cast.

use std::hint::select_unpredictable as select;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use latens_ir::number::round_to_odd;
use latens_ir::{DType, MapOp, Result, err, f8e4m3, f8e5m2};

use crate::compound::Compound;
use crate::elementary::{Elementary, or_else};
use crate::lanes::{LANES, Loop, by_width, chunk_loop, scalar_loop};
use crate::math::{IntegerMath, Real};

/// Expands to the loop of `$body` for whichever of the listed dtypes `$dtype` is, with `T` as the
/// element type, and to `None` for any other. `Bool` is a `u8`.
macro_rules! among {
    ($dtype:ident, [$($name:pat => $T:ty),*], $R:ty, $function:tt) => {
        match $dtype {
            $($name => { type T = $T; Some(among!(@loop $R, $function)) })*
            _ => None,
        }
    };
    (@loop $R:ty, {$($function:tt)+}) => { scalar_loop!(T, T => $R, $($function)+) };
}

macro_rules! integers {
    ($dtype:ident => $R:ty, $($function:tt)+) => {
        among!($dtype, [DType::Bool | DType::U8 => u8, DType::I32 => i32, DType::U32 => u32, DType::I64 => i64, DType::U64 => u64], $R, {$($function)+})
    };
}

/// The integers, for an op whose bits do not depend on whether they are signed.
macro_rules! words {
    ($dtype:ident => $R:ty, $($function:tt)+) => {
        among!($dtype, [DType::Bool | DType::U8 => u8, DType::I32 | DType::U32 => u32, DType::I64 | DType::U64 => u64], $R, {$($function)+})
    };
}

macro_rules! floats {
    ($dtype:ident => $R:ty, $($function:tt)+) => {
        among!($dtype, [DType::F32 => f32, DType::F64 => f64], $R, {$($function)+})
    };
}

macro_rules! numbers {
    ($($all:tt)+) => { integers!($($all)+).or(floats!($($all)+)) };
}

/// A function that `libm` computes, one element at a time.
macro_rules! portable {
    ($dtype:ident, $function:ident, $($operand:ident),+) => {
        floats!($dtype => T, |$($operand),+| libm::Libm::<T>::$function($($operand),+))
    };
}

/// A function whose usual cases are vectorised. A general form, which is mostly `libm`'s, computes the others.
macro_rules! mostly {
    ($dtype:ident, $function:ident($($operand:ident),+), |$a:ident, $b:ident| $usual:expr) => {
        mostly!($dtype, |$a, $b| $usual, libm::Libm::<T>::$function($($operand),+))
    };
    ($dtype:ident, |$a:ident, $b:ident| $usual:expr, $general:expr) => {
        match $dtype {
            DType::F32 => Some(mostly!(@loop f32, |$a, $b| $usual, $general)),
            DType::F64 => Some(mostly!(@loop f64, |$a, $b| $usual, $general)),
            _ => None,
        }
    };
    (@loop $T:ty, |$a:ident, $b:ident| $usual:expr, $general:expr) => {{
        type T = $T;
        chunk_loop!(T, T => T, |first, second, _| or_else([first, second], #[inline(always)] |$a, $b| $usual, |$a, $b| $general))
    }};
}

/// The loop of a lowered op that works in `t`.
#[rustfmt::skip]
pub fn map(op: MapOp, t: DType) -> Result<Loop> {
    let found = match op {
        MapOp::Copy => Some(by_width!(t.width(), T => scalar_loop!(T, T => T, |a| a))),
        MapOp::Select => Some(by_width!(t.width(), T => scalar_loop!(u8, T => T, |a, b, c| if a != 0 { b } else { c }))),
        MapOp::Add => words!(t => T, |a, b| a.wrapping_add(b)).or(floats!(t => T, |a, b| a + b)),
        MapOp::Sub => words!(t => T, |a, b| a.wrapping_sub(b)).or(floats!(t => T, |a, b| a - b)),
        MapOp::Mul => words!(t => T, |a, b| a.wrapping_mul(b)).or(floats!(t => T, |a, b| a * b)),
        MapOp::MulAdd => words!(t => T, |a, b, c| a.wrapping_mul(b).wrapping_add(c)).or(floats!(t => T, |a, b, c| a.mul_add(b, c))),
        MapOp::Div => floats!(t => T, |a, b| a / b),
        MapOp::FloorDiv => integers!(t => T, |a, b| a.floor_div_rem(b).0).or(mostly!(t, |a, b| a.usual_floor_div_rem(b).0, a.floor_div_rem(b).0)),
        MapOp::Rem => integers!(t => T, |a, b| a.floor_div_rem(b).1).or(mostly!(t, |a, b| a.usual_floor_div_rem(b).1, a.floor_div_rem(b).1)),
        MapOp::Neg => words!(t => T, |a| a.wrapping_neg()).or(floats!(t => T, |a| -a)),
        MapOp::Maximum => integers!(t => T, |a, b| a.max(b)).or(floats!(t => T, |a, b| a.larger(b))),
        MapOp::Minimum => integers!(t => T, |a, b| a.min(b)).or(floats!(t => T, |a, b| a.smaller(b))),
        MapOp::And => words!(t => T, |a, b| a & b),
        MapOp::Or => words!(t => T, |a, b| a | b),
        MapOp::Xor => words!(t => T, |a, b| a ^ b),
        MapOp::Not if t == DType::Bool => Some(scalar_loop!(u8, u8 => u8, |a| a ^ 1)),
        MapOp::Not => words!(t => T, |a| !a),
        MapOp::Eq => words!(t => u8, |a, b| u8::from(a == b)).or(floats!(t => u8, |a, b| u8::from(a == b))),
        MapOp::Ne => words!(t => u8, |a, b| u8::from(a != b)).or(floats!(t => u8, |a, b| u8::from(a != b))),
        MapOp::Lt => numbers!(t => u8, |a, b| u8::from(a < b)),
        MapOp::Le => numbers!(t => u8, |a, b| u8::from(a <= b)),
        MapOp::Sqrt => floats!(t => T, |a| a.sqrt()),
        MapOp::Exp => floats!(t => T, |a| a.vector_exp()),
        MapOp::Log => floats!(t => T, |a| a.vector_log()),
        MapOp::Tanh => floats!(t => T, |a| a.vector_tanh()),
        MapOp::Abs => integers!(t => T, |a| a.magnitude()).or(floats!(t => T, |a| a.abs())),
        MapOp::Floor => floats!(t => T, |a| a.floor()),
        MapOp::Ceil => floats!(t => T, |a| a.ceil()),
        MapOp::Round => floats!(t => T, |a| a.round_ties_even()),
        MapOp::Trunc => floats!(t => T, |a| a.trunc()),
        MapOp::CopySign => floats!(t => T, |a, b| a.copysign(b)),
        MapOp::ShiftLeft => words!(t => T, |a, b| a.shift_left(b)),
        MapOp::ShiftRight => integers!(t => T, |a, b| a.shift_right(b)),
        MapOp::OrderKey if t == DType::F32 => Some(scalar_loop!(f32, u8 => u32, |a| single_key(a))),
        MapOp::OrderKey => (t == DType::F64).then_some(scalar_loop!(f64, u8 => i64, |a| double_key(a))),
        MapOp::ToBits | MapOp::FromBits => map(MapOp::Copy, t).ok(),
        MapOp::MulHigh => Some(scalar_loop!(u64, u64 => u64, |a, b| ((u128::from(a) * u128::from(b)) >> 64) as u64)),
        MapOp::Pow => integers!(t => T, |a, b| a.power(b)).or(mostly!(t, pow(a, b), |a, b| a.usual_pow(b))),
        MapOp::Erf => floats!(t => T, |a| a.vector_erf()),
        MapOp::Expm1 => mostly!(t, expm1(a), |a, _b| a.usual_expm1()),
        MapOp::Log1p => mostly!(t, log1p(a), |a, _b| a.usual_log1p()),
        MapOp::Log2 => mostly!(t, log2(a), |a, _b| a.usual_log2()),
        MapOp::Log10 => portable!(t, log10, a),
        MapOp::Sin => mostly!(t, sin(a), |a, _b| a.usual_sin()),
        MapOp::Cos => mostly!(t, cos(a), |a, _b| a.usual_cos()),
        MapOp::Tan => mostly!(t, tan(a), |a, _b| a.usual_tan()),
        MapOp::Asin => mostly!(t, asin(a), |a, _b| a.usual_asin()),
        MapOp::Acos => mostly!(t, acos(a), |a, _b| a.usual_acos()),
        MapOp::Atan => mostly!(t, atan(a), |a, _b| a.usual_atan2(1.0)),
        MapOp::Sinh => mostly!(t, sinh(a), |a, _b| a.usual_sinh()),
        MapOp::Cosh => mostly!(t, cosh(a), |a, _b| a.usual_cosh()),
        MapOp::Asinh => portable!(t, asinh, a),
        // libm's gives numbers for large negative arguments.
        MapOp::Acosh => floats!(t => T, |a| if a < 1.0 { T::NAN } else { libm::Libm::<T>::acosh(a) }),
        MapOp::Atanh => portable!(t, atanh, a),
        MapOp::Atan2 => mostly!(t, atan2(a, b), |a, b| a.usual_atan2(b)),
        MapOp::Hypot => mostly!(t, hypot(a, b), |a, b| a.usual_hypot(b)),
        MapOp::Significand => floats!(t => T, |a| a.split().0),
        MapOp::Exponent => floats!(t => T, |a| a.split().1 as T),
        MapOp::Ldexp => floats!(t => T, |a, b| a.ldexp(b as i32)),
        MapOp::MulSignificands => floats!(t => T, |a, b| a.mul_significands(b)),
        MapOp::DivSlope if t == DType::F32 => Some(chunk_loop!(f32, f32 => f32, |a, b, c| f32::div_slopes(a, b, c))),
        MapOp::DivSlope => (t == DType::F64).then_some(chunk_loop!(f64, f64 => f64, |a, b, c| f64::div_slopes(a, b, c))),
        MapOp::HalfPower => floats!(t => T, |a| a.half_power()),
        MapOp::InverseProduct => floats!(t => T, |a, b| a.inverse_product(b)),
        MapOp::Mean => floats!(t => T, |a, b, c| a.mean(b, c)),
        MapOp::RangeScale => floats!(t => T, |a, b| a.range_scale(b)),
        MapOp::SquaredDeviations => floats!(t => T, |a, b, c| a.squared_deviations(b, c)),
        MapOp::ExpDiff => floats!(t => T, |a, b| a.exp_diff(b)),
        MapOp::Sigmoid => floats!(t => T, |a| a.sigmoid()),
        MapOp::TanhSlope => floats!(t => T, |a| a.tanh_slope()),
        MapOp::Gelu => floats!(t => T, |a| a.gelu()),
        MapOp::GeluSlope => floats!(t => T, |a| a.gelu_slope()),
    };
    found.ok_or_else(|| err!(Internal, "the CPU has no {} for {t}", op.name()))
}

/// The loop of one [`DType::cast_step`]. Floats go to integers by truncating and saturating.
#[allow(clippy::unnecessary_cast, reason = "one body serves every source type")]
pub fn cast(from: DType, to: DType) -> Result<Loop> {
    let found = match (from, to) {
        (DType::F16, DType::F32) => Some(chunk_loop!(f16, u8 => f32, |halves, _, _| {
            let mut out = [0.0; LANES];
            halves.convert_to_f32_slice(&mut out);
            out
        })),
        (DType::F32, DType::F16) => Some(chunk_loop!(f32, u8 => f16, |singles, _, _| to_f16(singles))),
        (DType::F64, DType::F16) => Some(chunk_loop!(f64, u8 => f16, |wide, _, _| to_f16(wide.map(round_to_odd)))),
        (DType::BF16, DType::F32) => Some(scalar_loop!(u16, u8 => u32, |a| u32::from(a) << 16)),
        (DType::F32, DType::BF16) => Some(scalar_loop!(f32, u8 => bf16, |a| bf16::from_f32(a))),
        (DType::F64, DType::BF16) => Some(scalar_loop!(f64, u8 => bf16, |a| bf16::from_f32(round_to_odd(a)))),
        (DType::F8E4M3, DType::F32) => Some(scalar_loop!(f8e4m3, u8 => f32, |a| a.to_f32())),
        (DType::F8E5M2, DType::F32) => Some(scalar_loop!(f8e5m2, u8 => f32, |a| a.to_f32())),
        (_, DType::F8E4M3) => floats!(from => f8e4m3, |a| f8e4m3::from_f32(round_to_odd(a as f64))),
        (_, DType::F8E5M2) => floats!(from => f8e5m2, |a| f8e5m2::from_f32(round_to_odd(a as f64))),
        (DType::I8, DType::I32) => Some(scalar_loop!(i8, u8 => i32, |a| a.into())),
        (DType::I8, DType::F32) => Some(scalar_loop!(i8, u8 => f32, |a| a.into())),
        (DType::I16, DType::I32) => Some(scalar_loop!(i16, u8 => i32, |a| a.into())),
        (DType::I16, DType::F32) => Some(scalar_loop!(i16, u8 => f32, |a| a.into())),
        (DType::U16, DType::U32) => Some(scalar_loop!(u16, u8 => u32, |a| a.into())),
        (DType::U16, DType::F32) => Some(scalar_loop!(u16, u8 => f32, |a| a.into())),
        (_, DType::Bool) => words!(from => u8, |a| u8::from(a != 0)).or(floats!(from => u8, |a| u8::from(a != 0.0))),
        _ if to.is_integer() && !from.is_float() => by_width!(to.width(), To => integers!(from => To, |a| a as To)),
        (_, DType::U8) => floats!(from => u8, |a| a as u8),
        (_, DType::I8) => floats!(from => i8, |a| a as i8),
        (_, DType::U16) => floats!(from => u16, |a| a as u16),
        (_, DType::I16) => floats!(from => i16, |a| a as i16),
        (_, DType::U32) => floats!(from => u32, |a| a as u32),
        (_, DType::I32) => floats!(from => i32, |a| a as i32),
        (_, DType::U64) => floats!(from => u64, |a| a as u64),
        (_, DType::I64) => floats!(from => i64, |a| a as i64),
        (_, DType::F32) => numbers!(from => f32, |a| a as f32),
        (_, DType::F64) => numbers!(from => f64, |a| a as f64),
        _ => None,
    };
    found.ok_or_else(|| err!(Internal, "the CPU has no cast from {from} to {to}"))
}

#[inline(always)]
fn single_key(value: f32) -> u32 {
    let bits = (value + 0.0).to_bits();
    select(value.is_nan(), u32::MAX, bits ^ ((bits.cast_signed() >> 31).cast_unsigned() | 1 << 31))
}

#[inline(always)]
fn double_key(value: f64) -> i64 {
    let bits = (value + 0.0).to_bits().cast_signed();
    select(value.is_nan(), i64::MAX, bits ^ (bits >> 63 & i64::MAX))
}

#[inline(always)]
fn to_f16(singles: [f32; LANES]) -> [f16; LANES] {
    let mut out = [f16::ZERO; LANES];
    out.convert_from_f32_slice(&singles);
    out
}
