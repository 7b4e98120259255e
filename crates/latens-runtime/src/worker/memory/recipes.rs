//! Decides which ops become recipes, and which recipes become ops again.

use std::sync::Arc;

use foldhash::HashSet;
use latens_ir::Dispatch;
use latens_plan::{Demand, OpKind, Operand, Plan, Unwritten, ValueId};
use smallvec::SmallVec;

use super::MemoryManager;
use super::checkpoints::keep_checkpoints;
use crate::graph::{Missing, Node, Recipe, RecipeOp, Residence, Splices, Window, missing_ancestors};

/// The most recipes in one window.
const WINDOW_RECIPES: usize = 1024;
/// The most recipes that are fused into a window for one of its inputs.
const SPLICED_RECIPES: usize = 256;
/// A tensor that is recomputed on the way to another stays in memory if it takes no more than this share of the room.
const KEPT_SHARE: usize = 3;

impl MemoryManager {
    /// Gives recipes to a window's results before its plan runs. Those of the user's own ops all get one, if drop is
    /// enabled. Otherwise only those that the plan leaves unwritten do, back to what it does write.
    pub fn attach_recipes(&mut self, window: &mut Window, plan: &Plan, is_recorded: bool) {
        let outputs = || plan.steps.iter().flat_map(|step| &step.outputs).map(|output| output.value);
        if is_recorded && self.policy.keeps_recipes && !window.reads_borrowed() {
            for Unwritten { value, sources, is_widened } in &plan.unwritten {
                let sources = Vec::from_iter(sources.iter().map(|&source| Arc::clone(window.ensure_node(source))));
                let node = window.ensure_node(*value);
                node.state.lock().lineage().is_widened = self.policy.evicts() && *is_widened;
                node.keep(&sources);
            }
            let mut wanted = Vec::from_iter(window.nodes.iter().map(Option::is_some));
            outputs().for_each(|output| wanted[output.index()] = true);
            self.attach(window, wanted.clone(), |_| false);
            // A hold on a result that is fused away would make a recompute write it.
            window.nodes.iter_mut().zip(wanted).filter(|(_, wanted)| !wanted).for_each(|(node, _)| *node = None);
        } else if !plan.unwritten.is_empty() {
            let mut wanted = vec![false; window.len()];
            plan.unwritten.iter().for_each(|unwritten| wanted[unwritten.value.index()] = true);
            let written = HashSet::from_iter(outputs());
            self.attach(window, wanted, |value| written.contains(&value));
        }
    }

    fn attach(&mut self, window: &mut Window, mut wanted: Vec<bool>, is_leaf: impl Fn(ValueId) -> bool) {
        let mut makers = Vec::new();
        for value in window.graph.values().rev().filter(|&value| !is_leaf(value)) {
            if wanted[value.index()] && !window.node(value).is_some_and(|node| node.has_recipe()) {
                window.graph.reads(value).for_each(|read| wanted[read.index()] = true);
                makers.push(value);
            }
        }
        makers.into_iter().rev().for_each(|maker| self.attach_one(window, maker));
    }

    /// Gives a recipe to each result of the op whose first is `value`.
    fn attach_one(&mut self, window: &mut Window, value: ValueId) {
        let op = *window.graph.op(value);
        let OpKind::Primitive(primitive) = op.kind else { return };
        let mut nodes = SmallVec::<[_; 1]>::new();
        for result in window.graph.results(value) {
            nodes.push(Arc::clone(window.ensure_node(result)));
        }
        let mut depth = 0;
        let mut operands = SmallVec::new();
        for index in 0..window.graph.arity(value) {
            operands.push(match window.graph.operand(value, index) {
                Operand::Scalar(bits, dtype) => Operand::Scalar(bits, dtype),
                Operand::Literal(bits, dtype) => Operand::Literal(bits, dtype),
                Operand::Value(read, view) => {
                    let input = Arc::clone(window.ensure_node(read));
                    depth = nodes.iter().map(|node| input.add_dependent(node)).fold(depth, u32::max);
                    Operand::Value(input, view.map(Box::new))
                }
            });
        }
        let device = &self.shared.properties;
        let describe = |node: &Arc<Node>| (node.shape.clone(), node.dtype, Arc::downgrade(node));
        let op = Arc::new(RecipeOp {
            primitive,
            compute: op.compute,
            operands,
            results: nodes.iter().filter(|_| nodes.len() > 1).map(describe).collect(),
            site: window.site(value),
            depth: depth + 1,
            time: device.launch + device.time(window.graph.cost(value, device)),
        });
        for (result, node) in nodes.iter().enumerate() {
            let mut state = node.state.lock();
            if matches!(state.residence, Residence::Recorded) {
                state.residence = Residence::Absent;
            }
            let lineage = state.lineage();
            lineage.born = self.evictable.next_birth();
            let replaced = lineage.recipe.replace(Recipe { op: op.clone(), result });
            drop(state);
            drop(replaced);
            self.evictable.list(node);
        }
    }

