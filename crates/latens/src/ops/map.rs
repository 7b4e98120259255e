//! Records a scalar op: promotes its operands and encodes its scalars.

use std::sync::Arc;

use latens_ir::{DType, Error, MapOp, Number, Primitive, Result, Site, ensure, err};
use latens_runtime::Value;

use super::undefined;
use crate::args::Argument;
use crate::record::{Apply, Constant, Input, admit, call, is_crosswise, try_map_array};
use crate::tensor::Repr;
use crate::traced::{Mark, Traced, Transform};
use crate::{Operand, Tensor, complex, grad};

/// The public op `name`. At least one argument must be a tensor.
#[track_caller]
#[inline]
pub fn map<const N: usize>(name: &'static str, op: MapOp, arguments: [Argument; N]) -> Result<Tensor> {
    record_at(Site::here(name), op, &arguments)
}

fn record_at(site: Site, op: MapOp, arguments: &[Argument]) -> Result<Tensor> {
    latens_runtime::call::within(site, || record(op, arguments))
}

/// Tries to make `tensor` the result of an operator on itself and `other`, in the quick way that a
/// temporary allows. Whatever is unusual is left to [`map`].
#[track_caller]
#[inline]
pub fn try_update(tensor: &mut Tensor, op: MapOp, other: Argument, is_first: bool) -> bool {
    if matches!(&tensor.0, Repr::Traced(traced) if matches!(traced.mark, Mark::Taped { .. })) {
        return call(op.name(), || Ok(try_update_on_tape(tensor, op, other, is_first))).is_ok_and(|is_done| is_done);
    }
    let Some((value, other)) = under_batches(tensor, other) else { return false };
    let dtype = value.dtype();
    let is_plain =
        |input: &Input| input.tensor().is_none_or(|own| matches!(own.0, Repr::Plain(_))) && !is_crosswise(input);
    let Some(input) = operand_in(dtype, op, other).filter(is_plain) else { return false };
    op.compute_dtype(dtype).is_ok_and(|compute| compute == dtype)
        && (op != MapOp::Rem || (is_first && dtype.is_float()))
        && !undefined::needs_check(op, dtype, other)
        && call(op.name(), || Ok(value.try_update(op, input.operand(), is_first))).is_ok_and(|is_done| is_done)
}

/// The same for a tensor whose outermost mark is a tape's, if nobody else has that mark. The rule of `op` must keep no
/// tensor, so the old value is not needed.
#[inline(never)]
fn try_update_on_tape(tensor: &mut Tensor, op: MapOp, other: Argument, is_first: bool) -> bool {
    let keeps_nothing = match (op, other) {
        (MapOp::Add | MapOp::Sub, _) | (MapOp::Mul, Argument::Scalar(_)) => true,
        (MapOp::Div, Argument::Scalar(_)) => is_first,
        _ => false,
    };
    if !keeps_nothing || !tensor.has_own_shape() {
        return false;
    }
    let Some(input) = operand_in(tensor.dtype(), op, other) else { return false };
    let Some((inner, tape, _)) = unshared_on_tape(tensor) else { return false };
    let transform = Transform::Reverse(tape);
    let is_latest = Transform::innermost(other.tensor()).is_none_or(|own| own.serial() <= transform.serial());
    let below = other.tensor().map_or(other, |other| Argument::Tensor(transform.below(other)));
    if !is_latest || !try_update(inner, op, below, is_first) {
        return false;
    }
    // It still has the old value's slot, and is like that in all that the tape asks of an operand.
    let own = Input::Tensor(tensor);
    let noted = grad::note_update(tensor, op, &if is_first { [own, input] } else { [input, own] });
    if let Some((new, (_, _, slot))) = noted.zip(unshared_on_tape(tensor)) {
        *slot = new;
    }
    true
}

/// The inner tensor, the open tape and the slot of a tensor that alone has its mark.
#[inline]
fn unshared_on_tape(tensor: &mut Tensor) -> Option<(&mut Tensor, &Arc<grad::Tape>, &mut usize)> {
    let Repr::Traced(traced) = &mut tensor.0 else { return None };
    let Traced { inner, mark: Mark::Taped { tape, slot } } = Arc::get_mut(traced)? else { return None };
    tape.is_open().then_some((inner, tape, slot))
}

