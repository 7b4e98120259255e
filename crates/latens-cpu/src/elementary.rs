//! The usual cases of the elementary functions, without branches or calls, so that loops over them vectorise.
//!
//! Each gives NaN for arguments that it does not cover, and [`or_else`] then asks `libm` for those elements alone.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, LN_2, LOG2_E};
use std::hint::select_unpredictable as select;

use crate::compound::Compound;
use crate::lanes::LANES;
use crate::math::{LN_2_REST, Real, WIDE_ROUNDER, inverse_factorials};

pub trait Elementary: Sized {
    fn usual_sin(self) -> Self;
    fn usual_cos(self) -> Self;
    fn usual_tan(self) -> Self;
    fn usual_asin(self) -> Self;
    fn usual_acos(self) -> Self;
    fn usual_atan2(self, x: Self) -> Self;
    fn usual_expm1(self) -> Self;
    fn usual_log1p(self) -> Self;
    fn usual_log2(self) -> Self;
    fn usual_sinh(self) -> Self;
    fn usual_cosh(self) -> Self;
    fn usual_hypot(self, other: Self) -> Self;
    fn usual_pow(self, exponent: Self) -> Self;
}

/// Applies `usual` to a chunk, and then `general` wherever that gave NaN.
#[inline(always)]
#[allow(clippy::eq_op, reason = "it finds the NaNs of either type")]
pub fn or_else<T: Copy + Default + PartialEq>(
    [a, b]: [[T; LANES]; 2],
    usual: impl Fn(T, T) -> T,
    general: fn(T, T) -> T,
) -> [T; LANES] {
    #[cold]
    #[inline(never)]
    fn repair<T: Copy + PartialEq>([mut out, a, b]: [[T; LANES]; 3], general: fn(T, T) -> T) -> [T; LANES] {
        for lane in 0..LANES {
            if out[lane] != out[lane] {
                out[lane] = general(a[lane], b[lane]);
            }
        }
        out
    }

    let mut out = [T::default(); LANES];
    for lane in 0..LANES {
        out[lane] = usual(a[lane], b[lane]);
    }
    let mut has_nan = false;
    for value in out {
        has_nan |= value != value;
    }
    if has_nan { repair([out, a, b], general) } else { out }
}

/// What π / 2 has beyond the nearest `f64`, in two parts.
const HALF_PI_REST: [f64; 2] = [6.123_233_995_736_766e-17, -1.497_384_904_859_169_8e-33];
/// 1 / k! for k = 2, 3, …
const INVERSE_FACTORIALS: [f64; 16] = inverse_factorials();

/// A positive normal `x` as 2^n (1 + f), with 1 + f within a factor of √2 of 1. It gives n and f.
#[inline(always)]
fn near_one(x: f64) -> (f64, f64) {
    let shifted = x.to_bits().wrapping_add(1_f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let n = f64::from_bits(WIDE_ROUNDER.to_bits() | shifted >> 52) - (WIDE_ROUNDER + 1023.0);
    (n, f64::from_bits((shifted & ((1 << 52) - 1)) + FRAC_1_SQRT_2.to_bits()) - 1.0)
}

/// The sum of 2 z^j / (2 (FIRST + j) + 1) for j below `TERMS`: a tail of the series of 2 atanh(s) / s, for z = s².
#[inline(always)]
fn atanh_tail<const FIRST: usize, const TERMS: usize>(z: f64) -> f64 {
    let term = |j: usize| 2.0 / (2 * (FIRST + j) + 1) as f64;
    let mut sum = term(TERMS - 1);
    for j in (0..TERMS - 1).rev() {
        sum = sum.mul_add(z, term(j));
    }
    sum
}

/// With `x` = n ln 2 + r: n, 2^n, r, and the first `TERMS` terms of e^r - 1 - r. That r is exact for the `f64` `LN_2`.
#[inline(always)]
fn exp_terms<const TERMS: usize>(x: f64) -> [f64; 4] {
    let rounded = x.mul_add(LOG2_E, WIDE_ROUNDER);
    let n = rounded - WIDE_ROUNDER;
    let r = n.mul_add(-LN_2, x);
    let mut series = INVERSE_FACTORIALS[TERMS - 1];
    for at in (0..TERMS - 1).rev() {
        series = series.mul_add(r, INVERSE_FACTORIALS[at]);
    }
    [n, f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52), r, series * (r * r)]
}

/// A sum, and what its rounding dropped. The first term must be the larger, or zero.
#[inline(always)]
fn ordered_sum(large: f64, small: f64) -> (f64, f64) {
    let sum = large + small;
    (sum, small - (sum - large))
}

/// A product, and what its rounding dropped.
#[inline(always)]
fn exact_product(a: f64, b: f64) -> (f64, f64) {
    (a * b, a.mul_add(b, -(a * b)))
}

