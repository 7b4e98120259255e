//! Records a scalar op: promotes its operands and encodes its scalars.

use std::cell::Cell;

use latens_ir::{DType, MapOp, Number, Primitive, Result, ensure, err};

use crate::Tensor;
use crate::args::Argument;
use crate::record::{Apply, Constant, Input, admit, call};
use crate::tensor::Repr;

thread_local! {
    static LITERALS: Cell<bool> = const { Cell::new(false) };
}

/// Runs a formula whose scalars never change, so that they are compiled into its kernel. As arguments,
/// a polynomial's coefficients would take a quarter of a GPU's instructions just to fetch.
pub fn with_literals<T>(formula: impl FnOnce() -> T) -> T {
    let outer = LITERALS.replace(true);
    let result = formula();
    LITERALS.set(outer);
    result
}

/// The public op `name`. At least one argument must be a tensor.
#[track_caller]
#[inline]
pub fn map<const N: usize>(name: &'static str, op: MapOp, arguments: [Argument; N]) -> Result<Tensor> {
    call(name, || record(op, &arguments))
}

/// Tries to make `tensor` the result of an operator on itself and `other`, in the quick way that a
/// temporary allows. Whatever is unusual is left to [`map`].
#[track_caller]
#[inline]
pub fn try_update(tensor: &mut Tensor, op: MapOp, other: Argument, is_first: bool) -> bool {
    let Repr::Plain(value) = &mut tensor.0 else { return false };
    let dtype = value.dtype();
    let input = match other {
        Argument::Tensor(other @ Tensor(Repr::Plain(_))) if other.dtype() == dtype => Input::Tensor(other),
        Argument::Scalar(number)
            if let Some(bits) = number.encode(dtype).filter(|_| number.promote(dtype) == dtype) =>
        {
            scalar(bits, dtype)
        }
        _ => return false,
    };
    op.compute_dtype(dtype).is_ok_and(|compute| compute == dtype)
        && call(op.name(), || Ok(value.try_update(op, input.operand(), is_first))).is_ok_and(|is_done| is_done)
}

#[inline]
fn scalar(bits: u64, dtype: DType) -> Input<'static> {
    Input::Constant(Constant { bits, dtype, is_literal: LITERALS.get() })
}

fn record(op: MapOp, arguments: &[Argument]) -> Result<Tensor> {
    let first = arguments.iter().find_map(|argument| argument.tensor()).expect("one operand is a tensor");
    let (mut tensors, mut count) = ([first; 3], 0);
    for tensor in arguments.iter().filter_map(|argument| argument.tensor()) {
        (tensors[count], count) = (tensor, count + 1);
    }
    let compute = admit(&tensors[..count]).and_then(|_| compute_dtype(op, arguments))?;
    let mut inputs = [Input::Tensor(first); 3];
    for (input, argument) in inputs.iter_mut().zip(arguments) {
        *input = match *argument {
            Argument::Tensor(tensor) => Input::Tensor(tensor),
            Argument::Scalar(number) => scalar(encode(number, compute)?, compute),
        };
    }
    Apply::new(Primitive::Map(op), compute).to(&inputs[..arguments.len()])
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
    let compute = op.compute_dtype(promote(arguments))?;
    // A comparison has an answer even for a scalar that the tensor's dtype cannot hold.
    let holds_all = |dtype: &DType| {
        arguments
            .iter()
            .all(|argument| !matches!(argument, Argument::Scalar(number) if number.encode(*dtype).is_none()))
    };
    Ok(match op.result_dtype(DType::I64) {
        DType::Bool => [compute, DType::I64].into_iter().find(holds_all).unwrap_or(DType::F64),
        _ => compute,
    })
}

/// The bits of a scalar as a `dtype`.
#[inline]
pub fn encode(number: Number, dtype: DType) -> Result<u64> {
    number
        .encode(dtype)
        .ok_or_else(|| err!(InvalidArgument, "{dtype} cannot hold the scalar {number}; use a dtype that can"))
}

impl<'a> Argument<'a> {
    #[inline]
    pub(crate) fn tensor(self) -> Option<&'a Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }
}
