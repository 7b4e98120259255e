//! Fits a plan to a graph that has the same structure, and other sizes or offsets.
//!
//! A plan's choices stay: which ops share a kernel, what is written, its streams and its slots. The steps that a change
//! touches are lowered again. That checks each fact that those choices rely on, so a plan that does not fit never runs.
//! A model's layers are alike, so only one step of each class is lowered.

use foldhash::HashMap;
use latens_ir::cost::Properties;
use latens_ir::kernel::{Kernel, VECTOR};
use latens_ir::layout::numel;
use latens_ir::task::Task;
use latens_ir::{DType, Dims};
use smallvec::SmallVec;

use crate::graph::{Arg, Graph, OpKind, ShapeId, Sizes, ValueId, ViewId};
use crate::group::Group;
use crate::lower::lower;
use crate::options::Options;
use crate::role::Role;
use crate::step::Step;
use crate::{assembly, update};

/// A plan's costs are near enough for tensors that are this many times larger or smaller than it was made for.
const MAX_RATIO: usize = 2;
/// Below this many elements no cost counts beside a launch's, so all sizes are alike.
const NEGLIGIBLE: usize = 1 << 13;

/// What a plan keeps, to be fitted to other sizes.
#[derive(Debug, Default)]
pub struct Resizer {
    roles: Vec<Role>,
    /// The sizes that the plan was made for.
    sizes: Sizes,
    /// Below this many elements, sizes are alike.
    negligible: usize,
    /// That of the device.
    max_kept_row: usize,
    /// That of each step.
    class_of: Vec<usize>,
    classes: Vec<Class>,
}

/// The shapes and views that some steps have in common. Those steps have equal tasks at any sizes.
#[derive(Debug, Default)]
struct Class {
    shapes: Vec<ShapeId>,
    views: Vec<ViewId>,
}

/// What the tasks of a plan's steps assume of a graph's offsets: some numbers for each step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffsetFacts {
    numbers: Vec<isize>,
    ends: Vec<usize>,
}

/// The steps whose tasks change.
#[derive(Default)]
pub struct Resized {
    /// One step of each class, lowered again. Only its tasks are of use.
    pub lowered: Vec<Step>,
    /// The number of each step that changes, and its place in `lowered`.
    pub changes: Vec<(usize, usize)>,
}

/// One item of what decides a step's tasks. Values are numbered within the step.
#[derive(PartialEq, Eq, Hash)]
enum Trait {
    Member { kind: OpKind, compute: DType, shape: ShapeId, is_output: bool },
    Scalar,
    Read { value: usize, shape: ShapeId, view: Option<ViewId> },
}

impl OffsetFacts {
    /// Those of a graph, for the `steps` of a plan for its structure.
    pub fn of(graph: &Graph, steps: &[Step]) -> OffsetFacts {
        let mut facts = OffsetFacts { numbers: Vec::new(), ends: Vec::with_capacity(steps.len()) };
        for step in steps {
            if matches!(step.task, Some(Task::Fused(_))) {
                let offsets = step.offsets.iter().flatten();
                facts.numbers.extend(offsets.map(|&at| isize::from(graph.offset(at).is_multiple_of(VECTOR))));
            }
            if let Some(output) = step.outputs.last().filter(|_| step.base_copy.is_some()) {
                update::note_offsets(graph, output.value, &step.base_reads, &mut facts.numbers);
                facts.numbers.push(are_updates_apart(graph, step).into());
            }
            facts.ends.push(facts.numbers.len());
        }
        facts
    }

    fn of_step(&self, at: usize) -> &[isize] {
        &self.numbers[at.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[at]]
    }
}

impl Resizer {
    pub(crate) fn new(
        graph: &Graph,
        roles: Vec<Role>,
        steps: &[Step],
        options: &Options,
        device: &Properties,
    ) -> Resizer {
        let mut classes = Vec::new();
        let mut known = HashMap::default();
        let mut class_of = Vec::new();
        for step in steps {
            let key = (traits(graph, step), Vec::from_iter(step.tasks()));
            class_of.push(*known.entry(key).or_insert_with_key(|(traits, _)| {
                classes.push(Class::of(traits));
                classes.len() - 1
            }));
        }
        // Under a limit, even small tensors count.
        let negligible = if options.limit.is_some() { 1 } else { NEGLIGIBLE };
        Resizer {
            roles,
            sizes: graph.sizes().clone(),
            negligible,
            max_kept_row: device.max_kept_row,
            class_of,
            classes,
        }
    }

    /// Whether the plan's choices are still good ones. An op's role depends only on which tensors are empty.
    pub fn suits(&self, sizes: &Sizes) -> bool {
        let is_near = |(planned, shape): (&Dims, &Dims)| {
            let least = numel(planned).min(numel(shape));
            let most = numel(planned).max(numel(shape));
            most == 0 || (least > 0 && most <= MAX_RATIO * least.max(self.negligible))
        };
        let views = self.sizes.views.iter().zip(&sizes.views).map(|(planned, view)| (&planned.shape, &view.shape));
        self.sizes.shapes.iter().zip(&sizes.shapes).chain(views).all(is_near)
    }

