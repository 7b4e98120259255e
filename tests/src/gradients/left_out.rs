//! Elements that the result does not use or that are constant, loops over slices, and tapes that several threads write.

use latens::shard::{Mesh, Placement::Shard};
use latens::{AsyncLevel, DType, Device, Result, Tensor, grad, jvp, s, vmap};

use crate::support::*;

type Function = fn(&Tensor) -> Result<Tensor>;
type Closure = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

/// `function` under `vmap`, and on a mesh.
fn elsewhere(function: Function, device: &Device) -> [Closure; 2] {
    let device = device.clone();
    let on_mesh = move |x: &Tensor| {
        let mesh = Mesh::local(&[device.clone(), device.isolated()?], [2])?;
        function(&x.distribute(&mesh, &[Shard(0)])?)?.to_device(&device)
    };
    [Box::new(move |x| vmap(&x.expand_dims(0)?, function)), Box::new(on_mesh)]
}

#[test]
fn an_infinite_slope_where_nothing_is_used_gives_zero() -> Result<()> {
    const PICKS_BY_DATA: [usize; 3] = [7, 11, 12];
    fn second(y: &Tensor) -> Result<Tensor> {
        y.take(&Tensor::new([2], y.device())?, 0)
    }
    let functions: [(Function, f64); 13] = [
        (|x| x.gt(0)?.select(x.sqrt()?, 0), 0.25),
        (|x| x.le(0)?.select(0, x.pow(0.5)?), 0.25),
        (|x| x.gt(0)?.select(x * x.log()? - x, 0), 4_f64.ln()),
        (|x| x.gt(0)?.select(x.gt(-9)?.select(x.sqrt()? * 2.0, 0)?.exp()?.log()?, 0), 0.5),
        (|x| x.atan2(x * x)?.slice(s![2..]), -1.0 / 17.0),
        (|x| x.sqrt()?.reshape([3, 1])?.transpose(0, 1)?.slice(s![0, 2]), 0.25),
        (|x| second(&x.sqrt()?), 0.25),
        (|x| x.sqrt()?.masked_select(&x.gt(0)?), 0.25),
        (|x| x.gt(0)?.select(x.sqrt()?.expand_dims(1)?.broadcast_to([3, 4])?.sum(1)?, 0), 1.0),
        (|x| Tensor::concat([x, &x.sqrt()?], 0)?.slice(s![5]), 0.25),
        (|x| x.gt(0)?.select(x.sqrt()?.logaddexp(2.0)?, 0), 0.125),
        // The same through shapes that are unknown at level 2.
        (|x| x.masked_select(&x.lt(9)?).and_then(|y| y.gt(0)?.select(y.sqrt()?, 0)), 0.25),
        (|x| second(&x.sqrt()?.masked_select(&x.lt(9)?)?.flatten()?), 0.25),
    ];
    everywhere(|device| {
        let x = Tensor::new([-1.0, 0.0, 4.0], device)?;
        for (at, (function, slope)) in functions.into_iter().enumerate() {
            let got = doubles(&grad(&x, |x| function(x)?.sum(..))?)?;
            assert!(got[..2] == [0.0; 2] && (got[2] - slope).abs() < 1e-15, "function {at}: {got:?}");
            for (form, function) in
                elsewhere(function, device).iter().enumerate().filter(|_| !PICKS_BY_DATA.contains(&at))
            {
                assert_eq!(doubles(&grad(&x, |x| function(x)?.sum(..))?)?, got, "function {at}, form {form}");
            }
        }
        let curvature = grad(&x, |x| grad(x, |x| functions[0].0(x)?.sum(..))?.sum(..))?;
        assert_eq!(doubles(&curvature)?, [0.0, 0.0, -1.0 / 32.0]);
        // A zero that was computed meets the slope, and so does an element that is used elsewhere.
        assert!(doubles(&grad(&x, |x| (x.sqrt()? * 0.0).sum(..))?)?[1].is_nan());
        let both = |x: &Tensor| x.sqrt().and_then(|root| Ok(x.gt(0)?.select(&root, 0)?.sum(..)? + root.slice(s![1])?));
        assert_eq!(doubles(&grad(&x, both)?)?, [0.0, f64::INFINITY, 0.25]);
        Ok(())
    })
}

