//! Lets a small read overtake long work that it does not need.
//!
//! A new epoch starts before each heavy piece of work, and storage notes the epoch that wrote it. The
//! ops behind a read then run on a lane that waits only for the epochs of their inputs.

use std::sync::atomic::Ordering::Relaxed;

use latens_ir::Primitive;
use latens_ir::layout::numel;
use latens_plan::{OpKind, Operand};

use super::Worker;
use super::split::Part;
use crate::node::Node;
use crate::window::estimate_work;

/// The [weight](latens_ir::task::Task::weight) of work that is worth overtaking: about 0.1 ms of a GPU.
const HEAVY: u64 = 1 << 25;
/// The most estimated work, and bytes of one upload or result, that may overtake.
const LIGHT: u64 = 1 << 20;
/// A window with this much estimated work runs its read's ops first.
const HEAVY_WINDOW: u64 = 1 << 28;

#[derive(Default)]
pub struct Epochs {
    latest: u64,
    /// The last one that the running ops come after, if they overtake the rest.
    overtaking: Option<u64>,
    /// Whether heavy work has been started since the device was last seen idle.
    may_be_busy: bool,
}

impl Epochs {
    pub fn is_overtaking(&self) -> bool {
        self.overtaking.is_some()
    }

    /// The epoch of what is written now.
    pub fn current(&self) -> u64 {
        self.overtaking.unwrap_or(self.latest)
    }
}

impl Worker {
    /// Call before launching work of this weight. `so_far` adds up that of one frame.
    #[inline]
    pub(super) fn before_work(&mut self, weight: u64, so_far: &mut u64) {
        *so_far = so_far.saturating_add(weight);
        // An epoch that cannot be marked just goes on.
        if *so_far > HEAVY
            && !self.epochs.is_overtaking()
            && let Ok(epoch) = self.backend.start_epoch()
        {
            (self.epochs.latest, self.epochs.may_be_busy, *so_far) = (epoch, true, 0);
        }
    }

    /// Whether heavy work may still be running.
    fn is_busy(&mut self) -> bool {
        self.epochs.may_be_busy = self.epochs.may_be_busy && self.backend.is_busy();
        self.epochs.may_be_busy
    }

    pub(super) fn is_heavy(&self, part: &Part) -> bool {
        part.work >= HEAVY_WINDOW && part.policy.limit.is_none()
    }

    /// Answers the part's read ahead of everything else, if it is light and the rest is not.
    pub(super) fn overtake(&mut self, part: &mut Part) {
        if part.read.is_none() || part.policy.limit.is_some() || !(self.is_busy() || self.is_heavy(part)) {
            return;
        }
        let Some((needed, epoch)) = self.ancestry(part) else { return };
        let overtakes =
            self.epochs.may_be_busy && epoch < self.epochs.latest && self.backend.overtake(Some(epoch)).is_ok();
        if !overtakes && !self.is_heavy(part) {
            return;
        }
        self.epochs.overtaking = overtakes.then_some(epoch);
        let ((ops, guards), read) = (part.take(&needed), part.read.take().expect("there is a read"));
        let mut finished = (ops.len() > 0).then(|| self.run_ops(ops, guards, false, Some(&read)));
        let reply = self.start_read(&read, finished.as_mut().and_then(|frame| frame.download.take()));
        if self.epochs.overtaking.take().is_some() {
            // This fails only if the device is lost, which the next launch reports.
            _ = self.backend.overtake(None);
        }
        finished.into_iter().for_each(|frame| self.retire(frame));
        read.answer(reply);
    }

    /// The ops that the read needs and the last epoch of their inputs, unless they are heavy or missing.
    fn ancestry(&self, part: &Part) -> Option<(Vec<bool>, u64)> {
        let (read, graph) = (part.read.as_ref()?, &part.ops.graph);
        let epoch_of = |node: &Node| {
            let state = node.state.lock();
            let is_uploaded = node.known.is_some() || state.history.iter().any(|history| history.upload.is_some());
            let upload = (is_uploaded && node.bytes() as u64 <= LIGHT).then_some(0);
            state
                .storage
                .as_ref()
                .map(|storage| storage.epoch.load(Relaxed))
                .or(upload)
                .filter(|_| !self.stalls.is_pending(node))
        };
        let mut needed = vec![false; part.ops.len()];
        let Some(last) = part.ops.made_here(&read.node) else { return Some((needed, epoch_of(&read.node)?)) };
        let (mut epoch, mut work, mut guards) = (0, 0_u64, part.guards.iter().rev().peekable());
        needed[last.index()] = true;
        for value in graph.structure.values().rev() {
            if let Some(guard) = guards.next_if(|guard| guard.guarded == value) {
                needed[guard.check.index()] = needed[value.index()];
            }
            let (op, shape) = (graph.structure.op(value), graph.structure.shape(value));
            match op.kind {
                _ if !needed[value.index()] => continue,
                OpKind::Input => {
                    epoch = epoch.max(epoch_of(part.ops.nodes[value.index()].as_ref()?)?);
                    needed[value.index()] = false;
                }
                OpKind::Primitive(Primitive::Factor(_)) => return None,
                OpKind::Primitive(primitive) => {
                    let first = match graph.operands(value).next() {
                        Some(Operand::Value(read, view)) => {
                            view.map_or_else(|| graph.structure.shape(read).into(), |view| view.shape)
                        }
                        _ => Default::default(),
                    };
                    work += estimate_work(primitive, shape, &first).max(numel(shape) as u64).min(2 * LIGHT);
                }
                _ => {}
            }
            if work > LIGHT {
                return None;
            }
            op.reads().for_each(|read| needed[read.index()] = true);
        }
        Some((needed, epoch))
    }
}
