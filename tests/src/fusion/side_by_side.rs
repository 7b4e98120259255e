//! Small reductions that share a launch.

use latens::{AsyncLevel, DType, Device, Result, Tensor};

use super::launches;
use crate::support::*;

#[test]
fn the_sums_of_many_small_tensors_are_one_launch() -> Result<()> {
    let device = device();
    let lens = if device.is_cuda() { [9, 100, 600, 5000, 70_000, 90_000] } else { [9, 33, 100, 200, 300, 600] };
    let ramp = |&len: &i64| Tensor::new(Vec::from_iter(0..len), &device);
    let ramps = lens.iter().map(ramp).collect::<Result<Vec<_>>>()?;
    let sums = || Tensor::stack(ramps.iter().map(|ramp| ramp.sum(..)).collect::<Result<Vec<_>>>()?, 0);
    assert_eq!(launches(&device, sums)?, 1);
    assert_eq!(sums()?.to_vec::<i64>()?, lens.map(|len| len * (len - 1) / 2));
    Ok(())
}

#[test]
fn reductions_of_every_kind_keep_their_bits_side_by_side() -> Result<()> {
    let results = |device: Device| {
        let shapes = [[3, 5], [40, 9], [9, 40], [2, 600], [600, 2], [3000, 40], [2, 30_000], [2, 30_000]];
        let inputs = shapes.iter().zip(0..).map(|(shape, seed)| noise(shape, DType::F32, seed, &device));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        device.sync()?;
        let before = device.stats().kernels_launched;
        let mut results = Vec::new();
        for x in &inputs {
            results.extend([x.sum(0)?, x.norm(1)?, x * 2, x.max(..)?]);
        }
        device.sync()?;
        let count = device.stats().kernels_launched - before;
        Result::<_>::Ok((results.iter().map(bits).collect::<Result<Vec<_>>>()?, count))
    };
    let (fused, fused_count) = results(device())?;
    let (alone, alone_count) = results(at_level(AsyncLevel::Sync))?;
    assert!(fused == alone);
    assert!(3 * fused_count < 2 * alone_count, "{fused_count} launches, against {alone_count}");
    Ok(())
}
