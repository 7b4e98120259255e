//! Attention, against its formula in `F64`.

mod paths;

use std::thread;

use latens::ErrorKind::{DType as BadDType, InvalidArgument, Shape};
use latens::nn::{self, AttentionOptions};
use latens::{DType, Device, Keep, Result, Tensor, grad, s};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::{assert_near, distance, random, with_gradients};
use crate::support::{FLOATS, bits, device, doubles, epsilon, fails, is_child, rerun};

/// `bias` is minus infinity where a key is hidden.
fn formula([q, k, v]: [&Tensor; 3], bias: &Tensor, scale: f64) -> Result<Tensor> {
    let group = q.shape()?[1] / k.shape()?[1];
    let scores = q.matmul(&k.repeat(group, 1)?.matrix_transpose()?)? * scale + bias;
    let peaks = scores.detach()?.max(Keep(-1))?.maximum(f64::MIN)?;
    let grown = (scores - peaks).exp()?;
    (&grown / grown.sum(Keep(-1))?.maximum(0.5)?).matmul(&v.repeat(group, 1)?)
}

fn causal_bias(queries: usize, keys: usize, device: &Device) -> Result<Tensor> {
    Tensor::ones([queries, keys], DType::F64, device)?.tril(keys as i64 - queries as i64)?.log()
}

#[derive(Clone, Copy, Debug)]
enum Arrangement {
    RowMajor,
    TokensFirst,
    Reversed,
    ColumnMajor,
}

