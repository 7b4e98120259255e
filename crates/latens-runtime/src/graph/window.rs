//! A window: the ops that are planned together, with the nodes that they read and make.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::{HashMap, HashSet};
use latens_ir::{Layout, Site};
use latens_plan::{Anchors, Demand, Graph, NewOp, OpKind, Operand, Origin, Rewrite, ValueId};
use smallvec::SmallVec;

use super::failure::Check;
use super::node::{Node, Residence};
use super::uses::{Hold, SpareNodes};

/// An operand that names its node.
pub type NodeOperand<'a> = Operand<&'a Arc<Node>, &'a Layout>;

/// A graph, and the node and the site of each of its values.
#[derive(Default)]
pub struct Window {
    pub graph: Graph,
    /// A value that nobody can see has no node, until one is needed to carry its storage.
    pub nodes: Vec<Option<Hold>>,
    pub sites: Vec<Site>,
    /// What each check op reports to, in order.
    pub checks: Vec<(ValueId, Arc<Check>)>,
}

impl Window {
    #[inline]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        self.graph.clear();
        self.nodes.clear();
        self.sites.clear();
        self.checks.clear();
    }

    /// Appends an op. Its node, if it is to have one, goes into `nodes` afterwards.
    pub fn push(&mut self, op: NewOp, site: Site) -> ValueId {
        self.push_inlined(op, site)
    }

    /// See [`Graph::push_inlined`].
    #[inline(always)]
    pub fn push_inlined(&mut self, op: NewOp, site: Site) -> ValueId {
        self.nodes.push(None);
        self.sites.push(site);
        self.graph.push_inlined(op)
    }

    pub fn push_input(&mut self, hold: Hold, site: Site) -> ValueId {
        let value = self.push(NewOp::new(OpKind::Input, hold.dtype, &hold.shape, &[]), site);
        self.nodes[value.index()] = Some(hold);
        value
    }

    /// Appends a copy of an op of `other`, without its node. `place` finds what it reads here, and its guard if that
    /// is here.
    pub(super) fn push_copy(
        &mut self,
        other: &Window,
        value: ValueId,
        place: impl Fn(ValueId) -> Option<ValueId>,
    ) -> ValueId {
        let op = other.graph.op(value);
        let owned: SmallVec<[_; 3]> = other.graph.operands(value).collect();
        let rename = |&read: &ValueId| place(read).expect("operands are placed first");
        let operands: SmallVec<[_; 3]> = owned.iter().map(|operand| operand.rename(rename, |view| view)).collect();
        let new = NewOp::new(op.kind, op.dtype, other.graph.shape(value), &operands);
        let copy = self.push(NewOp { compute: op.compute, guard: op.guard.and_then(&place), ..new }, other.site(value));
        self.graph.set_demand(copy, op.demand);
        if op.kind == OpKind::Check {
            self.checks.push((copy, other.check(value).clone()));
        }
        copy
    }

    pub fn site(&self, value: ValueId) -> Site {
        self.sites[value.index()]
    }

    /// The node of `value`, if it has one.
    #[inline]
    pub fn node(&self, value: ValueId) -> Option<&Hold> {
        self.nodes[value.index()].as_ref()
    }

    /// The node of `value`, made now if it had none.
    pub fn ensure_node(&mut self, value: ValueId) -> &Hold {
        let graph = &self.graph;
        let new = || Hold::new(Node::new(graph.shape(value).into(), graph.op(value).dtype, Residence::Recorded));
        self.nodes[value.index()].get_or_insert_with(new)
    }

    /// What the check op `value` reports to.
    pub fn check(&self, value: ValueId) -> &Arc<Check> {
        let at = self.checks.binary_search_by_key(&value, |(check, _)| *check);
        &self.checks[at.expect("every check op has one")].1
    }

    /// The nodes that it reads from outside.
    pub fn inputs(&self) -> impl Iterator<Item = &Hold> {
        self.graph.values().filter(|&value| self.is_input(value)).filter_map(|value| self.node(value))
    }

    /// Whether an op reads another library's memory. No result may then be left to a recipe.
    pub fn reads_borrowed(&self) -> bool {
        self.inputs().any(|node| node.is_borrowed)
    }

    /// Asks for every result that has a node to be written.
    pub fn demand_all(&mut self) {
        for value in self.graph.values() {
            if !self.is_input(value) && self.node(value).is_some() {
                self.graph.set_demand(value, Demand::Written);
            }
        }
    }

    /// The nodes that its ops make.
    pub fn made(&self) -> impl Iterator<Item = &Hold> {
        self.graph.values().filter(|&value| !self.is_input(value)).filter_map(|value| self.node(value))
    }

    #[inline]
    pub fn is_input(&self, value: ValueId) -> bool {
        self.graph.op(value).kind == OpKind::Input
    }

    /// The place of a node that it makes.
    #[inline]
    pub fn made_here(&self, node: &Arc<Node>) -> Option<ValueId> {
        let value = ValueId::new(node.origin.load(Relaxed).into());
        (self.is_at(node, value) && !self.is_input(value)).then_some(value)
    }

    #[inline]
    pub fn is_at(&self, node: &Arc<Node>, value: ValueId) -> bool {
        matches!(self.nodes.get(value.index()), Some(Some(hold)) if Arc::ptr_eq(hold, node))
    }

    /// What must run before `value` is good: what it reads, and its guard.
    pub fn needs(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        self.graph.reads(value).chain(self.graph.op(value).guard)
    }

    /// The ops behind `roots`, in order, back to the inputs and to the values that `is_given`.
    pub fn ancestors(
        &self,
        roots: impl IntoIterator<Item = ValueId>,
        is_given: impl Fn(ValueId) -> bool,
    ) -> Vec<ValueId> {
        let mut found = HashSet::default();
        let mut stack = Vec::from_iter(roots);
        while let Some(value) = stack.pop() {
            if !self.is_input(value) && !is_given(value) && found.insert(value) {
                stack.extend(self.needs(value).chain(self.graph.results(value)));
            }
        }
        let mut found = Vec::from_iter(found);
        found.sort_unstable();
        found
    }

    /// A window with copies of the ops `members`, which are in order. Whatever else they read becomes its input.
    pub fn extract(&mut self, members: &[ValueId]) -> Box<Window> {
        let mut part = Box::<Window>::default();
        let mut places = HashMap::<ValueId, ValueId>::default();
        for &value in members {
            for read in SmallVec::<[_; 3]>::from_iter(self.graph.reads(value)) {
                places.entry(read).or_insert_with(|| self.lend(read, &mut part));
            }
            let copy = part.push_copy(self, value, |read| places.get(&read).copied());
            part.nodes[copy.index()] = self.nodes[value.index()].clone();
            places.insert(value, copy);
        }
        part
    }

    /// Makes `value` available in another window.
    fn lend(&mut self, value: ValueId, other: &mut Window) -> ValueId {
        if self.is_nameless_source(value) {
            return other.push_copy(self, value, |_| None);
        }
        let site = self.site(value);
        let input = other.push_input(self.ensure_node(value).clone(), site);
        other.graph.set_demand(input, self.graph.op(value).demand.min(Demand::Held));
        input
    }

    /// Such a value is made again wherever it is read. It may be far too large to write.
    fn is_nameless_source(&self, value: ValueId) -> bool {
        !self.is_input(value) && self.node(value).is_none() && self.graph.reads(value).next().is_none()
    }

    /// Divides it into `count` windows. `piece_of` names one for each op that is to run, no earlier than those of the
    /// ops that it needs.
    #[allow(clippy::vec_box, reason = "each window is passed on in its box")]
    pub fn divide(&mut self, piece_of: &[Option<usize>], count: usize) -> Vec<Box<Window>> {
        let mut members = vec![Vec::new(); count];
        for value in self.graph.values() {
            let Some(piece) = piece_of[value.index()].filter(|_| !self.is_input(value)) else { continue };
            members[piece].push(value);
            for read in SmallVec::<[_; 3]>::from_iter(self.graph.reads(value)) {
                if piece_of[read.index()] != Some(piece) && !self.is_input(read) && !self.is_nameless_source(read) {
                    self.ensure_node(read);
                    self.graph.set_demand(read, Demand::Written);
                }
            }
        }
        let pieces = Vec::from_iter(members.iter().map(|members| self.extract(members)));
        self.clear();
        for piece in &pieces {
            for value in piece.graph.values().filter(|&value| !piece.is_input(value)) {
                piece.node(value).into_iter().for_each(|node| node.origin.store(value.index() as u16, Relaxed));
            }
        }
        pieces
    }

    /// Takes the ops of `rewrite`, which suits its graph with these `anchors`. The nodes of the values that are gone are let go.
    pub fn rewrite(&mut self, rewrite: &Rewrite, anchors: &Anchors) {
        rewrite.apply(&mut self.graph, anchors);
        let origins = &rewrite.origins;
        let node = |origin: &Origin| self.nodes[origin.value.index()].take_if(|_| origin.is_whole);
        self.nodes = origins.iter().map(node).collect();
        self.sites = origins.iter().map(|origin| self.site(origin.value)).collect();
        for (check, _) in &mut self.checks {
            *check = ValueId::new(origins.partition_point(|origin| origin.value < *check));
        }
    }

    /// Samples the handles, once, and lets go of the results that nobody can see.
    pub fn sample_handles(&mut self, keeps_recipes: bool, spare: &mut SpareNodes) {
        for value in self.graph.values() {
            let Some(uses) = self.node(value).map(|node| node.uses()) else { continue };
            let op = *self.graph.op(value);
            let is_made_here = op.kind != OpKind::Input;
            // The worker's own window is still open when a caller learns of its results, and may use them.
            if uses.holds() > 1 && is_made_here {
                self.graph.set_demand(value, Demand::Written);
            } else if !uses.has_handles() {
                self.nodes[value.index()].take_if(|_| is_made_here).into_iter().for_each(|hold| spare.put(hold));
            } else if !(keeps_recipes && uses.is_dropped()) {
                self.graph.set_demand(value, op.demand.max(Demand::Held));
            }
        }
    }
}
