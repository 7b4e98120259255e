//! Convolutions of 16-bit floats, which a GPU gives to cuDNN with their channels last, and the layers between them.

use latens::nn::{self, InterpolateOptions, Interpolation, PoolOptions};
use latens::shard::{Mesh, Placement};
use latens::{AsyncLevel, DType, Device, Result, Tensor, grad, s, vmap};
use proptest::prelude::*;
use proptest::sample::select;

use super::convolution::{Axis, Case, cases, widened};
use super::{assert_near, random, with_gradients};
use crate::support::{at_level, bits, device, epsilon, everywhere, for_all};

/// A case whose axes are all alike, and keep their lengths at a stride of 1.
fn layer([batch, groups, inputs, outputs]: [usize; 4], lens: &[usize], taps: usize, stride: usize) -> Case {
    let axes = lens.iter().map(|len| Axis { slack: len - 1, taps, stride, padding: taps / 2, dilation: 1 });
    Case { batch, groups, inputs, outputs, axes: axes.collect() }
}

#[test]
fn sixteen_bit_layers_take_the_route_that_the_survey_says_and_agree() -> Result<()> {
    let device = device();
    let has_cudnn = || latens::survey().iter().any(|finding| finding.name == "cuDNN" && finding.outcome.is_ok());
    let has_primitive = device.is_cuda() && has_cudnn();
    println!("has the primitive: {has_primitive}");
    let dilated = vec![Axis { slack: 30, taps: 3, stride: 1, padding: 1, dilation: 4 }];
    let layers = [
        (layer([2, 1, 3, 16], &[18, 15], 7, 2), DType::BF16),
        (layer([3, 1, 64, 32], &[9, 8], 3, 1), DType::BF16),
        (layer([2, 1, 32, 40], &[8, 7], 1, 2), DType::BF16),
        (layer([2, 3, 12, 8], &[7, 8], 3, 2), DType::F16),
        (layer([1, 1, 8, 16], &[4, 5, 6], 3, 2), DType::F16),
        (Case { batch: 2, groups: 2, inputs: 16, outputs: 5, axes: dilated }, DType::F16),
    ];
    for (case, dtype) in layers {
        let [x, weight] = case.random(dtype, &device)?;
        let launches = nn::conv(&x, &weight, &case.options())?.explain()?.to_string();
        assert_eq!(launches.contains("convolution of"), has_primitive, "{launches}");
        let errors = case.errors(dtype, &device)?;
        assert!(errors.iter().all(|&error| error <= 2.0 * epsilon(dtype)), "{case:?}: {errors:?}");
    }
    Ok(())
}

/// With this many channels, most cases suit cuDNN.
#[test]
fn long_runs_of_wide_sixteen_bit_cases_agree_with_the_formula() {
    let device = device();
    let channels = || select(&[1, 3, 8, 12, 32][..]);
    let wide =
        (cases(1..=3), channels(), channels(), any::<bool>()).prop_map(|(mut case, inputs, outputs, is_strided)| {
            for axis in &mut case.axes {
                *if is_strided { &mut axis.dilation } else { &mut axis.stride } = 1;
                axis.padding = axis.padding.min((axis.taps - 1) * axis.dilation / 2);
            }
            Case { inputs, outputs, ..case }
        });
    for_all(if device.is_cuda() { 48 } else { 8 }, (wide, select(&[DType::F16, DType::BF16][..])), |(case, dtype)| {
        let errors = case.errors(dtype, &device).unwrap();
        prop_assert!(errors.iter().all(|&error| error <= 2.0 * epsilon(dtype)), "{errors:?}");
        Ok(())
    });
}

/// A convolution of `BF16`s that suits cuDNN, with its formula.
struct Narrow(Case);

/// Computes something with the convolution that it is given, from an input and a weight.
type Program<'a> = &'a dyn Fn(Convolve, &[Tensor; 2]) -> Result<Vec<Tensor>>;
type Convolve<'a> = &'a dyn Fn(&Tensor, &Tensor) -> Result<Tensor>;

