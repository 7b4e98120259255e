//! Bad arguments give errors, never a panic or a hang.

use latens::ErrorKind::{DType as WrongDType, Index, Internal, InvalidArgument, Shape};
use latens::{DType, PadMode, Result, Tensor, einsum, s};

use crate::support::{device, everywhere, fails};

#[test]
fn a_bad_axis_is_an_error() -> Result<()> {
    let x = Tensor::ones([2, 3], DType::F32, &device())?;
    let index = Tensor::zeros([2, 3], DType::I64, x.device())?;
    for axis in [2, -3, i64::MAX, i64::MIN] {
        let results = [
            x.sum(axis),
            x.var(axis),
            x.argmax(axis),
            x.cumsum(axis),
            x.softmax(axis),
            x.sort(axis),
            x.top_k(1, axis).map(|top| top.0),
            x.flip(axis),
            x.squeeze(axis),
            x.transpose(0, axis),
            x.moveaxis(0, axis),
            x.roll(1, axis),
            x.repeat(2, axis),
            x.diff(1, axis),
            x.take(&index, axis),
            x.take_along_axis(&index, axis),
            x.scatter_add(&index, &x, axis),
            x.vecdot(&x, axis),
            Tensor::concat([&x, &x], axis),
        ];
        for result in results {
            fails(result, Shape, &[&format!("axis {axis}")]);
        }
    }
    fails(x.sum([0, -2]), Shape, &["twice"]);
    fails(x.squeeze(0), Shape, &["length 1"]);
    fails(x.permute([0]), Shape, &["[2, 3]"]);
    Ok(())
}

#[test]
fn a_bad_slice_is_an_error() -> Result<()> {
    let x = Tensor::ones([2, 3], DType::I32, &device())?;
    fails(x.slice(s![..;0]), InvalidArgument, &["step"]);
    fails(x.slice(s![..., 0, ...]), InvalidArgument, &["..."]);
    fails(x.slice(s![0, 0, 0]), Shape, &["[2, 3]"]);
    for index in [3, -4, i64::MIN, i64::MAX] {
        fails(x.slice(s![0, index]), Index, &[&index.to_string()]);
        fails(x.slice_set(s![0, index], 1), Index, &[&index.to_string()]);
    }
    fails(x.slice_set(s![0], &x), Shape, &[]);
    fails(x.slice_set(s![0], 0.5), InvalidArgument, &["0.5"]);
    Ok(())
}

#[test]
fn operands_that_do_not_fit_are_an_error() -> Result<()> {
    let x = Tensor::ones([2, 3], DType::F32, &device())?;
    let y = x.matrix_transpose()?;
    fails(Tensor::concat([&x, &y], 0), Shape, &["[2, 3]", "[3, 2]"]);
    fails(Tensor::concat([&x, &x.flatten()?], 1), Shape, &["[2, 3]", "[6]"]);
    fails(Tensor::stack([&x, &y], 0), Shape, &["[2, 3]", "[3, 2]"]);
    fails(Tensor::concat(Vec::<Tensor>::new(), 0), InvalidArgument, &["at least one"]);
    fails(Tensor::broadcast_shapes([[2, 3], [3, 2]]), Shape, &["[2, 3]", "[3, 2]"]);
    fails(x.tensordot(&y, 0, 0), Shape, &["[2]", "[3]"]);
    fails(x.pad([(1, 1)], 0), Shape, &["2 pairs"]);
    fails(x.split::<2>(1), Shape, &["equal parts"]);
    fails(x.slice(s![..0])?.argmax(0), Shape, &[]);
    fails(x.take(&x, 0), WrongDType, &["integers"]);
    fails(x.masked_select(&x), WrongDType, &["bool"]);
    fails(einsum("ij,ij", [&x, &y]), Shape, &["lengths"]);
    fails(einsum("ii", [x.slice(s![..1])?]), Shape, &["lengths"]);
    Ok(())
}

#[test]
fn a_bad_index_or_count_on_the_device_is_an_error() -> Result<()> {
    everywhere(|device| {
        let x = Tensor::new([1.0_f32, 2.0, 3.0], device)?;
        let read = |result: Result<Tensor>| result?.to_vec::<f32>();
        for bad in [-4, i64::MIN, i64::MAX] {
            let index = Tensor::new([0, bad, 1], device)?;
            fails(read(x.take(&index, 0)), Index, &[&bad.to_string()]);
            fails(read(x.scatter_add(&index, &x, 0)), Index, &[&bad.to_string()]);
            fails(read(index.one_hot(3, DType::F32)), Index, &[&bad.to_string()]);
            fails(read(x.repeat_by(&index, 0)), InvalidArgument, &[&bad.to_string()]);
        }
        Ok(())
    })
}