    /// Notes that an op or a read needs a tensor that is not in memory.
    pub fn note_miss(&mut self, node: &Node) {
        self.evictable.note_miss(node);
    }

    /// The windows that recompute `target`, from the last to run to the first.
    #[allow(clippy::vec_box, reason = "each window is passed on in its box")]
    pub fn rebuild(&mut self, target: &Arc<Node>) -> Vec<Box<Window>> {
        let missing = missing_ancestors(target, usize::MAX, |_| true).unwrap_or_default();
        if self.policy.evicts() {
            keep_checkpoints(&missing);
        }
        let demand = |item: &Missing| {
            let is_target = Arc::ptr_eq(&item.node, target);
            let demand = self.demand(item, is_target);
            // A window that has fused an intermediate's recipe in holds it too, but needs no copy in memory.
            let may_stay_fused = self.policy.evicts() && missing.len() <= WINDOW_RECIPES && !is_target;
            if may_stay_fused && item.node.state.lock().is_intermediate() { Demand::Unseen } else { demand }
        };
        // The last is built first, so that its holds show the earlier ones what to write.
        missing.chunks(WINDOW_RECIPES).rev().map(|piece| Window::from_recipes(piece, demand)).collect()
    }

    /// Replaces each input that is not in memory by its recipe, where that can fuse with its readers. Returns the values
    /// that this has added.
    pub fn splice_recipes(&mut self, window: &mut Window) -> Vec<ValueId> {
        let mut splices = Splices::default();
        let mut total = 0;
        // Under a limit, recomputing just before the step that needs it keeps the least in memory.
        let stays_out = |node: &Node| self.policy.evicts() && self.is_worth_writing(node);
        for value in window.graph.values().filter(|&value| window.is_input(value)) {
            let Some(node) = window.node(value) else { continue };
            if node.is_resident() || total > WINDOW_RECIPES || stays_out(node) {
                continue;
            }
            let follows = |node: &Node| {
                let was_written = node.state.lock().was_written();
                !(was_written && stays_out(node))
            };
            let fuses = |item: &Missing| item.recipe.op.primitive.dispatch() == Dispatch::Fused;
            let missing = missing_ancestors(node, SPLICED_RECIPES, follows).unwrap_or_default();
            if !missing.is_empty() && missing.iter().all(fuses) {
                total += missing.len();
                splices.insert(value, missing);
            }
        }
        if splices.is_empty() { Vec::new() } else { window.splice(splices, |item| self.demand(item, false)) }
    }

    /// Whether a node that is recomputed, and that its window holds, is to be written. It also counts the recompute.
    fn demand(&self, Missing { node, recipe }: &Missing, is_target: bool) -> Demand {
        let uses = node.uses();
        let reads_memory = recipe.inputs().next().is_some();
        let is_wanted = uses.holds() > 1 || ((uses.has_handles() || node.state.lock().is_kept()) && !uses.is_dropped());
        let is_counted = is_target || (reads_memory && (is_wanted || uses.has_handles()));
        self.shared.ledger.counters.recomputes.add(is_counted.into());
        if is_target || (is_wanted && reads_memory && self.is_worth_writing(node)) {
            Demand::Written
        } else {
            Demand::Unseen
        }
    }

    /// Whether a node that is recomputed on the way to something else should stay in memory.
    fn is_worth_writing(&self, node: &Node) -> bool {
        let room = self.budget().saturating_sub(if self.policy.keeps_recipes { 0 } else { self.bytes_in_use() });
        let is_widened = || node.state.lock().lineage.as_ref().is_some_and(|lineage| lineage.is_widened);
        node.bytes() <= room / KEPT_SHARE && !(self.policy.evicts() && is_widened())
    }
}
