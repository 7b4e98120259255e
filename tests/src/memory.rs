//! Dropping, recomputing, and the memory limit.

#[path = "../../crates/latens/examples/recompute/chain.rs"]
mod chain;

use latens::testing::pause;
use latens::{AsyncLevel, DType, Device, ErrorKind, Result, Tensor, s};

use crate::fusion::launches;
use crate::support::*;

const MIB: usize = 1 << 20;

fn dropping(level: AsyncLevel) -> Device {
    let device = at_level(level);
    device.set_drop_enabled(true);
    device
}

#[test]
fn a_dropped_sum_reads_back_from_the_device_and_from_host_compute() -> Result<()> {
    for (device, n) in LEVELS.into_iter().flat_map(|level| [3, 2].map(|n| (dropping(level), n))) {
        let z = Tensor::ones([n, n], DType::F32, &device)? + Tensor::ones([n, n], DType::F32, &device)?;
        for _ in 0..2 {
            z.drop_storage()?;
            assert!(!z.is_resident());
            assert_eq!(z.to_vec::<f32>()?, vec![2.; n * n]);
            assert!(z.is_resident());
        }
        assert_eq!(device.stats().kernels_launched == 0, n == 2);
    }
    Ok(())
}

#[test]
fn a_drop_frees_the_bytes_and_the_next_read_recomputes_them() -> Result<()> {
    for device in LEVELS.map(dropping) {
        let (x, y) = (noise(&[MIB], DType::F32, 0, &device)?, Tensor::ones([MIB], DType::F32, &device)?);
        let z = &x + &y;
        let (expected, before) = (z.to_vec::<f32>()?, device.stats());
        z.drop_storage()?;
        assert_eq!(device.stats().bytes_in_use, before.bytes_in_use - 4 * MIB as u64);
        device.set_drop_enabled(false);
        assert_eq!(z.to_vec::<f32>()?, expected);
        assert_eq!(
            (device.stats().recomputes, device.stats().bytes_in_use),
            (before.recomputes + 1, before.bytes_in_use)
        );
    }
    Ok(())
}

#[test]
fn with_drop_off_dropping_is_an_error_and_what_was_made_then_stays() -> Result<()> {
    let device = device();
    let upload = noise(&[100], DType::F32, 0, &device)?;
    let made = upload.exp()?;
    fails(made.drop_storage(), ErrorKind::InvalidArgument, &["set_drop_enabled(true)"]);
    device.set_drop_enabled(true);
    for tensor in [upload, made] {
        tensor.drop_storage()?;
        device.sync()?;
        assert!(tensor.is_resident());
        tensor.drop_storage()?;
        assert!(tensor.is_resident());
    }
    Ok(())
}

#[test]
fn views_queued_tensors_and_unknown_shapes_can_be_dropped() -> Result<()> {
    let device = dropping(AsyncLevel::Deferred);
    let x = Tensor::new((0..600).collect::<Vec<i32>>(), &device)?;
    let lengths = Tensor::new([[10, 10], [15, 15]], &device)?.sum(1)?;
    lengths.wait()?;
    let (start, paused) = (device.stats().bytes_in_use, pause(&device));
    let (view, handed_over) = ((&x * 2).reshape([20, 30])?.transpose(0, 1)?, &x * 3);
    device.flush();
    let (open, unknown) = (&x * 4, x.reshape(&lengths)? * 5);
    let all = [view, handed_over, open, unknown];
    all.iter().try_for_each(Tensor::drop_storage)?;
    drop(paused);
    device.sync()?;
    assert!(all.iter().all(|tensor| !tensor.is_resident()) && device.stats().bytes_in_use == start);
    for (tensor, factor) in all.iter().zip(2..) {
        assert_eq!(tensor.sum(..)?.item::<i64>()?, factor * 599 * 300);
    }
    assert_eq!(all[0].to_vec::<i32>()?[..3], [0, 60, 120]);
    Ok(())
}

