//! Reorders a kernel that transposes, so that each tile uses the whole of every cache line that it touches.

use std::ops::Range;

use latens_ir::kernel::{Access, Action, Instruction, Kernel, Level};

use crate::code::Variant;
use crate::tiling::MAX_TRANSPOSED_RUN;

/// A block's length along the transposed access: a cache line of `F32`.
const DOWN: usize = 16;
/// Its length along the kernel's last axis. A block is then one tile.
const ALONG: usize = crate::fold::BLOCK / DOWN;

/// Kernels that do the work of one that transposes and has no reduction, whose order is fixed. The first walks whole
/// blocks, and any others take the margins.
///
/// Short rows are better taken whole, unless their length is a multiple of a block's. At a stride that is a multiple of
/// a large power of two, few cache sets serve all the lines of a column.
pub fn blocked(kernel: &Kernel) -> Option<Vec<Variant>> {
    let last = kernel.columns.len().checked_sub(1)?;
    let width = kernel.columns[last];
    let suits = width > MAX_TRANSPOSED_RUN || (width > ALONG && width.is_multiple_of(ALONG));
    // Each part would store it again, and perhaps over what it was made from.
    let stores_for_row = |each: &Instruction| each.level == Level::Row && matches!(each.action, Action::Store { .. });
    if !suits || kernel.reductions().next().is_some() || kernel.instructions.iter().any(stores_for_row) {
        return None;
    }
    let mut strided = kernel.accesses.iter().filter(|access| access.columns[last].unsigned_abs() >= DOWN);
    let down = strided
        .find_map(|access| (0..last).find(|&axis| access.columns[axis].abs() == 1 && kernel.columns[axis] >= DOWN))?;
    let height = kernel.columns[down];
    let whole_height = height / DOWN * DOWN;
    let whole_width = width / ALONG * ALONG;
    let mut blocks = part(kernel, [(down, 0..whole_height), (last, 0..whole_width)]);
    for (axis, size) in [(down, DOWN), (last, ALONG)] {
        blocks.kernel.columns[axis] /= size;
        blocks.kernel.columns.push(size);
        for Access { columns, .. } in &mut blocks.kernel.accesses {
            columns.push(columns[axis]);
            columns[axis] *= size as isize;
        }
    }
    let right = part(kernel, [(down, 0..whole_height), (last, whole_width..width)]);
    let bottom = part(kernel, [(down, whole_height..height), (last, 0..width)]);
    Some([blocks, right, bottom].into_iter().filter(|part| part.kernel.row_len() > 0).collect())
}

/// The kernel for a range of each of two column axes.
fn part(kernel: &Kernel, ranges: [(usize, Range<usize>); 2]) -> Variant {
    let shift = |access: &Access| ranges.iter().map(|(axis, range)| range.start as isize * access.columns[*axis]).sum();
    let mut part = Variant { kernel: kernel.clone(), origins: kernel.accesses.iter().map(shift).enumerate().collect() };
    ranges.iter().for_each(|(axis, range)| part.kernel.columns[*axis] = range.len());
    part
}
