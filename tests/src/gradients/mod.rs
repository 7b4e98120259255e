//! Gradients: their corners, their failures, and what they keep of the runtime's promises.

pub mod differences;
mod factors;
mod left_out;
mod products;

use std::collections::BTreeMap;

use latens::random::{Distribution::Normal, Rng};
use latens::shard::Placement::*;
use latens::testing::pause;
use latens::{AsyncLevel, DType, Device, ErrorKind, Result, Tensor, grad, hessian, jacobian, s, value_and_grad};

use self::differences::*;
use crate::support::*;

fn gradient_at(x: &[f64], function: impl FnOnce(&Tensor) -> Result<Tensor>, device: &Device) -> Result<Vec<f64>> {
    grad(&Tensor::new(x, device)?, |x| function(x)?.sum(..))?.to_vec()
}

#[test]
fn polar_is_stable_at_repeated_singular_values() -> Result<()> {
    everywhere(|device| {
        let got = grad(&Tensor::new([[2.0, 0.0], [0.0, 2.0]], device)?, |a| a.polar()?.u.slice(s![0, 1]))?;
        assert!(got.allclose(Tensor::new([[0.0, 0.25], [-0.25, 0.0]], device)?, 0.0, 1e-14)?, "{got}");
        Ok(())
    })
}

#[test]
fn repeated_indices_add_up() -> Result<()> {
    everywhere(|device| {
        let (index, upstream) = (Tensor::new([2, 0, 2, 2], device)?, Tensor::new([1.0, 2.0, 3.0, 4.0], device)?);
        assert_eq!(gradient_at(&[5.0; 3], |x| Ok(x.take(&index, 0)? * upstream), device)?, [2.0, 0.0, 8.0]);
        Ok(())
    })
}

#[test]
fn corners_have_the_usual_values() -> Result<()> {
    let device = device();
    type Corner = (&'static [f64], fn(&Tensor) -> Result<Tensor>, &'static [f64]);
    let corners: [Corner; 17] = [
        (&[-1.0, 0.0, 2.0], Tensor::relu, &[0.0, 0.0, 1.0]),
        (&[-1.0, 0.0, 2.0], Tensor::abs, &[-1.0, 0.0, 1.0]),
        (&[-1.0, 0.0, 2.0], |x| x.maximum(0), &[0.0, 0.5, 1.0]),
        (&[3.0, 1.0, 3.0], |x| x.max(..), &[0.5, 0.0, 0.5]),
        (&[0.0, 0.0], |x| Ok(x.norm(..)? + x.std(..)? + x.hypot(0)?), &[0.0, 0.0]),
        (&[-1e4, 0.0, 1e4], Tensor::sigmoid, &[0.0, 0.25, 0.0]),
        (&[2.0, 0.0, 3.0], |x| x.prod(..), &[0.0, 6.0, 0.0]),
        (&[0.0, 5.0, 0.0], |x| x.prod(..), &[0.0, 0.0, 0.0]),
        (&[2.0, 0.0, 3.0, 0.0], |x| x.cumprod(0), &[1.0, 8.0, 0.0, 0.0]),
        (&[0.0, 0.0], |x| Ok(x.pow(0)? + x.pow(1)? + x.pow(3)?), &[1.0, 1.0]),
        (&[f64::NEG_INFINITY, 7.0], |x| x.logsumexp(0), &[0.0, 1.0]),
        (&[f64::INFINITY, 1e-320], |x| x.pow(0), &[0.0, 0.0]),
        (&[0.0, 0.5, 1.0, 2.0], |x| x.clip(0, 1), &[0.5, 1.0, 0.5, 0.0]),
        (&[1.0, 1.0], |x| Ok(x.top_k(1, 0)?.0 + x.unique()?), &[2.0, 0.0]),
        (&[1.5], |x| x.cast(DType::I32)?.cast(DType::F64), &[0.0]),
        // The lower triangle's factor is [[2, 0], [1, 2]].
        (&[4.0, 9.0, 2.0, 5.0], |x| x.reshape([2, 2])?.cholesky(), &[0.1875, 0.0, 0.25, 0.25]),
        (&[], |x| x.exp()?.softmax(0), &[]),
    ];
    for (at, (x, function, expected)) in corners.into_iter().enumerate() {
        assert_eq!(gradient_at(x, function, &device)?, expected, "corner {at}");
    }
    Ok(())
}

