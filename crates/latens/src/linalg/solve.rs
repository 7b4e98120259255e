//! Square linear systems and inverses.

use latens_ir::factor::Factor;
use latens_ir::tiny::Structure;

use super::gradients;
use super::lu::{Equilibrated, Lu, has_no_pivot, substitute};
use super::scaling::{Levels, highest, level, lowest, shifted};
use super::stack::{COLUMNS, Stack, square};
use super::system::System;
use crate::grad::with_formula;
use crate::ops::matrix_shape;
use crate::record::op;
use crate::{Result, Tensor, complex};

/// The half of a matrix that is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Triangle {
    /// The diagonal and below.
    Lower,
    /// The diagonal and above.
    Upper,
}

/// Solving. `b` is a vector if it has one axis, and else matrices, whose leading axes broadcast with
/// A's. See [`linalg`](crate::linalg) for the rest.
impl Tensor {
    /// The x with A x = b, by LU with partial pivoting. It fails if a pivot is zero.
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
        let dtype = self.dtype().promote(b.dtype()).or_float();
        op("solve", [self, b], Ok(dtype), move |inputs @ [a, b]| {
            if dtype.is_complex() {
                return check_sides(a, b).and_then(|()| complex::solve(a, b, dtype));
            }
            with_formula(inputs, |[a, b]| by_lu(a, b), |inputs, x, g| gradients::system(inputs, x, g, Tensor::solve))
        })
    }

    /// The x with T x = b, where T is one triangle of the tensor. It fails if the diagonal has a zero.
    #[track_caller]
    pub fn solve_triangular(&self, b: &Tensor, triangle: Triangle) -> Result<Tensor> {
        let dtype = self.dtype().promote(b.dtype()).or_float();
        op("solve_triangular", [self, b], Ok(dtype), move |[a, b]| {
            let (a, opposite) = match triangle {
                Triangle::Lower => (square(a)?.tril(0)?, Triangle::Upper),
                Triangle::Upper => (square(a)?.triu(0)?, Triangle::Lower),
            };
            if dtype.is_complex() {
                return check_sides(&a, b).and_then(|()| complex::solve_triangular(&a, b, triangle, dtype));
            }
            let rule = move |inputs: [&Tensor; 2], x: &Tensor, g: &Tensor| {
                gradients::system(inputs, x, g, |a, g| a.solve_triangular(g, opposite))
            };
            with_formula([&a, b], |[a, b]| by_substitution(a, b, triangle), rule)
        })
    }

    /// The x with L Lᵀ x = b, where L is the lower triangle of the tensor, as [`cholesky`](Self::cholesky) gives it.
    /// `b` is taken as by [`solve`](Self::solve).
    #[track_caller]
    pub fn cholesky_solve(&self, b: &Tensor) -> Result<Tensor> {
        op("cholesky_solve", [self, b], Ok(self.dtype().promote(b.dtype()).or_float()), |[l, b]| {
            with_formula([&square(l)?.tril(0)?, b], |[l, b]| by_two_substitutions(l, b), gradients::cholesky_system)
        })
    }

    /// The inverse. [`solve`](Self::solve) is quicker, and more accurate, than a product with it.
    #[track_caller]
    pub fn inv(&self) -> Result<Tensor> {
        op("inv", [self], Ok(self.dtype().or_float()), |[a]| {
            a.solve(&Tensor::eye(matrix_shape(square(a)?)?.1, a.dtype(), a.device())?)
        })
    }
}

/// Refuses complex systems whose shapes do not fit, before they take others.
fn check_sides(a: &Tensor, b: &Tensor) -> Result<()> {
    System::new(square(&a.real()?)?, &b.real()?).map(drop)
}

fn by_lu(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let system = System::new(square(a)?, b)?;
    if system.is_tiny(a)? {
        return system.solve_tiny(a, Structure::Full, singular);
    }
    let scaled = Equilibrated::new(a, system.compute, system.dtype)?;
    let lu = Lu::new(&scaled.transposed)?;
    let ones = nonsingular(&scaled.stack, &has_no_pivot(&lu.both)?)?;
    system.result(&solutions(&system, &scaled, lu)?, &ones)
}

