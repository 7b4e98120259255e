//! The table of async levels, and shapes that depend on data.

use latens::testing::{pause, simulate_error};
use latens::{AsyncLevel, DType, Device, ErrorKind, Keep, Result, Tensor};

use crate::support::*;

/// `values` as a tensor whose elements the host does not know.
fn opaque(values: [f32; 2], device: &Device) -> Result<Tensor> {
    Tensor::new(values, device)?.matmul(&Tensor::eye(2, DType::F32, device)?)
}

fn three_by_two(device: &Device) -> Result<Tensor> {
    Tensor::new([[1_f32, 2.], [3., 4.], [5., 6.]], device)
}

/// A [2, 2] tensor of 1 to 4 whose shape is unknown at level 2.
fn unknown(device: &Device) -> Result<Tensor> {
    let lengths = Tensor::new([1_f32, 1.], device)?.matmul(&(2 * Tensor::eye(2, DType::F32, device)?))?;
    Tensor::new([[1_f32, 2., 3., 4.]], device)?.reshape(&lengths)
}

#[test]
fn each_level_reads_back_and_level_three_is_refused() -> Result<()> {
    let device = device();
    for (number, level) in (0..).zip(LEVELS) {
        device.set_async_level(AsyncLevel::try_from(number)?);
        assert_eq!((device.async_level(), u8::from(level)), (level, number));
        fails(
            AsyncLevel::try_from(3_u8).map(|level| device.set_async_level(level)),
            ErrorKind::InvalidArgument,
            &["3"],
        );
        assert_eq!(device.async_level(), level);
    }
    Ok(())
}

#[test]
fn a_scoped_level_is_for_one_thread_one_device_and_one_closure() {
    let (device, other) = (device(), device());
    device.with_async_level(AsyncLevel::Sync, || {
        assert_eq!(device.with_async_level(AsyncLevel::Checked, || device.async_level()), AsyncLevel::Checked);
        assert_eq!((device.async_level(), other.async_level()), (AsyncLevel::Sync, AsyncLevel::Deferred));
        std::thread::scope(|scope| {
            assert_eq!(scope.spawn(|| device.async_level()).join().unwrap(), AsyncLevel::Deferred)
        });
    });
    assert_eq!(device.async_level(), AsyncLevel::Deferred);
}

#[test]
fn below_level_two_a_reshape_by_an_unknown_value_fails_at_the_call() -> Result<()> {
    for device in [AsyncLevel::Sync, AsyncLevel::Checked].map(at_level) {
        let a = three_by_two(&device)?;
        let error = fails(a.reshape(&opaque([1., 1.], &device)?), ErrorKind::Shape, &["[3, 2]", "[1, 1]"]);
        assert!(error.as_async().is_none());
        assert_eq!(a.reshape(&opaque([2., 3.], &device)?)?.known_shape(), Some(&[2, 3][..]));
    }
    Ok(())
}

#[test]
fn at_level_two_a_reshape_by_an_unknown_value_fails_on_the_read() -> Result<()> {
    let device = device();
    let (a, paused) = (three_by_two(&device)?, pause(&device));
    let (bad, line) = (a.reshape(&opaque([1., 1.], &device)?)?, line!());
    let (after, good) = ((&bad + 1).sum(..)?, a.reshape(&opaque([2., 3.], &device)?)?);
    drop(paused);
    for tensor in [&bad, &after, &bad] {
        let error = fails(tensor.to_vec::<f32>(), ErrorKind::Shape, &["[3, 2]", "[1, 1]"]);
        assert_eq!((error.as_async().unwrap().op(), line_of(&error)), ("reshape", line));
    }
    assert!(bad.shape().unwrap_err().as_async().is_some());
    assert_eq!(good.to_ndarray::<f32>()?.shape(), [2, 3]);
    Ok(())
}

