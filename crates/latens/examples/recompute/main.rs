//! Runs a deep chain of layers forward and back under tighter and tighter memory limits.

mod chain;

use std::time::Instant;

use clap::Parser;
use latens::random::{Distribution::Normal, Rng};
use latens::{DType, Device, ErrorKind, Result};

const MIB: f64 = (1 << 20) as f64;

/// Runs a chain of layers forward and sweeps back through it, at several memory limits.
///
/// The device is the one that LATENS_DEVICE names, or else a GPU if there is one.
#[derive(Parser)]
#[command(name = "recompute")]
struct Options {
    /// The number of layers
    #[arg(long, default_value_t = 64)]
    layers: u16,
    /// The rows of each activation
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    rows: u32,
    /// The width of a layer
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..=1 << 14))]
    width: u32,
    /// The limits to try, as percentages of the peak without one
    #[arg(long, value_delimiter = ',', default_value = "50,30,20,10,4")]
    limits: Vec<u8>,
}

fn main() -> Result<()> {
    let (options, shared) = (Options::parse(), Device::auto()?);
    println!("{} layers of [{}, {}] on {shared}", options.layers, options.rows, options.width);
    // The first run compiles the kernels, so it is not shown.
    let (_, expected) = run(&shared.isolated()?, &options)?;
    println!("{:>6} {:>10} {:>11} {:>9}  result", "limit", "peak MiB", "recomputes", "ms");
    let mut free_peak = 0;
    for percent in [None].into_iter().chain(options.limits.iter().copied().map(Some)) {
        let device = shared.isolated()?;
        device.set_drop_enabled(percent.is_some());
        device.set_memory_limit(percent.map(|percent| free_peak * u64::from(percent) / 100));
        let (outcome, stats) = (run(&device, &options), device.stats());
        let limit = percent.map_or("none".into(), |percent| format!("{percent}%"));
        print!("{limit:>6} {:>10.1} {:>11} ", stats.peak_bytes as f64 / MIB, stats.recomputes);
        match outcome {
            Ok((ms, result)) => println!("{ms:>9.1}  {}", if result == expected { "same bits" } else { "DIFFERENT" }),
            Err(error) if error.kind() == ErrorKind::OutOfMemory => println!("{:>9}  does not fit", "-"),
            Err(error) => return Err(error),
        }
        free_peak = free_peak.max(stats.peak_bytes);
    }
    Ok(())
}

/// The time in milliseconds, and the result.
fn run(device: &Device, options: &Options) -> Result<(f64, Vec<f32>)> {
    let (rows, width) = (options.rows as usize, options.width as usize);
    let mut rng = Rng::new(0);
    let x = rng.sample(Normal { mean: 0.0, std: 1.0 }, [rows, width], DType::F32, device)?;
    let w = rng.sample(Normal { mean: 0.0, std: (width as f64).sqrt().recip() }, [width, width], DType::F32, device)?;
    device.sync()?;
    let start = Instant::now();
    let g = chain::forward_and_back(&x, &w, options.layers.into())?;
    g.wait()?;
    Ok((start.elapsed().as_secs_f64() * 1e3, g.to_vec()?))
}
