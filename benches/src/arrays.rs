//! Workloads on large arrays.

use latens::{DType, Device, Result, Tensor};

use crate::case::{Case, agrees, normal};

const COLUMNS: usize = 4096;
const SAMPLES: usize = 1000;

/// The matrix X of the array workloads.
fn matrix(device: &Device) -> Result<(Tensor, Vec<f64>)> {
    normal(&[if device.is_cuda() { 16384 } else { 2048 }, COLUMNS], DType::F32, 0, device)
}

pub fn gelu_chain(device: &Device) -> Result<Case> {
    let (x, host_x) = matrix(device)?;
    let ((w, host_w), (b, host_b)) =
        (normal(&[COLUMNS], DType::F32, 1, device)?, normal(&[COLUMNS], DType::F32, 2, device)?);
    let gelu = move || {
        let h = &x * &w + &b;
        Ok(0.5 * &h * (1.0 + (0.7978845608 * (&h + 0.044715 * &h * &h * &h)).tanh()?))
    };
    let expected = move |at: usize| {
        let h = host_x[at] * host_w[at % COLUMNS] + host_b[at % COLUMNS];
        0.5 * h * (1.0 + (0.7978845608 * (h + 0.044715 * h.powi(3))).tanh())
    };
    Ok(Case::new(gelu, move |result| agrees(result, SAMPLES, 1e-5, &expected)).calls(20, device))
}

pub fn matmul(dtype: DType, device: &Device) -> Result<Case> {
    let n = if device.is_cuda() { 4096 } else { 2048 };
    let (m, host) = normal(&[n, n], dtype, 0, device)?;
    let expected = move |at: usize| (0..n).map(|k| host[at / n * n + k] * host[k * n + at % n]).sum();
    let tolerance =
        [(DType::F64, 1e-11), (DType::F32, 1e-3)].iter().find(|row| row.0 == dtype).map_or(1e-2, |row| row.1);
    Ok(Case::new(move || m.matmul(&m), move |result| agrees(result, 100, tolerance, &expected)).calls(10, device))
}
