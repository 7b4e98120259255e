//! Element-wise ops, casts and promotion.

use latens::{DType, ErrorKind, Result, Tensor, bf16, f16};

use crate::support::*;

#[test]
fn integer_division_floors_and_wraps() -> Result<()> {
    everywhere(|device| {
        let (a, b) = (Tensor::new([-9, 9, i32::MIN, 5], device)?, Tensor::new([4, -4, -1, 7], device)?);
        assert_eq!(a.floor_div(&b)?.to_vec::<i32>()?, [-3, -3, i32::MIN, 0]);
        assert_eq!((&a % &b).to_vec::<i32>()?, [3, -3, 0, 5]);
        assert_eq!((&a / (&b % 7)).to_vec::<f32>()?, [-2.25, 3.0, i32::MIN as f32 / 6.0, f32::INFINITY]);
        assert_eq!((Tensor::new([200_u8, 3], device)? * 2 - 7).to_vec::<u8>()?, [137, 255]);
        assert_eq!((-Tensor::new([i64::MIN, 1], device)?).to_vec::<i64>()?, [i64::MIN, -1]);
        Ok(())
    })
}

#[test]
fn integer_division_by_zero_and_negative_powers_fail_and_name_the_position() -> Result<()> {
    everywhere(|device| {
        let refused = |result: Result<Tensor>, words: &[&str]| {
            fails(result.and_then(|result| result.wait()), ErrorKind::InvalidArgument, words);
        };
        let x = Tensor::new([[5, 6, 7], [8, 9, 10]], device)?;
        let y = Tensor::new([[1, 2, 3], [-1, 0, 0]], device)?;
        refused(x.floor_div(&y), &["floor_div", "division by zero", "position 4", "[1, 1]"]);
        refused(Ok(&x % &y), &["position 4"]);
        refused(Ok(&x * 2 % &y), &["position 4"]);
        refused(Ok(7 % (&y * 2)), &["position 4"]);
        refused(Ok(&x * 2 % 0), &["division by zero"]);
        refused(x.cast(DType::U8)?.floor_div(y.masked_select(&y.ge(2)?)?.pad([(0, 1)], 0)?), &["position 2"]);
        refused(x.pow(&y), &["negative", "position 3"]);
        assert_eq!((x.slice(latens::s![..0])? % 0).shape()?, [0, 3]);
        assert_eq!(x.floor_div(y.maximum(1)?)?.to_vec::<i32>()?, [5, 3, 2, 8, 9, 10]);
        assert!((x.cast(DType::F32)? % 0).isnan()?.all(..)?.item::<bool>()?);
        Ok(())
    })
}

#[test]
fn a_scalar_divisor_that_is_not_zero_needs_no_check() -> Result<()> {
    let x = Tensor::new(vec![7; 100], &device())?;
    let has_check = |y: Tensor| {
        Result::<_>::Ok(format!("{:#}", y.explain()?).contains(if x.device().is_cuda() { "report(" } else { "check(" }))
    };
    assert!(has_check(&x % &x)?);
    x.device().sync()?;
    assert!(!has_check((&x % 3).floor_div(2)?.pow(100)?)?);
    Ok(())
}

#[test]
fn casts_convert_as_rust_does() -> Result<()> {
    let values = [-1e30, -2.7, -0.0, 0.9, 255.5, 3e9, 1e19, f64::NAN];
    everywhere(|device| {
        for x in [Tensor::new(values, device)?, Tensor::new(values.map(|x| x as f32), device)?] {
            assert_eq!(x.cast(DType::U8)?.to_vec::<u8>()?, values.map(|x| x as u8));
            assert_eq!(x.cast(DType::I32)?.to_vec::<i32>()?, values.map(|x| x as i32));
            assert_eq!(x.cast(DType::U32)?.to_vec::<u32>()?, values.map(|x| x as u32));
            assert_eq!(x.cast(DType::I64)?.to_vec::<i64>()?, values.map(|x| x as i64));
            assert_eq!(x.cast(DType::Bool)?.to_vec::<bool>()?, values.map(|x| x != 0.0));
        }
        assert_eq!(Tensor::new([-1_i64, 1 << 32 | 7], device)?.cast(DType::U32)?.to_vec::<u32>()?, [u32::MAX, 7]);
        Ok(())
    })
}

#[test]
fn narrowing_to_sixteen_bits_rounds_once() -> Result<()> {
    everywhere(|device| {
        // Just above a tie. Going through the nearest f32 would make it one, and round it down.
        let above = |tie: f64| Tensor::new(tie + 1e-9, device);
        assert_eq!(above(2049.0)?.cast(DType::F16)?.item::<f16>()?, f16::from_f32(2050.));
        assert_eq!(above(257.0)?.cast(DType::BF16)?.item::<bf16>()?, bf16::from_f32(258.));
        assert_eq!(Tensor::new((257 << 20) + 1, device)?.cast(DType::BF16)?.item::<i32>()?, 258 << 20);
        assert_eq!(Tensor::full([], 2049.0 + 1e-9, DType::F16, device)?.item::<i32>()?, 2050);
        Ok(())
    })
}

