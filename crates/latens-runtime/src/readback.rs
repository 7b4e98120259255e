//! Reads. The worker starts the transfer and answers at once; the reader waits for the device.

use std::future::Future;
use std::ops::Range;
use std::sync::Arc;

use latens_ir::backend::{Backend, Download, Fence};
use latens_ir::layout::numel;
use latens_ir::number::bits_of;
use latens_ir::{DType, Dims, Error, Number, Result, Site, err};

use oneshot::{Receiver, Sender, TryRecvError};

use crate::deferred::{Action, Deferred, Promise};
use crate::device::Shared;
use crate::failure::{Check, Order, Taint};
use crate::node::{Handle, Origin};
use crate::storage::Storage;
use crate::sync::poll_until;
use crate::trace::{self, Label};
use crate::value::{Source, Value};
use crate::{call, worker};

/// How much of a tensor a reader wants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Want {
    Shape,
    /// To know that it has been computed.
    Done,
    Bytes,
}

/// A request for a node.
pub(crate) struct Read {
    pub node: Handle,
    pub shape: Dims,
    /// The bytes to fetch, if any.
    pub range: Option<Range<usize>>,
    pub site: Site,
    pub reply: Sender<Reply>,
}

impl Read {
    /// Lets go of the node first, so that the reader finds its own handle to be the last.
    pub fn answer(self, reply: Reply) {
        drop(self.node);
        _ = self.reply.send(reply);
    }
}

/// The worker's answer.
#[derive(Default)]
pub(crate) struct Reply {
    pub shape: Dims,
    pub taint: Taint,
    pub delivery: Delivery,
}

/// Where the data of a reply is.
#[derive(Default)]
pub(crate) enum Delivery {
    #[default]
    Nothing,
    Host(Vec<u8>),
    /// Only the moment at which it has been computed.
    Fence(Arc<dyn Fence>),
    /// The storage is held so that nothing overwrites it.
    Device(Arc<Storage>, Box<dyn Download>),
}

impl Delivery {
    fn is_done(&self) -> Result<bool> {
        match self {
            Self::Nothing | Self::Host(_) => Ok(true),
            Self::Fence(fence) => fence.is_done(),
            Self::Device(_, download) => download.is_done(),
        }
    }
}

/// A read that has been submitted.
pub struct Readback {
    shared: Arc<Shared>,
    dtype: DType,
    site: Site,
    answer: Receiver<Reply>,
    reply: Option<Reply>,
    /// Its shape counts as known once a user has waited for this read.
    promise: Option<Arc<Promise>>,
}

/// A read that has succeeded, and whose bytes can now be copied out.
pub struct Arrival {
    /// The tensor's shape.
    pub shape: Dims,
    dtype: DType,
    pub(crate) delivery: Delivery,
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

    /// Submits a read now, and passes its outcome to `finish` on another thread.
    pub fn fetch_then<T: Send + 'static, F: FnOnce(Arrival) -> Result<T> + Send + 'static>(
        &self,
        finish: F,
    ) -> Result<impl Future<Output = Result<T>> + Send + use<T, F>> {
        let (mut readback, (sender, outcome)) = (self.fetch()?, oneshot::channel());
        let (shared, promise) = (readback.shared.clone(), readback.promise.take());
        self.device.run_errand(Box::new(move || {
            if !sender.is_closed() {
                _ = sender.send(readback.outcome().map(finish));
            }
        }))?;
        // The user learns of a failure or a shape only by awaiting the future.
        Ok(async move {
            let outcome = outcome.await.map_err(|_| shared.unanswered())?;
            promise.inspect(|promise| promise.mark_seen());
            outcome.map_err(|check| check.tell(None))?
        })
    }

    pub(crate) fn read(&self, want: Want) -> Result<Readback> {
        self.check()?;
        let (reply, answer) = oneshot::channel();
        let mut promise = None;
        match &self.source {
            Source::Promised(promised) if promised.seen().is_none() => {
                self.device.admit().request(Deferred::request(vec![self.source.clone()], Action::Read(want, reply)));
                promise = Some(promised.clone());
            }
            _ => self.read_placed(want, &mut Some(reply))?,
        }
        let shared = self.device.state().clone();
        Ok(Readback { shared, dtype: self.dtype, site: call::site(), answer, reply: None, promise })
    }

