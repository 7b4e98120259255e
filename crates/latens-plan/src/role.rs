//! Prunes dead ops, and says how each of the others is run.

use latens_ir::layout::numel;
use latens_ir::{Dims, Layout, MapOp, Primitive};

use crate::graph::{Arg, Demand, OpKind, Structure, ValueId};

/// How an op is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Not at all: it is an input, a repeat, or dead.
    Idle,
    /// Its result has no elements, or none that are specified, so it is only allocated.
    Blank,
    /// It folds nothing, so every element has these bits.
    Constant(u64),
    /// Its elements follow from their positions, so any kernel can make them through any view.
    Source,
    /// It goes into a generated kernel.
    Fusable,
    /// It is a task of its own.
    Whole,
}

impl Role {
    /// Whether a reader makes the value itself, in place of loading it.
    pub fn is_inlined(self) -> bool {
        matches!(self, Self::Constant(_) | Self::Source)
    }

    /// Whether the op reads its operands.
    pub fn reads(self) -> bool {
        matches!(self, Self::Fusable | Self::Whole)
    }
}

/// The role of each op.
pub fn assign(structure: &Structure) -> Vec<Role> {
    let mut roles = vec![Role::Idle; structure.ops.len()];
    let mut needed = vec![false; structure.ops.len()];
    for value in structure.values().rev() {
        let op = structure.op(value);
        if needed[value.index()] || op.demand != Demand::Unseen || op.kind == OpKind::Check {
            roles[value.index()] = role(structure, value);
            if roles[value.index()].reads() {
                op.reads().for_each(|read| needed[read.index()] = true);
            }
        }
    }
    roles
}

fn role(structure: &Structure, value: ValueId) -> Role {
    let op = structure.op(value);
    let empty = numel(structure.shape(value)) == 0;
    let folds_nothing = || structure.layout(op.args[0]).numel() == 0;
    match op.kind {
        OpKind::Check if !empty => Role::Fusable,
        OpKind::Primitive(_) if empty => Role::Blank,
        OpKind::Primitive(primitive) => match primitive {
            Primitive::Reduce { op: fold, .. } if folds_nothing() => Role::Constant(fold.identity(op.compute)),
            Primitive::Matmul if folds_nothing() => Role::Constant(0),
            Primitive::Iota | Primitive::Random(_) => Role::Source,
            Primitive::Map(MapOp::Copy) if matches!(op.args[0], Arg::Scalar(..)) => Role::Source,
            Primitive::Blank => Role::Blank,
            Primitive::Put if !folds_nothing() => Role::Fusable,
            _ if primitive.fuses() => Role::Fusable,
            _ => Role::Whole,
        },
        _ => Role::Idle,
    }
}

/// The shape that a fused op walks: that of its result, or of the first operand of a reduction or
/// a `Put`.
pub fn walked_shape(structure: &Structure, role: Role, value: ValueId) -> Dims {
    let op = structure.op(value);
    match (role, op.kind) {
        (Role::Fusable, OpKind::Primitive(Primitive::Reduce { .. } | Primitive::Put)) => {
            structure.layout(op.args[0]).shape
        }
        _ => Dims::from_slice(structure.shape(value)),
    }
}

/// Whether operand number `index` of `value` must be in memory, even if a kernel could make it.
pub fn needs_memory(structure: &Structure, value: ValueId, index: usize) -> bool {
    index == 0 && matches!(structure.op(value).kind, OpKind::Primitive(Primitive::Gather(_) | Primitive::Put))
}

/// Where operand number `index` of a fusable op is read, at each point of its [`walked_shape`].
pub fn walked_layout(structure: &Structure, value: ValueId, index: usize) -> Layout {
    let op = structure.op(value);
    let mut layout = structure.layout(op.args[index]);
    if let (OpKind::Primitive(Primitive::Gather(axis)), 0) = (op.kind, index) {
        layout.shape[usize::from(axis)] = 1;
    }
    layout.broadcast(&walked_shape(structure, Role::Fusable, value)).expect("shapes were checked at recording")
}
