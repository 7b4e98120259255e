//! `scatter_add`, at shapes that reach each way in which a device keeps its sums.

use latens::{DType, Device, Result, Tensor, s};

use crate::support::*;

/// Terms and bins. A GPU sums these within one block; in each block's shared memory; and in global memory.
const SIZES: [(usize, usize); 3] = [(300, 20), (40_000, 20), (40_000, 20_000)];

/// Seeded whole numbers from `-bound` to below `bound`, in runs of `run` equal ones.
fn whole_numbers(count: usize, bound: usize, run: usize, seed: u64) -> Vec<i64> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let draws = std::iter::repeat_with(|| rng.i64(-(bound as i64)..bound as i64));
    draws.flat_map(|number| std::iter::repeat_n(number, run)).take(count).collect()
}

/// The sums of `terms` at `index`, onto the zero that changes none.
fn scattered(bins: usize, index: Vec<i32>, terms: Vec<f64>, dtype: DType, device: &Device) -> Result<Vec<f64>> {
    let (index, terms) = (Tensor::new(index, device)?, Tensor::new(terms, device)?.cast(dtype)?);
    doubles(&Tensor::full([bins], -0.0, dtype, device)?.scatter_add(&index, &terms, 0)?)
}

#[test]
fn whole_numbers_are_summed_exactly_at_every_shape() -> Result<()> {
    let device = device();
    // The shape of the terms, and the bins along their middle axis.
    let cases = [
        ([1, 1, 1], 1),
        ([1, 5000, 1], 3),
        ([700, 9, 1], 5),
        ([130, 8200, 1], 4096),
        ([3, 40, 5], 7),
        ([1, 140_001, 1], 1000),
        ([2, 140_001, 3], 11),
        ([1, 30_001, 1], 50_000),
        ([2, 3001, 3], 5000),
        ([2, 300, 70], 40),
        ([2, 0, 3], 4),
        ([1, 0, 1], 20_000),
        // A GPU's block takes more than its usual shared memory for these.
        ([1, 330_001, 1], 2500),
        ([2, 5000, 1], 9000),
    ];
    for (seed, (shape @ [outer, count, inner], bins)) in (0..).zip(cases) {
        let total = outer * count * inner;
        for (is_shared, is_single) in [(true, false), (false, false), (false, true)] {
            let run = [1, 5, 70][(seed as usize + usize::from(is_shared)) % 3];
            let picks = whole_numbers(if is_shared { count } else { total }, bins, run, seed);
            let terms = if is_single { vec![-3] } else { whole_numbers(total, 100, 1, seed + 100) };
            let mut expected = vec![1.0; outer * bins * inner];
            for at in 0..total {
                let bin = picks[if is_shared { at / inner % count } else { at }].rem_euclid(bins as i64) as usize;
                expected[(at / inner / count * bins + bin) * inner + at % inner] += terms[at % terms.len()] as f64;
            }
            let index = Tensor::from_vec(picks, if is_shared { &shape[1..2] } else { &shape }, &device)?;
            let index = index.cast(if seed % 2 == 0 { DType::I32 } else { DType::I64 })?;
            let terms = Tensor::from_vec(terms, if is_single { &[][..] } else { &shape }, &device)?;
            for dtype in [DType::I32, DType::I64, DType::F32, DType::F64] {
                let sums =
                    Tensor::ones([outer, bins, inner], dtype, &device)?.scatter_add(&index, &terms.cast(dtype)?, 1)?;
                assert!(doubles(&sums)? == expected, "{shape:?} into {bins}, {dtype}, {is_shared} {is_single}");
            }
        }
    }
    Ok(())
}

#[test]
fn integers_wrap() -> Result<()> {
    let device = device();
    for (count, bins) in SIZES {
        let index = whole_numbers(count, bins, 1, 0);
        let terms = whole_numbers(count, 1 << 62, 1, 1);
        let mut expected = vec![0_i64; bins];
        for (at, term) in index.iter().zip(&terms) {
            let sum = &mut expected[at.rem_euclid(bins as i64) as usize];
            *sum = sum.wrapping_add(*term);
        }
        let (index, terms) = (Tensor::new(index, &device)?, Tensor::new(terms, &device)?);
        let sums = |dtype| Tensor::zeros([bins], dtype, &device)?.scatter_add(&index, &terms.cast(dtype)?, 0);
        assert!(sums(DType::I64)?.to_vec::<i64>()? == expected);
        assert!(sums(DType::U32)?.to_vec::<u32>()? == Vec::from_iter(expected.iter().map(|&sum| sum as u32)));
    }
    Ok(())
}