#[test]
fn extreme_counts_are_an_error() -> Result<()> {
    let (device, dtype) = (&device(), DType::F32);
    let (x, index) = (Tensor::ones([2, 3], dtype, device)?, Tensor::zeros([2], DType::I64, device)?);
    for huge in [usize::MAX, usize::MAX / 2 + 1, 1 << 62] {
        let results = [
            x.repeat(huge, 0),
            x.tile([huge, huge]),
            x.pad([(huge, huge), (0, 0)], 0),
            x.pad_with([(0, 0), (huge, 1)], PadMode::Reflect),
            x.broadcast_to([huge, 2, 3]),
            x.reshape([huge, huge]),
            x.top_k(huge, 0).map(|top| top.0),
            index.one_hot(huge, dtype),
            Tensor::eye(huge, dtype, device),
            Tensor::eye_with([0, huge], 0, dtype, device),
            Tensor::arange(0..huge, dtype, device),
            Tensor::linspace(0, 1, huge, dtype, device),
        ];
        for (at, result) in results.into_iter().enumerate() {
            assert!(result.is_err_and(|error| error.kind() != Internal), "call {at} with {huge}");
        }
    }
    assert!(x.tile([1; 100]).is_err());
    assert!(Tensor::arange(i64::MIN..i64::MAX, DType::I64, device).is_err());
    fails(Tensor::arange_step(0, 1, 0, dtype, device), InvalidArgument, &["by 0"]);
    fails(Tensor::arange(0.0..f64::NAN, dtype, device), InvalidArgument, &[]);
    fails(Tensor::arange(0..257, DType::U8, device), InvalidArgument, &["256"]);
    Ok(())
}

#[test]
fn extreme_offsets_clamp_or_wrap() -> Result<()> {
    let x = Tensor::new([[1, 2, 3]], &device())?;
    assert_eq!(x.roll(i64::MIN, 1)?.to_vec::<i32>()?, [3, 1, 2]);
    assert_eq!(x.tril(i64::MIN)?.to_vec::<i32>()?, [0, 0, 0]);
    assert_eq!(x.triu(i64::MIN)?.to_vec::<i32>()?, [1, 2, 3]);
    assert_eq!(x.slice(s![0, i64::MAX..=i64::MIN;i64::MIN])?.to_vec::<i32>()?, [3]);
    assert_eq!(x.slice(s![0, ..=usize::MAX;usize::MAX])?.to_vec::<i32>()?, [1]);
    assert_eq!(x.diff(usize::MAX, 1)?.shape()?, [1, 0]);
    let empty = Tensor::zeros([0, 1 << 30], DType::I32, x.device())?;
    assert_eq!(empty.diff((1 << 30) - 1, 1)?.shape()?, [0, 1]);
    Ok(())
}

#[test]
fn a_malformed_equation_is_an_error() -> Result<()> {
    let x = Tensor::ones([2, 2], DType::F32, &device())?;
    for equation in ["ij,jk", "i1", "ij->k", "ij->ii", "i..j", "......", "ij->i->j", "ij-", "ié", "...->"] {
        fails(einsum(equation, [&x]), InvalidArgument, &[]);
    }
    let (mut rng, pieces) = (fastrand::Rng::with_seed(1), ["i", "j", "k", "ij", ",", "->", "...", ".", " ", "-", "é"]);
    let operands = [x.clone(), x.slice(s![0])?, x.slice(s![0, 0])?, x.slice(s![..0])?, x.slice(s![NewAxis])?];
    let mut accepted = 0;
    for _ in 0..20_000 {
        let equation: String = (0..rng.usize(..7)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
        let chosen: Vec<_> = (0..rng.usize(..3)).map(|_| &operands[rng.usize(..operands.len())]).collect();
        match einsum(&equation, chosen) {
            Ok(_) => accepted += 1,
            Err(error) => assert!(matches!(error.kind(), InvalidArgument | Shape), "{equation:?}: {error}"),
        }
    }
    assert!(accepted > 100, "only {accepted} equations were well formed");
    Ok(())
}
