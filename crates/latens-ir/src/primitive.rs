//! The primitives that a window records: their results, their costs, and how they are dispatched.

use smallvec::{SmallVec, smallvec};

use crate::attention::Attention;
use crate::convolution::Convolution;
use crate::cost::{Cost, Properties};
use crate::custom::Custom;
use crate::factor::{Factor, Factoring};
use crate::fft::Fft;
use crate::layout::{broadcast_shapes, check_shape, is_same, numel};
use crate::tiny::{TinyMethod, TinyStack};
use crate::{DType, Dims, Dispatch, MapOp, Number, Result, Signature, ensure};

/// The longest axis that can be sorted.
const MAX_SORTED: usize = 1 << 31;
/// The most terms that a scatter can send to one place.
const MAX_SCATTERED: usize = 1 << 31;

/// Most maps are fused, and move nothing themselves. About one in this many has its result written, or read again.
const FUSED_RUN: f64 = 4.0;

/// The shape and the dtype of each result of an op.
pub type Results = SmallVec<[(Dims, DType); 1]>;

/// A set of axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Axes(u32);

impl Axes {
    /// Whether `axis` is in the set.
    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }
}

impl FromIterator<usize> for Axes {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Axes {
        Axes(axes.into_iter().fold(0, |set, axis| set | 1 << axis))
    }
}

/// A way to fold many elements into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The sum of the products of two operands. Products are not rounded before they are added.
    Dot,
    /// The product.
    Prod,
    /// The significand of the product of floats that are [significands](MapOp::Significand) themselves.
    Significands,
    /// The root of the sum of the squares of floats. No back end sees it: it is [lowered](crate::norm::lower) to others.
    Norm,
    /// The largest, or NaN if there is one.
    Max,
    /// The smallest, or NaN if there is one.
    Min,
}

impl ReduceOp {
    /// The op that joins two partial results.
    pub fn combiner(self) -> MapOp {
        match self {
            Self::Sum | Self::Dot => MapOp::Add,
            Self::Prod => MapOp::Mul,
            Self::Significands => MapOp::MulSignificands,
            Self::Norm => MapOp::Hypot,
            Self::Max => MapOp::Maximum,
            Self::Min => MapOp::Minimum,
        }
    }

    /// The bits of the value that changes no result.
    pub fn identity(self, dtype: DType) -> u64 {
        let [low, high] = match dtype.integer_range() {
            Some(range) => [*range.start(), *range.end()].map(Number::Integer),
            None => [f64::NEG_INFINITY, f64::INFINITY].map(Number::Float),
        };
        let value = match self {
            Self::Sum | Self::Dot | Self::Norm => Number::Integer(0),
            Self::Prod | Self::Significands => Number::Integer(1),
            Self::Max => low,
            Self::Min => high,
        };
        value.encode(dtype).expect("every dtype holds its own bounds, 0 and 1")
    }
}

/// An op that makes one or more new row-major tensors. Views make no data, so they are not among these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Primitive {
    /// A scalar op on broadcast operands. `Copy` casts, fills and lays out.
    Map(MapOp),
    /// Each element's row-major position, as `I64`.
    Iota,
    /// Random `U32` or `I64` words. Its `I64` scalars are the key, the draw and the first block.
    Random(crate::random::Word),
    /// Folds `axes` of operands that have one shape.
    Reduce {
        /// The fold.
        op: ReduceOp,
        /// The axes to fold.
        axes: Axes,
        /// Whether they stay, with length 1.
        keep: bool,
    },
    /// Picks from the first operand along an axis, at the indices in the second. A negative index
    /// counts from the end, and one out of range picks the first element.
    Gather(u8),
    /// `[m, k]` by `[k, n]` floats, both with one leading batch axis or both without.
    Matmul,
    /// Memory with unspecified contents, for `UpdateSlice`s to fill. Until they have, their regions must not overlap.
    Empty,
    /// The whole of the first operand's node, with the second operand in the region that the first
    /// one views.
    UpdateSlice,
    /// The running sum or product along an axis of a contiguous `I64`, `F32` or `F64` operand, or the running
    /// maximum of an `I64` one.
    Scan(ReduceOp, u8),
    /// The stable order of each row of contiguous `U32` or `I64` keys, which differ only in this
    /// many low bits.
    Argsort(u8),
    /// Those keys themselves, in order.
    Sort(u8),
    /// The positions of the true elements of a contiguous `Bool` operand, whose number is given.
    Compact,
    /// The sums of each row of the first operand between neighbouring `I64` bounds in the second,
    /// which has one row for each or one for all. Both are contiguous. An empty sum of floats is -0. Only a GPU has it.
    SegmentSum,
    /// The sums of the second operand's elements that the `I32` or `I64` indices in the first send to each place
    /// along an axis. A negative index counts from the end, and one out of range is left out. An empty sum of floats
    /// is -0. Both operands are contiguous and of one rank. The indices may have that axis alone; or the terms, which
    /// are `I32`, `I64`, `F32` or `F64`, may be a single element.
    Scatter {
        /// `Sum`; or `Max`, whose terms are `U32` or `U64`, and which gives 0 where there is none.
        op: ReduceOp,
        /// The axis.
        axis: u8,
        /// Its length in the result.
        bins: u32,
    },
    /// A factorisation. Its results are its factors, and then a status for each matrix.
    Factor(Factor),
    /// A whole method on tiny matrices.
    Tiny(TinyMethod),
    /// Attention, or its gradient.
    Attention(Attention),
    /// A convolution, or one of its gradients. Only a GPU has it.
    Convolution(Convolution),
    /// A Fourier transform.
    Fft(Fft),
    /// A user's own kernel.
    Custom(Custom),
}

