//! A file that is being loaded.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use latens_ir::{ensure, err};
use latens_runtime::HostBytes;
use memmap2::MmapOptions;

use super::about;
use super::format::{Format, HEAD_BYTES};
use crate::Result;

/// Shorter ranges are cheaper to copy than to map.
const MAP_FROM: usize = 1 << 20;

pub struct Source {
    pub file: File,
    pub len: u64,
}

/// Gives `body` the file at `path`, which must have `format`. Errors name the path.
pub fn load<T>(path: &Path, format: Format, body: impl FnOnce(&Source) -> Result<T>) -> Result<T> {
    Source::open(path, format).and_then(|source| body(&source)).map_err(|error| about(path.display(), error))
}

impl Source {
    fn open(path: &Path, format: Format) -> Result<Source> {
        // Asked first, because opening a pipe can block.
        expect_file(&path.metadata()?)?;
        let file = File::open(path)?;
        let source = Source { len: file.metadata()?.len(), file };
        let mut head = Vec::new();
        (&source.file).take(HEAD_BYTES).read_to_end(&mut head)?;
        format.confirm(path, &head)?;
        (&source.file).rewind()?;
        Ok(source)
    }

    /// `len` bytes from `start`. Each range has a map of its own, so that a model's pages leave the
    /// process tensor by tensor. The bytes must be used up before the load returns.
    pub fn bytes(&self, start: u64, len: usize) -> Result<HostBytes> {
        expect_bytes("the data", len as u64, self.len.saturating_sub(start))?;
        if len >= MAP_FROM {
            // SAFETY: the range is inside the file, and nothing reads the map once the load has returned.
            // The loaders' documentation forbids changing the file until then; a save replaces it instead.
            #[allow(unsafe_code)]
            let map = unsafe { MmapOptions::new().offset(start).len(len).map(&self.file) };
            // Some file systems cannot map.
            if let Ok(map) = map {
                return Ok(Box::new(map));
            }
        }
        (&self.file).seek(SeekFrom::Start(start))?;
        Ok(Box::new(read_all("the data", &self.file, len)?))
    }
}

pub fn expect_file(metadata: &std::fs::Metadata) -> Result<()> {
    ensure!(!metadata.is_dir(), Io, "this is a folder, not a file");
    ensure!(metadata.is_file(), Io, "this is not a regular file");
    Ok(())
}

/// The next `len` bytes, which hold `what`.
pub fn read_all(what: &str, reader: impl Read, len: usize) -> Result<Vec<u8>> {
    let mut bytes = with_room(len)?;
    reader.take(len as u64).read_to_end(&mut bytes)?;
    expect_bytes(what, len as u64, bytes.len() as u64).map(|()| bytes)
}

/// An empty vector that can take `len` bytes.
pub fn with_room(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| err!(OutOfMemory, "the host has no room for {len} bytes"))?;
    Ok(bytes)
}

/// Checks that the data that a header describes is all that follows it.
pub fn expect_data(described: u64, present: u64) -> Result<()> {
    expect_bytes("the data", described, present)?;
    ensure!(present == described, Io, "the header describes {described} bytes of data, but {present} follow it");
    Ok(())
}

pub fn expect_bytes(what: &str, needed: u64, present: u64) -> Result<()> {
    ensure!(needed <= present, Io, "the file is cut off: {what} needs {needed} bytes, and only {present} are there");
    Ok(())
}
