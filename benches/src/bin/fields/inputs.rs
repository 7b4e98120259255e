//! Inputs that are made on the host, by the same formulas as on JAX's side.

use latens::{Device, Result, Tensor};

/// A hash of the position, in (0, 1).
pub fn uniform(position: usize, seed: u32) -> f64 {
    let mut hash = (position as u32).wrapping_add(seed.wrapping_mul(0x9E3779B9));
    // MurmurHash3's finaliser.
    hash = (hash ^ (hash >> 16)).wrapping_mul(0x85EBCA6B);
    hash = (hash ^ (hash >> 13)).wrapping_mul(0xC2B2AE35);
    hash ^= hash >> 16;
    // With 23 bits, the result is exact in F32.
    ((hash >> 9) as f64 + 0.5) / (1 << 23) as f64
}

/// An F32 tensor with `value(i)` at the flat position `i`.
pub fn floats(shape: &[usize], device: &Device, value: impl Fn(usize) -> f64) -> Result<Tensor> {
    let values = (0..shape.iter().product()).map(|i| value(i) as f32);
    Tensor::from_vec(values.collect(), shape, device)
}

/// An I32 tensor with `value(i)` at the flat position `i`.
pub fn ints(shape: &[usize], device: &Device, value: impl Fn(usize) -> usize) -> Result<Tensor> {
    let values = (0..shape.iter().product()).map(|i| value(i) as i32);
    Tensor::from_vec(values.collect(), shape, device)
}

/// An I32 tensor of hashes in `0..bound`.
pub fn random_ints(shape: &[usize], bound: usize, seed: u32, device: &Device) -> Result<Tensor> {
    ints(shape, device, |i| (uniform(i, seed) * bound as f64) as usize)
}

/// An F64 tensor of hashes of the position, in [0, 1).
pub fn noise(shape: &[usize], seed: u64, device: &Device) -> Result<Tensor> {
    let value = |position: usize| {
        // SplitMix64, without its last shift.
        let mut hash = (position as u64 + (seed << 32)).wrapping_mul(0x9E3779B97F4A7C15);
        hash = (hash ^ (hash >> 30)).wrapping_mul(0xBF58476D1CE4E5B9);
        hash = (hash ^ (hash >> 27)).wrapping_mul(0x94D049BB133111EB);
        (hash >> 40) as f64 / (1 << 24) as f64
    };
    let values = (0..shape.iter().product()).map(value);
    Tensor::from_vec(values.collect(), shape, device)
}
