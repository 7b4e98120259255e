//! Twenty programs from twenty fields, written by a model that had read only the manual.
//! `peers/fields.py` is JAX's side.

mod discrete;
mod estimation;
mod fitting;
mod inputs;
mod optimisation;
mod physics;
mod simulation;

use std::time::Instant;

use clap::Parser;
use latens::DType::F64;
use latens::{Device, Result, Tensor};
use latens_benches::{check_names, is_wanted, median};

const WARM_UPS: usize = 2;
const RUNS: usize = 5;

/// The part of a program that is timed. It returns the outputs.
type Run = Box<dyn Fn() -> Result<Vec<Tensor>>>;
/// Makes a program's inputs.
type Prepare = fn(&Device) -> Result<Run>;

const WORKLOADS: &[(&str, Prepare)] = &[
    ("ising", simulation::ising),
    ("spiking", simulation::spiking),
    ("seir", simulation::seir),
    ("periodogram", estimation::periodogram),
    ("als", optimisation::als),
    ("mlem", estimation::mlem),
    ("savings", optimisation::savings),
    ("qubits", simulation::qubits),
    ("cartpole", optimisation::cartpole),
    ("semblance", estimation::semblance),
    ("pic", physics::pic),
    ("lucy", fitting::lucy),
    ("viterbi", discrete::viterbi),
    ("cox", fitting::cox),
    ("fem", physics::fem),
    ("ldpc", discrete::ldpc),
    ("eof", fitting::eof),
    ("pkfit", fitting::pkfit),
    ("knapsack", discrete::knapsack),
    ("scf", physics::scf),
];

/// Times programs from twenty fields on the device that LATENS_DEVICE names. SMALL=1 picks sizes for a CPU.
#[derive(Parser)]
struct Options {
    /// The workloads to run [default: all]
    workloads: Vec<String>,
}

fn main() -> Result<()> {
    let wanted = Options::parse().workloads;
    check_names(&wanted, &Vec::from_iter(WORKLOADS.iter().map(|workload| workload.0)))?;
    let device = Device::auto()?;
    eprintln!("device: {device}");
    for &(name, prepare) in WORKLOADS.iter().filter(|(name, _)| is_wanted(&wanted, name)) {
        measure(name, prepare, &device)?;
    }
    Ok(())
}

/// Prints the median time after the warm-ups. The launches and the ops are those of the last run.
fn measure(name: &str, prepare: Prepare, device: &Device) -> Result<()> {
    let run = prepare(device)?;
    device.sync()?;
    let mut times = vec![];
    let mut outputs = vec![];
    let mut before = device.stats();
    for _ in 0..WARM_UPS + RUNS {
        outputs.clear();
        before = device.stats();
        let start = Instant::now();
        outputs = run()?;
        for output in &outputs {
            output.wait()?;
        }
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    let after = device.stats();
    println!(
        "latens {name} {:.3} ms checksum={:.7e} first_call_ms={:.1} launches={} ops={}",
        median(&times[WARM_UPS..]),
        checksum(&outputs)?,
        times[0],
        after.kernels_launched - before.kernels_launched,
        after.ops_recorded - before.ops_recorded,
    );
    Ok(())
}

/// The sum over the outputs of `mean(|x| * (1 + index % 7 / 7))`, which also sees the order of the elements.
fn checksum(outputs: &[Tensor]) -> Result<f64> {
    let mut total = 0.0;
    for output in outputs {
        let values = output.cast(F64)?.to_vec::<f64>()?;
        let weighted = values.iter().enumerate().map(|(i, value)| value.abs() * (1.0 + (i % 7) as f64 / 7.0));
        total += weighted.sum::<f64>() / values.len() as f64;
    }
    Ok(total)
}
