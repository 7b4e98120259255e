//! The dependency graph as callers and the worker share it: nodes, their memory, their failures and their recipes,
//! and windows of ops over them. It knows nothing of devices, recording or the worker.

mod failure;
mod lineage;
mod node;
mod rebuild;
mod storage;
mod uses;
mod window;

pub use self::failure::{Check, Describe, Order, Taint};
pub use self::lineage::{Recipe, RecipeOp, missing_ancestors, release_sources};
pub use self::node::{Node, Residence, State, Upload};
pub use self::rebuild::{Missing, Splices};
pub use self::storage::{Ledger, Storage};
pub use self::uses::{Handle, Hold, SpareNodes};
pub use self::window::{NodeOperand, Window};
