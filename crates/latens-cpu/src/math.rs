//! Scalar functions written without branches or calls, so that loops over them vectorise.
//! `machine/formulas.rs` has some of them again, with the same roundings.

use std::hint::select_unpredictable as select;

/// Adding this to an `f64` rounds it to a whole number, and leaves that in the low bits.
pub const WIDE_ROUNDER: f64 = (3_u64 << 51) as f64;

/// The integer functions.
pub trait IntegerMath: Sized {
    /// Floor division and its remainder. Dividing by zero, which a check reports, gives zero for both.
    fn floor_div_rem(self, by: Self) -> (Self, Self);
    /// The wrapping power. A negative exponent, which a check reports, counts as unsigned.
    fn power(self, exponent: Self) -> Self;
    /// A count that is negative, or no less than the width, shifts every bit out.
    fn shift_left(self, count: Self) -> Self;
    fn shift_right(self, count: Self) -> Self;
    fn magnitude(self) -> Self;
}

macro_rules! whole {
    ($($T:ty),*) => {$(
        impl IntegerMath for $T {
            #[inline(always)]
            fn floor_div_rem(self, by: $T) -> ($T, $T) {
                // Vectors divide only floats. An `f64` quotient of such integers never rounds up to a whole number.
                if <$T>::BITS <= 32 {
                    let quotient = ((self as f64 / by as f64).floor() + WIDE_ROUNDER).to_bits() as $T;
                    let rest = self.wrapping_sub(quotient.wrapping_mul(by));
                    return (select(by == 0, 0, quotient), select(by == 0, 0, rest));
                }
                if by == 0 {
                    return (0, 0);
                }
                let (quotient, rest) = (self.wrapping_div(by), self.wrapping_rem(by));
                if rest != 0 && (rest > 0) != (by > 0) { (quotient - 1, rest + by) } else { (quotient, rest) }
            }

            #[inline(always)]
            fn power(self, exponent: $T) -> $T {
                let mut power: $T = 1;
                let mut square = self;
                let mut bits = exponent as u64;
                while bits != 0 {
                    power = if bits & 1 == 1 { power.wrapping_mul(square) } else { power };
                    square = square.wrapping_mul(square);
                    bits >>= 1;
                }
                power
            }

            #[inline(always)]
            fn shift_left(self, count: $T) -> $T {
                if (count as u64) < <$T>::BITS.into() { self << count } else { 0 }
            }

            #[inline(always)]
            fn shift_right(self, count: $T) -> $T {
                if (count as u64) < <$T>::BITS.into() { self >> count } else { self >> (<$T>::BITS - 1) >> 1 }
            }

            #[inline(always)]
            fn magnitude(self) -> $T {
                if i128::from(self) < 0 { self.wrapping_neg() } else { self }
            }
        }
    )*};
}

whole!(u8, i32, u32, i64, u64);

/// The float functions. The approximate ones are within a few units in the last place.
pub trait Real: Sized {
    /// Floor division and its remainder, as NumPy's `divmod`.
    fn floor_div_rem(self, by: Self) -> (Self, Self);
    /// The same without a branch or a call. It gives NaNs for a huge quotient, and for a divisor that is 0 or infinite.
    fn usual_floor_div_rem(self, by: Self) -> (Self, Self);
    /// The larger, with NaN winning and +0 above -0, so that the order of operands never matters.
    fn larger(self, other: Self) -> Self;
    /// The smaller, likewise.
    fn smaller(self, other: Self) -> Self;
    /// With `self` = n ln 2 + r: e^r - 1, and n in the low bits of a float.
    fn exp_parts(self) -> (Self, Self);
    fn vector_exp(self) -> Self;
    fn vector_log(self) -> Self;
    fn vector_tanh(self) -> Self;
    fn vector_erf(self) -> Self;
}

/// For `f32` and `f64`: the terms of the series of the exponential and of the logarithm.
pub const EXP_TERMS: [usize; 2] = [6, 12];
pub const LOG_TERMS: [usize; 2] = [4, 10];
/// For each, a size past which the exponential is 0 or infinite.
pub const EXP_RANGES: [f64; 2] = [110.0, 750.0];
/// What ln 2 has beyond the nearest `f64`.
pub const LN_2_REST: f64 = 2.319_046_813_846_299_6e-17;

/// 1 / k! for k = 2, 3, …
pub const fn inverse_factorials<const N: usize>() -> [f64; N] {
    let (mut terms, mut factorial, mut at) = ([0.0; N], 1.0, 0);
    while at < N {
        factorial *= (at + 2) as f64;
        terms[at] = 1.0 / factorial;
        at += 1;
    }
    terms
}

/// The Taylor series of erf(x) / x, in powers of x².
const fn erf_series<const N: usize>() -> [f64; N] {
    let (mut terms, mut scale, mut at) = ([0.0; N], std::f64::consts::FRAC_2_SQRT_PI, 0);
    while at < N {
        terms[at] = scale / (2 * at + 1) as f64;
        at += 1;
        scale /= -(at as f64);
    }
    terms
}

