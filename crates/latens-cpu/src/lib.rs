//! The CPU back end. A fused kernel is interpreted over cache-sized tiles by vector loops whose
//! width is chosen at run time, and runs of its element-wise ops become machine code.
//! `latens-dense` does the products and factorisations.

mod attention;
mod blocking;
mod blocks;
mod code;
mod compile;
mod compound;
mod custom;
mod elementary;
mod factor;
mod fft;
mod fold;
mod fused;
mod gather;
mod host;
mod lanes;
mod machine;
mod math;
mod matmul;
mod memory;
mod moves;
mod prefetch;
mod random;
mod running;
mod runs;
mod scalar_ops;
mod scatter;
mod sequences;
#[cfg(test)]
mod tests;
mod threads;
mod tile;
mod tiling;
mod tiny_product;
mod tiny_solver;
mod unrolling;
mod walk;
#[cfg(target_arch = "x86_64")]
mod widening;

use std::sync::Arc;
use std::time::Instant;

use latens_ir::backend::{Backend, Batch, Download, Fence, Passed, Program, Ran, Status, Stopped};
use latens_ir::cost::Properties;
use latens_ir::footprint::Footprint;
use latens_ir::memory::{DeviceSlice, HostSource, Memory};
use latens_ir::task::Task;
use latens_ir::{Primitive, Result, ensure};

pub use host::{HOST_ELEMENTS, HostLanes, evaluate};

/// The CPU, for one device. Every call has finished when it returns.
#[derive(Default)]
pub struct Cpu {
    pool: Arc<memory::Pool>,
}

impl Backend for Cpu {
    fn properties(&self) -> Properties {
        Properties {
            capacity: memory::installed(),
            streams: 1,
            runs_beside_host: false,
            bytes_per_ns: 20.0,
            flops_per_ns: 32.0,
            half_product_speedup: 1.0,
            launch: 500.0,
            max_kept_row: compile::MAX_KEPT_ROW,
        }
    }

    fn allocate(&mut self, bytes: usize, budget: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.pool.allocate(bytes, budget)?))
    }

    fn upload(&mut self, source: &dyn HostSource, bytes: usize, budget: usize) -> Result<Arc<dyn Memory>> {
        let mut buffer = self.pool.allocate(bytes, budget)?;
        buffer.fill(source)?;
        Ok(Arc::new(buffer))
    }

    fn compile(&mut self, tasks: &[&Task], _: latens_ir::backend::Upcoming) -> Vec<Result<Box<dyn Program>>> {
        tasks.iter().map(|task| compile(task)).collect()
    }

    unsafe fn run(&mut self, Batch { launches, mut stamps, .. }: Batch) -> Result<Ran, Stopped> {
        for (at, launch) in launches.iter().enumerate() {
            let Some(program) = launch.program else { continue };
            let start = stamps.is_some().then(Instant::now);
            // SAFETY: the caller's promise. One at a time, in order, is an order that every batch allows.
            unsafe { program.launch(&launch.arguments) }.map_err(|error| Stopped { launch: at, error })?;
            if let Some((stamps, start)) = stamps.as_mut().zip(start) {
                stamps.push([Box::new(start), Box::new(Instant::now())]);
            }
        }
        Ok(Ran::default())
    }

    unsafe fn download(&mut self, bytes: DeviceSlice) -> Result<Box<dyn Download>> {
        Ok(Box::new(Ready(bytes)))
    }

    fn fence(&mut self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(Passed))
    }

    fn status(&mut self) -> Result<Arc<dyn Status>> {
        Ok(Arc::new(tile::Report::default()))
    }
}

fn compile(task: &Task) -> Result<Box<dyn Program>> {
    let footprint = Footprint::of(task);
    Ok(match task {
        Task::Fused(bundle) => Box::new(fused::Fused::new(bundle, footprint)?),
        Task::Call(call) => match call.primitive {
            Primitive::Matmul if tiny_product::takes(&call.matmul()) => tiny_product::program(call.matmul(), footprint),
            Primitive::Matmul => Box::new(matmul::MatmulProgram::new(&call.matmul(), footprint)?),
            Primitive::Factor(factor) => factor::program(call.factoring(factor)?, footprint),
            Primitive::Tiny(method) => tiny_solver::program(call.tiny_stack(method)?, footprint),
            Primitive::Attention(attention) => attention::program(attention, call, footprint)?,
            Primitive::Custom(custom) => custom::program(custom, call, footprint)?,
            Primitive::Fft(fft) => fft::program(fft, call, footprint)?,
            Primitive::Scatter { op, axis, .. } => scatter::program(call.scatter(op, axis), footprint)?,
            Primitive::Scan(..) | Primitive::Sort(_) | Primitive::Argsort(_) | Primitive::Compact => {
                Box::new(sequences::Sequential { call: call.clone(), footprint })
            }
            Primitive::SegmentSum | Primitive::Convolution(_) | latens_ir::fused!() => {
                return Err(latens_ir::err!(Internal, "the CPU has no program for {call}"));
            }
        },
    })
}

/// Bytes that their reader keeps alive and unchanged.
struct Ready(DeviceSlice);

impl Download for Ready {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }
}

impl HostSource for Ready {
    fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        ensure!(offset + out.len() <= self.0.bytes, Internal, "a download has only {} bytes", self.0.bytes);
        // SAFETY: the range is inside the slice, which is alive by the contract of `download`.
        unsafe { memory::address(self.0).add(offset).copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        Ok(())
    }
}
