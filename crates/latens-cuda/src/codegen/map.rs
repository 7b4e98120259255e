//! The templates of a kernel with no reduction.

use std::borrow::Cow;

use latens_ir::kernel::{Access, Action, Kernel, Level, VECTOR};

use super::body::{Body, Share, can_pack};
use super::writer::{Grid, THREADS, Writer, emit};

const WARP: usize = 32;
/// The bytes that a thread should have in flight for each buffer.
const BYTES: usize = 16;
/// The most that it should have for all buffers: half of its registers.
const MAX_BYTES_IN_FLIGHT: usize = 512;
const MAX_GROUPS: usize = 8;
/// A large GPU runs this many threads at once.
const ONE_WAVE: usize = 1 << 16;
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

/// Writes a kernel that has a launch of its own.
pub fn alone(kernel: &Kernel, out: Writer) -> (Writer, Grid) {
    Template::of(kernel).write(out)
}

/// Writes one kernel of a bundle.
pub fn beside_others(kernel: &Kernel, out: Writer) -> (Writer, Grid) {
    if kernel.row_len() <= ONE_WAVE { Template::plain(kernel) } else { Template::of(kernel) }.write(out)
}

/// How the threads cover a kernel.
struct Template<'a> {
    kernel: Cow<'a, Kernel>,
    share: Share,
    /// The rows in a block's tile. Without one, the kernel has one row, and each warp takes a run of it.
    height: Option<usize>,
}

impl Template<'_> {
    fn of(kernel: &Kernel) -> Template<'_> {
        let transposed = traffic(kernel).find_map(|(access, _)| {
            let (inner, outer) = access.columns.split_last()?;
            outer.iter().position(|stride| stride.abs() == 1).filter(|_| inner.abs() > 1)
        });
        let Some(axis) = transposed.filter(|_| kernel.columns.last() >= Some(&(TILE / 2))) else {
            return Template { kernel: Cow::Borrowed(kernel), share: flat_share(kernel), height: None };
        };
        let kernel = as_rows(kernel, axis);
        let height = kernel.row_count().next_power_of_two().min(TILE);
        let share = Share { groups: 4, width: VECTOR, apart: THREADS / height * VECTOR };
        Template { kernel: Cow::Owned(kernel), share, height: Some(height) }
    }

    /// A thread for each element. That is the least code, which counts in a bundle of many kernels.
    fn plain(kernel: &Kernel) -> Template<'_> {
        Template { kernel: Cow::Borrowed(kernel), share: Share { groups: 1, width: 1, apart: WARP }, height: None }
    }

    /// The columns that a block takes.
    fn span(&self) -> usize {
        self.share.groups * self.share.width * THREADS / self.height.unwrap_or(1)
    }

    /// The blocks that a row takes.
    fn across(&self) -> usize {
        self.kernel.row_len().div_ceil(self.span())
    }

    fn blocks(&self) -> usize {
        self.across() * self.height.map_or(1, |height| self.kernel.row_count().div_ceil(height))
    }

    fn write(&self, out: Writer) -> (Writer, Grid) {
        let mut body = Body::new(&self.kernel, self.share, out);
        match self.height {
            Some(height) => self.place_in_tile(&mut body, height),
            None => self.place_in_run(&mut body),
        }
        emit!(body.out, "const bool leads = block == 0 && threadIdx.x == 0;");
        emit!(body.out, "if (left == 0) return;");
        body.begin_row(false);
        body.run_share(false, |_, _| ());
        body.end_row(false);
        (body.out, Grid::of(self.blocks()))
    }

    fn place_in_run(&self, body: &mut Body) {
        let Share { groups, width, apart } = self.share;
        let within = format!("threadIdx.x / {WARP} * {} + threadIdx.x % {WARP} * {width}", groups * apart);
        emit!(body.out, "const Count row = 0;");
        body.place(&format!("(Count)block * {} + {within}", self.span()), "true");
    }

    /// A warp spans both sides of a tile, so that whole sectors are used whether an operand runs along the rows or
    /// across them.
    fn place_in_tile(&self, body: &mut Body, height: usize) {
        let (beside, lanes) = (height.min(SECTOR_ROWS), THREADS / height);
        let (tiles, rows) = (body.out.count(self.across()), body.out.count(self.kernel.row_count()));
        emit!(body.out, "const u32 lane = threadIdx.x / {beside} % {lanes};");
        let within = format!("threadIdx.x / {} * {beside} + threadIdx.x % {beside}", beside * lanes);
        emit!(body.out, "const Count row = block / {tiles} * {height} + {within};");
        body.place(&format!("block % {tiles} * {} + lane * {VECTOR}", self.span()), &format!("row < {rows}"));
    }
}

/// A thread's share of a run of consecutive elements.
fn flat_share(kernel: &Kernel) -> Share {
    let widest = traffic(kernel).map(|(_, size)| size).max().unwrap_or(VECTOR);
    let packed = (BYTES / widest).min(VECTOR);
    // Where wide accesses are mostly ruled out, it is neighbouring threads that should be neighbours.
    let consecutive =
        traffic(kernel).filter(|(access, _)| access.columns.last().is_some_and(|stride| stride.abs() == 1));
    let balance: isize = consecutive.map(|(access, _)| if can_pack(kernel, access, packed) { 1 } else { -1 }).sum();
    let width = if balance >= 0 && !interleaves(kernel) { packed } else { 1 };
    let (mut groups, mut width) = (if width == 1 { single_groups(kernel) } else { BYTES / widest / width }, width);
    if kernel.instructions.iter().any(|instruction| matches!(instruction.action, Action::Random { .. })) {
        // A thread takes whole blocks of the generator, and enough of them to pay for its set-up.
        (groups, width) = (4, VECTOR);
    }
    Share { groups, width, apart: WARP * width }
}

/// The elements of a thread that takes them one at a time. All its loads are in registers at once.
fn single_groups(kernel: &Kernel) -> usize {
    let bytes: usize = traffic(kernel).map(|(_, size)| size).sum();
    1 << (MAX_BYTES_IN_FLIGHT / bytes.max(1)).clamp(1, MAX_GROUPS).ilog2()
}

/// Whether a store skips elements, as that of a column of a `stack` does. A warp should then touch few sectors at once.
fn interleaves(kernel: &Kernel) -> bool {
    kernel.instructions.iter().any(|instruction| match instruction.action {
        Action::Store { access, .. } => kernel.accesses[access].columns.last().is_some_and(|stride| stride.abs() > 1),
        _ => false,
    })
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
