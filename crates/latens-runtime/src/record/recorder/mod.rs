//! A device's open window. An op that repeats an earlier one is not recorded again, but gets the same value.

mod join;

use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crossbeam_channel::Sender;
use latens_ir::cost::Cost;
use latens_ir::layout::numel;
use latens_ir::{DType, Dims, Layout, MapOp, Primitive, Site};
use latens_plan::{Demand, NewOp, OpKind, Operand, ValueId};
use smallvec::SmallVec;

use self::join::Rotation;
use crate::call::{self, NextOp};
use crate::graph::{Check, Describe, Handle, Hold, Node, NodeOperand, SpareNodes, Window};
use crate::record::cuts::{Cuts, Entry, Line};
use crate::record::deferred::Deferred;
use crate::record::device::Shared;
use crate::record::exchange::Exchange;
use crate::record::history::History;
use crate::record::job::{Job, MemoryPolicy, Submission, SyncReply};
use crate::record::pressure::Pressure;
use crate::record::readback::Read;
use crate::record::recent::{Recent, is_worth_remembering};
use crate::record::transfer::{Target, Transfer};
use crate::trace::{self, Label};

/// Even an empty window takes memory in the queue: as much as this many ops.
const EMPTY_WINDOW_OPS: usize = 8;

type Operands<'a> = SmallVec<[Operand<ValueId, &'a Layout>; 3]>;

/// An op to record, with its shape rule applied.
pub struct Op<'a> {
    pub primitive: Primitive,
    pub compute: DType,
    pub operands: &'a [NodeOperand<'a>],
    /// The shape and the dtype of each result.
    pub results: &'a [(Dims, DType)],
    pub guard: Option<Guard<'a>>,
}

/// A check that an op's results depend on.
pub struct Guard<'a> {
    pub shape: &'a [usize],
    pub operands: [NodeOperand<'a>; 2],
    pub describe: Describe,
}

pub struct Recorder {
    shared: Arc<Shared>,
    jobs: Sender<Job>,
    /// `None` for the worker's private window, which nothing may hold up.
    pressure: Option<Arc<Pressure>>,
    open: Submission,
    /// Those of the open window.
    entries: usize,
    upload_bytes: usize,
    cuts: Cuts,
    recent: Recent,
    pub history: History,
    spare_nodes: SpareNodes,
    /// The dtype and the elements of the latest map, and its entry.
    last_map: ((DType, usize), Entry),
    /// The indices of the open window's latest rolls.
    rotations: Vec<Rotation>,
    /// When and where the open window began, if there is a trace.
    began: Option<(Instant, &'static Location<'static>)>,
    pub recorded: u64,
}

impl Recorder {
    pub fn new(shared: &Arc<Shared>, jobs: Sender<Job>, pressure: Option<Arc<Pressure>>) -> Recorder {
        Recorder {
            shared: shared.clone(),
            jobs,
            pressure,
            open: Submission::new(MemoryPolicy::default(), Box::default()),
            entries: 0,
            upload_bytes: 0,
            cuts: Cuts::new(&shared.properties),
            recent: Recent::default(),
            history: History::default(),
            spare_nodes: SpareNodes::default(),
            last_map: ((DType::Bool, 0), Entry::default()),
            rotations: Vec::new(),
            began: None,
            recorded: 0,
        }
    }

    pub fn window(&mut self) -> &mut Window {
        &mut self.open.window
    }

    pub fn policy(&self) -> MemoryPolicy {
        self.open.policy
    }

    pub fn set_policy(&mut self, policy: MemoryPolicy) {
        if policy != self.open.policy {
            self.close();
            self.open.policy = policy;
        }
    }

