//! Fills in the arguments of generated kernels and launches them.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;

use latens_ir::backend::{Arguments, Program};
use latens_ir::cost::Cost;
use latens_ir::footprint::Footprint;
use latens_ir::{Result, ensure};

use crate::codegen::{Generated, Word};
use crate::driver::Stream;
use crate::host_slots::{Readback, Report};
use crate::modules::Function;
use crate::streams::Streams;

/// A task that moves fewer bytes has them all in the cache anyway, so it does not alternate.
const MIN_ALTERNATING_BYTES: f64 = 8e6;

/// What the generated kernels of one device share.
pub struct Launcher {
    pub streams: Streams,
    words: RefCell<Vec<u64>>,
    backwards: Cell<bool>,
}

impl Launcher {
    pub fn new(streams: Streams) -> Launcher {
        Launcher { streams, words: RefCell::default(), backwards: Cell::new(false) }
    }

    /// The program that launches a task's `kernels` in order.
    pub fn program(
        self: &Rc<Self>,
        cost: Cost,
        footprint: Footprint,
        kernels: Vec<Generated>,
        functions: Vec<Result<Arc<Function>>>,
    ) -> Result<Kernels> {
        let workspace = kernels.iter().map(|kernel| kernel.workspace).max().unwrap_or(0);
        let (mut hasher, mut launches) = (foldhash::fast::FixedState::default().build_hasher(), Vec::new());
        for (Generated { source, words, blocks, threads, starts_early, cluster, .. }, function) in
            kernels.into_iter().zip(functions)
        {
            ensure!(blocks <= i32::MAX as usize, Device, "{blocks} blocks are more than one launch can have");
            source.hash(&mut hasher);
            launches.push(KernelLaunch {
                function: function?,
                words,
                blocks: blocks as u32,
                threads: threads as u32,
                starts_early,
                cluster,
            });
        }
        let alternates = cost.bytes >= MIN_ALTERNATING_BYTES;
        Ok(Kernels { launcher: self.clone(), launches, footprint, workspace, alternates, hash: hasher.finish() })
    }
}

pub struct KernelLaunch {
    pub function: Arc<Function>,
    words: Vec<Word>,
    pub blocks: u32,
    pub threads: u32,
    pub starts_early: bool,
    pub cluster: usize,
}

/// The generated kernels of one task.
pub struct Kernels {
    launcher: Rc<Launcher>,
    launches: Vec<KernelLaunch>,
    footprint: Footprint,
    workspace: usize,
    alternates: bool,
    hash: u64,
}

impl Kernels {
    pub fn launches(&self) -> &[KernelLaunch] {
        &self.launches
    }

    /// Whether it can send a result to the host as it ends, which saves a launch.
    pub fn can_read_back(&self) -> bool {
        self.launches.last().is_some_and(|launch| launch.words.contains(&Word::Readback(0)))
    }

    /// Calls `visit` with each kernel and its words, for the current stream.
    pub fn each(
        &self,
        arguments: &Arguments,
        readback: Readback,
        mut visit: impl FnMut(&KernelLaunch, &[u64]) -> Result<()>,
    ) -> Result<()> {
        self.footprint.check(arguments, self.workspace)?;
        let Launcher { streams, words, backwards } = &*self.launcher;
        let backwards = self.alternates && backwards.replace(!backwards.get());
        let value = |word: &Word| match *word {
            Word::Constant(bits) => bits,
            Word::Scalar(index) => arguments.scalars[index],
            Word::Offset(access) => arguments.offsets[access] as u64,
            Word::Address { buffer, access, size } => {
                arguments.buffers[buffer].address + (arguments.offsets[access] * size) as u64
            }
            Word::Status { status, part } => {
                let report = (arguments.statuses[status] as &dyn Any).downcast_ref::<Report>();
                report.expect("the status is a GPU's").addresses()[part]
            }
            Word::Workspace(start) => arguments.workspace.address + start as u64,
            Word::Backwards => backwards.into(),
            Word::Tickets => streams.tickets(streams.current.get()),
            Word::Readback(part) => readback[part],
        };
        let mut words = words.borrow_mut();
        self.launches.iter().try_for_each(|launch| {
            words.clear();
            words.extend(launch.words.iter().map(value));
            visit(launch, &words)
        })
    }

    /// Launches each kernel on the current stream, and then tells `launched`.
    pub fn start(
        &self,
        arguments: &Arguments,
        readback: Readback,
        mut launched: impl FnMut(&Stream, &KernelLaunch, &[u64]) -> Result<()>,
    ) -> Result<()> {
        let stream = self.launcher.streams.stream(self.launcher.streams.current.get())?;
        self.each(arguments, readback, |launch, words| {
            // SAFETY: the generator listed these words, and the footprint is inside the buffers.
            unsafe { launch.function.launch(stream, launch.blocks, launch.threads, launch.starts_early, words)? };
            launched(stream, launch, words)
        })
    }
}

impl Program for Kernels {
    fn code_hash(&self) -> Option<u64> {
        Some(self.hash)
    }

    fn workspace(&self) -> usize {
        self.workspace
    }

    unsafe fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.start(arguments, Readback::default(), |_, _, _| Ok(()))
    }
}
