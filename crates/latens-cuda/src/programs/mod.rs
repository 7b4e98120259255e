//! Says what runs each kind of task: generated kernels, or a library.

#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::sync::Arc;

use latens_ir::backend::{Program, Upcoming};
use latens_ir::cost::Properties;
use latens_ir::footprint::Footprint;
use latens_ir::task::Task;
use latens_ir::{Primitive, Result, err};

use crate::codegen::{self, Generated, sequences};
use crate::driver::Chip;
use crate::factor::{self, Factoriser};
use crate::launch::Launcher;
use crate::memory;
use crate::modules::{self, Function};
use crate::product::BlasProduct;
use crate::streams::{MAIN, SIDE};

/// The kernels that run `task`, in order. A call of a library has none, and a factorisation launches its own.
fn generate(task: &Task, chip: Chip) -> Result<Vec<Generated>> {
    Ok(match task {
        Task::Fused(kernel) => vec![codegen::fused(kernel)],
        Task::Call(call) => match call.primitive {
            Primitive::Matmul | Primitive::Convolution(_) | Primitive::Fft(_) => Vec::new(),
            Primitive::Custom(custom) => crate::custom::kernels(custom, call)?,
            Primitive::Attention(attention) => crate::attention::kernels(attention, call, chip)?,
            Primitive::Factor(factor) => factor::kernels(&call.factoring(factor)?),
            Primitive::Tiny(method) => vec![factor::tiny::kernel(&call.tiny_stack(method)?)],
            Primitive::Scan(op, axis) => sequences::scan(call.scan(op, axis)),
            Primitive::Argsort(bits) | Primitive::Sort(bits) => sequences::argsort(call.argsort(bits)),
            Primitive::Compact => sequences::compact(call.compact()),
            Primitive::SegmentSum => sequences::segment_sum(call.segment_sum()),
            Primitive::Scatter { op, axis, .. } => sequences::scatter(call.scatter(op, axis), chip),
            latens_ir::fused!() => return Err(err!(Internal, "{call} belongs in a kernel")),
        },
    })
}

/// The code of the kernels that run `task` on GPU number `ordinal`, less what all kernels share.
pub fn source(task: &Task, ordinal: usize) -> Option<String> {
    let kernels = generate(task, crate::open::gpu(ordinal).ok()?.chip()).ok()?;
    let own = kernels.iter().map(|kernel| kernel.source.trim_start());
    (!kernels.is_empty()).then(|| own.collect())
}

/// The program of each task. Their kernels are compiled in parallel.
pub fn compile(
    tasks: &[&Task],
    upcoming: Upcoming,
    launcher: &Rc<Launcher>,
    device: &Properties,
) -> Vec<Result<Box<dyn Program>>> {
    let gpu = launcher.streams.pool.stream.gpu;
    let generated = Vec::from_iter(tasks.iter().map(|task| generate(task, gpu.chip())));
    let sources = Vec::from_iter(generated.iter().flatten().flatten().map(|kernel| kernel.source.as_str()));
    let needs_library = tasks.iter().any(|task| calls_library(task));
    if !sources.iter().all(|source| modules::is_loaded(gpu, source)) {
        let later = upcoming();
        let later_kernels = Vec::from_iter(later.iter().flat_map(|task| generate(task, gpu.chip())).flatten());
        let all = sources.iter().copied().chain(later_kernels.iter().map(|kernel| kernel.source.as_str()));
        // Whatever fails here fails again where it is needed, and is reported there.
        _ = memory::leave_room_for_driver(gpu);
        modules::load_ahead(gpu, all, || {
            if needs_library || later.iter().any(calls_library) {
                _ = launcher.streams.libraries(MAIN);
            }
        });
    } else if needs_library {
        _ = memory::leave_room_for_driver(gpu);
    }
    let mut functions = sources.iter().map(|source| modules::load(gpu, source)).collect::<Vec<_>>().into_iter();
    let finish = |(task, kernels): (&&Task, Result<Vec<Generated>>)| {
        let kernels = kernels?;
        let functions = functions.by_ref().take(kernels.len()).collect();
        program(task, kernels, functions, launcher, device)
    };
    tasks.iter().zip(generated).map(finish).collect()
}

fn calls_library(task: &Task) -> bool {
    let Task::Call(call) = task else { return false };
    match call.primitive {
        Primitive::Factor(factor) => call.factoring(factor).is_ok_and(|task| !factor::is_generated(&task)),
        primitive => primitive == Primitive::Matmul,
    }
}

fn program(
    task: &Task,
    kernels: Vec<Generated>,
    mut functions: Vec<Result<Arc<Function>>>,
    launcher: &Rc<Launcher>,
    device: &Properties,
) -> Result<Box<dyn Program>> {
    let footprint = Footprint::of(task);
    if let Task::Call(call) = task {
        match call.primitive {
            Primitive::Matmul => return Ok(Box::new(BlasProduct::new(launcher.clone(), &call.matmul(), footprint)?)),
            Primitive::Fft(fft) => return crate::fft::program(fft, call, launcher, footprint),
            Primitive::Convolution(convolution) => {
                return crate::convolution::program(convolution, call, launcher, task.cost(device), footprint);
            }
            Primitive::Custom(custom) => {
                let blamed = |function: Result<_>| function.map_err(|error| crate::custom::blame(custom, error));
                functions = functions.into_iter().map(blamed).collect();
            }
            Primitive::Factor(factor) if !factor::is_generated(&call.factoring(factor)?) => {
                let helper = functions.into_iter().next().expect("a factorisation has one kernel")?;
                let libraries = |stream| launcher.streams.libraries(stream).cloned();
                let side = factor.iterates().then(|| libraries(SIDE)).transpose()?;
                return Ok(Box::new(Factoriser::new(
                    call.factoring(factor)?,
                    helper,
                    libraries(MAIN)?,
                    side,
                    footprint,
                )?));
            }
            _ => {}
        }
    }
    Ok(Box::new(launcher.program(task.cost(device), footprint, kernels, functions)?))
}
