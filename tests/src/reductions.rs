//! Reductions of every aspect: their values, and one order of rounding for all.

use latens::ndarray::Axis;
use latens::{DType, ErrorKind, Keep, Result, Tensor};

use crate::support::*;

/// Lengths on both sides of each size at which a back end changes how it folds.
const LENGTHS: [usize; 16] = [1, 2, 3, 5, 16, 17, 31, 33, 130, 512, 513, 1025, 4100, 8192, 8193, 70_001];

#[test]
fn sums_and_maxima_agree_with_ndarray_along_every_axis() -> Result<()> {
    let device = device();
    for len in LENGTHS {
        let x = (noise(&[3, len, 20], DType::F32, len as u64, &device)? * 100).cast(DType::I32)?;
        let host = x.to_ndarray::<i32>()?;
        for axis in 0..3 {
            assert_eq!(x.sum(axis)?.to_ndarray::<i64>()?, host.mapv(i64::from).sum_axis(Axis(axis)), "{len} {axis}");
            assert_eq!(x.max(axis)?.to_ndarray::<i32>()?, host.fold_axis(Axis(axis), i32::MIN, |a, b| *a.max(b)));
        }
        assert_eq!(x.sum([0, 2])?.to_ndarray::<i64>()?, host.mapv(i64::from).sum_axis(Axis(2)).sum_axis(Axis(0)));
        assert_eq!(x.sum(..)?.item::<i64>()?, host.mapv(i64::from).sum());
    }
    Ok(())
}

#[test]
fn a_rows_bits_depend_on_neither_strides_nor_the_other_rows() -> Result<()> {
    let device = device();
    for len in LENGTHS {
        let x = noise(&[40, len], DType::F32, len as u64, &device)?;
        let first_row = Tensor::new(&x.to_vec::<f32>()?[..len], &device)?;
        let columns = x.transpose(0, 1)?.contiguous()?;
        columns.wait()?;
        for reduce in [|x: &Tensor, axis: i32| x.sum(axis), |x: &Tensor, axis: i32| x.norm(axis)] {
            let expected = bits(&reduce(&x, 1)?)?;
            assert_eq!(bits(&reduce(&columns, 0)?)?, expected, "{len}");
            assert_eq!(bits(&reduce(&first_row, 0)?)?, expected[..1], "{len}");
        }
        let zeros = &columns * 0.0 + columns.sum(Keep(0))?;
        assert_eq!(bits(&zeros.max(0)?)?, bits(&(&x * 0.0 + x.sum(Keep(1))?).max(1)?)?, "{len}");
    }
    Ok(())
}

#[test]
fn rows_of_any_length_are_mapped_after_their_reduction() -> Result<()> {
    let device = device();
    for len in LENGTHS.into_iter().chain([257, 511, 4095]) {
        let x = (noise(&[11, len], DType::F32, len as u64, &device)? * 100).cast(DType::I32)?;
        let host = x.to_ndarray::<i32>()?;
        let expected = &host - host.fold_axis(Axis(1), i32::MIN, |a, b| *a.max(b)).insert_axis(Axis(1));
        // One kernel writes elements of three sizes, and may write over its input.
        let below = &x - x.max(Keep(1))?;
        let (wide, is_top) = (below.cast(DType::F64)?, below.eq(0)?);
        drop(x);
        assert_eq!(below.to_ndarray::<i32>()?, expected, "{len}");
        assert_eq!(wide.to_ndarray::<f64>()?, expected.mapv(f64::from), "{len}");
        assert_eq!(is_top.to_ndarray::<bool>()?, expected.mapv(|below| below == 0), "{len}");
    }
    Ok(())
}

#[test]
fn long_float_sums_do_not_stall() -> Result<()> {
    everywhere(|device| {
        let ones = Tensor::ones([20_000_000, 2], DType::F32, device)?;
        assert_eq!(ones.sum(0)?.to_vec::<f32>()?, [2e7; 2]);
        assert_eq!(Tensor::full([5000], 20, DType::F16, device)?.mean(..)?.item::<f64>()?, 20.0);
        assert_eq!(Tensor::ones([4096], DType::BF16, device)?.sum(..)?.item::<f64>()?, 4096.0);
        Ok(())
    })
}

#[test]
fn empty_tensors_reduce_as_in_numpy() -> Result<()> {
    everywhere(|device| {
        let empty = Tensor::zeros([0, 3], DType::F32, device)?;
        assert_eq!(empty.lt(&empty)?.to_ndarray::<bool>()?.shape(), [0, 3]);
        assert_eq!(empty.sum(0)?.to_vec::<f32>()?, [0.; 3]);
        assert_eq!((empty.norm(..)? + 1).item::<f32>()?, 1.0);
        assert!(empty.mean(..)?.item::<f32>()?.is_nan());
        assert_eq!(empty.max(1)?.shape()?, [0]);
        fails(empty.max(0), ErrorKind::Shape, &["[0, 3]"]);
        Ok(())
    })
}

#[test]
fn nan_wins_a_maximum_wherever_it_is() -> Result<()> {
    let device = device();
    for (len, at) in [(4, 1), (1000, 999), (100_000, 54_321)] {
        let mut values = vec![2_f32; len];
        values[at] = f32::NAN;
        let x = Tensor::new(values, &device)?;
        for dtype in FLOATS {
            assert!(x.cast(dtype)?.max(..)?.item::<f64>()?.is_nan() && x.cast(dtype)?.min(..)?.item::<f64>()?.is_nan());
        }
    }
    Ok(())
}

#[test]
fn axes_come_in_many_forms() -> Result<()> {
    let x = Tensor::ones([2, 3, 4], DType::U8, &device())?;
    assert_eq!(x.sum(-1)?.shape()?, [2, 3]);
    assert_eq!(x.sum(1_usize)?.shape()?, [2, 4]);
    assert_eq!(x.sum(vec![2, 0])?.to_vec::<i64>()?, [8; 3]);
    assert_eq!(x.mean(Keep([0, -1]))?.to_ndarray::<f32>()?.shape(), [1, 3, 1]);
    assert_eq!(x.sum(Keep(..))?.shape()?, [1, 1, 1]);
    assert_eq!(x.sum(&[0; 0][..])?.shape()?, [2, 3, 4]);
    for axes in [vec![3], vec![-4], vec![0, -3], vec![i64::MIN]] {
        fails(x.sum(axes), ErrorKind::Shape, &["sum", "axis"]);
    }
    Ok(())
}

/// On a GPU the parts of a column are joined by threads that fill only some of a warp. Each sum has
/// its own values, so that nothing left over from the last can pass for it.
#[test]
fn every_part_of_a_split_column_is_joined() -> Result<()> {
    let device = device();
    for columns in [2, 3, 7, 12] {
        for (value, rows) in (1_u8..).zip((2001..40_000).step_by(1750)) {
            let x = Tensor::from_vec(vec![f32::from(value); rows * columns], [rows, columns], &device)?;
            let expected = vec![f32::from(value) * rows as f32; columns];
            assert_eq!(x.sum(0)?.to_vec::<f32>()?, expected, "{rows} by {columns}");
        }
    }
    Ok(())
}
