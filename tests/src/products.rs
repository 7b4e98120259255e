//! Matrix and vector products.

use latens::ndarray::Ix2;
use latens::{DType, ErrorKind, Result, Tensor, grad, s};

use crate::support::*;

#[test]
fn products_agree_with_ndarray_in_every_dtype_and_layout() -> Result<()> {
    let device = device();
    let sizes = [[3, 4, 5], [1, 70, 9], [65, 33, 1], [40, 1, 30], [130, 257, 70], [2, 0, 3], [0, 4, 3]];
    for (case, dtype) in DType::ALL.into_iter().enumerate() {
        for (seed, [m, k, n]) in sizes.into_iter().enumerate() {
            let matrix = |rows, columns, is_transposed: bool| {
                let shape = if is_transposed { [columns, rows] } else { [rows, columns] };
                let x = (noise(&shape, DType::F64, rows as u64, &device)? * 3).cast(dtype)?;
                if is_transposed { x.transpose(0, 1) } else { Ok(x) }
            };
            let (a, b) = (matrix(m, k, (case + seed) % 2 == 1)?, matrix(k, n, (case + seed) % 4 >= 2)?);
            let host = |x: &Tensor| {
                Ok::<_, latens::Error>(x.cast(DType::F64)?.to_ndarray::<f64>()?.into_dimensionality::<Ix2>().unwrap())
            };
            let (product, expected) = (a.matmul(&b)?, host(&a)?.dot(&host(&b)?));
            let dtype = if EIGHT_BIT_FLOATS.contains(&dtype) { DType::F32 } else { dtype };
            assert_eq!((product.dtype(), product.shape()?), (dtype, &[m, n][..]));
            for (got, &want) in doubles(&product)?.into_iter().zip(&expected) {
                let (want, slack) = match dtype {
                    DType::Bool => (want.min(1.0), 0.0),
                    DType::U8 => (want % 256.0, 0.0),
                    DType::I8 => (f64::from(want as i64 as i8), 0.0),
                    _ if dtype.is_integer() => (want, 0.0),
                    _ => (want, epsilon(dtype) * want.abs() + epsilon(dtype).min(1.2e-7) * 9.0 * k as f64),
                };
                assert!((got - want).abs() <= slack, "{dtype} {m} {k} {n}: {got} is not {want}");
            }
        }
    }
    Ok(())
}

#[test]
fn long_ragged_products_of_half_floats_are_exact_on_small_integers() -> Result<()> {
    let device = device();
    let whole = |shape: &[usize], seed| noise(shape, DType::F32, seed, &device)?.round();
    let (a, b) = (whole(&[2, 513, 520], 0)?, whole(&[517, 520], 1)?.matrix_transpose()?);
    let product = a.cast(DType::F16)?.matmul(&b.cast(DType::F16)?)?;
    let host = |x: &Tensor| x.to_ndarray::<f32>().map(|x| x.into_dimensionality::<Ix2>().unwrap());
    let expected = host(&a.reshape([1026, 520])?)?.dot(&host(&b)?);
    assert!(product.shape()? == [2, 513, 517] && host(&product.cast(DType::F32)?.reshape([1026, 517])?)? == expected);
    Ok(())
}

#[test]
fn a_wide_and_tall_result_has_every_element() -> Result<()> {
    let device = device();
    let whole = |shape: &[usize], seed| (noise(shape, DType::F32, seed, &device)? * 9).round();
    let (a, b) = (whole(&[2, 1030, 5], 0)?, whole(&[1281, 5], 1)?.matrix_transpose()?);
    let host = |x: &Tensor| x.to_ndarray::<f32>().map(|x| x.into_dimensionality::<Ix2>().unwrap());
    assert!(host(&a.matmul(&b)?.reshape([2060, 1281])?)? == host(&a.reshape([2060, 5])?)?.dot(&host(&b)?));
    Ok(())
}

