//! Workloads of random sampling. Each is checked by a mean that follows from its distribution.

#[path = "../../crates/latens/examples/monte_carlo/price.rs"]
mod price;

use latens::random::{Distribution, Replacement, Rng};
use latens::{DType, Device, Result, Tensor};

use crate::case::{Case, Size, doubles};

fn draws(device: &Device, size: Size) -> usize {
    size.of(if device.is_cuda() { 1 << 28 } else { 1 << 24 })
}

fn has_mean(values: &[f64], mean: f64, tolerance: f64) -> bool {
    (values.iter().sum::<f64>() / values.len() as f64 - mean).abs() < tolerance
}

pub fn sample(distribution: Distribution, mean: f64, device: &Device, size: Size) -> Result<Case> {
    let (mut rng, there) = (Rng::new(0), device.clone());
    let sample = move || rng.sample(distribution, [draws(&there, size)], DType::F32, &there);
    let check = move |values: &[f64]| {
        has_mean(values, mean, 1e-3 * (1.0 + mean)) && values.iter().any(|value| *value != values[0])
    };
    Ok(Case::new(sample, check).calls(5, device).over(draws(device, size)))
}

pub fn dropout(device: &Device, size: Size) -> Result<Case> {
    let (mut rng, (x, host)) = (Rng::new(0), crate::arrays::matrix(device, size)?);
    let elements = host.len();
    let dropout = move || {
        let (out, mask) = rng.dropout(&x, 0.1)?;
        // The mask is held as the window closes, and is written: the kernel's traffic includes it.
        x.device().flush();
        drop(mask);
        Ok(out)
    };
    let check =
        move |out: &[f64]| has_mean(&out.iter().zip(&host).map(|(out, x)| out / x).collect::<Vec<_>>(), 1.0, 1e-3);
    Ok(Case::new(dropout, check).calls(20, device).over(elements))
}

pub fn monte_carlo(device: &Device, size: Size) -> Result<Case> {
    /// The Black-Scholes price, before discounting.
    const PRICE: f64 = 10.986_396;
    let (mut rng, there) = (Rng::new(0), device.clone());
    let mean = move || {
        let mean = price::payoffs([100.0, 100.0, 0.03, 0.2], draws(&there, size), &mut rng, &there)?.mean(..)?;
        Tensor::new(mean.item::<f64>()?, &there)
    };
    Ok(Case::new(mean, |mean| has_mean(mean, PRICE, 0.02)).calls(5, device).over(draws(device, size)))
}

pub fn multinomial(k: usize, device: &Device, size: Size) -> Result<Case> {
    let categories = size.of(50_257);
    let (mut rng, rows) = (Rng::new(0), if device.is_cuda() { 4096 } else { 512 });
    let weights = rng.sample(Distribution::Uniform { low: 0.0, high: 1.0 }, [rows, categories], DType::F32, device)?;
    let host = doubles(&weights)?;
    // A uniform weight, drawn in proportion to itself, has mean 2/3.
    let weight = move |(at, pick): (usize, &f64)| host[at / k * categories + *pick as usize];
    let check =
        move |picks: &[f64]| has_mean(&picks.iter().enumerate().map(&weight).collect::<Vec<_>>(), 2.0 / 3.0, 0.04);
    Ok(Case::new(move || rng.multinomial(&weights, k, Replacement::Without), check).calls(5, device).over(categories))
}
