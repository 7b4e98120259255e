//! Making, asking about and reading tensors.

use std::collections::HashSet;
use std::fmt::Debug;
use std::hash::Hash;

use latens::linalg::{Eigh, Lstsq, Polar, PolarMethod, PolarOptions, Qr, Slogdet, Svd, Triangle};
use latens::ndarray::{Array, ShapeBuilder, array, s};
use latens::random::{Distribution, Replacement, Rng};
use latens::shard::{Mesh, MeshStats, Placement, World};
use latens::testing::pause;
use latens::{
    AsyncError, AsyncLevel, DType, Device, Element, Error, ErrorKind, Indexing, Keep, PadMode, Result, Side, Stats,
    Tensor, Unique, bf16, f16,
};

use crate::support::*;

#[test]
fn every_element_type_goes_there_and_back() -> Result<()> {
    fn round_trip<T: Element + PartialEq + Debug>(pair: [T; 2]) -> Result<()> {
        let device = device();
        for len in [0, 1, 8, 9, 449, 70_000, 9_000_001] {
            let values: Vec<T> = (0..len).map(|at: usize| pair[at.count_ones() as usize % 2]).collect();
            let x = Tensor::from_vec(values.clone(), [len], &device)?;
            assert!(x.dtype() == T::DTYPE && x.to_vec::<T>()? == values);
        }
        Ok(())
    }
    round_trip([true, false])?;
    round_trip([0_u8, 255])?;
    round_trip([i32::MIN, 1])?;
    round_trip([u32::MAX, 1])?;
    round_trip([i64::MIN, i64::MAX])?;
    round_trip([f16::MAX, f16::MIN_POSITIVE_SUBNORMAL])?;
    round_trip([bf16::MIN, bf16::ONE])?;
    round_trip([f32::MAX, 1e-45])?;
    round_trip([f64::MIN, 5e-324])
}

#[test]
fn tensors_are_made_from_scalars_arrays_slices_and_any_ndarray() -> Result<()> {
    let device = device();
    let described = |x: Result<Tensor>| x.map(|x| (x.shape().unwrap().to_vec(), x.dtype()));
    assert_eq!(described(Tensor::new(1.5, &device))?, (vec![], DType::F64));
    assert_eq!(described(Tensor::new([[[1, 2]; 3]; 4], &device))?, (vec![4, 3, 2], DType::I32));
    assert_eq!(described(Tensor::new(&[true, false][..], &device))?, (vec![2], DType::Bool));
    assert_eq!(described(Tensor::new(vec![[0_f32; 0]; 3], &device))?, (vec![3, 0], DType::F32));
    let fortran = Array::from_shape_vec((3, 4).f(), (0..12).collect()).unwrap();
    for view in [fortran.view(), fortran.t(), fortran.slice(s![..;-1, ..;2]), array![1, 2].broadcast((5, 2)).unwrap()] {
        assert_eq!(Tensor::new(view, &device)?.to_ndarray::<i32>()?, view.into_dyn());
    }
    assert_eq!(Tensor::new(&fortran, &device)?.to_vec::<i32>()?[..4], [0, 3, 6, 9]);
    fails(Tensor::from_vec(vec![1, 2, 3], [2, 2], &device), ErrorKind::Shape, &["3", "[2, 2]"]);
    Ok(())
}

#[test]
fn tensors_are_made_from_rules_in_every_dtype() -> Result<()> {
    everywhere(|device| {
        for dtype in DType::ALL {
            assert_eq!(doubles(&Tensor::eye(3, dtype, device)?)?, [1., 0., 0., 0., 1., 0., 0., 0., 1.]);
            assert_eq!(doubles(&Tensor::ones([], dtype, device)?.zeros_like()?)?, [0.]);
            assert_eq!(doubles(&Tensor::arange(0..2, dtype, device)?)?, [0., 1.]);
        }
        assert_eq!(Tensor::arange_step(5, -5, -3, DType::I32, device)?.to_vec::<i32>()?, [5, 2, -1, -4]);
        assert_eq!(Tensor::arange_step(0.0, 1.0, 0.25, DType::F32, device)?.to_vec::<f32>()?, [0., 0.25, 0.5, 0.75]);
        assert_eq!(
            Tensor::arange(i64::MAX - 2..i64::MAX, DType::I64, device)?.to_vec::<i64>()?,
            [i64::MAX - 2, i64::MAX - 1]
        );
        assert_eq!(Tensor::arange_step(0, 3, -1, DType::U8, device)?.shape()?, [0]);
        fails(Tensor::arange(0..257, DType::U8, device), ErrorKind::InvalidArgument, &["256"]);
        fails(Tensor::arange_step(0, 1, 0, DType::I32, device), ErrorKind::InvalidArgument, &[]);
        fails(Tensor::arange(0.0..f64::NAN, DType::F32, device), ErrorKind::InvalidArgument, &["NaN"]);
        Ok(())
    })
}

