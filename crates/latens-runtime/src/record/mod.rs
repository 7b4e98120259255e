//! The callers' side of a device: values, the recording of their ops, and reads. It hands [`Job`]s to a worker, and
//! knows nothing else of it.

mod apply;
mod cuts;
mod deferred;
mod device;
mod exchange;
mod futures;
mod history;
mod job;
mod lending;
mod pressure;
mod readback;
mod recent;
mod recorder;
mod transfer;
mod value;

pub use self::apply::{Guard, Input};
pub use self::deferred::{Action, Deferred, Expand, Promise};
pub use self::device::{Device, Pause, Shared};
pub use self::exchange::{Exchange, Transport};
pub use self::job::{Job, MemoryPolicy, Submission, SyncReply};
pub use self::lending::{Loan, stop_releasing};
pub use self::pressure::Charge;
pub use self::readback::{Arrival, Delivery, HostArray, Read, Readback, Reply};
pub use self::transfer::{Target, Transfer};
pub use self::value::{HostBytes, Value};
pub(crate) use self::value::{Placed, Source};
