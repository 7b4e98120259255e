//! Keeps compiled kernels between runs. It only saves time, so every failure is a miss.
//!
//! An entry is named by the SHA-256 of its key, and holds the SHA-256 of its cubin and then the
//! cubin. Entries appear by an atomic rename, so processes can share the folder.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use sha2::{Digest, Sha256};

/// The oldest entries are removed when the folder holds more than this.
const MAX_BYTES: u64 = 256 << 20;
/// The folder is measured at a process's first write, and then once in this many.
const TRIM_PERIOD: usize = 256;
const EXTENSION: &str = "latens-cubin";

pub struct DiskCache {
    folder: PathBuf,
    max_bytes: u64,
    writes: AtomicUsize,
}

impl DiskCache {
    /// The cache in `LATENS_CACHE_DIR`, or else in the user's cache folder.
    pub fn from_environment() -> Option<DiskCache> {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = path("XDG_CACHE_HOME").or(path("LOCALAPPDATA")).or(path("HOME").map(|home| home.join(".cache")));
        let folder = path("LATENS_CACHE_DIR").or(user.map(|user| user.join("latens")))?;
        Some(DiskCache { folder, max_bytes: MAX_BYTES, writes: AtomicUsize::new(0) })
    }

    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        let entry = fs::read(self.path(key)).ok()?;
        let (digest, cubin) = entry.split_at_checked(Sha256::output_size())?;
        (*digest == *Sha256::digest(cubin)).then(|| cubin.to_vec())
    }

    pub fn write(&self, key: &str, cubin: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        if self.writes.fetch_add(1, Ordering::Relaxed).is_multiple_of(TRIM_PERIOD) {
            self.trim()?;
        }
        // With the extension, a file left by a killed process is trimmed like any entry.
        let mut file = tempfile::Builder::new().suffix(&format!(".{EXTENSION}")).tempfile_in(&self.folder)?;
        file.write_all(&Sha256::digest(cubin))?;
        file.write_all(cubin)?;
        file.persist(self.path(key))?;
        Ok(())
    }

    fn trim(&self) -> io::Result<()> {
        let files = fs::read_dir(&self.folder)?.flatten().map(|file| file.path());
        let mut entries: Vec<_> = files
            .filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION))
            .filter_map(|path| fs::metadata(&path).and_then(|about| Ok((about.modified()?, about.len(), path))).ok())
            .collect();
        entries.sort();
        let mut kept = 0;
        for (_, len, path) in entries.iter().rev() {
            kept += len;
            if kept > self.max_bytes {
                // Another process may have removed it first.
                _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{:x}.{EXTENSION}", Sha256::digest(key)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cache(folder: PathBuf, max_bytes: u64) -> DiskCache {
        DiskCache { folder, max_bytes, writes: AtomicUsize::new(0) }
    }

    #[test]
    fn a_damaged_entry_is_a_miss_and_can_be_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let cache = cache(folder.path().join("new"), MAX_BYTES);
        cache.write("key", b"machine code").unwrap();
        assert_eq!(cache.read("other key"), None);
        let whole = fs::read(cache.path("key")).unwrap();
        for len in [0, 31, whole.len() - 1] {
            fs::write(cache.path("key"), &whole[..len]).unwrap();
            assert_eq!(cache.read("key"), None);
        }
        cache.write("key", b"machine code").unwrap();
        assert_eq!(cache.read("key").unwrap(), b"machine code");
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_a_miss() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = cache(file.path().join("below a file"), MAX_BYTES);
        assert!(cache.write("key", b"code").is_err());
        assert_eq!(cache.read("key"), None);
    }

    #[test]
    fn trimming_bounds_the_entries_and_spares_other_files() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("notes.txt"), [0; 5000]).unwrap();
        let cache = cache(folder.path().to_owned(), 1000);
        (0..20).for_each(|key| cache.write(&key.to_string(), &[0; 68]).unwrap());
        cache.trim().unwrap();
        assert_eq!((0..20).filter(|key| cache.read(&key.to_string()).is_some()).count(), 10);
        assert!(folder.path().join("notes.txt").exists());
    }
}
