//! The derivative of an op that waits for a shape. It is another such op, which records the first again.
//!
//! In reverse mode it carries on from its inputs' gradients so far, so that every sum has the order that it would have
//! had with the shape known.

use std::cell::Cell;
use std::sync::Arc;

use latens_runtime::HostArray;

use super::cotangent::Gradient;
use super::recording::Rule;
use super::tape::{Session, Tape};
use crate::batch::{self, unmapped};
use crate::record::Body;
use crate::traced::Transform;
use crate::{DType, Result, Tensor};

thread_local! {
    /// Whether this thread is recording the body of a deferred op again.
    static IS_IN_BODY: Cell<bool> = const { Cell::new(false) };
}

/// Whether an op on `inputs` must be differentiated as a deferred one is, though it may have no need to wait.
///
/// `is_shaped_by_data` says whether it could have such a need.
///
/// A first gradient has the same bits either way. A higher one adds its terms in another order, since the backward
/// pass of a deferred op has copies of the op's intermediate values. In forward mode a deferred op gives every result a
/// tangent, and zeros are not the same as none: they have signs.
#[inline]
pub fn is_opaque(inputs: &[&Tensor], is_shaped_by_data: bool) -> bool {
    is_shaped_by_data && would_differ(inputs)
}

fn would_differ(inputs: &[&Tensor]) -> bool {
    let derivatives = || inputs.iter().flat_map(|input| input.derivatives());
    let is_more_than_a_gradient = |first: Transform| {
        matches!(first, Transform::Forward(_)) || derivatives().any(|other| other.serial() != first.serial())
    };
    derivatives().next().is_some_and(is_more_than_a_gradient)
        && !IS_IN_BODY.get()
        && batch::open().is_empty()
        && !inputs.iter().any(|input| input.is_mapped() || input.mesh().is_some())
}

/// A derivative that may have come through deferred ops, as it is handed out.
///
/// A deferred op gives zeros where one that ran at once gives nothing, and that can change the sign of a zero.
pub fn with_positive_zeros(derivative: &Tensor) -> Result<Tensor> {
    derivative.map_parts(|part| Ok(if part.dtype().is_float() { part + 0 } else { part.clone() }))
}

/// Records `body` op by op.
pub fn in_body<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_IN_BODY.set(self.0);
        }
    }
    let _restore = Restore(IS_IN_BODY.replace(true));
    body()
}

/// See [`defer`](crate::record::defer). No input is mapped.
pub fn defer(inputs: &[&Tensor], arrays: &[&Tensor], dtypes: &[DType], body: Body) -> Result<Vec<Tensor>> {
    match Transform::innermost(inputs.iter().copied()) {
        Some(Transform::Reverse(tape)) => on_tape(tape, inputs, arrays, dtypes, body),
        Some(Transform::Forward(pass)) => pass.defer(inputs, arrays, dtypes, body),
        Some(Transform::Batch(_)) => unreachable!("an op on a mapped tensor waits for its shapes"),
        None => Tensor::defer(&Vec::from_iter(inputs.iter().map(|input| input.live())), arrays, dtypes, body),
    }
}

fn on_tape(
    tape: &Arc<Tape>,
    inputs: &[&Tensor],
    arrays: &[&Tensor],
    dtypes: &[DType],
    body: Body,
) -> Result<Vec<Tensor>> {
    let inner = Vec::from_iter(inputs.iter().map(|input| Transform::Reverse(tape).below(input)));
    let results = Tensor::defer(&inner, arrays, dtypes, body.clone())?;
    let place = |among: &[&Tensor], input: &Tensor| among.iter().position(|other| other.has_same_mark(input));
    let mut traced = Vec::new();
    for &input in inputs {
        if tape.has(input) && place(&traced, input).is_none() {
            traced.push(input);
        }
    }
    let op = Op { places: inputs.iter().map(|input| place(&traced, input)).collect(), body };
    let arrays = arrays.iter().map(|array| array.untraced().clone()).collect();
    let backward = backward(op, inner.into_iter().cloned().collect(), arrays);
    Ok(tape.push_continuing(&traced, results.into(), backward).into_vec())
}

#[derive(Clone)]
struct Op {
    /// Each input's place among the distinct ones that are on the tape.
    places: Vec<Option<usize>>,
    body: Body,
}

/// Each gradient goes into the deferred op, and comes out of it, as a tensor and then a mask.
fn backward(op: Op, inputs: Vec<Tensor>, arrays: Vec<Tensor>) -> Rule {
    Box::new(move |grads| {
        let mut all = inputs.clone();
        for grad in grads.iter().flatten() {
            all.extend([grad.tensor.clone(), grad.mask()?]);
        }
        let dtypes = Vec::from_iter(op.firsts().flat_map(|at| [inputs[at].dtype().widened(), DType::Bool]));
        let is_given = Vec::from_iter(grads.iter().map(Option::is_some));
        let op = op.clone();
        // Draws were the same for all examples the first time, whatever has been mapped since.
        let again = move |all: &[Tensor], arrays| unmapped(|| in_body(|| op.again(all, arrays, &is_given)));
        let totals = Tensor::defer(&Vec::from_iter(&all), &Vec::from_iter(&arrays), &dtypes, Arc::new(again))?;
        Ok(totals.chunks(2).map(|pair| Some(Gradient::from_pair(pair).into())).collect())
    })
}

impl Op {
    /// The first input at each place.
    fn firsts(&self) -> impl Iterator<Item = usize> {
        (0..).map_while(|place| self.places.iter().position(|&own| own == Some(place)))
    }

    /// `all` has the inputs, and then the gradients of those places and results that `is_given` marks.
    fn again(&self, all: &[Tensor], arrays: Vec<HostArray>, is_given: &[bool]) -> Result<Vec<Tensor>> {
        let (inputs, grads) = all.split_at(self.places.len());
        let session = Session::open();
        let leaves = Vec::from_iter(self.firsts().map(|at| session.watch(&inputs[at])));
        let watched = |(input, place): (&Tensor, &Option<usize>)| place.map_or(input, |at| &leaves[at]).clone();
        let results = (self.body)(&Vec::from_iter(inputs.iter().zip(&self.places).map(watched)), arrays)?;
        let recording = session.close(&leaves, &[&leaves[..], &results].concat());

        let mut grads = grads.chunks(2).map(Gradient::from_pair);
        let seeds = is_given.iter().map(|&is_given| if is_given { grads.next() } else { None }).collect();
        let mut totals = Vec::new();
        for (grad, leaf) in recording.into_backward(latens_runtime::call::site(), seeds)?.into_iter().zip(&leaves) {
            let mask = grad.as_ref().map_or_else(|| leaf.scalar_beside(0, DType::Bool), Gradient::mask)?;
            let tensor = grad.map_or_else(|| leaf.zeros_like(), |grad| Ok(grad.tensor))?;
            totals.extend([tensor.cast(leaf.dtype().widened())?, mask]);
        }
        Ok(totals)
    }
}
