//! NumPy's format for one array.

use std::io::{Read, Write};
use std::path::Path;

use latens_ir::{ensure, err};
use latens_runtime::HostBytes;
use ndarray_npy::npy::header::{Header, Layout};

use super::decode::{Encoding, Endian, Stored};
use super::format::{Format, NPY_MAGIC};
use super::sink::{save, write_elements};
use super::source::{expect_data, load, read_all};
use crate::record::call;
use crate::{DType, Device, Error, Result, Tensor};

/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;

const TYPE_CODES: [(&str, Stored); 12] = [
    ("b1", Stored::Native(DType::Bool)),
    ("u1", Stored::Native(DType::U8)),
    ("i4", Stored::Native(DType::I32)),
    ("u4", Stored::Native(DType::U32)),
    ("i8", Stored::Native(DType::I64)),
    ("f2", Stored::Native(DType::F16)),
    ("f4", Stored::Native(DType::F32)),
    ("f8", Stored::Native(DType::F64)),
    ("i1", Stored::I8),
    ("i2", Stored::I16),
    ("u2", Stored::U16),
    ("u8", Stored::U64),
];

/// Loads a file that `np.save` wrote: version 1 to 3, of either byte order, in C or Fortran order.
/// The [module](super) says which dtypes convert. Nobody may change the file during the call.
///
/// ```
/// # use latens::{Device, Tensor};
/// # let folder = tempfile::tempdir()?;
/// # let (path, device) = (folder.path().join("x.npy"), Device::auto()?);
/// latens::io::save_npy(&path, &Tensor::new([[1, 2], [3, 4]], &device)?)?;
/// let x = latens::io::load_npy(&path, &device)?;
/// assert_eq!(x.sum(0)?.cast(latens::DType::I32)?.to_vec::<i32>()?, [4, 6]);
/// # latens::Result::<()>::Ok(())
/// ```
#[track_caller]
pub fn load_npy(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    call("load_npy", || {
        load(path.as_ref(), Format::Npy, |source| {
            let array = Array::read_header(&source.file, source.len)?;
            array.upload(source.bytes(array.start, array.size())?, device)
        })
    })
}

/// Computes `tensor` and saves it for `np.load`, atomically. `path` gets no extension added. NumPy
/// has no `BF16`, so that is an error.
#[track_caller]
pub fn save_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    call("save_npy", || {
        save(path.as_ref(), |sink| {
            sink.write_all(&header_of(tensor)?)?;
            write_elements(sink, tensor)
        })
    })
}

/// What a header says of the data after it.
pub struct Array {
    /// Where the data starts.
    pub start: u64,
    /// In Fortran order, that of the transpose.
    encoding: Encoding,
    order: Layout,
}

impl Array {
    /// Reads up to the data of an npy file, and checks that against the file's `len`.
    pub fn read_header(mut reader: impl Read, len: u64) -> Result<Array> {
        let mut bytes = read_all("the header", &mut reader, NPY_MAGIC.len() + 2)?;
        let width = match bytes.strip_prefix(NPY_MAGIC) {
            Some([1, 0]) => 2,
            Some([2 | 3, 0]) => 4,
            Some([major, minor]) => return Err(err!(Io, "npy version {major}.{minor} is not one of 1.0, 2.0 and 3.0")),
            _ => return Err(err!(Io, "it is not in the npy format")),
        };
        let length = read_all("the header", &mut reader, width)?;
        let text_len = length.iter().rfold(0, |len, &byte| len << 8 | usize::from(byte));
        ensure!(
            text_len <= MAX_HEADER_BYTES,
            Io,
            "a header of {text_len} bytes is over the limit of {MAX_HEADER_BYTES}"
        );
        let mut text = read_all("the header", &mut reader, text_len)?;
        refuse_nesting(&text)?;
        blank_long_suffixes(&mut text);
        bytes.extend(length.into_iter().chain(text));

        let Header { type_descriptor, layout: order, mut shape } =
            Header::from_reader(&mut &bytes[..]).map_err(|error| err!(Io, "the header is damaged: {error}"))?;
        let descriptor = type_descriptor.as_string().ok_or_else(|| unsupported(&type_descriptor.to_string()))?;
        let (stored, endian) = parse_descriptor(descriptor)?;
        if order.is_fortran() {
            shape.reverse();
        }
        let array = Array { start: bytes.len() as u64, encoding: Encoding::new(stored, endian, shape)?, order };
        expect_data(array.size() as u64, len.saturating_sub(array.start)).map(|()| array)
    }

