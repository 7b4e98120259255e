//! The launches of scans, sorts, compaction, segment sums and scatters. Their kernels are fixed files, which
//! a few definitions specialise. Each kernel's `Arguments` lists the words that are given here. Each waits for the kernel
//! before it by itself.

mod scatter;
mod sort;

use latens_ir::task::{Compact, Scan, SegmentSum};
use latens_ir::{DType, Number, ReduceOp};

pub use self::scatter::scatter;
pub use self::sort::argsort;
use super::writer::type_of;
use super::{Generated, Word};

const SCAN: &str = include_str!("../../kernels/scan.cu");
const COMPACT: &str = include_str!("../../kernels/compact.cu");
const SEGMENT_SUM: &str = include_str!("../../kernels/segment_sum.cu");

const THREADS: usize = 256;
/// The flags that a warp compacts.
const COMPACT_TILE: usize = 1024;
const NOWHERE: Word = Word::Constant(0);

const WARP: usize = 32;
/// The neighbours that a thread scans at a time.
const SCAN_RUN: usize = 4;
/// The part of a long row that a warp scans, and of a long column that a thread does. Both are powers of two.
const WARP_SEGMENT: usize = 2048;
const THREAD_SEGMENT: usize = 128;
/// So many rows or columns keep a GPU's memory busy without being cut.
const ENOUGH_WARPS: usize = 4096;
const ENOUGH_THREADS: usize = 1 << 16;
/// The depth of a scan's tree is rounded up to a multiple of this, so that few kernels serve all lengths.
const LEVEL_STEP: u32 = 5;

/// What a scan runs over.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Items {
    /// A result includes its own element.
    Elements,
    /// The totals of segments. A result is what comes before its segment.
    Totals,
}

/// The launches of one task, and the workspace that they share.
#[derive(Default)]
struct Launches {
    kernels: Vec<Generated>,
    workspace: usize,
}

/// The address of a task's operand or result.
fn buffer(index: usize, dtype: DType) -> Word {
    Word::Address { buffer: index, access: index, size: dtype.size() }
}

/// Definitions of the type `T`, of `join`, and of its identity, which for a sum of floats is -0.
fn fold(op: ReduceOp, dtype: DType) -> String {
    let negative_zero = Number::Float(-0.0).encode(dtype).filter(|_| op == ReduceOp::Sum);
    let (name, identity, join) = (type_of(dtype), negative_zero.unwrap_or(op.identity(dtype)), op.combiner().name());
    format!("typedef {name} T;\n#define IDENTITY from_bits<T>({identity}ull)\n#define join op_{join}\n")
}

impl Launches {
    fn scratch(&mut self, count: usize, dtype: DType) -> Word {
        let start = self.workspace;
        self.workspace += (count * dtype.size()).next_multiple_of(256);
        Word::Workspace(start)
    }

    /// Adds a launch of `threads` threads in all, in blocks of `block`.
    fn push(
        &mut self,
        (definitions, file): (String, &str),
        (threads, block): (usize, usize),
        addresses: &[Word],
        sizes: &[usize],
    ) {
        self.kernels.push(Generated {
            starts_early: true,
            cluster: 1,
            source: definitions + file,
            words: addresses.iter().copied().chain(sizes.iter().map(|&size| Word::Constant(size as u64))).collect(),
            blocks: threads.div_ceil(block),
            threads: block,
            workspace: self.workspace,
        });
    }

