//! Programs that search among discrete solutions.

use latens::DType::{I32, I64, U32};
use latens::{Device, Keep, Result, Tensor, s};
use latens_benches::pick;

use crate::Run;
use crate::inputs::{ints, noise};

/// Speech: the likeliest state paths of a hidden Markov model.
pub fn viterbi(device: &Device) -> Result<Run> {
    let batch = pick(512, 64);
    let states = pick(128, 48);
    let steps = 200;
    let symbols = 32;
    let transition = 4.0 * noise(&[states, states], 4, device)?;
    let emission = 4.0 * noise(&[symbols, states], 5, device)?;
    let observed = (noise(&[steps, batch], 6, device)? * symbols as f64).cast(I32)?;
    Ok(Box::new(move || {
        let transition = transition.log_softmax(1)?;
        let emission = emission.log_softmax(0)?;
        let observed = observed.unstack(0)?;
        let mut score = emission.take(&observed[0], 0)?;
        let mut pointers = vec![];
        for symbol in &observed[1..] {
            let paths = score.expand_dims(2)? + &transition;
            score = paths.max(1)? + emission.take(symbol, 0)?;
            pointers.push(paths.argmax(1)?);
        }
        let mut state = score.argmax(1)?;
        let mut path = vec![];
        for pointer in pointers.iter().rev() {
            state = pointer.take_along_axis(&state.expand_dims(1)?, 1)?.squeeze(1)?;
            path.push(state.clone());
        }
        path.reverse();
        Ok(vec![score.max(1)?, Tensor::stack(&path, 0)?])
    }))
}

/// Communications: min-sum decoding of a (3, 6) code, in integers.
pub fn ldpc(device: &Device) -> Result<Run> {
    let frames = pick(1024, 64);
    // The parity-check matrix is 3 by 6 circulant blocks of this side.
    let block = pick(1361, 341);
    let steps = 12;
    let bits = ints(&[3 * block, 6], device, |i| {
        let check = i / 6;
        let column = i % 6;
        let product = check / block * column;
        column * block + (check + 7 * product + product * product) % block
    })?;
    let draw = |seed: u64| noise(&[frames, 6 * block], seed, device);
    let channel = draw(11)? + draw(12)? + draw(13)?;
    let llr = (8.0 + 13.0 * (channel - 1.5)).floor()?.cast(I32)?;
    let device = device.clone();
    Ok(Box::new(move || {
        let mut total = llr.clone();
        let mut message = Tensor::zeros([frames, 3 * block, 6], I32, &device)?;
        let mut unmet = vec![];
        for _ in 0..steps {
            let incoming = total.take(&bits, 1)? - &message;
            let size = incoming.abs()?;
            let negative = incoming.lt(0)?;
            let is_least = Tensor::arange(0..6, I64, &device)?.eq(size.argmin(Keep(-1))?)?;
            let least = size.min(Keep(-1))?;
            let second = is_least.select(127, &size)?.min(Keep(-1))?;
            let size = (is_least.select(&second, &least)? - 1).clip(0, 31)?;
            let flip = (negative.sum(Keep(-1))? % 2).eq(1)? ^ &negative;
            message = flip.select(-&size, &size)?;
            total = llr.scatter_add(&bits.flatten()?, &message.reshape([frames as isize, -1])?, 1)?;
            unmet.push((total.lt(0)?.take(&bits, 1)?.sum(-1)? % 2).sum(..)?);
        }
        Ok(vec![Tensor::stack(&unmet, 0)?, total.lt(0)?.any(1)?])
    }))
}

/// Operations research: a genetic algorithm for the knapsack problem, with a hash for its draws.
pub fn knapsack(device: &Device) -> Result<Run> {
    const ELITE: usize = 8;
    let population = pick(8192, 512);
    let items = pick(1024, 256);
    let generations = 40;
    let start = noise(&[population, items], 17, device)?.lt(0.3)?;
    let value = (1.0 + 99.0 * noise(&[items], 18, device)?).cast(I32)?;
    let weight = (1.0 + 99.0 * noise(&[items], 19, device)?).cast(I32)?;
    let device = device.clone();
    Ok(Box::new(move || {
        let capacity = weight.sum(..)?.floor_div(3)?;
        let ids = Tensor::arange(0..population * items, U32, &device)?.reshape([population, items])?;
        let mut genes = start.clone();
        let mut best = vec![];
        for generation in 0..generations {
            let excess = (genes.select(&weight, 0)?.sum(1)? - &capacity).maximum(0)?;
            let fitness = genes.select(&value, 0)?.sum(1)? - 3 * excess;
            let ranked = fitness.argsort_descending(0)?;
            let draw = mix(&ids + (generation * population * items) as u32)?;
            // The parents come from the fittest quarter.
            let parent = |column: usize| -> Result<Tensor> {
                let rank = draw.slice(s![.., column])?.shift_right(8)? % (population / 4) as u32;
                genes.take(&ranked.take(&rank, 0)?, 0)
            };
            let mother = parent(0)?;
            let father = parent(1)?;
            let item = Tensor::arange(0..items, U32, &device)?;
            let cut = draw.slice(s![.., 2..3])?.shift_right(8)? % items as u32;
            let children = item.lt(cut)?.select(&mother, &father)? ^ (&draw & 255).eq(0)?;
            genes = children.slice_set(s![..ELITE], genes.take(&ranked.slice(s![..ELITE])?, 0)?)?;
            best.push(fitness.max(..)?);
        }
        Ok(vec![Tensor::stack(&best, 0)?, genes.sum(0)?])
    }))
}

/// A hash of each U32 element.
fn mix(x: Tensor) -> Result<Tensor> {
    let x = (&x ^ x.shift_right(16)?) * 0x45D9F3B;
    let x = (&x ^ x.shift_right(16)?) * 0x45D9F3B;
    Ok(&x ^ x.shift_right(16)?)
}
