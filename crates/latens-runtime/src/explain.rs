//! Plans the work behind one value, on the caller's thread, without running any of it.

use std::sync::Arc;

use foldhash::HashMap;
use latens_ir::task::Task;
use latens_ir::{Result, Site};
use latens_plan::{Demand, Graph, OpKind, Options, Origin, Stage, Step, ValueId};

use crate::graph::{Hold, Missing, Node, Splices, Window, missing_ancestors};
use crate::hardware::Hardware;
use crate::record::{Shared, Value};
use crate::{call, summary};

/// The most recipes that are followed. A tensor that needs more is shown as an input.
const MAX_RECIPES: usize = 4096;

/// One launch of an [`explain`](Value::explain)ed value.
#[derive(Clone, Debug)]
pub struct ExplainedLaunch {
    /// What kind of task it is.
    pub kind: String,
    /// The user's calls that it computes.
    pub calls: Vec<Site>,
    /// Its stream, from 0.
    pub stream: usize,
    /// What it reads and writes, in all.
    pub bytes: usize,
    /// Why no more ops have joined it, if it is a kernel that some op reads.
    pub ending: Option<String>,
    /// What it reads: a number for each tensor, and its dtype and shape.
    pub reads: Vec<(usize, String)>,
    /// The same for what it writes.
    pub writes: Vec<(usize, String)>,
    /// Its code, unless a library has that.
    pub source: Option<String>,
    /// Whether the worker has it already.
    pub is_handed_over: bool,
}

/// One window behind the value.
struct Part {
    graph: Graph,
    sites: Vec<Site>,
    /// The node of each value that has one, as an address.
    nodes: HashMap<ValueId, *const Node>,
    is_handed_over: bool,
}

impl Value {
    /// The launches of the ops behind it since the user last closed a window, and of the recipes that they need.
    pub fn explain(&self) -> Result<Vec<ExplainedLaunch>> {
        self.check()?;
        let Some(placed) = self.seen() else { return Ok(Vec::new()) };
        // While this is locked no window closes, so the holds of the copy change no plan.
        let mut recorder = self.device.recorder();
        let policy = recorder.policy();
        let open = recorder.window();
        let mut window = match open.made_here(&placed.node) {
            Some(value) => open.extract(&open.ancestors([value], |_| false)),
            None => {
                let mut window = Box::<Window>::default();
                window.push_input(Hold::to(&placed.node), call::site());
                window
            }
        };
        splice_all_recipes(&mut window);
        for value in window.graph.values() {
            let demand = match window.node(value) {
                Some(node) if Arc::ptr_eq(node, &placed.node) => Demand::Written,
                Some(node) if node.uses().has_handles() && !node.uses().is_dropped() => Demand::Held,
                _ => Demand::Unseen,
            };
            window.graph.set_demand(value, demand);
        }
        let nodes = window.graph.values().filter_map(|value| Some((value, Arc::as_ptr(window.node(value)?)))).collect();
        let Window { graph, sites, nodes: holds, .. } = *window;
        drop(holds);
        let mut parts = vec![Part { graph, sites, nodes, is_handed_over: false }];
        for handed in recorder.history.windows().rev() {
            let mut graph = Graph::default();
            graph.copy_from(&handed.graph);
            let nodes = handed.nodes.iter().map(|(value, node)| (*value, node.as_ptr())).collect();
            parts.push(Part { graph, sites: handed.sites.clone(), nodes, is_handed_over: true });
        }
        drop(recorder);

        let limit = policy.limit.map(|limit| limit.try_into().unwrap_or(usize::MAX));
        let options = Options { limit, evicts: policy.evicts(), ..Options::default() };
        let mut wanted = Wanted { numbers: HashMap::from_iter([(Arc::as_ptr(&placed.node), 0)]), count: 1 };
        let launches = parts.into_iter().map(|part| part.launches(&mut wanted, self.device.state(), &options));
        Ok(Vec::from_iter(launches).into_iter().rev().flatten().collect())
    }
}

/// The nodes that later windows need, each with the number that it is shown by.
struct Wanted {
    numbers: HashMap<*const Node, usize>,
    /// The numbers so far.
    count: usize,
}

impl Part {
    /// As the worker would have it.
    fn rewritten(self, shared: &Shared) -> Part {
        let Some(rewrite) = shared.rewrite(&self.graph) else { return self };
        let origins = || rewrite.graph.values().zip(&rewrite.origins);
        let node = |(value, origin): (ValueId, &Origin)| Some((value, *self.nodes.get(&origin.value)?));
        let nodes = origins().filter(|(_, origin)| origin.is_whole).filter_map(node).collect();
        let sites = origins().map(|(_, origin)| self.sites[origin.value.index()]).collect();
        Part { graph: rewrite.graph, sites, nodes, ..self }
    }

