//! A caching allocator of device memory, ordered on one stream.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use latens_ir::backend::{Arguments, Memory};
use latens_ir::block_cache::{BlockCache, size_class};
use latens_ir::{DType, ErrorKind, Result};
use parking_lot::Mutex;

use crate::driver::{Event, Stream, call};

/// The free blocks of one stream.
pub struct Pool {
    pub stream: Arc<Stream>,
    /// Each block's address, and the stream's epoch when it was freed.
    cache: Mutex<BlockCache<(u64, u64)>>,
    pub epoch: AtomicU64,
}

impl Pool {
    pub fn new(stream: Arc<Stream>) -> Pool {
        Pool { stream, cache: Mutex::default(), epoch: AtomicU64::new(0) }
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize, budget: usize) -> Result<Buffer> {
        let size = size_class(bytes);
        let cached = self.cache.lock().take(size).map(|(address, _)| address);
        let address = match cached.map_or_else(|| self.grow(size, budget, &self.stream), Ok) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                // The driver can regroup freed blocks only once the stream has reached their release.
                self.trim(size, 0)?;
                Event::after(&self.stream)?.wait()?;
                self.grow(size, 0, &self.stream)
            }
            other => other,
        }?;
        Ok(Buffer { address, bytes, pool: self.clone() })
    }

    /// A block for another stream, which is to come after only the epochs up to `epoch`. If there is none
    /// that old, it gets a new one, or with `spare` of them waiting already, the oldest. Returns the
    /// epoch whose end the stream must wait for.
    pub fn allocate_beside(
        self: &Arc<Self>,
        bytes: usize,
        budget: usize,
        stream: &Stream,
        epoch: u64,
        spare: usize,
    ) -> Result<(Buffer, Option<u64>)> {
        let size = size_class(bytes);
        let cached = self.cache.lock().take_stalest(size, |block, count| block.1 <= epoch || count >= spare);
        let found = cached.map(|(address, freed)| (address, Some(freed)));
        match found.map_or_else(|| self.grow(size, budget, stream).map(|address| (address, None)), Ok) {
            Ok((address, freed)) => Ok((Buffer { address, bytes, pool: self.clone() }, freed)),
            Err(_) => Ok((self.allocate(bytes, budget)?, Some(u64::MAX))),
        }
    }

    /// A new block, in the order of `stream`, which the pool's own must then wait for.
    pub fn allocate_new(self: &Arc<Self>, bytes: usize, stream: &Stream) -> Result<Buffer> {
        Ok(Buffer { address: self.grow(size_class(bytes), usize::MAX, stream)?, bytes, pool: self.clone() })
    }

    fn grow(&self, size: usize, budget: usize, stream: &Stream) -> Result<u64> {
        self.trim(size, budget)?;
        let (_entered, mut address) = (self.stream.gpu.enter()?, 0);
        // SAFETY: the context is current.
        unsafe {
            match self.stream.gpu.has_memory_pools {
                true => call!(cuMemAllocAsync(&mut address, size, stream.raw))?,
                false => call!(cuMemAlloc_v2(&mut address, size))?,
            }
        }
        self.cache.lock().adopt(size);
        Ok(address)
    }

    fn trim(&self, size: usize, budget: usize) -> Result<()> {
        let _entered = self.stream.gpu.enter()?;
        let stale = self.cache.lock().make_room(size, budget);
        // SAFETY: no buffer has these blocks, and both calls let queued work finish with them.
        stale.into_iter().try_for_each(|(_, (address, _))| unsafe {
            match self.stream.gpu.has_memory_pools {
                true => call!(cuMemFreeAsync(address, self.stream.raw)),
                false => self.stream.gpu.enter_alone().and_then(|_alone| call!(cuMemFree_v2(address))),
            }
        })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // This fails only if the context is gone, and the memory with it.
        _ = self.trim(0, 0);
    }
}

/// A block in use.
pub struct Buffer {
    pub address: u64,
    bytes: usize,
    pool: Arc<Pool>,
}

impl Memory for Buffer {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.pool.cache.lock().put(size_class(self.bytes), (self.address, self.pool.epoch.load(SeqCst)));
    }
}

/// The device address of memory that this back end allocated.
pub fn address(memory: &dyn Memory) -> u64 {
    (memory as &dyn Any).downcast_ref::<Buffer>().expect("the memory is a GPU's").address
}

/// The address of a task's operand or result, past its offset.
pub fn operand(arguments: &Arguments, index: usize, dtype: DType) -> u64 {
    address(arguments.buffers[index]) + (arguments.offsets[index] * dtype.size()) as u64
}
