//! The rough polar factor that the Muon optimiser uses.

use latens_ir::ensure;
use latens_ir::layout::numel;

use super::stack::{EACH, peak, power_of_two};
use crate::ops::{matrix_shape, wide_float};
use crate::record::op;
use crate::{DType, Result, Tensor};

/// The coefficients of x, x³ and x⁵ in each step of Polar Express (Amsel et al. 2025), which are the
/// best for singular values from 0.001 to 1. The last step repeats.
const STEPS: [[f64; 3]; 8] = [
    [8.287_212_018, -23.595_886_519, 17.300_387_313],
    [4.107_059_112, -2.947_849_917, 0.544_843_108],
    [3.948_690_853, -2.908_902_116, 0.551_819_139],
    [3.318_419_657, -2.488_488_024, 0.510_048_940],
    [2.300_652_020, -1.668_903_985, 0.418_807_312],
    [1.891_301_408, -1.267_995_827, 0.376_804_089],
    [1.875_001_481, -1.250_001_645, 0.375_000_165],
    [1.875, -1.25, 0.375],
];
/// Rounding can take a singular value this far past the end of a step's range.
const MARGIN: f64 = 1.02;
const MAX_STEPS: usize = 32;

impl Tensor {
    /// A cheap approximation of [`polar`](Self::polar)'s U, from 1 to 32 `steps` of three `BF16`
    /// products each. The result has the tensor's float dtype.
    ///
    /// Singular values that are at least 0.001 of the Frobenius norm come within 0.2 of 1 in 5 steps,
    /// and within 0.02 in 7. Smaller ones stay smaller, so zero gives zero. Nothing is checked: a NaN
    /// gives NaN.
    #[track_caller]
    pub fn orthogonalize(&self, steps: usize) -> Result<Tensor> {
        let dtype = self.dtype().or_float();
        let checked = || {
            ensure!((1..=MAX_STEPS).contains(&steps), InvalidArgument, "{steps} steps are not from 1 to {MAX_STEPS}");
            Ok(dtype)
        };
        op("orthogonalize", [self], checked(), move |[a]| {
            let (batch, rows, columns) = matrix_shape(a)?;
            let x = a.reshaped(&[numel(batch), rows, columns])?.cast(wide_float(a.dtype()))?;
            let x = &x / power_of_two(&peak(&x)?)?;
            let size = x.norm(EACH)?;
            let mut x = (x / size.eq(0)?.select(1, &size)?).cast(DType::BF16)?;
            for step in 0..steps {
                let margin = if step + 1 < STEPS.len() { MARGIN } else { 1.0 };
                let [a, b, c] = STEPS[step.min(STEPS.len() - 1)];
                let [a, b, c] = [a / margin, b / margin.powi(3), c / margin.powi(5)];
                // The coefficients keep their precision, and each sum is rounded once.
                let sum = |[a, b]: [f64; 2], x: &Tensor, y: Tensor| {
                    (x.cast(DType::F32)? * a + y.cast(DType::F32)? * b).cast(DType::BF16)
                };
                let gram = if rows < columns {
                    x.matmul(&x.matrix_transpose()?)?
                } else {
                    x.matrix_transpose()?.matmul(&x)?
                };
                let terms = sum([b, c], &gram, gram.matmul(&gram)?)?;
                x = sum([a, 1.0], &x, if rows < columns { terms.matmul(&x)? } else { x.matmul(&terms)? })?;
            }
            x.cast(dtype)?.reshaped(a.shape()?)
        })
    }
}
