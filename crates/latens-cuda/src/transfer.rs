//! Copies between host and device. Large ones go through pinned memory, on streams of their own.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use latens_ir::backend::{Download, Fence};
use latens_ir::memory::{DeviceSlice, HostSource};
use latens_ir::{Result, copying};
use parking_lot::Mutex;

use crate::codegen;
use crate::driver::{Event, Gpu, Stream, call};
use crate::host_slots::{self, SlotDownload};
use crate::marks::Marks;
use crate::memory::{Buffer, Pool};
use crate::modules::{self, Function};

/// How many free blocks of a size may pile up, so that an upload need not wait for the work that is running.
const SPARE_BLOCKS: usize = 2;
/// The driver puts an upload up to this size into the command stream itself.
const INLINE: usize = 64 << 10;
/// The size of each half of a staging area.
const HALF: usize = 4 << 20;

/// Two pinned buffers: a host thread works on one while the copy engine works on the other.
struct Halves {
    gpu: &'static Gpu,
    pinned: *mut c_void,
    /// The last copy that used each half.
    copies: [Option<Event>; 2],
    /// The pieces that have been sent through it.
    sent: usize,
}

// SAFETY: it owns the pinned memory.
unsafe impl Send for Halves {}

impl Halves {
    fn new(gpu: &'static Gpu) -> Result<Halves> {
        let (_entered, mut pinned) = (gpu.enter()?, null_mut());
        // SAFETY: the context is current.
        unsafe { call!(cuMemHostAlloc(&mut pinned, 2 * HALF, 0))? };
        Ok(Halves { gpu, pinned, copies: [None, None], sent: 0 })
    }

    /// The half for piece number `piece`, once its last copy has finished.
    fn half(&mut self, piece: usize) -> Result<*mut u8> {
        self.copies[piece % 2].take().map_or(Ok(()), |copy| copy.wait())?;
        Ok(self.pinned.cast::<u8>().wrapping_add(piece % 2 * HALF))
    }

    /// Sends the `len` bytes from `start` in `source`, which must fit in a half, to the same place in `block`.
    fn send(&mut self, stream: &Stream, block: u64, source: &dyn HostSource, start: usize, len: usize) -> Result<()> {
        let half = self.half(self.sent)?;
        // SAFETY: the half is idle, and this long.
        source.read_at(start, unsafe { std::slice::from_raw_parts_mut(half, len) })?;
        let _entered = self.gpu.enter()?;
        // SAFETY: the block is long enough, and the half is not touched until the event below.
        unsafe { call!(cuMemcpyHtoDAsync_v2(block + start as u64, half.cast(), len, stream.raw))? };
        self.copies[self.sent % 2] = Some(Event::after(stream)?);
        self.sent += 1;
        Ok(())
    }

    /// Fills `out`, which must fit in both halves, from the device.
    fn receive(&mut self, stream: &Stream, from: u64, out: &mut [u8]) -> Result<()> {
        for (piece, out) in out.chunks(HALF).enumerate() {
            let half = self.half(piece)?;
            let _entered = self.gpu.enter()?;
            // SAFETY: the half is idle, and the caller has checked the range on the device.
            unsafe { call!(cuMemcpyDtoHAsync_v2(half.cast(), from + (piece * HALF) as u64, out.len(), stream.raw))? };
            self.copies[piece] = Some(Event::after(stream)?);
        }
        for (piece, out) in out.chunks_mut(HALF).enumerate() {
            // SAFETY: `half` waits until this piece has arrived.
            unsafe { self.half(piece)?.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        }
        Ok(())
    }
}

impl Drop for Halves {
    fn drop(&mut self) {
        if let (Ok(_), Ok(_), Ok(_entered)) = (self.half(0), self.half(1), self.gpu.enter_alone()) {
            // SAFETY: no copy uses the memory any more.
            _ = unsafe { call!(cuMemFreeHost(self.pinned)) };
        }
    }
}

/// A stream, and pinned memory for each host thread that has worked on one of its copies.
struct Staging {
    halves: Vec<Halves>,
    stream: Stream,
}

impl Staging {
    /// The staging area in `place`, which is made on first use.
    fn get<'a>(place: &'a mut Option<Staging>, gpu: &'static Gpu) -> Result<&'a mut Staging> {
        if let Some(staging) = place {
            return Ok(staging);
        }
        let _entered = gpu.enter()?;
        Ok(place.insert(Staging { stream: Stream::new(gpu, false)?, halves: vec![Halves::new(gpu)?] }))
    }

    /// One thread fills pinned memory at a fraction of the bus's speed, so several share a long copy.
    fn send(&mut self, to: &Buffer, source: &dyn HostSource, bytes: usize) -> Result<()> {
        let (stream, halves) = self.for_copy_of(bytes);
        let block = to.address;
        copying::share(halves, (0..bytes).step_by(HALF), |halves, start| {
            halves.send(stream, block, source, start, HALF.min(bytes - start))
        })
    }

