//! The batching rule of each op: how it is recorded once, on the stacks of all examples.

use latens_ir::convolution::{Convolution, Index, Role};
use latens_ir::custom::{Custom, Definition};
use latens_ir::factor::Factor;
use latens_ir::layout::{broadcast_shapes, numel};
use latens_ir::task::Matmul;
use latens_ir::{Dims, Primitive, ReduceOp, ensure, err};
use smallvec::{SmallVec, smallvec};

use super::Batch;
use crate::nn::channel_last;
use crate::record::{Apply, Guard, Input, Op, Region, Results, Source, Span, View, with_axis};
use crate::traced::Transform;
use crate::{Result, Tensor};

/// Records an op whose innermost transform is `batch`.
pub fn record(batch: Batch, apply: &Apply, inputs: &[Input]) -> Result<Results> {
    let shapes = inputs.iter().map(|input| input.shape()).collect::<Result<SmallVec<[_; 3]>>>()?;
    // An error then has the shapes of one example.
    let results = apply.op.result_shapes(&shapes)?;
    let checked = apply.guard.as_ref().map(|guard| checked(batch, guard, results[0].len())).transpose()?;
    let guard = apply.guard.as_ref().zip(checked.as_ref());
    let guard = guard.map(|(guard, [bad, payload])| Guard { bad, payload, describe: guard.describe.clone() });
    let call = Call { batch, apply: Apply { guard, ..apply.clone() }, inputs, shapes: &shapes, results: &results };
    Ok(call.record()?.into_iter().map(|stack| batch.mark(stack)).collect())
}

/// The tensors of a guard, lined up with a stack of results of `rank` axes.
fn checked(batch: Batch, Guard { bad, payload, .. }: &Guard, rank: usize) -> Result<[Tensor; 2]> {
    if !batch.maps(bad) && !batch.maps(payload) {
        return Ok([(*bad).clone(), (*payload).clone()]);
    }
    Ok([with_rank(&batch.stack(bad)?, rank)?, with_rank(&batch.stack(payload)?, rank)?])
}

/// A stack whose examples have at least `rank` axes, so that it broadcasts as they do.
fn with_rank(stack: &Tensor, rank: usize) -> Result<Tensor> {
    let mut shape = Dims::from_slice(stack.shape()?);
    if shape.len() > rank {
        return Ok(stack.clone());
    }
    shape.insert_many(1, std::iter::repeat_n(1, rank + 1 - shape.len()));
    stack.reshaped(&shape)
}

impl Batch {
    /// The stack of a `view` of each example of `stack`.
    pub fn view(self, stack: &Tensor, view: &View) -> Result<Tensor> {
        match *view {
            View::Permute(ref order) => {
                let mut shifted = Dims::from_slice(&[0]);
                order.iter().for_each(|axis| shifted.push(axis + 1));
                stack.view(View::Permute(shifted))
            }
            View::Reshape(ref shape) => stack.reshaped(&self.ahead_of(shape)),
            View::Broadcast(ref shape) => with_rank(stack, shape.len())?.broadcast_to(self.ahead_of(shape)),
            View::Slice(ref region) => stack.view(View::Slice(self.of_every_example(region))),
            View::Diagonal(first, second) => stack.view(View::Diagonal(first + 1, second + 1)),
            View::Windows { axis, len, step } => stack.view(View::Windows { axis: axis + 1, len, step }),
            View::Contiguous => stack.view(View::Contiguous),
        }
    }

    fn of_every_example(self, region: &Region) -> Region {
        let mut all = region.clone();
        all.0.insert(0, Span::from(0, self.len));
        all
    }
}

struct Call<'a> {
    batch: Batch,
    /// Its guard is already that of the stacks.
    apply: Apply<'a>,
    inputs: &'a [Input<'a>],
    /// The shapes of one example's operands, and of its results.
    shapes: &'a [&'a [usize]],
    results: &'a [Dims],
}

