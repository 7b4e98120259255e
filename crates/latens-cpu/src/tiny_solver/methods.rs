//! The factorisations of one tiny matrix.

use std::array::from_fn;
use std::f64::consts::FRAC_1_SQRT_2;
use std::hint::select_unpredictable as select;

use latens_ir::tiny::Structure;

use super::scaling::{BEYOND, Matrix, Real, Shifts, equilibrate};

/// The right-hand sides that are solved side by side, which fill vectors.
const ABREAST: usize = 8;

/// A scaled matrix as triangles: itself if it is one, and else its LU with partial pivoting.
pub struct Factors<T, const N: usize> {
    /// Multipliers stay in the rows that they were made in.
    triangles: Matrix<T, N>,
    /// The row that each step swapped with its own.
    pivot_rows: [usize; N],
    structure: Structure,
    shifts: Shifts<N>,
}

impl<T: Real, const N: usize> Factors<T, N> {
    #[inline(always)]
    pub fn new(mut a: Matrix<T, N>, structure: Structure) -> Self {
        let shifts = equilibrate(&mut a);
        let mut pivot_rows = from_fn(|row| row);
        if structure == Structure::Full {
            (0..N).for_each(|step| pivot_rows[step] = eliminate(&mut a, step));
        }
        Factors { triangles: a, pivot_rows, structure, shifts }
    }

    /// Whether a pivot is zero or subnormal.
    #[inline(always)]
    pub fn has_no_pivot(&self) -> bool {
        (0..N).any(|i| self.triangles[i][i].exponent_field() == 0)
    }

    /// Writes to `x` the solutions for the columns of `b`. Both are row-major, with `N` rows.
    #[inline(always)]
    pub fn solve(&self, b: &[T], x: &mut [T]) {
        let columns = b.len() / N;
        let whole = columns - columns % ABREAST;
        for first in (0..whole).step_by(ABREAST) {
            self.solve_some::<ABREAST>(b, x, first);
        }
        for first in whole..columns {
            self.solve_some::<1>(b, x, first);
        }
    }

    /// The same for `L` columns from number `first`, each in a lane of its own.
    #[inline(always)]
    fn solve_some<const L: usize>(&self, b: &[T], out: &mut [T], first: usize) {
        let Factors { triangles: a, shifts, .. } = self;
        let columns = b.len() / N;
        let mut x = [[T::ZERO; L]; N];
        for i in 0..N {
            x[i].copy_from_slice(&b[i * columns + first..][..L]);
        }
        // A column's own shift puts it and its solution in the middle of the range, or at least under the ceiling.
        let (mut high, mut low) = ([-BEYOND; L], [BEYOND; L]);
        for (row, shift) in x.iter().zip(shifts.rows) {
            for lane in 0..L {
                let (is_zero, level) = (row[lane] == T::ZERO, row[lane].level() + shift);
                high[lane] = high[lane].max(select(is_zero, -BEYOND, level));
                low[lane] = low[lane].min(select(is_zero, BEYOND, level));
            }
        }
        let own: [_; L] = from_fn(|lane| ((shifts.level - high[lane] - low[lane]) >> 1).min(T::CEILING - high[lane]));
        for (row, shift) in x.iter_mut().zip(shifts.rows) {
            *row = shifted(*row, own.map(|own| shift + own));
        }
        if self.structure != Structure::Upper {
            for k in 0..N {
                match self.structure {
                    Structure::Lower => x[k] = divided(x[k], a[k][k]),
                    _ => x.swap(k, self.pivot_rows[k]),
                }
                for i in k + 1..N {
                    x[i] = less_multiple(x[i], a[i][k], x[k]);
                }
            }
        }
        if self.structure != Structure::Lower {
            for k in (0..N).rev() {
                x[k] = divided(x[k], a[k][k]);
                for i in 0..k {
                    x[i] = less_multiple(x[i], a[i][k], x[k]);
                }
            }
        }
        for i in 0..N {
            out[i * columns + first..][..L].copy_from_slice(&shifted(x[i], own.map(|own| shifts.columns[i] - own)));
        }
    }
}

#[inline(always)]
fn shifted<T: Real, const L: usize>(mut row: [T; L], shifts: [i32; L]) -> [T; L] {
    for lane in 0..L {
        row[lane] = row[lane].shifted(shifts[lane]);
    }
    row
}

