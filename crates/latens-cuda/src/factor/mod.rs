//! Factorisations. Those that make the host wait for the GPU are detached, to a stream of their own.

mod elimination;
mod library;
mod polar;
mod small;
pub mod tiny;

use std::sync::Arc;

use latens_ir::backend::{Arguments, Detached, Program};
use latens_ir::factor::{Factor, Factoring};
use latens_ir::footprint::Footprint;
use latens_ir::memory::ALIGNMENT;
use latens_ir::{Result, ensure};

use crate::codegen::{Generated, Word, type_of};
use crate::driver::{Event, Stream};
use crate::memory::operand;
use crate::modules::Function;
use crate::solver::Libraries;

const CHORES: &str = include_str!("../kernels/factor_chores.cu");
const POLAR: &str = include_str!("../kernels/polar_steps.cu");

const WARP: usize = 32;
/// The threads in a block of a helper.
const THREADS: usize = 256;
/// The length of `Arguments::results` in our own kernels.
const MAX_RESULTS: usize = 4;

/// Whether the task is just a launch of its [`kernels`].
pub fn is_generated(task: &Factoring) -> bool {
    task.is_small() || elimination::takes(task)
}

/// The task's one kernel: all of it, or the helper that it launches between library calls.
pub fn kernels(task: &Factoring) -> Vec<Generated> {
    if is_generated(task) {
        return vec![if task.is_small() { small::kernel(task) } else { elimination::kernel(task) }];
    }
    let source = source(task, &[], &[if let Factor::Polar { .. } = task.factor { POLAR } else { CHORES }]);
    vec![Generated {
        source,
        words: Vec::new(),
        blocks: 0,
        threads: THREADS,
        workspace: 0,
        starts_early: false,
        cluster: 1,
    }]
}

/// The `texts`, after definitions of the task's type T and of the `constants`.
fn source(task: &Factoring, constants: &[(&str, usize)], texts: &[&str]) -> String {
    let constants: String = constants.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
    format!("typedef {} T;\n{constants}{}", type_of(task.dtype), texts.join("\n"))
}

fn address(task: &Factoring, buffer: usize) -> Word {
    Word::Address { buffer, access: buffer, size: task.dtype.size() }
}

fn constant(value: usize) -> Word {
    Word::Constant(value as u64)
}

/// Hands out the parts of a workspace. From address 0, it measures one.
#[derive(Default)]
struct Arena(u64);

impl Arena {
    fn take(&mut self, bytes: usize) -> u64 {
        let start = self.0;
        self.0 += bytes.next_multiple_of(ALIGNMENT) as u64;
        start
    }
}

/// One run of a task. Its addresses are valid for the task's footprint and workspace.
struct Run {
    task: Factoring,
    helper: Arc<Function>,
    libraries: Arc<Libraries>,
    /// The first and the last operand.
    operands: [u64; 2],
    /// The factors, and then the statuses.
    results: Vec<u64>,
    workspace: u64,
}

impl Run {
    fn stream(&self) -> &Arc<Stream> {
        &self.libraries.blas.stream
    }

    fn result(&self, index: usize) -> u64 {
        self.results[index]
    }

    /// The last result.
    fn statuses(&self) -> u64 {
        self.results[self.results.len() - 1]
    }

    /// Launches `chore` of the helper, on at least `threads` threads.
    ///
    /// # Safety
    /// `words` must be what that chore takes, and lead to valid addresses.
    unsafe fn help(&self, chore: u64, threads: usize, words: &[u64]) -> Result<()> {
        let mut argument = [0; 16];
        (argument[0], argument[1]) = (chore, threads as u64);
        argument[2..2 + words.len()].copy_from_slice(words);
        let blocks = threads.div_ceil(THREADS);
        ensure!(blocks <= i32::MAX as usize, Device, "{blocks} blocks are more than one launch can have");
        // SAFETY: the caller's promise.
        unsafe { self.helper.launch(self.stream(), blocks as u32, THREADS as u32, false, &argument) }
    }

    fn execute(&self, library_elements: usize) -> Result<()> {
        match self.task.factor {
            Factor::Polar { .. } => self.libraries.lock(false).and_then(|_stream| polar::run(self)),
            _ => library::run(self, library_elements),
        }
    }
}

pub struct Factoriser {
    task: Factoring,
    helper: Arc<Function>,
    main: Arc<Libraries>,
    side: Option<Arc<Libraries>>,
    footprint: Footprint,
    /// The size of cuSOLVER's own part of the workspace.
    library_elements: usize,
    workspace: usize,
}

impl Factoriser {
    pub fn new(
        task: Factoring,
        helper: Arc<Function>,
        main: Arc<Libraries>,
        side: Option<Arc<Libraries>>,
        footprint: Footprint,
    ) -> Result<Factoriser> {
        ensure!(task.batch <= i32::MAX as usize, Shape, "{} matrices are past the limit of 2^31 - 1", task.batch);
        let (mut arena, mut library_elements) = (Arena::default(), 0);
        if let Factor::Polar { .. } = task.factor {
            polar::Scratch::new(&task, &mut arena);
        } else {
            library_elements = library::workspace_elements(&task, &main)?;
            library::Scratch::new(&task, library_elements, &mut arena);
        }
        Ok(Factoriser { task, helper, main, side, footprint, library_elements, workspace: arena.0 as usize })
    }

    fn prepare(&self, libraries: &Arc<Libraries>, arguments: &Arguments) -> Result<Run> {
        self.footprint.check(arguments, self.workspace)?;
        let address = |at| operand(arguments, at, self.task.dtype);
        let operands = arguments.buffers.len() - self.task.result_shapes().len();
        Ok(Run {
            task: self.task,
            helper: self.helper.clone(),
            libraries: libraries.clone(),
            operands: [address(0), address(operands - 1)],
            results: (operands..arguments.buffers.len()).map(address).collect(),
            workspace: arguments.workspace.address,
        })
    }
}

impl Program for Factoriser {
    fn workspace(&self) -> usize {
        self.workspace
    }

    unsafe fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.prepare(&self.main, arguments)?.execute(self.library_elements)
    }

    unsafe fn detach(&self, arguments: &Arguments) -> Result<Option<Detached>> {
        let Some(side) = &self.side else { return Ok(None) };
        let (run, library_elements) = (self.prepare(side, arguments)?, self.library_elements);
        let ready = Event::after(&self.main.blas.stream)?;
        Ok(Some(Box::new(move || {
            let outcome = run.stream().wait_for(&ready).and_then(|()| run.execute(library_elements));
            // Even after a failure, the memory must not be handed out while a kernel still uses it.
            outcome.and(Event::after(run.stream()).and_then(|end| end.wait()))
        })))
    }
}
