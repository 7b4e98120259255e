//! Meshes within one process. `ranks.rs` has those across processes.

mod anywhere;
mod programs;

use latens::random::{Distribution::Normal, Rng};
use latens::shard::{Mesh, Placement::*};
use latens::testing::{pause, simulate_error};
use latens::{DType, ErrorKind, Result, Tensor, s};

use self::anywhere::assert_pieces;
use crate::support::*;

pub fn mesh(shape: &[usize]) -> Mesh {
    Mesh::local(&Vec::from_iter((0..shape.iter().product()).map(|_| device())), shape).unwrap()
}

macro_rules! on_meshes {
    ($($name:ident: $($shape:expr),*;)*) => {$(
        #[test]
        fn $name() -> Result<()> {
            [$(&$shape[..]),*].into_iter().try_for_each(|shape| anywhere::$name(&mesh(shape)))
        }
    )*};
}

on_meshes! {
    moves_between_any_two_placements: [4], [2, 3], [1, 2];
    draws_the_unsharded_bits_in_place: [1], [2], [3], [8], [2, 2];
    sums_a_partial_before_sampling: [3], [2, 2];
    shards_multinomial_by_batch_only: [4], [2, 2];
    one_shard_fails_every_dependent: [3], [2, 2];
    a_bad_index_fails_every_piece_that_used_it: [3], [2, 2];
    a_rank_out_of_memory_fails_every_dependent: [4];
    each_rank_holds_its_share: [4], [2, 4];
    trains_as_one_device_does: [4], [2, 2];
    solves_with_the_same_function: [1], [3], [2, 2];
}

#[test]
fn chunks_are_as_long_as_they_can_be() -> Result<()> {
    let mesh = mesh(&[4]);
    assert_eq!(mesh.local_ranges([5], &[Shard(0)])?.concat(), [0..2, 2..4, 4..5, 5..5]);
    let pieces = mesh.positions([5], &[Shard(0)])?.local_shards();
    assert_eq!(
        pieces.iter().map(Tensor::to_vec::<i64>).collect::<Result<Vec<_>>>()?,
        [&[0, 1][..], &[2, 3], &[4], &[]]
    );
    Ok(())
}

#[test]
fn each_move_is_its_own_collective() -> Result<()> {
    let mesh = mesh(&[4]);
    let whole = noise(&[512, 512], DType::F32, 0, &mesh.devices()[0])?;
    // In quarters of the tensor's bytes, over all four devices.
    let moves = [
        (Shard(0), Replicate, 1, 12),
        (Replicate, Shard(1), 0, 0),
        (Shard(0), Shard(1), 1, 3),
        (Partial, Replicate, 1, 24),
        (Partial, Shard(0), 1, 12),
        (Shard(1), Partial, 0, 0),
    ];
    for (from, to, collectives, quarters) in moves {
        let (x, before) = (whole.distribute(&mesh, &[from])?, mesh.stats());
        let (moved, after) = (x.distribute(&mesh, &[to])?, mesh.stats());
        let counted = (after.collectives - before.collectives, after.bytes_moved - before.bytes_moved);
        assert_eq!(counted, (collectives, quarters * 512 * 512), "{from:?} to {to:?}");
        assert!(bits(&moved)? == bits(&whole)?);
    }
    Ok(())
}

#[test]
fn a_column_then_row_sharded_network_needs_one_all_reduce() -> Result<()> {
    let mesh = mesh(&[4]);
    let noise = |shape: &[usize], seed| noise(shape, DType::F64, seed, &mesh.devices()[0]);
    let (x, b1, b2) = (noise(&[3, 50, 8], 0)?, noise(&[30], 1)?, noise(&[8], 2)?);
    let (w1, w2) = (noise(&[8, 30], 3)?, noise(&[30, 8], 4)?);
    let network = |w1: &Tensor, w2: &Tensor| ((x.matmul(w1)? + &b1).gelu()?.matmul(w2)? + &b2).layer_norm(-1, 1e-5);
    let y = network(&w1.distribute(&mesh, &[Shard(1)])?, &w2.distribute(&mesh, &[Shard(0)])?)?;
    assert!(y.placements() == Some(&[Replicate]) && y.allclose(network(&w1, &w2)?, 1e-12, 1e-12)?);
    assert_eq!(mesh.stats().collectives, 1);
    Ok(())
}