/// The power of a positive finite base. The logarithm's error is multiplied by up to 100, so it is taken in `f64`.
#[inline(always)]
fn single_power(base: f32, exponent: f32) -> f32 {
    let (n, f) = near_one(base.into());
    let s = f / (2.0 + f);
    let log = n.mul_add(LN_2, s * atanh_tail::<0, 6>(s * s));
    let [_, scale, r, rest] = exp_terms::<7>((log * f64::from(exponent)).clamp(-200.0, 200.0));
    (r + rest).mul_add(scale, scale) as f32
}

/// The power of a positive normal base, or NaN near the ends of the range. The logarithm's error is multiplied by up to
/// 700, so it is a sum of two words.
#[inline(always)]
fn double_power(base: f64, exponent: f64) -> f64 {
    const TWO_THIRDS: [f64; 2] = [2.0 / 3.0, f64::EPSILON / 6.0];
    let (n, f) = near_one(base);
    // log(1 + f) = 2s + 2s³ / 3 + …, for s = f / (2 + f).
    let (divisor, divisor_low) = ordered_sum(2.0, f);
    let inverse = 1.0 / divisor;
    let s = f * inverse;
    let s_low = s.mul_add(-divisor_low, s.mul_add(-divisor, f)) * inverse;
    let (square, square_low) = exact_product(s, s);
    let (cube, cube_low) = exact_product(square, s);
    let (third, third_low) = exact_product(cube, TWO_THIRDS[0]);
    let third_low = square_low.mul_add(s, cube_low).mul_add(TWO_THIRDS[0], cube.mul_add(TWO_THIRDS[1], third_low));
    let (whole, whole_low) = exact_product(n, LN_2);
    let (sum, first_low) = ordered_sum(whole, 2.0 * s);
    let (sum, second_low) = ordered_sum(sum, third);
    let slope = square.mul_add(square.mul_add(2.0, 2.0), 2.0);
    let low = s_low.mul_add(slope, third_low) + n.mul_add(LN_2_REST, whole_low) + (first_low + second_low);
    let (log, log_low) = ordered_sum(sum, (cube * square).mul_add(atanh_tail::<2, 11>(square), low));

    let (t, t_low) = exact_product(log, exponent);
    let [n, scale, r, rest] = exp_terms::<13>(t);
    let r_low = n.mul_add(-LN_2_REST, log_low.mul_add(exponent, t_low));
    let (head, head_low) = ordered_sum(1.0, r);
    select(t.abs() < 700.0, (head + (r_low.mul_add(head + rest, head_low) + rest)) * scale, f64::NAN)
}

