//! Turns ops into recipes, and recipes back into ops.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use latens_plan::{Demand, OpKind, Operand, Plan, ValueId};
use smallvec::SmallVec;

use super::Worker;
use super::frame::{Frame, Purpose};
use crate::node::{Hold, Node, Recipe};
use crate::window::{Ops, estimate_work};

/// A tensor in memory that is this far down a chain of recipes keeps none, which ends the chain.
const MAX_DEPTH: u32 = 1 << 15;
/// The most recipes in one frame.
const FRAME_RECIPES: usize = 1024;
/// The most recipes that are fused into a window for one of its inputs.
const SPLICED_RECIPES: usize = 256;

impl Worker {
    /// Gives every result of the frame its recipe, if that is still owed.
    pub(super) fn pay_recipes(&mut self, frame: &mut Frame) {
        if !std::mem::take(&mut frame.owes_recipes) {
            return;
        }
        let mut wanted: Vec<_> = frame.ops.nodes.iter().map(Option::is_some).collect();
        for output in frame.remaining_steps().iter().flat_map(|step| &step.outputs) {
            wanted[output.value.index()] = true;
        }
        self.attach_recipes(frame, wanted.clone(), |_| false);
        // A hold on a result that is fused away would make a recompute write it.
        frame.ops.nodes.iter_mut().zip(wanted).filter(|(_, wanted)| !wanted).for_each(|(node, _)| *node = None);
    }

    /// Gives recipes to the results that the plan leaves unwritten, back to what it does write.
    pub(super) fn attach_unwritten_recipes(&mut self, frame: &mut Frame, plan: &Plan) {
        let mut wanted = vec![false; frame.ops.len()];
        plan.unwritten.iter().for_each(|unwritten| wanted[unwritten.value.index()] = true);
        let written: HashSet<_> = plan.steps.iter().flat_map(|step| &step.outputs).map(|output| output.value).collect();
        self.attach_recipes(frame, wanted, |value| written.contains(&value));
    }

    fn attach_recipes(&mut self, frame: &mut Frame, mut wanted: Vec<bool>, is_leaf: impl Fn(ValueId) -> bool) {
        let made_by = |frame: &Frame, value: ValueId| {
            let structure = &frame.ops.graph.structure;
            let maker = if let OpKind::Same(first) = structure.op(value).kind { first } else { value };
            let has_one =
                frame.ops.nodes[value.index()].as_ref().is_some_and(|node| node.state.lock().recipe().is_some());
            match structure.op(maker).kind {
                OpKind::Primitive(primitive) if !has_one && !is_leaf(value) => Some((maker, primitive)),
                _ => None,
            }
        };
        let mut makers = Vec::new();
        for value in frame.ops.graph.structure.values().rev() {
            if let Some((maker, primitive)) = wanted[value.index()].then(|| made_by(frame, value)).flatten() {
                frame.ops.graph.structure.op(maker).reads().for_each(|read| wanted[read.index()] = true);
                makers.push((value, maker, primitive));
            }
        }
        for (value, maker, primitive) in makers.into_iter().rev() {
            let node = Arc::clone(frame.node(value));
            let operands: SmallVec<[_; 3]> = frame.ops.graph.operands(maker).collect();
            let mut depth = 0;
            let mut link = |&read: &ValueId| {
                let input = Arc::clone(frame.node(read));
                depth = depth.max(add_dependent(&input, &node));
                input
            };
            let operands: SmallVec<[_; 2]> =
                operands.iter().map(|operand| operand.rename(&mut link, |view| Box::new(view.clone()))).collect();
            let first_shape = match operands.first() {
                Some(Operand::Value(input, view)) => view.as_ref().map_or(&input.shape[..], |view| &view.shape),
                _ => &[],
            };
            let work = estimate_work(primitive, &node.shape, first_shape);
            let (compute, site) = (frame.ops.graph.structure.op(maker).compute, frame.ops.sites[value.index()]);
            let recipe = Recipe { primitive, compute, operands, site, depth: depth + 1, work };
            let mut state = node.state.lock();
            (state.history().recipe, state.history().born) = (Some(recipe), self.evictable.next_birth());
            drop(state);
            self.evictable.adopt(&node);
        }
    }

