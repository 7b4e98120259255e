//! Programs that recover a signal from measurements.

use std::f64::consts::{PI, TAU};

use latens::DType::{F64, I32};
use latens::{Device, Keep, Result, Tensor};
use latens_benches::pick;

use crate::Run;
use crate::inputs::{floats, uniform};

/// Astronomy: Lomb-Scargle periodograms of unevenly sampled light curves, in F64.
pub fn periodogram(device: &Device) -> Result<Run> {
    let stars = pick(64, 4);
    let samples = pick(512, 128);
    let frequencies = pick(4096, 512);
    let time_at = |i: usize| 100.0 * uniform(i, 10);
    let flux_at = |i: usize| (TAU * (0.2 + uniform(i / samples, 11)) * time_at(i)).sin() + uniform(i, 12);
    let omega_at = |i: usize| TAU * (0.05 + 1.5 * i as f64 / frequencies as f64);
    let times = floats(&[stars, samples], device, time_at)?.cast(F64)?;
    let flux = floats(&[stars, samples], device, flux_at)?.cast(F64)?;
    let omega = floats(&[frequencies, 1], device, omega_at)?.cast(F64)?;
    Ok(Box::new(move || {
        let centred = (&flux - flux.mean(Keep(1))?).expand_dims(1)?;
        let phase = &omega * times.expand_dims(1)?;
        let double = 2.0 * &phase;
        let shift = 0.5 * double.sin()?.sum(Keep(2))?.atan2(double.cos()?.sum(Keep(2))?)?;
        let cos = (&phase - &shift).cos()?;
        let sin = (&phase - &shift).sin()?;
        let power_along =
            |wave: &Tensor| -> Result<Tensor> { Ok((&centred * wave).sum(2)?.square()? / wave.square()?.sum(2)?) };
        let power = (power_along(&cos)? + power_along(&sin)?) / (2.0 * flux.var(Keep(1))?);
        Ok(vec![power.max(1)?, omega.flatten()?.take(&power.argmax(1)?, 0)?, power])
    }))
}

/// Tomography: MLEM reconstruction, projecting by scatter and back-projecting by gather.
pub fn mlem(device: &Device) -> Result<Run> {
    let side = pick(256, 64);
    let views = pick(180, 32);
    let iterations = pick(8, 4);
    let bins = side * 3 / 2;
    let coordinate = |i: usize| i as f64 - (side - 1) as f64 / 2.0;
    let x = floats(&[side * side], device, |i| coordinate(i % side))?;
    let y = floats(&[side * side], device, |i| coordinate(i / side))?;
    let angles = floats(&[views, 1], device, |i| PI * i as f64 / views as f64)?;
    let counts = floats(&[views * bins], device, |i| {
        let from_centre = 5.0 * ((i % bins) as f64 / bins as f64 - 0.5);
        side as f64 * (-from_centre.powi(2)).exp() * (0.9 + 0.2 * uniform(i, 18))
    })?;
    let device = device.clone();
    Ok(Box::new(move || {
        let position = &x * angles.cos()? + &y * angles.sin()? + (bins - 1) as f64 / 2.0;
        let weight = &position - position.floor()?;
        let left = position.floor()?.cast(I32)? + Tensor::arange(0..views, I32, &device)?.expand_dims(1)? * bins as i32;
        let right = &left + 1;
        let mut image = x.ones_like()?;
        for _ in 0..iterations {
            let projected = counts
                .zeros_like()?
                .scatter_add(&left.flatten()?, &((1.0 - &weight) * &image).flatten()?, 0)?
                .scatter_add(&right.flatten()?, &(&weight * &image).flatten()?, 0)?;
            let ratio = &counts / (projected + 1e-3);
            image *= ((1.0 - &weight) * ratio.take(&left, 0)? + &weight * ratio.take(&right, 0)?).mean(0)?;
        }
        Ok(vec![image])
    }))
}

/// Geophysics: seismic velocity analysis, by moveout correction and semblance in a sliding window.
pub fn semblance(device: &Device) -> Result<Run> {
    const SAMPLE_SECONDS: f64 = 0.004;
    let gathers = pick(32, 2);
    let speeds = pick(100, 32);
    let traces = pick(60, 24);
    let samples = pick(1500, 500);
    let data = floats(&[gathers, 1, traces, samples], device, |i| {
        let sample = (i % samples) as f64;
        let trace = (i / samples % traces) as f64;
        (0.2 * sample - 0.002 * trace.powi(2)).sin() + uniform(i, 20) - 0.5
    })?;
    let speed = floats(&[speeds, 1, 1], device, |i| 1500.0 + 3000.0 * i as f64 / speeds as f64)?;
    let offset = floats(&[traces, 1], device, |i| 50.0 + 25.0 * i as f64)?;
    let time = floats(&[samples], device, |i| SAMPLE_SECONDS * i as f64)?;
    Ok(Box::new(move || {
        let arrival = ((time.square()? + (&offset / &speed).square()?).sqrt()? / SAMPLE_SECONDS)
            .minimum((samples - 1) as f64)?
            .expand_dims(0)?;
        let before = arrival.floor()?.minimum((samples - 2) as f64)?;
        let index = before.cast(I32)?;
        let weight = &arrival - &before;
        let moved =
            (1.0 - &weight) * data.take_along_axis(&index, 3)? + &weight * data.take_along_axis(&(&index + 1), 3)?;
        let smooth = |x: Tensor| x.pad([(0, 0), (0, 0), (5, 5)], 0.0)?.windows(2, 11, 1)?.sum(-1);
        let panel = smooth(moved.sum(2)?.square()?)? / (smooth(moved.square()?.sum(2)?)? * traces as f64 + 1e-6);
        Ok(vec![panel.max(1)?, panel])
    }))
}
