//! The runtime. A [`Value`] records ops into its [`Device`]'s open window. Closed windows go to the device's worker
//! thread, which plans and dispatches them, and answers reads.

pub mod call;
mod explain;
mod faults;
mod graph;
#[cfg(test)]
mod handoff;
mod hardware;
mod level;
mod open;
mod record;
mod size;
mod stats;
mod summary;
mod sync;
mod trace;
mod wait;
mod worker;

pub use explain::ExplainedLaunch;
pub use faults::Fault;
pub use hardware::Hardware;
pub use level::AsyncLevel;
pub use record::{
    Arrival, Device, Guard, HostArray, HostBytes, Input, Loan, Pause, Readback, Transport, Value, stop_releasing,
};
pub use size::parse_size;
pub use stats::Stats;
