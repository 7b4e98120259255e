//! Products of vectors and matrices.

use latens_ir::layout::{broadcast_shapes, check_shape, numel};
use latens_ir::task::Matmul;
use latens_ir::{Dims, Layout, Primitive, ReduceOp, Strides, ensure, err};
use latens_runtime::{Input, Value};

use crate::complex::bilinear;
use crate::record::{Apply, op};
use crate::{Axes, Axis, DType, Result, Tensor};

/// A product with no more columns than this leaves most of a library's tile idle.
const MAX_NARROW: usize = 16;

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
    pub fn matmul(&self, other: impl AsRef<Tensor>) -> Result<Tensor> {
        self.matmul_borrowed(other.as_ref())
    }

    #[track_caller]
    fn matmul_borrowed(&self, other: &Tensor) -> Result<Tensor> {
        let dtype = self.dtype().promote(other.dtype()).computed();
        op("matmul", [self, other], Ok(dtype), move |[a, b]| {
            if dtype.is_complex() {
                return bilinear([a, b], Tensor::matmul_borrowed);
            }
            let product = ProductShape::of(a.shape()?, b.shape()?)?;
            if !dtype.is_float() || product.is_thin(a.device().is_cuda()) {
                product.by_reduction(a, b, dtype)
            } else if product.gains_by_transposing() {
                of_matrices(&b.matrix_transpose()?, &a.matrix_transpose()?, dtype)?.matrix_transpose()?.contiguous()
            } else {
                of_matrices(a, b, dtype)
            }
        })
    }

    /// The inner product of two vectors.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let (a, b) = (Tensor::new([1, 2], &device)?, Tensor::new([3, 4], &device)?);
    /// assert_eq!(a.dot(&b)?.item::<i32>()?, 11);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn dot(&self, other: &Tensor) -> Result<Tensor> {
        let dtype = self.dtype().promote(other.dtype()).computed();
        op("dot", [self, other], Ok(dtype), move |[a, b]| {
            if dtype.is_complex() {
                return bilinear([a, b], Tensor::dot);
            }
            let (left, right) = (a.shape()?, b.shape()?);
            ensure!(
                left.len() == 1 && left == right,
                Shape,
                "shapes {left:?} and {right:?} are not vectors of one length; see matmul and vecdot"
            );
            dot_last_axis(a, b, dtype)
        })
    }

    /// The inner products along `axis` of two tensors, whose other axes broadcast. A complex `self` is conjugated.
    #[track_caller]
    pub fn vecdot(&self, other: &Tensor, axis: impl Axis) -> Result<Tensor> {
        let (axis, dtype) = (axis.number(), self.dtype().promote(other.dtype()).computed());
        op("vecdot", [self, other], Ok(dtype), move |[a, b]| {
            let last = |x: &Tensor| x.moveaxis(axis.among(x.ndim()?)?, -1);
            let (left, right) = (last(a)?, last(b)?);
            ensure!(
                left.shape()?.last() == right.shape()?.last(),
                Shape,
                "shapes {:?} and {:?} differ along axis {}",
                a.shape()?,
                b.shape()?,
                axis.0
            );
            if dtype.is_complex() {
                return bilinear([&left.conj()?, &right], |a, b| a.vecdot(b, -1));
            }
            dot_last_axis(&left, &right, dtype)
        })
    }

    /// Sums products over `axes` of this tensor paired with `other_axes` of `other`. The result has
    /// this tensor's other axes, and then `other`'s.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor};
    /// # let device = Device::auto()?;
    /// let (a, b) = (Tensor::ones([2, 3, 4], DType::F32, &device)?, Tensor::ones([4, 3, 5], DType::F32, &device)?);
    /// assert_eq!(a.tensordot(&b, [1, 2], [1, 0])?.shape()?, [2, 5]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn tensordot(&self, other: &Tensor, axes: impl Axes, other_axes: impl Axes) -> Result<Tensor> {
        let (axes, other_axes) = (axes.list(), other_axes.list());
        op("tensordot", [self, other], Ok(self.dtype().promote(other.dtype()).computed()), move |[a, b]| {
            let (axes, other_axes) = (axes.among(a.ndim()?)?, other_axes.among(b.ndim()?)?);
            let lens = |x: &Tensor, axes: &[usize]| {
                x.shape().map(|shape| axes.iter().map(|&axis| shape[axis]).collect::<Dims>())
            };
            let (summed, other_summed) = (lens(a, &axes)?, lens(b, &other_axes)?);
            ensure!(
                summed == other_summed,
                Shape,
                "the paired axes have lengths {summed:?} and {other_summed:?}; they must be equal"
            );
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

/// The product of float matrices, by the primitive.
fn of_matrices(a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
    // An integer could be out of the short range of `F16`.
    let is_lossy = dtype == DType::F16 && !(dtype.holds(a.dtype()) && dtype.holds(b.dtype()));
    let compute = if is_lossy { DType::F32 } else { dtype };
    let product = match [a, b].map(Tensor::dtype) == [compute; 2] {
        true => Apply::new(Primitive::Matmul, compute).on(&[a, b])?,
        false => Apply::new(Primitive::Matmul, compute).on(&[&a.cast(compute)?, &b.cast(compute)?])?,
    };
    if is_lossy { product.cast(dtype) } else { Ok(product) }
}

/// The inner products along the last axis of two tensors that broadcast.
fn dot_last_axis(a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
    let reduce = dot_along(a.ndim()?.max(b.ndim()?) - 1);
    match dtype {
        DType::Bool => Apply::new(reduce, DType::I64).on(&[a, b])?.cast(dtype),
        _ => Apply::new(reduce, dtype).on(&[a, b]),
    }
}

/// The sizes of a product. `m` or `n` is missing if that side is a vector.
struct ProductShape {
    batch: Dims,
    m: Option<usize>,
    n: Option<usize>,
    k: usize,
    /// Whether each side is one matrix, which the whole batch shares.
    is_shared: [bool; 2],
}

impl ProductShape {
    fn of(a: &[usize], b: &[usize]) -> Result<ProductShape> {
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
                let is_shared = [left, right].map(|batch| numel(batch) == 1);
                let batch =
                    if right.is_empty() { Dims::from_slice(left) } else { broadcast_shapes(left, right).ok()? };
                Some(ProductShape { batch, m, n, k, is_shared })
            });
        let advice = "they must be like [.., m, k] and [.., k, n], or [k] on either side";
        fit.ok_or_else(|| err!(Shape, "shapes {a:?} and {b:?} cannot be multiplied as matrices; {advice}"))
    }

    /// Whether it is a product with a vector. That is bound by memory, and as a reduction it fuses.
    fn is_thin(&self, is_on_gpu: bool) -> bool {
        let (Some(m), Some(n)) = (self.m, self.n) else { return true };
        // The CPU's interpreter is slow on such short rows.
        if !is_on_gpu && self.k.max(m).max(n) <= Matmul::MAX_TINY_SIDE {
            return false;
        }
        // A batch of vectors is a matrix, if they all meet the same one.
        let is_vector = |len: usize, meets_one: bool| len == 1 && !(meets_one && numel(&self.batch) > 1);
        is_vector(m, self.is_shared[1]) || is_vector(n, self.is_shared[0])
    }

    /// Whether one matrix by a batch is quicker as its transpose, in which the batch is just more rows. The matrix is
    /// then read once, but unless the batch is of vectors, it and the result are copied.
    fn gains_by_transposing(&self) -> bool {
        let (Some(m), Some(n), [true, false]) = (self.m, self.n, self.is_shared) else { return false };
        n == 1 || (n <= MAX_NARROW && m.min(self.k) >= Matmul::COPY_COST * n.max(Matmul::MAX_TINY_SIDE))
    }

    /// Both sides as rows along a last axis that they share.
    fn by_reduction(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        let mut walked = Dims::from_slice(&self.batch);
        [self.m, self.n, Some(self.k)].into_iter().flatten().for_each(|len| walked.push(len));
        check_shape(&walked)?;
        match (self.m, self.n) {
            (_, None) => dot_last_axis(a, b, dtype),
            (None, Some(_)) => dot_last_axis(a, &b.matrix_transpose()?, dtype),
            _ => match a.plain_value().zip(b.plain_value()).filter(|_| dtype != DType::Bool) {
                Some((a, b)) => rows_by_columns([a, b], &walked, dtype).map(Tensor::plain),
                None => dot_last_axis(&a.expand_dims(-2)?, &b.matrix_transpose()?.expand_dims(-3)?, dtype),
            },
        }
    }
}

