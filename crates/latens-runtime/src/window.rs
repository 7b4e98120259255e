//! A window: the ops that are planned together, and what is to be done once they have run.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use latens_ir::layout::numel;
use latens_ir::{DType, Layout, Primitive, Site};
use latens_plan::{Demand, Graph, OpKind, Operand, ValueId};
use smallvec::SmallVec;

use crate::deferred::Deferred;
use crate::exchange::Exchange;
use crate::failure::{Describe, Order};
use crate::node::{Hold, Node};
use crate::pressure::Charge;
use crate::readback::Read;
use crate::sync::Mutex;

/// An operand that names its node.
pub type NodeOperand<'a> = Operand<&'a Arc<Node>, &'a Layout>;

/// A graph, and the node and the site of each of its values.
#[derive(Default)]
pub struct Ops {
    pub graph: Graph,
    /// A value that nobody can see has no node, until one is needed to carry its storage.
    pub nodes: Vec<Option<Hold>>,
    pub sites: Vec<Site>,
}

impl Ops {
    pub fn with_capacity(ops: usize) -> Ops {
        Ops { graph: Graph::with_capacity(ops), nodes: Vec::with_capacity(ops), sites: Vec::with_capacity(ops) }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Appends an op. Its node, if it is to have one, goes into `nodes` afterwards.
    #[inline]
    pub fn push(
        &mut self,
        kind: OpKind,
        compute: DType,
        shape: &[usize],
        operands: &[Operand<ValueId, &Layout>],
        site: Site,
    ) -> ValueId {
        self.nodes.push(None);
        self.sites.push(site);
        self.graph.push(kind, compute, shape, operands)
    }

    pub fn push_input(&mut self, hold: Hold, site: Site) -> ValueId {
        let value = self.push(OpKind::Input, hold.dtype, &hold.shape, &[], site);
        self.nodes[value.index()] = Some(hold);
        value
    }

    /// Appends an op whose operands are nodes. Those from outside become inputs.
    #[inline]
    pub fn record(
        &mut self,
        kind: OpKind,
        compute: DType,
        shape: &[usize],
        operands: &[NodeOperand],
        site: Site,
    ) -> ValueId {
        let mut resolved = [const { Operand::Scalar(0, DType::Bool) }; 3];
        for (resolved, operand) in resolved.iter_mut().zip(operands) {
            *resolved = operand.rename(|node| self.value_of(node, site), |view| *view);
        }
        self.push(kind, compute, shape, &resolved[..operands.len()], site)
    }

    /// Appends the op that makes `value` in `graph`, with its demand. `place` finds its operands here.
    pub fn push_copy(
        &mut self,
        graph: &Graph,
        value: ValueId,
        site: Site,
        place: impl Fn(ValueId) -> ValueId,
    ) -> ValueId {
        let (op, operands) = (graph.structure.op(value), SmallVec::<[_; 3]>::from_iter(graph.operands(value)));
        let operands: SmallVec<[_; 3]> =
            operands.iter().map(|operand| operand.rename(|&read| place(read), |view| view)).collect();
        let copy = self.push(op.kind, op.compute, graph.structure.shape(value), &operands, site);
        self.graph.structure.ops[copy.index()].demand = op.demand;
        copy
    }

    /// The place of a node that this window makes.
    #[inline]
    pub fn made_here(&self, node: &Arc<Node>) -> Option<ValueId> {
        let value = ValueId::new(node.origin.load(Relaxed).into());
        (self.is_at(node, value) && self.graph.structure.op(value).kind != OpKind::Input).then_some(value)
    }

    #[inline]
    fn value_of(&mut self, node: &Arc<Node>, site: Site) -> ValueId {
        node.mark_used();
        let hint = || Some(ValueId::new(node.last_input.load(Relaxed).into())).filter(|&value| self.is_at(node, value));
        self.made_here(node).or_else(hint).unwrap_or_else(|| {
            let value = self.push_input(Hold::to(node), site);
            node.last_input.store(value.index() as u16, Relaxed);
            value
        })
    }

    #[inline]
    fn is_at(&self, node: &Arc<Node>, value: ValueId) -> bool {
        matches!(self.nodes.get(value.index()), Some(Some(hold)) if Arc::ptr_eq(hold, node))
    }

    /// Samples the handles, once, and lets go of the results that nobody can see.
    pub fn sample_handles(&mut self, keeps_recipes: bool) {
        for (op, node) in self.graph.structure.ops.iter_mut().zip(&mut self.nodes) {
            let Some(uses) = node.as_ref().map(|node| node.uses()) else { continue };
            // The worker's own window is still open when a caller learns of its results, and may use them.
            if uses.holds() > 1 && op.kind != OpKind::Input {
                op.demand = Demand::Written;
            } else if !uses.has_handles() {
                node.take_if(|_| op.kind != OpKind::Input);
            } else if !(keeps_recipes && uses.is_dropped()) {
                op.demand = op.demand.max(Demand::Held);
            }
        }
    }
}

/// Two are enough for a loop that reads.
#[derive(Default)]
#[repr(align(128))]
pub struct SpareOps(Mutex<SmallVec<[Ops; 2]>>);

impl SpareOps {
    pub fn take(&self) -> Option<Ops> {
        self.0.lock().pop()
    }

    pub fn put(&self, mut ops: Ops) {
        ops.graph.clear();
        ops.nodes.clear();
        ops.sites.clear();
        let mut spare = self.0.lock();
        if spare.len() < spare.inline_size() {
            spare.push(ops);
        }
    }
}

/// A check, and the op whose result depends on it.
pub struct Guarded {
    pub check: ValueId,
    pub guarded: ValueId,
    pub order: Order,
    pub describe: Describe,
}

/// The memory options that a window was recorded under.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct MemoryPolicy {
    pub keeps_recipes: bool,
    pub limit: Option<u64>,
}

impl MemoryPolicy {
    /// Whether tensors are evicted to stay under a limit.
    pub fn evicts(self) -> bool {
        self.keeps_recipes && self.limit.is_some()
    }
}

/// What a caller hands to the worker. The worker takes the fields in order.
#[derive(Default)]
pub struct Window {
    pub policy: MemoryPolicy,
    pub ops: Ops,
    pub guards: Vec<Guarded>,
    /// Uploads that no op needs are done after the ops.
    pub uploads: Vec<Hold>,
    pub read: Option<Read>,
    pub exchange: Option<Box<Exchange>>,
    pub deferred: Vec<Deferred>,
    pub charge: Option<Charge>,
    /// The sum of [`estimate_work`] over the ops.
    pub work: u64,
}

/// A rough cost in element-ops. `operand` is the shape of the first operand.
#[inline]
pub fn estimate_work(primitive: Primitive, shape: &[usize], operand: &[usize]) -> u64 {
    match primitive {
        Primitive::Matmul => (numel(shape) as u64).saturating_mul(operand[operand.len() - 1] as u64) / 2,
        Primitive::Factor(factor) => {
            let passes = if factor.iterates() { 16 } else { 1 };
            (numel(operand) as u64).saturating_mul(passes * operand[1].min(operand[2]) as u64)
        }
        Primitive::Argsort(_) | Primitive::Sort(_) => 32 * numel(operand) as u64,
        Primitive::Reduce { .. } | Primitive::Put | Primitive::Compact | Primitive::RangeSum => numel(operand) as u64,
        _ => numel(shape) as u64,
    }
}