/// A pattern for the primitives that fuse. With it a match can name every variant, so that a new one is not missed.
#[macro_export]
macro_rules! fused {
    () => {
        $crate::Primitive::Map(_)
            | $crate::Primitive::Iota
            | $crate::Primitive::Random(_)
            | $crate::Primitive::Reduce { .. }
            | $crate::Primitive::Gather(_)
            | $crate::Primitive::Empty
            | $crate::Primitive::UpdateSlice
    };
}

/// A pattern for the primitives that have a [`Signature`].
#[macro_export]
macro_rules! signed {
    () => {
        $crate::Primitive::Attention(_)
            | $crate::Primitive::Convolution(_)
            | $crate::Primitive::Fft(_)
            | $crate::Primitive::Custom(_)
    };
}

impl Primitive {
    /// That of a primitive which [`signed!`] matches.
    fn signature(&self) -> &dyn Signature {
        match self {
            Self::Attention(attention) => attention,
            Self::Convolution(convolution) => convolution,
            Self::Fft(fft) => fft,
            Self::Custom(custom) => custom,
            _ => unreachable!("{self:?} has no signature"),
        }
    }

    /// The shape of the result, for a primitive that has only one. `given` is the shape to fill, for an op that has one.
    #[inline]
    pub fn shape(self, operands: &[&[usize]], given: Option<&[usize]>) -> Result<Dims> {
        // Most ops are maps of one shape and of scalars.
        if let (Self::Map(_), None) = (self, given) {
            let shape = operands.iter().copied().find(|shape| !shape.is_empty()).unwrap_or_default();
            if operands.iter().all(|other| other.is_empty() || is_same(other, shape)) {
                return Ok(Dims::from_slice(shape));
            }
        }
        self.checked_shape(operands, given)
    }

