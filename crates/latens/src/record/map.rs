//! The short path of a common map, which most ops are. It records what the general path would.

use latens_ir::MapOp;
use latens_runtime::Input as Operand;

use super::{Input, is_crosswise};
use crate::tensor::Repr;
use crate::traced::Transform;
use crate::{DType, Result, Tensor, grad};

/// Records a map with no guard, under any transforms. If anything is unusual, it records nothing and gives `None`.
pub fn try_map(op: MapOp, compute: DType, inputs: &[Input]) -> Option<Result<Tensor>> {
    match *inputs {
        _ if compute.is_complex() => None,
        [a] => try_map_array(op, compute, &[a]),
        [a, b] => try_map_array(op, compute, &[a, b]),
        [a, b, c] => try_map_array(op, compute, &[a, b, c]),
        _ => None,
    }
}

/// The same for a real `compute`, with loops that are unrolled.
#[inline(always)]
pub fn try_map_array<const N: usize>(op: MapOp, compute: DType, inputs: &[Input; N]) -> Option<Result<Tensor>> {
    let mut leader = None;
    let mut operands = [Operand::Literal(0, DType::Bool); N];
    for (operand, input) in operands.iter_mut().zip(inputs) {
        match input.tensor().map(|tensor| &tensor.0) {
            Some(Repr::Plain(_)) if is_crosswise(input) => return None,
            Some(Repr::Plain(value)) => leader = leader.or_else(|| Some(value).filter(|value| !value.is_known())),
            Some(_) => return through_marks(op, compute, inputs),
            None => {}
        }
        *operand = input.operand();
    }
    leader?.try_map(op, compute, &operands).map(|value| Ok(Tensor::plain(value)))
}

#[inline(never)]
fn through_marks<const N: usize>(op: MapOp, compute: DType, inputs: &[Input; N]) -> Option<Result<Tensor>> {
    let transform = Transform::innermost(inputs.iter().filter_map(|input| input.tensor()))?;
    if matches!(transform, Transform::Batch(batch) if !batch.lines_up(inputs)) {
        return None;
    }
    let mut inner = *inputs;
    inner.iter_mut().for_each(|input| *input = input.map(|tensor| transform.below(tensor)));
    Some(try_map_array(op, compute, &inner)?.and_then(|result| match transform {
        Transform::Batch(batch) => Ok(batch.mark(result)),
        Transform::Reverse(tape) => grad::note_map(tape, op, inputs, &inner, result),
        Transform::Forward(pass) => Ok(pass.note_map(op, inputs, &inner, result)),
    }))
}