    /// Which of `steps` the `wanted` nodes need. The window's inputs that those read become wanted too.
    fn needed_steps(&self, steps: &[Step], wanted: &mut Wanted) -> Vec<bool> {
        let is_wanted = |value| self.nodes.get(&value).is_some_and(|node| wanted.numbers.contains_key(node));
        let mut is_needed = Vec::from_iter(self.graph.values().map(is_wanted));
        let mut needed_steps = vec![false; steps.len()];
        for (step, is_step_needed) in steps.iter().zip(&mut needed_steps).rev() {
            let values = step.members.iter().chain(step.outputs.iter().map(|output| &output.value));
            // The open window has only ops that the value needs, its checks among them.
            *is_step_needed = !self.is_handed_over || values.into_iter().any(|value| is_needed[value.index()]);
            step.inputs.iter().filter(|_| *is_step_needed).for_each(|input| is_needed[input.index()] = true);
        }
        for (&value, &node) in self.nodes.iter().filter(|(value, _)| is_needed[value.index()]) {
            if self.graph.op(value).kind == OpKind::Input {
                wanted.numbers.entry(node).or_insert(wanted.count + value.index());
            }
        }
        needed_steps
    }

    fn launches(self, wanted: &mut Wanted, shared: &Shared, options: &Options) -> Vec<ExplainedLaunch> {
        let part = self.rewritten(shared);
        let plan = latens_plan::plan(&part.graph, options, &shared.properties);
        let is_needed = part.needed_steps(&plan.steps, wanted);
        let Part { graph, sites, nodes, is_handed_over } = part;
        let known = |value| wanted.numbers.get(nodes.get(&value)?).copied();
        let tensor = |value| (known(value).unwrap_or(wanted.count + value.index()), summary::tensor(&graph, value));
        let mut launches = Vec::new();
        let places = plan.stages.iter().flat_map(|stage| (0..stage.steps.len()).map(move |at| (stage, at)));
        for (stage, at) in places.filter(|(stage, at)| is_needed[stage.steps.start + at]) {
            let step = &plan.steps[stage.steps.start + at];
            let launch = |task: &Task| ExplainedLaunch {
                kind: summary::kind(Some(task)),
                calls: summary::calls(step, &sites),
                stream: stage.placements[at].stream,
                bytes: step.bytes(&shared.properties),
                ending: summary::ending(step.ending, &sites),
                reads: step.inputs.iter().copied().map(tensor).collect(),
                writes: step.outputs.iter().map(|output| tensor(output.value)).collect(),
                source: source(task, shared.hardware),
                is_handed_over,
            };
            if let Some((copy, output)) = step.base_copy.as_ref().zip(step.outputs.last())
                && let Some(task) = copy.task.as_ref().filter(|_| !is_donated(&graph, stage, at, copy.base))
            {
                launches.push(ExplainedLaunch {
                    kind: "copy of a tensor that cannot be updated in place".into(),
                    calls: vec![sites[output.value.index()]],
                    bytes: step.copy_bytes(&shared.properties),
                    ending: None,
                    reads: vec![tensor(step.inputs[copy.base])],
                    writes: vec![tensor(output.value)],
                    ..launch(task)
                });
            }
            launches.extend(step.task.as_ref().map(launch));
        }
        wanted.count += graph.len();
        launches
    }
}

/// Whether input number `base` of a stage's step number `at` gives its memory to the last output.
fn is_donated(graph: &Graph, stage: &Stage, at: usize, base: usize) -> bool {
    let blocks = &stage.buffers[at];
    let (base, output) = (blocks[base], blocks[blocks.len() - 1]);
    let is_unseen = stage.blocks[base].input().is_some_and(|value| graph.op(value).demand == Demand::Unseen);
    base == output || (is_unseen && stage.blocks[output].donors.contains(&base))
}

fn splice_all_recipes(window: &mut Window) {
    let mut splices = Splices::default();
    let mut room = MAX_RECIPES;
    for value in window.graph.values().filter(|&value| window.is_input(value)) {
        let missing: Vec<Missing> =
            window.node(value).and_then(|node| missing_ancestors(node, room, |_| true)).unwrap_or_default();
        room -= missing.len();
        splices.insert(value, missing);
    }
    window.splice(splices, |_| Demand::Unseen);
}

/// The CPU interprets a kernel's instructions, so those are its source.
fn source(task: &Task, hardware: Hardware) -> Option<String> {
    match (task, hardware) {
        (_, Hardware::Cuda(ordinal)) => latens_cuda::source(task, ordinal),
        (Task::Fused(bundle), Hardware::Cpu) => Some(bundle.to_string()),
        _ => None,
    }
}