impl Narrow {
    fn new(batch: usize) -> Narrow {
        Narrow(layer([batch, 1, 32, 48], &[6, 5], 3, 2))
    }

    fn convolve(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        nn::conv(x, weight, &self.0.options())
    }

    /// Checks `program` on `inputs` against the same with the formula, in `F64` on the CPU.
    fn check(&self, what: &str, inputs: &[Tensor; 2], program: Program) -> Result<()> {
        let got = program(&|x, weight| self.convolve(x, weight), inputs)?;
        let expected = program(&|x, weight| self.0.formula(x, weight), &[widened(&inputs[0])?, widened(&inputs[1])?])?;
        // A second derivative is rounded several times on its way.
        let tolerance = 4.0 * epsilon(DType::BF16);
        got.iter().zip(&expected).try_for_each(|(got, expected)| assert_near(what, &widened(got)?, expected, tolerance))
    }
}

/// The result, and the gradients of the sum of its squares.
fn outcome(convolve: Convolve, inputs: &[Tensor; 2]) -> Result<Vec<Tensor>> {
    let grads = grad(inputs, |[x, weight]| convolve(x, weight)?.square()?.sum(..))?;
    Ok([vec![convolve(&inputs[0], &inputs[1])?], grads].concat())
}

#[test]
fn sixteen_bit_floats_have_second_derivatives_and_tangents() -> Result<()> {
    let narrow = Narrow::new(2);
    narrow.check("a derivative", &narrow.0.random(DType::BF16, &device())?, &|convolve, inputs| {
        let mut all = grad(inputs, |inputs| {
            let first = outcome(convolve, inputs)?;
            Ok(first[1].square()?.sum(..)? + first[2].square()?.sum(..)?)
        })?;
        all.push(latens::jvp(inputs, inputs, |[x, weight]| convolve(x, weight))?.1);
        Ok(all)
    })
}

#[test]
fn sixteen_bit_floats_map_over_inputs_over_weights_and_over_both() -> Result<()> {
    let narrow = Narrow::new(2);
    let [x, weight] = narrow.0.random(DType::BF16, &device())?;
    let stack = |x: &Tensor| Tensor::stack([x, &x.flip(-1)?, &x.flip(1)?], 0);
    narrow.check("an example", &[stack(&x)?, stack(&weight)?], &|convolve, stacks| {
        let [x, weight] = [stacks[0].slice(s![1])?, stacks[1].slice(s![2])?];
        let of_inputs = vmap(&stacks[0], |x| outcome(convolve, &[x.clone(), weight.clone()]))?;
        let of_weights = vmap(&stacks[1], |weight| outcome(convolve, &[x.clone(), weight.clone()]))?;
        let of_both = vmap(stacks, |inputs| outcome(convolve, inputs))?;
        let through_map = outcome(&|x, weights| vmap(weights, |weight| convolve(x, weight)), &[x, stacks[1].clone()])?;
        Ok([of_inputs, of_weights, of_both, through_map].concat())
    })
}

#[test]
fn sixteen_bit_floats_shard_by_examples_by_channels_and_by_rows() -> Result<()> {
    use Placement::{Replicate, Shard};
    let mesh = Mesh::local(&[device(), device()], [2])?;
    // A single example leaves a shard empty.
    let cuts = [(4, Shard(0), Replicate), (1, Shard(0), Replicate), (2, Replicate, Shard(0)), (2, Shard(1), Shard(1))];
    for (batch, of_input, of_weight) in cuts.into_iter().chain([(2, Shard(2), Replicate)]) {
        let narrow = Narrow::new(batch);
        let [x, weight] = narrow.0.random(DType::BF16, &mesh.devices()[0])?;
        let inputs = [x.distribute(&mesh, &[of_input])?, weight.distribute(&mesh, &[of_weight])?];
        narrow.check(&format!("by {of_input:?} and {of_weight:?}, a tensor"), &inputs, &outcome)?;
        if batch == 4 {
            assert_eq!(narrow.convolve(&inputs[0], &inputs[1])?.placements(), Some(&[Shard(0)][..]));
        }
    }
    Ok(())
}

