//! The gradient rule of each op.

use std::sync::Arc;

use latens_ir::convolution::Convolution;
use latens_ir::layout::{broadcast_shapes, numel};
use latens_ir::{Dims, MapOp, Primitive, ReduceOp};

use super::cotangent::repeated_axes;
use super::operand_vjp::OperandVjp;
use super::scans::{running_product, sums_from_the_end};
use super::total::is_small_part;
use super::{Cotangent, maps};
use crate::nn::channel_last;
use crate::ops::{fold, iota, is_picked};
use crate::record::{Apply, Input, Op, Source, View, with_axis};
use crate::{DType, Keep, Result, Tensor};

/// The rule that takes the cotangent of result number `of` back to operand number `at`, or `None` if that gives zero.
pub fn operand_vjp(
    apply: &Apply,
    inputs: &[Input],
    at: usize,
    results: &[Tensor],
    of: usize,
) -> Result<Option<OperandVjp>> {
    let result = &results[of];
    if let Op::Primitive(Primitive::Map(op)) = apply.op {
        return maps::operand_vjp(op, inputs, result, at);
    }
    let operand = |at: usize| kept(inputs[at].tensor().expect("only a map takes scalars"));
    let shape = Dims::from_slice(inputs[at].shape()?);
    Ok(Some(match apply.op.clone() {
        Op::View(view) => view_vjp(view, shape),
        Op::UpdateSlice(region) if at == 0 => {
            rule([], move |g, []| g.update_slice(region.clone(), &Tensor::zeros([], g.dtype(), g.device())?))
        }
        Op::UpdateSlice(region) => rule([], move |g, []| {
            let part = g.view(View::Slice(region.clone()))?;
            // A view would keep the rest of the gradient from being updated in place.
            if is_small_part(part.size()?, g.size()?) { part.copy() } else { Ok(part) }
        }),
        Op::Primitive(Primitive::Reduce { op, axes, .. }) => {
            let joint = broadcast_shapes(inputs[0].shape()?, inputs[inputs.len() - 1].shape()?)?;
            let reduced: Dims =
                joint.iter().enumerate().map(|(axis, &len)| if axes.contains(axis) { 1 } else { len }).collect();
            let axes = Keep(Vec::from_iter((0..joint.len()).filter(|&axis| axes.contains(axis))));
            match op {
                ReduceOp::Sum => rule([], move |g, []| g.reshaped(&reduced)?.broadcast_to(&joint)),
                ReduceOp::Dot => {
                    rule([operand(1 - at)?], move |g, [other]| dot(&g.reshaped(&reduced)?, other, &joint, &shape))
                }
                ReduceOp::Norm => rule([operand(0)?, result.clone()], move |g, [x, y]| {
                    let scaled = x * maps::rescuing_scale(&y.reshaped(&reduced)?.cast(y.dtype().widened())?)?;
                    Ok(maps::over_length(&scaled, &scaled.norm(&axes)?)? * g.reshaped(&reduced)?)
                }),
                // A product of floats has a rule of its own.
                ReduceOp::Prod | ReduceOp::Significands => OperandVjp::missing(),
                // Ties share it equally.
                ReduceOp::Max | ReduceOp::Min => rule([operand(0)?, result.clone()], move |g, [x, y]| {
                    let is_it = x.eq(y.reshaped(&reduced)?)? | x.isnan()?;
                    is_it.select(g.reshaped(&reduced)? / is_it.sum(&axes)?.cast(g.dtype().widened())?, 0)
                }),
            }
        }
        Op::Primitive(Primitive::Gather(axis)) => {
            let is_checked = apply.guard.is_some();
            rule([operand(1)?], move |g, [index]| gather(g, index, &shape, axis.into(), is_checked))
        }
        Op::Primitive(Primitive::Matmul) if at == 0 => rule([operand(1)?], |g, [b]| g.matmul(&b.matrix_transpose()?)),
        // Against one matrix, the batch is more rows to sum over.
        Op::Primitive(Primitive::Matmul) if numel(&shape[..shape.len() - 2]) == 1 => rule([operand(0)?], |g, [a]| {
            let rows = |x: &Tensor| {
                x.shape().and_then(|shape| x.reshaped(&[numel(&shape[..shape.len() - 1]), shape[shape.len() - 1]]))
            };
            rows(a)?.matrix_transpose()?.matmul(&rows(g)?)
        }),
        Op::Primitive(Primitive::Matmul) => rule([operand(0)?], |g, [a]| a.matrix_transpose()?.matmul(g)),
        Op::Primitive(Primitive::Scan(ReduceOp::Sum, axis)) => rule([], move |g, []| sums_from_the_end(g, axis.into())),
        Op::Primitive(Primitive::Scan(_, axis)) => {
            rule([operand(0)?], move |g, [x]| running_product(g, x, axis.into()))
        }
        Op::Primitive(Primitive::Convolution(convolution)) => {
            let roles = convolution.missing.others();
            let gradient = Convolution { missing: roles[at], ..convolution };
            let is_other_first = roles[1 - at] < convolution.missing;
            rule([operand(1 - at)?], move |g, [other]| {
                let g = g.cast(other.dtype())?;
                channel_last::complete(gradient, if is_other_first { [other, &g] } else { [&g, other] })
            })
        }
        // The ops that are made of these have rules of their own, or no gradient.
        Op::Primitive(
            Primitive::Factor(_)
            | Primitive::Tiny(_)
            | Primitive::SegmentSum
            | Primitive::Scatter { .. }
            | latens_ir::signed!(),
        ) => OperandVjp::missing(),
        Op::Compact(_) | Op::Primitive(Primitive::Compact | Primitive::Argsort(_) | Primitive::Sort(_)) => {
            return Ok(None);
        }
        Op::Primitive(
            Primitive::Map(_) | Primitive::Iota | Primitive::Random(_) | Primitive::Empty | Primitive::UpdateSlice,
        ) => unreachable!("it has been dealt with, or has no operand on a tape"),
    }))
}

