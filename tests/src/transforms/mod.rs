//! `vjp`, `jvp`, `vmap`, `jacobian`, `hessian` and `custom_grad`.

mod data_shapes;
mod moves;
mod params;
mod programs;

use latens::random::{Distribution::Normal, Rng};
use latens::shard::Placement::*;
use latens::{DType, ErrorKind, Result, Tensor, custom_grad, grad, hessian, jacobian, jvp, s, vjp, vmap};

use crate::support::*;

#[test]
fn a_jacobian_has_the_results_axes_and_then_the_parameters_by_rows_and_by_columns() -> Result<()> {
    everywhere(|device| {
        let x = noise(&[2, 3], DType::F64, 0, device)?;
        for columns in [1, 7] {
            let w = noise(&[3, columns], DType::F64, 1, device)?;
            let got = jacobian(&x, |x| x.sin()?.matmul(&w))?;
            // dy[i, j] / dx[k, l] is cos(x[k, l]) w[l, j] where i is k.
            let same_row = Tensor::eye(2, DType::F64, device)?.reshape([2, 1, 2, 1])?;
            let expected = same_row * x.cos()? * w.transpose(0, 1)?.reshape([columns, 1, 3])?;
            assert!(got.shape()? == [2, columns, 2, 3] && got.allclose(expected, 0.0, 1e-15)?, "{got}");
        }
        let pair = (Tensor::new(2.0, device)?, Tensor::new([3.0], device)?);
        let ((aa, ab), more) = jacobian(&pair, |(a, b)| Ok((a * b, vec![a.square()?, b.argmax(0)?])))?;
        assert_eq!([aa.shape()?, ab.shape()?], [&[1][..], &[1, 1]]);
        let all = [aa, ab, more[0].0.clone(), more[0].1.clone(), more[1].0.clone()];
        assert_eq!(all.map(|block| block.item::<f64>().unwrap()), [3.0, 2.0, 4.0, 0.0, 0.0]);
        Ok(())
    })
}

#[test]
fn the_hessian_of_rosenbrocks_function_is_the_known_one() -> Result<()> {
    let rosenbrock = |x: &Tensor| {
        let (earlier, later) = (x.slice(s![..-1])?, x.slice(s![1..])?);
        (100 * (later - earlier.square()?).square()? + (1 - earlier).square()?).sum(..)
    };
    let got = hessian(&Tensor::new([1.0, 1.0, 1.0], &device())?, rosenbrock)?;
    assert_eq!(doubles(&got)?, [802.0, -400.0, 0.0, -400.0, 1002.0, -400.0, 0.0, -400.0, 200.0]);
    let of_each = hessian(&Tensor::new([1.0, 2.0], &device())?, |x| x.pow(3))?;
    assert_eq!((of_each.shape()?, doubles(&of_each)?), (&[2, 2, 2][..], vec![6.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 12.0]));
    Ok(())
}

#[test]
fn vmap_records_each_op_once_and_nests() -> Result<()> {
    let device = device();
    let w = noise(&[20, 30], DType::F32, 0, &device)?;
    let [few, many] = [8, 64].map(|count| {
        let xs = noise(&[count, 30], DType::F32, 1, &device)?;
        device.sync()?;
        let before = device.stats().ops_recorded;
        let ys = vmap(&xs, |x| w.matmul(x)?.tanh())?;
        let recorded = device.stats().ops_recorded - before;
        assert!(ys.explain()?.to_string().contains("library product"));
        assert!(ys.allclose(xs.matmul(&w.transpose(0, 1)?)?.tanh()?, 0.0, 1e-5)?);
        Result::<_>::Ok(recorded)
    });
    assert_eq!(few?, many?);

    let (a, b) = (Tensor::new([1, 2], &device)?, Tensor::new([10, 20, 30], &device)?);
    let table = vmap(&a, |a| vmap(&b, |b| Ok((a + b, a.clone(), b.clone()))))?;
    assert_eq!(table.0.to_string(), "[[11 21 31]\n [12 22 32]]");
    assert_eq!([table.1.to_vec::<i32>()?, table.2.to_vec()?], [[1, 1, 1, 2, 2, 2], [10, 20, 30, 10, 20, 30]]);
    let shared = Tensor::zeros([2, 2], DType::F32, &device)?.matrix_transpose()?;
    assert_eq!(shared.matmul(Tensor::zeros([0, 3, 2], DType::F32, &device)?.matrix_transpose()?)?.shape()?, [0, 2, 3]);
    let none = Tensor::zeros([0, 9, 9], DType::F32, &device)?;
    assert_eq!(
        vmap(&none, |a| Ok(a.inv()? + a.svd()?.u + a.expm()? + grad(a, |a| a.qr()?.r.sum(..))?))?.shape()?,
        [0, 9, 9]
    );
    Ok(())
}

