//! The Cholesky, QR, singular value and symmetric eigenvalue decompositions.

use latens_ir::factor::Factor;

use super::gradients;
use super::stack::{Factors, Stack, did_not_converge, factorise, square};
use crate::grad::with_formula;
use crate::ops::matrix_shape;
use crate::record::{op, op_many};
use crate::{Result, Tensor};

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

/// A = V diag(w) Vᵀ.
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
            let factor = |[a]: [&Tensor; 1]| {
                let stack = Stack::new(&square(a)?.tril(0)?)?;
                let Factors { parts: [l], status } = factorise(Factor::Cholesky, &[&stack.column_major()?])?;
                let ones = stack.verdict(&status, |order| {
                    format!("is not positive definite: its leading minor of order {order} is not")
                })?;
                stack.result(l.tril(0)? * ones, 2)
            };
            with_formula(inputs, factor, |_, l, g| Ok([gradients::cholesky(l, g)?]))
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
            let stack = Stack::new(&inputs[0])?;
            let (scale, Factors { parts: [r, q], status }) = scaled(Factor::Qr, &stack)?;
            let (ones, r) = (stack.verdict(&status, did_not_converge)?, r.narrow(1, 0, q.shape()?[2])?.triu(0)?);
            Ok([stack.result(q * &ones, 2)?, stack.result(r * (scale * ones), 2)?])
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
            let (_, rows, columns) = matrix_shape(&inputs[0])?;
            let stack = Stack::new(&if rows < columns { inputs[0].matrix_transpose()? } else { inputs[0].clone() })?;
            let (scale, Factors { parts: [u, s, vh], status }) = scaled(Factor::Svd, &stack)?;
            let (u, vh) = if rows < columns { (vh.matrix_transpose()?, u.matrix_transpose()?) } else { (u, vh) };
            let ones = stack.verdict(&status, did_not_converge)?;
            Ok([stack.result(u * &ones, 2)?, stack.result(s * (scale * &ones), 1)?, stack.result(vh * ones, 2)?])
        })?;
        Ok(Svd { u, s, vh })
    }

    /// The eigenvalues and eigenvectors of a symmetric matrix. Only its lower triangle is read.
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
        let [eigenvalues, eigenvectors] = op_many("eigh", &[self], Ok([self.dtype().or_float(); 2]), |inputs| {
            let stack = Stack::new(&square(&inputs[0])?.tril(0)?)?;
            let (scale, Factors { parts: [vectors, values], status }) = scaled(Factor::Eigh, &stack)?;
            let ones = stack.verdict(&status, did_not_converge)?;
            Ok([stack.result(values * (scale * &ones), 1)?, stack.result(vectors * ones, 2)?])
        })?;
        Ok(Eigh { eigenvalues, eigenvectors })
    }
}

/// The scale of each matrix, and the factors of the matrix over it, whose squares cannot overflow.
fn scaled<const N: usize>(factor: Factor, stack: &Stack) -> Result<(Tensor, Factors<N>)> {
    let scale = stack.invalid.select(1, stack.scale()?)?;
    Ok((scale.clone(), factorise(factor, &[&(stack.column_major()? / scale).checked()?])?))
}
