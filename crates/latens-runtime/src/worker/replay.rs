//! Runs a plan as one piece: on several lanes, or as a graph once it keeps coming back.
//!
//! All of its memory is found first, so whatever cannot be had sends the plan to be run step by step.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use latens_ir::backend::{Arguments, Batch, Launch, Memo, Memory, Placement, Program, Status};
use latens_ir::{Error, Result};
use latens_plan::{Home, OpKind, Plan, Schedule, Structure};
use smallvec::SmallVec;

use super::Worker;
use super::execute::is_last_reader;
use super::faults::Fault;
use super::frame::Frame;
use super::plans::Compiled;
use crate::failure::Order;
use crate::readback::Read;
use crate::storage::Storage;
use crate::trace;

/// The most bytes of results and scratch memory. Step by step, a larger plan may need far less at once.
pub const MAX_WHOLE_BYTES: usize = 256 << 20;
/// A plan is hot from this run on. Each time that it has to make room for others, the number doubles.
const HOT_RUN: u32 = 3;
/// The most plans that keep their scratch memory and their graphs, and the most that they keep in all.
const MAX_HOT: usize = 256;
const MAX_HOT_BYTES: usize = 512 << 20;

/// A plan that can run as one piece.
pub struct Whole {
    schedule: Schedule,
    /// The bytes of each slot, and then of each lane's workspace.
    scratch: Vec<usize>,
    runs: Cell<u32>,
    hot_run: Cell<u32>,
    kept: RefCell<Option<Kept>>,
}

/// What a hot plan keeps between runs. Like the allocator's cache, it does not count as in use.
struct Kept {
    memo: Memo,
    scratch: Vec<Box<dyn Memory>>,
}

impl Whole {
    pub fn new(structure: &Structure, plan: &Plan, programs: &[Vec<Result<Box<dyn Program>>>]) -> Option<Whole> {
        let schedule = latens_plan::schedule(structure, plan).filter(|_| !plan.steps.is_empty())?;
        let mut workspaces = vec![0; schedule.lanes];
        for (programs, placement) in programs.iter().zip(&schedule.placements) {
            for program in programs {
                workspaces[placement.lane] = program.as_ref().ok()?.workspace().max(workspaces[placement.lane]);
            }
        }
        let scratch = [&schedule.slots[..], &workspaces].concat();
        let bytes = workspaces.iter().copied().fold(schedule.bytes(structure, plan), usize::saturating_add);
        let (runs, hot_run, kept) = (Cell::new(0), Cell::new(HOT_RUN), RefCell::new(None));
        (bytes <= MAX_WHOLE_BYTES).then_some(Whole { schedule, scratch, runs, hot_run, kept })
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.iter().sum()
    }
}

/// The plans that keep something, oldest first, each with its bytes.
#[derive(Default)]
pub struct Hot(VecDeque<(Weak<Compiled>, usize)>);

impl Hot {
    /// Makes the oldest plans let go until the rest are within these bounds. Returns whether any had to.
    pub fn shrink(&mut self, plans: usize, bytes: usize) -> bool {
        let (before, mut total) = (self.0.len(), self.0.iter().map(|entry| entry.1).sum::<usize>());
        while (self.0.len() > plans || total > bytes)
            && let Some((plan, freed)) = self.0.pop_front()
        {
            total -= freed;
            if let Some(Compiled { whole: Some(whole), .. }) = plan.upgrade().as_deref() {
                whole.kept.take();
                whole.runs.set(0);
                whole.hot_run.set(whole.hot_run.get().saturating_mul(2));
            }
        }
        self.0.len() < before
    }
}