/// Chebyshev fits of erfc(x) exp(x²) on [1, 6], in falling powers of (x - 3) / (x + 3).
const ERFCX_SHORT: [f64; 9] = [
    -5.827997089e-04,
    7.188739705e-04,
    4.267825563e-03,
    -2.439343105e-02,
    7.166591241e-02,
    -1.501159093e-01,
    2.456037995e-01,
    -3.262335602e-01,
    1.790011512e-01,
];
const ERFCX_LONG: [f64; 18] = [
    -2.5925894581233316e-08,
    -2.389387463474792e-07,
    -2.7269500546476834e-07,
    1.2598817267482604e-06,
    2.1169509641489688e-06,
    -7.979817704348727e-06,
    -1.2860318447907675e-05,
    6.405673342206844e-05,
    4.5255298034073955e-05,
    -0.0005970619586158305,
    0.0007077464385177353,
    0.004269136333148302,
    -0.024392499318655416,
    0.07166583719797347,
    -0.15011593650077742,
    0.2456038017123309,
    -0.3262335600430372,
    0.17900115118138996,
];

macro_rules! real {
    ($T:ident, $Bits:ty, erf_terms: $erf_terms:literal, erfcx: $erfcx:ident) => {
        const _: () = {
            const EXP_TERMS: usize = self::EXP_TERMS[size_of::<$T>() / 8];
            const LOG_TERMS: usize = self::LOG_TERMS[size_of::<$T>() / 8];
            const EXP_RANGE: $T = EXP_RANGES[size_of::<$T>() / 8] as $T;
            const MANTISSA: u32 = $T::MANTISSA_DIGITS - 1;
            const BIAS: $Bits = $T::MAX_EXP as $Bits - 1;
            /// Adding this rounds to a whole number and leaves it in the low bits.
            const ROUNDER: $T = ((3 as $Bits) << (MANTISSA - 1)) as $T;
            const LN_2: $T = std::$T::consts::LN_2;
            const LN_2_REST: $T = ((std::f64::consts::LN_2 - LN_2 as f64) + self::LN_2_REST) as $T;

            #[inline(always)]
            fn whole(rounded: $T) -> $Bits {
                (rounded.to_bits() as $Bits).wrapping_sub(ROUNDER.to_bits() as $Bits)
            }

            #[inline(always)]
            fn power_of_two(exponent: $Bits) -> $T {
                $T::from_bits((exponent.wrapping_add(BIAS) << MANTISSA) as _)
            }

            /// The quotient of a floor division and its remainder, from the `rest` of one that truncates.
            #[inline(always)]
            fn floored(x: $T, by: $T, rest: $T) -> ($T, $T) {
                let is_crossed = (rest != 0.0) & ((by < 0.0) != (rest < 0.0));
                let quotient = (x - rest) / by;
                let quotient = select(is_crossed, quotient - 1.0, quotient);
                let rest = select(is_crossed, rest + by, select(rest == 0.0, rest.copysign(by), rest));
                let floor = quotient.floor();
                let nearest = select(quotient - floor > 0.5, floor + 1.0, floor);
                (select(quotient == 0.0, quotient.copysign(x / by), nearest), rest)
            }

            impl Real for $T {
                #[inline(always)]
                fn floor_div_rem(self, by: $T) -> ($T, $T) {
                    if by == 0.0 { (self / by, self % by) } else { floored(self, by, self % by) }
                }

                #[inline(always)]
                fn usual_floor_div_rem(self, by: $T) -> ($T, $T) {
                    // A quotient that has rounded up to a whole number leaves a remainder of the other sign. Either is exact.
                    let quotient = (self / by).trunc();
                    let rest = (-quotient).mul_add(by, self);
                    let is_past = (rest != 0.0) & ((rest < 0.0) != (self < 0.0));
                    let rest = select(is_past, rest + by.copysign(self), rest);
                    floored(self, by, select(quotient.abs() < 0.5 / $T::EPSILON, rest, $T::NAN))
                }

                #[inline(always)]
                fn larger(self, other: $T) -> $T {
                    let picked = if (self > other) | self.is_nan() { self } else { other };
                    if self == other { $T::from_bits(self.to_bits() & other.to_bits()) } else { picked }
                }

                #[inline(always)]
                fn smaller(self, other: $T) -> $T {
                    let picked = if (self < other) | self.is_nan() { self } else { other };
                    if self == other { $T::from_bits(self.to_bits() | other.to_bits()) } else { picked }
                }

                #[inline(always)]
                fn exp_parts(self) -> ($T, $T) {
                    const TERMS: [f64; EXP_TERMS] = inverse_factorials();
                    let rounded = self.mul_add(std::$T::consts::LOG2_E, ROUNDER);
                    let n = rounded - ROUNDER;
                    let r = n.mul_add(-LN_2_REST, n.mul_add(-LN_2, self));
                    let mut series = TERMS[EXP_TERMS - 1] as $T;
                    for at in (0..EXP_TERMS - 1).rev() {
                        series = series.mul_add(r, TERMS[at] as $T);
                    }
                    (series.mul_add(r * r, r), rounded)
                }

                #[inline(always)]
                fn vector_exp(self) -> $T {
                    let (rest, rounded) = self.clamp(-EXP_RANGE, EXP_RANGE).exp_parts();
                    // Two factors, so that overflow and subnormal results round once.
                    let (n, half) = (whole(rounded), whole(rounded) >> 1);
                    (rest + 1.0) * power_of_two(half) * power_of_two(n.wrapping_sub(half))
                }

                #[inline(always)]
                fn vector_log(self) -> $T {
                    let tiny = self < $T::MIN_POSITIVE;
                    let bits = select(tiny, self * power_of_two(64), self).to_bits() as $Bits;
                    let n = bits.wrapping_sub(std::$T::consts::FRAC_1_SQRT_2.to_bits() as $Bits) >> MANTISSA;
                    let f = $T::from_bits(bits.wrapping_sub(n << MANTISSA) as _) - 1.0;
                    let n = (n as i32 - if tiny { 64 } else { 0 }) as $T;
                    // log(1 + f) = 2 atanh(s), and 2s = f - sf.
                    let s = f / (2.0 + f);
                    let mut series: $T = 0.0;
                    // The compiler does not unroll a loop over an inclusive range, and so would not vectorise.
                    for k in (1..LOG_TERMS + 1).rev() {
                        series = series.mul_add(s * s, 2.0 / (2 * k + 1) as $T);
                    }
                    let log = n.mul_add(LN_2, n.mul_add(LN_2_REST, s.mul_add(series.mul_add(s * s, -f), f)));
                    let edge = select(self == 0.0, $T::NEG_INFINITY, select(self < 0.0, $T::NAN, self));
                    select((self > 0.0) & (self < $T::INFINITY), log, edge)
                }

                #[inline(always)]
                fn vector_tanh(self) -> $T {
                    let twice = 2.0 * self.abs();
                    let (rest, rounded) = if twice > 40.0 { 40.0 } else { twice }.exp_parts();
                    let scale = power_of_two(whole(rounded));
                    let grown = rest.mul_add(scale, scale - 1.0);
                    (grown / (grown + 2.0)).copysign(self)
                }

                #[inline(always)]
                fn vector_erf(self) -> $T {
                    const TERMS: [f64; $erf_terms] = erf_series();
                    let x = if self.abs() > 6.0 { 6.0 } else { self.abs() };
                    let (mut near, mut far, u): ($T, $T, $T) = (0.0, 0.0, (x - 3.0) / (x + 3.0));
                    for at in (0..$erf_terms).rev() {
                        near = near.mul_add(x * x, TERMS[at] as $T);
                    }
                    for term in $erfcx {
                        far = far.mul_add(u, term as $T);
                    }
                    if x < 1.0 { x * near } else { (-x * x).vector_exp().mul_add(-far, 1.0) }.copysign(self)
                }
            }
        };
    };
}