#[inline(always)]
fn divided<T: Real, const L: usize>(mut row: [T; L], by: T) -> [T; L] {
    for x in &mut row {
        *x = *x / by;
    }
    row
}

#[inline(always)]
fn less_multiple<T: Real, const L: usize>(mut row: [T; L], factor: T, other: [T; L]) -> [T; L] {
    for lane in 0..L {
        row[lane] = row[lane] - factor * other[lane];
    }
    row
}

/// A fraction, and the exponent of 2 that goes with it.
pub fn determinant<T: Real, const N: usize>(a: Matrix<T, N>) -> (f64, i32) {
    let factors = Factors::new(a, Structure::Full);
    if factors.has_no_pivot() {
        return (0.0, 0);
    }
    let swaps = (0..N).filter(|&step| factors.pivot_rows[step] != step).count();
    let mut product = if swaps % 2 == 0 { 1.0 } else { -1.0 };
    let mut exponent = 0;
    for i in 0..N {
        let (fraction, own) = split(factors.triangles[i][i].into());
        product *= fraction;
        exponent += own - 2 * (factors.shifts.rows[i] + factors.shifts.columns[i]);
    }
    let (fraction, own) = split(product);
    (fraction, exponent + own)
}

/// A cofactor is the determinant with a 1 in its place, and zeros in the rest of its row and column.
pub fn cofactors<T: Real, const N: usize>(a: &Matrix<T, N>) -> Matrix<T, N> {
    let mut cofactors = *a;
    for (at, cofactor) in cofactors.as_flattened_mut().iter_mut().enumerate() {
        let mut crossed = *a;
        crossed[at / N] = [T::ZERO; N];
        crossed.iter_mut().for_each(|row| row[at % N] = T::ZERO);
        crossed[at / N][at % N] = T::of(1.0);
        let (fraction, exponent) = determinant(crossed);
        *cofactor = T::of(libm::scalbn(fraction, exponent));
    }
    cofactors
}

/// Step `k` of LU. Returns the row that had the pivot.
#[inline(always)]
fn eliminate<T: Real, const N: usize>(a: &mut Matrix<T, N>, k: usize) -> usize {
    let pivot_row = (k + 1..N).fold(k, |best, i| if a[i][k].abs() > a[best][k].abs() { i } else { best });
    (k..N).for_each(|j| (a[k][j], a[pivot_row][j]) = (a[pivot_row][j], a[k][j]));
    for i in k + 1..N {
        a[i][k] = a[i][k] / a[k][k];
        (k + 1..N).for_each(|j| a[i][j] = a[i][j] - a[i][k] * a[k][j]);
    }
    pivot_row
}

/// A normal number as a fraction whose size is from √½ to √2, and the exponent of 2 that goes with it.
#[inline(always)]
fn split(x: f64) -> (f64, i32) {
    let exponent = (x.abs().to_bits().cast_signed() - FRAC_1_SQRT_2.to_bits().cast_signed()) >> f64::FRACTION_BITS;
    (f64::from_bits(x.to_bits().wrapping_sub(exponent.cast_unsigned() << f64::FRACTION_BITS)), exponent as i32)
}

/// Replaces a lower triangle by L. Returns the order of the first minor that is not positive, or 0.
#[inline(always)]
pub fn cholesky<T: Real, const N: usize>(a: &mut Matrix<T, N>) -> i32 {
    // A row and its column are scaled only if their diagonal element is near an end of the range.
    let shifts: [_; N] = from_fn(|i| a[i][i].level().clamp(T::FLOOR, T::CEILING) - a[i][i].level());
    for j in 0..N {
        for i in j..N {
            let scaled = a[i][j] * T::power_of_two(shifts[i] + shifts[j]);
            let rest = (0..j).fold(scaled, |rest, k| rest - a[i][k] * a[j][k]);
            a[i][j] = match i == j {
                true if rest > T::ZERO => rest.sqrt(),
                true => return j as i32 + 1,
                false => rest / a[j][j],
            };
        }
    }
    *a = from_fn(|i| a[i].map(|x| x * T::power_of_two(-shifts[i])));
    0
}