#[test]
fn a_product_with_a_vector_gives_each_row_the_bits_that_it_has_alone() -> Result<()> {
    let device = device();
    let (whole, v) = (noise(&[38, 2200], DType::F64, 0, &device)?, noise(&[2157], DType::F64, 1, &device)?);
    for a in [whole.slice(s![..19, ..2157])?, whole.slice(s![..;-2, 43..])?] {
        let (product, host) = (doubles(&a.matmul(&v)?)?, doubles(&v)?);
        for (row, got) in (0_isize..).zip(product) {
            let row = a.slice(s![row, ..])?;
            assert_eq!(got, row.dot(&v)?.item::<f64>()?);
            let want: f64 = doubles(&row)?.iter().zip(&host).map(|(x, y)| x * y).sum();
            assert!((got - want).abs() < 1e-11, "{got} is not {want}");
        }
    }
    Ok(())
}

#[test]
fn batches_broadcast() -> Result<()> {
    everywhere(|device| {
        for dtype in [DType::I32, DType::F32] {
            let a = Tensor::new([[1, 2], [3, 4]], device)?.cast(dtype)?;
            let b = Tensor::arange(0..8, dtype, device)?.reshape([2, 2, 2])?;
            let expected = [4., 7., 8., 15., 16., 19., 36., 43.];
            assert_eq!(doubles(&a.broadcast_to([2, 2, 2])?.matmul(&b)?)?, expected);
            assert_eq!(doubles(&a.matmul(&b.reshape([2, 1, 2, 2])?)?)?, expected);
            assert_eq!(doubles(&b.matmul(&a)?)?, [3., 4., 11., 16., 19., 28., 27., 40.]);
            let v = Tensor::new([1, -1], device)?;
            assert_eq!((doubles(&v.matmul(&b)?)?, doubles(&b.matmul(&v)?)?), (vec![-2.; 4], vec![-1.; 4]));
            assert_eq!((v.matmul(&v)?.shape()?, v.dot(&v)?.item::<i32>()?), (&[][..], 2));
        }
        Ok(())
    })
}

/// The product and its gradients must be those of sums of elementwise products, which are exact on small integers.
fn check_against_sums(left: &[usize], right: &[usize], dtype: DType, is_transposed: bool) -> Result<()> {
    let device = device();
    let whole = |shape: &[usize], seed| (noise(shape, DType::F32, seed, &device)? * 2).round()?.cast(dtype);
    let stored = |x: Tensor| if is_transposed { x.matrix_transpose()?.contiguous()?.matrix_transpose() } else { Ok(x) };
    let factors = [stored(whole(left, 0)?)?, stored(whole(right, 1)?)?];
    let product = |[a, b]: &[Tensor; 2]| a.matmul(b);
    let sums = |[a, b]: &[Tensor; 2]| (a.expand_dims(-1)? * b.expand_dims(-3)?).sum(-2);
    let (got, want) = (product(&factors)?, sums(&factors)?);
    assert_eq!((got.shape()?, got.dtype()), (want.shape()?, dtype));
    assert!(doubles(&got)? == doubles(&want)?, "{left:?} by {right:?} in {dtype}");
    let weights = whole(want.shape()?, 2)?;
    let got = grad(&factors, |factors| (product(factors)? * &weights).sum(..))?;
    let want = grad(&factors, |factors| (sums(factors)? * &weights).sum(..))?;
    for (got, want) in got.iter().zip(&want).filter(|_| dtype.size() > 2) {
        assert!(doubles(got)? == doubles(want)?, "a gradient of {left:?} by {right:?} in {dtype}");
    }
    Ok(())
}

#[test]
fn tiny_products_are_exact_on_small_integers() -> Result<()> {
    for side in 1..=9 {
        let dtype = [DType::F32, DType::F64][side % 2];
        check_against_sums(&[50, 3, side], &[50, side, 10 - side], dtype, side % 3 == 0)?;
        check_against_sums(&[50, side, side], &[50, side, side], dtype, false)?;
    }
    let shapes: [[&[usize]; 2]; 7] = [
        [&[40_001, 3], &[3, 3]],
        [&[4, 4], &[9001, 4, 4]],
        [&[6, 1, 2, 4], &[5, 4, 2]],
        [&[60, 4, 2], &[60, 2, 1]],
        [&[2, 4], &[60, 4, 1]],
        [&[20, 3], &[3, 301]],
        [&[2, 20, 1], &[1, 300]],
    ];
    for (case, [left, right]) in shapes.into_iter().enumerate() {
        check_against_sums(left, right, FLOATS[3 - case % 4], false)?;
        check_against_sums(left, right, DType::F32, true)?;
    }
    Ok(())
}

