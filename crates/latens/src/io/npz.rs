//! NumPy's format for named arrays: a zip of npy files.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use latens_ir::{ensure, err};
use zip::read::ZipFile;
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::format::{Format, is_pickle_entry, pickle};
use super::npy::{Array, header_of};
use super::sink::{save, write_elements};
use super::source::{Source, expect_data, load, read_all};
use super::{about_tensor, by_name};
use crate::record::call;
use crate::{Device, Error, Result, Tensor};

const SUFFIX: &str = ".npy";
/// A zip entry's header, with its name, must fit in 64 KiB.
const MAX_NAME_BYTES: usize = 65_000;
/// No deflate stream expands by more than this.
const MAX_EXPANSION: u64 = 1032;

/// Loads a file that `np.savez` or `np.savez_compressed` wrote. Each array loads as in
/// [`load_npy`](super::load_npy), once its checksum has been checked.
///
/// ```
/// # use latens::{Device, Tensor};
/// # let folder = tempfile::tempdir()?;
/// # let (path, device) = (folder.path().join("data.npz"), Device::auto()?);
/// let (x, y) = (Tensor::new([0.5, 1.5], &device)?, Tensor::new([true, false], &device)?);
/// latens::io::save_npz(&path, [("x", &x), ("y", &y)])?;
/// assert_eq!(latens::io::load_npz(&path, &device)?["y"].to_vec::<bool>()?, [true, false]);
/// # latens::Result::<()>::Ok(())
/// ```
#[track_caller]
pub fn load_npz(path: impl AsRef<Path>, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    call("load_npz", || load(path.as_ref(), Format::Npz, |source| read_archive(source, device)))
}

/// Computes `tensors` and saves them as `np.savez` does, uncompressed and atomically. They are a
/// `&BTreeMap<String, Tensor>`, or any other pairs of a name and a tensor. A repeated name, a name
/// with a NUL character and a `BF16` tensor are errors.
#[track_caller]
pub fn save_npz(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
) -> Result<()> {
    let tensors = by_name(tensors);
    call("save_npz", || {
        save(path.as_ref(), |sink| {
            let tensors = tensors?;
            let header = |(name, tensor): (&String, _)| {
                check_name(name).and_then(|()| header_of(tensor)).map_err(|error| about_tensor(name, error))
            };
            let headers = tensors.iter().map(header).collect::<Result<Vec<_>>>()?;
            // Like NumPy, always with 64-bit sizes.
            let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
            let mut archive = ZipWriter::new(sink);
            for ((name, tensor), header) in tensors.iter().zip(headers) {
                archive.start_file(format!("{name}{SUFFIX}"), options).map_err(io::Error::from)?;
                archive.write_all(&header)?;
                write_elements(&mut archive, tensor)?;
            }
            archive.finish().map_err(io::Error::from)?;
            Ok(())
        })
    })
}

fn check_name(name: &str) -> Result<()> {
    ensure!(!name.contains('\0'), InvalidArgument, "NumPy would cut the name short at its NUL character");
    ensure!(name.len() <= MAX_NAME_BYTES, InvalidArgument, "the name is over the limit of {MAX_NAME_BYTES} bytes");
    Ok(())
}

fn read_archive(source: &Source, device: &Device) -> Result<BTreeMap<String, Tensor>> {
    let mut archive = ZipArchive::new(BufReader::new(&source.file)).map_err(damaged)?;
    if archive.file_names_raw().any(is_pickle_entry) {
        return Err(pickle());
    }
    // This refuses entries that overlap, that run past the end, or that the directory has lost.
    archive.validate_header_consistency().map_err(damaged)?;
    let mut tensors = BTreeMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index).map_err(damaged)?;
        let name = entry.name().map_err(damaged)?.into_owned();
        if entry.is_dir() && entry.size() == 0 {
            continue;
        }
        let name = name.strip_suffix(SUFFIX).unwrap_or(&name);
        let tensor = read_entry(entry, source, device).map_err(|error| about_tensor(name, error))?;
        ensure!(tensors.insert(name.to_owned(), tensor).is_none(), Io, "two entries have the name {name:?}");
    }
    Ok(tensors)
}

fn read_entry(mut entry: ZipFile<impl Read>, source: &Source, device: &Device) -> Result<Tensor> {
    let (size, packed) = (entry.size(), entry.compressed_size());
    let in_place = entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored);
    let most = if in_place.is_some() { packed } else { packed.saturating_mul(MAX_EXPANSION) };
    ensure!(size <= most, Io, "the zip entry claims {size} bytes, more than its {packed} can hold");
    let array = Array::read_header(&mut entry, size)?;
    // The checksum is checked when a read meets the end of the entry.
    let data = if let Some(start) = in_place {
        expect_data(array.size() as u64, io::copy(&mut entry, &mut io::sink())?)?;
        source.bytes(start + array.start, array.size())?
    } else {
        let data = read_all("the data", &mut entry, array.size())?;
        ensure!(entry.read(&mut [0])? == 0, Io, "the zip entry holds more than the {size} bytes that it claims");
        Box::new(data)
    };
    array.upload(data, device)
}

fn damaged(error: ZipError) -> Error {
    match error {
        ZipError::UnsupportedArchive(_) | ZipError::CompressionMethodNotSupported(_) => err!(Io, "{error}"),
        _ => err!(Io, "the zip is cut off or damaged: {error}"),
    }
}
