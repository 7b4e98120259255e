//! Results that keep the order in which their operands lie in memory.

use latens::{DType, Keep, Result, Tensor, s};

use super::launches;
use crate::support::*;

/// Images of `[2, 32, 17, 19]` whose channels are last in memory.
fn channel_last(seed: u64, device: &latens::Device) -> Result<Tensor> {
    noise(&[2, 17, 19, 32], DType::F32, seed, device)?.permute([0, 3, 1, 2])
}

#[test]
fn channel_last_data_stays_so_through_maps_and_pooling() -> Result<()> {
    let device = device();
    let [x, y] = [channel_last(0, &device)?, channel_last(1, &device)?];
    let scale = noise(&[32, 1, 1], DType::F32, 2, &device)?;
    let mapped = ((&x * &scale).relu()? + &y).cast(DType::F64)?;
    let pooled = x.windows(2, 2, 2)?.max(-1)?;
    for result in [mapped, pooled] {
        result.wait()?;
        assert_eq!(launches(&device, || result.permute([0, 2, 3, 1])?.contiguous())?, 0);
    }
    assert_eq!(launches(&device, || (&x * &y).exp()?.sum([0, 2, 3]))?, 1);
    Ok(())
}

#[test]
fn the_order_in_memory_changes_no_bit() -> Result<()> {
    let programs: [fn(&Tensor, &Tensor) -> Result<Tensor>; 9] = [
        |x, y| Ok(2 * x - y.slice(s![.., .., ..1])?),
        |x, y| x.gt(0)?.select(y, x.contiguous()?),
        |x, y| (x * y).sum(..),
        |x, _| x.exp()?.sum(Keep([0, 2])),
        |x, _| x.square()?.sum([1, 3]),
        |x, y| x.vecdot(y, 2),
        |x, _| x.softmax(1),
        |x, _| (x + 1).cumsum(2),
        |x, y| (x + y).reshape([64, -1])?.slice_set(s![1], 0),
    ];
    everywhere(|device| {
        let [x, y] = [channel_last(0, device)?, channel_last(1, device)?];
        let [plain_x, plain_y] = [x.contiguous()?, y.contiguous()?];
        for (at, program) in programs.iter().enumerate() {
            let [moved, plain] = [program(&x, &y)?, program(&plain_x, &plain_y)?];
            assert!(moved.shape()? == plain.shape()? && bits(&moved)? == bits(&plain)?, "program {at}");
        }
        Ok(())
    })
}

#[test]
fn a_map_after_a_reduction_down_the_columns_puts_each_element_in_its_place() -> Result<()> {
    let device = device();
    for [slabs, rows, columns] in [[1, 32, 512], [3, 5, 70], [2, 19, 33]] {
        let element = |at: usize| (at * 7919 % 101) as i32;
        let x = Tensor::from_vec((0..slabs * rows * columns).map(element).collect(), [slabs, rows, columns], &device)?;
        let column = |at: usize| (0..rows).map(move |row| (at / columns / rows * rows + row) * columns + at % columns);
        let expected: Vec<i32> =
            (0..x.size()?).map(|at| column(at).map(element).max().unwrap() - element(at)).collect();
        assert_eq!((x.max(Keep(1))? - &x).to_vec::<i32>()?, expected);
    }
    Ok(())
}
