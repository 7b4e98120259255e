//! The refusals of `docs/limits.md`, at the limit and just past it. Those of loading are in `files/damage.rs`.

use latens::ErrorKind::{InvalidArgument, Io, OutOfMemory, Shape};
use latens::ndarray::arr0;
use latens::random::Rng;
use latens::shard::Mesh;
use latens::testing::simulate_error;
use latens::{DType, Device, Result, Tensor, einsum};

use crate::support::{device, fails};

/// A tensor that has failed, so that ops on it are recorded, but never run.
fn idle(shape: &[usize], device: &Device) -> Result<Tensor> {
    simulate_error(device)?.broadcast_to(shape)
}

#[test]
fn a_shape_has_32_axes_and_2_to_the_40_elements() -> Result<()> {
    let device = device();
    assert_eq!(Tensor::ones([1; 32], DType::F32, &device)?.sum(-1)?.item::<f32>()?, 1.0);
    fails(Tensor::zeros([1; 33], DType::F32, &device), Shape, &["33", "32"]);
    assert_eq!(idle(&[1 << 20, 1 << 20], &device)?.size()?, 1 << 40);
    fails(idle(&[(1 << 40) + 1], &device), OutOfMemory, &["2^40"]);
    fails(Tensor::zeros([0, 1 << 41], DType::F32, &device), OutOfMemory, &["2^40"]);
    fails(Tensor::zeros([usize::MAX, 2, 0], DType::F32, &device), Shape, &["overflows"]);
    fails(Tensor::new(arr0(1_u8).broadcast((1 << 40) + 1).unwrap(), &device), OutOfMemory, &["2^40"]);
    Ok(())
}

#[test]
fn long_axes_are_refused_by_the_ops_that_count_in_32_bits() -> Result<()> {
    let device = device();
    device.set_memory_limit(Some(1 << 20));
    assert_eq!(idle(&[1 << 31], &device)?.sort(0)?.shape()?, [1 << 31]);
    let long = idle(&[(1 << 31) + 1], &device)?;
    for refused in [long.sort(0), long.argsort(0), long.unique(), Rng::new(0).permutation((1 << 31) + 1, &device)] {
        fails(refused, Shape, &["2147483649", "2^31"]);
    }
    let (index, value) = (Tensor::new([0], &device)?, idle(&[1], &device)?);
    fails(idle(&[1 << 32], &device)?.scatter_add(&index, &value, 0), Shape, &["4294967296", "2^32"]);
    let counts = Tensor::new([1_i64 << 32], &device)?;
    fails(index.repeat_by(&counts, 0).and_then(|x| x.wait()), InvalidArgument, &["4294967296", "2^32"]);
    fails(idle(&[1 << 16, 1 << 15], &device)?.qr(), Shape, &["65536 by 32768", "2^31"]);
    Ok(())
}

#[test]
fn calls_that_would_record_without_end_are_refused() -> Result<()> {
    let (device, most) = (device(), 1 << 16);
    fails(idle(&[(1 << 20) + 1], &device)?.unstack(0), Shape, &["1048577", "2^20"]);
    let long = idle(&[1 << 40], &device)?;
    fails(long.diff(most + 1, 0), InvalidArgument, &["65537", "65536"]);
    assert_eq!(long.diff(1 << 40, 0)?.shape()?, [0]);
    let matrix = idle(&[2, 2], &device)?;
    assert_eq!(matrix.orthogonalize(32)?.shape()?, [2, 2]);
    fails(matrix.orthogonalize(33), InvalidArgument, &["33", "32"]);
    Ok(())
}

#[test]
fn einsum_takes_64_operands_of_32_letters() -> Result<()> {
    let device = device();
    let (two, deep) = (Tensor::new(2.0, &device)?, Tensor::ones([1; 32], DType::F64, &device)?);
    assert_eq!(einsum(&",".repeat(63), [&two; 64])?.item::<f64>()?, 2_f64.powi(64));
    fails(einsum(&",".repeat(64), [&two; 65]), InvalidArgument, &["65", "64"]);
    assert_eq!(einsum(&"i".repeat(32), [&deep])?.item::<f64>()?, 1.0);
    fails(einsum(&"i".repeat(33), [&deep]), InvalidArgument, &["33", "32"]);
    Ok(())
}

#[test]
fn a_mesh_has_256_local_devices_and_32_axes() -> Result<()> {
    let devices = vec![device(); 257];
    fails(Mesh::local(&devices, [257]), InvalidArgument, &["257", "256"]);
    assert_eq!(Mesh::local(&devices[..1], [1; 32])?.size(), 1);
    fails(Mesh::local(&devices[..1], [1; 33]), InvalidArgument, &["33", "32"]);
    fails(Mesh::local(&devices[..1], [(1 << 20) + 1]), InvalidArgument, &["1048577", "2^20"]);
    Ok(())
}

#[test]
fn long_names_past_a_safetensors_header_are_refused() -> Result<()> {
    let (folder, x) = (tempfile::tempdir()?, Tensor::new(1, &device())?);
    // JSON takes six bytes for this character.
    let named = [("\0".repeat(16_700_000), x)];
    fails(latens::io::save_safetensors(folder.path().join("x"), named), InvalidArgument, &["100000000"]);
    Ok(())
}

#[test]
#[cfg(unix)]
fn a_save_gives_up_on_a_loop_of_links() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("loop");
    std::os::unix::fs::symlink(&path, &path)?;
    fails(latens::io::save_npy(&path, &Tensor::new(1, &device())?), Io, &["symbolic links"]);
    Ok(())
}

#[test]
fn a_tensor_with_many_short_axes_prints_a_bounded_part() -> Result<()> {
    let device = device();
    device.set_memory_limit(Some(1 << 20));
    let print = |shape: &[usize]| Tensor::new(7_u8, &device)?.broadcast_to(shape).map(|x| x.to_string());
    // Three at each end of every axis, as in NumPy.
    assert_eq!(print(&[100; 6])?.matches('7').count(), 6_usize.pow(6));
    assert_eq!(print(&[7; 14])?.matches('7').count(), 6_usize.pow(6));
    let text = print(&[2; 32])?;
    assert_eq!((text.matches('7').count(), text.matches("...").count()), (1 << 16, 16));
    Ok(())
}

#[test]
fn the_largest_memory_limit_is_no_limit() -> Result<()> {
    let device = device();
    device.set_drop_enabled(true);
    device.set_memory_limit(Some(u64::MAX));
    assert_eq!(Tensor::arange(0..100, DType::I32, &device)?.sort(0)?.sum(..)?.item::<i64>()?, 4950);
    fails(Tensor::zeros([1 << 40], DType::F64, &device)?.wait(), OutOfMemory, &["8796093022208 bytes"]);
    Ok(())
}
