//! Sorting, and the positions of the largest elements. All of it works on integer keys that order
//! as the elements do.

use latens_ir::{Dims, MapOp, Primitive, ensure};

use super::index::gather;
use super::make::iota;
use super::map::map;
use crate::args::{Argument, AxisList, AxisNumber};
use crate::record::{Apply, op, op_many};
use crate::{Axes, Axis, DType, Keep, Result, Tensor};

/// A GPU sorts rows of this length, with so many keys in all, in less time than the launches that would shorten them.
const MAX_BRIEF_ROW: usize = 8192;
const MAX_BRIEF_KEYS: usize = 1 << 18;

/// Which way a key runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Ascending,
    Descending,
}

/// Sorting. Every sort is stable. NaN counts as the largest value, and -0 as equal to 0.
impl Tensor {
    /// The `I64` indices that sort along `axis`.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// assert_eq!(Tensor::new([30, 10, 20], &device)?.argsort(0)?.to_vec::<i64>()?, [1, 2, 0]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn argsort(&self, axis: impl Axis) -> Result<Tensor> {
        self.along_last("argsort", axis.number(), DType::I64, |x| x.order(Direction::Ascending))
    }

    /// The `I64` indices that sort along `axis`, from the largest.
    #[track_caller]
    pub fn argsort_descending(&self, axis: impl Axis) -> Result<Tensor> {
        self.along_last("argsort_descending", axis.number(), DType::I64, |x| x.order(Direction::Descending))
    }

    /// The elements, sorted along `axis`.
    #[track_caller]
    pub fn sort(&self, axis: impl Axis) -> Result<Tensor> {
        self.along_last("sort", axis.number(), self.dtype(), |x| x.contiguous()?.sorted(Direction::Ascending))
    }

    /// The elements, sorted along `axis` from the largest.
    #[track_caller]
    pub fn sort_descending(&self, axis: impl Axis) -> Result<Tensor> {
        self.along_last("sort_descending", axis.number(), self.dtype(), |x| {
            x.contiguous()?.sorted(Direction::Descending)
        })
    }

    /// The `k` largest elements along `axis`, from the largest, and their `I64` indices.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// let (values, indices) = Tensor::new([3, 9, 1, 9], &Device::auto()?)?.top_k(3, 0)?;
    /// assert_eq!((values.to_vec::<i32>()?, indices.to_vec::<i64>()?), (vec![9, 9, 3], vec![1, 3, 0]));
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn top_k(&self, k: usize, axis: impl Axis) -> Result<(Tensor, Tensor)> {
        let axis = axis.number();
        let results = op_many("top_k", &[self], Ok([self.dtype(), DType::I64]), move |inputs| {
            let (x, axis) = (&inputs[0], axis.among(inputs[0].ndim()?)?);
            let len = x.shape()?[axis];
            ensure!(
                k <= len,
                InvalidArgument,
                "axis {axis} of length {len} has no {k} largest elements; ask for {len} or fewer"
            );
            let rows = x.moveaxis(axis, -1)?;
            let indices = rows.largest(k)?;
            Ok([rows.pick(&indices)?.moveaxis(-1, axis)?, indices.moveaxis(-1, axis)?])
        });
        results.map(Into::into)
    }

    /// The `I64` index of the first largest element, or of the first NaN. Over several axes, or `..`,
    /// it counts through them in row-major order.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let x = Tensor::new([[1, 5], [9, 2]], &device)?;
    /// assert_eq!((x.argmax(1)?.to_vec::<i64>()?, x.argmax(..)?.item::<i64>()?), (vec![1, 0], 2));
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn argmax(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        op("argmax", [self], Ok(DType::I64), move |[x]| first_largest(&x.key(Direction::Ascending)?, &axes))
    }

    /// The `I64` index of the first smallest element, or of the first NaN. See [`argmax`](Self::argmax).
    #[track_caller]
    pub fn argmin(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.list();
        op("argmin", [self], Ok(DType::I64), move |[x]| match x.dtype().is_float() {
            true => (-x).argmax(&axes),
            false => first_largest(&x.key(Direction::Descending)?, &axes),
        })
    }

    /// `U32` or `I64` keys that rise as the elements do.
    pub(crate) fn rising_key(&self) -> Result<Tensor> {
        let dtype = self.dtype();
        let Some(range) = dtype.integer_range() else {
            return map("sort", MapOp::OrderKey, [Argument::Tensor(self)]);
        };
        let key_dtype = if DType::U32.size() >= dtype.size() { DType::U32 } else { DType::I64 };
        let keys = self.cast(key_dtype)?;
        Ok(match key_offset(*range.start(), key_dtype) {
            0 => keys,
            offset => keys + offset,
        })
    }

    /// The rows in ascending order, made from their sorted keys. That saves a gather, but every zero
    /// comes back positive.
    pub(crate) fn sorted_by_key(&self) -> Result<Tensor> {
        let dtype = self.dtype();
        let keys = self.rising_key()?.contiguous()?;
        let keys = Apply::new(Primitive::Sort(key_bits(dtype) as u8), keys.dtype()).on(&[&keys])?;
        if let Some(range) = dtype.integer_range() {
            return (&keys - key_offset(*range.start(), keys.dtype())).cast(dtype);
        }
        let signed = if keys.dtype() == DType::U32 { (&keys ^ (1_u32 << 31)).cast(DType::I32)? } else { keys.clone() };
        let magnitude = if dtype == DType::F64 { i64::MAX } else { i32::MAX.into() };
        let bits = signed.lt(0)?.select(&signed ^ magnitude, &signed)?;
        map("sort", MapOp::FromBits, [Argument::Tensor(&bits)])?.cast(dtype)
    }

    fn key(&self, direction: Direction) -> Result<Tensor> {
        match direction {
            Direction::Ascending => self.rising_key(),
            Direction::Descending => Ok(!self.rising_key()?),
        }
    }

    fn order(&self, direction: Direction) -> Result<Tensor> {
        sort_keys(&self.key(direction)?.contiguous()?, key_bits(self.dtype()))
    }

    fn sorted(&self, direction: Direction) -> Result<Tensor> {
        self.pick(&self.order(direction)?)
    }

    /// Picks along the last axis at indices that need no check.
    pub(crate) fn pick(&self, indices: &Tensor) -> Result<Tensor> {
        gather(self, indices, self.ndim()? - 1, None)
    }

    /// The indices of the `k` largest of each row. They lie in the `k` blocks whose maxima are largest,
    /// or in the ragged end, so a long row is read once. Each round leaves at most half of a row.
    pub(crate) fn largest(&self, k: usize) -> Result<Tensor> {
        let (shape, last) = (self.shape()?, self.ndim()? - 1);
        let (len, ending) = (shape[last], |tail: &[usize]| shape[..last].iter().chain(tail).copied().collect::<Dims>());
        let block = (len / k.max(1)).isqrt().next_power_of_two().min(1024);
        let is_brief = self.device().is_cuda() && len <= MAX_BRIEF_ROW && self.size()? <= MAX_BRIEF_KEYS;
        if k == 1 {
            return self.argmax(Keep(last));
        } else if is_brief || block < 4 || k == 0 || last + 2 > latens_ir::layout::MAX_RANK {
            return self.order(Direction::Descending)?.narrow(last, 0, k)?.contiguous();
        }
        let (blocks, ragged) = (len / block, len % block);
        let maxima = self.narrow(last, 0, len - ragged)?.reshaped(&ending(&[blocks, block]))?.rising_key()?.max(-1)?;
        // In order of position, so that ties still go to the first.
        let chosen = maxima.largest(k)?.cast(DType::U32)?.sorted(Direction::Ascending)?.cast(DType::I64)?;
        let mut places = (chosen.expand_dims(-1)? * block + iota(&[block], self)?).reshaped(&ending(&[k * block]))?;
        if ragged > 0 {
            let end = (iota(&[ragged], self)? + (len - ragged)).broadcast_to(ending(&[ragged]))?;
            places = Tensor::concat([places, end], -1)?;
        }
        places.pick(&self.pick(&places)?.largest(k)?)
    }

    #[track_caller]
    fn along_last(
        &self,
        name: &'static str,
        axis: AxisNumber,
        dtype: DType,
        body: fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        op(name, [self], Ok(dtype), move |[x]| {
            let axis = axis.among(x.ndim()?)?;
            body(&x.moveaxis(axis, -1)?)?.moveaxis(-1, axis)
        })
    }
}

