//! One matrix's factorisation, through `faer`.

use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::cholesky::llt::factor as llt;
use faer::linalg::lu::partial_pivoting::factor as lu;
use faer::linalg::matmul::dot::inner_prod;
use faer::linalg::{householder, triangular_solve};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{ColRef, Conj, MatMut, MatRef, Par, Spec};
use latens_ir::factor::{Factor, Factoring};

use super::{Real, polar, spectral};

/// The reflections that QR applies together.
const PANEL: usize = 32;

pub(super) fn scratch<T: Real>(task: &Factoring, par: Par) -> StackReq {
    let (m, n) = (task.rows, task.columns);
    match task.factor {
        Factor::Cholesky => llt::cholesky_in_place_scratch::<T>(n, par, Spec::default()),
        Factor::Lu => {
            StackReq::new::<usize>(2 * n).and(lu::lu_in_place_scratch::<usize, T>(n, n, par, Spec::default()))
        }
        Factor::Qr => StackReq::new::<T>(PANEL * n)
            .and(householder::apply_block_householder_sequence_on_the_left_in_place_scratch::<T>(m, PANEL, n)),
        Factor::Svd | Factor::Eigh => spectral::scratch::<T>(task, par),
        Factor::Substitute { .. } => StackReq::EMPTY,
        Factor::Polar { .. } => polar::scratch::<T>(task, par),
    }
}

/// Fills the sections of one matrix, and returns its status. `inputs` are the first and last operands.
pub(super) fn factorise<T: Real>(
    task: &Factoring,
    [first, a]: [MatRef<T>; 2],
    outputs: &mut [MatMut<T>],
    par: Par,
    stack: &mut MemStack,
) -> usize {
    if !task.factor.iterates() {
        outputs[0].copy_from(a);
    }
    match (task.factor, outputs) {
        (Factor::Cholesky, [l]) => {
            match llt::cholesky_in_place(l.rb_mut(), Default::default(), par, stack, Spec::default()) {
                Ok(_) => 0,
                Err(llt::LltError::NonPositivePivot { index }) => index + 1,
            }
        }
        (Factor::Lu, [both, order, sign]) => {
            let (mut rows, stack) = stack.make_with(2 * a.nrows(), |_| 0_usize);
            let (rows, places) = rows.split_at_mut(a.nrows());
            let swaps = lu::lu_in_place(both.rb_mut(), rows, places, par, stack, Spec::default()).0.transposition_count;
            rows.iter().enumerate().for_each(|(at, &row)| order[(at, 0)] = T::of(row as f64));
            sign[(0, 0)] = T::of(if swaps % 2 == 0 { 1.0 } else { -1.0 });
            0
        }
        (Factor::Qr, [r, q]) => {
            qr(r.rb_mut(), q.rb_mut(), par, stack);
            0
        }
        (Factor::Svd, [u, values, vt]) => (!spectral::svd(a, [u, values, vt], par, stack)).into(),
        (Factor::Eigh, [vectors, values]) => (!spectral::eigh(a, [vectors, values], par, stack)).into(),
        (Factor::Substitute { upper, unit }, [x]) => {
            match (upper, unit) {
                (false, false) => triangular_solve::solve_lower_triangular_in_place(first, x.rb_mut(), par),
                (false, true) => triangular_solve::solve_unit_lower_triangular_in_place(first, x.rb_mut(), par),
                (true, false) => triangular_solve::solve_upper_triangular_in_place(first, x.rb_mut(), par),
                (true, true) => triangular_solve::solve_unit_upper_triangular_in_place(first, x.rb_mut(), par),
            }
            0
        }
        (Factor::Polar { .. }, [u]) => (!polar::iterate(task, a, u.rb_mut(), par, stack)).into(),
        _ => unreachable!("each factorisation has its own sections"),
    }
}

fn dot<T: Real>(a: ColRef<T>, b: ColRef<T>) -> T {
    inner_prod(a.transpose(), Conj::No, b, Conj::No)
}

/// Blocked Householder QR in place, with the reduced Q in `q`. `faer`'s own drops what is left of a
/// column once that is 16 m ε of it.
fn qr<T: Real>(mut a: MatMut<T>, mut q: MatMut<T>, par: Par, stack: &mut MemStack) {
    let (size, height) = (q.ncols(), PANEL.min(q.ncols()));
    let (mut factors, stack) = stack.make_with(height * size, |_| T::of(0.0));
    let mut factors = MatMut::from_column_major_slice_mut(&mut factors, height, size);
    for start in (0..size).step_by(PANEL) {
        let width = PANEL.min(size - start);
        let (mut panel, rest) = a.rb_mut().get_mut(start.., start..).split_at_col_mut(width);
        let mut factor = factors.rb_mut().get_mut(..width, start..start + width);
        for at in 0..width {
            let (heads, tails) = panel.rb_mut().get_mut(at.., ..).split_at_row_mut(1);
            let mut heads = heads.row_mut(0);
            let (before, tails) = tails.split_at_col_mut(at);
            let (own, after) = tails.split_at_col_mut(1);
            let mut own = own.col_mut(0);
            let tau = householder::make_householder_in_place(&mut heads[at], own.rb_mut()).tau;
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
        let (panel, factor) = (panel.rb(), factor.rb());
        householder::apply_block_householder_transpose_on_the_left_in_place_with_conj(
            panel,
            factor,
            Conj::No,
            rest,
            par,
            stack,
        );
    }
    q.fill(T::of(0.0));
    q.rb_mut().diagonal_mut().fill(T::of(1.0));
    let basis = a.rb().get(.., ..size);
    householder::apply_block_householder_sequence_on_the_left_in_place_with_conj(
        basis,
        factors.rb(),
        Conj::No,
        q,
        par,
        stack,
    );
}
