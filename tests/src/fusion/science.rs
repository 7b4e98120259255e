//! The launches and the bytes of the benchmark's scientific programs, so that a lost fusion shows without a clock.

#[path = "../../../benches/src/bin/science/programs/mod.rs"]
mod programs;

use latens::{AsyncLevel, Device, Result, Tensor};

/// For each program at its size for a CPU: its launches, and the megabytes that they move.
const COUNTS: [(&str, u64, u64); 12] = [
    ("nbody", 12, 1),
    ("jacobi_2d", 50, 210),
    ("fdtd_2d", 123, 386),
    ("hdiff", 1, 26),
    ("lbm_d2q9", 40, 48),
    ("mandelbrot", 6, 20),
    ("hmc_logistic", 206, 82),
    ("kalman_4x4", 301, 46),
    ("sparse_cg_coo", 151, 191),
    ("histogram", 4, 34),
    ("thomas", 385, 76),
    ("lorenz_rk4", 30, 22),
];

fn pick(_full: usize, small: usize) -> usize {
    small
}

#[test]
fn the_scientific_programs_keep_their_launches_and_bytes() -> Result<()> {
    let mut counts = Vec::new();
    for &(name, prepare) in programs::WORKLOADS {
        let device = Device::cpu()?.isolated()?;
        device.set_async_level(AsyncLevel::Deferred);
        device.set_memory_limit(None);
        let call = prepare(&device)?;
        device.sync()?;
        // The first call also writes the inputs that were left as recipes.
        call()?.iter().try_for_each(Tensor::wait)?;
        let before = device.stats();
        call()?.iter().try_for_each(Tensor::wait)?;
        let after = device.stats();
        let megabytes = (after.bytes_moved - before.bytes_moved).div_ceil(1_000_000);
        counts.push((name, after.kernels_launched - before.kernels_launched, megabytes));
    }
    assert_eq!(counts, COUNTS);
    Ok(())
}
