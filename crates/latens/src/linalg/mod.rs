//! Linear algebra: the types that [`Tensor`](crate::Tensor)'s factorisations take and give.
//!
//! Every method takes a matrix or a stack of them, over leading axes. `F16` and `BF16` are computed
//! as `F32`; integers and bools are computed as `F64` and give `F32`. A matrix with a NaN or an
//! infinity, or one that has no such factorisation, is a deferred
//! [`Linalg`](crate::ErrorKind::Linalg) failure that names it.

mod decompose;
mod determinant;
mod dither;
mod exponential;
mod factor_gradients;
mod fallible;
mod gradients;
mod householder;
mod lstsq;
mod lstsq_gradients;
mod lu;
mod mixer;
mod orthogonalize;
mod pivoted;
mod polar;
mod pseudo_inverse;
mod qdwh;
mod scaling;
mod singular;
mod solve;
mod stack;
mod system;
mod tiny;

pub use decompose::{Eigh, Qr, Svd};
pub use determinant::Slogdet;
pub(crate) use factor_gradients::{over, tie, without_slope_at_ties};
pub use lstsq::Lstsq;
pub use pivoted::Plu;
pub use polar::{Polar, PolarMethod, PolarOptions};
pub use solve::Triangle;