#[test]
fn one_result_of_a_kernel_with_several_can_be_dropped() -> Result<()> {
    let device = dropping(AsyncLevel::Deferred);
    let x = noise(&[1000], DType::F32, 0, &device)?;
    let grown = x.exp()?;
    let total = grown.sum(..)?;
    let expected = (bits(&total)?, bits(&grown)?);
    grown.drop_storage()?;
    assert!(total.is_resident() && !grown.is_resident());
    total.drop_storage()?;
    assert_eq!((bits(&total)?, grown.is_resident(), bits(&grown)?), (expected.0, false, expected.1));
    Ok(())
}

#[test]
fn recomputing_fuses_with_the_use() -> Result<()> {
    let device = dropping(AsyncLevel::Deferred);
    let x = noise(&[1000], DType::F32, 0, &device)?;
    let y = (x.exp()? + 1).log()?;
    y.wait()?;
    y.drop_storage()?;
    assert_eq!(launches(&device, || (&y * &x).sum(..))?, 1);
    Ok(())
}

#[test]
fn a_failure_survives_a_drop() -> Result<()> {
    let device = dropping(AsyncLevel::Deferred);
    let x = Tensor::ones([20, 2], DType::F32, &device)?;
    let picks =
        [1, 2].map(|index| x.index_one_hot(&Tensor::full([20], index, DType::I32, &device).unwrap(), 1).unwrap());
    for _ in 0..2 {
        picks.iter().try_for_each(Tensor::drop_storage)?;
        assert_eq!(picks[0].to_vec::<f32>()?, [1.; 20]);
        fails(picks[1].wait(), ErrorKind::Index, &["index 2"]);
    }
    Ok(())
}

#[test]
fn long_chains_of_dropped_tensors_recompute_on_a_small_stack() -> Result<()> {
    on_small_stack(|| {
        let device = dropping(AsyncLevel::Deferred);
        let mut chain = vec![Tensor::new(vec![0; 100], &device)?];
        for link in 0..10_000 {
            chain.push(&chain[link] + 1);
        }
        device.sync()?;
        chain.iter().try_for_each(Tensor::drop_storage)?;
        assert_eq!(device.stats().bytes_in_use, 400);
        assert_eq!(chain[10_000].to_vec::<i32>()?, [10_000; 100]);
        assert_eq!((device.stats().bytes_in_use, device.stats().recomputes), (800, 10_000));
        drop(chain);
        device.sync()?;
        assert_eq!(device.stats().bytes_in_use, 0);
        Ok(())
    })
}

#[test]
fn long_sweeps_back_along_a_chain_recompute_each_link_about_once() -> Result<()> {
    const N: usize = 1024;
    let cases =
        [(1024, true, true), (1024, false, true), (1024, true, false), (1024, false, false), (1 << 16, true, true)];
    for (len, reads_each, lets_go) in cases {
        let (device, limit) = (dropping(AsyncLevel::Deferred), 2 * N.isqrt() as u64 * len as u64 * 4);
        device.set_memory_limit(Some(limit));
        let mut chain = vec![Tensor::new(vec![0; len], &device)?];
        for link in 1..N {
            chain.push(&chain[link - 1] + 1);
        }
        let mut total = Tensor::new(0_i64, &device)?;
        for link in (0..N).rev() {
            total += chain[link].max(..)?;
            if reads_each {
                total.wait()?;
            }
            if lets_go {
                chain.pop();
            }
        }
        assert_eq!(total.item::<usize>()?, N * (N - 1) / 2);
        let stats = device.stats();
        assert!(
            stats.peak_bytes <= limit && stats.recomputes as usize <= N + N / 4,
            "{len} {reads_each} {lets_go} {stats:?}"
        );
    }
    Ok(())
}

