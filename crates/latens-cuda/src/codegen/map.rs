//! The templates of a kernel with no reduction.

use std::borrow::Cow;

use latens_ir::MapOp;
use latens_ir::kernel::{Access, Action, Instruction, Kernel, Level, VECTOR};

use super::body::{Body, Share, can_pack, is_linear};
use super::writer::{Grid, THREADS, Writer, emit};

const WARP: usize = 32;
/// The bytes that a thread should have in flight for each buffer.
const BYTES: usize = 16;
/// The most that it should have for all buffers. With more, its registers would leave a multiprocessor few threads.
const MAX_BYTES_IN_FLIGHT: usize = 256;
/// The most machine instructions that it should have for its elements' arithmetic. Each is fetched for one use only.
const MAX_INSTRUCTIONS: usize = 1024;
/// A kernel with this many for each element is bound by them, so it needs a thread for each until the GPU is full.
const MIN_HEAVY_INSTRUCTIONS: usize = 64;
/// About those of a division or a transcendental function.
const LONG_OP: usize = 16;
const REGISTER_BYTES: usize = 4;
const MAX_GROUPS: usize = 4;
/// A large GPU runs this many threads at once, and a quarter of them keep it busy.
const FULL_WAVE: usize = 1 << 18;
const ONE_WAVE: usize = FULL_WAVE / 4;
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
    cover: Cover,
}

#[derive(Clone, Copy)]
enum Cover {
    /// The kernel has one row, and each warp takes a run of it.
    Flat,
    /// Its rows are along its innermost axis, and each warp takes a run of one. A thread then works out its coordinates
    /// once, and not for each element.
    Rows,
    /// Each block takes a tile of this many rows.
    Tiles { height: usize },
}

