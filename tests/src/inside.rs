//! Seeing inside: `explain`, the trace, logs and the survey.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use latens::testing::pause;
use latens::{DType, Device, ErrorKind, Keep, Result, Tensor, s};
use serde_json::Value;

use crate::fusion::launches;
use crate::support::*;

#[test]
fn explain_names_what_fuses_and_runs_nothing() -> Result<()> {
    let device = device();
    let x = noise(&[64, 64], DType::F32, 0, &device)?;
    let (paused, line) = (pause(&device), line!());
    let grown = (x.matmul(&x)? * 2).exp()?;
    let y = &grown / grown.sum(Keep(-1))?;
    let _unrelated = x.tanh()?;
    let plan = y.explain()?;
    let (text, long, graph) = (plan.to_string(), format!("{plan:#}"), plan.graphviz());
    let (product, rest) = text.split_once("\n2. fused reduction").expect(&text);
    assert!(product.contains(&format!("matmul at tests/src/inside.rs:{}", line + 1)), "{text}");
    assert!(["mul at", "exp at", "sum at", "div at", "on stream 0"].iter().all(|word| rest.contains(word)), "{text}");
    assert!(plan.launches() == 2 && !text.contains("tanh") && !text.contains("  | "), "{text}");
    assert!(long.contains(if device.is_cuda() { "__global__" } else { "fold Sum" }) && long.contains("exp("), "{long}");
    assert!(graph.starts_with("digraph {") && graph.contains("k0 -> t") && graph.contains(" -> k1;"), "{graph}");
    drop(paused);
    assert_eq!(device.stats().kernels_launched, 0);
    y.wait()?;
    assert!(y.explain()?.to_string().ends_with("it is computed"));
    Ok(())
}

#[test]
fn explain_foretells_the_launches_of_a_recompute_and_of_branches() -> Result<()> {
    let device = device();
    device.set_drop_enabled(true);
    let w = noise(&[256, 256], DType::F32, 0, &device)?;
    let y = w.matmul(&w)?.tanh()?.matmul(&w)?;
    y.wait().and_then(|()| y.drop_storage())?;
    assert_eq!((y.explain()?.launches(), launches(&device, || Ok(y.clone()))?), (3, 3));

    let w = noise(&[64, 64], DType::F32, 0, &device)?;
    // Right after a read, an idle GPU is handed a loop in pieces, which leaves no branches side by side.
    device.flush();
    let chain = |start: f64| (0..10).try_fold(&w + start, |y, _| y.matmul(&w)?.tanh());
    let total = chain(1.0)? + chain(2.0)?;
    assert_eq!(total.explain()?.to_string().contains("on stream 1"), device.is_cuda());
    Ok(())
}

#[test]
fn explain_shows_each_copy_and_its_bytes_and_why_a_kernel_ends() -> Result<()> {
    let device = device();
    let x = noise(&[100, 64], DType::F32, 0, &device)?;
    device.sync()?;
    let line = line!() + 1;
    let y = x.slice_set(s![0], 1)?.exp()?.cumsum(1)?;
    let plan = y.explain()?;
    let text = plan.to_string();
    assert!(text.contains("1. copy of a tensor that cannot be updated in place, on stream 0, 51200 bytes"), "{text}");
    assert!(text.contains("2. fused map of 1 by 64, on stream 0, 256 bytes"), "{text}");
    assert!(text.contains(&format!("ends because cumsum at tests/src/inside.rs:{line}:")), "{text}");
    let before = device.stats();
    y.wait()?;
    assert_eq!(device.stats().kernels_launched - before.kernels_launched, plan.launches() as u64);
    assert_eq!(device.stats().bytes_moved - before.bytes_moved, plan.bytes_moved() as u64);
    Ok(())
}

#[test]
fn explain_shows_the_launches_that_a_cut_has_handed_over() -> Result<()> {
    let device = device();
    let n = if device.is_cuda() { 2048 } else { 900 };
    let w = noise(&[n, n], DType::F32, 0, &device)?;
    device.sync()?;
    let product = w.matmul(&w)?;
    assert!(product.explain()?.to_string().contains("1 launch, of which the worker already has 1"));
    assert_eq!(product.relu()?.explain()?.launches(), 2);
    assert_eq!(w.relu()?.explain()?.launches(), 1);

    let mut rows = noise(&[3000, 32], DType::F32, 0, &device)?;
    device.sync()?;
    let before = device.stats();
    for row in 1..3000 {
        rows = rows.slice_set(s![row], rows.slice(s![row - 1])? * 0.5)?;
    }
    let plan = rows.explain()?;
    rows.wait()?;
    assert_eq!(device.stats().kernels_launched - before.kernels_launched, plan.launches() as u64);
    assert_eq!(device.stats().bytes_moved - before.bytes_moved, plan.bytes_moved() as u64);
    Ok(())
}

