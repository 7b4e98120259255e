//! A caching allocator of host memory. Reusing blocks saves the page faults of fresh ones.

use std::alloc::{Layout, alloc, dealloc};
use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use latens_ir::backend::{ALIGNMENT, Memory};
use latens_ir::block_cache::{BlockCache, size_class};
use latens_ir::{Result, err};
use parking_lot::Mutex;

const HUGE_PAGE: usize = 2 << 20;

/// An allocation, freed on drop.
struct Block {
    address: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a block owns plain bytes, and the runtime orders all access to them.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    fn new(size: usize) -> Option<Block> {
        let huge = size >= 2 * HUGE_PAGE;
        let layout = Layout::from_size_align(size, if huge { HUGE_PAGE } else { ALIGNMENT }).ok()?;
        // SAFETY: a size class is never zero.
        let address = NonNull::new(unsafe { alloc(layout) })?;
        #[cfg(target_os = "linux")]
        if huge {
            // SAFETY: the range is this block, and the advice changes no contents.
            unsafe { libc::madvise(address.as_ptr().cast(), size, libc::MADV_HUGEPAGE) };
        }
        Some(Block { address, layout })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { dealloc(self.address.as_ptr(), self.layout) };
    }
}

/// The free blocks of one device.
#[derive(Default)]
pub struct Pool(Mutex<BlockCache<Block>>);

impl Pool {
    pub fn allocate(self: &Arc<Self>, bytes: usize, budget: usize) -> Result<Buffer> {
        let size = size_class(bytes);
        let mut cache = self.0.lock();
        let block = cache.take(size).or_else(|| {
            let block = [budget, 0].into_iter().find_map(|budget| {
                drop(cache.make_room(size, budget));
                Block::new(size)
            })?;
            cache.adopt(size);
            Some(block)
        });
        let block = block.ok_or_else(|| err!(OutOfMemory, "the system refused {bytes} bytes"))?;
        Ok(Buffer { block: Some(block), bytes, pool: self.clone() })
    }
}

/// A block in use.
pub struct Buffer {
    block: Option<Block>,
    bytes: usize,
    pool: Arc<Pool>,
}

impl Memory for Buffer {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn address(&self) -> u64 {
        address(self).expose_provenance() as u64
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.pool.0.lock().put(block.layout.size(), block);
        }
    }
}

/// The first byte of memory that this back end allocated.
pub fn address(memory: &dyn Memory) -> *mut u8 {
    let buffer = (memory as &dyn Any).downcast_ref::<Buffer>().expect("the memory is the CPU's");
    buffer.block.as_ref().expect("only `drop` takes the block").address.as_ptr()
}

/// The memory that the process can have: the machine's, or its container's if that is less. The
/// system promises more than it has, and would kill the process for using it.
pub fn installed() -> usize {
    #[cfg(unix)]
    {
        // SAFETY: `sysconf` has no preconditions.
        let (pages, page) = unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
        let container = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
        let container = container.and_then(|text| text.trim().parse().ok()).unwrap_or(usize::MAX);
        if pages > 0 && page > 0 {
            return container.min(pages as usize * page as usize);
        }
    }
    usize::MAX
}
