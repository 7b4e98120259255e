//! The Cholesky, QR, singular value and symmetric eigenvalue decompositions.

use latens_ir::factor::Factor;
use latens_ir::tiny::TinyMethod;

use super::householder::qr_of_tall;
use super::scaling::{Levels, level, power_of_two, shifted};
use super::singular::{Singular, check_order, eigenpairs};
use super::stack::{COLUMNS, Factors, ROWS, Stack, did_not_converge, factorise, or_identity, square};
use super::tiny::{self, is_tiny};
use super::{factor_gradients, gradients};
use crate::grad::{Rule, with_formula, with_rule};
use crate::ops::wide_float;
use crate::record::{op, op_many, try_array};
use crate::{Result, Tensor, complex};

/// A = Q R, for A of m by n and k = min(m, n).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Qr {
    /// m by k, with orthonormal columns.
    pub q: Tensor,
    /// k by n, upper triangular. Its diagonal may have either sign.
    pub r: Tensor,
}

/// A = U diag(s) Vᵀ, for A of m by n and k = min(m, n).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Svd {
    /// m by k, with orthonormal columns.
    pub u: Tensor,
    /// The k singular values, descending.
    pub s: Tensor,
    /// k by n, with orthonormal rows.
    pub vh: Tensor,
}

/// A = V diag(w) Vᵀ, or V diag(w) Vᴴ with a real w if A is complex.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Eigh {
    /// w, ascending.
    pub eigenvalues: Tensor,
    /// V, with an eigenvector in each column.
    pub eigenvectors: Tensor,
}

/// Decompositions. See [`linalg`](crate::linalg) for what they share.
impl Tensor {
    /// The lower triangular L with A = L Lᵀ. Only A's lower triangle is read. It fails unless A is
    /// positive definite.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// let a = Tensor::new([[4.0, 2.0], [2.0, 10.0]], &Device::auto()?)?;
    /// assert_eq!(a.cholesky()?.to_vec::<f64>()?, [2.0, 0.0, 1.0, 3.0]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn cholesky(&self) -> Result<Tensor> {
        op("cholesky", [self], Ok(self.dtype().or_float()), |inputs| {
            with_formula(inputs, |[a]| cholesky(a), |_, l, g| Ok([gradients::cholesky(l, g)?]))
        })
    }

    /// The reduced QR decomposition, by Householder reflections.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let a = Tensor::new([[3.0, 0.0], [4.0, 5.0]], &device)?;
    /// let qr = a.qr()?;
    /// assert!(qr.q.matmul(&qr.r)?.allclose(&a, 0.0, 1e-12)?);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn qr(&self) -> Result<Qr> {
        let [q, r] = op_many("qr", &[self], Ok([self.dtype().or_float(); 2]), |inputs| {
            factors(&inputs[0], qr, &factor_gradients::qr)
        })?;
        Ok(Qr { q, r })
    }

    /// The reduced singular value decomposition.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let a = Tensor::new([[3.0, 0.0], [4.0, 5.0]], &device)?;
    /// let svd = a.svd()?;
    /// assert!((svd.u * svd.s).matmul(&svd.vh)?.allclose(&a, 0.0, 1e-12)?);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn svd(&self) -> Result<Svd> {
        let [u, s, vh] = op_many("svd", &[self], Ok([self.dtype().or_float(); 3]), |inputs| {
            factors(&inputs[0], svd, &factor_gradients::svd)
        })?;
        Ok(Svd { u, s, vh })
    }

    /// The eigenvalues and eigenvectors of a symmetric or Hermitian matrix. Only its lower triangle is read.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let eigh = Tensor::new([[2.0, 1.0], [1.0, 2.0]], &device)?.eigh()?;
    /// assert!(eigh.eigenvalues.allclose(Tensor::new([1.0, 3.0], &device)?, 0.0, 1e-12)?);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn eigh(&self) -> Result<Eigh> {
        let dtype = self.dtype().or_float();
        let [eigenvalues, eigenvectors] = op_many("eigh", &[self], Ok([dtype.part(), dtype]), move |inputs| {
            check_order(square(&inputs[0])?)?;
            if dtype.is_complex() {
                complex::eigh(&inputs[0])
            } else {
                factors(&inputs[0], eigh, &factor_gradients::eigh)
            }
        })?;
        Ok(Eigh { eigenvalues, eigenvectors })
    }
}