/// The plain value of `tensor`, and `other` as it lines up with that, if only `vmap`s have marked the tensor and nobody
/// else has their marks.
#[inline(always)]
fn under_batches<'a, 'b>(mut tensor: &'a mut Tensor, mut other: Argument<'b>) -> Option<(&'a mut Value, Argument<'b>)> {
    loop {
        let traced = match &mut tensor.0 {
            Repr::Plain(value) => return Some((value, other)),
            Repr::Traced(traced) if traced.mark.is_mapped() => Arc::get_mut(traced)?,
            _ => return None,
        };
        if let Argument::Tensor(operand) = other {
            let rank = traced.inner.known_shape()?.len();
            let stack = traced.mark.transform().find(operand).map(|own| &own.inner);
            // A shared operand must leave the axis of the examples alone.
            let lines_up = match stack {
                Some(stack) => stack.known_shape()?.len() == rank,
                None => operand.known_shape()?.len() < rank,
            };
            other = lines_up.then_some(Argument::Tensor(stack.unwrap_or(operand)))?;
        }
        tensor = &mut traced.inner;
    }
}

/// `argument` as an operand of `op`, if it is of `dtype` or a scalar that fits it.
#[inline(always)]
fn operand_in(dtype: DType, op: MapOp, argument: Argument<'_>) -> Option<Input<'_>> {
    match argument {
        Argument::Tensor(tensor) => (tensor.dtype() == dtype).then_some(Input::Tensor(tensor)),
        Argument::Scalar(number) if number.promote(dtype) == dtype => constant(number, op, dtype).map(Input::Constant),
        Argument::Scalar(_) => None,
    }
}

fn record(op: MapOp, arguments: &[Argument]) -> Result<Tensor> {
    let recorded = match *arguments {
        [a] => record_in_one_dtype(op, [a]),
        [a, b] if matches!(op, MapOp::Rem | MapOp::FloorDiv) => record_division(op, a, b),
        [a, b] => record_in_one_dtype(op, [a, b]),
        [a, b, c] => record_in_one_dtype(op, [a, b, c]),
        _ => None,
    };
    recorded.unwrap_or_else(|| record_promoted(op, arguments))
}

/// An integer division takes a few dozen instructions, but by a power of two it is a mask or a shift.
fn record_division(op: MapOp, dividend: Argument, divisor: Argument) -> Option<Result<Tensor>> {
    let exponent = || {
        let (Argument::Tensor(x), Argument::Scalar(Number::Integer(divisor @ 1..))) = (dividend, divisor) else {
            return None;
        };
        let fits = x.dtype().is_integer() && x.dtype().integer_range()?.contains(&divisor);
        (fits && divisor.count_ones() == 1).then(|| i128::from(divisor.ilog2()))
    };
    let scalar = |number| Argument::Scalar(Number::Integer(number));
    match exponent() {
        Some(exponent) if op == MapOp::Rem => Some(record(MapOp::And, &[dividend, scalar((1 << exponent) - 1)])),
        Some(exponent) => Some(record(MapOp::ShiftRight, &[dividend, scalar(exponent)])),
        None => record_in_one_dtype(op, [dividend, divisor]),
    }
}

/// The short path, where tensors of one dtype meet.
#[inline(always)]
fn record_in_one_dtype<const N: usize>(op: MapOp, arguments: [Argument; N]) -> Option<Result<Tensor>> {
    let conditions = usize::from(op == MapOp::Select);
    let leader = arguments[conditions..].iter().find_map(|argument| argument.tensor())?;
    let dtype = leader.dtype();
    let keeps_dtype = op == MapOp::Select || op.compute_dtype(dtype).is_ok_and(|compute| compute == dtype);
    if !keeps_dtype || dtype.is_complex() || (N == 2 && undefined::needs_check(op, dtype, arguments[N - 1])) {
        return None;
    }
    let mut inputs = [Input::Tensor(leader); N];
    for (at, input) in inputs.iter_mut().enumerate() {
        *input = operand_in(if at < conditions { DType::Bool } else { dtype }, op, arguments[at])?;
    }
    try_map_array(op, dtype, &inputs)
}

/// A scalar operand of `op`, or `None` if working in `compute` would lose it.
#[inline]
fn constant(number: Number, op: MapOp, compute: DType) -> Option<Constant> {
    let is_float_arithmetic = compute.is_float() && !op.only_moves();
    let dtype = if is_float_arithmetic { compute.widened() } else { compute };
    let is_lost = is_float_arithmetic && dtype == DType::F32 && !is_in_single_range(number.to_f64());
    number.encode(dtype).filter(|_| !is_lost).map(|bits| Constant::new(bits, dtype))
}

/// Whether an `f32` has `value` to its full precision.
#[inline]
pub fn is_in_single_range(value: f64) -> bool {
    let single = value as f32;
    single.is_normal() || f64::from(single) == value || value.is_nan()
}

#[inline(never)]
fn record_promoted(op: MapOp, arguments: &[Argument]) -> Result<Tensor> {
    let first = arguments.iter().find_map(|argument| argument.tensor()).expect("one operand is a tensor");
    let (mut tensors, mut count) = ([first; 3], 0);
    for tensor in arguments.iter().filter_map(|argument| argument.tensor()) {
        (tensors[count], count) = (tensor, count + 1);
    }
    let compute = admit(&tensors[..count]).and_then(|_| compute_dtype(op, arguments))?;
    match *arguments {
        _ if compute.is_complex() => complex::map(op, compute, arguments),
        [a, b] if undefined::needs_check(op, compute, b) => {
            undefined::record_checked(op, compute, [&first.beside(a)?, &first.beside(b)?])
        }
        _ => map_in(compute, op, arguments),
    }
}

/// Records `op`, working in `compute`. If a scalar is out of that float's range, it works in `F64` and then rounds.
pub fn map_in(compute: DType, op: MapOp, arguments: &[Argument]) -> Result<Tensor> {
    let first = arguments.iter().find_map(|argument| argument.tensor()).expect("one operand is a tensor");
    let mut inputs = [Input::Tensor(first); 3];
    for (input, argument) in inputs.iter_mut().zip(arguments) {
        *input = match *argument {
            Argument::Tensor(tensor) => Input::Tensor(tensor),
            Argument::Scalar(number) => match constant(number, op, compute) {
                Some(constant) => Input::Constant(constant),
                None if compute.is_float() => return map_in(DType::F64, op, arguments)?.cast(compute),
                None => return Err(cannot_hold(number, compute)),
            },
        };
    }
    Apply::new(Primitive::Map(op), compute).to(&inputs[..arguments.len()])
}

/// Scalar ops that have no public method, as steps of the current call.
impl Tensor {
    pub(crate) fn unary(&self, op: MapOp) -> Result<Tensor> {
        record(op, &[Argument::Tensor(self)])
    }

    pub(crate) fn binary(&self, op: MapOp, b: impl Operand) -> Result<Tensor> {
        record(op, &[Argument::Tensor(self), b.argument()])
    }

    pub(crate) fn ternary(&self, op: MapOp, b: impl Operand, c: impl Operand) -> Result<Tensor> {
        record(op, &[Argument::Tensor(self), b.argument(), c.argument()])
    }
}

/// The dtype that the operands promote to.
#[inline]
pub fn promote(arguments: &[Argument]) -> DType {
    let tensors = arguments.iter().filter_map(|argument| argument.tensor());
    let dtype = tensors.map(Tensor::dtype).reduce(DType::promote).unwrap_or(DType::Bool);
    arguments.iter().fold(dtype, |dtype, argument| match argument {
        Argument::Scalar(number) => number.promote(dtype),
        Argument::Tensor(_) => dtype,
    })
}

#[inline]
fn compute_dtype(op: MapOp, arguments: &[Argument]) -> Result<DType> {
    if let (MapOp::Select, [Argument::Tensor(condition), choices @ ..]) = (op, arguments) {
        let dtype = condition.dtype();
        ensure!(dtype == DType::Bool, DType, "the condition is {dtype}, not bool; compare it, as in x.ne(0)");
        return Ok(promote(choices));
    }
    op.compute_dtype(promote(arguments))
}

/// The bits of a scalar as a `dtype`.
#[inline]
pub fn encode(number: Number, dtype: DType) -> Result<u64> {
    number.encode(dtype).ok_or_else(|| cannot_hold(number, dtype))
}

/// `dtype`, if a tensor of it can have this scalar as an element.
pub fn holding(number: Number, dtype: DType) -> Result<DType> {
    if dtype.is_complex() { Ok(dtype) } else { encode(number, dtype).map(|_| dtype) }
}

fn cannot_hold(number: Number, dtype: DType) -> Error {
    err!(InvalidArgument, "{dtype} cannot hold the scalar {number}; use a dtype that can")
}

impl<'a> Argument<'a> {
    #[inline]
    pub(crate) fn tensor(self) -> Option<&'a Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }
}