#[test]
fn level_one_waits_for_a_shape_that_level_two_left_unknown() -> Result<()> {
    let device = device();
    let paused = pause(&device);
    let (d, e) = (unknown(&device)?, unknown(&device)?);
    assert_eq!(d.known_shape(), None);
    drop(paused);
    device.set_async_level(AsyncLevel::Checked);
    assert!(fails(d.reshape(&Tensor::new([1, 1], &device)?), ErrorKind::Shape, &["[2, 2]"]).as_async().is_none());
    assert!(
        fails(e.matmul(&Tensor::new([[1_f32, 1.]], &device)?), ErrorKind::Shape, &["[2, 2]", "[1, 2]"])
            .as_async()
            .is_none()
    );
    assert_eq!(d.reshape(&Tensor::new([4, 1], &device)?)?.shape()?, [4, 1]);
    assert_eq!(e.matmul(&Tensor::new([[1_f32], [1.]], &device)?)?.to_vec::<f32>()?, [3., 7.]);
    Ok(())
}

#[test]
fn host_compute_checks_a_reshape_at_the_call() -> Result<()> {
    let device = device();
    let (a, paused) = (three_by_two(&device)?, pause(&device));
    let (ones, good) = (Tensor::new([1, 1], &device)?, Tensor::new([1, 2], &device)?);
    assert!(fails(a.reshape(&(&ones * 2)), ErrorKind::Shape, &["[2, 2]"]).as_async().is_none());
    assert_eq!(a.reshape(&(&good + 1))?.known_shape(), Some(&[2, 3][..]));
    drop(paused);
    device.sync()?;
    assert_eq!(device.stats().kernels_launched, 0);

    device.set_host_compute(false);
    let paused = pause(&device);
    let (bad, good) = (a.reshape(&(&ones * 2))?, a.reshape(&(&good + 1))?);
    fails(a.reshape(&ones), ErrorKind::Shape, &["[1, 1]"]);
    drop(paused);
    assert!(fails(bad.to_vec::<f32>(), ErrorKind::Shape, &["[2, 2]"]).as_async().is_some());
    assert_eq!(good.shape()?, [2, 3]);
    assert!(device.stats().kernels_launched > 0);
    Ok(())
}

#[test]
fn host_compute_leaves_inexact_ops_and_larger_tensors_to_the_device() -> Result<()> {
    let device = device();
    let (small, large) = (Tensor::new([4.0; 8], &device)?, Tensor::new([4.0; 9], &device)?);
    let recorded = |tensor: Result<Tensor>| tensor.map(|_| device.stats().ops_recorded);
    let start = device.stats().ops_recorded;
    assert_eq!(recorded((&small / 3).sqrt()?.reshape([2, 4])?.transpose(0, 1)?.cast(DType::F16))?, start);
    assert_eq!(recorded(small.exp())?, start + 1);
    assert_eq!(recorded(small.sum(..))?, start + 2);
    assert_eq!(recorded(large.sqrt())?, start + 3);
    Ok(())
}

#[test]
fn a_shape_stays_unknown_until_the_user_waits_for_that_tensor() -> Result<()> {
    let device = device();
    let d = unknown(&device)?;
    let wrong = Tensor::zeros([3], DType::F32, &device)?;
    device.sync()?;
    assert_eq!(d.known_shape(), None);
    assert!(fails((&d + &wrong).sum(..)?.wait(), ErrorKind::Shape, &["[2, 2]", "[3]"]).as_async().is_some());
    d.wait()?;
    assert_eq!(d.known_shape(), Some(&[2, 2][..]));
    assert!(fails((&d + &wrong).sum(..), ErrorKind::Shape, &["[2, 2]", "[3]"]).as_async().is_none());
    Ok(())
}

