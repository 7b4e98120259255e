//! Long runs, threads and devices.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use latens::testing::pause;
use latens::{DType, Device, ErrorKind, Result, Tensor};

use crate::support::*;

#[test]
fn conjugate_gradient_converges_with_the_same_bits_at_every_level() -> Result<()> {
    let mut solutions = Vec::new();
    for device in LEVELS.map(at_level) {
        let (m, answer) = (noise(&[150, 150], DType::F64, 1, &device)?, noise(&[150], DType::F64, 2, &device)?);
        let a = m.matmul(&m.transpose(0, 1)?)? + Tensor::eye(150, DType::F64, &device)?;
        let (x, iterations) = crate::solver::conjugate_gradient(&a, &a.matmul(&answer)?, 1e-10, 500)?;
        assert!(iterations.is_some());
        assert!(doubles(&x)?.iter().zip(doubles(&answer)?).all(|(x, answer)| (x - answer).abs() < 1e-9));
        solutions.push(bits(&x)?);
    }
    assert!(solutions.iter().all(|solution| *solution == solutions[0]));
    Ok(())
}

#[test]
fn long_accumulation_that_is_read_only_at_the_end_runs_in_flat_memory() -> Result<()> {
    if !is_child() {
        rerun("runtime::long_accumulation_that_is_read_only_at_the_end_runs_in_flat_memory", 1, &[]);
        return Ok(());
    }
    let device = device();
    let (mut acc, mut early) = (Tensor::zeros([1 << 18], DType::F32, &device)?, None);
    for step in 0..100_000 {
        acc += Tensor::ones([1 << 18], DType::F32, &device)? * 2;
        if step == 40_000 {
            device.sync()?;
            early = resident_bytes();
        }
    }
    assert_eq!(acc.to_vec::<f32>()?, vec![200_000.; 1 << 18]);
    assert!(device.stats().peak_bytes <= 4 << 20);
    assert!(resident_bytes() <= early.map(|bytes| bytes + (24 << 20)), "{early:?} grew to {:?}", resident_bytes());
    Ok(())
}

#[test]
fn long_chains_need_no_stack_whether_read_or_dropped() -> Result<()> {
    on_small_stack(|| {
        for (is_read, drop_enabled) in [(false, false), (true, false), (false, true), (true, true)] {
            let device = device();
            device.set_drop_enabled(drop_enabled);
            let mut x = Tensor::zeros([16], DType::F32, &device)?;
            for step in 0..1_000_000 {
                // A temporary reuses its node, and a borrowed tensor cannot.
                x = if step < 500_000 { x + 1 } else { &x + 1 };
            }
            if is_read {
                assert_eq!(x.to_vec::<f32>()?, [1e6; 16]);
            }
            drop(x);
            device.sync()?;
            assert_eq!(device.stats().bytes_in_use, 0);
        }
        Ok(())
    })
}

#[test]
fn long_loops_with_changing_scalars_stop_compiling() -> Result<()> {
    everywhere(|device| {
        let (mut x, mut compiled) = (Tensor::zeros([100], DType::F64, device)?, 0);
        for k in 1..=2000 {
            x += f64::from(k) / 1024.0;
            assert_eq!(x.to_vec::<f64>()?[99], f64::from(k * (k + 1)) / 2048.0);
            compiled = if k == 3 { device.stats().kernels_compiled } else { compiled };
        }
        assert_eq!(x.to_vec::<f64>()?, [1954.1015625; 100]);
        assert!(compiled > 0 && device.stats().kernels_compiled == compiled && device.stats().plan_cache_hits >= 1997);
        Ok(())
    })
}

#[test]
fn long_sums_of_uploaded_tensors_are_right() -> Result<()> {
    for (len, device) in LEVELS.into_iter().flat_map(|level| [1, 20].map(|len| (len, at_level(level)))) {
        device.set_host_compute(false);
        let parts = (0..5000).map(|k| Tensor::new(vec![k; len], &device)).collect::<Result<Vec<_>>>()?;
        let sum = parts.into_iter().reduce(|sum, part| sum + part).unwrap();
        assert_eq!(sum.to_vec::<i32>()?, vec![12_497_500; len]);
    }
    Ok(())
}

#[test]
fn scalars_reach_kernels_exactly() -> Result<()> {
    everywhere(|device| {
        let (ones, zeros) = (Tensor::ones([20], DType::F32, device)?, Tensor::zeros([20], DType::F32, device)?);
        assert!((&ones * (1.0 / 7.0) + &zeros).to_vec::<f32>()?.iter().all(|x| x.to_bits() == 0x3e12_4925));
        assert_eq!((&ones * f32::NEG_INFINITY + &zeros).to_vec::<f32>()?, [f32::NEG_INFINITY; 20]);
        assert!((&ones + f64::NAN).to_vec::<f32>()?.iter().all(|x| x.is_nan()));
        Ok(())
    })
}

#[test]
fn a_fused_round_trip_through_f16_rounds() -> Result<()> {
    everywhere(|device| {
        let there_and_back = Tensor::new([2049_f32, 70000.], device)?.cast(DType::F16)?.cast(DType::F32)?;
        assert_eq!(there_and_back.to_vec::<f32>()?, [2048., f32::INFINITY]);
        Ok(())
    })
}

