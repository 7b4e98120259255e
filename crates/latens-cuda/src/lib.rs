//! The CUDA back end. It generates a kernel for each fused group, compiles it with NVRTC, and hands
//! products to cuBLAS and factorisations to cuSOLVER. The libraries are found at run time, so the build
//! needs no toolkit.

mod blas;
mod codegen;
mod disk_cache;
mod driver;
mod exit;
mod factor;
mod launch;
mod library;
mod mailbox;
mod memory;
mod modules;
mod nvrtc;
mod solver;
mod transfer;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use latens_ir::Result;
use latens_ir::backend::{Backend, Download, Fence, Memory, Program, Status};
use latens_ir::task::Task;

pub use driver::{device_count, has_fast_doubles};
pub use exit::watch_thread;

use crate::driver::{Event, Gpu, Stream};

/// A GPU, for one device: a compute stream, and the memory and transfers that are ordered on it.
pub struct Cuda {
    stream: Arc<Stream>,
    pool: Arc<memory::Pool>,
    transfers: transfer::Transfers,
    launcher: Rc<launch::Launcher>,
    /// Those of the compute stream, and of the stream for detached tasks.
    libraries: [Option<Arc<solver::Libraries>>; 2],
}

impl Cuda {
    /// Opens GPU number `ordinal`, or says what is missing.
    pub fn open(ordinal: usize) -> Result<Cuda> {
        let stream = Arc::new(Stream::new(Gpu::get(ordinal)?)?);
        let pool = Arc::new(memory::Pool::new(stream.clone()));
        let launcher = Rc::new(launch::Launcher::new(&stream, &pool)?);
        Ok(Cuda {
            transfers: transfer::Transfers::new(stream.clone()),
            stream,
            pool,
            launcher,
            libraries: [None, None],
        })
    }

    /// The libraries' handles, which are made on first use.
    fn libraries(&mut self, is_detached: bool) -> Result<Arc<solver::Libraries>> {
        let place = &mut self.libraries[usize::from(is_detached)];
        if let Some(libraries) = place {
            return Ok(libraries.clone());
        }
        let stream = if is_detached { Arc::new(Stream::new(self.stream.gpu)?) } else { self.stream.clone() };
        Ok(place.insert(Arc::new(solver::Libraries::new(&stream, &self.pool)?)).clone())
    }
}

impl Backend for Cuda {
    fn capacity(&self) -> usize {
        self.stream.gpu.memory
    }

    fn allocate(&mut self, bytes: usize, budget: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.pool.allocate(bytes, budget)?))
    }

    fn compile(&mut self, tasks: &[&Task]) -> Vec<Result<Box<dyn Program>>> {
        let generated: Vec<_> = tasks.iter().map(|task| codegen::generate(task)).collect();
        let sources: Vec<_> = generated.iter().flatten().map(|kernel| kernel.source.as_str()).collect();
        let mut functions = modules::load_all(self.stream.gpu, &sources).into_iter();
        let program = |(task, kernels): (&&Task, Vec<codegen::Generated>)| -> Result<Box<dyn Program>> {
            let functions: Vec<_> = functions.by_ref().take(kernels.len()).collect();
            Ok(match task {
                Task::Matmul(matmul) => {
                    Box::new(blas::Product::new(self.libraries(false)?.blas.clone(), matmul, task.footprint())?)
                }
                Task::Factor(factoring) if !factor::is_generated(factoring) => {
                    let helper = functions.into_iter().next().expect("a factorisation has one kernel")?;
                    let side = factoring.factor.iterates().then(|| self.libraries(true)).transpose()?;
                    Box::new(factor::Factoriser::new(
                        *factoring,
                        helper,
                        self.libraries(false)?,
                        side,
                        task.footprint(),
                    )?)
                }
                _ => Box::new(self.launcher.program(kernels, functions, task.footprint())?),
            })
        };
        tasks.iter().zip(generated).map(program).collect()
    }

    fn upload(&mut self, memory: &dyn Memory, bytes: &[u8]) -> Result<()> {
        self.transfers.upload(memory, bytes)
    }

    fn download(&mut self, memory: &dyn Memory, range: Range<usize>) -> Result<Box<dyn Download>> {
        self.transfers.download(memory, range)
    }

    fn fence(&mut self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(Event::after(&self.stream)?))
    }

    fn status(&mut self) -> Result<Box<dyn Status>> {
        Ok(Box::new(mailbox::Report::new(&self.stream)?))
    }
}
