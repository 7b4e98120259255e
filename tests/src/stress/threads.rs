//! Sixteen threads share tensors and devices, and do everything at once.

use std::sync::Mutex;

use latens::testing::simulate_error;
use latens::{DType, Device, ErrorKind, Result, Tensor};

use crate::support::*;

const THREADS: u64 = 16;
const STEPS: usize = 120;
/// The larger is enough for a tensor to be left unwritten.
const LENS: [usize; 2] = [24, 1 << 15];
const MODULUS: i64 = 1009;

/// A tensor whose element number i is (a i + b) mod [`MODULUS`], unless it has been made to fail.
#[derive(Clone)]
struct Known {
    tensor: Tensor,
    len: usize,
    line: [i64; 2],
    is_doomed: bool,
}

impl Known {
    fn new(len: usize, [a, b]: [i64; 2], device: &Device) -> Result<Known> {
        let tensor = match a % 2 {
            0 => Tensor::from_vec((0..len as i64).map(|i| (a * i + b) % MODULUS).collect(), [len], device)?,
            _ => (Tensor::arange(0..len, DType::I64, device)? * a + b) % MODULUS,
        };
        Ok(Known { tensor, len, line: [a, b], is_doomed: false })
    }

    fn with(&self, tensor: Tensor, line: [i64; 2]) -> Known {
        Known { tensor, line: line.map(|part| part.rem_euclid(MODULUS)), ..*self }
    }

    /// Returns whether it could be read. Any op may have met a limit that another thread had set.
    fn verify(&self, read: Result<Vec<i64>>) -> bool {
        let [a, b] = self.line;
        match &read {
            Ok(got) => {
                assert!(!self.is_doomed && got.iter().copied().eq((0..self.len as i64).map(|i| (a * i + b) % MODULUS)))
            }
            Err(error) => assert!(self.is_doomed || error.kind() == ErrorKind::OutOfMemory, "{error}"),
        }
        read.is_ok()
    }
}

/// One step on `x`. `y` has its length. Returns a tensor to put in its place, and counts good reads.
fn step(x: &Known, y: &Known, devices: &[Device], rng: &mut fastrand::Rng, reads: &mut u64) -> Result<Known> {
    let (device, own, k) = (&devices[rng.usize(..devices.len())], x.tensor.device(), rng.i64(1..MODULUS));
    let ([a, b], last, same) = (x.line, x.len as i64 - 1, |tensor| x.with(tensor, x.line));
    Ok(match rng.u8(..20) {
        0..3 => Known::new(x.len, [k, rng.i64(0..MODULUS)], device)?,
        3..6 => x.with((&x.tensor * k + 1) % MODULUS, [a * k, b * k + 1]),
        6..8 => Known {
            is_doomed: x.is_doomed || y.is_doomed,
            ..x.with((&x.tensor + y.tensor.to_device(own)?) % MODULUS, [a + y.line[0], b + y.line[1]])
        },
        8 => x.with(x.tensor.take(&(last - Tensor::arange(0..x.len, DType::I64, own)?), 0)?, [-a, a * last + b]),
        9 => same(x.tensor.masked_select(&x.tensor.ge(0)?)?),
        10 => same(x.tensor.to_device(device)?),
        11 if k % 4 == 0 => Known { is_doomed: true, ..same(&x.tensor + simulate_error(own)?.cast(DType::I64)?) },
        11 if k % 4 == 1 => Known { is_doomed: true, ..same(x.tensor.take(&(&x.tensor + x.len), 0)?) },
        11 | 12 => x.tensor.drop_storage().map(|()| x.clone())?,
        13 => {
            device.set_async_level(LEVELS[[0, 1, 2, 2, 2][k as usize % 5]]);
            device.set_drop_enabled(k % 3 > 0);
            device.set_memory_limit((k % 4 == 0).then_some(rng.u64(1 << 20..6 << 20)));
            x.clone()
        }
        14 if k % 2 == 0 => device.sync().map(|()| x.clone())?,
        14 => (device.flush(), x.clone()).1,
        choice => {
            let read = if choice == 15 { pollster::block_on(x.tensor.to_vec_async()) } else { x.tensor.to_vec() };
            *reads += u64::from(x.verify(read));
            x.clone()
        }
    })
}

#[test]
fn long_threads_that_do_everything_at_once_get_right_values_and_leak_nothing() -> Result<()> {
    let devices = [device(), device(), Device::cpu()?.isolated()?];
    for round in super::rounds(2) {
        let slots = (0..16).map(|at| Known::new(LENS[at % 2], [at as i64, 1], &devices[at % 3]).map(Mutex::new));
        let slots = slots.collect::<Result<Vec<_>>>()?;
        let run = |thread: u64| {
            let (mut rng, mut reads) = (fastrand::Rng::with_seed(round * THREADS + thread), 0);
            for _ in 0..STEPS {
                let at = rng.usize(..slots.len());
                let [x, y] = [at, (at + 2 * rng.usize(..8)) % slots.len()].map(|at| slots[at].lock().unwrap().clone());
                match step(&x, &y, &devices, &mut rng, &mut reads) {
                    Ok(new) => *slots[at].lock().unwrap() = new,
                    Err(error) => assert_ne!(error.kind(), ErrorKind::Internal, "in round {round}: {error}"),
                }
            }
            reads
        };
        let reads: u64 = std::thread::scope(|scope| {
            let threads = Vec::from_iter((0..THREADS).map(|thread| scope.spawn(move || run(thread))));
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        assert!(reads > 50, "only {reads} reads succeeded in round {round}");
        drop(slots);
        for device in &devices {
            device.set_memory_limit(None);
            device.set_async_level(LEVELS[2]);
        }
        eventually(|| {
            devices.iter().filter(|device| device.sync().is_err() || device.stats().bytes_in_use > 0).count() == 0
        });
    }
    Ok(())
}