    /// Pushes the frames that recompute `target`, with the first to run on top.
    pub(super) fn push_recompute_frames(&mut self, target: &Arc<Node>) {
        let missing = missing_ancestors(target, usize::MAX, |_| true).unwrap_or_default();
        // The last piece is built first, so that its holds show the earlier ones what to write.
        for piece in missing.chunks(FRAME_RECIPES).rev() {
            let mut builder = Builder::default();
            for (node, recipe) in piece {
                // A frame that has fused an intermediate's recipe in holds it too, but needs no copy in memory.
                let stays_fused =
                    self.policy.evicts() && missing.len() <= FRAME_RECIPES && node.state.lock().is_intermediate();
                let value = builder.recipe(self, Hold::to(node), recipe, Arc::ptr_eq(node, target));
                if stays_fused && !Arc::ptr_eq(node, target) {
                    builder.ops.graph.structure.ops[value.index()].demand = Demand::Unseen;
                }
            }
            self.frames.push(Frame::new(builder.ops, Purpose::Recompute));
        }
    }

    /// Replaces each input that is not in memory by its recipe, where that can fuse with its readers.
    pub(super) fn splice_recipes(&mut self, frame: &mut Frame) {
        let (mut splices, mut total) = (HashMap::default(), 0);
        for (at, (op, node)) in frame.ops.graph.structure.ops.iter().zip(&frame.ops.nodes).enumerate() {
            let (OpKind::Input, Some(node)) = (op.kind, node) else { continue };
            // Under a limit, recomputing just before the step that needs it keeps the least in memory.
            let stays_out = |node: &Node| self.policy.evicts() && self.is_worth_writing(node);
            if node.is_resident() || total > FRAME_RECIPES || stays_out(node) {
                continue;
            }
            let follows = |node: &Node| !(was_written(node) && stays_out(node));
            let fuses = |(_, recipe): &(Arc<Node>, Recipe)| recipe.primitive.fuses();
            if let Some(missing) =
                missing_ancestors(node, SPLICED_RECIPES, follows).filter(|m| !m.is_empty() && m.iter().all(fuses))
            {
                total += missing.len();
                splices.insert(at, missing);
            }
        }
        if splices.is_empty() {
            return;
        }
        let (mut builder, old) = (Builder::default(), std::mem::take(&mut frame.ops));
        let mut places: Vec<ValueId> = Vec::with_capacity(old.len());
        // An input may be an ancestor of another, so all of the old holds go before any is counted.
        let nodes: Vec<_> = old.nodes.into_iter().map(|hold| hold.map(|hold| builder.keep(hold))).collect();
        for (value, node) in old.graph.structure.values().zip(nodes) {
            let (op, site) = (old.graph.structure.op(value), old.sites[value.index()]);
            for (node, recipe) in splices.remove(&value.index()).into_iter().flatten() {
                if !builder.places.contains_key(&Arc::as_ptr(&node)) {
                    let hold = builder.hold(&node);
                    frame.spliced.push(builder.recipe(self, hold, &recipe, false));
                }
            }
            let place = match &node {
                Some(node) if op.kind == OpKind::Input => builder.value_of(node, site),
                _ => {
                    let place = builder.ops.push_copy(&old.graph, value, site, |read| places[read.index()]);
                    builder.ops.nodes[place.index()] = node.map(|node| builder.hold(&node));
                    place
                }
            };
            places.push(place);
        }
        frame.checks.iter_mut().for_each(|(check, ..)| *check = places[check.index()]);
        frame.ops = builder.ops;
    }

    /// Whether a node that is recomputed on the way to something else should stay in memory.
    fn is_worth_writing(&self, node: &Node) -> bool {
        let room =
            if self.policy.keeps_recipes { self.budget() } else { self.budget().saturating_sub(self.bytes_in_use()) };
        let is_widened = || node.state.lock().history.as_ref().is_some_and(|history| history.is_widened);
        node.bytes() <= room / 3 && !(self.policy.evicts() && is_widened())
    }
}

fn was_written(node: &Node) -> bool {
    node.state.lock().history.as_ref().is_some_and(|history| history.last_use > 0)
}