#[test]
fn a_power_has_its_mixed_derivative_at_an_exponent_of_0() -> Result<()> {
    let a = Tensor::new(2.0, &device())?;
    for dtype in [DType::F64, DType::ComplexF64] {
        let mixed = grad(&a.zeros_like()?, |b| grad(&a, |a| a.cast(dtype)?.pow(b)?.real()))?;
        assert_eq!(mixed.item::<f64>()?, 0.5, "{dtype}");
    }
    Ok(())
}

#[test]
fn higher_derivatives_are_right_where_only_a_step_on_the_way_has_a_corner() -> Result<()> {
    let device = device();
    let curvature = |function: &dyn Fn(&Tensor) -> Result<Tensor>| {
        let re = Tensor::new([4.0, -4.0], &device)?;
        doubles(&hessian(&re.zeros_like()?, |im| function(&Tensor::complex(&re, im)?))?)
    };
    let is_near = |got: Vec<f64>, expected: [f64; 4]| got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-15);
    // These are the roots of 32 + a² + b², and of 16 + (a - b)² / 4.
    assert!(is_near(curvature(&|z| z.norm(..))?, [1.0, 0.0, 0.0, 1.0].map(|x| x / 32_f64.sqrt())));
    assert!(is_near(curvature(&|z| z.std(..))?, [1.0, -1.0, -1.0, 1.0].map(|x| x / 16.0)));
    // x / sqrt(x² + 1) is x - x³ / 2 near 0.
    let third = jacobian(&Tensor::new([0.0], &device)?, |x| hessian(x, |x| x.rms_norm(0, 1.0)))?;
    assert_eq!(doubles(&third)?, [-3.0]);
    Ok(())
}

/// Zeros that were handed back would meet the root's infinite slope at 0.
#[test]
fn no_gradient_flows_through_what_is_flat_though_its_shape_is_unknown() -> Result<()> {
    let flat: [fn(&Tensor) -> Result<Tensor>; 6] = [
        Tensor::floor,
        Tensor::ones_like,
        |y| y.floor_div(y + 1),
        |y| y.detach()?.copysign(y),
        |y| Rng::new(0).bernoulli(y),
        |y| Rng::new(0).sample_like(Normal { mean: 0.0, std: 1.0 }, y),
    ];
    everywhere(|device| {
        for (at, flat) in flat.iter().enumerate() {
            let function = |x: &Tensor| flat(&x.sqrt()?.masked_select(&x.ge(0)?)?);
            assert_eq!(gradient_at(&[0.0, 1.0], function, device)?, [0.0; 2], "op {at}");
        }
        Ok(())
    })
}

#[test]
fn a_memory_limit_evicts_what_the_tape_keeps_and_changes_no_bit() -> Result<()> {
    let [free, limited] = [None, Some(3 << 20)].map(|limit| {
        let device = device();
        device.set_drop_enabled(limit.is_some());
        device.set_memory_limit(limit);
        let (x, w) = (noise(&[1024, 32], DType::F32, 0, &device)?, noise(&[32, 32], DType::F32, 1, &device)? * 0.3);
        let mut rng = Rng::new(0);
        let layer = |h: Tensor, w: &Tensor, rng: &mut Rng| Result::<_>::Ok(rng.dropout(&h.matmul(w)?.tanh()?, 0.1)?.0);
        let got = grad(&w, |w| (0..40).try_fold(x.clone(), |h, _| layer(h, w, &mut rng))?.sum(..))?;
        Result::<_>::Ok((bits(&got)?, device.stats()))
    });
    let (free, limited) = (free?, limited?);
    assert!(free.0 == limited.0 && free.1.peak_bytes > 5 << 20, "{:?}", free.1);
    assert!(limited.1.peak_bytes <= 3 << 20 && limited.1.recomputes > 0, "{:?}", limited.1);
    Ok(())
}