    /// The changes that take tasks which were made for `old` sizes and facts to `graph` and its `facts`, if the plan's
    /// `steps` are still right there.
    pub fn resize(
        &self,
        steps: &[Step],
        (old_sizes, old_facts): (&Sizes, &OffsetFacts),
        graph: &Graph,
        facts: &OffsetFacts,
    ) -> Option<Resized> {
        if !self.suits(graph.sizes()) {
            return None;
        }
        let has_changed = Vec::from_iter(self.classes.iter().map(|class| class.differs(old_sizes, graph.sizes())));
        let mut resized = Resized::default();
        let mut places = HashMap::<(usize, &[isize]), usize>::default();
        for (at, (step, &class)) in steps.iter().zip(&self.class_of).enumerate() {
            if !has_changed[class] && old_facts.of_step(at) == facts.of_step(at) {
                continue;
            }
            let place = *places.entry((class, facts.of_step(at))).or_insert(resized.lowered.len());
            if place == resized.lowered.len() {
                resized.lowered.push(self.lower_again(graph, step)?);
            }
            let mut outputs = step.outputs.iter().zip(&resized.lowered[place].outputs);
            if !outputs.all(|(planned, new)| planned.donors.iter().all(|donor| new.donors.contains(donor))) {
                return None;
            }
            resized.changes.push((at, place));
        }
        Some(resized)
    }

    /// The step at the graph's sizes, if its ops still fit one kernel that takes the same arguments.
    fn lower_again(&self, graph: &Graph, step: &Step) -> Option<Step> {
        let group = |members: &Vec<ValueId>| Group::of(graph, &self.roles, members);
        let groups = step.groups.iter().map(group).collect::<Option<Vec<_>>>()?;
        let results = Vec::from_iter(step.outputs.iter().map(|output| output.value));
        let new = lower(graph, &self.roles, &groups, &results);
        let keeps_rows =
            matches!(&new.task, Some(Task::Fused(bundle)) if bundle.kernels.iter().any(Kernel::keeps_rows));
        let can_keep_rows = matches!(&groups[..], [group] if group.domain.can_keep_rows(self.max_kept_row));
        let has_same_arguments =
            new.inputs == step.inputs && new.offsets == step.offsets && new.scalars == step.scalars;
        let fits = (!keeps_rows || can_keep_rows) && are_updates_apart(graph, step);
        (has_same_arguments && fits).then_some(new)
    }
}

/// Whether a step has at most one update, or else none that overlap.
fn are_updates_apart(graph: &Graph, step: &Step) -> bool {
    let Some(last) = step.outputs.last().map(|output| output.value) else { return true };
    let is_chain = assembly::base_of(graph, last).is_some_and(|base| step.members.binary_search(&base).is_ok());
    !is_chain || assembly::writes_once(graph, last)
}

impl Class {
    fn of(traits: &[Trait]) -> Class {
        let mut class = Class::default();
        for item in traits {
            if let Trait::Member { shape, .. } | Trait::Read { shape, .. } = item {
                class.shapes.push(*shape);
            }
            if let Trait::Read { view, .. } = item {
                class.views.extend(view);
            }
        }
        class.shapes.sort_unstable();
        class.shapes.dedup();
        class
    }

    fn differs(&self, old: &Sizes, new: &Sizes) -> bool {
        self.shapes.iter().any(|id| old.shapes[id.index()] != new.shapes[id.index()])
            || self.views.iter().any(|id| old.views[id.index()] != new.views[id.index()])
    }
}

fn traits(graph: &Graph, step: &Step) -> Vec<Trait> {
    let mut outside = SmallVec::<[ValueId; 8]>::new();
    let mut number = |read: ValueId| {
        step.members.binary_search(&read).unwrap_or_else(|_| {
            outside.extend((!outside.contains(&read)).then_some(read));
            step.members.len() + outside.iter().position(|&known| known == read).expect("it is there now")
        })
    };
    let mut traits = Vec::new();
    for &member in &step.members {
        let op = graph.op(member);
        let is_output = step.outputs.iter().any(|output| output.value == member);
        traits.push(Trait::Member { kind: op.kind, compute: op.compute, shape: op.shape, is_output });
        traits.extend(graph.args(member).iter().map(|&arg| match arg {
            Arg::Scalar(..) | Arg::Literal(..) => Trait::Scalar,
            Arg::Whole(read) => Trait::Read { value: number(read), shape: graph.op(read).shape, view: None },
            Arg::View(read, view, _) => {
                Trait::Read { value: number(read), shape: graph.op(read).shape, view: Some(view) }
            }
        }));
    }
    traits
}