#[test]
fn adding_a_tensors_own_transpose_does_not_overwrite_it() -> Result<()> {
    everywhere(|device| {
        for is_written in [false, true] {
            let mut x = Tensor::arange(0..512 * 512, DType::I32, device)?.reshape([512, 512])?;
            if is_written {
                x.wait()?;
            }
            x += x.transpose(0, 1)?;
            assert!(x.to_vec::<i32>()?.into_iter().eq((0..512 * 512).map(|at| 513 * (at / 512 + at % 512))));
        }
        Ok(())
    })
}

#[test]
fn readers_of_a_tensor_that_is_being_replaced_see_uniform_values() -> Result<()> {
    everywhere(|device| {
        let shared = Mutex::new(Tensor::full([64], 0, DType::I32, device)?);
        let read = || {
            for _ in 0..200 {
                let current = shared.lock().unwrap().clone();
                let values = (current * 2).to_vec::<i32>().unwrap();
                assert!(values[0] % 2 == 0 && values == [values[0]; 64], "{values:?}");
            }
        };
        std::thread::scope(|scope| {
            let readers = [(); 4].map(|()| scope.spawn(read));
            for k in (1..).take_while(|_| readers.iter().any(|reader| !reader.is_finished())) {
                *shared.lock().unwrap() = Tensor::full([64], k, DType::I32, device)?;
                std::thread::yield_now();
            }
            Ok(())
        })
    })
}

#[test]
fn results_that_are_kept_from_a_repeated_plan_stay_apart() -> Result<()> {
    everywhere(|device| {
        let double = |x| {
            let y = 2 * Tensor::new(vec![x; 32], device)?;
            y.wait().map(|()| y)
        };
        let kept = (1..=5).map(double).collect::<Result<Vec<_>>>()?;
        assert_eq!(kept.iter().map(|y| y.max(..)?.item()).collect::<Result<Vec<i32>>>()?, [2, 4, 6, 8, 10]);
        Ok(())
    })
}

#[test]
fn ops_are_merged_by_value_and_not_by_plan() -> Result<()> {
    everywhere(|device| {
        let x = Tensor::new(vec![1_f32; 1000], device)?;
        for (k, expected) in [(2, 4.), (3, 5.), (2, 4.)] {
            assert_eq!((&x * 2 + &x * k).to_vec::<f32>()?, [expected; 1000]);
        }
        Ok(())
    })
}

#[test]
fn tensors_cross_threads_and_devices_unread() -> Result<()> {
    everywhere(|device| {
        let x = Tensor::arange(0..3_000_000, DType::I32, device)? + 1;
        let sent = x.max(..)?;
        assert_eq!(std::thread::spawn(move || sent.item::<i32>()).join().unwrap()?, 3_000_000);
        for other in [device.isolated()?, Device::cpu()?] {
            let back = (x.to_device(&other)? * 2).to_device(device)? - &x;
            assert!(back.to_vec::<i32>()?.into_iter().eq(1..=3_000_000));
            fails((&x + x.to_device(&other)?).wait(), ErrorKind::Device, &["to_device"]);
        }
        Ok(())
    })
}

#[test]
fn threads_can_pass_tensors_both_ways_between_two_devices() {
    let devices = [device(), device()];
    let shuttle = |start: usize| {
        let mut x = Tensor::zeros([100], DType::I32, &devices[start])?;
        for step in 1..=200 {
            x = x.to_device(&devices[(start + step) % 2])? + 1;
        }
        x.to_vec::<i32>()
    };
    std::thread::scope(|scope| {
        for thread in [0, 1, 0, 1].map(|start| scope.spawn(move || shuttle(start))) {
            assert_eq!(thread.join().unwrap().unwrap(), [200; 100]);
        }
    });
}

#[test]
fn long_recording_waits_for_a_worker_that_is_held() -> Result<()> {
    const OPS: usize = 200_000;
    let (device, recorded) = (device(), AtomicUsize::new(0));
    let (start, paused) = (Tensor::zeros([16], DType::I32, &device)?, pause(&device));
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| (0..OPS).fold(start, |x, _| (x + 1, recorded.fetch_add(1, SeqCst)).0));
        while recorded.load(SeqCst) < 60_000 {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(300));
        assert!(recorded.load(SeqCst) < 70_000);
        drop(paused);
        assert_eq!(caller.join().unwrap().to_vec::<i32>()?, [OPS as i32; 16]);
        Ok(())
    })
}

#[test]
fn a_future_is_submitted_at_the_call_and_outlives_its_tensor() -> Result<()> {
    let device = device();
    let paused = pause(&device);
    let futures =
        [10, 100_000].map(|len| (Tensor::arange(0..len, DType::I64, &device).unwrap() * 2).to_vec_async::<i64>());
    drop((paused, device));
    for (future, len) in futures.into_iter().zip([10, 100_000]) {
        let values = std::thread::spawn(|| pollster::block_on(future)).join().unwrap()?;
        assert!(values.into_iter().eq((0..len).map(|at| 2 * at)));
    }
    Ok(())
}
