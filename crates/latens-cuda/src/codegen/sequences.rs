//! The launches of scans, sorts, compaction, segment sums and scatters. Their kernels are fixed files, which
//! a few definitions specialise. Each kernel's `Arguments` lists the words that are given here.

use latens_ir::task::{Argsort, Compact, Scan, Scatter, SegmentSum};
use latens_ir::{DType, Number, ReduceOp};

use super::writer::type_of;
use super::{Generated, Word};

const SCAN: &str = include_str!("../kernels/scan.cu");
const SORT_SHORT: &str = include_str!("../kernels/sort_short.cu");
const SORT_LONG: &str = include_str!("../kernels/sort_long.cu");
const COMPACT: &str = include_str!("../kernels/compact.cu");
const SEGMENT_SUM: &str = include_str!("../kernels/segment_sum.cu");
const SCATTER: &str = include_str!("../kernels/scatter.cu");

const THREADS: usize = 256;
/// The keys that a block sorts or ranks.
const SORT_TILE: usize = 4096;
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

/// The threads in a block of a scatter, and the terms that they take at a time.
const SCATTER_THREADS: usize = 512;
const SCATTER_TILE: usize = 4 * SCATTER_THREADS;
/// The static shared memory that a block can have.
const SHARED_BYTES: usize = 48 << 10;
/// So many blocks of a scatter fill a GPU. A quarter of them still occupy each multiprocessor.
const ENOUGH_BLOCKS: usize = 512;
/// One block adds this many terms in the time that three more launches would take.
const MAX_LONE_TERMS: usize = 4 * SCATTER_TILE;
/// A block's own sums cost about as much to clear and to pass on as this many terms for each.
const TERMS_FOR_OWN_SUM: usize = 4;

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
            starts_early: false,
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

