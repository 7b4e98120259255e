//! Linear systems, inverses and determinants.

use latens_ir::factor::{Factor, Factoring};
use latens_ir::layout::{broadcast_shapes, check_shape, numel};
use latens_ir::{Dims, err};

use super::stack::{Factors, Stack, factorise, square};
use super::{Svd, gradients};
use crate::grad::with_formula;
use crate::ops::{float_limits, gather, matrix_shape, wide_float};
use crate::record::{op, op_many};
use crate::{DType, Keep, Result, Tensor};

/// A power of two above the most by which a matrix's norm can exceed its largest element.
const HEADROOM: f64 = 65536.0;

/// The half of a matrix that is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Triangle {
    /// The diagonal and below.
    Lower,
    /// The diagonal and above.
    Upper,
}

/// A determinant in a form that does not overflow: `sign` times the exponential of `logabsdet`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Slogdet {
    /// 1 or -1, or 0 for a singular matrix.
    pub sign: Tensor,
    /// The logarithm of its size, or minus infinity.
    pub logabsdet: Tensor,
}

/// A least-squares fit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lstsq {
    /// The x of least norm among those for which ‖A x − b‖ is least.
    pub solution: Tensor,
    /// ‖A x − b‖², for each column of b.
    pub residuals: Tensor,
    /// The number of singular values that were kept, as `I64`.
    pub rank: Tensor,
    /// A's, descending.
    pub singular_values: Tensor,
}