impl Call<'_> {
    fn record(&self) -> Result<Results> {
        let rank = self.shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
        let primitive = match &self.apply.op {
            Op::View(view) => return self.batch.view(&self.stack(0)?, view).map(|stack| smallvec![stack]),
            Op::UpdateSlice(region) => {
                let operands = [self.stack(0)?, self.broadcasting(1, self.shapes[0].len())?];
                return self.on(Op::UpdateSlice(self.batch.of_every_example(region)), &operands);
            }
            Op::Compact(_) => return Err(err!(Internal, "a length that depends on data was mapped")),
            Op::Primitive(primitive) => *primitive,
        };
        let as_primitive = |primitive, operands: Vec<Tensor>| self.on(Op::Primitive(primitive), &operands);
        match primitive {
            Primitive::Map(_) => as_primitive(primitive, self.each(|at| self.broadcasting(at, rank))?),
            Primitive::Matmul => Ok(smallvec![self.broadcasting(0, rank)?.matmul(&self.broadcasting(1, rank)?)?]),
            Primitive::Reduce { op, axes, keep } => {
                let operands = self.each(|at| self.broadcasting(at, rank))?;
                let axes = Dims::from_iter((0..rank).filter(|&axis| axes.contains(axis)).map(|axis| axis + 1));
                if op == ReduceOp::Dot
                    && let Some(product) = self.as_product(&operands, &axes)?
                {
                    return Ok(smallvec![product]);
                }
                as_primitive(Primitive::Reduce { op, axes: axes.into_iter().collect(), keep }, operands)
            }
            Primitive::Gather(axis) => as_primitive(Primitive::Gather(axis + 1), self.each(|at| self.with_axis(at))?),
            Primitive::Scan(op, axis) => {
                as_primitive(Primitive::Scan(op, axis + 1), vec![self.stack(0)?.contiguous()?])
            }
            Primitive::Argsort(_) | Primitive::Sort(_) => as_primitive(primitive, vec![self.stack(0)?.contiguous()?]),
            Primitive::SegmentSum => {
                let rows = self.stack(0)?.contiguous()?;
                let bounds = self.with_axis(1)?;
                let (&len, own) = bounds.shape()?.split_last().expect("bounds have an axis");
                let each = with_axis(rows.shape()?, rows.ndim()? - 1, len);
                let bounds = if numel(own) == 1 { bounds.clone() } else { bounds.broadcast_to(each)? };
                as_primitive(primitive, vec![rows, bounds.contiguous()?])
            }
            Primitive::Scatter { op, axis, bins } => {
                as_primitive(Primitive::Scatter { op, axis: axis + 1, bins }, self.scattered(axis.into())?)
            }
            Primitive::Factor(Factor::Substitute { .. }) if !self.is_mapped(0) && self.batch.len > 0 => {
                self.as_more_sides()
            }
            Primitive::Convolution(convolution) => Ok(smallvec![self.as_one_convolution(convolution)?]),
            Primitive::Custom(custom) => self.by_users_kernel(custom),
            Primitive::Factor(_) | Primitive::Tiny(_) | Primitive::Attention(_) | Primitive::Fft(_) => {
                self.as_longer_stacks(primitive)
            }
            Primitive::Iota | Primitive::Random(_) | Primitive::Empty | Primitive::UpdateSlice | Primitive::Compact => {
                unreachable!("it has no operand, or is an op of its own")
            }
        }
    }

    /// A matrix by a vector is a reduction. By a stack of vectors, it is a product of matrices.
    fn as_product(&self, operands: &[Tensor], folded: &[usize]) -> Result<Option<Tensor>> {
        let joint = broadcast_shapes(operands[0].shape()?, operands[1].shape()?)?;
        let with_all_axes = |operand: &Tensor| {
            let shape = operand.shape()?;
            operand.reshaped(&Dims::from_iter(
                std::iter::repeat_n(1, joint.len() - shape.len()).chain(shape.iter().copied()),
            ))
        };
        let mut factors = [with_all_axes(&operands[0])?, with_all_axes(&operands[1])?];
        let kept = || (0..joint.len()).filter(|axis| !folded.contains(axis));
        // The one with the earlier axis of its own gives the rows, so that the result is row-major if it can be.
        let [first, second] = [factors[0].shape()?, factors[1].shape()?];
        if kept().find(|&axis| first[axis] != second[axis]).is_some_and(|axis| first[axis] == 1) {
            factors.swap(0, 1);
        }
        let [a, b] = factors;
        let [of_a, of_b] = [a.shape()?, b.shape()?];
        let shared = Dims::from_iter(kept().filter(|&axis| of_a[axis] == of_b[axis]));
        let rows = Dims::from_iter(kept().filter(|&axis| of_a[axis] != of_b[axis] && of_b[axis] == 1));
        let columns = Dims::from_iter(kept().filter(|&axis| of_a[axis] != of_b[axis] && of_a[axis] == 1));
        let count = |axes: &[usize]| axes.iter().map(|&axis| joint[axis]).product::<usize>();
        let is_product = self.apply.compute.is_float()
            && self.apply.guard.is_none()
            && [&a, &b].iter().all(|operand| operand.dtype() == self.apply.compute)
            && folded.iter().all(|&axis| of_a[axis] == of_b[axis])
            && count(&rows).min(count(&columns)) >= Matmul::COPY_COST;
        if !is_product {
            return Ok(None);
        }
        // Each operand has length 1 along the other's own axes, so those may go anywhere.
        let left = a.permute([&shared[..], &rows, &columns, folded].concat())?;
        let right = b.permute([&shared[..], folded, &rows, &columns].concat())?;
        let left = left.reshaped(&[count(&shared), count(&rows), count(folded)])?;
        let product = left.matmul(&right.reshaped(&[count(&shared), count(folded), count(&columns)])?)?;
        let order = [&shared[..], &rows, &columns].concat();
        let spread = product.reshaped(&Dims::from_iter(order.iter().map(|&axis| joint[axis])))?;
        let back = Vec::from_iter(kept().filter_map(|axis| order.iter().position(|&other| other == axis)));
        spread.permute(back)?.reshaped(&self.batch.ahead_of(&self.results[0])).map(Some)
    }

    /// The indices and the terms of a scatter. Only one of them may stay shared.
    fn scattered(&self, axis: usize) -> Result<Vec<Tensor>> {
        let [index, terms] = [self.with_axis(0)?, self.with_axis(1)?];
        let joint = self.batch.ahead_of(&broadcast_shapes(self.shapes[0], self.shapes[1])?);
        let is_single = terms.size()? == 1;
        let shares_index = index.size()? == self.shapes[0][axis] && !is_single;
        let index = if shares_index && !self.is_mapped(0) { index } else { index.broadcast_to(&joint)? };
        let terms = if is_single { terms } else { terms.broadcast_to(&joint)? };
        Ok(vec![index.contiguous()?, terms.contiguous()?])
    }

    /// With the same triangles for all, the examples are further right-hand sides.
    fn as_more_sides(&self) -> Result<Results> {
        let &[count, sides, len] = self.shapes[1] else { unreachable!("it is a stack of matrices") };
        let all = self.stack(1)?.transpose(0, 1)?.reshaped(&[count, self.batch.len * sides, len])?.contiguous()?;
        let results = self.on(self.apply.op.clone(), &[self.below(0).clone(), all])?;
        let solutions = results[0].reshaped(&[count, self.batch.len, sides, len])?.transpose(0, 1)?;
        Ok(smallvec![solutions, results[1].broadcast_to(self.batch.ahead_of(&self.results[1]))?])
    }

    /// For a primitive whose work is independent along a first axis, which an operand may have as 1.
    fn as_longer_stacks(&self, primitive: Primitive) -> Result<Results> {
        let count = self.results[0][0];
        let total = self.batch.len * count;
        if total == 0 {
            let dtypes = primitive.result_dtypes(self.apply.compute);
            let empty = |(shape, dtype): (&Dims, _)| {
                Source::Fill(0).over(&self.batch.ahead_of(shape), dtype, self.below(0).device())
            };
            return self.results.iter().zip(dtypes).map(empty).collect();
        }
        let operands = self.each(|at| {
            let shape = self.shapes[at];
            if shape[0] == 1
                && !self.is_mapped(at)
                && at > 0
                && !matches!(primitive, Primitive::Factor(_) | Primitive::Fft(_))
            {
                return Ok(self.below(at).clone());
            }
            let each = self.stack(at)?.broadcast_to(self.batch.ahead_of(&with_axis(shape, 0, count)))?;
            let longer = each.reshaped(&with_axis(shape, 0, total))?;
            if primitive.takes_strides() { Ok(longer) } else { longer.contiguous() }
        })?;
        let unfold = |(longer, shape): (Tensor, &Dims)| {
            longer.reshaped(&self.batch.ahead_of(&with_axis(shape, 0, count)))?.narrow(1, 0, shape[0])
        };
        self.on(Op::Primitive(primitive), &operands)?.into_iter().zip(self.results).map(unfold).collect()
    }

    /// The examples lengthen an axis that the result and the mapped operands have, and no other operand. Only the groups
    /// are in all three.
    fn as_one_convolution(&self, convolution: Convolution) -> Result<Tensor> {
        let rank = self.results[0].len();
        let roles = convolution.missing.others();
        let is_in = |role: Role, index| role.axis_of(index, rank).is_some();
        let fits = |&index: &Index| {
            is_in(convolution.missing, index) && (0..2).all(|at| is_in(roles[at], index) == self.is_mapped(at))
        };
        let index = [Index::Batch, Index::Input, Index::Output].into_iter().find(fits).unwrap_or(Index::Group);
        let operands = self.each(|at| {
            let Some(axis) = roles[at].axis_of(index, rank) else { return Ok(self.below(at).clone()) };
            let longer = with_axis(self.shapes[at], axis, self.batch.len * self.shapes[at][axis]);
            self.stack(at)?.moveaxis(0, axis)?.reshaped(&longer)
        })?;
        let axis = convolution.missing.axis_of(index, rank).expect("the result has that axis");
        let mut unfolded = self.results[0].clone();
        unfolded.insert(axis, self.batch.len);
        channel_last::complete(convolution, [&operands[0], &operands[1]])?.reshaped(&unfolded)?.moveaxis(axis, 0)
    }

    /// The examples lengthen the first axis. All of them share the one status.
    fn by_users_kernel(&self, custom: Custom) -> Result<Results> {
        let Definition { name, is_batched, .. } = custom.definition();
        ensure!(*is_batched, InvalidArgument, "vmap cannot map kernel {name:?}, which is not declared batched");
        let total = self.batch.len * self.shapes[0][0];
        let operands = self.each(|at| self.stack(at)?.reshaped(&with_axis(self.shapes[at], 0, total))?.contiguous())?;
        let mut results = self.on(self.apply.op.clone(), &operands)?;
        let status = results.pop().expect("the last result is the status").broadcast_to([self.batch.len, 1]);
        let unfold = |(longer, shape): (&Tensor, &Dims)| {
            let stack = self.batch.ahead_of(shape);
            let is_alike = *longer.shape()? == *with_axis(shape, 0, total);
            ensure!(is_alike, Shape, "kernel {name:?} is batched, but its shapes depend on the first axis's length");
            longer.reshaped(&stack)
        };
        results.iter().zip(self.results).map(unfold).chain([status]).collect()
    }

    /// Records `op` with `tensors` in place of the tensor operands.
    fn on(&self, op: Op, tensors: &[Tensor]) -> Result<Results> {
        let mut tensors = tensors.iter();
        let replace = |input: &Input<'_>| input.map(|_| tensors.next().expect("each tensor has its stack"));
        let inputs = SmallVec::<[_; 3]>::from_iter(self.inputs.iter().map(replace));
        Apply { op, ..self.apply.clone() }.all_to(&inputs)
    }

    /// What `prepare` makes of each tensor operand.
    fn each(&self, prepare: impl Fn(usize) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        (0..self.inputs.len()).filter(|&at| self.inputs[at].tensor().is_some()).map(prepare).collect()
    }

    fn operand(&self, at: usize) -> &Tensor {
        self.inputs[at].tensor().expect("it is no scalar")
    }

    /// If only the guard differs between examples, every operand counts as mapped.
    fn is_mapped(&self, at: usize) -> bool {
        self.batch.maps(self.operand(at))
            || !self.inputs.iter().filter_map(|input| input.tensor()).any(|tensor| self.batch.maps(tensor))
    }

    fn below(&self, at: usize) -> &Tensor {
        Transform::Batch(self.batch).below(self.operand(at))
    }

    fn stack(&self, at: usize) -> Result<Tensor> {
        self.batch.stack(self.operand(at))
    }

    /// An operand of an op that broadcasts from the last axis, among examples of `rank` axes.
    fn broadcasting(&self, at: usize, rank: usize) -> Result<Tensor> {
        if self.is_mapped(at) { with_rank(&self.stack(at)?, rank) } else { Ok(self.below(at).clone()) }
    }

    /// An operand with a first axis for the examples, whose length is 1 if it is shared.
    fn with_axis(&self, at: usize) -> Result<Tensor> {
        if self.is_mapped(at) { self.stack(at) } else { self.below(at).reshaped(&[&[1], self.shapes[at]].concat()) }
    }
}
