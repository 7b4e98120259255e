//! Forward mode: each op gives its results' tangents as it is recorded.
//!
//! A linear op is applied to the tangents, and an element-wise VJP is its own transpose. Any other op's VJP is
//! transposed by running it on a tape of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use latens_ir::layout::is_same;
use latens_ir::{MapOp, Primitive, ReduceOp};
use latens_runtime::Value;
use latens_runtime::call::site;

use super::cotangent::{Cotangent, Gradient, Place, Target};
use super::own_rule::Vjp;
use super::tape::Session;
use super::total::dense;
use super::{maps, rules};
use crate::record::{Apply, Body, Guard, Input, Op, Results, Source};
use crate::traced::{Mark, Transform, next_serial};
use crate::{DType, Error, Result, Tensor};

/// One forward pass.
pub struct Forward {
    pub serial: u64,
    is_open: AtomicBool,
}

/// An open pass. Once this is gone, its tensors are just their inner ones.
pub struct ForwardSession(Arc<Forward>);

/// A tangent for each of some tensors. `None` stands for zeros.
type Tangents = Vec<Option<Tensor>>;

impl ForwardSession {
    pub fn open() -> ForwardSession {
        ForwardSession(Arc::new(Forward { serial: next_serial(), is_open: true.into() }))
    }

    /// `primal` with a `tangent` of its shape.
    pub fn dual(&self, primal: &Tensor, tangent: Tensor) -> Tensor {
        self.0.mark(primal.live().clone(), Some(tangent))
    }

    /// The value and the tangent of a result of the function.
    pub fn split(&self, result: &Tensor) -> Result<[Tensor; 2]> {
        let transform = Transform::Forward(&self.0);
        transform.admit_result(result)?;
        let primal = transform.below(result);
        let zeros = || primal.zeros_like()?.cast(primal.dtype().computed());
        Ok([primal.clone(), self.0.tangent(result).map_or_else(zeros, |tangent| tangent.clone().checked())?])
    }
}

impl Drop for ForwardSession {
    fn drop(&mut self) {
        self.0.is_open.store(false, Relaxed);
    }
}

impl Forward {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn mark(self: &Arc<Self>, primal: Tensor, tangent: Option<Tensor>) -> Tensor {
        match tangent {
            Some(tangent) if primal.dtype().is_float() => Mark::Dual { pass: self.clone(), tangent }.on(primal),
            _ => primal,
        }
    }