#[test]
fn long_gradients_of_loops_whose_state_is_not_saved_recompute_each_step_a_few_times() -> Result<()> {
    const STEPS: u64 = 1500;
    const LEN: usize = 2048;
    const LIMIT: u64 = 60 * 8 * LEN as u64;
    // Only the rolls are saved for the backward pass.
    let step = |x: Tensor, _| Result::<_>::Ok(0.001 * x.roll(1, 0)?.sin()? + 0.999 * x);
    let slope = |x: &Tensor| latens::grad(x, |x| (0..STEPS).try_fold(x.clone(), step)?.square()?.sum(..));
    let expected = bits(&slope(&noise(&[LEN], DType::F64, 0, &device())?)?)?;
    for device in [AsyncLevel::Checked, AsyncLevel::Deferred].map(dropping) {
        device.set_memory_limit(Some(LIMIT));
        assert!(bits(&slope(&noise(&[LEN], DType::F64, 0, &device)?)?)? == expected);
        device.sync()?;
        let stats = device.stats();
        // Going back to the start at each miss would take at least STEPS² / 120.
        assert!(stats.recomputes <= 8 * STEPS && stats.peak_bytes <= LIMIT && stats.bytes_in_use == 0, "{stats:?}");
    }
    Ok(())
}

#[test]
fn layers_under_a_limit_give_the_free_runs_bits() -> Result<()> {
    let run = |device: &Device| {
        let (x, w) = (noise(&[512, 64], DType::F32, 0, device)?, noise(&[64, 64], DType::F32, 1, device)? / 5);
        let g = chain::forward_and_back(&x, &w, 64)?;
        g.to_vec::<f32>().map(|g| (g, device.stats()))
    };
    let (expected, free) = run(&device())?;
    for (device, percent) in
        [(dropping(AsyncLevel::Deferred), 30), (dropping(AsyncLevel::Sync), 30), (dropping(AsyncLevel::Deferred), 10)]
    {
        device.set_memory_limit(Some(free.peak_bytes * percent / 100));
        let (result, stats) = run(&device)?;
        assert!(result == expected && stats.evictions > 0 && stats.peak_bytes <= free.peak_bytes * percent / 100);
        assert!(percent < 30 || stats.recomputes <= 64, "{stats:?}");
    }
    Ok(())
}

#[test]
fn eviction_spares_what_the_queue_needs_next() -> Result<()> {
    let device = dropping(AsyncLevel::Deferred);
    device.set_memory_limit(Some(4 * 4096 + 100));
    let x = noise(&[1024], DType::F32, 0, &device)?;
    let written = |k: i32| Some(&x + k).inspect(|y| y.wait().unwrap()).unwrap();
    let (stalest, _fresher, _freshest) = (written(1), written(2), written(3));
    let paused = pause(&device);
    let _newcomer = &x + 4;
    device.flush();
    let next = stalest.sum(..)?;
    device.flush();
    drop(paused);
    next.wait()?;
    assert_eq!((device.stats().evictions, device.stats().recomputes), (1, 0));
    Ok(())
}

#[test]
fn past_the_limit_only_the_op_at_hand_fails() -> Result<()> {
    for device in LEVELS.map(at_level) {
        device.set_memory_limit(Some(64 << 20));
        let hold = |mib: usize| Tensor::ones([mib * MIB], DType::U8, &device)?.wait();
        hold(40)?;
        hold(50)?;
        let error =
            fails(hold(100), ErrorKind::OutOfMemory, &["104857600 bytes asked for", " 0 in use", "67108864 allowed"]);
        assert_eq!(error.as_async().is_none(), device.async_level() == AsyncLevel::Sync);
        line_of(&error);
        hold(1)?;
        assert_eq!(device.stats().peak_bytes, 50 << 20);
        device.sync()?;
    }
    Ok(())
}

