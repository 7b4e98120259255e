//! Running sums and products. Each keeps more than its elements hold, so that a long scan is as good as a short one.

use crate::compound::Compound;

pub trait Running<T>: Copy {
    const EMPTY: Self;
    /// Takes in the next element, and gives the result so far.
    fn push(&mut self, element: T) -> T;
}

#[derive(Clone, Copy)]
pub struct WrappingSum(i64);

impl Running<i64> for WrappingSum {
    const EMPTY: Self = WrappingSum(0);

    #[inline]
    fn push(&mut self, element: i64) -> i64 {
        self.0 = self.0.wrapping_add(element);
        self.0
    }
}

#[derive(Clone, Copy)]
pub struct Largest(i64);

impl Running<i64> for Largest {
    const EMPTY: Self = Largest(i64::MIN);

    #[inline]
    fn push(&mut self, element: i64) -> i64 {
        self.0 = self.0.max(element);
        self.0
    }
}

#[derive(Clone, Copy)]
pub struct WrappingProduct(i64);

impl Running<i64> for WrappingProduct {
    const EMPTY: Self = WrappingProduct(1);

    fn push(&mut self, element: i64) -> i64 {
        self.0 = self.0.wrapping_mul(element);
        self.0
    }
}

/// A sum of `f32`s, in `f64`.
#[derive(Clone, Copy)]
pub struct WideSum(f64);

impl Running<f32> for WideSum {
    const EMPTY: Self = WideSum(-0.0);

    #[inline]
    fn push(&mut self, element: f32) -> f32 {
        self.0 += f64::from(element);
        self.0 as f32
    }
}

/// A sum, and what its roundings have added in all.
#[derive(Clone, Copy)]
pub struct CompensatedSum {
    sum: f64,
    excess: f64,
}

impl Running<f64> for CompensatedSum {
    const EMPTY: Self = CompensatedSum { sum: -0.0, excess: 0.0 };

    #[inline]
    fn push(&mut self, element: f64) -> f64 {
        // Knuth's two-sum.
        let sum = self.sum + element;
        let from_element = sum - self.sum;
        self.excess += ((sum - from_element) - self.sum) + (from_element - element);
        self.sum = sum;
        if self.excess.is_finite() { sum - self.excess } else { sum }
    }
}

/// A product as `value` times 2 to the `exponent`, which neither overflows nor underflows.
#[derive(Clone, Copy)]
pub struct ScaledProduct {
    value: f64,
    exponent: i64,
}

impl ScaledProduct {
    const ONE: ScaledProduct = ScaledProduct { value: 1.0, exponent: 0 };
    /// Past this exponent no `value` makes a result that is finite and not zero.
    const REACH: i64 = 3 * f64::MAX_EXP as i64;

    #[inline(always)]
    fn multiply(&mut self, factor: f64) -> f64 {
        let product = self.value * factor;
        if product.is_normal() {
            self.value = product;
        } else {
            let (own, own_exponent) = self.value.split();
            let (other, other_exponent) = factor.split();
            self.value = own * other;
            self.exponent += i64::from(own_exponent + other_exponent);
        }
        match self.exponent {
            0 => self.value,
            // A product that has died away is common, and an underflow is slow.
            exponent if exponent < -Self::REACH && self.value.is_finite() => self.value * 0.0,
            exponent => self.value.ldexp(exponent.clamp(-Self::REACH, Self::REACH) as i32),
        }
    }
}

impl Running<f32> for ScaledProduct {
    const EMPTY: Self = Self::ONE;

    fn push(&mut self, element: f32) -> f32 {
        self.multiply(element.into()) as f32
    }
}

impl Running<f64> for ScaledProduct {
    const EMPTY: Self = Self::ONE;

    fn push(&mut self, element: f64) -> f64 {
        self.multiply(element)
    }
}