/// The rule of a `view` of a tensor of `shape`.
pub fn view_vjp(view: View, shape: Dims) -> OperandVjp {
    match view {
        View::Broadcast(_) | View::Contiguous => rule([], |g, []| Ok(g.clone())),
        View::Reshape(_) => rule([], move |g, []| g.reshaped(&shape)),
        View::Permute(order) => rule([], move |g, []| g.view(View::Permute(inverse(&order)))),
        View::Slice(region) => OperandVjp::new(move |g| Ok(Cotangent::Part(Box::new(region.clone()), g.clone()))),
        View::Diagonal(first, second) => rule([], move |g, []| diagonal(g, &shape, first, second)),
        View::Windows { axis, step, .. } => {
            rule([], move |g, []| super::windows::overlap_add(g, axis, shape[axis], step))
        }
    }
}

/// `tensor`, for a rule to keep. A small part of a tensor that is being updated is copied, or the view would keep that
/// whole version of the tensor alive.
pub fn kept(tensor: &Tensor) -> Result<Tensor> {
    let is_pinning = tensor.first_value().share_of_update().is_some_and(|[part, whole]| is_small_part(part, whole));
    if is_pinning { tensor.copy() } else { Ok(tensor.clone()) }
}

/// A rule that keeps some tensors. Its `formula` sees the gradient once that has a shape.
fn rule<const N: usize>(
    kept: [Tensor; N],
    formula: impl Fn(&Tensor, [&Tensor; N]) -> Result<Tensor> + Send + Sync + 'static,
) -> OperandVjp {
    let formula = Arc::new(formula);
    OperandVjp::new(move |g| {
        if g.known_shape().is_some() {
            return formula(g, kept.each_ref()).map(Cotangent::Dense);
        }
        let (inputs, dtype) = (Vec::from_iter(kept.iter().chain([g])), g.dtype().widened());
        let formula = formula.clone();
        let later = move |all: &[Tensor]| Ok([formula(&all[N], std::array::from_fn(|at| &all[at]))?.cast(dtype)?]);
        crate::record::op_many("grad", &inputs, Ok([dtype]), later).map(|[cotangent]| Cotangent::Dense(cotangent))
    })
}

fn inverse(order: &[usize]) -> Dims {
    let mut inverse = Dims::from_slice(order);
    order.iter().enumerate().for_each(|(at, &axis)| inverse[axis] = at);
    inverse
}

