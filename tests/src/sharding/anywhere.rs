//! Checks that hold on any mesh, in one process or across several. Every rank runs the same code.

use latens::random::{Distribution::*, Replacement, Rng};
use latens::shard::{Mesh, Placement, Placement::*};
use latens::{AsyncLevel, DType, ErrorKind, Result, Tensor, value_and_grad};

use crate::support::*;

/// Every list of placements on `mesh`, for a tensor of `rank` axes.
pub fn all_placements(mesh: &Mesh, rank: usize, partial: bool) -> Vec<Vec<Placement>> {
    let choices: Vec<_> = (0..rank).map(Shard).chain([Replicate]).chain(partial.then_some(Partial)).collect();
    let extend = |lists: Vec<Vec<_>>, _| {
        lists.iter().flat_map(|list| choices.iter().map(move |&last| [&list[..], &[last]].concat())).collect()
    };
    mesh.shape().iter().fold(vec![Vec::new()], extend)
}

pub fn replicated(x: &Tensor) -> Result<Tensor> {
    let mesh = x.mesh().unwrap();
    x.distribute(mesh, &vec![Replicate; mesh.shape().len()])
}

/// The indices that `rank` holds, worked out from the documented rule.
fn ranges(mesh: &Mesh, rank: usize, shape: &[usize], placements: &[Placement]) -> Vec<std::ops::Range<usize>> {
    let (mut ranges, mut block) = (Vec::from_iter(shape.iter().map(|&len| 0..len)), mesh.size());
    for (placement, &count) in placements.iter().zip(mesh.shape()) {
        block /= count;
        if let Shard(axis) = *placement {
            let all: Vec<_> = ranges[axis].clone().collect();
            let own = all.chunks(all.len().div_ceil(count).max(1)).nth(rank / block % count).unwrap_or(&[]);
            ranges[axis] = own.first().map_or(0..0, |&first| first..first + own.len());
        }
    }
    ranges
}

/// Each local piece of `x` must have the bits of its part of `whole`. This moves nothing between ranks.
#[track_caller]
pub fn assert_pieces(x: &Tensor, whole: &Tensor, placements: &[Placement]) -> Result<()> {
    assert_eq!((x.placements(), x.shape()?, x.dtype()), (Some(placements), whole.shape()?, whole.dtype()));
    let (mesh, expected) =
        (x.mesh().unwrap(), latens::ndarray::ArrayD::from_shape_vec(whole.shape()?, bits(whole)?).unwrap());
    for (at, piece) in x.local_shards().iter().enumerate() {
        let ranges = ranges(mesh, mesh.rank() + at, whole.shape()?, placements);
        let part = expected.slice_each_axis(|axis| ranges[axis.axis.0].clone().into());
        assert_eq!((piece.shape()?, piece.device()), (part.shape(), &mesh.devices()[at]), "{placements:?}");
        assert!(bits(piece)?.iter().eq(&part), "piece {at} of {placements:?}");
    }
    Ok(())
}

/// A tensor whose devices each hold a different summand along the `Partial` axes.
fn spread(whole: &Tensor, mesh: &Mesh, placements: &[Placement]) -> Result<Tensor> {
    let x = whole.distribute(mesh, placements)?;
    let (Some(along), pieces) = (placements.iter().position(|&own| own == Partial), x.local_shards()) else {
        return Ok(x);
    };
    let (count, step) = (mesh.shape()[along] as i64, mesh.shape()[along + 1..].iter().product::<usize>());
    let place = |at: usize| ((mesh.rank() + at) / step) as i64 % count;
    let parts = pieces.iter().enumerate().map(|(at, piece)| piece + (2 * place(at) - (count - 1)));
    Tensor::from_local(parts, whole.shape()?, mesh, placements)
}