    /// A long axis is cut into segments, unless there are enough rows to fill the GPU. Their totals are scanned in
    /// turn, and then carried into them. No cut changes a bit of the result: see the kernel. Each level shortens the
    /// axis at least 128 times, so this nests only a few deep.
    fn scan(&mut self, task: Scan, items: Items, from: Word, to: Word) {
        let Scan { op, dtype, outer, len, inner } = task;
        let lanes = if inner == 1 { len.div_ceil(SCAN_RUN).next_power_of_two().min(WARP) } else { 0 };
        let tile = SCAN_RUN * lanes.max(1);
        let segment = match inner {
            1 if outer < ENOUGH_WARPS => len.min(WARP_SEGMENT),
            2.. if outer * inner < ENOUGH_THREADS => len.min(THREAD_SEGMENT),
            _ => len,
        };
        let segments = len.div_ceil(segment);
        let levels = segment.div_ceil(tile).next_power_of_two().ilog2().max(1).next_multiple_of(LEVEL_STEP);
        let is_scaled = op == ReduceOp::Prod && dtype.is_float();
        let type_name = |items: Items| if is_scaled && items == Items::Totals { "Partial" } else { "T" };
        let count = outer * segments * inner;
        let pass = |launches: &mut Launches, totals_only: bool, addresses: &[Word]| {
            let read = type_name(items);
            let written = type_name(if totals_only { Items::Totals } else { items });
            let definitions = fold(op, dtype)
                + &format!("#define LANES {lanes}\n#define LEVELS {levels}\n#define TOTALS_ONLY {totals_only}\n")
                + &format!("#define SCALED {is_scaled}\n#define From {read}\n#define To {written}\n");
            let sizes = [count, len, inner, segment, segments, usize::from(items == Items::Totals)];
            launches.push((definitions, SCAN), (count * lanes.max(1), THREADS), addresses, &sizes);
        };
        let mut carries = NOWHERE;
        if segments > 1 {
            // A significand and an exponent take two words.
            carries = if is_scaled { self.scratch(2 * count, DType::I64) } else { self.scratch(count, dtype) };
            pass(self, true, &[from, carries, NOWHERE]);
            self.scan(Scan { len: segments, ..task }, Items::Totals, carries, carries);
        }
        pass(self, false, &[from, to, carries]);
    }

    /// Sums `rows` rows of counts in place.
    fn accumulate(&mut self, counts: Word, dtype: DType, rows: usize, len: usize) {
        self.scan(Scan { op: ReduceOp::Sum, dtype, outer: rows, len, inner: 1 }, Items::Elements, counts, counts);
    }
}

pub fn scan(task: Scan) -> Vec<Generated> {
    let mut launches = Launches::default();
    launches.scan(task, Items::Elements, buffer(0, task.dtype), buffer(1, task.dtype));
    launches.kernels
}

pub fn compact(Compact { len, count }: Compact) -> Vec<Generated> {
    let (mut launches, tiles) = (Launches::default(), len.div_ceil(COMPACT_TILE).max(1));
    let counts = launches.scratch(tiles, DType::I64);
    let (words, sizes) = ([buffer(0, DType::Bool), counts, buffer(1, DType::I64)], [len, tiles, count]);
    launches.push(("#define COUNT_ONLY true\n".into(), COMPACT), (32 * tiles, THREADS), &words, &sizes);
    launches.accumulate(counts, DType::I64, 1, tiles);
    launches.push(("#define COUNT_ONLY false\n".into(), COMPACT), (32 * tiles, THREADS), &words, &sizes);
    launches.kernels
}

/// Three levels of sums of 32 let one thread sum a long range in few steps.
pub fn segment_sum(SegmentSum { dtype, rows, len, segments, shared }: SegmentSum) -> Vec<Generated> {
    let (mut launches, mut levels) = (Launches::default(), vec![buffer(0, dtype)]);
    for level in 1..=3 {
        let (count, below) = ((rows * len) >> (5 * level), levels[level - 1]);
        levels.push(launches.scratch(count, dtype));
        if count > 0 && len >= 1 << (5 * level) {
            let definitions = fold(ReduceOp::Sum, dtype) + "#define LEVEL\n";
            launches.push((definitions, SEGMENT_SUM), (32 * count, THREADS), &[below, levels[level]], &[count]);
        }
    }
    levels.extend([buffer(1, DType::I64), buffer(2, dtype)]);
    let sizes = [rows * segments, len, segments, if shared { 0 } else { segments + 1 }];
    launches.push((fold(ReduceOp::Sum, dtype), SEGMENT_SUM), (rows * segments, THREADS), &levels, &sizes);
    launches.kernels
}