/// Notes that the recipe of `dependent` reads `input`, and returns the depth of `input`.
fn add_dependent(input: &Arc<Node>, dependent: &Arc<Node>) -> u32 {
    input.mark_in_recipe();
    let mut state = input.state.lock();
    let dependents = &mut state.history().dependents;
    if dependents.len() == dependents.capacity() && dependents.len() >= 8 {
        dependents.retain(|dependent| dependent.strong_count() > 0);
        dependents.reserve(dependents.len());
    }
    dependents.push(Arc::downgrade(dependent));
    state.recipe().map_or(0, |recipe| recipe.depth)
}

/// Whether a node in memory should give up this recipe.
pub fn is_too_deep(recipe: &Recipe) -> bool {
    recipe.depth > MAX_DEPTH
}

/// `target` and the nodes behind it that are not in memory and that it `follows`, each after its inputs,
/// unless there are more than `most`.
pub fn missing_ancestors(
    target: &Arc<Node>,
    most: usize,
    follows: impl Fn(&Node) -> bool,
) -> Option<Vec<(Arc<Node>, Recipe)>> {
    let (mut missing, mut seen) = (Vec::new(), HashSet::default());
    let mut stack = vec![(target.clone(), None)];
    while let Some((node, recipe)) = stack.pop() {
        if let Some(recipe) = recipe {
            missing.push((node, recipe));
            continue;
        }
        if !follows(&node) {
            continue;
        }
        let recipe = {
            let state = node.state.lock();
            state.recipe().filter(|_| state.storage.is_none() && seen.insert(Arc::as_ptr(&node))).cloned()
        };
        if seen.len() > most {
            return None;
        }
        if let Some(recipe) = recipe {
            let inputs: SmallVec<[_; 3]> = recipe.inputs().rev().map(|input| (input.clone(), None)).collect();
            stack.push((node, Some(recipe)));
            stack.extend(inputs);
        }
    }
    Some(missing)
}

/// Builds ops from nodes that other threads may be recording with, so it cannot use their hints.
#[derive(Default)]
struct Builder {
    ops: Ops,
    places: HashMap<*const Node, ValueId>,
    /// Holds that are handed over, so that each node has just one from these ops.
    kept: HashMap<*const Node, Hold>,
}

impl Builder {
    fn keep(&mut self, hold: Hold) -> Arc<Node> {
        let node = Arc::clone(&hold);
        self.kept.insert(Arc::as_ptr(&node), hold);
        node
    }

    fn hold(&mut self, node: &Arc<Node>) -> Hold {
        self.kept.remove(&Arc::as_ptr(node)).unwrap_or_else(|| Hold::to(node))
    }

    fn value_of(&mut self, node: &Arc<Node>, site: latens_ir::Site) -> ValueId {
        if let Some(&place) = self.places.get(&Arc::as_ptr(node)) {
            return place;
        }
        let hold = self.hold(node);
        let place = self.ops.push_input(hold, site);
        if node.uses().has_handles() {
            self.ops.graph.structure.ops[place.index()].demand = Demand::Held;
        }
        self.places.insert(Arc::as_ptr(node), place);
        place
    }

    fn recipe(&mut self, worker: &Worker, node: Hold, recipe: &Recipe, is_target: bool) -> ValueId {
        let operands: SmallVec<[_; 3]> = recipe
            .operands
            .iter()
            .map(|operand| operand.rename(|input| self.value_of(input, recipe.site), |view| &**view))
            .collect();
        let place =
            self.ops.push(OpKind::Primitive(recipe.primitive), recipe.compute, &node.shape, &operands, recipe.site);
        let (uses, reads_memory) = (node.uses(), recipe.inputs().next().is_some());
        let is_wanted = uses.holds() > 1 || ((uses.has_handles() || node.state.lock().is_kept()) && !uses.is_dropped());
        if is_target || (is_wanted && reads_memory && worker.is_worth_writing(&node)) {
            self.ops.graph.structure.ops[place.index()].demand = Demand::Written;
        }
        worker
            .shared
            .counters
            .recomputes
            .add(usize::from(is_target || (reads_memory && (is_wanted || uses.has_handles()))));
        self.places.insert(Arc::as_ptr(&node), place);
        self.ops.nodes[place.index()] = Some(node);
        place
    }
}
