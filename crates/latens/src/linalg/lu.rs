//! LU with partial pivoting, of matrices whose rows and columns have been scaled to one size.

use latens_ir::factor::Factor;
use latens_ir::tiny::CLEAR_GAIN;

use super::scaling::{Levels, level, lowest, shifted};
use super::stack::{COLUMNS, ROWS, Stack, factorise, or_identity};
use crate::ops::{float_limits, gather};
use crate::{DType, Keep, Result, Tensor};

/// Far below every level, but far from the end of `I16`.
const LEVEL_OF_ZERO: i16 = -10_000;

/// Square matrices, each of whose rows and columns has been shifted to about one level.
pub struct Equilibrated {
    pub stack: Stack,
    /// Each row is a column of the scaled matrix. An invalid matrix has become the identity.
    pub transposed: Tensor,
    /// The shifts of A's rows and of its columns, both along the last axis.
    pub row_shifts: Tensor,
    pub column_shifts: Tensor,
    /// The level of each matrix.
    pub level: Tensor,
}

impl Equilibrated {
    pub fn new(a: &Tensor, compute: DType, dtype: DType) -> Result<Equilibrated> {
        let (stack, column_peaks) = Stack::with_peaks(a, compute, dtype, &[ROWS])?;
        let [row_shifts, column_shifts] = shifts_to_one(&stack.a, &column_peaks)?;
        // The level is high enough to make subnormal elements normal, and if it can be, to keep the whole diagonal:
        // in a triangular matrix that has the pivots, however small they are.
        let levels = Levels::of(compute);
        let diagonal = stack.a.diagonal()?.expand_dims(ROWS)?;
        let least = lowest(&(level(&diagonal)? + &row_shifts + &column_shifts), &diagonal.ne(0)?, COLUMNS)?;
        let level = (levels.floor - least).clip(levels.digits, levels.ceiling)?;
        let row_shifts = (row_shifts + &level).checked()?;
        let scaled =
            shifted(&stack.a.matrix_transpose()?.contiguous()?, &(&row_shifts + column_shifts.matrix_transpose()?))?;
        let transposed = or_identity(&scaled, &stack.invalid)?;
        Ok(Equilibrated { stack, transposed, row_shifts, column_shifts, level })
    }

    /// The scaling of Aᵀ. The `stack` stays that of A.
    pub fn transpose(self) -> Result<Equilibrated> {
        Ok(Equilibrated {
            transposed: self.transposed.matrix_transpose()?,
            row_shifts: (&self.column_shifts + &self.level).checked()?,
            column_shifts: (&self.row_shifts - &self.level).checked()?,
            ..self
        })
    }
}

/// Shifts of the rows and of the columns that bring the largest element of each to about 1.
///
/// Scaling the rows first spoils a matrix whose columns are badly scaled, and the other way round. The better order
/// is the one that leaves the larger determinant. If neither is clearly better, each does half, which also halves the
/// range that a right-hand side and a solution must span.
fn shifts_to_one(a: &Tensor, column_peaks: &Tensor) -> Result<[Tensor; 2]> {
    let columns_alone = level(column_peaks)?;
    // The other passes read these in place of the matrix, as they are narrower.
    let levels = a.eq(0)?.select(LEVEL_OF_ZERO, level(a)?)?.cast(DType::I16)?;
    // A line of zeros is taken to be far down, but not so far that its zeros come up with it.
    let highest = |levels: Tensor, axis: usize| {
        let highest = if levels.size()? == 0 { levels.sum(Keep(axis))? } else { levels.max(Keep(axis))? };
        highest.cast(columns_alone.dtype())?.maximum(-Levels::of(a.dtype()).span)
    };
    let rows_alone = highest(levels.clone(), COLUMNS)?;
    let rows_after = highest(&levels - columns_alone.cast(DType::I16)?, COLUMNS)?.matrix_transpose()?;
    let columns_after = highest(&levels - rows_alone.cast(DType::I16)?, ROWS)?;
    let rows_alone = rows_alone.matrix_transpose()?;

    let gain = (&columns_alone + &rows_after - &rows_alone - &columns_after).sum(Keep(COLUMNS))?;
    let margin = (CLEAR_GAIN * a.shape()?[ROWS]) as i64;
    let [rows_win, columns_win] = [gain.gt(margin)?, gain.lt(-margin)?];
    let shift = |rows_first: Tensor, columns_first: Tensor| {
        let halfway = (&rows_first + &columns_first).shift_right(1)?;
        (-rows_win.select(rows_first, columns_win.select(columns_first, halfway)?)?).checked()
    };
    Ok([shift(rows_alone, rows_after)?, shift(columns_after, columns_alone)?])
}

/// P A = L U, for a stack.
pub struct Lu {
    /// L below the diagonal, and U.
    pub both: Tensor,
    /// The row of A that each row stands for.
    pub order: Tensor,
    /// The determinant of P.
    pub parity: Tensor,
}

impl Lu {
    pub fn new(transposed: &Tensor) -> Result<Lu> {
        let [both, order, parity] = factorise(Factor::Lu, &[transposed])?.parts;
        Ok(Lu { both, order, parity })
    }

    /// The right-hand sides and the solutions are rows.
    pub fn solve(&self, sides: &Tensor) -> Result<Tensor> {
        let triangles = self.both.matrix_transpose()?.contiguous()?;
        let permuted = gather(sides, &self.order.cast(DType::I64)?.matrix_transpose()?, COLUMNS, None)?;
        let halfway = substitute(&triangles, &permuted, Factor::Substitute { upper: false, unit: true })?;
        substitute(&triangles, &halfway, Factor::Substitute { upper: true, unit: false })
    }
}

/// Whether the diagonal of a scaled triangle has a zero, or an element so far below the rest that it is subnormal.
/// The libraries multiply by its reciprocal, so what comes after it may be NaN.
pub fn has_no_pivot(triangles: &Tensor) -> Result<Tensor> {
    let least_normal = float_limits(triangles.dtype())[1];
    triangles.diagonal()?.expand_dims(ROWS)?.abs()?.lt(least_normal)?.any(Keep(COLUMNS))
}

/// Solves with triangles that are given transposed. The right-hand sides and the solutions are rows.
pub fn substitute(transposed: &Tensor, sides: &Tensor, how: Factor) -> Result<Tensor> {
    let [x] = factorise(how, &[&transposed.contiguous()?, &sides.contiguous()?])?.parts;
    x.matrix_transpose()
}
