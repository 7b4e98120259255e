//! Other arrangements of the same elements. These copy nothing unless they say so.

use latens_ir::layout::{MAX_RANK, broadcast_shapes, check_shape};
use latens_ir::{Dims, MapOp, Primitive, ensure, err};

use crate::args::{ShapeSource, resolve_shape, select_layout, select_region};
use crate::record::{Apply, View, admit, call, defer, op, op_many, try_array};
use crate::{Axes, Axis, DType, Device, NewShape, Result, SliceItem, Tensor};

/// Views and moves.
impl Tensor {
    /// The same elements in the same order, with another shape. It copies only if strides cannot
    /// express the result.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor};
    /// let (x, batch) = (Tensor::arange(0..24, DType::F32, &Device::auto()?)?, 2_usize);
    /// assert_eq!(x.reshape((batch, -1, 4))?.shape()?, [2, 3, 4]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn reshape(&self, shape: impl NewShape) -> Result<Tensor> {
        match shape.source() {
            ShapeSource::Lengths(lengths) => {
                op("reshape", [self], Ok(self.dtype()), move |[x]| x.reshaped(&resolve_shape(x.shape()?, &lengths)?))
            }
            ShapeSource::Tensor(lengths) => call("reshape", || self.reshape_by(lengths)),
        }
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, first: impl Axis, second: impl Axis) -> Result<Tensor> {
        let (first, second) = (first.number(), second.number());
        op("transpose", [self], Ok(self.dtype()), move |[x]| {
            x.with_swapped(first.among(x.ndim()?)?, second.among(x.ndim()?)?)
        })
    }

    /// Swaps the last two axes.
    #[track_caller]
    pub fn matrix_transpose(&self) -> Result<Tensor> {
        op("matrix_transpose", [self], Ok(self.dtype()), |[x]| {
            let first = matrix_shape(x)?.0.len();
            x.with_swapped(first, first + 1)
        })
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]`.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor};
    /// # let device = Device::auto()?;
    /// assert_eq!(Tensor::zeros([2, 3, 4], DType::F32, &device)?.permute([2, 0, 1])?.shape()?, [4, 2, 3]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn permute(&self, order: impl Axes) -> Result<Tensor> {
        let order = order.list();
        op("permute", [self], Ok(self.dtype()), move |[x]| {
            let (shape, order) = (x.shape()?, order.among(x.ndim()?)?);
            ensure!(
                order.len() == shape.len(),
                Shape,
                "{order:?} is no order of the axes of shape {shape:?}; name each once"
            );
            x.view(View::Permute(order))
        })
    }

    /// Moves the axes `from` to the places `to`. The others keep their order.
    #[track_caller]
    pub fn moveaxis(&self, from: impl Axes, to: impl Axes) -> Result<Tensor> {
        let (from, to) = (from.list(), to.list());
        op("moveaxis", [self], Ok(self.dtype()), move |[x]| {
            let (rank, from, to) = (x.ndim()?, from.among(x.ndim()?)?, to.among(x.ndim()?)?);
            ensure!(
                from.len() == to.len(),
                Shape,
                "axes {from:?} cannot move to places {to:?}; give one place for each"
            );
            let mut rest = (0..rank).filter(|axis| !from.contains(axis));
            let source = |place| to.iter().position(|&other| other == place).map(|at| from[at]).or_else(|| rest.next());
            x.permute((0..rank).filter_map(source).collect::<Vec<_>>())
        })
    }

    /// Removes axes of length 1: those given, or with `..` all that there are.
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        op("squeeze", [self], Ok(self.dtype()), move |[x]| {
            let (shape, chosen) = (x.shape()?, axes.among(x.ndim()?)?);
            let long = chosen.iter().find(|&&axis| shape[axis] != 1).filter(|_| !axes.is_all());
            ensure!(long.is_none(), Shape, "axis {} of shape {shape:?} does not have length 1", long.unwrap_or(&0));
            let kept = shape.iter().enumerate().filter(|(axis, len)| **len != 1 || !chosen.contains(axis));
            x.reshaped(&kept.map(|(_, &len)| len).collect::<Dims>())
        })
    }

    /// All the elements along one axis. It copies only if strides cannot express that.
    #[track_caller]
    pub fn flatten(&self) -> Result<Tensor> {
        op("flatten", [self], Ok(self.dtype()), |[x]| x.reshaped(&[x.size()?]))
    }

    /// Merges `axis` and all later axes into one, as PyTorch's `flatten(start_dim)`.
    #[track_caller]
    pub fn flatten_from(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        op("flatten_from", [self], Ok(self.dtype()), move |[x]| {
            let (kept, merged) = x.shape()?.split_at(axis.among(x.ndim()?)?);
            x.reshaped(&[kept, &[latens_ir::layout::numel(merged)]].concat())
        })
    }

    /// Reverses the order along `axes`.
    #[track_caller]
    pub fn flip(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        op("flip", [self], Ok(self.dtype()), move |[x]| {
            let axes = axes.among(x.ndim()?)?;
            x.slice(
                (0..x.ndim()?)
                    .map(|axis| SliceItem::range(.., if axes.contains(&axis) { -1 } else { 1 }))
                    .collect::<Vec<_>>(),
            )
        })
    }

    /// The main diagonal of the last two axes, as the last axis.
    #[track_caller]
    pub fn diagonal(&self) -> Result<Tensor> {
        op("diagonal", [self], Ok(self.dtype()), |[x]| {
            let first = matrix_shape(x)?.0.len();
            x.view(View::Diagonal(first, first + 1))
        })
    }

    /// The part that [`s!`](crate::s) describes, with NumPy's meaning.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor, s};
    /// let x = Tensor::arange(0..12, DType::I32, &Device::auto()?)?.reshape([3, 4])?;
    /// assert_eq!(x.slice(s![-1, ..;-2])?.to_vec::<i32>()?, [11, 9]);
    /// assert_eq!(x.slice(s![..., 1..-1, NewAxis])?.shape()?, [3, 2, 1]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn slice(&self, items: impl AsRef<[SliceItem]>) -> Result<Tensor> {
        self.slice_by(items.as_ref())
    }

    #[track_caller]
    fn slice_by(&self, items: &[SliceItem]) -> Result<Tensor> {
        // A stencil makes more slices than ops.
        if let Some(value) = self.plain_value().filter(|value| !value.is_shaped_by_data()) {
            return call("slice", || value.view(select_layout(&*value.layout()?, items)?).map(Tensor::plain));
        }
        let items = items.to_vec();
        op("slice", [self], Ok(self.dtype()), move |[x]| {
            let (region, shape) = select_region(x.shape()?, &items)?;
            x.view(View::Slice(region))?.reshaped(&shape)
        })
    }

    /// `N` equal parts along `axis`.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor};
    /// # let device = Device::auto()?;
    /// let [q, k, v] = Tensor::arange(0..6, DType::I32, &device)?.split(0)?;
    /// assert_eq!((q * k + v).to_vec::<i32>()?, [4, 8]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn split<const N: usize>(&self, axis: impl Axis) -> Result<[Tensor; N]> {
        let axis = axis.number();
        op_many("split", &[self], Ok([self.dtype(); N]), move |inputs| {
            let (x, axis) = (&inputs[0], axis.among(inputs[0].ndim()?)?);
            let len = x.shape()?[axis];
            ensure!(
                N > 0 && len.is_multiple_of(N),
                Shape,
                "axis {axis} of length {len} has no {N} equal parts; use slice for unequal ones"
            );
            try_array(|part| x.narrow(axis, part * len / N, len / N))
        })
    }

    /// The tensors at each index of `axis`. This waits as [`shape`](Self::shape) does.
    #[track_caller]
    pub fn unstack(&self, axis: impl Axis) -> Result<Vec<Tensor>> {
        call("unstack", || {
            let axis = axis.number().among(self.ndim()?)?;
            let len = self.shape()?[axis];
            ensure!(len <= 1 << 20, Shape, "an axis of {len} is past the limit of 2^20 tensors; use slice");
            (0..len).map(|at| self.narrow(axis, at, 1)?.squeeze(axis)).collect()
        })
    }

    /// The shape that tensors of these shapes broadcast to.
    #[track_caller]
    pub fn broadcast_shapes(shapes: impl IntoIterator<Item: AsRef<[usize]>>) -> Result<Vec<usize>> {
        call("broadcast_shapes", || {
            let join =
                |joined: Dims, shape: &[usize]| check_shape(shape).and_then(|()| broadcast_shapes(&joined, shape));
            let joined = shapes.into_iter().try_fold(Dims::new(), |joined, shape| join(joined, shape.as_ref()))?;
            check_shape(&joined).map(|()| joined.to_vec())
        })
    }

    /// The tensors, all broadcast to one shape.
    #[track_caller]
    pub fn broadcast_arrays<const N: usize>(tensors: [&Tensor; N]) -> Result<[Tensor; N]> {
        if N == 0 {
            return Ok(tensors.map(Tensor::clone));
        }
        op_many("broadcast_arrays", &tensors, Ok(tensors.map(Tensor::dtype)), |tensors| {
            let shape =
                tensors.iter().try_fold(Dims::new(), |shape, tensor| broadcast_shapes(&shape, tensor.shape()?))?;
            try_array(|at| tensors[at].broadcast_to(&shape))
        })
    }

    /// Repeats the tensor to fill `shape`, along new leading axes and axes of length 1.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// assert_eq!(Tensor::new([1, 2], &device)?.broadcast_to([2, 2])?.to_vec::<i32>()?, [1, 2, 1, 2]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let shape = Dims::from_slice(shape.as_ref());
        let dtype = check_shape(&shape).map(|()| self.dtype());
        op("broadcast_to", [self], dtype, move |[x]| x.view(View::Broadcast(shape.clone())))
    }

    /// Adds an axis of length 1, so that it is number `axis` of the result.
    #[track_caller]
    pub fn expand_dims(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        op("expand_dims", [self], Ok(self.dtype()), move |[x]| {
            let mut shape = Dims::from_slice(x.shape()?);
            shape.insert(axis.among(shape.len() + 1)?, 1);
            x.reshaped(&shape)
        })
    }

    /// The same elements in row-major memory of their own, unless they are already.
    #[track_caller]
    pub fn contiguous(&self) -> Result<Tensor> {
        op("contiguous", [self], Ok(self.dtype()), |[x]| x.view(View::Contiguous))
    }

    /// A plain copy on `device`, or the tensor itself if it is there.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let x = Tensor::new([1, 2], &Device::cpu()?)?.to_device(&device)?;
    /// assert_eq!(x.device(), &device);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn to_device(&self, device: &Device) -> Result<Tensor> {
        call("to_device", || self.collected(device))
    }

    pub(crate) fn copy(&self) -> Result<Tensor> {
        Apply::new(Primitive::Map(MapOp::Copy), self.dtype()).on(&[self])
    }

    fn reshape_by(&self, lengths: &Tensor) -> Result<Tensor> {
        admit(&[self, lengths])?;
        ensure!(lengths.dtype() != DType::Bool, DType, "a shape cannot be given as bools; cast them to integers");
        let check = |shape: &[usize]| {
            let is_list = matches!(shape, [] | [0..=MAX_RANK]);
            ensure!(is_list, Shape, "a tensor of shape {shape:?} is no list of up to {MAX_RANK} lengths");
            Ok(())
        };
        lengths.known_shape().map_or(Ok(()), check)?;
        let mut results = defer(&[self], &[lengths], &[self.dtype()], move |inputs, arrays| {
            check(&arrays[0].shape)?;
            let whole = |len: latens_ir::Number| {
                len.to_integer().ok_or_else(|| err!(Shape, "{len} is no length; each must be a whole number"))
            };
            let lengths = arrays[0].numbers().map(whole).collect::<Result<Vec<_>>>()?;
            Ok(vec![inputs[0].reshaped(&resolve_shape(inputs[0].shape()?, &lengths)?)?])
        })?;
        Ok(results.swap_remove(0))
    }
}

/// The leading axes, the rows and the columns.
pub fn matrix_shape(a: &Tensor) -> Result<(&[usize], usize, usize)> {
    match a.shape()? {
        [batch @ .., rows, columns] => Ok((batch, *rows, *columns)),
        shape => Err(err!(Shape, "shape {shape:?} is no matrix, nor a stack of them; it needs 2 axes or more")),
    }
}

pub fn vector_len(x: &Tensor) -> Result<usize> {
    match x.shape()? {
        [len] => Ok(*len),
        shape => Err(err!(Shape, "shape {shape:?} is no vector; flatten it first")),
    }
}
