//! Records a join or a roll. Each is a few ops, of which only the last gets a node.

use latens_ir::layout::numel;
use latens_ir::{DType, Dims, Layout, MapOp, Primitive, Site};
use latens_plan::{NewOp, OpKind, Operand, ValueId};
use smallvec::smallvec;

use super::Recorder;
use crate::graph::{Handle, NodeOperand};
use crate::record::cuts::Entry;

/// The rotations that are remembered: those of a wide stencil and of its gradient.
const MAX_ROTATIONS: usize = 16;

/// The indices that a roll gathers by.
pub struct Rotation {
    len: usize,
    first: usize,
    index: ValueId,
}

impl Recorder {
    /// The tensor of `shape` that has `parts` side by side along `axis`: `Empty` memory, and an `UpdateSlice` for each.
    /// A part comes with its length along the axis, which is not 0.
    pub fn join(&mut self, dtype: DType, shape: &[usize], axis: usize, parts: &[(NodeOperand, usize)]) -> Handle {
        let site = self.begin_entry();
        let mut joined =
            self.open.window.push(NewOp::new(OpKind::Primitive(Primitive::Empty), dtype, shape, &[]), site);
        let mut entry = Entry::default();
        let mut region = Layout::contiguous(shape);
        let update = Primitive::UpdateSlice;
        for (part, len) in parts {
            let base = self.next_entry(entry, joined, site);
            let part = part.rename(|node| self.value_of(node, site), |view| *view);
            region.shape[axis] = *len;
            let operands = [Operand::Value(base, Some(&region).filter(|region| region.numel() < numel(shape))), part];
            joined = self.open.window.push(NewOp::new(OpKind::Primitive(update), dtype, shape, &operands), site);
            entry = self.entry(update, update.cost(dtype, &region.shape, shape, &self.shared.properties));
            region.offset += len * region.strides[axis].unsigned_abs();
        }
        let handle = self.handle(joined, shape, dtype);
        self.end_entry(entry);
        handle
    }

    /// `source`, of `shape`, from element number `first` along `axis` and on round its end. It is a gather, so its
    /// readers load it in place. The axis is shorter than 2^30.
    pub fn rotate(&mut self, dtype: DType, shape: &[usize], axis: usize, source: NodeOperand, first: usize) -> Handle {
        let site = self.begin_entry();
        let index = self.rotation(shape[axis], first, site);
        let spread = (shape.len() > 1).then(|| {
            let mut layout = Layout { shape: Dims::from_slice(shape), strides: smallvec![0; shape.len()], offset: 0 };
            layout.strides[axis] = 1;
            layout
        });
        let source = source.rename(|node| self.value_of(node, site), |view| *view);
        let operands = [source, Operand::Value(index, spread.as_ref())];
        let gather = Primitive::Gather(axis as u8);
        let value = self.number(NewOp::new(OpKind::Primitive(gather), dtype, shape, &operands), site);
        let handle = self.handle(value, shape, dtype);
        let entry = self.map_entry(dtype, shape);
        self.end_entry(entry);
        handle
    }

    /// The `len` indices from `first`, which go round to 0.
    fn rotation(&mut self, len: usize, first: usize, site: Site) -> ValueId {
        if let Some(known) = self.rotations.iter().find(|known| (known.len, known.first) == (len, first)) {
            return known.index;
        }
        let mut index = self.number(NewOp::new(OpKind::Primitive(Primitive::Iota), DType::I64, &[len], &[]), site);
        for (op, scalar) in [(MapOp::Add, first), (MapOp::Rem, len)] {
            let operands = [Operand::Value(index, None), Operand::Scalar(scalar as u64, DType::I32)];
            index = self.number(NewOp::new(OpKind::Primitive(Primitive::Map(op)), DType::I32, &[len], &operands), site);
        }
        if self.rotations.len() == MAX_ROTATIONS {
            self.rotations.remove(0);
        }
        self.rotations.push(Rotation { len, first, index });
        index
    }

    /// Ends the `entry` that made `value`, and begins another of the same call. Returns the place of `value` then.
    fn next_entry(&mut self, entry: Entry, value: ValueId, site: Site) -> ValueId {
        let carried = self.cuts.end_entry(entry).then(|| {
            let handle = Handle::to(self.open.window.ensure_node(value));
            self.cut();
            handle
        });
        self.begin_entry_of(site, None);
        carried.map_or(value, |node| self.value_of(&node, site))
    }
}