    fn checked_shape(self, operands: &[&[usize]], given: Option<&[usize]>) -> Result<Dims> {
        let shape = match (self, operands) {
            (Self::Map(_) | Self::Iota | Self::Random(_) | Self::Empty, _) => {
                let mut shapes = given.into_iter().chain(operands.iter().copied());
                let mut shape = Dims::from_slice(shapes.next().unwrap_or_default());
                for other in shapes {
                    if !other.is_empty() && !is_same(other, &shape) {
                        shape = broadcast_shapes(&shape, other)?;
                    }
                }
                if given.is_none() {
                    return Ok(shape);
                }
                shape
            }
            (Self::Reduce { op, axes, keep }, [shape, rest @ ..]) => {
                ensure!(rest.iter().all(|other| is_same(other, shape)), Shape, "shapes {operands:?} differ");
                let empty = shape.iter().enumerate().any(|(axis, &len)| len == 0 && axes.contains(axis));
                ensure!(
                    !(empty && matches!(op, ReduceOp::Max | ReduceOp::Min)),
                    Shape,
                    "an empty axis of shape {shape:?} has no largest or smallest element"
                );
                let kept = |(axis, &len)| if axes.contains(axis) { keep.then_some(1) } else { Some(len) };
                shape.iter().enumerate().filter_map(kept).collect()
            }
            (Self::Gather(axis), [source, index]) => {
                let fits = |(at, (a, b))| at == usize::from(axis) || a == b;
                ensure!(
                    source.len() == index.len() && source.iter().zip(*index).enumerate().all(fits),
                    Shape,
                    "an index of shape {index:?} does not fit shape {source:?} along axis {axis}"
                );
                Dims::from_slice(index)
            }
            (Self::Matmul, [[batch @ .., m, k], [other @ .., inner, n]]) if batch == other && k == inner => {
                batch.iter().chain([m, n]).copied().collect()
            }
            (Self::UpdateSlice, [region, value]) => {
                crate::Layout::contiguous(value).broadcast(region)?;
                given.unwrap_or_default().into()
            }
            (Self::Argsort(_) | Self::Sort(_), [shape @ [.., len]]) => {
                ensure!(*len <= MAX_SORTED, Shape, "an axis of {len} is past the limit of 2^31 for sorting");
                Dims::from_slice(shape)
            }
            (Self::Scan(..), [shape]) => Dims::from_slice(shape),
            (Self::Compact, [_]) => given.unwrap_or_default().into(),
            (Self::SegmentSum, [[rows @ .., _], [.., bounds @ 1..=usize::MAX]]) => {
                rows.iter().copied().chain([bounds - 1]).collect()
            }
            (Self::Scatter { axis, bins, .. }, [index, terms]) if index.len() == terms.len() => {
                let mut shape = broadcast_shapes(index, terms)?;
                let count = std::mem::replace(&mut shape[usize::from(axis)], bins as usize);
                ensure!(count <= MAX_SCATTERED, Shape, "an index of {count} is past the limit of 2^31 for a scatter");
                shape
            }
            (signed!(), _) => self.signature().result_shapes(operands)?.swap_remove(0),
            _ => return Err(crate::err!(Shape, "shapes {operands:?} do not fit {self:?}")),
        };
        check_shape(&shape)?;
        Ok(shape)
    }

    /// The dtype of the first result of working in `compute`.
    #[inline]
    pub fn result_dtype(self, compute: DType) -> DType {
        match self {
            Self::Map(op) => op.result_dtype(compute),
            Self::Argsort(_) | Self::Compact => DType::I64,
            signed!() => self.signature().result_dtypes(compute)[0],
            _ => compute,
        }
    }

    /// The dtype of each result. It needs no shape, so an op that waits for one can already give its tensors out.
    pub fn result_dtypes(self, compute: DType) -> SmallVec<[DType; 4]> {
        match self {
            Self::Factor(factor) => smallvec![compute; factor.result_sides(1, 1).len()],
            Self::Tiny(method) => smallvec![compute; method.result_count()],
            signed!() => self.signature().result_dtypes(compute),
            Self::Argsort(_) | Self::Sort(_) | Self::Scan(..) | Self::Compact => smallvec![self.result_dtype(compute)],
            Self::Matmul | Self::SegmentSum | Self::Scatter { .. } | fused!() => {
                smallvec![self.result_dtype(compute)]
            }
        }
    }

    /// Whether it has more than one result. Such a primitive never fuses.
    #[inline]
    pub fn has_several_results(self) -> bool {
        self.dispatch() != Dispatch::Fused && self.result_dtypes(DType::F32).len() > 1
    }

    /// The shape of each result.
    pub fn result_shapes(self, operands: &[&[usize]], given: Option<&[usize]>) -> Result<SmallVec<[Dims; 1]>> {
        let one = || Ok(smallvec![self.shape(operands, given)?]);
        match self {
            Self::Factor(factor) => Ok(Factoring::of(factor, DType::F32, operands)?.result_shapes().collect()),
            Self::Tiny(method) => Ok(TinyStack::of(method, DType::F32, operands)?.result_shapes()),
            signed!() => self.signature().result_shapes(operands),
            Self::Argsort(_) | Self::Sort(_) | Self::Scan(..) | Self::Compact => one(),
            Self::Matmul | Self::SegmentSum | Self::Scatter { .. } | fused!() => one(),
        }
    }

    /// The shape and the dtype of each result.
    pub fn results(self, compute: DType, operands: &[&[usize]], given: Option<&[usize]>) -> Result<Results> {
        Ok(self.result_shapes(operands, given)?.into_iter().zip(self.result_dtypes(compute)).collect())
    }

