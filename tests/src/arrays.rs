//! Array ops at sizes past a back end's thresholds, in place, and with shapes that depend on data.

use latens::ndarray::Axis;
use latens::testing::pause;
use latens::{AsyncLevel, DType, ErrorKind, Result, Side, Tensor, s};

use crate::fusion::launches;
use crate::support::*;

/// Seeded whole numbers below `bound` in size.
fn integers(shape: &[usize], bound: f64, dtype: DType, device: &latens::Device) -> Result<Tensor> {
    (noise(shape, DType::F64, shape[0] as u64, device)? * bound).round()?.cast(dtype)
}

#[test]
fn long_axes_past_two_to_the_31_are_indexed_in_64_bits() -> Result<()> {
    for device in LEVELS.map(at_level) {
        // At level 0 every intermediate is written, at up to eight bytes an element.
        let len = if device.async_level() == AsyncLevel::Sync { 1 << 24 } else { 1_usize << 31 };
        let x = Tensor::zeros([len + 9], DType::U8, &device)?.slice_set(s![len + 5], 1)?;
        assert_eq!((x.argmax(0)?.item::<usize>()?, x.sum(..)?.item::<i64>()?), (len + 5, 1));
    }
    Ok(())
}

#[test]
fn the_first_nan_is_both_the_largest_and_the_smallest() -> Result<()> {
    everywhere(|device| {
        for dtype in FLOATS {
            let x = Tensor::new([2.0, f64::NAN, 9.0, f64::NAN], device)?.cast(dtype)?;
            assert!(x.max(..)?.item::<f64>()?.is_nan());
            assert_eq!([x.argmax(0)?.item::<i64>()?, x.argmin(0)?.item()?], [1, 1]);
        }
        Ok(())
    })
}

#[test]
fn a_slice_at_an_odd_offset_fuses_like_its_copy() -> Result<()> {
    everywhere(|device| {
        let x = noise(&[8, 1024], DType::F16, 0, device)?;
        for odd in [x.slice(s![.., 1..-3])?, x.flatten()?.slice(s![1..])?] {
            let copy = Tensor::new(odd.to_ndarray::<latens::f16>()?, device)?;
            for op in [|x: &Tensor| (x * 3 + 1).tanh(), |x: &Tensor| (x * x).sum(-1)] {
                assert_eq!(bits(&op(&odd)?)?, bits(&op(&copy)?)?);
            }
        }
        Ok(())
    })
}

#[test]
fn sorts_are_stable_at_every_length() -> Result<()> {
    let device = device();
    for (rows, len) in
        [(700, 1), (700, 3), (9, 100), (3, 1025), (20, 4096), (3, 4097), (2, 20_001), (9, 8193), (1, 300_001)]
    {
        for (dtype, bound) in
            [(DType::F32, 1e3), (DType::I32, 2e9), (DType::U8, 9.0), (DType::F64, 1e3), (DType::I64, 1e15)]
        {
            let x = integers(&[rows, len], bound, dtype, &device)?;
            let (values, rising, falling) =
                (doubles(&x)?, x.argsort(1)?.to_vec::<i64>()?, x.argsort_descending(1)?.to_vec::<i64>()?);
            for (row, values) in values.chunks(len).enumerate() {
                let mut order: Vec<i64> = (0..len as i64).collect();
                order.sort_by(|&a, &b| values[a as usize].partial_cmp(&values[b as usize]).unwrap());
                assert!(rising[row * len..][..len] == order, "{dtype} {len}");
                order.sort_by(|&a, &b| values[b as usize].partial_cmp(&values[a as usize]).unwrap());
                assert!(falling[row * len..][..len] == order, "{dtype} {len}");
            }
        }
    }
    Ok(())
}

#[test]
fn the_top_k_are_the_start_of_a_stable_descending_sort() -> Result<()> {
    let device = device();
    for (len, k) in [(10, 0), (10, 10), (1000, 1), (1000, 7), (50_257, 64), (4096, 2)] {
        let x = integers(&[len, 3], 200.0, DType::F32, &device)?;
        let (values, indices) = x.top_k(k, 0)?;
        let (host, values, indices) =
            (x.to_ndarray::<f32>()?, values.to_ndarray::<f32>()?, indices.to_ndarray::<i64>()?);
        for column in 0..3 {
            let mut order: Vec<_> = (0..len).collect();
            order.sort_by(|&a, &b| host[[b, column]].partial_cmp(&host[[a, column]]).unwrap());
            assert!((0..k).all(
                |at| indices[[at, column]] == order[at] as i64 && values[[at, column]] == host[[order[at], column]]
            ));
        }
    }
    fails(Tensor::new([1, 2], &device)?.top_k(3, 0), ErrorKind::InvalidArgument, &["3"]);
    Ok(())
}

