//! Elements that move along an axis, and come in again at its other end.

use latens_ir::ensure;

use super::join::{joined, may_interleave};
use crate::record::op;
use crate::traced::{Mark, Traced};
use crate::{Axes, Result, Shifts, Tensor, grad};

/// Rolling.
impl Tensor {
    /// Moves the elements along `axes`, by one shift for all or by one for each. Those that leave one end come in at the
    /// other.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// assert_eq!(Tensor::new([1, 2, 3], &Device::auto()?)?.roll(1, 0)?.to_vec::<i32>()?, [3, 1, 2]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn roll(&self, shifts: impl Shifts, axes: impl Axes) -> Result<Tensor> {
        let (shifts, axes) = (shifts.distances(), axes.list());
        op("roll", [self], Ok(self.dtype()), move |[x]| {
            let shape = x.shape()?;
            let axes = axes.among(shape.len())?;
            ensure!([1, axes.len()].contains(&shifts.len()), Shape, "shifts {shifts:?} do not fit axes {axes:?}");
            let mut rolled = None;
            for (&axis, &shift) in axes.iter().zip(shifts.iter().cycle()) {
                let moved = wrapped(shift, shape[axis].max(1));
                if moved > 0 {
                    rolled = Some(rolled.as_ref().unwrap_or(x).map_parts(|part| part.rolled(axis, moved))?);
                }
            }
            Ok(rolled.unwrap_or_else(|| x.clone()))
        })
    }

    /// The last `moved` elements along `axis` come first. They are some of them, but not all.
    fn rolled(&self, axis: usize, moved: usize) -> Result<Tensor> {
        let Some(Traced { inner, mark }) = self.outermost() else { return self.live().joined_anew(axis, moved) };
        match mark {
            Mark::Mapped { batch, .. } => Ok(batch.mark(inner.rolled(axis + 1, moved)?)),
            Mark::Dual { pass, tangent } => {
                let result = inner.rolled(axis, moved)?;
                Ok(pass
                    .mark_linear(result, grad::tangents::moved(tangent, self.shape()?, move |x| x.roll(moved, axis))))
            }
            Mark::Taped { tape, .. } => {
                let rest = self.shape()?[axis] - moved;
                let back = move |g: &Tensor| if g.has_own_shape() { g.rolled(axis, rest) } else { g.roll(rest, axis) };
                grad::note_moves(tape, [(self, back)], inner.rolled(axis, moved)?)
            }
        }
    }

    /// The same, for a tensor with no mark.
    fn joined_anew(&self, axis: usize, moved: usize) -> Result<Tensor> {
        let shape = self.shape()?;
        if let Some(value) = self.plain_value().filter(|_| !shape.contains(&0) && !may_interleave(shape, axis)) {
            return value.roll(axis, moved).map(Tensor::plain);
        }
        let rest = shape[axis] - moved;
        let parts = [self.narrow(axis, rest, moved)?, self.narrow(axis, 0, rest)?];
        joined(&parts.each_ref(), shape, axis, self.dtype())
    }
}

/// `shift` modulo `len`. Most shifts are short, and a division of 128 bits is slow.
fn wrapped(shift: i128, len: usize) -> usize {
    let len = len as i128;
    let near = if shift < 0 { shift + len } else { shift };
    (if (0..len).contains(&near) { near } else { shift.rem_euclid(len) }) as usize
}
