//! Random programs. Level 0 runs one op at a time, and each of its results is compared with
//! `ndarray`. Every other way of running the program must then give level 0's bits and failures.

mod draw;
mod op;
mod oracle;

use latens::{AsyncLevel, Device, ErrorKind, Result, Tensor};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};

use self::draw::Draw;
use self::op::Op;
use crate::support::*;

/// What to do after an op. The numbers pick among the slots so far.
#[derive(Clone, Copy, Debug)]
enum Event {
    Nothing,
    Flush,
    Read(usize),
    DropHandle(usize),
    DropStorage(usize),
}

/// What level 0 made of one op.
#[derive(Debug)]
struct Step {
    op: Op,
    inputs: Vec<usize>,
    /// The shape and the bits, or the earliest failure that it depends on: its slot and its cause.
    expected: Result<(Vec<usize>, Vec<u64>), (usize, String)>,
    event: Event,
}

#[derive(Clone, Copy, Debug)]
struct Setup {
    level: AsyncLevel,
    host_compute: bool,
    drop_enabled: bool,
    limit: Option<u64>,
}

/// An error without what says that it was deferred.
fn cause(error: &latens::Error) -> String {
    error.as_async().map_or(error, |error| error.cause()).to_string()
}

/// Draws the program while running it at level 0. A failed op leaves a healthy stand-in, so that
/// later ops can be drawn on it.
fn reference(seeds: &[(u64, Event)], device: &Device) -> Result<Vec<Step>, TestCaseError> {
    let (mut steps, mut pool) = (Vec::<Step>::new(), Vec::<(usize, Tensor)>::new());
    for (slot, &(seed, mut event)) in seeds.iter().enumerate() {
        let (op, inputs) = Draw::new(seed, slot, &pool).op();
        let tensors: Vec<_> =
            inputs.iter().map(|input| &pool.iter().find(|entry| entry.0 == *input).unwrap().1).collect();
        let inherited = inputs.iter().filter_map(|&input| steps[input].expected.clone().err()).min();
        let outcome = op.run(&tensors, device).and_then(|result| result.wait().map(|()| result));
        prop_assert_eq!(outcome.as_ref().err().map(latens::Error::kind), op.failure(), "{:?}: {:?}", op, outcome);
        let expected = match (&outcome, inherited) {
            // Which of two errors a call gives is the level table's matter, so that is not drawn.
            (Err(_), Some(_)) if op.stand_in().is_none() => return Ok(steps),
            (_, Some(failure)) => Err(failure),
            (Err(error), None) => Err((slot, cause(error))),
            (Ok(result), None) => Ok((result.shape()?.to_vec(), bits(result)?)),
        };
        if let Ok(result) = &outcome {
            oracle::check(&op, &tensors, result)?;
        }
        let stand_in = op.stand_in().map(|op| op.run(&tensors, device)).transpose()?;
        pool.extend(outcome.ok().or(stand_in).map(|result| (slot, result)));
        if let Event::Read(at) | Event::DropHandle(at) | Event::DropStorage(at) = &mut event {
            *at = slot - *at % (slot + 1).min(6);
        }
        pool.retain(|entry| !matches!(event, Event::DropHandle(at) if at == entry.0));
        steps.push(Step { op, inputs, expected, event });
    }
    Ok(steps)
}

