//! The text to learn. It stays on the host, and only its batches go to the device.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use latens::random::{Distribution::Integers, Rng};
use latens::{DType, Device, Error, ErrorKind, Result, Tensor};
use sha2::{Digest, Sha256};

const MAX_BYTES: u64 = 1 << 30;

pub struct Text {
    bytes: Vec<u8>,
    /// The bytes of a row of a batch: the context, and one more to predict.
    row: usize,
    pub digest: [u8; 32],
}

impl Text {
    pub fn load(path: &Path, context: usize) -> Result<Text> {
        let refuse = |kind, cause: &str| Error::new(kind, format!("{}: {cause}", path.display()));
        let bytes = read(path).map_err(|error| refuse(ErrorKind::Io, &error.to_string()))?;
        let row = context + 1;
        match bytes.len() {
            0 => Err(refuse(ErrorKind::InvalidArgument, "the file is empty, so there is nothing to learn")),
            len if len < row => {
                let cause = format!("--context {context} needs {row} bytes, but the file has {len}");
                Err(refuse(ErrorKind::InvalidArgument, &format!("{cause}; lower it, or give a longer text")))
            }
            _ => Ok(Text { digest: Sha256::digest(&bytes).into(), bytes, row }),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// `rows` pieces from random places.
    pub fn batch(&self, rows: usize, rng: &mut Rng, device: &Device) -> Result<Tensor> {
        let places = Integers { low: 0, high: (self.bytes.len() - self.row + 1) as i64 };
        let starts = rng.sample(places, [rows], DType::U32, &Device::cpu()?)?.to_vec::<u32>()?;
        let pieces = starts.into_iter().flat_map(|start| &self.bytes[start as usize..][..self.row]);
        Tensor::from_vec(pieces.map(|&byte| i32::from(byte)).collect(), [rows, self.row], device)
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    // A pipe has no length until it is read.
    if file.metadata()?.len() > MAX_BYTES || file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("the text is over the limit of 1 GiB; give a part of it"));
    }
    Ok(bytes)
}
