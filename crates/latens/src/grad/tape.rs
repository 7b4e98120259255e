//! Notes the ops between the parameters and the results of one call.
//!
//! Rules keep only tensors that are off their own tape, so the backward pass is itself seen by earlier transforms.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::ThreadId;

use latens_runtime::call::site;
use parking_lot::Mutex;

use super::cotangent::Target;
use super::recording::{Backward, Ends, Entry, Recording, Rule};
use super::reverse::Edge;
use crate::record::Results;
use crate::traced::{Mark, Transform, next_serial};
use crate::{Result, Tensor};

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
    recording: Recording,
    /// Whether another thread has made an entry, so that their order may differ from run to run.
    is_shared: bool,
}

/// An open tape. Once this is gone, the tensors that were on it are just their inner ones.
pub struct Session(Arc<Tape>);

impl Tape {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub fn has(self: &Arc<Self>, tensor: &Tensor) -> bool {
        self.slot_of(tensor).is_some()
    }

    #[inline]
    pub fn slot_of(self: &Arc<Self>, tensor: &Tensor) -> Option<usize> {
        if let Mark::Taped { slot, .. } = Transform::Reverse(self).find(tensor)?.mark { Some(slot) } else { None }
    }

    fn slot_and_target(self: &Arc<Self>, tensor: &Tensor) -> Option<(usize, Target)> {
        self.slot_of(tensor).map(|slot| (slot, Target::of(tensor)))
    }

    /// Notes an op that has a `rule` for all of its inputs. Returns its results, with the floats among them on this tape.
    pub fn push(self: &Arc<Self>, inputs: &[&Tensor], results: Results, rule: Rule) -> Results {
        self.push_with(inputs, results, Backward::Rule(rule))
    }

    /// The same, for a rule that [continues](Backward::Continuing). Every input must be on this tape.
    pub fn push_continuing(self: &Arc<Self>, inputs: &[&Tensor], results: Results, rule: Rule) -> Results {
        self.push_with(inputs, results, Backward::Continuing(rule))
    }

    fn push_with(self: &Arc<Self>, inputs: &[&Tensor], results: Results, backward: Backward) -> Results {
        let first = self.note(results.len(), backward, |recording| {
            for input in inputs {
                let slot = self.slot_of(input);
                recording.add_input(slot.map(|slot| (slot, *input)), None);
            }
        });
        self.mark_all(first, results)
    }

    /// Notes an op with `count` results, by its edges. Each comes with the slot and the tensor that it leads to. Returns
    /// the slot of the first result.
    #[inline]
    pub fn push_edges<'a>(
        &self,
        count: usize,
        edges: impl IntoIterator<Item = (usize, &'a Tensor, Edge)>,
    ) -> Option<usize> {
        self.note(count, Backward::Edges, |recording| {
            edges.into_iter().for_each(|(slot, input, edge)| recording.add_input(Some((slot, input)), Some(edge)));
        })
    }

    /// There is no slot if another thread has ended the call meanwhile.
    #[inline]
    fn note(&self, count: usize, backward: Backward, add_inputs: impl FnOnce(&mut Recording)) -> Option<usize> {
        let mut log = self.log.lock();
        if !self.is_open() {
            return None;
        }
        log.is_shared |= THREAD.with(|&thread| thread != self.owner);
        let recording = &mut log.recording;
        let first_input = recording.inputs.len();
        add_inputs(recording);
        let inputs = first_input..recording.inputs.len();
        let first = recording.add_slots(count);
        recording.entries.push(Entry { site: site(), inputs, results: first..first + count, backward });
        Some(first)
    }

    /// `result` in `slot`, if it has one and is a float.
    #[inline]
    pub fn mark(self: &Arc<Self>, slot: Option<usize>, result: Tensor) -> Tensor {
        match slot {
            Some(slot) if result.dtype().is_float() => Mark::Taped { tape: self.clone(), slot }.on(result),
            _ => result,
        }
    }

    /// The same for results in the slots from `first`.
    pub fn mark_all(self: &Arc<Self>, first: Option<usize>, results: Results) -> Results {
        let mut marked = Results::new();
        for (at, result) in results.into_iter().enumerate() {
            marked.push(self.mark(first.map(|first| first + at), result));
        }
        marked
    }

    fn close(&self) -> Log {
        let mut log = self.log.lock();
        self.is_open.store(false, Relaxed);
        std::mem::take(&mut *log)
    }
}

impl Session {
    pub fn open() -> Session {
        let owner = std::thread::current().id();
        let log = Mutex::new(Log { recording: Recording::new(), is_shared: false });
        Session(Arc::new(Tape { serial: next_serial(), is_open: true.into(), owner, log }))
    }

    /// `tensor` as a parameter.
    pub fn watch(&self, tensor: &Tensor) -> Tensor {
        let slot = self.0.log.lock().recording.add_slots(1);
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
        let Log { mut recording, is_shared } = self.0.close();
        recording.ends = Ends { parameters, results };
        if is_shared {
            recording.sort_by_structure();
        }
        recording
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.0.close();
    }
}