#[test]
fn explain_gives_an_operators_error_and_waits_for_no_shape() -> Result<()> {
    let device = device();
    let (x, _paused) = (noise(&[30], DType::F32, 0, &device)?, pause(&device));
    fails((&x + noise(&[31], DType::F32, 0, &device)?).explain(), ErrorKind::Shape, &["[30]", "[31]"]);
    assert!(x.masked_select(&x.gt(0)?)?.explain()?.to_string().contains("unknown shape"));
    Ok(())
}

/// Its loop is replayed, and its chain is too long for the limit.
fn traced_program() -> Result<()> {
    let device = device();
    let w = noise(&[64, 64], DType::F32, 0, &device)?;
    for _ in 0..5 {
        (w.matmul(&w)?.tanh()?.matmul(&w)? + (&w + 1).matmul(&w)?).sum(..)?.item::<f32>()?;
    }
    device.set_drop_enabled(true);
    device.set_memory_limit(Some(6 * 64 * 64 * 4));
    let chain = std::iter::successors(Some(w.clone()), |y| y.matmul(&w).ok()).take(12).collect::<Vec<_>>();
    chain.iter().rev().try_for_each(Tensor::wait)
}

#[test]
fn the_trace_has_a_track_for_each_thread_and_stream_and_names_the_users_lines() -> Result<()> {
    if is_child() {
        let thread = std::thread::Builder::new().name("a \"name\"\\\n</script>".into());
        return thread.spawn(traced_program)?.join().unwrap();
    }
    let folder = tempfile::tempdir()?;
    let name = "inside::the_trace_has_a_track_for_each_thread_and_stream_and_names_the_users_lines";
    rerun(name, 1, &[("LATENS_TRACE", &folder.path().join("trace-%p.json").to_string_lossy())]);
    let path = std::fs::read_dir(folder.path())?.next().unwrap()?.path();
    assert!(!path.to_string_lossy().contains("%p"));
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path)?).unwrap();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let names = events.iter().filter(|event| event["name"] == "thread_name");
    let tracks: HashMap<_, _> = names.map(|event| (event["tid"].to_string(), text(&event["args"]["name"]))).collect();
    let count = |category: &str, track: &str, name: &str| {
        let spans = events.iter().filter(|event| event["cat"] == category && event["dur"].as_f64().unwrap() >= 0.0);
        spans
            .filter(|event| tracks[&event["tid"].to_string()].contains(track) && text(&event["name"]).contains(name))
            .count()
    };
    assert_eq!(count("wait", "caller a \"name\"\\\n</script>", "item at tests/src/inside.rs"), 5);
    assert_eq!(count("kernel", "stream", "tanh at inside.rs:"), 5);
    assert_eq!(count("kernel", "stream", "matmul at inside.rs:"), 15 + 11);
    for (category, track) in [
        ("record", "caller"),
        ("compile", "worker"),
        ("evict", "worker"),
        ("upload", "worker"),
        ("recompute", "stream"),
    ] {
        assert!(count(category, track, "") > 0, "no {category} on a {track}: {tracks:?}");
    }
    Ok(())
}

#[test]
fn a_trace_that_cannot_be_written_is_an_error() {
    if is_child() {
        fails(Device::auto(), ErrorKind::Io, &["LATENS_TRACE", "absent/trace.json"]);
    } else {
        rerun("inside::a_trace_that_cannot_be_written_is_an_error", 1, &[("LATENS_TRACE", "absent/trace.json")]);
    }
}

#[test]
fn logs_go_through_tracing() -> Result<()> {
    #[derive(Clone, Default)]
    struct Log(Arc<Mutex<Vec<u8>>>);
    impl std::io::Write for Log {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    if !is_child() {
        rerun("inside::logs_go_through_tracing", 1, &[]);
        return Ok(());
    }
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_writer(move || writer.clone()).init();
    traced_program()?;
    assert!(latens::testing::simulate_error(&device())?.wait().is_err());
    let text = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    assert!(
        ["opened", "planned", "evicted", "inside.rs", "has failed"].iter().all(|word| text.contains(word)),
        "{text}"
    );
    Ok(())
}

#[test]
fn the_survey_finds_the_device_in_use_and_has_a_remedy_for_what_is_missing() {
    let findings = latens::survey();
    assert!(findings.iter().any(|finding| finding.name == device().to_string() && finding.outcome.is_ok()));
    for name in ["driver", "NVRTC", "cuBLAS", "cuSOLVER", "NCCL", "MPI"] {
        let finding = findings.iter().find(|finding| finding.name == name).expect(name);
        assert!(
            finding.outcome.as_ref().err().is_none_or(|error| error.to_string().contains("Install")),
            "{finding:?}"
        );
    }
}
