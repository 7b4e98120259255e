//! Programs that improve a solution by iteration.

use latens::DType::F32;
use latens::{Device, Keep, Result, Tensor, einsum, grad, s};
use latens_benches::pick;

use crate::Run;
use crate::inputs::{floats, ints, uniform};

/// Recommender systems: alternating least squares, then the ten best items for each of 256 users.
pub fn als(device: &Device) -> Result<Run> {
    // There are `n` users and `n` items.
    let n = pick(8192, 512);
    let rated = pick(64, 32);
    let rank = pick(16, 8);
    let sweeps = pick(5, 3);
    // A user rated the items `(user + offset(j)) % n`, so each item has as many raters.
    let offset = |j: usize| j * (n / rated) + (uniform(j, 13) * (n / rated) as f64) as usize;
    let item_at = |i: usize| (i / rated + offset(i % rated)) % n;
    let user_at = |i: usize| (i / rated + n - offset(i % rated)) % n;
    let rating =
        |user: usize, item: usize| 1.0 + 3.0 * uniform(user, 14) * uniform(item, 15) + uniform(user * n + item, 16);
    let items = ints(&[n, rated], device, item_at)?;
    let users = ints(&[n, rated], device, user_at)?;
    let by_user = floats(&[n, rated], device, |i| rating(i / rated, item_at(i)))?;
    let by_item = floats(&[n, rated], device, |i| rating(user_at(i), i / rated))?;
    let start = floats(&[n, rank], device, |i| uniform(i, 17))?;
    let device = device.clone();
    Ok(Box::new(move || {
        let fit = |other: &Tensor, index: &Tensor, ratings: &Tensor| -> Result<Tensor> {
            let factors = other.take(index, 0)?;
            let gram = einsum("nrk,nrl->nkl", [&factors, &factors])? + 2.0 * Tensor::eye(rank, F32, &device)?;
            gram.solve(&einsum("nrk,nr->nk", [&factors, ratings])?.expand_dims(2)?)?.squeeze(2)
        };
        let mut user_factors = start.clone();
        let mut item_factors = start.clone();
        for _ in 0..sweeps {
            user_factors = fit(&item_factors, &items, &by_user)?;
            item_factors = fit(&user_factors, &users, &by_item)?;
        }
        let error = (item_factors.take(&items, 0)? * user_factors.expand_dims(1)?).sum(2)? - &by_user;
        let (best, _) = user_factors.slice(s![..256])?.matmul(&item_factors.matrix_transpose()?)?.top_k(10, 1)?;
        Ok(vec![error.square()?.mean(..)?.sqrt()?, best])
    }))
}

/// Economics: a household's savings problem by the endogenous grid method, one interpolation for each income.
pub fn savings(device: &Device) -> Result<Run> {
    const DISCOUNT: f64 = 0.96;
    const GROSS_RETURN: f64 = 1.03;
    let incomes = pick(7, 5);
    let points = pick(20000, 1000);
    let iterations = pick(60, 30);
    let grid = floats(&[points], device, |i| 50.0 * (i as f64 / (points - 1) as f64))?;
    let income = floats(&[incomes, 1], device, |i| 0.5 + i as f64 / incomes as f64)?;
    let kernel = floats(&[incomes, incomes], device, |i| {
        let distance = (i / incomes) as f64 - (i % incomes) as f64;
        (-distance.powi(2)).exp()
    })?;
    Ok(Box::new(move || {
        let transition = &kernel / kernel.sum(Keep(1))?;
        let cash = GROSS_RETURN * &grid + &income;
        let mut consumption = cash.clone();
        for _ in 0..iterations {
            let expected = transition.matmul(&consumption.pow(-2.5)?)?;
            let endogenous = (DISCOUNT * GROSS_RETURN * expected).pow(-0.4)? + &grid;
            let mut saved = vec![];
            for level in 0..incomes {
                saved.push(cash.slice(s![level])?.interp(&endogenous.slice(s![level])?, &grid)?);
            }
            consumption = &cash - Tensor::stack(&saved, 0)?;
        }
        Ok(vec![consumption])
    }))
}

/// Control: cart-pole trajectories optimised by gradient descent through the rollout.
pub fn cartpole(device: &Device) -> Result<Run> {
    let batch = pick(32768, 512);
    let horizon = pick(30, 20);
    let iterations = pick(10, 4);
    let start = floats(&[4, batch], device, |i| 0.6 * (uniform(i, 19) - 0.5))?;
    let device = device.clone();
    Ok(Box::new(move || {
        let mut forces = Tensor::zeros([horizon, batch], F32, &device)?;
        for _ in 0..iterations {
            let slope = grad(&forces, |forces| rollout_costs(&start, forces)?.sum(..))?;
            forces = (&forces - 2.0 * slope).clip(-10.0, 10.0)?;
        }
        Ok(vec![rollout_costs(&start, &forces)?, forces])
    }))
}

/// The cost of each cart's trajectory. `forces` has a row for each step.
fn rollout_costs(start: &Tensor, forces: &Tensor) -> Result<Tensor> {
    const STEP_SECONDS: f64 = 0.02;
    let mut position = start.slice(s![0])?;
    let mut velocity = start.slice(s![1])?;
    let mut theta = start.slice(s![2])?;
    let mut omega = start.slice(s![3])?;
    let mut cost = position.zeros_like()?;
    for force in forces.unstack(0)? {
        let sin = theta.sin()?;
        let cos = theta.cos()?;
        let push = (&force + 0.05 * omega.square()? * &sin) / 1.1;
        let alpha = (9.8 * &sin - &cos * &push) / (0.5 * (4.0 / 3.0 - 0.1 / 1.1 * cos.square()?));
        velocity += STEP_SECONDS * (push - 0.05 / 1.1 * &alpha * cos);
        omega += STEP_SECONDS * alpha;
        position += STEP_SECONDS * &velocity;
        theta += STEP_SECONDS * &omega;
        cost += theta.square()? + 0.1 * position.square()? + 0.001 * force.square()?;
    }
    Ok(cost)
}
