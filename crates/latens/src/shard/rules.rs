//! The sharding rule of each op, for one axis of a mesh.
//!
//! Any op can run on replicas. Its rule lists the other strategies: the axes of its work that can be cut.

use latens_ir::convolution::{CHANNEL_GRAIN, Index, Role};
use latens_ir::layout::numel;
use latens_ir::{DType, MapOp, Primitive, ReduceOp};
use smallvec::{SmallVec, smallvec};

use crate::record::{Op, Span, View};

/// An axis of each operand. One that is `None`, or past the end, has none.
type Axes = SmallVec<[Option<usize>; 3]>;

/// One axis of an op's work.
pub struct Strategy {
    /// Each operand's axis for it. One that has none is needed whole.
    pub operands: Axes,
    pub result: Outcome,
    pub len: usize,
    /// For a reshape that changes its length, and a convolution's channels: the number of chunks must divide this.
    pub grain: Option<usize>,
}

#[derive(Clone, Copy)]
pub enum Outcome {
    /// Every result has it, as this axis.
    Kept(usize),
    /// The devices' results are yet to be folded.
    Folded(ReduceOp),
}

/// Whether the result of partial sums is a partial sum, if they already have the op's dtype. In `F16`, a sum of terms
/// can overflow where that of the whole values does not.
pub fn is_linear(op: &Op, dtype: DType) -> bool {
    use MapOp::{Add, Copy, Neg, Sub};
    match op {
        Op::View(_) | Op::Primitive(Primitive::Map(Neg | Copy)) => true,
        Op::Primitive(Primitive::Map(Add | Sub) | Primitive::Reduce { op: ReduceOp::Sum, .. }) => dtype != DType::F16,
        _ => false,
    }
}