#[test]
fn the_backward_pass_is_sharded_as_the_forward_one_is() -> Result<()> {
    let mesh = mesh(&[4]);
    let ones = |shape: [usize; 2], placement| mesh.full(shape, 1, DType::F32, &[placement]);
    let (x, weights) = (ones([4096, 8], Shard(0))?, [ones([8, 256], Replicate)?, ones([256, 8], Replicate)?]);
    let grads = latens::grad(&weights, |[up, down]| x.matmul(up)?.matmul(down)?.sum(..))?;
    assert!(grads.iter().all(|grad| doubles(grad).is_ok_and(|all| all == [4096.0 * 8.0; 2048])));
    // One all-reduce for each weight, and the hidden layer's 4 MiB are never on one device.
    assert_eq!(mesh.stats().collectives, 2);
    assert!(mesh.devices().iter().all(|device| device.stats().peak_bytes < 4 << 20));
    Ok(())
}

#[test]
fn a_mesh_of_one_device_does_the_work_of_that_device() -> Result<()> {
    let [plain, meshed] = [false, true].map(|is_meshed| {
        let mesh = mesh(&[1]);
        let device = &mesh.devices()[0];
        let (m, b) = (noise(&[40, 40], DType::F64, 1, device)?, noise(&[40], DType::F64, 2, device)?);
        let a = m.matmul(&m.transpose(0, 1)?)?;
        let a = if is_meshed { a.distribute(&mesh, &[Shard(0)])? } else { a };
        let solve = |iterations| {
            let before = device.stats().kernels_launched;
            let x = bits(&crate::solver::conjugate_gradient(&a, &b, 0.0, iterations)?.0)?;
            device.sync().map(|()| (x, device.stats().kernels_launched - before))
        };
        let ((_, _), (_, few), (x, many)) = (solve(1)?, solve(5)?, solve(15)?);
        Result::<_>::Ok((x, many - few, mesh.stats()))
    });
    assert_eq!(plain?, meshed?);
    Ok(())
}

/// The cost model in docs/sharding.md rests on these counts.
#[test]
fn an_iteration_of_conjugate_gradient_is_one_gather_and_five_sums() -> Result<()> {
    let (k, n) = (4, 64);
    let [few, many] = [2, 3].map(|iterations| {
        let mesh = mesh(&[k]);
        let a = noise(&[n, n], DType::F64, 1, &mesh.devices()[0])?.distribute(&mesh, &[Shard(0)])?;
        crate::solver::conjugate_gradient(&a, &a.sum(1)?, 0.0, iterations).map(|_| mesh.stats())
    });
    let (few, many, received) = (few?, many?, 8 * (k - 1) * (n / k + 5));
    assert_eq!((many.collectives - few.collectives, many.bytes_moved - few.bytes_moved), (6, (k * received) as u64));
    Ok(())
}

#[test]
fn a_timeout_that_is_no_time_is_refused() {
    if is_child() {
        fails(Mesh::join(&device(), [1]), ErrorKind::InvalidArgument, &["LATENS_MESH_TIMEOUT"]);
        return;
    }
    for text in ["0", "5m", "inf"] {
        rerun("sharding::a_timeout_that_is_no_time_is_refused", 1, &[("LATENS_MESH_TIMEOUT", text)]);
    }
}

#[test]
fn work_along_whole_axes_moves_nothing_and_keeps_its_bits() -> Result<()> {
    let mesh = mesh(&[3]);
    let whole = noise(&[7, 6, 300], DType::F32, 0, &mesh.devices()[0])?;
    let (v, index) = (noise(&[300], DType::F32, 1, whole.device())?, Tensor::new([5, 0, 5], whole.device())?);
    let work = |x: &Tensor| {
        let x = x.softmax(-1)?.cumsum(-1)?.tril(200)?.sort(1)?.take(&index, 1)?.slice_set(s![.., 0], 2.0)?;
        Tensor::concat([&x, &x], 1)?.matmul(&v)?.reshape([7, 2, 3])?.transpose(0, 2)?.max(1)
    };
    assert_pieces(&work(&whole.distribute(&mesh, &[Shard(0)])?)?, &work(&whole)?, &[Shard(1)])?;
    assert_eq!(mesh.stats().collectives, 0);
    Ok(())
}

