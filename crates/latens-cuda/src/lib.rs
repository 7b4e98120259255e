//! The CUDA back end. It generates a kernel for each fused group, compiles it with NVRTC, and hands
//! products to cuBLAS, factorisations to cuSOLVER and convolutions to cuDNN. The libraries are found at run
//! time, so the build needs no toolkit.

mod anticipation;
mod attention;
mod batch;
mod blas;
mod blocking;
mod codegen;
mod convolution;
mod custom;
mod disk_cache;
mod driver;
mod exit;
mod factor;
mod fft;
mod graph;
mod host_slots;
mod launch;
mod library;
mod marks;
mod memory;
mod modules;
mod nccl;
mod nvrtc;
mod open;
mod product;
mod programs;
mod solver;
mod stamp;
mod streams;
mod survey;
mod transfer;

use std::rc::Rc;
use std::sync::Arc;

use latens_ir::Result;
use latens_ir::backend::{Backend, Batch, Download, Fence, Passed, Program, Ran, Status, Stopped, Upcoming};
use latens_ir::cost::Properties;
use latens_ir::kernel::Bundle;
use latens_ir::memory::{DeviceSlice, HostSource, Memory};
use latens_ir::task::Task;

pub use convolution::has_convolution;
pub use driver::device_count;
pub use nccl::{Nccl, NcclId};
pub use open::{has_fast_doubles, synchronize};
pub use programs::source;
pub use survey::survey;

use crate::driver::{Event, Stream};
use crate::launch::Launcher;
use crate::streams::{BATCH_STREAMS, Streams};

/// A GPU, for one device: its streams, and the memory and transfers that are ordered on the main one.
pub struct Cuda {
    main: Arc<Stream>,
    pool: Arc<memory::Pool>,
    transfers: transfer::Transfers,
    launcher: Rc<Launcher>,
    known_calls: batch::KnownCalls,
}

impl Cuda {
    /// Opens GPU number `ordinal`, or says what is missing.
    pub fn open(ordinal: usize) -> Result<Cuda> {
        let gpu = open::gpu(ordinal)?;
        memory::leave_room_for_driver(gpu)?;
        let main = Arc::new(Stream::new(gpu, false)?);
        let pool = memory::Pool::new(main.clone());
        let launcher = Rc::new(Launcher::new(Streams::new(pool.clone())?));
        Ok(Cuda { main, pool, transfers: transfer::Transfers::default(), launcher, known_calls: Default::default() })
    }
}

impl Backend for Cuda {
    /// The rates are a data-centre card's. Only their ratios matter, and those are much alike on every card.
    fn properties(&self) -> Properties {
        Properties {
            capacity: self.main.gpu.memory,
            streams: BATCH_STREAMS,
            runs_beside_host: true,
            bytes_per_ns: 2500.0,
            flops_per_ns: 25_000.0,
            half_product_speedup: 14.0,
            launch: 2000.0,
            max_kept_row: codegen::max_kept_row(self.main.gpu.architecture),
        }
    }

    fn allocate(&mut self, bytes: usize, budget: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.pool.allocate(bytes, budget)?))
    }

    fn upload(&mut self, source: &dyn HostSource, bytes: usize, budget: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.transfers.upload(&self.pool, source, bytes, budget)?))
    }

    fn compile(&mut self, tasks: &[&Task], upcoming: Upcoming) -> Vec<Result<Box<dyn Program>>> {
        programs::compile(tasks, upcoming, &self.launcher, &self.properties())
    }

    fn anticipate(&mut self, bundles: Vec<Bundle>) {
        anticipation::compile(self.main.gpu, bundles);
    }

    unsafe fn run(&mut self, batch: Batch) -> Result<Ran, Stopped> {
        // SAFETY: the caller's promise.
        unsafe { batch::run(&self.launcher.streams, &mut self.known_calls, batch) }
    }

    unsafe fn download(&mut self, bytes: DeviceSlice) -> Result<Box<dyn Download>> {
        // SAFETY: the caller's promise.
        unsafe { self.transfers.download(&self.main, bytes) }
    }

    /// Even on an idle stream, an event takes a round trip to the GPU.
    fn fence(&mut self) -> Result<Arc<dyn Fence>> {
        Ok(if self.main.is_idle()? { Arc::new(Passed) } else { Arc::new(Event::after(&self.main)?) })
    }

    fn status(&mut self) -> Result<Arc<dyn Status>> {
        Ok(Arc::new(host_slots::Report::new(&self.main)?))
    }
}
