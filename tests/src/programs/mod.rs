//! Random programs. Level 0 runs one op at a time, and each of its results is compared with
//! `ndarray`. Every other way of running the program must then give level 0's bits and failures.

pub mod draw;
pub mod op;
mod oracle;

use std::cell::Cell;

use latens::{AsyncLevel, Device, ErrorKind, Result, Stats, Tensor};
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

const PLAIN: Setup = Setup { level: AsyncLevel::Deferred, host_compute: true, drop_enabled: false, limit: None };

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

fn compare(steps: &[Step], slot: usize, outcome: Result<Tensor>, setup: Setup) -> TestCaseResult {
    let outcome = outcome.and_then(|tensor| Ok((bits(&tensor)?, tensor.shape()?.to_vec())));
    match (outcome, &steps[slot].expected) {
        (Err(error), _) if setup.limit.is_some() && error.kind() == ErrorKind::OutOfMemory => {}
        (Ok((bits, shape)), Ok(expected)) => {
            let unequal = || bits.iter().zip(&expected.1).enumerate().filter(|(_, (got, wanted))| got != wanted);
            prop_assert!(
                (&shape, &bits) == (&expected.0, &expected.1),
                "slot {slot} of shape {shape:?} differs in {setup:?} on {:?}: (place, (got, wanted)) is {:x?}",
                std::thread::current().name(),
                Vec::from_iter(unequal().take(4))
            )
        }
        (Err(error), Err((_, expected))) => prop_assert_eq!(&cause(&error), expected, "slot {} in {:?}", slot, setup),
        (outcome, _) => prop_assert!(false, "slot {slot} gave {:?} in {setup:?}", outcome.map(|pair| pair.1)),
    }
    Ok(())
}

/// Records the program, and returns the slots that are left.
fn record(steps: &[Step], setup: Setup, device: &Device) -> Result<Vec<Option<Tensor>>, TestCaseError> {
    let mut slots: Vec<Option<Tensor>> = Vec::new();
    for (slot, step) in steps.iter().enumerate() {
        // An op is left out if one of its inputs failed at the call.
        let inputs: Option<Vec<_>> = step.inputs.iter().map(|&input| slots[input].as_ref()).collect();
        slots.push(match inputs.map(|inputs| step.op.run(&inputs, device)) {
            Some(Err(error)) => compare(steps, slot, Err(error), setup).map(|()| None)?,
            result => result.transpose()?,
        });
        match step.event {
            Event::Flush => device.flush(),
            Event::Read(at) => slots[at].iter().try_for_each(|tensor| compare(steps, at, Ok(tensor.clone()), setup))?,
            Event::DropHandle(at) => slots[at] = None,
            Event::DropStorage(at) if setup.drop_enabled => _ = slots[at].as_ref().map(Tensor::drop_storage),
            Event::DropStorage(_) | Event::Nothing => {}
        }
    }
    Ok(slots)
}

fn compare_all(steps: &[Step], mut slots: Vec<Option<Tensor>>, setup: Setup) -> TestCaseResult {
    while let Some(tensor) = slots.pop() {
        tensor.into_iter().try_for_each(|tensor| compare(steps, slots.len(), Ok(tensor), setup))?;
    }
    Ok(())
}

/// Runs `body` on a new device, which must then have no memory in use.
fn on_device(setup: Setup, body: impl FnOnce(&Device) -> TestCaseResult) -> Result<Stats, TestCaseError> {
    let device = at_level(setup.level);
    device.set_host_compute(setup.host_compute);
    device.set_drop_enabled(setup.drop_enabled);
    device.set_memory_limit(setup.limit);
    body(&device)?;
    // This may report a failure whose handles were dropped unread.
    _ = device.sync();
    let stats = device.stats();
    prop_assert!(
        stats.bytes_in_use == 0 && stats.peak_bytes <= setup.limit.unwrap_or(u64::MAX),
        "{stats:?} in {setup:?}"
    );
    Ok(stats)
}

