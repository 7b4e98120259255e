//! A plan that is being run, and how to go on after one of its steps has failed.

use std::rc::Rc;
use std::sync::Arc;

use latens_ir::backend::{Download, Status};
use latens_ir::{Error, ErrorKind, Result};
use latens_plan::{Demand, Fusion, OpKind, Options, ScalarSource, Step, Unwritten, ValueId};

use super::Worker;
use super::plans::Compiled;
use crate::failure::{Check, Order};
use crate::node::{Hold, Node};
use crate::readback::Read;
use crate::storage::Storage;
use crate::summary;
use crate::trace::{self, Label};
use crate::window::{Guarded, Ops};

/// A plan that writes no more than this can keep all of it to its end.
const SMALL_PLAN_BYTES: usize = 4 << 20;
/// Under a limit, a kernel should write at most this fraction of it.
const KERNEL_SHARE: usize = 8;

/// Why a frame runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// For the user's ops. A step that fails fails its results.
    Recorded,
    /// To bring nodes back. A step that fails leaves them as they were.
    Recompute,
}

pub struct Frame {
    pub ops: Ops,
    pub purpose: Purpose,
    /// `None` until the frame's turn comes.
    pub compiled: Option<Rc<Compiled>>,
    /// The step to run next.
    pub next: usize,
    pub fusion: Fusion,
    /// The storage of the next step's inputs so far, which eviction must leave alone.
    pub pinned: Vec<Option<Arc<Storage>>>,
    pub checks: Vec<(ValueId, Arc<dyn Status>, Arc<Check>)>,
    /// The values that are earlier tensors, whose recipes were fused in.
    pub spliced: Vec<ValueId>,
    /// Whether recipes are still to be attached. Until then no node is let go.
    pub owes_recipes: bool,
    /// Whether a task may be left running, since no op here reads its result.
    pub may_detach: bool,
    /// That of the window's read, if the launches have seen to it.
    pub download: Option<Box<dyn Download>>,
}

impl Frame {
    pub fn new(ops: Ops, purpose: Purpose) -> Frame {
        let (compiled, next, fusion, pinned, checks, spliced, owes_recipes, may_detach, download) = Default::default();
        Frame { ops, purpose, compiled, next, fusion, pinned, checks, spliced, owes_recipes, may_detach, download }
    }

    pub fn remaining_steps(&self) -> &[Step] {
        self.compiled.as_ref().map_or(&[], |compiled| &compiled.plan.steps[self.next..])
    }

    /// The node of `value`, made now if nobody had one.
    pub fn node(&mut self, value: ValueId) -> &Hold {
        let structure = &self.ops.graph.structure;
        let new = || Hold::new(Node::new(structure.shape(value).into(), structure.op(value).dtype()));
        self.ops.nodes[value.index()].get_or_insert_with(new)
    }

    pub fn offsets(&self, step: &Step) -> impl Iterator<Item = usize> {
        step.offsets.iter().map(|view| view.map_or(0, |view| self.ops.graph.offset(view)))
    }

    pub fn scalars(&self, step: &Step) -> impl Iterator<Item = u64> {
        step.scalars.iter().map(|source| match *source {
            ScalarSource::Operand(scalar) => self.ops.graph.scalar(scalar),
            ScalarSource::Constant(bits) => bits,
        })
    }

    pub fn statuses(&self, step: &Step) -> impl Iterator<Item = &dyn Status> {
        let find = |value: &ValueId| self.checks.iter().find(|(check, ..)| check == value);
        step.checks.iter().filter_map(find).map(|(_, status, _)| &**status)
    }

    pub fn label(&self, step: &Step) -> Label {
        let label = summary::label(step, &self.ops.graph.structure, &self.ops.sites);
        if self.purpose == Purpose::Recompute { Label { category: "recompute", ..label } } else { label }
    }