pub fn moves_between_any_two_placements(mesh: &Mesh) -> Result<()> {
    let device = &mesh.devices()[0];
    for (shape, dtype) in [([5, 7], DType::F32), ([1, 3], DType::I64), ([0, 2], DType::BF16)] {
        let whole = Tensor::arange(1..1 + shape[0] * shape[1], dtype, device)?.reshape(shape)?;
        for from in all_placements(mesh, 2, true) {
            let x = spread(&whole, mesh, &from)?;
            for to in all_placements(mesh, 2, true) {
                let summed: Vec<_> = to.iter().map(|&own| if own == Partial { Replicate } else { own }).collect();
                let moved = x.distribute(mesh, &to)?;
                assert_eq!(moved.placements(), Some(&to[..]));
                assert_pieces(&moved.distribute(mesh, &summed)?, &whole, &summed)?;
            }
        }
    }
    // This one is summed in two rounds.
    let large = (Tensor::arange(0..301 * 401, DType::I32, device)? % 1000).reshape([301, 401])?;
    let partial = vec![Partial; mesh.shape().len()];
    assert_pieces(&replicated(&spread(&large, mesh, &partial)?)?, &large, &vec![Replicate; partial.len()])
}

fn draws(like: &Tensor) -> Result<Vec<Tensor>> {
    let mut rng = Rng::new(5);
    let distributions = [
        Normal { mean: 1.0, std: 2.0 },
        Uniform { low: -1.0, high: 3.0 },
        Uniform { low: 2.0, high: 2.0 },
        LogNormal { mean: 0.0, std: 0.5 },
        Exponential { rate: 2.0 },
        Geometric { p: 0.3 },
        Bernoulli { p: 0.4 },
        Integers { low: -3, high: 40 },
    ];
    let mut all =
        distributions.iter().map(|&distribution| rng.sample_like(distribution, like)).collect::<Result<Vec<_>>>()?;
    all.push(rng.bernoulli(like)?);
    all.extend(<[Tensor; 2]>::from(rng.dropout(like, 0.3)?));
    Ok(all)
}

pub fn draws_the_unsharded_bits_in_place(mesh: &Mesh) -> Result<()> {
    let device = &mesh.devices()[0];
    for (shape, dtype) in [([5, 7], DType::F32), ([2, 33], DType::F64)] {
        let like = noise(&shape, dtype, 1, device)?.abs()?;
        let (expected, normal) = (draws(&like)?, Normal { mean: 1.0, std: 2.0 });
        for placements in all_placements(mesh, 2, false) {
            let before = mesh.stats();
            let mut got = draws(&like.distribute(mesh, &placements)?)?;
            got.push(Rng::new(5).sample_sharded(normal, shape, dtype, mesh, &placements)?);
            assert_eq!(mesh.stats(), before, "{placements:?}");
            got.iter()
                .zip(expected.iter().cycle())
                .try_for_each(|(got, whole)| assert_pieces(got, whole, &placements))?;
        }
    }
    Ok(())
}

pub fn sums_a_partial_before_sampling(mesh: &Mesh) -> Result<()> {
    let (p, axes) = (Tensor::full([4, 6], 0.5, DType::F32, &mesh.devices()[0])?, mesh.shape().len());
    // No summand is a probability.
    let (got, before) = (spread(&p, mesh, &vec![Partial; axes])?, mesh.stats().collectives);
    draws(&got)?
        .iter()
        .zip(draws(&p)?)
        .try_for_each(|(got, whole)| assert_pieces(got, &whole, &vec![Replicate; axes]))?;
    assert!(mesh.stats().collectives > before);
    let picks = |weights| Rng::new(3).multinomial(weights, 2, Replacement::Without);
    assert_pieces(&picks(&got)?, &picks(&p)?, &vec![Replicate; axes])
}

pub fn shards_multinomial_by_batch_only(mesh: &Mesh) -> Result<()> {
    for (categories, k, replacement) in
        [(9, 4, Replacement::With), (70, 3, Replacement::Without), (1100, 1, Replacement::With)]
    {
        let weights = noise(&[3, 5, categories], DType::F32, 2, &mesh.devices()[0])?.abs()?;
        let expected = Rng::new(3).multinomial(&weights, k, replacement)?;
        for placements in all_placements(mesh, 3, false) {
            let (sharded, before) = (weights.distribute(mesh, &placements)?, mesh.stats().collectives);
            let picks = Rng::new(3).multinomial(&sharded, k, replacement)?;
            let (moved, cuts_categories) = (mesh.stats().collectives > before, placements.contains(&Shard(2)));
            assert!(moved == cuts_categories && !picks.placements().unwrap().contains(&Shard(2)), "{placements:?}");
            assert_pieces(&picks, &expected, if moved { picks.placements().unwrap() } else { &placements })?;
        }
    }
    Ok(())
}