#[test]
fn each_sum_keeps_its_own_range_and_special_values() -> Result<()> {
    let (device, infinity) = (device(), f64::INFINITY);
    let ranges = [(DType::F32, f32::MAX.into(), f32::from_bits(1).into()), (DType::F64, f64::MAX, f64::from_bits(1))];
    for (dtype, most, least) in ranges {
        let (normal, above_one) = (least / epsilon(dtype), 1.0 + epsilon(dtype));
        let cases: [(&[f64], f64); 16] = [
            (&[], -0.0),
            (&[-0.0, -0.0], -0.0),
            (&[-0.0, 0.0], 0.0),
            (&[-1.5, 1.5], 0.0),
            (&[-above_one], -above_one),
            (&[least, 4.0 * least, -2.0 * least], 3.0 * least),
            (&[normal, -least], normal - least),
            (&[most], most),
            (&[most / 2.0, -most, least], -most / 2.0),
            (&[most, most], infinity),
            (&[1.0, infinity, -most, infinity], infinity),
            (&[-infinity, most], -infinity),
            (&[infinity, 1.0, -infinity], f64::NAN),
            (&[1.0, f64::NAN], f64::NAN),
            (&[-f64::NAN, infinity], f64::NAN),
            (&[1.0, -epsilon(dtype) / 2.0], 1.0 - epsilon(dtype) / 2.0),
        ];
        for (count, bins) in SIZES {
            let (mut index, mut terms) = (vec![-1; count], vec![1.0; count]);
            for (bin, (own, _)) in cases.iter().enumerate() {
                for (number, &term) in own.iter().enumerate() {
                    let at = number * count / 4 + bin;
                    (index[at], terms[at]) = (bin as i32, term);
                }
            }
            for (got, (own, want)) in scattered(bins, index, terms, dtype, &device)?.into_iter().zip(cases) {
                let is_same = got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan());
                assert!(is_same, "{own:?} gave {got:e} in {dtype}, among {count} terms in {bins} bins");
            }
        }
    }
    Ok(())
}

/// The most terms take three integers for each `F64` sum on a GPU.
#[test]
fn long_very_many_small_terms_are_not_lost_beside_a_large_one() -> Result<()> {
    let device = device();
    let longest = if device.is_cuda() { (1 << 24) + 1 } else { 1 << 21 };
    for (count, bins) in [(5000, 2), (1 << 19, 2), (longest, 2), (longest, 20_000)] {
        for dtype in [DType::F32, DType::F64] {
            // Together they come to about 40 ulps of the large one.
            let small = f64::from((40.0 * epsilon(dtype) / count as f64) as f32);
            let mut terms = vec![small; count];
            terms[0] = 1.0;
            let (got, want) =
                (scattered(bins, vec![1; count], terms, dtype, &device)?[1], 1.0 + small * (count - 1) as f64);
            assert!((got - want).abs() <= 2.0 * epsilon(dtype), "{count} terms of {dtype}: {got} is not {want}");
        }
    }
    Ok(())
}

#[test]
fn a_column_has_the_bits_that_it_has_alone() -> Result<()> {
    let device = device();
    for (count, bins) in [(300, 20), (140_000, 20), (20_000, 1500)] {
        let index = Tensor::new(whole_numbers(count, bins, 1, 0), &device)?;
        let terms = (noise(&[count, 5], DType::F64, 1, &device)? * 9).sinh()?;
        let together = Tensor::zeros([bins, 5], DType::F64, &device)?.scatter_add(&index, &terms, 0)?;
        let alone =
            Tensor::zeros([bins, 1], DType::F64, &device)?.scatter_add(&index, &terms.slice(s![.., 3..4])?, 0)?;
        assert!(bits(&alone)? == bits(&together.slice(s![.., 3..4])?)?, "{count} terms in {bins} bins");
    }
    Ok(())
}
