//! Merges ops that compute the same value.

use latens_ir::Primitive;

use crate::graph::{Arg, Demand, Graph, OpKind, ValueId};

/// How many earlier readers of an operand are compared with a new one.
const SEARCH: usize = 16;

impl Graph {
    /// Turns each op that repeats an earlier one into [`OpKind::Same`], and points its readers at
    /// the earlier one.
    pub fn merge_repeats(&mut self) {
        // Equal ops have the same newest operand, so each value heads a list of the ops for which
        // it is the newest. The last list is for ops with no operand. This needs no hashing.
        let count = self.structure.ops.len();
        let mut head: Vec<Option<ValueId>> = vec![None; count + 1];
        let mut next: Vec<Option<ValueId>> = vec![None; count];
        for value in self.structure.values() {
            let mut op = *self.structure.op(value);
            for arg in &mut op.args {
                if let Arg::Whole(read) | Arg::View(read, _) = arg
                    && let OpKind::Same(first) = self.structure.op(*read).kind
                {
                    *read = first;
                }
            }
            self.structure.ops[value.index()].args = op.args;
            // Each blank is about to be overwritten in place.
            if !matches!(op.kind, OpKind::Primitive(primitive) if primitive != Primitive::Blank) {
                continue;
            }
            let list = op.reads().max().map_or(count, ValueId::index);
            let mut earlier = std::iter::successors(head[list], |other| next[other.index()]).take(SEARCH);
            if let Some(first) = earlier.find(|&other| self.repeats(other, value)) {
                self.replace(value, OpKind::Same(first));
                if op.demand != Demand::Unseen {
                    self.structure.ops[first.index()].demand = Demand::Written;
                }
            } else {
                // Words of one draw share its scalars, so that a kernel can make each block once.
                let is_random =
                    |value| matches!(self.structure.op(value).kind, OpKind::Primitive(Primitive::Random(_)));
                if let Some(sibling) =
                    head[list].filter(|&other| is_random(value) && is_random(other) && self.same_operands(other, value))
                {
                    self.structure.ops[value.index()].args = self.structure.op(sibling).args;
                }
                next[value.index()] = head[list].replace(value);
            }
        }
    }

    fn repeats(&self, first: ValueId, second: ValueId) -> bool {
        let (structure, a, b) = (&self.structure, self.structure.op(first), self.structure.op(second));
        (a.kind, a.compute) == (b.kind, b.compute)
            && self.same_operands(first, second)
            && structure.shape(first) == structure.shape(second)
    }

    fn same_operands(&self, first: ValueId, second: ValueId) -> bool {
        let structure = &self.structure;
        let same = |(a, b): (Arg, Arg)| match (a, b) {
            (Arg::Scalar(a, a_type), Arg::Scalar(b, b_type)) => a_type == b_type && self.scalar(a) == self.scalar(b),
            (Arg::Literal(a, a_type), Arg::Literal(b, b_type)) => {
                a_type == b_type && structure.literals[a.index()] == structure.literals[b.index()]
            }
            (Arg::View(a, a_view), Arg::View(b, b_view)) => {
                a == b
                    && self.offset(a_view) == self.offset(b_view)
                    && structure.views[a_view.index()] == structure.views[b_view.index()]
            }
            _ => a == b,
        };
        structure.op(first).args.into_iter().zip(structure.op(second).args).all(same)
    }
}
