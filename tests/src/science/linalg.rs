//! `lu`, `cholesky_solve`, `pinv`, `expm`, and the factorisations that do not fail.

use latens::testing::pause;
use latens::{DType, Device, ErrorKind, Result, Tensor, grad, s};

use super::{answer, assert_close};
use crate::gradients::differences::check;
use crate::support::*;

/// Each has its tolerance, of a few hundred rounding errors.
const DTYPES: [(DType, f64); 2] = [(DType::F32, 3e-5), (DType::F64, 5e-14)];

#[test]
fn factors_inverses_and_solutions_agree_with_scipy() -> Result<()> {
    everywhere(|device| {
        for (dtype, tolerance) in DTYPES {
            let get = |name: &str| answer(name, device)?.cast(dtype);
            let lu = get("a")?.lu()?;
            for (got, name) in [(&lu.p, "p"), (&lu.l, "l"), (&lu.u, "u")] {
                assert_close(got, &get(name)?, tolerance)?;
            }
            let solutions = get("cholesky_solve")?;
            let lower = get("lower")? + get("a")?.triu(1)?;
            assert_close(&lower.cholesky_solve(&get("b")?)?, &solutions, tolerance)?;
            let side = get("b")?.slice(s![.., 1])?;
            assert_close(&lower.cholesky_solve(&side)?, &solutions.slice(s![..., 1])?, tolerance)?;
            assert_close(&get("deficient")?.pinv()?, &get("pinv")?, tolerance)?;
            let wide = get("deficient")?.matrix_transpose()?;
            assert_close(&wide.pinv()?, &get("pinv")?.matrix_transpose()?, tolerance)?;
        }
        Ok(())
    })
}

#[test]
fn the_exponential_of_each_matrix_agrees_with_mpmath_whatever_its_neighbours() -> Result<()> {
    everywhere(|device| {
        for (dtype, tolerance) in DTYPES {
            let got = answer("exponents", device)?.cast(dtype)?.expm()?;
            for (got, expected) in got.unstack(0)?.iter().zip(answer("expm", device)?.unstack(0)?) {
                assert_close(got, &expected, tolerance)?;
            }
        }
        Ok(())
    })
}

