//! Clipping of gradients.

use latens_ir::ensure;

use crate::params::leaves;
use crate::record::call;
use crate::{DType, Params, Result, Tensor};

/// What PyTorch adds to the norm before it divides by it.
const NORM_MARGIN: f64 = 1e-6;

/// Scales `grads` down, if need be, so that their joint 2-norm is at most `max_norm`. It gives the norm that they had,
/// in `F32` unless one is `F64`. Nothing waits for it.
#[track_caller]
pub fn clip_grad_norm<G: Params + ?Sized>(grads: &mut G, max_norm: f64) -> Result<Tensor> {
    call("clip_grad_norm", || {
        ensure!(max_norm >= 0.0, InvalidArgument, "the largest norm is {max_norm}, but must be 0 or more");
        let grads =
            Vec::from_iter(leaves(grads, false).into_iter().filter(|leaf| !leaf.is_buffer).map(|leaf| leaf.tensor));
        let mut dtype = DType::F32;
        let mut norms = Vec::new();
        for grad in &grads {
            ensure!(grad.dtype().part().is_float(), DType, "a gradient holds {}, not floats", grad.dtype());
            dtype = dtype.promote(grad.dtype().part());
            norms.push(grad.cast(grad.dtype().widened())?.norm(..)?.cast(DType::F64)?);
        }
        ensure!(!norms.is_empty(), InvalidArgument, "there are no gradients");
        let norm = Tensor::stack(norms, 0)?.norm(..)?;
        let factor = (max_norm / (&norm + NORM_MARGIN)).minimum(1)?;
        for grad in grads {
            *grad = (&*grad * factor.cast(grad.dtype().part().widened())?).cast(grad.dtype())?;
        }
        norm.cast(dtype)
    })
}
