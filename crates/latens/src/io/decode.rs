//! From the elements in a file to a tensor.

use latens_ir::err;
use latens_ir::layout::{check_shape, numel};
use latens_runtime::{HostBytes, Value};

use super::source::with_room;
use crate::{AsyncLevel, DType, Device, Result, Tensor};

/// The type of a file's elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    Native(DType),
    I8,
    I16,
    U16,
    U64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Endian {
    Little,
    Big,
}

/// How a row-major array lies in a file. Its shape is within the limits.
pub struct Encoding {
    stored: Stored,
    endian: Endian,
    shape: Vec<usize>,
}

impl Stored {
    fn size(self) -> usize {
        match self {
            Self::Native(dtype) => dtype.size(),
            Self::I8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::U64 => 8,
        }
    }

    fn dtype(self) -> DType {
        match self {
            Self::Native(dtype) => dtype,
            Self::I8 | Self::I16 | Self::U16 => DType::I32,
            Self::U64 => DType::I64,
        }
    }
}

impl Encoding {
    pub fn new(stored: Stored, endian: Endian, shape: Vec<usize>) -> Result<Encoding> {
        check_shape(&shape).map_err(|error| err!(Io, "{error}"))?;
        Ok(Encoding { stored, endian, shape })
    }

    /// The bytes that the array takes in the file.
    pub fn size(&self) -> usize {
        numel(&self.shape) * self.stored.size()
    }

    /// The tensor that `bytes` encode. They have been read for the last time when this returns.
    pub fn upload(&self, bytes: HostBytes, device: &Device) -> Result<Tensor> {
        let bytes = self.decode(bytes)?;
        let upload = || Value::upload(&device.0, self.stored.dtype(), &self.shape, bytes);
        device.with_async_level(AsyncLevel::Sync, upload).map(Tensor::plain)
    }

    /// The bytes as the runtime wants them, uncopied if they already are.
    fn decode(&self, bytes: HostBytes) -> Result<HostBytes> {
        let (data, endian) = ((*bytes).as_ref(), self.endian);
        if self.stored == Stored::U64
            && let Some(large) = elements(data, endian).map(u64::from_le_bytes).find(|&x| i64::try_from(x).is_err())
        {
            return Err(err!(DType, "the u64 value {large} does not fit in i64; save the array as i64 or f64"));
        }
        match (self.stored, self.stored.size()) {
            (Stored::I8, _) => convert(data, endian, |x| i32::from(i8::from_le_bytes(x)).to_le_bytes()),
            (Stored::I16, _) => convert(data, endian, |x| i32::from(i16::from_le_bytes(x)).to_le_bytes()),
            (Stored::U16, _) => convert(data, endian, |x| i32::from(u16::from_le_bytes(x)).to_le_bytes()),
            (Stored::Native(DType::Bool), _) if data.iter().any(|&byte| byte > 1) => {
                convert(data, endian, |[byte]| [u8::from(byte != 0)])
            }
            (_, 2) if endian == Endian::Big => convert::<2, 2>(data, endian, |x| x),
            (_, 4) if endian == Endian::Big => convert::<4, 4>(data, endian, |x| x),
            (_, 8) if endian == Endian::Big => convert::<8, 8>(data, endian, |x| x),
            _ => Ok(bytes),
        }
    }
}

/// Each element's bytes, least significant first.
fn elements<const N: usize>(data: &[u8], endian: Endian) -> impl Iterator<Item = [u8; N]> {
    data.as_chunks::<N>().0.iter().copied().map(move |mut element| {
        if endian == Endian::Big {
            element.reverse();
        }
        element
    })
}

fn convert<const FROM: usize, const TO: usize>(
    data: &[u8],
    endian: Endian,
    each: impl Fn([u8; FROM]) -> [u8; TO],
) -> Result<HostBytes> {
    let mut converted = with_room(data.len() / FROM * TO)?;
    converted.extend(elements(data, endian).flat_map(each));
    Ok(Box::new(converted))
}
