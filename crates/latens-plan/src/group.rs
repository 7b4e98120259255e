//! The ops of one kernel, and the index space that they share.

use latens_ir::Primitive;
use latens_ir::kernel::Level;
use latens_ir::layout::numel;

use crate::assembly::base_of;
use crate::domain::Domain;
use crate::graph::{Arg, Graph, OpKind, ValueId};
use crate::role::{Role, needs_memory, walked_layout, walked_shape};

/// The most ops in one kernel.
pub const MAX_OPS: usize = 256;
/// The most reductions in one kernel.
pub const MAX_REDUCTIONS: usize = 8;
/// Any kernel may have this many loads and held results. In a reduction, a thread has several elements of each.
pub const MAX_ACCESSES: usize = 24;

/// The ops of one kernel, or one op that does not fuse.
#[derive(Clone, Debug)]
pub struct Group {
    /// In order.
    pub members: Vec<ValueId>,
    /// The members that another group owns. See [`rematerialise`](crate::rematerialise).
    pub borrowed: Vec<ValueId>,
    pub domain: Domain,
    /// Why no more ops joined it.
    pub ending: Ending,
}

/// Why a kernel ends where it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// No later op reads it.
    #[default]
    Unread,
    /// It is an op that does not fuse.
    Alone,
    /// It ends in an `UpdateSlice`.
    Update,
    /// This op does not fuse.
    UnfusedReader(ValueId),
    /// This op reads it at other positions than those at which it is made.
    OtherPositions(ValueId),
    /// This op walks other elements, or folds them along other axes.
    OtherDomain(ValueId),
    /// This op needs a row again after its reduction, and the row does not fit on the chip.
    LongRow(ValueId),
    /// This update would overwrite elements that the kernel has yet to read.
    Overlap(ValueId),
    /// With this op it would have too many ops, accesses or reductions.
    Full(ValueId),
    /// With this op its results would take too much of the memory limit.
    MemoryLimit(ValueId),
}

impl Group {
    /// The group of these `members`, if one index space serves them all.
    pub fn of(graph: &Graph, roles: &[Role], members: &[ValueId]) -> Option<Group> {
        let mut domain = Domain::flat(1);
        let is_fusable = |member: &&ValueId| roles[member.index()] == Role::Fusable;
        if roles[members[0].index()] != Role::Unfused {
            let domains =
                Vec::from_iter(members.iter().map(|&member| own_domain(graph, roles[member.index()], member)));
            let widest = domains.iter().max_by_key(|domain| domain.rank())?.clone();
            domain = domains.iter().try_fold(widest, |joint, own| joint.unify(own))?;
        }
        let group = Group { members: members.into(), borrowed: Vec::new(), domain, ending: Ending::default() };
        members.iter().filter(is_fusable).all(|&member| group.has_operands_at_hand(graph, member)).then_some(group)
    }

    /// Whether each operand of `member` that the group makes is in a register where it is needed.
    pub fn has_operands_at_hand(&self, graph: &Graph, member: ValueId) -> bool {
        graph.args(member).iter().enumerate().all(|(index, arg)| {
            arg.value().is_none_or(|read| !self.has(read) || is_earlier_part(graph, member, index))
                || is_in_register(graph, &self.domain, member, index)
        })
    }

    /// Whether it needs a row's elements again after a reduction.
    pub fn keeps_rows(&self, graph: &Graph) -> bool {
        let mut late = Vec::new();
        self.members.iter().any(|&member| {
            let reads_late = graph.reads(member).any(|read| late.contains(&read));
            late.extend((reads_late || reduces(graph, member)).then_some(member));
            reads_late && walks_rows(graph, &self.domain, member)
        })
    }

    pub fn has(&self, value: ValueId) -> bool {
        self.members.binary_search(&value).is_ok()
    }

    pub fn owns(&self, member: ValueId) -> bool {
        !self.borrowed.contains(&member)
    }
}

pub fn reduces(graph: &Graph, value: ValueId) -> bool {
    matches!(graph.op(value).kind, OpKind::Primitive(Primitive::Reduce { .. }))
}

/// Whether a fusable op runs for each element of a row of `domain`, and not just once for the row.
pub fn walks_rows(graph: &Graph, domain: &Domain, value: ValueId) -> bool {
    let walked = numel(&walked_shape(graph, Role::Fusable, value));
    reduces(graph, value) || (domain.level_of(walked) == Level::Element && walked != domain.count(Level::Row))
}

/// Whether a kernel over `domain` that makes operand number `index` of `value` has each element where it is needed.
pub fn is_in_register(graph: &Graph, domain: &Domain, value: ValueId, index: usize) -> bool {
    let count = graph.args(value)[index].value().map_or(1, |read| numel(graph.shape(read)));
    !needs_memory(graph, value, index)
        && domain.access(&walked_layout(graph, value, index), true) == Some(domain.natural(count))
}

/// Whether operand number `index` of `value` is its base, and that is an update of a region of the same shape.
pub fn is_earlier_part(graph: &Graph, value: ValueId, index: usize) -> bool {
    let region = |update: ValueId| match graph.args(update).first() {
        Some(&Arg::View(_, view, _)) if graph.is(update, Primitive::UpdateSlice) => Some(view),
        _ => None,
    };
    index == 0 && region(value).is_some() && base_of(graph, value).and_then(region) == region(value)
}

/// The index space of one op.
pub fn own_domain(graph: &Graph, role: Role, value: ValueId) -> Domain {
    let shape = walked_shape(graph, role, value);
    let mut domain = match (role, graph.op(value).kind) {
        (Role::Fusable, OpKind::Primitive(Primitive::Reduce { axes, .. })) => Domain::reduction(&shape, axes),
        _ => Domain::flat(numel(&shape)),
    };
    for index in (0..graph.args(value).len()).filter(|_| role == Role::Fusable) {
        let runs = walked_layout(graph, value, index).runs();
        domain.refine(Level::Element, runs.iter().map(|run| run.0)).expect("an op's operands share its shape");
    }
    domain
}