    /// Turns what the finished steps have made into inputs, so that the rest can be planned anew.
    fn forget_plan(&mut self) {
        let Some(compiled) = self.compiled.take() else { return };
        let graph = &mut self.ops.graph;
        for step in &compiled.plan.steps[..std::mem::take(&mut self.next)] {
            for output in &step.outputs {
                // One that was let go is dead, or is a source that later kernels make for themselves.
                match self.ops.nodes[output.value.index()] {
                    Some(_) => graph.replace(output.value, OpKind::Input),
                    None => graph.structure.ops[output.value.index()].demand = Demand::Unseen,
                }
                output.repeats.iter().for_each(|&repeat| graph.skip(repeat));
            }
            step.checks.iter().for_each(|&check| graph.skip(check));
        }
        // A recompute may have made a value of this frame on its way, and its recipe may be gone.
        for value in graph.structure.values() {
            let is_made = self.ops.nodes[value.index()].as_ref().is_some_and(|node| node.is_resident());
            if is_made && matches!(graph.structure.op(value).kind, OpKind::Primitive(_) | OpKind::Same(_)) {
                graph.replace(value, OpKind::Input);
            }
        }
        // An earlier tensor must not fail for want of room now, so only a nameless copy of it stays.
        for value in self.spliced.drain(..) {
            let op = &mut graph.structure.ops[value.index()];
            if op.kind != OpKind::Input {
                (op.demand, self.ops.nodes[value.index()]) = (Demand::Unseen, None);
            }
        }
        for (op, node) in graph.structure.ops.iter_mut().zip(&self.ops.nodes) {
            // A recipe may need it, even if the op that was to read it now never runs.
            if node.as_ref().is_some_and(|node| node.uses().is_in_recipe() && node.state.lock().recipe().is_none()) {
                op.demand = Demand::Written;
            }
        }
        for Unwritten { value, .. } in &compiled.plan.unwritten {
            graph.structure.ops[value.index()].demand = Demand::Unseen;
        }
        self.provide_for_repeats();
    }

    /// A repeat that is wanted gets the storage of the op that it repeats, whatever has become of that.
    fn provide_for_repeats(&mut self) {
        let Ops { graph, nodes, .. } = &mut self.ops;
        for value in graph.structure.values() {
            let op = graph.structure.op(value);
            let (OpKind::Same(first), true) = (op.kind, op.demand != Demand::Unseen) else { continue };
            let made = nodes[first.index()].as_ref().and_then(|node| node.state.lock().storage.clone());
            match made.zip(nodes[value.index()].as_ref()) {
                Some((storage, repeat)) => {
                    repeat.state.lock().storage = Some(storage);
                    graph.replace(value, OpKind::Input);
                }
                None => graph.structure.ops[first.index()].demand = Demand::Written,
            }
        }
    }
}

impl Worker {
    /// Runs a window's ops. The frame must then be [retired](Self::retire).
    pub(super) fn run_ops(&mut self, ops: Ops, guards: Vec<Guarded>, may_detach: bool, read: Option<&Read>) -> Frame {
        let mut frame = Frame { may_detach, ..Frame::new(ops, Purpose::Recorded) };
        self.spread_taints(&mut frame, guards);
        self.splice_recipes(&mut frame);
        let is_done = self.run_whole(&mut frame, read);
        while !is_done && let Err(error) = self.run_frame(&mut frame) {
            if !self.fuse_less(&mut frame, &error) {
                self.fail_step(&mut frame, error);
            }
        }
        if !frame.checks.is_empty() {
            let fence = self.backend.fence();
            frame.checks.drain(..).for_each(|(_, _, check)| check.launched(fence.clone()));
        }
        frame
    }

    pub(super) fn retire(&mut self, mut frame: Frame) {
        self.pay_recipes(&mut frame);
        self.shared.spare_ops.put(frame.ops);
    }

    /// The frame's plan, which is looked up on first use.
    pub(super) fn plan(&mut self, frame: &mut Frame) -> Rc<Compiled> {
        if let Some(compiled) = &frame.compiled {
            return compiled.clone();
        }
        let evicts = self.policy.evicts();
        let graph = &mut frame.ops.graph;
        graph.structure.options =
            Options { fusion: frame.fusion, kernel_bytes: evicts.then(|| self.budget() / KERNEL_SHARE) };
        graph.merge_repeats();
        let compiled = self.plans.get(&graph.structure, &mut *self.backend, &self.shared.counters, &mut self.faults);
        frame.compiled = Some(compiled.clone());
        if frame.purpose == Purpose::Recorded && self.policy.keeps_recipes {
            for Unwritten { value, sources, is_widened } in &compiled.plan.unwritten {
                let sources = Vec::from_iter(sources.iter().map(|&source| Arc::clone(frame.node(source))));
                frame.node(*value).state.lock().history().is_widened = evicts && *is_widened;
                frame.node(*value).keep(&sources);
            }
            // A small plan's launches are what a reader waits for, so its recipes come after them.
            frame.owes_recipes = true;
            if evicts || compiled.written_bytes > SMALL_PLAN_BYTES {
                self.pay_recipes(frame);
            }
        } else if !compiled.plan.unwritten.is_empty() {
            self.attach_unwritten_recipes(frame, &compiled.plan);
        }
        compiled
    }

