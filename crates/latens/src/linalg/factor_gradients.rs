//! The gradient rules of `qr`, `eigh` and `svd`.
//!
//! Vectors whose values are equal can be turned among themselves, so a smooth function does not see such a turn. The
//! rules leave it out, where the usual formulas divide zero by zero.

use smallvec::smallvec;

use super::Triangle;
use super::scaling::peaks;
use crate::grad::{Cotangent, Vjp, attach, vjp};
use crate::ops::{float_limits, iota, matrix_shape};
use crate::{Keep, Result, Tensor};

/// Computed values that are equal in truth differ by up to this many times ε times the largest.
const TIE: f64 = 16.0;

/// A rule that keeps the factors, and gets them and their gradients in the widened dtype.
fn rule<const N: usize>(
    factors: &[Tensor],
    formula: impl Fn([Tensor; N], [Option<Tensor>; N]) -> Result<Tensor> + Send + Sync + 'static,
) -> Vjp {
    let factors = factors.to_vec();
    Box::new(move |grads| {
        let widen = |x: &Tensor| x.cast(x.dtype().widened());
        let factors = crate::record::try_array(|at| widen(&factors[at]))?;
        let mut wide = [const { None }; N];
        for (wide, grad) in wide.iter_mut().zip(grads) {
            *wide = grad.as_ref().map(widen).transpose()?;
        }
        Ok(smallvec![Some(Cotangent::Dense(formula(factors, wide)?))])
    })
}

/// The rule for Q and R. The leading square of R must be invertible, but for its last column if Q is square.
pub fn qr(_: &[&Tensor], factors: &[Tensor]) -> Vjp {
    rule(factors, |[q, r], [of_q, of_r]| {
        let (_, side, columns) = matrix_shape(&r)?;
        let last = r.ndim()? - 1;
        let of_r = of_r.map_or_else(|| r.zeros_like(), |g| g.triu(0))?;
        let mut of_q = of_q.map_or_else(|| q.zeros_like(), Ok)?;
        // The further columns of a wide matrix are Q times those of R.
        let of_further = of_r.narrow(last, side, columns - side)?;
        if columns > side {
            of_q += q.matmul(&r.narrow(last, side, columns - side)?.matmul(&of_further.matrix_transpose()?)?)?;
        }
        let (mut square, of_square) = (r.narrow(last, 0, side)?, of_r.narrow(last, 0, side)?);
        let within = q.matrix_transpose()?.matmul(&of_q)?;
        let m = &within - of_square.matmul(&square.matrix_transpose()?)?;
        let turns = (&m - m.matrix_transpose()?).tril(-1)?;
        let over_square = |x: &Tensor, square: &Tensor| {
            square.solve_triangular(&x.matrix_transpose()?, Triangle::Upper)?.matrix_transpose()
        };
        let leading = if matrix_shape(&q)?.1 > side {
            q.matmul(&of_square)? + over_square(&(of_q + q.matmul(&(turns - within))?), &square)?
        } else {
            // The other columns of Q fix its last, so the last pivot divides only zeros.
            let is_last = iota(&[side, side], &square)?.eq((side * side).saturating_sub(1))?;
            square = is_last.select(1, square)?;
            q.matmul(&(of_square + over_square(&turns, &square)?))?
        };
        if columns > side { Tensor::concat([leading, q.matmul(&of_further)?], last) } else { Ok(leading) }
    })
}

/// The rule for the eigenvalues and the eigenvectors. Only the lower triangle was read, so it gets the cotangent of both.
pub fn eigh(_: &[&Tensor], factors: &[Tensor]) -> Vjp {
    rule(factors, |[w, v], [of_w, of_v]| {
        let row = w.expand_dims(-2)?;
        let v = without_slope_at_ties(&v, &row)?;
        let scaled = of_w.map(|g| Result::<_>::Ok(&v * g.expand_dims(-2)?));
        let turned = of_v.map(|g| v.matmul(&over(&turn(&v, &g)?, &(&row - w.expand_dims(-1)?), &tie(&row)?)?));
        let both = sum([scaled, turned])?.matmul(&v.matrix_transpose()?)?;
        Ok(both.tril(0)? + both.matrix_transpose()?.tril(-1)?)
    })
}

