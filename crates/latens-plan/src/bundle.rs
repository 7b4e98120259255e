//! Lets kernels with different index spaces share a launch: the parts of a `concat`, or an optimiser's small updates
//! and norms.

use std::ops::Add;

use latens_ir::Primitive;
use latens_ir::cost::{Cost, Properties};
use latens_ir::kernel::Level;

use crate::assembly::base_of;
use crate::graph::{Arg, Graph, OpKind, ValueId};
use crate::group::{Group, MAX_OPS, reduces};
use crate::role::Role;

/// A launch's arguments have room for 512 words. The rest is left for other sizes, which may need more axes.
const MAX_WORDS: usize = 400;
/// A kernel's own words, beside two for each axis: its length, where its blocks end, and some to spare.
const KERNEL_WORDS: usize = 4;
/// Those that say how the rows of a kernel with reductions are divided.
const ROW_WORDS: usize = 8;
/// A reduction has a word for the workspace of each of its sums, and a norm has three.
const REDUCTION_WORDS: usize = 3;
/// How many launches back a small kernel looks for one to share.
const LOOKBACK: usize = 8;

/// What a bundle takes of its limits.
#[derive(Clone, Copy, Default)]
struct Size {
    words: usize,
    ops: usize,
}

impl Add for Size {
    type Output = Size;

    fn add(self, other: Size) -> Size {
        Size { words: self.words + other.words, ops: self.ops + other.ops }
    }
}

/// The groups of one launch, while others are placed.
struct Draft {
    groups: Vec<Group>,
    size: Size,
    /// The launches on the longest path to it, itself included.
    depth: usize,
    /// Whether its kernels are small and update nothing.
    is_light: bool,
    /// The first group that loads a result of its own first one.
    first_to_wait: Option<usize>,
}

/// What is known of a plan once its groups are settled.
pub struct Bundler<'a> {
    pub graph: &'a Graph,
    pub roles: &'a [Role],
    pub is_link: &'a [bool],
    pub written: &'a [bool],
    pub device: &'a Properties,
}

impl Draft {
    /// Whether `other`, which needs nothing from it, can share its launch and hold up no chain of work.
    fn has_room_for(&self, other: &Draft, is_last: bool) -> bool {
        let joint = self.size + other.size;
        let is_ready_in_time = other.depth == self.depth || (other.depth < self.depth && other.first_to_wait.is_none());
        let are_needed_together = is_last && other.first_to_wait == self.first_to_wait;
        self.is_light
            && other.is_light
            && joint.words <= MAX_WORDS
            && joint.ops <= MAX_OPS
            && (is_ready_in_time || are_needed_together)
    }
}

