//! Puts ops on a tape, each with its VJP and with what that does to a support.

use std::sync::Arc;

use latens_ir::{Dims, MapOp, Number, Primitive, ReduceOp};
use smallvec::SmallVec;

use super::cotangent::{Cotangent, Flow, Gradient};
use super::operand_vjp::OperandVjp;
use super::own_rule::Vjp;
use super::recording::Rule;
use super::support::{Reach, Support, Union, confined};
use super::tape::Tape;
use super::{maps, rules};
use crate::record::{Apply, Input, Op, Results, View};
use crate::traced::{Mark, Traced, Transform};
use crate::{DType, Result, Tensor};

/// How the support of a result's gradient becomes that of an operand's cotangent.
enum Passage {
    /// It ends.
    Ends,
    /// It stays, and the rule keeps zeros as they are.
    Stays,
    /// It stays, and the cotangent is set to zero outside it.
    Confines,
    /// It narrows to where the condition of a `select` has this value.
    Narrows(Arc<Tensor>, bool),
    /// It goes through the rule, from a result of this shape.
    Moves(Box<[usize]>),
    /// It becomes the elements that a gather has picked.
    Picks(Arc<rules::Picks>),
}

/// The way back from one result to one operand.
pub struct Edge {
    result: usize,
    vjp: OperandVjp,
    passage: Passage,
}

/// Records an op whose innermost transform is `tape`.
pub fn record_on_tape(tape: &Arc<Tape>, apply: &Apply, inputs: &[Input]) -> Result<Results> {
    let inner = Transform::Reverse(tape).operands(inputs);
    note_on_tape(tape, apply, inputs, &inner, apply.all_to(&inner)?)
}

/// Puts on `tape` the `results` of an op that has been recorded on `inner`: its `inputs`, less the tape's marks.
fn note_on_tape(
    tape: &Arc<Tape>,
    apply: &Apply,
    inputs: &[Input],
    inner: &[Input],
    results: Results,
) -> Result<Results> {
    // A VJP is linear, so each pair of a result and an operand has a rule of its own, and the tape adds them up.
    let mut edges = SmallVec::<[_; 2]>::new();
    for of in (0..results.len()).filter(|&of| results[of].dtype().is_float()) {
        for (at, tensor) in inputs.iter().enumerate().filter_map(|(at, input)| Some((at, input.tensor()?))) {
            if let Some(slot) = tape.slot_of(tensor)
                && let Some(vjp) = rules::operand_vjp(apply, inner, at, &results, of)?
            {
                let passage = Passage::of(apply, inner, at, &results[of])?;
                edges.push((slot, tensor, Edge { result: of, vjp, passage }));
            }
        }
    }
    if edges.is_empty() {
        return Ok(results);
    }
    // A slice of the gradient must be read before the rest of it is updated in place.
    if matches!(apply.op, Op::UpdateSlice(_)) {
        edges.reverse();
    }
    Ok(tape.mark_all(tape.push_edges(results.len(), edges), results))
}

/// The same for a map, which most ops are.
#[inline]
pub fn note_map<const N: usize>(
    tape: &Arc<Tape>,
    op: MapOp,
    inputs: &[Input; N],
    inner: &[Input; N],
    result: Tensor,
) -> Result<Tensor> {
    Ok(tape.mark(push_map(tape, op, inputs, inner, &result)?, result))
}

/// The same for a map that has replaced the value of `tensor`, which is one of its `inputs`. Its rule keeps no tensor.
/// Returns the slot for the new value.
#[inline]
pub fn note_update(tensor: &Tensor, op: MapOp, inputs: &[Input; 2]) -> Option<usize> {
    let Traced { inner, mark: Mark::Taped { tape, .. } } = tensor.outermost()? else { return None };
    push_map(tape, op, inputs, inputs, inner).expect("a rule that keeps nothing records nothing")
}

/// Notes the edges of a map. Returns the slot for its result, if it has any.
#[inline]
fn push_map<const N: usize>(
    tape: &Arc<Tape>,
    op: MapOp,
    inputs: &[Input; N],
    inner: &[Input; N],
    result: &Tensor,
) -> Result<Option<usize>> {
    let mut edges = [const { None }; N];
    for (at, edge) in edges.iter_mut().enumerate().filter(|_| result.dtype().is_float()) {
        if let Some(tensor) = inputs[at].tensor()
            && let Some(slot) = tape.slot_of(tensor)
            && let Some(vjp) = maps::operand_vjp(op, inner, result, at)?
        {
            *edge = Some((slot, tensor, Edge::of_map(op, inner, at, vjp)));
        }
    }
    if edges.iter().all(Option::is_none) {
        return Ok(None);
    }
    Ok(tape.push_edges(1, edges.iter_mut().filter_map(Option::take)))
}