    /// Returns the op's results.
    #[inline]
    pub fn op(&mut self, op: Op) -> SmallVec<[Handle; 1]> {
        let site = self.begin_entry();
        let (shape, dtype) = &op.results[0];
        let cost = op.primitive.cost(op.compute, first_shape(op.operands), shape, &self.shared.properties);
        let is_remembered = op.guard.is_none()
            && op.results.len() == 1
            && is_worth_remembering(cost, numel(shape) * dtype.size(), &self.shared.properties);
        if is_remembered && let Some(result) = self.recent.find(op.primitive, op.compute, op.operands) {
            result.mark_used();
            self.end_entry(Entry::default());
            return SmallVec::from_buf([result]);
        }
        let operands = self.resolve(op.operands, site);
        let new =
            NewOp { compute: op.compute, ..NewOp::new(OpKind::Primitive(op.primitive), *dtype, shape, &operands) };
        let before = self.open.window.len();
        let first = match op.guard {
            Some(guard) => self.number_guarded(new, guard, site),
            None => self.number(new, site),
        };
        let is_new = first.index() >= before;
        for (shape, dtype) in op.results[1..].iter().filter(|_| is_new) {
            self.open.window.push(NewOp::new(OpKind::Result, *dtype, shape, &[Operand::Value(first, None)]), site);
        }
        if is_new && is_remembered {
            self.recent.note(first);
        }
        let mut results = SmallVec::new();
        for (at, (shape, dtype)) in (first.index()..).zip(op.results) {
            results.push(self.handle(ValueId::new(at), shape, *dtype));
        }
        self.end_entry(if is_new { self.entry(op.primitive, cost) } else { Entry::default() });
        results
    }

    /// The same for a map with no guard, which most ops are.
    #[inline]
    pub fn map<const N: usize>(
        &mut self,
        op: MapOp,
        compute: DType,
        shape: &[usize],
        operands: &[NodeOperand; N],
    ) -> Handle {
        let site = self.begin_entry();
        let primitive = Primitive::Map(op);
        let dtype = op.result_dtype(compute);
        let operands = self.resolve_array(operands, site);
        let new = NewOp { compute, ..NewOp::new(OpKind::Primitive(primitive), dtype, shape, &operands) };
        let (handle, entry) = match self.open.window.graph.find_repeat(&new) {
            Some(value) => (self.handle(value, shape, dtype), Entry::default()),
            None => {
                let value = self.open.window.push_inlined(new, site);
                (self.first_handle(value, shape, dtype), self.map_entry(compute, shape))
            }
        };
        self.end_entry(entry);
        handle
    }

    /// Records a map whose result is to be `node`, one of its operands, if the caller's is the only handle to that and
    /// this window makes it. The old value is then just a step on the way.
    #[inline]
    pub fn map_over(&mut self, node: &Arc<Node>, op: MapOp, operands: &[NodeOperand; 2]) -> bool {
        let NextOp { site, line } = call::next_op();
        // The window must not close before the node has moved.
        let stays_open = !line.is_some_and(|line| self.cuts.closes_before(line));
        let Some(old) = self.open.window.made_here(node).filter(|_| stays_open && node.is_unshared()) else {
            return false;
        };
        let primitive = Primitive::Map(op);
        let operands = self.resolve_array(operands, site);
        let new = NewOp::new(OpKind::Primitive(primitive), node.dtype, &node.shape, &operands);
        if self.open.window.graph.find_repeat(&new).is_some() {
            return false;
        }
        self.begin_entry_of(site, line);
        let new = self.open.window.push_inlined(new, site);
        self.open.window.nodes.swap(old.index(), new.index());
        node.origin.store(new.index() as u16, Relaxed);
        let entry = self.map_entry(node.dtype, &node.shape);
        self.end_entry(entry);
        true
    }

    /// Records the `part` of a source of `shape`. Nobody can see the whole, so it is never written.
    pub fn part(&mut self, source: Primitive, dtype: DType, shape: &[usize], scalars: &[u64], part: &Layout) -> Handle {
        let site = self.begin_entry();
        let scalars: Operands = scalars.iter().map(|&bits| Operand::Scalar(bits, DType::I64)).collect();
        let whole = self.number(NewOp::new(OpKind::Primitive(source), dtype, shape, &scalars), site);
        let copy = OpKind::Primitive(Primitive::Map(MapOp::Copy));
        let value = self.number(NewOp::new(copy, dtype, &part.shape, &[Operand::Value(whole, Some(part))]), site);
        let handle = self.handle(value, &part.shape, dtype);
        self.end_entry(self.entry(source, source.cost(dtype, &[], &part.shape, &self.shared.properties)));
        handle
    }

    /// Records the upload of a staged node.
    pub fn upload(&mut self, node: &Arc<Node>) {
        self.begin_entry();
        self.open.uploads.push(Hold::to(node));
        self.end_entry(Entry { upload_bytes: node.bytes(), ..Entry::default() });
    }