#[test]
fn results_are_right_at_the_ends_of_the_range() -> Result<()> {
    let device = device();
    let get = |name: &str| answer(name, &device);
    for scale in [2_f64.powi(1019), 2_f64.powi(-1015)] {
        let lu = (get("a")? * scale).lu()?;
        assert_close(&lu.l, &get("l")?, 1e-13)?;
        assert_close(&(lu.u / scale), &get("u")?, 1e-13)?;
        assert_close(&((get("deficient")? * scale).pinv()? * scale), &get("pinv")?, 1e-13)?;
    }
    assert_eq!(doubles(&Tensor::new([[-1e300, 0.0], [0.0, -800.0]], &device)?.expm()?)?[0], 0.0);
    assert_eq!(doubles(&Tensor::new([[0.0, 1e300], [0.0, 0.0]], &device)?.expm()?)?, [1.0, 1e300, 0.0, 1.0]);
    assert_eq!(doubles(&Tensor::zeros([1, 2], DType::F32, &device)?.pinv()?)?, [0.0, 0.0]);
    assert_eq!(doubles(&Tensor::new([[4.0, 0.0], [0.0, 1.0]], &device)?.pinv_with(0.3)?)?, [0.25, 0.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn a_matrix_without_such_a_result_is_a_deferred_failure() -> Result<()> {
    let device = device();
    let bad = Tensor::new([[[1.0, 0.0], [0.0, 1.0]], [[1.0, f64::NAN], [0.0, 1.0]]], &device)?;
    let paused = pause(&device);
    let results = [bad.lu()?.l, bad.pinv()?, bad.expm()?];
    drop(paused);
    for result in results {
        fails(result.wait(), ErrorKind::Linalg, &["matrix [1] of the batch has a NaN"]);
    }
    assert_eq!(doubles(&Tensor::new([[1, 2], [2, 4]], &device)?.lu()?.u)?, [2.0, 4.0, 0.0, 0.0]);
    Ok(())
}

/// Four positive definite matrices, of which the second is made singular and the fourth gets a NaN.
fn ensemble(n: usize, device: &Device) -> Result<[Tensor; 2]> {
    let m = noise(&[4, n, n], DType::F64, 0, device)?;
    let good = m.matmul(&m.matrix_transpose()?)? + Tensor::eye(n, DType::F64, device)?;
    let spoilt = good.slice_set(s![1, 1], 0)?.slice_set(s![1, .., 1], 0)?.slice_set(s![3, 1, 0], f64::NAN)?;
    Ok([good, spoilt])
}

#[test]
fn a_bad_matrix_leaves_the_results_and_the_gradients_of_the_others() -> Result<()> {
    everywhere(|device| {
        // One is tiny, and one is not.
        for n in [3, 11] {
            let [good, spoilt] = ensemble(n, device)?;
            let b = noise(&[n], DType::F64, 1, device)?;
            type Pair = (fn(&Tensor, &Tensor) -> Result<(Tensor, Tensor)>, fn(&Tensor, &Tensor) -> Result<Tensor>);
            let pairs: [Pair; 2] =
                [(|a, _| a.try_cholesky(), |a, _| a.cholesky()), (|a, b| a.try_solve(b), |a, b| a.solve(b))];
            for (attempt, plain) in pairs {
                let (result, is_ok) = attempt(&spoilt, &b)?;
                assert_eq!(is_ok.to_vec::<bool>()?, [true, false, true, false]);
                let [fine, failed] = [s![..;2], s![1..;2]];
                assert_eq!(bits(&result.slice(fine)?)?, bits(&plain(&good, &b)?.slice(fine)?)?);
                assert!(result.slice(failed)?.isnan()?.all(..)?.item::<bool>()?);

                let got = grad(&[spoilt.clone(), b.clone()], |x| attempt(&x[0], &x[1])?.0.nansum(..))?;
                let expected = grad(&[good.clone(), b.clone()], |x| plain(&x[0], &x[1])?.slice(fine)?.sum(..))?;
                got.iter().zip(&expected).try_for_each(|(got, expected)| assert_close(got, expected, 1e-14))?;
            }
        }
        device.sync()
    })
}

#[test]
fn gradients_agree_with_differences() -> Result<()> {
    fn positive(m: &Tensor) -> Result<Tensor> {
        Ok(m.matmul(&m.matrix_transpose()?)? + Tensor::eye(m.shape()?[0], DType::F64, m.device())?)
    }
    check(&[
        ("lu", &[&[2, 3, 3]], |x| x[0].lu().map(|lu| lu.l + 2 * lu.u)),
        ("cholesky_solve", &[&[3, 3], &[3]], |x| positive(&x[0])?.cholesky_solve(&x[1])),
        ("cholesky_solve", &[&[9, 9], &[2, 9, 2]], |x| positive(&x[0])?.cholesky_solve(&x[1])),
        ("pinv of a tall matrix", &[&[4, 2]], |x| x[0].pinv()),
        ("pinv at a constant rank", &[&[3, 1], &[1, 4]], |x| x[0].matmul(&x[1])?.pinv_with(1e-9)),
        ("expm", &[&[2, 3, 3]], |x| (&x[0] * Tensor::new([[[0.5]], [[3.0]]], x[0].device())?).expm()),
        ("try_cholesky", &[&[3, 3]], |x| Ok(positive(&x[0])?.try_cholesky()?.0)),
        ("try_solve", &[&[3, 3], &[2, 3, 2]], |x| Ok(positive(&x[0])?.try_solve(&x[1])?.0)),
    ])
}
