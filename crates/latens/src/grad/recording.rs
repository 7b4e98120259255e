//! What a tape holds, and the pass back through it. Its lists are flat, so that most ops allocate nothing there.

use std::ops::Range;

use latens_ir::Site;
use latens_runtime::call::{within, within_backward};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::cotangent::{Flow, Gradient, Target};
use super::reverse::Edge;
use super::total::Total;
use crate::{Result, Tensor};

/// Gives what flows to each input, from the gradients of the results. At least one result has one.
pub type Rule = Box<dyn Fn(&[Option<Gradient>]) -> Result<Flows> + Send + Sync>;
type Flows = SmallVec<[Option<Flow>; 2]>;

/// The largest lists that are kept for the next tape: those of about 25,000 ops.
const MAX_SPARE_BYTES: usize = 8 << 20;

/// The emptied lists of an earlier tape. Growing new ones would copy them and fault in their pages, in every call.
static SPARE_LISTS: Mutex<(Vec<Entry>, Vec<Input>)> = Mutex::new((Vec::new(), Vec::new()));

#[derive(Default)]
pub struct Recording {
    pub entries: Vec<Entry>,
    /// Those of each entry in turn.
    pub inputs: Vec<Input>,
    targets: Vec<Target>,
    /// How many tensors have been on the tape.
    pub slots: usize,
    pub ends: Ends,
}

/// Where a backward pass starts and ends.
#[derive(Default)]
pub struct Ends {
    pub parameters: Vec<Option<usize>>,
    pub results: Vec<Option<(usize, Target)>>,
}

/// One op.
pub struct Entry {
    pub site: Site,
    /// Among the recording's.
    pub inputs: Range<usize>,
    /// Their slots.
    pub results: Range<usize>,
    pub backward: Backward,
}

/// How the gradients of an op's results reach its inputs.
pub enum Backward {
    /// Each input has an edge.
    Edges,
    Rule(Rule),
    /// The rule first takes the gradients of the inputs so far, and includes them in what it gives.
    Continuing(Rule),
}

pub struct Input {
    /// `None` if it is not on the tape.
    pub source: Option<Source>,
    edge: Option<Edge>,
}

/// An input's slot, and the number of its target.
#[derive(Clone, Copy)]
pub struct Source {
    pub slot: usize,
    target: usize,
}

impl Drop for Recording {
    fn drop(&mut self) {
        let bytes = self.entries.capacity() * size_of::<Entry>() + self.inputs.capacity() * size_of::<Input>();
        if !(1..=MAX_SPARE_BYTES).contains(&bytes) {
            return;
        }
        // A rule may own another recording, so none is dropped under the lock.
        self.entries.clear();
        self.inputs.clear();
        let (entries, inputs) = &mut *SPARE_LISTS.lock();
        if self.entries.capacity() > entries.capacity() {
            std::mem::swap(entries, &mut self.entries);
            std::mem::swap(inputs, &mut self.inputs);
        }
    }
}

/// Noting.
impl Recording {
    pub fn new() -> Recording {
        let (entries, inputs) = std::mem::take(&mut *SPARE_LISTS.lock());
        Recording { entries, inputs, targets: Vec::new(), slots: 0, ends: Ends::default() }
    }

    /// Frees the room that a longer tape has left in its lists.
    pub fn shrink(&mut self) {
        self.entries.shrink_to(2 * self.entries.len());
        self.inputs.shrink_to(2 * self.inputs.len());
    }

    /// Returns the first of the new slots.
    #[inline]
    pub fn add_slots(&mut self, count: usize) -> usize {
        self.slots += count;
        self.slots - count
    }

    /// Adds an input of the next entry, by its slot and its tensor if it is on the tape.
    #[inline]
    pub fn add_input(&mut self, taped: Option<(usize, &Tensor)>, edge: Option<Edge>) {
        let source = taped.map(|(slot, tensor)| Source { slot, target: self.target_of(tensor) });
        self.inputs.push(Input { source, edge });
    }

    /// The number of a target that describes `tensor`. Most tensors are like one of the last few.
    fn target_of(&mut self, tensor: &Tensor) -> usize {
        const RECENT: usize = 4;
        let known = tensor.lone_value().and_then(|(value, shape)| {
            (0..self.targets.len()).rev().take(RECENT).find(|&at| self.targets[at].is_for(value, shape))
        });
        known.unwrap_or_else(|| {
            self.targets.push(Target::of(tensor));
            self.targets.len() - 1
        })
    }
}

