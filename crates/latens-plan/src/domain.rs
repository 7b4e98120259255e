//! The index space of a kernel, and when two ops can share one.
//!
//! Ops with the same number of elements walk them in the same row-major order, whatever their
//! shapes. So a domain has only the axes that some operand's strides or some reduction force on it.

use latens_ir::kernel::{Access, Level, MAX_RESIDENT_ROW};
use latens_ir::{Axes, Dims, Layout, Strides};
use smallvec::SmallVec;

/// The longest row that is kept whole although it is not the last axes. Neighbouring GPU threads then
/// take neighbouring rows, so memory is still read in order.
const MAX_STRIDED_ROW: usize = 32;
/// A kept row is the work of one core, or of a few multiprocessors. So many long ones keep a whole device busy.
const MIN_LONG_ROWS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Axis {
    len: usize,
    /// Whether it numbers columns rather than rows.
    column: bool,
}

/// A list of axes, from the outermost.
#[derive(Clone, Debug)]
pub struct Domain {
    axes: SmallVec<[Axis; 4]>,
    /// Whether the split into rows and columns is settled. Until then every axis is a column.
    settled: bool,
}

impl Domain {
    /// The domain of a map over `count` elements.
    pub fn flat(count: usize) -> Domain {
        let axes = (count > 1).then_some(Axis { len: count, column: true }).into_iter().collect();
        Domain { axes, settled: false }
    }

    /// The domain of a reduction of `shape` over `folded`.
    pub fn reduction(shape: &[usize], folded: Axes) -> Domain {
        let mut axes = SmallVec::<[Axis; 4]>::new();
        for (at, &len) in shape.iter().enumerate().filter(|(_, len)| **len != 1) {
            match axes.last_mut() {
                Some(outer) if outer.column == folded.contains(at) => outer.len *= len,
                _ => axes.push(Axis { len, column: folded.contains(at) }),
            }
        }
        Domain { axes, settled: true }
    }

    /// The number of values at `level`.
    pub fn count(&self, level: Level) -> usize {
        self.axes.iter().filter(|axis| counts(axis, level)).map(|axis| axis.len).product()
    }

    /// The level of an op that walks `count` elements.
    pub fn level_of(&self, count: usize) -> Level {
        if count == self.count(Level::Element) { Level::Element } else { Level::Row }
    }

    /// The row axes and the column axes.
    pub fn grid(&self) -> (Dims, Dims) {
        let lens = |column| self.axes.iter().filter(|axis| axis.column == column).map(|axis| axis.len).collect();
        (lens(false), lens(true))
    }

    /// The number of its axes.
    pub fn axis_count(&self) -> usize {
        self.axes.len()
    }

    /// Whether a kernel can hold a whole row, to use its elements after a reduction.
    pub fn can_keep_rows(&self, max_kept_row: usize) -> bool {
        let rows = self.count(Level::Row);
        let longest = match self.axes.is_sorted_by_key(|axis| axis.column) {
            true if rows >= MIN_LONG_ROWS => max_kept_row,
            true => MAX_RESIDENT_ROW,
            false => MAX_STRIDED_ROW,
        };
        self.count(Level::Element) / rows <= longest
    }

    /// Splits the axes of `level` so that each of `lens`, from the outermost, spans whole axes.
    pub fn refine(&mut self, level: Level, lens: impl DoubleEndedIterator<Item = usize>) -> Option<()> {
        let mut at = self.axes.len();
        for mut len in lens.rev() {
            while len > 1 {
                at = self.axes[..at].iter().rposition(|axis| counts(axis, level))?;
                let axis = self.axes[at];
                if len.is_multiple_of(axis.len) {
                    len /= axis.len;
                } else if axis.len.is_multiple_of(len) {
                    self.axes[at].len /= len;
                    at += 1;
                    self.axes.insert(at, Axis { len, ..axis });
                    len = 1;
                } else {
                    return None;
                }
            }
        }
        Some(())
    }

    /// Of two domains, the one of higher rank gives their joint one its axes.
    pub fn rank(&self) -> (usize, bool) {
        (self.count(Level::Element), self.settled)
    }

    /// A domain in which the ops of both can run.
    pub fn unify(&self, other: &Domain) -> Option<Domain> {
        let (outer, inner) = if self.rank() >= other.rank() { (self, other) } else { (other, self) };
        let (mut joint, count) = (outer.clone(), inner.count(Level::Element));
        let level = outer.level_of(count);
        if level == Level::Row {
            // A scalar joins a small map as its one row. It must not settle a large one, which
            // would then be unable to fuse with a reduction along an axis.
            if inner.settled
                || count != outer.count(Level::Row)
                || !(outer.settled || outer.can_keep_rows(MAX_RESIDENT_ROW))
            {
                return None;
            }
            joint.settled = true;
        }
        joint.refine(level, inner.lens())?;
        if inner.settled {
            let mut theirs = inner.clone();
            theirs.refine(level, joint.lens())?;
            if theirs.axes != joint.axes {
                return None;
            }
        }
        Some(joint)
    }

    /// The access that reads `layout`, if the axes are fine enough for it.
    pub fn access(&self, layout: &Layout, aligned: bool) -> Option<Access> {
        let level = self.level_of(layout.numel());
        let mut runs = layout.runs();
        let (mut rows, mut columns) = (Strides::new(), Strides::new());
        for axis in self.axes.iter().rev() {
            let mut stride = 0;
            if counts(axis, level) {
                let (run, step) = runs.pop().filter(|(run, _)| run.is_multiple_of(axis.len))?;
                stride = step;
                if run != axis.len {
                    runs.push((run / axis.len, step * axis.len as isize));
                }
            }
            if axis.column { &mut columns } else { &mut rows }.insert(0, stride);
        }
        Some(Access { rows, columns, aligned })
    }

    /// The access that stores a row-major value of `count` elements.
    pub fn natural(&self, count: usize) -> Access {
        self.access(&Layout::contiguous(&[count]), true).expect("one run splits along any axes")
    }

    fn lens(&self) -> impl DoubleEndedIterator<Item = usize> + '_ {
        self.axes.iter().map(|axis| axis.len)
    }
}

fn counts(axis: &Axis, level: Level) -> bool {
    level == Level::Element || !axis.column
}
