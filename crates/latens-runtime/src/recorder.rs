//! A device's open window, and the rules for where to close it.
//!
//! A window that is past a soft limit closes where its first call comes round again, so a loop gives
//! the same windows over and over, and so the same plans. Hard limits close it anywhere.

use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Instant;

use crossbeam_channel::Sender;
use latens_ir::layout::numel;
use latens_ir::{DType, Dims, Layout, MapOp, Primitive, ReduceOp, Site};
use latens_plan::{Demand, OpKind, Operand, ValueId};

use crate::call;
use crate::deferred::Deferred;
use crate::device::Shared;
use crate::exchange::Exchange;
use crate::failure::{Describe, Order};
use crate::node::{Handle, Hold, Node};
use crate::pressure::Pressure;
use crate::readback::Read;
use crate::trace::{self, Label};
use crate::window::{Guarded, MemoryPolicy, NodeOperand, Ops, SpareOps, Window, estimate_work};
use crate::worker::Job;

const SOFT_OPS: usize = 1024;
const HARD_OPS: usize = 4096;
/// The host bytes of uploads at which a window closes.
const HARD_BYTES: usize = 16 << 20;

/// After an early start, the ops that the next window takes, at least. Each later one takes half as many again,
/// since a device runs a step of such a loop about that much more slowly than it is recorded.
const RAMP_OPS: usize = 48;

