//! Random sizes, levels, device names and time-outs. `files/headers.rs` has the headers of files.

use latens::shard::Mesh;
use latens::{AsyncLevel, Device, Error, ErrorKind, Result, parse_size};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{for_all, is_child, rerun};

/// Text of these pieces, with any other character now and then.
fn text(pieces: &'static [&'static str]) -> impl Strategy<Value = String> {
    let piece = prop_oneof![9 => select(pieces).prop_map(String::from), 1 => any::<char>().prop_map(String::from)];
    vec(piece, 0..4).prop_map(|pieces| pieces.concat())
}

fn quotes(error: &Error, text: &str) -> bool {
    error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(&format!("{text:?}"))
}

/// Runs the test `name` in a process of its own, and returns whether this is that process.
fn alone(name: &str) -> bool {
    if !is_child() {
        rerun(&format!("hostile::parsers::{name}"), 1, &[("LATENS_DEVICE", "cpu"), ("LATENS_MESH_TIMEOUT", "1")]);
    }
    is_child()
}

fn replace_variable(name: &str, value: &str) {
    assert!(is_child() && std::env::var_os(name).is_some());
    // SAFETY: this process runs one test, and no other thread reads the variable. It exists, so the table stays put.
    unsafe { std::env::set_var(name, value) };
}

#[test]
fn a_size_is_its_number_times_its_unit() {
    let units = select(vec![
        ("kB", 1_000_u128),
        ("MB", 1_000_000),
        ("gb", 1_000_000_000),
        ("TB", 1_000_000_000_000),
        ("k", 1 << 10),
        ("Mi", 1 << 20),
        ("GiB", 1 << 30),
        ("T", 1 << 40),
    ]);
    let whole = (any::<u64>(), 0..64).prop_map(|(bits, shift)| bits >> shift);
    for_all(2000, (whole, 0..1000_u128, units, select(vec!["", " "])), |(whole, thousandths, (unit, scale), space)| {
        prop_assert_eq!(parse_size(&format!("{space}{whole}{space}"))?, whole);
        let bytes = u128::from(whole) * scale + thousandths * scale / 1000;
        prop_assert_eq!(parse_size(&format!("{whole}.{thousandths:03}{space}{unit}")).ok(), bytes.try_into().ok());
        Ok(())
    });
}

#[test]
fn junk_is_no_size() {
    let pieces =
        &["1", "0", "99999999999999999999", ".", ".00000000000000000000", "k", "iB", "b", " ", "-", "+", "e", "é"];
    for_all(5000, (text(pieces), text(pieces)), |(start, end)| {
        let text = start + &end;
        match parse_size(&text) {
            Ok(_) => {
                let number = text.trim().trim_end_matches(|c| "kmgtibKMGTIB".contains(c)).trim_end();
                prop_assert!(number.parse::<f64>().is_ok() && !number.contains(['-', '+', 'e', 'E']));
            }
            Err(error) => prop_assert!(quotes(&error, &text)),
        }
        Ok(())
    });
}

#[test]
fn a_level_is_a_number_or_a_name() {
    let names = [["0", "sync"], ["1", "checked"], ["2", "deferred"]];
    for_all(2000, text(&["0", "1", "2", "3", "Sync", "CHECKED", "deferred", " ", "\n", "-", "+"]), |text| {
        let expected = names.iter().position(|names| names.iter().any(|name| name.eq_ignore_ascii_case(text.trim())));
        match text.parse::<AsyncLevel>() {
            Ok(level) => prop_assert_eq!(Some(level as usize), expected),
            Err(error) => prop_assert!(expected.is_none() && quotes(&error, &text)),
        }
        Ok(())
    });
}

#[test]
fn a_device_is_cpu_or_cuda_with_a_number() {
    if !alone("a_device_is_cpu_or_cuda_with_a_number") {
        return;
    }
    let pieces =
        &["cpu", "CPU", "cuda", "Cuda:", "cuda:", ":", "0", "77", "4294967296", "99999999999999999999", "-", " "];
    for_all(
        2000,
        text(pieces).prop_filter("it is a variable", |text| !text.is_empty() && !text.contains('\0')),
        |text| {
            replace_variable("LATENS_DEVICE", &text);
            let name = text.trim().to_lowercase();
            let number = if name == "cuda" { Some(0) } else { name.strip_prefix("cuda:").and_then(|n| n.parse().ok()) };
            match (Device::auto(), number) {
                (Ok(device), None) => prop_assert!(name == "cpu" && !device.is_cuda()),
                (Ok(device), Some(number)) => prop_assert!(number < Device::cuda_count() && device.is_cuda()),
                (Err(error), None) => prop_assert!(name != "cpu" && quotes(&error, &text)),
                (Err(error), Some(_)) => prop_assert_eq!(error.kind(), ErrorKind::Device),
            }
            Ok(())
        },
    );
}

#[test]
fn junk_is_no_timeout() -> Result<()> {
    if !alone("junk_is_no_timeout") {
        return Ok(());
    }
    let is_junk = |text: &String| !text.trim().parse().is_ok_and(|seconds: f64| seconds > 0.0 && seconds < 2e19);
    let junk = text(&["0", "1", "-", ".", "e300", "inf", "NaN", "s", " "]).prop_filter("it is junk", is_junk);
    let device = Device::cpu()?;
    for_all(1000, junk.prop_filter("it is a variable", |text| !text.is_empty() && !text.contains('\0')), |text| {
        replace_variable("LATENS_MESH_TIMEOUT", &text);
        prop_assert!(Mesh::join(&device, [1]).is_err_and(|error| quotes(&error, &text)));
        Ok(())
    });
    Ok(())
}
