//! The tasks of ops that do not fuse, and the copies that come before a `Put`.

use latens_ir::factor::Factoring;
use latens_ir::kernel::{Access, Action, Instruction, Kernel, Level, VECTOR};
use latens_ir::layout::numel;
use latens_ir::task::{Argsort, Compact, Matmul, RangeSum, Scan, Task};
use latens_ir::{DType, Dims, Layout, Primitive, Strides};

use crate::graph::{Arg, OpKind, Structure, ValueId};
use crate::steps::{Seed, Step};

/// Completes the step whose one output is `value`.
pub fn whole(structure: &Structure, value: ValueId, mut step: Step) -> Step {
    let (op, result) = (structure.op(value), structure.shape(value));
    let [first, second] = [0, 1].map(|index| structure.layout(op.args[index]));
    let (dtype, count, len) = (op.compute, first.numel(), first.shape.last().copied().unwrap_or(1));
    step.inputs = op.reads().collect();
    step.offsets = op.args().map(Arg::view).chain([None]).collect();
    let OpKind::Primitive(primitive) = op.kind else { unreachable!("only a primitive is a task") };
    let task = match primitive {
        Primitive::Matmul => {
            let (([batch, m, k], a), ([_, _, n], b)) = (matrix(&first), matrix(&second));
            Task::Matmul(Matmul { dtype, batch, m, n, k, a, b })
        }
        Primitive::Scan(op, axis) => {
            let (before, after) = result.split_at(axis.into());
            Task::Scan(Scan { op, dtype, outer: numel(before), len: after[0], inner: numel(&after[1..]) })
        }
        Primitive::Argsort(bits) | Primitive::Sort(bits) => {
            let keys_only = primitive == Primitive::Sort(bits);
            Task::Argsort(Argsort { dtype, bits: bits.into(), keys_only, rows: count / len, len })
        }
        Primitive::Compact => Task::Compact(Compact { len: count, count: numel(result) }),
        Primitive::RangeSum => {
            let (rows, ranges) = (numel(&result[..result.len() - 1]), result[result.len() - 1]);
            Task::RangeSum(RangeSum { dtype, rows, len, ranges, shared: second.numel() == ranges + 1 })
        }
        Primitive::Factor(factor) => {
            let shapes = [&first.shape[..], &second.shape];
            Task::Factor(Factoring::of(factor, dtype, &shapes[..step.inputs.len()]).expect("the shape rule passed"))
        }
        // Its region is empty, so it is its base.
        Primitive::Put => {
            step.inputs.truncate(1);
            step.outputs[0].takeovers = vec![0];
            return Step { seed: Some(seed(structure, value, &step.inputs)), ..step };
        }
        _ => unreachable!("{primitive:?} is no task of its own"),
    };
    Step { task: Some(task), ..step }
}

fn matrix(layout: &Layout) -> ([usize; 3], [isize; 3]) {
    match (&layout.shape[..], &layout.strides[..]) {
        (&[rows, columns], &[row, column]) => ([1, rows, columns], [0, row, column]),
        (&[count, rows, columns], &[batch, row, column]) => ([count, rows, columns], [batch, row, column]),
        _ => unreachable!("the shape rule allows two or three axes"),
    }
}

/// The copies that give the `Put` `value` its base's elements. Around a large region, only the gaps
/// between its runs are copied.
pub fn seed(structure: &Structure, value: ValueId, inputs: &[ValueId]) -> Seed {
    let (op, total) = (structure.op(value), numel(structure.shape(value)));
    let base = inputs.iter().position(|&input| Some(input) == op.args[0].value()).expect("the base is an input");
    let offset = op.args[0].view().and_then(|view| structure.views[view.index()].fixed_offset);
    let runs = structure.layout(op.args[0]).runs();
    let is_box = runs.last().is_some_and(|run| run.1 == 1) && runs.iter().all(|run| run.1 > 0);
    let Some(offset) = offset.filter(|_| is_box) else {
        return Seed { base, copies: vec![copy(op.compute, &[(total, 1)], 0)] };
    };
    let (mut gaps, mut extent) = (vec![(vec![(offset, 1)], 0)], 1);
    for (level, &(len, stride)) in runs.iter().enumerate().rev() {
        gaps.push(([&runs[..level], &[(len - 1, stride), (stride as usize - extent, 1)]].concat(), offset + extent));
        extent += (len - 1) * stride as usize;
    }
    match total - offset - extent {
        tail if tail == offset => gaps[0].0.insert(0, (2, (offset + extent) as isize)),
        tail => gaps.push((vec![(tail, 1)], offset + extent)),
    }
    gaps.retain(|(axes, _)| axes.iter().all(|axis| axis.0 > 0));
    Seed { base, copies: gaps.iter().map(|(axes, start)| copy(op.compute, axes, *start)).collect() }
}

/// The kernel that copies `axes` from buffer 0 to the same place in buffer 1, with its offset.
fn copy(dtype: DType, axes: &[(usize, isize)], offset: usize) -> (Task, usize) {
    // A back end takes the last axis for the one that moves, so none but a lone axis has length 1.
    let mut axes: Vec<_> = axes.iter().copied().filter(|axis| axis.0 > 1).collect();
    if axes.is_empty() {
        axes.push((1, 1));
    }
    let (columns, strides): (Dims, Strides) = axes.into_iter().unzip();
    let actions = [Action::Load { buffer: 0, access: 0 }, Action::Store { buffer: 1, access: 0, value: 0 }];
    let kernel = Kernel {
        rows: Dims::new(),
        columns,
        accesses: vec![Access { rows: Strides::new(), columns: strides, aligned: offset.is_multiple_of(VECTOR) }],
        instructions: actions.map(|action| Instruction { action, dtype, level: Level::Element }).into(),
    };
    (Task::Fused(kernel), offset)
}