#[test]
fn parameters_come_in_every_form_and_keep_their_dtype_and_device() -> Result<()> {
    let (device, other) = (device(), device());
    let [a, b] = [Tensor::full([2], 3, DType::BF16, &device)?, Tensor::full([], 5, DType::F32, &other)?];
    let product = |a: &Tensor, b: &Tensor| (a * b.to_device(&device)?).sum(..);
    let named = BTreeMap::from([("a".to_string(), a.clone()), ("b".into(), b.clone()), ("unused".into(), a.clone())]);
    let (value, grads) = value_and_grad(&named, |p| product(&p["a"], &p["b"]))?;
    assert_eq!((value.item::<f64>()?, doubles(&grads["unused"])?), (30.0, vec![0.0; 2]));
    let pair = [a, b];
    let lists = [
        vec![grads["a"].clone(), grads["b"].clone()],
        grad(&pair, |[a, b]| product(a, b))?,
        grad(&pair[..], |p| product(&p[0], &p[1]))?,
        grad(&pair.to_vec(), |p| product(&p[0], &p[1]))?,
    ];
    for grads in lists {
        assert_eq!((grads[0].dtype(), grads[0].device(), doubles(&grads[0])?), (DType::BF16, &device, vec![5.0; 2]));
        assert_eq!((grads[1].dtype(), grads[1].device(), grads[1].item::<f64>()?), (DType::F32, &other, 6.0));
    }
    Ok(())
}

#[test]
fn nested_calls_keep_their_own_parameters() -> Result<()> {
    let x = Tensor::new(2.0, &device())?;
    let third = grad(&x, |x| grad(x, |x| grad(x, |x| x.pow(5))))?;
    let mixed = grad(&x, |x| Ok(x * grad(x, |y| Ok(x + y))?))?;
    let stopped = grad(&x, |x| Ok(x * x.detach()?))?;
    assert_eq!([third.item::<f64>()?, mixed.item()?, stopped.item()?], [240.0, 1.0, 2.0]);
    Ok(())
}

#[test]
fn tensors_can_leave_the_function_and_cross_threads() -> Result<()> {
    let (device, mut kept) = (device(), None);
    let x = noise(&[1000], DType::F64, 0, &device)?;
    let first = grad(&x, |x| {
        let y = std::thread::scope(|scope| scope.spawn(|| x.exp()?.sin()?.sum(..)).join().unwrap())?;
        y.item::<f64>()?;
        Ok(kept.insert(y).clone())
    })?;
    assert!(first.allclose(x.exp()? * x.exp()?.cos()?, 1e-14, 0.0)?);
    let kept = kept.unwrap();
    assert_eq!(doubles(&grad(&x, |x| (x * 0.0 + &kept).sum(..))?)?, [0.0; 1000]);
    drop(first);
    device.sync()?;
    assert_eq!(device.stats().bytes_in_use, 8008);
    Ok(())
}

#[test]
fn what_has_no_gradient_is_an_error_that_names_it() -> Result<()> {
    let device = device();
    let a = noise(&[3, 3], DType::F64, 0, &device)?;
    let pieces = |a: &Tensor| a.distribute(&crate::sharding::mesh(&[2]), &[Replicate]).unwrap();
    let (result, line) = (grad(&a, |a| pieces(a).local_shards()[0].sum(..)), line!());
    assert_eq!(line_of(&fails(result, ErrorKind::InvalidArgument, &["local_shards", "no gradient"])), line);
    fails(grad(&a, Tensor::exp), ErrorKind::Shape, &["[3, 3]", "one float"]);
    fails(grad(&a, |a| a.argmax(..)), ErrorKind::DType, &["i64"]);
    let named = BTreeMap::from([("count".to_string(), Tensor::new(1, &device)?)]);
    fails(grad(&named, |_| a.sum(..)), ErrorKind::DType, &["\"count\"", "i32"]);
    fails(grad(&a, |a| Ok(a + a.slice(s![..2])?)), ErrorKind::Shape, &["add"]);
    Ok(())
}