    /// The bytes of data.
    pub fn size(&self) -> usize {
        self.encoding.size()
    }

    pub fn upload(&self, data: HostBytes, device: &Device) -> Result<Tensor> {
        let tensor = self.encoding.upload(data, device)?;
        match self.order {
            Layout::Standard => Ok(tensor),
            Layout::Fortran => tensor.permute((0..tensor.ndim()?).rev().collect::<Vec<_>>()),
        }
    }
}

/// All that comes before the elements of `tensor`.
pub fn header_of(tensor: &Tensor) -> Result<Vec<u8>> {
    let (shape, dtype) = (tensor.shape()?.to_vec(), tensor.dtype());
    let (code, _) = (TYPE_CODES.iter().find(|(_, stored)| *stored == Stored::Native(dtype)))
        .ok_or_else(|| err!(DType, "NumPy has no {dtype}; cast the tensor to f32, or use save_safetensors"))?;
    let endian = if dtype.size() == 1 { '|' } else { '<' };
    let type_descriptor = format!("'{endian}{code}'").parse().map_err(Error::other)?;
    Header { type_descriptor, layout: Layout::Standard, shape }.to_bytes().map_err(Error::other)
}

/// The parser takes exponential time over nested brackets. A plain array has two: the dict's and the shape's.
fn refuse_nesting(text: &[u8]) -> Result<()> {
    if text.iter().filter(|byte| b"{[(".contains(byte)).count() <= 2 {
        return Ok(());
    }
    let text = String::from_utf8_lossy(text);
    let descriptor = text.split_once("'descr':").and_then(|(_, rest)| rest.split_once(", 'fortran_order'"));
    Err(descriptor.map(|(descriptor, _)| descriptor.trim()).filter(|descriptor| descriptor.contains('[')).map_or_else(
        || err!(Io, "the header is damaged: it has too many brackets"),
        |descriptor| unsupported(descriptor.trim_matches('\'')),
    ))
}

/// Python 2 wrote shapes such as `(2L, 3L)`.
fn blank_long_suffixes(text: &mut [u8]) {
    for at in 1..text.len() {
        if text[at] == b'L' && text[at - 1].is_ascii_digit() {
            text[at] = b' ';
        }
    }
}

fn parse_descriptor(descriptor: &str) -> Result<(Stored, Endian)> {
    let endian = if descriptor.starts_with('>') { Endian::Big } else { Endian::Little };
    let code = descriptor.strip_prefix(['<', '>', '|', '=']).unwrap_or(descriptor);
    ensure!(!code.starts_with('O'), Io, "an array of Python objects is a pickle, and loading one can run code");
    let (_, stored) = TYPE_CODES.iter().find(|(known, _)| *known == code).ok_or_else(|| unsupported(descriptor))?;
    Ok((*stored, endian))
}

fn unsupported(descriptor: &str) -> Error {
    let family = match descriptor.trim_start_matches(['<', '>', '|', '=']).chars().next() {
        Some('c') => " (complex)",
        Some('f') => " (long double)",
        Some('S' | 'U') => " (text)",
        Some('M' | 'm') => " (time)",
        Some('V') => " (raw bytes)",
        Some('[') => " (structured)",
        _ => "",
    };
    err!(DType, "the NumPy dtype {descriptor:.200}{family} is not supported")
}
