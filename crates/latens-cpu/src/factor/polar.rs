//! The matrix work of the polar iteration, for one matrix at a time.

use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, MatMut, MatRef, Par};
use latens_ir::Result;
use latens_ir::factor::Factoring;
use latens_ir::polar::{self, Slot, Step, Survey, Workbench};

use super::{Real, noise};

/// A smaller Gram matrix is quicker to make whole than by halves.
const MIN_HALVED: usize = 96;

fn spare_elements(task: &Factoring) -> usize {
    task.columns * (task.rows + polar::squares(task) * task.columns)
}

pub(super) fn scratch<T: Real>(task: &Factoring) -> StackReq {
    StackReq::new_aligned::<T>(spare_elements(task), 64).and(StackReq::new::<f64>(2 * task.columns))
}

/// Both matrices are dense, and are taken as row-major. Returns whether it converged.
pub(super) fn iterate<T: Real>(task: &Factoring, x: MatRef<T>, u: MatMut<T>, par: Par, stack: &mut MemStack) -> bool {
    let (mut spare, stack) = stack.make_aligned_with(spare_elements(task), 64, |_| T::of(0.0));
    let (mut vectors, _) = stack.make_with(2 * task.columns, noise);
    let (probe, image) = vectors.split_at_mut(task.columns);
    let mut bench = Bench {
        task,
        input: x.as_ptr(),
        output: u.as_ptr_mut(),
        spare: spare.as_mut_ptr(),
        probe,
        image,
        par,
        survey: Survey { low: 0.0, high: 0.0, probe: 0.0 },
    };
    polar::iterate(task, &mut bench).is_ok_and(|has_converged| has_converged)
}

struct Bench<'a, T> {
    task: &'a Factoring,
    input: *const T,
    output: *mut T,
    spare: *mut T,
    probe: &'a mut [f64],
    /// G times the probe.
    image: &'a mut [f64],
    par: Par,
    survey: Survey,
}

impl<T: Real> Bench<'_, T> {
    fn place(&self, slot: Slot) -> (*mut T, usize) {
        let Factoring { rows: m, columns: n, .. } = *self.task;
        match slot {
            Slot::Input => (self.input.cast_mut(), m * n),
            Slot::Output => (self.output, m * n),
            Slot::Spare => (self.spare, m * n),
            Slot::Square(index) => {
                assert!(index < polar::squares(self.task));
                (self.spare.wrapping_add(n * (m + index * n)), n * n)
            }
        }
    }

    /// The elements of one slot to write, and of others to read.
    fn open<'s, const N: usize>(&self, to: Slot, from: [Slot; N]) -> (&'s mut [T], [&'s [T]; N]) {
        assert!(to != Slot::Input && !from.contains(&to));
        let (to, from) = (self.place(to), from.map(|slot| self.place(slot)));
        // SAFETY: the slots are apart and outlive the iteration, and each call lets go of them.
        unsafe {
            (std::slice::from_raw_parts_mut(to.0, to.1), from.map(|(at, len)| std::slice::from_raw_parts(at, len)))
        }
    }

    /// The transpose of a slot's matrix, which is column-major.
    fn transposed<'s>(&self, elements: &'s [T]) -> MatRef<'s, T> {
        MatRef::from_column_major_slice(elements, self.task.columns, elements.len() / self.task.columns)
    }

    /// A plain product has the same bits on any number of threads.
    fn all_threads(&self) -> Par {
        if self.par == Par::Seq { Par::Seq } else { Par::rayon(rayon::current_num_threads()) }
    }
}

impl<T: Real> Workbench for Bench<'_, T> {
    fn gram(&mut self, to: Slot, x: Slot) -> Result<()> {
        let (n, (to, [x])) = (self.task.columns, self.open(to, [x]));
        let (x, gram) = (self.transposed(x), MatMut::from_column_major_slice_mut(to, n, n));
        if n < MIN_HALVED {
            matmul(gram, Accum::Replace, x, x.transpose(), T::of(1.0), self.all_threads());
            return Ok(());
        }
        let (half, whole) = (BlockStructure::TriangularLower, BlockStructure::Rectangular);
        triangular::matmul(gram, half, Accum::Replace, x, whole, x.transpose(), whole, T::of(1.0), self.par);
        for first in (0..n).step_by(16) {
            for row in first..n {
                (first..row.min(first + 16)).for_each(|column| to[row * n + column] = to[column * n + row]);
            }
        }
        Ok(())
    }

    fn weigh(&mut self, to: Slot, gram: Slot, Step { a, b }: Step, top: f64) -> Result<()> {
        let (n, (to, [gram])) = (self.task.columns, self.open(to, [gram]));
        let (mut low, mut high, mut square, mut distance) = (f64::INFINITY, 0.0_f64, 0.0, 0.0);
        for (at, (row, out)) in gram.chunks_exact(n).zip(to.chunks_exact_mut(n)).enumerate() {
            let (diagonal, mut sums): (f64, _) = (row[at].into(), [0.0; 3]);
            for (row, probe) in [(&row[..at], &self.probe[..at]), (&row[at + 1..], &self.probe[at + 1..])] {
                for (element, y) in row.iter().map(|&element| element.into()).zip(probe) {
                    sums = [sums[0] + f64::abs(element), sums[1] + element * element, sums[2] + element * y];
                }
            }
            out.iter_mut().zip(row).for_each(|(out, &element)| *out = T::of(-b * element.into()));
            (out[at], self.image[at]) = (T::of(a - b * diagonal), sums[2] + diagonal * self.probe[at]);
            (low, high) = (low.min(diagonal - sums[0]), high.max(diagonal + sums[0]));
            (square, distance) = (square + sums[1] + diagonal.powi(2), distance + sums[1] + (diagonal - 1.0).powi(2));
        }
        let dot = |other: &[f64]| self.probe.iter().zip(other).map(|(y, other)| y * other).sum::<f64>();
        let (length, quotient) = (dot(self.probe), dot(self.image));
        self.survey = Survey {
            low: low.max(1.0 - distance.sqrt()).max(0.0),
            high: if square.is_finite() { high.min(square.sqrt()).min(1.0 + distance.sqrt()) } else { f64::INFINITY },
            probe: quotient / length,
        };
        self.probe.iter_mut().zip(&*self.image).for_each(|(y, image)| *y = (top * *y - image) / length.sqrt());
        Ok(())
    }

    fn survey(&mut self) -> Result<Survey> {
        Ok(self.survey)
    }

    fn multiply(&mut self, to: Slot, left: Slot, right: Slot, step: Option<Step>) -> Result<()> {
        let (to, [left, right]) = self.open(to, [left, right]);
        if let Some(Step { a, .. }) = step {
            to.iter_mut().zip(left).for_each(|(to, &left)| *to = T::of(a) * left);
        }
        let (left, right) = (self.transposed(left), self.transposed(right));
        let (add, scale) = step.map_or((Accum::Replace, 1.0), |step| (Accum::Add, -step.b));
        let to = MatMut::from_column_major_slice_mut(to, left.nrows(), left.ncols());
        matmul(to, add, right, left, T::of(scale), self.all_threads());
        Ok(())
    }

    fn jitter(&mut self, x: Slot, amplitude: f64, seed: usize) -> Result<()> {
        let (x, []) = self.open(x, []);
        x.iter_mut().enumerate().for_each(|(at, x)| *x += T::of(amplitude * noise(at.wrapping_add(seed << 32))));
        Ok(())
    }

    fn copy(&mut self, to: Slot, from: Slot) -> Result<()> {
        let (to, [from]) = self.open(to, [from]);
        to.copy_from_slice(from);
        Ok(())
    }
}