#[test]
fn running_extremes_agree_with_ndarray_along_every_axis() -> Result<()> {
    let device = device();
    let dtypes = [DType::F32, DType::I64, DType::U8, DType::F64, DType::BF16, DType::Bool];
    for (shape, dtype) in
        [[2, 5000], [300, 70], [1, 1]].into_iter().flat_map(|shape| dtypes.map(|dtype| (shape, dtype)))
    {
        let x = integers(&shape, 120.0, dtype, &device)?;
        for axis in 0..2 {
            for (got, pick) in [(x.cummax(axis)?, f64::max as fn(f64, f64) -> f64), (x.cummin(axis)?, f64::min)] {
                let mut expected = x.cast(DType::F64)?.to_ndarray::<f64>()?;
                expected.accumulate_axis_inplace(Axis(axis), |&before, own| *own = pick(before, *own));
                assert!(got.dtype() == dtype && expected.into_iter().eq(doubles(&got)?), "{shape:?} {dtype} {axis}");
            }
        }
    }
    for dtype in [DType::F32, DType::F64] {
        let x = Tensor::new([1.0, f64::NEG_INFINITY, f64::NAN, f64::INFINITY], &device)?.cast(dtype)?;
        assert_eq!(format!("{:?}", doubles(&x.cummax(0)?)?), "[1.0, 1.0, NaN, NaN]");
        assert_eq!(format!("{:?}", doubles(&x.cummin(0)?)?), "[1.0, -inf, NaN, NaN]");
    }
    assert_eq!(Tensor::zeros([0, 3], DType::F32, &device)?.cummax(0)?.to_vec::<f32>()?, [0.0; 0]);
    Ok(())
}

#[test]
fn running_sums_agree_with_ndarray_along_every_axis() -> Result<()> {
    let device = device();
    for shape in [[1, 1, 5_000_001], [3, 2049, 5], [5000, 3, 130], [20_000, 2, 3], [2, 3, 70_000], [7, 5, 17]] {
        for dtype in [DType::I32, DType::F32] {
            let x = integers(&shape, 9.0, dtype, &device)?;
            for axis in 0..3 {
                let mut expected = x.cast(DType::F64)?.to_ndarray::<f64>()?;
                expected.accumulate_axis_inplace(Axis(axis), |before, x| *x += before);
                assert!(x.cumsum(axis)?.cast(DType::F64)?.to_ndarray::<f64>()? == expected, "{shape:?} {axis}");
            }
        }
    }
    Ok(())
}

#[test]
fn scatter_add_sums_repeated_indices_to_the_same_bits_every_time() -> Result<()> {
    let device = device();
    for (bins, count) in [(1, 100_000), (7, 200_000), (5000, 20_000), (100, 0)] {
        let index = (integers(&[count], 1e6, DType::I64, &device)? % (2 * bins) - bins).cast(DType::I32)?;
        let values = noise(&[count], DType::F32, 1, &device)?;
        let mut expected = vec![1.0; bins];
        for (at, value) in index.to_vec::<i32>()?.into_iter().zip(doubles(&values)?) {
            expected[at.rem_euclid(bins as i32) as usize] += value;
        }
        let run = || doubles(&Tensor::ones([bins], DType::F32, &device)?.scatter_add(&index, &values, 0)?);
        let first = run()?;
        assert!(
            first.iter().zip(&expected).all(|(got, want)| (got - want).abs() < 1e-6 * (count as f64).sqrt() + 1e-6)
        );
        assert!((0..3).all(|_| run().unwrap() == first));
    }
    Ok(())
}

