//! Lets a result keep the order in which its operands lie in memory, as NumPy's order `K` does.
//!
//! A node is always row-major. So the op is recorded on permuted views, and its result is permuted back. Channel-last
//! data then stays so from one convolution to the next, and nothing is transposed on the way.

use std::cmp::Reverse;

use latens_ir::layout::numel;
use latens_ir::{DType, Dims, Layout, MapOp, Primitive};
use latens_runtime::{Input as Operand, Value};
use smallvec::SmallVec;

use super::Input;
use crate::Result;

/// Shorter runs share lines of the cache, so a row-major result costs nothing more.
const MIN_RUN: usize = 16;
/// Fewer elements are transposed in less time than a launch takes.
const MIN_ELEMENTS: usize = 1 << 14;

/// Whether a row-major result would run across the memory of `input`. If only outer axes have moved it does not, and is
/// what a `reshape` or a product wants.
#[inline]
pub fn is_crosswise(input: &Input) -> bool {
    view_of(input).is_some_and(|layout| {
        let mut axes = layout.shape.iter().zip(&layout.strides).rev().filter(|axis| *axis.0 > 1);
        axes.next().is_some_and(|last| last.1.abs() > 1)
            && axes.any(|(&len, stride)| len >= MIN_RUN && stride.abs() == 1)
            && layout.numel() >= MIN_ELEMENTS
    })
}

#[inline]
fn view_of<'a>(input: &Input<'a>) -> Option<&'a Layout> {
    input.tensor()?.first_value().view_layout()
}

/// Records a map or a reduction in the order of its operands, if all that are not broadcast have the same one.
#[inline(never)]
pub fn record(primitive: Primitive, compute: DType, inputs: &[Input]) -> Result<Option<Value>> {
    let shapes = inputs.iter().map(|input| input.shape()).collect::<Result<SmallVec<[_; 3]>>>()?;
    let Some(walked) = Primitive::Map(MapOp::Copy).shape(&shapes, None).ok() else { return Ok(None) };
    let is_whole = |layout: &&Layout| layout.shape == walked && !layout.repeats();
    let Some(leader) = inputs.iter().filter(|input| is_crosswise(input)).filter_map(view_of).find(is_whole) else {
        return Ok(None);
    };
    let order = memory_order(leader);
    let Some((primitive, result_order)) = permuted(primitive, compute, inputs, &order) else { return Ok(None) };

    let mut views = SmallVec::<[_; 3]>::new();
    for (input, shape) in inputs.iter().zip(shapes) {
        let Some(tensor) = input.tensor().filter(|_| numel(shape) > 1) else {
            views.push(None);
            continue;
        };
        let layout = tensor.first_value().layout()?.broadcast(&walked)?;
        if !layout.repeats() && memory_order(&layout) != order {
            return Ok(None);
        }
        views.push(Some((tensor.first_value(), layout.permute(&order))));
    }
    let operands = inputs.iter().zip(&views).map(|(input, view)| match view {
        Some((value, layout)) => Operand::View(value, layout),
        None => input.operand(),
    });
    let device = views.iter().flatten().next().expect("the leader has a view").0.device();
    let result = Value::apply(device, primitive, compute, &SmallVec::<[_; 3]>::from_iter(operands), None, None)?;
    let mut back = Dims::from_iter(0..result_order.len());
    back.sort_unstable_by_key(|&place| result_order[place]);
    result.view(result.layout()?.permute(&back)).map(Some)
}

/// The axes from the outermost in memory. Those of length 1 come first.
fn memory_order(layout: &Layout) -> Dims {
    let mut order = Dims::from_iter(0..layout.shape.len());
    let distance = |axis: usize| if layout.shape[axis] == 1 { usize::MAX } else { layout.strides[axis].unsigned_abs() };
    order.sort_by_key(|&axis| Reverse(distance(axis)));
    order
}

/// The same op on operands with their axes in `order`, and which of those axes its result has.
fn permuted(primitive: Primitive, compute: DType, inputs: &[Input], order: &[usize]) -> Option<(Primitive, Dims)> {
    let first = inputs[0].tensor();
    match primitive {
        // A copy that converts nothing is there to lay out.
        Primitive::Map(MapOp::Copy) if first?.dtype() == compute => None,
        Primitive::Map(_) => Some((primitive, order.into())),
        Primitive::Reduce { op, axes, keep } => {
            // The terms of a fold must stay in their order.
            let shape = first?.known_shape()?;
            order.iter().filter(|&&axis| axes.contains(axis) && shape[axis] > 1).is_sorted().then_some(())?;
            let folded = (0..order.len()).filter(|&place| axes.contains(order[place])).collect();
            let kept = order.iter().copied().filter(|&axis| keep || !axes.contains(axis)).collect();
            Some((Primitive::Reduce { op, axes: folded, keep }, kept))
        }
        _ => None,
    }
}
