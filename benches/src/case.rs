//! How a workload is timed and checked.

use std::time::Instant;

use latens::random::{Distribution::Normal, Rng};
use latens::{DType, Device, Error, Result, Tensor};

const WARM_UPS: usize = 2;
const RUNS: usize = 5;

type Check = Box<dyn Fn(&[f64]) -> bool>;

/// How one length of a workload is changed from the usual.
#[derive(Clone, Copy, Debug)]
pub enum Size {
    Usual,
    OneMore,
    OneFewer,
    AThird,
}

impl Size {
    pub fn of(self, len: usize) -> usize {
        match self {
            Self::Usual => len,
            Self::OneMore => len + 1,
            Self::OneFewer => len - 1,
            Self::AThird => len / 3,
        }
    }
}

/// A workload whose inputs are ready.
pub struct Case {
    call: Box<dyn FnMut() -> Result<Tensor>>,
    /// Compares the result's elements with a reference that was worked out on the host.
    check: Check,
    /// The calls in one timed run.
    calls: usize,
    /// The unit, and how many of it a call that takes a second comes to.
    unit: (&'static str, f64),
    /// What its time should be in proportion to: its elements, or its multiplications.
    amount: usize,
}

impl Case {
    pub fn new(call: impl FnMut() -> Result<Tensor> + 'static, check: impl Fn(&[f64]) -> bool + 'static) -> Case {
        Case { call: Box::new(call), check: Box::new(check), calls: 1, unit: ("ms", 1e3), amount: 1 }
    }

    /// Times this many calls at once on a GPU, so that the final wait counts for little.
    pub fn calls(self, calls: usize, device: &Device) -> Case {
        Case { calls: if device.is_cuda() { calls } else { 1 }, ..self }
    }

    /// Reports microseconds for each of the `parts` of a call.
    pub fn micros(self, unit: &'static str, parts: usize) -> Case {
        Case { unit: (unit, 1e6 / parts as f64), ..self }
    }

    /// Reports milliseconds for each of the `parts` of a call.
    pub fn parts(self, unit: &'static str, parts: usize) -> Case {
        Case { unit: (unit, 1e3 / parts as f64), ..self }
    }

    pub fn over(self, amount: usize) -> Case {
        Case { amount, ..self }
    }

    /// The seconds for each of its `amount`, and a report.
    pub fn measure(mut self, device: &Device, first_call_only: bool) -> Result<(f64, String)> {
        device.sync()?;
        let (first, result) = self.run(device, 1)?;
        if first_call_only {
            return Ok((first, format!("first call {:.1} ms", first * 1e3)));
        }
        if !(self.check)(&doubles(&result)?) {
            return Err(Error::other("the result does not match its reference"));
        }
        drop(result);
        let before = device.stats();
        let mut times =
            (0..WARM_UPS + RUNS).map(|_| Ok(self.run(device, self.calls)?.0)).collect::<Result<Vec<_>>>()?;
        let (after, calls) = (device.stats(), (times.len() * self.calls) as f64);
        let kernels = (after.kernels_launched - before.kernels_launched) as f64 / calls;
        let graphs = (after.graph_replays - before.graph_replays) as f64 / calls;
        times[WARM_UPS..].sort_by(f64::total_cmp);
        let (median, (unit, scale)) = (times[WARM_UPS + RUNS / 2] / self.calls as f64, self.unit);
        let (time, first) = (median * scale, first * 1e3);
        let report = format!(
            "{time:10.3} {unit:8} first call {first:7.1} ms; a call has {kernels:.0} kernels, {graphs:.0} graphs"
        );
        Ok((median / self.amount as f64, report))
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