#[test]
fn a_result_that_does_not_fit_takes_nothing_that_was_fused_with_it() -> Result<()> {
    let device = device();
    device.set_memory_limit(Some(6000));
    let x = Tensor::new(vec![1_u8; 1000], &device)?;
    let shared = &x + 1;
    let (too_large, small) = (shared.cast(DType::F64)?, shared.sum(..)?);
    let (dependent, upload) = (too_large.sum(..)?, Tensor::new(vec![0_u8; 7000], &device)?);
    let of_upload = upload.sum(..)? + &small;
    assert_eq!((small.item::<i64>()?, shared.to_vec::<u8>()?), (2000, vec![2; 1000]));
    fails(too_large.wait(), ErrorKind::OutOfMemory, &["cast", "8000"]);
    fails(dependent.wait(), ErrorKind::OutOfMemory, &["cast", "8000"]);
    fails(of_upload.wait(), ErrorKind::OutOfMemory, &["new", "7000"]);
    Ok(())
}

#[test]
fn a_fused_kernel_is_split_when_its_inputs_do_not_fit_at_once() -> Result<()> {
    let device = device();
    device.set_memory_limit(Some(3 * 4000));
    let parts = (0..20).map(|k| Tensor::new(vec![k; 1000], &device).unwrap());
    assert_eq!(parts.reduce(|sum, part| sum + part).unwrap().to_vec::<i32>()?, [190; 1000]);
    Ok(())
}

#[test]
fn a_tensor_that_cannot_be_recomputed_now_is_not_lost() -> Result<()> {
    let device = dropping(AsyncLevel::Deferred);
    let z = Tensor::arange(0..1000, DType::I32, &device)?;
    z.wait()?;
    device.set_memory_limit(Some(100));
    device.sync()?;
    assert_eq!(device.stats().bytes_in_use, 0);
    fails(z.wait(), ErrorKind::OutOfMemory, &["4000"]);
    device.set_memory_limit(None);
    assert!(z.to_vec::<i32>()?.into_iter().eq(0..1000));
    Ok(())
}

#[test]
fn a_size_that_can_never_fit_is_an_error() -> Result<()> {
    for device in [device(), dropping(AsyncLevel::Sync)] {
        let huge = || Tensor::ones([1 << 20, 1 << 20], DType::F64, &device)?.wait();
        fails(huge(), ErrorKind::OutOfMemory, &["8796093022208"]);
        fails(Tensor::new(1.0, &device)?.broadcast_to([1 << 40])?.to_vec::<f64>(), ErrorKind::OutOfMemory, &[]);
        assert_eq!(Tensor::ones([100], DType::F32, &device)?.sum(..)?.item::<f32>()?, 100.);
    }
    Ok(())
}

#[test]
fn long_runs_of_uploads_with_drop_enabled_keep_memory_flat() -> Result<()> {
    if !is_child() {
        rerun("memory::long_runs_of_uploads_with_drop_enabled_keep_memory_flat", 1, &[]);
        return Ok(());
    }
    const LEN: usize = 1 << 14;
    for drops_by_hand in [false, true] {
        let device = dropping(AsyncLevel::Deferred);
        let (mut weights, mut early) = (Tensor::zeros([LEN], DType::F32, &device)?, None);
        for step in 0..20_000 {
            weights += Tensor::new(vec![1_f32; LEN], &device)? * 0.5;
            if drops_by_hand {
                weights.drop_storage()?;
            }
            if step % 10 == 0 {
                device.sync()?;
            }
            early = if step == 5000 { resident_bytes() } else { early };
        }
        assert!(device.stats().peak_bytes <= 16 * 4 * LEN as u64, "{:?}", device.stats());
        assert!(resident_bytes() <= early.map(|bytes| bytes + 4 * MIB), "{early:?} grew to {:?}", resident_bytes());
        assert_eq!(weights.to_vec::<f32>()?, [10_000.; LEN]);
    }
    Ok(())
}

#[test]
fn an_unwritten_result_does_not_keep_larger_dead_inputs_alive() -> Result<()> {
    let device = device();
    let (a, b) = (noise(&[MIB], DType::F32, 0, &device)?, noise(&[MIB], DType::F32, 1, &device)?);
    let expected: Vec<_> = a.to_vec::<f32>()?.iter().zip(b.to_vec::<f32>()?).map(|(a, b)| a + b).collect();
    let sum = &a + &b;
    sum.max(..)?.wait()?;
    assert!(!sum.is_resident());
    drop((a, b));
    device.sync()?;
    assert_eq!((device.stats().bytes_in_use, sum.to_vec::<f32>()?), (4 * MIB as u64, expected));
    Ok(())
}

