//! A tensor, as the runtime sees it: a view of a node, a promise of one, or an error.

use std::borrow::Cow;
use std::sync::Arc;

use latens_cpu::{HOST_ELEMENTS, HostLanes};
use latens_ir::layout::{check_shape, is_same, numel};
use latens_ir::memory::HostSource;
use latens_ir::number::bits_of;
use latens_ir::{DType, Dims, Error, Layout, Result, ensure, err};

use super::deferred::Promise;
use super::device::Device;
use super::readback::Want;
use crate::call;
use crate::graph::{Handle, Node, Order, Residence, Upload};
use crate::level::AsyncLevel;

/// Bytes on the host that wait to be uploaded.
pub type HostBytes = Box<dyn AsRef<[u8]> + Send + Sync>;

struct InMemory(HostBytes);

impl HostSource for InMemory {
    fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&(*self.0).as_ref()[offset..][..out.len()]);
        Ok(())
    }
}

/// Data that cannot be read, for tests.
struct Unreadable;

impl HostSource for Unreadable {
    fn read_at(&self, _: usize, _: &mut [u8]) -> Result<()> {
        Err(err!(Device, "this failure was simulated"))
    }
}

/// A view of a node.
#[derive(Clone)]
pub(crate) struct Placed {
    pub node: Handle,
    /// `None` for the whole node.
    pub view: Option<Arc<View>>,
}

pub(crate) struct View {
    pub layout: Layout,
    /// Whether host compute has followed the node's known value into this view.
    is_known: bool,
}

impl Placed {
    pub fn whole(node: Handle) -> Placed {
        Placed { node, view: None }
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout().map_or(&self.node.shape, |layout| &layout.shape)
    }

    #[inline]
    pub fn layout(&self) -> Option<&Layout> {
        self.view.as_ref().map(|view| &view.layout)
    }

    /// Whether `layout` is that of the whole node.
    #[inline]
    pub fn is_filled_by(&self, layout: &Layout) -> bool {
        layout.offset == 0 && is_same(&layout.shape, &self.node.shape) && layout.is_contiguous()
    }

    #[inline]
    pub fn full_layout(&self) -> Cow<'_, Layout> {
        self.layout().map_or_else(|| Cow::Owned(Layout::contiguous(&self.node.shape)), Cow::Borrowed)
    }

    #[inline]
    pub fn is_known(&self) -> bool {
        self.node.known.is_some() && self.view.as_ref().is_none_or(|view| view.is_known)
    }

    /// The known elements, broadcast to `shape`.
    pub fn known(&self, shape: &[usize]) -> Option<HostLanes> {
        let lanes = self.node.known.as_ref()?;
        let count = numel(shape);
        let layout = self.full_layout().broadcast(shape).ok().filter(|_| self.is_known() && count <= HOST_ELEMENTS)?;
        self.node.mark_used();
        Some(std::array::from_fn(|at| if at < count { lanes[layout.position(at)] } else { 0 }))
    }
}

/// What stands behind a value. Neither this nor anything in it keeps a device alive.
#[derive(Clone)]
pub(crate) enum Source {
    Placed(Placed),
    /// The result of a deferred op.
    Promised(Arc<Promise>),
    /// An operator's error.
    Failed(Error),
}

/// A tensor.
#[derive(Clone)]
pub struct Value {
    pub(crate) device: Device,
    pub(crate) dtype: DType,
    pub(crate) source: Source,
    pub(crate) provenance: Provenance,
}

/// What gradients need to know of how a value was made. It is the same at every async level.
#[derive(Clone, Copy, Default)]
pub(crate) struct Provenance {
    /// Whether its node is the result of an `UpdateSlice`.
    pub is_update: bool,
    /// Whether it was made from a value whose shape depends on data, and so may have been deferred.
    pub is_shaped_by_data: bool,
}

impl Value {
    /// A tensor with these row-major bytes.
    pub fn upload(device: &Device, dtype: DType, shape: &[usize], bytes: HostBytes) -> Result<Value> {
        check_shape(shape)?;
        let count = numel(shape);
        let given = (*bytes).as_ref().len() / dtype.size();
        ensure!(given == count, Shape, "{given} elements do not fill shape {shape:?}, which has {count}");
        Value::upload_from(device, dtype, shape, Box::new(InMemory(bytes)))
    }

    /// A tensor whose row-major bytes the worker reads from `source`. An error there fails the tensor.
    pub fn upload_from(device: &Device, dtype: DType, shape: &[usize], source: Box<dyn HostSource>) -> Result<Value> {
        check_shape(shape)?;
        if numel(shape) > HOST_ELEMENTS {
            return Value::staged(device, dtype, shape, source);
        }
        let bytes = &mut [0; size_of::<HostLanes>()][..numel(shape) * dtype.size()];
        source.read_at(0, bytes)?;
        let mut lanes = HostLanes::default();
        lanes.iter_mut().zip(bytes.chunks_exact(dtype.size())).for_each(|(lane, element)| *lane = bits_of(element));
        Ok(Value::known(device, dtype, shape.into(), lanes))
    }

    /// An `F32` scalar that fails on the worker.
    pub fn fault(device: &Device) -> Result<Value> {
        Value::staged(device, DType::F32, &[], Box::new(Unreadable))
    }

    /// The result of an operator that has failed.
    pub fn failed(device: &Device, dtype: DType, error: Error) -> Value {
        Value { device: device.clone(), dtype, source: Source::Failed(error), provenance: Provenance::default() }
    }

    pub(crate) fn known(device: &Device, dtype: DType, shape: Dims, lanes: HostLanes) -> Value {
        let mut node = Node::new(shape, dtype, Residence::Absent);
        node.known = Some(Box::new(lanes));
        Value::whole(device, Handle::new(node))
    }