/// What takes the `least` integer of a dtype to the least key, in wrapping arithmetic.
fn key_offset(least: i128, key_dtype: DType) -> i64 {
    let least_key = if key_dtype == DType::U32 { 0 } else { i128::from(i64::MIN) };
    (least_key - least) as i64
}

/// The low bits in which the keys of a dtype differ.
fn key_bits(dtype: DType) -> u32 {
    8 * if dtype.is_float() { dtype.widened() } else { dtype }.size() as u32
}

/// The stable order of each row of contiguous keys that differ only in their low `bits`.
pub fn sort_keys(keys: &Tensor, bits: u32) -> Result<Tensor> {
    Apply::new(Primitive::Argsort(bits as u8), keys.dtype()).on(&[keys])
}

fn first_largest(keys: &Tensor, axes: &AxisList) -> Result<Tensor> {
    let (shape, folded) = (keys.shape()?, axes.among(keys.ndim()?)?);
    let along: Dims =
        shape.iter().enumerate().map(|(axis, &len)| if folded.contains(&axis) { len } else { 1 }).collect();
    let positions = iota(&along, keys)?.broadcast_to(shape)?;
    if keys.dtype() == DType::U32 && keys.count_along(axes)? <= 1 << 32 {
        // One pass: the key in the high half of a word, and the position counting down in the low.
        let words = (keys ^ (1_u32 << 31)).cast(DType::I64)?.shift_left(32)? | (!positions.cast(DType::U32)?);
        return (!words.max(axes)?.cast(DType::U32)?).cast(DType::I64);
    }
    keys.eq(keys.max(axes.keeping(true))?)?.select(positions, i64::MAX)?.min(axes)
}
