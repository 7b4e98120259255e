//! Each path that attention of 16-bit floats can take on a GPU, at the edges of its tiles.

use std::thread;

use latens::DType::{BF16, F16, F32};
use latens::nn::{self, AttentionOptions};
use latens::{DType, Result, Tensor, s};

use super::Arrangement::{self, ColumnMajor, Reversed, RowMajor, TokensFirst};
use super::{Case, Mask, check, formula, tolerance};
use crate::networks::{assert_near, random, with_gradients};
use crate::support::{bits, device, doubles, is_child, rerun};

/// Runs `test`, and on a GPU runs it again with the kernels of `mma.sync` and with those that use no tensor cores.
fn on_every_path(name: &str, test: impl FnOnce() -> Result<()>) -> Result<()> {
    let name = &format!("networks::attention::paths::{name}");
    thread::scope(|scope| {
        if device().is_cuda() && !is_child() {
            for architecture in ["80", "75"] {
                scope.spawn(move || rerun(name, 1, &[("LATENS_TEST_ARCHITECTURE", architecture)]));
            }
        }
        test()
    })
}

fn causal() -> AttentionOptions {
    AttentionOptions::default().causal(true)
}

fn all_bits(all: &[Tensor]) -> Result<Vec<Vec<u64>>> {
    all.iter().map(bits).collect()
}

#[test]
fn an_older_gpus_kernels_can_be_forced() -> Result<()> {
    on_every_path("an_older_gpus_kernels_can_be_forced", || {
        let Ok(architecture) = std::env::var("LATENS_TEST_ARCHITECTURE") else { return Ok(()) };
        let x = random(&[1, 1, 20, 64], BF16, 0, &device())?;
        let source = format!("{:#}", nn::attention(&x, &x, &x, &causal())?.explain()?);
        assert!(!source.contains("wgmma.mma_async"));
        assert_eq!(source.contains("mma.sync.aligned"), architecture == "80");
        Ok(())
    })
}

/// Checks one set of kernels at lengths that give whole tiles, ragged ones, rows that see nothing, more units of work
/// than a GPU has multiprocessors, and few queries with and without splits.
fn check_lengths(
    sizes: [usize; 2],
    dtype: DType,
    mask: Mask,
    has_axes: [bool; 5],
    arrangement: Arrangement,
) -> Result<()> {
    let device = device();
    let lengths = [
        ([1, 2, 3], 5, 65, true, Some(0.1)),
        ([2, 1, 2], 70, 7, true, Some(-0.2)),
        ([2, 1, 4], 1, 1300, true, None),
        ([1, 1, 1], 700, 700, true, None),
        ([1, 2, 3], 150, 530, true, None),
        ([3, 100, 1], 12, 140, false, None),
    ];
    // The CPU's tiles have tests of their own.
    for &(counts, queries, keys, is_causal, scale) in &lengths[..if device.is_cuda() { lengths.len() } else { 2 }] {
        let arrangements = [arrangement; 4];
        check(&Case { counts, queries, keys, sizes, dtype, is_causal, scale, mask, has_axes, arrangements }, &device)?;
    }
    Ok(())
}

const ALL_AXES: [bool; 5] = [true; 5];
const PADDING: [bool; 5] = [true, false, false, true, true];
const SHARED_KEYS: [bool; 5] = [false, true, true, true, false];

macro_rules! agreements {
    ($($name:ident: $($argument:expr),*;)*) => {$(
        #[test]
        fn $name() -> Result<()> {
            on_every_path(stringify!($name), || check_lengths($($argument),*))
        }
    )*};
}

agreements! {
    heads_of_64_agree_with_the_formula: [64, 64], BF16, Mask::None, ALL_AXES, RowMajor;
    heads_of_128_agree_with_the_formula: [128, 128], F16, Mask::None, SHARED_KEYS, RowMajor;
    padded_texts_agree_with_the_formula: [32, 32], BF16, Mask::Flags, PADDING, RowMajor;
    odd_heads_with_flags_agree_with_the_formula: [100, 75], F16, Mask::Flags, ALL_AXES, TokensFirst;
    unequal_heads_agree_with_the_formula: [216, 136], BF16, Mask::Bias, SHARED_KEYS, RowMajor;
    the_longest_heads_agree_with_the_formula: [256, 256], F16, Mask::Bias, ALL_AXES, ColumnMajor;
    the_shortest_heads_agree_with_the_formula: [3, 1], BF16, Mask::Flags, PADDING, Reversed;
}

