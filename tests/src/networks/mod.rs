//! Attention, convolution, layers and optimisers.

mod anywhere;
mod attention;
mod channel_last;
mod convolution;
mod functions;
mod layers;
mod optimizers;
mod pytorch;

use latens::random::{Distribution::Uniform, Rng};
use latens::{DType, Device, Result, Tensor, vjp};

/// Seeded values in [-1, 1), which the device makes.
fn random(shape: &[usize], dtype: DType, seed: u64, device: &Device) -> Result<Tensor> {
    Rng::new(seed).sample(Uniform { low: -1.0, high: 1.0 }, shape, dtype, device)
}

/// The largest difference, over the largest of `expected` or else 1. A NaN gives NaN.
#[track_caller]
fn distance(got: &Tensor, expected: &Tensor) -> Result<f64> {
    assert_eq!(got.shape()?, expected.shape()?);
    let expected = expected.cast(DType::F64)?;
    ((got - &expected).abs()?.max(..)? / expected.abs()?.max(..)?.maximum(1)?).item()
}

#[track_caller]
fn assert_near(what: &str, got: &Tensor, expected: &Tensor, tolerance: f64) -> Result<()> {
    let distance = distance(got, expected)?;
    assert!(distance <= tolerance, "{what} is off by {distance:e}:\n{got}\nis not\n{expected}");
    Ok(())
}

/// The result of `function`, and then each input's gradient for a seeded cotangent that every float dtype holds.
fn with_gradients(inputs: &[Tensor], function: impl FnOnce(&[Tensor]) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let (y, pullback) = vjp(inputs, function)?;
    let cotangent = (random(y.shape()?, DType::F32, 99, inputs[0].device())? * 64).round()? / 64;
    let grads = pullback.apply(&cotangent.cast(y.dtype())?)?;
    Ok([vec![y], grads].concat())
}
