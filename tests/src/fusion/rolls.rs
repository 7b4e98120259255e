//! Rolls along long and short rows, and joins of many parts, against loops on the host.

use latens::{DType, Result, Tensor, s};
use proptest::prelude::*;

use super::launches;
use crate::support::*;

/// The row-major `elements` of `shape`, rolled along `axis`.
fn rolled<T: Copy>(elements: &[T], shape: &[usize], shift: i64, axis: usize) -> Vec<T> {
    let step: usize = shape[axis + 1..].iter().product();
    let source = |at: usize| {
        let along = at / step % shape[axis];
        at - along * step + (along as i64 - shift).rem_euclid(shape[axis] as i64) as usize * step
    };
    Vec::from_iter((0..elements.len()).map(|at| elements[source(at)]))
}

#[test]
fn a_roll_of_any_view_moves_each_element_by_its_shift() {
    let device = device();
    device.set_host_compute(false);
    let shapes = prop::collection::vec(prop_oneof![1..8_usize, 8..70_usize], 1..4);
    let dtypes = prop::sample::select(&[DType::U8, DType::BF16, DType::F32, DType::I64]);
    let cases = if device.is_cuda() { 24 } else { 300 };
    for_all(cases, (shapes, dtypes, -80..80_i64, 0..3_usize, 0..4_u8), |(shape, dtype, shift, axis, view)| {
        let (axis, last) = (axis % shape.len(), shape.len() - 1);
        let numbers = Vec::from_iter((0..shape.iter().product::<usize>()).map(|at| (at % 251) as f64));
        let x = Tensor::from_vec(numbers, &shape, &device)?.cast(dtype)?;
        let x = match view {
            0 => x,
            1 => x.transpose(0, last)?,
            2 => x.flip(axis)?,
            _ => x.slice(s![-1..])?.broadcast_to(&shape)?,
        };
        let got = doubles(&x.roll(shift, axis)?)?;
        prop_assert!(got == rolled(&doubles(&x)?, x.shape()?, shift, axis));
        Ok(())
    });
}

#[test]
fn a_stencil_of_rolls_along_short_rows_is_one_launch_after_that_of_its_indices() -> Result<()> {
    let device = device();
    let shape = [300, 40];
    let host = Vec::from_iter((0..300 * 40).map(|at| at * 7 % 23));
    let x = Tensor::from_vec(host.clone(), shape, &device)?;
    let stencil = || Ok((x.roll(-1, 1)? - x.roll(2, 1)?) * x.roll(1, 1)? - &x);
    assert_eq!(launches(&device, stencil)?, 2);
    let [a, b, c] = [-1, 2, 1].map(|shift| rolled(&host, &shape, shift, 1));
    assert!(stencil()?.to_vec::<i32>()?.into_iter().eq((0..host.len()).map(|at| (a[at] - b[at]) * c[at] - host[at])));
    Ok(())
}

#[test]
fn a_long_loop_may_roll_by_many_shifts() -> Result<()> {
    everywhere(|device| {
        let mut host = Vec::from_iter(0..3 * 29);
        let mut x = Tensor::from_vec(host.clone(), [3, 29], device)?;
        for step in 0..if device.is_cuda() { 300 } else { 3000 } {
            let shift = step % 20 + 1;
            x = x.roll(shift, 1)? + 1;
            host = Vec::from_iter(rolled(&host, &[3, 29], shift, 1).iter().map(|x| x + 1));
        }
        assert_eq!(x.to_vec::<i32>()?, host);
        Ok(())
    })
}

#[test]
fn a_join_may_have_more_parts_than_a_window_has_ops() -> Result<()> {
    let device = device();
    let table = Tensor::arange(0..5000, DType::I32, &device)?.reshape([5000, 1])? * Tensor::new([1, -1], &device)?;
    let rows = (0..5000).rev().map(|row| table.slice(s![row..row + 1])).collect::<Result<Vec<_>>>()?;
    assert!(Tensor::concat(rows, 0)?.to_vec::<i32>()?.into_iter().eq((0..5000).rev().flat_map(|row| [row, -row])));
    Ok(())
}