/// The same for a `view` of one input, which comes with its slot.
pub fn note_view(tape: &Arc<Tape>, (slot, input): (usize, &Tensor), view: &View, result: Tensor) -> Result<Tensor> {
    let passage = Passage::of_view(view, &result)?;
    let vjp = rules::view_vjp(view.clone(), Dims::from_slice(input.shape()?));
    Ok(tape.mark(tape.push_edges(1, [(slot, input, Edge { result: 0, vjp, passage })]), result))
}

/// Puts on `tape` a `result` whose elements are copies of those of some inputs. Each input has its VJP, which takes
/// `Bool`s as it does cotangents.
pub fn note_moves<'a>(
    tape: &Arc<Tape>,
    inputs: impl IntoIterator<Item = (&'a Tensor, impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static)>,
    result: Tensor,
) -> Result<Tensor> {
    let shape = result.shape()?;
    let edges = inputs.into_iter().filter_map(|(input, vjp)| {
        let slot = tape.slot_of(input)?;
        let vjp = OperandVjp::new(move |g| vjp(g).map(Cotangent::Dense));
        Some((slot, input, Edge { result: 0, vjp, passage: Passage::Moves(shape.into()) }))
    });
    Ok(tape.mark(tape.push_edges(1, edges), result))
}

impl Passage {
    fn of(apply: &Apply, inputs: &[Input], at: usize, result: &Tensor) -> Result<Passage> {
        Ok(match apply.op {
            Op::Primitive(Primitive::Map(op)) => Passage::of_map(op, inputs, at),
            Op::View(ref view) => Passage::of_view(view, result)?,
            Op::Primitive(Primitive::Reduce { op: ReduceOp::Sum, .. }) => Passage::Moves(result.shape()?.into()),
            Op::Primitive(Primitive::Gather(axis)) => Passage::Picks(Arc::new(rules::Picks::of(apply, inputs, axis)?)),
            _ => Passage::Ends,
        })
    }

    fn of_view(view: &View, result: &Tensor) -> Result<Passage> {
        Ok(match view {
            View::Broadcast(_) | View::Contiguous | View::Slice(_) => Passage::Stays,
            View::Permute(_) | View::Reshape(_) => Passage::Moves(result.shape()?.into()),
            View::Diagonal(..) | View::Windows { .. } => Passage::Ends,
        })
    }

    #[inline]
    fn of_map(op: MapOp, inputs: &[Input], at: usize) -> Passage {
        use MapOp::{Add, Copy, Div, Mul, MulAdd, Neg, Select, Sub};
        let is_ordinary_scalar = |input: Input| match input {
            Input::Constant(scalar) => Number::decode(scalar.bits, scalar.dtype).to_f64().is_normal(),
            Input::Tensor(_) => false,
        };
        match (op, at) {
            (Copy | Add | Neg | Sub, _) | (MulAdd, 2) => Passage::Stays,
            (Mul, _) | (Div, 0) if is_ordinary_scalar(inputs[1 - at]) => Passage::Stays,
            (Select, _) => Passage::Narrows(Arc::new(inputs[0].tensor().expect("it is no scalar").clone()), at == 1),
            _ => Passage::Confines,
        }
    }
}

impl Edge {
    /// That of operand number `at` of a map. It takes a tangent forward as it takes a gradient back.
    #[inline]
    pub fn of_map(op: MapOp, inputs: &[Input], at: usize, vjp: OperandVjp) -> Edge {
        Edge { result: 0, vjp, passage: Passage::of_map(op, inputs, at) }
    }

    /// What flows along it, from the gradient of each result.
    #[inline]
    pub fn flow(&self, grads: &[Option<Gradient>]) -> Result<Option<Flow>> {
        grads[self.result].as_ref().map(|grad| self.follow(grad)).transpose()
    }

