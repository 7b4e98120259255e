//! The tensor type, and what can be asked of one.

use std::sync::Arc;

use latens_ir::{Number, Site, err};
use latens_runtime::Value;

use crate::args::Argument;
use crate::ops::encode;
use crate::record::call;
use crate::shard::Shards;
use crate::traced::Traced;
use crate::{DType, Device, Result};

/// An immutable array on a device. It is cheap to clone and can be sent between threads.
///
/// A method records an op and returns at once; the work is done when a result is read, or earlier.
/// `x += y` rebinds `x`, and the runtime reuses its memory if nobody else can see it.
#[derive(Clone)]
#[must_use]
pub struct Tensor(pub(crate) Repr);

#[derive(Clone)]
pub(crate) enum Repr {
    Plain(Value),
    Sharded(Arc<Shards>),
    /// With the mark of a transform.
    Traced(Arc<Traced>),
    /// A real and an imaginary part. No other kind wraps this one.
    Complex(Arc<[Tensor; 2]>),
}

impl Tensor {
    /// The type of its elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        let dtype = self.first_value().dtype();
        if self.parts().is_some() { dtype.or_complex() } else { dtype }
    }

    /// The device that it is on. For a sharded tensor, that is this process's first.
    #[inline]
    pub fn device(&self) -> &Device {
        Device::wrap(self.first_value().device())
    }

    /// Its shape, unless that depends on data that nobody has waited for. This never waits.
    #[inline]
    pub fn known_shape(&self) -> Option<&[usize]> {
        if let Repr::Plain(value) = &self.0 { value.known_shape() } else { self.known_shape_under_marks() }
    }

    fn known_shape_under_marks(mut self: &Tensor) -> Option<&[usize]> {
        let mut mapped_axes = 0;
        while let Repr::Traced(traced) = &self.0 {
            mapped_axes += usize::from(traced.mark.is_mapped());
            self = &traced.inner;
        }
        let shape = match &self.0 {
            Repr::Plain(value) => value.known_shape()?,
            Repr::Sharded(shards) => &shards.sharding.shape,
            Repr::Complex(parts) => crate::complex::known_shape(parts.each_ref())?,
            Repr::Traced(_) => unreachable!("its marks are off"),
        };
        Some(&shape[mapped_axes..])
    }

    /// Its shape. This waits only for a shape that depends on data.
    #[track_caller]
    #[inline]
    pub fn shape(&self) -> Result<&[usize]> {
        let site = Site::here("shape");
        let wait = || match self.parts() {
            Some([re, im]) => im.shape().and_then(|_| re.shape()),
            None => self.first_value().shape(),
        };
        self.known_shape().map_or_else(|| latens_runtime::call::within(site, wait), Ok)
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
        call("drop_storage", || self.values().try_for_each(Value::drop_storage))
    }

    /// Whether its elements are in memory now: computed, and neither dropped nor evicted. This
    /// never waits.
    pub fn is_resident(&self) -> bool {
        self.values().all(Value::is_resident)
    }

    /// The tensor, or the error of the operator that made it.
    #[inline]
    pub(crate) fn checked(self) -> Result<Tensor> {
        self.check().map(|()| self)
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.first_value().check()
    }

    #[inline]
    pub(crate) fn plain(value: Value) -> Tensor {
        Tensor(Repr::Plain(value))
    }

    /// Its pieces, if it is sharded. One example of a sharded stack counts as plain.
    #[inline]
    pub(crate) fn shards(mut self: &Tensor) -> Option<&Shards> {
        loop {
            self = match &self.0 {
                Repr::Sharded(shards) => return Some(shards),
                Repr::Traced(traced) if !traced.mark.is_mapped() => &traced.inner,
                _ => return None,
            };
        }
    }

    /// Its value, or that of its first piece. For a complex tensor, that is only the real part's.
    #[inline]
    pub(crate) fn first_value(mut self: &Tensor) -> &Value {
        loop {
            self = match &self.0 {
                Repr::Plain(value) => return value,
                Repr::Sharded(shards) => &shards.pieces[0],
                Repr::Traced(traced) => &traced.inner,
                Repr::Complex(parts) => &parts[0],
            };
        }
    }

    /// Its one value and its shape, if it is real, is on one device and has a shape.
    #[inline]
    pub(crate) fn lone_value(mut self: &Tensor) -> Option<(&Value, &[usize])> {
        let mut mapped_axes = 0;
        while let Repr::Traced(traced) = &self.0 {
            mapped_axes += usize::from(traced.mark.is_mapped());
            self = &traced.inner;
        }
        let Repr::Plain(value) = &self.0 else { return None };
        Some((value, &value.known_shape()?[mapped_axes..]))
    }

    /// Whether it has a [lone value](Self::lone_value), whose shape never depended on data.
    #[inline]
    pub(crate) fn has_own_shape(&self) -> bool {
        self.lone_value().is_some_and(|(value, _)| !value.is_shaped_by_data())
    }

    /// Its value, or those of its parts and their pieces.
    pub(crate) fn values(&self) -> impl Iterator<Item = &Value> {
        let parts = self.reals().iter().map(Tensor::unmarked);
        let pieces = parts.flat_map(|part| part.shards().map_or(std::slice::from_ref(part), |shards| &shards.pieces));
        pieces.map(Tensor::first_value)
    }

    /// `other` as a tensor on this one's device. A scalar takes the dtype that it has beside this one.
    pub(crate) fn beside(&self, other: Argument) -> Result<Tensor> {
        match other {
            Argument::Tensor(tensor) => Ok(tensor.clone()),
            Argument::Scalar(number) => self.number_beside(number, number.promote(self.dtype())),
        }
    }

    /// A tensor with no axes on this one's device, whose element is `number`.
    pub(crate) fn number_beside(&self, number: Number, dtype: DType) -> Result<Tensor> {
        crate::complex::from_number(number, dtype, |number, dtype| self.scalar_beside(encode(number, dtype)?, dtype))
    }

    /// A tensor with no axes on this one's device, whose element has these bits.
    pub(crate) fn scalar_beside(&self, bits: u64, dtype: DType) -> Result<Tensor> {
        let bytes = bits.to_le_bytes()[..dtype.size()].to_vec();
        Value::upload(&self.device().0, dtype, &[], Box::new(bytes)).map(Tensor::plain)
    }
}

impl AsRef<Tensor> for Tensor {
    fn as_ref(&self) -> &Tensor {
        self
    }
}