impl Template<'_> {
    fn of(kernel: &Kernel) -> Template<'_> {
        let transposed = traffic(kernel).find_map(|(access, _)| {
            let (inner, outer) = access.columns.split_last()?;
            outer.iter().position(|stride| stride.abs() == 1).filter(|_| inner.abs() > 1)
        });
        let most = most_elements(kernel);
        if let Some(axis) = transposed.filter(|_| kernel.columns.last() >= Some(&(TILE / 2))) {
            let kernel = as_rows(kernel, axis);
            let height = kernel.row_count().next_power_of_two().min(TILE);
            let groups = (most / VECTOR).clamp(1, MAX_GROUPS);
            let share = Share { groups, width: VECTOR, apart: THREADS / height * VECTOR };
            return Template { kernel: Cow::Owned(kernel), share, cover: Cover::Tiles { height } };
        }
        let share = flat_share(kernel, most);
        match share_of_a_row(kernel, share, most) {
            Some(share) => {
                Template { kernel: Cow::Owned(as_rows(kernel, kernel.columns.len() - 2)), share, cover: Cover::Rows }
            }
            None => Template { kernel: Cow::Borrowed(kernel), share, cover: Cover::Flat },
        }
    }

    /// A thread for each element. That is the least code, which counts in a bundle of many kernels.
    fn plain(kernel: &Kernel) -> Template<'_> {
        Template {
            kernel: Cow::Borrowed(kernel),
            share: Share { groups: 1, width: 1, apart: WARP },
            cover: Cover::Flat,
        }
    }

    /// The columns that a block takes, or a warp if it covers rows.
    fn span(&self) -> usize {
        let threads = match self.cover {
            Cover::Flat => THREADS,
            Cover::Rows => WARP,
            Cover::Tiles { height } => THREADS / height,
        };
        self.share.groups * self.share.width * threads
    }

    /// The spans in a row.
    fn across(&self) -> usize {
        self.kernel.row_len().div_ceil(self.span())
    }

    fn blocks(&self) -> usize {
        match self.cover {
            Cover::Flat => self.across(),
            Cover::Rows => (self.across() * self.kernel.row_count()).div_ceil(THREADS / WARP),
            Cover::Tiles { height } => self.across() * self.kernel.row_count().div_ceil(height),
        }
    }

    fn write(&self, out: Writer) -> (Writer, Grid) {
        let mut body = Body::new(&self.kernel, self.share, out);
        match self.cover {
            Cover::Flat => self.place_in_run(&mut body),
            Cover::Rows => self.place_in_row(&mut body),
            Cover::Tiles { height } => self.place_in_tile(&mut body, height),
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

    fn place_in_row(&self, body: &mut Body) {
        let rows = body.out.count(self.kernel.row_count());
        let coordinates = body.out.coordinates(&[self.kernel.row_count(), self.across()]);
        emit!(body.out, "Count row, run;");
        emit!(body.out, "{{ Count flat = (Count)block * {} + threadIdx.x / {WARP};", THREADS / WARP);
        emit!(body.out, "{coordinates} row = x0, run = x1; }}");
        body.place(&format!("run * {} + threadIdx.x % {WARP}", self.span()), &format!("row < {rows}"));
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

/// The most elements that a thread should take, as a power of two. All its loads are in registers at once.
fn most_elements(kernel: &Kernel) -> usize {
    let loads = kernel.instructions.iter().filter(|instruction| instruction.level == Level::Element);
    let bytes = |instruction: &Instruction| match instruction.action {
        Action::Load { .. } | Action::Gather { .. } => instruction.dtype.size().max(REGISTER_BYTES),
        _ => 0,
    };
    let bytes: usize = loads.clone().map(bytes).sum();
    let instructions: usize = loads.map(machine_instructions).sum();
    let is_heavy = instructions >= MIN_HEAVY_INSTRUCTIONS;
    let spare = if is_heavy { kernel.row_len() / FULL_WAVE } else { usize::MAX };
    let most = spare.min(MAX_BYTES_IN_FLIGHT / bytes.max(1)).min(MAX_INSTRUCTIONS / instructions.max(1));
    1 << most.max(1).ilog2()
}

/// About how many an instruction takes for each element.
fn machine_instructions(instruction: &Instruction) -> usize {
    match instruction.action {
        Action::Map(op, _)
            if !op.is_exact() || matches!(op, MapOp::Div | MapOp::Sqrt | MapOp::FloorDiv | MapOp::Rem) =>
        {
            LONG_OP * instruction.dtype.size().div_ceil(REGISTER_BYTES)
        }
        _ => 1,
    }
}

/// A thread's share of a run of consecutive elements, of which it should take at `most` so many.
fn flat_share(kernel: &Kernel, most: usize) -> Share {
    let share = |groups, width| Share { groups, width, apart: WARP * width };
    if draws(kernel) {
        // A thread takes whole blocks of the generator, and enough of them to pay for its set-up.
        return share(4, VECTOR);
    }
    let widest = traffic(kernel).map(|(_, size)| size).max().unwrap_or(VECTOR);
    let packed = (BYTES / widest).min(VECTOR).min(most);
    // Where wide accesses are mostly ruled out, it is neighbouring threads that should be neighbours.
    let consecutive =
        traffic(kernel).filter(|(access, _)| access.columns.last().is_some_and(|stride| stride.abs() == 1));
    let balance: isize = consecutive.map(|(access, _)| if can_pack(kernel, access, packed) { 1 } else { -1 }).sum();
    match packed > 1 && balance >= 0 && !interleaves(kernel) {
        true => share(most.min(BYTES / widest) / packed, packed),
        false => share(most.min(MAX_GROUPS), 1),
    }
}

/// The share for [`Cover::Rows`], if a `flat` one would find each element's coordinates, and few lanes would be idle.
fn share_of_a_row(kernel: &Kernel, flat: Share, most: usize) -> Option<Share> {
    let inner = *kernel.columns.last().filter(|_| kernel.row_len() > FULL_WAVE && !draws(kernel))?;
    let has_coordinates = traffic(kernel).any(|(access, _)| !is_linear(&kernel.columns, &access.columns));
    let shares_them = flat.width > 1 && inner.is_multiple_of(flat.width);
    let fills_warps = |&groups: &usize| groups > 1 && 8 * inner >= 7 * inner.next_multiple_of(groups * WARP);
    let most = most.min(MAX_GROUPS);
    let groups = [most, most / 2].into_iter().find(fills_warps).filter(|_| has_coordinates && !shares_them)?;
    Some(Share { groups, width: 1, apart: WARP })
}

fn draws(kernel: &Kernel) -> bool {
    kernel.instructions.iter().any(|instruction| matches!(instruction.action, Action::Random { .. }))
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