/// Offers each strategy to cut `op`, on operands of `shapes`. `result` is the shape of its first result.
pub fn strategies(op: &Op, shapes: &[&[usize]], result: &[usize], offer: &mut impl FnMut(Strategy)) {
    let first = shapes[0];
    // The axis that is `back` from the end, in each operand that has it at this length.
    let aligned = |back: usize, len: usize| -> Axes {
        let mut axes = Axes::new();
        shapes.iter().for_each(|shape| axes.push(shape.len().checked_sub(back).filter(|&axis| shape[axis] == len)));
        axes
    };
    let kept =
        |operands, axis: usize| Strategy { operands, result: Outcome::Kept(axis), len: result[axis], grain: None };
    let common = |axis: usize| kept(aligned(result.len() - axis, result[axis]), axis);
    let moved = |(axis, from): (usize, usize)| kept(smallvec![Some(from)], axis);
    let axes = 0..result.len();
    match *op {
        Op::View(View::Contiguous) | Op::Primitive(Primitive::Map(_)) => axes.map(common).for_each(offer),
        Op::View(View::Broadcast(_)) => {
            axes.map(common).filter(|strategy| strategy.operands[0].is_some()).for_each(offer)
        }
        Op::View(View::Permute(ref order)) => order.iter().copied().enumerate().map(moved).for_each(offer),
        Op::View(View::Diagonal(along, gone)) => axes
            .filter(|&axis| axis != along)
            .map(|axis| (axis, axis + usize::from(axis >= gone)))
            .map(moved)
            .for_each(offer),
        Op::View(View::Windows { axis: along, .. }) => {
            (0..first.len()).filter(|&axis| axis != along).map(|axis| (axis, axis)).map(moved).for_each(offer)
        }
        Op::View(View::Slice(ref region)) | Op::UpdateSlice(ref region) => {
            axes.filter(|&axis| region.0[axis] == Span::from(0, first[axis])).map(common).for_each(offer)
        }
        Op::View(View::Reshape(_)) => (0..first.len()).filter_map(|from| reshaped(first, from, result)).for_each(offer),
        Op::Primitive(Primitive::Reduce { op, axes: folded, keep }) => {
            let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
            for axis in 0..rank {
                let lens = shapes.iter().filter_map(|shape| Some(shape[(axis + shape.len()).checked_sub(rank)?]));
                let len = lens.filter(|&len| len != 1).max().unwrap_or(1);
                let place = (0..axis).filter(|&before| keep || !folded.contains(before)).count();
                let result = if folded.contains(axis) { Outcome::Folded(op) } else { Outcome::Kept(place) };
                offer(Strategy { operands: aligned(rank - axis, len), result, len, grain: None });
            }
        }
        Op::Primitive(Primitive::Gather(along)) => {
            let strategy =
                |axis| if axis == usize::from(along) { kept(smallvec![None, Some(axis)], axis) } else { common(axis) };
            axes.map(strategy).for_each(offer)
        }
        Op::Primitive(Primitive::Matmul) => {
            let (left, right, last) = (first.len() - 1, shapes[1].len() - 1, result.len() - 1);
            (0..last - 1).map(common).for_each(&mut *offer);
            offer(kept(smallvec![Some(left - 1)], last - 1));
            offer(kept(smallvec![None, Some(right)], last));
            let operands = smallvec![Some(left), Some(right - 1)];
            offer(Strategy { operands, result: Outcome::Folded(ReduceOp::Sum), len: first[left], grain: None });
        }
        Op::Primitive(Primitive::Scan(_, along) | Primitive::Scatter { axis: along, .. }) => {
            axes.filter(|&axis| axis != usize::from(along)).map(common).for_each(offer)
        }
        Op::Primitive(Primitive::Argsort(_) | Primitive::Sort(_) | Primitive::SegmentSum) => {
            (0..result.len() - 1).map(common).for_each(offer)
        }
        Op::Primitive(Primitive::Attention(_) | Primitive::Fft(_)) => {
            offer(kept(shapes.iter().map(|shape| (shape[0] == result[0]).then_some(0)).collect(), 0))
        }
        Op::Primitive(Primitive::Convolution(convolution)) => {
            let indices = [Index::Batch, Index::Group, Index::Output, Index::Input];
            indices.into_iter().map(|index| convolved(convolution.missing, shapes, index)).for_each(offer)
        }
        // A factorisation's algorithm depends on how many matrices there are, so a shard would get other bits.
        Op::Compact(_) | Op::Primitive(Primitive::Factor(_) | Primitive::Tiny(_) | Primitive::Compact) => {}
        // Its status is one for all its work.
        Op::Primitive(Primitive::Custom(_)) => {}
        Op::Primitive(Primitive::Iota | Primitive::Random(_) | Primitive::Empty | Primitive::UpdateSlice) => {}
    }
}

/// The strategy that cuts `index`, for a convolution whose result has the `missing` role.
fn convolved(missing: Role, shapes: &[&[usize]], index: Index) -> Strategy {
    let rank = shapes[0].len();
    let operands: Axes = missing.others().into_iter().map(|role| role.axis_of(index, rank)).collect();
    let len = operands.iter().zip(shapes).find_map(|(axis, shape)| Some(shape[(*axis)?])).expect("an operand has it");
    let result = missing.axis_of(index, rank).map_or(Outcome::Folded(ReduceOp::Sum), Outcome::Kept);
    let grain = matches!(index, Index::Input | Index::Output).then_some(len / CHANNEL_GRAIN);
    Strategy { operands, result, len, grain }
}

/// The strategy for axis `from` of `shape`, if an axis of `result` starts at the same place.
fn reshaped(shape: &[usize], from: usize, result: &[usize]) -> Option<Strategy> {
    let (len, before) = (shape[from], numel(&shape[..from]));
    let mut starts = (0..result.len()).filter(|&axis| numel(&result[..axis]) == before);
    let axis = starts
        .clone()
        .find(|&axis| result[axis] == len)
        .or_else(|| starts.find(|&axis| result[axis] > 1 && len > 1))?;
    let (mut divisor, mut rest) = (len, result[axis]);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    let grain = (len != result[axis]).then_some(divisor);
    (numel(shape) > 0 || grain.is_none()).then_some(Strategy {
        operands: smallvec![Some(from)],
        result: Outcome::Kept(axis),
        len,
        grain,
    })
}
