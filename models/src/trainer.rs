//! One step of training: the loss, its gradient, and AdamW or Muon.

use latens::random::Rng;
use latens::{DType, Result, Tensor, s, value_and_grad};

use super::model::{Config, Model, Pass, Weights};

const BETAS: [f64; 2] = [0.9, 0.99];
const MUON_MOMENTUM: f64 = 0.95;
const WEIGHT_DECAY: f64 = 0.01;

/// All that a step reads and changes, but for its batch and its learning rate.
pub struct Trainer {
    pub config: Config,
    /// That of the products.
    pub dtype: DType,
    pub dropout: f64,
    /// Whether the layers' matrices take Muon's steps. The other weights always take AdamW's.
    pub muon: bool,
    pub weights: Weights,
    /// Running means of the gradients, and of their squares for AdamW. Each is zero until it is there.
    pub means: Weights,
    pub squares: Weights,
    pub steps: u64,
    pub rng: Rng,
}

struct Dropout<'a>(&'a mut Rng, f64);

impl Pass for Dropout<'_> {
    fn dropout(&mut self, x: Tensor) -> Result<Tensor> {
        self.0.dropout(&x, self.1).map(|(kept, _)| kept)
    }
}

impl Trainer {
    /// Records a step on `batch`, whose rows each have one more token than is predicted. Returns the loss.
    pub fn step(&mut self, batch: &Tensor, rate: f64) -> Result<Tensor> {
        let (loss, grads) = value_and_grad(&self.weights, |weights| {
            let model = Model { config: self.config, weights, dtype: self.dtype };
            let states = model.states(&batch.slice(s![.., ..-1])?, 0, &mut Dropout(&mut self.rng, self.dropout))?;
            (-model.logits(&states)?.log_softmax(-1)?.index_one_hot(&batch.slice(s![.., 1..])?, -1)?).mean(..)
        })?;
        self.steps += 1;
        for (name, grad) in grads {
            let is_matrix = grad.ndim()? == 2;
            let direction = match self.muon && is_matrix && name.starts_with("h.") {
                true => self.muon_direction(&name, &grad)?,
                false => self.adam_direction(&name, &grad)?,
            };
            let decay = if is_matrix { 1.0 - rate * WEIGHT_DECAY } else { 1.0 };
            self.weights.entry(name).and_modify(|weight| *weight = &*weight * decay - rate * direction);
        }
        Ok(loss)
    }

    fn adam_direction(&mut self, name: &str, grad: &Tensor) -> Result<Tensor> {
        let [mean_bias, square_bias] = BETAS.map(|beta| 1.0 - beta.powf(self.steps as f64));
        let mean = blend(&mut self.means, name, grad, BETAS[0]);
        let square = blend(&mut self.squares, name, &grad.square()?, BETAS[1]);
        Ok(mean / mean_bias / ((square / square_bias).sqrt()? + 1e-8))
    }

    /// It is scaled to the size of AdamW's, so that one learning rate serves both.
    fn muon_direction(&mut self, name: &str, grad: &Tensor) -> Result<Tensor> {
        let ([rows, columns], mean) = (grad.dims()?, blend(&mut self.means, name, grad, MUON_MOMENTUM));
        let ahead = MUON_MOMENTUM * mean + (1.0 - MUON_MOMENTUM) * grad;
        Ok(ahead.orthogonalize(5)? * (0.2 * (rows.max(columns) as f64).sqrt()))
    }
}

/// Moves a running mean toward `new`, and returns it.
fn blend(means: &mut Weights, name: &str, new: &Tensor, kept: f64) -> Tensor {
    let mean = means.get(name).map_or_else(|| (1.0 - kept) * new, |old| kept * old + (1.0 - kept) * new);
    means.insert(name.into(), mean.clone());
    mean
}
