//! Composites that have a gradient of their own.
//!
//! A rule must be linear in the cotangents, and written with tensor ops. Forward mode and `vmap` then need no other.

use std::sync::Arc;

use smallvec::SmallVec;

use super::cotangent::{Cotangent, Place, Target};
use super::support::Reach;
use super::total::dense;
use super::{no_rule, reverse};
use crate::batch::Batch;
use crate::ops::fold;
use crate::record::View;
use crate::traced::Transform;
use crate::{Result, Tensor};

/// Gives each input's cotangent, from those of the results. At least one result has one.
pub type Vjp = Box<dyn Fn(&[Option<Tensor>]) -> Result<SmallVec<[Option<Cotangent>; 2]>> + Send + Sync>;
/// Makes an op's results from its inputs.
type Primal<'a> = &'a dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>>;
/// It is given an op's inputs and its results, and keeps what it needs.
pub type Rule<'a> = &'a dyn Fn(&[&Tensor], &[Tensor]) -> Vjp;

/// An op with a gradient of its own.
pub fn with_rule(inputs: &[&Tensor], primal: Primal, rule: Rule) -> Result<Vec<Tensor>> {
    with_reach(Reach::Whole, inputs, primal, rule)
}

/// The same, for an op with one result that only [moves](Reach::Moves) elements.
pub fn with_moving_rule(inputs: &[&Tensor], primal: Primal, rule: Rule) -> Result<Vec<Tensor>> {
    with_reach(Reach::Moves, inputs, primal, rule)
}

fn with_reach(reach: Reach, inputs: &[&Tensor], primal: Primal, rule: Rule) -> Result<Vec<Tensor>> {
    let results = primal(&SmallVec::<[_; 3]>::from_iter(inputs.iter().map(|input| input.untraced())))?;
    link(inputs, results, rule, reach)
}

/// Makes `results`, through which no derivative flows yet, a function of `inputs` for every transform.
pub fn link(inputs: &[&Tensor], results: Vec<Tensor>, rule: Rule, reach: Reach) -> Result<Vec<Tensor>> {
    if !inputs.iter().any(|input| input.is_traced()) {
        return Ok(results);
    }
    let mapped = Vec::from_iter(results.iter().filter(|result| result.is_mapped()).cloned());
    let transform = Transform::innermost(inputs.iter().copied().chain(&mapped)).expect("an input is traced");
    let inner: SmallVec<[_; 3]> = inputs.iter().map(|input| transform.below(input)).collect();
    match transform {
        // An operand's cotangent must be confined before it is summed over its repeats.
        Transform::Batch(batch) if reach == Reach::Elementwise => {
            let shape = results[0].shape()?;
            let stack = |input: &&Tensor| match input.shape()? == shape {
                true => batch.stack(input),
                false => batch.stack(&input.broadcast_to(shape)?),
            };
            let stacks = inputs.iter().map(stack).collect::<Result<Vec<_>>>()?;
            link_examples(batch, &Vec::from_iter(&stacks), &vec![true; stacks.len()], &results, rule, reach)
        }
        Transform::Batch(batch) => {
            let is_mapped = Vec::from_iter(inputs.iter().map(|input| batch.maps(input)));
            link_examples(batch, &inner, &is_mapped, &results, rule, reach)
        }
        Transform::Forward(pass) => {
            let results = link(&inner, results, rule, reach)?;
            Ok(pass.link(inputs, rule(&inner, &results), results))
        }
        Transform::Reverse(tape) => {
            let results = link(&inner, results, rule, reach)?;
            let backward = reverse::backward_of(rule(&inner, &results), reach, &results);
            Ok(tape.push(inputs, results.into(), backward).into_vec())
        }
    }
}

/// Links the stacks of all examples, by a rule that applies `rule` to each.
fn link_examples(
    batch: Batch,
    stacks: &[&Tensor],
    is_mapped: &[bool],
    results: &[Tensor],
    rule: Rule,
    reach: Reach,
) -> Result<Vec<Tensor>> {
    let of_stacks = |stacks: &[&Tensor], results: &[Tensor]| -> Vjp {
        let example = |(&stack, &is_mapped): (&&Tensor, &bool)| match is_mapped {
            true => batch.mark(stack.clone()),
            false => stack.clone(),
        };
        let inputs = Vec::from_iter(stacks.iter().zip(is_mapped).map(example));
        let results = Vec::from_iter(results.iter().map(|result| batch.mark(result.clone())));
        let of_example = rule(&Vec::from_iter(&inputs), &results);
        let targets = Vec::from_iter(inputs.iter().map(Target::of).zip(is_mapped.iter().copied()));
        Box::new(move |grads| {
            let enter = |grad: &Option<Tensor>| grad.as_ref().map(|grad| batch.enter(grad)).transpose();
            let cotangents = of_example(&grads.iter().map(enter).collect::<Result<Vec<_>>>()?)?;
            let exit = |cotangent: Cotangent, (target, is_mapped): &(Target, bool)| {
                let stack = batch.exit(&dense(cotangent, target)?)?;
                if *is_mapped { Ok(stack) } else { sum_of_examples(&stack) }.map(Cotangent::Dense)
            };
            let pairs = cotangents.into_iter().zip(&targets);
            pairs.map(|(cotangent, target)| cotangent.map(|cotangent| exit(cotangent, target)).transpose()).collect()
        })
    };
    let results = results.iter().map(|result| batch.exit(result)).collect::<Result<_>>()?;
    Ok(link(stacks, results, &of_stacks, reach)?.into_iter().map(|result| batch.mark(result)).collect())
}