    /// How it gets to the device.
    #[inline]
    pub fn dispatch(self) -> Dispatch {
        match self {
            fused!() => Dispatch::Fused,
            Self::Matmul | Self::Scan(..) | Self::Argsort(_) | Self::Sort(_) => Dispatch::Captured,
            Self::Compact | Self::SegmentSum | Self::Scatter { .. } | Self::Tiny(_) => Dispatch::Captured,
            Self::Factor(factor) if factor.iterates() => Dispatch::Blocking,
            Self::Factor(_) => Dispatch::Direct,
            signed!() => self.signature().dispatch(),
        }
    }

    /// What to call it in a trace or an explanation.
    pub fn name(self) -> std::borrow::Cow<'static, str> {
        match self {
            Self::Map(op) => op.name().into(),
            Self::Iota => "iota".into(),
            Self::Random(_) => "random words".into(),
            Self::Reduce { .. } => "reduction".into(),
            Self::Gather(_) => "gather".into(),
            Self::Matmul => "library product".into(),
            Self::Empty => "allocation".into(),
            Self::UpdateSlice => "slice update".into(),
            Self::Scan(..) => "scan".into(),
            Self::Argsort(_) | Self::Sort(_) => "sort".into(),
            Self::Compact => "compaction".into(),
            Self::SegmentSum => "segment sum".into(),
            Self::Scatter { .. } => "scatter".into(),
            Self::Factor(factor) => format!("factorisation, {factor:?},").into(),
            Self::Tiny(method) => format!("tiny factorisation, {method:?},").into(),
            signed!() => self.signature().name().to_owned().into(),
        }
    }

    /// Whether operand number `index` may be a scalar, in place of a tensor with one element.
    #[inline]
    pub fn takes_scalar(self, index: usize) -> bool {
        matches!((self, index), (Self::Map(_), _) | (Self::UpdateSlice, 1))
    }

    /// Whether its operands may be any views. Otherwise they must be contiguous.
    pub fn takes_strides(self) -> bool {
        match self {
            signed!() => self.signature().takes_strides(),
            _ => self.dispatch() == Dispatch::Fused || self == Self::Matmul,
        }
    }

    /// Whether a kernel is likely to end with it, so that its result is in memory anyway.
    #[inline]
    pub fn ends_kernel(self) -> bool {
        self.dispatch() != Dispatch::Fused || matches!(self, Self::Reduce { op: ReduceOp::Dot, .. })
    }

    /// What it adds to a program's work, from the shapes of its first operand and of its first result.
    #[inline]
    pub fn cost(self, compute: DType, operand: &[usize], result: &[usize], device: &Properties) -> Cost {
        let size = compute.size() as f64;
        let read = numel(operand) as f64;
        let written = numel(result) as f64;
        match self {
            Self::Empty => Cost::default(),
            signed!() => self.signature().cost(compute, operand, result, device),
            Self::Map(_) | Self::Iota | Self::Random(_) => Cost { bytes: written * size / FUSED_RUN, flops: written },
            Self::Gather(_) => Cost { bytes: written * size, flops: written },
            Self::Reduce { .. } | Self::UpdateSlice | Self::Compact | Self::SegmentSum => {
                Cost { bytes: read * size, flops: read }
            }
            Self::Scatter { axis, bins, .. } => {
                let terms = written / f64::from(bins.max(1)) * operand[usize::from(axis)] as f64;
                // Each term is read, and so is its sum, which is then written.
                Cost { bytes: (read + 3.0 * terms + written) * size, flops: terms }
            }
            Self::Matmul => {
                let inner = operand[operand.len() - 1] as f64;
                let right = inner * result[result.len() - 1] as f64;
                let speedup = if compute.size() == 2 { device.half_product_speedup } else { 1.0 };
                Cost { bytes: (read + right + written) * size, flops: written * inner / speedup }
            }
            // A long row is read twice, and written once.
            Self::Scan(..) => Cost { bytes: 3.0 * read * size, flops: 2.0 * read },
            // A radix sort counts and then moves the keys and their places, for each byte of a key.
            Self::Argsort(bits) | Self::Sort(bits) => {
                let passes = f64::from(bits.div_ceil(8));
                Cost { bytes: passes * read * (3.0 * size + 8.0), flops: passes * read * 32.0 }
            }
            // Scaling an element takes about as long as 16 multiplications.
            Self::Tiny(_) => {
                Cost { bytes: (read + written) * size, flops: (read + written) * (operand[1] + 16) as f64 }
            }
            Self::Factor(factor) => {
                let sweeps = if factor.iterates() { 32.0 } else { 2.0 };
                Cost { bytes: sweeps * read * size, flops: sweeps * read * operand[1].min(operand[2]) as f64 }
            }
        }
    }
}
