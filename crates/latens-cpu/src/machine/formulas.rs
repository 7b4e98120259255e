//! The ops that are a formula of exact ones, as steps. Each rounds as its loop in the interpreter does.
//!
//! A polynomial is one long chain. A routine overlaps the chains of several vectors, which the compiled loops do not.

use std::cell::RefCell;
use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};
use std::ops::{Add, Div, Mul, Neg, Sub};

use latens_ir::{DType, MapOp};

use super::{Operation, Step};
use crate::compound::{LIFT, NORMAL_TAIL_LONG, NORMAL_TAIL_SHORT, TAIL_ENDS};
use crate::math::{EXP_RANGES, EXP_TERMS, LN_2_REST, LOG_TERMS, inverse_factorials};

type Formula = for<'a> fn(Value<'a>, Value<'a>) -> Value<'a>;

fn formula(op: MapOp) -> Option<Formula> {
    Some(match op {
        MapOp::Exp => |x, _| x.exp(),
        MapOp::Log => |x, _| x.log(),
        MapOp::Tanh => |x, _| x.tanh(),
        MapOp::ExpDiff => |x, peak| x.exp_diff(peak),
        MapOp::Gelu => |x, _| x.gelu(),
        MapOp::OrderKey => |x, _| x.order_key(),
        MapOp::Sigmoid => |x, _| {
            let decay = (-x.abs()).exp();
            x.lt(x.number(0.0)).select(decay, x.number(1.0)) / (decay + x.number(1.0))
        },
        MapOp::TanhSlope => |x, _| {
            let decay = (x.abs() * x.number(-2.0)).exp();
            decay * x.number(4.0) / decay.mul_add(decay + x.number(2.0), x.number(1.0))
        },
        MapOp::HalfPower => |x, _| {
            let is_lowest = x.map(MapOp::Eq, [x.number(f64::NEG_INFINITY)]);
            is_lowest.select(x.number(f64::INFINITY), x.map(MapOp::Sqrt, []) + x.number(0.0))
        },
        MapOp::InverseProduct => |x, other| {
            let unit = x.number(1.0).lt(x.abs()).select(x.number(2_f64.powi(-LIFT)), x.number(2_f64.powi(LIFT)));
            unit / (x * unit * other)
        },
        _ => return None,
    })
}

pub fn has_formula(op: MapOp, dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64) && formula(op).is_some()
}

/// The same steps, with each formula written out.
pub fn expanded(steps: &[Step]) -> Vec<Step> {
    let out = RefCell::new(Vec::new());
    let mut numbers = Vec::with_capacity(steps.len());
    for &Step { operation, dtype } in steps {
        let new = |old: u16| numbers[usize::from(old)];
        let operation = match operation {
            Operation::Read { .. } | Operation::Constant(_) => operation,
            Operation::Cast(value) => Operation::Cast(new(value)),
            Operation::Map(op, values) => Operation::Map(op, values.map(new)),
            Operation::Write { operand, value } => Operation::Write { operand, value: new(value) },
        };
        let value = |number: u16| Value { steps: &out, number, dtype: out.borrow()[usize::from(number)].dtype };
        let result = match operation {
            Operation::Map(op, [a, b, _]) if let Some(formula) = formula(op) => formula(value(a), value(b)),
            _ => Value { steps: &out, number: 0, dtype }.push(operation, dtype),
        };
        numbers.push(result.number);
    }
    out.into_inner()
}

/// The result of a step. Arithmetic on it adds steps.
#[derive(Clone, Copy)]
struct Value<'a> {
    steps: &'a RefCell<Vec<Step>>,
    number: u16,
    dtype: DType,
}