/// The last rank's rows hold the bad index.
pub fn one_shard_fails_every_dependent(mesh: &Mesh) -> Result<()> {
    let (device, rows, count) = (&mesh.devices()[0], vec![Shard(0); mesh.shape().len()], mesh.size());
    let table = Tensor::new([1.0, 2.0, 3.0], device)?.distribute(mesh, &vec![Replicate; rows.len()])?;
    let index = |last: i64| {
        Tensor::from_vec([vec![1; count - 1], vec![last]].concat(), [count], device)?.distribute(mesh, &rows)
    };
    for level in LEVELS {
        mesh.devices().iter().for_each(|device| device.set_async_level(level));
        let (picked, line) = (table.take(&index(7)?, 0), line!());
        assert_eq!(picked.is_err(), level == AsyncLevel::Sync);
        let total = picked.and_then(|picked| replicated(&(picked.sum(..)? * 2)));
        for at in [0, mesh.devices().len() - 1, 0] {
            let error = fails(
                total.clone().and_then(|total| total.local_shards()[at].item::<f64>()),
                ErrorKind::Index,
                &["index 7", "length 3"],
            );
            assert_eq!((line_of(&error), error.as_async().is_some()), (line, level != AsyncLevel::Sync));
        }
        assert_eq!(replicated(&table.take(&index(2)?, 0)?.sum(..)?)?.item::<f64>()?, (2 * count + 1) as f64);
        mesh.sync()?;
    }
    Ok(())
}

/// The last rank holds the bad index, and every rank's columns are picked by it.
pub fn a_bad_index_fails_every_piece_that_used_it(mesh: &Mesh) -> Result<()> {
    let (device, count) = (&mesh.devices()[0], mesh.size());
    let [rows, columns] = [0, 1].map(|axis| vec![Shard(axis); mesh.shape().len()]);
    let index = Tensor::from_vec([vec![1; count - 1], vec![7]].concat(), [count], device)?.distribute(mesh, &rows)?;
    let (table, terms) = (mesh.zeros([3, 64], DType::F32, &columns)?, mesh.zeros([count, 64], DType::F32, &columns)?);
    let column = index.expand_dims(1)?;
    let results = [
        table.take(&index, 0)?,
        table.take_along_axis(&column, 0)?,
        table.scatter_add(&index, &terms, 0)?,
        table.scatter_add(&column, &terms, 0)?,
    ];
    for piece in results.iter().flat_map(Tensor::local_shards) {
        fails(piece.wait(), ErrorKind::Index, &["index 7"]);
    }
    Ok(())
}

pub fn a_rank_out_of_memory_fails_every_dependent(mesh: &Mesh) -> Result<()> {
    let x = mesh.full([1 << 20], 1, DType::F32, &vec![Shard(0); mesh.shape().len()])?;
    x.wait()?;
    let last = mesh.devices().get(mesh.size() - 1 - mesh.rank());
    last.inspect(|device| device.set_memory_limit(Some((4 << 20) / mesh.size() as u64 + 4096)));
    let gathered = replicated(&x)?;
    last.inspect(|device| device.set_memory_limit(None));
    let everywhere = replicated(&gathered.distribute(mesh, x.placements().unwrap())?.sum(..)?)?;
    everywhere.local_shards().iter().for_each(|piece| _ = fails(piece.wait(), ErrorKind::OutOfMemory, &[]));
    assert_eq!(replicated(&x)?.sum(..)?.item::<f64>()?, 1_048_576.0);
    Ok(())
}