#[test]
fn sixteen_bit_floats_have_the_same_bits_at_any_level_offset_and_round() -> Result<()> {
    let narrow = Narrow::new(4);
    let all_bits = |inputs: &[Tensor; 2]| -> Result<Vec<_>> {
        let results = outcome(&|x, weight| narrow.convolve(x, weight), inputs)?;
        results.iter().map(bits).collect()
    };
    let device = device();
    let [x, weight] = narrow.0.random(DType::BF16, &device)?;
    let expected = all_bits(&[x.clone(), weight.clone()])?;
    everywhere(|device| {
        assert!(all_bits(&narrow.0.random(DType::BF16, device)?)? == expected, "at {:?}", device.async_level());
        Ok(())
    })?;

    let unknown = x.reshape(Tensor::new([[4_i64, 32, 6, 5]], &device)?.sum(0)?)?;
    assert!(all_bits(&[unknown, weight.clone()])? == expected, "on an unknown shape");

    // Each round's input is channel-last, and at a new address, since all are kept. Every other one is not aligned.
    let mut kept = Vec::new();
    for round in 0..12 {
        let offset = round % 2;
        let flat = x.permute([0, 2, 3, 1])?.reshape([-1])?.pad([(offset, 2 + round)], 0)?;
        flat.wait()?;
        let moved = flat.slice(s![offset..offset + x.size()?])?.reshape([4, 6, 5, 32])?.permute([0, 3, 1, 2])?;
        assert!(all_bits(&[moved, weight.clone()])? == expected, "in round {round}");
        kept.push(flat);
    }
    assert!(!device.is_cuda() || device.stats().graph_replays > 0);
    Ok(())
}

/// Branches run on streams of their own, and each round feeds the next, so a replay with a stale address would show.
#[test]
fn a_replayed_loop_of_branches_has_the_bits_of_one_that_runs_op_by_op() -> Result<()> {
    let run = |device: &Device| {
        let case = layer([if device.is_cuda() { 16 } else { 1 }, 1, 32, 32], &[12, 12], 3, 1);
        let [mut x, weight] = case.random(DType::BF16, device)?;
        let weights = [&weight / 4, weight.flip(0)? / 4, weight.flip(1)? / 4];
        let mut rounds = Vec::new();
        for _ in 0..12 {
            let [a, b, c] = weights.each_ref().map(|weight| nn::conv(&x, weight, &case.options()));
            x = (a? + b? + c?).sin()?;
            x.wait()?;
            rounds.push(x.clone());
        }
        rounds.iter().map(bits).collect::<Result<Vec<_>>>()
    };
    let device = device();
    assert!(run(&device)? == run(&at_level(AsyncLevel::Sync))?);
    assert!(!device.is_cuda() || device.stats().graph_replays > 0);
    Ok(())
}

