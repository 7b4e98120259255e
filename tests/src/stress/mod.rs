//! Abuse. Each test is seeded by `LATENS_TEST_SEED`. With `LATENS_STRESS_SECONDS`, those that can go on do so for
//! that long.

mod faults;
mod threads;

use std::time::{Duration, Instant};

use latens::random::{Distribution::Normal, Rng};
use latens::{DType, Keep, Result, Tensor, s, value_and_grad};

use crate::solver::conjugate_gradient;
use crate::support::*;

fn variable(name: &str) -> u64 {
    std::env::var(name).map_or(0, |text| text.parse().unwrap())
}

/// The seeds of at least `count` rounds.
fn rounds(count: u64) -> impl Iterator<Item = u64> {
    let (end, seed) =
        (Instant::now() + Duration::from_secs(variable("LATENS_STRESS_SECONDS")), variable("LATENS_TEST_SEED"));
    (0..).take_while(move |&round| round < count || Instant::now() < end).map(move |round| seed << 32 | round)
}

/// A little of everything, on one of a few sizes and with new numbers.
fn mixed_work(device: &latens::Device, other: &latens::Device, round: u64) -> Result<()> {
    let (n, mut rng) = ([24, 40, 300][round as usize % 3], Rng::new(round));
    device.set_drop_enabled(round % 4 < 2);
    device.set_memory_limit(round.is_multiple_of(8).then_some(32 << 20));
    let m = rng.sample(Normal { mean: 0.0, std: 1.0 }, [n, n], DType::F64, device)?;
    let a = m.matmul(&m.transpose(0, 1)?)? + n as f64 * Tensor::eye(n, DType::F64, device)?;
    let x = noise(&[n], DType::F64, round, device)?;
    let (found, _) = conjugate_gradient(&a, &a.matmul(&x)?, 1e-9, 100)?;
    assert!((found - &x).norm(..)?.item::<f64>()? < 1e-8);
    let (_, gradient) = value_and_grad(&m, |m| rng.dropout(&m.tanh()?, 0.5)?.0.logsumexp(-1)?.sum(..))?;
    assert!(gradient.abs()?.sum(Keep(-1))?.max(..)?.item::<f64>()? <= 2.0 + 1e-9);
    assert!(m.slice(s![..20, ..12])?.polar()?.residual()?.item::<f64>()? < 1e-13);
    let positive = x.masked_select(&x.gt(0)?)?.sort(0)?.to_device(other)?;
    assert_eq!(positive.sum(..)?.gt(0)?.item::<bool>()?, x.max(..)?.item::<f64>()? > 0.0);
    assert!(x.take(&Tensor::new([n as i64], device)?, 0).and_then(|picked| (picked + 1).wait()).is_err());
    Ok(())
}

/// It runs alone in a process, whose memory is compared after a third of the rounds and at the end.
#[test]
fn long_mixed_work_runs_in_flat_memory() -> Result<()> {
    if !is_child() {
        print!("{}", String::from_utf8_lossy(&rerun("stress::long_mixed_work_runs_in_flat_memory", 1, &[]).stdout));
        return Ok(());
    }
    let (device, other, mut sizes) = (device(), device(), Vec::new());
    for round in rounds(96) {
        mixed_work(&device, &other, round)?;
        device.sync()?;
        assert_eq!(device.stats().bytes_in_use, 0, "in round {round}");
        sizes.extend(resident_bytes().filter(|_| round % 24 == 23));
    }
    if let Some((&last, &warm)) = sizes.last().zip(sizes.get(sizes.len() / 3)) {
        println!(
            "{} rounds: {} MiB after a third of them, and {} MiB at the end",
            24 * sizes.len(),
            warm >> 20,
            last >> 20
        );
        assert!(last < warm + (24 << 20));
    }
    Ok(())
}