/// An op to record, with its shape rule applied.
pub struct NewOp<'a> {
    pub primitive: Primitive,
    pub compute: DType,
    pub shape: Dims,
    pub operands: &'a [NodeOperand<'a>],
    /// A check that the result depends on: its shape, its operands and its error.
    pub guard: Option<(Dims, [NodeOperand<'a>; 2], Describe)>,
}

/// A costly product with a small result. It outlives a cut, so that a repeat just after the cut
/// still finds it.
struct Product {
    primitive: Primitive,
    compute: DType,
    operands: Vec<(Weak<Node>, Option<Layout>)>,
    result: Weak<Node>,
    work: u64,
}

pub struct Recorder {
    /// The device's, for the trace.
    name: String,
    window: Window,
    jobs: Sender<Job>,
    /// `None` for the worker's private window, which nothing may hold up.
    pressure: Option<Arc<Pressure>>,
    spare_ops: Arc<SpareOps>,
    soft_work: u64,
    early_work: u64,
    /// Whether the last window ended in a read, so that the device is probably idle.
    follows_read: bool,
    /// The ops after which the window closes before a product, to keep a device that has started early busy.
    ramp: Option<usize>,
    /// When the window's first op came, if there is a trace.
    opened: Option<Instant>,
    first: Option<&'static Location<'static>>,
    entries: usize,
    work: u64,
    bytes: usize,
    heaviest: Option<Product>,
    carried: Option<(Product, Handle)>,
    pub recorded: u64,
}

impl Recorder {
    pub fn new(jobs: Sender<Job>, pressure: Option<Arc<Pressure>>, shared: &Shared) -> Recorder {
        let (window, first, heaviest, carried) = Default::default();
        Recorder {
            name: format!("{}{}", shared.name, if pressure.is_none() { " deferred" } else { "" }),
            window,
            jobs,
            pressure,
            spare_ops: shared.spare_ops.clone(),
            soft_work: shared.hardware.window_work(),
            early_work: shared.hardware.early_work(),
            follows_read: false,
            ramp: None,
            opened: None,
            first,
            entries: 0,
            work: 0,
            bytes: 0,
            heaviest,
            carried,
            recorded: 0,
        }
    }

    pub fn window(&self) -> &Window {
        &self.window
    }

    pub fn policy(&self) -> MemoryPolicy {
        self.window.policy
    }

    pub fn set_policy(&mut self, policy: MemoryPolicy) {
        if policy != self.window.policy {
            self.close();
            self.window.policy = policy;
        }
    }

    #[inline]
    pub fn op(&mut self, op: NewOp) -> Handle {
        let is_product = matches!(op.primitive, Primitive::Matmul | Primitive::Reduce { op: ReduceOp::Dot, .. });
        if is_product && let Some(ramp) = self.ramp.filter(|&ramp| self.entries >= ramp && self.may_cut_before(&op)) {
            self.cut();
            self.ramp = Some(ramp * 3 / 2).filter(|&ramp| ramp < SOFT_OPS);
        }
        let site = self.begin_entry();
        if is_product && let Some((_, result)) = self.carried.as_ref().filter(|(product, _)| product.is(&op)) {
            return result.clone();
        }
        let first_shape = match op.operands.first() {
            Some(Operand::Value(node, view)) => view.map_or(&node.shape[..], |view| &view.shape),
            _ => &[],
        };
        let work = estimate_work(op.primitive, &op.shape, first_shape);
        let ops = &mut self.window.ops;
        let check = op.guard.map(|(shape, operands, describe)| {
            (ops.record(OpKind::Check, DType::Bool, &shape, &operands, site), describe)
        });
        let value = ops.record(OpKind::Primitive(op.primitive), op.compute, &op.shape, op.operands, site);
        if let Some((check, describe)) = check {
            self.window.guards.push(Guarded { check, guarded: value, order: Order::next(), describe });
        }
        let handle = self.handle(value, op.shape, op.primitive.result_dtype(op.compute));
        self.work = self.work.saturating_add(work);
        let is_narrow = is_product && 8 * numel(&handle.shape) <= numel(first_shape);
        if is_narrow {
            self.note_product(op.primitive, op.compute, op.operands, &handle, work);
        }
        // Only a product or a factorisation, which is written anyway, ends a window by work alone. A cut
        // after a map would force out an intermediate that was going to be fused away.
        let is_heavy = is_product || matches!(op.primitive, Primitive::Factor(_));
        let is_early =
            is_narrow && self.follows_read && (self.early_work..self.early_work.saturating_mul(16)).contains(&work);
        self.end_entry(is_early || (is_heavy && self.work >= 2 * self.soft_work));
        if is_early {
            self.ramp = Some(RAMP_OPS);
        }
        handle
    }

    /// Whether `product` is new, and has a large matrix from outside the window. Then a cut costs no fusion.
    fn may_cut_before(&self, product: &NewOp) -> bool {
        let is_matrix = |operand: &NodeOperand| {
            matches!(operand, Operand::Value(node, _)
            if numel(&node.shape) as u64 >= self.early_work / 4 && self.window.ops.made_here(node).is_none())
        };
        product.operands.iter().any(is_matrix) && self.carried.as_ref().is_none_or(|(other, _)| !other.is(product))
    }

    /// Records a map whose result is to be `node`, one of its operands, if the caller's is the only handle
    /// to that and this window makes it. The old value is then just a step on the way.
    #[inline]
    pub fn map_over(&mut self, node: &Arc<Node>, op: MapOp, operands: &[NodeOperand]) -> bool {
        // The window must not close before the node has moved.
        let has_room = self.entries < SOFT_OPS && self.work < self.soft_work;
        let Some(old) = self.window.ops.made_here(node).filter(|_| has_room && node.is_unshared()) else {
            return false;
        };
        let (site, ops) = (self.begin_entry(), &mut self.window.ops);
        let new = ops.record(OpKind::Primitive(Primitive::Map(op)), node.dtype, &node.shape, operands, site);
        ops.nodes.swap(old.index(), new.index());
        node.origin.store(new.index() as u16, Relaxed);
        self.work += numel(&node.shape) as u64;
        true
    }

    pub fn upload(&mut self, node: &Arc<Node>) {
        self.begin_entry();
        self.window.uploads.push(Hold::to(node));
        self.bytes += node.bytes();
        self.end_entry(self.bytes >= HARD_BYTES);
    }

    pub fn defer(&mut self, deferred: Deferred) {
        self.begin_entry();
        self.window.deferred.push(deferred);
        self.end_entry(false);
    }

    /// Closes the window with a request that is no op.
    pub fn request(&mut self, request: Deferred) {
        self.window.deferred.push(request);
        self.send();
    }

    /// Closes the window with a read.
    pub fn read(&mut self, read: Read) {
        self.demand(&read.node);
        self.window.read = Some(read);
        self.send();
    }

    /// Closes the window with a collective.
    pub fn exchange(&mut self, exchange: Exchange) {
        exchange.sends.iter().for_each(|(_, node, _)| self.demand(node));
        self.window.exchange = Some(Box::new(exchange));
        self.send();
    }

    fn demand(&mut self, node: &Arc<Node>) {
        node.mark_used();
        if let Some(value) = self.window.ops.made_here(node) {
            self.window.ops.graph.structure.ops[value.index()].demand = Demand::Written;
        }
    }

    /// Records the `part` of a source of `shape`. Nobody can see the whole, so it is never written.
    pub fn part(
        &mut self,
        source: Primitive,
        compute: DType,
        shape: &[usize],
        scalars: &[NodeOperand],
        part: &Layout,
    ) -> Handle {
        let (site, ops) = (self.begin_entry(), &mut self.window.ops);
        let whole = Operand::Value(ops.record(OpKind::Primitive(source), compute, shape, scalars, site), Some(part));
        let value = ops.push(OpKind::Primitive(Primitive::Map(MapOp::Copy)), compute, &part.shape, &[whole], site);
        let handle = self.handle(value, part.shape.clone(), compute);
        self.work += part.numel() as u64;
        self.end_entry(false);
        handle
    }

    /// A node for the op that has just been recorded.
    #[inline]
    fn handle(&mut self, value: ValueId, shape: Dims, dtype: DType) -> Handle {
        let mut node = Node::new(shape, dtype);
        *node.origin.get_mut() = value.index() as u16;
        let handle = Handle::new(node);
        self.window.ops.nodes[value.index()] = Some(Hold::to(&handle));
        handle
    }

    /// Hands the window to the worker, if it holds anything.
    pub fn close(&mut self) {
        self.carried = None;
        if self.entries > 0 {
            self.send();
        }
    }

    /// Sends a job that is no window. The worker outlives every recorder, so it arrives.
    pub fn send_job(&self, job: Job) {
        _ = self.jobs.send(job);
    }

    #[inline]
    fn begin_entry(&mut self) -> Site {
        let (site, starts_call) = call::next_op();
        if (self.entries >= SOFT_OPS || self.work >= self.soft_work) && starts_call && self.first == Some(site.location)
        {
            self.cut();
        }
        if self.first.is_none() {
            (self.first, self.opened) = (Some(site.location), trace::is_on().then(Instant::now));
        }
        self.entries += 1;
        self.recorded += 1;
        site
    }

    #[inline]
    fn end_entry(&mut self, is_full: bool) {
        if is_full || self.entries >= HARD_OPS {
            self.cut();
        }
    }

    fn note_product(
        &mut self,
        primitive: Primitive,
        compute: DType,
        operands: &[NodeOperand],
        result: &Handle,
        work: u64,
    ) {
        // Running a light product twice costs less than remembering it.
        if work >= self.early_work.min(self.soft_work / 256)
            && self.heaviest.as_ref().is_none_or(|other| work >= other.work)
        {
            let operand = |operand: &NodeOperand| match operand {
                Operand::Value(node, view) => (Arc::downgrade(node), view.cloned()),
                Operand::Scalar(..) | Operand::Literal(..) => (Weak::new(), None),
            };
            let operands = operands.iter().map(operand).collect();
            self.heaviest = Some(Product { primitive, compute, operands, result: Arc::downgrade(result), work });
        }
    }

    /// Closes the window at a place that the user did not choose.
    fn cut(&mut self) {
        let carried = self.heaviest.take().and_then(|product| Some((Handle::to(&product.result.upgrade()?), product)));
        self.send();
        self.carried = carried.map(|(result, product)| (product, result));
    }

    fn send(&mut self) {
        (self.heaviest, self.carried, self.follows_read) = (None, None, self.window.read.is_some());
        self.ramp = None;
        if let Some((opened, first)) = self.opened.take().zip(self.first) {
            trace::recorded(
                &self.name,
                opened,
                Label::new("record", format!("record {} ops from {first}", self.entries)),
            );
        }
        let (next, len) = (Window { policy: self.window.policy, ..Window::default() }, self.window.ops.len());
        let mut window = std::mem::replace(&mut self.window, next);
        window.ops.sample_handles(window.policy.keeps_recipes);
        // Even an empty window takes memory.
        window.charge = self.pressure.as_ref().map(|pressure| pressure.charge(self.entries + 8, self.bytes));
        (window.work, self.first, self.entries, self.work, self.bytes) = (self.work, None, 0, 0, 0);
        self.send_job(Job::Window(window));
        self.window.ops = self.spare_ops.take().unwrap_or_else(|| Ops::with_capacity(len));
    }
}

impl Product {
    fn is(&self, op: &NewOp) -> bool {
        let same = |((node, view), operand): (&(Weak<Node>, Option<Layout>), &NodeOperand)| matches!(operand, Operand::Value(other, layout) if Arc::as_ptr(other) == node.as_ptr() && view.as_ref() == *layout);
        (self.primitive, self.compute) == (op.primitive, op.compute) && self.operands.iter().zip(op.operands).all(same)
    }
}