#[test]
fn every_op_that_takes_an_index_checks_it() -> Result<()> {
    let device = device();
    let x = Tensor::ones([3, 20], DType::F32, &device)?;
    for (index, is_bad) in [(-3, false), (2, false), (3, true), (-4, true), (i64::MIN, true), (1 << 32, true)] {
        let (vector, paused) = (Tensor::new([0, index], &device)?, pause(&device));
        let column = vector.expand_dims(1)?;
        let one = Tensor::new(1_f32, &device)?;
        let results = [
            x.take(&vector, 0)?,
            x.take_along_axis(&column, 0)?,
            x.scatter_add(&vector, &one, 0)?,
            x.scatter_add(&column, &one, 0)?,
            vector.one_hot(3, DType::F32)?,
        ];
        let (nothing_picked, healthy) = (x.slice(s![.., ..0])?.take(&vector, 0)?, x.sum(..)?);
        drop(paused);
        for result in results.iter().chain([&nothing_picked]) {
            match is_bad {
                true => drop(fails(result.wait(), ErrorKind::Index, &[&format!("index {index} "), "length 3"])),
                false => result.wait()?,
            }
        }
        assert_eq!(healthy.item::<f32>()?, 60.0);
    }
    Ok(())
}

#[test]
fn shapes_that_depend_on_data_record_without_waiting() -> Result<()> {
    let device = device();
    let (x, paused) = (Tensor::new([[3, 0, 3], [-1, 7, 0]], &device)?, pause(&device));
    let (places, picked) = (x.nonzero()?, x.masked_select(&x.ne(0)?)?);
    let distinct = picked.unique_all()?;
    let after = Tensor::concat([distinct.values.cumsum(0)?, places.slice(s![.., 1])?.sort(0)?], 0)?
        .repeat_by(&Tensor::new(2, &device)?, 0)?;
    let [low, high] = after.split(0)?;
    assert!([&places, &picked, &distinct.counts, &low].iter().all(|tensor| tensor.known_shape().is_none()));
    drop(paused);
    assert_eq!((low.to_vec::<i64>()?, high.to_vec::<i64>()?), (vec![-1, -1, 2, 2, 9, 9, 0], vec![0, 0, 0, 1, 1, 2, 2]));
    assert_eq!((places.shape()?, places.to_vec::<i64>()?), (&[4, 2][..], vec![0, 0, 0, 2, 1, 0, 1, 1]));
    assert_eq!(
        (distinct.counts.to_vec::<i64>()?, distinct.inverse_indices.to_vec::<i64>()?),
        (vec![1, 2, 1], vec![1, 1, 0, 2])
    );
    Ok(())
}

#[test]
fn large_selections_agree_with_filtering_on_the_host() -> Result<()> {
    let device = device();
    let x = integers(&[3_000_017], 5e4, DType::I32, &device)?;
    let mut host = x.to_vec::<i32>()?;
    for bound in [-60_000, 0, 49_990, 60_000] {
        assert!(
            x.masked_select(&x.gt(bound)?)?.to_vec::<i32>()?.iter().eq(host.iter().filter(|&&value| value > bound))
        );
    }
    host.sort_unstable();
    let (sorted, probes) =
        (Tensor::new(&host, &device)?, Tensor::arange_step(-60_000, 60_000, 7, DType::I32, &device)?);
    let places = probes.to_vec::<i32>()?.into_iter().map(|probe| host.partition_point(|&value| value <= probe) as i64);
    assert!(sorted.searchsorted(&probes, Side::Right)?.to_vec::<i64>()?.into_iter().eq(places));
    host.dedup();
    assert!(x.unique()?.to_vec::<i32>()? == host);
    Ok(())
}

