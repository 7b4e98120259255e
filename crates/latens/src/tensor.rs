//! The tensor type, and the one path by which every op is recorded.

use latens_ir::{Dims, Layout, Primitive, Site, ensure, err};
use latens_runtime::{Guard, Input, Value};
use smallvec::SmallVec;

use crate::args::Argument;
use crate::{DType, Device, Result};

/// An immutable array on a device. It is cheap to clone and can be sent between threads.
///
/// A method records an op and returns at once; the work is done when a result is read, or earlier.
/// `x += y` rebinds `x`, and the runtime reuses its memory if nobody else can see it.
#[derive(Clone)]
#[must_use]
pub struct Tensor(pub(crate) Value);

impl Tensor {
    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The device that it is on.
    #[inline]
    pub fn device(&self) -> &Device {
        Device::wrap(self.0.device())
    }

    /// Its shape, unless that depends on data that nobody has waited for. This never waits.
    #[inline]
    pub fn known_shape(&self) -> Option<&[usize]> {
        self.0.known_shape()
    }

    /// Its shape. This waits only for a shape that depends on data.
    #[track_caller]
    #[inline]
    pub fn shape(&self) -> Result<&[usize]> {
        let site = Site::here("shape");
        self.known_shape().map_or_else(|| latens_runtime::call::within(site, || self.0.shape()), Ok)
    }

    /// Its shape, which must have `N` axes.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor};
    /// let [rows, columns] = Tensor::zeros([2, 5], DType::F32, &Device::auto()?)?.dims()?;
    /// assert_eq!((rows, columns), (2, 5));
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        call("dims", || {
            let shape = self.shape()?;
            shape.try_into().map_err(|_| err!(Shape, "shape {shape:?} does not have {N} axes"))
        })
    }

    /// The number of its axes. This waits as [`shape`](Self::shape) does.
    #[track_caller]
    pub fn ndim(&self) -> Result<usize> {
        self.shape().map(<[usize]>::len)
    }

    /// The number of its elements. This waits as [`shape`](Self::shape) does.
    #[track_caller]
    pub fn size(&self) -> Result<usize> {
        self.shape().map(latens_ir::layout::numel)
    }

    /// Frees its memory, which it shares with its views. The next use computes it again, to the same
    /// bits. A tensor with no recipe, such as an upload or one made while drop was off, stays as it
    /// is. It is an error unless [drop is enabled](Device::set_drop_enabled).
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor};
    /// let device = Device::auto()?.isolated()?;
    /// device.set_drop_enabled(true);
    /// let z = Tensor::ones([3, 3], DType::F32, &device)? * 2;
    /// z.wait()?;
    /// z.drop_storage()?;
    /// assert!(!z.is_resident());
    /// assert_eq!(z.to_vec::<f32>()?, [2.0; 9]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn drop_storage(&self) -> Result<()> {
        call("drop_storage", || self.0.drop_storage())
    }

    /// Whether its elements are in memory now: computed, and neither dropped nor evicted. This
    /// never waits.
    pub fn is_resident(&self) -> bool {
        self.0.is_resident()
    }

    /// The tensor, or the error of the operator that made it.
    #[inline]
    pub(crate) fn checked(self) -> Result<Tensor> {
        self.0.check().map(|()| self)
    }

    pub(crate) fn layout(&self) -> Result<Layout> {
        self.0.layout().map(std::borrow::Cow::into_owned)
    }

    /// `other` as a tensor on this one's device. A scalar takes the dtype that it has beside this one.
    pub(crate) fn beside(&self, other: Argument) -> Result<Tensor> {
        match other {
            Argument::Tensor(tensor) => Ok(tensor.clone()),
            Argument::Scalar(number) => {
                let dtype = number.promote(self.dtype());
                let bytes = crate::ops::encode(number, dtype)?.to_le_bytes()[..dtype.size()].to_vec();
                Value::upload(self.0.device(), dtype, &[], Box::new(bytes)).map(Tensor)
            }
        }
    }

    /// The view whose layout `derive` makes from this tensor's.
    pub(crate) fn view(&self, derive: impl FnOnce(&Layout) -> Result<Layout>) -> Result<Tensor> {
        self.0.view(derive(&*self.0.layout()?)?).map(Tensor)
    }
}

impl AsRef<Tensor> for Tensor {
    fn as_ref(&self) -> &Tensor {
        self
    }
}

/// Runs `body` as the public call `name`: what it records, and its errors, get the caller's line.
#[track_caller]
#[inline]
pub(crate) fn call<T>(name: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    latens_runtime::call::within(Site::here(name), body)
}

