//! Gradients of factorisations at repeated values, against those of the same functions without a factorisation.

use latens::{DType, Result, Tensor, grad, s};

use crate::support::*;

type Function = fn(&Tensor) -> Result<Tensor>;

#[test]
fn smooth_functions_have_their_gradients_at_repeated_values() -> Result<()> {
    let device = device();
    let q = noise(&[4, 4], DType::F64, 0, &device)?.qr()?.q;
    let pairs: [(Function, Function); 4] = [
        (|a| (a + a.matrix_transpose()?).eigh()?.eigenvalues.square(), |a| (a + a.matrix_transpose()?).square()),
        (|a| a.svd()?.s.log(), |a| Ok(a.slogdet()?.logabsdet)),
        (|a| a.svd().and_then(|svd| svd.u.matmul(&svd.vh)?.slice(s![0, 1])), |a| a.polar()?.u.slice(s![0, 1])),
        // The projector on the first three eigenvectors is what the last one leaves.
        (
            |a| a.eigh()?.eigenvectors.slice(s![0, ..3])?.square(),
            |a| Ok(1.0 - a.eigh()?.eigenvectors.slice(s![0, 3])?.square()?),
        ),
    ];
    let repeated = (&q * Tensor::new([2.0, 2.0, 2.0, 5.0], &device)?).matmul(&q.matrix_transpose()?)?;
    for (at, (through, without)) in pairs.into_iter().enumerate() {
        let [got, expected] = [through, without].map(|function| grad(&repeated, |a| function(a)?.sum(..)));
        assert!(got?.allclose(expected?, 0.0, 1e-12)?, "function {at}");
    }
    for (through, _) in &pairs[..2] {
        let curvature = |a: &Tensor| latens::hessian(a, |a| through(a)?.sum(..))?.isnan()?.any(..)?.item::<bool>();
        let scalar = Tensor::eye(4, DType::F64, &device)?;
        assert!(curvature(&repeated)? && curvature(&scalar)? && !curvature(&(&repeated + 0.1 * q.square()?))?);
    }
    let of_zeros = grad(&q.zeros_like()?, |a| a.svd().and_then(|svd| (svd.u * svd.s).matmul(&svd.vh)?.sum(..)))?;
    assert!(of_zeros.isfinite()?.all(..)?.item::<bool>()?);
    Ok(())
}

#[test]
fn the_last_column_of_a_square_qr_may_depend_on_the_others() -> Result<()> {
    // The square of Q's first element is a² / (a² + c²), for a first column [a, c].
    for rows in [[[2.0, 2.0], [2.0, 2.0]], [[2.0, 0.0], [2.0, 0.0]]] {
        let a = Tensor::new(rows, &device())?;
        let expected = Tensor::new([[0.25, 0.0], [-0.25, 0.0]], a.device())?;
        for at in [0, 1] {
            let got = grad(&a, |a| a.qr()?.q.slice(s![at, at])?.square())?;
            assert!(got.allclose(&expected, 0.0, 1e-14)?, "{got}");
        }
    }
    Ok(())
}

#[test]
fn a_line_fit_keeps_its_rank_in_the_backward_pass() -> Result<()> {
    let x = Tensor::arange(0..3000, DType::F32, &device())?;
    let y = 500 + 2 * &x;
    let slope = |x: &Tensor| Tensor::stack([&x.ones_like()?, x], 1)?.lstsq(&y)?.solution.slice(s![1]);
    // Moving a point along x is moving it twice as far down.
    let centred = x.cast(DType::F64)? - 1499.5;
    let expected = -2 * &centred / centred.square()?.sum(..)?;
    assert!(grad(&x, slope)?.allclose(expected, 1e-3, 1e-9)?);
    Ok(())
}
