//! The template of a kernel with no reduction.

use latens_ir::kernel::{Action, Kernel, Level, VECTOR};

use super::Generated;
use super::body::{Body, Share};
use super::writer::emit;

const THREADS: usize = 256;
/// The bytes that a thread should have in flight for each buffer.
const BYTES: usize = 16;

pub fn generate(kernel: &Kernel) -> Generated {
    let moved = kernel.instructions.iter().filter(|instruction| {
        instruction.level == Level::Element && matches!(instruction.action, Action::Load { .. } | Action::Store { .. })
    });
    let widest = moved.map(|instruction| instruction.dtype.size()).max().unwrap_or(BYTES);
    let width = (BYTES / widest).min(VECTOR);
    let share = Share { groups: BYTES / widest / width, width, apart: THREADS * width };
    let per_block = share.groups * share.apart;
    let mut body = Body::new(kernel, share);
    emit!(body.out, "const Count row = 0;");
    emit!(body.out, "const bool leads = blockIdx.x == 0 && threadIdx.x == 0;");
    body.place(&format!("(Count)blockIdx.x * {per_block} + threadIdx.x * {width}"), "true");
    emit!(body.out, "if (left == 0) return;");
    body.begin_row();
    body.run_share(false, |_, _| ());
    body.end_row(false);
    body.out.finish(kernel.row_len().div_ceil(per_block), THREADS, THREADS, 0)
}