#[test]
fn everything_after_an_unknown_shape_records_without_waiting() -> Result<()> {
    let (device, other) = (device(), device());
    let paused = (pause(&device), pause(&other));
    let d = unknown(&device)?;
    let centred = &d - d.mean(Keep(-1))?;
    let again = d.matmul(&d.transpose(0, 1)?)?.reshape(&(d.max(..)?))?;
    let picked = d.index_one_hot(&Tensor::new([1, 0], &device)?, 1)?;
    let moved = d.gt(2)?.select(&d, d.zeros_like()?)?.to_device(&other)? * 2;
    let future = centred.to_vec_async::<f32>();
    assert_eq!(format!("{moved:?}"), format!("Tensor(unknown shape, f32, {other})"));
    assert!(fails((&d & 1).wait(), ErrorKind::DType, &["f32"]).as_async().is_none());
    drop(paused);
    assert_eq!(pollster::block_on(future)?, [-0.5, 0.5, -0.5, 0.5]);
    assert_eq!(centred.known_shape(), Some(&[2, 2][..]));
    assert_eq!((again.shape()?, again.to_vec::<f32>()?), (&[4][..], vec![5., 11., 11., 25.]));
    assert_eq!(picked.to_vec::<f32>()?, [2., 3.]);
    assert_eq!(moved.to_vec::<f32>()?, [0., 0., 6., 8.]);
    Ok(())
}

#[test]
fn independent_work_runs_while_a_shape_is_awaited() -> Result<()> {
    let (device, slow) = (device(), device());
    let paused = pause(&slow);
    let waiting = unknown(&slow)?.to_device(&device)? + 1;
    assert_eq!(Tensor::ones([100], DType::F32, &device)?.sum(..)?.item::<f32>()?, 100.);
    drop(paused);
    assert_eq!(waiting.to_vec::<f32>()?, [2., 3., 4., 5.]);
    Ok(())
}

#[test]
fn a_level_one_call_that_waits_on_a_failed_input_returns_its_failure() -> Result<()> {
    let device = at_level(AsyncLevel::Checked);
    let (lengths, line) = (simulate_error(&device)?, line!());
    let error = fails(three_by_two(&device)?.reshape(&(lengths + 6)), ErrorKind::Device, &[]);
    assert_eq!((error.as_async().unwrap().op(), line_of(&error)), ("simulate_error", line));
    Ok(())
}

#[test]
fn a_shape_tensor_must_hold_whole_lengths() -> Result<()> {
    let device = at_level(AsyncLevel::Checked);
    let a = three_by_two(&device)?;
    assert_eq!(a.reshape(&opaque([-1., 3.], &device)?)?.shape()?, [2, 3]);
    for lengths in [[1.5, 4.], [f32::NAN, 6.], [-2., -3.], [1e30, 0.]] {
        fails(a.reshape(&Tensor::new(lengths, &device)?), ErrorKind::Shape, &[]);
    }
    fails(a.reshape(&Tensor::new([[2, 3]], &device)?), ErrorKind::Shape, &["[1, 2]"]);
    fails(a.reshape(&Tensor::new([true], &device)?), ErrorKind::DType, &[]);
    Ok(())
}

#[test]
fn a_deferred_result_is_written_for_a_reader_that_has_already_let_go_of_it() -> Result<()> {
    let (device, source) = (device(), device());
    for _ in 0..20 {
        let paused = pause(&source);
        let x = Tensor::arange(0..20, DType::I32, &source)?;
        let doubled = x.masked_select(&x.gt(0)?)?.to_device(&device)? * 2;
        let other = doubled.clone();
        let reader = std::thread::spawn(move || {
            doubled.shape()?;
            let sum = &doubled + 1;
            drop(doubled);
            sum.to_vec::<i32>()
        });
        // These keep the worker expanding after it has told the reader the shape.
        std::thread::sleep(std::time::Duration::from_millis(2));
        (0..500).for_each(|k| drop(&other + k));
        drop(other);
        device.flush();
        drop(paused);
        assert!(reader.join().unwrap()?.into_iter().eq((3..40).step_by(2)));
    }
    Ok(())
}