macro_rules! elementary {
    ($T:ident, power: $power:ident, sine_terms: $sine_terms:literal, atan_terms: $atan_terms:literal, max_angle: $max_angle:literal, max_exp: $max_exp:literal) => {
        const _: () = {
            use std::$T::consts;

            const ROUNDER: $T = (3_u64 << ($T::MANTISSA_DIGITS - 2)) as $T;
            /// Three words whose sum is π / 2.
            const HALF_PI: [$T; 3] = {
                let beyond = FRAC_PI_2 - consts::FRAC_PI_2 as f64;
                let second = (beyond + HALF_PI_REST[0]) as $T;
                [consts::FRAC_PI_2, second, (beyond - second as f64 + HALF_PI_REST[0] + HALF_PI_REST[1]) as $T]
            };

            /// With `x` = n π / 2 + r: sin r, cos r, and n in the low bits of a float.
            #[inline(always)]
            fn quadrant(x: $T) -> ($T, $T, $T) {
                let rounded = x.mul_add(consts::FRAC_2_PI, ROUNDER);
                let n = select(x.abs() < $max_angle, rounded - ROUNDER, $T::NAN);
                let r = n.mul_add(-HALF_PI[2], n.mul_add(-HALF_PI[1], n.mul_add(-HALF_PI[0], x)));
                let z = -(r * r);
                let mut odd = INVERSE_FACTORIALS[2 * $sine_terms - 1] as $T;
                let mut even = INVERSE_FACTORIALS[2 * $sine_terms - 2] as $T;
                for at in (0..$sine_terms - 1).rev() {
                    odd = odd.mul_add(z, INVERSE_FACTORIALS[2 * at + 1] as $T);
                    even = even.mul_add(z, INVERSE_FACTORIALS[2 * at] as $T);
                }
                (select(x == 0.0, x, odd.mul_add(z * r, r)), even.mul_add(z, 1.0), rounded)
            }

            /// The sine of an angle that is `turns` right angles more than `x`.
            #[inline(always)]
            fn turned_sine(x: $T, turns: u8) -> $T {
                let (sine, cosine, rounded) = quadrant(x);
                let n = rounded.to_bits().wrapping_add(turns.into());
                let sign = (n & 2) << (8 * size_of::<$T>() - 2);
                $T::from_bits(select(n & 1 == 0, sine, cosine).to_bits() ^ sign)
            }

            impl Elementary for $T {
                #[inline(always)]
                fn usual_sin(self) -> $T {
                    turned_sine(self, 0)
                }

                #[inline(always)]
                fn usual_cos(self) -> $T {
                    turned_sine(self, 1)
                }

                #[inline(always)]
                fn usual_tan(self) -> $T {
                    let (sine, cosine, rounded) = quadrant(self);
                    let is_even = rounded.to_bits() & 1 == 0;
                    select(is_even, sine, -cosine) / select(is_even, cosine, sine)
                }

                #[inline(always)]
                fn usual_asin(self) -> $T {
                    self.usual_atan2(self.mul_add(-self, 1.0).sqrt())
                }

                #[inline(always)]
                fn usual_acos(self) -> $T {
                    self.mul_add(-self, 1.0).sqrt().usual_atan2(self)
                }

                #[inline(always)]
                fn usual_atan2(self, x: $T) -> $T {
                    let is_steep = self.abs() > x.abs();
                    let small = select(is_steep, x.abs(), self.abs());
                    let large = select(is_steep, self.abs(), x.abs());
                    // The angle is measured from the nearest multiple of π / 4, and t is its tangent.
                    let is_diagonal = small > large * (consts::SQRT_2 - 1.0);
                    let t = select(is_diagonal, small - large, small) / select(is_diagonal, small + large, large);
                    let z = -(t * t);
                    // The odd and the even terms are two chains, each half as long as one would be.
                    let term = |k: usize| 1.0 / (2 * k + 1) as $T;
                    let mut odd = term($atan_terms - 1);
                    let mut even = term($atan_terms);
                    for pair in (1..$atan_terms / 2).rev() {
                        odd = odd.mul_add(z * z, term(2 * pair - 1));
                        even = even.mul_add(z * z, term(2 * pair));
                    }
                    let rest = even.mul_add(z, odd).mul_add(z * t, t);
                    let right_angles: $T = select(is_diagonal, 0.5, 0.0);
                    let right_angles = select(is_steep, 1.0 - right_angles, right_angles);
                    let is_left = x.is_sign_negative();
                    let right_angles = select(is_left, 2.0 - right_angles, right_angles);
                    let rest = select(is_steep != is_left, -rest, rest);
                    let angle = right_angles.mul_add(HALF_PI[0], right_angles.mul_add(HALF_PI[1], rest));
                    select((large > $T::MIN_POSITIVE) & (large < $T::MAX / 2.0), angle.copysign(self), $T::NAN)
                }

                #[inline(always)]
                fn usual_expm1(self) -> $T {
                    let (rest, rounded) = select(self < -$max_exp, -$max_exp, self).exp_parts();
                    let scale = $T::from_bits(
                        (rounded.to_bits() << ($T::MANTISSA_DIGITS - 1)).wrapping_add((1.0 as $T).to_bits()),
                    );
                    select(self < $max_exp, rest.mul_add(scale, scale - 1.0).copysign(self), $T::NAN)
                }

                #[inline(always)]
                fn usual_log1p(self) -> $T {
                    let sum = 1.0 + self;
                    (sum.vector_log() + (self - (sum - 1.0)) / sum).copysign(self)
                }

                #[inline(always)]
                fn usual_log2(self) -> $T {
                    let (significand, exponent) = self.split();
                    let is_high = significand > consts::SQRT_2;
                    let log = select(is_high, 0.5 * significand, significand).vector_log();
                    log.mul_add(consts::LOG2_E, exponent as $T + select(is_high, 1.0, 0.0))
                }

                #[inline(always)]
                fn usual_sinh(self) -> $T {
                    let grown = self.abs().usual_expm1();
                    (0.5 * (grown + grown / (grown + 1.0))).copysign(self)
                }

                #[inline(always)]
                fn usual_cosh(self) -> $T {
                    let power = self.abs().usual_expm1() + 1.0;
                    power.mul_add(0.5, 0.5 / power)
                }

                #[inline(always)]
                fn usual_hypot(self, other: $T) -> $T {
                    // The order of the operands changes no bit.
                    let is_first = self.abs() > other.abs();
                    let (large, small) = (select(is_first, self, other), select(is_first, other, self));
                    let sum = large.mul_add(large, small * small);
                    let is_in_range = (sum > $T::MIN_POSITIVE / $T::EPSILON) & (sum < $T::INFINITY);
                    select(is_in_range | (large == 0.0), sum.sqrt(), $T::NAN)
                }

                #[inline(always)]
                fn usual_pow(self, exponent: $T) -> $T {
                    let is_whole = exponent.trunc() == exponent;
                    let is_odd = is_whole & ((0.5 * exponent).trunc() != 0.5 * exponent);
                    let is_normal = (self.abs() >= $T::MIN_POSITIVE) & (self.abs() < $T::INFINITY);
                    let is_usual = is_normal & ((self > 0.0) | is_whole);
                    let edge = select((self == 0.0) & (exponent > 0.0), 0.0, $T::NAN);
                    let size = select(is_usual, $power(self.abs(), exponent), edge);
                    select(is_odd, size.copysign(self), size)
                }
            }
        };
    };
}

