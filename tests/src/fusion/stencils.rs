//! Maps of many shifted or repeated operands.

use latens::nn::{self, ConvOptions};
use latens::{DType, Device, Keep, Result, Tensor, s};

use super::launches;
use crate::support::*;

fn whole(shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let numbers = (0..shape.iter().product::<usize>()).map(|at| (at * at % 101) as i32 - 50);
    let tensor = Tensor::from_vec(numbers.collect(), shape, device)?.cast(dtype)?;
    tensor.wait().map(|()| tensor)
}

/// A GPU's warps take runs of the innermost axis if it fills them, and else of all the elements.
#[test]
fn a_stencil_has_every_element_at_any_length_of_its_rows() -> Result<()> {
    let device = device();
    let dtypes = [DType::I32, DType::F64].into_iter().cycle();
    for (columns, dtype) in [35, 66, 122, 130, 258, 512, 1001].into_iter().zip(dtypes) {
        let rows = 150_000 / (columns - 2) + 3;
        let x = whole(&[2, rows, columns], dtype, &device)?;
        let sum = x.slice(s![.., ..-2, 1..-1])? + x.slice(s![.., 1..-1, 2..])? * x.slice(s![.., 2.., ..1])?;
        let host = doubles(&x)?;
        let element = |at: usize| {
            let (column, row, plane) =
                (at % (columns - 2), at / (columns - 2) % (rows - 2), at / (columns - 2) / (rows - 2));
            let start = (plane * rows + row) * columns;
            host[start + column + 1] + host[start + columns + column + 2] * host[start + 2 * columns]
        };
        assert!(doubles(&sum)?.into_iter().eq((0..sum.size()?).map(element)), "{columns} {dtype}");
    }
    Ok(())
}

#[test]
fn a_sum_of_forty_shifts_is_one_kernel() -> Result<()> {
    let device = device();
    let x = whole(&[5039], DType::F32, &device)?;
    let sum = || (0..40).map(|start| x.slice(s![start..start + 5000])).sum::<Result<Tensor>>();
    assert_eq!(launches(&device, sum)?, 1);
    assert!(doubles(&sum()?)?.into_iter().eq(doubles(&x)?.windows(40).map(|window| window.iter().sum::<f64>())));
    Ok(())
}

#[test]
fn wide_padded_stencils_in_a_row_are_not_cut_into_a_launch_for_each_border() -> Result<()> {
    let device = device();
    let (image, kernel) = (whole(&[1, 1, 700, 700], DType::F32, &device)?, whole(&[1, 1, 7, 7], DType::F32, &device)?);
    let blur = |x: &Tensor| nn::conv(x, &kernel, &ConvOptions::default().padding(3));
    let count = launches(&device, || blur(&blur(&blur(&image)?)?))?;
    assert!(count <= 12, "{count}");
    Ok(())
}

/// The weights come from a reduction whose kernel is far too small for the maps to share.
#[test]
fn maps_after_a_padded_stencil_fuse_although_its_weights_were_normalised() -> Result<()> {
    let device = device();
    let (image, taps) = (whole(&[2500, 2500], DType::F32, &device)?, whole(&[3], DType::F32, &device)?);
    let smoothed = || {
        let (weights, padded) = (taps.softmax(0)?.unstack(0)?, image.pad([(1, 1), (0, 0)], 0)?);
        let term = |at: usize| Ok(padded.slice(s![at..at + 2500])? * &weights[at]);
        Ok((0..8).fold((0..3).map(term).sum::<Result<Tensor>>()?, |x, _| x * &image + 1))
    };
    let count = launches(&device, smoothed)?;
    assert!(count <= 3, "{count}");
    Ok(())
}

#[test]
fn the_coordinates_of_all_pairs_are_not_written_although_one_side_was_normalised() -> Result<()> {
    let device = device();
    let (rays, centres) = (whole(&[400_000, 3], DType::F32, &device)?, whole(&[64, 3], DType::F32, &device)?);
    let before = device.stats().bytes_moved;
    let directions = &rays / rays.norm(Keep(1))?;
    let nearest = ((&centres - rays.expand_dims(1)?) * directions.expand_dims(1)?).sum(-1)?.min(1)?;
    nearest.wait()?;
    assert!(device.stats().bytes_moved - before < 400_000 * 64 * 4);
    Ok(())
}