fn in_every_setup(steps: &[Step], share: f64) -> TestCaseResult {
    let once = |setup| on_device(setup, |device| compare_all(steps, record(steps, setup, device)?, setup));
    let limit = Some((once(PLAIN)?.peak_bytes as f64 * share) as u64);
    once(Setup { level: AsyncLevel::Checked, host_compute: false, ..PLAIN })?;
    once(Setup { drop_enabled: true, ..PLAIN })?;
    once(Setup { drop_enabled: true, limit, ..PLAIN })?;
    once(Setup { limit, ..PLAIN }).map(drop)
}

/// Runs the program until its plans are replayed, and then on three threads at once. Each round's
/// results are read only after the next round, which must leave them as they are.
fn in_loops(steps: &[Step], share: f64, replays: &Cell<u64>) -> TestCaseResult {
    let setup = Setup { drop_enabled: share < 0.4, ..PLAIN };
    let rounds = |count: usize, device: &Device| {
        let mut kept = Vec::new();
        for _ in 0..count {
            let slots = record(steps, setup, device)?;
            device.flush();
            compare_all(steps, std::mem::replace(&mut kept, slots), setup)?;
        }
        compare_all(steps, kept, setup)
    };
    let stats = on_device(setup, |device| {
        rounds(5, device)?;
        std::thread::scope(|scope| {
            let threads = [(); 3].map(|()| scope.spawn(|| rounds(1, device)));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    })?;
    replays.set(replays.get() + stats.graph_replays);
    Ok(())
}

fn check(seeds: &[(u64, Event)], device: &Device, run: impl FnOnce(&[Step]) -> TestCaseResult) -> TestCaseResult {
    let steps = reference(seeds, device)?;
    run(&steps).map_err(|error: TestCaseError| {
        let listing = steps
            .iter()
            .enumerate()
            .map(|(slot, s)| format!("\n{slot}: {:?} of {:?}, then {:?}", s.op, s.inputs, s.event));
        TestCaseError::fail(format!("{error}{}", listing.collect::<String>()))
    })
}

/// `LATENS_TEST_PROGRAMS` sets the number of programs for each seed, and `LATENS_TEST_OPS` their
/// greatest length. A GPU spends its time compiling their kernels, so it gets fewer.
fn run_seed(seed: u64, run: impl Fn(&[Step], f64) -> TestCaseResult) {
    let reference = at_level(AsyncLevel::Sync);
    reference.set_host_compute(false);
    let asked = |name| std::env::var(name).ok().map(|count| count.parse::<u32>().unwrap());
    let longest = asked("LATENS_TEST_OPS").unwrap_or(49) as usize;
    let cases = asked("LATENS_TEST_PROGRAMS").unwrap_or(if reference.is_cuda() { 3 } else { 30 });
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
    let programs = (prop::collection::vec((any::<u64>().no_shrink(), event), 1..=longest), 0.2..1.0);
    if let Err(error) =
        TestRunner::new(config).run(&programs, |(seeds, share)| check(&seeds, &reference, |steps| run(steps, share)))
    {
        panic!("{error}");
    }
}

fn run_seed_in_loops(seed: u64) {
    let replays = Cell::new(0);
    run_seed(seed, |steps, share| in_loops(steps, share, &replays));
    assert_eq!(replays.get() > 0, device().is_cuda());
}

macro_rules! seeds {
    ($($name:ident = $seed:literal),*) => {
        mod give_the_same_bits_and_failures_however_they_run {
            $(#[test] fn $name() { super::run_seed($seed, super::in_every_setup) })*
        }

        mod give_the_same_bits_and_failures_in_loops_and_on_threads {
            $(#[test] fn $name() { super::run_seed_in_loops($seed) })*
        }
    };
}

seeds!(
    a = 1,
    b = 2,
    c = 3,
    d = 4,
    e = 5,
    f = 6,
    g = 7,
    h = 8,
    i = 9,
    j = 10,
    k = 11,
    l = 12,
    m = 13,
    n = 14,
    o = 15,
    p = 16
);
