//! Programs that fit a statistical model to data.

use std::f64::consts::PI;

use latens::DType::{F32, F64};
use latens::nn::{self, ConvOptions, PoolOptions};
use latens::{Device, Result, Tensor, jacobian, s, value_and_grad, vmap};
use latens_benches::pick;

use crate::Run;
use crate::inputs::noise;

/// Microscopy: Richardson-Lucy deconvolution, then spot detection.
pub fn lucy(device: &Device) -> Result<Run> {
    let side = pick(1536, 192);
    let steps = 10;
    let offset = Tensor::arange(0..7, F64, device)? - 3.0;
    let squared_distance = offset.expand_dims(1)?.square()? + 0.5 * (&offset - 0.5).square()?;
    let psf = (-squared_distance / 4.0).exp()?.reshape([1, 1, 7, 7])?.cast(F32)?;
    let image = (0.1 + 10.0 * noise(&[2, 1, side, side], 3, device)?.pow(40)?).cast(F32)?;
    Ok(Box::new(move || {
        let psf = &psf / psf.sum(..)?;
        let flipped = psf.flip([2, 3])?;
        let blur = |x: &Tensor, kernel: &Tensor| nn::conv(x, kernel, &ConvOptions::default().padding(3));
        let mut estimate = image.full_like(0.5)?;
        for _ in 0..steps {
            estimate = &estimate * blur(&(&image / (blur(&estimate, &psf)? + 1e-6)), &flipped)?;
        }
        let local_max = nn::max_pool(&estimate, [5, 5], &PoolOptions::default().stride(1).padding(2))?;
        let peaks = estimate.eq(local_max)? & estimate.gt(1)?;
        let (brightest, _) = peaks.select(&estimate, 0)?.reshape([2, -1])?.top_k(50, -1)?;
        Ok(vec![estimate.mean(..)?, brightest])
    }))
}

/// Biostatistics: Cox regression by gradient descent, and the baseline hazard.
pub fn cox(device: &Device) -> Result<Run> {
    let patients = pick(1_000_000, 30_000);
    let covariates = pick(32, 16);
    let steps = 40;
    let x = 2.0 * noise(&[patients, covariates], 7, device)? - 1.0;
    let wait = -(1.0 - noise(&[patients], 8, device)?).log()?;
    let time = wait * (0.5 * x.slice(s![.., 1])? - x.slice(s![.., 0])?).exp()?;
    let event = noise(&[patients], 9, device)?.lt(0.7)?;
    let device = device.clone();
    Ok(Box::new(move || {
        let order = time.argsort_descending(0)?;
        let x = x.take(&order, 0)?;
        let event = event.take(&order, 0)?;
        let mut beta = Tensor::zeros([covariates], F64, &device)?;
        let mut losses = vec![];
        for _ in 0..steps {
            let (loss, slope) = value_and_grad(&beta, |beta| {
                let eta = x.matmul(beta)?;
                let log_likelihood = event.select(&eta - eta.exp()?.cumsum(0)?.log()?, 0.0)?.mean(..)?;
                Ok(-log_likelihood + 0.005 * beta.square()?.sum(..)?)
            })?;
            beta -= slope;
            losses.push(loss);
        }
        let hazard = (&event / x.matmul(&beta)?.exp()?.cumsum(0)?).flip(0)?.cumsum(0)?;
        Ok(vec![beta, Tensor::stack(&losses, 0)?, hazard.mean(..)?])
    }))
}

/// Climate: anomalies, detrending, empirical orthogonal functions and extremes.
pub fn eof(device: &Device) -> Result<Run> {
    let years = pick(40, 12);
    let places = pick(4000, 600);
    let modes = 8;
    let months = 12 * years;
    let month = Tensor::arange(0..months, F64, device)?.expand_dims(1)?;
    let place = Tensor::arange(0..places, F64, device)?;
    let seasons = 5.0 * (&month * PI / 6.0 + &place * 0.01).sin()?;
    let oscillation = (&month * 0.13).sin()? * (&place * 0.02).cos()?;
    let data = seasons + 0.004 * &month + oscillation + noise(&[months, places], 14, device)?;
    let device = device.clone();
    Ok(Box::new(move || {
        let by_year = data.reshape([years, 12, places])?;
        let mut anomaly = (&by_year - by_year.mean(0)?).reshape([months, places])?;
        let constant = Tensor::ones([months], F64, &device)?;
        let trend = Tensor::linspace(-1.0, 1.0, months, F64, &device)?;
        let design = Tensor::stack([constant, trend], 1)?;
        anomaly -= design.matmul(&design.lstsq(&anomaly)?.solution)?;
        anomaly /= anomaly.std(0)?;
        let svd = anomaly.svd()?;
        let leading = svd.s.slice(s![..modes])?;
        let rest = &anomaly - (svd.u.slice(s![.., ..modes])? * &leading).matmul(&svd.vh.slice(s![..modes])?)?;
        let threshold = rest.quantile(0.9, 0)?;
        let hot = rest.gt(&threshold)?;
        let explained = leading.square()? / svd.s.square()?.sum(..)?;
        let hot_pairs = (hot.slice(s![1..])? & hot.slice(s![..-1])?).sum(0)?;
        Ok(vec![explained, threshold, hot_pairs])
    }))
}

/// Pharmacology: a Levenberg-Marquardt fit of an oral dose for each patient.
pub fn pkfit(device: &Device) -> Result<Run> {
    let patients = pick(128_000, 2000);
    let samples = 16;
    let steps = 15;
    let times = 0.25 + 0.1 * Tensor::arange(0..samples, F64, device)?.square()?;
    let start = Tensor::new([0.4, -1.8, 0.0], device)?;
    let truth = &start + noise(&[patients, 3], 15, device)? - 0.5;
    let exact = vmap(&truth, |params| concentration(params, &times))?;
    let data = exact * (0.9 + 0.2 * noise(&[patients, samples], 16, device)?);
    let device = device.clone();
    Ok(Box::new(move || {
        let (params, misfit) = vmap(&data, |measured| {
            let residual = |params: &Tensor| -> Result<Tensor> { Ok(concentration(params, &times)? - measured) };
            let mut params = start.clone();
            let mut damping = Tensor::new(1.0, &device)?;
            for _ in 0..steps {
                let error = residual(&params)?;
                let slopes = jacobian(&params, residual)?;
                let transposed = slopes.matrix_transpose()?;
                let curvature = transposed.matmul(&slopes)? + &damping * Tensor::eye(3, F64, &device)?;
                let trial = &params - curvature.solve(&transposed.matmul(&error)?)?;
                let better = residual(&trial)?.square()?.sum(..)?.lt(error.square()?.sum(..)?)?;
                params = better.select(&trial, &params)?;
                damping = better.select(&damping * 0.3, &damping * 4.0)?;
            }
            let misfit = residual(&params)?.square()?.sum(..)?;
            Ok((params, misfit))
        })?;
        Ok(vec![params.exp()?.median(0)?, misfit])
    }))
}

/// The one-compartment model of an oral dose. `params` holds the logarithms of its two rates and its volume.
fn concentration(params: &Tensor, times: &Tensor) -> Result<Tensor> {
    let params = params.exp()?.unstack(0)?;
    let absorption = &params[0];
    let elimination = &params[1];
    let volume = &params[2];
    let scale = 10.0 * absorption / (volume * (absorption - elimination));
    Ok(scale * ((-elimination * times).exp()? - (-absorption * times).exp()?))
}
