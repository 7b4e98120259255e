//! Chooses the part of a kernel's grid that the interpreter takes at a time.

use latens_ir::kernel::{Access, Action, Instruction, Kernel, Level, MAX_RESIDENT_ROW, Register};
use latens_ir::{DType, ReduceOp};

use crate::code::Tiling;
use crate::fold::{self, StrandFolder};
use crate::lanes::LANES;
use crate::threads;
use crate::walk::{Blocks, MAX_SHUFFLED, Walk};

/// The elements in a tile: small enough that a few registers stay in the first-level cache.
const TILE: usize = fold::BLOCK;
/// The same where elements need no registers: they are folded in place, or one routine does all the work.
pub const IN_PLACE_TILE: usize = 128 * TILE;
/// With more rows than this, a tile of one column is worth its overhead.
const MAX_BAND_ROWS: usize = 128;

/// A tile that transposes has this many runs, so that it uses much of each line of the cache that it touches.
const TRANSPOSED_RUNS: usize = 16;
/// With longer runs, a few registers would no longer stay in the second-level cache.
pub const MAX_TRANSPOSED_RUN: usize = 2 * TILE;

/// A shorter row leaves lanes idle as it is folded, and is better unrolled.
const MIN_DENSE_ROW: usize = 8;

pub struct Tiles {
    pub tiling: Tiling,
    /// The rows and the columns in a full tile.
    pub tile: (usize, usize),
    /// See [`Code::grain`](crate::code::Code::grain).
    pub grain: usize,
    /// Whether elements are folded where they are, and never loaded.
    pub in_place: bool,
}

impl Tiles {
    pub fn of(kernel: &Kernel) -> Tiles {
        let (row_count, row_len) = (kernel.row_count(), kernel.row_len());
        let reduces = kernel.reductions().next().is_some();
        let short_rows = row_len < fold::STRANDS && !kernel.keeps_rows() && !has_dense_rows(kernel);
        let runs_across = || kernel.runs_across_rows() && !is_smoother_along_rows(kernel) && !goes_both_ways(kernel);
        let by_columns = row_count >= LANES && (short_rows || runs_across());
        let in_place = reduces && if by_columns { only_folds_columns(kernel) } else { only_folds_loads(kernel) };
        let by_bands = reduces && is_tall_and_narrow(kernel) && !(by_columns && in_place);
        let in_place = in_place && !by_bands;
        let (tiling, tile) = if by_bands {
            (Tiling::Bands, (row_count, (TILE / row_count).next_power_of_two().max(fold::STRANDS)))
        } else if by_columns {
            (Tiling::Columns, if in_place { (row_count.min(TILE), fold::BLOCK) } else { (column_height(kernel), 1) })
        } else if in_place {
            (
                Tiling::Rows,
                ((IN_PLACE_TILE / row_len).next_multiple_of(fold::TOGETHER).min(TILE).min(row_count), row_len),
            )
        } else if row_len <= TILE || (reduces && row_len <= MAX_RESIDENT_ROW) || kernel.keeps_rows() {
            (Tiling::Rows, (rows_in_tile(kernel).clamp(1, row_count), row_len))
        } else if !reduces && let Some(run) = transposed_run(kernel) {
            let grain = (TILE / run).max(1).next_multiple_of(TRANSPOSED_RUNS) * run;
            return Tiles { tiling: Tiling::Pieces, tile: (1, grain), grain, in_place };
        } else {
            (Tiling::Pieces, (1, TILE))
        };
        Tiles { tiling, tile, grain: 1, in_place }
    }
}

/// The rows in a tile of one column. Threads cannot share short rows, so each of a few gets as many tiles of those.
fn column_height(kernel: &Kernel) -> usize {
    let rows = kernel.row_count();
    let tiles = rows.div_ceil(TILE);
    if tiles == 1 || kernel.row_len() > fold::BLOCK {
        return rows.min(TILE);
    }
    rows.div_ceil(tiles.next_multiple_of(threads::count().min(4))).next_multiple_of(LANES)
}

/// An instruction for rows takes longer for a few than for a whole chunk of them. So a kernel that has several gets whole
/// chunks, if that makes a tile only a few times larger.
fn rows_in_tile(kernel: &Kernel) -> usize {
    const SEVERAL: usize = 4;
    let is_for_rows = |instruction: &&Instruction| {
        instruction.level == Level::Row && matches!(instruction.action, Action::Map(..) | Action::Cast(_))
    };
    let is_transposed = transposed_run(kernel) == Some(kernel.row_len());
    let rows = (TILE / kernel.row_len()).max(if is_transposed { TRANSPOSED_RUNS } else { 0 });
    let has_several = kernel.instructions.iter().filter(is_for_rows).count() >= SEVERAL;
    if kernel.row_len() <= TILE / 2 && has_several { rows.next_multiple_of(LANES) } else { rows }
}

/// The accesses by which elements are loaded, gathered or stored.
fn moves_of_elements(kernel: &Kernel) -> impl Iterator<Item = &Access> {
    kernel.instructions.iter().filter_map(|instruction| match instruction.action {
        Action::Load { access, .. } | Action::Store { access, .. } | Action::Gather { access, .. } => {
            (instruction.level == Level::Element).then_some(&kernel.accesses[access])
        }
        _ => None,
    })
}

fn walk_of(kernel: &Kernel, access: &Access) -> Walk {
    Walk::new(kernel.rows.iter().zip(&access.rows).chain(kernel.columns.iter().zip(&access.columns)))
}