#[test]
fn transposes_of_every_aspect_are_copied_right() -> Result<()> {
    let device = device();
    for shape in [[1, 70, 130], [3, 64, 128], [2, 5000, 3], [2, 3, 5000], [33, 5, 65]] {
        for dtype in [DType::U8, DType::F32, DType::I64] {
            let x = integers(&shape, 99.0, dtype, &device)?;
            let host = x.cast(DType::F64)?.to_ndarray::<f64>()?;
            for order in [[0, 2, 1], [2, 1, 0], [2, 0, 1]] {
                let copy = x.permute(order)?.contiguous()?;
                copy.wait()?;
                assert!(
                    copy.cast(DType::F64)?.to_ndarray::<f64>()? == host.view().permuted_axes(&order[..]),
                    "{shape:?} {order:?}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn slice_set_keeps_a_margin_of_one_element() -> Result<()> {
    let device = device();
    device.set_host_compute(false);
    for (rows, len, start, end) in [(1, 533, 1, 532), (6, 4, 1, 4), (5, 130, 1, 130), (9, 64, 0, 63), (8, 8, 1, 7)] {
        let x = Tensor::from_vec((0..rows * len).map(|at| at as f32).collect(), [rows, len], &device)?;
        let expected = (0..rows * len).map(|at| if (start..end).contains(&(at % len)) { -1.0 } else { at as f32 });
        assert_eq!(x.slice_set(s![.., start..end], -1)?.to_vec::<f32>()?, Vec::from_iter(expected), "{rows} by {len}");
    }
    Ok(())
}

#[test]
fn slice_set_works_in_place_only_when_nobody_else_sees_the_tensor() -> Result<()> {
    let device = device();
    let mut cache = Tensor::zeros([64, 100], DType::F32, &device)?;
    cache.wait()?;
    for row in 0..32 {
        cache = cache.slice_set(s![row], row)?;
        cache.wait()?;
    }
    let stats = device.stats();
    assert!(
        stats.peak_bytes == 64 * 400
            && stats.kernels_launched == 33
            && stats.kernels_compiled <= 3
            && stats.plan_cache_hits == 31,
        "{stats:?}"
    );
    let shifted = cache.slice_set(s![1..], cache.slice(s![..-1])?)?;
    assert!(shifted.slice(s![1..33, 99])?.to_vec::<f32>()?.into_iter().eq((0..32).map(|row| row as f32)));
    assert_eq!(cache.slice(s![31, 0])?.item::<i32>()?, 31);
    Ok(())
}

#[test]
fn narrow_parts_are_joined_in_one_kernel() -> Result<()> {
    let device = device();
    let parts = [1, 3, 2]
        .map(|len| integers(&[5000, len, 2], 99.0, if len == 3 { DType::F32 } else { DType::I32 }, &device).unwrap());
    let host = parts.each_ref().map(|part| part.cast(DType::F32).unwrap().to_ndarray::<f32>().unwrap());
    assert!(
        Tensor::concat(&parts, 1)?.to_ndarray::<f32>()?
            == latens::ndarray::concatenate(Axis(1), &host.each_ref().map(|x| x.view())).unwrap()
    );
    assert_eq!(launches(&device, || Tensor::concat(&parts, 1))?, 1);
    Ok(())
}

#[test]
fn a_stencil_is_one_pass_and_keeps_its_border() -> Result<()> {
    let device = device();
    let u = integers(&[50, 70], 99.0, DType::F32, &device)?;
    let step = || u.slice_set(s![1..-1, 1..-1], u.slice(s![..-2, 1..-1])? + u.slice(s![1..-1, 2..])?);
    // The border is copied beside the interior.
    assert_eq!(launches(&device, step)?, 1);
    let (before, after) = (u.to_ndarray::<f32>()?, step()?.to_ndarray::<f32>()?);
    for (i, j) in (0..50).flat_map(|i| (0..70).map(move |j| (i, j))) {
        let is_inside = (1..49).contains(&i) && (1..69).contains(&j);
        assert_eq!(after[[i, j]], if is_inside { before[[i - 1, j]] + before[[i, j + 1]] } else { before[[i, j]] });
    }
    Ok(())
}

#[test]
fn row_wise_composites_are_one_kernel() -> Result<()> {
    let device = device();
    let (x, w) = (noise(&[30, 768], DType::BF16, 0, &device)?, noise(&[768], DType::BF16, 1, &device)?);
    assert_eq!(launches(&device, || x.log_softmax(-1))?, 1);
    assert_eq!(launches(&device, || (x.layer_norm(-1, 1e-5)? * &w + &w).gelu())?, 1);
    assert_eq!(launches(&device, || x.tril(0)?.softmax(-1)?.argmax(-1))?, 1);
    Ok(())
}

#[test]
fn a_wide_index_picks_from_a_long_table() -> Result<()> {
    let table = Tensor::new([7_i64], &device())?.broadcast_to([1 << 30])?;
    let index = Tensor::full([2, 4096], -1, DType::I32, table.device())?;
    let picked = table.take(&index, 0)?;
    assert_eq!((picked.shape()?, picked.max(..)?.item::<i64>()?), (&[2, 4096][..], 7));
    Ok(())
}
