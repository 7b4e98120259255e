//! Draws from weighted categories.

use latens::random::{Replacement, Replacement::*, Rng};
use latens::{DType, Device, ErrorKind, Result, Tensor};

use super::fit::fits;
use crate::support::*;

fn draw(
    weights: &[f64],
    dtype: DType,
    (rows, k): (usize, usize),
    replacement: Replacement,
    device: &Device,
) -> Result<Vec<i64>> {
    let weights = Tensor::new(weights, device)?.cast(dtype)?.broadcast_to([rows, weights.len()])?;
    Rng::new(9).multinomial(&weights, k, replacement)?.to_vec()
}

#[test]
fn draws_fit_their_weights_and_never_take_a_zero() -> Result<()> {
    let device = device();
    for dtype in FLOATS {
        // Few categories, and enough for blocks with a ragged end.
        for (len, size) in [(5, (1, 60_000)), (5, (60_000, 1)), (2100, (15_000, 2))] {
            let (places, mut weights) = ([1, len / 2, len / 2 + 1, len - 1], vec![0.0; len]);
            places.iter().zip([3.0, 1.0, 0.5, 1.5]).for_each(|(&at, weight)| weights[at] = weight);
            let picks = draw(&weights, dtype, size, With, &device)?;
            let counts = places.map(|at| picks.iter().filter(|&&pick| pick == at as i64).count());
            assert_eq!(counts.iter().sum::<usize>(), picks.len());
            assert!(
                fits(&counts, &[0.5, 1.0 / 6.0, 1.0 / 12.0, 0.25])
                    && !fits(&counts, &[0.475, 1.0 / 6.0, 1.0 / 12.0, 0.275]),
                "{dtype} {len}"
            );
        }
    }
    Ok(())
}

#[test]
fn pairs_without_replacement_fit_at_any_scale() -> Result<()> {
    let device = device();
    let scales = [
        (DType::F16, 1.0),
        (DType::BF16, 1.0),
        (DType::F32, 2_f64.powi(125)),
        (DType::F32, 2_f64.powi(-127)),
        (DType::F64, 4e307),
        (DType::F64, 5e-324),
    ];
    for (dtype, scale) in scales {
        let weights = [1.0, 0.0, 2.0, 4.0];
        let mut counts = [0; 16];
        draw(&weights.map(|weight| weight * scale), dtype, (50_000, 2), Without, &device)?
            .chunks(2)
            .for_each(|pair| counts[(4 * pair[0] + pair[1]) as usize] += 1);
        let chance = |at: usize| {
            if at / 4 == at % 4 { 0.0 } else { weights[at / 4] / 7.0 * weights[at % 4] / (7.0 - weights[at / 4]) }
        };
        assert!(fits(&counts, &std::array::from_fn::<_, 16, _>(chance)), "{dtype} {scale:e}: {counts:?}");
    }
    Ok(())
}

#[test]
fn a_weight_of_zero_is_never_drawn_even_when_none_is_left() -> Result<()> {
    everywhere(|device| {
        let weights = [0.0, 3.0, 0.0, 1.0, 0.0];
        assert!(draw(&weights, DType::F32, (1, 1000), With, device)?.iter().all(|pick| [1, 3].contains(pick)));
        assert!(
            draw(&weights, DType::F32, (500, 2), Without, device)?
                .chunks(2)
                .all(|pair| pair == [1, 3] || pair == [3, 1])
        );
        fails(
            draw(&weights, DType::F32, (1, 3), Without, device),
            ErrorKind::InvalidArgument,
            &["row 0", "fewer than 3"],
        );
        Ok(())
    })
}

#[test]
fn a_bad_row_is_a_deferred_failure_that_names_it() -> Result<()> {
    let (device, mut rng) = (device(), Rng::new(0));
    for (len, k, replacement) in [(5, 2, With), (2100, 1, Without), (2100, 3, Without)] {
        let good = Tensor::ones([2, 3, len], DType::F32, &device)?;
        assert_eq!(rng.multinomial(&good, k, replacement)?.to_ndarray::<i64>()?.shape(), [2, 3, k]);
        for bad in [-1.0, f64::NAN, f64::INFINITY] {
            let picks = rng.multinomial(&good.slice_set(latens::s![1, 1.., -1], bad)?, k, replacement)?;
            fails(picks.wait(), ErrorKind::InvalidArgument, &["row 4 ", "negative, NaN or infinite", "deferred"]);
        }
        fails(
            rng.multinomial(&good.slice_set(latens::s![0, 2], 0)?, k, replacement)?.wait(),
            ErrorKind::InvalidArgument,
            &["row 2 "],
        );
    }
    fails(rng.multinomial(&Tensor::ones([2, 0], DType::F32, &device)?, 1, With), ErrorKind::Shape, &["[2, 0]"]);
    Ok(())
}

#[test]
fn long_rows_can_have_more_than_two_to_the_24_categories() -> Result<()> {
    let (device, len) = (device(), (1 << 24) + 3);
    let weights = Tensor::zeros([len], DType::F32, &device)?.slice_set(latens::s![-2..], 1)?;
    assert!(Rng::new(0).multinomial(&weights, 8, With)?.to_vec::<i64>()?.iter().all(|&pick| pick as usize >= len - 2));
    assert_eq!(Rng::new(0).multinomial(&weights, 2, Without)?.sum(..)?.item::<usize>()?, 2 * len - 3);
    Ok(())
}
