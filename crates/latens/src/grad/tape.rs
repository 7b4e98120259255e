//! The ops between the parameters and the results of one call, and the pass back through them.
//!
//! Rules keep only tensors that are off their own tape, so the backward pass is itself seen by earlier transforms.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::ThreadId;

use latens_ir::Site;
use latens_runtime::call::{site, within};
use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};

use super::cotangent::{Flow, Gradient, Target};
use super::order::by_structure;
use super::own_rule::Vjp;
use super::reverse::backward_of;
use super::support::Reach;
use super::total::Total;
use crate::record::Results;
use crate::traced::{Mark, Transform, next_serial};
use crate::{Result, Tensor};

/// Gives what flows to each input, from the gradients of the results. At least one result has one.
pub type Backward = Box<dyn Fn(&[Option<Gradient>]) -> Result<SmallVec<[Option<Flow>; 2]>> + Send + Sync>;

thread_local! {
    static THREAD: ThreadId = std::thread::current().id();
}

pub struct Tape {
    pub serial: u64,
    is_open: AtomicBool,
    /// The thread that opened it.
    owner: ThreadId,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    entries: Vec<Entry>,
    slots: usize,
    targets: Vec<Target>,
    /// Whether another thread has made an entry, so that their order may differ from run to run.
    is_shared: bool,
}

pub struct Entry {
    site: Site,
    /// One for each input that is on the tape.
    pub inputs: SmallVec<[Option<Source>; 2]>,
    pub results: Range<usize>,
    /// Whether `backward` first takes the gradients of the inputs so far, and includes them in what it gives.
    continues: bool,
    backward: Backward,
}

/// An input's slot, and the number of its target.
#[derive(Clone, Copy)]
pub struct Source {
    pub slot: usize,
    target: usize,
}

/// An open tape. Once this is gone, the tensors that were on it are just their inner ones.
pub struct Session(Arc<Tape>);

/// A closed tape.
pub struct Recording {
    entries: Vec<Entry>,
    ends: Ends,
}

/// Where a backward pass starts and ends.
struct Ends {
    slots: usize,
    targets: Vec<Target>,
    parameters: Vec<Option<usize>>,
    results: Vec<Option<(usize, Target)>>,
}

impl Tape {
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn has(self: &Arc<Self>, tensor: &Tensor) -> bool {
        self.slot_of(tensor).is_some()
    }

    fn slot_of(self: &Arc<Self>, tensor: &Tensor) -> Option<usize> {
        if let Mark::Taped { slot, .. } = Transform::Reverse(self).find(tensor)?.mark { Some(slot) } else { None }
    }

    fn slot_and_target(self: &Arc<Self>, tensor: &Tensor) -> Option<(usize, Target)> {
        self.slot_of(tensor).map(|slot| (slot, Target::of(tensor)))
    }

    /// Notes an op, and returns its results with the floats among them on this tape.
    pub fn push(self: &Arc<Self>, inputs: &[&Tensor], results: Results, backward: Backward) -> Results {
        self.note(inputs, results, backward, false)
    }

    /// The same, for an op of one input and one result that no other transform is to see.
    pub fn push_rule(self: &Arc<Self>, input: &Tensor, result: Tensor, vjp: Vjp) -> Tensor {
        self.push(&[input], smallvec![result], backward_of(vjp, Reach::Whole, &[])).swap_remove(0)
    }

    /// The same, for an entry that [continues](Entry::continues). Every input must be on this tape.
    pub fn push_continuing(self: &Arc<Self>, inputs: &[&Tensor], results: Results, backward: Backward) -> Results {
        self.note(inputs, results, backward, true)
    }

    fn note(self: &Arc<Self>, inputs: &[&Tensor], results: Results, backward: Backward, continues: bool) -> Results {
        let mut log = self.log.lock();
        // Another thread may have ended the call meanwhile.
        if !self.is_open() {
            return results;
        }
        let mut sources = SmallVec::new();
        for input in inputs {
            sources.push(self.slot_of(input).map(|slot| Source { slot, target: log.target_of(input) }));
        }
        let slots = log.slots..log.slots + results.len();
        log.slots = slots.end;
        log.is_shared |= THREAD.with(|&thread| thread != self.owner);
        log.entries.push(Entry { site: site(), inputs: sources, results: slots.clone(), continues, backward });
        let mut marked = Results::new();
        for (result, slot) in results.into_iter().zip(slots) {
            let is_float = result.dtype().is_float();
            marked.push(if is_float { Mark::Taped { tape: self.clone(), slot }.on(result) } else { result });
        }
        marked
    }