/// The backward pass.
impl Recording {
    /// The gradient of each parameter, if it has one, from those of the results. It may be in the widened dtype.
    pub fn backward(&self, call: Site, seeds: Vec<Option<Gradient>>) -> Result<Vec<Option<Gradient>>> {
        let mut totals = self.seeded(call, seeds)?;
        self.entries.iter().rev().try_for_each(|entry| self.run(entry, &mut totals))?;
        self.of_parameters(call, totals)
    }

    /// The same, letting go of what each rule keeps once it has run.
    pub fn into_backward(mut self, call: Site, seeds: Vec<Option<Gradient>>) -> Result<Vec<Option<Gradient>>> {
        let mut totals = self.seeded(call, seeds)?;
        while let Some(entry) = self.entries.pop() {
            self.run(&entry, &mut totals)?;
            self.release(entry);
        }
        self.of_parameters(call, totals)
    }

    /// Lets go of what an entry keeps.
    #[inline]
    pub fn release(&mut self, entry: Entry) {
        self.inputs[entry.inputs].iter_mut().for_each(|input| input.edge = None);
    }

    /// The total of each slot, at the start.
    fn seeded(&self, call: Site, seeds: Vec<Option<Gradient>>) -> Result<Vec<Total>> {
        let mut totals: Vec<Total> = std::iter::repeat_with(Total::default).take(self.slots).collect();
        for (seed, result) in seeds.into_iter().zip(&self.ends.results) {
            if let (Some(seed), Some((slot, target))) = (seed, result) {
                within(call, || totals[*slot].add(seed.into(), target))?;
            }
        }
        Ok(totals)
    }

    fn of_parameters(&self, call: Site, mut totals: Vec<Total>) -> Result<Vec<Option<Gradient>>> {
        let total = |slot: &Option<usize>| slot.map_or(Ok(None), |slot| totals[slot].take_unrounded());
        within(call, || self.ends.parameters.iter().map(total).collect())
    }

    /// An op's rule is recorded as a part of that op's call, so that a failure names its line.
    fn run(&self, entry: &Entry, totals: &mut [Total]) -> Result<()> {
        if totals[entry.results.clone()].iter().all(Total::is_empty) {
            return Ok(());
        }
        let inputs = &self.inputs[entry.inputs.clone()];
        within_backward(entry.site, || match (&entry.backward, inputs) {
            (Backward::Edges, [_] | [_, _]) if entry.results.len() == 1 => {
                let grad = totals[entry.results.start].take()?;
                grad.map_or(Ok(()), |grad| self.pass_on(grad, inputs, totals))
            }
            _ => self.pass_on_all(entry, inputs, totals),
        })
    }

    /// The short path, from one result to one or two inputs.
    #[inline]
    fn pass_on(&self, grad: Gradient, inputs: &[Input], totals: &mut [Total]) -> Result<()> {
        let (last, others) = inputs.split_last().expect("it has an input");
        let Some(first) = others.first() else { return self.add(last, last.edge().follow_last(grad)?, totals) };
        let to_first = first.edge().follow(&grad)?;
        let to_last = last.edge().follow_last(grad)?;
        self.add(first, to_first, totals)?;
        self.add(last, to_last, totals)
    }

    fn pass_on_all(&self, entry: &Entry, inputs: &[Input], totals: &mut [Total]) -> Result<()> {
        let mut grads = SmallVec::<[_; 2]>::new();
        if let Backward::Continuing(_) = entry.backward {
            for source in inputs.iter().filter_map(|input| input.source) {
                grads.push(totals[source.slot].take_unrounded()?);
            }
        }
        for slot in entry.results.clone() {
            grads.push(totals[slot].take()?);
        }
        let flows = match &entry.backward {
            Backward::Edges => inputs.iter().map(|input| input.edge().flow(&grads)).collect::<Result<Flows>>()?,
            Backward::Rule(rule) | Backward::Continuing(rule) => rule(&grads)?,
        };
        drop(grads);
        inputs.iter().zip(flows).try_for_each(|(input, flow)| flow.map_or(Ok(()), |flow| self.add(input, flow, totals)))
    }

    #[inline]
    fn add(&self, input: &Input, flow: Flow, totals: &mut [Total]) -> Result<()> {
        input.source.map_or(Ok(()), |source| totals[source.slot].add(flow, &self.targets[source.target]))
    }
}

impl Input {
    #[inline]
    fn edge(&self) -> &Edge {
        self.edge.as_ref().expect("its entry has edges, and has not run")
    }
}