    pub fn transfer(&mut self, transfer: Transfer) {
        self.begin_entry();
        let mut upload_bytes = 0;
        if let Target::Node(node) = &transfer.target {
            upload_bytes = node.bytes();
            self.open.uploads.push(node.clone());
        }
        self.open.transfers.push(transfer);
        self.end_entry(Entry { upload_bytes, ..Entry::default() });
    }

    pub fn defer(&mut self, deferred: Deferred) {
        self.begin_entry();
        self.open.deferred.push(deferred);
        self.end_entry(Entry::default());
    }

    /// Closes the window with a read.
    pub fn read(&mut self, read: Read) {
        self.demand(&read.node);
        self.open.read = Some(read);
        self.submit(true);
    }

    /// Closes the window with a read of a tensor that has no shape yet.
    pub fn read_deferred(&mut self, read: Deferred) {
        self.open.deferred.push(read);
        self.submit(true);
    }

    /// Closes the window with a collective.
    pub fn exchange(&mut self, exchange: Exchange) {
        exchange.sends.iter().for_each(|send| self.demand(&send.node));
        self.open.exchange = Some(Box::new(exchange));
        self.submit(true);
    }

    /// Closes the window with a request to wait for everything.
    pub fn sync(&mut self, reply: oneshot::Sender<SyncReply>) {
        self.open.sync = Some(reply);
        self.submit(true);
    }

    /// Hands the window to the worker, if it holds anything.
    pub fn close(&mut self) {
        if self.entries > 0 {
            self.submit(false);
        } else {
            self.recent.clear();
            self.history.clear();
        }
    }

    /// The worker outlives every recorder, so the job arrives.
    pub fn send_job(&self, job: Job) {
        _ = self.jobs.send(job);
    }

