//! The pseudo-inverse.

use latens_ir::ensure;

use super::scaling::peaks;
use super::singular::{Singular, check_order};
use super::stack::{COLUMNS, Stack, did_not_converge};
use crate::grad::with_formula;
use crate::ops::{float_limits, matrix_shape, wide_float};
use crate::record::{call, op};
use crate::{Result, Tensor};

impl Tensor {
    /// The Moore-Penrose pseudo-inverse, by the SVD. A singular value counts as 0 up to the largest times the longer
    /// side times the ε of the dtype that is computed in.
    #[track_caller]
    pub fn pinv(&self) -> Result<Tensor> {
        op("pinv", [self], Ok(self.dtype().or_float()), |[a]| {
            let (_, rows, columns) = matrix_shape(a)?;
            a.pinv_with(rows.max(columns) as f64 * float_limits(wide_float(a.dtype()))[0])
        })
    }

    /// As [`pinv`](Self::pinv). A singular value counts as 0 up to the largest times `rtol`.
    #[track_caller]
    pub fn pinv_with(&self, rtol: f64) -> Result<Tensor> {
        let dtype = self.dtype().or_float();
        call("pinv_with", || {
            ensure!(rtol >= 0.0, InvalidArgument, "the tolerance is {rtol}, but must be 0 or more");
            op("pinv_with", [self], Ok(dtype), move |[a]| {
                let a = a.cast(wide_float(a.dtype()))?;
                with_formula([&a], |[a]| pseudo_inverse(a, rtol), |[a], x, g| Ok([cotangent(a, x, g)?]))?.cast(dtype)
            })
        })
    }
}

fn pseudo_inverse(a: &Tensor, rtol: f64) -> Result<Tensor> {
    check_order(a)?;
    let stack = Stack::new(a)?;
    let (scale, normalised) = stack.normalised(false)?;
    let svd = Singular::of(&normalised)?;
    let ones = stack.verdict(&svd.status, did_not_converge)?;
    let is_kept = svd.values.gt(peaks(&svd.values, &[COLUMNS])? * rtol)?;
    let weighted = is_kept.select(svd.v()? / &svd.values, 0)?;
    stack.result(weighted.matmul(&svd.u()?.matrix_transpose()?)? / scale * ones, 2)
}

/// That of A, at a constant rank, from its pseudo-inverse `x` (Golub and Pereyra 1973).
fn cotangent(a: &Tensor, x: &Tensor, g: &Tensor) -> Result<Tensor> {
    let (_, rows, columns) = matrix_shape(a)?;
    if rows < columns {
        return cotangent(&a.matrix_transpose()?, &x.matrix_transpose()?, &g.matrix_transpose()?)?.matrix_transpose();
    }
    // A is tall, so each product in between has its short side.
    let [xt, gt] = [x.matrix_transpose()?, g.matrix_transpose()?];
    let within = xt.matmul(&g.matmul(&xt)?)?;
    let outside_range = (&gt - a.matmul(&x.matmul(&gt)?)?).matmul(&x.matmul(&xt)?)?;
    let mixed = x.matmul(&gt)?;
    let outside_rows = xt.matmul(&(&mixed - mixed.matmul(&x.matmul(a)?)?))?;
    (outside_range + outside_rows - within).checked()
}
