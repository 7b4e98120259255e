//! Conjugate gradient, as plain array code.

use latens::{Result, Tensor};

/// Solves A x = b for a symmetric positive definite A. Returns x, and the number of iterations if
/// the residual's norm fell below `tol`.
pub fn conjugate_gradient(a: &Tensor, b: &Tensor, tol: f64, max_iter: usize) -> Result<(Tensor, Option<usize>)> {
    let mut x = b.zeros_like()?;
    let mut r = b - a.matmul(&x)?;
    let mut p = r.clone();
    if r.norm(..)?.item::<f64>()? < tol {
        return Ok((x, Some(0)));
    }
    for iteration in 1..=max_iter {
        let alpha = r.dot(&r)? / p.dot(&a.matmul(&p)?)?;
        x += &alpha * &p;
        let next = &r - &alpha * a.matmul(&p)?; // the repeated product runs once
        if next.norm(..)?.item::<f64>()? < tol {
            // That was the only wait in the loop.
            return Ok((x, Some(iteration)));
        }
        p = &next + next.dot(&next)? / r.dot(&r)? * &p;
        r = next;
    }
    Ok((x, None))
}
