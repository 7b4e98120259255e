//! Collectives between processes. One ends its window, and the worker takes part in it once that has run,
//! so it is never pruned, merged or recomputed, and every rank meets them in the order of recording.

use std::ops::Range;

use latens_ir::layout::numel;
use latens_ir::parcel::Parcel;
use latens_ir::{Dims, Result, Site};

use crate::call;
use crate::failure::Order;
use crate::level::AsyncLevel;
use crate::node::{Handle, Hold, Node};
use crate::readback::Want;
use crate::value::Value;

/// Does a collective, given the parcels to send and to receive, or else why this rank has none. It is called
/// in either case, since the other ranks are waiting. Its error fails all that was to be received.
pub type Courier = Box<dyn FnOnce(Result<[Vec<Parcel>; 2]>) -> Result<()> + Send>;

pub struct Exchange {
    /// Each with its rank and its bytes.
    pub sends: Vec<(usize, Handle, Range<usize>)>,
    pub receives: Vec<(usize, Hold)>,
    pub courier: Courier,
    pub site: Site,
    pub order: Order,
}

impl Value {
    /// Sends contiguous values of one dtype and device, at least one, each to its rank. Returns the values
    /// of these shapes that come from these ranks.
    pub fn exchange(sends: &[(usize, &Value)], receives: &[(usize, Dims)], courier: Courier) -> Result<Vec<Value>> {
        let (device, dtype, since) = (&sends[0].1.device, sends[0].1.dtype, Order::next());
        let send = |&(rank, value): &(usize, &Value)| {
            let placed = value.placed()?;
            let start = placed.layout().map_or(0, |layout| layout.offset) * dtype.size();
            Ok((rank, placed.node.clone(), start..start + numel(placed.shape()) * dtype.size()))
        };
        let sends = sends.iter().map(send).collect::<Result<_>>()?;
        let nodes: Vec<_> = receives.iter().map(|(_, shape)| Handle::new(Node::new(shape.clone(), dtype))).collect();
        let receives = receives.iter().zip(&nodes).map(|((rank, _), node)| (*rank, Hold::to(node))).collect();
        device.admit().exchange(Exchange { sends, receives, courier, site: call::site(), order: Order::next() });
        let values: Vec<_> = nodes.into_iter().map(|node| Value::whole(device, node)).collect();
        if let Some(value) = values.first().filter(|_| device.async_level() == AsyncLevel::Sync) {
            value.read(Want::Done)?.wait_since(Some(since))?;
        }
        Ok(values)
    }
}