/// Functions of [-1, 0, 4] whose last step has an infinite slope where it meets a constant. Each comes with the sum of
/// its tangents along [1, 1, 1].
const STEEP_AT_CONSTANTS: [(Function, f64); 22] = {
    fn positive(x: &Tensor) -> Result<Tensor> {
        x.gt(0)?.select(x, 0)
    }
    fn last(x: &Tensor) -> Result<Tensor> {
        x.slice(s![2..])
    }
    fn zeros(len: usize, x: &Tensor) -> Result<Tensor> {
        Tensor::zeros([len], x.dtype(), x.device())
    }
    [
        (|x| positive(x)?.sqrt(), 0.25),
        (|x| x.relu()?.pow(0.5), 0.25),
        (|x| (x - 3).maximum(0)?.sqrt(), 0.5),
        (|x| (x - 4).clip(-1, 1)?.asin(), 1.0),
        (|x| Tensor::concat([zeros(2, x)?, last(x)?], 0)?.sqrt(), 0.25),
        (|x| Tensor::stack([last(x)?, zeros(1, x)?], 1)?.sqrt(), 0.25),
        (|x| last(x)?.pad([(1, 2)], 0)?.sqrt(), 0.25),
        (|x| x.slice_set(s![..2], 0)?.sqrt(), 0.25),
        (|x| zeros(3, x)?.slice_set(s![1..2], last(x)?)?.slice_set(s![2..], last(x)?)?.sqrt(), 0.5),
        (|x| zeros(3, x)?.scatter_add(&Tensor::new([1], x.device())?, &last(x)?, 0)?.sqrt(), 0.25),
        (|x| positive(x)?.roll(1, 0)?.sqrt(), 0.25),
        (|x| positive(x)?.take(&Tensor::new([0, -1, 2], x.device())?, 0)?.sqrt(), 0.5),
        (|x| positive(x)?.reshape([3, 1])?.broadcast_to([3, 4])?.transpose(0, 1)?.sum(0)?.sqrt(), 0.5),
        (|x| positive(x)?.flip(0)?.slice(s![..2])?.sqrt(), 0.25),
        (|x| (positive(x)? * positive(x)? + positive(x)? * 0.0).sqrt(), 1.0),
        (|x| positive(x)?.hypot(0)?.sqrt(), 0.25),
        (|x| positive(x)?.log()?.logaddexp(f64::NEG_INFINITY)?.exp()?.sqrt(), 0.25),
        (|x| vmap(x, positive)?.sqrt(), 0.25),
        (|x| positive(x)?.cast(DType::ComplexF64)?.sqrt()?.real(), 0.25),
        (|x| x.slice(s![..0])?.sum(..)?.sqrt(), 0.0),
        // The same through shapes that are unknown at level 2.
        (|x| positive(&x.masked_select(&x.lt(9)?)?)?.sqrt(), 0.25),
        (|x| positive(x)?.masked_select(&x.lt(9)?)?.roll(1, 0)?.pad([(1, 0)], 0)?.sqrt(), 0.25),
    ]
};

#[test]
fn an_infinite_slope_at_a_constant_gives_a_tangent_of_zero() -> Result<()> {
    const FIRST_UNKNOWN_SHAPE: usize = 20;
    everywhere(|device| {
        let x = Tensor::new([-1.0, 0.0, 4.0], device)?;
        let dx = x.ones_like()?;
        for (at, (function, slope)) in STEEP_AT_CONSTANTS.into_iter().enumerate() {
            let got = jvp(&x, &dx, function)?.1;
            assert!((got.sum(..)?.item::<f64>()? - slope).abs() < 1e-15, "function {at}: {got}");
            for (form, function) in elsewhere(function, device).iter().enumerate().filter(|_| at < FIRST_UNKNOWN_SHAPE)
            {
                assert_eq!(doubles(&jvp(&x, &dx, function)?.1)?, doubles(&got)?, "function {at}, form {form}");
            }
            let of_each = vmap(&Tensor::stack([&dx, &(&dx * 2)], 0)?, |dx| jvp(&x, dx, function)?.1.sum(..))?;
            assert!(
                of_each.allclose(Tensor::new([slope, 2.0 * slope], device)?, 0.0, 1e-15)?,
                "function {at}: {of_each}"
            );
        }
        let curvature = jvp(&x, &dx, |x| Ok(jvp(x, &dx, STEEP_AT_CONSTANTS[0].0)?.1))?.1;
        assert_eq!(doubles(&curvature)?, [0.0, 0.0, -1.0 / 32.0]);
        // A zero that was computed meets the slope, and so does an element that only one term leaves constant.
        assert!(doubles(&jvp(&x, &dx, |x| (x * 0.0).sqrt())?.1)?[2].is_nan());
        assert_eq!(doubles(&jvp(&x, &dx, |x| (x.relu()? + x).sqrt())?.1)?[1], f64::INFINITY);
        Ok(())
    })
}

#[test]
fn what_is_left_out_or_constant_stays_known_on_another_device() -> Result<()> {
    everywhere(|device| {
        let (x, other) = (Tensor::new([-1.0, 4.0], device)?, device.isolated()?);
        let mesh = Mesh::local(&[device.clone(), other.clone()], [2])?;
        let moves: [&dyn Fn(Tensor) -> Result<Tensor>; 3] =
            [&|x| x.to_device(&other), &|x| x.distribute(&mesh, &[Shard(0)]), &|x| {
                x.distribute(&mesh, &[Shard(0)])?.to_device(&other)
            }];
        for (at, moved) in moves.into_iter().enumerate() {
            assert_eq!(doubles(&grad(&x, |x| moved(x.sqrt()?)?.slice(s![1]))?)?, [0.0, 0.25], "move {at}");
            assert_eq!(doubles(&jvp(&x, &x, |x| moved(x.relu()?)?.sqrt())?.1)?, [0.0, 1.0], "move {at}");
        }
        Ok(())
    })
}

