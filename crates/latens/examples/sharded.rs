//! Conjugate gradient with A split by rows, and a Monte Carlo run, on a mesh. The solver is the `cg` example's.

#[path = "cg/solver.rs"]
mod solver;

use std::time::Instant;

use clap::Parser;
use latens::random::{Distribution::*, Rng};
use latens::shard::{Mesh, Placement::*, World};
use latens::{DType, Device, Error, Result};

/// Solves a system whose matrix is split by rows, and prices an option from sharded draws. Neither result
/// depends on the number of ranks, but for the last bits of sums.
///
/// Without --join, the mesh is this process's GPUs in turn, or devices that share the CPU. With it:
///
///   cargo build --release --features mpi --example sharded
///   mpirun -np 4 target/release/examples/sharded --join
#[derive(Parser)]
#[command(name = "sharded", verbatim_doc_comment)]
struct Options {
    /// The number of devices in this process
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u64).range(1..=256))]
    devices: u64,
    /// Be one rank of the processes that mpirun has started
    #[arg(long, conflicts_with = "devices")]
    join: bool,
    /// The number of unknowns
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u64).range(1..=1 << 20))]
    size: u64,
    /// The number of samples
    #[arg(long, default_value_t = 1 << 26, value_parser = clap::value_parser!(u64).range(1..=1 << 40))]
    samples: u64,
    /// The seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// A new device, on one GPU after another unless `LATENS_DEVICE` names the hardware.
fn device(number: usize) -> Result<Device> {
    let is_free = std::env::var_os("LATENS_DEVICE").is_none() && Device::cuda_count() > 0;
    if is_free { Device::cuda(number % Device::cuda_count()) } else { Device::auto() }?.isolated()
}

fn main() -> Result<()> {
    let Options { devices, join, size, samples, seed } = Options::parse();
    let mesh = if join {
        let world = World::get()?;
        Mesh::join(&device(world.local_rank)?, [world.size])?
    } else {
        Mesh::local(&(0..devices as usize).map(device).collect::<Result<Vec<_>>>()?, [devices as usize])?
    };
    let say = |text: String| (mesh.rank() == 0).then(|| println!("{text}"));
    say(format!("{} ranks, the first on {}", mesh.size(), mesh.devices()[0]));

    // The symmetric part of noise, with a diagonal that makes it positive definite. No device has all of it.
    let (n, mut rng, noise) = (size as usize, Rng::new(seed), Uniform { low: -1.0, high: 1.0 });
    let m = rng.sample_sharded(noise, [n, n], DType::F64, &mesh, &[Shard(0)])?;
    let is_diagonal = (mesh.positions([n, n], &[Shard(0)])? % (n + 1)).eq(0)?;
    let a = &m + m.transpose(0, 1)? + is_diagonal.cast(DType::F64)? * (2.0 * (n as f64).sqrt() + 2.0);
    let x = rng.sample_sharded(noise, [n], DType::F64, &mesh, &[Shard(0)])?;
    let b = a.matmul(&x)?;
    drop((m, is_diagonal));
    b.wait()?;

    let (start, before) = (Instant::now(), mesh.stats());
    let (found, iterations) = solver::conjugate_gradient(&a, &b, 1e-8, 5000)?;
    let (seconds, after) = (start.elapsed().as_secs_f64(), mesh.stats());
    let iterations = iterations.ok_or_else(|| Error::other("conjugate gradient did not converge"))?;
    let distance = (found - x).norm(..)?.item::<f64>()?;
    say(format!(
        "{n} unknowns: converged in {iterations} iterations and {seconds:.3} s, distance from x {distance:.1e}"
    ));
    say(format!(
        "  {} collectives brought this process {} bytes; its first device holds {:.1} MiB",
        after.collectives - before.collectives,
        after.bytes_moved - before.bytes_moved,
        mesh.devices()[0].stats().bytes_in_use as f64 / f64::from(1 << 20)
    ));

    let (start, normal) = (Instant::now(), Normal { mean: 0.03, std: 0.2 });
    let returns = rng.sample_sharded(normal, [samples as usize], DType::F32, &mesh, &[Shard(0)])?;
    let payoffs = (100.0 * returns.exp()? - 100.0).maximum(0)?;
    let price = (-0.05_f64).exp() * payoffs.mean(..)?.item::<f64>()?;
    say(format!(
        "{samples} samples: a call is worth {price:.4} (10.4506 exactly), in {:.3} s",
        start.elapsed().as_secs_f64()
    ));
    Ok(())
}
