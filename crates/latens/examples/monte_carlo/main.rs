//! Prices a European call by Monte Carlo, without ever storing the samples.

mod price;

use std::time::Instant;

use clap::Parser;
use latens::random::Rng;
use latens::{Device, Error, ErrorKind, Result};

/// Prices a European call by Monte Carlo, and compares that with the Black-Scholes formula.
///
/// The device is the one that LATENS_DEVICE names, or else a GPU if there is one.
#[derive(Parser)]
#[command(name = "monte_carlo", allow_negative_numbers = true)]
struct Options {
    /// The number of samples
    #[arg(long, default_value_t = 1 << 28, value_parser = clap::value_parser!(u64).range(2..=1 << 40))]
    samples: u64,
    /// Today's price
    #[arg(long, default_value_t = 100.0)]
    spot: f64,
    /// The strike price
    #[arg(long, default_value_t = 100.0)]
    strike: f64,
    /// The yearly risk-free rate
    #[arg(long, default_value_t = 0.05)]
    rate: f64,
    /// The yearly volatility
    #[arg(long, default_value_t = 0.2)]
    volatility: f64,
    /// The years to expiry
    #[arg(long, default_value_t = 1.0)]
    years: f64,
    /// The seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Result<()> {
    let Options { samples, spot, strike, rate, volatility, years, seed } = Options::parse();
    if !([spot, strike, volatility, years].iter().all(|value| *value > 0.0 && value.is_finite()) && rate.is_finite()) {
        let message = "the spot, strike, volatility and years must be above 0, and every number must be finite";
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    let (spread, discount) = (volatility * years.sqrt(), (-rate * years).exp());
    let (device, drift) = (Device::auto()?, rate * years - spread * spread / 2.0);

    let start = Instant::now();
    let payoffs = price::payoffs([spot, strike, drift, spread], samples as usize, &mut Rng::new(seed), &device)?;
    let (mean, mean_square) = (payoffs.mean(..)?, payoffs.square()?.mean(..)?);
    let (mean, mean_square) = (mean.item::<f64>()?, mean_square.item::<f64>()?);
    let (seconds, peak) = (start.elapsed().as_secs_f64(), device.stats().peak_bytes);

    let normal_cdf = |x: f64| libm::erfc(-x / 2_f64.sqrt()) / 2.0;
    let d = ((spot / strike).ln() + drift) / spread;
    println!("{samples} samples on {device} in {seconds:.3} s, with a peak of {peak} bytes");
    println!("estimate        {:.6}", discount * mean);
    println!("standard error  {:.6}", discount * ((mean_square - mean * mean).max(0.0) / (samples - 1) as f64).sqrt());
    println!("closed form     {:.6}", spot * normal_cdf(d + spread) - strike * discount * normal_cdf(d));
    Ok(())
}
