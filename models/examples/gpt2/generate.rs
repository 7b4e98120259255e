//! Chooses tokens, one after another.

use latens::random::{Replacement, Rng};
use latens::{Device, Result, Tensor};
use latens_models::decoder::Decoder;

use super::pretrained::Pretrained;

/// How the next token is chosen.
pub enum Choice {
    Greedy,
    TopK { k: usize, temperature: f64, rng: Rng },
}

/// Why no more tokens came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Count,
    EndOfText,
    Full,
}

impl Choice {
    /// The token for a vector of logits, as a vector of one.
    pub fn choose(&mut self, logits: &Tensor) -> Result<Tensor> {
        match self {
            Choice::Greedy => logits.argmax(0)?.reshape([1]),
            Choice::TopK { k, temperature, rng } => {
                let (best, tokens) = logits.top_k(logits.size()?.min(*k), 0)?;
                tokens.take(&rng.multinomial(&(best / *temperature).softmax(0)?, 1, Replacement::With)?, 0)
            }
        }
    }
}

/// Hands `emit` up to `count` tokens that continue `prompt`. The end-of-text token is not among them.
pub fn run(
    model: &Pretrained,
    decoder: &mut Decoder,
    prompt: &[u32],
    mut choice: Choice,
    count: usize,
    device: &Device,
    mut emit: impl FnMut(u32) -> Result<()>,
) -> Result<Stop> {
    decoder.rewind();
    let room = model.config.context.saturating_sub(prompt.len());
    let mut ids = Tensor::new(prompt, device)?;
    for _ in 0..count.min(room) {
        ids = choice.choose(&decoder.feed(&ids)?)?;
        match ids.item()? {
            token if Some(token) == model.end_of_text => return Ok(Stop::EndOfText),
            token => emit(token)?,
        }
    }
    Ok(if count > room { Stop::Full } else { Stop::Count })
}
