//! The methods of [`Tensor`](crate::Tensor) that record ops, by topic.

mod elementwise;
mod index;
mod make;
mod map;
mod operators;
mod product;
mod reduce;
mod view;
