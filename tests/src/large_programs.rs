//! Random programs on tensors so large that the planner leaves some unwritten, or makes them in several kernels.

use latens::{AsyncLevel, DType, Device, Keep, Result, Tensor, s};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::*;

const SIDE: usize = 264;

/// A kind of op, how far back its two operands are, and what happens to handles afterwards.
type Choice = (u8, usize, usize, u8);

/// The tensors that are still held at the end.
fn run(choices: &[Choice], device: &Device) -> Result<Vec<Tensor>> {
    let start = |(seed, dtype)| noise(&[SIDE, SIDE], dtype, seed, device);
    let mut held = [(0, DType::BF16), (1, DType::F32)].map(start).into_iter().collect::<Result<Vec<_>>>()?;
    for &(kind, a, b, event) in choices {
        let places = [a, b].map(|back| held.len() - 1 - back % held.len());
        let [a, b] = places.map(|at| &held[at]);
        held.push(match kind {
            0 => a.cast(DType::F64)? * 0.5,
            1 => a.cast(DType::F32)? + 1,
            2 => a.cast(DType::BF16)?,
            3 => a.tanh()?,
            4 | 5 => a * b,
            6 => a - b.mean(Keep(1))?,
            7 => a + b.mean(Keep(0))?,
            8 => a + b.transpose(0, 1)?,
            9 => a.gt(b)?.select(a, b.slice(s![..1])?)?,
            10 => a.slice_set(s![..9], b.slice(s![9..18])?.cast(a.dtype())?)?,
            11 => (a.reshape([SIDE / 3, 3, SIDE])? - b.max(0)?).reshape([SIDE, SIDE])?,
            _ => a.softmax(1)?,
        });
        match event {
            0 => device.flush(),
            1..6 if held.len() > 2 => drop(held.remove(places[usize::from(event % 2)])),
            _ => {}
        }
    }
    Ok(held)
}

#[test]
fn large_programs_give_the_bits_of_one_op_at_a_time() {
    let reference = at_level(AsyncLevel::Sync);
    let asked = std::env::var("LATENS_TEST_PROGRAMS").ok().map(|count| count.parse().unwrap());
    let cases = asked.unwrap_or(if reference.is_cuda() { 8 } else { 60 });
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let programs = prop::collection::vec((0..13_u8, 0..4_usize, 0..4_usize, 0..9_u8), 1..16);
    let outcome = TestRunner::new(config).run(&programs, |choices| {
        let read = |device: &Device| {
            let held = run(&choices, device)?;
            held.iter().rev().map(|x| x.cast(DType::F64)?.to_ndarray::<f64>()).collect::<Result<Vec<_>>>()
        };
        let expected = read(&reference)?;
        for (drops, limit) in [(false, None), (true, None), (true, Some(8 * 8 * SIDE * SIDE))] {
            let device = device();
            device.set_drop_enabled(drops);
            device.set_memory_limit(limit.map(|bytes| bytes as u64));
            prop_assert!(read(&device)? == expected, "with drop {drops} and limit {limit:?}");
        }
        Ok(())
    });
    outcome.unwrap();
}
