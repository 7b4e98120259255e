//! A failure belongs to a tensor, and names the user's line.

use std::error::Error as _;

use latens::testing::{pause, simulate_error};
use latens::{AsyncLevel, DType, Device, Error, ErrorKind, Result, Tensor};

use crate::support::*;

#[track_caller]
fn pick(index: i32, device: &Device) -> Result<Tensor> {
    Tensor::new([1, 2, 3], device)?.index_one_hot(&Tensor::new(index, device)?, 0)
}

#[test]
fn only_a_failed_tensor_and_its_dependents_fail() -> Result<()> {
    for (level, bad_first) in
        [AsyncLevel::Checked, AsyncLevel::Deferred].into_iter().flat_map(|l| [(l, true), (l, false)])
    {
        let device = at_level(level);
        let (x, paused) = (Tensor::ones([100], DType::F32, &device)?, pause(&device));
        let (bad, healthy) = (simulate_error(&device)?, &x + &x);
        let (dependent, sibling) = (&healthy * &bad, &healthy * 3);
        drop(paused);
        for read_bad in [bad_first, !bad_first, bad_first, !bad_first] {
            if read_bad {
                fails(bad.item::<f32>(), ErrorKind::Device, &["simulate_error"]);
                fails(dependent.sum(..)?.wait(), ErrorKind::Device, &["simulate_error"]);
            } else {
                assert_eq!((healthy.to_vec::<f32>()?, sibling.to_vec::<f32>()?), (vec![2.; 100], vec![6.; 100]));
            }
        }
    }
    Ok(())
}

#[test]
fn a_bad_index_comes_back_with_the_index_the_length_and_the_line() -> Result<()> {
    for device in [device(), Device::cpu()?.isolated()?] {
        device.set_async_level(AsyncLevel::Deferred);
        let (x, paused) = (Tensor::new([[1, 2]], &device)?, pause(&device));
        let (bad, line) = (x.index_one_hot(&Tensor::new([3], &device)?, 1)?, line!());
        let good = x.index_one_hot(&Tensor::new([-1], &device)?, 1)?;
        drop(paused);
        let error =
            fails(bad.to_vec::<i32>(), ErrorKind::Index, &["index 3", "length 2", &format!("failures.rs:{line}")]);
        assert_eq!(
            (error.as_async().unwrap().op(), error.as_async().unwrap().location().line()),
            ("index_one_hot", line)
        );
        assert_eq!(good.to_vec::<i32>()?, [2]);
    }
    Ok(())
}

#[test]
fn an_async_error_has_its_cause_as_source_and_names_the_way_to_level_zero() -> Result<()> {
    let hints = ["set_async_level(AsyncLevel::Sync)", "LATENS_ASYNC_LEVEL=0"];
    let error = fails(simulate_error(&at_level(AsyncLevel::Checked))?.wait(), ErrorKind::Device, &hints);
    let deferred = error.as_async().unwrap();
    let source = deferred.source().unwrap().downcast_ref::<Error>().unwrap();
    assert_eq!((source.kind(), source.to_string()), (ErrorKind::Device, deferred.cause().to_string()));
    assert_eq!(format!("{error:?}"), error.to_string());

    let (at_the_call, line) = (simulate_error(&at_level(AsyncLevel::Sync)), line!());
    let error = fails(at_the_call, ErrorKind::Device, &[]);
    assert!(error.as_async().is_none() && line_of(&error) == line && !error.to_string().contains(hints[1]));
    Ok(())
}

#[test]
fn a_bad_result_fails_every_read_and_the_device_goes_on() -> Result<()> {
    for device in [AsyncLevel::Checked, AsyncLevel::Deferred].map(at_level) {
        let bad = pick(7, &device)?;
        assert_eq!(Tensor::arange(0..100, DType::I32, &device)?.sum(..)?.item::<i64>()?, 4950);
        for result in [bad.item::<i32>().map(drop), bad.wait(), pollster::block_on(bad.to_vec_async::<i32>()).map(drop)]
        {
            assert!(fails(result, ErrorKind::Index, &["index 7", "length 3"]).as_async().is_some());
        }
        assert!(bad.to_string().contains("index 7"));
        fails(bad.to_device(&device.isolated()?)?.wait(), ErrorKind::Index, &["index 7"]);
        device.sync()?;
    }
    Ok(())
}

#[test]
fn each_line_keeps_its_own_failure_through_a_cached_plan_and_through_merging() -> Result<()> {
    let device = device();
    let (first, first_line) = (pick(7, &device)?.wait(), line!());
    let hits = device.stats().plan_cache_hits;
    let (second, second_line) = (pick(7, &device)?.wait(), line!());
    assert!(device.stats().plan_cache_hits > hits);
    assert_eq!([first, second].map(|result| line_of(&result.unwrap_err())), [first_line, second_line]);
    assert_eq!(pick(2, &device)?.item::<i32>()?, 3);

    let (x, index) = (Tensor::ones([20, 3], DType::F32, &device)?, Tensor::full([20], 5, DType::I64, &device)?);
    let (first, first_line) = (x.index_one_hot(&index, 1)?, line!());
    let (second, second_line) = (x.index_one_hot(&index, 1)?, line!());
    assert_eq!([second, first].map(|tensor| line_of(&tensor.wait().unwrap_err())), [second_line, first_line]);
    Ok(())
}

