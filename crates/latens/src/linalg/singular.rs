//! How an SVD is computed, by shape and device.
//!
//! A small or squarish matrix goes to the primitive, and a tall one is reduced to its R first. A GPU's primitive takes
//! only small matrices. There a large one is split as U H by the polar iteration, which is all products, and H's
//! eigenvectors give the rest (Nakatsukasa and Higham 2013).

use latens_ir::ensure;
use latens_ir::factor::{Factor, Factoring};

use super::dither::symmetric_dithered;
use super::householder::qr_of_tall;
use super::mixer::Mixer;
use super::scaling::peaks;
use super::stack::{EACH, Factors, ROWS, factorise, is_on_gpu, or_identity};
use crate::ops::{gather, matrix_shape, wide_float};
use crate::{DType, Result, Tensor};

/// Up to this many rows, QR first would add more launches than it saves work.
const MAX_UNREDUCED_ROWS: usize = 32;
/// The largest symmetric eigenproblem whose workspace cuSOLVER can count.
const MAX_GPU_ORDER: usize = 23_154;
/// In the polar iteration, sums of more terms than this lose too much in `F32`.
const MAX_SINGLE_ROWS: usize = 8192;
/// The multiplications in a product from which fast `F64` units are worth the wider data.
const MIN_WIDENED_WORK: usize = 1 << 33;

/// The reduced SVD of a stack. U and V are kept as products, which a caller may apply without multiplying them out.
pub struct Singular {
    pub left: Vec<Tensor>,
    /// Descending, along the last axis.
    pub values: Tensor,
    right: Vec<Tensor>,
    /// Not 0 if an iteration did not converge.
    pub status: Tensor,
}

impl Singular {
    /// The matrices must be finite, with elements that are at most near 1, and not all far below it.
    pub fn of(x: &Tensor) -> Result<Singular> {
        let [batch, rows, columns] = x.dims()?;
        if rows < columns {
            let Singular { left, values, right, status } = Singular::of(&x.matrix_transpose()?)?;
            return Ok(Singular { left: right, values, right: left, status });
        }
        let fits_primitive = |rows| {
            !is_on_gpu(x) || Factoring { factor: Factor::Svd, dtype: x.dtype(), batch, rows, columns }.is_small()
        };
        let is_tall = rows >= 2 * columns && rows > MAX_UNREDUCED_ROWS;
        // The iteration makes several times the multiplications of QR, but at the full speed of the products.
        let prefers_polar = !is_tall || x.device().0.hardware().has_fast_doubles();
        if x.size()? == 0 || (fits_primitive(rows) && !is_tall) {
            let Factors { parts: [u, values, v], status } =
                factorise(Factor::Svd, &[&x.matrix_transpose()?.contiguous()?])?;
            Ok(Singular { left: vec![u], values: values.matrix_transpose()?, right: vec![v], status })
        } else if !fits_primitive(columns) && prefers_polar {
            Singular::by_polar(x)
        } else {
            let [q, r] = qr_of_tall(x, &peaks(x, &[ROWS])?)?;
            let mut svd = Singular::of(&r)?;
            svd.left.insert(0, q);
            Ok(svd)
        }
    }

    fn by_polar(x: &Tensor) -> Result<Singular> {
        let dtype = x.dtype();
        let x = x.cast(iteration_dtype(x)?)?;
        let mixer = Mixer::new(&x)?;
        let size = x.square()?.sum(EACH)?.sqrt()?;
        let mixed = or_identity(&(mixer.apply(&x)? / &size), &size.eq(0)?)?;
        let (u, polar_status) = orthonormal_factor(&mixed, dtype)?;
        let product = u.matrix_transpose()?.matmul(&mixed)?;
        // The eigenvalues come in ascending order, so this takes those of −H.
        let negated = ((&product + product.matrix_transpose()?) * -0.5).cast(dtype)?;
        let Factors { parts: [vectors, values], status } = eigenpairs(&negated)?;
        // Only rounding errors make an eigenvalue of H negative.
        let values = values.matrix_transpose()?.minimum(0)?.abs()? * size.cast(dtype)?;
        let v = mixer.apply_right(&vectors.matrix_transpose()?)?.matrix_transpose()?;
        Ok(Singular {
            left: vec![mixer.apply_left(&u)?.cast(dtype)?, vectors],
            values: values.checked()?,
            right: vec![v.cast(dtype)?],
            status: status.abs()?.maximum(polar_status.cast(dtype)?)?,
        })
    }

    pub fn u(&self) -> Result<Tensor> {
        multiply_out(&self.left)
    }

    pub fn v(&self) -> Result<Tensor> {
        multiply_out(&self.right)
    }
}

/// The eigenvectors and the eigenvalues, in ascending order, of matrices that are laid out as the primitive takes them.
pub fn eigenpairs(x: &Tensor) -> Result<Factors<2>> {
    let [batch, rows, columns] = x.dims()?;
    let task = Factoring { factor: Factor::Eigh, dtype: x.dtype(), batch, rows, columns };
    if !is_on_gpu(x) || task.is_small() {
        return factorise(Factor::Eigh, &[x]);
    }
    let Factors { parts: [vectors, values], status } = factorise(Factor::Eigh, &[&symmetric_dithered(x)?])?;
    // Within a cluster, cuSOLVER leaves them out of order by a rounding error.
    let order = values.argsort(ROWS)?;
    let vectors = gather(&vectors.matrix_transpose()?, &order, ROWS, None)?.matrix_transpose()?;
    Ok(Factors { parts: [vectors, gather(&values, &order, ROWS, None)?], status })
}

/// From the right, where the factors are small.
fn multiply_out(factors: &[Tensor]) -> Result<Tensor> {
    let (last, others) = factors.split_last().expect("there is a factor");
    others.iter().try_rfold(last.clone(), |product, factor| factor.matmul(&product))
}

/// Refuses matrices whose SVD or eigenproblem is too large for their device.
pub fn check_order(a: &Tensor) -> Result<()> {
    let (_, rows, columns) = matrix_shape(a)?;
    ensure!(
        rows.min(columns) <= MAX_GPU_ORDER || !is_on_gpu(a),
        Shape,
        "a {rows} by {columns} matrix is past cuSOLVER's limit of {MAX_GPU_ORDER} for the shorter side; the CPU has none"
    );
    Ok(())
}

/// The dtype in which the polar iteration takes the matrices `a`.
pub fn iteration_dtype(a: &Tensor) -> Result<DType> {
    let (_, rows, columns) = matrix_shape(a)?;
    let is_heavy = (rows * columns).saturating_mul(rows.min(columns)) >= MIN_WIDENED_WORK;
    let is_widened = rows.max(columns) > MAX_SINGLE_ROWS || (is_heavy && a.device().0.hardware().has_fast_doubles());
    Ok(if is_widened { DType::F64 } else { wide_float(a.dtype()) })
}

/// The polar factor, to the accuracy of `dtype`, of matrices that are not wide and whose 2-norms are at most 1. The
/// second result is the status.
pub fn orthonormal_factor(x: &Tensor, dtype: DType) -> Result<(Tensor, Tensor)> {
    let coarse = x.dtype() == DType::F64 && dtype != DType::F64;
    let Factors { parts: [u], status } = factorise(Factor::Polar { coarse }, &[x])?;
    Ok((u, status))
}
