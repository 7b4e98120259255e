//! The polar decomposition, of matrices with condition number 10^4.

use latens::ndarray::{Array3, s};
use latens::{DType, Device, Result, Tensor};

use crate::case::{Case, Size, doubles, normal};

/// The columns of each result that are checked on the host.
const CHECKED: usize = 20;

/// Both factors. The last matrix is checked in f64, to the accuracy that the tests ask for.
pub fn polar(shape: [usize; 3], dtype: DType, device: &Device, size: Size) -> Result<Case> {
    let [batch, m, n] = [shape[0], size.of(shape[1]), size.of(shape[2])];
    let orthonormal = |rows, seed| normal(&[batch, rows, n], DType::F64, seed, device)?.0.qr().map(|qr| qr.q);
    let values = (Tensor::arange(0..n, DType::F64, device)? * (-1e4_f64.ln() / (n - 1) as f64)).exp()?;
    let a = (orthonormal(m, 0)? * values).matmul(&orthonormal(n, 1)?)?.cast(dtype)?;
    let host = move |x: &Tensor| -> Result<_> {
        let stack = Array3::from_shape_vec(x.dims::<3>()?, doubles(x)?).expect("it has that shape");
        Ok(stack.slice_move(s![batch - 1, .., ..]))
    };
    let (input, tolerance) = (a.clone(), if dtype == DType::F32 { 1e-5 } else { 2e-14 });
    let check = move |h: &[f64]| {
        let (Ok(a), Ok(u)) = (host(&input), input.polar().and_then(|polar| host(&polar.u))) else { return false };
        let h = Array3::from_shape_vec([batch, n, n], h.to_vec()).expect("H is square");
        let (a, mut gram) = (a.slice(s![.., ..CHECKED]), u.t().dot(&u.slice(s![.., ..CHECKED])));
        gram.diag_mut().mapv_inplace(|x| x - 1.0);
        let residual = (&a - u.dot(&h.slice(s![batch - 1, .., ..CHECKED]))).pow2().sum() / a.pow2().sum();
        residual.max(gram.pow2().sum() / CHECKED as f64).sqrt() <= tolerance && !residual.is_nan()
    };
    let factors = move || {
        let polar = a.polar()?;
        // U is held as the window closes, so it is written too.
        a.device().flush();
        Ok(polar.h)
    };
    Ok(Case::new(factors, check).over(m * n * n))
}