#[test]
fn each_example_has_its_own_indices_and_order() -> Result<()> {
    everywhere(|device| {
        let (table, terms) = (noise(&[5, 40], DType::F64, 0, device)?, noise(&[2, 3, 40], DType::F64, 1, device)?);
        let indices = Tensor::new([[4, 0, 4], [1, 1, -1]], device)?;
        let function = |(index, terms): &(Tensor, Tensor)| {
            let counts = index.zeros_like()?.pad([(0, 2)], 0)?.scatter_add(index, &Tensor::new(1, device)?, 0)?;
            let of_table = grad(&table, |table| (table.take(index, 0)? * terms).sum(..))?;
            let order = terms.slice(s![0])?.argsort(0)?;
            Ok(vec![
                table.scatter_add(index, terms, 0)?,
                counts,
                of_table,
                order,
                index.one_hot(5, DType::U8)?,
                12 / index,
            ])
        };
        let got = vmap(&(indices.clone(), terms.clone()), function)?;
        for at in 0..2 {
            for (got, expected) in got.iter().zip(function(&(indices.slice(s![at])?, terms.slice(s![at])?))?) {
                assert!(got.slice(s![at])?.allclose(expected, 0.0, 1e-14)?, "{got}");
            }
        }
        let (picked, line) = (vmap(&(&indices + 1), |index| table.take(index, 0)), line!());
        assert_eq!(line_of(&fails(picked.and_then(|picked| picked.wait()), ErrorKind::Index, &["index 5"])), line);
        Ok(())
    })
}

#[test]
fn a_draw_under_vmap_is_that_of_the_whole_stack() -> Result<()> {
    let (device, normal) = (device(), Normal { mean: 0.0, std: 1.0 });
    let xs = Tensor::ones([2, 3, 50], DType::F32, &device)?;
    let mut rng = Rng::new(3);
    let draws =
        |x: &Tensor, rng: &mut Rng| Ok((rng.sample(normal, x.shape()?, DType::F32, &device)?, rng.dropout(x, 0.5)?.0));
    let got = vmap(&xs, |rows| vmap(rows, |x| draws(x, &mut rng)))?;
    let mut whole = Rng::new(3);
    let expected = draws(&xs, &mut whole)?;
    assert!(bits(&got.0)? == bits(&expected.0)? && bits(&got.1)? == bits(&expected.1)? && rng == whole);

    // A mask that was drawn before is the same in every row of a Jacobian, though its op is recorded again.
    let x = noise(&[9], DType::F64, 0, &device)?;
    let function = |x: &Tensor| Ok(Rng::new(1).dropout(&x.masked_select(&x.lt(2)?)?, 0.5)?.0);
    assert!(jacobian(&x, function)?.matmul(&x)?.allclose(function(&x)?, 0.0, 0.0)?);
    Ok(())
}

#[test]
fn what_vmap_cannot_do_is_an_error_that_says_so() -> Result<()> {
    for device in LEVELS.map(at_level) {
        let xs = noise(&[3, 4], DType::F32, 0, &device)?;
        let (result, line) = (vmap(&xs, |x| x.masked_select(&x.gt(0)?)), line!());
        assert_eq!(line_of(&fails(result, ErrorKind::Shape, &["depends on data", "vmap"])), line);
        fails(vmap(&xs, |x| x.sum(..)?.item::<f32>().map(drop)), ErrorKind::InvalidArgument, &["inside vmap"]);
        fails(vmap(&xs, |x| x.matmul(&xs)), ErrorKind::Shape, &["[4] and [3, 4]"]);
        fails(vmap(&(xs.clone(), xs.transpose(0, 1)?), |_| Ok(())), ErrorKind::Shape, &["3 examples", "\"1\" has 4"]);
        fails(vmap(&xs.sum(..)?, |_| Ok(())), ErrorKind::Shape, &["no axis"]);
        let mut escaped = None;
        vmap(&xs, |x| Ok(_ = escaped.insert(x.clone())))?;
        fails(escaped.unwrap().to_vec::<f32>(), ErrorKind::InvalidArgument, &["inside vmap"]);
        // A mask that all examples share gives them one shape.
        let mask = Tensor::new([1, 0, 0, 1], &device)?.cast(DType::Bool)?;
        assert_eq!(bits(&vmap(&xs, |x| x.masked_select(&mask))?)?, bits(&xs.slice(s![.., ..;3])?)?);
    }
    Ok(())
}