    /// Copies straight from a GPU. It waits, since the source is then let go.
    fn send_from_peer(&mut self, to: &Buffer, source: &LargeDownload) -> Result<()> {
        let gpu = self.stream.gpu;
        let entered = gpu.enter()?;
        let DeviceSlice { address, bytes } = source.bytes;
        // SAFETY: both blocks have this many bytes, and outlive the copy.
        unsafe {
            call!(cuMemcpyPeerAsync(to.address, gpu.context, address, source.gpu.context, bytes, self.stream.raw))?
        };
        drop(entered);
        Event::after(&self.stream)?.wait()
    }

    /// Several threads share a long copy here too. Fresh memory takes most of its time in page faults.
    fn receive(&mut self, from: u64, out: &mut [u8]) -> Result<()> {
        let (stream, halves) = self.for_copy_of(out.len());
        copying::share(halves, out.chunks_mut(2 * HALF).enumerate(), |halves, (piece, out)| {
            halves.receive(stream, from + (piece * 2 * HALF) as u64, out)
        })
    }

    /// The stream, and the pinned memory of each thread that a copy of `bytes` is worth.
    fn for_copy_of(&mut self, bytes: usize) -> (&Stream, &mut [Halves]) {
        let Staging { halves, stream } = self;
        let threads = copying::threads(bytes);
        // If the system pins no more memory, fewer threads do.
        halves.extend((halves.len()..threads).map_while(|_| Halves::new(stream.gpu).ok()));
        let threads = threads.min(halves.len());
        (stream, &mut halves[..threads])
    }
}

/// The transfers of one device.
#[derive(Default)]
pub struct Transfers {
    up: Option<Staging>,
    marks: Marks,
    /// Readers use this on their own threads.
    down: Arc<Mutex<Option<Staging>>>,
    readback: Option<Arc<Function>>,
}

impl Transfers {
    /// A block of the pool, which has the first `bytes` of `source` for all later work on the pool's stream.
    pub fn upload(&mut self, pool: &Arc<Pool>, source: &dyn HostSource, bytes: usize, budget: usize) -> Result<Buffer> {
        let main = &pool.stream;
        if bytes <= INLINE {
            let buffer = pool.allocate(bytes, budget)?;
            let mut data = vec![0; bytes];
            source.read_at(0, &mut data)?;
            let _entered = main.gpu.enter()?;
            // SAFETY: the block is long enough, and pageable memory is read before the call returns.
            unsafe { call!(cuMemcpyHtoDAsync_v2(buffer.address, data.as_ptr().cast(), bytes, main.raw))? };
            return Ok(buffer);
        }
        let staging = Staging::get(&mut self.up, main.gpu)?;
        let passed = self.marks.add(pool)?;
        let (buffer, last_use) = pool.allocate_beside(bytes, budget, &staging.stream, passed, SPARE_BLOCKS)?;
        let ordered = last_use.map_or(Ok(()), |mark| self.marks.order(pool, mark, &staging.stream));
        let peer = (source as &dyn Any).downcast_ref::<LargeDownload>().filter(|peer| peer.bytes.bytes == bytes);
        let sent = ordered.and_then(|()| match peer {
            Some(peer) => staging.send_from_peer(&buffer, peer),
            None => staging.send(&buffer, source, bytes),
        });
        // Even after a failure, the block must not be used again while a copy still writes to it.
        main.wait_for(&Event::after(&staging.stream)?)?;
        sent.map(|()| buffer)
    }

    /// # Safety
    /// As for `Backend::download`.
    pub unsafe fn download(&mut self, main: &Arc<Stream>, bytes: DeviceSlice) -> Result<Box<dyn Download>> {
        let gpu = main.gpu;
        if bytes.bytes > host_slots::CAPACITY {
            return Ok(Box::new(LargeDownload { gpu, ready: Event::after(main)?, bytes, staging: self.down.clone() }));
        }
        let readback = match &self.readback {
            Some(readback) => readback,
            None => {
                self.readback.insert(crate::memory::with_room(gpu, || modules::load(gpu, &codegen::readback_kernel()))?)
            }
        };
        // SAFETY: the kernel reads the bytes, and writes the slot.
        let launch = |words: host_slots::Readback| unsafe { readback.launch(main, 1, 32, false, &words) };
        Ok(Box::new(SlotDownload::read_back_by(main, bytes, launch)?.0))
    }
}

/// A result that its reader fetches once it has been computed.
struct LargeDownload {
    gpu: &'static Gpu,
    ready: Event,
    bytes: DeviceSlice,
    staging: Arc<Mutex<Option<Staging>>>,
}

impl Download for LargeDownload {
    fn is_done(&self) -> Result<bool> {
        self.ready.is_done()
    }
}

impl HostSource for LargeDownload {
    fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let part = self.bytes.part(offset..offset + out.len());
        if out.is_empty() {
            return Ok(());
        }
        self.ready.wait()?;
        Staging::get(&mut self.staging.lock(), self.gpu)?.receive(part.address, out)
    }
}
