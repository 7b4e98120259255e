//! The planner: a pure function from a window's graph to the launches that compute it.
//!
//! [`Graph::merge_repeats`] looks at values. After it, [`plan`] sees only the graph's
//! [`Structure`], which therefore serves as the key of a plan cache.

#![forbid(unsafe_code)]

mod borrow;
mod domain;
mod fuse;
mod graph;
mod lanes;
mod lower;
mod merge;
mod role;
mod schedule;
mod steps;
mod whole;
mod written;

pub use graph::{Demand, Fusion, Graph, Op, OpKind, Operand, Options, ScalarId, Structure, ValueId, ViewId};
pub use schedule::{Block, Home, Schedule, schedule};
pub use steps::{Output, Plan, ScalarSource, Seed, Step, Unwritten, plan};
