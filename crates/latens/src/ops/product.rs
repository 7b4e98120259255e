//! Products of vectors and matrices.

use latens_ir::layout::{broadcast_shapes, check_shape, numel};
use latens_ir::task::Matmul;
use latens_ir::{Dims, Layout, Primitive, ReduceOp, ensure};

use crate::tensor::{Apply, op};
use crate::{Axes, Axis, DType, Result, Tensor};

/// A GPU's fast products of 16-bit floats need lengths that are multiples of this.
const ALIGNED: usize = 8;
/// From this length on, padding to those costs less than the slow product.
const MIN_PADDED: usize = 512;

/// Products. The result has the promoted dtype; 16-bit floats are accumulated as `F32`.
impl Tensor {
    /// The matrix product, as NumPy's `@`: leading axes are batches and broadcast, and a vector
    /// counts as a row on the left and a column on the right.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// let device = Device::auto()?;
    /// let (a, x) = (Tensor::new([[1, 2], [3, 4]], &device)?, Tensor::new([1, -1], &device)?);
    /// assert_eq!(a.matmul(&x)?.to_vec::<i32>()?, [-1, -1]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Result<Tensor> {
        let dtype = self.dtype().promote(other.dtype());
        op("matmul", [self, other], Ok(dtype), move |[a, b]| {
            let product = Product::of(a.shape()?, b.shape()?)?;
            // A product with a vector is bound by memory, and as a reduction it fuses.
            let is_thin = [product.m, product.n].iter().any(|len| len.unwrap_or(1) == 1);
            if is_thin || !dtype.is_float() {
                product.by_reduction(a, b, dtype)
            } else {
                product.by_library(a, b, dtype)
            }
        })
    }

    /// The inner product of two vectors.
    #[track_caller]
    pub fn dot(&self, other: &Tensor) -> Result<Tensor> {
        let dtype = self.dtype().promote(other.dtype());
        op("dot", [self, other], Ok(dtype), move |[a, b]| {
            let (left, right) = (a.shape()?, b.shape()?);
            ensure!(
                left.len() == 1 && left == right,
                Shape,
                "shapes {left:?} and {right:?} are not vectors of one length"
            );
            dot_last_axis(a, b, dtype)
        })
    }

    /// The inner products along `axis` of two tensors, whose other axes broadcast.
    #[track_caller]
    pub fn vecdot(&self, other: &Tensor, axis: impl Axis) -> Result<Tensor> {
        let (axis, dtype) = (axis.number(), self.dtype().promote(other.dtype()));
        op("vecdot", [self, other], Ok(dtype), move |[a, b]| {
            let last = |x: &Tensor| x.moveaxis(axis.among(x.ndim()?)?, -1);
            let (left, right) = (last(a)?, last(b)?);
            ensure!(
                left.shape()?.last() == right.shape()?.last(),
                Shape,
                "shapes {:?} and {:?} differ along that axis",
                a.shape()?,
                b.shape()?
            );
            let [left, right] = Tensor::broadcast_arrays([&left, &right])?;
            dot_last_axis(&left, &right, dtype)
        })
    }

    /// Sums products over `axes` of this tensor paired with `other_axes` of `other`. The result has
    /// this tensor's other axes, and then `other`'s.
    #[track_caller]
    pub fn tensordot(&self, other: &Tensor, axes: impl Axes, other_axes: impl Axes) -> Result<Tensor> {
        let (axes, other_axes) = (axes.list(), other_axes.list());
        op("tensordot", [self, other], Ok(self.dtype().promote(other.dtype())), move |[a, b]| {
            let (axes, other_axes) = (axes.among(a.ndim()?)?, other_axes.among(b.ndim()?)?);
            let lens = |x: &Tensor, axes: &[usize]| {
                x.shape().map(|shape| axes.iter().map(|&axis| shape[axis]).collect::<Dims>())
            };
            let (summed, other_summed) = (lens(a, &axes)?, lens(b, &other_axes)?);
            ensure!(summed == other_summed, Shape, "the paired axes have lengths {summed:?} and {other_summed:?}");
            let rest = |x: &Tensor, axes: &[usize]| {
                x.ndim().map(|rank| (0..rank).filter(|axis| !axes.contains(axis)).collect::<Dims>())
            };
            let (kept, other_kept) = (rest(a, &axes)?, rest(b, &other_axes)?);
            let (rows, columns) = (lens(a, &kept)?, lens(b, &other_kept)?);
            let left = a.permute([kept, axes].concat())?.reshaped(&[numel(&rows), numel(&summed)])?;
            let right = b.permute([other_axes, other_kept].concat())?.reshaped(&[numel(&summed), numel(&columns)])?;
            left.matmul(&right)?.reshaped(&[rows, columns].concat())
        })
    }
}

