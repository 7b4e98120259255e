//! A window that is being run, and how far it has got.

use std::rc::Rc;
use std::sync::Arc;

use latens_ir::Error;
use latens_plan::{Demand, Fusion, OpKind, Step, ValueId};

use super::compiled::Compiled;
use crate::graph::{Storage, Window};
use crate::summary;
use crate::trace::Label;
use crate::worker::checks;
use crate::worker::memory::NextUses;

/// Why a frame runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// For the user's ops. A step that fails fails its results.
    Recorded,
    /// To bring nodes back. A step that fails leaves them as they were.
    Recompute,
}

/// How many steps go to the device at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// A stage, as planned.
    Stages,
    /// One, until this stage ends. It did not fit, or did not start, as a whole.
    Steps,
    /// One, from now on. Something has failed, and each step must first look whether it needs that.
    Wary,
}

pub struct Frame {
    pub window: Box<Window>,
    pub purpose: Purpose,
    pub fusion: Fusion,
    /// `None` until the frame's turn comes.
    pub compiled: Option<Rc<Compiled>>,
    /// The step to run next.
    pub step: usize,
    /// The stage that it is in.
    pub stage: usize,
    pub pace: Pace,
    /// The storage so far of the blocks of the next launches, which eviction must leave alone.
    pub pinned: Vec<Option<Arc<Storage>>>,
    /// The values that are earlier tensors, whose recipes were fused in.
    pub spliced: Vec<ValueId>,
    /// Whether a blocking task may be left running, since no op here reads its results.
    pub may_detach: bool,
    /// Why an input of the next launches could not be recomputed.
    pub error: Option<Error>,
}

impl Frame {
    pub fn new(window: Box<Window>, purpose: Purpose) -> Frame {
        Frame {
            window,
            purpose,
            fusion: Fusion::Full,
            compiled: None,
            step: 0,
            stage: 0,
            pace: Pace::Stages,
            pinned: Vec::new(),
            spliced: Vec::new(),
            may_detach: false,
            error: None,
        }
    }

    /// Moves past some steps.
    pub fn advance(&mut self, steps: usize, compiled: &Compiled) {
        self.step += steps;
        if self.step == compiled.plan.stages[self.stage].steps.end {
            self.stage += 1;
            if self.pace == Pace::Steps {
                self.pace = Pace::Stages;
            }
        }
    }

    /// Lets go of some values. One that has failed stays, so that its failure can reach what is left unwritten.
    pub fn release(&mut self, values: impl IntoIterator<Item = ValueId>) {
        for value in values {
            self.window.nodes[value.index()].take_if(|node| self.pace != Pace::Wary || !node.has_failed());
        }
    }

    /// Whether a value has failed, as far as this frame cares. A recipe may lead through a tensor that has.
    pub fn has_failed(&self, value: ValueId) -> bool {
        let is_own = self.purpose == Purpose::Recorded && !self.spliced.contains(&value);
        is_own && self.window.node(value).is_some_and(|node| node.has_failed())
    }

    /// Whether a step needs something that has failed.
    pub fn needs_failure(&self, step: &Step) -> bool {
        step.inputs.iter().chain(&step.members).any(|&value| self.has_failed(value))
    }

    /// How to plan the next step if it fails, where smaller kernels may do better. `room` is the limit on memory, if it
    /// fails for want of that.
    pub fn less_fusion(&self, step: &Step, room: Option<usize>) -> Option<Fusion> {
        let could_fit = |room| step.outputs.iter().all(|output| self.window.graph.bytes(output.value) <= room);
        match self.fusion {
            Fusion::Full if step.has_many_results() => Some(Fusion::OneResult),
            Fusion::Full | Fusion::OneResult if step.inputs.len() > 1 && room.is_some_and(could_fit) => {
                Some(Fusion::OneOp)
            }
            _ => None,
        }
    }

    /// Whether its next launches are a stage of several steps.
    pub fn is_in_long_stage(&self, compiled: &Compiled) -> bool {
        self.pace == Pace::Stages && compiled.plan.stages[self.stage].steps.len() > 1
    }

    /// Whether its next launches would be tried again in smaller pieces, if they did not fit in `room`.
    pub fn can_shrink(&self, room: usize) -> bool {
        self.compiled.as_ref().is_some_and(|compiled| {
            self.is_in_long_stage(compiled) || self.less_fusion(&compiled.plan.steps[self.step], Some(room)).is_some()
        })
    }

    /// Hands the next step over to a frame of its own, to be planned again with this much `fusion`. The rest of the plan
    /// stands, so a failure costs no more than the step that it is in.
    pub fn split_off(&mut self, compiled: &Compiled, fusion: Fusion) -> Frame {
        let step = &compiled.plan.steps[self.step];
        let outputs = Vec::from_iter(step.outputs.iter().map(|output| output.value));
        outputs.iter().for_each(|&output| _ = self.window.ensure_node(output));
        let is_check = |value| self.window.graph.op(value).kind == OpKind::Check;
        let is_given = |value| step.inputs.contains(&value) || (is_check(value) && !step.checks.contains(&value));
        let members = self.window.ancestors(outputs.iter().chain(&step.checks).copied(), is_given);
        let mut window = self.window.extract(&members);
        let copies = Vec::from_iter(window.graph.values().filter(|&copy| !window.is_input(copy)));
        debug_assert_eq!(copies.len(), members.len(), "a step has no nameless source outside its members");
        for (member, copy) in members.into_iter().zip(copies) {
            // An earlier tensor must not fail for want of room now. It keeps its recipe, for a later step to use.
            let is_own = !self.spliced.contains(&member);
            let is_written = is_own && outputs.contains(&member);
            window.graph.set_demand(copy, if is_written { Demand::Written } else { Demand::Unseen });
            window.nodes[copy.index()].take_if(|node| !(is_written || (is_own && node.has_failed())));
        }
        if self.purpose == Purpose::Recorded {
            checks::skip_failed(&mut window);
        }
        self.pace = Pace::Wary;
        self.release(step.last_uses.iter().copied().filter(|value| !outputs.contains(value)));
        self.advance(1, compiled);
        Frame { fusion, ..Frame::new(window, self.purpose) }
    }

    /// Ends the frame, and returns its window.
    pub fn finish(mut self) -> Box<Window> {
        if self.pace == Pace::Wary && self.purpose == Purpose::Recorded {
            self.spliced.iter().for_each(|value| self.window.nodes[value.index()] = None);
            checks::fail_dependents(&mut self.window);
        }
        self.window
    }

    /// Adds the reads that it has yet to make.
    pub fn foresee(&self, uses: &mut NextUses) {
        match &self.compiled {
            None => uses.add_window(&self.window),
            Some(compiled) => compiled.plan.steps[self.step..].iter().for_each(|step| {
                uses.add_step(step.inputs.iter().filter_map(|&input| self.window.node(input).map(|node| &**node)));
            }),
        }
        uses.add_step([]);
    }

    pub fn label(&self, at: usize) -> Label {
        let compiled = self.compiled.as_ref().expect("a frame that launches has a plan");
        let task = compiled.programs[at].task.as_ref();
        let label = summary::label(&compiled.plan.steps[at], task, &self.window.graph, &self.window.sites);
        if self.purpose == Purpose::Recompute { Label { category: "recompute", ..label } } else { label }
    }
}
