//! Fills in the arguments of generated kernels and launches them.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;

use latens_ir::backend::{Arguments, Program};
use latens_ir::task::Footprint;
use latens_ir::{Result, ensure};

use crate::codegen::{Generated, MAX_TICKETS, Word};
use crate::driver::{Stream, call};
use crate::mailbox::Report;
use crate::memory::{Buffer, Pool, address};
use crate::modules::Function;

/// What the generated kernels of one stream share.
pub struct Launcher {
    stream: Arc<Stream>,
    /// Counters by which a kernel's blocks find out which is last. Kernels leave them at zero.
    tickets: Buffer,
    words: RefCell<Vec<u64>>,
    backwards: Cell<bool>,
}

impl Launcher {
    pub fn new(stream: &Arc<Stream>, pool: &Arc<Pool>) -> Result<Launcher> {
        let (tickets, _entered) = (pool.allocate(4 * MAX_TICKETS, usize::MAX)?, stream.gpu.enter()?);
        // SAFETY: the block has this size.
        unsafe { call!(cuMemsetD8Async(tickets.address, 0, 4 * MAX_TICKETS, stream.raw))? };
        Ok(Launcher { stream: stream.clone(), tickets, words: RefCell::default(), backwards: Cell::new(false) })
    }

    /// The program that launches `kernels` in order.
    pub fn program(
        self: &Rc<Self>,
        kernels: Vec<Generated>,
        functions: Vec<Result<Arc<Function>>>,
        footprint: Footprint,
    ) -> Result<Kernels> {
        let workspace = kernels.iter().map(|kernel| kernel.workspace).max().unwrap_or(0);
        let (mut hasher, mut launches) = (DefaultHasher::new(), Vec::new());
        for (Generated { source, words, blocks, threads, .. }, function) in kernels.into_iter().zip(functions) {
            ensure!(blocks <= i32::MAX as usize, Device, "{blocks} blocks are more than one launch can have");
            source.hash(&mut hasher);
            launches.push(Launch { function: function?, words, blocks: blocks as u32, threads: threads as u32 });
        }
        Ok(Kernels { launcher: self.clone(), launches, footprint, workspace, hash: hasher.finish() })
    }
}

struct Launch {
    function: Arc<Function>,
    words: Vec<Word>,
    blocks: u32,
    threads: u32,
}

/// The generated kernels of one task.
pub struct Kernels {
    launcher: Rc<Launcher>,
    launches: Vec<Launch>,
    footprint: Footprint,
    workspace: usize,
    hash: u64,
}

impl Program for Kernels {
    fn code_hash(&self) -> Option<u64> {
        Some(self.hash)
    }

    fn workspace(&self) -> usize {
        self.workspace
    }

    fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.footprint.check(arguments)?;
        let room = arguments.workspace.map_or(0, |memory| memory.bytes());
        ensure!(room >= self.workspace, Internal, "a kernel was given too little workspace");
        let backwards = self.launcher.backwards.replace(!self.launcher.backwards.get());
        let value = |word: &Word| match *word {
            Word::Constant(bits) => bits,
            Word::Scalar(index) => arguments.scalars[index],
            Word::Offset(access) => arguments.offsets[access] as u64,
            Word::Address { buffer, access, size } => {
                address(arguments.buffers[buffer]) + (arguments.offsets[access] * size) as u64
            }
            Word::Status { status, part } => {
                let report = (arguments.statuses[status] as &dyn Any).downcast_ref::<Report>();
                report.expect("the status is a GPU's").addresses()[part]
            }
            Word::Workspace(start) => arguments.workspace.map_or(0, address) + start as u64,
            Word::Backwards => backwards.into(),
            Word::Tickets => self.launcher.tickets.address,
        };
        let mut words = self.launcher.words.borrow_mut();
        for launch in &self.launches {
            words.clear();
            words.extend(launch.words.iter().map(value));
            // SAFETY: the generator listed these words, and the footprint is inside the buffers.
            unsafe { launch.function.launch(&self.launcher.stream, launch.blocks, launch.threads, &words)? };
        }
        Ok(())
    }
}