elementary!(f32, power: single_power, sine_terms: 5, atan_terms: 8, max_angle: 1e5, max_exp: 80.0);
elementary!(f64, power: double_power, sine_terms: 8, atan_terms: 20, max_angle: 1e12, max_exp: 700.0);

#[cfg(test)]
mod tests {
    use latens_ir::{DType, MapOp};

    use crate::{HOST_ELEMENTS, evaluate};

    fn apply(op: MapOp, dtype: DType, operands: [f64; 2]) -> f64 {
        let bits = |x: f64| if dtype == DType::F32 { (x as f32).to_bits().into() } else { x.to_bits() };
        let operands = operands.map(|x| (dtype, [bits(x); HOST_ELEMENTS]));
        latens_ir::Number::decode(evaluate(op, dtype, &operands[..op.arity()]).unwrap()[0], dtype).to_f64()
    }

    #[test]
    fn each_function_is_within_three_epsilons_of_the_system_librarys() {
        type Reference = fn(f64, f64) -> f64;
        let functions: [(MapOp, Reference); 14] = [
            (MapOp::Sin, |a, _| a.sin()),
            (MapOp::Cos, |a, _| a.cos()),
            (MapOp::Tan, |a, _| a.tan()),
            (MapOp::Asin, |a, _| a.asin()),
            (MapOp::Acos, |a, _| a.acos()),
            (MapOp::Atan, |a, _| a.atan()),
            (MapOp::Expm1, |a, _| a.exp_m1()),
            (MapOp::Log1p, |a, _| a.ln_1p()),
            (MapOp::Log2, |a, _| a.log2()),
            (MapOp::Sinh, |a, _| a.sinh()),
            (MapOp::Cosh, |a, _| a.cosh()),
            (MapOp::Atan2, f64::atan2),
            (MapOp::Hypot, f64::hypot),
            (MapOp::Pow, f64::powf),
        ];
        let mut rng = fastrand::Rng::with_seed(0);
        for (dtype, epsilon, least) in
            [(DType::F32, f32::EPSILON.into(), f32::MIN_POSITIVE.into()), (DType::F64, f64::EPSILON, f64::MIN_POSITIVE)]
        {
            let rounded = |x: f64| if dtype == DType::F32 { f64::from(x as f32) } else { x };
            let mut draw = || {
                let size = match rng.u8(..8) {
                    0 => f64::from_bits(rng.u64(..)),
                    1 => f32::from_bits(rng.u32(..)).into(),
                    2 => (rng.u64(..) >> rng.u32(20..64)) as f64 * std::f64::consts::FRAC_PI_2,
                    3 => [0.0, 1.0, 2.0, 3.0, f64::INFINITY, f64::NAN][rng.usize(..6)],
                    4 => rng.f64() * 2500.0,
                    _ => rng.f64() * 2_f64.powi(rng.i32(-2..5)),
                };
                rounded(if rng.bool() { size } else { -size })
            };
            for (op, reference) in functions {
                for _ in 0..100_000 {
                    let [a, b] = [draw(), draw()];
                    let (got, want) = (apply(op, dtype, [a, b]), reference(a, b));
                    let is_close = (got - want).abs() <= 3.0 * epsilon * want.abs().max(least) && want.is_finite();
                    let is_right = (is_close || got == rounded(want)) && got.signum() == want.signum();
                    assert!(
                        is_right || (got.is_nan() && want.is_nan()),
                        "{op:?}({a:e}, {b:e}) in {dtype}: {got:e}, not {want:e}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_power_or_logarithm_that_is_whole_is_exact() {
        for (dtype, digits) in [(DType::F32, f32::MANTISSA_DIGITS), (DType::F64, f64::MANTISSA_DIGITS)] {
            for base in 2..2000_u64 {
                for exponent in 0..=(1_u64 << digits).ilog(base) {
                    let power = base.pow(exponent) as f64;
                    assert_eq!(apply(MapOp::Pow, dtype, [base as f64, exponent.into()]), power);
                }
            }
            for exponent in -140..120 {
                assert_eq!(apply(MapOp::Log2, dtype, [2_f64.powi(exponent), 0.0]), f64::from(exponent));
            }
        }
    }
}