/// The rule for U, the singular values and Vᵀ.
pub fn svd(_: &[&Tensor], factors: &[Tensor]) -> Vjp {
    rule(factors, |[u, s, vh], [of_u, of_s, of_vh]| {
        let u = without_slope_at_ties(&u, &s.expand_dims(-2)?)?;
        let v = vh.matrix_transpose()?;
        let of_v = of_vh.map(|g| g.matrix_transpose()).transpose()?;
        let [row, column] = [s.expand_dims(-2)?, s.expand_dims(-1)?];
        let tie = tie(&row)?;
        let turn_of = |x: &Tensor, g: &Option<Tensor>| g.as_ref().map(|g| turn(x, g)).transpose();
        let [left, right] = [turn_of(&u, &of_u)?, turn_of(&v, &of_v)?];
        // Turning U and V against each other is well defined at equal values too.
        let turned = (left.is_some() || right.is_some()).then(|| {
            let together = sum([left.clone().map(Ok), right.clone().map(Ok)])?;
            let against = sum([left.clone().map(Ok), right.as_ref().map(|right| Ok(-right))])?;
            u.matmul(&(over(&together, &(&row - &column), &tie)? + over(&against, &(&row + &column), &tie)?))
        });
        // What points out of the span of the longer side's vectors.
        let beyond = |x: &Tensor, g: Option<Tensor>| {
            let is_longer = matrix_shape(x).is_ok_and(|(_, rows, columns)| rows > columns);
            g.filter(|_| is_longer).map(|g| over(&(&g - x.matmul(&x.matrix_transpose()?.matmul(&g)?)?), &row, &tie))
        };
        let scaled = of_s.map(|g| Result::<_>::Ok(&u * g.expand_dims(-2)?));
        let within = sum([scaled, turned, beyond(&u, of_u)])?.matmul(&vh);
        sum([Some(within), beyond(&v, of_v).map(|outside| u.matmul(&outside?.matrix_transpose()?))])
    })
}

/// `vectors`, whose derivative is NaN for a matrix that has equal values in its `row`. A higher derivative of even a
/// smooth function needs the turns that the rules leave out, and would be finite and wrong without them.
pub fn without_slope_at_ties(vectors: &Tensor, row: &Tensor) -> Result<Tensor> {
    attach(vectors, vectors.untraced().clone(), |_, _| {
        let row = row.untraced().clone();
        vjp(move |g| {
            let has_tie = row.diff(1, -1)?.abs()?.le(tie(&row)?)?.any(Keep(-1))?;
            Ok(vec![Some(g * has_tie.select(f64::NAN, 1.0)?)])
        })
    })
}

/// The skew part of Xᵀ G: how much G asks each pair of X's columns to turn.
fn turn(x: &Tensor, g: &Tensor) -> Result<Tensor> {
    let product = x.matrix_transpose()?.matmul(g)?;
    (0.5 * (&product - product.matrix_transpose()?)).checked()
}

/// The gap within which the values in each `row` count as equal.
pub fn tie(row: &Tensor) -> Result<Tensor> {
    let error = TIE * float_limits(row.dtype())[0];
    (peaks(&row.detach()?, &[row.ndim()? - 1])? * error).checked()
}

/// `x` over `gaps`, and 0 where those are within `tie`. A NaN stays, as [`without_slope_at_ties`] needs.
pub fn over(x: &Tensor, gaps: &Tensor, tie: &Tensor) -> Result<Tensor> {
    let gaps = gaps.abs()?.le(tie)?.select(f64::INFINITY, gaps)?;
    x.map_parts(|part| (part / &gaps).checked())
}

fn sum<const N: usize>(terms: [Option<Result<Tensor>>; N]) -> Result<Tensor> {
    let total = terms.into_iter().flatten().reduce(|sum, term| Ok(sum? + term?));
    total.expect("a factor has a gradient")?.checked()
}
