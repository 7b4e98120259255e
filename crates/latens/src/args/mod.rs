//! The conversions behind flexible arguments. Each trait is sealed.

mod axes;
mod data;
mod element;
mod lists;
mod shape;
mod slice;

pub use axes::{Axes, Axis, Keep};
pub(crate) use axes::{AxisList, AxisNumber, list_of};
pub use data::TensorData;
pub(crate) use data::into_bytes;
pub(crate) use element::Argument;
pub use element::{Element, Operand, Scalar};
pub use lists::{Shifts, Tensors};
pub use shape::NewShape;
pub(crate) use shape::{ShapeSource, resolve_shape};
pub use slice::{Ends, SliceIndex, SliceItem, SliceRange};
pub(crate) use slice::{select_layout, select_region};
