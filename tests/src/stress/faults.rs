//! Fails each allocation, compile and launch of a program in turn, and panics the worker.

use latens::AsyncLevel::{Deferred, Sync};
use latens::testing::{Fault, inject};
use latens::{DType, Device, ErrorKind, Result, Tensor, s};

use crate::support::*;

/// A loop that gets replayed, and then a library call, a check, a put, a sort and a shape that depends on data. Each
/// result is read as soon as it is recorded. The elements are small whole numbers, so every sum is exact.
fn program(device: &Device) -> Vec<Result<Vec<f64>>> {
    let start = || Tensor::from_vec(Vec::from_iter((0..64).map(|at| f64::from(at % 5))), [8, 8], device);
    let step = |x: &Tensor| Ok((x.matmul(&x.transpose(0, 1)?)? + x.sum(0)?) % 7);
    let mut x = start();
    let mut results = Vec::from_iter((0..5).map(|_| {
        x = x.clone().and_then(|x| step(&x));
        x.clone()?.to_vec()
    }));
    let rest: [&dyn Fn(Tensor) -> Result<Tensor>; 4] = [
        &|x| x.take(&Tensor::new([7, 0, 7], device)?, 0),
        &|x| x.slice_set(s![2..4], 9)?.sort(1),
        &|x| x.masked_select(&x.gt(2)?)?.cumsum(0),
        &|x| (x.slice(s![..1, ..1])? + 4).polar().map(|polar| polar.h.round())?,
    ];
    results.extend(rest.map(|op| op(start()?)?.to_vec()));
    results
}

fn expected() -> Vec<Vec<f64>> {
    let start = latens::ndarray::Array2::from_shape_fn((8, 8), |(i, j)| ((8 * i + j) % 5) as f64);
    let steps = std::iter::successors(Some(start.clone()), |x| {
        Some((x.dot(&x.t()) + x.sum_axis(latens::ndarray::Axis(0))).mapv(|sum| sum % 7.0))
    });
    let row = |at: usize| start.row(at).to_vec();
    let sorted = (0..8).flat_map(|at| {
        let mut row = if (2..4).contains(&at) { vec![9.0; 8] } else { row(at) };
        row.sort_by(f64::total_cmp);
        row
    });
    let sums = start.iter().filter(|&&x| x > 2.0).scan(0.0, |sum, x| Some((*sum += x, *sum).1));
    let rest = [[row(7), row(0), row(7)].concat(), sorted.collect(), sums.collect(), vec![4.0]];
    steps.skip(1).take(5).map(|x| x.iter().copied().collect()).chain(rest).collect()
}

/// Calls `after` with each device that has met `fault`, and with the kinds of its errors. The runtime may get over a
/// fault that happens once, so it also meets one that stays.
fn at_each_chance(fault: Fault, after: impl Fn(&Device, &[ErrorKind])) {
    let expected = expected();
    for (level, drops, stays) in
        [(Deferred, false, false), (Deferred, false, true), (Deferred, true, true), (Sync, false, false)]
    {
        let mut failures = 0;
        for skips in 0.. {
            let device = at_level(level);
            device.set_drop_enabled(drops);
            let (injected, mut kinds) =
                (inject(&device, fault, skips..if stays { u64::MAX } else { skips + 1 }), Vec::new());
            for (result, expected) in program(&device).into_iter().zip(&expected) {
                match result {
                    Ok(got) => assert_eq!(&got, expected, "{fault:?} after {skips} at {level:?}"),
                    Err(error) => kinds.push(error.kind()),
                }
            }
            if !injected.has_fired() {
                assert!(
                    kinds.is_empty() && (failures >= 5 || !stays),
                    "{fault:?} at {level:?}: {failures} of {skips}, {kinds:?}"
                );
                break;
            }
            failures += usize::from(!kinds.is_empty());
            inject(&device, fault, 0..0);
            after(&device, &kinds);
        }
    }
}

#[test]
fn long_each_allocation_compile_and_launch_fails_cleanly() {
    let expected = expected();
    for (fault, kind) in [
        (Fault::Allocation, ErrorKind::OutOfMemory),
        (Fault::Compile, ErrorKind::Device),
        (Fault::Launch, ErrorKind::Device),
    ] {
        at_each_chance(fault, |device, kinds| {
            assert!(kinds.iter().all(|&other| other == kind), "{fault:?} gave {kinds:?}");
            assert_eq!(program(device).into_iter().collect::<Result<Vec<_>>>().unwrap(), expected);
            // An intermediate may have failed unread.
            eventually(|| device.sync().is_ok());
            assert_eq!(device.stats().bytes_in_use, 0, "{fault:?} has leaked");
        });
    }
}

#[test]
fn long_a_panic_of_the_worker_is_an_error_from_then_on() {
    at_each_chance(Fault::Panic, |device, kinds| {
        assert!(!kinds.is_empty() && kinds.iter().all(|&kind| kind == ErrorKind::Internal), "{kinds:?}");
        let sum = |device| Tensor::ones([100], DType::F32, device)?.sum(..)?.item::<f32>();
        fails(sum(device), ErrorKind::Internal, &["panicked", "simulated", "isolated()"]);
        fails(device.sync(), ErrorKind::Internal, &["panicked"]);
        assert_eq!(sum(&device.isolated().unwrap()).unwrap(), 100.0);
    });
}

#[test]
fn a_repeat_of_an_unwritten_tensor_is_still_written_when_its_step_is_planned_again() -> Result<()> {
    let (device, len) = (device(), 1 << 15);
    let x = Tensor::from_vec((0..len as i64).collect(), [len], &device)?;
    let tripled = &x * 3;
    (&tripled + 1).wait()?;
    assert!(!tripled.is_resident());
    let fault = inject(&device, Fault::Allocation, 0..1);
    let (reader, repeat) = (&tripled + 2, &x * 3);
    assert_eq!([reader.to_vec::<i64>()?[5], repeat.to_vec::<i64>()?[5]], [17, 15]);
    assert!(fault.has_fired());
    Ok(())
}