fn diagonal(g: &Tensor, shape: &[usize], first: usize, second: usize) -> Result<Tensor> {
    let widths =
        (0..g.ndim()?).map(|axis| (0, if axis == first { shape[first].saturating_sub(shape[second]) } else { 0 }));
    let along = |axis: usize| iota(&with_axis(&vec![1; shape.len()], axis, shape[axis]), g);
    along(first)?.eq(along(second)?)?.select(g.pad(widths.collect::<Vec<_>>(), 0)?.expand_dims(second)?, 0)
}

/// Products are summed before they are rounded.
fn dot(g: &Tensor, other: &Tensor, joint: &[usize], shape: &[usize]) -> Result<Tensor> {
    let axes = repeated_axes(joint, shape);
    let wide = g.dtype().widened();
    if axes.is_empty() {
        return Apply::new(Primitive::Map(MapOp::Mul), wide).on(&[g, other]);
    }
    fold(ReduceOp::Dot, wide, &[g, &other.broadcast_to(joint)?], &crate::args::list_of(Keep(axes)))
}

/// The elements of its source that a gather picks.
pub struct Picks {
    index: Tensor,
    source: Dims,
    axis: usize,
    is_checked: bool,
}

impl Picks {
    pub fn of(apply: &Apply, inputs: &[Input], axis: u8) -> Result<Picks> {
        let index = inputs[1].tensor().expect("only a map takes scalars").clone();
        Ok(Picks { index, source: inputs[0].shape()?.into(), axis: axis.into(), is_checked: apply.guard.is_some() })
    }

    /// Their mask, counting only the picks within `support`.
    pub fn mask(&self, support: Option<Tensor>) -> Result<Tensor> {
        let Picks { index, axis, is_checked, .. } = self;
        let (axis, is_checked, source) = (*axis, *is_checked, self.source.clone());
        let support = support.map_or_else(|| index.scalar_beside(1, DType::Bool), Ok)?;
        crate::record::op("grad", [&support, index], Ok(DType::Bool), move |[support, index]| {
            let picked = broadcast_shapes(support.shape()?, index.shape()?)?;
            // Along an axis that neither varies on, one element serves for all.
            let len = |at: usize| if at == axis || picked[at] != 1 { source[at] } else { 1 };
            let shape = Dims::from_iter((0..source.len()).map(len));
            gather(&support.cast(DType::U32)?.broadcast_to(&picked)?, index, &shape, axis, is_checked)?.ne(0)
        })
    }
}

/// `shape` is the source's. An index that was not checked picked the first element if it was out of range.
fn gather(g: &Tensor, index: &Tensor, shape: &[usize], axis: usize, is_checked: bool) -> Result<Tensor> {
    let (picked, len) = (g.shape()?, shape[axis]);
    let index =
        if is_checked { index.clone() } else { (index.ge(-(len as i64))? & index.lt(len)?).select(index, 0)? };
    let (folded, others): (Dims, Dims) =
        (0..shape.len()).partition(|&at| at == axis || (shape[at] == 1 && picked[at] != 1));
    let lens = |shape: &[usize], axes: &[usize]| axes.iter().map(|&at| shape[at]).collect::<Dims>();
    let (count, rest) = (numel(&lens(picked, &folded)), lens(picked, &others));
    if count == 1 {
        return is_picked(&index, axis, len)?.select(g, 0);
    }
    let order = [&folded[..], &others].concat();
    let rows = |x: &Tensor, rest: &[usize]| x.permute(&order)?.reshaped(&[&[count], rest].concat());
    let is_shared = numel(&lens(index.shape()?, &others)) == 1;
    let index = if is_shared { rows(&index, &[])? } else { rows(&index.broadcast_to(picked)?, &rest)? };
    let terms = rows(g, &rest)?;
    let zeros = Source::Fill(0).over(&[&[len], &rest[..]].concat(), g.dtype(), &terms)?;
    let sums = zeros.scatter_add(&index, &terms, 0)?;
    sums.moveaxis(0, others.iter().filter(|&&at| at < axis).count())?.reshaped(shape)
}
