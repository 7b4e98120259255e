//! Solves random linear systems by conjugate gradient, on the CPU and then on a GPU.

mod solver;

use std::time::Instant;

use clap::Parser;
use latens::{Device, Error, ErrorKind, Result, Tensor};

const TRIALS: u64 = 3;

/// Solves A x = b by conjugate gradient, on the CPU and then on a GPU if there is one.
///
/// Each of three trials draws M and x as integers in [-50, 50), and forms A = M Mᵀ and b = A x.
#[derive(Parser)]
#[command(name = "cg")]
struct Options {
    /// The GPU to use [default: 0, if there is one]
    #[arg(short, long)]
    gpu_id: Option<usize>,
    /// Stop when the norm of the residual is below this
    #[arg(short, long, default_value_t = 0.1, value_parser = positive)]
    tol: f64,
    /// Give up after this many iterations
    #[arg(short, long, default_value_t = 5000)]
    max_iter: usize,
    /// The number of unknowns
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=40_000))]
    size: u32,
    /// The seed of the random systems
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn positive(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|number: &f64| *number > 0.0 && number.is_finite());
    number.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "it must be a number above 0"))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let mut devices = vec![Device::cpu()?];
    match Device::cuda(options.gpu_id.unwrap_or(0)) {
        Ok(gpu) => devices.push(gpu),
        Err(error) if options.gpu_id.is_some() => return Err(error),
        Err(error) => println!("Running on the CPU alone: {error}"),
    }
    let n = options.size as usize;
    let mut rng = fastrand::Rng::with_seed(options.seed);
    for trial in 1..=TRIALS {
        println!("Trial {trial} of {TRIALS}, {n} unknowns");
        let mut draw = |count| (0..count).map(|_| f64::from(rng.i32(-50..50))).collect();
        let m = Tensor::from_vec(draw(n * n), [n, n], &devices[0])?;
        let answer = Tensor::from_vec(draw(n), [n], &devices[0])?;
        let a = m.matmul(&m.transpose(0, 1)?)?;
        let b = a.matmul(&answer)?;
        for device in &devices {
            let x = solve(&a, &b, device, &options)?;
            println!(", distance from x {:.3e}", (x - &answer).norm(..)?.item::<f64>()?);
        }
    }
    Ok(())
}

/// Solves on `device`, and starts a line that says how that went.
fn solve(a: &Tensor, b: &Tensor, device: &Device, options: &Options) -> Result<Tensor> {
    let (a_there, b_there) = (a.to_device(device)?, b.to_device(device)?);
    device.sync()?;
    let start = Instant::now();
    let (x, iterations) = solver::conjugate_gradient(&a_there, &b_there, options.tol, options.max_iter)?;
    x.wait()?;
    let outcome = match iterations {
        Some(iterations) => format!("converged in {iterations} iterations"),
        None => format!("did not converge in {} iterations", options.max_iter),
    };
    print!("  {device:<7} {:7.3} s, {outcome}", start.elapsed().as_secs_f64());
    x.to_device(b.device())
}
