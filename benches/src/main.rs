//! Times the workloads on the device that `LATENS_DEVICE` names. `docs/performance.md` has the method.

mod arrays;
mod case;
mod linalg;
mod loops;
mod random;
mod sweep;

use clap::Parser;
use latens::DType::{BF16, F32, F64};
use latens::random::Distribution::*;
use latens::{Device, Error, ErrorKind, Result};

use crate::case::Case;

type Prepare = fn(&Device) -> Result<Case>;

const WORKLOADS: &[(&str, Prepare)] = &[
    ("cg", loops::cg),
    ("cg_drop_enabled", loops::cg_drop_enabled),
    ("small_ops", loops::small_ops),
    ("round_trip", loops::round_trip),
    ("gelu_chain", arrays::gelu_chain),
    ("softmax", arrays::softmax),
    ("sum_all", arrays::sum_all),
    ("sum_axis0", arrays::sum_axis0),
    ("transpose_copy", arrays::transpose_copy),
    ("cumsum", arrays::cumsum),
    ("sort", arrays::sort),
    ("stencil", arrays::stencil),
    ("matmul_f32", |device| arrays::matmul(F32, device)),
    ("matmul_f64", |device| arrays::matmul(F64, device)),
    ("matmul_bf16", |device| arrays::matmul(BF16, device)),
    ("uniform", |device| random::sample(Uniform { low: 0.0, high: 1.0 }, 0.5, device)),
    ("normal", |device| random::sample(Normal { mean: 0.0, std: 1.0 }, 0.0, device)),
    ("log_normal", |device| random::sample(LogNormal { mean: 0.0, std: 1.0 }, 0.5_f64.exp(), device)),
    ("exponential", |device| random::sample(Exponential { rate: 1.0 }, 1.0, device)),
    ("geometric", |device| random::sample(Geometric { p: 0.1 }, 10.0, device)),
    ("bernoulli", |device| random::sample(Bernoulli { p: 0.3 }, 0.3, device)),
    ("dropout", random::dropout),
    ("monte_carlo", random::monte_carlo),
    ("multinomial_1", |device| random::multinomial(1, device)),
    ("multinomial_64", |device| random::multinomial(64, device)),
    ("polar_256_f32", |device| linalg::polar([1, 256, 256], F32, device)),
    ("polar_256_f64", |device| linalg::polar([1, 256, 256], F64, device)),
    ("polar_512_f64", |device| linalg::polar([1, 512, 512], F64, device)),
    ("polar_1024_f32", |device| linalg::polar([1, 1024, 1024], F32, device)),
    ("polar_1024_f64", |device| linalg::polar([1, 1024, 1024], F64, device)),
    ("polar_4096_f32", |device| linalg::polar([1, 4096, 4096], F32, device)),
    ("polar_4096_f64", |device| linalg::polar([1, 4096, 4096], F64, device)),
    ("polar_tall_f32", |device| linalg::polar([1, 16384, 1024], F32, device)),
    ("polar_tall_f64", |device| linalg::polar([1, 16384, 1024], F64, device)),
    ("polar_batch_f32", |device| linalg::polar([1024, 64, 64], F32, device)),
    ("polar_batch_f64", |device| linalg::polar([1024, 64, 64], F64, device)),
    ("recompute_free", |device| loops::recompute(None, device)),
    ("recompute_30", |device| loops::recompute(Some(0.3), device)),
];

/// Times workloads on the device that LATENS_DEVICE names, and checks each result.
#[derive(Parser)]
struct Options {
    /// The workloads to run [default: all]
    workloads: Vec<String>,
    /// Time only the first call, which compiles the kernels or finds them in the cache
    #[arg(long)]
    first_call: bool,
    /// Time every op along every kind of axis instead, for peers/sweep.py to compare
    #[arg(long, exclusive = true)]
    sweep: bool,
}

fn main() -> Result<()> {
    let Options { workloads, first_call, sweep } = Options::parse();
    let names: Vec<_> = WORKLOADS.iter().map(|workload| workload.0).collect();
    if let Some(unknown) = workloads.iter().find(|name| !names.contains(&name.as_str())) {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("no workload is called {unknown:?}; there are {names:?}"),
        ));
    }
    let shared = Device::auto()?;
    if sweep {
        return sweep::run(&shared);
    }
    for (name, prepare) in
        WORKLOADS.iter().filter(|(name, _)| workloads.is_empty() || workloads.iter().any(|n| n == name))
    {
        let device = shared.isolated()?;
        println!("{:8} {name:16} {}", "latens", prepare(&device)?.measure(&device, first_call)?);
    }
    Ok(())
}
