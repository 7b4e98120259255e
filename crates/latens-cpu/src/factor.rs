//! Factorisations. Small matrices are shared between threads, and large ones are taken in turn.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use latens_dense::{Element, Factorisation, Method};
use latens_ir::backend::{Arguments, Detached, Program};
use latens_ir::factor::{Factor, Factoring};
use latens_ir::footprint::Footprint;
use latens_ir::memory::ALIGNMENT;
use latens_ir::{DType, Result};
use smallvec::SmallVec;

use crate::memory::address;
use crate::threads::{self, Shared};

/// Fewer multiplications than this are not worth handing to another thread.
const MIN_DETACHED_WORK: usize = 1 << 16;
/// The multiplications that a thread takes from a stack at a time, at least.
const MIN_CLAIMED_WORK: usize = 1 << 12;

pub fn program(task: Factoring, footprint: Footprint) -> Box<dyn Program> {
    match task.dtype {
        DType::F32 => Box::new(Factoriser::<f32>::new(task, footprint)),
        DType::F64 => Box::new(Factoriser::<f64>::new(task, footprint)),
        dtype => unreachable!("no factorisation is recorded in {dtype}"),
    }
}

fn method(factor: Factor) -> Method {
    match factor {
        Factor::Cholesky => Method::Cholesky,
        Factor::Lu => Method::Lu,
        Factor::Qr => Method::Qr,
        Factor::Svd => Method::Svd,
        Factor::Eigh => Method::Eigh,
        Factor::Substitute { upper, unit } => Method::Substitute { upper, unit },
        Factor::Polar { coarse } => Method::Polar { coarse },
    }
}

/// An operand or a result: one matrix after another.
#[derive(Clone, Copy)]
struct Stack<T> {
    start: Shared<T>,
    /// The elements of each matrix.
    len: usize,
}

impl<T> Stack<T> {
    fn matrix(&self, index: usize) -> *mut [T] {
        std::ptr::slice_from_raw_parts_mut(self.start.get().wrapping_add(index * self.len), self.len)
    }
}

/// Where a task's matrices lie.
struct Stacks<T> {
    /// The first and the last.
    operands: [Stack<T>; 2],
    /// The factors, and then the statuses.
    results: SmallVec<[Stack<T>; 4]>,
}

impl<T: Element> Stacks<T> {
    fn new(task: &Factoring, arguments: &Arguments) -> Stacks<T> {
        let stack = |at: usize, len: usize| {
            let start = address(arguments.buffers[at]).cast::<T>().wrapping_add(arguments.offsets[at]);
            Stack { start: Shared::new(start), len }
        };
        let &Factoring { factor, rows, columns, .. } = task;
        let sides = factor.result_sides(rows, columns);
        let operands = arguments.buffers.len() - sides.len();
        let last = stack(operands - 1, rows * columns);
        let first = if operands == 1 { last } else { stack(0, rows * rows) };
        let results = (operands..).zip(sides).map(|(at, [rows, columns])| stack(at, rows * columns));
        Stacks { operands: [first, last], results: results.collect() }
    }

    /// # Safety
    /// Matrix `index` must be in each stack, and no other thread may have that index.
    unsafe fn factorise(&self, each: &Factorisation, index: usize, scratch: &mut [MaybeUninit<u8>]) {
        // SAFETY: the caller's promise.
        let operands = self.operands.map(|stack| unsafe { &*stack.matrix(index) });
        // SAFETY: as above, and the results overlap neither each other nor an operand.
        let results = self.results.iter().map(|stack| unsafe { &mut *stack.matrix(index) });
        let mut results: SmallVec<[_; 4]> = results.collect();
        let (status, factors) = results.split_last_mut().expect("every result has a status");
        status[0] = T::from(T::factorise(each, operands, factors, scratch) as f32);
    }
}

struct Factoriser<T> {
    task: Factoring,
    each: Factorisation,
    footprint: Footprint,
    /// How many matrices are worked on at once.
    workers: usize,
    /// The scratch memory of each of those.
    scratch_bytes: usize,
    element: PhantomData<T>,
}

impl<T: Element> Factoriser<T> {
    fn new(task: Factoring, footprint: Footprint) -> Self {
        let each = Factorisation { method: method(task.factor), rows: task.rows, columns: task.columns };
        let threads = if each.threads() == 1 { threads::count() } else { 1 };
        let workers = threads.min(task.batch).min(each.work().saturating_mul(task.batch).div_ceil(MIN_DETACHED_WORK));
        let scratch_bytes = T::scratch_bytes(&each).next_multiple_of(ALIGNMENT);
        Factoriser { task, each, footprint, workers, scratch_bytes, element: PhantomData }
    }

    fn job(&self, arguments: &Arguments) -> Result<Detached> {
        self.footprint.check(arguments, self.workspace())?;
        let &Factoriser { task: Factoring { batch, .. }, each, workers, scratch_bytes, .. } = self;
        let stacks = Stacks::<T>::new(&self.task, arguments);
        let workspace =
            Shared::new(if scratch_bytes > 0 { address(arguments.workspace) } else { std::ptr::dangling_mut() });
        Ok(Box::new(move || {
            let next = AtomicUsize::new(0);
            let claimed = MIN_CLAIMED_WORK.div_ceil(each.work());
            let work = |worker: usize| {
                let scratch = workspace.get().wrapping_add(worker * scratch_bytes).cast();
                // SAFETY: each worker has its own part of the workspace.
                let scratch = unsafe { slice::from_raw_parts_mut(scratch, scratch_bytes) };
                let starts = std::iter::repeat_with(|| next.fetch_add(claimed, Relaxed));
                for start in starts.take_while(|&start| start < batch) {
                    for index in start..batch.min(start + claimed) {
                        // SAFETY: the footprint is inside the buffers, and each index is claimed once.
                        unsafe { stacks.factorise(&each, index, scratch) };
                    }
                }
            };
            match each.threads() {
                1 => threads::share_dense(workers, |queue| queue.for_each(work)),
                threads => threads::install_dense(threads, || work(0)),
            }
        }))
    }
}

impl<T: Element> Program for Factoriser<T> {
    fn workspace(&self) -> usize {
        self.workers * self.scratch_bytes
    }

    unsafe fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.job(arguments)?()
    }

    unsafe fn detach(&self, arguments: &Arguments) -> Result<Option<Detached>> {
        let is_long = self.each.work().saturating_mul(self.task.batch) >= MIN_DETACHED_WORK;
        (self.task.factor.iterates() && is_long).then(|| self.job(arguments)).transpose()
    }
}