pub fn each_rank_holds_its_share(mesh: &Mesh) -> Result<()> {
    let (rows, share) = (vec![Shard(0); mesh.shape().len()], (4 << 20) / mesh.size() as u64);
    for level in [AsyncLevel::Sync, AsyncLevel::Deferred] {
        mesh.devices().iter().for_each(|device| device.set_async_level(level));
        let x = Rng::new(0).sample_sharded(Uniform { low: 0.0, high: 1.0 }, [1024, 1024], DType::F32, mesh, &rows)?;
        x.wait().and(mesh.sync())?;
        assert!(mesh.devices().iter().all(|device| device.stats().bytes_in_use == share));
    }
    // Nothing on the way is larger either.
    mesh.devices().iter().for_each(|device| device.set_memory_limit(Some(share * 5 / 4)));
    let z = Rng::new(0).sample_sharded(Normal { mean: 0.0, std: 1.0 }, [1024, 1024], DType::F32, mesh, &rows)?;
    z.wait()?;
    assert!((z.square()?.mean(..)?.item::<f64>()? - 1.0).abs() < 0.01);
    mesh.devices().iter().for_each(|device| device.set_memory_limit(None));
    drop(z);
    let x = Tensor::arange(0..1 << 20, DType::F32, &mesh.devices()[0])?.distribute(mesh, &rows)?;
    x.wait().and(mesh.sync())?;
    assert!(mesh.devices().iter().all(|device| device.stats().bytes_in_use == share));
    Ok(())
}

/// The batch is cut along the first axis of the mesh, the hidden layer along the last, or both.
pub fn trains_as_one_device_does(mesh: &Mesh) -> Result<()> {
    let (device, last) = (&mesh.devices()[0], mesh.shape().len() - 1);
    let noise = |shape: &[usize], seed| noise(shape, DType::F64, seed, device);
    let (x, labels) = (noise(&[5, 4], 0)?, Tensor::new([0, 2, 1, 1, 2], device)?);
    let train = |mut weights: [Tensor; 2], x: &Tensor| {
        let mut rng = Rng::new(1);
        for _ in 0..2 {
            let (_, grads) = value_and_grad(&weights, |[up, down]| {
                let hidden = rng.dropout(&x.matmul(up)?.relu()?, 0.25)?.0;
                (-hidden.matmul(down)?.log_softmax(1)?.index_one_hot(&labels, 1)?).mean(..)
            })?;
            weights.iter_mut().zip(grads).for_each(|(weight, grad)| *weight -= grad);
        }
        Result::<_>::Ok(weights)
    };
    let [up, down] = [noise(&[4, 9], 1)?, noise(&[9, 3], 2)?];
    let expected = train([up.clone(), down.clone()], &x)?;
    let cut = |x: &Tensor, axis: Option<usize>, along: usize| {
        let placement = |own| axis.filter(|_| own == along).map_or(Replicate, Shard);
        x.distribute(mesh, &Vec::from_iter((0..=last).map(placement)))
    };
    for (batch, hidden) in [(Some(0), None), (None, Some([1, 0])), (Some(0), Some([1, 0]))] {
        let start = [cut(&up, hidden.map(|axes| axes[0]), last)?, cut(&down, hidden.map(|axes| axes[1]), last)?];
        for ((got, expected), start) in train(start.clone(), &cut(&x, batch, 0)?)?.iter().zip(&expected).zip(&start) {
            assert!(got.placements() == start.placements() && replicated(got)?.allclose(expected, 1e-12, 1e-12)?);
        }
    }
    Ok(())
}

pub fn solves_with_the_same_function(mesh: &Mesh) -> Result<()> {
    let device = &mesh.devices()[0];
    let (m, x) = (noise(&[37, 37], DType::F64, 1, device)?, noise(&[37], DType::F64, 2, device)?);
    let a = m.matmul(&m.transpose(0, 1)?)? + Tensor::eye(37, DType::F64, device)?;
    let (b, a) = (a.matmul(&x)?, a.distribute(mesh, &vec![Shard(0); mesh.shape().len()])?);
    let (found, iterations) = crate::solver::conjugate_gradient(&a, &b, 1e-11, 200)?;
    assert!(iterations.is_some() && replicated(&(found - x).norm(..)?)?.item::<f64>()? < 1e-10);
    Ok(())
}
