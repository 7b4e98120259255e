//! The backward errors that docs/linalg.md states, on every kind of matrix, on both sides of each switch of algorithm.

use latens::linalg::Triangle;
use latens::{DType, Result, Tensor};

use super::kinds::kinds_and_scales;
use super::*;
use crate::support::*;

/// The bound for a method that does not iterate, in units of ε.
const DIRECT: f64 = 50.0;

/// That for one that does.
fn iterated(cases: &Cases) -> f64 {
    DIRECT + 1.5 * cases.host[0].nrows().min(cases.host[0].ncols()) as f64
}

/// Matrices on a device, as it has rounded them, with their names.
struct Cases {
    tensor: Tensor,
    host: Vec<Matrix>,
    names: Vec<&'static str>,
}

impl Cases {
    fn new(named: Vec<(&'static str, Matrix)>, dtype: DType, device: &Device) -> Result<Cases> {
        let (names, host): (Vec<_>, Vec<_>) = named.into_iter().unzip();
        let tensor = upload_stack(&host, dtype, device)?;
        Ok(Cases { host: matrices(&tensor)?, tensor, names })
    }

    /// `errors` is given each matrix with its part of each of the `results`.
    #[track_caller]
    fn check<const N: usize>(
        &self,
        method: &str,
        bound: f64,
        results: [Tensor; N],
        errors: impl Fn(&Matrix, [&Matrix; N]) -> Vec<f64>,
    ) -> Result<()> {
        let results = results.map(|stack| matrices(&stack).unwrap());
        let dtype = self.tensor.dtype();
        for (at, (a, name)) in self.host.iter().zip(&self.names).enumerate() {
            let errors = errors(a, results.each_ref().map(|stack| &stack[at]));
            let errors: Vec<_> = errors.iter().map(|error| error / epsilon(dtype)).collect();
            let report = format!("{method} of {name} in {:?} {dtype}: {errors:.1?}", self.tensor.shape()?);
            println!("{report}");
            assert!(errors.iter().all(|error| *error <= bound), "{report}");
        }
        Ok(())
    }
}

/// Runs `test` on every kind of matrix of each shape, in stacks of at most `batch`. A GPU's choices depend on that.
fn sweep(
    shapes: &[[usize; 2]],
    batch: usize,
    prepare: impl Fn(Matrix) -> Matrix,
    test: impl Fn(&Cases) -> Result<()>,
) -> Result<()> {
    let device = device();
    for (&shape, dtype) in shapes.iter().flat_map(|shape| DTYPES.map(|dtype| (shape, dtype))) {
        for kinds in kinds_and_scales(shape, dtype).chunks(batch) {
            let named = kinds.iter().map(|(name, make)| (*name, prepare(make()))).collect();
            test(&Cases::new(named, dtype, &device)?)?;
        }
    }
    Ok(())
}

fn check_qr(cases: &Cases) -> Result<()> {
    let qr = cases.tensor.qr()?;
    cases.check("qr", DIRECT, [qr.q, qr.r], |a, [q, r]| {
        assert!(r.indexed_iter().all(|((i, j), x)| i <= j || *x == 0.0));
        vec![distance(a, &q.dot(r)), departure(q)]
    })
}

fn check_svd(cases: &Cases) -> Result<()> {
    let svd = cases.tensor.svd()?;
    cases.check("svd", iterated(cases), [svd.u, svd.s.expand_dims(1)?, svd.vh], |a, [u, s, vh]| {
        assert!(s.iter().chain(&[0.0]).is_sorted_by(|a, b| a >= b), "{s}");
        vec![distance(a, &(u * s).dot(vh)), departure(u), departure(vh)]
    })
}

fn check_eigh(cases: &Cases) -> Result<()> {
    let eigh = cases.tensor.eigh()?;
    cases.check("eigh", iterated(cases), [eigh.eigenvalues.expand_dims(1)?, eigh.eigenvectors], |a, [w, v]| {
        assert!(w.iter().is_sorted(), "{w}");
        vec![distance(a, &(v * w).dot(&v.t())), departure(v)]
    })
}

fn symmetric(a: Matrix) -> Matrix {
    (&a + &a.t()) / 2.0
}

/// A Aᵀ at the scale of A, which keeps its rank and the clusters in its spectrum.
fn gram(a: Matrix) -> Matrix {
    let unit = &a / peak(&a);
    symmetric(unit.dot(&unit.t()) / a.nrows() as f64) * peak(&a)
}

const ALL: usize = usize::MAX;
const LARGE: [[usize; 2]; 3] = [[257, 257], [1024, 1024], [9000, 100]];

#[test]
fn qr_is_backward_stable_in_stacks() -> Result<()> {
    let shapes = [[1, 1], [4, 3], [5, 5], [3, 9], [32, 32], [65, 33], [131, 32], [1027, 3], [4099, 3]];
    sweep(&shapes, ALL, |a| a, check_qr)
}

#[test]
fn svd_is_backward_stable_in_stacks() -> Result<()> {
    let shapes = [[1, 1], [3, 3], [4, 2], [5, 5], [3, 9], [32, 16], [33, 16], [32, 32], [4099, 3]];
    sweep(&shapes, ALL, |a| a, check_svd)
}

#[test]
fn eigh_is_backward_stable_in_stacks() -> Result<()> {
    let shapes = [[1, 1], [3, 3], [4, 4], [5, 5], [32, 32]];
    sweep(&shapes, ALL, symmetric, check_eigh).and_then(|()| sweep(&shapes, ALL, gram, check_eigh))
}

#[test]
fn long_larger_matrices_are_factorised_as_stably_alone_and_in_stacks() -> Result<()> {
    sweep(&[[64, 64], [65, 65]], 1, |a| a, check_qr)?;
    sweep(&[[64, 64], [65, 65], [140, 66]], 4, |a| a, check_svd)?;
    sweep(&[[64, 64], [65, 65]], 4, symmetric, check_eigh)?;
    sweep(&[[100, 100]], 10, |a| a, |cases| check_qr(cases).and_then(|()| check_svd(cases)))?;
    sweep(&[[100, 100]], 10, gram, check_eigh)?;
    sweep(&[[130, 130]], ALL, |a| a, |cases| check_qr(cases).and_then(|()| check_svd(cases)))?;
    sweep(&[[130, 130]], ALL, symmetric, check_eigh)
}

/// Sums of a thousand equal terms, whose rounding errors all have one sign.
#[test]
fn long_qr_of_a_large_constant_matrix_is_backward_stable() -> Result<()> {
    for (name, constant) in [("ones", Matrix::ones([1024, 1024])), ("tenths", Matrix::from_elem([4000, 100], 0.1))] {
        check_qr(&Cases::new(vec![(name, constant)], DType::F64, &device())?)?;
    }
    Ok(())
}

#[test]
#[ignore = "takes minutes on a CPU"]
fn long_qr_is_as_stable_on_large_matrices_of_every_kind() -> Result<()> {
    sweep(&LARGE, 1, |a| a, check_qr)
}

#[test]
#[ignore = "takes minutes on a CPU"]
fn long_svd_is_as_stable_on_large_matrices_of_every_kind() -> Result<()> {
    sweep(&LARGE, 1, |a| a, check_svd)
}

#[test]
#[ignore = "takes minutes on a CPU"]
fn long_eigh_is_as_stable_on_large_matrices_of_every_kind() -> Result<()> {
    sweep(&[[1024, 1024]], 1, symmetric, check_eigh)
}

#[test]
fn long_stacks_that_defeat_the_batched_routines_of_the_libraries_are_factorised() -> Result<()> {
    for device in &LEVELS.map(at_level) {
        let grades = Array1::from_shape_fn(32, |at| (-2.0 * at as f64).exp());
        let count = if device.async_level() == latens::AsyncLevel::Deferred { 2000 } else { 20 };
        let graded =
            matrices(&noise(&[count, 32, 32], DType::F32, 0, device)?)?.into_iter().map(|a| ("graded", a * &grades));
        check_svd(&Cases::new(graded.collect(), DType::F32, device)?)?;
        check_qr(&Cases::new(vec![("ones", Matrix::ones([100, 100])); 8], DType::F64, device)?)?;
    }
    Ok(())
}

/// The matrices are graded along their rows and columns, and have condition numbers of up to 1 / √ε besides.
#[test]
fn the_solvers_are_backward_stable() -> Result<()> {
    let device = device();
    for (n, dtype) in [3, 5, 12, 32, 40, 200, 257].into_iter().flat_map(|n| DTYPES.map(|dtype| (n, dtype))) {
        let range: f64 = if dtype == DType::F32 { 1e-15 } else { 1e-140 };
        let grades = Array1::from_shape_fn(n, |at| range.powf((at * 7 % n) as f64 / n as f64));
        let down = grades.clone().insert_axis(Axis(1));
        let plain = with_spectrum([n, n], |at| epsilon(dtype).powf(at / 2.0));
        let graded = vec![("plain", plain.clone()), ("rows", &plain * &down), ("columns", &plain * &grades)];
        let b = noise(&[n, 2], dtype, 0, &device)?;
        let sides = &matrices(&b)?[0];
        let miss = |a: &Matrix, x: &Matrix| norm(&((a.dot(x) - sides) / peak(x))) / (norm(a) * norm(&(x / peak(x))));
        let cases = Cases::new(graded, dtype, &device)?;
        cases.check("solve", DIRECT, [cases.tensor.solve(&b)?], |a, [x]| vec![miss(a, x)])?;

        let positive = gram(with_spectrum([n, n], |at| epsilon(dtype).powf(at / 4.0)));
        let cases =
            Cases::new(vec![("plain", positive.clone()), ("graded", positive * &down * &grades)], dtype, &device)?;
        let l = cases.tensor.cholesky()?;
        let x = l.solve_triangular(&b, Triangle::Lower)?;
        cases.check("cholesky", DIRECT, [l, x], |a, [l, x]| vec![distance(a, &l.dot(&l.t())), miss(l, x)])?;
        cases.check("cholesky_solve", DIRECT, [cases.tensor.cholesky()?.cholesky_solve(&b)?], |a, [x]| {
            vec![miss(a, x)]
        })?;
    }
    Ok(())
}

/// On both sides of each size at which a GPU changes its kernel.
#[test]
fn stacks_are_solved_stably_for_few_and_for_many_sides() -> Result<()> {
    let device = device();
    let sizes = [[9, 1], [16, 16], [17, 17], [32, 300], [33, 2], [33, 17], [100, 3], [256, 1]];
    for ([n, sides], dtype) in sizes.into_iter().zip(DTYPES.into_iter().cycle()) {
        let random = matrices(&noise(&[11, n, n], DType::F64, 1, &device)?)?;
        let b = noise(&[11, n, sides], dtype, 2, &device)?;
        let miss = |a: &Matrix, x: &Matrix, b: &Matrix| norm(&(a.dot(x) - b)) / (norm(a) * norm(x));
        let cases = Cases::new(random.iter().map(|a| ("random", a.clone())).collect(), dtype, &device)?;
        cases.check("solve", DIRECT, [cases.tensor.solve(&b)?, b.clone()], |a, [x, b]| vec![miss(a, x, b)])?;

        let positive = random.into_iter().map(|a| ("positive", gram(a) + Matrix::eye(n)));
        let cases = Cases::new(positive.collect(), dtype, &device)?;
        let l = cases.tensor.cholesky()?;
        cases.check("cholesky", DIRECT, [l.cholesky_solve(&b)?, l, b], |a, [x, l, b]| {
            vec![distance(a, &l.dot(&l.t())), miss(a, x, b)]
        })?;
    }
    Ok(())
}

#[test]
fn the_determinant_of_a_shuffled_triangle_has_the_sign_of_the_shuffle() -> Result<()> {
    let device = device();
    for n in [9, 16, 17, 32, 33] {
        let upper = Matrix::from_shape_fn([n, n], |(i, j)| [0.0, 2.0, 0.25][usize::from(i <= j) + usize::from(i < j)]);
        let mut rng = fastrand::Rng::with_seed(n as u64);
        let mut stack = vec![upper];
        for _ in 0..6 {
            let mut order = Vec::from_iter(0..n);
            let first = rng.usize(..n);
            order.swap(first, (first + rng.usize(1..n)) % n);
            stack.push(stack[stack.len() - 1].select(Axis(0), &order));
        }
        let determinants = doubles(&upload_stack(&stack, DType::F64, &device)?.det()?)?;
        for (swaps, got) in (0..).zip(determinants) {
            let expected = (-1_f64).powi(swaps) * 2_f64.powi(n as i32);
            assert!((got / expected - 1.0).abs() < 1e-13, "{n}: {got} is not {expected}");
        }
    }
    Ok(())
}
