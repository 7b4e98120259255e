//! Gathers ops into groups, each of which becomes one kernel.
//!
//! Ops are taken in order, and each joins the groups of its operands where it can. A group closes
//! when another reads from it. Only open groups grow or merge, so no cycle can form, and the order
//! of their last members is an order in which the groups can run.

use latens_ir::Primitive;
use latens_ir::cost::Properties;
use latens_ir::layout::numel;
use smallvec::SmallVec;

use crate::assembly::base_of;
use crate::domain::Domain;
use crate::graph::{Arg, Demand, Graph, OpKind, ValueId};
use crate::group::{
    Ending, Group, MAX_ACCESSES, MAX_OPS, MAX_REDUCTIONS, is_earlier_part, is_in_register, own_domain, reduces,
    walks_rows,
};
use crate::options::{Fusion, Options};
use crate::role::Role;
use crate::update;

/// A kernel with no reduction may have this many loads and held results that vary, if their addresses and strides take at
/// most half of the words of a launch's arguments.
const MAX_MAP_ACCESSES: usize = 64;
const MAX_ACCESS_WORDS: usize = 256;
/// A read of this share of a tensor is cheap to stage, beside a second version of the tensor.
const SMALL_READ: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Load {
    arg: Arg,
    /// Whether it has more than one element of memory.
    varies: bool,
}

/// What a group takes of a kernel's limits.
#[derive(Clone, Debug, Default)]
struct Size {
    ops: usize,
    /// The distinct operands that it reads from outside.
    loads: SmallVec<[Load; 8]>,
    stores: usize,
    reductions: usize,
    held_bytes: usize,
}

impl Size {
    fn add(&mut self, other: &Size) {
        self.ops += other.ops;
        match self.loads.is_empty() {
            true => self.loads.clone_from(&other.loads),
            false => other.loads.iter().for_each(|&load| self.add_load(load)),
        }
        self.stores += other.stores;
        self.reductions += other.reductions;
        self.held_bytes += other.held_bytes;
    }

    fn add_load(&mut self, load: Load) {
        if !self.loads.contains(&load) {
            self.loads.push(load);
        }
    }

    /// Where tensors are evicted, few should be needed at once.
    fn fits_kernel(&self, domain: &Domain, options: &Options) -> bool {
        let accesses = self.loads.len() + self.stores;
        let varying = self.loads.iter().filter(|load| load.varies).count() + self.stores;
        let words = accesses + varying * domain.axis_count();
        let may_have_more = self.reductions == 0 && options.kernel_bytes().is_none();
        let fits_map = may_have_more && varying <= MAX_MAP_ACCESSES && words <= MAX_ACCESS_WORDS;
        self.ops <= MAX_OPS && self.reductions <= MAX_REDUCTIONS && (accesses <= MAX_ACCESSES || fits_map)
    }
}

/// Which ops may join a group.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// Only the update that goes on from this [link](crate::assembly::links).
    Assembling(ValueId),
    Closed,
}

/// A group while ops are placed.
struct Draft {
    group: Group,
    size: Size,
    state: State,
}

/// The groups that an op can share a kernel with, and those that it cannot.
struct Joining {
    domain: Domain,
    joined: SmallVec<[usize; 3]>,
    refused: SmallVec<[(usize, Ending); 3]>,
}

struct Fuser<'a> {
    graph: &'a Graph,
    roles: &'a [Role],
    options: &'a Options,
    device: &'a Properties,
    /// How many live operands read each value.
    readers: &'a [usize],
    drafts: Vec<Draft>,
    group_of: Vec<Option<usize>>,
    /// Whether a value is, or needs, the result of a reduction in its own group.
    late: Vec<bool>,
}

