//! The safetensors format: a length, a JSON header of that length, and then the data.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use latens_ir::number::bits_of;
use latens_ir::{ensure, err};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::decode::{Encoding, Endian, Stored};
use super::format::Format;
use super::sink::{save, write_elements};
use super::source::{Source, expect_bytes, expect_data, load, read_all};
use super::{about_tensor, by_name};
use crate::record::call;
use crate::{DType, Device, Error, Result, Tensor};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: usize = size_of::<u64>();
const RESERVED_NAME: &str = "__metadata__";

const DTYPES: [(Dtype, Stored); 13] = [
    (Dtype::BOOL, Stored::Native(DType::Bool)),
    (Dtype::U8, Stored::Native(DType::U8)),
    (Dtype::I32, Stored::Native(DType::I32)),
    (Dtype::U32, Stored::Native(DType::U32)),
    (Dtype::I64, Stored::Native(DType::I64)),
    (Dtype::F16, Stored::Native(DType::F16)),
    (Dtype::BF16, Stored::Native(DType::BF16)),
    (Dtype::F32, Stored::Native(DType::F32)),
    (Dtype::F64, Stored::Native(DType::F64)),
    (Dtype::I8, Stored::I8),
    (Dtype::I16, Stored::I16),
    (Dtype::U16, Stored::U16),
    (Dtype::U64, Stored::U64),
];

/// Loads every tensor of a safetensors file, and ignores its metadata. The [module](super) has an
/// example, and says which dtypes convert. Nobody may change the file during the call.
#[track_caller]
pub fn load_safetensors(path: impl AsRef<Path>, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    call("load_safetensors", || load(path.as_ref(), Format::Safetensors, |source| read_tensors(source, device)))
}

/// Computes `tensors` and saves them, atomically. They are a `&BTreeMap<String, Tensor>`, or any other
/// pairs of a name and a tensor. A repeated name is an error, as is the name `__metadata__`.
#[track_caller]
pub fn save_safetensors(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<()> {
    let tensors = by_name(tensors);
    call("save_safetensors", || {
        save(path.as_ref(), |sink| {
            let mut tensors = Vec::from_iter(tensors?);
            // Widest first, so that each is aligned for readers that map the file.
            tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
            let header = header_of(&tensors)?;
            sink.write_all(&(header.len() as u64).to_le_bytes())?;
            sink.write_all(&header)?;
            tensors.iter().try_for_each(|(_, tensor)| write_elements(sink, tensor))
        })
    })
}

fn read_tensors(source: &Source, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    let (header, start) = read_header(source)?;
    // The whole header is checked before any data moves.
    let mut entries = Vec::from_iter(header.tensors());
    entries.sort_by_key(|(_, info)| info.data_offsets);
    let encodings = (entries.iter())
        .map(|(name, info)| encoding_of(info).map_err(|error| about_tensor(name, error)))
        .collect::<Result<Vec<_>>>()?;
    let mut tensors = BTreeMap::new();
    for ((name, info), encoding) in entries.into_iter().zip(encodings) {
        let data = source.bytes(start + info.data_offsets.0 as u64, encoding.size());
        let tensor = data.and_then(|data| encoding.upload(data, device)).map_err(|error| about_tensor(&name, error))?;
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

/// The header, whose tensors fill the rest of the file exactly, and where that starts.
fn read_header(source: &Source) -> Result<(Metadata, u64)> {
    let len = bits_of(&read_all("the header", &source.file, LENGTH_BYTES)?);
    ensure!(len <= MAX_HEADER_BYTES, Io, "a header of {len} bytes is over the limit of {MAX_HEADER_BYTES}");
    expect_bytes("the header", len, source.len.saturating_sub(LENGTH_BYTES as u64))?;
    let text = read_all("the header", &source.file, len as usize)?;
    let header: Metadata = serde_json::from_slice(&text).map_err(|error| {
        // The dtype is the header's only enum.
        let message = error.to_string();
        match message.strip_prefix("unknown variant `").and_then(|rest| rest.split_once('`')) {
            Some((dtype, _)) => unsupported(dtype),
            None => err!(Io, "the header is damaged: {message:.400}"),
        }
    })?;
    let start = LENGTH_BYTES as u64 + len;
    expect_data(header.data_len() as u64, source.len - start).map(|()| (header, start))
}

fn encoding_of(info: &TensorInfo) -> Result<Encoding> {
    let known = DTYPES.iter().find(|(dtype, _)| *dtype == info.dtype);
    let (_, stored) = known.ok_or_else(|| unsupported(&info.dtype.to_string()))?;
    Encoding::new(*stored, Endian::Little, info.shape.clone())
}

fn unsupported(dtype: &str) -> Error {
    err!(DType, "the safetensors dtype {dtype:.200} is not supported; save the tensors as another, such as F32")
}

/// The padded JSON for these tensors, in this order.
fn header_of(tensors: &[(String, Tensor)]) -> Result<Vec<u8>> {
    let (mut entries, mut end) = (Vec::new(), 0);
    for (name, tensor) in tensors {
        ensure!(
            name != RESERVED_NAME,
            InvalidArgument,
            "safetensors reserves the name {RESERVED_NAME}; rename the tensor"
        );
        let known = DTYPES.iter().find(|(_, stored)| *stored == Stored::Native(tensor.dtype()));
        let (dtype, _) = *known.ok_or_else(|| unsupported(&tensor.dtype().to_string()))?;
        let start = end;
        end = usize::checked_add(start, tensor.size()? * tensor.dtype().size())
            .ok_or_else(|| err!(InvalidArgument, "the tensors up to {name:?} are larger than any file"))?;
        entries.push((name.clone(), TensorInfo { dtype, shape: tensor.shape()?.to_vec(), data_offsets: (start, end) }));
    }
    let mut text = serde_json::to_vec(&Metadata::new(None, entries).map_err(Error::other)?).map_err(Error::other)?;
    text.resize(text.len().next_multiple_of(LENGTH_BYTES), b' ');
    let len = text.len() as u64;
    ensure!(
        len <= MAX_HEADER_BYTES,
        InvalidArgument,
        "a header of {len} bytes is over the limit of {MAX_HEADER_BYTES}"
    );
    Ok(text)
}
