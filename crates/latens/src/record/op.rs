//! The ops that gradient and sharding rules are written for. Strides play no part in them.

use latens_ir::layout::{broadcast_shapes, check_shape};
use latens_ir::{Dims, Layout, Primitive};
use smallvec::{SmallVec, smallvec};

use super::view::{Region, View, with_axis};
use crate::{DType, Result};

#[derive(Clone)]
pub enum Op {
    View(View),
    /// The first operand, with the second broadcast into a region of it.
    UpdateSlice(Region),
    /// The positions of this many true elements.
    Compact(usize),
    /// Any other primitive that has operands. Those of a reduction broadcast, as do the other axes of a
    /// gather's, and a product's leading axes, of which it takes any number.
    Primitive(Primitive),
}

impl Op {
    /// The dtype of each result.
    pub fn result_dtypes(&self, compute: DType) -> SmallVec<[DType; 4]> {
        match self {
            Self::View(_) | Self::UpdateSlice(_) => smallvec![compute],
            Self::Compact(_) => smallvec![DType::I64],
            Self::Primitive(primitive) => primitive.result_dtypes(compute),
        }
    }

    /// The shape of each result.
    pub fn result_shapes(&self, operands: &[&[usize]]) -> Result<SmallVec<[Dims; 1]>> {
        match self {
            Self::Primitive(primitive) if primitive.has_several_results() => primitive.result_shapes(operands, None),
            _ => Ok(smallvec![self.shape(operands)?]),
        }
    }

    /// The shape of the result, for an op that has only one.
    pub fn shape(&self, operands: &[&[usize]]) -> Result<Dims> {
        match (self, operands) {
            (Self::View(view), _) => Ok(view.of(&Layout::contiguous(operands[0]))?.expect("it is contiguous").shape),
            (Self::UpdateSlice(region), _) => {
                Layout::contiguous(operands[1]).broadcast(&region.shape()).map(|_| operands[0].into())
            }
            (Self::Compact(count), _) => Ok(Dims::from_slice(&[*count])),
            (Self::Primitive(Primitive::Gather(axis)), [source, index]) => {
                broadcast_shapes(&with_axis(source, usize::from(*axis), 1), index)
            }
            (Self::Primitive(reduce @ Primitive::Reduce { .. }), [a, b]) if a != b => {
                reduce.shape(&[&broadcast_shapes(a, b)?], None)
            }
            (Self::Primitive(Primitive::Matmul), [[left @ .., m, _], [right @ .., _, n]]) => {
                let mut shape = if right.is_empty() { Dims::from_slice(left) } else { broadcast_shapes(left, right)? };
                shape.extend_from_slice(&[*m, *n]);
                check_shape(&shape).map(|()| shape)
            }
            (Self::Primitive(primitive), _) => primitive.shape(operands, None),
        }
    }
}
