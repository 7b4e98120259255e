//! Value numbering: finds an earlier op that computes the same value as a new one.
//!
//! Equal ops have the same newest operand. So each value heads a list of the ops for which it is the newest, and
//! nothing is hashed.

use indexmap::Equivalent;
use latens_ir::layout::is_same;
use latens_ir::{Layout, Primitive};

use super::{Arg, Graph, NewOp, OpKind, Operand, ValueId, ViewKey};

/// How many of the ops on a list are compared with a new one, from the latest.
const SEARCH: usize = 16;

#[derive(Debug, Default)]
pub struct Readers {
    /// Those of each value.
    links: Vec<Links>,
    /// The latest op on the list of those that read no value.
    latest_source: Option<ValueId>,
}

#[derive(Debug)]
struct Links {
    /// The latest op on the value's own list.
    latest: Option<ValueId>,
    /// The op before its own, on the list that that is on.
    previous: Option<ValueId>,
}

impl Readers {
    pub fn clear(&mut self) {
        self.links.clear();
        self.latest_source = None;
    }

    #[inline(always)]
    pub fn push(&mut self, op: &NewOp) {
        let value = ValueId::new(self.links.len());
        let head = match newest_operand(op) {
            _ if !can_repeat(op.kind) => &mut None,
            Some(read) => &mut self.links[read.index()].latest,
            None => &mut self.latest_source,
        };
        let previous = head.replace(value);
        self.links.push(Links { latest: None, previous });
    }

    #[inline(always)]
    fn head(&self, op: &NewOp) -> Option<ValueId> {
        newest_operand(op).map_or(self.latest_source, |read| self.links[read.index()].latest)
    }
}

#[inline(always)]
fn newest_operand(op: &NewOp) -> Option<ValueId> {
    let mut newest = None;
    for operand in op.operands {
        newest = newest.max(operand.value().copied());
    }
    newest
}

/// Each `Empty` is about to be overwritten in place.
#[inline]
fn can_repeat(kind: OpKind) -> bool {
    !matches!(kind, OpKind::Input | OpKind::Result | OpKind::Primitive(Primitive::Empty))
}

/// Most ops are maps, which need not wait for the comparison of all primitives.
#[inline]
fn is_same_kind(a: OpKind, b: OpKind) -> bool {
    match (a, b) {
        (OpKind::Primitive(Primitive::Map(a)), OpKind::Primitive(Primitive::Map(b))) => a == b,
        (OpKind::Primitive(Primitive::Map(_)), _) | (_, OpKind::Primitive(Primitive::Map(_))) => false,
        _ => a == b,
    }
}

impl Graph {
    /// An earlier op that is the same as `op`.
    #[inline(always)]
    pub fn find_repeat(&self, op: &NewOp) -> Option<ValueId> {
        self.readers.head(op).and_then(|head| self.find_from(head, op))
    }

    /// Most ops are the first on their list, and never come here.
    #[inline(never)]
    fn find_from(&self, head: ValueId, op: &NewOp) -> Option<ValueId> {
        let list = std::iter::successors(Some(head), |other| self.readers.links[other.index()].previous);
        list.take(SEARCH).find(|&value| {
            let other = self.op(value);
            is_same_kind(other.kind, op.kind)
                && (other.compute, other.guard) == (op.compute, op.guard)
                && self.has_operands(value, op.operands)
                && is_same(self.shape(value), op.shape)
        })
    }

    /// The op just before a new random word, if it is another word of the same draw. They share their scalars, so
    /// that a kernel can make each block of words once.
    #[inline(always)]
    pub(super) fn same_draw(&self, op: &NewOp) -> Option<ValueId> {
        let is_random = |kind| matches!(kind, OpKind::Primitive(Primitive::Random(_)));
        let latest = self.readers.latest_source.filter(|_| is_random(op.kind))?;
        (is_random(self.op(latest).kind) && self.has_operands(latest, op.operands)).then_some(latest)
    }

    #[inline]
    fn has_operands(&self, value: ValueId, operands: &[Operand<ValueId, &Layout>]) -> bool {
        let is_same = |(&arg, operand): (&Arg, &Operand<ValueId, &Layout>)| match (arg, operand) {
            (Arg::Scalar(scalar, dtype), &Operand::Scalar(bits, other)) => {
                (self.scalar(scalar), dtype) == (bits, other)
            }
            (Arg::Literal(at, dtype), &Operand::Literal(bits, other)) => (self.literal(at), dtype) == (bits, other),
            (Arg::Whole(read), &Operand::Value(other, None)) => read == other,
            (Arg::View(read, view, offset), &Operand::Value(other, Some(layout))) => {
                (read, self.offset(offset)) == (other, layout.offset)
                    && ViewKey(&layout.shape, &layout.strides).equivalent(&self.sizes.views[view.index()])
            }
            _ => false,
        };
        let args = self.args(value);
        args.len() == operands.len() && args.iter().zip(operands).all(is_same)
    }
}
