//! Bringing results to the host.

use latens_ir::number::bits_of;
use latens_ir::{Number, ensure, err};
use latens_runtime::{Arrival, Value};
use ndarray::ArrayD;
use smallvec::SmallVec;

use crate::record::call;
use crate::{Element, Error, Result, Scalar, Tensor};

/// Reading. Each of these hands the recorded work over, and gives any failure that the tensor has.
impl Tensor {
    /// The one element of a tensor of any rank and dtype, if `T` holds its value exactly.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// let x = Tensor::new([2.5_f32], &Device::auto()?)?;
    /// assert_eq!(x.item::<f64>()?, 2.5);
    /// assert!(x.item::<i64>().is_err());
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn item<T: Scalar>(&self) -> Result<T> {
        call("item", || {
            let shape = self.shape()?;
            ensure!(self.size()? == 1, Shape, "shape {shape:?} does not have exactly one element; use to_vec");
            let element = &mut [0; 8][..self.dtype().size()];
            self.whole()?.fetch()?.wait()?.copy_to(element)?;
            let value = Number::decode(bits_of(element), self.dtype());
            let name = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
            let dtype = self.dtype();
            T::from_number(value).ok_or_else(|| {
                err!(
                    DType,
                    "{name} cannot hold the {dtype} value {value} exactly; read it as {dtype}, or cast it first"
                )
            })
        })
    }

    /// The elements in row-major order. `T` must be the dtype.
    ///
    /// ```
    /// # use latens::{DType, Device, Tensor};
    /// # let device = Device::auto()?;
    /// let x = Tensor::new([[1, 2], [3, 4]], &device)?;
    /// assert_eq!(x.to_vec::<i32>()?, [1, 2, 3, 4]);
    /// assert_eq!(x.cast(DType::F64)?.to_vec::<f64>()?, [1.0, 2.0, 3.0, 4.0]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        call("to_vec", || elements(&self.holding::<T>()?.whole()?.fetch()?.wait()?))
    }

    /// The elements as an `ndarray` array. `T` must be the dtype.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let array = latens::ndarray::array![[1, 2], [3, 4]];
    /// let x = Tensor::new(&array, &device)?;
    /// assert_eq!(x.transpose(0, 1)?.to_ndarray::<i32>()?, array.t().into_dyn());
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        call("to_ndarray", || {
            let arrival = self.holding::<T>()?.whole()?.fetch()?.wait()?;
            ArrayD::from_shape_vec(&arrival.shape[..], elements(&arrival)?).map_err(Error::other)
        })
    }

    /// As [`to_vec`](Self::to_vec), without blocking. The read is submitted at the call, and any
    /// executor can await the future.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// # let task = async {
    /// let x = Tensor::new([1.0, 4.0], &device)?;
    /// let roots = x.sqrt()?.to_vec_async::<f64>(); // already under way
    /// assert_eq!(roots.await?, [1.0, 2.0]);
    /// # latens::Result::<()>::Ok(()) };
    /// # let mut task = std::pin::pin!(task);
    /// # let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    /// # while task.as_mut().poll(&mut context)?.is_pending() { std::thread::yield_now() }
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn to_vec_async<T: Element>(&self) -> impl Future<Output = Result<Vec<T>>> + Send + 'static + use<T> {
        let submitted = call("to_vec_async", || self.holding::<T>()?.whole()?.fetch_then(|arrival| elements(&arrival)));
        async { submitted?.await }
    }

    /// Computes the tensor and writes it to the device's memory, without copying it to the host.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        call("wait", || {
            let reads = self.values().map(Value::start).collect::<Result<SmallVec<[_; 1]>>>()?;
            reads.into_iter().try_for_each(|read| read.wait().map(drop))
        })
    }

    fn holding<T: Element>(&self) -> Result<&Tensor> {
        self.check()?;
        ensure!(self.dtype() == T::DTYPE, DType, "the tensor holds {}, not {}; cast it first", self.dtype(), T::DTYPE);
        Ok(self)
    }
}

fn elements<T: Element>(arrival: &Arrival) -> Result<Vec<T>> {
    arrival.to_vec().map(T::from_raw)
}
