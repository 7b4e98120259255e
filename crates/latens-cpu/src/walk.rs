//! Follows a strided access over a range of row-major positions.

use latens_ir::Layout;
use smallvec::SmallVec;

use crate::blocks::SQUARE;

/// Evenly spaced elements of a buffer.
#[derive(Clone, Copy)]
pub struct Run {
    /// The position of the first.
    pub start: isize,
    pub stride: isize,
    pub len: usize,
}

/// Shorter runs cost more to start than to follow, so their elements are looked up in a table.
const MIN_RUN: usize = 16;
/// The most elements in that table.
const TABLE: usize = 256;
/// The greatest stride that is read by whole vectors and shuffles.
pub const MAX_SHUFFLED: usize = 4;
/// The fewest elements in a block. Finding a smaller one would take longer than moving it.
const MIN_BLOCK: usize = 48;
/// Longer runs are moved well one at a time.
const MAX_SHORT_RUN: usize = 32;

/// Runs of one length that are evenly spaced.
#[derive(Clone, Copy)]
pub struct Block {
    pub first: Run,
    pub runs: usize,
    /// From the start of one run to that of the next.
    pub apart: isize,
}

/// What the blocks of a walk are like, if it is best moved by blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocks {
    /// Short runs of consecutive elements.
    Short,
    /// Short runs that repeat one element.
    Repeats,
    /// Runs that lie side by side, as the columns of a row-major matrix do.
    Transposed,
}

/// The positions of the first elements of a walk. Every `period` elements they repeat, moved along.
#[derive(Clone)]
struct Pattern {
    offsets: Vec<isize>,
    period: usize,
    /// The elements over which they move evenly.
    extent: usize,
}

impl Pattern {
    /// For these axes, from the innermost.
    fn new(axes: impl Iterator<Item = (usize, isize)>) -> Pattern {
        let mut pattern = Pattern { offsets: vec![0], period: 1, extent: 1 };
        for (len, stride) in axes {
            pattern.period = pattern.extent;
            pattern.extent *= len;
            let count = len.min(TABLE / pattern.period) * pattern.period;
            pattern.offsets.resize(count, 0);
            for at in pattern.period..count {
                pattern.offsets[at] = pattern.offsets[at - pattern.period] + stride;
            }
            if count < pattern.extent {
                break;
            }
        }
        pattern
    }
}

/// The axes of an access, as few as its strides allow.
#[derive(Clone)]
pub struct Walk {
    outer: SmallVec<[(usize, isize); 4]>,
    inner: (usize, isize),
    pattern: Option<Box<Pattern>>,
}

impl Walk {
    pub fn new<'a>(axes: impl Iterator<Item = (&'a usize, &'a isize)>) -> Walk {
        let (shape, strides) = axes.map(|(&len, &stride)| (len, stride)).unzip();
        let mut outer = Layout { shape, strides, offset: 0 }.runs();
        let inner = outer.pop().unwrap_or((1, 0));
        let is_choppy = inner.0 < MIN_RUN && !outer.is_empty();
        let pattern = is_choppy.then(|| Box::new(Pattern::new([inner].into_iter().chain(outer.iter().rev().copied()))));
        Walk { outer, inner, pattern }
    }

    /// The stride, if all elements are evenly spaced.
    pub fn even_stride(&self) -> Option<isize> {
        self.outer.is_empty().then_some(self.inner.1)
    }

    /// The length and the stride of its runs.
    pub fn inner(&self) -> (usize, isize) {
        self.inner
    }

    /// 0 if vectors read it as it lies, 1 if they need shuffles, and 2 if it goes an element at a time.
    pub fn roughness(&self) -> usize {
        match self.inner {
            _ if self.pattern.is_some() => 2,
            (_, 0 | 1) => 0,
            (_, stride) if (-1..=MAX_SHUFFLED as isize).contains(&stride) => 1,
            _ => 2,
        }
    }

    /// For lines of `line` elements, which divide its runs: how far apart they are, and over how many elements.
    pub fn lines(&self, line: usize) -> (isize, usize) {
        match self.outer.last() {
            Some(&(count, stride)) if line == self.inner.0 => (stride, count * line),
            _ => (line as isize * self.inner.1, self.inner.0),
        }
    }

    /// Whether it goes on to new memory, and never comes round again.
    #[inline]
    pub fn is_stream(&self) -> bool {
        self.outer.iter().all(|axis| axis.1 != 0)
    }

    /// Whether it has several runs, which are all the same elements.
    pub fn repeats_one_run(&self) -> bool {
        matches!(self.outer[..], [(_, 0)])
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

    #[inline]
    pub fn blocks(&self) -> Option<Blocks> {
        let (len, stride) = self.inner;
        let &(runs, apart) = self.outer.last().filter(|(runs, _)| runs * len >= MIN_BLOCK)?;
        match stride {
            0 => (len <= MAX_SHORT_RUN).then_some(Blocks::Repeats),
            1 => (len <= MAX_SHORT_RUN).then_some(Blocks::Short),
            _ => (apart == 1 && runs.min(len) >= SQUARE).then_some(Blocks::Transposed),
        }
    }

    /// Calls `visit` with each block of the `len` elements from number `first`, and the count before it. A part of a run
    /// is a block of its own.
    #[inline(always)]
    pub fn for_each_block(&self, base: isize, first: usize, len: usize, mut visit: impl FnMut(usize, Block)) {
        let (most, apart) = self.outer.last().copied().unwrap_or((1, 0));
        let mut done = 0;
        while done < len {
            let run = self.run(base, first + done, len - done);
            let is_whole = run.len == self.inner.0;
            let runs = if is_whole { ((len - done) / run.len).min(most - (first + done) / run.len % most) } else { 1 };
            visit(done, Block { first: run, runs, apart });
            done += runs * run.len;
        }
    }

    /// If its runs are short, calls `visit` with each stretch of the `len` elements from number `first`: the count
    /// before it, a position, and each element's offset from that. It returns whether it did.
    #[inline(always)]
    pub fn by_table(
        &self,
        base: isize,
        first: usize,
        len: usize,
        mut visit: impl FnMut(usize, isize, &[isize]),
    ) -> bool {
        let Some(pattern) = &self.pattern else { return false };
        let mut done = 0;
        while done < len {
            let at = first + done;
            let offsets = &pattern.offsets[at % pattern.period..];
            let count = offsets.len().min(pattern.extent - at % pattern.extent).min(len - done);
            visit(done, self.run(base, at, 1).start - offsets[0], &offsets[..count]);
            done += count;
        }
        true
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
