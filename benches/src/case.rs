//! How a workload is timed and checked.

use std::time::Instant;

use latens::random::{Distribution::Normal, Rng};
use latens::{DType, Device, Error, Result, Tensor};

const WARM_UPS: usize = 2;
const RUNS: usize = 5;

type Check = Box<dyn Fn(&[f64]) -> bool>;

/// A workload whose inputs are ready.
pub struct Case {
    call: Box<dyn FnMut() -> Result<Tensor>>,
    /// Compares the result's elements with a reference that was worked out on the host.
    check: Check,
    /// The calls in one timed run.
    calls: usize,
    /// The unit, and how many of it a call that takes a second comes to.
    unit: (&'static str, f64),
}

impl Case {
    pub fn new(call: impl FnMut() -> Result<Tensor> + 'static, check: impl Fn(&[f64]) -> bool + 'static) -> Case {
        Case { call: Box::new(call), check: Box::new(check), calls: 1, unit: ("ms", 1e3) }
    }

    /// Times this many calls at once on a GPU, so that the final wait counts for little.
    pub fn calls(self, calls: usize, device: &Device) -> Case {
        Case { calls: if device.is_cuda() { calls } else { 1 }, ..self }
    }

    /// Reports microseconds for each of the `parts` of a call.
    pub fn micros(self, unit: &'static str, parts: usize) -> Case {
        Case { unit: (unit, 1e6 / parts as f64), ..self }
    }

    pub fn measure(mut self, device: &Device, first_call_only: bool) -> Result<String> {
        device.sync()?;
        let (first, result) = self.run(device, 1)?;
        if first_call_only {
            return Ok(format!("first call {:.1} ms", first * 1e3));
        }
        if !(self.check)(&doubles(&result)?) {
            return Err(Error::other("the result does not match its reference"));
        }
        drop(result);
        let before = device.stats().kernels_launched;
        let mut times =
            (0..WARM_UPS + RUNS).map(|_| Ok(self.run(device, self.calls)?.0)).collect::<Result<Vec<_>>>()?;
        let kernels = (device.stats().kernels_launched - before) / (times.len() * self.calls) as u64;
        times[WARM_UPS..].sort_by(f64::total_cmp);
        let (median, (unit, scale)) = (times[WARM_UPS + RUNS / 2] / self.calls as f64, self.unit);
        Ok(format!("{:10.3} {unit:8} first call {:7.1} ms, {kernels} kernels a call", median * scale, first * 1e3))
    }

    /// Each result is held while its window closes, so every one is really written.
    fn run(&mut self, device: &Device, calls: usize) -> Result<(f64, Tensor)> {
        let start = Instant::now();
        let mut result = (self.call)()?;
        for _ in 1..calls {
            device.flush();
            result = (self.call)()?;
        }
        result.wait()?;
        Ok((start.elapsed().as_secs_f64(), result))
    }
}

pub fn doubles(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.cast(DType::F64)?.to_vec()
}

/// Whether `expected` is met, within `tolerance` times 1 + its size, at some `samples` positions.
pub fn agrees(result: &[f64], samples: usize, tolerance: f64, expected: impl Fn(usize) -> f64) -> bool {
    let positions = (0..result.len()).step_by((result.len() / samples) | 1).chain([result.len() - 1]);
    positions
        .map(|at| (result[at], expected(at)))
        .all(|(got, want)| (got - want).abs() <= tolerance * (1.0 + want.abs()))
}

/// Standard normal values, on the device and on the host.
pub fn normal(shape: &[usize], dtype: DType, seed: u64, device: &Device) -> Result<(Tensor, Vec<f64>)> {
    let tensor = Rng::new(seed).sample(Normal { mean: 0.0, std: 1.0 }, shape, dtype, device)?;
    tensor.wait()?;
    doubles(&tensor).map(|values| (tensor, values))
}
