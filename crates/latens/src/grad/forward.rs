//! Forward mode: each op gives its results' tangents as it is recorded.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use latens_ir::MapOp;
use latens_runtime::Value;
use latens_runtime::call::site;

use super::own_rule::Vjp;
use super::tangents::{self, Tangent, Tangents};
use crate::record::{Apply, Body, Input, Results};
use crate::traced::{Mark, Transform, next_serial};
use crate::{DType, Error, Result, Tensor};

/// One forward pass.
pub struct Forward {
    pub serial: u64,
    is_open: AtomicBool,
}

/// An open pass. Once this is gone, its tensors are just their inner ones.
pub struct ForwardSession(Arc<Forward>);

impl ForwardSession {
    pub fn open() -> ForwardSession {
        ForwardSession(Arc::new(Forward { serial: next_serial(), is_open: true.into() }))
    }

    /// `primal` with a `tangent` of its shape.
    pub fn dual(&self, primal: &Tensor, tangent: Tensor) -> Tensor {
        self.0.mark(primal.live().clone(), Some(tangent.into()))
    }

    /// The value and the tangent of a result of the function.
    pub fn split(&self, result: &Tensor) -> Result<[Tensor; 2]> {
        let transform = Transform::Forward(&self.0);
        transform.admit_result(result)?;
        let primal = transform.below(result);
        let zeros = || primal.zeros_like()?.cast(primal.dtype().computed());
        Ok([primal.clone(), self.0.tangent(result).map_or_else(zeros, |tangent| tangent.tensor.clone().checked())?])
    }

    /// The same, and then the mask of the tangent's support.
    fn split_with_mask(&self, result: &Tensor) -> Result<[Tensor; 3]> {
        let [primal, tangent] = self.split(result)?;
        let mask = self.0.tangent(result).map_or_else(|| tangent.scalar_beside(0, DType::Bool), Tangent::mask)?;
        Ok([primal, tangent, mask])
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

    pub fn mark(self: &Arc<Self>, primal: Tensor, tangent: Option<Tangent>) -> Tensor {
        match tangent {
            Some(tangent) if primal.dtype().is_float() => Mark::Dual { pass: self.clone(), tangent }.on(primal),
            _ => primal,
        }
    }

    pub fn tangent<'a>(self: &Arc<Self>, tensor: &'a Tensor) -> Option<&'a Tangent> {
        if let Mark::Dual { tangent, .. } = &Transform::Forward(self).find(tensor)?.mark { Some(tangent) } else { None }
    }

    fn mark_all(self: &Arc<Self>, results: Vec<Tensor>, tangents: Result<Tangents>) -> Vec<Tensor> {
        let tangents =
            tangents.unwrap_or_else(|error| results.iter().map(|result| Some(failed(result, error.clone()))).collect());
        results.into_iter().zip(tangents).map(|(result, tangent)| self.mark(result, tangent)).collect()
    }

    /// The `result` of a linear op, with what that op has made of the tangents.
    pub fn mark_linear(self: &Arc<Self>, result: Tensor, tangent: Result<Tangent>) -> Tensor {
        let tangent = tangent.and_then(|tangent| tangents::like(tangent, &result));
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
        let tangents = tangents::of_op(apply, &inner, &given, &results);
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
        let tangent = tangents::of_map(op, None, inner, &given, &result);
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
        let tangents = tangents::transposed(&results, cotangents);
        self.mark_all(results, tangents)
    }

    /// See [`defer`](crate::record::defer). The tangents and their masks are further inputs and results of one deferred op.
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
        let admitted =
            |tensor: Tensor| if has_shapes { tensor.shape().map(drop) } else { tensor.check() }.map(|()| tensor);
        let with_mask = |tangent: &&Tangent| Ok([admitted(tangent.tensor.clone())?, admitted(tangent.mask()?)?]);
        let pairs = match given.iter().flatten().map(with_mask).collect::<Result<Vec<_>>>() {
            Ok(pairs) => pairs,
            Err(error) => return Ok(self.mark_all(Tensor::defer(&all, arrays, dtypes, body)?, Err(error))),
        };
        all.extend(pairs.iter().flatten());
        let has_tangent = Vec::from_iter(given.iter().map(Option::is_some));
        let both = move |all: &[Tensor], arrays| {
            let session = ForwardSession::open();
            let (primals, tangents) = all.split_at(has_tangent.len());
            let mut tangents = tangents.chunks(2).map(Tangent::from_pair);
            let dual = |(primal, &has_tangent): (&Tensor, &bool)| {
                session.0.mark(primal.live().clone(), if has_tangent { tangents.next() } else { None })
            };
            let duals = Vec::from_iter(primals.iter().zip(&has_tangent).map(dual));
            let results = super::deferred::in_body(|| body(&duals, arrays))?;
            Ok(results.iter().map(|result| session.split_with_mask(result)).collect::<Result<Vec<_>>>()?.concat())
        };
        let dtypes = Vec::from_iter(dtypes.iter().flat_map(|&dtype| [dtype, dtype.computed(), DType::Bool]));
        let results = Tensor::defer(&all, arrays, &dtypes, Arc::new(both))?;
        Ok(results.chunks(3).map(|own| self.mark(own[0].clone(), Some(Tangent::from_pair(&own[1..])))).collect())
    }
}

/// An error goes into the tangent of `result`, since nobody may ever ask for that.
fn failed(result: &Tensor, error: Error) -> Tangent {
    Tensor::plain(Value::failed(&result.device().0, result.dtype(), error.at(site()))).into()
}