    /// After the next step has failed, arranges to try it in smaller pieces, if it has any.
    pub(super) fn fuse_less(&mut self, frame: &mut Frame, error: &Error) -> bool {
        frame.pinned.clear();
        self.pay_recipes(frame);
        let Some(step) = frame.remaining_steps().first() else { return false };
        let has_many_results = step.outputs.len() + step.checks.len() > 1;
        let needs_many_at_once = error.kind() == ErrorKind::OutOfMemory && step.inputs.len() > 1;
        frame.fusion = match frame.fusion {
            Fusion::Full if has_many_results => Fusion::OneResult,
            Fusion::Full | Fusion::OneResult if needs_many_at_once && self.could_fit(frame, step) => Fusion::OneOp,
            // Pieces that were right for an earlier step may be what is wrong for this one.
            Fusion::OneOp if frame.next > 0 => Fusion::Full,
            _ => return false,
        };
        frame.forget_plan();
        true
    }

    fn could_fit(&self, frame: &Frame, step: &Step) -> bool {
        step.outputs.iter().all(|output| frame.ops.graph.structure.bytes(output.value) <= self.budget())
    }

    /// Fails the results of the next step, and takes out what depends on them.
    fn fail_step(&mut self, frame: &mut Frame, error: Error) {
        let compiled = self.plan(frame);
        let step = &compiled.plan.steps[frame.next];
        frame.forget_plan();
        frame.fusion = Fusion::Full;
        // An upload that does not fit is the op at fault, and not the step that first needs it.
        let mut inputs = step.inputs.iter().flat_map(|input| &frame.ops.nodes[input.index()]);
        if inputs.all(|node| self.upload_or_fail(node)) {
            for output in &step.outputs {
                let failure = self.checks.fail(Order::next(), frame.ops.sites[output.value.index()], error.clone());
                // Its recipe stays: a healthy result that it was fused into may be recomputed through it.
                let mut state = frame.node(output.value).state.lock();
                state.taint = state.taint.join(&failure);
                drop(state);
                frame.ops.graph.replace(output.value, OpKind::Input);
            }
            for (value, _, check) in frame.checks.iter().filter(|_| step.outputs.is_empty()) {
                if step.checks.contains(value) {
                    check.launched(Err(error.clone()));
                    frame.ops.graph.skip(*value);
                }
            }
        }
        self.spread_taints(frame, Vec::new());
    }

    /// Runs a frame to its end, and before each step whatever brings that step's inputs back. That
    /// can nest deeply, so the frames are on a stack of their own.
    pub(super) fn run_frame(&mut self, frame: &mut Frame) -> Result<()> {
        if let Some(mut missing) = self.run_steps(frame)? {
            let base = self.frames.len();
            loop {
                self.frames.push(std::mem::replace(frame, Frame::new(Ops::default(), Purpose::Recompute)));
                let outcome = self.recompute(&missing);
                *frame = self.frames.swap_remove(base);
                drop(missing);
                match outcome.and_then(|()| self.run_steps(frame))? {
                    Some(node) => missing = node,
                    None => break,
                }
            }
        }
        Ok(())
    }

    /// Runs the recipes that bring `target` back. The caller must have a hold on it.
    pub(super) fn recompute(&mut self, target: &Arc<Node>) -> Result<()> {
        let _span = trace::span(|| Label::new("recompute", format!("recompute {} bytes", target.bytes())));
        let base = self.frames.len();
        self.evictable.note_miss(target);
        self.push_recompute_frames(target);
        while self.frames.len() > base {
            let mut frame = self.frames.pop().expect("the stack is above its base");
            match self.run_steps(&mut frame) {
                Ok(None) => {}
                Ok(Some(missing)) => {
                    self.frames.push(frame);
                    self.push_recompute_frames(&missing);
                }
                Err(error) if self.fuse_less(&mut frame, &error) => self.frames.push(frame),
                Err(error) => {
                    self.frames.truncate(base);
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