#[test]
fn asking_never_waits() -> Result<()> {
    let device = device();
    let _paused = pause(&device);
    let x = Tensor::ones([20, 3], DType::F16, &device)?.exp()?.transpose(0, -1)?;
    assert_eq!(
        (x.dtype(), x.device(), x.known_shape(), x.shape()?),
        (DType::F16, &device, Some(&[3, 20][..]), &[3, 20][..])
    );
    assert_eq!((x.dims()?, x.ndim()?, x.size()?, x.is_resident()), ([3, 20], 2, 60, false));
    assert_eq!(format!("{x:?}"), format!("Tensor([3, 20], f16, {device})"));
    fails(x.dims::<3>(), ErrorKind::Shape, &["[3, 20]"]);
    fails(x.item::<f32>(), ErrorKind::Shape, &["[3, 20]"]);
    fails(x.to_vec::<f32>(), ErrorKind::DType, &["f16", "f32"]);
    Ok(())
}

#[test]
fn an_item_is_read_as_any_type_that_holds_it_exactly() -> Result<()> {
    let device = device();
    let three = Tensor::new([[3.0]], &device)?;
    assert_eq!((three.item::<u8>()?, three.item::<usize>()?, three.item::<f16>()?), (3, 3, f16::from_f32(3.)));
    assert!(Tensor::new(f32::NAN, &device)?.item::<f64>()?.is_nan() && Tensor::new(1, &device)?.item::<bool>()?);
    fails(three.item::<bool>(), ErrorKind::DType, &[]);
    fails(Tensor::new(0.1, &device)?.item::<f32>(), ErrorKind::DType, &["0.1"]);
    fails(Tensor::new(-1, &device)?.item::<u32>(), ErrorKind::DType, &["-1"]);
    fails(Tensor::new(i64::MAX, &device)?.item::<f64>(), ErrorKind::DType, &[]);
    Ok(())
}

#[test]
fn reshape_takes_every_form_of_shape() -> Result<()> {
    let x = Tensor::arange(0..12, DType::I32, &device())?;
    let rows = 3_usize;
    let forms = [
        x.reshape([3, 4]),
        x.reshape([-1, 4]),
        x.reshape((rows, -1)),
        x.reshape(vec![rows, 4]),
        x.reshape(&[rows, 4][..]),
    ];
    for form in forms {
        assert_eq!(form?.shape()?, [3, 4]);
    }
    assert_eq!(x.max(Keep(0))?.reshape([])?.shape()?, [0; 0]);
    assert_eq!(
        x.reshape([3, 4])?.transpose(0, 1)?.reshape([2, 6])?.to_vec::<i32>()?,
        [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]
    );
    for lengths in [vec![5, -1], vec![-1, -1], vec![-2, -6], vec![0, -1], vec![i64::MAX, i64::MAX, 12]] {
        fails(x.reshape(lengths), ErrorKind::Shape, &["reshape"]);
    }
    fails(x.broadcast_to([3, 4]), ErrorKind::Shape, &["[12]", "[3, 4]"]);
    fails(x.transpose(0, 1), ErrorKind::Shape, &["axis 1"]);
    Ok(())
}

#[test]
fn public_types_have_the_common_traits() {
    fn shared<T: Clone + Debug + Send + Sync + Unpin + 'static>() {}
    fn key<T: Copy + Debug + Eq + Hash + Send + Sync>(values: [T; 2]) {
        assert_eq!(HashSet::from([values[0], values[1], values[0]]).len(), 2);
    }
    shared::<(Tensor, Device, Stats, Unique, Error, AsyncError, Rng, Distribution)>();
    shared::<(Polar, PolarOptions, Qr, Svd, Eigh, Lstsq, Slogdet, Mesh, MeshStats, World)>();
    key([DType::U8, DType::I32]);
    key([ErrorKind::Io, ErrorKind::Shape]);
    key([AsyncLevel::Sync, AsyncLevel::Checked]);
    key([Keep(0), Keep(1)]);
    key(latens::s![0, ..]);
    key([Indexing::Cartesian, Indexing::Matrix]);
    key([PadMode::Edge, PadMode::Wrap]);
    key([Side::Left, Side::Right]);
    key([Replacement::With, Replacement::Without]);
    key([Triangle::Lower, Triangle::Upper]);
    key([PolarMethod::Auto, PolarMethod::Svd]);
    key([Placement::Replicate, Placement::Shard(0)]);
}

/// The expected text is NumPy's.
#[test]
fn tensors_print_as_in_numpy() -> Result<()> {
    let device = device();
    assert_eq!(Tensor::new([[1.0, -2.5], [0.25, f64::NAN]], &device)?.to_string(), "[[ 1.   -2.5 ]\n [ 0.25   nan]]");
    assert_eq!(Tensor::new([1e-5, 1.5], &device)?.to_string(), "[1.0e-05 1.5e+00]");
    assert_eq!(Tensor::new([true, false], &device)?.to_string(), "[ True False]");
    assert_eq!(Tensor::arange(0..2000, DType::I32, &device)?.to_string(), "[   0    1    2 ... 1997 1998 1999]");
    assert_eq!(format!("{:.3} {}", Tensor::new([1.0 / 3.0], &device)?, Tensor::new(2_f32, &device)?), "[0.333] 2.0");
    Ok(())
}