#[test]
fn a_failure_in_the_backward_pass_names_the_forward_line() -> Result<()> {
    for device in LEVELS.map(at_level) {
        let singular = Tensor::new([[1.0, 2.0], [2.0, 4.0]], &device)?;
        let (outcome, line) = (value_and_grad(&singular, |a| a.slogdet()?.logabsdet.exp()), line!());
        if device.async_level() != AsyncLevel::Sync {
            assert_eq!(outcome.as_ref().unwrap().0.item::<f64>()?, 0.0);
        }
        let error = fails(outcome.and_then(|(_, grad)| grad.wait()), ErrorKind::Linalg, &["slogdet at", "singular"]);
        assert_eq!(line_of(&error), line);
        for index in [&[7][..], &[0, 7]].map(|index| Tensor::new(index, &device).unwrap()) {
            let (grads, line) = (grad(&singular, |a| a.take(&index, 0)?.sum(..)), line!());
            assert_eq!(line_of(&fails(grads.and_then(|grad| grad.wait()), ErrorKind::Index, &["index 7"])), line);
        }
    }
    Ok(())
}

#[test]
fn the_backward_pass_never_waits_for_a_shape() -> Result<()> {
    let device = device();
    let (x, paused) = (Tensor::new([[1.0, -2.0], [3.0, 4.0]], &device)?, pause(&device));
    let function = |x: &Tensor| x.matmul(x)?.flip(0)?.masked_select(&x.gt(0)?)?.square()?.sum(..);
    let second = grad(&x, |x| grad(x, function)?.sum(..))?;
    drop(paused);
    let expected = device.with_async_level(AsyncLevel::Sync, || grad(&x, |x| grad(x, function)?.sum(..)))?;
    assert_eq!(doubles(&second)?, doubles(&expected)?);
    Ok(())
}

#[test]
fn long_tapes_need_no_stack_and_slices_add_up_in_linear_time() -> Result<()> {
    on_small_stack(|| {
        let device = device();
        let x = Tensor::ones([9], DType::F64, &device)?;
        assert_eq!(doubles(&grad(&x, |x| (0..50_000).fold(x.clone(), |y, _| y + x).sum(..))?)?, [50_001.0; 9]);
        let rows = Tensor::ones([512, 1024], DType::F32, &device.isolated()?)?;
        let got = grad(&rows, |x| x.unstack(0)?.iter().fold(x.slice(s![0])?, |sum, row| sum + row).sum(..))?;
        assert_eq!(got.sum(..)?.item::<f64>()?, 513.0 * 1024.0);
        assert!(rows.device().stats().peak_bytes < 16 << 20);
        Ok(())
    })
}

#[test]
fn the_bits_are_the_same_at_every_level() -> Result<()> {
    let devices = [at_level(AsyncLevel::Sync), device()];
    for &(name, shapes, function) in [&VIEWS[..3], &REDUCTIONS[..3], UNKNOWN_SHAPES].concat().iter() {
        let [slow, fused] = devices.each_ref().map(|device| {
            grad(&inputs(shapes, device)?, |x| scalar(&function(x)?))?.iter().map(bits).collect::<Result<Vec<_>>>()
        });
        assert_eq!(slow?, fused?, "{name}");
    }
    Ok(())
}

#[test]
fn an_unknown_shape_changes_no_bit() -> Result<()> {
    let [known, unknown] = [at_level(AsyncLevel::Checked), device()].map(|device| {
        let function = |x: &Tensor| {
            let y = x.masked_select(&x.gt(-0.5)?)?.cast(DType::F64)?;
            let ends = y.slice(s![..9])? * y.slice(s![-9..])? - y.slice(s![4..13])?.relu()?;
            scalar(&(y.softmax(0)? * &y + y.layer_norm(0, 0.1)? + y.var(0)? + y.flatten()? * ends.sum(0)? + x.mean(0)?))
        };
        bits(&grad(&noise(&[300], DType::F64, 0, &device)?, function)?)
    });
    assert!(known? == unknown?);
    Ok(())
}