#[test]
fn an_op_without_a_rule_gathers_and_is_right() -> Result<()> {
    let mesh = mesh(&[2, 2]);
    let whole = noise(&[3, 5, 5], DType::F64, 0, &mesh.devices()[0])?;
    let x = whole.distribute(&mesh, &[Shard(0), Shard(2)])?;
    type Op = fn(&Tensor) -> Result<Tensor>;
    let ops: [Op; 8] = [
        |x| Ok(x.polar()?.u),
        Tensor::inv,
        |x| Ok(x.svd()?.s),
        |x| x.gt(0)?.nonzero(),
        |x| (x * 3).round()?.unique(),
        |x| x.roll(2, 2)?.pad([(1, 0), (0, 0), (2, 1)], 9),
        |x| latens::einsum("bii,bij->j", [x, x]),
        |x| Ok(x.top_k(2, 2)?.1),
    ];
    for (at, op) in ops.iter().enumerate() {
        assert!(op(&x)?.allclose(op(&whole)?, 1e-9, 1e-12)?, "op {at}");
    }
    assert_eq!((x.to_string(), bits(&x.to_device(&device())?)?), (whole.to_string(), bits(&whole)?));
    let file = tempfile::NamedTempFile::new()?;
    latens::io::save_npy(file.path(), &x)?;
    assert_eq!(bits(&latens::io::load_npy(file.path(), whole.device())?)?, bits(&whole)?);
    Ok(())
}

#[test]
fn an_empty_system_stays_on_the_mesh() -> Result<()> {
    let mesh = mesh(&[2]);
    let (a, b) =
        (mesh.zeros([2, 0, 0], DType::F64, &[Shard(0)])?, Tensor::zeros([0, 3], DType::F64, &mesh.devices()[1])?);
    let none = mesh.zeros([1, 0], DType::F64, &[Shard(0)])?;
    let one = Tensor::eye(1, DType::F64, &mesh.devices()[1])?;
    for (result, expected) in [(a.solve(&b)?, &[][..]), (one.solve(&none)?, &[]), (a.det()?, &[1.0; 2])] {
        assert_eq!((result.mesh(), &doubles(&result)?[..]), (Some(&mesh), expected));
    }
    Ok(())
}

#[test]
fn collectives_are_recorded_without_waiting() -> Result<()> {
    let mesh = mesh(&[3]);
    let paused: Vec<_> = mesh.devices().iter().map(pause).collect();
    let z = Rng::new(0).sample_sharded(Normal { mean: 2.0, std: 0.0 }, [30, 40], DType::F32, &mesh, &[Shard(0)])?;
    let total = z.transpose(0, 1)?.matmul(&z)?.distribute(&mesh, &[Shard(1)])?.cumsum(1)?.max(..)?;
    assert!(mesh.stats().collectives >= 3);
    drop(paused);
    assert_eq!(total.item::<f32>()?, 4.0 * 30.0 * 40.0);
    Ok(())
}

#[test]
fn dropped_shards_are_recomputed_and_a_collectives_result_stays() -> Result<()> {
    let mesh = mesh(&[2]);
    mesh.devices().iter().for_each(|device| device.set_drop_enabled(true));
    let z = Rng::new(0).sample_sharded(Normal { mean: 0.0, std: 1.0 }, [33, 40], DType::F32, &mesh, &[Shard(1)])?;
    let (moved, expected) = (z.distribute(&mesh, &[Shard(0)])?, bits(&z)?);
    let before = mesh.stats();
    for x in [&z, &moved] {
        x.wait().and(x.drop_storage())?;
        assert!(bits(x)? == expected);
    }
    assert!(mesh.stats() == before && mesh.devices().iter().all(|device| device.stats().recomputes > 0));
    Ok(())
}

#[test]
fn a_failed_piece_fails_a_read_of_the_whole() -> Result<()> {
    let mesh = mesh(&[2]);
    let [first, second] = mesh.devices() else { panic!() };
    let parts = [Tensor::ones([1], DType::F32, first)?, simulate_error(second)?.reshape([1])?];
    let x = Tensor::from_local(parts, [2], &mesh, &[Shard(0)])?;
    fails((&x * 2).to_vec::<f32>(), ErrorKind::Device, &["simulated"]);
    fails(x.max(..)?.local_shards()[0].wait(), ErrorKind::Device, &["simulated"]);
    assert_eq!(x.local_shards()[0].to_vec::<f32>()?, [1.0]);
    Ok(())
}

