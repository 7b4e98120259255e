//! A call option's pay-off, as plain array code.

use latens::random::{Distribution::Normal, Rng};
use latens::{DType, Device, Result, Tensor};

/// The pay-off at `strike` for each of `samples` final prices `spot * exp(drift + spread * z)`.
/// Nothing is stored if only reductions of it are read.
pub fn payoffs(
    [spot, strike, drift, spread]: [f64; 4],
    samples: usize,
    rng: &mut Rng,
    device: &Device,
) -> Result<Tensor> {
    let z = rng.sample(Normal { mean: 0.0, std: 1.0 }, [samples], DType::F32, device)?;
    (spot * (drift + spread * z).exp()? - strike).maximum(0)
}