#[test]
fn gradients_on_a_mesh_agree_and_have_their_parameters_placements() -> Result<()> {
    let (mesh, mut rng) = (crate::sharding::mesh(&[2, 2]), fastrand::Rng::with_seed(0));
    let stride = if mesh.devices()[0].is_cuda() { 3 } else { 1 };
    for &(name, shapes, function) in
        [BINARY, VIEWS, REDUCTIONS, PRODUCTS, INDICES, UNKNOWN_SHAPES, FACTORS].concat().iter().step_by(stride)
    {
        let (plain, loss) = (inputs(shapes, &mesh.devices()[0])?, |x: &[Tensor]| scalar(&function(x)?));
        let spread = |(at, x): (usize, &Tensor)| {
            let choices = Vec::from_iter((0..x.ndim()?).map(Shard).chain([Replicate, Partial]));
            // Some stay plain.
            if at == 1 { Ok(x.clone()) } else { x.distribute(&mesh, &[(); 2].map(|()| *rng.choice(&choices).unwrap())) }
        };
        let sharded = plain.iter().enumerate().map(spread).collect::<Result<Vec<_>>>()?;
        for ((got, expected), param) in grad(&sharded[..], loss)?.iter().zip(grad(&plain[..], loss)?).zip(&sharded) {
            assert!(
                got.placements() == param.placements() && got.allclose(&expected, 1e-10, 1e-10)?,
                "{name}: {got:?}"
            );
        }
    }
    let x = noise(&[5], DType::F64, 0, &device())?;
    let through = grad(&x, |x| x.distribute(&mesh, &[Shard(0), Partial])?.square()?.to_device(x.device())?.sum(..))?;
    assert_eq!((through.mesh(), bits(&through)?), (None, bits(&(2 * &x))?));
    fails(
        grad(&x, |x| x.distribute(&mesh, &[Replicate; 2])?.local_shards()[0].sum(..)),
        ErrorKind::InvalidArgument,
        &["local_shards"],
    );
    Ok(())
}

#[test]
fn a_bad_index_has_the_same_message_in_both_passes() -> Result<()> {
    let device = device();
    let (table, index) = (noise(&[5, 3], DType::F32, 0, &device)?, Tensor::new([9], &device)?);
    let (value, gradient) = value_and_grad(&table, |table| table.take(&index, 0)?.sum(..))?;
    for result in [value, gradient] {
        fails(result.wait(), ErrorKind::Index, &["index 9", "axis 0 of length 5"]);
    }
    Ok(())
}

/// Nothing is uploaded in the loop, so every weight's recipe reaches back through all the earlier steps.
#[test]
fn training_under_a_limit_does_not_replay_earlier_steps() -> Result<()> {
    let train = |limit: Option<u64>| {
        let device = device();
        device.set_drop_enabled(limit.is_some());
        device.set_memory_limit(limit);
        let x = noise(&[2048, 32], DType::F32, 0, &device)?;
        let start = |seed| noise(&[32, 32], DType::F32, seed, &device).map(|w| 0.3 * w);
        let mut weights = (1..=48).map(start).collect::<Result<Vec<_>>>()?;
        let mut speeds = weights.iter().map(Tensor::zeros_like).collect::<Result<Vec<_>>>()?;
        for _ in 0..5 {
            let layers = |all: &Vec<Tensor>| all.iter().try_fold(x.clone(), |h, w| h.matmul(w)?.tanh());
            let (loss, grads) = value_and_grad(&weights, |all| layers(all)?.square()?.mean(..))?;
            for ((weight, speed), grad) in weights.iter_mut().zip(&mut speeds).zip(grads) {
                *speed = 0.9 * &*speed + grad;
                *weight -= 0.01 * &*speed;
            }
            loss.wait()?;
        }
        Result::<_>::Ok((bits(&weights[0])?, device.stats()))
    };
    let (expected, free) = train(None)?;
    let (got, limited) = train(Some(free.peak_bytes * 2 / 5))?;
    assert!(got == expected && limited.evictions > 0);
    assert!(limited.kernels_launched < free.kernels_launched * 3 / 2, "{limited:?} against {free:?}");
    Ok(())
}
