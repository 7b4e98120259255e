//! Takes part in a collective. The worker waits for the device first, so that it can tell the other ranks
//! of any failure before a byte moves.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use latens_ir::Result;
use latens_ir::backend::poll_until;
use latens_ir::parcel::Parcel;

use super::Worker;
use crate::exchange::Exchange;
use crate::failure::Taint;
use crate::storage::Storage;
use crate::trace::{self, Label};

impl Worker {
    pub(super) fn run_exchange(&mut self, exchange: Exchange) {
        self.finish_stalled();
        let mut storages = Vec::new();
        let parcels = self.parcels(&exchange, &mut storages).map_err(|error| error.at(exchange.site));
        let Exchange { sends, receives, courier, site, order } = exchange;
        let _span = trace::span(|| Label::new("collective", format!("{} at {}", site.op, site.location)));
        let outcome = courier(parcels);
        drop(sends);
        if let Err(error) = outcome {
            let failure = self.checks.fail(order, error.site().unwrap_or(site), error);
            return receives.iter().for_each(|(_, node)| node.state.lock().taint = failure.clone());
        }
        for ((_, node), storage) in receives.iter().zip(storages) {
            storage.epoch.store(self.epochs.current(), Relaxed);
            self.evictable.fill(node, storage);
        }
    }

    /// What is to be sent and received, once the device is idle. `storages` gets the latter's memory.
    fn parcels(&mut self, exchange: &Exchange, storages: &mut Vec<Arc<Storage>>) -> Result<[Vec<Parcel>; 2]> {
        let taints = exchange.sends.iter().map(|(_, node, _)| node.state.lock().taint.clone());
        // The collective's own failure stands for this one from now on.
        if let Some(check) = taints.fold(Taint::default(), |all, taint| all.join(&taint)).wait() {
            return Err(check.tell(None));
        }
        let [mut sends, mut receives] = [Vec::new(), Vec::new()];
        for (rank, node, range) in &exchange.sends {
            sends.push(Parcel::new(*rank, self.make_resident(node)?, range.clone()));
        }
        for (rank, node) in &exchange.receives {
            let storage = self.allocate(node.bytes(), None)?;
            receives.push(Parcel::new(*rank, storage.clone(), 0..node.bytes()));
            storages.push(storage);
        }
        let fence = self.backend.fence()?;
        poll_until(|| fence.is_done()).map(|()| [sends, receives])
    }
}
