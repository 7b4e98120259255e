//! Other arrangements of the same elements. These copy nothing unless they say so.

use latens_ir::layout::{MAX_RANK, check_shape};
use latens_ir::{Dims, Layout, ensure, err};

use crate::args::{ShapeSource, resolve_shape};
use crate::tensor::{admit, call, defer, op};
use crate::{Axis, DType, Device, NewShape, Result, Tensor};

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
            let mut order: Dims = (0..x.ndim()?).collect();
            order.swap(first.among(x.ndim()?)?, second.among(x.ndim()?)?);
            x.view(|layout| Ok(layout.permute(&order)))
        })
    }

    /// Repeats the tensor to fill `shape`, along new leading axes and axes of length 1.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let shape = Dims::from_slice(shape.as_ref());
        let dtype = check_shape(&shape).map(|()| self.dtype());
        op("broadcast_to", [self], dtype, move |[x]| x.view(|layout| layout.broadcast(&shape)))
    }

    /// Adds an axis of length 1, so that it is number `axis` of the result.
    #[track_caller]
    pub fn expand_dims(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        op("expand_dims", [self], Ok(self.dtype()), move |[x]| {
            x.view(|layout| {
                let (at, mut layout) = (axis.among(layout.shape.len() + 1)?, layout.clone());
                layout.shape.insert(at, 1);
                layout.strides.insert(at, 0);
                check_shape(&layout.shape).map(|()| layout)
            })
        })
    }

    /// The same elements in row-major memory of their own, unless they are already.
    #[track_caller]
    pub fn contiguous(&self) -> Result<Tensor> {
        op(
            "contiguous",
            [self],
            Ok(self.dtype()),
            |[x]| if x.0.layout()?.is_contiguous() { Ok(x.clone()) } else { x.copy() },
        )
    }

    /// A copy on `device`, or the tensor itself if it is there.
    #[track_caller]
    pub fn to_device(&self, device: &Device) -> Result<Tensor> {
        call("to_device", || self.0.to_device(&device.0).map(Tensor))
    }

    pub(crate) fn copy(&self) -> Result<Tensor> {
        self.0.copy().map(Tensor)
    }

    /// `shape` must have as many elements.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Tensor> {
        check_shape(shape)?;
        match self.0.layout()?.reshape(shape) {
            Some(layout) => self.view(|_| Ok(layout)),
            None => self.copy()?.view(|_| Ok(Layout::contiguous(shape))),
        }
    }

    fn reshape_by(&self, lengths: &Tensor) -> Result<Tensor> {
        admit(&[self, lengths])?;
        ensure!(lengths.dtype() != DType::Bool, DType, "a shape cannot be given as bools");
        let check = |shape: &[usize]| {
            let is_list = matches!(shape, [] | [0..=MAX_RANK]);
            ensure!(is_list, Shape, "a tensor of shape {shape:?} is no list of up to {MAX_RANK} lengths");
            Ok(())
        };
        lengths.known_shape().map_or(Ok(()), check)?;
        let mut results = defer(&[self], &[lengths], &[self.dtype()], move |inputs, arrays| {
            check(&arrays[0].shape)?;
            let whole = |len: latens_ir::Number| len.to_integer().ok_or_else(|| err!(Shape, "{len} is no length"));
            let lengths = arrays[0].numbers().map(whole).collect::<Result<Vec<_>>>()?;
            Ok(vec![inputs[0].reshaped(&resolve_shape(inputs[0].shape()?, &lengths)?)?])
        })?;
        Ok(results.swap_remove(0))
    }
}
