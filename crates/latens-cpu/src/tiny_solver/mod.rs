//! Solvers for stacks of tiny matrices. Each side has code of its own, whose loops are unrolled.

mod methods;
mod scaling;

use std::ops::Range;
use std::slice;

use latens_ir::backend::{Arguments, Program};
use latens_ir::footprint::Footprint;
use latens_ir::tiny::{MAX_SIDE, Structure, TinyMethod, TinyStack};
use latens_ir::{DType, Result};
use smallvec::SmallVec;

use self::methods::{Factors, cholesky, cofactors, determinant};
use self::scaling::{Matrix, Real};
use crate::memory::address;
use crate::threads::{self, Shared};

/// About the multiplications that a thread takes at a time.
const UNIT_WORK: usize = 1 << 16;
const NOT_FINITE: i32 = -1;

/// Solves some problems of a stack, given the address of each operand and result.
type Kernel = unsafe fn(&TinyStack, &[Shared<u8>], Range<usize>);

struct TinySolver {
    task: TinyStack,
    kernel: Kernel,
    footprint: Footprint,
}

pub fn program(task: TinyStack, footprint: Footprint) -> Box<dyn Program> {
    let kernels = match task.dtype {
        DType::F32 => kernels::<f32>(),
        DType::F64 => kernels::<f64>(),
        dtype => unreachable!("no factorisation is recorded in {dtype}"),
    };
    Box::new(TinySolver { task, kernel: kernels[task.side - 1], footprint })
}

impl Program for TinySolver {
    unsafe fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.footprint.check(arguments, 0)?;
        let TinySolver { task, kernel, .. } = self;
        let start = |(&buffer, offset)| Shared::new(address(buffer).wrapping_add(offset * task.dtype.size()));
        let starts: SmallVec<[_; 4]> = arguments.buffers.iter().zip(arguments.offsets).map(start).collect();
        let each = UNIT_WORK.div_ceil(task.side * task.side * (task.side + task.columns));
        threads::share(task.batch.div_ceil(each), |queue| {
            for unit in queue {
                // SAFETY: the footprint is inside the buffers, and each unit has its own problems.
                unsafe { kernel(task, &starts, unit * each..task.batch.min((unit + 1) * each)) };
            }
        });
        Ok(())
    }
}

/// The kernel for each side.
fn kernels<T: Real>() -> [Kernel; MAX_SIDE] {
    [run::<T, 1>, run::<T, 2>, run::<T, 3>, run::<T, 4>, run::<T, 5>, run::<T, 6>, run::<T, 7>, run::<T, 8>]
}

/// # Safety
/// `starts` must be those of the task's operands and results, and no other thread may have an index in `range`.
unsafe fn run<T: Real, const N: usize>(task: &TinyStack, starts: &[Shared<u8>], range: Range<usize>) {
    let &TinyStack { method, columns, counts, .. } = task;
    let place = |buffer: usize, at: usize| starts[buffer].get().cast::<T>().wrapping_add(at);
    let structure = method.structure();
    for index in range {
        let own = counts.map(|count| if count > 1 { index } else { 0 });
        // SAFETY: the caller's promise.
        let mut a = unsafe { place(0, own[0] * N * N).cast::<Matrix<T, N>>().read() };
        match structure {
            Structure::Full => {}
            Structure::Lower => (0..N).for_each(|row| a[row][row + 1..].fill(T::ZERO)),
            Structure::Upper => (0..N).for_each(|row| a[row][..row].fill(T::ZERO)),
        }
        let is_finite = a.as_flattened().iter().fold(true, |is_finite, x| is_finite & x.is_finite());
        // SAFETY: the caller's promise, for a method whose first result is a matrix like A.
        let store = |matrix| unsafe { place(1, index * N * N).cast::<Matrix<T, N>>().write(matrix) };
        let status = match method {
            TinyMethod::Cholesky => {
                let status = cholesky(&mut a);
                store(a);
                status
            }
            TinyMethod::Cofactors => {
                store(cofactors(&a));
                0
            }
            TinyMethod::Determinant => {
                let (fraction, exponent) = determinant(a);
                // SAFETY: the caller's promise.
                unsafe {
                    place(1, index).write(T::of(fraction));
                    place(2, index).write(T::of(exponent.into()));
                }
                0
            }
            TinyMethod::Solve(_) => {
                let (factors, len) = (Factors::new(a, structure), N * columns);
                // SAFETY: the caller's promise.
                let b = unsafe { slice::from_raw_parts(place(1, own[1] * len), len) };
                // SAFETY: the caller's promise.
                let x = unsafe { slice::from_raw_parts_mut(place(2, index * len), len) };
                factors.solve(b, x);
                factors.has_no_pivot().into()
            }
        };
        if index < counts[0] {
            let status = if is_finite { status } else { NOT_FINITE };
            // SAFETY: the caller's promise.
            unsafe { place(starts.len() - 1, index).write(T::of(status.into())) };
        }
    }
}
