//! The runtime. A [`Value`] records ops into its [`Device`]'s open window. Closed windows go to the
//! device's worker thread, which plans and dispatches them, and answers reads.

#![forbid(unsafe_code)]

mod apply;
pub mod call;
mod deferred;
mod device;
mod exchange;
mod explain;
mod failure;
#[cfg(test)]
mod handoff;
mod hardware;
mod level;
mod node;
mod pressure;
mod readback;
mod recorder;
mod stats;
mod storage;
mod summary;
mod sync;
mod trace;
mod value;
mod window;
mod worker;

pub use apply::{Guard, Input};
pub use device::{Device, Pause};
pub use exchange::Courier;
pub use explain::Launch;
pub use hardware::Hardware;
pub use level::AsyncLevel;
pub use readback::{Arrival, HostArray, Readback};
pub use stats::Stats;
pub use storage::parse_size;
pub use value::{HostBytes, Value};
pub use worker::Fault;
