//! The one path by which every op is recorded: the gradient tape, then the sharding rule, then the window.

mod call;
mod constant;
mod local;
mod map;
mod op;
mod order;
mod product;
mod source;
mod view;

use std::sync::Arc;

use latens_ir::Primitive;
use smallvec::SmallVec;

pub use self::call::{Body, admit, call, defer, is_shaped_by_data, op, op_many, try_array};
pub use self::constant::{Constant, with_literals};
pub use self::local::record_all as record_locally;
use self::map::try_map;
pub use self::map::try_map_array;
pub use self::op::Op;
pub use self::order::is_crosswise;
pub use self::source::{Home, Source};
pub use self::view::{Region, Span, View, with_axis};
use crate::tensor::Repr;
use crate::{DType, Error, Result, Tensor, complex, grad, shard, traced};

/// The results of an op.
pub type Results = SmallVec<[Tensor; 1]>;

/// An operand.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    Tensor(&'a Tensor),
    Constant(Constant),
}

impl<'a> Input<'a> {
    #[inline]
    pub fn tensor(self) -> Option<&'a Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// The same operand, with another tensor if it is one.
    pub fn map<'b>(self, other: impl FnOnce(&'a Tensor) -> &'b Tensor) -> Input<'b> {
        match self {
            Self::Tensor(tensor) => Input::Tensor(other(tensor)),
            Self::Constant(constant) => Input::Constant(constant),
        }
    }

    pub fn shape(self) -> Result<&'a [usize]> {
        self.tensor().map_or(Ok(&[]), Tensor::shape)
    }
}

impl Tensor {
    /// Its value, if it has a shape and is neither on a tape nor sharded. An op on such tensors needs no rule.
    #[inline]
    pub(crate) fn plain_value(&self) -> Option<&latens_runtime::Value> {
        match &self.0 {
            Repr::Plain(value) if value.known_shape().is_some() => Some(value),
            _ => None,
        }
    }
}

/// A check that a result depends on. If `bad` is true anywhere, the result fails while running.
#[derive(Clone)]
pub struct Guard<'a> {
    /// Its axes line up with the result's, counted from the last, so that it can be sharded with them.
    pub bad: &'a Tensor,
    /// Integers of the same shape. The least of them at a bad place goes to `describe`.
    pub payload: &'a Tensor,
    pub describe: Arc<dyn Fn(i64) -> Error + Send + Sync>,
}

/// An op to record.
#[derive(Clone)]
pub struct Apply<'a> {
    pub op: Op,
    /// The dtype that it works in. A primitive that fuses converts its operands to it, and any other needs them in it.
    pub compute: DType,
    pub guard: Option<Guard<'a>>,
}

impl<'a> Apply<'a> {
    #[inline]
    pub fn new(primitive: Primitive, compute: DType) -> Apply<'a> {
        Apply::of(Op::Primitive(primitive), compute)
    }

    #[inline]
    pub fn of(op: Op, compute: DType) -> Apply<'a> {
        Apply { op, compute, guard: None }
    }

    /// Makes the result depend on a check.
    pub fn guarded(self, guard: Guard<'a>) -> Apply<'a> {
        Apply { guard: Some(guard), ..self }
    }

    /// Records an op with one result, on tensors alone.
    pub fn on(&self, tensors: &[&Tensor]) -> Result<Tensor> {
        self.to(&tensors.iter().copied().map(Input::Tensor).collect::<SmallVec<[_; 3]>>())
    }

    /// Records an op with any number of results, on tensors alone.
    pub fn all_on(&self, tensors: &[&Tensor]) -> Result<Results> {
        self.all_to(&tensors.iter().copied().map(Input::Tensor).collect::<SmallVec<[_; 3]>>())
    }

    /// Records an op with one result. At least one operand must be a tensor.
    pub fn to(&self, inputs: &[Input]) -> Result<Tensor> {
        if let Op::Primitive(Primitive::Map(op)) = self.op
            && self.guard.is_none()
            && let Some(result) = try_map(op, self.compute, inputs)
        {
            return result;
        }
        let is_plain = |tensor: &Tensor| tensor.plain_value().is_some();
        if inputs.iter().all(|input| input.tensor().is_none_or(is_plain))
            && self.guard.as_ref().is_none_or(|guard| is_plain(guard.bad) && is_plain(guard.payload))
            && !self.compute.is_complex()
        {
            return local::record(self, inputs);
        }
        Ok(self.all_to(inputs)?.swap_remove(0))
    }

    /// The same for an op with any number of results.
    #[inline(never)]
    pub fn all_to(&self, inputs: &[Input]) -> Result<Results> {
        let mut tensors = SmallVec::<[_; 5]>::new();
        self.tensors(inputs).for_each(|tensor| tensors.push(tensor));
        let is_known = admit(&tensors)?;
        if self.compute.is_complex() || tensors.iter().any(|tensor| tensor.parts().is_some()) {
            complex::record(self, inputs)
        } else if (!is_known || grad::is_opaque(&tensors, is_shaped_by_data(&tensors))) && self.guard.is_none() {
            self.later(inputs)
        } else if tensors.iter().any(|tensor| matches!(tensor.0, Repr::Traced(_))) {
            traced::record(self, inputs)
        } else if let Some(mesh) = tensors.iter().find_map(|tensor| tensor.mesh()) {
            shard::record(self, inputs, mesh)
        } else {
            local::record_all(self, inputs)
        }
    }

    /// Records it once its tensors have shapes. A deferred op hands a gradient to every input, if only zeros, so
    /// those that get none are taken off the tape.
    fn later(&self, inputs: &[Input]) -> Result<Results> {
        let is_flat = |at| matches!(self.op, Op::Primitive(Primitive::Map(op)) if grad::is_flat(op, at));
        let operands = inputs.iter().enumerate().filter_map(|(at, input)| Some((at, input.tensor()?)));
        let tensors = Vec::from_iter(operands.map(|(at, tensor)| if is_flat(at) { tensor.untraced() } else { tensor }));
        let constant = |input: &Input| if let Input::Constant(constant) = input { Some(*constant) } else { None };
        let constants = Vec::from_iter(inputs.iter().map(constant));
        let op = self.op.clone();
        let compute = self.compute;
        let results = defer(&tensors, &[], &op.result_dtypes(compute), move |tensors, _| {
            let mut tensors = tensors.iter().map(Input::Tensor);
            let inputs =
                constants.iter().filter_map(|constant| constant.map(Input::Constant).or_else(|| tensors.next()));
            Ok(Apply::of(op.clone(), compute).all_to(&inputs.collect::<Vec<_>>())?.into_vec())
        })?;
        Ok(results.into())
    }

    #[inline]
    pub fn tensors<'b>(&'b self, inputs: &'b [Input]) -> impl Iterator<Item = &'b Tensor> {
        let guarded = self.guard.iter().flat_map(|guard| [guard.bad, guard.payload]);
        inputs.iter().filter_map(|input| input.tensor()).chain(guarded)
    }
}
