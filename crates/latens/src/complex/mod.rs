//! Complex tensors. Each is a pair of real ones, and its ops are recorded as ops on those.
//!
//! So the runtime and the back ends know no complex dtype, and fusion, sharding and recompute work as they do for any
//! tensor. The gradients of the two parts are the parts of PyTorch's gradient.

mod arithmetic;
mod elementwise;
mod fourier;
mod frequencies;
mod functions;
mod gradient;
mod hermitian;
mod host;
mod linalg;
mod pair;
mod reduce;
mod split;

pub(crate) use self::arithmetic::{are_close, sign};
pub(crate) use self::elementwise::map;
pub(crate) use self::functions::power;
pub(crate) use self::gradient::{Pullback, with_rule};
pub(crate) use self::hermitian::eigh;
pub(crate) use self::host::{interleave, upload};
pub(crate) use self::linalg::{polar, solve, solve_triangular};
pub(crate) use self::pair::{from_number, known_shape, pair};
pub(crate) use self::reduce::{product, with_slopes_of_norm};
pub(crate) use self::split::{admit, are_plain, bilinear, defer, flattened, partwise, record, refusal, regrouped};