    /// Gives operands their places in the window. Nodes from outside it become inputs.
    #[inline]
    fn resolve<'a>(&mut self, operands: &'a [NodeOperand<'a>], site: Site) -> Operands<'a> {
        let mut resolved = Operands::new();
        for operand in operands {
            resolved.push(operand.rename(|node| self.value_of(node, site), |view| *view));
        }
        resolved
    }

    #[inline(always)]
    fn resolve_array<'a, const N: usize>(
        &mut self,
        operands: &'a [NodeOperand<'a>; N],
        site: Site,
    ) -> [Operand<ValueId, &'a Layout>; N] {
        let mut resolved = [const { Operand::Literal(0, DType::Bool) }; N];
        for (resolved, operand) in resolved.iter_mut().zip(operands) {
            *resolved = operand.rename(|node| self.value_of(node, site), |view| *view);
        }
        resolved
    }

    #[inline(always)]
    fn value_of(&mut self, node: &Arc<Node>, site: Site) -> ValueId {
        node.mark_used();
        let origin = ValueId::new(node.origin.load(Relaxed).into());
        if self.open.window.is_at(node, origin) { origin } else { self.input_for(node, site) }
    }

    fn input_for(&mut self, node: &Arc<Node>, site: Site) -> ValueId {
        let hint = ValueId::new(node.last_input.load(Relaxed).into());
        if self.open.window.is_at(node, hint) {
            return hint;
        }
        let value = self.open.window.push_input(Hold::to(node), site);
        node.last_input.store(value.index() as u16, Relaxed);
        value
    }

    /// The value of an op, which is appended unless it is a repeat.
    #[inline]
    fn number(&mut self, op: NewOp, site: Site) -> ValueId {
        let window = &mut self.open.window;
        window.graph.find_repeat(&op).unwrap_or_else(|| window.push(op, site))
    }

    /// A failure names its line, so a guarded op repeats only one from the same line.
    fn number_guarded(&mut self, op: NewOp, guard: Guard, site: Site) -> ValueId {
        let operands = self.resolve(&guard.operands, site);
        let check = NewOp::new(OpKind::Check, DType::Bool, guard.shape, &operands);
        let window = &mut self.open.window;
        let is_same_line = |&other: &ValueId| std::ptr::eq(window.site(other).location, site.location);
        let same_check = window.graph.find_repeat(&check).filter(is_same_line);
        same_check.and_then(|other| window.graph.find_repeat(&NewOp { guard: Some(other), ..op })).unwrap_or_else(
            || {
                let check = window.push(check, site);
                window.checks.push((check, Check::recorded(site, guard.describe)));
                window.push(NewOp { guard: Some(check), ..op }, site)
            },
        )
    }

    #[inline]
    fn handle(&mut self, value: ValueId, shape: &[usize], dtype: DType) -> Handle {
        let Some(node) = self.open.window.node(value) else { return self.first_handle(value, shape, dtype) };
        node.mark_used();
        Handle::to(node)
    }

    /// Makes the node of `value`.
    #[inline(always)]
    fn first_handle(&mut self, value: ValueId, shape: &[usize], dtype: DType) -> Handle {
        let (handle, hold) = self.spare_nodes.share(shape, dtype, value.index() as u16);
        self.open.window.nodes[value.index()] = Some(hold);
        handle
    }

    fn demand(&mut self, node: &Arc<Node>) {
        node.mark_used();
        if let Some(value) = self.open.window.made_here(node) {
            self.open.window.graph.set_demand(value, Demand::Written);
        }
    }

    #[inline]
    fn entry(&self, primitive: Primitive, cost: Cost) -> Entry {
        Entry { time: self.shared.properties.time(cost), ends_kernel: primitive.ends_kernel(), upload_bytes: 0 }
    }

    /// A map's cost follows from its bytes, and most maps have as many as the one before.
    #[inline]
    fn map_entry(&mut self, compute: DType, shape: &[usize]) -> Entry {
        let size = (compute, numel(shape));
        if size != self.last_map.0 {
            let map = Primitive::Map(MapOp::Copy);
            self.last_map = (size, self.entry(map, map.cost(compute, &[], shape, &self.shared.properties)));
        }
        self.last_map.1
    }

    #[inline]
    fn begin_entry(&mut self) -> Site {
        let NextOp { site, line } = call::next_op();
        self.begin_entry_of(site, line);
        site
    }

    /// An entry that starts a call has its `line`.
    #[inline]
    fn begin_entry_of(&mut self, site: Site, line: Option<Line>) {
        if let Some(line) = line {
            call::note_op();
            if self.cuts.begin_call(line) && self.entries > 0 {
                self.cut();
            }
        }
        if self.entries == 0 {
            self.began = trace::is_on().then(|| (Instant::now(), site.location));
        }
        self.entries += 1;
        self.recorded += 1;
    }

    #[inline]
    fn end_entry(&mut self, entry: Entry) {
        self.upload_bytes += entry.upload_bytes;
        if self.cuts.end_entry(entry) {
            self.cut();
        }
    }

    /// Closes the window at a place that the user did not choose.
    fn cut(&mut self) {
        self.recent.carry_over(&self.open.window);
        let closed = self.take_window();
        self.history.note(&closed.window);
        self.send_job(Job::Submission(closed));
    }

    /// Closes the window where the user did. If the caller `will_wait`, the device runs out of work.
    fn submit(&mut self, will_wait: bool) {
        self.recent.clear();
        self.cuts.restart(will_wait);
        let closed = self.take_window();
        self.send_job(Job::Submission(closed));
        self.history.clear();
    }

    fn take_window(&mut self) -> Submission {
        let entries = std::mem::take(&mut self.entries);
        let upload_bytes = std::mem::take(&mut self.upload_bytes);
        self.rotations.clear();
        if let Some((start, location)) = self.began.take() {
            let track = format!("{}{}", self.shared.name, if self.pressure.is_none() { " deferred" } else { "" });
            trace::recorded(&track, start, Label::new("record", format!("record {entries} ops from {location}")));
        }
        let next = Submission::new(self.open.policy, self.shared.spare_windows.take());
        let mut closed = std::mem::replace(&mut self.open, next);
        closed.window.sample_handles(closed.policy.keeps_recipes, &mut self.spare_nodes);
        closed.charge =
            self.pressure.as_ref().map(|pressure| pressure.charge(entries + EMPTY_WINDOW_OPS, upload_bytes));
        closed
    }
}

#[inline]
fn first_shape<'a>(operands: &'a [NodeOperand]) -> &'a [usize] {
    match operands.first() {
        Some(Operand::Value(node, view)) => view.map_or(&node.shape[..], |view| &view.shape),
        _ => &[],
    }
}
