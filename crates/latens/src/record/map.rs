//! The short path of a common map, which most ops are. It records what the general path would.

use latens_ir::{MapOp, Primitive};
use smallvec::smallvec;

use super::{Apply, Input, is_crosswise};
use crate::tensor::Repr;
use crate::traced::Transform;
use crate::{DType, Result, Tensor, grad};

/// Records a map with no guard, under any transforms. If anything is unusual, it records nothing and gives `None`.
pub fn try_map(op: MapOp, compute: DType, inputs: &[Input]) -> Option<Result<Tensor>> {
    if compute.is_complex() {
        return None;
    }
    if inputs.iter().all(|input| input.tensor().is_none_or(|tensor| matches!(tensor.0, Repr::Plain(_)))) {
        return on_plain(op, compute, inputs).map(Ok);
    }
    through_marks(op, compute, inputs)
}

#[inline]
fn on_plain(op: MapOp, compute: DType, inputs: &[Input]) -> Option<Tensor> {
    if inputs.iter().any(is_crosswise) {
        return None;
    }
    let leader =
        inputs.iter().filter_map(|input| input.tensor()).map(Tensor::first_value).find(|own| !own.is_known())?;
    let value = match *inputs {
        [a] => leader.try_map(op, compute, &[a.operand()]),
        [a, b] => leader.try_map(op, compute, &[a.operand(), b.operand()]),
        [a, b, c] => leader.try_map(op, compute, &[a.operand(), b.operand(), c.operand()]),
        _ => None,
    };
    value.map(Tensor::plain)
}

#[inline(never)]
fn through_marks(op: MapOp, compute: DType, inputs: &[Input]) -> Option<Result<Tensor>> {
    let transform = Transform::innermost(inputs.iter().filter_map(|input| input.tensor()))?;
    if matches!(transform, Transform::Batch(batch) if !batch.lines_up(inputs)) {
        return None;
    }
    let inner = transform.operands(inputs);
    let apply = Apply::new(Primitive::Map(op), compute);
    Some(try_map(op, compute, &inner)?.and_then(|result| match transform {
        Transform::Batch(batch) => Ok(batch.mark(result)),
        Transform::Reverse(tape) => {
            Ok(grad::note_on_tape(tape, &apply, inputs, &inner, smallvec![result])?.swap_remove(0))
        }
        Transform::Forward(pass) => Ok(pass.note(&apply, inputs, &inner, smallvec![result]).swap_remove(0)),
    }))
}
