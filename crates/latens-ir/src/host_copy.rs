//! Copies of the user's data, which wait for the worker to upload them.
//!
//! Most of the time of a long copy into fresh memory goes into page faults. So several threads share it, into huge
//! pages, and a few blocks are kept for the next copies.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::block_cache::size_class;
use crate::{Result, copying, err};

const HUGE_PAGE: usize = 2 << 20;
/// The allocator reuses shorter blocks by itself.
const MIN_KEPT_BYTES: usize = 2 * HUGE_PAGE;
/// The most that is kept for the next copies, in all.
const MAX_KEPT_BYTES: usize = 512 << 20;

/// Empty blocks, from the stalest.
static KEPT: Mutex<VecDeque<Vec<u8>>> = Mutex::new(VecDeque::new());

/// A long copy, whose block is kept when it is dropped.
struct Reusable(Vec<u8>);

impl AsRef<[u8]> for Reusable {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Reusable {
    fn drop(&mut self) {
        if self.0.capacity() > MAX_KEPT_BYTES {
            return;
        }
        self.0.clear();
        // Freeing is slow, so these outlive the lock.
        let mut stale = Vec::new();
        let mut kept = KEPT.lock();
        kept.push_back(std::mem::take(&mut self.0));
        while kept.iter().map(Vec::capacity).sum::<usize>() > MAX_KEPT_BYTES {
            stale.extend(kept.pop_front());
        }
    }
}

/// A copy of `bytes`.
pub fn copy_of(bytes: &[u8]) -> Result<Box<dyn AsRef<[u8]> + Send + Sync>> {
    if bytes.len() < MIN_KEPT_BYTES {
        return Ok(Box::new(bytes.to_vec()));
    }
    let mut block = empty_block(size_class(bytes.len()))?;
    let pieces = block.spare_capacity_mut()[..bytes.len()].chunks_mut(HUGE_PAGE).zip(bytes.chunks(HUGE_PAGE));
    copying::share(&mut vec![(); copying::threads(bytes.len())], pieces, |(), (to, from)| {
        to.write_copy_of_slice(from);
        Ok(())
    })?;
    // SAFETY: every piece has been written.
    unsafe { block.set_len(bytes.len()) };
    Ok(Box::new(Reusable(block)))
}

fn empty_block(capacity: usize) -> Result<Vec<u8>> {
    let mut kept = KEPT.lock();
    if let Some(block) = kept.iter().rposition(|block| block.capacity() == capacity).and_then(|at| kept.remove(at)) {
        return Ok(block);
    }
    let mut block = Vec::new();
    if block.try_reserve_exact(capacity).is_err() {
        kept.clear();
        block
            .try_reserve_exact(capacity)
            .map_err(|_| err!(OutOfMemory, "the host has no room for {capacity} bytes"))?;
    }
    ask_for_huge_pages(block.spare_capacity_mut());
    Ok(block)
}

/// Makes the first writes to a long block of fresh memory cheaper, where the system can.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn ask_for_huge_pages<T>(block: &mut [T]) {
    #[cfg(target_os = "linux")]
    if size_of_val(block) >= MIN_KEPT_BYTES {
        let start = block.as_mut_ptr().cast::<u8>();
        let skipped = start.align_offset(HUGE_PAGE);
        let len = (size_of_val(block) - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is inside the block, and the advice changes no contents.
        unsafe { libc::madvise(start.add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}
