//! Times Candle on the workloads of `latens-benches`, by the method and in the format of `run.py`.
//!
//! Usage: `candle-peer [WORKLOAD...]`. It runs on the GPU if built with the `cuda` feature. Like `run.py`, it
//! passes over names that it has no workload for, so that every peer can be given the same list.

use std::time::Instant;

use candle_core::{D, Device, Result, Shape, Tensor};

const WARM_UPS: usize = 2;
const RUNS: usize = 5;

const ON_GPU: bool = cfg!(feature = "cuda");
const ROWS: usize = if ON_GPU { 16384 } else { 2048 };
const COLUMNS: usize = 4096;
const DRAWS: usize = if ON_GPU { 1 << 28 } else { 1 << 24 };

type Prepare = fn(&Device) -> Result<Case>;

const WORKLOADS: &[(&str, Prepare)] = &[
    ("cg", cg),
    ("small_ops", small_ops),
    ("gelu_chain", gelu_chain),
    ("softmax", softmax),
    ("normal", |_| Ok(Case::millis(5, |device| normal(DRAWS, device)))),
    ("monte_carlo", |_| Ok(Case::millis(5, monte_carlo))),
];

type Call = Box<dyn Fn(&Device) -> Result<Tensor>>;

/// A workload whose inputs are ready.
struct Case {
    call: Call,
    /// The calls in one timed run.
    calls: usize,
    /// The unit, and how many of it a call that takes a second comes to.
    unit: (&'static str, f64),
}

impl Case {
    fn millis(calls_on_gpu: usize, call: impl Fn(&Device) -> Result<Tensor> + 'static) -> Case {
        Case { call: Box::new(call), calls: if ON_GPU { calls_on_gpu } else { 1 }, unit: ("ms", 1e3) }
    }

    /// Reports microseconds for each of the `parts` of a call.
    fn micros(unit: &'static str, parts: usize, call: impl Fn(&Device) -> Result<Tensor> + 'static) -> Case {
        Case { call: Box::new(call), calls: 1, unit: (unit, 1e6 / parts as f64) }
    }

    /// The seconds for one call, out of `calls` of them and a final wait.
    fn timed(&self, calls: usize, device: &Device) -> Result<f64> {
        device.synchronize()?;
        let start = Instant::now();
        let mut _held = None;
        for _ in 0..calls {
            _held = Some((self.call)(device)?);
        }
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / calls as f64)
    }
}

fn normal(shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    Tensor::randn(0_f32, 1.0, shape, device)
}

/// The step names `A p` twice, as it does for every other library.
fn cg(device: &Device) -> Result<Case> {
    const N: usize = 2000;
    const ITERATIONS: usize = if ON_GPU { 500 } else { 200 };
    let integers = |shape: &[usize]| Tensor::rand(-50_f64, 50.0, shape, device)?.floor();
    let m = integers(&[N, N])?;
    let a = m.matmul(&m.t()?)?;
    let b = a.mv(&integers(&[N])?)?;
    Ok(Case::micros("us/iter", ITERATIONS, move |_| {
        let (mut x, mut r, mut p) = (b.zeros_like()?, b.clone(), b.clone());
        for _ in 0..ITERATIONS {
            let alpha = (r.dot(&r)? / p.dot(&a.mv(&p)?)?)?;
            x = (x + p.broadcast_mul(&alpha)?)?;
            let next = (&r - a.mv(&p)?.broadcast_mul(&alpha)?)?;
            next.norm()?.to_scalar::<f64>()?;
            let beta = (next.dot(&next)? / r.dot(&r)?)?;
            p = (&next + p.broadcast_mul(&beta)?)?;
            r = next;
        }
        Ok(x)
    }))
}

fn small_ops(device: &Device) -> Result<Case> {
    const OPS: usize = 10_000;
    let start = normal(1024, device)?;
    Ok(Case::micros("us/op", OPS, move |_| (0..OPS / 2).try_fold(start.clone(), |x, _| (x * 1.0001)? + 0.5)))
}

fn gelu_chain(device: &Device) -> Result<Case> {
    let (x, w, b) = (normal((ROWS, COLUMNS), device)?, normal(COLUMNS, device)?, normal(COLUMNS, device)?);
    Ok(Case::millis(20, move |_| {
        let h = x.broadcast_mul(&w)?.broadcast_add(&b)?;
        let cubic = (&h * 0.044715)?.mul(&h)?.mul(&h)?;
        let gate = ((&h + cubic)? * 0.7978845608)?.tanh()?;
        (h * 0.5)? * (gate + 1.0)?
    }))
}

fn softmax(device: &Device) -> Result<Case> {
    let x = normal((ROWS, COLUMNS), device)?;
    Ok(Case::millis(20, move |_| {
        let e = x.broadcast_sub(&x.max_keepdim(D::Minus1)?)?.exp()?;
        e.broadcast_div(&e.sum_keepdim(D::Minus1)?)
    }))
}

fn monte_carlo(device: &Device) -> Result<Tensor> {
    let growth = normal(DRAWS, device)?.affine(0.2, 0.03)?.exp()?;
    growth.affine(100.0, -100.0)?.relu()?.mean_all()?.to_device(&Device::Cpu)
}

fn main() -> Result<()> {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let device = if ON_GPU { Device::new_cuda(0)? } else { Device::Cpu };
    for (name, prepare) in WORKLOADS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|n| n == name)) {
        let case = prepare(&device)?;
        let first = case.timed(1, &device)? * 1e3;
        let mut times = (0..WARM_UPS + RUNS).map(|_| case.timed(case.calls, &device)).collect::<Result<Vec<_>>>()?;
        times[WARM_UPS..].sort_by(f64::total_cmp);
        let (unit, scale) = case.unit;
        let median = times[WARM_UPS + RUNS / 2] * scale;
        println!("{:8} {name:16} {median:10.3} {unit:8} first call {first:7.1} ms", "candle");
    }
    Ok(())
}