#[test]
fn a_long_chain_of_selects_needs_no_stack() -> Result<()> {
    on_small_stack(|| {
        let x = Tensor::new([-1.0, 4.0], &device())?;
        let chain = |x: &Tensor| (0..5000).try_fold(x.sqrt()?, |y, _| x.gt(0)?.select(y, 0))?.sum(..);
        assert_eq!(doubles(&grad(&x, chain)?)?, [0.0, 0.25]);
        let chain = |x: &Tensor| (0..5000).try_fold(x.clone(), |y, _| x.gt(0)?.select(y, 0))?.sqrt();
        assert_eq!(doubles(&jvp(&x, &x, chain)?.1)?, [0.0, 1.0]);
        Ok(())
    })
}

#[test]
fn higher_derivatives_through_an_unknown_shape_have_the_same_bits_at_every_level() -> Result<()> {
    let functions: [Function; 3] =
        [|y| Ok(y.tanh()? * y), |y| Ok(y.exp()? * y.softmax(0)? + y), |y| Ok(y.sqrt()? * y.var(0)? - y.cumprod(0)?)];
    for (at, function) in functions.into_iter().enumerate() {
        let [sync, checked, deferred] = LEVELS.map(|level| {
            let x = noise(&[40], DType::F32, 0, &at_level(level))?;
            let pick = |x: &Tensor| x.masked_select(&x.gt(0)?);
            let second = |x: &Tensor, first: &dyn Fn(&Tensor) -> Result<Tensor>| {
                bits(&grad(x, |x| grad(x, |x| first(x)?.sum(..))?.sin()?.sum(..))?)
            };
            Result::<_>::Ok([second(&x, &|x| function(&pick(x)?))?, second(&pick(&x)?, &function)?])
        });
        let sync = sync?;
        assert!(sync == checked? && sync == deferred?, "function {at}");
    }
    Ok(())
}

#[test]
fn terms_from_several_threads_add_up_alike_in_whichever_order_they_were_made() -> Result<()> {
    let x = noise(&[500], DType::F32, 0, &device())?;
    let in_order = |order: [usize; 4]| {
        let loss = |x: &Tensor| {
            let mut terms = [const { None }; 4];
            for at in order {
                let term = || (x * (1.3 + at as f64)).sin()?.sum(..);
                terms[at] = Some(std::thread::scope(|scope| scope.spawn(term).join().unwrap())?);
            }
            Ok(terms.into_iter().flatten().sum())
        };
        bits(&grad(&x, loss)?)
    };
    let first = in_order([0, 1, 2, 3])?;
    assert!([[3, 1, 0, 2], [2, 0, 3, 1]].into_iter().all(|order| in_order(order).unwrap() == first));
    Ok(())
}

#[test]
fn a_loop_that_sets_rows_keeps_rows_and_not_versions() -> Result<()> {
    const ROWS: usize = 300;
    for level in [AsyncLevel::Checked, AsyncLevel::Deferred] {
        let device = at_level(level);
        let (x, w) = (Tensor::ones([ROWS, 256], DType::F32, &device)?, Tensor::ones([256], DType::F32, &device)?);
        let sweep = |(x, w): &(Tensor, Tensor)| {
            (1..ROWS).try_fold(x.clone(), |x, i| x.slice_set(s![i], x.slice(s![i - 1])? * w))?.sum(..)
        };
        let (of_x, of_w) = grad(&(x, w), sweep)?;
        assert_eq!(doubles(&of_w)?, [(ROWS * (ROWS - 1) / 2) as f64; 256]);
        assert_eq!(doubles(&of_x.sum(1)?)?[..2], [256.0 * ROWS as f64, 0.0]);
        assert!(device.stats().peak_bytes <= 8 * 1024 * ROWS as u64, "{:?}", device.stats());
    }
    Ok(())
}

#[test]
fn gradients_of_loops_over_rows_move_bytes_in_proportion_to_the_rows() -> Result<()> {
    let loops: [fn(&Tensor, usize) -> Result<Tensor>; 2] = [
        |w, rows| (1..rows).map(|i| Ok(w.slice(s![i])? * w.slice(s![i - 1])?)).sum(),
        |w, rows| (1..rows).try_fold(w.clone(), |x, i| x.slice_set(s![i], x.slice(s![i - 1])? * w.slice(s![0])?)),
    ];
    for (at, function) in loops.into_iter().enumerate() {
        let [few, many] = [100, 1000].map(|rows| {
            let w = Tensor::ones([rows, 256], DType::F32, &device())?;
            grad(&w, |w| function(w, rows)?.sum(..))?.wait()?;
            Result::<_>::Ok(w.device().stats().bytes_moved)
        });
        let (few, many) = (few?, many?);
        assert!(few > 0 && many < 13 * few, "loop {at}: {few} and {many} bytes");
    }
    Ok(())
}