impl Worker {
    /// Runs the frame's whole plan, if that is possible and worth it. `read` may get a head start.
    pub(super) fn run_whole(&mut self, frame: &mut Frame, read: Option<&Read>) -> bool {
        let compiled = self.plan(frame);
        let Some(whole) =
            compiled.whole.as_ref().filter(|_| self.policy.limit.is_none() && !self.epochs.is_overtaking())
        else {
            return false;
        };
        whole.runs.set(whole.runs.get().saturating_add(1));
        let is_hot = whole.runs.get() >= whole.hot_run.get();
        if !is_hot && whole.schedule.lanes == 1 {
            return false;
        }
        let Some(mut storages) = self.find_blocks(frame, &compiled.plan, &whole.schedule) else { return false };
        let kept = whole.kept.take();
        let is_listed = kept.is_some();
        let new = || {
            let scratch = whole.scratch.iter().map(|&bytes| self.allocate_if_free(bytes));
            Some(Kept { memo: None, scratch: scratch.collect::<Option<_>>()? })
        };
        let Some(mut kept) = kept.or_else(new) else { return false };
        self.shared.counters.peak_bytes.raise_to((self.bytes_in_use() + whole.scratch_bytes()) as u64);
        self.before_work(compiled.weight, &mut 0);
        let memo = is_hot.then_some(&mut kept.memo);
        match self.launch_whole(frame, &compiled, &storages, &kept.scratch, memo, read) {
            Ok(()) => self.fill_results(frame, &compiled.plan, &whole.schedule, &mut storages),
            Err(error) => self.fail_whole(frame, &compiled.plan, &error),
        }
        frame.next = compiled.plan.steps.len();
        if is_hot {
            whole.kept.replace(Some(kept));
            if !is_listed {
                self.hot.0.push_back((Rc::downgrade(&compiled), whole.scratch_bytes()));
                self.hot.shrink(MAX_HOT, MAX_HOT_BYTES.min(self.capacity / 16));
            }
        }
        true
    }

    fn allocate_if_free(&mut self, bytes: usize) -> Option<Box<dyn Memory>> {
        self.faults.pass(Fault::Allocation).and_then(|()| self.backend.allocate(bytes, self.budget())).ok()
    }

    /// The storage of each block that is not in a slot.
    fn find_blocks(&mut self, frame: &Frame, plan: &Plan, schedule: &Schedule) -> Option<Storages> {
        let mut storages = Storages::with_capacity(schedule.blocks.len());
        for block in &schedule.blocks {
            let taken = block.takeovers.iter().filter(|_| !frame.owes_recipes).find_map(|&input| {
                let (Home::Input(value), Some(storage)) = (schedule.blocks[input].home, &storages[input]) else {
                    return None;
                };
                let is_spare =
                    is_last_reader(frame.ops.nodes[value.index()].as_ref()?) && Arc::strong_count(storage) == 2;
                is_spare.then(|| storage.clone())
            });
            storages.push(match block.home {
                _ if taken.is_some() => taken,
                Home::Input(value) => {
                    let node = frame.ops.nodes[value.index()].as_ref()?;
                    let is_dropped = || node.state.lock().recipe().is_some();
                    Some(
                        self.evictable
                            .touch(node)
                            .or_else(|| (!is_dropped()).then(|| self.upload(node, Some(frame)).ok())?)?,
                    )
                }
                Home::Result(step, place) => {
                    let bytes = frame.ops.graph.structure.bytes(plan.steps[step].outputs[place].value);
                    Some(Storage::new(self.allocate_if_free(bytes)?, &self.shared))
                }
                Home::Slot(_) => None,
            });
        }
        Some(storages)
    }

