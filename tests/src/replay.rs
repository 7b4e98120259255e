//! Plans that run on several streams or as graphs, and reads and uploads that overtake other work.

use std::task::{Context, Waker};

use latens::random::{Distribution::Uniform, Rng};
use latens::{AsyncLevel, DType, Device, ErrorKind, Result, Tensor, s};

use crate::support::*;

/// Runs `program` at level 0 and at level 2, and checks that a GPU has replayed `least` plans.
fn agrees_with_level_0(least: u64, program: impl Fn(&Device) -> Result<Vec<Tensor>>) -> Result<()> {
    let run = |device: &Device| program(device)?.iter().map(bits).collect::<Result<Vec<_>>>();
    let expected = run(&at_level(AsyncLevel::Sync))?;
    for drop_enabled in [false, true] {
        let device = device();
        device.set_drop_enabled(drop_enabled);
        assert!(run(&device)? == expected);
        let stats = device.stats();
        assert!(if device.is_cuda() { stats.graph_replays >= least } else { stats.graph_replays == 0 }, "{stats:?}");
        assert_eq!(stats.bytes_in_use, 0);
    }
    Ok(())
}

#[test]
fn scalars_counters_offsets_and_addresses_are_patched() -> Result<()> {
    agrees_with_level_0(25, |device| {
        let (w, table) = (noise(&[48, 48], DType::F32, 0, device)?, noise(&[30, 48], DType::F32, 1, device)?);
        let (mut x, mut rng, mut kept) = (noise(&[16, 48], DType::F32, 2, device)?, Rng::new(0), Vec::new());
        for step in 0..30 {
            let jitter = rng.sample_like(Uniform { low: 0.0, high: 0.1 }, &x)?;
            let hidden = (x.matmul(&w)? * (1.0 + f64::from(step) / 8.0) + table.slice(s![step])? + jitter).tanh()?;
            // Each product with a kept operand has an address that no earlier one had.
            x = (hidden.matmul(&w)?.cumsum(1)? / 9).tanh()?;
            drop(hidden);
            device.flush();
            kept.push(x.clone());
        }
        Ok(kept)
    })
}

#[test]
fn independent_chains_meet_and_part_in_a_loop() -> Result<()> {
    agrees_with_level_0(8, |device| {
        let mut ys =
            (0..11).map(|seed| Ok(noise(&[96, 96], DType::F32, seed, device)? / 4)).collect::<Result<Vec<_>>>()?;
        let mut totals = Vec::new();
        for _ in 0..12 {
            let chain = |y: &Tensor| (0..4).try_fold(y.clone(), |x, _| x.matmul(y)?.sin());
            ys = ys.iter().map(chain).collect::<Result<_>>()?;
            let mean = Tensor::stack(&ys, 0)?.mean(0)?;
            ys = ys.iter().map(|y| (y - &mean) / y.std(..).unwrap() / 7).collect();
            totals.push(mean.sum(..)?);
            drop(mean);
            totals[totals.len() - 1].item::<f32>()?;
        }
        Ok([ys, totals].concat())
    })
}

#[test]
fn a_replayed_put_is_in_place_only_when_nobody_sees_its_base() -> Result<()> {
    agrees_with_level_0(10, |device| {
        let (mut cache, mut kept) = (noise(&[24, 64], DType::F32, 0, device)?, Vec::new());
        for row in 1..24 {
            kept.extend((row % 5 == 0).then(|| cache.clone()));
            cache = cache.slice_set(s![row], cache.sum(0)?.sin()?)?.slice_set(s![row - 1, ..4], row)?;
            device.flush();
        }
        Ok([kept, vec![cache]].concat())
    })
}

#[test]
fn a_failure_in_a_replayed_loop_belongs_to_its_own_round_and_line() -> Result<()> {
    let device = device();
    let table = noise(&[10, 20], DType::F32, 0, &device)?;
    let round = |index: i64, is_elsewhere: bool| {
        let index = Tensor::from_vec(vec![index; 9], [9], &device)?;
        let (rows, line) = match is_elsewhere {
            false => (table.take(&index, 0)?, line!()),
            true => (table.take(&index, 0)?, line!()),
        };
        let sums = rows.cumsum(0)?.sum(..)?;
        Ok::<_, latens::Error>((sums.item::<f64>(), line))
    };
    let expected = round(3, false)?.0?;
    for at in 0..12 {
        let (outcome, line) = round(10 + at, at % 2 == 1)?;
        assert_eq!(line_of(&fails(outcome, ErrorKind::Index, &[&format!("index {}", 10 + at)])), line);
        assert_eq!(round(3, false)?.0?, expected);
    }
    assert_eq!(device.stats().graph_replays > 15, device.is_cuda());
    Ok(())
}