#[test]
fn a_short_sum_of_half_floats_is_rounded_once() -> Result<()> {
    let device = device();
    let a = Tensor::new([[256_f32, 1.0, 1.0]; 2], &device)?.cast(DType::BF16)?;
    for columns in [2, 300] {
        let product = a.matmul(&Tensor::ones([3, columns], DType::BF16, &device)?)?;
        assert_eq!(doubles(&product)?, vec![258.0; 2 * columns]);
    }
    Ok(())
}

#[test]
fn a_product_of_few_terms_fuses_with_what_reads_it() -> Result<()> {
    let device = device();
    let terms = if device.is_cuda() { 3 } else { 1 };
    let (turn, points) = (noise(&[3, terms], DType::F32, 0, &device)?, noise(&[terms, 1000], DType::F32, 1, &device)?);
    assert_eq!(crate::fusion::launches(&device, || (turn.matmul(&points)? + 1).exp())?, 1);
    Ok(())
}

#[test]
fn a_batch_against_one_matrix_is_one_library_product() -> Result<()> {
    let shapes: [[&[usize]; 2]; 4] = [
        [&[12, 1, 40], &[40, 50]],
        [&[3, 4, 1, 40], &[1, 40, 50]],
        [&[50, 40], &[12, 40, 1]],
        [&[50, 40], &[12, 40, 3]],
    ];
    for [left, right] in shapes {
        for is_transposed in [false, true] {
            check_against_sums(left, right, DType::F32, is_transposed)?;
        }
        let device = device();
        let (a, b) = (noise(left, DType::F32, 0, &device)?, noise(right, DType::F32, 1, &device)?);
        let _paused = latens::testing::pause(&device);
        let text = a.matmul(&b)?.explain()?.to_string();
        assert!(text.contains("library product of [") && text.contains(", 40] and [40, 50]"), "{text}");
    }
    Ok(())
}

#[test]
fn a_transposed_view_is_multiplied_without_a_copy() -> Result<()> {
    let device = device();
    let x = noise(&[40, 30], DType::F32, 0, &device)?;
    assert_eq!(crate::fusion::launches(&device, || x.transpose(0, 1)?.matmul(&x))?, 1);
    Ok(())
}

#[test]
fn mismatched_products_name_both_shapes() -> Result<()> {
    let device = device();
    let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32, &device);
    for (a, b) in [(&[2, 3][..], &[2, 3][..]), (&[], &[3]), (&[2, 1, 3], &[3, 3, 1]), (&[3], &[4])] {
        let shapes = [format!("{a:?}"), format!("{b:?}")];
        fails(zeros(a)?.matmul(&zeros(b)?), ErrorKind::Shape, &["matmul", &shapes[0], &shapes[1]]);
        fails(zeros(a)?.dot(&zeros(b)?), ErrorKind::Shape, &["dot", &shapes[0], &shapes[1]]);
    }
    Ok(())
}

/// Small whole numbers, whose sums of products are exact in `F32` in any order.
fn whole_matrix([rows, columns]: [usize; 2], is_transposed: bool, device: &latens::Device) -> Result<Tensor> {
    let shape = if is_transposed { [columns, rows + 3] } else { [rows, columns + 3] };
    let x = (noise(&shape, DType::F32, rows as u64, device)? * 4 - 2).round()?;
    let x = x.slice(s![.., 1..-2])?;
    if is_transposed { x.transpose(0, 1) } else { Ok(x) }
}