    fn launch_whole(
        &mut self,
        frame: &mut Frame,
        compiled: &Compiled,
        storages: &Storages,
        scratch: &[Box<dyn Memory>],
        memo: Option<&mut Memo>,
        read: Option<&Read>,
    ) -> Result<()> {
        let (steps, schedule) = (&compiled.plan.steps, &compiled.whole.as_ref().expect("it runs whole").schedule);
        let memory = |block: usize| match (&storages[block], schedule.blocks[block].home) {
            (Some(storage), _) => &*storage.memory,
            (None, Home::Slot(slot)) => &*scratch[slot],
            (None, _) => unreachable!("only a slot has no storage"),
        };
        let buffers: SmallVec<[&dyn Memory; 32]> =
            schedule.buffers.iter().flatten().map(|&block| memory(block)).collect();
        let offsets: SmallVec<[usize; 32]> = steps.iter().flat_map(|step| frame.offsets(step)).collect();
        let scalars: SmallVec<[u64; 32]> = steps.iter().flat_map(|step| frame.scalars(step)).collect();
        let statuses: SmallVec<[&dyn Status; 4]> = steps.iter().flat_map(|step| frame.statuses(step)).collect();
        let bases =
            steps.iter().zip(&schedule.buffers).filter_map(|(step, blocks)| Some((step.seed.as_ref()?.base, blocks)));
        let pairs: SmallVec<[_; 2]> =
            bases.map(|(base, blocks)| [blocks[base], blocks[blocks.len() - 1]].map(memory)).collect();
        let (mut rest, mut pairs) = ((&buffers[..], &offsets[..], &scalars[..], &statuses[..]), pairs.iter());
        let mut launches = SmallVec::<[Launch; 8]>::with_capacity(steps.len());
        let mut places = Vec::new();
        for (at, (step, Placement { lane, waits, signal })) in steps.iter().zip(&schedule.placements).enumerate() {
            let (mut programs, mut waits) =
                (compiled.programs[at].iter().flatten().map(|program| &**program), &waits[..]);
            let program = step.task.as_ref().and_then(|_| programs.next());
            if let Some((seed, buffers)) = step.seed.as_ref().and_then(|seed| Some((seed, pairs.next()?))) {
                for (copy, (_, offset)) in
                    programs.zip(&seed.copies).filter(|_| !std::ptr::addr_eq(buffers[0], buffers[1]))
                {
                    let arguments = Arguments {
                        buffers,
                        offsets: std::slice::from_ref(offset),
                        scalars: &[],
                        statuses: &[],
                        workspace: None,
                    };
                    launches.push(Launch {
                        program: Some(copy),
                        arguments,
                        lane: *lane,
                        waits: std::mem::take(&mut waits),
                        signal: None,
                    });
                }
            }
            let arguments = Arguments {
                buffers: front(&mut rest.0, schedule.buffers[at].len()),
                offsets: front(&mut rest.1, step.offsets.len()),
                scalars: front(&mut rest.2, step.scalars.len()),
                statuses: front(&mut rest.3, step.checks.len()),
                workspace: Some(&*scratch[schedule.slots.len() + lane]),
            };
            places.extend(trace::is_on().then_some(launches.len()));
            launches.push(Launch { program, arguments, lane: *lane, waits, signal: *signal });
        }
        let wanted = read.and_then(|read| {
            let is_read = |block: &latens_plan::Block| matches!(block.home, Home::Result(step, place)
                if frame.ops.nodes[steps[step].outputs[place].value.index()].as_ref().is_some_and(|node| Arc::ptr_eq(node, &read.node)));
            Some((memory(schedule.blocks.iter().rposition(is_read)?), read.range.clone()?))
        });
        self.faults.pass(Fault::Launch)?;
        let mut timed = Vec::new();
        let stamps = trace::is_on().then_some(&mut timed);
        let ran = self.backend.run(Batch { launches: &launches, lanes: schedule.lanes, memo, read: wanted, stamps })?;
        for (at, stamps) in timed.into_iter().enumerate() {
            // The copies that come before a step count as that step.
            let step = &steps[places.partition_point(|&place| place < at)];
            trace::launched(&self.shared.name, frame.label(step), stamps);
        }
        self.shared.counters.kernels_launched.add(launches.iter().filter(|launch| launch.program.is_some()).count());
        self.shared.counters.graph_replays.add(ran.as_graph.into());
        drop(launches);
        drop(statuses);
        frame.download = ran.download;
        Ok(())
    }

    fn fill_results(&mut self, frame: &mut Frame, plan: &Plan, schedule: &Schedule, storages: &mut Storages) {
        for (block, storage) in schedule.blocks.iter().zip(storages.drain(..)) {
            match (block.home, storage) {
                (Home::Result(step, place), Some(storage)) => {
                    self.fill_output(frame, &plan.steps[step].outputs[place], storage)
                }
                // If it has been taken over, it must not look resident any longer.
                (Home::Input(value), _) if !frame.owes_recipes => frame.ops.nodes[value.index()] = None,
                _ => {}
            }
        }
    }

    /// Nobody knows how far a failed launch got, so everything that the plan makes fails.
    fn fail_whole(&mut self, frame: &mut Frame, plan: &Plan, error: &Error) {
        let site = frame.ops.sites
            [plan.steps.iter().flat_map(|step| &step.outputs).next().map_or(0, |output| output.value.index())];
        let (failure, values) = (self.checks.fail(Order::next(), site, error.clone()), &frame.ops.graph.structure.ops);
        for (at, node) in frame.ops.nodes.iter().enumerate().filter(|(at, _)| values[*at].kind != OpKind::Input) {
            if let Some(node) = node.as_ref().filter(|_| !frame.spliced.iter().any(|value| value.index() == at)) {
                let mut state = node.state.lock();
                state.taint = state.taint.join(&failure);
            }
        }
    }
}

type Storages = SmallVec<[Option<Arc<Storage>>; 16]>;

fn front<'a, T>(rest: &mut &'a [T], len: usize) -> &'a [T] {
    rest.split_off(..len).expect("every step has its own arguments")
}