#[test]
fn a_limit_that_is_set_in_the_middle_of_a_loop_holds() -> Result<()> {
    let device = device();
    let x = noise(&[256, 256], DType::F32, 0, &device)?;
    let step = || x.cumsum(0)?.cumsum(1)?.sum(..)?.item::<f64>();
    let expected = step()?;
    (0..5).try_for_each(|_| step().map(|sum| assert_eq!(sum, expected)))?;
    device.set_memory_limit(Some(300 << 10));
    fails(step(), ErrorKind::OutOfMemory, &["memory limit"]);
    device.set_memory_limit(None);
    (0..12).try_for_each(|_| step().map(|sum| assert_eq!(sum, expected)))
}

#[test]
fn long_more_hot_plans_than_are_kept_stay_right() -> Result<()> {
    let device = device();
    for len in (100..400).flat_map(|len| [len; 4]).chain((100..110).flat_map(|len| [len; 8])) {
        let total = Tensor::ones([len], DType::I64, &device)?.cumsum(0)?.sum(..)?;
        assert_eq!(total.item::<usize>()?, len * (len + 1) / 2);
    }
    Ok(())
}

/// The long work's read was asked for first, so in one stream's order it would be done first.
#[test]
fn long_small_reads_and_uploads_overtake_unrelated_work() -> Result<()> {
    let device = device();
    let (n, products) = if device.is_cuda() { (4096, 150) } else { (256, 10) };
    let (average, old) =
        (Tensor::full([n, n], 1.0 / n as f64, DType::F32, &device)?, noise(&[500], DType::F64, 0, &device)?);
    let (sum, large) = (doubles(&old)?.iter().sum::<f64>(), vec![0.5_f32; 100_000]);
    let overtakes = |round: u8| -> Result<bool> {
        let long = (0..products).try_fold(average.clone(), |y, _| y.matmul(&average))?.max(..)?;
        let mut long = Box::pin(long.to_vec_async::<f32>());
        let mut count = old.sum(..)?;
        for step in 1..=20 {
            count += Tensor::from_vec(vec![f64::from(round); 10], [10], &device)?.sum(..)?;
            assert!((count.item::<f64>()? - sum - f64::from(10 * step * u32::from(round))).abs() < 1e-9);
        }
        assert_eq!(Tensor::new(large.clone(), &device)?.sum(..)?.item::<f32>()?, 50_000.0);
        let early = long.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        let has_overtaken = early.is_pending();
        let result = if let std::task::Poll::Ready(result) = early { result } else { pollster::block_on(long) };
        assert_eq!(result?, [1.0 / n as f32]);
        Ok(has_overtaken)
    };
    // Loading a new kernel may wait for the GPU, so the first round need not overtake.
    let overtaken = (0..4).map(overtakes).collect::<Result<Vec<_>>>()?;
    assert!(overtaken.contains(&true) || !device.is_cuda());
    Ok(())
}

#[test]
fn long_uploads_never_overwrite_what_running_work_reads() -> Result<()> {
    let device = device();
    let n = if device.is_cuda() { 2048 } else { 128 };
    let average = Tensor::full([n, n], 1.0 / n as f64, DType::F32, &device)?;
    let step = |value: u8| {
        let batch = Tensor::from_vec(vec![f32::from(value); n * n], [n, n], &device)?;
        let smooth = (0..12).try_fold(batch.clone(), |y, _| y.matmul(&average))?;
        (smooth - batch).abs()?.max(..)
    };
    let gaps = (0..24).map(step).collect::<Result<Vec<_>>>()?;
    assert_eq!(doubles(&Tensor::stack(gaps, 0)?)?, [0.0; 24]);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_process_sleeps() -> Result<()> {
    if !is_child() {
        rerun("replay::an_idle_process_sleeps", 1, &[]);
        return Ok(());
    }
    noise(&[200, 200], DType::F32, 0, &Device::auto()?)?.polar()?.residual()?.wait()?;
    // The state of each of our threads, and how often it has been switched out.
    let threads = || {
        let statuses = std::fs::read_dir("/proc/self/task")
            .unwrap()
            .flat_map(|task| std::fs::read_to_string(task.unwrap().path().join("status")));
        let ours = statuses
            .filter(|status| ["Name:\tlatens-c", "Name:\tlatens-solver"].iter().any(|name| status.starts_with(name)));
        let facts = |status: String| {
            status.lines().filter(|line| line.starts_with("State") || line.contains("switches")).collect::<String>()
        };
        ours.map(facts).collect::<Vec<_>>()
    };
    eventually(|| {
        let before = threads();
        std::thread::sleep(std::time::Duration::from_millis(100));
        before.len() >= 2 && before.iter().all(|thread| thread.contains("sleeping")) && threads() == before
    });
    Ok(())
}