#[test]
fn a_failure_that_nobody_read_comes_from_sync_once() -> Result<()> {
    for device in LEVELS.map(at_level) {
        let outcome = pick(7, &device).map(drop).and_then(|()| device.sync());
        let error = fails(outcome, ErrorKind::Index, &["index 7"]);
        assert_eq!(error.as_async().is_none(), device.async_level() == AsyncLevel::Sync);
        drop(pick(1, &device)?);
        device.sync()?;
    }
    Ok(())
}

#[test]
fn the_earliest_failure_wins_and_its_consequences_are_not_reported() -> Result<()> {
    let device = device();
    let (early, late) = (pick(7, &device)?, simulate_error(&device)?);
    let consequence = Tensor::new([1], &device)?.index_one_hot(&(&early + 100), 0)?;
    fails((&late + &early).wait(), ErrorKind::Index, &["index 7"]);
    fails(consequence.wait(), ErrorKind::Index, &["index 7"]);
    fails(device.sync(), ErrorKind::Device, &[]);
    device.sync()
}

#[test]
fn a_check_covers_every_index_and_names_the_least_bad_one() -> Result<()> {
    let device = device();
    let rows = 100_000;
    let x = Tensor::ones([rows, 4], DType::F32, &device)?;
    for (bad, named) in [(vec![(rows - 1, 4)], "index 4 "), (vec![(9, 70), (50_000, -5), (3, i64::MAX)], "index -5 ")] {
        let mut index = vec![-4_i64; rows];
        bad.iter().for_each(|&(at, value)| index[at] = value);
        fails(x.index_one_hot(&Tensor::new(index, &device)?, 1)?.sum(..)?.wait(), ErrorKind::Index, &[named]);
    }
    let empty = Tensor::zeros([2, 0], DType::F32, &device)?;
    fails(empty.index_one_hot(&Tensor::new([0, 0], &device)?, 1)?.wait(), ErrorKind::Index, &["length 0"]);
    Ok(())
}

#[test]
fn a_failed_operator_is_reported_by_the_next_method_with_the_operators_line() -> Result<()> {
    for device in LEVELS.map(at_level) {
        let (a, b) = (Tensor::zeros([2, 3], DType::F32, &device)?, Tensor::zeros([4], DType::F32, &device)?);
        let (bad, line) = (&a + &b, line!());
        let later = -(2.0 * &bad) / &a;
        for result in
            [bad.exp(), later.sum(0), a.maximum(&later), a.matmul(&bad), bad.zeros_like(), bad.to_device(&device)]
        {
            let error = fails(result, ErrorKind::Shape, &["add", "[2, 3]", "[4]"]);
            assert!(error.as_async().is_none() && line_of(&error) == line);
        }
        assert!(bad.known_shape().is_none() && bad.shape().is_err() && format!("{bad:?}").contains("[4]"));
        device.sync()?;
    }
    Ok(())
}

#[test]
fn long_checks_in_a_loop_that_never_reads_are_all_kept_track_of() -> Result<()> {
    let device = device();
    let (x, mut total) = (Tensor::new([1, 2, 3], &device)?, Tensor::new(0, &device)?);
    let mut before = total.clone();
    for step in 0..6000 {
        before = if step <= 5000 { total.clone() } else { before };
        total += x.index_one_hot(&Tensor::new(if step < 5000 { 1 } else { step }, &device)?, 0)?;
    }
    fails(total.wait(), ErrorKind::Index, &["index 5000 "]);
    assert_eq!(before.item::<i32>()?, 10_000);
    Ok(())
}

#[test]
fn users_can_make_errors() {
    fn is_portable<T: Clone + Send + Sync + 'static>(_: &T) {}
    let own = Error::new(ErrorKind::Linalg, "no luck");
    is_portable(&own);
    assert_eq!((own.kind(), own.to_string(), own.location()), (ErrorKind::Linalg, "no luck".into(), None));
    let parse = "x".parse::<u8>().unwrap_err();
    assert_eq!(
        (Error::other(parse.clone()).kind(), Error::other(parse.clone()).to_string()),
        (ErrorKind::Other, parse.to_string())
    );
    assert_eq!(Error::from(std::io::Error::other("disk")).kind(), ErrorKind::Io);
}

#[test]
fn a_join_has_the_failure_of_a_part_with_no_elements() -> Result<()> {
    let device = device();
    device.set_host_compute(false);
    let (good, bad) = (Tensor::new([1, 2], &device)?, pick(7, &device)?.reshape([1])?.slice(latens::s![..0])?);
    for parts in [[&good, &bad, &good], [&bad, &good, &good]] {
        fails(Tensor::concat(parts, 0).and_then(|joined| joined.wait()), ErrorKind::Index, &["7"]);
    }
    Ok(())
}
