//! Ops that cannot be recorded yet, because they need a shape or a value that the host lacks.
//!
//! Such an op is a closure. At level 2 it is queued, and the worker runs it once what it needs has
//! arrived. At the lower levels the caller waits and runs it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use latens_ir::backend::Fence;
use latens_ir::{DType, Result, Site};
use oneshot::Sender;

use crate::call;
use crate::device::Device;
use crate::failure::{Check, Order, Taint};
use crate::level::AsyncLevel;
use crate::readback::{HostArray, Readback, Reply, Want};
use crate::sync::{AtomicBool, fence};
use crate::value::{Placed, Source, Value};

/// Records an op on a device, given its inputs with their shapes and the arrays that it asked for.
/// It must use no other device or value.
pub type Expand = Box<dyn FnOnce(&Device, &[Value], Vec<HostArray>) -> Result<Vec<Value>> + Send>;

/// A fence behind all work, and the checks that may have failed.
pub type SyncReply = (Result<Arc<dyn Fence>>, Vec<Arc<Check>>);

/// The result of a deferred op.
#[derive(Default)]
pub struct Promise {
    /// The failure, if the result never gets a shape.
    outcome: OnceLock<Result<Placed, Taint>>,
    /// Whether a user has waited for it.
    seen: AtomicBool,
    dropped: AtomicBool,
}

impl Promise {
    pub fn outcome(&self) -> Option<&Result<Placed, Taint>> {
        self.outcome.get()
    }

    pub fn placed(&self) -> Option<&Placed> {
        self.outcome.get()?.as_ref().ok()
    }

    pub fn seen(&self) -> Option<&Placed> {
        self.placed().filter(|_| self.seen.load(SeqCst))
    }

    pub fn mark_seen(&self) {
        self.seen.store(true, SeqCst);
    }

    pub fn fulfil(&self, outcome: Result<Placed, Taint>) {
        _ = self.outcome.set(outcome);
        self.pass_drop_on();
    }

    pub fn drop_storage(&self) {
        self.dropped.store(true, SeqCst);
        self.pass_drop_on();
    }

    fn pass_drop_on(&self) {
        fence(SeqCst);
        if let Some(placed) = self.placed().filter(|_| self.dropped.swap(false, SeqCst)) {
            placed.node.drop_storage();
        }
    }
}

/// What to do once a deferred op's inputs have shapes.
pub enum Action {
    /// Fulfil the promises.
    Expand(Expand, Vec<Arc<Promise>>),
    /// Read the one input.
    Read(Want, Sender<Reply>),
    /// Answer, once all that was recorded earlier has been dispatched.
    Sync(Sender<SyncReply>),
}

pub struct Deferred {
    pub site: Site,
    pub order: Order,
    pub inputs: Vec<Source>,
    pub arrays: Vec<Readback>,
    pub action: Action,
}

impl Deferred {
    pub fn request(inputs: Vec<Source>, action: Action) -> Deferred {
        Deferred { site: call::site(), order: Order::next(), inputs, arrays: Vec::new(), action }
    }
}

impl Value {
    /// Records an op on `device` that needs the shapes of `inputs` and the elements of `arrays`,
    /// and that gives results of `dtypes`. If those are all at hand, it runs at once.
    pub fn defer(
        device: &Device,
        inputs: &[&Value],
        arrays: &[&Value],
        dtypes: &[DType],
        expand: Expand,
    ) -> Result<Vec<Value>> {
        inputs.iter().chain(arrays).try_for_each(|value| value.check())?;
        let at_hand = inputs.iter().all(|value| value.seen().is_some()) && arrays.iter().all(|value| value.is_known());
        let arrays = arrays.iter().map(|value| value.fetch()).collect::<Result<Vec<_>>>()?;
        if at_hand || device.async_level() != AsyncLevel::Deferred {
            let inputs =
                inputs.iter().map(|&value| value.placed().map(|_| value.clone())).collect::<Result<Vec<_>>>()?;
            let arrays = arrays.into_iter().map(|array| array.wait()?.into_array()).collect::<Result<_>>()?;
            return expand(device, &inputs, arrays);
        }
        let promises: Vec<Arc<Promise>> = dtypes.iter().map(|_| Arc::default()).collect();
        let promised = |(promise, &dtype): (&Arc<Promise>, &DType)| Value {
            device: device.clone(),
            dtype,
            source: Source::Promised(promise.clone()),
        };
        let results = promises.iter().zip(dtypes).map(promised).collect();
        let inputs = inputs.iter().map(|value| value.source.clone()).collect();
        device.admit().defer(Deferred { arrays, ..Deferred::request(inputs, Action::Expand(expand, promises)) });
        Ok(results)
    }
}
