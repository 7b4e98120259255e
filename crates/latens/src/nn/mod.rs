//! Neural networks: attention, convolution, losses and layers.
//!
//! Shapes, defaults, field names and initial values are PyTorch's. A layer is a plain struct that derives
//! [`Params`](crate::Params), so a model that is made of layers can load a file that PyTorch has saved.
//!
//! ```
//! use latens::{DType, Device, Tensor, grad, nn, optim::AdamW, random::Rng};
//!
//! let device = Device::auto()?;
//! let mut layer = nn::Linear::new(2, 3, &mut Rng::new(0), DType::F32, &device)?;
//! let (x, labels) = (Tensor::new([[1.0_f32, 0.0], [0.0, 1.0]], &device)?, Tensor::new([2, 0], &device)?);
//! let mut optimizer = AdamW::new(0.1);
//! for _ in 0..20 {
//!     let grads = grad(&layer, |layer| nn::cross_entropy(&layer.forward(&x)?, &labels))?;
//!     optimizer.step(&mut layer, &grads)?;
//! }
//! assert_eq!(layer.forward(&x)?.argmax(-1)?.to_vec::<i64>()?, [2, 0]);
//! # latens::Result::<()>::Ok(())
//! ```

mod attention;
mod cache;
pub(crate) mod channel_last;
mod conv;
mod correlation;
mod depthwise;
mod interpolate;
mod layers;
mod loss;
mod lstm;
mod norms;
mod pool;
mod rope;
mod sliding;
mod small_pool;

pub use attention::{AttentionOptions, attention};
pub use cache::KvCache;
pub use conv::{ConvOptions, conv, conv_transpose};
pub use interpolate::{InterpolateOptions, Interpolation, interpolate};
pub use layers::{Conv, Embedding, Linear};
pub use loss::cross_entropy;
pub use lstm::Lstm;
pub use norms::{BatchNorm, BatchStatistics, LayerNorm, RmsNorm};
pub use pool::{PoolOptions, avg_pool, max_pool};
pub use rope::{RopeOptions, Rotation, rope};
pub use sliding::PerAxis;