/// Runs the program and returns the peak of its memory.
fn replay(steps: &[Step], setup: Setup) -> Result<u64, TestCaseError> {
    let device = at_level(setup.level);
    device.set_host_compute(setup.host_compute);
    device.set_drop_enabled(setup.drop_enabled);
    device.set_memory_limit(setup.limit);
    let compare = |slot: usize, outcome: Result<Tensor>| -> TestCaseResult {
        let outcome = outcome.and_then(|tensor| Ok((bits(&tensor)?, tensor.shape()?.to_vec())));
        match (outcome, &steps[slot].expected) {
            (Err(error), _) if setup.limit.is_some() && error.kind() == ErrorKind::OutOfMemory => {}
            (Ok((bits, shape)), Ok(expected)) => {
                prop_assert!((shape, bits) == *expected, "slot {slot} differs in {setup:?}")
            }
            (Err(error), Err((_, expected))) => {
                prop_assert_eq!(&cause(&error), expected, "slot {} in {:?}", slot, setup)
            }
            (outcome, _) => prop_assert!(false, "slot {slot} gave {:?} in {setup:?}", outcome.map(|pair| pair.1)),
        }
        Ok(())
    };
    let mut slots: Vec<Option<Tensor>> = Vec::new();
    for (slot, step) in steps.iter().enumerate() {
        // An op is left out if one of its inputs failed at the call.
        let inputs: Option<Vec<_>> = step.inputs.iter().map(|&input| slots[input].as_ref()).collect();
        slots.push(match inputs.map(|inputs| step.op.run(&inputs, &device)) {
            Some(Err(error)) => compare(slot, Err(error)).map(|()| None)?,
            result => result.transpose()?,
        });
        match step.event {
            Event::Flush => device.flush(),
            Event::Read(at) => slots[at].iter().try_for_each(|tensor| compare(at, Ok(tensor.clone())))?,
            Event::DropHandle(at) => slots[at] = None,
            Event::DropStorage(at) if setup.drop_enabled => _ = slots[at].as_ref().map(Tensor::drop_storage),
            Event::DropStorage(_) | Event::Nothing => {}
        }
    }
    while let Some(tensor) = slots.pop() {
        tensor.into_iter().try_for_each(|tensor| compare(slots.len(), Ok(tensor)))?;
    }
    // This may report a failure whose handles were dropped unread.
    _ = device.sync();
    let stats = device.stats();
    prop_assert!(
        stats.bytes_in_use == 0 && stats.peak_bytes <= setup.limit.unwrap_or(u64::MAX),
        "{stats:?} in {setup:?}"
    );
    Ok(stats.peak_bytes)
}

fn check(seeds: &[(u64, Event)], share: f64) -> TestCaseResult {
    let device = at_level(AsyncLevel::Sync);
    device.set_host_compute(false);
    let steps = reference(seeds, &device)?;
    let replay_all = || {
        let plain = Setup { level: AsyncLevel::Deferred, host_compute: true, drop_enabled: false, limit: None };
        let limit = Some((replay(&steps, plain)? as f64 * share) as u64);
        replay(&steps, Setup { level: AsyncLevel::Checked, host_compute: false, ..plain })?;
        replay(&steps, Setup { drop_enabled: true, ..plain })?;
        replay(&steps, Setup { drop_enabled: true, limit, ..plain })?;
        replay(&steps, Setup { limit, ..plain }).map(drop)
    };
    replay_all().map_err(|error: TestCaseError| {
        let listing = steps
            .iter()
            .enumerate()
            .map(|(slot, s)| format!("\n{slot}: {:?} of {:?}, then {:?}", s.op, s.inputs, s.event));
        TestCaseError::fail(format!("{error}{}", listing.collect::<String>()))
    })
}

/// `LATENS_TEST_PROGRAMS` sets the number of programs for each seed. A GPU spends its time compiling
/// their kernels, so it gets fewer.
fn run_seed(seed: u64) {
    let asked = std::env::var("LATENS_TEST_PROGRAMS").ok().map(|count| count.parse().unwrap());
    let cases = asked.unwrap_or(if device().is_cuda() { 6 } else { 40 });
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_time: 20_000,
        ..Config::default()
    };
    let event = prop_oneof![
        6 => Just(Event::Nothing),
        1 => Just(Event::Flush),
        1 => any::<usize>().prop_map(Event::Read),
        10 => any::<usize>().prop_map(Event::DropHandle),
        3 => any::<usize>().prop_map(Event::DropStorage),
    ];
    let programs = (prop::collection::vec((any::<u64>().no_shrink(), event), 1..50), 0.2..1.0);
    if let Err(error) = TestRunner::new(config).run(&programs, |(seeds, share)| check(&seeds, share)) {
        panic!("{error}");
    }
}

macro_rules! seeds {
    ($($name:ident = $seed:literal),*) => {
        mod give_the_same_bits_and_failures_however_they_run {
            $(#[test] fn $name() { super::run_seed($seed) })*
        }
    };
}

seeds!(a = 1, b = 2, c = 3, d = 4, e = 5, f = 6, g = 7, h = 8, i = 9, j = 10, k = 11, l = 12);
