//! One launch of a plan.

use latens_ir::Dispatch;
use latens_ir::cost::{Nanos, Properties};
use latens_ir::task::Task;

use crate::graph::{OffsetId, ScalarId, ValueId};
use crate::group::Ending;

/// One launch, and where its arguments come from. Its buffers are the inputs, then the outputs.
#[derive(Debug, Default)]
pub struct Step {
    /// `None` if the outputs need only be allocated.
    pub task: Option<Task>,
    /// What comes before the task, if the last output is an `UpdateSlice`.
    pub base_copy: Option<BaseCopy>,
    /// The ops that it computes, in order.
    pub members: Vec<ValueId>,
    /// Those of each of its kernels.
    pub(crate) groups: Vec<Vec<ValueId>>,
    /// Why its last kernel has no more.
    pub ending: Ending,
    /// The values that it reads.
    pub inputs: Vec<ValueId>,
    /// The values that it writes.
    pub outputs: Vec<Output>,
    /// The view whose offset each access takes. A whole value starts at 0.
    pub offsets: Vec<Option<OffsetId>>,
    /// The view of each operand that reads the base of its update, if it has one.
    pub(crate) base_reads: Vec<Option<OffsetId>>,
    /// What its kernels load of each input beyond that input's size, as a stencil does. That comes from a cache.
    pub(crate) reread_bytes: usize,
    /// Its scalars.
    pub scalars: Vec<ScalarSource>,
    /// The checks that it runs.
    pub checks: Vec<ValueId>,
    /// The inputs and outputs that no later step reads.
    pub last_uses: Vec<ValueId>,
}

/// How an `UpdateSlice` starts as its base, when the base cannot be donated to it.
#[derive(Debug)]
pub struct BaseCopy {
    /// The base, among the inputs.
    pub base: usize,
    /// The launch that copies from the base to the output. There is none if nothing is to be copied, or if the step's
    /// own task has the kernels.
    pub task: Option<Task>,
    /// The one offset of each of those kernels. In the step's own task they come after its other offsets.
    pub offsets: Vec<usize>,
}

/// A value that a step writes.
#[derive(Debug)]
pub struct Output {
    /// The value.
    pub value: ValueId,
    /// The inputs, by position, that may donate their memory to it if nothing outside the window holds them.
    pub donors: Vec<usize>,
}

/// Where a scalar argument comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScalarSource {
    /// The graph.
    Operand(ScalarId),
    /// These bits.
    Constant(u64),
}

impl Step {
    /// Its task, if it has one, and then its copy.
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.task.iter().chain(self.base_copy.iter().flat_map(|copy| &copy.task))
    }

    /// How it gets to the device.
    pub fn dispatch(&self) -> Dispatch {
        self.task.as_ref().map_or(Dispatch::Fused, Task::dispatch)
    }

    /// Whether it gives more than one value or check.
    pub fn has_many_results(&self) -> bool {
        self.outputs.len() + self.checks.len() > 1
    }

    /// The bytes that its task moves.
    pub fn bytes(&self, device: &Properties) -> usize {
        self.task.as_ref().map_or(0, |task| (task.cost(device).bytes as usize).saturating_sub(self.reread_bytes))
    }

    /// The bytes that the copy of its base moves, if that is a launch of its own.
    pub fn copy_bytes(&self, device: &Properties) -> usize {
        self.base_copy.iter().flat_map(|copy| &copy.task).map(|task| task.cost(device).bytes as usize).sum()
    }

    /// How long its task takes, with its launch.
    pub fn time(&self, device: &Properties) -> Nanos {
        self.task.as_ref().map_or(0.0, |task| device.launch + device.time(task.cost(device)))
    }
}

impl Output {
    pub(crate) fn new(value: ValueId) -> Output {
        Output { value, donors: Vec::new() }
    }
}