/// The public op `name`. `body` gets the inputs once their shapes are known, which at level 2 may
/// be later and on the worker, so it must use no other tensor or device. `dtype` is the result's.
#[track_caller]
#[inline]
pub(crate) fn op<const N: usize>(
    name: &'static str,
    inputs: [&Tensor; N],
    dtype: Result<DType>,
    body: impl FnOnce([&Tensor; N]) -> Result<Tensor> + Send + 'static,
) -> Result<Tensor> {
    call(name, || {
        let (is_known, dtype) = (admit(&inputs)?, dtype?);
        if !is_known {
            let body = |inputs: &[Tensor]| Ok(vec![body(std::array::from_fn(|at| &inputs[at]))?]);
            return Ok(defer(&inputs, &[], &[dtype], |inputs, _| body(inputs))?.swap_remove(0));
        }
        let result = body(inputs)?.checked()?;
        debug_assert_eq!(result.dtype(), dtype, "{name} promised another dtype");
        Ok(result)
    })
}

/// As [`op`], for any number of inputs, at least one, and `M` results.
#[track_caller]
pub(crate) fn op_many<const M: usize>(
    name: &'static str,
    inputs: &[&Tensor],
    dtypes: Result<[DType; M]>,
    body: impl FnOnce(&[Tensor]) -> Result<[Tensor; M]> + Send + 'static,
) -> Result<[Tensor; M]> {
    call(name, || {
        admit(inputs)?;
        let results = defer(inputs, &[], &dtypes?, |inputs, _| body(inputs).map(Vec::from))?;
        results.try_into().map_err(|_| err!(Internal, "{name} gave the wrong number of results"))
    })
}

/// Checks that no input has failed and that all share a device. Returns whether all have shapes.
#[inline]
pub(crate) fn admit(inputs: &[&Tensor]) -> Result<bool> {
    let mut is_known = true;
    for input in inputs {
        input.0.check()?;
        is_known &= input.known_shape().is_some();
    }
    for input in inputs {
        let (first, other) = (inputs[0].device(), input.device());
        ensure!(first == other, Device, "the tensors are on different devices, {first} and {other}; use to_device");
    }
    Ok(is_known)
}

/// Records `body` to run once `inputs` have shapes and the elements of `arrays` are on the host.
pub(crate) fn defer(
    inputs: &[&Tensor],
    arrays: &[&Tensor],
    dtypes: &[DType],
    body: impl FnOnce(&[Tensor], Vec<latens_runtime::HostArray>) -> Result<Vec<Tensor>> + Send + 'static,
) -> Result<Vec<Tensor>> {
    let expand = |_: &latens_runtime::Device, inputs: &[Value], arrays| {
        let results = body(&inputs.iter().cloned().map(Tensor).collect::<Vec<_>>(), arrays)?;
        results.into_iter().map(|result| result.0.check().map(|()| result.0)).collect()
    };
    let [values, arrays] = [inputs, arrays].map(|tensors| tensors.iter().map(|tensor| &tensor.0).collect::<Vec<_>>());
    let results = Value::defer(inputs[0].0.device(), &values, &arrays, dtypes, Box::new(expand))?;
    Ok(results.into_iter().map(Tensor).collect())
}

/// A primitive to record. Every op that makes data goes through [`Apply::to`].
pub(crate) struct Apply<'a> {
    primitive: Primitive,
    compute: DType,
    fill: Option<&'a [usize]>,
    guard: Option<Guard<'a>>,
}

impl<'a> Apply<'a> {
    /// `compute` is the dtype that the operands are converted to.
    #[inline]
    pub fn new(primitive: Primitive, compute: DType) -> Apply<'a> {
        Apply { primitive, compute, fill: None, guard: None }
    }

    /// Gives the result this shape.
    pub fn filling(self, shape: &'a [usize]) -> Apply<'a> {
        Apply { fill: Some(shape), ..self }
    }

    /// Makes the result depend on a check.
    pub fn guarded(self, guard: Guard<'a>) -> Apply<'a> {
        Apply { guard: Some(guard), ..self }
    }

    /// Records it, on operands whose shapes are known.
    #[inline]
    pub fn to(self, device: &Device, inputs: &[Input]) -> Result<Tensor> {
        Value::apply(&device.0, self.primitive, self.compute, inputs, self.fill, self.guard).map(Tensor)
    }

    /// Records it on tensors alone.
    pub fn on(self, tensors: &[&Tensor]) -> Result<Tensor> {
        let inputs: SmallVec<[_; 3]> = tensors.iter().map(|tensor| Input::Value(&tensor.0)).collect();
        self.to(tensors[0].device(), &inputs)
    }
}

/// `shape` with `len` at `axis`.
pub(crate) fn with_axis(shape: &[usize], axis: usize, len: usize) -> Dims {
    let mut shape = Dims::from_slice(shape);
    shape[axis] = len;
    shape
}

/// An array of what `make` gives for each position, or its first error.
pub(crate) fn try_array<const N: usize>(make: impl FnMut(usize) -> Result<Tensor>) -> Result<[Tensor; N]> {
    let tensors = (0..N).map(make).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|at| tensors[at].clone()))
}
