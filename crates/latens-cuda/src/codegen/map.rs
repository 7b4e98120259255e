//! The templates of a kernel with no reduction.

use latens_ir::kernel::{Access, Action, Kernel, Level, VECTOR};

use super::Generated;
use super::body::{Body, Share, can_pack};
use super::writer::emit;

const THREADS: usize = 256;
const WARP: usize = 32;
/// The bytes that a thread should have in flight for each buffer.
const BYTES: usize = 16;
/// The rows that share a sector of a transposed operand.
const SECTOR_ROWS: usize = 8;
/// The side of a tile of a transposed operand.
const TILE: usize = 64;

/// The access and the element size of each load and store that varies.
fn traffic(kernel: &Kernel) -> impl Iterator<Item = (&Access, usize)> + Clone {
    let varying = kernel.instructions.iter().filter(|instruction| instruction.level == Level::Element);
    varying.filter_map(|instruction| match instruction.action {
        Action::Load { access, .. } | Action::Store { access, .. } | Action::Gather { access, .. } => {
            Some((&kernel.accesses[access], instruction.dtype.size()))
        }
        _ => None,
    })
}

pub fn generate(kernel: &Kernel) -> Generated {
    let transposed = traffic(kernel).find_map(|(access, _)| {
        let (inner, outer) = access.columns.split_last()?;
        outer.iter().position(|stride| stride.abs() == 1).filter(|_| inner.abs() > 1)
    });
    match transposed.filter(|_| kernel.columns.last() >= Some(&(TILE / 2))) {
        Some(axis) => tiled(&as_rows(kernel, axis)),
        None => flat(kernel),
    }
}

/// Each warp takes a run of consecutive elements.
fn flat(kernel: &Kernel) -> Generated {
    let widest = traffic(kernel).map(|(_, size)| size).max().unwrap_or(VECTOR);
    let packed = (BYTES / widest).min(VECTOR);
    // Where wide accesses are mostly ruled out, it is neighbouring threads that should be neighbours.
    let consecutive =
        traffic(kernel).filter(|(access, _)| access.columns.last().is_some_and(|stride| stride.abs() == 1));
    let balance: isize = consecutive.map(|(access, _)| if can_pack(kernel, access, packed) { 1 } else { -1 }).sum();
    let width = if balance >= 0 { packed } else { 1 };
    let (mut groups, mut width) = (if width == 1 { 8 } else { BYTES / widest / width }, width);
    if kernel.instructions.iter().any(|instruction| matches!(instruction.action, Action::Random { .. })) {
        // A thread takes whole blocks of the generator, and enough of them to pay for its set-up.
        (groups, width) = (4, VECTOR);
    }
    let share = Share { groups, width, apart: WARP * width };
    let per_block = groups * width * THREADS;
    let mut body = Body::new(kernel, share);
    emit!(body.out, "const Count row = 0;");
    body.place(
        &format!(
            "(Count)block * {per_block} + threadIdx.x / {WARP} * {} + threadIdx.x % {WARP} * {width}",
            groups * share.apart
        ),
        "true",
    );
    finish(body, kernel.row_len().div_ceil(per_block))
}

/// The same kernel with only its innermost axis as columns, and `axis` as the innermost of the rows.
fn as_rows(kernel: &Kernel, axis: usize) -> Kernel {
    let inner = kernel.columns.len() - 1;
    let order = || (0..inner).filter(|&other| other != axis).chain([axis]);
    let regroup = |access: &Access| Access {
        rows: order().map(|at| access.columns[at]).collect(),
        columns: access.columns[inner..].into(),
        aligned: access.aligned,
    };
    Kernel {
        rows: order().map(|at| kernel.columns[at]).collect(),
        columns: kernel.columns[inner..].into(),
        accesses: kernel.accesses.iter().map(regroup).collect(),
        instructions: kernel.instructions.clone(),
    }
}

/// A block takes a tile, and a warp spans both of its sides, so that whole sectors are used whether
/// an operand runs along the rows or across them.
fn tiled(kernel: &Kernel) -> Generated {
    let height = kernel.row_count().next_power_of_two().min(TILE);
    let (beside, lanes) = (height.min(SECTOR_ROWS), THREADS / height);
    let share = Share { groups: 4, width: VECTOR, apart: lanes * VECTOR };
    let (span, mut body) = (share.groups * share.apart, Body::new(kernel, share));
    let across = kernel.row_len().div_ceil(span);
    let (tiles, rows) = (body.out.count(across), body.out.count(kernel.row_count()));
    emit!(body.out, "const u32 lane = threadIdx.x / {beside} % {lanes};");
    let within = format!("threadIdx.x / {} * {beside} + threadIdx.x % {beside}", beside * lanes);
    emit!(body.out, "const Count row = block / {tiles} * {height} + {within};");
    body.place(&format!("block % {tiles} * {span} + lane * {VECTOR}"), &format!("row < {rows}"));
    finish(body, across * kernel.row_count().div_ceil(height))
}

fn finish(mut body: Body, blocks: usize) -> Generated {
    emit!(body.out, "const bool leads = block == 0 && threadIdx.x == 0;");
    emit!(body.out, "if (left == 0) return;");
    body.begin_row(false);
    body.run_share(false, |_, _| ());
    body.end_row(false);
    body.out.finish(blocks, THREADS, THREADS, 0)
}