#[test]
fn runs_strides_and_the_rest_of_the_batch_change_no_bit() -> Result<()> {
    on_every_path("runs_strides_and_the_rest_of_the_batch_change_no_bit", || {
        let device = device();
        let heads = if device.is_cuda() { 40 } else { 1 };
        let results = |inputs: &[Tensor]| with_gradients(inputs, |x| nn::attention(&x[0], &x[1], &x[1], &causal()));
        for queries in [1, 200] {
            let strided = [
                TokensFirst.random([2, 2 * heads, queries, 64], BF16, 0, &device)?,
                Reversed.random([2, heads, 600, 64], BF16, 1, &device)?,
            ];
            let inputs = [strided[0].contiguous()?, strided[1].contiguous()?];
            let whole = results(&inputs)?;
            let expected = all_bits(&whole)?;
            assert!(all_bits(&results(&inputs)?)? == expected && all_bits(&results(&strided)?)? == expected);
            let first = |all: &[Tensor]| all.iter().map(|x| x.slice(s![..1])).collect::<Result<Vec<_>>>();
            assert!(all_bits(&results(&first(&inputs)?)?)? == all_bits(&first(&whole)?)?);
        }
        Ok(())
    })
}

#[test]
fn huge_scores_and_biases_keep_their_weights() -> Result<()> {
    on_every_path("huge_scores_and_biases_keep_their_weights", || {
        let device = device();
        for queries in [1, 140] {
            let of = |tokens, seed| random(&[1, 1, tokens, 64], BF16, seed, &device);
            let (q, k, v) = (of(queries, 0)?, of(600, 1)?, of(600, 2)?);
            let wide = |x: &Tensor| x.cast(DType::F64);
            // Each row of the first picks one key. The second's bias swamps every score, so its rows are even means.
            let least = AttentionOptions::default().mask(&Tensor::new(f32::MIN, &device)?);
            for (q, options, scale) in [(&q * 1e12, AttentionOptions::default(), 0.125), (q, least, 0.0)] {
                let got = with_gradients(std::slice::from_ref(&v), |v| nn::attention(&q, &k, &v[0], &options))?;
                let no_bias = Tensor::new(0.0, &device)?;
                let expected =
                    with_gradients(&[wide(&v)?], |v| formula([&wide(&q)?, &wide(&k)?, &v[0]], &no_bias, scale))?;
                assert_near("the result", &got[0], &expected[0], tolerance(BF16))?;
                assert_near("the gradient", &got[1], &expected[1], tolerance(BF16))?;
            }
        }
        Ok(())
    })
}

#[test]
fn a_hidden_key_may_be_nan_and_a_seen_one_spreads_it() -> Result<()> {
    on_every_path("a_hidden_key_may_be_nan_and_a_seen_one_spreads_it", || {
        let device = device();
        let ones = |tokens| Tensor::ones([tokens, 64], BF16, &device);
        for (queries, keys) in [(4, 2), (4, 600), (300, 200)] {
            let k = Tensor::concat([ones(keys - 1)?, ones(1)? * f64::NAN], 0)?;
            let y = doubles(&nn::attention(&ones(queries)?, &k, &ones(keys)?, &causal())?.slice(s![.., 0])?)?;
            let expected = Vec::from_iter((1..queries).map(|row| f64::from(row + keys > queries)));
            assert!(y[..queries - 1] == expected && y[queries - 1].is_nan(), "{y:?}");
        }
        Ok(())
    })
}

#[test]
fn a_batch_past_the_count_of_tickets_decodes() -> Result<()> {
    let device = device();
    let batch = if device.is_cuda() { 8200 } else { 20 };
    let (q, k) = (random(&[batch, 1, 1, 64], BF16, 0, &device)?, random(&[1, 1, 1100, 64], BF16, 1, &device)?);
    let expected =
        (q.cast(F32)?.matmul(&k.cast(F32)?.matrix_transpose()?)? * 0.125).softmax(-1)?.matmul(&k.cast(F32)?)?;
    assert_near("the result", &(nn::attention(&q, &k, &k, &causal())? * 16), &(expected * 16), tolerance(BF16))
}