    pub fn tangent<'a>(self: &Arc<Self>, tensor: &'a Tensor) -> Option<&'a Tensor> {
        if let Mark::Dual { tangent, .. } = &Transform::Forward(self).find(tensor)?.mark { Some(tangent) } else { None }
    }

    fn mark_all(self: &Arc<Self>, results: Vec<Tensor>, tangents: Result<Tangents>) -> Vec<Tensor> {
        let tangents =
            tangents.unwrap_or_else(|error| results.iter().map(|result| Some(failed(result, error.clone()))).collect());
        results.into_iter().zip(tangents).map(|(result, tangent)| self.mark(result, tangent)).collect()
    }

    /// The `result` of a linear op, with what that op has made of the tangents.
    pub fn mark_linear(self: &Arc<Self>, result: Tensor, tangent: Result<Tensor>) -> Tensor {
        let tangent = tangent.and_then(|tangent| like(tangent, &result));
        let tangent = tangent.unwrap_or_else(|error| failed(&result, error));
        self.mark(result, Some(tangent))
    }

    /// Records an op whose innermost transform this is.
    pub fn record(self: &Arc<Self>, apply: &Apply, inputs: &[Input]) -> Result<Results> {
        let inner = Transform::Forward(self).operands(inputs);
        let results = apply.all_to(&inner)?;
        if !results.iter().any(|result| result.dtype().is_float()) {
            return Ok(results);
        }
        let given = Vec::from_iter(inputs.iter().map(|input| self.tangent(input.tensor()?)));
        let tangents = tangents_of(apply, &inner, &given, &results);
        Ok(self.mark_all(results.into_vec(), tangents).into())
    }

    /// Gives a tangent to the `result` of a map that has been recorded on `inner`: its `inputs`, less this pass's marks.
    pub fn note_map<const N: usize>(
        self: &Arc<Self>,
        op: MapOp,
        inputs: &[Input; N],
        inner: &[Input; N],
        result: Tensor,
    ) -> Tensor {
        if !result.dtype().is_float() {
            return result;
        }
        let given = inputs.map(|input| self.tangent(input.tensor()?));
        let tangent = tangent_of_map(op, None, inner, &given, &result);
        let tangent = tangent.unwrap_or_else(|error| Some(failed(&result, error)));
        self.mark(result, tangent)
    }

    /// Gives tangents to the `results` of a composite with its own `vjp`.
    pub fn link(self: &Arc<Self>, inputs: &[&Tensor], vjp: Vjp, results: Vec<Tensor>) -> Vec<Tensor> {
        let given = Vec::from_iter(inputs.iter().map(|input| self.tangent(input)));
        let cotangents = |grads: &[Option<Tensor>]| {
            let all = vjp(grads)?.into_iter().enumerate();
            Ok(all.filter_map(|(at, cotangent)| Some((cotangent?, given[at]?))).collect())
        };
        let tangents = transposed(&results, cotangents);
        self.mark_all(results, tangents)
    }

    /// See [`defer`](crate::record::defer). The tangents are further inputs and results of one deferred op.
    pub fn defer(
        self: &Arc<Self>,
        inputs: &[&Tensor],
        arrays: &[&Tensor],
        dtypes: &[DType],
        body: Body,
    ) -> Result<Vec<Tensor>> {
        let mut all = Vec::from_iter(inputs.iter().map(|input| Transform::Forward(self).below(input)));
        let given = Vec::from_iter(inputs.iter().map(|input| self.tangent(input)));
        // If only a tangent lacked its shape, results would lose theirs, which `vmap`'s rules count on.
        let has_shapes = all.iter().all(|input| input.known_shape().is_some());
        let admit = |tangent: &&Tensor| if has_shapes { tangent.shape().map(drop) } else { tangent.check() };
        if let Err(error) = given.iter().flatten().try_for_each(admit) {
            return Ok(self.mark_all(Tensor::defer(&all, arrays, dtypes, body)?, Err(error)));
        }
        all.extend(given.iter().flatten());
        let has_tangent = Vec::from_iter(given.iter().map(Option::is_some));
        let both = move |all: &[Tensor], arrays| {
            let session = ForwardSession::open();
            let (primals, tangents) = all.split_at(has_tangent.len());
            let mut tangents = tangents.iter().cloned();
            let dual = |(primal, &has_tangent): (&Tensor, &bool)| {
                session.0.mark(primal.live().clone(), if has_tangent { tangents.next() } else { None })
            };
            let duals = Vec::from_iter(primals.iter().zip(&has_tangent).map(dual));
            let results = super::deferred::in_body(|| body(&duals, arrays))?;
            Ok(results.iter().map(|result| session.split(result)).collect::<Result<Vec<_>>>()?.concat())
        };
        let dtypes = Vec::from_iter(dtypes.iter().flat_map(|&dtype| [dtype, dtype.computed()]));
        let results = Tensor::defer(&all, arrays, &dtypes, Arc::new(both))?;
        Ok(results.chunks(2).map(|pair| self.mark(pair[0].clone(), Some(pair[1].clone()))).collect())
    }
}

/// An error goes into the tangent of `result`, since nobody may ever ask for that.
fn failed(result: &Tensor, error: Error) -> Tensor {
    Tensor::plain(Value::failed(&result.device().0, result.dtype(), error.at(site())))
}

/// The tangents of an op's `results`, from those `given` for its `inputs`.
fn tangents_of(apply: &Apply, inputs: &[Input], given: &[Option<&Tensor>], results: &[Tensor]) -> Result<Tangents> {
    let result = &results[0];
    let present = || given.iter().enumerate().filter_map(|(at, tangent)| Some((at, (*tangent)?)));
    // An 8-bit float would round most tangents to zero.
    let linear = Apply { compute: apply.compute.computed(), ..apply.clone() };
    let with_tangent = |(at, tangent): (usize, &Tensor)| {
        let mut inputs = inputs.to_vec();
        inputs[at] = Input::Tensor(tangent);
        linear.to(&inputs)
    };
    let terms = match apply.op {
        Op::Primitive(Primitive::Map(op)) => {
            return Ok(vec![tangent_of_map(op, apply.guard.as_ref(), inputs, given, result)?]);
        }
        Op::UpdateSlice(_) => {
            let zeros = |shape| Source::Fill(0).over(shape, linear.compute, result);
            let base = given[0].cloned().map_or_else(|| zeros(result.shape()?), Ok)?;
            vec![linear.on(&[&base, &given[1].cloned().map_or_else(|| zeros(&[]), Ok)?])?]
        }
        Op::Primitive(Primitive::Scan(ReduceOp::Sum, _)) => {
            present().map(|(at, tangent)| with_tangent((at, &tangent.contiguous()?))).collect::<Result<_>>()?
        }
        Op::View(_)
        | Op::Primitive(
            Primitive::Gather(_) | Primitive::Matmul | Primitive::Reduce { op: ReduceOp::Sum | ReduceOp::Dot, .. },
        ) => present().map(with_tangent).collect::<Result<_>>()?,
        _ => {
            return transposed(results, |grads| {
                let mut pairs = Vec::new();
                for (of, grad) in grads.iter().enumerate().filter_map(|(of, grad)| Some((of, grad.as_ref()?))) {
                    for (at, tangent) in present() {
                        let vjp = rules::operand_vjp(apply, inputs, at, results, of)?;
                        pairs.extend(vjp.map(|vjp| vjp.apply(grad)).transpose()?.map(|cotangent| (cotangent, tangent)));
                    }
                }
                Ok(pairs)
            });
        }
    };
    let sum = terms.into_iter().reduce(|sum, term| sum + term);
    Ok(vec![sum.map(|sum| like(sum, result)).transpose()?])
}