/// The groups, in an order in which they can run.
pub fn fuse(graph: &Graph, roles: &[Role], is_link: &[bool], options: &Options, device: &Properties) -> Vec<Group> {
    let count = graph.len();
    let mut readers = vec![0_usize; count];
    for value in graph.values().filter(|value| roles[value.index()].reads()) {
        graph.reads(value).for_each(|read| readers[read.index()] += 1);
    }
    let mut fuser = Fuser {
        graph,
        roles,
        options,
        device,
        readers: &readers,
        drafts: Vec::new(),
        group_of: vec![None; count],
        late: vec![false; count],
    };
    for value in graph.values().filter(|value| roles[value.index()] != Role::Idle) {
        let op = graph.op(value);
        if op.kind == OpKind::Result {
            let group = fuser.group_of[graph.results(value).next().expect("it has a first").index()];
            fuser.drafts[group.expect("the first result is placed")].group.members.push(value);
            fuser.group_of[value.index()] = group;
            continue;
        }
        let may_grow = match options.fusion {
            Fusion::Full => true,
            Fusion::OneResult => op.demand == Demand::Unseen && readers[value.index()] == 1,
            Fusion::OneOp => false,
        };
        let (state, ending) = match roles[value.index()] {
            _ if is_link[value.index()] => (State::Assembling(value), Ending::Update),
            _ if graph.is(value, Primitive::UpdateSlice) => (State::Closed, Ending::Update),
            Role::Fusable if may_grow => (State::Open, Ending::Unread),
            _ => (State::Closed, Ending::Alone),
        };
        fuser.place(value, state, ending);
    }
    let mut groups = Vec::from_iter(fuser.drafts.into_iter().map(|draft| draft.group));
    groups.retain(|group| !group.members.is_empty());
    groups.iter_mut().for_each(|group| group.members.sort_unstable());
    groups.sort_by_key(|group| group.members.last().copied());
    groups
}