#[test]
fn tangents_and_cotangents_must_fit() -> Result<()> {
    let x = noise(&[3], DType::F32, 0, &device())?;
    fails(jvp(&x, &x.sum(..)?, |x| x.exp()), ErrorKind::Shape, &["tangent has shape []", "[3]"]);
    let (_, pullback) = vjp(&x, |x| Ok((x.exp()?, x.argmax(0)?)))?;
    fails(pullback.apply(&x), ErrorKind::InvalidArgument, &["cotangent"]);
    fails(pullback.apply(&(x.slice(s![1..])?, x.clone())), ErrorKind::Shape, &["cotangent \"0\" has shape [2]"]);
    assert_eq!(bits(&pullback.apply(&(x.ones_like()?, x.clone()))?)?, bits(&x.exp()?)?);
    Ok(())
}

#[test]
fn forward_mode_keeps_no_tape() -> Result<()> {
    let device = device();
    let (x, w) = (noise(&[64, 64], DType::F32, 0, &device)?, noise(&[64, 64], DType::F32, 1, &device)? * 0.2);
    let [short, long] = [100, 1000].map(|steps| {
        device.sync()?;
        device.reset_peak_bytes();
        jvp(&x, &x, |x| (0..steps).try_fold(x.clone(), |h, _| h.matmul(&w)?.softmax(1)))?.1.wait()?;
        Result::<_>::Ok(device.stats().peak_bytes)
    });
    let (short, long) = (short?, long?);
    assert!(long <= 2 * short, "{short} and {long} bytes");
    Ok(())
}

#[test]
fn a_custom_gradient_serves_every_transform() -> Result<()> {
    // Its backward function claims the slope of a cube, which the forward one does not have.
    let function = |x: &Tensor| custom_grad(x, |x| x.square(), |x, _, dy| Ok(3 * x.square()? * dy));
    everywhere(|device| {
        let x = Tensor::new([1.0, 2.0], device)?;
        let total = |x: &Tensor| function(x)?.sum(..);
        let slopes = [
            grad(&x, total)?,
            jvp(&x, &x.ones_like()?, function)?.1,
            vmap(&x, |x| grad(x, function))?,
            grad(&x, |x| vmap(x, function)?.sum(..))?,
            jacobian(&x, function)?.diagonal()?,
            jacobian(&x, |x| function(x)?.tile([2]))?.slice(s![2..])?.diagonal()?,
        ];
        assert_eq!(slopes.map(|slope| doubles(&slope).unwrap()), [[3.0, 12.0]; 6]);
        assert_eq!(
            (doubles(&function(&x)?)?, doubles(&hessian(&x, total)?)?),
            (vec![1.0, 4.0], vec![6.0, 0.0, 0.0, 12.0])
        );

        let scaled = |w: &Tensor, x: &Tensor| {
            let own = x.clone();
            custom_grad(w, |w| Ok(w * x), move |_, _, dy| Ok(10 * dy * &own))
        };
        assert_eq!(grad(&x.sum(..)?, |w| vmap(&x, |x| scaled(w, x))?.sum(..))?.item::<f64>()?, 30.0);
        fails(grad(&x, |x| scaled(x, x)?.sum(..)), ErrorKind::InvalidArgument, &["captured"]);
        let misshapen = |x: &Tensor| custom_grad(x, |x| x.sum(..), |_, _, dy| Ok(dy.clone()));
        fails(grad(&x, misshapen), ErrorKind::Shape, &["custom_grad", "gradient has shape []"]);
        Ok(())
    })
}

#[test]
fn sharded_examples_stay_sharded() -> Result<()> {
    let mesh = crate::sharding::mesh(&[2]);
    let device = &mesh.devices()[0];
    let (xs, w) = (noise(&[6, 4], DType::F64, 0, device)?, noise(&[4, 4], DType::F64, 1, device)?);
    let each =
        |x: &Tensor| Ok((grad(&w, |w| w.matmul(x)?.softmax(0)?.slice(s![0]))?, jvp(x, x, |x| x.cumsum(0)?.max(0))?.1));
    let expected = vmap(&xs, each)?;
    let got = vmap(&xs.distribute(&mesh, &[Shard(0)])?, each)?;
    assert_eq!((got.0.placements(), got.1.placements()), (Some(&[Shard(0)][..]), Some(&[Shard(0)][..])));
    assert!(got.0.allclose(expected.0, 0.0, 1e-14)? && got.1.allclose(expected.1, 0.0, 1e-14)?);

    let spread = |xs: &Tensor| vmap(xs, |x| x.distribute(&mesh, &[Shard(0)])?.square());
    assert_eq!(spread(&xs)?.placements(), Some(&[Shard(1)][..]));
    assert_eq!(bits(&grad(&xs, |xs| spread(xs)?.sum(..))?)?, bits(&(2 * &xs))?);
    assert_eq!(bits(&jvp(&xs, &xs.ones_like()?, spread)?.1)?, bits(&(2 * &xs))?);
    Ok(())
}
