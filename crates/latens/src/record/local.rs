//! Records an op on plain tensors, laid out as the runtime's primitive takes them.

use latens_ir::layout::broadcast_shapes;
use latens_ir::{Layout, Primitive};
use latens_runtime::{Input as Operand, Value};
use smallvec::{SmallVec, smallvec};

use super::product::product;
use super::{Apply, Constant, Input, Op, Results, View, order, with_axis};
use crate::{Result, Tensor};

/// Records an op with any number of results.
pub fn record_all(apply: &Apply, inputs: &[Input]) -> Result<Results> {
    match apply.op {
        Op::Primitive(primitive) if primitive.has_several_results() => {
            let values = laid_out(primitive, inputs, |operands| {
                Value::apply_all(device_of(inputs), primitive, apply.compute, operands, None, guard(apply))
            })?;
            Ok(values.into_iter().map(Tensor::plain).collect())
        }
        _ => Ok(smallvec![record(apply, inputs)?]),
    }
}

/// Records an op with one result.
pub fn record(apply: &Apply, inputs: &[Input]) -> Result<Tensor> {
    let value = |at: usize| inputs[at].tensor().expect("only a map takes scalars").first_value();
    match apply.op {
        Op::View(ref view) => view_of(value(0), view),
        Op::UpdateSlice(ref region) => {
            let base = if value(0).fills_node()? { value(0) } else { &value(0).copy()? };
            let region = region.of(&Layout::contiguous(base.shape()?));
            let operands = [Operand::View(base, &region), Operand::Value(value(1))];
            Value::apply(
                base.device(),
                Primitive::UpdateSlice,
                apply.compute,
                &operands,
                Some(base.shape()?),
                guard(apply),
            )
        }
        Op::Compact(count) => on_values(apply, Primitive::Compact, [value(0)], Some(&[count])),
        Op::Primitive(Primitive::Matmul) => return product(apply, value(0), value(1)),
        Op::Primitive(gather @ Primitive::Gather(axis)) => {
            let (shape, axis) = (apply.op.shape(&[value(0).shape()?, value(1).shape()?])?, usize::from(axis));
            let source = value(0).layout()?.broadcast(&with_axis(&shape, axis, value(0).shape()?[axis]))?;
            on_views(apply, gather, [(value(0), source), (value(1), value(1).layout()?.broadcast(&shape)?)])
        }
        Op::Primitive(reduce @ Primitive::Reduce { .. })
            if inputs.len() == 2 && value(0).shape()? != value(1).shape()? =>
        {
            reduce_views(apply, reduce, [(value(0), &*value(0).layout()?), (value(1), &*value(1).layout()?)])
        }
        Op::Primitive(primitive) => {
            if apply.guard.is_none()
                && inputs.iter().any(order::is_crosswise)
                && let Some(result) = order::record(primitive, apply.compute, inputs)?
            {
                return Ok(Tensor::plain(result));
            }
            laid_out(primitive, inputs, |operands| {
                Value::apply(device_of(inputs), primitive, apply.compute, operands, None, guard(apply))
            })
        }
    }
    .map(Tensor::plain)
}

/// Calls `record` with the operands of `primitive`, each contiguous if it must be.
#[inline]
fn laid_out<T>(primitive: Primitive, inputs: &[Input], record: impl FnOnce(&[Operand]) -> Result<T>) -> Result<T> {
    let mut copies = Vec::new();
    for (at, input) in inputs.iter().enumerate().filter(|_| !primitive.takes_strides()) {
        let value = input.tensor().map(Tensor::first_value);
        if let Some(value) = value.filter(|value| value.view_layout().is_some_and(|view| !view.is_contiguous())) {
            copies.push((at, value.copy()?));
        }
    }
    let mut operands = SmallVec::<[_; 3]>::new();
    inputs.iter().for_each(|input| operands.push(input.operand()));
    copies.iter().for_each(|(at, copy)| operands[*at] = Operand::Value(copy));
    record(&operands)
}

#[inline]
fn device_of<'a>(inputs: &[Input<'a>]) -> &'a latens_runtime::Device {
    &inputs.iter().find_map(|input| input.tensor()).expect("one operand is a tensor").device().0
}

impl<'a> Input<'a> {
    /// It must be no other tensor than a plain one.
    #[inline]
    pub fn operand(self) -> Operand<'a> {
        match self {
            Self::Tensor(tensor) => Operand::Value(tensor.first_value()),
            Self::Constant(Constant { bits, dtype, is_literal: true }) => Operand::Literal(bits, dtype),
            Self::Constant(Constant { bits, dtype, .. }) => Operand::Scalar(bits, dtype),
        }
    }
}

#[inline]
fn guard<'a>(apply: &Apply<'a>) -> Option<latens_runtime::Guard<'a>> {
    let super::Guard { bad, payload, describe } = apply.guard.clone()?;
    let describe = Box::new(move |payload| describe(payload));
    Some(latens_runtime::Guard { bad: bad.first_value(), payload: payload.first_value(), describe })
}

pub fn on_values<const N: usize>(
    apply: &Apply,
    primitive: Primitive,
    values: [&Value; N],
    fill: Option<&[usize]>,
) -> Result<Value> {
    Value::apply(values[0].device(), primitive, apply.compute, &values.map(Operand::Value), fill, guard(apply))
}

#[inline]
fn on_views(apply: &Apply, primitive: Primitive, [(a, of_a), (b, of_b)]: [(&Value, Layout); 2]) -> Result<Value> {
    let operands = [Operand::View(a, &of_a), Operand::View(b, &of_b)];
    Value::apply(a.device(), primitive, apply.compute, &operands, None, guard(apply))
}

/// A reduction of two views that broadcast.
fn reduce_views(apply: &Apply, reduce: Primitive, [(a, of_a), (b, of_b)]: [(&Value, &Layout); 2]) -> Result<Value> {
    let shape = broadcast_shapes(&of_a.shape, &of_b.shape)?;
    on_views(apply, reduce, [(a, of_a.broadcast(&shape)?), (b, of_b.broadcast(&shape)?)])
}

pub fn view_of(value: &Value, view: &View) -> Result<Value> {
    match view.of(&*value.layout()?)? {
        Some(_) if matches!(view, View::Contiguous) => Ok(value.clone()),
        Some(layout) => value.view(layout),
        None => view_of(&value.copy()?, view),
    }
}

/// The view with two axes swapped.
pub fn swapped(value: &Value, first: usize, second: usize) -> Result<Value> {
    let mut layout = value.layout()?.into_owned();
    layout.shape.swap(first, second);
    layout.strides.swap(first, second);
    value.view(layout)
}
