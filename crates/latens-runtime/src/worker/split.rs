//! Divides a window into the ops that run now, and those that wait.

use std::rc::Rc;

use latens_ir::Primitive;
use latens_plan::{Demand, Op, OpKind, ValueId};

use crate::node::{Hold, Node};
use crate::pressure::Charge;
use crate::readback::Read;
use crate::window::{Guarded, MemoryPolicy, Ops};

/// What is left to do of a window.
pub struct Part {
    /// The window's number.
    pub window: u64,
    pub policy: MemoryPolicy,
    pub ops: Ops,
    pub guards: Vec<Guarded>,
    pub read: Option<Read>,
    pub work: u64,
    /// The window counts as queued until its last part has run.
    pub _charge: Rc<Option<Charge>>,
}

pub fn may_detach(op: &Op) -> bool {
    matches!(op.kind, OpKind::Primitive(Primitive::Factor(factor)) if factor.iterates())
}

impl Part {
    /// Takes out the ops that can run now. Unless a task is running, one of them may start one.
    /// `is_pending` says which inputs are not made yet.
    pub fn take_ready(&mut self, is_pending: impl Fn(&Node) -> bool, is_busy: bool) -> (Ops, Vec<Guarded>) {
        let ready = self.choose(is_pending, is_busy);
        let values = self.ops.graph.structure.ops.iter().zip(&self.ops.nodes).zip(&ready);
        let mut waiting = values.filter(|((op, node), ready)| !**ready && op.kind != OpKind::Input && node.is_some());
        if waiting.next().is_none() && self.guards.iter().all(|guard| ready[guard.check.index()]) {
            return (std::mem::take(&mut self.ops), std::mem::take(&mut self.guards));
        }
        self.take(&ready)
    }

    /// Takes out the `ready` ops, which must include what they read, but for the inputs.
    pub fn take(&mut self, ready: &[bool]) -> (Ops, Vec<Guarded>) {
        if !ready.contains(&true) {
            return Default::default();
        }
        let Ops { graph, mut nodes, sites } = std::mem::take(&mut self.ops);
        // The side that is ready comes second, so that `true` names it.
        let mut sides = [Ops::default(), Ops::default()];
        let mut places: [Vec<Option<ValueId>>; 2] = [vec![None; ready.len()], vec![None; ready.len()]];
        for value in graph.structure.values().filter(|&value| graph.structure.op(value).kind != OpKind::Input) {
            let side = usize::from(ready[value.index()]);
            for read in graph
                .structure
                .op(value)
                .reads()
                .filter(|read| places[side][read.index()].is_none())
                .collect::<Vec<_>>()
            {
                let op = graph.structure.op(read);
                let node = nodes[read.index()]
                    .get_or_insert_with(|| Hold::new(Node::new(graph.structure.shape(read).into(), op.dtype())));
                if let Some(made) = places[1][read.index()].filter(|_| op.kind != OpKind::Input) {
                    sides[1].graph.structure.ops[made.index()].demand = Demand::Written;
                    sides[1].nodes[made.index()] = Some(node.clone());
                }
                let input = *places[side][read.index()]
                    .get_or_insert_with(|| sides[side].push_input(node.clone(), sites[read.index()]));
                sides[side].graph.structure.ops[input.index()].demand = op.demand.min(Demand::Held);
            }
            let place = |read: ValueId| places[side][read.index()].expect("operands are placed first");
            let copy = sides[side].push_copy(&graph, value, sites[value.index()], place);
            sides[side].nodes[copy.index()] = nodes[value.index()].clone();
            places[side][value.index()] = Some(copy);
        }
        let mut guards = [Vec::new(), Vec::new()];
        for guard in self.guards.drain(..) {
            let side = usize::from(ready[guard.guarded.index()]);
            let [check, guarded] =
                [guard.check, guard.guarded].map(|value| places[side][value.index()].expect("a guard stays whole"));
            guards[side].push(Guarded { check, guarded, ..guard });
        }
        let ([later, now], [later_guards, now_guards]) = (sides, guards);
        (self.ops, self.guards) = (later, later_guards);
        (now, now_guards)
    }

    /// Whether each op is to run now. One that only later ops read stays, to be fused with them.
    fn choose(&self, is_pending: impl Fn(&Node) -> bool, mut is_busy: bool) -> Vec<bool> {
        let (ops, mut guards) = (&self.ops.graph.structure.ops, self.guards.iter().peekable());
        let (mut blocked, mut ready) = (vec![false; ops.len()], vec![false; ops.len()]);
        for (at, op) in ops.iter().enumerate() {
            blocked[at] = match (op.kind, &self.ops.nodes[at]) {
                (OpKind::Input, Some(node)) => is_pending(node),
                _ => op.reads().any(|read| blocked[read.index()] || may_detach(&ops[read.index()])),
            };
            if may_detach(op) && !blocked[at] {
                blocked[at] = std::mem::replace(&mut is_busy, true);
            }
            ready[at] = !blocked[at] && (self.ops.nodes[at].is_some() || may_detach(op));
            if let Some(guard) = guards.next_if(|guard| guard.guarded.index() == at) {
                blocked[at] |= blocked[guard.check.index()];
                (ready[at], ready[guard.check.index()]) = (!blocked[at], !blocked[at]);
            }
        }
        for (at, op) in ops.iter().enumerate().rev() {
            ready[at] &= op.kind != OpKind::Input;
            if ready[at] {
                op.reads().for_each(|read| ready[read.index()] = true);
            }
        }
        ready
    }
}