/// The solutions, as rows, from the factors of the scaled matrices. Nothing is checked.
pub fn solutions(system: &System, scaled: &Equilibrated, lu: Lu) -> Result<Tensor> {
    let both = system.spread(&lu.both.matrix_transpose()?)?.matrix_transpose()?;
    let lu = Lu { both, order: system.spread(&lu.order)?, ..lu };
    in_scaled_units(system, scaled, &system.sides()?, |sides| lu.solve(sides))
}

fn by_substitution(a: &Tensor, b: &Tensor, triangle: Triangle) -> Result<Tensor> {
    let system = System::new(a, b)?;
    if system.is_tiny(a)? {
        let structure = if triangle == Triangle::Upper { Structure::Upper } else { Structure::Lower };
        return system.solve_tiny(a, structure, singular);
    }
    let scaled = Equilibrated::new(a, system.compute, system.dtype)?;
    let ones = nonsingular(&scaled.stack, &has_no_pivot(&scaled.transposed)?)?;
    system.result(&substituted(&system, &scaled, &system.sides()?, triangle)?, &ones)
}

/// Solves with L and then with Lᵀ. Scaling a triangle takes longer than solving with it, so that is done once.
fn by_two_substitutions(l: &Tensor, b: &Tensor) -> Result<Tensor> {
    let system = &System::new(l, b)?;
    if system.is_tiny(l)? {
        let halfway = by_substitution(l, &system.b, Triangle::Lower)?;
        let x = by_substitution(&l.matrix_transpose()?, &halfway, Triangle::Upper)?.cast(system.dtype)?;
        return if system.is_vector { x.squeeze(-1) } else { Ok(x) };
    }
    let scaled = Equilibrated::new(l, system.compute, system.dtype)?;
    let ones = nonsingular(&scaled.stack, &has_no_pivot(&scaled.transposed)?)?;
    let halfway = substituted(system, &scaled, &system.sides()?, Triangle::Lower)?;
    system.result(&substituted(system, &scaled.transpose()?, &halfway, Triangle::Upper)?, &ones)
}

/// The right-hand sides and the solutions are rows.
fn substituted(system: &System, scaled: &Equilibrated, sides: &Tensor, triangle: Triangle) -> Result<Tensor> {
    let how = Factor::Substitute { upper: triangle == Triangle::Upper, unit: false };
    in_scaled_units(system, scaled, sides, |sides| substitute(&system.spread(&scaled.transposed)?, sides, how))
}

/// The solutions, as rows, by a way to `solve` with the scaled matrices.
fn in_scaled_units(
    system: &System,
    scaled: &Equilibrated,
    sides: &Tensor,
    solve: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let row_shifts = system.spread(&scaled.row_shifts)?;
    // Each side gets a shift of its own, which puts it and its solution in the middle of the range, or at least under
    // the ceiling. The solution is lower than the side by about the matrix's level.
    let levels = level(sides)? + &row_shifts;
    let counts = sides.ne(0)?;
    let high = highest(&levels, &counts, COLUMNS)?;
    let low = lowest(&levels, &counts, COLUMNS)? - system.spread(&scaled.level)?;
    let side_shifts = (-(&high + low)).shift_right(1)?.minimum(Levels::of(system.compute).ceiling - high)?;
    let solutions = solve(&shifted(sides, &(row_shifts + &side_shifts))?)?;
    shifted(&solutions, &(system.spread(&scaled.column_shifts)? - side_shifts))
}

fn nonsingular(stack: &Stack, is_singular: &Tensor) -> Result<Tensor> {
    stack.verdict(is_singular, singular)
}

fn singular(_status: i64) -> String {
    "is singular; lstsq takes any matrix".into()
}
