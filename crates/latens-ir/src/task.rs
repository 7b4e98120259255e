//! The units of work that a back end compiles.

use smallvec::SmallVec;

use crate::cost::{Cost, Properties};
use crate::factor::Factoring;
use crate::kernel::{Bundle, Kernel};
use crate::layout::numel;
use crate::tiny::{TinyMethod, TinyStack};
use crate::{DType, Dims, Dispatch, Layout, Primitive, ReduceOp, Result};

/// One launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "a box would cost each call an allocation at every new size")]
pub enum Task {
    /// Generated kernels.
    Fused(Bundle),
    /// One primitive that does not fuse.
    Call(Call),
}

/// A primitive at given sizes. Its buffers and offsets are its tensor operands' and then its results'.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// What it does.
    pub primitive: Primitive,
    /// The dtype that it works in.
    pub dtype: DType,
    /// Its tensor operands. Their offsets are launch arguments, and 0 here. So are its scalars, in order.
    pub operands: SmallVec<[(Layout, DType); 2]>,
    /// Its results, which are row-major.
    pub results: SmallVec<[(Dims, DType); 1]>,
}

impl Task {
    /// How it gets to the device.
    pub fn dispatch(&self) -> Dispatch {
        match self {
            Self::Fused(_) => Dispatch::Fused,
            Self::Call(call) => call.primitive.dispatch(),
        }
    }

    /// Its work.
    pub fn cost(&self, device: &Properties) -> Cost {
        match self {
            Self::Fused(bundle) => bundle.kernels.iter().map(Kernel::cost).sum(),
            Self::Call(call) => call.primitive.cost(call.dtype, call.shape(0), &call.results[0].0, device),
        }
    }
}

impl Call {
    /// The shape of a tensor operand.
    pub fn shape(&self, operand: usize) -> &[usize] {
        &self.operands[operand].0.shape
    }

    /// The number of rows of the first operand, and their length.
    fn rows(&self) -> (usize, usize) {
        self.shape(0).split_last().map_or((1, 1), |(&len, outer)| (numel(outer), len))
    }

    /// Its sizes, if it is a `Matmul`.
    pub fn matmul(&self) -> Matmul {
        let stack = |layout: &Layout| match (&layout.shape[..], &layout.strides[..]) {
            (&[rows, columns], &[row, column]) => ([1, rows, columns], [0, row, column]),
            (&[count, rows, columns], &[batch, row, column]) => ([count, rows, columns], [batch, row, column]),
            _ => unreachable!("the shape rule allows two or three axes"),
        };
        let ([batch, m, k], a) = stack(&self.operands[0].0);
        let ([_, _, n], b) = stack(&self.operands[1].0);
        Matmul { dtype: self.dtype, batch, m, n, k, a, b }
    }

    /// Its sizes, if it is a `Scan` by `op` along `axis`.
    pub fn scan(&self, op: ReduceOp, axis: u8) -> Scan {
        let (before, after) = self.shape(0).split_at(axis.into());
        Scan { op, dtype: self.dtype, outer: numel(before), len: after[0], inner: numel(&after[1..]) }
    }

    /// Its sizes, if it is an `Argsort` or a `Sort` by `bits`.
    pub fn argsort(&self, bits: u8) -> Argsort {
        let (rows, len) = self.rows();
        Argsort { dtype: self.dtype, bits: bits.into(), keys_only: self.primitive == Primitive::Sort(bits), rows, len }
    }

    /// Its sizes, if it is a `Compact`.
    pub fn compact(&self) -> Compact {
        Compact { len: numel(self.shape(0)), count: numel(&self.results[0].0) }
    }

    /// Its sizes, if it is a `SegmentSum`.
    pub fn segment_sum(&self) -> SegmentSum {
        let (rows, len) = self.rows();
        let bounds = self.shape(1);
        let segments = bounds[bounds.len() - 1] - 1;
        SegmentSum { dtype: self.dtype, rows, len, segments, shared: numel(bounds) == segments + 1 }
    }

    /// Its sizes, if it is a `Scatter` along `axis`.
    pub fn scatter(&self, op: ReduceOp, axis: u8) -> Scatter {
        let (before, after) = self.results[0].0.split_at(axis.into());
        let count = self.shape(0)[usize::from(axis)];
        Scatter {
            op,
            dtype: self.dtype,
            index_dtype: self.operands[0].1,
            outer: numel(before),
            count,
            inner: numel(&after[1..]),
            bins: after[0],
            shares_index: numel(self.shape(0)) == count,
            has_one_term: numel(self.shape(1)) == 1,
        }
    }

    /// Its sizes, if it is this `Factor`.
    pub fn factoring(&self, factor: crate::factor::Factor) -> Result<Factoring> {
        Factoring::of(factor, self.dtype, &self.shapes())
    }

    /// Its sizes, if it is this `Tiny`.
    pub fn tiny_stack(&self, method: TinyMethod) -> Result<TinyStack> {
        TinyStack::of(method, self.dtype, &self.shapes())
    }

    fn shapes(&self) -> Vec<&[usize]> {
        (0..self.operands.len()).map(|operand| self.shape(operand)).collect()
    }
}

/// What it is, in the user's terms.
impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let shapes = Vec::from_iter(self.operands.iter().map(|(layout, _)| format!("{:?}", layout.shape)));
        write!(f, "{} of {}", self.primitive.name(), shapes.join(" and "))
    }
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

/// `segments` sums for each row of `[rows, len]`. Bounds are clamped to the row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct SegmentSum {
    pub dtype: DType,
    pub rows: usize,
    pub len: usize,
    pub segments: usize,
    /// Whether all rows have the same bounds.
    pub shared: bool,
}

/// The terms of `[outer, count, inner]`, folded by their indices into `[outer, bins, inner]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Scatter {
    pub op: ReduceOp,
    pub dtype: DType,
    pub index_dtype: DType,
    pub outer: usize,
    pub count: usize,
    pub inner: usize,
    pub bins: usize,
    /// Whether there are only `count` indices, and not one for each term.
    pub shares_index: bool,
    /// Whether one element stands for all the terms.
    pub has_one_term: bool,
}

impl Scatter {
    /// The number of terms.
    pub fn terms(&self) -> usize {
        self.outer * self.count * self.inner
    }

    /// The number of sums.
    pub fn sums(&self) -> usize {
        self.outer * self.bins * self.inner
    }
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
    /// Up to this side, a library spends longer on setting a product up, and on idle lanes, than on its arithmetic.
    pub const MAX_TINY_SIDE: usize = 8;
    /// A copy into another layout takes about as long as this many reads of the same elements by a product.
    pub const COPY_COST: usize = 4;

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
