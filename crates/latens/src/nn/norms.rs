//! The layers that normalise. 16-bit floats are worked in `F32` and rounded once.

use latens_ir::ensure;

use super::layers::per_channel;
use crate::record::{call, op};
use crate::{DType, Device, Params, Result, Tensor};

/// PyTorch's defaults.
const EPSILON: f64 = 1e-5;
const MOMENTUM: f64 = 0.1;

/// [`Tensor::layer_norm`] over as many last axes as the weight has, and then a scale and a shift.
#[derive(Clone, Debug, Params)]
pub struct LayerNorm {
    /// The scale.
    pub weight: Tensor,
    /// The shift.
    pub bias: Option<Tensor>,
    /// What is added to the variance.
    #[params(skip)]
    pub eps: f64,
}

impl LayerNorm {
    /// For a last axis of `size`: ones, zeros and 1e-5.
    #[track_caller]
    pub fn new(size: usize, dtype: DType, device: &Device) -> Result<LayerNorm> {
        let weight = Tensor::ones([size], dtype, device)?;
        Ok(LayerNorm { weight, bias: Some(Tensor::zeros([size], dtype, device)?), eps: EPSILON })
    }

    /// Applies it.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let eps = self.eps;
        call("LayerNorm::forward", || {
            let scaled = normalised(x, &self.weight, move |x, axes| x.layer_norm(axes, eps))?;
            let shifted = if let Some(bias) = &self.bias { scaled + bias } else { scaled };
            shifted.cast(result_dtype(x, &self.weight))
        })
    }
}

/// [`Tensor::rms_norm`] over as many last axes as the weight has, and then a scale.
#[derive(Clone, Debug, Params)]
pub struct RmsNorm {
    /// The scale.
    pub weight: Tensor,
    /// What is added to the mean square.
    #[params(skip)]
    pub eps: f64,
}

impl RmsNorm {
    /// For a last axis of `size`: ones, and the gap above 1 in the dtype that it is worked in.
    #[track_caller]
    pub fn new(size: usize, dtype: DType, device: &Device) -> Result<RmsNorm> {
        let eps = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        Ok(RmsNorm { weight: Tensor::ones([size], dtype, device)?, eps })
    }

    /// Applies it.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let eps = self.eps;
        call("RmsNorm::forward", || {
            normalised(x, &self.weight, move |x, axes| x.rms_norm(axes, eps))?.cast(result_dtype(x, &self.weight))
        })
    }
}

fn result_dtype(x: &Tensor, weight: &Tensor) -> DType {
    x.dtype().promote(weight.dtype()).or_float()
}

/// `weight` times the `norm` of `x` over the weight's axes, in the widened dtype.
fn normalised(
    x: &Tensor,
    weight: &Tensor,
    norm: impl Fn(&Tensor, Vec<usize>) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let wide = result_dtype(x, weight).widened();
    op("normalise", [x, weight], Ok(wide), move |[x, weight]| {
        let (shape, own) = (x.shape()?, weight.shape()?);
        ensure!(shape.ends_with(own), Shape, "shape {shape:?} does not end in the layer's, {own:?}");
        Ok(norm(&x.cast(wide)?, (shape.len() - own.len()..shape.len()).collect())? * weight)
    })
}

/// Normalises each channel of `[batch, channels, ..]`, and then scales and shifts it.
///
/// [`forward`](Self::forward) is PyTorch's `eval` mode. Its `train` mode is [`forward_train`](Self::forward_train),
/// followed by [`track`](Self::track) once the gradient has been taken.
#[derive(Clone, Debug, Params)]
pub struct BatchNorm {
    /// Each channel's scale.
    pub weight: Tensor,
    /// Each channel's shift.
    pub bias: Tensor,
    /// The running mean of the batches' means.
    #[params(buffer)]
    pub running_mean: Tensor,
    /// The running mean of the batches' variances.
    #[params(buffer)]
    pub running_var: Tensor,
    /// How many batches those have seen, as an `I64`.
    #[params(buffer)]
    pub num_batches_tracked: Tensor,
    /// What is added to the variance.
    #[params(skip)]
    pub eps: f64,
    /// A new batch's share of the running means.
    #[params(skip)]
    pub momentum: f64,
}

