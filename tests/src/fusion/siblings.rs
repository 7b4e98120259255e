//! Kernels that are merged after fusion: siblings, which load the same large operands, and epilogues.

use latens::{Complex32, DType, Device, ErrorKind, Result, Tensor};

use super::launches;
use crate::support::*;

/// So many elements take any device longer to load than a launch does.
const LEN: usize = 1 << 21;

/// Small whole numbers, whose products are exact.
fn whole(seed: u64, device: &Device) -> Result<(Tensor, Vec<f32>)> {
    let numbers = Vec::from_iter((0..LEN as u64).map(|at| ((at * (2 * seed + 3) + seed) % 23) as f32 - 11.0));
    let tensor = Tensor::new(numbers.clone(), device)?;
    tensor.wait().map(|()| (tensor, numbers))
}

#[test]
fn both_parts_of_a_complex_product_are_one_kernel() -> Result<()> {
    let device = device();
    let [a, b, c, d] = [0, 1, 2, 3].map(|seed| whole(seed, &device).unwrap());
    let product = || Ok(Tensor::complex(&a.0, &b.0)? * Tensor::complex(&c.0, &d.0)?);
    assert_eq!(launches(&device, product)?, 1);
    let expected = (0..LEN).map(|at| Complex32::new(a.1[at], b.1[at]) * Complex32::new(c.1[at], d.1[at]));
    assert!(product()?.to_vec::<Complex32>()?.into_iter().eq(expected));
    Ok(())
}

#[test]
fn reductions_along_one_axis_share_a_kernel_and_those_along_two_do_not() -> Result<()> {
    let device = device();
    let (x, host) = whole(0, &device)?;
    let x = x.reshape([LEN / 16, 16])?;
    let before = device.stats().kernels_launched;
    let results = [x.max(1)?, x.sum(0)?, x.min(1)?];
    device.sync()?;
    assert_eq!(device.stats().kernels_launched - before, 2);
    let folded = |fold: fn(f32, f32) -> f32| host.chunks(16).map(move |row| row.iter().copied().reduce(fold).unwrap());
    assert!(results[0].to_vec::<f32>()?.into_iter().eq(folded(f32::max)));
    assert!(results[2].to_vec::<f32>()?.into_iter().eq(folded(f32::min)));
    assert!(results[1].to_vec::<f32>()?.into_iter().eq((0..16).map(|at| host[at..].iter().step_by(16).sum::<f32>())));
    Ok(())
}

#[test]
fn a_kernel_does_not_wait_for_a_sibling_that_comes_after_its_reader() -> Result<()> {
    let device = device();
    let (x, host) = whole(0, &device)?;
    let running = (&x + 1).cumsum(0)?;
    let both = &x * running.flip(0)?.slice(latens::s![-1])?;
    assert!(both.to_vec::<f32>()?.into_iter().eq(host.iter().map(|x| x * (host[0] + 1.0))));
    Ok(())
}

#[test]
fn a_failed_check_spares_the_sibling() -> Result<()> {
    let device = device();
    let (x, host) = whole(0, &device)?;
    let index = x.cast(DType::I32)?;
    let table = Tensor::new([1, 2, 3], &device)?;
    index.wait()?;
    let (picked, doubled) = (table.take(&index, 0)?, &index * 2);
    assert!(doubled.to_vec::<i32>()?.into_iter().eq(host.iter().map(|&x| 2 * x as i32)));
    fails(picked.to_vec::<i32>(), ErrorKind::Index, &["take"]);
    Ok(())
}

#[test]
fn a_small_map_joins_the_kernel_that_a_gather_has_ended() -> Result<()> {
    let device = device();
    let host = Vec::from_iter(0..2000);
    let x = Tensor::new(host.clone(), &device)?;
    let program = || {
        let y = x.reshape([50, 40])? + 1;
        let first = y.roll(1, 1)?;
        Ok(first + (&y * &y).roll(2, 1)?)
    };
    // Both maps, the indices of the rolls, and the sum. On a GPU the first two share a launch.
    assert_eq!(launches(&device, program)?, if device.is_cuda() { 2 } else { 3 });
    let rolled = |at: i32, shift: i32| at / 40 * 40 + (at + 40 - shift) % 40 + 1;
    assert!(program()?.to_vec::<i32>()?.into_iter().eq(host.iter().map(|&at| rolled(at, 1) + rolled(at, 2).pow(2))));
    Ok(())
}
