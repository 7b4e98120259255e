//! The templates of a kernel with reductions, and the GPU's one order of reduction.
//!
//! A row is cut into tiles, and a tile into up to 32 interleaved leaves of up to 16 elements: four
//! groups of four neighbours. A leaf is folded in order, leaves are joined pairwise, and the
//! identity is joined last. So the order depends on the row's length alone, and any mapping of
//! threads to aligned powers of two of leaves reproduces it.
//! The planner writes short sums out in this order too: see its `FoldOrder`.

use std::ops::Range;

use latens_ir::ReduceOp;
use latens_ir::kernel::{Kernel, MAX_RESIDENT_ROW, Register, VECTOR};

use super::body::{Body, Share};
use super::writer::{Grid, THREADS, Writer, emit, type_of};
use super::{MAX_TICKETS, Word};

const WARP: usize = 32;
const LEAF: usize = 4 * VECTOR;

const CLUSTER: &str = include_str!("../kernels/cluster.cu");
/// The most blocks in a cluster, and the most warps in a block, that every GPU with clusters allows.
const MAX_CLUSTER: usize = 8;
const MAX_WARPS: usize = 32;
/// Several blocks of this many warps share a multiprocessor, so one loads while another waits for its cluster.
const CLUSTER_BLOCK_WARPS: usize = 16;

/// The longest row that a GPU keeps in registers. From sm_90 the blocks of a cluster share one.
pub fn max_kept_row(architecture: i32) -> usize {
    if architecture >= 90 { MAX_CLUSTER * MAX_WARPS * WARP * LEAF } else { MAX_RESIDENT_ROW }
}

/// A large GPU runs about this many blocks at once.
const WAVE: usize = 1024;
/// One wave of small blocks takes this many elements.
const BRIEF: usize = 1 << 14;
/// A product with a vector is fetched into the L2 cache while the kernel before it runs, if it takes no more than
/// this. That is under half of the cache of a card with programmatic dependent launch.
const MAX_PREFETCHED_BYTES: f64 = 20e6;

/// The leaves of a row.
#[derive(Clone, Copy)]
struct Leaves {
    per_tile: usize,
    count: usize,
    share: Share,
}

impl Leaves {
    fn of(len: usize) -> Leaves {
        let per_tile = len.div_ceil(LEAF).next_power_of_two().min(WARP);
        let apart = per_tile * VECTOR;
        let share = Share { groups: len.div_ceil(apart).min(LEAF / VECTOR), width: len.min(VECTOR), apart };
        Leaves { per_tile, count: per_tile * len.div_ceil(per_tile * LEAF), share }
    }

    /// An expression for the first column of leaf number `leaf`.
    fn first(self, leaf: &str) -> String {
        let (per_tile, tile) = (self.per_tile, self.per_tile * LEAF);
        format!("(Count)({leaf}) / {per_tile} * {tile} + ({leaf}) % {per_tile} * {VECTOR}")
    }
}

/// Writes a kernel that has a launch of its own.
pub fn alone(kernel: &Kernel, out: Writer) -> (Writer, Grid) {
    write(kernel, out, MAX_RESIDENT_ROW, 0..MAX_TICKETS)
}

/// Writes one kernel of a bundle, which may use these `tickets`. Its blocks have the usual size.
pub fn beside_others(kernel: &Kernel, out: Writer, tickets: Range<usize>) -> (Writer, Grid) {
    write(kernel, out, WARP * LEAF, tickets)
}

/// A row that is longer than `max_resident` is looped over, unless it must be kept.
fn write(kernel: &Kernel, out: Writer, max_resident: usize, tickets: Range<usize>) -> (Writer, Grid) {
    let mut leaves = Leaves::of(kernel.row_len());
    // A leaf of a longer row has three groups or four, which is not worth two kernels unless rows are read along.
    if is_brief(kernel) || (kernel.runs_across_rows() && kernel.row_len() > LEAF) {
        leaves.share = Share { groups: LEAF / VECTOR, width: VECTOR, ..leaves.share };
    }
    let mut body = Body::new(kernel, leaves.share, out);
    // Whether the rows after the first are aligned changes with their length.
    body.may_pack = !is_brief(kernel) || kernel.row_count() == 1;
    for (at, op) in kernel.reductions() {
        let dtype = kernel.instructions[at].dtype;
        emit!(body.out, "struct Fold{at} {{");
        emit!(body.out, "typedef {} T;", type_of(dtype));
        emit!(body.out, "INLINE T identity() {{ return from_bits<T>({}ull); }}", op.identity(dtype));
        emit!(body.out, "INLINE T join(T a, T b) {{ return op_{}(a, b); }}", op.combiner().name());
        emit!(body.out, "}};");
    }
    let grid = if kernel.runs_across_rows() {
        let down = leaves.count.next_power_of_two().min(THREADS / kernel.row_count().next_power_of_two().min(WARP));
        looped(&mut body, leaves, Mapping::Across { down }, tickets)
    } else if kernel.row_len() <= max_resident {
        resident(&mut body, leaves)
    } else if kernel.keeps_rows() {
        clustered(&mut body, leaves)
    } else {
        looped(&mut body, leaves, Mapping::Along, tickets)
    };
    (body.out, grid)
}

