//! Copies between host and device. Large ones go through pinned memory, on streams of their own.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use latens_ir::Result;
use latens_ir::backend::{Download, Fence, Memory};
use parking_lot::Mutex;

use crate::codegen;
use crate::driver::{Event, Gpu, Stream, call};
use crate::mailbox::{self, Letter};
use crate::memory::address;
use crate::modules::{self, Function};

/// The driver puts an upload up to this size into the command stream itself.
const INLINE: usize = 64 << 10;
/// The size of each half of a staging area.
const HALF: usize = 4 << 20;

/// A stream and two pinned buffers: the host works on one while the copy engine works on the other.
struct Staging {
    stream: Stream,
    pinned: *mut c_void,
    /// The last copy that used each half.
    copies: [Option<Event>; 2],
}

// SAFETY: it owns the pinned memory.
unsafe impl Send for Staging {}

impl Staging {
    /// The staging area in `place`, which is made on first use.
    fn get<'a>(place: &'a mut Option<Staging>, gpu: &'static Gpu) -> Result<&'a mut Staging> {
        if let Some(staging) = place {
            return Ok(staging);
        }
        let (_entered, stream, mut pinned) = (gpu.enter()?, Stream::new(gpu, false)?, null_mut());
        // SAFETY: the context is current.
        unsafe { call!(cuMemHostAlloc(&mut pinned, 2 * HALF, 0))? };
        Ok(place.insert(Staging { stream, pinned, copies: [None, None] }))
    }

    /// The half for piece number `piece`, once its last copy has finished.
    fn half(&mut self, piece: usize) -> Result<*mut u8> {
        self.copies[piece % 2].take().map_or(Ok(()), |copy| copy.wait())?;
        Ok(self.pinned.cast::<u8>().wrapping_add(piece % 2 * HALF))
    }

    fn send(&mut self, to: u64, bytes: &[u8]) -> Result<()> {
        for (piece, bytes) in bytes.chunks(HALF).enumerate() {
            let (half, _entered) = (self.half(piece)?, self.stream.gpu.enter()?);
            // SAFETY: the half is idle, and the caller has checked the range on the device.
            unsafe {
                half.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                call!(cuMemcpyHtoDAsync_v2(to + (piece * HALF) as u64, half.cast(), bytes.len(), self.stream.raw))?;
            }
            self.copies[piece % 2] = Some(Event::after(&self.stream)?);
        }
        Ok(())
    }

    fn receive(&mut self, from: u64, out: &mut [u8]) -> Result<()> {
        let total = out.len();
        let request = |staging: &mut Staging, piece: usize| {
            let (half, _entered) = (staging.half(piece)?, staging.stream.gpu.enter()?);
            let (from, len) = (from + (piece * HALF) as u64, HALF.min(total - piece * HALF));
            // SAFETY: the half is idle, and the caller has checked the range on the device.
            unsafe { call!(cuMemcpyDtoHAsync_v2(half.cast(), from, len, staging.stream.raw))? };
            Event::after(&staging.stream).map(|copy| staging.copies[piece % 2] = Some(copy))
        };
        request(self, 0)?;
        for (piece, out) in out.chunks_mut(HALF).enumerate() {
            if (piece + 1) * HALF < total {
                request(self, piece + 1)?;
            }
            // SAFETY: `half` waits until this piece has arrived.
            unsafe { self.half(piece)?.copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let (Ok(_), Ok(_), Ok(_entered)) = (self.half(0), self.half(1), self.stream.gpu.enter_alone()) {
            // SAFETY: no copy uses the memory any more.
            _ = unsafe { call!(cuMemFreeHost(self.pinned)) };
        }
    }
}

/// The transfers of one device. `compute` is the stream that each is in order with.
#[derive(Default)]
pub struct Transfers {
    up: Option<Staging>,
    /// Readers use this on their own threads.
    down: Arc<Mutex<Option<Staging>>>,
    post: Option<Arc<Function>>,
}

impl Transfers {
    /// The stream that an upload of this size goes through, unless that is the compute stream.
    pub fn upload_stream(&mut self, gpu: &'static Gpu, bytes: usize) -> Result<Option<&Stream>> {
        (bytes > INLINE).then(|| Staging::get(&mut self.up, gpu).map(|staging| &staging.stream)).transpose()
    }

    /// The upload's stream must be behind the block's last use.
    pub fn upload(&mut self, compute: &Stream, memory: &dyn Memory, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() == memory.bytes());
        if bytes.len() <= INLINE {
            let _entered = compute.gpu.enter()?;
            // SAFETY: the block is long enough, and pageable memory is read before the call returns.
            return unsafe {
                call!(cuMemcpyHtoDAsync_v2(address(memory), bytes.as_ptr().cast(), bytes.len(), compute.raw))
            };
        }
        let staging = Staging::get(&mut self.up, compute.gpu)?;
        staging.send(address(memory), bytes).and(compute.wait_for(&Event::after(&staging.stream)?))
    }

    /// Copies straight from a GPU, on the upload's stream. It waits, since the source is then let go.
    pub fn adopt(
        &mut self,
        gpu: &'static Gpu,
        memory: &dyn Memory,
        source: &dyn Memory,
        download: &dyn Download,
    ) -> Result<()> {
        let Parcel { gpu: owner, range, .. } = (download as &dyn Any).downcast_ref().expect("it can be adopted");
        assert!(range.end <= source.bytes() && range.len() == memory.bytes());
        let (stream, entered) = (&Staging::get(&mut self.up, gpu)?.stream, gpu.enter()?);
        let (to, from) = (address(memory), address(source) + range.start as u64);
        // SAFETY: both ranges are within their blocks, which outlive the copy.
        unsafe { call!(cuMemcpyPeerAsync(to, gpu.context, from, owner.context, range.len(), stream.raw))? };
        drop(entered);
        Event::after(stream)?.wait()
    }

    pub fn download(
        &mut self,
        compute: &Arc<Stream>,
        memory: &dyn Memory,
        range: Range<usize>,
    ) -> Result<Box<dyn Download>> {
        let gpu = compute.gpu;
        if range.len() > mailbox::CAPACITY {
            return Ok(Box::new(Parcel { gpu, ready: Event::after(compute)?, range, staging: self.down.clone() }));
        }
        let post = match &self.post {
            Some(post) => post,
            None => self.post.insert(modules::load(gpu, &codegen::post_kernel())?),
        };
        // SAFETY: the kernel reads the range, and writes the letter's slot.
        let launch = |words: mailbox::Post| unsafe { post.launch(compute, 1, 32, false, &words) };
        Ok(Box::new(Letter::posted_by(compute, memory, range, launch)?.0))
    }
}

/// Whether it is a GPU's, and long enough to go through the upload's stream.
pub fn can_adopt(download: &dyn Download) -> bool {
    (download as &dyn Any).downcast_ref::<Parcel>().is_some_and(|parcel| parcel.range.len() > INLINE)
}

/// A large result, which its reader fetches once it has been computed.
struct Parcel {
    gpu: &'static Gpu,
    ready: Event,
    range: Range<usize>,
    staging: Arc<Mutex<Option<Staging>>>,
}

impl Download for Parcel {
    fn is_done(&self) -> Result<bool> {
        self.ready.is_done()
    }

    fn read(&self, memory: &dyn Memory, out: &mut [u8]) -> Result<()> {
        assert!(self.range.end <= memory.bytes() && self.range.len() == out.len());
        Staging::get(&mut self.staging.lock(), self.gpu)?.receive(address(memory) + self.range.start as u64, out)
    }
}