#[test]
fn thin_and_deep_products_are_exact_on_small_integers_in_every_layout() -> Result<()> {
    let device = device();
    let host = |x: &Tensor| x.to_ndarray::<f32>().map(|x| x.into_dimensionality::<Ix2>().unwrap());
    let sizes =
        [[2, 8300, 37], [7, 301, 4203], [531, 1030, 4], [13, 50_001, 14], [150, 700, 141], [5, 1, 9], [2, 3, 2]];
    for [m, k, n] in sizes {
        for layouts in 0..4 {
            let a = whole_matrix([m, k], layouts & 1 == 1, &device)?;
            let b = whole_matrix([k, n], layouts & 2 == 2, &device)?;
            let expected = Tensor::from_vec(Vec::from_iter(host(&a)?.dot(&host(&b)?)), [m, n], &device)?;
            for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
                let stored = |x: &Tensor, is_transposed: bool| match is_transposed {
                    true => x.transpose(0, 1)?.cast(dtype)?.transpose(0, 1),
                    false => x.cast(dtype),
                };
                let product = stored(&a, layouts & 1 == 1)?.matmul(&stored(&b, layouts & 2 == 2)?)?;
                assert!(doubles(&product)? == doubles(&expected.cast(dtype)?)?, "{dtype} {m} {k} {n} {layouts}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_dot_product_that_widens_half_floats_has_the_bits_of_one_of_their_copies() -> Result<()> {
    let device = device();
    let written = |x: Tensor| x.wait().map(|_| x);
    for dtype in [DType::F16, DType::BF16] {
        for len in [40, 576, 1024, 5157] {
            let a = written(noise(&[11, len], dtype, 0, &device)?)?;
            let b = written(noise(&[11, len], dtype, 1, &device)?)?;
            let copy = |x: &Tensor| Tensor::from_vec(x.cast(DType::F32)?.to_vec::<f32>()?, x.shape()?, &device);
            for b in [b.slice(s![0])?, b] {
                let expected = doubles(&copy(&a)?.vecdot(&copy(&b)?, -1)?)?;
                assert_eq!(doubles(&a.vecdot(&copy(&b)?, -1)?)?, expected);
                assert_eq!(doubles(&copy(&b)?.vecdot(&a, -1)?)?, expected);
                assert_eq!(doubles(&a.cast(DType::F32)?.vecdot(&b.cast(DType::F32)?, -1)?)?, expected);
            }
        }
    }
    Ok(())
}

#[test]
fn a_few_products_with_long_sums_are_exact_on_small_integers() -> Result<()> {
    let device = device();
    for (k, dtype) in [(4096, DType::F32), (2500, DType::F64)] {
        let integers = |count: usize, seed: usize| Vec::from_iter((0..count).map(|at| ((at * seed) % 7) as i32 - 3));
        let (a, b) = (integers(2 * k * 9, 5), integers(3 * k * 10, 3));
        let left = Tensor::from_vec(a.clone(), [2, 1, k, 9], &device)?.cast(dtype)?.matrix_transpose()?;
        let right = Tensor::from_vec(b.clone(), [3, k, 10], &device)?.cast(dtype)?;
        let element = |at: usize| {
            let (first, second, row, column) = (at / 270, at / 90 % 3, at / 10 % 9, at % 10);
            (0..k).map(|term| a[(first * k + term) * 9 + row] * b[(second * k + term) * 10 + column]).sum::<i32>()
        };
        assert_eq!(left.matmul(&right)?.cast(DType::I32)?.to_vec::<i32>()?, Vec::from_iter((0..540).map(element)));
    }
    Ok(())
}

#[test]
fn stacks_of_small_products_and_of_long_sums_agree_with_ndarray() -> Result<()> {
    let device = device();
    let sizes =
        [[50, 3, 16, 3], [50, 12, 12, 12], [9, 13, 13, 13], [3, 5, 3000, 9], [3, 5, 2053, 9], [3, 5, 2 * 1031, 9]];
    for ([count, m, k, n], dtype) in sizes.into_iter().zip([DType::F32, DType::F64].into_iter().cycle()) {
        let whole = |shape: &[usize], seed| (noise(shape, dtype, seed, &device)? * 3).round();
        let (a, b) = (whole(&[count, k, m], 0)?.matrix_transpose()?, whole(&[count, k, n], 1)?);
        let product = a.matmul(&b)?;
        let host = |x: &Tensor, at: usize| {
            x.slice(s![at])?.cast(DType::F64)?.to_ndarray::<f64>().map(|x| x.into_dimensionality::<Ix2>().unwrap())
        };
        for at in [0, count - 1] {
            assert!(host(&product, at)? == host(&a, at)?.dot(&host(&b, at)?), "{count} of {m} {k} {n}");
        }
    }
    Ok(())
}