impl Bundler<'_> {
    /// The groups of each launch, in an order in which they can run.
    pub fn bundle(&self, groups: Vec<Group>) -> Vec<Vec<Group>> {
        let mut first_reader = vec![None; self.graph.len()];
        for (at, group) in groups.iter().enumerate().rev() {
            self.loads(group).for_each(|read| first_reader[read.index()] = Some(at));
        }
        let mut made_in: Vec<Option<usize>> = vec![None; self.graph.len()];
        let mut bundles = Vec::<Draft>::new();
        for group in groups {
            let producers = || self.loads(&group).filter_map(|read| made_in[read.index()]);
            let earliest = producers().max().map_or(0, |last| last + 1);
            let own = Draft {
                size: self.size(&group),
                depth: 1 + producers().map(|at| bundles[at].depth).max().unwrap_or(0),
                is_light: self.can_share(&group) && self.is_small(&group) && !self.updates(&group),
                first_to_wait: self.results(&group).filter_map(|result| first_reader[result.index()]).min(),
                groups: Vec::new(),
            };
            let goes_on = |last: &Draft| {
                (last.size + own.size).words <= MAX_WORDS
                    && self.continues(&last.groups, &group)
                    && [&last.groups[0], &group].iter().all(|group| self.can_share(group))
            };
            let mut recent = (earliest.max(bundles.len().saturating_sub(LOOKBACK))..bundles.len()).rev();
            let shared = match bundles.last() {
                Some(last) if goes_on(last) => Some(bundles.len() - 1),
                _ => recent.find(|&at| bundles[at].has_room_for(&own, at + 1 == bundles.len())),
            };
            let at = shared.unwrap_or(bundles.len());
            self.results(&group).for_each(|result| made_in[result.index()] = Some(at));
            match bundles.get_mut(at) {
                Some(bundle) => {
                    bundle.size = bundle.size + own.size;
                    bundle.depth = bundle.depth.max(own.depth);
                }
                None => bundles.push(own),
            }
            bundles[at].groups.push(group);
        }
        bundles.into_iter().map(|bundle| bundle.groups).collect()
    }

    /// The values that a bundle writes, in order. Of its updates, only the last is one.
    pub fn outputs(&self, bundle: &[Group]) -> Vec<ValueId> {
        let last = bundle.iter().flat_map(|group| group.members.last()).max();
        let mut results = Vec::from_iter(bundle.iter().flat_map(|group| self.results(group)));
        results.retain(|result| !self.is_link[result.index()] || Some(result) == last);
        results.sort_unstable();
        results
    }

    /// Whether `group` goes on with the updates of `bundle`, and needs nothing else from it.
    fn continues(&self, bundle: &[Group], group: &Group) -> bool {
        let link = bundle.last().and_then(|last| last.members.last().copied());
        let is_made_there = |read: ValueId| bundle.iter().any(|other| other.has(read) && other.owns(read));
        let base = group.members.iter().find_map(|&member| base_of(self.graph, member));
        base.is_some_and(|base| self.is_link[base.index()])
            && base == link
            && self.loads(group).all(|read| Some(read) == link || !is_made_there(read))
    }

    /// A large reduction is better off with a grid of its own, and one that keeps its rows needs it.
    fn can_share(&self, group: &Group) -> bool {
        let is_fused = |member: &ValueId| !matches!(self.roles[member.index()], Role::Unfused | Role::Allocation);
        group.members.iter().all(is_fused)
            && (self.reductions(group) == 0 || (self.is_small(group) && !group.keeps_rows(self.graph)))
    }

    fn reductions(&self, group: &Group) -> usize {
        group.members.iter().filter(|&&member| reduces(self.graph, member)).count()
    }

    fn updates(&self, group: &Group) -> bool {
        group.members.iter().any(|&member| base_of(self.graph, member).is_some())
    }

    /// Whether its work takes less time than its launch.
    fn is_small(&self, group: &Group) -> bool {
        let bytes: usize = self.loads(group).chain(self.results(group)).map(|value| self.graph.bytes(value)).sum();
        let flops = group.domain.count(Level::Element) as f64 * group.members.len() as f64;
        self.device.time(Cost { bytes: bytes as f64, flops }) <= self.device.launch
    }

    fn loads<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = ValueId> + 'a {
        group.loads(&group.members, self.graph, self.roles).map(|(read, _)| read)
    }

    fn results<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = ValueId> + 'a {
        group.members.iter().copied().filter(|&member| self.written[member.index()] && group.owns(member))
    }

    fn size(&self, group: &Group) -> Size {
        let args = || group.members.iter().flat_map(|&member| self.graph.args(member));
        let mut outside = Vec::from_iter(args().filter(|arg| arg.value().is_some_and(|read| !group.has(read))));
        outside.sort_unstable_by_key(|arg| (arg.value(), arg.offset()));
        outside.dedup();
        let scalars = args().filter(|arg| matches!(arg, Arg::Scalar(..))).count();
        // A gather has its axis, and a check its record.
        let has_two_more = |member: &&ValueId| {
            matches!(self.graph.op(**member).kind, OpKind::Check | OpKind::Primitive(Primitive::Gather(_)))
        };
        let extras = 2 * group.members.iter().filter(has_two_more).count();
        // A source has up to three scalars of its own, and any access an address and its strides.
        let sources = outside.iter().filter_map(|arg| arg.value()).filter(|read| self.roles[read.index()].is_inlined());
        let rank = group.domain.axis_count();
        let accesses = (outside.len() + self.results(group).count()) * (1 + rank);
        let folds = match self.reductions(group) {
            0 => 0,
            count => ROW_WORDS + REDUCTION_WORDS * count,
        };
        let words = KERNEL_WORDS + folds + 2 * rank + accesses + scalars + extras + 3 * sources.count();
        Size { words, ops: group.members.len() }
    }
}
