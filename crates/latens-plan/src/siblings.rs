//! Merges kernels that `fuse` has left apart.
//!
//! Siblings need nothing from each other, but load the same large operands: the two parts of a complex product, or the
//! least and the largest of one array. An epilogue is a small map of a kernel's results, which came after the kernel
//! had been closed.

use latens_ir::Primitive;
use latens_ir::cost::Properties;
use latens_ir::kernel::Level;

use crate::assembly::base_of;
use crate::graph::{Graph, OpKind, ValueId};
use crate::group::{Group, MAX_ACCESSES, MAX_OPS, MAX_REDUCTIONS, reduces};
use crate::role::Role;

/// How many kernels back one looks for a sibling. Each that waits keeps its operands in memory.
const LOOKBACK: usize = 4;
/// An epilogue's elements take at most this many launches to move. Its results are in memory for longer than they were.
const EPILOGUE_LAUNCHES: f64 = 4.0;

/// What is known of a plan once its groups have only the members that they need.
pub struct Siblings<'a> {
    pub graph: &'a Graph,
    pub roles: &'a [Role],
    pub written: &'a [bool],
    pub device: &'a Properties,
}

impl Siblings<'_> {
    /// The groups, in an order in which they can run. The earlier of two siblings waits for the later.
    pub fn merge(&self, groups: Vec<Group>) -> Vec<Group> {
        let mut placed = Vec::<Group>::with_capacity(groups.len());
        for group in groups {
            if let Some((at, both)) = self.as_epilogue(&placed, &group) {
                placed[at] = both;
                continue;
            }
            let mut recent = (placed.len().saturating_sub(LOOKBACK)..placed.len()).rev();
            let sibling = recent.find_map(|at| {
                let (earlier, between) = (&placed[at], &placed[at + 1..]);
                let can_wait = || !between.iter().chain([&group]).any(|later| self.holds_back(earlier, later));
                (self.gains(earlier, &group) && can_wait()).then(|| Some((at, self.merged(earlier, &group)?)))?
            });
            match sibling {
                Some((at, both)) => {
                    placed.remove(at);
                    placed.push(both);
                }
                None => placed.push(group),
            }
        }
        placed
    }

    /// The latest of the kernels that `group` needs, with `group` in it, if it can be its epilogue.
    fn as_epilogue(&self, placed: &[Group], group: &Group) -> Option<(usize, Group)> {
        let graph = self.graph;
        let is_small_map = |&member: &ValueId| {
            matches!(graph.op(member).kind, OpKind::Primitive(Primitive::Map(_)))
                && self.device.time_to_move(graph.bytes(member)) <= EPILOGUE_LAUNCHES * self.device.launch
        };
        if !group.borrowed.is_empty() || !group.members.iter().all(is_small_map) {
            return None;
        }
        let at =
            (placed.len().saturating_sub(LOOKBACK)..placed.len()).rfind(|&at| self.holds_back(&placed[at], group))?;
        let producer = &placed[at];
        let is_alike = producer.domain.count(Level::Element) == group.domain.count(Level::Element);
        let both = (is_alike && producer.borrowed.is_empty()).then(|| self.merged(producer, group))??;
        Some((at, Group { ending: producer.ending, ..both }))
    }

    /// Whether they walk as many elements, and what they both load takes longer than a launch.
    fn gains(&self, earlier: &Group, later: &Group) -> bool {
        let count = later.domain.count(Level::Element);
        if earlier.domain.count(Level::Element) != count {
            return false;
        }
        let mut shared = Vec::from_iter(self.loads(later).into_iter().map(|load| load.0));
        shared.dedup();
        let others = self.loads(earlier);
        shared.retain(|&read| others.iter().any(|load| load.0 == read));
        let bytes = |&read: &ValueId| self.graph.bytes(read).min(count * self.graph.op(read).dtype.size());
        self.device.time_to_move(shared.iter().map(bytes).sum()) > self.device.launch
    }

    /// Whether `earlier` has to run before `later`. An update might overwrite what it reads.
    fn holds_back(&self, earlier: &Group, later: &Group) -> bool {
        later.members.iter().any(|&member| {
            let mut needs = self.graph.reads(member).chain(self.graph.op(member).guard);
            base_of(self.graph, member).is_some() || needs.any(|need| earlier.has(need)) || earlier.has(member)
        })
    }

    /// One kernel for both, if there is one. A map is better off without the order in which a reduction walks.
    fn merged(&self, earlier: &Group, later: &Group) -> Option<Group> {
        let (graph, mut members) = (self.graph, [&earlier.members[..], &later.members].concat());
        members.sort_unstable();
        let is_plain =
            |&member: &ValueId| self.roles[member.index()] == Role::Fusable && base_of(graph, member).is_none();
        let reductions = [earlier, later].map(|group| group.members.iter().filter(|&&at| reduces(graph, at)).count());
        let are_alike = (reductions[0] == 0) == (reductions[1] == 0) && members.iter().all(is_plain);
        if !are_alike || members.len() > MAX_OPS || reductions[0] + reductions[1] > MAX_REDUCTIONS {
            return None;
        }
        let borrowed = [&earlier.borrowed[..], &later.borrowed].concat();
        let both = Group { borrowed, ending: later.ending, ..Group::of(graph, self.roles, &members)? };
        let results = members.iter().filter(|member| self.written[member.index()]).count();
        (self.loads(&both).len() + results <= MAX_ACCESSES && !both.keeps_rows(graph)).then_some(both)
    }

    /// The distinct ones, in order.
    fn loads(&self, group: &Group) -> Vec<(ValueId, Option<usize>)> {
        let mut loads = Vec::from_iter(group.loads(&group.members, self.graph, self.roles));
        loads.sort_unstable();
        loads.dedup();
        loads
    }
}
