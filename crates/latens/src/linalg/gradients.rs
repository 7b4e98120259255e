//! The gradient rules of the factorisations and solvers.

use smallvec::smallvec;

use super::{Eigh, Triangle};
use crate::grad::{Cotangent, Vjp, with_formula};
use crate::ops::matrix_shape;
use crate::{Keep, Result, Tensor};

/// Only the lower triangle was read, so it gets the cotangent of both.
pub fn cholesky(l: &Tensor, g: &Tensor) -> Result<Tensor> {
    let (upper, halved) = (l.matrix_transpose()?, |x: &Tensor| Result::<_>::Ok(0.5 * (x.tril(0)? + x.tril(-1)?)));
    let left = upper.solve_triangular(&halved(&upper.matmul(&g.tril(0)?)?)?, Triangle::Upper)?;
    let both = upper.solve_triangular(&left.matrix_transpose()?, Triangle::Upper)?;
    halved(&(&both + both.matrix_transpose()?))
}

/// The cotangents of A and b in A x = b. `solve` is given Aᵀ and matrices.
pub fn system(
    [a, b]: [&Tensor; 2],
    x: &Tensor,
    g: &Tensor,
    solve: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<[Tensor; 2]> {
    let is_vector = b.ndim()? == 1;
    let matrix = |x: &Tensor| if is_vector { x.expand_dims(-1) } else { Ok(x.clone()) };
    let cotangent = solve(&a.matrix_transpose()?, &matrix(g)?)?;
    Ok([
        -cotangent.matmul(&matrix(x)?.matrix_transpose()?)?,
        if is_vector { cotangent.squeeze(-1)? } else { cotangent },
    ])
}

/// The cotangents of L and b in L Lᵀ x = b.
pub fn cholesky_system([l, b]: [&Tensor; 2], x: &Tensor, g: &Tensor) -> Result<[Tensor; 2]> {
    let is_vector = b.ndim()? == 1;
    let matrix = |x: &Tensor| if is_vector { x.expand_dims(-1) } else { Ok(x.clone()) };
    let (x, cotangent) = (matrix(x)?, l.cholesky_solve(&matrix(g)?)?);
    // L comes in first, since the product of the other two can be out of range where this is not.
    let term = |left: &Tensor, right: &Tensor| left.matmul(&right.matrix_transpose()?.matmul(l)?);
    Ok([-(term(&cotangent, &x)? + term(&x, &cotangent)?), if is_vector { cotangent.squeeze(-1)? } else { cotangent }])
}

/// `g` times the gradient of log |det A|.
pub fn log_determinant(a: &Tensor, g: &Tensor) -> Result<Tensor> {
    Ok(g.expand_dims(-1)?.expand_dims(-1)? * a.inv()?.matrix_transpose()?)
}

/// The cotangent of A in its cofactors, det(A) A⁻ᵀ.
pub fn cofactors(a: &Tensor, cofactors: &Tensor, g: &Tensor) -> Result<Tensor> {
    let inverse = a.cast(cofactors.dtype())?.inv()?.matrix_transpose()?;
    let through_determinant = (g * cofactors).sum(Keep([-2, -1]))? * &inverse;
    (through_determinant - cofactors.matmul(&g.matrix_transpose()?)?.matmul(&inverse)?).cast(a.dtype())
}

/// The rule for U and H. It divides by sums of singular values and never by their differences.
pub fn polar(inputs: &[&Tensor], factors: &[Tensor]) -> Vjp {
    let (a, u) = (inputs[0].clone(), factors[0].clone());
    Box::new(move |grads| {
        let ((_, rows, columns), wide) = (matrix_shape(&a)?, u.dtype().widened());
        let (a, u) = (a.cast(wide)?, u.cast(wide)?);
        let own = grads[0].as_ref().map(|g| g.cast(wide)).transpose()?;
        // H is the symmetric part of Uᵀ A.
        let of_h = grads[1].as_ref().map(|g| symmetric(&g.cast(wide)?)).transpose()?;
        let through_h = of_h.as_ref().map(|g| a.matmul(g)).transpose()?;
        let direct = of_h.as_ref().map(|g| u.matmul(g)).transpose()?;
        let sum = |parts: Vec<Option<Tensor>>| {
            parts.into_iter().flatten().reduce(|all, part| all + part).expect("a factor has a gradient")
        };
        let turn = |x: &Tensor| if rows < columns { x.matrix_transpose() } else { Ok(x.clone()) };
        // For a tall A, what comes through H lies within the range of U.
        let beyond = if rows > columns {
            own.clone()
        } else {
            (rows < columns).then(|| sum(vec![own.clone(), through_h.clone()]))
        };
        let (a, u, g) = (turn(&a)?, turn(&u)?, turn(&sum(vec![own, through_h]))?);
        let (across, h) = (u.matrix_transpose()?, symmetric(&u.matrix_transpose()?.matmul(&a)?)?);
        let within = turn(&u.matmul(&lyapunov(&h, &(2 * across.matmul(&g)?))?)?)?;
        let beyond = beyond.map(|g| {
            let outside = turn(&g)? - u.matmul(&across.matmul(&turn(&g)?)?)?;
            turn(&h.solve(&outside.matrix_transpose()?)?.matrix_transpose()?)
        });
        Ok(smallvec![Some(Cotangent::Dense(sum(vec![Some(within), beyond.transpose()?, direct])))])
    })
}

fn symmetric(x: &Tensor) -> Result<Tensor> {
    (0.5 * x + 0.5 * x.matrix_transpose()?).checked()
}

/// The skew X for which H X + X H is the skew part of C.
fn lyapunov(h: &Tensor, c: &Tensor) -> Result<Tensor> {
    let solve = |[h, c]: [&Tensor; 2]| {
        let Eigh { eigenvalues, eigenvectors: v } = h.eigh()?;
        let turned = v.matrix_transpose()?.matmul(c)?.matmul(&v)?;
        let (skew, sums) =
            (0.5 * (&turned - turned.matrix_transpose()?), eigenvalues.expand_dims(-1)? + eigenvalues.expand_dims(-2)?);
        v.matmul(&skew.eq(0)?.select(0, &skew / sums)?)?.matmul(&v.matrix_transpose()?)
    };
    with_formula([h, c], solve, |[h, _], x, g| {
        let cotangent = lyapunov(h, g)?;
        Ok([cotangent.matmul(x)? + x.matmul(&cotangent)?, cotangent])
    })
}