/// The same for a map. Its `guard` fails the tangent too.
fn tangent_of_map(
    op: MapOp,
    guard: Option<&Guard>,
    inputs: &[Input],
    given: &[Option<&Tensor>],
    result: &Tensor,
) -> Result<Option<Tensor>> {
    let mut sum = None;
    for (at, tangent) in given.iter().enumerate() {
        if let Some(tangent) = tangent
            && let Some(vjp) = maps::operand_vjp(op, inputs, result, at)?
            && let Cotangent::Dense(term) = vjp.apply(tangent)?
        {
            let copy = || Apply::new(Primitive::Map(MapOp::Copy), term.dtype());
            sum = Some(match (sum, guard) {
                (Some(sum), _) => sum + term,
                (None, Some(guard)) => copy().guarded(guard.clone()).on(&[&term])?,
                (None, None) => term,
            });
        }
    }
    sum.map(|sum| like(sum, result)).transpose()
}

/// `tangent`, with the shape and the dtype that `result` calls for.
fn like(tangent: Tensor, result: &Tensor) -> Result<Tensor> {
    let dtype = result.dtype().computed();
    let tangent = if tangent.dtype() == dtype { tangent.checked()? } else { tangent.cast(dtype)? };
    match result.known_shape() {
        Some(shape) if !tangent.known_shape().is_some_and(|own| is_same(own, shape)) => tangent.broadcast_to(shape),
        _ => Ok(tangent),
    }
}

/// The tangents of `results`. From gradients of those, `vjp` gives the inputs' cotangents, each beside its tangent.
///
/// The cotangents are linear in the gradients, so a pass back through them is the derivative, whatever the gradients'
/// values. Nothing reads those cotangents, so they are never computed unless the device is at level 0.
fn transposed<'a>(
    results: &[Tensor],
    vjp: impl FnOnce(&[Option<Tensor>]) -> Result<Vec<(Cotangent, &'a Tensor)>>,
) -> Result<Tangents> {
    let session = Session::open();
    let stand_in = |result: &Tensor| Ok(session.watch(&result.zeros_like()?.cast(result.dtype().computed())?));
    let grads = results.iter().map(|result| result.dtype().is_float().then(|| stand_in(result)).transpose());
    let grads = grads.collect::<Result<Vec<_>>>()?;
    if grads.iter().all(Option::is_none) {
        return Ok(grads);
    }
    let mut cotangents = Vec::new();
    let mut seeds = Vec::new();
    for (cotangent, tangent) in vjp(&grads)? {
        tangent.check()?;
        cotangents.push(dense(cotangent, &Target::of(tangent))?);
        seeds.push(Some(Gradient::from(tangent.clone())));
    }
    let parameters =
        Vec::from_iter(grads.iter().zip(results).map(|(grad, result)| grad.as_ref().unwrap_or(result).clone()));
    let tangents = session.close(&parameters, &cotangents).into_backward(site(), seeds)?;
    let finish = |tangent: Gradient, result: &Tensor| match result.mesh() {
        Some(_) => Place::of(result).receive(&like(tangent.tensor, result)?),
        None => like(tangent.tensor, result),
    };
    tangents
        .into_iter()
        .zip(results)
        .map(|(tangent, result)| tangent.map(|own| finish(own, result)).transpose())
        .collect()
}