/// Solving. `b` is a vector if it has one axis, and else matrices, whose leading axes broadcast with
/// A's. See [`linalg`](crate::linalg) for the rest.
impl Tensor {
    /// The x with A x = b, by LU with partial pivoting. It fails if a pivot is exactly zero.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// let device = Device::auto()?;
    /// let (a, b) = (Tensor::new([[0.0, 2.0], [4.0, 1.0]], &device)?, Tensor::new([6.0, 7.0], &device)?);
    /// assert_eq!(a.solve(&b)?.to_vec::<f64>()?, [1.0, 3.0]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn solve(&self, b: &Tensor) -> Result<Tensor> {
        op("solve", [self, b], Ok(self.dtype().promote(b.dtype()).or_float()), |inputs| {
            let solve = |[a, b]: [&Tensor; 2]| {
                let system = System::new(square(a)?, b)?;
                let stack = system.stack(a)?;
                let [both, order, _] = factorise(Factor::Lu, &[&stack.column_major()?])?.parts;
                let (ones, order) = (nonsingular(&stack, &both)?, system.spread(&order.cast(DType::I64)?)?);
                let both = system.spread(&both.matrix_transpose()?)?.contiguous()?;
                let permuted = gather(&system.columns()?, &order.matrix_transpose()?, 2, None)?;
                let halfway = substitute(&both, &permuted, false, true)?;
                system.result(substitute(&both, &halfway, true, false)?, &ones)
            };
            with_formula(inputs, solve, |inputs, x, g| gradients::system(inputs, x, g, Tensor::solve))
        })
    }

    /// The x with T x = b, where T is one triangle of the tensor. It fails if the diagonal has a zero.
    #[track_caller]
    pub fn solve_triangular(&self, b: &Tensor, triangle: Triangle) -> Result<Tensor> {
        op("solve_triangular", [self, b], Ok(self.dtype().promote(b.dtype()).or_float()), move |[a, b]| {
            let (is_upper, a) = (triangle == Triangle::Upper, square(a)?);
            let solve = |[a, b]: [&Tensor; 2]| {
                let system = System::new(a, b)?;
                let stack = system.stack(a)?;
                let triangles = system.spread(&stack.column_major()?)?.contiguous()?;
                system.result(
                    substitute(&triangles, &system.columns()?, is_upper, false)?,
                    &nonsingular(&stack, &stack.a)?,
                )
            };
            let (a, opposite) = if is_upper { (a.triu(0)?, Triangle::Lower) } else { (a.tril(0)?, Triangle::Upper) };
            with_formula([&a, b], solve, move |inputs, x, g| {
                gradients::system(inputs, x, g, |a, g| a.solve_triangular(g, opposite))
            })
        })
    }

    /// The inverse. [`solve`](Self::solve) is quicker, and more accurate, than a product with it.
    #[track_caller]
    pub fn inv(&self) -> Result<Tensor> {
        op("inv", [self], Ok(self.dtype().or_float()), |[a]| {
            a.solve(&Tensor::eye(matrix_shape(square(a)?)?.1, a.dtype(), a.device())?)
        })
    }

    /// The determinant.
    #[track_caller]
    pub fn det(&self) -> Result<Tensor> {
        op("det", [self], Ok(self.dtype().or_float()), |inputs| {
            let det = |[a]: [&Tensor; 1]| {
                let (stack, pivots, Slogdet { sign, logabsdet }) = pivots(a)?;
                // The plain product is the more accurate, unless it has left the range on the way.
                let size = pivots.abs()?.prod(Keep(1))?;
                let is_sound = size.isfinite()? & size.ge(f64::MIN_POSITIVE)?;
                stack.result(sign * is_sound.select(size, logabsdet.exp()?)?, 0)
            };
            with_formula(inputs, det, |[a], det, g| Ok([gradients::log_determinant(a, &(g * det))?]))
        })
    }

    /// The sign and the logarithm of the determinant.
    #[track_caller]
    pub fn slogdet(&self) -> Result<Slogdet> {
        let [sign, logabsdet] = op_many("slogdet", &[self], Ok([self.dtype().or_float(); 2]), |inputs| {
            let (stack, _, Slogdet { sign, logabsdet }) = pivots(&inputs[0].detach()?)?;
            let rule = |[a]: [&Tensor; 1], _: &Tensor, g: &Tensor| Ok([gradients::log_determinant(a, g)?]);
            Ok([stack.result(sign, 0)?, with_formula([&inputs[0]], |_| stack.result(logabsdet.clone(), 0), rule)?])
        })?;
        Ok(Slogdet { sign, logabsdet })
    }

    /// The least-squares solution of A x = b, for A of any shape and rank, by its SVD. As in NumPy,
    /// singular values up to ε max(m, n) times the largest count as zero.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// // The line through (0, 1), (1, 3) and (2, 5).
    /// let a = Tensor::new([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], &device)?;
    /// let fit = a.lstsq(&Tensor::new([1.0, 3.0, 5.0], &device)?)?;
    /// assert!(fit.solution.allclose(Tensor::new([1.0, 2.0], &device)?, 0.0, 1e-12)?);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn lstsq(&self, b: &Tensor) -> Result<Lstsq> {
        let dtype = self.dtype().promote(b.dtype()).or_float();
        let results = op_many("lstsq", &[self, b], Ok([dtype, dtype, DType::I64, dtype]), move |inputs| {
            let system = System::new(&inputs[0], &inputs[1])?;
            let (a, b) = (inputs[0].cast(system.compute)?, &system.b);
            // Near the top of the range the largest singular value may overflow, where the solution does not.
            let peak = Stack::new(&a)?.peak.reshaped(&[&system.own[..], &[1, 1]].concat())?;
            let is_huge = (&peak * HEADROOM).isinf()?;
            let shrink = is_huge.select(1.0 / HEADROOM, peak.ones_like()?)?;
            let ((_, rows, columns), Svd { u, s, vh }) = (matrix_shape(&a)?, (&a * &shrink).svd()?);
            let largest = s.narrow(s.ndim()? - 1, 0, rows.min(columns).min(1))?;
            let is_kept = s.gt(largest * (float_limits(system.compute)[0] * rows.max(columns) as f64))?;
            let along = u.matrix_transpose()?.matmul(&(b * &shrink))? / s.expand_dims(-1)?;
            let x = vh.matrix_transpose()?.matmul(&is_kept.expand_dims(-1)?.select(along, 0)?)?;
            let residuals = (a.matmul(&x)? - b).square()?.sum(-2)?;
            let [x, residuals] = [x, residuals].map(|part| if system.is_vector { part.squeeze(-1) } else { Ok(part) });
            Ok([x?.cast(dtype)?, residuals?.cast(dtype)?, is_kept.sum(-1)?, (s / shrink.squeeze(-1)?).cast(dtype)?])
        });
        results.map(|[solution, residuals, rank, singular_values]| Lstsq { solution, residuals, rank, singular_values })
    }
}

