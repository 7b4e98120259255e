//! Plans the work behind one value, on the caller's thread, without running any of it.

use std::sync::Arc;

use foldhash::HashMap;
use latens_ir::task::Task;
use latens_ir::{Result, Site};
use latens_plan::{Demand, OpKind, Plan, Schedule, ValueId};
use smallvec::SmallVec;

use crate::hardware::Hardware;
use crate::node::Node;
use crate::value::Value;
use crate::window::Ops;
use crate::{call, summary, worker};

/// The most recipes that are followed. A tensor that needs more is shown as an input.
const MAX_RECIPES: usize = 4096;

/// One launch of an [`explain`](Value::explain)ed value.
#[derive(Clone, Debug)]
pub struct Launch {
    /// What kind of task it is.
    pub kind: String,
    /// The user's calls that it computes.
    pub calls: Vec<Site>,
    /// Its stream, from 0.
    pub stream: usize,
    /// What it reads: a number for each tensor, and its dtype and shape.
    pub reads: Vec<(usize, String)>,
    /// The same for what it writes.
    pub writes: Vec<(usize, String)>,
    /// Its code, unless a library has that.
    pub source: Option<String>,
}

/// A copy of some ops, which holds no node and so changes no plan.
#[derive(Default)]
struct Sketch {
    ops: Ops,
    places: HashMap<*const Node, ValueId>,
    /// Keeps the addresses in `places` apart.
    nodes: Vec<Arc<Node>>,
}

impl Value {
    /// The launches of the ops behind it that are yet to be handed over, and of the recipes that they need.
    pub fn explain(&self) -> Result<Vec<Launch>> {
        self.check()?;
        let Some(placed) = self.seen() else { return Ok(Vec::new()) };
        let (mut sketch, recorder) = (Sketch::default(), self.device.recorder());
        let last = sketch.ancestry(recorder.window(), &placed.node);
        drop(recorder);
        let Ops { mut graph, sites, .. } = sketch.ops;
        graph.structure.ops[last.index()].demand = Demand::Written;
        graph.merge_repeats();
        let (structure, hardware) = (&graph.structure, self.device.hardware());
        let plan: Plan = latens_plan::plan(structure);
        let schedule: Option<Schedule> = latens_plan::schedule(structure, &plan).filter(|schedule| {
            let is_whole = schedule.bytes(structure, &plan) <= worker::MAX_WHOLE_BYTES;
            is_whole && hardware != Hardware::Cpu && self.device.memory_limit().is_none()
        });
        let tensor = |value: ValueId| (value.index(), summary::tensor(structure, value));
        let launch = |(at, step): (usize, &latens_plan::Step)| Launch {
            kind: summary::kind(step),
            calls: summary::calls(step, &sites),
            stream: schedule.as_ref().map_or(0, |schedule| schedule.placements[at].lane),
            reads: step.inputs.iter().copied().map(tensor).collect(),
            writes: step.outputs.iter().map(|output| tensor(output.value)).collect(),
            source: step.task.as_ref().and_then(|task| source(task, hardware)),
        };
        Ok(plan.steps.iter().enumerate().map(launch).collect())
    }
}

/// The CPU interprets a kernel's instructions, so those are its source.
fn source(task: &Task, hardware: Hardware) -> Option<String> {
    match (task, hardware) {
        (_, Hardware::Cuda(_)) => latens_cuda::source(task),
        (Task::Fused(kernel), Hardware::Cpu) => Some(kernel.to_string()),
        _ => None,
    }
}

impl Sketch {
    /// Copies the ops of `window` that `node` needs, and returns its place.
    fn ancestry(&mut self, window: &crate::window::Window, node: &Arc<Node>) -> ValueId {
        let Ops { graph, nodes, sites } = &window.ops;
        let Some(last) = window.ops.made_here(node) else { return self.outside(node) };
        let (mut needed, mut guards) = (vec![false; nodes.len()], window.guards.iter().rev().peekable());
        needed[last.index()] = true;
        for value in graph.structure.values().rev() {
            if let Some(guard) = guards.next_if(|guard| guard.guarded == value) {
                needed[guard.check.index()] = needed[value.index()];
            }
            if needed[value.index()] {
                graph.structure.op(value).reads().for_each(|read| needed[read.index()] = true);
            }
        }
        let mut places = vec![last; nodes.len()];
        for value in graph.structure.values().filter(|value| needed[value.index()]) {
            let node = nodes[value.index()].as_deref();
            let place = match node.filter(|_| graph.structure.op(value).kind == OpKind::Input) {
                Some(input) => self.outside(input),
                None => self.ops.push_copy(graph, value, sites[value.index()], |read| places[read.index()]),
            };
            node.into_iter().for_each(|node| self.note_handles(node, place));
            places[value.index()] = place;
        }
        places[last.index()]
    }

    /// The place of a node from outside the window, after its recipe if it is not in memory.
    fn outside(&mut self, node: &Arc<Node>) -> ValueId {
        let room = MAX_RECIPES.saturating_sub(self.nodes.len());
        for (node, recipe) in worker::missing_ancestors(node, room, |_| true).unwrap_or_default() {
            if !self.places.contains_key(&Arc::as_ptr(&node)) {
                let operands = recipe.operands.iter();
                let operands: SmallVec<[_; 3]> =
                    operands.map(|operand| operand.rename(|input| self.input(input), |view| &**view)).collect();
                let kind = OpKind::Primitive(recipe.primitive);
                let place = self.ops.push(kind, recipe.compute, &node.shape, &operands, recipe.site);
                self.remember(&node, place);
            }
        }
        self.input(node)
    }

    fn input(&mut self, node: &Arc<Node>) -> ValueId {
        self.places.get(&Arc::as_ptr(node)).copied().unwrap_or_else(|| {
            let place = self.ops.push(OpKind::Input, node.dtype, &node.shape, &[], call::site());
            self.remember(node, place);
            place
        })
    }

    fn remember(&mut self, node: &Arc<Node>, place: ValueId) {
        self.note_handles(node, place);
        self.places.insert(Arc::as_ptr(node), place);
        self.nodes.push(node.clone());
    }

    fn note_handles(&mut self, node: &Node, place: ValueId) {
        if node.uses().has_handles() && !node.uses().is_dropped() {
            self.ops.graph.structure.ops[place.index()].demand = Demand::Held;
        }
    }
}
