//! Reads. The worker starts the download and answers at once; the reader waits for the device.

use std::future::{Future, IntoFuture};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use latens_ir::backend::{Download, Fence};
use latens_ir::layout::numel;
use latens_ir::memory::HostSource;
use latens_ir::number::bits_of;
use latens_ir::{DType, Dims, Error, Number, Result, Site, err};
use oneshot::{AsyncReceiver, Receiver, Sender};

use super::deferred::{Action, Deferred, Promise};
use super::device::Shared;
use super::value::{Source, Value};
use crate::call;
use crate::graph::{Check, Handle, Order, Storage, Taint, Upload};
use crate::sync::poll_until;
use crate::trace::{self, Label};
use crate::wait::{Progress, await_answer};

/// How much of a tensor a reader wants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Want {
    Shape,
    /// To know that it has been computed.
    Done,
    Bytes,
    /// Its storage, once it has been computed.
    Memory,
}

/// A request for a node.
pub struct Read {
    pub node: Handle,
    pub shape: Dims,
    /// The bytes to fetch, if any.
    pub range: Option<Range<usize>>,
    /// Whether the reader is to get the storage itself.
    pub lends: bool,
    pub site: Site,
    reply: Sender<Reply>,
}

impl Read {
    /// Lets go of the node first, so that the reader finds its own handle to be the last.
    pub fn answer(self, taint: Taint, delivery: Delivery) {
        drop(self.node);
        _ = self.reply.send(Reply { shape: Some(self.shape), taint, delivery });
    }
}

/// The worker's answer.
pub struct Reply {
    /// `None` for a tensor that failed before it had one.
    pub shape: Option<Dims>,
    pub taint: Taint,
    pub delivery: Delivery,
}

impl Reply {
    pub fn shapeless(taint: Taint) -> Reply {
        Reply { shape: None, taint, delivery: Delivery::Nothing }
    }
}

/// Where the data of a reply is.
pub enum Delivery {
    Nothing,
    Host(Vec<u8>),
    /// Only the moment at which it has been computed.
    Fence(Arc<dyn Fence>),
    /// The storage is held so that nothing overwrites it.
    Device(Box<dyn Download>, Arc<Storage>),
    /// The storage itself, and the moment at which it has been written.
    Loan(Arc<dyn Fence>, Arc<Storage>),
}

impl Delivery {
    fn is_done(&self) -> Result<bool> {
        match self {
            Self::Nothing | Self::Host(_) => Ok(true),
            Self::Fence(fence) | Self::Loan(fence, _) => fence.is_done(),
            Self::Device(download, _) => download.is_done(),
        }
    }
}

/// What a reader knows of its read.
struct Request {
    shared: Arc<Shared>,
    dtype: DType,
    site: Site,
}

impl Request {
    /// Waits for the device, and tells nobody of a failure. There is no reply from a worker that has stopped.
    fn outcome(&self, reply: Option<Reply>) -> Result<Arrival, Arc<Check>> {
        let failed = |error| Check::failed(Order::next(), self.site, error);
        let Reply { shape, taint, delivery } = reply.ok_or_else(|| failed(self.shared.unanswered()))?;
        let arrived = poll_until(|| delivery.is_done());
        trace::collect();
        match taint.wait() {
            Some(check) => Err(check.clone()),
            None => arrived
                .map(|()| Arrival { shape: shape.unwrap_or_default(), dtype: self.dtype, delivery })
                .map_err(failed),
        }
    }
}

/// A read that has been submitted.
pub struct Readback {
    request: Request,
    answer: Receiver<Reply>,
    /// Its shape counts as known once a user has waited for this read.
    pub(super) promise: Option<Arc<Promise>>,
}

/// The same, for a thread that must not block on it.
pub struct PendingRead {
    request: Request,
    /// `None` once it has been heard.
    answer: Option<AsyncReceiver<Reply>>,
    reply: Option<Reply>,
}

/// A read that has succeeded, and whose bytes can now be copied out.
pub struct Arrival {
    /// The tensor's shape.
    pub shape: Dims,
    dtype: DType,
    delivery: Delivery,
}

/// A tensor's elements on the host.
pub struct HostArray {
    /// Its shape.
    pub shape: Dims,
    /// Its dtype.
    pub dtype: DType,
    /// Its elements, row-major.
    pub bytes: Vec<u8>,
}

impl HostArray {
    /// Its elements, row-major.
    pub fn numbers(&self) -> impl ExactSizeIterator<Item = Number> + '_ {
        self.bytes.chunks_exact(self.dtype.size()).map(|element| Number::decode(bits_of(element), self.dtype))
    }
}

impl Value {
    /// Submits a read of its elements.
    pub fn fetch(&self) -> Result<Readback> {
        self.read(Want::Bytes)
    }

    /// Submits a read of no more than whether it has been computed.
    pub fn start(&self) -> Result<Readback> {
        self.read(Want::Done)
    }

    pub(crate) fn read(&self, want: Want) -> Result<Readback> {
        self.check()?;
        let (reply, answer) = oneshot::channel();
        let mut promise = None;
        match &self.source {
            Source::Promised(promised) if promised.seen().is_none() => {
                self.device.admit().read_deferred(Deferred::new(vec![self.source.clone()], Action::Read(want, reply)));
                promise = Some(promised.clone());
            }
            _ => self.readable(want)?.read_placed(want, reply),
        }
        let request = Request { shared: self.device.state().clone(), dtype: self.dtype, site: call::site() };
        Ok(Readback { request, answer, promise })
    }