macro_rules! operators {
    ($($Trait:ident $method:ident),*) => {$(
        impl $Trait for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.map(MapOp::$Trait, [other])
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(MapOp::Neg, [])
    }
}

impl Value<'_> {
    fn push(self, operation: Operation, dtype: DType) -> Self {
        let mut steps = self.steps.borrow_mut();
        steps.push(Step { operation, dtype });
        Value { number: steps.len() as u16 - 1, dtype, ..self }
    }

    fn map<const N: usize>(self, op: MapOp, others: [Self; N]) -> Self {
        let operand = |at: usize| if at.min(N) == 0 { self } else { others[at.min(N) - 1] };
        let numbers = [0, 1, 2].map(|at| operand(at).number);
        self.push(Operation::Map(op, numbers), op.result_dtype(operand(2).dtype))
    }

    /// The first for elements of 4 bytes, and the second for those of 8.
    fn pick<T: Copy>(self, choices: [T; 2]) -> T {
        choices[self.dtype.size() / 8]
    }

    fn bits_of(self, number: f64) -> u64 {
        self.pick([(number as f32).to_bits().into(), number.to_bits()])
    }

    /// A float of this one's dtype.
    fn number(self, number: f64) -> Self {
        self.word(self.bits_of(number))
    }

    fn word(self, bits: u64) -> Self {
        self.push(Operation::Constant(bits), self.dtype)
    }

    /// The same bits, as an unsigned integer or as a float.
    fn reinterpreted(self) -> Self {
        let dtypes = if self.dtype.is_float() { [DType::U32, DType::U64] } else { [DType::F32, DType::F64] };
        self.push(Operation::Map(MapOp::Copy, [self.number; 3]), self.pick(dtypes))
    }

    fn mul_add(self, factor: Self, term: Self) -> Self {
        self.map(MapOp::MulAdd, [factor, term])
    }

    fn abs(self) -> Self {
        self.map(MapOp::Abs, [])
    }

    fn lt(self, other: Self) -> Self {
        self.map(MapOp::Lt, [other])
    }

    fn select(self, if_so: Self, if_not: Self) -> Self {
        self.map(MapOp::Select, [if_so, if_not])
    }

    /// A `U32` or an `I64` that sorts as the float does, with both zeros equal and NaN last.
    fn order_key(self) -> Self {
        let bits = (self + self.number(0.0)).reinterpreted();
        let signs = -bits.map(MapOp::ShiftRight, [bits.word(self.pick([31, 63]))]);
        let (flipped, last, dtype) = match self.dtype {
            DType::F32 => (signs.map(MapOp::Or, [bits.word(1 << 31)]), u32::MAX.into(), DType::U32),
            _ => (signs.map(MapOp::ShiftRight, [bits.word(1)]), i64::MAX.cast_unsigned(), DType::I64),
        };
        let key = self.map(MapOp::Ne, [self]).select(bits.word(last), bits.map(MapOp::Xor, [flipped]));
        key.push(Operation::Map(MapOp::Copy, [key.number; 3]), dtype)
    }

    /// NaN stays.
    fn at_most(self, limit: f64) -> Self {
        let limit = self.number(limit);
        limit.lt(self).select(limit, self)
    }

    /// By Horner's rule, from the coefficient of the highest power.
    fn polynomial(self, coefficients: impl Iterator<Item = f64>) -> Self {
        let coefficients = coefficients.map(|coefficient| self.number(coefficient));
        coefficients.reduce(|sum, coefficient| sum.mul_add(self, coefficient)).expect("there is a coefficient")
    }

    fn fraction_bits(self) -> u64 {
        self.pick([f32::MANTISSA_DIGITS, f64::MANTISSA_DIGITS]) as u64 - 1
    }

    /// Adding this rounds to a whole number and leaves it in the low bits.
    fn rounder(self) -> f64 {
        (3_u64 << (self.fraction_bits() - 1)) as f64
    }

    /// Two words whose sum is ln 2.
    fn ln_2(self) -> [f64; 2] {
        let high = self.pick([f64::from(LN_2 as f32), LN_2]);
        [high, (LN_2 - high) + LN_2_REST]
    }

    /// 2 to the power in the low bits of this integer.
    fn power_of_two(self) -> Self {
        (self.map(MapOp::ShiftLeft, [self.word(self.fraction_bits())]) + self.number(1.0)).reinterpreted()
    }

    /// With `self` = n ln 2 + r: e^r - 1, and n in the low bits of an integer.
    fn exp_parts(self) -> (Self, Self) {
        const TERMS: [f64; EXP_TERMS[1]] = inverse_factorials();
        let rounded = self.mul_add(self.number(LOG2_E), self.number(self.rounder()));
        let n = rounded - self.number(self.rounder());
        let r = self.ln_2().into_iter().fold(self, |rest, word| n.mul_add(self.number(-word), rest));
        let series = r.polynomial(TERMS[..self.pick(EXP_TERMS)].iter().rev().copied());
        (series.mul_add(r * r, r), rounded.reinterpreted())
    }

    fn exp(self) -> Self {
        let range = self.pick(EXP_RANGES);
        let least = self.number(-range);
        let (rest, n) = self.lt(least).select(least, self).at_most(range).exp_parts();
        let power = rest + self.number(1.0);
        let half = n.map(MapOp::ShiftRight, [n.word(1)]);
        power * half.power_of_two() * (n - half).power_of_two()
    }

    fn log(self) -> Self {
        let [zero, infinity] = [0.0, f64::INFINITY].map(|number| self.number(number));
        let is_tiny = self.lt(self.number(self.pick([f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE])));
        let bits = is_tiny.select(self * self.number(2_f64.powi(LIFT)), self).reinterpreted();
        let shifted = bits + bits.word(self.bits_of(1.0) - self.bits_of(FRAC_1_SQRT_2));
        let biased = shifted.map(MapOp::ShiftRight, [bits.word(self.fraction_bits())]);
        let offset = self.rounder() + f64::from(self.pick([f32::MAX_EXP, f64::MAX_EXP]) - 1);
        let offset = is_tiny.select(self.number(offset + f64::from(LIFT)), self.number(offset));
        let n = (biased + bits.number(self.rounder())).reinterpreted() - offset;
        let fraction = shifted.map(MapOp::And, [bits.word((1 << self.fraction_bits()) - 1)]);
        let f = (fraction + bits.number(FRAC_1_SQRT_2)).reinterpreted() - self.number(1.0);
        let s = f / (f + self.number(2.0));
        let square = s * s;
        let series = square.polynomial((1..=self.pick(LOG_TERMS)).rev().map(|k| 2.0 / (2 * k + 1) as f64));
        let near_one = s.mul_add(series.mul_add(square, -f), f);
        let log = self.ln_2().into_iter().rev().fold(near_one, |sum, word| n.mul_add(self.number(word), sum));
        let edge = self.lt(zero).select(self.number(f64::NAN), self);
        let edge = self.map(MapOp::Eq, [zero]).select(self.number(f64::NEG_INFINITY), edge);
        zero.lt(self).map(MapOp::And, [self.lt(infinity)]).select(log, edge)
    }

    fn tanh(self) -> Self {
        let (rest, n) = (self.abs() * self.number(2.0)).at_most(40.0).exp_parts();
        let scale = n.power_of_two();
        let grown = rest.mul_add(scale, scale - self.number(1.0));
        (grown / (grown + self.number(2.0))).map(MapOp::CopySign, [self])
    }

    fn exp_diff(self, peak: Self) -> Self {
        let difference = self - peak;
        let from_peak = difference - self;
        let dropped = (self - (difference - from_peak)) - (peak + from_peak);
        let power = difference.exp();
        self.number(0.0).lt(power).select(power.mul_add(dropped, power), power)
    }

    fn gelu(self) -> Self {
        let one = self.number(1.0);
        let t = self.abs().at_most(self.pick(TAIL_ENDS));
        let inverse = one / (t + self.number(4.0));
        let coefficients = self.pick([&NORMAL_TAIL_SHORT[..], &NORMAL_TAIL_LONG]);
        let fit = inverse.mul_add(self.number(-8.0), one).polynomial(coefficients.iter().copied());
        let half = t * self.number(-0.5);
        let exponent = half * t;
        let ratio = fit.mul_add(half.mul_add(t, -exponent), fit) * inverse;
        let decay = exponent.exp();
        self.lt(self.number(0.0)).select(-t * ratio * decay, self * ratio.mul_add(-decay, one))
    }
}
