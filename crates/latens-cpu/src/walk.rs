//! Follows a strided access over a range of row-major positions.

use latens_ir::Layout;
use smallvec::SmallVec;

/// Evenly spaced elements of a buffer.
#[derive(Clone, Copy)]
pub struct Run {
    /// The position of the first.
    pub start: isize,
    pub stride: isize,
    pub len: usize,
}

/// The axes of an access, as few as its strides allow.
#[derive(Clone)]
pub struct Walk {
    outer: SmallVec<[(usize, isize); 4]>,
    inner: (usize, isize),
}

impl Walk {
    pub fn new<'a>(axes: impl Iterator<Item = (&'a usize, &'a isize)>) -> Walk {
        let (shape, strides) = axes.map(|(&len, &stride)| (len, stride)).unzip();
        let mut outer = Layout { shape, strides, offset: 0 }.runs();
        let inner = outer.pop().unwrap_or((1, 0));
        Walk { outer, inner }
    }

    /// The stride, if all elements are evenly spaced.
    pub fn even_stride(&self) -> Option<isize> {
        self.outer.is_empty().then_some(self.inner.1)
    }

    /// Whether it goes on to new memory, and never comes round again.
    #[inline]
    pub fn is_stream(&self) -> bool {
        self.outer.iter().all(|axis| axis.1 != 0)
    }

    /// The run that starts at element number `first`, of at most `len` elements.
    #[inline]
    pub fn run(&self, base: isize, first: usize, len: usize) -> Run {
        let (inner, stride) = self.inner;
        if self.outer.is_empty() {
            return Run { start: base + first as isize * stride, stride, len };
        }
        let (mut rest, along) = (first / inner, first % inner);
        let mut start = base + along as isize * stride;
        for &(len, stride) in self.outer[1..].iter().rev() {
            start += (rest % len) as isize * stride;
            rest /= len;
        }
        Run { start: start + rest as isize * self.outer[0].1, stride, len: len.min(inner - along) }
    }

    /// Calls `visit` with each run of the `len` elements from number `first`, and the count before it.
    #[inline(always)]
    pub fn for_each(&self, base: isize, first: usize, len: usize, mut visit: impl FnMut(usize, Run)) {
        let (inner, stride) = self.inner;
        let (rows, row_stride) = self.outer.last().copied().unwrap_or((1, 0));
        let mut done = 0;
        while done < len {
            // One full look-up, then steps along the next axis out until that wraps.
            let mut run = self.run(base, first + done, len - done);
            let mut row_start = run.start - ((first + done) % inner) as isize * stride;
            for _ in (first + done) / inner % rows..rows {
                visit(done, run);
                done += run.len;
                if done == len {
                    return;
                }
                row_start += row_stride;
                run = Run { start: row_start, stride, len: inner.min(len - done) };
            }
        }
    }
}
