//! Factorisations. Small matrices are shared between threads, and large ones are taken in turn.

mod dense;
mod halley;
mod polar;
mod spectral;

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use faer::dyn_stack::MemStack;
use faer::traits::RealField;
use faer::{MatMut, MatRef, Par};
use latens_ir::backend::{ALIGNMENT, Arguments, Detached, Program};
use latens_ir::factor::{Factor, Factoring, Section};
use latens_ir::task::Footprint;
use latens_ir::{DType, Result, ensure};

use crate::memory::address;
use crate::threads::{self, Shared};

/// The multiplications from which one matrix is worth several threads.
const MIN_SHARED_WORK: usize = 1 << 22;
/// Less work than this is not worth handing to another thread at all.
const MIN_DETACHED_WORK: usize = 1 << 16;

/// `f32` or `f64`.
trait Real: RealField + Copy + Into<f64> + 'static {
    const EPSILON: f64;

    fn of(value: f64) -> Self;
}

impl Real for f32 {
    const EPSILON: f64 = f32::EPSILON as f64;

    fn of(value: f64) -> f32 {
        value as f32
    }
}

impl Real for f64 {
    const EPSILON: f64 = f64::EPSILON;

    fn of(value: f64) -> f64 {
        value
    }
}

/// A fixed value in [-1, 1) for each number.
fn noise(number: usize) -> f64 {
    let mixed = (number as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93).cast_signed() as f64 / 2_f64.powi(63)
}

pub fn program(task: Factoring, footprint: Footprint) -> Box<dyn Program> {
    match task.dtype {
        DType::F32 => Box::new(Factoriser::<f32>::new(task, footprint)),
        _ => Box::new(Factoriser::<f64>::new(task, footprint)),
    }
}

struct Factoriser<T> {
    task: Factoring,
    footprint: Footprint,
    /// `faer`'s results depend on this, so it follows from the shape alone.
    par: Par,
    /// The matrices that are worked on at once, and the bytes of scratch memory for each.
    lanes: usize,
    scratch: usize,
    element: PhantomData<T>,
}

/// The multiplications for one matrix, roughly.
fn work(task: &Factoring) -> usize {
    let inner = if let Factor::Substitute { .. } = task.factor { task.rows } else { task.rows.min(task.columns) };
    task.rows * task.columns * inner
}

impl<T: Real> Factoriser<T> {
    fn new(task: Factoring, footprint: Footprint) -> Self {
        let par = match work(&task) / MIN_SHARED_WORK {
            0 => Par::Seq,
            1..256 => Par::rayon(4),
            _ => Par::rayon(8),
        };
        let threads = threads::pool().filter(|_| par == Par::Seq).map_or(1, |pool| pool.current_num_threads());
        let lanes = threads.min(task.batch).min(work(&task).saturating_mul(task.batch).div_ceil(MIN_DETACHED_WORK));
        let scratch = dense::scratch::<T>(&task, par).unaligned_bytes_required().next_multiple_of(ALIGNMENT);
        Factoriser { task, footprint, par, lanes, scratch, element: PhantomData }
    }

    fn job(&self, arguments: &Arguments) -> Result<Detached> {
        self.footprint.check(arguments)?;
        let room = arguments.workspace.map_or(0, |memory| memory.bytes());
        ensure!(room >= self.workspace(), Internal, "a factorisation was given too little workspace");
        let &Factoriser { task, par, lanes, scratch, .. } = self;
        let at = |index: usize| {
            Shared::new(address(arguments.buffers[index]).cast::<T>().wrapping_add(arguments.offsets[index]))
        };
        let last = arguments.buffers.len() - 1;
        let (operands, result, sections) = ([at(0), at(last - 1)], at(last), task.sections());
        let workspace = Shared::new(arguments.workspace.map_or(std::ptr::dangling_mut(), address));
        let one = move |index: usize, stack: &mut MemStack| {
            let (m, n) = (task.rows, task.columns);
            let first = if let Factor::Substitute { .. } = task.factor { (m, m) } else { (m, n) };
            // SAFETY: the footprint is inside the buffers, and each index has its own part of each section.
            let (inputs, mut outputs) = unsafe {
                let read = |at: usize, (m, n): (usize, usize)| {
                    MatRef::from_raw_parts(operands[at].get().add(index * m * n), m, n, 1, m as isize)
                };
                let write = |&Section { start, rows, columns }| {
                    let at = result.get().add(start + index * rows * columns);
                    MatMut::from_raw_parts_mut(at, rows, columns, 1, rows as isize)
                };
                ([read(0, first), read(1, (m, n))], sections.iter().map(write).collect::<smallvec::SmallVec<[_; 4]>>())
            };
            let (status, outputs) = outputs.split_last_mut().expect("every result has a status");
            status[(0, 0)] = T::of(dense::factorise(&task, inputs, outputs, par, stack) as f64);
        };
        Ok(Box::new(move || {
            let (next, each) = (AtomicUsize::new(0), MIN_DETACHED_WORK.div_ceil(16 * work(&task)));
            let lane = |lane: usize| {
                let room = workspace.get().wrapping_add(lane * scratch).cast::<MaybeUninit<u8>>();
                // SAFETY: each lane has its own part of the workspace.
                let stack = MemStack::new(unsafe { std::slice::from_raw_parts_mut(room, scratch) });
                let starts = std::iter::repeat_with(|| next.fetch_add(each, Relaxed));
                for start in starts.take_while(|&start| start < task.batch) {
                    (start..task.batch.min(start + each)).for_each(|index| one(index, stack));
                }
            };
            match par {
                Par::Seq => threads::share(lanes, |queue| queue.for_each(lane)),
                _ => threads::install(|| lane(0)),
            }
            Ok(())
        }))
    }
}

impl<T: Real> Program for Factoriser<T> {
    fn workspace(&self) -> usize {
        self.lanes * self.scratch
    }

    fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.job(arguments)?()
    }

    fn detach(&self, arguments: &Arguments) -> Result<Option<Detached>> {
        let is_long = work(&self.task).saturating_mul(self.task.batch) >= MIN_DETACHED_WORK;
        (self.task.factor.iterates() && is_long).then(|| self.job(arguments)).transpose()
    }
}
