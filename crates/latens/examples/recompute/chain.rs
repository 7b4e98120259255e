//! A deep chain of layers, as plain array code.

use latens::{Result, Tensor};

/// Runs `y = tanh(y @ w)` for each layer, keeping every `y`, and then sweeps a gradient of ones back
/// through them.
pub fn forward_and_back(x: &Tensor, w: &Tensor, layers: usize) -> Result<Tensor> {
    let mut ys: Vec<Tensor> = Vec::new();
    for _ in 0..layers {
        ys.push(ys.last().unwrap_or(x).matmul(w)?.tanh()?);
    }
    let (mut g, back) = (x.ones_like()?, w.transpose(0, 1)?);
    while let Some(y) = ys.pop() {
        g = (g * (1.0 - &y * &y)).matmul(&back)?;
    }
    Ok(g)
}