    fn close(&self) -> Log {
        let mut log = self.log.lock();
        self.is_open.store(false, Relaxed);
        std::mem::take(&mut *log)
    }
}

impl Log {
    /// The number of a target that describes `tensor`. Most tensors are like one of the last few.
    fn target_of(&mut self, tensor: &Tensor) -> usize {
        const RECENT: usize = 4;
        let known = (0..self.targets.len()).rev().take(RECENT).find(|&at| self.targets[at].describes(tensor));
        known.unwrap_or_else(|| {
            self.targets.push(Target::of(tensor));
            self.targets.len() - 1
        })
    }
}

impl Session {
    pub fn open() -> Session {
        let owner = std::thread::current().id();
        Session(Arc::new(Tape { serial: next_serial(), is_open: true.into(), owner, log: Mutex::default() }))
    }

    /// `tensor` as a parameter.
    pub fn watch(&self, tensor: &Tensor) -> Tensor {
        let mut log = self.0.log.lock();
        let slot = log.slots;
        log.slots += 1;
        Mark::Taped { tape: self.0.clone(), slot }.on(tensor.live().clone())
    }

    /// A result of the function, off this tape.
    pub fn strip(&self, result: &Tensor) -> Result<Tensor> {
        let transform = Transform::Reverse(&self.0);
        transform.admit_result(result).map(|()| transform.below(result).clone())
    }

    /// The recording from `parameters` to `results`. Either may have tensors that are not on the tape.
    pub fn close(self, parameters: &[Tensor], results: &[Tensor]) -> Recording {
        let parameters = parameters.iter().map(|parameter| self.0.slot_of(parameter)).collect();
        let results = Vec::from_iter(results.iter().map(|result| self.0.slot_and_target(result)));
        let Log { mut entries, slots, targets, is_shared } = self.0.close();
        if is_shared {
            entries = by_structure(entries, slots, results.iter().flatten().map(|(slot, _)| *slot));
        }
        Recording { entries, ends: Ends { slots, targets, parameters, results } }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Recording {
    /// The gradient of each parameter, if it has one, from those of the results. It may be in the widened dtype.
    pub fn backward(&self, call: Site, seeds: Vec<Option<Gradient>>) -> Result<Vec<Option<Gradient>>> {
        self.ends.backward(call, seeds, self.entries.iter().rev())
    }

    /// The same, letting go of what each rule keeps once it has run.
    pub fn into_backward(self, call: Site, seeds: Vec<Option<Gradient>>) -> Result<Vec<Option<Gradient>>> {
        self.ends.backward(call, seeds, self.entries.into_iter().rev())
    }
}

impl Ends {
    /// Each op's rule is recorded as a part of that op's call, so that a failure names its line.
    fn backward(
        &self,
        call: Site,
        seeds: Vec<Option<Gradient>>,
        entries: impl Iterator<Item: Borrow<Entry>>,
    ) -> Result<Vec<Option<Gradient>>> {
        let mut totals: Vec<Total> = std::iter::repeat_with(Total::default).take(self.slots).collect();
        for (seed, result) in seeds.into_iter().zip(&self.results) {
            if let (Some(seed), Some((slot, target))) = (seed, result) {
                within(call, || totals[*slot].add(seed.into(), target))?;
            }
        }
        for entry in entries {
            let site = entry.borrow().site;
            within(site, || entry.borrow().run(&mut totals, &self.targets))?;
        }
        let total = |slot: &Option<usize>| slot.map_or(Ok(None), |slot| totals[slot].take_unrounded());
        within(call, || self.parameters.iter().map(total).collect())
    }
}

impl Entry {
    fn run(&self, totals: &mut [Total], targets: &[Target]) -> Result<()> {
        if totals[self.results.clone()].iter().all(Total::is_empty) {
            return Ok(());
        }
        let mut grads = SmallVec::<[_; 2]>::new();
        for source in self.inputs.iter().flatten().filter(|_| self.continues) {
            grads.push(totals[source.slot].take_unrounded()?);
        }
        for slot in self.results.clone() {
            grads.push(totals[slot].take()?);
        }
        let mut flows = (self.backward)(&grads)?;
        drop(grads);
        for (input, flow) in self.inputs.iter().zip(&mut flows) {
            if let (Some(source), Some(flow)) = (input, flow.take()) {
                totals[source.slot].add(flow, &targets[source.target])?;
            }
        }
        Ok(())
    }
}
