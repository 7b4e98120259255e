//! The vocabulary that the crates of `latens` share: dtypes, layouts, primitives, the kernel IR,
//! errors, and the contract of a back end.

pub mod attention;
pub mod backend;
pub mod block_cache;
pub mod convolution;
pub mod copying;
pub mod cost;
pub mod custom;
mod dtype;
mod error;
pub mod factor;
pub mod fft;
mod float8;
pub mod footprint;
pub mod host_copy;
pub mod kernel;
pub mod layout;
mod map_op;
pub mod memory;
pub mod message;
pub mod norm;
pub mod number;
mod primitive;
pub mod random;
mod signature;
pub mod task;
pub mod tiny;

pub use dtype::{DType, FloatLimits, Kind, Storage, Width};
pub use error::{AsyncError, Error, ErrorKind, Result, Site};
pub use float8::{f8e4m3, f8e5m2};
pub use layout::{Dims, Layout, Strides};
pub use map_op::MapOp;
pub use number::Number;
pub use primitive::{Axes, Primitive, ReduceOp, Results};
pub use signature::{Dispatch, Signature};
