//! The units of work that a back end compiles, and the memory that each may touch.

use crate::backend::Arguments;
use crate::factor::Factoring;
use crate::kernel::{Action, Kernel};
use crate::{DType, ReduceOp, Result, ensure};

/// One launch. But for `Fused`, the buffers and offsets are the operands' and then the result's.
/// See [`Primitive`](crate::Primitive) for what each does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    /// A generated kernel.
    Fused(Kernel),
    /// A product of float matrices.
    Matmul(Matmul),
    /// A running sum or product.
    Scan(Scan),
    /// A stable sort.
    Argsort(Argsort),
    /// The positions of true elements.
    Compact(Compact),
    /// Sums between bounds.
    RangeSum(RangeSum),
    /// A factorisation.
    Factor(Factoring),
}

/// A scan along the middle axis of `[outer, len, inner]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Scan {
    pub op: ReduceOp,
    pub dtype: DType,
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

/// A sort of each row of `[rows, len]` keys by their low `bits`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Argsort {
    pub dtype: DType,
    pub bits: usize,
    /// Whether the result is the sorted keys, and not their order.
    pub keys_only: bool,
    pub rows: usize,
    pub len: usize,
}

/// The first `count` positions at which `len` bools are true. Any that are lacking are 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Compact {
    pub len: usize,
    pub count: usize,
}

/// `ranges` sums for each row of `[rows, len]`. Bounds are clamped to the row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct RangeSum {
    pub dtype: DType,
    pub rows: usize,
    pub len: usize,
    pub ranges: usize,
    /// Whether all rows have the same bounds.
    pub shared: bool,
}

/// `batch` products of `[m, k]` by `[k, n]`, none of them empty, into a row-major result.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Matmul {
    pub dtype: DType,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The batch, row and column strides of A, for which [`Matmul::storage`] has an answer.
    pub a: [isize; 3],
    /// The same for B.
    pub b: [isize; 3],
}

/// How a BLAS library sees a matrix: the order, and the distance between its lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum MatrixStorage {
    RowMajor(usize),
    ColumnMajor(usize),
}

impl Matmul {
    /// How a matrix with these lengths and strides is stored, if a library can take it as it is.
    pub fn storage([rows, columns]: [usize; 2], [row, column]: [isize; 2]) -> Option<MatrixStorage> {
        let lines = |count: usize, apart: isize, len: usize, step: isize| {
            let apart = if count == 1 { len as isize } else { apart };
            ((step == 1 || len == 1) && apart >= len as isize && apart <= i32::MAX as isize).then_some(apart as usize)
        };
        (lines(rows, row, columns, column).map(MatrixStorage::RowMajor))
            .or_else(|| lines(columns, column, rows, row).map(MatrixStorage::ColumnMajor))
    }
}

/// The span of a buffer that a task touches, in elements from one of its offsets.
#[derive(Clone, Debug)]
struct Span {
    buffer: usize,
    offset: usize,
    size: usize,
    low: isize,
    high: isize,
}

/// Everything that a task touches. Back ends check each launch against it, so that a wrong plan is
/// an error and not a stray access.
#[derive(Clone, Debug, Default)]
pub struct Footprint(Vec<Span>);

impl Footprint {
    fn add<'a>(
        &mut self,
        (buffer, offset, dtype): (usize, usize, DType),
        axes: impl IntoIterator<Item = (&'a usize, &'a isize)>,
    ) {
        let mut span = Span { buffer, offset, size: dtype.size(), low: 0, high: 0 };
        for (&len, &stride) in axes {
            let Some(last) = len.checked_sub(1) else { return };
            *if stride < 0 { &mut span.low } else { &mut span.high } += last as isize * stride;
        }
        self.0.push(span);
    }

    /// Adds contiguous buffers, each with its dtype and length.
    fn add_whole(&mut self, buffers: &[(DType, usize)]) {
        buffers.iter().enumerate().for_each(|(at, (dtype, len))| self.add((at, at, *dtype), [(len, &1)]));
    }

    /// Fails if a launch with `arguments` would leave its buffers.
    pub fn check(&self, arguments: &Arguments) -> Result<()> {
        for span in &self.0 {
            let offset = arguments.offsets[span.offset] as isize;
            let len = (arguments.buffers[span.buffer].bytes() / span.size) as isize;
            ensure!(offset + span.low >= 0 && offset + span.high < len, Internal, "{span:?} leaves its buffer");
        }
        Ok(())
    }
}

