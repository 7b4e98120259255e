//! The tangents of an op's results, each with its support.
//!
//! A linear op is applied to the tangents, and an element-wise VJP is its own transpose. Any other op's VJP is
//! transposed by running it on a tape of its own.

use latens_ir::layout::is_same;
use latens_ir::{Dims, MapOp, Primitive, ReduceOp};
use latens_runtime::call::site;
use smallvec::SmallVec;

use super::cotangent::{Cotangent, Flow, Gradient, Place, Target};
use super::reverse::Edge;
use super::support::{Support, Union};
use super::tape::Session;
use super::total::dense;
use super::{maps, rules};
use crate::record::{Apply, Guard, Input, Op, Region, Source, View};
use crate::{DType, Keep, Result, Tensor};

/// A tensor and its support, as a gradient is.
pub type Tangent = Gradient;
/// A tangent for each of some tensors. `None` stands for zeros.
pub type Tangents = Vec<Option<Tangent>>;

/// The tangents of an op's `results`, from those `given` for its `inputs`.
pub fn of_op(apply: &Apply, inputs: &[Input], given: &[Option<&Tangent>], results: &[Tensor]) -> Result<Tangents> {
    let result = &results[0];
    let present = || given.iter().enumerate().filter_map(|(at, tangent)| Some((at, (*tangent)?)));
    // An 8-bit float would round most tangents to zero.
    let linear = Apply { compute: apply.compute.computed(), ..apply.clone() };
    let term = |at: usize, tangent: &Tensor| {
        let mut inputs = inputs.to_vec();
        inputs[at] = Input::Tensor(tangent);
        linear.to(&inputs)
    };
    let terms: Vec<_> = match &apply.op {
        &Op::Primitive(Primitive::Map(op)) => {
            return Ok(vec![of_map(op, apply.guard.as_ref(), inputs, given, result)?]);
        }
        Op::UpdateSlice(region) => return Ok(vec![Some(of_update(&linear, region, given, result)?)]),
        Op::Primitive(Primitive::Reduce { .. }) if inputs[0].shape()?.contains(&0) => return Ok(vec![None]),
        Op::Primitive(Primitive::Scan(ReduceOp::Sum, _)) => {
            present().map(|(at, tangent)| term(at, &tangent.tensor.contiguous()?)).collect::<Result<_>>()?
        }
        Op::View(_)
        | Op::Primitive(
            Primitive::Gather(_) | Primitive::Matmul | Primitive::Reduce { op: ReduceOp::Sum | ReduceOp::Dot, .. },
        ) => present().map(|(at, tangent)| term(at, &tangent.tensor)).collect::<Result<_>>()?,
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
    let Some(tensor) = terms.into_iter().reduce(|sum, term| sum + term) else { return Ok(vec![None]) };
    let support = match given[0].and_then(|tangent| tangent.support.as_ref()) {
        Some(support) => support_after(&apply.op, inputs, support, result)?,
        None => None,
    };
    Ok(vec![Some(like(Tangent { tensor, support }, result)?)])
}

/// What a linear `op` makes of the `support` of its first operand. It passes if the op only moves or adds elements.
fn support_after(op: &Op, inputs: &[Input], support: &Support, result: &Tensor) -> Result<Option<Support>> {
    let shape = inputs[0].shape()?;
    Ok(Some(match op.clone() {
        Op::View(View::Broadcast(_) | View::Contiguous) => support.clone(),
        Op::View(view) => {
            support.moved(shape, move |mask| Apply::of(Op::View(view.clone()), DType::Bool).on(&[mask]))?
        }
        Op::Primitive(gather @ Primitive::Gather(_)) => {
            let index = inputs[1].tensor().expect("only a map takes scalars").clone();
            support.moved(shape, move |mask| Apply::new(gather, DType::Bool).on(&[mask, &index]))?
        }
        Op::Primitive(Primitive::Reduce { op: ReduceOp::Sum, axes, .. }) => {
            let axes = Keep(Vec::from_iter((0..shape.len()).filter(|&axis| axes.contains(axis))));
            let reduced = Dims::from_slice(result.shape()?);
            support.moved(shape, move |mask| mask.any(&axes)?.reshape(&reduced[..]))?
        }
        _ => return Ok(None),
    }))
}

/// The tangent of a map. Its `guard` fails the tangent too.
pub fn of_map(
    op: MapOp,
    guard: Option<&Guard>,
    inputs: &[Input],
    given: &[Option<&Tangent>],
    result: &Tensor,
) -> Result<Option<Tangent>> {
    let mut sum = None;
    let mut union = Union::default();
    let is_choice = matches!(op, MapOp::Select | MapOp::Maximum | MapOp::Minimum);
    if is_choice && given[given.len() - 2..].iter().all(is_everywhere) {
        union.add(None, None);
    }
    for (at, tangent) in given.iter().enumerate() {
        let Some(tangent) = tangent else { continue };
        let Some(vjp) = maps::operand_vjp(op, inputs, result, at)? else { continue };
        let Flow { cotangent, mut support } = Edge::of_map(op, inputs, at, vjp).follow(tangent)?;
        let Cotangent::Dense(term) = cotangent else { unreachable!("an element-wise rule gives no part") };
        if matches!(op, MapOp::Maximum | MapOp::Minimum) && !union.is_everywhere() {
            support = Some(Support::narrowed(support.as_ref(), maps::loses(op, inputs, result, at)?.into(), false)?);
        }
        union.add(None, support);
        let copy = || Apply::new(Primitive::Map(MapOp::Copy), term.dtype());
        sum = Some(match (sum, guard) {
            (Some(sum), _) => sum + term,
            (None, Some(guard)) => copy().guarded(guard.clone()).on(&[&term])?,
            (None, None) => term,
        });
    }
    sum.map(|tensor| like(Tangent { support: union.finish(None, &tensor)?, tensor }, result)).transpose()
}

/// The tangent of an `update` of a `region`.
fn of_update(update: &Apply, region: &Region, given: &[Option<&Tangent>], result: &Tensor) -> Result<Tangent> {
    let shape = Dims::from_slice(result.shape()?);
    let or_zeros = |tangent: Option<&Tangent>, shape| match tangent {
        Some(tangent) => Ok(tangent.tensor.clone()),
        None => Source::Fill(0).over(shape, update.compute, result),
    };
    let tensor = update.on(&[&or_zeros(given[0], &shape)?, &or_zeros(given[1], &[])?])?;
    let region = region.clone();
    let put = move |masks: &[Tensor]| masks[0].broadcast_to(&shape[..])?.update_slice(region.clone(), &masks[1]);
    like(Tangent { support: assembled(given, result, put)?, tensor }, result)
}

/// The tangent of a `result` that has parts side by side along `axis`. Each part comes with its tangent.
pub fn of_join(parts: &[(&Tensor, Option<&Tangent>)], axis: usize, result: &Tensor) -> Result<Tangent> {
    let or_zeros = |&(part, tangent): &(&Tensor, Option<&Tangent>)| match tangent {
        Some(tangent) => tangent.tensor.clone().checked(),
        None => Source::Fill(0).over(part.shape()?, result.dtype().computed(), part),
    };
    let tensor = Tensor::concat(parts.iter().map(or_zeros).collect::<Result<Vec<_>>>()?, axis)?;
    let shapes = parts.iter().map(|(part, _)| part.shape().map(Dims::from_slice)).collect::<Result<Vec<_>>>()?;
    let join = move |masks: &[Tensor]| {
        let spread = masks.iter().zip(&shapes).map(|(mask, shape)| mask.broadcast_to(&shape[..]));
        Tensor::concat(spread.collect::<Result<Vec<_>>>()?, axis)
    };
    let given = SmallVec::<[_; 4]>::from_iter(parts.iter().map(|&(_, tangent)| tangent));
    Ok(Tangent { support: assembled(&given, result, join)?, tensor })
}

/// What `rearrange` makes of the `tangent` of a tensor of `shape`. It takes a mask as it does a tangent.
pub fn moved(
    tangent: &Tangent,
    shape: &[usize],
    rearrange: impl Fn(&Tensor) -> Result<Tensor> + Send + 'static,
) -> Result<Tangent> {
    let tensor = rearrange(&tangent.tensor)?;
    Ok(Tangent {
        tensor,
        support: tangent.support.as_ref().map(|support| support.moved(shape, rearrange)).transpose()?,
    })
}

fn is_everywhere(tangent: &Option<&Tangent>) -> bool {
    tangent.is_some_and(|tangent| tangent.support.is_none())
}

/// The support of a `result` that is put together from tensors with the `given` tangents. `assemble` does the same with
/// their masks.
fn assembled(
    given: &[Option<&Tangent>],
    result: &Tensor,
    assemble: impl Fn(&[Tensor]) -> Result<Tensor> + Send + 'static,
) -> Result<Option<Support>> {
    if given.iter().all(is_everywhere) {
        return Ok(None);
    }
    let nowhere = Support::known(Some(Source::Fill(0).over(&[], DType::Bool, result.device())?));
    let supports = given.iter().map(|tangent| tangent.map_or(Some(nowhere.clone()), |own| own.support.clone()));
    Support::combined(supports.collect(), result.device(), assemble).map(Some)
}

/// `tangent`, with the shape and the dtype that `result` calls for.
pub fn like(Tangent { tensor, support }: Tangent, result: &Tensor) -> Result<Tangent> {
    let dtype = result.dtype().computed();
    let tensor = if tensor.dtype() == dtype { tensor.checked()? } else { tensor.cast(dtype)? };
    let tensor = match result.known_shape() {
        Some(shape) if !tensor.known_shape().is_some_and(|own| is_same(own, shape)) => tensor.broadcast_to(shape)?,
        _ => tensor,
    };
    Ok(Tangent { tensor, support })
}

/// The tangents of `results`. From gradients of those, `vjp` gives the inputs' cotangents, each beside its tangent.
///
/// The cotangents are linear in the gradients, so a pass back through them is the derivative, whatever the gradients'
/// values. Nothing reads those cotangents, so they are never computed unless the device is at level 0.
pub fn transposed<'a>(
    results: &[Tensor],
    vjp: impl FnOnce(&[Option<Tensor>]) -> Result<Vec<(Cotangent, &'a Tangent)>>,
) -> Result<Tangents> {
    let session = Session::open();
    let stand_in = |result: &Tensor| Ok(session.watch(&result.zeros_like()?.cast(result.dtype().computed())?));
    let grads = results.iter().map(|result| result.dtype().is_float().then(|| stand_in(result)).transpose());
    let grads = grads.collect::<Result<Vec<_>>>()?;
    if grads.iter().all(Option::is_none) {
        return Ok(vec![None; results.len()]);
    }
    let mut cotangents = Vec::new();
    let mut seeds = Vec::new();
    for (cotangent, tangent) in vjp(&grads)? {
        tangent.tensor.check()?;
        cotangents.push(dense(cotangent, &Target::of(&tangent.tensor))?);
        seeds.push(Some(tangent.clone()));
    }
    let parameters =
        Vec::from_iter(grads.iter().zip(results).map(|(grad, result)| grad.as_ref().unwrap_or(result).clone()));
    let tangents = session.close(&parameters, &cotangents).into_backward(site(), seeds)?;
    let finish = |tangent: Tangent, result: &Tensor| {
        let Tangent { tensor, support } = like(tangent, result)?;
        let support = support.filter(|_| tensor.mesh() == result.mesh());
        let tensor = if result.mesh().is_some() { Place::of(result).receive(&tensor)? } else { tensor };
        Ok(Tangent { tensor, support })
    };
    tangents
        .into_iter()
        .zip(results)
        .map(|(tangent, result)| tangent.map(|own| finish(own, result)).transpose())
        .collect()
}