impl Arrangement {
    fn random(
        self,
        [batch, heads, tokens, size]: [usize; 4],
        dtype: DType,
        seed: u64,
        device: &Device,
    ) -> Result<Tensor> {
        let of = |shape: [usize; 4]| random(&shape, dtype, seed, &Device::cpu()?)?.to_device(device);
        match self {
            Self::RowMajor => of([batch, heads, tokens, size]),
            Self::TokensFirst => of([batch, tokens, heads, size + 1])?.transpose(1, 2)?.slice(s![..., 1..]),
            Self::Reversed => of([batch, heads, tokens, size])?.flip(..),
            Self::ColumnMajor => of([batch, heads, size, tokens])?.matrix_transpose(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    None,
    Flags,
    Bias,
    LearnedBias,
}

#[derive(Clone, Debug)]
struct Case {
    /// The batch, the heads of keys and the group.
    counts: [usize; 3],
    queries: usize,
    keys: usize,
    sizes: [usize; 2],
    dtype: DType,
    is_causal: bool,
    scale: Option<f64>,
    mask: Mask,
    /// Whether the mask has each of its four axes, and whether the keys have a batch.
    has_axes: [bool; 5],
    arrangements: [Arrangement; 4],
}

fn cases() -> impl Strategy<Value = Case> {
    use Arrangement::*;
    let size = || select(&[1, 3, 16, 40, 64, 64, 100, 256, 257][..]);
    let lengths = (select(&[1, 1, 2, 5, 17, 70, 150][..]), select(&[1, 7, 64, 65, 300, 530][..]), [size(), size()]);
    let mask = select(&[Mask::None, Mask::None, Mask::Flags, Mask::Flags, Mask::Bias, Mask::LearnedBias][..]);
    let arrangements = proptest::array::uniform4(select(&[RowMajor, TokensFirst, Reversed, ColumnMajor][..]));
    let options = (any::<bool>(), proptest::option::of(-1.0..1.0), mask, any::<[bool; 5]>());
    ([1..3_usize, 1..3, 1..4], lengths, select(&FLOATS[..]), options, arrangements).prop_map(
        |(counts, (queries, keys, sizes), dtype, (is_causal, scale, mask, has_axes), arrangements)| Case {
            counts,
            queries,
            keys,
            sizes,
            dtype,
            is_causal,
            scale,
            mask,
            has_axes,
            arrangements,
        },
    )
}

/// A score is a sum of up to 257 terms, in `F32` at least. Tensor cores take the weights rounded to 16 bits.
fn tolerance(dtype: DType) -> f64 {
    2.0 * epsilon(dtype) + 100.0 * epsilon(dtype).min(f32::EPSILON.into())
}

/// Compares the result and each gradient with the formula's, which the CPU works out.
fn check(case: &Case, device: &Device) -> Result<()> {
    let &Case { counts: [batch, key_heads, group], queries, keys, sizes, dtype, has_axes, arrangements, .. } = case;
    let key_batch = if has_axes[4] { batch } else { 1 };
    let scores = [batch, key_heads * group, queries, keys];
    let mut inputs = vec![
        arrangements[0].random([batch, key_heads * group, queries, sizes[0]], dtype, 0, device)?,
        arrangements[1].random([key_batch, key_heads, keys, sizes[0]], dtype, 1, device)?,
        arrangements[2].random([key_batch, key_heads, keys, sizes[1]], dtype, 2, device)?,
    ];
    let noise = arrangements[3].random(
        std::array::from_fn(|at| if has_axes[at] { scores[at] } else { 1 }),
        dtype,
        3,
        device,
    )?;
    let mut options = AttentionOptions::default().causal(case.is_causal);
    let cpu = Device::cpu()?;
    let wide = |x: &Tensor| x.to_device(&cpu)?.cast(DType::F64);
    let mut bias = if case.is_causal { causal_bias(queries, keys, &cpu)? } else { Tensor::new(0.0, &cpu)? };
    match case.mask {
        Mask::None => {}
        Mask::Flags => {
            options = options.mask(&noise.gt(-0.5)?);
            bias += wide(&noise.gt(-0.5)?)?.log()?;
        }
        Mask::Bias => {
            options = options.mask(&noise);
            bias += wide(&noise)?;
        }
        Mask::LearnedBias => inputs.push(noise),
    }
    options = case.scale.into_iter().fold(options, AttentionOptions::scale);
    let got = with_gradients(&inputs, |x| {
        nn::attention(&x[0], &x[1], &x[2], &x[3..].iter().fold(options, AttentionOptions::mask))
    })?;
    assert!(got.iter().all(|x| x.dtype() == dtype));

    let scale = case.scale.unwrap_or((sizes[0] as f64).powf(-0.5));
    let expected = with_gradients(&inputs.iter().map(wide).collect::<Result<Vec<_>>>()?, |x| {
        formula([&x[0], &x[1], &x[2]], &x[3..].iter().fold(bias, |sum, own| sum + own), scale)
    })?;
    let errors = got.iter().zip(&expected).map(|(got, expected)| distance(&wide(got)?, expected));
    let errors = errors.collect::<Result<Vec<_>>>()?;
    assert!(errors.iter().all(|&error| error <= tolerance(dtype)), "{errors:?} in {case:?}");
    Ok(())
}

/// On a GPU most cases have kernels of their own to compile, so the cores share them.
#[test]
fn values_and_gradients_agree_with_the_formula() {
    let mut runner = TestRunner::deterministic();
    let cases = Vec::from_iter((0..64).map(|_| cases().new_tree(&mut runner).unwrap().current()));
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for share in cases.chunks(cases.len().div_ceil(cores)) {
            scope.spawn(move || {
                let device = device();
                share.iter().for_each(|case| check(case, &device).unwrap());
            });
        }
    });
}

#[test]
fn a_row_that_sees_nothing_gives_zeros_and_a_hidden_key_is_not_read() -> Result<()> {
    let device = device();
    let q = Tensor::ones([3, 1], DType::F32, &device)?;
    let (k, v) = (Tensor::new([[1.0], [f32::NAN]], &device)?, Tensor::new([[2.0], [4.0_f32]], &device)?);
    let y = doubles(&nn::attention(&q, &k, &v, &AttentionOptions::default().causal(true))?)?;
    assert!(y[..2] == [0.0, 2.0] && y[2].is_nan(), "{y:?}");
    let hidden = AttentionOptions::default().mask(&Tensor::new(f32::NEG_INFINITY, &device)?);
    let all = with_gradients(&[q.clone(), v.clone()], |x| nn::attention(&x[0], &x[1], &x[1], &hidden))?;
    assert!(all.iter().all(|x| doubles(x).unwrap().iter().all(|&element| element == 0.0)));
    let none = k.slice(s![..0])?;
    assert_eq!(doubles(&nn::attention(&q, &none, &none, &AttentionOptions::default())?)?, [0.0; 3]);
    Ok(())
}

#[test]
fn the_least_float_as_a_whole_rows_bias_gives_an_even_mean_and_its_gradient() -> Result<()> {
    let device = device();
    let v = Tensor::new([[1.0], [2.0], [3.0], [6.0_f32]], &device)?;
    let options = AttentionOptions::default().mask(&Tensor::new(f32::MIN, &device)?);
    let (y, slopes) = latens::value_and_grad(&v, |v| {
        nn::attention(&v.detach()?.slice(s![..1])?, &v.detach()?, v, &options)?.sum(..)
    })?;
    assert_eq!((y.item::<f32>()?, slopes.to_vec::<f32>()?), (3.0, vec![0.25; 4]));
    Ok(())
}

#[test]
fn the_axes_before_the_heads_broadcast() -> Result<()> {
    let device = device();
    let (q, k) = (random(&[2, 1, 2, 3, 4], DType::F64, 0, &device)?, random(&[3, 1, 5, 4], DType::F64, 1, &device)?);
    let y = nn::attention(&q, &k, &k, &AttentionOptions::default())?;
    let expected = (q.matmul(&k.matrix_transpose()?)? * 0.5).softmax(-1)?.matmul(&k)?;
    assert_near("the result", &y, &expected, 1e-14)
}

#[test]
fn second_derivatives_and_tangents_agree_with_the_formula() -> Result<()> {
    let device = device();
    let shapes = [[2, 4, 3, 5], [2, 2, 6, 5], [2, 2, 6, 3]];
    let inputs = (0..3).map(|at| random(&shapes[at], DType::F64, at as u64, &device)).collect::<Result<Vec<_>>>()?;
    let bias = causal_bias(3, 6, &device)?;
    let derivatives = |attend: &dyn Fn(&[Tensor]) -> Result<Tensor>| -> Result<Vec<Tensor>> {
        let mut all = grad(&inputs, |x| {
            let first = grad(x, |x| attend(x)?.sin()?.sum(..))?;
            first.iter().map(|slopes| slopes.square()?.sum(..)).reduce(|a, b| Ok(a? + b?)).unwrap()
        })?;
        all.push(latens::jvp(&inputs, &inputs, |x| attend(x))?.1);
        Ok(all)
    };
    let got =
        derivatives(&|x| nn::attention(&x[0], &x[1], &x[2], &AttentionOptions::default().causal(true).scale(0.7)))?;
    let expected = derivatives(&|x| formula([&x[0], &x[1], &x[2]], &bias, 0.7))?;
    got.iter().zip(&expected).try_for_each(|(got, expected)| assert_near("a derivative", got, expected, 1e-13))
}

#[test]
fn no_scores_are_stored_and_shared_keys_are_not_copied() -> Result<()> {
    let device = device();
    let inputs = [random(&[1, 8, 256, 4], DType::F32, 0, &device)?, random(&[1, 1, 4096, 4], DType::F32, 1, &device)?];
    let all =
        with_gradients(&inputs, |x| nn::attention(&x[0], &x[1], &x[1], &AttentionOptions::default().causal(true)))?;
    all.iter().try_for_each(Tensor::wait)?;
    // The scores have 32 MiB, and a copy of the keys and of the values for each head 1 MiB.
    assert!(device.stats().peak_bytes < 1 << 20, "{:?}", device.stats());
    Ok(())
}

#[test]
fn a_longer_cache_needs_no_new_plan() -> Result<()> {
    let device = device();
    let (q, cache) = (random(&[1, 4, 1, 8], DType::F32, 0, &device)?, random(&[1, 2, 200, 8], DType::F32, 1, &device)?);
    [&q, &cache].into_iter().try_for_each(Tensor::wait)?;
    let step = |len: usize| {
        let seen = cache.slice(s![.., .., ..len])?;
        nn::attention(&q, &seen, &seen, &AttentionOptions::default())?.wait().map(|()| device.stats())
    };
    let early = step(100)?;
    let late = (101..150).try_fold(early, |_, len| step(len))?;
    assert_eq!(late.plan_cache_hits - early.plan_cache_hits, 49);
    Ok(())
}

/// With one thread a head's tiles are made once, and with three they are made twice.
#[test]
fn the_number_of_threads_changes_no_bit() -> Result<()> {
    if is_child() {
        let device = Device::cpu()?;
        let inputs =
            [random(&[1, 2, 150, 24], DType::F32, 0, &device)?, random(&[1, 1, 600, 24], DType::F32, 1, &device)?];
        let all =
            with_gradients(&inputs, |x| nn::attention(&x[0], &x[1], &x[1], &AttentionOptions::default().causal(true)))?;
        let all = all.iter().map(bits).collect::<Result<Vec<_>>>()?.concat();
        println!("digest {}", all.iter().fold(0_u64, |digest, bits| digest.rotate_left(5).wrapping_mul(31) ^ bits));
        return Ok(());
    }
    let [one, three] = ["1", "3"].map(|threads| {
        let output =
            rerun("networks::attention::the_number_of_threads_changes_no_bit", 1, &[("RAYON_NUM_THREADS", threads)]);
        String::from_utf8_lossy(&output.stdout).split("digest ").nth(1).unwrap().lines().next().unwrap().to_owned()
    });
    assert_eq!(one, three);
    Ok(())
}

#[test]
fn bad_arguments_are_named() -> Result<()> {
    let device = device();
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &device);
    let (q, k, plain) = (ones(&[2, 4, 3, 8])?, ones(&[2, 2, 5, 8])?, AttentionOptions::default);
    fails(
        nn::attention(&q, &ones(&[2, 3, 5, 8])?, &ones(&[2, 3, 5, 8])?, &plain()),
        Shape,
        &["[2, 3, 5, 8]", "multiple"],
    );
    fails(nn::attention(&q, &ones(&[2, 2, 5, 7])?, &k, &plain()), Shape, &["last axes"]);
    fails(nn::attention(&q, &k, &q, &plain()), Shape, &["as many heads and tokens"]);
    fails(nn::attention(&q, &k, &k, &plain().mask(&ones(&[2, 5])?)), Shape, &["[2, 5]", "[2, 4, 3, 5]"]);
    fails(nn::attention(&q, &k, &k, &plain().mask(&Tensor::new(1, &device)?)), BadDType, &["i32", "bool"]);
    fails(nn::attention(&q, &k, &k, &plain().scale(f64::NAN)), InvalidArgument, &["NaN"]);
    let long = ones(&[1, 8])?.broadcast_to([(1 << 30) + 1, 8])?;
    fails(nn::attention(&q, &long, &long, &plain()), Shape, &["2^30"]);
    Ok(())
}