real!(f32, i32, erf_terms: 11, erfcx: ERFCX_SHORT);
real!(f64, i64, erf_terms: 19, erfcx: ERFCX_LONG);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{IntegerMath, Real};

    /// Bits that are small, extreme or anything, as either kind of integer.
    fn bits() -> impl Strategy<Value = u32> {
        prop_oneof![any::<u32>(), (-9..9).prop_map(|n: i32| n as u32), (1 << 31) - 3..(1_u32 << 31) + 3]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(0), ..Default::default() })]

        /// The general form takes its remainder from `fmod`. Near a multiple of the divisor, a quotient rounds up to it.
        #[test]
        fn a_usual_remainder_has_the_bits_of_the_general_one(
            by in proptest::num::f32::ANY,
            times in prop_oneof![-9..9_i32, -(1 << 23)..1 << 23],
            nudge in prop_oneof![-2..3_i32, any::<i32>()],
        ) {
            macro_rules! check {
                ($T:ty, $by:expr) => {{
                    let x = <$T>::from_bits((times as $T * $by).to_bits().wrapping_add_signed(nudge as _));
                    let (usual, general) = (x.usual_floor_div_rem($by), x.floor_div_rem($by));
                    prop_assert!(usual.0.is_nan() || usual.0.to_bits() == general.0.to_bits(), "{x} / {by}");
                    prop_assert!(usual.1.is_nan() || usual.1.to_bits() == general.1.to_bits(), "{x} % {by}");
                    prop_assert!(!usual.1.is_nan() || !$by.is_normal() || !(x / $by).is_normal() || (x / $by).abs() > 1e6);
                }};
            }
            check!(f32, by);
            check!(f64, f64::from(by) / 3.0);
        }

        #[test]
        fn dividing_by_floats_gives_what_integer_division_does(a in bits(), b in bits()) {
            let (quotient, rest) = i64::from(a as i32).floor_div_rem((b as i32).into());
            prop_assert_eq!((a as i32).floor_div_rem(b as i32), (quotient as i32, rest as i32));
            prop_assert_eq!(a.floor_div_rem(b), (a.checked_div(b).unwrap_or(0), a.checked_rem(b).unwrap_or(0)));
        }
    }
}
