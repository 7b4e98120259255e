//! What the factorisations share: a checked stack of matrices, the primitive, and its failures.

use latens_ir::factor::{Factor, Factoring};
use latens_ir::layout::numel;
use latens_ir::{Dims, Layout, MapOp, Number, Primitive, ensure, err};
use latens_runtime::Hardware;

use super::scaling::{peaks, power_of_two};
use crate::ops::{fill, iota, matrix_shape, wide_float};
use crate::record::{Apply, Guard, try_array};
use crate::{DType, Keep, Result, Tensor};

/// The axes of a stack that number the rows of each matrix, and its columns.
pub const ROWS: usize = 1;
pub const COLUMNS: usize = 2;
pub const EACH: Keep<[usize; 2]> = Keep([ROWS, COLUMNS]);

/// The matrix itself, unless it is not square.
pub fn square(a: &Tensor) -> Result<&Tensor> {
    let (_, rows, columns) = matrix_shape(a)?;
    ensure!(rows == columns, Shape, "shape {:?} is not square in its last two axes", a.shape()?);
    Ok(a)
}

/// The largest size of an element of each matrix in a stack, or NaN.
pub fn peak(x: &Tensor) -> Result<Tensor> {
    peaks(x, &[ROWS, COLUMNS])
}

/// Whether `x` is on a GPU, which calls for other algorithms.
pub fn is_on_gpu(x: &Tensor) -> bool {
    x.device().0.hardware() != Hardware::Cpu
}

/// `x`, with ones on the diagonal and zeros elsewhere in each matrix for which `replaced` is true.
pub fn or_identity(x: &Tensor, replaced: &Tensor) -> Result<Tensor> {
    let [_, rows, columns] = x.dims()?;
    replaced.select(Tensor::eye_with([rows, columns], 0, x.dtype(), x.device())?, x)
}

/// A user's matrices. Everything here has three axes, of which the first numbers them.
pub struct Stack {
    /// As `F32` or `F64`.
    pub a: Tensor,
    pub peak: Tensor,
    /// Whether a matrix has a NaN or an infinity.
    pub invalid: Tensor,
    batch: Dims,
    dtype: DType,
}

/// The results of a factorisation, as stacks of matrices.
pub struct Factors<const N: usize> {
    pub parts: [Tensor; N],
    pub status: Tensor,
}

impl Stack {
    pub fn new(a: &Tensor) -> Result<Stack> {
        Stack::computed_as(a, wide_float(a.dtype()), a.dtype().or_float())
    }

    /// `dtype` is that of the results.
    pub fn computed_as(a: &Tensor, compute: DType, dtype: DType) -> Result<Stack> {
        Ok(Stack::with_peaks(a, compute, dtype, &[ROWS, COLUMNS])?.0)
    }

    /// The stack, and from the same pass over it, the largest sizes along `axes`.
    pub fn with_peaks(a: &Tensor, compute: DType, dtype: DType, axes: &[usize]) -> Result<(Stack, Tensor)> {
        let (batch, rows, columns) = matrix_shape(a)?;
        Factoring::check_size(rows, columns)?;
        let a = a.reshaped(&[numel(batch), rows, columns])?.cast(compute)?;
        let peaks = peaks(&a, axes)?;
        // An empty matrix may have very many columns, whose peaks should not be read.
        let peak = if axes.len() == 1 { peak(if a.size()? > 0 { &peaks } else { &a })? } else { peaks.clone() };
        Ok((Stack { invalid: peak.isfinite()?.logical_not()?, a, peak, batch: batch.into(), dtype }, peaks))
    }

    /// What each matrix is divided by to bring it near 1.
    pub fn scale(&self) -> Result<Tensor> {
        power_of_two(&self.peak)
    }

    /// The scale of each matrix, and the matrix over it, whose squares cannot overflow. An invalid one has become
    /// the identity. With `transposed` that is what is made, so that it is laid out as a library takes it.
    pub fn normalised(&self, transposed: bool) -> Result<(Tensor, Tensor)> {
        let scale = self.scale()?;
        let a = if transposed { self.a.matrix_transpose()?.contiguous()? } else { self.a.clone() };
        let normalised = or_identity(&(a / &scale), &self.invalid)?;
        Ok((scale, normalised))
    }