    fn staged(device: &Device, dtype: DType, shape: &[usize], source: Box<dyn HostSource>) -> Result<Value> {
        Value::recorded(device, || {
            let upload = Box::new(Upload { source, _lender: None, site: call::site(), order: Order::next() });
            let node = Handle::new(Node::new(shape.into(), dtype, Residence::Staged(upload)));
            device.admit().upload(&node);
            node
        })
    }

    /// The value of the node that `record` records. At level 0 it has been computed.
    #[inline]
    pub(crate) fn recorded(device: &Device, record: impl FnOnce() -> Handle) -> Result<Value> {
        let since = (device.async_level() == AsyncLevel::Sync).then(Order::next);
        let value = Value::whole(device, record());
        if since.is_some() {
            value.read(Want::Done)?.wait_since(since)?;
        }
        Ok(value)
    }

    #[inline]
    pub(crate) fn whole(device: &Device, node: Handle) -> Value {
        Value::of(device, Placed::whole(node))
    }

    #[inline]
    pub(crate) fn of(device: &Device, placed: Placed) -> Value {
        Value {
            device: device.clone(),
            dtype: placed.node.dtype,
            source: Source::Placed(placed),
            provenance: Provenance::default(),
        }
    }

    /// Its device.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its dtype.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the error of a value that failed at recording.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if let Source::Failed(error) = &self.source { Err(error.clone()) } else { Ok(()) }
    }

    /// Its shape, if inference gave it or a caller has waited for it.
    #[inline]
    pub fn known_shape(&self) -> Option<&[usize]> {
        self.seen().map(Placed::shape)
    }

    /// Its shape, after waiting for it if need be.
    #[inline]
    pub fn shape(&self) -> Result<&[usize]> {
        self.placed().map(Placed::shape)
    }

    /// Where its elements lie in its node.
    #[inline]
    pub fn layout(&self) -> Result<Cow<'_, Layout>> {
        self.placed().map(Placed::full_layout)
    }

    /// The same, if it is known to be other than the whole node's.
    #[inline]
    pub fn view_layout(&self) -> Option<&Layout> {
        self.seen()?.layout()
    }

    /// Whether it is all of its node, in row-major order.
    pub fn fills_node(&self) -> Result<bool> {
        let Placed { node, view } = self.placed()?;
        Ok(view.as_ref().is_none_or(|view| view.layout.is_contiguous() && view.layout.numel() == numel(&node.shape)))
    }

    /// Whether both are views of one node.
    pub fn shares_node(&self, other: &Value) -> bool {
        self.seen().zip(other.seen()).is_some_and(|(own, other)| Arc::ptr_eq(&own.node, &other.node))
    }

    /// If it views the result of an `UpdateSlice`: the number of its elements, and of that result's.
    #[inline]
    pub fn share_of_update(&self) -> Option<[usize; 2]> {
        self.seen()
            .filter(|_| self.provenance.is_update)
            .map(|placed| [numel(placed.shape()), numel(&placed.node.shape)])
    }

    /// Whether it was made from a value whose shape depends on data.
    #[inline]
    pub fn is_shaped_by_data(&self) -> bool {
        self.provenance.is_shaped_by_data
    }

    /// Notes that it was.
    pub fn note_shaped_by_data(&mut self) {
        self.provenance.is_shaped_by_data = true;
    }

    /// Whether its elements are known on the host.
    #[inline]
    pub fn is_known(&self) -> bool {
        self.seen().is_some_and(Placed::is_known)
    }

    /// Another view of the same node. `layout` must have been derived from this one's.
    #[inline]
    pub fn view(&self, layout: Layout) -> Result<Value> {
        let placed = self.placed()?;
        let is_known = placed.is_known() && self.device.host_compute() && layout.numel() <= HOST_ELEMENTS;
        let is_whole = placed.is_filled_by(&layout);
        let view = (!is_whole || is_known != placed.node.known.is_some()).then(|| Arc::new(View { layout, is_known }));
        let source = Source::Placed(Placed { node: placed.node.clone(), view });
        Ok(Value { device: self.device.clone(), dtype: self.dtype, source, provenance: self.provenance })
    }

    /// Frees its node's bytes, if they can be made again.
    pub fn drop_storage(&self) -> Result<()> {
        self.check()?;
        ensure!(
            self.device.drop_enabled(),
            InvalidArgument,
            "drop is off for this device; call set_drop_enabled(true) before making the tensor"
        );
        match &self.source {
            Source::Placed(placed) => placed.node.drop_storage(),
            Source::Promised(promise) => promise.drop_storage(),
            Source::Failed(_) => {}
        }
        Ok(())
    }

    /// Whether its elements are in memory now, and have not been dropped.
    pub fn is_resident(&self) -> bool {
        let placed = if let Source::Promised(promise) = &self.source { promise.placed() } else { self.seen() };
        placed.is_some_and(|Placed { node, .. }| {
            !node.uses().is_dropped() && (node.known.is_some() || node.is_resident())
        })
    }

    /// What recording may know of it, whatever the worker has done meanwhile.
    #[inline]
    pub(crate) fn seen(&self) -> Option<&Placed> {
        match &self.source {
            Source::Placed(placed) => Some(placed),
            Source::Promised(promise) => promise.seen(),
            Source::Failed(_) => None,
        }
    }

    #[inline]
    pub(crate) fn placed(&self) -> Result<&Placed> {
        self.seen().map_or_else(|| self.wait_for_shape(), Ok)
    }

    #[cold]
    fn wait_for_shape(&self) -> Result<&Placed> {
        self.read(Want::Shape)?.wait()?;
        self.seen().ok_or_else(|| self.device.state().unanswered())
    }
}