    /// This value, or a copy that can be downloaded in one piece.
    pub(crate) fn readable(&self, want: Want) -> Result<std::borrow::Cow<'_, Value>> {
        let placed = self.placed()?;
        let is_scattered = !placed.is_known() && placed.layout().is_some_and(|layout| !layout.is_contiguous());
        Ok(if want == Want::Bytes && is_scattered {
            std::borrow::Cow::Owned(self.copy()?)
        } else {
            std::borrow::Cow::Borrowed(self)
        })
    }

    /// Reads a value that is [`readable`](Self::readable).
    pub(crate) fn read_placed(&self, want: Want, reply: Sender<Reply>) {
        let placed = self.seen().expect("a readable value has a shape");
        let shape = Dims::from_slice(placed.shape());
        let count = numel(&shape);
        let size = self.dtype.size();
        let delivery = if want == Want::Shape {
            Delivery::Nothing
        } else if let Some(lanes) = placed.known(&shape).filter(|_| want != Want::Memory) {
            Delivery::Host(lanes[..count].iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect())
        } else {
            let start = placed.layout().map_or(0, |layout| layout.offset) * size;
            let range = (want == Want::Bytes && count > 0).then_some(start..start + count * size);
            return self.device.admit().read(Read {
                node: placed.node.clone(),
                shape,
                range,
                lends: want == Want::Memory,
                site: call::site(),
                reply,
            });
        };
        _ = reply.send(Reply { shape: Some(shape), taint: Taint::default(), delivery });
    }
}

impl Readback {
    /// Waits, on behalf of a user.
    pub fn wait(self) -> Result<Arrival> {
        self.wait_since(None)
    }

    /// A failure that was recorded after `since` is the call's own, and so is not deferred.
    pub(crate) fn wait_since(self, since: Option<Order>) -> Result<Arrival> {
        let Readback { request, answer, promise } = self;
        let _span = trace::span(|| Label::new("wait", format!("{} at {}", request.site.op, request.site.location)));
        let outcome = request.outcome(await_answer(answer, request.shared.spin_time()));
        promise.inspect(|promise| promise.mark_seen());
        outcome.map_err(|check| check.tell(since))
    }

    pub(crate) fn into_pending(self) -> PendingRead {
        PendingRead { request: self.request, answer: Some(self.answer.into_future()), reply: None }
    }
}

impl PendingRead {
    pub fn poll(&mut self, waker: &Waker) -> Progress {
        if let Some(answer) = &mut self.answer {
            let Poll::Ready(reply) = Pin::new(answer).poll(&mut Context::from_waker(waker)) else {
                return Progress::Asleep;
            };
            self.answer = None;
            self.reply = reply.ok();
        }
        let is_done = |reply: &Reply| reply.delivery.is_done().unwrap_or(true) && reply.taint.is_settled();
        if self.reply.as_ref().is_none_or(is_done) { Progress::Ready } else { Progress::OnDevice }
    }

    pub fn dtype(&self) -> DType {
        self.request.dtype
    }

    /// Once it is ready, the tensor's shape. Even one that has failed may have one.
    pub fn shape(&self) -> Option<&Dims> {
        self.reply.as_ref()?.shape.as_ref()
    }

    /// Once it is ready. It tells nobody of a failure.
    pub fn outcome(self) -> Result<Arrival, Arc<Check>> {
        self.request.outcome(self.reply)
    }

    /// The same, with the elements copied out.
    pub fn into_array(self) -> Result<HostArray, Arc<Check>> {
        let site = self.request.site;
        self.outcome()?.into_array().map_err(|error| Check::failed(Order::next(), site, error))
    }
}

impl Arrival {
    /// Copies the elements into `out`, which must have their size.
    pub fn copy_to(&self, out: &mut [u8]) -> Result<()> {
        match &self.delivery {
            Delivery::Host(bytes) => bytes.read_at(0, out),
            Delivery::Device(download, _) => download.read_at(0, out),
            Delivery::Nothing | Delivery::Fence(_) | Delivery::Loan(..) => Ok(()),
        }
    }

    /// The elements, as a vector of any type that their bytes fill.
    pub fn to_vec<T: bytemuck::Pod>(&self) -> Result<Vec<T>> {
        let bytes = numel(&self.shape) * self.dtype.size();
        let refused = |()| -> Error { err!(OutOfMemory, "the host has no room for a copy of {bytes} bytes") };
        let mut out = bytemuck::allocation::try_zeroed_vec(bytes / size_of::<T>()).map_err(refused)?;
        latens_ir::host_copy::ask_for_huge_pages(&mut out);
        self.copy_to(bytemuck::cast_slice_mut(&mut out)).map(|()| out)
    }

    /// The elements, with their shape and dtype.
    pub fn into_array(self) -> Result<HostArray> {
        Ok(HostArray { bytes: self.to_vec()?, shape: self.shape, dtype: self.dtype })
    }

    /// The storage of a read that wanted it.
    pub(crate) fn into_storage(self) -> Option<Arc<Storage>> {
        if let Delivery::Loan(_, storage) = self.delivery { Some(storage) } else { None }
    }

    /// The elements, as an upload to another device.
    pub(crate) fn into_upload(self, site: Site, order: Order) -> Box<Upload> {
        let (source, lender): (Box<dyn HostSource>, _) = match self.delivery {
            Delivery::Host(bytes) => (Box::new(bytes), None),
            Delivery::Device(download, storage) => (download, Some(storage)),
            Delivery::Nothing | Delivery::Fence(_) | Delivery::Loan(..) => (Box::new(Vec::<u8>::new()), None),
        };
        Box::new(Upload { source, _lender: lender, site, order })
    }
}