/// What one batch tells a [`BatchNorm`] of each channel. No gradient flows through it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchStatistics {
    /// The mean.
    pub mean: Tensor,
    /// The sample variance.
    pub var: Tensor,
}

impl BatchNorm {
    /// Scales and variances of 1, shifts and means of 0, an `eps` of 1e-5 and a `momentum` of 0.1.
    #[track_caller]
    pub fn new(channels: usize, dtype: DType, device: &Device) -> Result<BatchNorm> {
        Ok(BatchNorm {
            weight: Tensor::ones([channels], dtype, device)?,
            bias: Tensor::zeros([channels], dtype, device)?,
            running_mean: Tensor::zeros([channels], dtype, device)?,
            running_var: Tensor::ones([channels], dtype, device)?,
            num_batches_tracked: Tensor::zeros([], DType::I64, device)?,
            eps: EPSILON,
            momentum: MOMENTUM,
        })
    }

    /// Normalises by the running statistics.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (dtype, eps) = (result_dtype(x, &self.weight), self.eps);
        let inputs = [x, &self.weight, &self.bias, &self.running_mean, &self.running_var];
        op("BatchNorm::forward", inputs, Ok(dtype), move |[x, weight, bias, mean, var]| {
            let spatial = spatial_axes(x, weight)?;
            let wide = |vector: &Tensor| per_channel(&vector.cast(dtype.widened())?, spatial);
            ((x - wide(mean)?) * (wide(weight)? / (wide(var)? + eps).sqrt()?) + wide(bias)?).cast(dtype)
        })
    }

    /// Normalises by the batch's own statistics, and gives those too.
    #[track_caller]
    pub fn forward_train(&self, x: &Tensor) -> Result<(Tensor, BatchStatistics)> {
        let (dtype, eps) = (result_dtype(x, &self.weight), self.eps);
        let dtypes = Ok([dtype, dtype.widened(), dtype.widened()]);
        let inputs = [x, &self.weight, &self.bias];
        let [y, mean, var] = crate::record::op_many("BatchNorm::forward_train", &inputs, dtypes, move |inputs| {
            let (x, weight, bias) = (inputs[0].cast(dtype.widened())?, &inputs[1], &inputs[2]);
            let spatial = spatial_axes(&x, weight)?;
            let axes = Vec::from_iter([0].into_iter().chain(2..2 + spatial));
            let count = x.count_along(&crate::args::list_of(&axes))?;
            ensure!(count > 1, Shape, "shape {:?} has under two elements to a channel, so no variance", x.shape()?);
            let [normalised, mean, var] = x.layer_norm_with_moments(&crate::args::list_of(&axes), eps)?;
            let y = normalised * per_channel(weight, spatial)? + per_channel(bias, spatial)?;
            Ok([y.cast(dtype)?, mean, var])
        })?;
        Ok((y, BatchStatistics { mean: mean.detach()?, var: var.detach()? }))
    }

    /// Moves the running statistics toward those of a batch.
    #[track_caller]
    pub fn track(&mut self, batch: &BatchStatistics) -> Result<()> {
        let momentum = self.momentum;
        let blend = |running: &Tensor, new: &Tensor| {
            op("BatchNorm::track", [running, new], Ok(running.dtype()), move |[running, new]| {
                let (own, given) = (running.shape()?, new.shape()?);
                ensure!(own == given, Shape, "the statistics have shape {given:?}, but the layer's have {own:?}");
                (running.cast(new.dtype())? * (1.0 - momentum) + new * momentum).cast(running.dtype())
            })
        };
        call("BatchNorm::track", || {
            let mean = blend(&self.running_mean, &batch.mean)?;
            let var = blend(&self.running_var, &batch.var)?;
            self.num_batches_tracked = (&self.num_batches_tracked + 1).checked()?;
            self.running_mean = mean;
            self.running_var = var;
            Ok(())
        })
    }
}

/// The number of axes that `x` has after its channels.
fn spatial_axes(x: &Tensor, weight: &Tensor) -> Result<usize> {
    let (shape, [channels]) = (x.shape()?, weight.dims()?);
    ensure!(shape.get(1) == Some(&channels), Shape, "shape {shape:?} is not like [batch, {channels}, ..]");
    Ok(shape.len() - 2)
}
