//! Workloads on large arrays.

use latens::{DType, Device, Keep, Result, Tensor, s};

use crate::case::{Case, Size, agrees, normal};

const COLUMNS: usize = 4096;
const SAMPLES: usize = 1000;

/// The matrix X of the array workloads.
pub fn matrix(device: &Device, size: Size) -> Result<(Tensor, Vec<f64>)> {
    normal(&[if device.is_cuda() { 16384 } else { 2048 }, size.of(COLUMNS)], DType::F32, 0, device)
}

pub fn gelu_chain(device: &Device, size: Size) -> Result<Case> {
    let columns = size.of(COLUMNS);
    let (x, host_x) = matrix(device, size)?;
    let ((w, host_w), (b, host_b)) =
        (normal(&[columns], DType::F32, 1, device)?, normal(&[columns], DType::F32, 2, device)?);
    let gelu = move || {
        let h = &x * &w + &b;
        Ok(0.5 * &h * (1.0 + (0.7978845608 * (&h + 0.044715 * &h * &h * &h)).tanh()?))
    };
    let expected = move |at: usize| {
        let h = host_x[at] * host_w[at % columns] + host_b[at % columns];
        0.5 * h * (1.0 + (0.7978845608 * (h + 0.044715 * h.powi(3))).tanh())
    };
    Ok(Case::new(gelu, move |result| agrees(result, SAMPLES, 1e-5, &expected)).calls(20, device).over(columns))
}

pub fn softmax(device: &Device, size: Size) -> Result<Case> {
    let columns = size.of(COLUMNS);
    let (x, host) = matrix(device, size)?;
    let softmax = move || {
        let e = (&x - x.max(Keep(-1))?).exp()?;
        Ok(&e / e.sum(Keep(-1))?)
    };
    let ratio = move |at: usize, got: f64| {
        got * host[at / columns * columns..][..columns].iter().map(|x| (x - host[at]).exp()).sum::<f64>()
    };
    let check = move |result: &[f64]| {
        (0..result.len()).step_by(result.len() / 99).all(|at| (ratio(at, result[at]) - 1.0).abs() < 1e-5)
    };
    Ok(Case::new(softmax, check).calls(20, device).over(columns))
}

pub fn sum_all(device: &Device, size: Size) -> Result<Case> {
    let (x, host) = matrix(device, size)?;
    Ok(Case::new(move || x.sum(..), move |result| agrees(result, 1, 1e-4, |_| host.iter().sum()))
        .calls(20, device)
        .over(size.of(COLUMNS)))
}

pub fn sum_axis0(device: &Device, size: Size) -> Result<Case> {
    let columns = size.of(COLUMNS);
    let (x, host) = matrix(device, size)?;
    let expected = move |at: usize| host[at..].iter().step_by(columns).sum();
    Ok(Case::new(move || x.sum(0), move |result| agrees(result, 100, 1e-4, &expected)).calls(20, device).over(columns))
}

pub fn transpose_copy(device: &Device, size: Size) -> Result<Case> {
    let columns = size.of(COLUMNS);
    let (x, host) = matrix(device, size)?;
    let rows = host.len() / columns;
    let check = move |result: &[f64]| agrees(result, SAMPLES, 0.0, |at| host[at % rows * columns + at / rows]);
    Ok(Case::new(move || x.transpose(0, 1)?.contiguous(), check).calls(20, device).over(columns))
}

pub fn cumsum(device: &Device, size: Size) -> Result<Case> {
    let (x, mut host) = matrix(device, size)?;
    (1..host.len()).for_each(|at| host[at] += host[at - 1]);
    // The running sum wanders some thousands from zero, and its rounding errors stay when it comes back.
    let reach = host.iter().fold(0.0_f64, |reach, sum| reach.max(sum.abs()));
    let check = move |result: &[f64]| result.iter().zip(&host).all(|(got, want)| (got - want).abs() < 1e-3 * reach);
    Ok(Case::new(move || x.flatten()?.cumsum(0), check).calls(10, device).over(size.of(COLUMNS)))
}

pub fn sort(device: &Device, size: Size) -> Result<Case> {
    let (keys, host) = normal(&[size.of(1 << 24)], DType::F32, 0, device)?;
    let check = move |order: &[f64]| {
        order.len() == host.len() && order.iter().map(|&at| (host[at as usize], at)).is_sorted_by(|a, b| a < b)
    };
    Ok(Case::new(move || keys.argsort(0), check).calls(10, device).over(size.of(1 << 24)))
}

pub fn stencil(device: &Device, size: Size) -> Result<Case> {
    let n = size.of(if device.is_cuda() { 8192 } else { 2048 });
    let (u, host) = normal(&[n, n], DType::F32, 0, device)?;
    let step = move || {
        let sum = u.slice(s![..-2, 1..-1])?
            + u.slice(s![2.., 1..-1])?
            + u.slice(s![1..-1, ..-2])?
            + u.slice(s![1..-1, 2..])?;
        u.slice_set(s![1..-1, 1..-1], 0.25 * sum)
    };
    let expected = move |at: usize| match [at / n, at % n].iter().all(|index| (1..n - 1).contains(index)) {
        true => 0.25 * (host[at - n] + host[at + n] + host[at - 1] + host[at + 1]),
        false => host[at],
    };
    Ok(Case::new(step, move |result| agrees(result, 1 << 20, 1e-6, &expected)).calls(10, device).over(n * n))
}

pub fn matmul(dtype: DType, device: &Device, size: Size) -> Result<Case> {
    let n = size.of(if device.is_cuda() { 4096 } else { 2048 });
    let (m, host) = normal(&[n, n], dtype, 0, device)?;
    let expected = move |at: usize| (0..n).map(|k| host[at / n * n + k] * host[k * n + at % n]).sum();
    let tolerance =
        [(DType::F64, 1e-11), (DType::F32, 1e-3)].iter().find(|row| row.0 == dtype).map_or(1e-2, |row| row.1);
    Ok(Case::new(move || m.matmul(&m), move |result| agrees(result, 100, tolerance, &expected))
        .calls(10, device)
        .over(n * n * n))
}
