//! Blocked Householder QR. `faer`'s own drops what is left of a column once that is 16 m ε of it.

use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::householder::make_householder_in_place;
use faer::linalg::matmul::dot::inner_prod;
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, ColRef, Conj, MatMut, MatRef, Par};

use crate::real::Real;

/// The reflections that are applied together.
const PANEL: usize = 32;
/// The rows whose terms are added up at a time. Equal terms all round the same way, so the error of a sum grows with
/// its length.
const SUMMED_ROWS: usize = 128;

pub fn scratch<T: Real>(m: usize, n: usize) -> StackReq {
    StackReq::new::<T>(PANEL.min(n) * (m + 2 * n))
}

/// The reduced Q of a matrix that is not wide, and R in the upper triangle of `r`.
pub fn qr<T: Real>(a: MatRef<T>, mut q: MatMut<T>, mut r: MatMut<T>, par: Par, stack: &mut MemStack) {
    let (m, n) = a.shape();
    let widest = PANEL.min(n);
    let (mut room, _) = stack.make_with(widest * (m + 2 * n), |_| T::of(0.0));
    let (factors, room) = room.split_at_mut(widest * n);
    let mut factors = MatMut::from_column_major_slice_mut(factors, widest, n);
    let panels = (0..n).step_by(PANEL).map(|start| (start, PANEL.min(n - start)));

    q.copy_from(a);
    for (start, width) in panels.clone() {
        let (mut panel, rest) = q.rb_mut().get_mut(start.., start..).split_at_col_mut(width);
        let mut factor = factors.rb_mut().submatrix_mut(0, start, width, width);
        triangularise(panel.rb_mut(), factor.rb_mut());
        let solve = |weights: MatMut<T>| solve_lower_triangular_in_place(factor.rb().transpose(), weights, par);
        Block::new(panel.rb(), room).reflect(rest, solve, par);
    }
    r.copy_from(q.rb().get(..n, ..));

    // From the last panel on, the reflections change only what lies below and to the right of their start.
    for (start, width) in panels.rev() {
        let block = Block::new(q.rb().submatrix(start, start, m - start, width), room);
        q.rb_mut().subcols_mut(start, width).fill(T::of(0.0));
        q.rb_mut().submatrix_mut(start, start, width, width).diagonal_mut().fill(T::of(1.0));
        let factor = factors.rb().submatrix(0, start, width, width);
        let solve = |weights: MatMut<T>| solve_upper_triangular_in_place(factor, weights, par);
        block.reflect(q.rb_mut().get_mut(start.., start..), solve, par);
    }
}

/// A panel's reflections V, and room for the weights of each column that they are applied to.
struct Block<'a, T> {
    reflections: MatMut<'a, T>,
    room: &'a mut [T],
}

impl<'a, T: Real> Block<'a, T> {
    fn new(panel: MatRef<T>, room: &'a mut [T]) -> Block<'a, T> {
        let (rows, width) = panel.shape();
        let (reflections, room) = room.split_at_mut(rows * width);
        let mut reflections = MatMut::from_column_major_slice_mut(reflections, rows, width);
        reflections.copy_from(panel);
        for at in 0..width {
            reflections.rb_mut().get_mut(..at, at).fill(T::of(0.0));
            reflections[(at, at)] = T::of(1.0);
        }
        Block { reflections, room }
    }

    /// Takes V `solve`(Vᵀ X) from X.
    fn reflect(self, x: MatMut<T>, solve: impl FnOnce(MatMut<T>), par: Par) {
        let (v, (rows, width)) = (self.reflections.rb(), self.reflections.shape());
        let mut weights = MatMut::from_column_major_slice_mut(&mut self.room[..width * x.ncols()], width, x.ncols());
        weights.fill(T::of(0.0));
        for start in (0..rows).step_by(SUMMED_ROWS) {
            let len = SUMMED_ROWS.min(rows - start);
            let (v, x) = (v.subrows(start, len), x.rb().subrows(start, len));
            matmul(weights.rb_mut(), Accum::Add, v.transpose(), x, T::of(1.0), par);
        }
        solve(weights.rb_mut());
        matmul(x, Accum::Add, v, weights.rb(), T::of(-1.0), par);
    }
}

/// Leaves a panel's reflections below its diagonal, and in `factor` the triangle that joins them into one block.
fn triangularise<T: Real>(mut panel: MatMut<T>, mut factor: MatMut<T>) {
    for at in 0..panel.ncols() {
        let (heads, tails) = panel.rb_mut().get_mut(at.., ..).split_at_row_mut(1);
        let mut heads = heads.row_mut(0);
        let (before, tails) = tails.split_at_col_mut(at);
        let (own, after) = tails.split_at_col_mut(1);
        let mut own = own.col_mut(0);
        let tau = make_householder_in_place(&mut heads[at], own.rb_mut()).tau;
        factor[(at, at)] = tau;
        for (earlier, tail) in before.rb().col_iter().enumerate() {
            factor[(earlier, at)] = heads[earlier] + dot(tail, own.rb());
        }
        for (later, tail) in after.col_iter_mut().enumerate() {
            let weight = (heads[at + 1 + later] + dot(tail.rb(), own.rb())) / tau;
            heads[at + 1 + later] -= weight;
            faer::zip!(tail, own.rb()).for_each(|faer::unzip!(tail, own)| *tail -= weight * *own);
        }
    }
}

fn dot<T: Real>(a: ColRef<T>, b: ColRef<T>) -> T {
    inner_prod(a.transpose(), Conj::No, b, Conj::No)
}