/// Short rows are sorted within a block. Long ones take a radix sort, eight bits at a time.
pub fn argsort(Argsort { dtype, bits, keys_only, rows, len }: Argsort) -> Vec<Generated> {
    let (mut launches, key) =
        (Launches::default(), format!("typedef {} Key;\n#define KEYS_ONLY {keys_only}\n", type_of(dtype)));
    let (keys, out) = (buffer(0, dtype), buffer(1, if keys_only { dtype } else { DType::I64 }));
    if len <= SORT_TILE {
        let padded = len.next_power_of_two();
        let threads = (rows * padded).next_multiple_of(SORT_TILE) / 8;
        launches.push((key, SORT_SHORT), (threads, SORT_TILE / 8), &[keys, out], &[rows, len, padded.ilog2() as usize]);
        return launches.kernels;
    }
    let (passes, tiles) = (bits.div_ceil(8).max(1), len.div_ceil(SORT_TILE));
    let counts = launches.scratch(rows * tiles * 256, DType::U32);
    let spare: Vec<_> = (1..passes.min(3))
        .map(|_| {
            [launches.scratch(rows * len, dtype), launches.scratch(if keys_only { 0 } else { rows * len }, DType::U32)]
        })
        .collect();
    let mut from = [keys, NOWHERE];
    for pass in 0..passes {
        let (is_first, is_last) = (pass == 0, pass + 1 == passes);
        let to = if is_last { [out; 2] } else { spare[pass % 2] };
        let (size, words, sizes) =
            ((rows * tiles * THREADS, THREADS), [from[0], from[1], to[0], to[1], counts], [len, tiles, 8 * pass]);
        launches.push((format!("{key}#define COUNT\n"), SORT_LONG), size, &words, &sizes);
        launches.accumulate(counts, DType::U32, rows, 256 * tiles);
        launches.push(
            (format!("{key}#define FIRST {is_first}\n#define LAST {is_last}\n"), SORT_LONG),
            size,
            &words,
            &sizes,
        );
        from = to;
    }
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

/// How the fixed-point sums of a scatter are kept. See the kernel.
struct FixedPoint {
    /// The integers that make up one sum.
    digits: usize,
    /// The bits of a term that go into each. The rest are for carries and the sign.
    bits: usize,
}

impl FixedPoint {
    /// What is cut off `count` terms must come to less than an ulp of the largest.
    fn new(dtype: DType, count: usize) -> FixedPoint {
        let carries = count.next_power_of_two().ilog2().max(1) as usize;
        let bits = i64::BITS as usize - 1 - carries;
        let precision = if dtype == DType::F64 { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS } as usize;
        FixedPoint { digits: if dtype.is_float() { (precision + carries).div_ceil(bits) } else { 1 }, bits }
    }
}

/// Integer atomics, which need no order. So where the sums are kept changes no bit.
pub fn scatter(task: Scatter) -> Vec<Generated> {
    let Scatter { op, dtype, index_dtype, outer, count, inner, bins, shares_index, has_one_term } = task;
    let (terms, sums, is_float) = (task.terms(), task.sums(), dtype.is_float());
    let FixedPoint { digits, bits } = FixedPoint::new(dtype, count);
    let room = SHARED_BYTES / if is_float { 8 * digits + 4 } else { dtype.size() };
    let definitions = format!(
        "typedef {} T;\ntypedef {} Index;\ntypedef {} Count;\n#define IS_FLOAT {}\n#define DIGITS {digits}\n\
         #define ROOM {room}\n#define BLOCK {SCATTER_THREADS}\n#define SHARES_INDEX {shares_index}\n\
         #define IS_MAX {}\n",
        type_of(dtype),
        type_of(index_dtype),
        if terms.max(sums) < 1 << 31 { "u32" } else { "u64" },
        u8::from(is_float),
        u8::from(op == ReduceOp::Max),
    );
    let result = buffer(2, dtype);
    // Each block takes `terms_each` of the terms and `sums_each` of the sums.
    let pass =
        |launches: &mut Launches, stage: &str, [totals, keys]: [Word; 2], [terms_each, sums_each]: [usize; 2]| {
            let blocks = if sums_each > 0 { sums.div_ceil(sums_each) } else { terms.div_ceil(terms_each) };
            let addresses = [buffer(0, index_dtype), buffer(1, dtype), result, totals, keys];
            let sizes = [terms, sums, terms_each, sums_each, count, inner, bins, usize::from(!has_one_term), bits];
            let code = (format!("{definitions}#define STAGE {stage}\n"), SCATTER);
            launches.push(code, (blocks * SCATTER_THREADS, SCATTER_THREADS), &addresses, &sizes);
        };

    let mut launches = Launches::default();
    let (slab_terms, slab_sums) = (count * inner, bins * inner);
    if slab_sums <= room && (slab_terms <= MAX_LONE_TERMS || outer >= ENOUGH_BLOCKS / 4) {
        let slabs = (SCATTER_TILE / slab_terms.max(1)).clamp(1, room / slab_sums);
        pass(&mut launches, "all_on_chip", [NOWHERE; 2], [slabs * slab_terms, slabs * slab_sums]);
        return launches.kernels;
    }
    let scratch = match is_float {
        true => [launches.scratch(sums * digits, DType::I64), launches.scratch(sums, DType::U32)],
        false => [result, NOWHERE],
    };
    let (stages, terms_each) = if sums <= room && terms >= TERMS_FOR_OWN_SUM * sums {
        let terms_each = terms.div_ceil(ENOUGH_BLOCKS).max(TERMS_FOR_OWN_SUM * sums);
        (["measure_on_chip", "add_on_chip"], terms_each.next_multiple_of(SCATTER_TILE))
    } else {
        (["measure_in_memory", "add_in_memory"], SCATTER_TILE)
    };
    pass(&mut launches, "clear_in_memory", scratch, [0, SCATTER_TILE]);
    if terms > 0 {
        stages[usize::from(!is_float)..].iter().for_each(|stage| pass(&mut launches, stage, scratch, [terms_each, 0]));
    }
    if is_float {
        pass(&mut launches, "finish_in_memory", scratch, [0, SCATTER_TILE]);
    }
    launches.kernels
}
