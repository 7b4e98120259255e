//! Shapes, strides, and the views that can be made without a copy.

use smallvec::{SmallVec, smallvec};

use crate::{Result, ensure, err};

/// The lengths of a tensor's axes. Five need no allocation, which covers attention's products with a vector.
pub type Dims = SmallVec<[usize; 5]>;
/// The distance between neighbours along each axis, in elements.
pub type Strides = SmallVec<[isize; 5]>;

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 32;
/// The most elements that a tensor may have, stored or not. An empty tensor's other axes count.
pub const MAX_ELEMENTS: usize = 1 << 40;

/// The number of elements of a shape that has passed [`check_shape`].
#[inline]
pub fn numel(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// Whether two shapes are equal. For so few numbers, this is quicker than the call of `memcmp` that `==` makes.
#[inline]
pub fn is_same(a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b)
}

/// Refuses a shape that is past the limits.
pub fn check_shape(shape: &[usize]) -> Result<()> {
    ensure!(shape.len() <= MAX_RANK, Shape, "{} axes are more than the limit of {MAX_RANK}", shape.len());
    let count = (shape.iter())
        .try_fold(1_usize, |count, &len| count.checked_mul(len.max(1)))
        .ok_or_else(|| err!(Shape, "the size of shape {shape:?} overflows; the limit is 2^40 elements"))?;
    ensure!(count <= MAX_ELEMENTS, OutOfMemory, "shape {shape:?} is larger than the limit of 2^40 elements");
    Ok(())
}

/// The shape that both broadcast to.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Dims::from_slice(long);
    for (len, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        ensure!(
            *len == other || *len == 1 || other == 1,
            Shape,
            "shapes {a:?} and {b:?} do not broadcast; counted from the last axis, lengths must be equal or 1"
        );
        if *len == 1 {
            *len = other;
        }
    }
    check_shape(&shape)?;
    Ok(shape)
}

/// Where the elements of a tensor lie in a buffer.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The length of each axis.
    pub shape: Dims,
    /// The step along each axis.
    pub strides: Strides,
    /// The position of the first element.
    pub offset: usize,
}

/// A derived one would copy the numbers one at a time.
impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Layout {
        Layout {
            shape: Dims::from_slice(&self.shape),
            strides: Strides::from_slice(&self.strides),
            offset: self.offset,
        }
    }
}

impl Layout {
    /// The row-major layout of `shape`.
    #[inline]
    pub fn contiguous(shape: &[usize]) -> Layout {
        let mut strides: Strides = smallvec![0; shape.len()];
        let mut step = 1;
        for (stride, &len) in strides.iter_mut().zip(shape).rev() {
            *stride = step;
            step *= len.max(1) as isize;
        }
        Layout { shape: Dims::from_slice(shape), strides, offset: 0 }
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> usize {
        numel(&self.shape)
    }

    /// Whether the elements lie in row-major order with no gaps, from any offset.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let mut step = 1;
        let mut has_gap = false;
        for (&len, &stride) in self.shape.iter().zip(self.strides.iter()).rev() {
            has_gap |= len != 1 && stride != step;
            step *= len as isize;
        }
        step == 0 || !has_gap
    }

    /// The same walk with the fewest axes, as (length, stride) from the outermost.
    pub fn runs(&self) -> SmallVec<[(usize, isize); 4]> {
        let mut runs = SmallVec::<[(usize, isize); 4]>::new();
        for (&len, &stride) in self.shape.iter().zip(&self.strides).filter(|(len, _)| **len != 1) {
            match runs.last_mut() {
                Some(outer) if outer.1 == stride * len as isize => *outer = (outer.0 * len, stride),
                _ => runs.push((len, stride)),
            }
        }
        runs
    }

    /// Whether it has some element more than once.
    #[inline]
    pub fn repeats(&self) -> bool {
        self.shape.iter().zip(&self.strides).any(|(&len, &stride)| len > 1 && stride == 0)
    }

    /// The position of the element that is number `flat` in row-major order.
    pub fn position(&self, mut flat: usize) -> usize {
        let mut position = self.offset as isize;
        for (&len, &stride) in self.shape.iter().zip(&self.strides).rev() {
            position += (flat % len) as isize * stride;
            flat /= len;
        }
        position as usize
    }

    /// The view that repeats this one to fill `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Layout> {
        check_shape(shape)?;
        let mismatch =
            || err!(Shape, "shape {:?} does not broadcast to {shape:?}; only axes of length 1 stretch", self.shape);
        let added = shape.len().checked_sub(self.shape.len()).ok_or_else(mismatch)?;
        let mut strides: Strides = smallvec![0; shape.len()];
        for (axis, &len) in self.shape.iter().enumerate() {
            if len == shape[added + axis] {
                strides[added + axis] = self.strides[axis];
            } else if len != 1 {
                return Err(mismatch());
            }
        }
        Ok(Layout { shape: Dims::from_slice(shape), strides, offset: self.offset })
    }

    /// The view whose axis `i` is this one's axis `order[i]`.
    #[inline]
    pub fn permute(&self, order: &[usize]) -> Layout {
        let mut permuted = self.clone();
        for (at, &axis) in order.iter().enumerate() {
            permuted.shape[at] = self.shape[axis];
            permuted.strides[at] = self.strides[axis];
        }
        permuted
    }

    /// The same elements in the same order as `shape`, if strides can express that.
    #[inline]
    pub fn reshape(&self, shape: &[usize]) -> Option<Layout> {
        let mut layout = Layout { offset: self.offset, ..Layout::contiguous(shape) };
        if self.is_contiguous() {
            return Some(layout);
        }
        let mut runs = self.runs();
        for (stride, &len) in layout.strides.iter_mut().zip(shape).rev().filter(|(_, len)| **len != 1) {
            let (run, step) = runs.pop().filter(|(run, _)| run % len == 0)?;
            *stride = step;
            if run != len {
                runs.push((run / len, step * len as isize));
            }
        }
        Some(layout)
    }
}
