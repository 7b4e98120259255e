//! Whatever a caller passes, the answer is a result or an error that is not `Internal`.

mod arguments;
mod calls;
mod einsum;
mod limits;
mod outcome;
mod parsers;
mod surface;
mod sweep;