/// The inner product of each row with each column. A model does this for every weight and token, and making a tensor
/// of each view on the way would take longer than recording the op.
/// `walked` is the batch, and then m, n and k.
fn rows_by_columns([a, b]: [&Value; 2], walked: &[usize], dtype: DType) -> Result<Value> {
    let last = walked.len() - 1;
    // The two axes of the matrices go to `places`, and the batch is aligned at its end.
    let spread = |x: &Value, places: [usize; 2]| {
        let own = x.layout()?;
        let batch = own.shape.len() - 2;
        let mut view =
            Layout { shape: Dims::from_slice(walked), strides: Strides::from_elem(0, last + 1), offset: own.offset };
        for (axis, (&len, &stride)) in own.shape.iter().zip(&own.strides).enumerate() {
            let place = if axis < batch { last - 2 - batch + axis } else { places[axis - batch] };
            view.strides[place] = if len == walked[place] { stride } else { 0 };
        }
        Result::<_>::Ok(view)
    };
    let rows = spread(a, [last - 2, last])?;
    let columns = spread(b, [last, last - 1])?;
    Value::apply(a.device(), dot_along(last), dtype, &[Input::View(a, &rows), Input::View(b, &columns)], None, None)
}

fn dot_along(axis: usize) -> Primitive {
    Primitive::Reduce { op: ReduceOp::Dot, axes: [axis].into_iter().collect(), keep: false }
}