#[test]
fn the_layers_between_convolutions_keep_their_channels_last_and_their_values() -> Result<()> {
    type Layer = fn(&Tensor) -> Result<Tensor>;
    let layers: [(&str, Layer); 7] = [
        ("disjoint max_pool", |x| nn::max_pool(x, [2, 2], &PoolOptions::default())),
        ("uneven max_pool", |x| nn::max_pool(x, [2, 4], &PoolOptions::default().stride([3, 1]).ceil_mode(true))),
        ("dilated max_pool", |x| nn::max_pool(x, [2, 2], &PoolOptions::default().dilation(2))),
        ("max_pool", |x| nn::max_pool(x, [3, 3], &PoolOptions::default().stride(2).padding(1))),
        ("avg_pool", |x| nn::avg_pool(x, [3, 2], &PoolOptions::default().padding(1).count_include_pad(false))),
        ("nearest", |x| nn::interpolate(x, [12, 7], &InterpolateOptions::default())),
        ("linear", |x| nn::interpolate(x, [4, 7], &InterpolateOptions::default().mode(Interpolation::Linear))),
    ];
    let device = device();
    // There are many ties, and no zeros.
    let x = ((random(&[2, 6, 5, 8], DType::F32, 0, &device)? * 2).floor()? + 0.5).permute([0, 3, 1, 2])?;
    let row_major = x.contiguous()?;
    for (name, layer) in layers {
        let y = layer(&x)?.permute([0, 2, 3, 1])?;
        y.wait()?;
        assert_eq!(y.contiguous()?.explain()?.launches(), 0, "{name}");
        let [got, expected] = [&x, &row_major].map(|x| with_gradients(std::slice::from_ref(x), |x| layer(&x[0])));
        got?.iter().zip(&expected?).try_for_each(|(got, expected)| assert_near(name, got, expected, 1e-6))?;
    }
    Ok(())
}

#[test]
fn a_channel_last_max_pool_maps_shards_and_has_further_derivatives() -> Result<()> {
    let mesh = Mesh::local(&[device(), device()], [2])?;
    let home = &mesh.devices()[0];
    let stack = random(&[2, 4, 7, 6, 8], DType::F32, 0, home)?;
    let derivatives = |x: &Tensor, is_row_major: bool| -> Result<Vec<Tensor>> {
        let pool = |x: &Tensor| {
            let x = x.permute([0, 3, 1, 2])?;
            let x = if is_row_major { x.contiguous()? } else { x };
            nn::max_pool(&x, [3, 3], &PoolOptions::default().stride(2).padding(1))
        };
        let first = |x: &Tensor| grad(x, |x| pool(x)?.sin()?.sum(..));
        Ok(vec![first(x)?, grad(x, |x| first(x)?.square()?.sum(..))?, latens::jvp(x, x, pool)?.1])
    };
    let x = stack.slice(s![1])?;
    let expected = derivatives(&x, true)?;
    let mapped = vmap(&stack, |x| derivatives(x, false))?;
    let mut all = vec![mapped.iter().map(|stack| stack.slice(s![1])).collect::<Result<_>>()?];
    for axis in [0, 1] {
        all.push(derivatives(&x.distribute(&mesh, &[Placement::Shard(axis)])?, false)?);
    }
    for (got, expected) in all.iter().flat_map(|got| got.iter().zip(&expected)) {
        assert_near("a derivative", &got.to_device(home)?, expected, 1e-6)?;
    }

    // The root of 0 has an infinite slope, but only in a window that is left out.
    let squares = Tensor::new([[4.0, 1.0], [1.0, 16.0], [0.0, 0.0], [0.0, 0.0]], home)?;
    let first_window =
        |x: &Tensor| nn::max_pool(&x.sqrt()?.transpose(0, 1)?, [2], &PoolOptions::default())?.slice(s![.., 0]);
    assert_eq!(
        grad(&squares, |x| first_window(x)?.sum(..))?.to_vec::<f64>()?,
        [0.25, 0.0, 0.0, 0.125, 0.0, 0.0, 0.0, 0.0]
    );
    Ok(())
}

#[test]
fn a_nan_in_an_image_reaches_only_the_windows_that_have_it() -> Result<()> {
    let case = layer([1, 1, 3, 16], &[12, 20], 7, 2);
    let [x, weight] = case.random(DType::BF16, &device())?;
    let x = x.slice_set(s![0, 0, 5, 10], f32::NAN)?;
    let expected = case.formula(&widened(&x)?, &widened(&weight)?)?.isnan()?;
    assert_eq!(nn::conv(&x, &weight, &case.options())?.isnan()?.to_vec::<bool>()?, expected.to_vec::<bool>()?);
    Ok(())
}