    /// As [`follow`](Self::follow), for the last edge that needs `grad`.
    #[inline]
    pub fn follow_last(&self, grad: Gradient) -> Result<Flow> {
        match (&self.vjp, &self.passage) {
            (OperandVjp::Same, Passage::Stays) => Ok(grad.into()),
            _ => self.follow(&grad),
        }
    }

    /// What flows along it, from the gradient of its result.
    pub fn follow(&self, grad: &Gradient) -> Result<Flow> {
        let cotangent = self.vjp.apply(&grad.tensor)?;
        let parent = grad.support.as_ref();
        let support = match &self.passage {
            Passage::Ends => None,
            Passage::Stays => parent.cloned(),
            Passage::Confines => return confine(cotangent, parent),
            Passage::Narrows(condition, is_taken) => Some(Support::narrowed(parent, condition.clone(), *is_taken)?),
            Passage::Moves(_) if parent.is_none() => None,
            Passage::Moves(shape) => {
                let vjp = self.vjp.clone();
                moved(parent, shape, move |mask| vjp.apply(mask).map(Some))?
            }
            Passage::Picks(picks) => {
                let picks = picks.clone();
                Some(Support::derived(parent, move |mask| picks.mask(mask).map(Some))?)
            }
        };
        Ok(Flow { cotangent, support })
    }
}

fn confine(cotangent: Cotangent, support: Option<&Support>) -> Result<Flow> {
    let Cotangent::Dense(tensor) = cotangent else { unreachable!("an element-wise rule gives no part") };
    Ok(Flow { cotangent: Cotangent::Dense(confined(tensor, support)?), support: support.cloned() })
}

/// What `vjp` makes of the support of a result of `shape`.
fn moved(
    support: Option<&Support>,
    shape: &[usize],
    vjp: impl Fn(&Tensor) -> Result<Option<Cotangent>> + Send + 'static,
) -> Result<Option<Support>> {
    let Some(support) = support else { return Ok(None) };
    let shape = Dims::from_slice(shape);
    let derive = move |mask: Option<Tensor>| match mask.map(|mask| vjp(&mask.broadcast_to(&shape)?)).transpose()? {
        Some(Some(Cotangent::Dense(mask))) => mask.cast(DType::Bool).map(Some),
        _ => Ok(None),
    };
    Support::derived(Some(support), derive).map(Some)
}

/// Where any of the results, which have one shape, has a gradient.
fn joint_support(grads: &[Option<Gradient>]) -> Result<Option<Support>> {
    let mut given = grads.iter().flatten();
    let first = given.next().expect("a result has a gradient");
    if given.next().is_none() {
        return Ok(first.support.clone());
    }
    let mut union = Union::default();
    grads.iter().flatten().for_each(|grad| union.add(None, grad.support.clone()));
    union.finish(None, &first.tensor)
}

/// The entry for a composite's own `vjp`.
pub fn backward_of(vjp: Vjp, reach: Reach, results: &[Tensor]) -> Rule {
    let vjp = Arc::new(vjp);
    let shape = results.first().and_then(Tensor::known_shape).filter(|_| reach == Reach::Moves).map(Dims::from_slice);
    Box::new(move |grads| {
        let tensors: SmallVec<[_; 2]> = grads.iter().map(|grad| Some(grad.as_ref()?.tensor.clone())).collect();
        let joint = if reach == Reach::Whole { None } else { joint_support(grads)? };
        let parent = joint.as_ref();
        // One run of the rule gives the masks of all the inputs.
        let masks = parent.map(|_| Arc::new(parking_lot::Mutex::new(None)));
        let flow = |at: usize, cotangent: Cotangent| match (reach, &shape) {
            (Reach::Elementwise, _) => confine(cotangent, parent),
            (Reach::Moves, Some(shape)) if let Some(masks) = &masks => {
                let (vjp, masks) = (vjp.clone(), masks.clone());
                let own = move |mask: &Tensor| {
                    let mut masks = masks.lock();
                    let all = masks.take().map_or_else(|| vjp(&[Some(mask.clone())]), Ok)?;
                    Ok(masks.insert(all)[at].take())
                };
                Ok(Flow { cotangent, support: moved(parent, shape, own)? })
            }
            _ => Ok(cotangent.into()),
        };
        let cotangents = vjp(&tensors)?.into_iter().enumerate();
        cotangents.map(|(at, cotangent)| cotangent.map(|cotangent| flow(at, cotangent)).transpose()).collect()
    })
}
