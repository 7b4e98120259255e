//! NumPy's format for one array.

use std::io::{Read, Write};
use std::path::Path;

use latens_ir::number::bits_of;
use latens_ir::{ensure, err};
use latens_runtime::HostBytes;

use super::decode::{Encoding, Endian, Stored};
use super::format::{Format, NPY_MAGIC};
use super::sink::{save, write_elements};
use super::source::{expect_data, load, read_all};
use crate::record::call;
use crate::{DType, Device, Error, Result, Tensor};

/// NumPy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;

/// NumPy pads a header so that the data starts at a multiple of this.
const DATA_ALIGNMENT: usize = 64;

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
    is_fortran: bool,
}

impl Array {
    /// Reads up to the data of an npy file, and checks that against the file's `len`.
    pub fn read_header(mut reader: impl Read, len: u64) -> Result<Array> {
        let prefix = read_all("the header", &mut reader, NPY_MAGIC.len() + 2)?;
        let width = match prefix.strip_prefix(NPY_MAGIC) {
            Some([1, 0]) => 2,
            Some([2 | 3, 0]) => 4,
            Some([major, minor]) => return Err(err!(Io, "npy version {major}.{minor} is not one of 1.0, 2.0 and 3.0")),
            _ => return Err(err!(Io, "it is not in the npy format")),
        };
        let length = read_all("the header", &mut reader, width)?;
        let text_len = bits_of(&length) as usize;
        ensure!(
            text_len <= MAX_HEADER_BYTES,
            Io,
            "a header of {text_len} bytes is over the limit of {MAX_HEADER_BYTES}"
        );
        let text = read_all("the header", &mut reader, text_len)?;
        let text = String::from_utf8_lossy(&text);

        let [descriptor, order, shape] = parse_fields(&text)?;
        let (stored, endian) = parse_descriptor(unquote(descriptor).ok_or_else(|| unsupported(descriptor))?)?;
        ensure!(matches!(order, "True" | "False"), Io, "the header is damaged: fortran_order is {order:.200}");
        let (is_fortran, mut shape) = (order == "True", parse_shape(shape)?);
        if is_fortran {
            shape.reverse();
        }
        let start = (prefix.len() + width + text_len) as u64;
        let array = Array { start, encoding: Encoding::new(stored, endian, shape)?, is_fortran };
        expect_data(array.size() as u64, len.saturating_sub(array.start)).map(|()| array)
    }

    /// The bytes of data.
    pub fn size(&self) -> usize {
        self.encoding.size()
    }

    pub fn upload(&self, data: HostBytes, device: &Device) -> Result<Tensor> {
        let tensor = self.encoding.upload(data, device)?;
        if self.is_fortran { tensor.permute((0..tensor.ndim()?).rev().collect::<Vec<_>>()) } else { Ok(tensor) }
    }
}

/// All that comes before the elements of `tensor`.
pub fn header_of(tensor: &Tensor) -> Result<Vec<u8>> {
    let (shape, dtype) = (tensor.shape()?, tensor.dtype());
    let (code, _) = (TYPE_CODES.iter().find(|(_, stored)| *stored == Stored::Native(dtype)))
        .ok_or_else(|| err!(DType, "NumPy has no {dtype}; cast the tensor to f32, or use save_safetensors"))?;
    let endian = if dtype.size() == 1 { '|' } else { '<' };
    let sizes = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let comma = if shape.len() == 1 { "," } else { "" };
    let dict = format!("{{'descr': '{endian}{code}', 'fortran_order': False, 'shape': ({sizes}{comma}), }}");
    let prefix_len = NPY_MAGIC.len() + 4;
    let text_len = (prefix_len + dict.len() + 1).next_multiple_of(DATA_ALIGNMENT) - prefix_len;
    let text = format!("{dict:0$}\n", text_len - 1);
    Ok([NPY_MAGIC, &[1, 0], &(text_len as u16).to_le_bytes(), text.as_bytes()].concat())
}

/// The text of each value in a header, which is a Python dict with three keys.
fn parse_fields(text: &str) -> Result<[&str; 3]> {
    let damaged = || err!(Io, "the header is damaged: it is not a dict of descr, fortran_order and shape");
    let entries: [&str; 3] = items(text, '{', '}').and_then(|items| items.try_into().ok()).ok_or_else(damaged)?;
    let value_of = |key| {
        let mut pairs = entries.iter().filter_map(|entry| entry.split_once(':'));
        pairs.find(|(name, _)| unquote(name) == Some(key)).map(|(_, value)| value.trim()).ok_or_else(damaged)
    };
    Ok([value_of("descr")?, value_of("fortran_order")?, value_of("shape")?])
}

fn parse_shape(text: &str) -> Result<Vec<usize>> {
    // Python 2 wrote shapes such as `(2L, 3L)`.
    let size = |text: &str| text.strip_suffix('L').unwrap_or(text).parse().ok();
    (items(text, '(', ')').and_then(|items| items.into_iter().map(size).collect()))
        .ok_or_else(|| err!(Io, "the header is damaged: the shape {text:.200} is not sizes in one pair of brackets"))
}

/// The items of a Python dict or tuple, split at the commas that are in no inner bracket.
fn items(text: &str, open: char, close: char) -> Option<Vec<&str>> {
    let mut depth = 0;
    let is_separator = |symbol| {
        depth += i32::from("([{".contains(symbol)) - i32::from(")]}".contains(symbol));
        symbol == ',' && depth == 0
    };
    let inside = text.trim().strip_prefix(open)?.strip_suffix(close)?;
    Some(inside.trim().split_terminator(is_separator).map(str::trim).collect())
}

fn unquote(text: &str) -> Option<&str> {
    ['\'', '"'].into_iter().find_map(|quote| text.trim().strip_prefix(quote)?.strip_suffix(quote))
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
    err!(DType, "the NumPy dtype {descriptor:.200}{family} is not supported; convert the array with astype")
}