impl Task {
    /// Roughly how long it takes, as the number of elements that a GPU would copy in that time.
    pub fn weight(&self) -> u64 {
        let product = |factors: &[usize]| factors.iter().fold(1_u64, |all, &factor| all.saturating_mul(factor as u64));
        match *self {
            Self::Fused(ref kernel) => {
                product(&[kernel.row_count(), kernel.row_len(), 1 + kernel.instructions.len() / 64])
            }
            Self::Matmul(Matmul { dtype, batch, m, n, k, .. }) => {
                product(&[batch, m, n, k]) / if dtype.size() == 2 { 1024 } else { 64 }
            }
            Self::Scan(Scan { outer, len, inner, .. }) => product(&[outer, len, inner, 2]),
            Self::Argsort(Argsort { rows, len, .. }) => product(&[rows, len, 24]),
            Self::Compact(Compact { len, .. }) => len as u64,
            Self::RangeSum(RangeSum { rows, len, ranges, .. }) => product(&[rows, len + ranges]),
            Self::Factor(Factoring { batch, rows, columns, .. }) => product(&[batch, rows, columns, rows.min(columns)]),
        }
        .min(1 << 50)
    }

    /// The memory that this touches.
    pub fn footprint(&self) -> Footprint {
        let mut footprint = Footprint::default();
        match self {
            Self::Fused(kernel) => {
                for instruction in &kernel.instructions {
                    let (buffer, at, picked) = match &instruction.action {
                        Action::Load { buffer, access } | Action::Store { buffer, access, .. } => {
                            (*buffer, *access, None)
                        }
                        Action::Gather { buffer, access, len, stride, .. } => (*buffer, *access, Some((len, stride))),
                        _ => continue,
                    };
                    let access = &kernel.accesses[at];
                    let columns = kernel.columns.iter().zip(&access.columns).filter(|(_, stride)| **stride != 0);
                    let axes = kernel.rows.iter().zip(&access.rows).chain(columns).chain(picked);
                    footprint.add((buffer, at, instruction.dtype), axes);
                }
            }
            &Self::Matmul(Matmul { dtype, batch, m, n, k, a, b }) => {
                footprint.add((0, 0, dtype), [batch, m, k].iter().zip(&a));
                footprint.add((1, 1, dtype), [batch, k, n].iter().zip(&b));
                footprint.add((2, 2, dtype), [(&(batch * m * n), &1)]);
            }
            &Self::Scan(Scan { dtype, outer, len, inner, .. }) => {
                footprint.add_whole(&[(dtype, outer * len * inner); 2])
            }
            &Self::Argsort(Argsort { dtype, rows, len, keys_only, .. }) => {
                footprint.add_whole(&[(dtype, rows * len), (if keys_only { dtype } else { DType::I64 }, rows * len)])
            }
            Self::Factor(task) => {
                footprint.add_whole(&Vec::from_iter(task.lens().iter().map(|&len| (task.dtype, len))))
            }
            &Self::Compact(Compact { len, count }) => footprint.add_whole(&[(DType::Bool, len), (DType::I64, count)]),
            &Self::RangeSum(RangeSum { dtype, rows, len, ranges, shared }) => {
                let bounds = if shared { ranges + 1 } else { rows * (ranges + 1) };
                footprint.add_whole(&[(dtype, rows * len), (DType::I64, bounds), (dtype, rows * ranges)]);
            }
        }
        footprint
    }
}