impl Fuser<'_> {
    /// Joins `value` to the groups of its operands, where it can. The group that has it gets `state` and `ending`.
    fn place(&mut self, value: ValueId, state: State, ending: Ending) {
        let role = self.roles[value.index()];
        let producers = self.graph.reads(value).filter(|_| role.reads()).filter_map(|read| self.group_of[read.index()]);
        let mut producers = SmallVec::<[usize; 3]>::from_iter(producers);
        // If there is room for only one, an update had better share the kernel of its new elements than of its base.
        let is_update = self.graph.is(value, Primitive::UpdateSlice);
        if is_update {
            producers.reverse();
        }
        let mut joining = self.join(value, &producers);
        // It is the largest group that should end. An accumulator's would take each further term from memory.
        if !is_update && joining.refused.iter().any(|(_, reason)| matches!(reason, Ending::Full(_))) {
            producers.sort_by_key(|&group| self.drafts[group].size.ops);
            joining = self.join(value, &producers);
        }
        let Joining { domain, joined, refused } = joining;
        for (group, reason) in refused {
            let draft = &mut self.drafts[group];
            if std::mem::replace(&mut draft.state, State::Closed) == State::Open {
                draft.group.ending = reason;
            }
        }
        self.close_readers_of_base(value, &joined);
        let size = self.size(value, &joined);
        self.late[value.index()] = reduces(self.graph, value) || self.reads_late(value, &joined);
        let home = joined.first().copied().unwrap_or(self.drafts.len());
        let mut members =
            self.drafts.get_mut(home).map_or(Vec::new(), |draft| std::mem::take(&mut draft.group.members));
        let moved = members.len();
        joined.iter().for_each(|&other| members.append(&mut self.drafts[other].group.members));
        members.push(value);
        members[moved..].iter().for_each(|member| self.group_of[member.index()] = Some(home));
        let draft = Draft { group: Group { members, borrowed: Vec::new(), domain, ending }, size, state };
        match self.drafts.get_mut(home) {
            Some(old) => *old = draft,
            None => self.drafts.push(draft),
        }
    }

    /// Tries each of the `producers` in turn.
    fn join(&self, value: ValueId, producers: &[usize]) -> Joining {
        let mut domain = own_domain(self.graph, self.roles[value.index()], value);
        let mut joined = SmallVec::new();
        let mut refused = SmallVec::new();
        for (at, &candidate) in producers.iter().enumerate() {
            if producers[..at].contains(&candidate) {
                continue;
            }
            joined.push(candidate);
            match self.joint_domain(value, &domain, &joined) {
                Ok(joint) => domain = joint,
                Err(reason) => {
                    joined.pop();
                    refused.push((candidate, reason));
                }
            }
        }
        Joining { domain, joined, refused }
    }

    /// A group that grew past an update would still need the old base, which could then not be overwritten. It is
    /// cheaper to write the group's results, if the update or what the group reads is a small part of the base.
    fn close_readers_of_base(&mut self, value: ValueId, joined: &[usize]) {
        let graph = self.graph;
        let is_contested = |base: &ValueId| graph.op(*base).demand == Demand::Unseen && self.readers[base.index()] > 1;
        let Some(base) = base_of(graph, value).filter(is_contested) else { return };
        let is_small = |read: Arg| SMALL_READ * numel(graph.arg_shape(read)) <= numel(graph.shape(base));
        let is_in_the_way =
            |load: &Load| load.arg.value() == Some(base) && (is_small(load.arg) || !update::is_large(graph, value));
        for (at, draft) in self.drafts.iter_mut().enumerate().filter(|(_, draft)| draft.state == State::Open) {
            if !joined.contains(&at) && draft.size.loads.iter().any(is_in_the_way) {
                draft.state = State::Closed;
                draft.group.ending = Ending::Overlap(value);
            }
        }
    }

    /// The domain in which `value` shares a kernel with the groups `joined`. `domain` serves all but the last of them.
    fn joint_domain(&self, value: ValueId, domain: &Domain, joined: &[usize]) -> Result<Domain, Ending> {
        let graph = self.graph;
        let require = |holds: bool, reason: fn(ValueId) -> Ending| holds.then_some(()).ok_or(reason(value));
        let last = &self.drafts[joined[joined.len() - 1]];
        let continues = base_of(graph, value).is_some_and(|base| last.state == State::Assembling(base));
        let is_open = last.state == State::Open || (continues && is_earlier_part(graph, value, 0));
        require(is_open && self.roles[value.index()] == Role::Fusable, Ending::UnfusedReader)?;

        let domain = domain.unify(&last.group.domain).ok_or(Ending::OtherDomain(value))?;
        let is_at_hand = |(index, arg): (usize, &Arg)| {
            arg.value().is_none_or(|read| !self.is_in(read, joined) || is_earlier_part(graph, value, index))
                || is_in_register(graph, &domain, value, index)
        };
        require(graph.args(value).iter().enumerate().all(is_at_hand), Ending::OtherPositions)?;

        let keeps_rows = self.reads_late(value, joined) && walks_rows(graph, &domain, value);
        require(!keeps_rows || domain.can_keep_rows(self.device.max_kept_row), Ending::LongRow)?;
        require(!self.forces_base_copy(value, joined), Ending::Overlap)?;

        require(self.size(value, joined).fits_kernel(&domain, self.options), Ending::Full)?;
        let held_bytes: usize = joined.iter().map(|&group| self.drafts[group].size.held_bytes).sum();
        require(self.options.kernel_bytes().is_none_or(|cap| held_bytes <= cap), Ending::MemoryLimit)?;
        Ok(domain)
    }

    /// Whether `value` updates a small region with elements from the same place. Those are better written first.
    fn forces_base_copy(&self, value: ValueId, joined: &[usize]) -> bool {
        let members = joined.iter().flat_map(|&group| &self.drafts[group].group.members).copied();
        self.graph.is(value, Primitive::UpdateSlice)
            && !update::is_large(self.graph, value)
            && !update::is_safe_in_place(self.graph, self.roles, value, members)
    }

    fn size(&self, value: ValueId, joined: &[usize]) -> Size {
        let op = self.graph.op(value);
        let mut size = Size {
            ops: 1,
            loads: SmallVec::new(),
            stores: usize::from(op.demand != Demand::Unseen || is_earlier_part(self.graph, value, 0)),
            reductions: usize::from(reduces(self.graph, value)),
            held_bytes: if op.demand == Demand::Written { self.graph.bytes(value) } else { 0 },
        };
        joined.iter().for_each(|&group| size.add(&self.drafts[group].size));
        let is_outside = |arg: &&Arg| arg.value().is_some_and(|read| !self.is_in(read, joined));
        for &arg in self.graph.args(value).iter().filter(is_outside) {
            size.add_load(Load { arg, varies: self.graph.layout(arg).runs().iter().any(|run| run.1 != 0) });
        }
        size
    }

    fn is_in(&self, value: ValueId, joined: &[usize]) -> bool {
        self.group_of[value.index()].is_some_and(|group| joined.contains(&group))
    }

    fn reads_late(&self, value: ValueId, joined: &[usize]) -> bool {
        self.graph.reads(value).any(|read| self.late[read.index()] && self.is_in(read, joined))
    }
}