/// The inner products along the last axis of two tensors of one shape.
fn dot_last_axis(a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
    let reduce = Primitive::Reduce { op: ReduceOp::Dot, axes: [a.ndim()? - 1].into_iter().collect(), keep: false };
    match dtype {
        DType::Bool => Apply::new(reduce, DType::I64).on(&[a, b])?.cast(dtype),
        _ => Apply::new(reduce, dtype).on(&[a, b]),
    }
}

/// `x` with zeros added to its matrices, up to [`ALIGNED`] lengths.
fn padded(x: &Tensor) -> Result<Tensor> {
    let (shape, first) = (x.shape()?, x.ndim()? - 2);
    let widths = shape
        .iter()
        .enumerate()
        .map(|(axis, &len)| (0, if axis < first { 0 } else { len.next_multiple_of(ALIGNED) - len }));
    let widths: Vec<_> = widths.collect();
    if widths.iter().all(|width| width.1 == 0) { Ok(x.clone()) } else { x.pad(widths, 0) }
}

/// The sizes of a product. `m` or `n` is missing if that side is a vector.
struct Product {
    batch: Dims,
    m: Option<usize>,
    n: Option<usize>,
    k: usize,
}

impl Product {
    fn of(a: &[usize], b: &[usize]) -> Result<Product> {
        let left = match *a {
            [] => None,
            [k] => Some((&a[..0], None, k)),
            [ref batch @ .., m, k] => Some((batch, Some(m), k)),
        };
        let right = match *b {
            [] => None,
            [k] => Some((&b[..0], k, None)),
            [ref batch @ .., k, n] => Some((batch, k, Some(n))),
        };
        let fit =
            left.zip(right).filter(|(left, right)| left.2 == right.1).and_then(|((left, m, k), (right, _, n))| {
                Some(Product { batch: broadcast_shapes(left, right).ok()?, m, n, k })
            });
        fit.ok_or_else(|| latens_ir::err!(Shape, "shapes {a:?} and {b:?} cannot be multiplied as matrices"))
    }

    fn shape(&self, tail: impl IntoIterator<Item = Option<usize>>) -> Dims {
        self.batch.iter().copied().chain(tail.into_iter().flatten()).collect()
    }

    fn by_reduction(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        let shape = self.shape([self.m, self.n, Some(self.k)]);
        let insert = |mut layout: Layout, from_end: usize| {
            layout.shape.insert(layout.shape.len() - from_end, 1);
            layout.strides.insert(layout.strides.len() - from_end, 0);
            layout
        };
        let (mut left, mut right) = (a.layout()?, b.layout()?);
        if self.n.is_some() {
            let last = right.shape.len() - 1;
            right.shape.swap(last - 1, last);
            right.strides.swap(last - 1, last);
            left = insert(left, 1);
            if self.m.is_some() {
                right = insert(right, 2);
            }
        }
        dot_last_axis(&a.view(|_| left.broadcast(&shape))?, &b.view(|_| right.broadcast(&shape))?, dtype)
    }

    fn by_library(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        let (m, n, k) = (self.m.unwrap_or(1), self.n.unwrap_or(1), self.k);
        let (shape, count) = (self.shape([self.m, self.n]), numel(&self.batch));
        check_shape(&shape)?;
        let (a, b) = (a.cast(dtype)?, b.cast(dtype)?);
        let is_ragged = [m, n, k].iter().any(|len| !len.is_multiple_of(ALIGNED));
        if is_ragged && dtype.size() == 2 && m.min(n).min(k) >= MIN_PADDED && a.device().is_cuda() {
            let product = padded(&a)?.matmul(&padded(&b)?)?;
            return product.narrow(shape.len() - 2, 0, m)?.narrow(shape.len() - 1, 0, n)?.copy();
        }
        // Against one matrix, a batch is just more rows.
        let factors = if b.size()? == k * n && a.0.layout()?.reshape(&[count * m, k]).is_some() && count > 0 && k > 0 {
            [a.reshaped(&[count * m, k])?, b.reshaped(&[k, n])?]
        } else {
            let stack = |x: &Tensor, rows, columns| {
                x.broadcast_to(self.shape([Some(rows), Some(columns)]))?.reshaped(&[count, rows, columns])
            };
            [stack(&a, m, k)?, stack(&b, k, n)?]
        };
        let [a, b] = factors.map(|factor| {
            let Layout { shape, strides, .. } = factor.layout()?;
            let at = shape.len() - 2;
            let storage = Matmul::storage([shape[at], shape[at + 1]], [strides[at], strides[at + 1]]);
            if storage.is_some() && strides[0] >= 0 { Ok(factor) } else { factor.copy() }
        });
        Apply::new(Primitive::Matmul, dtype).on(&[&a?, &b?])?.reshaped(&shape)
    }
}