    /// A 1 for each matrix. It fails if a matrix is invalid or its status is not 0, which `explain`
    /// then puts into words. A result depends on that by being multiplied with it.
    pub fn verdict(&self, status: &Tensor, explain: fn(i64) -> String) -> Result<Tensor> {
        // There may be very many empty matrices, and none can be at fault.
        if self.a.size()? == 0 {
            return self.peak.ones_like();
        }
        let ones = self.peak.ones_like()?;
        unless_failed(&self.batch, &self.invalid, status, explain, |guard| {
            Apply::new(Primitive::Map(MapOp::Copy), ones.dtype()).guarded(guard).on(&[&ones])
        })
    }

    /// The verdict on a factorisation that fails only if a matrix is invalid.
    pub fn validity(&self) -> Result<Tensor> {
        self.verdict(&self.invalid, |_| String::new())
    }

    /// A result for the user: with the leading axes back, and the first `axes` of each matrix's two.
    pub fn result(&self, x: Tensor, axes: usize) -> Result<Tensor> {
        let x = if x.dtype().is_float() { x.cast(self.dtype)? } else { x };
        x.reshaped(&[&self.batch, &x.shape()?[1..=axes]].concat())
    }
}

/// Calls `record` with the check that no matrix is `invalid` or has a `status` other than 0. A failure names the first,
/// by its place along the leading axes `batch`.
pub fn unless_failed(
    batch: &[usize],
    invalid: &Tensor,
    status: &Tensor,
    explain: fn(i64) -> String,
    record: impl FnOnce(Guard) -> Result<Tensor>,
) -> Result<Tensor> {
    let code = invalid.select(0, status.abs()?.cast(DType::U32)?)?;
    let (bad, batch) = ((invalid | status.ne(0)?).checked()?, Dims::from_slice(batch));
    let payload = (iota(bad.shape()?, &bad)? * (1_i64 << 22) + code.minimum((1 << 22) - 1)?).checked()?;
    let describe = std::sync::Arc::new(move |payload: i64| {
        let (index, whole) = ((payload >> 22) as usize, Layout::contiguous(&batch));
        let place: Vec<_> = whole.strides.iter().zip(&batch).map(|(&step, len)| index / step as usize % len).collect();
        let matrix = if batch.is_empty() { "the matrix".into() } else { format!("matrix {place:?} of the batch") };
        match payload % (1 << 22) {
            0 => err!(Linalg, "{matrix} has a NaN or an infinity"),
            code => err!(Linalg, "{matrix} {}", explain(code)),
        }
    });
    record(Guard { bad: &bad, payload: &payload, describe })
}

pub fn did_not_converge(_: i64) -> String {
    "could not be factorised: the iteration did not converge".into()
}

/// Records the primitive, on operands that are laid out as it takes them.
pub fn factorise<const N: usize>(factor: Factor, operands: &[&Tensor]) -> Result<Factors<N>> {
    let last = operands[operands.len() - 1];
    let dtype = last.dtype();
    let results = if last.size()? > 0 {
        Apply::new(Primitive::Factor(factor), dtype).all_on(operands)?
    } else {
        let [batch, outer, inner] = last.dims()?;
        let [rows, columns] = if factor.is_row_major() { [outer, inner] } else { [inner, outer] };
        // All that an empty matrix has is the sign of its order, which is 1, and its status, which is 0.
        let shapes = Factoring { factor, dtype, batch, rows, columns }.result_shapes().enumerate();
        shapes.map(|(at, shape)| fill(&shape, Number::Bool(at < N), dtype, last)).collect::<Result<_>>()?
    };
    let matrices =
        |at: usize| if factor.is_row_major() { Ok(results[at].clone()) } else { results[at].matrix_transpose() };
    Ok(Factors { parts: try_array(matrices)?, status: results[N].clone() })
}