/// The length of the runs of an access that is best moved by transposing several, if there is one.
fn transposed_run(kernel: &Kernel) -> Option<usize> {
    let walks = moves_of_elements(kernel).map(|access| walk_of(kernel, access));
    let transposed = walks.filter(|walk| walk.blocks() == Some(Blocks::Transposed));
    transposed.map(|walk| walk.inner().0).filter(|&run| run <= MAX_TRANSPOSED_RUN).max()
}

/// Whether a kernel has both a matrix and a transposed one. A tile of rows can then transpose by blocks.
fn goes_both_ways(kernel: &Kernel) -> bool {
    let is_along_rows = |access: &Access| access.columns.last() == Some(&1) && access.rows.last() != Some(&0);
    transposed_run(kernel) == Some(kernel.row_len()) && moves_of_elements(kernel).any(is_along_rows)
}

/// Whether the elements of each row are consecutive wherever they lie, and the rows too far apart for shuffles.
pub fn has_dense_rows(kernel: &Kernel) -> bool {
    let is_dense = |access: &Access| {
        let is_near = |apart: &isize| (1..=MAX_SHUFFLED).contains(&apart.unsigned_abs());
        Walk::new(kernel.columns.iter().zip(&access.columns)).even_stride() == Some(1)
            && !access.rows.last().is_some_and(is_near)
    };
    let is_picked = |access: &Access| access.columns.iter().all(|&stride| stride == 0);
    kernel.row_len() >= MIN_DENSE_ROW
        && moves_of_elements(kernel).any(is_dense)
        && moves_of_elements(kernel).all(|access| is_dense(access) || is_picked(access))
}

/// Whether the kernel does nothing with elements but fold them straight from evenly spaced rows, as a product
/// with a vector does.
fn only_folds_loads(kernel: &Kernel) -> bool {
    let is_plain = |instruction: &Instruction| match (&instruction.action, instruction.level) {
        (Action::Reduce(op, values), _) => {
            let sources = [values[0], values[values.len() - 1]].map(|at| uncast(kernel, at));
            let dtypes = sources.map(|source| source.dtype);
            let widens =
                *op == ReduceOp::Dot && instruction.dtype == DType::F32 && fold::widening_dot(dtypes).is_some();
            sources.iter().all(|source| source.level == Level::Element && matches!(source.action, Action::Load { .. }))
                && (widens || dtypes == [instruction.dtype; 2])
        }
        // Only reductions can use it, and they are checked above.
        (Action::Cast(_), Level::Element) => true,
        (&Action::Load { access, .. }, Level::Element) => {
            let strides = &kernel.accesses[access];
            Walk::new(kernel.columns.iter().zip(&strides.columns)).even_stride() == Some(1)
                && Walk::new(kernel.rows.iter().zip(&strides.rows)).even_stride().is_some()
        }
        (_, level) => level == Level::Row,
    };
    kernel.row_len() <= fold::MAX_ROW && kernel.instructions.iter().all(is_plain)
}

/// Whether the kernel does nothing with elements but multiply a matrix, whose columns are consecutive, by a vector.
fn only_folds_columns(kernel: &Kernel) -> bool {
    kernel.instructions.iter().enumerate().all(|(at, instruction)| match instruction.action {
        Action::Reduce(..) => column_dot(kernel, at).is_some(),
        Action::Load { .. } | Action::Cast(_) => true,
        _ => instruction.level == Level::Row,
    })
}

/// A buffer, an access and a dtype.
pub type Source = (usize, usize, DType);

/// If this reduction is such a product: its loop, its matrix and its vector.
pub fn column_dot(kernel: &Kernel, at: Register) -> Option<(StrandFolder, [Source; 2])> {
    let instruction = &kernel.instructions[at];
    let (Action::Reduce(ReduceOp::Dot, values), DType::F32) = (&instruction.action, instruction.dtype) else {
        return None;
    };
    let with_row_stride = |stride: isize| {
        values.iter().map(|&value| uncast(kernel, value)).find_map(|source| {
            let Action::Load { buffer, access } = source.action else { return None };
            let strides = &kernel.accesses[access];
            let is_even = Walk::new(kernel.rows.iter().zip(&strides.rows)).even_stride() == Some(stride)
                && Walk::new(kernel.columns.iter().zip(&strides.columns)).even_stride().is_some();
            is_even.then_some((buffer, access, source.dtype))
        })
    };
    let sources = [with_row_stride(1)?, with_row_stride(0)?];
    Some((fold::column_dot(sources.map(|(_, _, dtype)| dtype))?, sources))
}

/// Whether a kernel folds few long rows that lie side by side, as the sums of a table's columns do.
fn is_tall_and_narrow(kernel: &Kernel) -> bool {
    (2..=MAX_BAND_ROWS).contains(&kernel.row_count()) && kernel.row_len() > fold::STRANDS && kernel.runs_across_rows()
}

/// Whether long rows are quicker to walk than columns, as when the last row axis is a vector's few coordinates.
fn is_smoother_along_rows(kernel: &Kernel) -> bool {
    let accesses = || moves_of_elements(kernel);
    let across: usize = accesses().map(|access| Walk::new(kernel.rows.iter().zip(&access.rows)).roughness()).sum();
    let along: usize = accesses().map(|access| Walk::new(kernel.columns.iter().zip(&access.columns)).roughness()).sum();
    along < across
}

/// The instruction that sets `register`, or its operand's if it is a cast.
pub fn uncast(kernel: &Kernel, register: Register) -> &Instruction {
    match kernel.instructions[register].action {
        Action::Cast(value) => &kernel.instructions[value],
        _ => &kernel.instructions[register],
    }
}