#[test]
fn bad_meshes_and_placements_are_refused() -> Result<()> {
    use ErrorKind::{DType as Type, Device, InvalidArgument, Shape};
    let (pair, other, device) = (mesh(&[2]), mesh(&[2]), device());
    fails(Mesh::local(&[device.clone(), device.clone()], [2]), InvalidArgument, &["twice", "isolated"]);
    fails(Mesh::local(pair.devices(), [3]), InvalidArgument, &["needs 3 devices, not 2"]);
    fails(Mesh::local(&[], [0]), InvalidArgument, &["[0]"]);
    fails(Mesh::local(pair.devices(), [usize::MAX, 2]), InvalidArgument, &["2^20"]);
    let x = Tensor::ones([4], DType::F32, &device)?;
    fails(x.distribute(&pair, &[]), InvalidArgument, &["each of its 1 axes"]);
    fails(x.distribute(&pair, &[Shard(1)]), Shape, &["Shard(1)", "[4]"]);
    let sharded = x.distribute(&pair, &[Shard(0)])?;
    fails((&sharded + &x).wait(), Device, &["not in the mesh"]);
    fails((&sharded + sharded.distribute(&other, &[Replicate])?).wait(), Device, &["different meshes"]);
    fails((&sharded + pair.zeros([3], DType::F32, &[Shard(0)])?).wait(), Shape, &["[4] and [3]"]);
    let parts = sharded.local_shards();
    let join = |parts: &[Tensor], len| Tensor::from_local(parts, [len], &pair, &[Shard(0)]);
    fails(join(&parts[..1], 4), InvalidArgument, &["one part for each"]);
    fails(join(&parts, 3), Shape, &["part 1", "[1]"]);
    fails(join(&[parts[0].clone(), parts[0].clone()], 4), Device, &["part 1"]);
    fails(join(&[parts[0].clone(), parts[1].cast(DType::F64)?], 4), Type, &["f64"]);
    assert_eq!(join(&parts, 4)?.to_vec::<f32>()?, [1.0; 4]);
    Ok(())
}

#[test]
fn sums_of_half_floats_are_rounded_once() -> Result<()> {
    let mesh = mesh(&[2]);
    for (dtype, big) in [(DType::F16, 40_000.0), (DType::BF16, 256.0)] {
        let x = Tensor::new([big, big, 1.0, -big, -big, 0.0], &mesh.devices()[0])?.cast(dtype)?;
        let x = x.distribute(&mesh, &[Shard(0)])?;
        assert_eq!([x.sum(0)?.item::<f64>()?, x.dot(&x.ones_like()?)?.item::<f64>()?], [1.0; 2], "{dtype}");
    }
    Ok(())
}

#[test]
fn partial_sums_are_joined_before_they_are_reduced() -> Result<()> {
    let mesh = mesh(&[3]);
    let x = mesh.positions([4, 2], &[Shard(0)])?;
    let sums = (1..=5).map(|k| (&x * k).sum(0)).collect::<Result<Vec<_>>>()?;
    let all = Tensor::stack(&sums, 0)?.distribute(&mesh, &[Replicate])?;
    assert_eq!((all.to_vec::<i64>()?, mesh.stats().collectives), (vec![12, 16, 24, 32, 36, 48, 48, 64, 60, 80], 1));
    Ok(())
}

#[test]
fn an_embeddings_gradient_moves_the_table_and_not_the_batch() -> Result<()> {
    let mesh = mesh(&[4]);
    let table = mesh.zeros([5, 8], DType::F32, &[Replicate])?;
    let ids = mesh.positions([8, 100], &[Shard(0)])? % 4;
    let gradient = latens::grad(&table, |table| (table.take(&ids, 0)? * (&ids + 1).expand_dims(-1)?).sum(..))?;
    assert_eq!((mesh.stats().collectives, mesh.stats().bytes_moved), (1, 4 * 3 * 5 * 8 * 4));
    assert_eq!(gradient.to_vec::<f32>()?, [200.0, 400.0, 600.0, 800.0, 0.0].map(|sum| [sum; 8]).concat());
    let strays = ids.eq(3)?.select(9, &ids)?.flatten()?;
    fails(table.slice(s![.., 0])?.scatter_add(&strays, &strays, 0)?.wait(), ErrorKind::Index, &["index 9"]);
    Ok(())
}