/// What `decompose` makes of `a`, with the gradient that `rule` gives.
fn factors<const N: usize>(
    a: &Tensor,
    decompose: fn(&Tensor) -> Result<[Tensor; N]>,
    rule: Rule,
) -> Result<[Tensor; N]> {
    let all = with_rule(&[a], &|inputs| decompose(inputs[0]).map(Vec::from), rule)?;
    try_array(|at| Ok(all[at].clone()))
}

fn cholesky(a: &Tensor) -> Result<Tensor> {
    let explain = |order| format!("is not positive definite: its leading minor of order {order} is not");
    if is_tiny(square(a)?)? {
        let results = tiny::run(TinyMethod::Cholesky, a, None, wide_float(a.dtype()), explain)?;
        return results[0].cast(a.dtype().or_float())?.reshaped(a.shape()?);
    }
    let stack = Stack::new(&a.tril(0)?)?;
    let Factors { parts: [l, factors], status } = scaled_cholesky(&stack)?;
    let ones = stack.verdict(&status, explain)?;
    stack.result(l * (ones / factors), 2)
}

/// L with each row multiplied by a factor, and those factors. Nothing is checked.
pub fn scaled_cholesky(stack: &Stack) -> Result<Factors<2>> {
    // A row and its column are scaled only if their diagonal element is near an end of the range. The diagonal then
    // moves by a shift, and L's row by half of it.
    let Levels { floor, ceiling, .. } = Levels::of(stack.a.dtype());
    let diagonal = stack.a.diagonal()?.expand_dims(COLUMNS)?;
    let levels = level(&diagonal)?;
    let factors = shifted(&diagonal.ones_like()?, &(levels.clip(floor, ceiling)? - levels))?.sqrt()?;
    let scaled = stack.a.matrix_transpose()?.contiguous()? * (&factors * factors.matrix_transpose()?);
    let transposed = or_identity(&scaled, &stack.invalid)?;
    let Factors { parts: [l], status } = factorise(Factor::Cholesky, &[&transposed])?;
    Ok(Factors { parts: [l.tril(0)?, factors], status })
}

fn qr(a: &Tensor) -> Result<[Tensor; 2]> {
    let (stack, peaks) = Stack::with_peaks(a, wide_float(a.dtype()), a.dtype().or_float(), &[ROWS])?;
    let [_, rows, columns] = stack.a.dims()?;
    let valid = or_identity(&stack.a, &stack.invalid)?;
    let peaks = stack.invalid.select(1, peaks)?;
    let [q, r] = if rows >= columns {
        qr_of_tall(&valid, &peaks)?
    } else {
        // The leading square decides Q.
        let [q, r] = qr_of_tall(&valid.narrow(COLUMNS, 0, rows)?, &peaks.narrow(COLUMNS, 0, rows)?)?;
        let units = power_of_two(&peaks.narrow(COLUMNS, rows, columns - rows)?)?;
        let rest = q.matrix_transpose()?.matmul(&(valid.narrow(COLUMNS, rows, columns - rows)? / &units))? * units;
        [q, Tensor::concat([r, rest], COLUMNS)?]
    };
    let ones = stack.validity()?;
    Ok([stack.result(q * &ones, 2)?, stack.result(r * ones, 2)?])
}

fn svd(a: &Tensor) -> Result<[Tensor; 3]> {
    check_order(a)?;
    let stack = Stack::new(a)?;
    let (scale, normalised) = stack.normalised(false)?;
    let svd = Singular::of(&normalised)?;
    let ones = stack.verdict(&svd.status, did_not_converge)?;
    Ok([
        stack.result(svd.u()? * &ones, 2)?,
        stack.result(svd.values.matrix_transpose()? * (scale * &ones), 1)?,
        stack.result(svd.v()?.matrix_transpose()? * ones, 2)?,
    ])
}

fn eigh(a: &Tensor) -> Result<[Tensor; 2]> {
    let stack = Stack::new(&a.tril(0)?)?;
    let (scale, transposed) = stack.normalised(true)?;
    let Factors { parts: [vectors, values], status } = eigenpairs(&transposed)?;
    let ones = stack.verdict(&status, did_not_converge)?;
    Ok([stack.result(values * (scale * &ones), 1)?, stack.result(vectors * ones, 2)?])
}