fn sum_of_examples(stack: &Tensor) -> Result<Tensor> {
    fold(latens_ir::ReduceOp::Sum, stack.dtype().widened(), &[stack], &crate::args::list_of(0))
}

/// As [`with_rule`], for one result. `rule` gives the gradients from the inputs, the result and its gradient.
pub fn with_formula<const N: usize>(
    inputs: [&Tensor; N],
    primal: impl Fn([&Tensor; N]) -> Result<Tensor>,
    rule: impl Fn([&Tensor; N], &Tensor, &Tensor) -> Result<[Tensor; N]> + Send + Sync + 'static,
) -> Result<Tensor> {
    formula(Reach::Whole, inputs, primal, rule)
}

/// The same, for an [element-wise](Reach::Elementwise) op.
pub fn with_elementwise_formula<const N: usize>(
    inputs: [&Tensor; N],
    primal: impl Fn([&Tensor; N]) -> Result<Tensor>,
    rule: impl Fn([&Tensor; N], &Tensor, &Tensor) -> Result<[Tensor; N]> + Send + Sync + 'static,
) -> Result<Tensor> {
    formula(Reach::Elementwise, inputs, primal, rule)
}

fn formula<const N: usize>(
    reach: Reach,
    inputs: [&Tensor; N],
    primal: impl Fn([&Tensor; N]) -> Result<Tensor>,
    rule: impl Fn([&Tensor; N], &Tensor, &Tensor) -> Result<[Tensor; N]> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !inputs.iter().any(|input| input.is_traced()) {
        return primal(inputs);
    }
    let rule = Arc::new(rule);
    let keep = |inputs: &[&Tensor], results: &[Tensor]| {
        let inputs: [Tensor; N] = std::array::from_fn(|at| inputs[at].clone());
        let result = results[0].clone();
        let rule = rule.clone();
        vjp(move |g| Ok(rule(inputs.each_ref(), &result, g)?.map(Some).into()))
    };
    let result = primal(inputs.map(Tensor::untraced))?.checked()?;
    Ok(link(&inputs, vec![result], &keep, reach)?.swap_remove(0))
}

/// Makes `value`, which is untraced, a function of `x`. `rule` is given both, and keeps what it needs.
#[inline]
pub fn attach(x: &Tensor, value: Tensor, rule: impl Fn(&Tensor, &Tensor) -> Vjp) -> Result<Tensor> {
    attach_with(Reach::Whole, x, value, rule)
}

/// The same, for an [element-wise](Reach::Elementwise) function.
#[inline]
pub fn attach_elementwise(x: &Tensor, value: Tensor, rule: impl Fn(&Tensor, &Tensor) -> Vjp) -> Result<Tensor> {
    attach_with(Reach::Elementwise, x, value, rule)
}

#[inline]
fn attach_with(reach: Reach, x: &Tensor, value: Tensor, rule: impl Fn(&Tensor, &Tensor) -> Vjp) -> Result<Tensor> {
    let value = value.checked()?;
    if !x.is_traced() {
        return Ok(value);
    }
    Ok(link(&[x], vec![value], &|inputs, results| rule(inputs[0], &results[0]), reach)?.swap_remove(0))
}

/// `rule`, which also keeps some small `statistics` until it has run. A large value that it needs can then be made again
/// from those by maps alone, within the kernels that read it, and need not stay in memory.
pub fn keeping<const N: usize>(statistics: [&Tensor; N], rule: Vjp) -> Vjp {
    let statistics = statistics.map(Tensor::clone);
    Box::new(move |grads| {
        let _kept = &statistics;
        rule(grads)
    })
}

/// The rule of an op with one result.
pub fn vjp(rule: impl Fn(&Tensor) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static) -> Vjp {
    Box::new(move |grads| {
        let cotangents = rule(grads[0].as_ref().expect("a rule runs only if a result has a gradient"))?;
        Ok(cotangents.into_iter().map(|cotangent| cotangent.map(Cotangent::Dense)).collect())
    })
}

/// An op's result, with a place of its own on the tape even if it is an input, as it would have if deferred.
#[inline]
pub fn distinct(result: Tensor, inputs: &[&Tensor]) -> Result<Tensor> {
    let is_input = result.is_traced() && inputs.iter().any(|input| input.has_same_mark(&result));
    if is_input { result.view(View::Broadcast(result.shape()?.into())) } else { Ok(result) }
}

/// An op through which a gradient is an error.
pub fn without_rule(inputs: &[&Tensor], primal: Primal) -> Result<Vec<Tensor>> {
    with_rule(inputs, primal, &|_, _| Box::new(|_| Err(no_rule())))
}

/// An op that changes only where a tensor is. `primal` gets it unmarked, with the number of its axes that are mapped.
pub fn moving(x: &Tensor, primal: &dyn Fn(&Tensor, usize) -> Result<Tensor>) -> Result<Tensor> {
    if x.parts().is_some() {
        return x.map_parts(|part| moving(part, primal));
    }
    let batches = Vec::from_iter(x.batches());
    let moved = batches.iter().rfold(primal(x.unmarked(), batches.len())?, |stack, batch| batch.mark(stack));
    attach_with(Reach::Moves, x, moved, |x, _| {
        let place = Place::of(x);
        vjp(move |g| Ok(vec![Some(place.receive(g)?)]))
    })
}
