//! Noise of about one rounding error, for large matrices that are reduced by reflections.
//!
//! In a matrix of low rank, each reflection may leave only rounding errors that are of low rank again. Those soon
//! underflow, and the reflections are then no longer orthogonal. Noise has full rank. It also keeps the terms of a long
//! sum from being equal, and so from all rounding the same way.

use super::stack::EACH;
use crate::ops::iota;
use crate::{DType, Result, Tensor};

/// Matrices of a norm near 1 or more, with noise off the diagonal.
///
/// Zeros get it too. With noise as faint as ε², cuSOLVER's iteration may not converge. A diagonal matrix needs no
/// reflection, and stays as it is.
pub fn symmetric_dithered(x: &Tensor) -> Result<Tensor> {
    let [_, rows, columns] = x.dims()?;
    let diagonal = iota(&[1, rows, 1], x)?.eq(iota(&[1, 1, columns], x)?)?;
    let stays = (x.eq(0)? | &diagonal).all(EACH)? | diagonal;
    stays.select(x, x + noise(x)? * (x.abs()? + 1.0 / rows as f64) * epsilon(x))
}

/// Matrices with noise below the diagonal, in proportion to each element. A triangular one stays as it is.
pub fn lower_dithered(x: &Tensor) -> Result<Tensor> {
    (x + (noise(x)? * epsilon(x)).tril(-1)? * x).checked()
}

fn epsilon(x: &Tensor) -> f64 {
    if x.dtype() == DType::F32 { f32::EPSILON.into() } else { f64::EPSILON }
}

/// A hash of each position in a matrix, from -1 to 1.
fn noise(x: &Tensor) -> Result<Tensor> {
    let [_, rows, columns] = x.dims()?;
    let mixed = iota(&[1, rows, columns], x)?.cast(DType::U32)? * 0x9E37_79B9_u32;
    let hash = (mixed.shift_right(15)? ^ &mixed) * 0x85EB_CA6B_u32;
    (hash.cast(x.dtype())? / 2_f64.powi(31) - 1).checked()
}