#[test]
fn dtypes_promote_as_in_pytorch() -> Result<()> {
    use DType::*;
    let device = device();
    let of = |dtype| Tensor::ones([2], dtype, &device).unwrap();
    let pairs = [(Bool, U8, U8), (U8, I32, I32), (I32, U32, I64), (I64, F16, F16), (F16, BF16, F32), (F32, F64, F64)];
    for (a, b, expected) in pairs {
        assert_eq!([(of(a) + of(b)).dtype(), (of(b) * of(a)).dtype()], [expected; 2]);
    }
    let with_scalars =
        [of(F16) * 2.5, of(U8) + 1, of(I32) * 0.5, 1 + of(Bool), of(I64) / 2, of(Bool) | true, of(U32) + 3_usize];
    assert_eq!(with_scalars.map(|x| x.dtype()), [F16, U8, F32, I64, F32, Bool, U32]);
    assert_eq!(
        [of(I32).exp()?, of(Bool).sum(..)?, of(I64).mean(..)?, of(U8).max(..)?].map(|x| x.dtype()),
        [F32, I64, F32, U8]
    );
    assert_eq!((of(Bool) + of(Bool)).to_vec::<bool>()?, [true; 2]);
    for bad in [of(Bool) - of(Bool), -of(Bool), !of(F32), of(F32) & 1] {
        fails(bad.wait(), ErrorKind::DType, &[]);
    }
    fails(of(F32).select(1, 0), ErrorKind::DType, &["bool"]);
    Ok(())
}

#[test]
fn a_scalar_that_does_not_fit_is_refused_but_can_be_compared_with() -> Result<()> {
    everywhere(|device| {
        let x = Tensor::new([0_u8, 255], device)?;
        fails((&x + 256).wait(), ErrorKind::InvalidArgument, &["u8", "256"]);
        fails(Tensor::full([2], 0.5, DType::I32, device), ErrorKind::InvalidArgument, &["0.5"]);
        assert_eq!((x.gt(-1)? & x.lt(256)? & x.ne(usize::MAX)?).to_vec::<bool>()?, [true; 2]);
        Ok(())
    })
}

#[test]
fn transcendental_functions_are_within_four_units_in_the_last_place() -> Result<()> {
    type Pair = (fn(&Tensor) -> Result<Tensor>, fn(f64) -> f64);
    let functions: [Pair; 4] =
        [(Tensor::exp, f64::exp), (Tensor::log, f64::ln), (Tensor::tanh, f64::tanh), (Tensor::sqrt, f64::sqrt)];
    let (device, mut rng) = (device(), fastrand::Rng::with_seed(0));
    let mut values = vec![0.0, -0.0, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 5e-324, 1e-44, 88.7, 709.7];
    values.extend((0..20_000).map(|at| (2.0 * rng.f64() - 1.0) * [1.5, 20.0, 110.0, 750.0][at % 4]));
    values.extend(
        (0..20_000)
            .map(|at| rng.f64() * 2_f64.powi(if at % 2 == 0 { rng.i32(-150..128) } else { rng.i32(-1070..1023) })),
    );
    for (dtype, tiny, huge) in
        [(DType::F32, f32::MIN_POSITIVE.into(), f32::MAX.into()), (DType::F64, f64::MIN_POSITIVE, f64::MAX)]
    {
        let x = Tensor::new(&values, &device)?.cast(dtype)?;
        for (ours, reference) in functions {
            for (x, got) in doubles(&x)?.into_iter().zip(doubles(&ours(&x)?)?) {
                let want = Some(reference(x)).filter(|want| want.abs() <= huge).unwrap_or(reference(x) * f64::INFINITY);
                let is_close = (got - want).abs() <= 4.0 * epsilon(dtype) * want.abs().max(tiny) && want.is_finite();
                assert!(
                    is_close || got == want || (got.is_nan() && want.is_nan()),
                    "{dtype} {x:e}: {got:e} is not {want:e}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn products_are_rounded_before_they_are_added() -> Result<()> {
    everywhere(|device| {
        let x = Tensor::new([1.0 + f32::EPSILON; 20], device)?;
        assert_eq!((&x * &x - (1.0 + 2.0 * f32::EPSILON)).to_vec::<f32>()?, [0.0; 20]);
        Ok(())
    })
}

#[test]
fn a_maximum_is_the_same_in_either_order() -> Result<()> {
    everywhere(|device| {
        for dtype in FLOATS {
            let of = |values: [f64; 3]| Tensor::new(values, device)?.cast(dtype);
            let (a, b) = (of([0.0, f64::NAN, 1.0])?, of([-0.0, 3.0, 2.0])?);
            for (a, b) in [(&a, &b), (&b, &a)] {
                assert_eq!(bits(&a.maximum(b)?)?, bits(&of([0.0, f64::NAN, 2.0])?)?);
                assert_eq!(bits(&a.minimum(b)?)?, bits(&of([-0.0, f64::NAN, 1.0])?)?);
            }
        }
        Ok(())
    })
}

#[test]
fn integers_are_divided_by_a_power_of_two_as_by_any_other_number() -> Result<()> {
    everywhere(|device| {
        let numbers = Vec::from_iter((-128..=127_i64).chain([i64::MIN, i64::MAX]));
        for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_integer() && *dtype != DType::U64) {
            let x = Tensor::new(numbers.clone(), device)?.cast(dtype)?;
            let host = x.cast(DType::I64)?.to_vec::<i64>()?;
            for divisor in [1, 2, 6, 64] {
                let (quotients, rests) = (x.floor_div(divisor)?, x.clone() % divisor);
                assert_eq!([quotients.dtype(), rests.dtype()], [dtype; 2]);
                let wide = |x: Tensor| x.cast(DType::I64)?.to_vec::<i64>();
                assert_eq!(wide(quotients)?, Vec::from_iter(host.iter().map(|x| x.div_euclid(divisor))), "{dtype}");
                assert_eq!(wide(rests)?, Vec::from_iter(host.iter().map(|x| x.rem_euclid(divisor))), "{dtype}");
            }
        }
        Ok(())
    })
}
