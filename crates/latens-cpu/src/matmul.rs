//! Matrix products, through `faer`. Its results do not depend on the number of threads.

use faer::traits::ComplexField;
use faer::{Accum, MatMut, MatRef, Par};
use half::{bf16, f16};
use latens_ir::backend::{Arguments, Program};
use latens_ir::task::{Footprint, Matmul};
use latens_ir::{DType, Result, err};

use crate::memory::address;
use crate::threads::{self, Shared};

/// Below this many multiplications, waking another thread costs more than it saves.
const MIN_SHARED_WORK: usize = 1 << 22;
/// A large result is cut into squares with this side, each for one thread. That is a fifth quicker than
/// `faer`'s own threads, which wait for each other.
const TILE: usize = 256;
/// With fewer squares, threads would be left idle.
const MIN_TILES: usize = 16;

pub struct Product {
    matmul: Matmul,
    footprint: Footprint,
}

impl Product {
    pub fn new(matmul: &Matmul, footprint: Footprint) -> Product {
        Product { matmul: matmul.clone(), footprint }
    }
}

impl Program for Product {
    /// 16-bit floats are multiplied as `f32` copies.
    fn workspace(&self) -> usize {
        let Matmul { dtype, batch, m, n, k, .. } = self.matmul;
        if dtype.size() == 2 { 4 * batch * (m * k + k * n + m * n) } else { 0 }
    }

    fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.footprint.check(arguments)?;
        let (matmul, size) = (&self.matmul, self.matmul.dtype.size());
        let at = [0, 1, 2].map(|index| address(arguments.buffers[index]).wrapping_add(arguments.offsets[index] * size));
        let workspace = arguments.workspace.filter(|memory| memory.bytes() >= self.workspace()).map(address);
        // SAFETY: the footprint is inside the buffers, and the workspace is large enough.
        unsafe {
            match (matmul.dtype, workspace) {
                (DType::F32, _) => multiply::<f32>(matmul, at.map(<*mut u8>::cast)),
                (DType::F64, _) => multiply::<f64>(matmul, at.map(<*mut u8>::cast)),
                (DType::F16, Some(room)) => widened(matmul, at, room.cast(), f16::to_f32, f16::from_f32),
                (DType::BF16, Some(room)) => widened(matmul, at, room.cast(), bf16::to_f32, bf16::from_f32),
                (dtype, _) => return Err(err!(Internal, "the CPU cannot multiply {dtype} matrices")),
            }
        }
        Ok(())
    }
}

/// # Safety
/// The pointers must be those of A, B and the result, as `matmul` lays them out.
unsafe fn multiply<T: ComplexField + From<f32>>(matmul: &Matmul, at: [*mut T; 3]) {
    let &Matmul { batch, m, n, k, a, b, .. } = matmul;
    let at = at.map(Shared::new);
    let part = |index: usize, [row, column]: [usize; 2], [rows, columns]: [usize; 2], par: Par| {
        let (rows, columns) = (rows.min(m - row), columns.min(n - column));
        // SAFETY: the caller's promise, and each call has its own part of the result.
        let (a, b, out) = unsafe {
            let out = at[2].get().add((index * m + row) * n + column);
            (
                MatRef::from_raw_parts(at[0].get().offset(index as isize * a[0]), m, k, a[1], a[2]),
                MatRef::from_raw_parts(at[1].get().offset(index as isize * b[0]), k, n, b[1], b[2]),
                MatMut::from_raw_parts_mut(out, rows, columns, n as isize, 1),
            )
        };
        // faer is tuned for a column-major result, which the transposed product has.
        let (left, right) = (b.subcols(column, columns).transpose(), a.subrows(row, rows).transpose());
        faer::linalg::matmul::matmul(out.transpose_mut(), Accum::Replace, left, right, T::from(1.0), par);
    };
    let [down, across] = [m.div_ceil(TILE), n.div_ceil(TILE)];
    if (m / TILE) * (n / TILE) >= MIN_TILES {
        return threads::share(batch * down * across, |queue| {
            for unit in queue {
                let corner = [unit % down * TILE, unit / down % across * TILE];
                part(unit / (down * across), corner, [TILE; 2], Par::Seq);
            }
        });
    }
    let one = |index: usize, par: Par| part(index, [0, 0], [m, n], par);
    let work = (m * n).saturating_mul(k);
    match (work >= MIN_SHARED_WORK).then(threads::pool).flatten() {
        Some(pool) if batch < 4 * pool.current_num_threads() => {
            pool.install(|| (0..batch).for_each(|index| one(index, Par::rayon(pool.current_num_threads()))));
        }
        _ => {
            let each = MIN_SHARED_WORK.div_ceil(work);
            threads::share(batch.div_ceil(each), |queue| {
                queue.flat_map(|unit| unit * each..batch.min((unit + 1) * each)).for_each(|index| one(index, Par::Seq));
            });
        }
    }
}

/// # Safety
/// As for [`multiply`], and `room` must hold all three matrices.
unsafe fn widened<H: Copy>(
    matmul: &Matmul,
    at: [*mut u8; 3],
    room: *mut f32,
    widen: impl Fn(H) -> f32,
    narrow: impl Fn(f32) -> H,
) {
    let &Matmul { batch, m, n, k, .. } = matmul;
    let dense = |rows: usize, columns: usize| [(rows * columns) as isize, columns as isize, 1];
    // SAFETY: the caller's promise.
    unsafe {
        let copies = [room, room.add(batch * m * k), room.add(batch * (m * k + k * n))];
        for (index, rows, columns, strides) in [(0, m, k, matmul.a), (1, k, n, matmul.b)] {
            for line in 0..batch * rows {
                let start = (line / rows) as isize * strides[0] + (line % rows) as isize * strides[1];
                for column in 0..columns {
                    let value = at[index].cast::<H>().offset(start + column as isize * strides[2]).read();
                    copies[index].add(line * columns + column).write(widen(value));
                }
            }
        }
        multiply(&Matmul { a: dense(m, k), b: dense(k, n), ..matmul.clone() }, copies);
        (0..batch * m * n).for_each(|index| at[2].cast::<H>().add(index).write(narrow(copies[2].add(index).read())));
    }
}