/// Whether the kernel takes little longer than its launch. Its code then assumes less of its sizes, and serves more.
fn is_brief(kernel: &Kernel) -> bool {
    kernel.row_count() * kernel.row_len() <= BRIEF
}

/// One thread for each leaf, so that a row stays in registers between its reductions.
fn resident(body: &mut Body, leaves: Leaves) -> Grid {
    body.is_even = !is_brief(body.kernel) && body.kernel.row_len().is_multiple_of(leaves.share.width);
    let rows = body.kernel.row_count();
    let (lanes, warps) = (leaves.per_tile, leaves.count.div_ceil(WARP).next_power_of_two());
    let (threads, max_threads, per_block) =
        if warps == 1 { (THREADS, THREADS, THREADS / lanes) } else { (leaves.count, warps * WARP, 1) };
    body.whole_warps = (lanes == WARP).then_some(max_threads / WARP);
    if warps == 1 {
        emit!(body.out, "const u32 leaf = threadIdx.x % {lanes};");
        enter_row(body, &format!("(Count)block * {per_block} + threadIdx.x / {lanes}"), "leaf == 0");
    } else {
        emit!(body.out, "const u32 leaf = threadIdx.x;");
        enter_row(body, "block", "leaf == 0");
    }
    body.place(&leaves.first("leaf"), "active");
    let is_product = body.kernel.reductions().any(|(_, op)| op == ReduceOp::Dot);
    body.begin_row(is_product && !is_brief(body.kernel) && body.kernel.cost().bytes <= MAX_PREFETCHED_BYTES);
    body.run_share(true, |out, at| {
        emit!(out, "r{at} = fold_lanes<Fold{at}, {lanes}>(r{at});");
        if warps > 1 {
            fold_warps(out, at, warps);
        }
        join_identity(out, at);
    });
    body.end_row(true);
    Grid { threads, max_threads, ..Grid::of(rows.div_ceil(per_block)) }
}

/// The same for a row that takes the threads of several blocks.
fn clustered(body: &mut Body, leaves: Leaves) -> Grid {
    let warps = leaves.count / WARP;
    let cluster = warps.div_ceil(CLUSTER_BLOCK_WARPS).next_power_of_two().min(MAX_CLUSTER);
    let block_warps = warps.div_ceil(cluster);
    let max_warps = block_warps.next_power_of_two().max(CLUSTER_BLOCK_WARPS);
    body.is_even = body.kernel.row_len().is_multiple_of(leaves.share.width);
    body.whole_warps = Some(max_warps);
    body.out.include(CLUSTER);
    emit!(body.out, "const u32 leaf = block % {cluster} * blockDim.x + threadIdx.x;");
    emit!(body.out, "__shared__ u64 partials[2 * {}];", cluster * max_warps);
    emit!(body.out, "Cluster<{cluster}, {}> cluster(partials, leaf / {WARP});", cluster * max_warps);
    enter_row(body, &format!("block / {cluster}"), "leaf == 0");
    body.place(&leaves.first("leaf"), "active");
    body.begin_row(false);
    body.run_share(true, |out, at| {
        emit!(out, "r{at} = cluster.fold<Fold{at}>(fold_lanes<Fold{at}, {WARP}>(r{at}));");
        join_identity(out, at);
    });
    body.end_row(true);
    let blocks = body.kernel.row_count() * cluster;
    Grid { threads: block_warps * WARP, max_threads: max_warps * WARP, cluster, ..Grid::of(blocks) }
}

/// How a block's threads cover rows and leaves.
#[derive(Clone, Copy)]
enum Mapping {
    /// A block takes part of one row. Each warp loops over tiles.
    Along,
    /// Neighbouring threads take neighbouring rows, `down` threads to a row. Each loops over leaves.
    Across { down: usize },
}

