//! The methods of [`Tensor`](crate::Tensor) that record ops, by topic.

mod assemble;
mod einsum;
mod elementwise;
mod formulas;
mod index;
mod make;
mod map;
mod neural;
mod operators;
mod product;
mod reduce;
mod search;
mod selection;
mod sort;
mod view;

pub use assemble::PadMode;
pub use einsum::einsum;
pub use make::Indexing;
pub(crate) use map::encode;
pub use search::Side;
pub use selection::Unique;
