//! The planner: a pure function from a window's graph to the launches that compute it.

#![forbid(unsafe_code)]

mod assembly;
mod bundle;
mod domain;
mod donors;
mod fuse;
mod graph;
mod group;
mod lower;
mod options;
mod overlap;
mod plan;
mod rematerialise;
mod resize;
mod rewrite;
mod role;
mod siblings;
mod stage;
mod step;
mod unfused;
mod update;
mod written;

pub use graph::{Demand, Graph, NewOp, OffsetId, Op, OpKind, Operand, ScalarId, Sizes, Structure, ValueId};
pub use group::Ending;
pub use options::{Fusion, Options};
pub use plan::{Plan, plan};
pub use resize::{OffsetFacts, Resized, Resizer};
pub use rewrite::{Anchors, FoldOrder, Origin, Rewrite, can_cut, is_worth_rewriting, rewrite};
pub use stage::{Block, Home, Stage, max_stage_bytes};
pub use step::{BaseCopy, Output, ScalarSource, Step};
pub use written::Unwritten;
