//! Running maxima and minima. Each picks elements by their positions, so its gradient is that of a gather.

use latens_ir::{Dims, Primitive, ReduceOp};

use super::index::gather;
use super::make::iota;
use crate::record::{Apply, op};
use crate::{Axis, DType, Result, Tensor};

impl Tensor {
    /// The largest element so far along `axis`, as NumPy's `maximum.accumulate`. From a NaN on, it is NaN. The last of
    /// equal elements gets the gradient.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// assert_eq!(Tensor::new([2, 1, 3], &device)?.cummax(0)?.to_vec::<i32>()?, [2, 2, 3]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn cummax(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        op("cummax", [self], Ok(self.dtype()), move |[x]| leaders(x, &x.rising_key()?, axis.among(x.ndim()?)?))
    }

    /// The smallest element so far along `axis`. See [`cummax`](Self::cummax).
    #[track_caller]
    pub fn cummin(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        op("cummin", [self], Ok(self.dtype()), move |[x]| {
            // A NaN must keep the largest key.
            let keys = if x.dtype().is_float() { (-x).rising_key()? } else { !x.rising_key()? };
            leaders(x, &keys, axis.among(x.ndim()?)?)
        })
    }
}

/// At each position along `axis`, the last element of `x` so far that has the largest key.
fn leaders(x: &Tensor, keys: &Tensor, axis: usize) -> Result<Tensor> {
    let largest = |numbers: Tensor| {
        Apply::new(Primitive::Scan(ReduceOp::Max, axis as u8), DType::I64).on(&[&numbers.contiguous()?])
    };
    let mut along = Dims::from_elem(1, x.ndim()?);
    along[axis] = x.shape()?[axis];
    let positions = iota(&along, x)?;
    let wide = keys.cast(DType::I64)?;
    let chosen = if keys.dtype() == DType::U32 && along[axis] <= 1 << 31 {
        // One pass, with the position in the low bits of the key.
        largest(wide.shift_left(31)? | positions)? & i32::MAX
    } else {
        largest(wide.eq(largest(wide.clone())?)?.select(positions, 0)?)?
    };
    gather(x, &chosen, axis, None)
}