#[test]
fn an_unwritten_tensor_keeps_its_source_for_as_long_as_it_is_wanted() -> Result<()> {
    let device = dropping(AsyncLevel::Deferred);
    let x = Tensor::ones([512, 512], DType::BF16, &device)?;
    x.wait()?;
    // The widened product is not written, since the narrow one is half its size.
    let wide = x.matmul(&x)?.cast(DType::F32)?;
    assert_eq!(wide.sum(..)?.item::<f64>()?, 512_f64.powi(3));
    device.sync()?;
    assert!(!wide.is_resident());
    assert_eq!(launches(&device, || wide.max(1))?, 1, "the product must not run again");
    drop(wide);
    eventually(|| device.stats().bytes_in_use == MIB as u64 / 2);
    Ok(())
}

/// It takes the whole card, so it runs only when it is asked for by name.
#[test]
#[ignore = "fills the GPU"]
fn blocks_in_a_cache_make_room_for_new_code_and_for_other_devices() -> Result<()> {
    let device = device();
    assert!(device.is_cuda());
    let fill = |device: &Device| {
        let mut blocks = Vec::new();
        for len in [1 << 28, 1 << 24, 1 << 19] {
            let block = |at| Tensor::full([len], at, DType::F32, device).and_then(|x| x.wait().map(|()| x)).ok();
            blocks.extend((0..).map_while(block));
        }
        blocks.truncate(3);
        blocks
    };
    let kept = fill(&device);
    let square = kept[2].slice(latens::s![..1 << 20])?.reshape([1024, 1024])?;
    assert_eq!(square.matmul(&square)?.cumsum(0)?.max(..)?.item::<f64>()?, 4.0 * 1024.0 * 1024.0);
    assert_eq!((Tensor::eye(64, DType::F64, &device)? * 4).svd()?.s.to_vec::<f64>()?, [4.0; 64]);
    drop(fill(&device));
    let other = device.isolated()?;
    assert_eq!(Tensor::ones([1 << 30], DType::F32, &other)?.cumsum(0)?.min(..)?.item::<f64>()?, 1.0);
    Ok(())
}

#[test]
fn sync_waits_for_the_ops_that_a_shape_held_back() -> Result<()> {
    let device = device();
    let x = noise(&[1 << 20], DType::F32, 0, &device)?;
    let picked = x.masked_select(&x.gt(0)?)?.exp()?;
    drop(x);
    device.sync()?;
    assert!(picked.is_resident());
    assert_eq!(device.stats().bytes_in_use, 4 * picked.size()? as u64);
    Ok(())
}

#[test]
fn a_kernel_is_split_before_a_tensor_with_a_long_history_is_evicted() -> Result<()> {
    const LEN: usize = 1 << 16;
    let device = device();
    device.set_drop_enabled(true);
    let x = Tensor::from_vec(vec![0.5_f32; LEN], [LEN], &device)?;
    let state = (0..600).try_fold(x.clone(), |state, _| state.cumsum(0)?.sin())?;
    state.wait()?;
    // One kernel would write four results at once, and there is room for three.
    device.set_memory_limit(Some((5 * 4 * LEN + LEN) as u64));
    let common = (0..40).try_fold(x.clone(), |common, _| common.sin())?;
    let results = [1, 2, 3, 4].map(|factor| &common * factor);
    drop(common);
    let sums = results.iter().map(|result| result.cumsum(0)?.slice(s![-1])).collect::<Result<Vec<_>>>()?;
    let expected = 10.0 * LEN as f64 * (0..40).fold(0.5_f64, |common, _| common.sin());
    assert!((sums.iter().sum::<Tensor>().item::<f64>()? / expected - 1.0).abs() < 1e-4);
    assert!(state.is_resident());
    Ok(())
}