/// Each warp or thread folds a run of items. Rows are split until there is about a block for each of the `tickets`,
/// and the last block of a row then joins its parts.
fn looped(body: &mut Body, leaves: Leaves, mapping: Mapping, tickets: Range<usize>) -> Grid {
    let kernel = body.kernel;
    // Across rows the parts are joined by many blocks, so there can be more of them.
    let (across, runners, items, blocks) = match mapping {
        Mapping::Along => (1, THREADS / WARP, leaves.count / WARP, tickets.len() / 2),
        Mapping::Across { down } => (THREADS / down, down, leaves.count, tickets.len()),
    };
    let (groups, down) = (kernel.row_count().div_ceil(across), THREADS / across);
    let most_parts = match mapping {
        Mapping::Along => blocks.div_ceil(groups),
        // Few threads join the parts of each row, so past a wave of blocks more parts only lengthen that tail.
        Mapping::Across { .. } => blocks.div_ceil(groups).min(WAVE.div_ceil(groups).max(items.isqrt())),
    };
    let run = items.div_ceil(runners * most_parts).next_power_of_two();
    let parts = items.div_ceil(runners * run);
    let each = parts.div_ceil(down).next_power_of_two();
    let levels = (run.max(each).ilog2() + 1).next_multiple_of(3).max(6);
    let (run_word, items_word, parts_word) = (body.out.count(run), body.out.count(items), body.out.count(parts));
    let parts_word = if parts > 1 { format!("(u32){parts_word}") } else { "1".into() };
    // Neighbouring blocks take neighbouring memory.
    match mapping {
        Mapping::Along => emit!(body.out, "const u32 group = block / {parts_word}, part = block % {parts_word};"),
        Mapping::Across { .. } => {
            let groups = body.out.count(groups);
            emit!(body.out, "const u32 group = block % (u32){groups}, part = block / (u32){groups};");
        }
    }
    emit!(body.out, "const u32 beside = threadIdx.x % {across}, below = threadIdx.x / {across};");
    enter_row(body, &format!("(Count)group * {across} + beside"), "below == 0");
    body.begin_row(false);
    emit!(body.out, "const Count start = (part * {runners} + below / {}) * {run_word};", down / runners);
    emit!(body.out, "const u32 count = start < {items_word} ? min({run_word}, {items_word} - start) : 0;");
    kernel.reductions().for_each(|(at, _)| emit!(body.out, "Pairwise<Fold{at}, {levels}> tree{at};"));
    emit!(body.out, "for (u32 item = 0; item < count; item++) {{");
    let (leaf, lanes) = match mapping {
        Mapping::Along => (format!("(start + item) * {WARP} + threadIdx.x % {WARP}"), WARP),
        Mapping::Across { .. } => ("start + item".into(), 1),
    };
    body.place(&leaves.first(&leaf), "active");
    body.run_share(false, |out, at| emit!(out, "tree{at}.push(item, fold_lanes<Fold{at}, {lanes}>(r{at}));"));
    emit!(body.out, "}}");
    let fold_block = |out: &mut Writer, at: Register| match mapping {
        Mapping::Along => fold_warps(out, at, runners),
        Mapping::Across { .. } => emit!(out, "r{at} = fold_down<Fold{at}, {across}, {down}>(r{at});"),
    };
    for (at, _) in kernel.reductions() {
        emit!(body.out, "Fold{at}::T r{at} = tree{at}.total(count);");
        fold_block(&mut body.out, at);
    }
    let mut workspace = 0;
    if parts > 1 {
        for (at, _) in kernel.reductions() {
            let start = body.out.word(Word::Workspace(workspace));
            workspace += (groups * parts * across * kernel.instructions[at].dtype.size()).next_multiple_of(16);
            emit!(
                body.out,
                "Fold{at}::T* const parts{at} = (Fold{at}::T*){start} + group * {parts_word} * {across} + beside;"
            );
            emit!(body.out, "if (below == 0) parts{at}[part * {across}] = r{at};");
        }
        let first = format!("(u32*){} + {}", body.out.word(Word::Tickets), body.out.count(tickets.start));
        emit!(body.out, "if (!is_last_block({first} + group, {parts_word})) return;");
        let each = body.out.count(each);
        emit!(
            body.out,
            "const u32 from = below * {each}, taken = from < {parts_word} ? min((u32){each}, {parts_word} - from) : 0;"
        );
        for (at, _) in kernel.reductions() {
            emit!(body.out, "tree{at}.push_all(parts{at} + from * {across}, {across}, taken, {each});");
            emit!(body.out, "r{at} = fold_lanes<Fold{at}, {lanes}>(tree{at}.total(taken));");
            fold_block(&mut body.out, at);
        }
    }
    kernel.reductions().for_each(|(at, _)| join_identity(&mut body.out, at));
    body.end_row(false);
    Grid { workspace, ..Grid::of(groups * parts) }
}

/// Threads past the last row stay, for the barriers, and work on row 0 to no effect.
fn enter_row(body: &mut Body, row: &str, leads: &str) {
    let rows = body.out.count(body.kernel.row_count());
    emit!(body.out, "const bool active = {row} < {rows}, leads = active && {leads};");
    emit!(body.out, "const Count row = active ? {row} : 0;");
}

fn fold_warps(out: &mut Writer, at: Register, warps: usize) {
    emit!(out, "{{ __shared__ Fold{at}::T shared[{warps}]; r{at} = fold_warps<Fold{at}, {warps}>(r{at}, shared); }}");
}

/// Mappings differ in how much padding they join, which would show in the sign of a zero.
fn join_identity(out: &mut Writer, at: Register) {
    emit!(out, "r{at} = Fold{at}::join(r{at}, Fold{at}::identity());");
}
