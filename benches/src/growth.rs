//! The time for each op, and the host's memory, as a loop that never reads gets longer.

use std::time::Instant;

use latens::{DType, Device, Error, Result, Tensor};

pub fn run(device: &Device) -> Result<()> {
    // The first is a warm-up.
    for (round, ops) in [100_000, 100_000, 1_000_000, 10_000_000].into_iter().enumerate() {
        let (mut x, start) = (Tensor::zeros([1024], DType::F32, device)?, Instant::now());
        (0..ops).for_each(|_| x += 1);
        if x.min(..)?.item::<u32>()? != ops {
            return Err(Error::other("the result does not match its reference"));
        }
        let micros = start.elapsed().as_secs_f64() * 1e6 / f64::from(ops);
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or("unknown").trim();
        if round > 0 {
            println!("{ops:>9} ops {micros:7.3} us/op, host memory at most {peak}");
        }
    }
    Ok(())
}