/// How the two sides of a system fit together.
struct System {
    /// The leading axes of A, and of the solution.
    own: Dims,
    batch: Dims,
    /// As matrices of `compute`.
    b: Tensor,
    is_vector: bool,
    compute: DType,
    dtype: DType,
}

impl System {
    fn new(a: &Tensor, b: &Tensor) -> Result<System> {
        let ((own, rows, _), given, is_vector) = (matrix_shape(a)?, b.shape()?, b.ndim()? == 1);
        let shape = a.shape()?;
        let mismatch =
            || err!(Shape, "a right-hand side of shape {given:?} does not fit shape {shape:?}; it needs {rows} rows");
        let (dtype, b) = (a.dtype().promote(b.dtype()), if is_vector { b.expand_dims(1)? } else { b.clone() });
        let (others, _, columns) = matrix_shape(&b).ok().filter(|shape| shape.1 == rows).ok_or_else(mismatch)?;
        let batch = broadcast_shapes(own, others)
            .map_err(|_| err!(Shape, "the leading axes of shapes {shape:?} and {given:?} do not broadcast"))?;
        check_shape(&[&batch[..], &[rows, columns]].concat()).and(Factoring::check_size(rows, columns))?;
        let compute = wide_float(dtype);
        Ok(System { own: own.into(), batch, b: b.cast(compute)?, is_vector, compute, dtype: dtype.or_float() })
    }

    fn stack(&self, a: &Tensor) -> Result<Stack> {
        Stack::computed_as(a, self.compute, self.dtype)
    }

    /// A stack with a matrix for each of A's, as one with a matrix for each system.
    fn spread(&self, x: &Tensor) -> Result<Tensor> {
        self.flatten(&x.reshaped(&[&self.own, &x.shape()?[1..]].concat())?)
    }

    fn flatten(&self, x: &Tensor) -> Result<Tensor> {
        let (_, rows, columns) = matrix_shape(x)?;
        x.broadcast_to([&self.batch[..], &[rows, columns]].concat())?.reshaped(&[numel(&self.batch), rows, columns])
    }

    /// The right-hand sides, column-major.
    fn columns(&self) -> Result<Tensor> {
        self.flatten(&self.b.matrix_transpose()?)
    }

    fn result(&self, columns: Tensor, ones: &Tensor) -> Result<Tensor> {
        let x = (columns.matrix_transpose()? * self.spread(ones)?).cast(self.dtype)?;
        x.reshaped(&[&self.batch, &x.shape()?[1..3 - usize::from(self.is_vector)]].concat())
    }
}

/// Solves with column-major triangles. The right-hand sides and the solutions are column-major too.
fn substitute(triangles: &Tensor, columns: &Tensor, upper: bool, unit: bool) -> Result<Tensor> {
    let Factors { parts: [x], .. } =
        factorise(Factor::Substitute { upper, unit }, &[triangles, &columns.contiguous()?])?;
    x.matrix_transpose()
}

/// Whether each matrix has a zero on its diagonal.
fn is_singular(triangles: &Tensor) -> Result<Tensor> {
    triangles.diagonal()?.expand_dims(2)?.eq(0)?.any(Keep(1))
}

fn nonsingular(stack: &Stack, triangles: &Tensor) -> Result<Tensor> {
    stack.verdict(&is_singular(triangles)?, |_| "is singular; lstsq takes any matrix".into())
}

/// The diagonal of U, as `F64`, and the determinant that follows from it.
fn pivots(a: &Tensor) -> Result<(Stack, Tensor, Slogdet)> {
    let stack = Stack::new(square(a)?)?;
    let [both, _, parity] = factorise(Factor::Lu, &[&stack.column_major()?])?.parts;
    let (is_singular, ones) = (is_singular(&both)?, stack.verdict(&stack.invalid, |_| String::new())?);
    // After a zero pivot the rest may be NaN.
    let pivots = is_singular.select(0, both.diagonal()?.expand_dims(2)?.cast(DType::F64)?)? * ones;
    let sign = is_singular.select(0, pivots.sign()?.prod(Keep(1))? * parity)?;
    Ok((stack, pivots.clone(), Slogdet { sign, logabsdet: pivots.abs()?.log()?.sum(Keep(1))? }))
}
