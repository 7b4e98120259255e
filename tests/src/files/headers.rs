//! Random headers: sound ones in any spelling, and junk made of each format's own tokens.

use latens::ErrorKind;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::Format::{Npy, Safetensors};
use super::*;
use crate::support::{device, for_all};

/// Each element's row-major position, in `width` bytes.
fn positions(shape: &[usize], width: usize, is_big_endian: bool) -> Vec<u8> {
    let encode = |at: u64| {
        if is_big_endian { at.to_be_bytes()[8 - width..].to_vec() } else { at.to_le_bytes()[..width].to_vec() }
    };
    (0..shape.iter().product::<usize>() as u64).flat_map(encode).collect()
}

fn holds_positions(x: &Tensor, shape: &[usize]) -> Result<bool> {
    Ok(x.shape()? == shape && bits(x)?.into_iter().eq(0..x.size()? as u64))
}

/// Swaps some of the pieces of a sound header for up to three tokens each.
fn survives(format: Format, pieces: &'static [&'static str], tokens: &'static [&'static str]) -> Result<()> {
    let device = Device::cpu()?.isolated()?;
    let file = |header: &str| if format == Npy { npy_with(header, &[0; 4]) } else { safetensors_with(header, &[0; 4]) };
    assert_eq!(format.parse(&file(&pieces.concat()), &device)?["x"].to_vec::<u8>()?, [0; 4]);
    let token =
        (select(tokens), select(vec![1, 1, 1, 1, 1, 1, 2, 40, 1000])).prop_map(|(token, times)| token.repeat(times));
    for_all(1500, vec((0..pieces.len(), vec(token, 0..4)), 1..3), |swaps| {
        let mut header = Vec::from_iter(pieces.iter().map(ToString::to_string));
        swaps.into_iter().for_each(|(at, tokens)| header[at] = tokens.concat());
        match format.parse(&file(&header.concat()), &device) {
            Ok(tensors) => prop_assert!(tensors.values().map(Tensor::size).sum::<Result<usize>>()? <= 4),
            Err(error) => {
                prop_assert!(matches!(error.kind(), ErrorKind::Io | ErrorKind::DType), "{}", error);
                prop_assert!(error.to_string().contains("input.bin") && error.to_string().len() < 2000, "{}", error);
            }
        }
        Ok(())
    });
    Ok(())
}

#[test]
fn an_npy_header_loads_in_any_spelling() {
    let device = device();
    let code = (select(vec!['<', '>']), select(vec!['i', 'u']), select(vec![1, 2, 4, 8]));
    let spelling =
        (Just([0, 1, 2]).prop_shuffle(), select(vec!["'", "\""]), select(vec!["", " "]), select(vec!["", ","]));
    for_all(
        200,
        (vec(0..4_usize, 0..4), code, spelling),
        |(shape, (endian, kind, width), (order, quote, space, comma))| {
            let lens: String = shape.iter().map(|len| format!("{len},{space}")).collect();
            let entries = [
                format!("'descr':'{endian}{kind}{width}'"),
                "'fortran_order':False".into(),
                format!("'shape':({lens})"),
            ];
            let entries = order.map(|at| entries[at].replace('\'', quote).replace(':', &format!("{space}:{space}")));
            let file = npy_with(&format!("{{{}{comma}}}", entries.join(",")), &positions(&shape, width, endian == '>'));
            prop_assert!(holds_positions(&Npy.parse(&file, &device)?["x"], &shape)?);
            Ok(())
        },
    );
}

#[test]
fn a_safetensors_header_loads_in_any_order() {
    let device = device();
    let tensor = (vec(0..4_usize, 0..4), select(vec!['I', 'U']), select(vec![1, 2, 4, 8]), any::<bool>());
    for_all(200, vec(tensor, 0..4), |tensors| {
        let (mut entries, mut data) = (vec![r#""__metadata__": {"a": "b"}"#.to_string()], Vec::new());
        for (name, (shape, kind, width, is_listed_first)) in tensors.iter().enumerate() {
            let start = data.len();
            data.extend(positions(shape, *width, false));
            let (dtype, offsets) = (format!("{kind}{}", 8 * width), [start, data.len()]);
            let entry = format!(r#""{name}": {{"shape": {shape:?}, "data_offsets": {offsets:?}, "dtype": "{dtype}"}}"#);
            entries.insert(if *is_listed_first { 0 } else { entries.len() }, entry);
        }
        let loaded = Safetensors.parse(&safetensors_with(&format!("{{{}}}", entries.join(",")), &data), &device)?;
        prop_assert_eq!(loaded.len(), tensors.len());
        for (x, (shape, ..)) in loaded.values().zip(&tensors) {
            prop_assert!(holds_positions(x, shape)?);
        }
        Ok(())
    });
}

#[test]
fn junk_in_an_npy_header_is_an_error() -> Result<()> {
    #[rustfmt::skip]
    let (pieces, tokens) = (
        &[
            "{", "'descr':", "'", "|u1", "'", ",", "'fortran_order':", "False", ",",
            "'shape':", "(", "2", ",", "2", ")", "}",
        ],
        &[
            "{", "}", "(", ")", "[", "]", ",", ":", "'", "\"", " ", "b'", "-", "+", "0", "1,", "1+", "4294967296",
            "1e999", "1j", "0x", "1_", "L", ".", "None", "True", "\\", "\\777", "\\x", "\\N{", "\\U00110000",
            "\\ud800", "é", "\0", ">f4", "'shape':",
        ],
    );
    survives(Npy, pieces, tokens)
}

#[test]
fn junk_in_a_safetensors_header_is_an_error() -> Result<()> {
    #[rustfmt::skip]
    let (pieces, tokens) = (
        &[
            "{", "\"", "x", "\":", "{", "\"dtype\":\"", "U8", "\",", "\"shape\":[", "2", ",", "2", "],",
            "\"data_offsets\":[", "0", ",", "4", "]", "}", "}",
        ],
        &[
            "{", "}", "[", "]", ",", ":", "\"", " ", "-", "0", "1", "4", "1,", "0,", "4294967296",
            "18446744073709551615", "1e999", ".5", "null", "\\", "\\ud800", "é", "\0", "`", "F4", "F6_E2M3", "BOOL",
            "F32", "__metadata__",
        ],
    );
    survives(Safetensors, pieces, tokens)
}
