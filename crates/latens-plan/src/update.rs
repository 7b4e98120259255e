//! How an `UpdateSlice` treats its base: whether it may write into it, and what is copied if not.

use latens_ir::kernel::{Access, Action, Bundle, Instruction, Kernel, Level, VECTOR};
use latens_ir::layout::numel;
use latens_ir::task::Task;
use latens_ir::{DType, Dims, Primitive, Strides};

use crate::graph::{Graph, OffsetId, OpKind, ValueId};
use crate::overlap::are_disjoint;
use crate::role::{Role, walked_layout};
use crate::step::BaseCopy;

/// Whether the region is most of the base. Copying the rest then costs less than writing the new values twice.
pub fn is_large(graph: &Graph, update: ValueId) -> bool {
    2 * numel(graph.arg_shape(graph.args(update)[0])) > numel(graph.shape(update))
}

/// Each operand among `members` that reads the base of `update`, by its op and its number.
fn base_reads(
    graph: &Graph,
    update: ValueId,
    members: impl Iterator<Item = ValueId>,
) -> impl Iterator<Item = (ValueId, usize)> {
    let base = graph.args(update)[0].value();
    let operands = members.flat_map(|member| (0..graph.args(member).len()).map(move |index| (member, index)));
    operands.filter(move |&(member, index)| graph.args(member)[index].value() == base && (member, index) != (update, 0))
}

/// Whether a kernel of `members` can write into the base of `update`: each element that they read of it is either
/// outside the region, or the one that is written at that same point.
pub fn is_safe_in_place(
    graph: &Graph,
    roles: &[Role],
    update: ValueId,
    members: impl Iterator<Item = ValueId>,
) -> bool {
    let region = graph.placed(graph.args(update)[0]);
    base_reads(graph, update, members.filter(|member| roles[member.index()].reads())).all(|(member, index)| {
        let read = graph.placed(graph.args(member)[index]);
        let is_gathered = index == 0 && matches!(graph.op(member).kind, OpKind::Primitive(Primitive::Gather(_)));
        let is_same = || read.offset == region.offset && walked_layout(graph, member, index).runs() == region.runs();
        are_disjoint(&read, &region) || (!is_gathered && is_same())
    })
}

/// The view of each operand among `members` that reads the base of `update`.
pub fn views_of_base(graph: &Graph, update: ValueId, members: &[ValueId]) -> Vec<Option<OffsetId>> {
    base_reads(graph, update, members.iter().copied())
        .map(|(member, index)| graph.args(member)[index].offset())
        .collect()
}

/// Appends what the step of `update` assumes of offsets: where a large region is, and how far from it each read is.
pub fn note_offsets(graph: &Graph, update: ValueId, reads: &[Option<OffsetId>], facts: &mut Vec<isize>) {
    let offset = |view: Option<OffsetId>| view.map_or(0, |at| graph.offset(at) as isize);
    let start = offset(graph.args(update)[0].offset());
    facts.extend(is_large(graph, update).then_some(start));
    facts.extend(reads.iter().map(|&read| offset(read) - start));
}

/// Some elements of a buffer: their axes, each as a length and a stride, and the position of the first.
type Span = (Vec<(usize, isize)>, usize);

/// What gives an update the elements of its base.
pub struct Copies {
    dtype: DType,
    spans: Vec<Span>,
    /// Whether they leave the region out, so that they can run beside the update.
    pub are_gaps: bool,
}

impl Copies {
    /// Of every element.
    pub fn whole(graph: &Graph, update: ValueId) -> Copies {
        let spans = vec![(vec![(numel(graph.shape(update)), 1)], 0)];
        Copies { dtype: graph.op(update).compute, spans, are_gaps: false }
    }

    /// Around a large region, only the gaps between its runs are copied.
    pub fn of(graph: &Graph, update: ValueId) -> Copies {
        let region = graph.placed(graph.args(update)[0]);
        let (runs, offset) = (region.runs(), region.offset);
        let is_box = runs.last().is_some_and(|run| run.1 == 1) && runs.iter().all(|run| run.1 > 0);
        if !is_box || !is_large(graph, update) {
            return Copies::whole(graph, update);
        }
        let (mut gaps, mut extent) = (vec![(vec![(offset, 1)], 0)], 1);
        for (level, &(len, stride)) in runs.iter().enumerate().rev() {
            let between = [(len - 1, stride), (stride as usize - extent, 1)];
            gaps.push(([&runs[..level], &between].concat(), offset + extent));
            extent += (len - 1) * stride as usize;
        }
        match numel(graph.shape(update)) - offset - extent {
            tail if tail == offset => gaps[0].0.insert(0, (2, (offset + extent) as isize)),
            tail => gaps.push((vec![(tail, 1)], offset + extent)),
        }
        gaps.retain(|(axes, _)| axes.iter().all(|axis| axis.0 > 0));
        Copies { dtype: graph.op(update).compute, spans: gaps, are_gaps: true }
    }

    /// As a launch of their own, before that of a step whose input number `base` is the base.
    pub fn before(&self, base: usize) -> BaseCopy {
        let kernels = Vec::from_iter(self.kernels(0, 1));
        BaseCopy {
            base,
            task: (!kernels.is_empty()).then_some(Task::Fused(Bundle { kernels })),
            offsets: self.offsets(),
        }
    }

    /// As more of the step's own `kernels`, among whose buffers are `base` and `output`.
    pub fn beside(&self, kernels: &mut Vec<Kernel>, base: usize, output: usize) -> BaseCopy {
        kernels.extend(self.kernels(base, output));
        BaseCopy { base, task: None, offsets: self.offsets() }
    }

    fn offsets(&self) -> Vec<usize> {
        self.spans.iter().map(|span| span.1).collect()
    }

    /// The kernels that copy each span from one buffer to the same place in another.
    fn kernels(&self, from: usize, to: usize) -> impl Iterator<Item = Kernel> {
        self.spans.iter().map(move |(axes, offset)| {
            // A back end takes the last axis for the one that moves, so none but a lone axis has length 1.
            let mut axes: Vec<_> = axes.iter().copied().filter(|axis| axis.0 > 1).collect();
            if axes.is_empty() {
                axes.push((1, 1));
            }
            let (columns, strides): (Dims, Strides) = axes.into_iter().unzip();
            let actions = [Action::Load { buffer: from, access: 0 }, Action::Store { buffer: to, access: 0, value: 0 }];
            let access = Access { rows: Strides::new(), columns: strides, aligned: offset.is_multiple_of(VECTOR) };
            let instructions = actions.map(|action| Instruction { action, dtype: self.dtype, level: Level::Element });
            Kernel { rows: Dims::new(), columns, accesses: vec![access], instructions: instructions.into() }
        })
    }
}
