//! Everyday loops that nothing has been tuned for. Each is checked against the same loop in `ndarray`.

use latens::ndarray::{Array1, Array2, Axis};
use latens::{DType, Device, Keep, Result, Tensor};

use crate::case::{Case, Size, agrees, normal};

const ITERATIONS: usize = 200;

fn matrix(shape: [usize; 2], seed: u64, device: &Device) -> Result<(Tensor, Array2<f64>)> {
    let (tensor, host) = normal(&shape, DType::F32, seed, device)?;
    Ok((tensor, Array2::from_shape_vec(shape, host).expect("it has that shape")))
}

/// The largest eigenvalue's vector, with the change read at each step.
pub fn power_iteration(device: &Device, size: Size) -> Result<Case> {
    let n = size.of(1024);
    let (m, host) = matrix([n, n], 0, device)?;
    let (a, host) = (m.abs()?, host.abs());
    let solve = move || {
        let mut v = Tensor::ones([n], DType::F32, a.device())?;
        for _ in 0..ITERATIONS {
            let next = a.matmul(&v)?;
            let next = &next / next.norm(..)?;
            (&next - v).abs()?.max(..)?.item::<f32>()?;
            v = next;
        }
        Ok(v)
    };
    let step = |v: Array1<f64>| &v / v.dot(&v).sqrt();
    let expected = (0..ITERATIONS).fold(Array1::ones(n), |v, _| step(host.dot(&v)));
    Ok(Case::new(solve, move |v| agrees(v, n, 1e-6, |at| expected[at])).micros("us/iter", ITERATIONS).over(n * n))
}

/// Lloyd's algorithm on well-separated clusters, with the shift read at each step.
pub fn k_means(device: &Device, size: Size) -> Result<Case> {
    const CLUSTERS: usize = 16;
    const DIMENSIONS: usize = 8;
    let n = size.of(16_384);
    let ((noise, host), (centres, host_centres)) =
        (matrix([n, DIMENSIONS], 0, device)?, matrix([CLUSTERS, DIMENSIONS], 1, device)?);
    let points = noise + centres.take(&(Tensor::arange(0..n, DType::I64, device)? % CLUSTERS), 0)? * 20;
    let solve = move || {
        let mut means = points.slice(latens::s![..CLUSTERS])?;
        for _ in 0..ITERATIONS {
            let distances = (points.expand_dims(1)? - &means).square()?.sum(2)?;
            let members = distances.argmin(1)?.one_hot(CLUSTERS, DType::F32)?.transpose(0, 1)?;
            let next = members.matmul(&points)? / members.sum(Keep(1))?.maximum(1)?;
            (&next - means).abs()?.max(..)?.item::<f32>()?;
            means = next;
        }
        Ok(means)
    };
    let expected = move |at: usize| {
        let own = host.column(at % DIMENSIONS).slice_move(latens::ndarray::s![at / DIMENSIONS..;CLUSTERS]);
        20.0 * host_centres[[at / DIMENSIONS, at % DIMENSIONS]] + own.sum() / own.len() as f64
    };
    Ok(Case::new(solve, move |means| agrees(means, 128, 1e-4, &expected)).micros("us/iter", ITERATIONS).over(n))
}

/// Gradient descent, with the loss read at each step.
pub fn logistic_regression(device: &Device, size: Size) -> Result<Case> {
    const FEATURES: usize = 128;
    let n = size.of(8192);
    let ((x, host), (truth, host_truth)) = (matrix([n, FEATURES], 0, device)?, matrix([FEATURES, 1], 1, device)?);
    let labels = x.matmul(&truth.squeeze(1)?)?.gt(0)?.cast(DType::F32)?;
    let solve = move || {
        let mut w = Tensor::zeros([FEATURES], DType::F32, x.device())?;
        for _ in 0..ITERATIONS {
            let z = x.matmul(&w)?;
            let loss = (z.logaddexp(0)? - &labels * &z).mean(..)?;
            w = &w - 0.5 * ((z.sigmoid()? - &labels).matmul(&x)? / n + 0.01 * &w);
            loss.item::<f32>()?;
        }
        Ok(w)
    };
    let labels = host.dot(&host_truth.index_axis(Axis(1), 0)).mapv(|z| f64::from(z > 0.0));
    let expected = (0..ITERATIONS).fold(Array1::zeros(FEATURES), |w: Array1<f64>, _| {
        let errors = host.dot(&w).mapv(|z| 1.0 / (1.0 + (-z).exp())) - &labels;
        &w - 0.5 * (errors.dot(&host) / n as f64 + 0.01 * &w)
    });
    Ok(Case::new(solve, move |w| agrees(w, FEATURES, 1e-3, |at| expected[at])).micros("us/iter", ITERATIONS).over(n))
}