    /// `reply` is taken, unless this fails.
    pub(crate) fn read_placed(&self, want: Want, reply: &mut Option<Sender<Reply>>) -> Result<()> {
        let (placed, size) = (self.placed()?, self.dtype.size());
        let shape = Dims::from_slice(placed.shape());
        let count = numel(&shape);
        if want == Want::Shape {
            _ = reply.take().map(|reply| reply.send(Reply { shape, ..Reply::default() }));
        } else if let Some(lanes) = placed.known(&shape) {
            let bytes = lanes[..count].iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect();
            _ = reply
                .take()
                .map(|reply| reply.send(Reply { shape, taint: Taint::default(), delivery: Delivery::Host(bytes) }));
        } else if want == Want::Bytes && placed.layout().is_some_and(|layout| !layout.is_contiguous()) {
            self.copy()?.read_placed(want, reply)?;
        } else if let Some(reply) = reply.take() {
            let start = placed.layout().map_or(0, |layout| layout.offset) * size;
            let range = (want == Want::Bytes && count > 0).then_some(start..start + count * size);
            self.device.admit().read(Read { node: placed.node.clone(), shape, range, site: call::site(), reply });
        }
        Ok(())
    }
}

impl Readback {
    /// Waits, on behalf of a user.
    pub fn wait(self) -> Result<Arrival> {
        self.wait_since(None)
    }

    /// A failure that was recorded after `since` is the call's own, and so is not deferred.
    pub(crate) fn wait_since(mut self, since: Option<Order>) -> Result<Arrival> {
        let (promise, outcome) = (self.promise.take(), self.outcome());
        promise.inspect(|promise| promise.mark_seen());
        outcome.map_err(|check| check.tell(since))
    }

    /// Whether [`outcome`](Self::outcome) would return at once.
    pub(crate) fn is_ready(&mut self) -> bool {
        let reply = match self.reply.take().map_or_else(|| self.answer.try_recv(), Ok) {
            Ok(reply) => self.reply.insert(reply),
            Err(error) => return error == TryRecvError::Disconnected,
        };
        reply.delivery.is_done().unwrap_or(true) && reply.taint.is_settled()
    }

    /// Waits, and tells nobody of a failure.
    pub(crate) fn outcome(self) -> Result<Arrival, Arc<Check>> {
        let failed = |error| Check::failed(Order::next(), self.site, error);
        let _span = trace::span(|| Label::new("wait", format!("{} at {}", self.site.op, self.site.location)));
        let reply = self.reply.or_else(|| worker::await_answer(self.answer, self.shared.hardware.patience()));
        let Reply { shape, taint, delivery } = reply.ok_or_else(|| failed(self.shared.unanswered()))?;
        let arrived = poll_until(|| delivery.is_done());
        trace::collect();
        match taint.wait() {
            Some(check) => Err(check.clone()),
            None => arrived.map(|()| Arrival { shape, dtype: self.dtype, delivery }).map_err(failed),
        }
    }

    /// Waits, and gives the bytes for an upload by `backend`. It tells nobody of a failure.
    pub(crate) fn origin(self, backend: &dyn Backend) -> Result<Origin, Arc<Check>> {
        let site = self.site;
        match self.outcome()? {
            Arrival { delivery: Delivery::Device(storage, download), .. } if backend.can_adopt(&*download) => {
                Ok(Origin::Peer(storage, download))
            }
            arrival => (arrival.to_vec::<u8>().map(|bytes| Origin::Host(Box::new(bytes))))
                .map_err(|error| Check::failed(Order::next(), site, error)),
        }
    }

    /// Waits and copies the elements out, and tells nobody of a failure.
    pub(crate) fn array(self) -> Result<HostArray, Arc<Check>> {
        let site = self.site;
        self.outcome()?.into_array().map_err(|error| Check::failed(Order::next(), site, error))
    }
}

impl Arrival {
    /// Copies the elements into `out`, which must have their size.
    pub fn copy_to(&self, out: &mut [u8]) -> Result<()> {
        match &self.delivery {
            Delivery::Host(bytes) => out.copy_from_slice(bytes),
            Delivery::Device(storage, download) => download.read(&*storage.memory, out)?,
            Delivery::Nothing | Delivery::Fence(_) => {}
        }
        Ok(())
    }

    /// The elements, as a vector of any type that their bytes fill.
    pub fn to_vec<T: bytemuck::Pod>(&self) -> Result<Vec<T>> {
        let bytes = numel(&self.shape) * self.dtype.size();
        let refused = |()| -> Error { err!(OutOfMemory, "the host has no room for a copy of {bytes} bytes") };
        let mut out = bytemuck::allocation::try_zeroed_vec(bytes / size_of::<T>()).map_err(refused)?;
        self.copy_to(bytemuck::cast_slice_mut(&mut out)).map(|()| out)
    }

    /// The elements, with their shape and dtype.
    pub fn into_array(self) -> Result<HostArray> {
        Ok(HostArray { bytes: self.to_vec()?, shape: self.shape, dtype: self.dtype })
    }
}
