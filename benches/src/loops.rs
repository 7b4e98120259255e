//! Workloads of many ops, where the runtime's own cost shows.

#[path = "../../crates/latens/examples/recompute/chain.rs"]
mod chain;
#[path = "../../crates/latens/examples/cg/solver.rs"]
mod solver;

use latens::ndarray::{Array1, Array2};
use latens::random::{Distribution::Integers, Rng};
use latens::{DType, Device, Result, Tensor};

use crate::case::{Case, agrees, doubles, normal};

pub fn cg(device: &Device) -> Result<Case> {
    const N: usize = 2000;
    let iterations = if device.is_cuda() { 500 } else { 200 };
    let mut rng = Rng::new(0);
    let mut draw = |shape: &[usize]| rng.sample(Integers { low: -50, high: 50 }, shape, DType::F64, device);
    let m = draw(&[N, N])?;
    let a = m.matmul(&m.transpose(0, 1)?)?;
    let b = a.matmul(&draw(&[N])?)?;
    let (host_a, host_b) =
        (Array2::from_shape_vec([N, N], doubles(&a)?).expect("A is square"), Array1::from(doubles(&b)?));
    let check = move |x: &[f64]| {
        let residual = &host_b - host_a.dot(&Array1::from(x.to_vec()));
        residual.dot(&residual).sqrt() < 1e-3 * host_b.dot(&host_b).sqrt()
    };
    Ok(Case::new(move || Ok(solver::conjugate_gradient(&a, &b, 0.0, iterations)?.0), check)
        .micros("us/iter", iterations))
}

pub fn cg_drop_enabled(device: &Device) -> Result<Case> {
    device.set_drop_enabled(true);
    cg(device)
}

pub fn small_ops(device: &Device) -> Result<Case> {
    const OPS: usize = 10_000;
    let (start, host) = normal(&[1024], DType::F32, 0, device)?;
    let chain = move || {
        let mut x = start.clone();
        for _ in 0..OPS / 2 {
            x *= 1.0001;
            x += 0.5;
        }
        Ok(x)
    };
    let expected = move |at: usize| (0..OPS / 2).fold(host[at] as f32, |x, _| x * 1.0001 + 0.5).into();
    Ok(Case::new(chain, move |result| agrees(result, 100, 0.0, &expected)).micros("us/op", OPS))
}

pub fn round_trip(device: &Device) -> Result<Case> {
    const TRIPS: usize = 500;
    // A sum is on the device alone, so the host cannot do the addition.
    let x = Tensor::ones([16], DType::F32, device)?.sum(..)?;
    x.wait()?;
    let trips = move || {
        let total = (0..TRIPS).map(|_| (&x + 1).item::<f64>()).sum::<Result<f64>>()?;
        Tensor::new(total, x.device())
    };
    Ok(Case::new(trips, |total| total == [17.0 * TRIPS as f64]).micros("us", TRIPS))
}

/// With `share`, the limit is that part of the free run's peak, and the bits must be that run's.
pub fn recompute(share: Option<f64>, device: &Device) -> Result<Case> {
    const LAYERS: usize = 64;
    let (rows, width) = if device.is_cuda() { (16384, 1024) } else { (2048, 256) };
    let inputs = |device: &Device| -> Result<_> {
        let w = normal(&[width, width], DType::F32, 1, device)?.0 / (width as f64).sqrt();
        w.wait()?;
        Ok((normal(&[rows, width], DType::F32, 0, device)?.0, w))
    };
    let free = device.isolated()?;
    let (x, w) = inputs(&free)?;
    let reference = chain::forward_and_back(&x, &w, LAYERS)?;
    reference.wait()?;
    let (peak, reference) = (free.stats().peak_bytes, doubles(&reference)?);
    let first_row = first_row_on_host(&doubles(&x)?[..width], doubles(&w)?, LAYERS);
    let (x, w) = inputs(device)?;
    device.set_drop_enabled(share.is_some());
    device.set_memory_limit(share.map(|share| (share * peak as f64) as u64));
    let check = move |result: &[f64]| result == reference && agrees(&result[..width], width, 1e-4, |at| first_row[at]);
    Ok(Case::new(move || chain::forward_and_back(&x, &w, LAYERS), check))
}

fn first_row_on_host(x: &[f64], w: Vec<f64>, layers: usize) -> Array1<f64> {
    let w = Array2::from_shape_vec([x.len(); 2], w).expect("W is square");
    let next = |y: &Array1<f64>| Some(y.dot(&w).mapv(f64::tanh));
    let ys: Vec<_> = std::iter::successors(next(&Array1::from(x.to_vec())), next).take(layers).collect();
    ys.iter().rfold(Array1::ones(x.len()), |g, y| (g * (1.0 - y * y)).dot(&w.t()))
}
