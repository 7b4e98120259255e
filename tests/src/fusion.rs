//! What the planner merges, prunes and fuses, as the counters show it.

mod assemblies;
mod layouts;
mod long_rows;
mod moves;
mod rolls;
mod science;
mod siblings;
mod side_by_side;
mod stencils;

use latens::{DType, Device, Keep, Result, Tensor, s};

use crate::solver::conjugate_gradient;
use crate::support::*;

/// The kernels that `program` launches.
pub fn launches(device: &Device, program: impl FnOnce() -> Result<Tensor>) -> Result<u64> {
    device.sync()?;
    let before = device.stats().kernels_launched;
    program()?.wait()?;
    Ok(device.stats().kernels_launched - before)
}

#[test]
fn a_chain_of_maps_with_broadcasts_is_one_kernel_and_writes_one_result() -> Result<()> {
    let device = device();
    let (x, w) = (noise(&[300, 512], DType::F32, 0, &device)?, noise(&[512], DType::F32, 1, &device)?);
    device.sync()?;
    let before = device.stats().bytes_in_use;
    let h = &x * &w + &w;
    let gelu = 0.5 * &h * (1.0 + (0.7978845608 * (&h + 0.044715 * &h * &h * &h)).tanh()?);
    gelu.wait()?;
    assert_eq!((device.stats().kernels_launched, device.stats().peak_bytes), (1, before + 300 * 512 * 4));
    assert!(gelu.is_resident() && !h.is_resident());
    let (x, w) = (x.to_vec::<f32>()?, w.to_vec::<f32>()?);
    assert!(h.to_vec::<f32>()?.into_iter().eq((0..x.len()).map(|at| x[at] * w[at % 512] + w[at % 512])));
    assert!(h.is_resident());
    Ok(())
}

#[test]
fn a_reduction_and_the_maps_around_it_are_one_kernel() -> Result<()> {
    let device = device();
    let x = noise(&[64, 1000], DType::F32, 0, &device)?;
    let softmax = || {
        let e = (&x - x.max(Keep(-1))?).exp()?;
        Ok(&e / e.sum(Keep(-1))?)
    };
    assert_eq!(launches(&device, softmax)?, 1);
    assert_eq!(launches(&device, || (&x * 2).tanh()?.mean(0)?.sqrt())?, 1);
    Ok(())
}

#[test]
fn dead_ops_do_not_run_and_repeats_run_once() -> Result<()> {
    let device = device();
    let x = noise(&[32, 32], DType::F32, 0, &device)?;
    assert_eq!(launches(&device, || x.matmul(&x)?.exp().map(|_| x.clone()))?, 0);
    assert_eq!(launches(&device, || Ok(x.matmul(&x)? + x.matmul(&x)?))?, 2);
    let (first, second) = (x.matmul(&x)?, x.matmul(&x)?);
    let expected = bits(&first)?;
    (first + 1).wait()?;
    assert_eq!(bits(&second)?, expected);
    Ok(())
}

#[test]
fn an_iteration_of_conjugate_gradient_is_one_product_and_two_small_kernels() -> Result<()> {
    let device = device();
    let m = noise(&[300, 300], DType::F64, 0, &device)?;
    let (a, b) = (m.matmul(&m.transpose(0, 1)?)?, noise(&[300], DType::F64, 1, &device)?);
    let run = |iterations| launches(&device, || Ok(conjugate_gradient(&a, &b, 0.0, iterations)?.0));
    assert_eq!(run(30)? - run(20)?, 3 * 10);
    Ok(())
}

#[test]
fn long_repeated_products_merge_across_a_cut() -> Result<()> {
    let device = device();
    // A broadcast matrix takes no memory, yet its product is heavy enough to close a window.
    let n = if device.is_cuda() { 100_000 } else { 24_000 };
    let v = Tensor::new(vec![1_f32; n], &device)?;
    let a = v.broadcast_to([n, n])?;
    let twice = || Ok(a.matmul(&v)?.max(..)? + a.matmul(&v)?.sum(..)?);
    assert_eq!(launches(&device, twice)?, 2);
    Ok(())
}

#[test]
fn long_work_starts_without_a_read() -> Result<()> {
    let device = device();
    let w = Tensor::eye(if device.is_cuda() { 2048 } else { 512 }, DType::F32, &device)?;
    let y = (0..10).try_fold(w.clone(), |y, _| y.matmul(&w))?;
    eventually(|| device.stats().kernels_launched > 0);
    assert_eq!(y.max(..)?.item::<f32>()?, 1.0);
    Ok(())
}

#[test]
fn a_loop_that_never_reads_repeats_its_plan() -> Result<()> {
    let device = device();
    let mut x = noise(&[100], DType::F32, 0, &device)?;
    for step in 0..10_000 {
        x = (x * 0.5 + step).maximum(1)?;
    }
    assert!((x.max(..)?.item::<f64>()? - 19_996.0).abs() < 0.01);
    assert!(device.stats().plan_cache_hits >= 24 && device.stats().kernels_compiled <= 12, "{:?}", device.stats());
    Ok(())
}

#[test]
fn rebinding_reuses_memory_that_nobody_else_sees() -> Result<()> {
    let device = device();
    let mut x = noise(&[1000], DType::F32, 0, &device)?;
    let start = x.to_vec::<f32>()?;
    for _ in 0..5 {
        x *= 2;
        x.wait()?;
    }
    assert_eq!(device.stats().peak_bytes, 4000);
    let view = x.reshape([10, 100])?;
    x *= 2;
    x.wait()?;
    assert!(view.to_vec::<f32>()?.into_iter().eq(start.iter().map(|x| 32.0 * x)));
    Ok(())
}

#[test]
fn one_kernel_serves_many_sizes() -> Result<()> {
    let device = device();
    for len in 1000..1020 {
        assert_eq!((Tensor::new(vec![1_f32; len], &device)? * 2).to_vec::<f32>()?, vec![2.; len]);
    }
    assert_eq!(device.stats().kernels_compiled, 1);
    Ok(())
}

#[test]
fn an_operand_that_the_compiler_can_tell_gives_the_same_bits() -> Result<()> {
    let ops = [Tensor::tanh, Tensor::exp, Tensor::erf, Tensor::sin, Tensor::log1p, Tensor::atan, Tensor::sinh];
    for dtype in [DType::F32, DType::F64] {
        let [alone, fused] = [at_level(latens::AsyncLevel::Sync), device()].map(|device| {
            let x = Tensor::new(vec![3_i64; 40], &device)?;
            let results = ops.iter().map(|op| op(&x.eq(&x)?.cast(dtype)?)).collect::<Result<Vec<_>>>()?;
            results.iter().map(bits).collect::<Result<Vec<_>>>()
        });
        assert_eq!(alone?, fused?);
    }
    Ok(())
}

#[test]
fn a_wide_intermediate_that_two_kernels_read_is_made_by_each() -> Result<()> {
    let device = device();
    let elements = Vec::from_iter((0..1 << 18).map(|at| (at % 251) as u8));
    let x = Tensor::from_vec(elements.clone(), [512, 512], &device)?;
    let wide = x.cast(DType::F64)? * 3 + 1;
    let sums = Tensor::stack([wide.sum(0)?, wide.sum(1)?], 0)?;
    let element = |row: usize, column: usize| f64::from(elements[512 * row + column]) * 3.0 + 1.0;
    let down = (0..512).map(|column| (0..512).map(|row| element(row, column)).sum());
    let along = (0..512).map(|row| (0..512).map(|column| element(row, column)).sum());
    assert_eq!(sums.to_vec::<f64>()?, down.chain(along).collect::<Vec<f64>>());
    assert!(device.stats().peak_bytes < 1 << 20 && !wide.is_resident(), "{:?}", device.stats());
    assert_eq!(wide.max(..)?.item::<f64>()?, 751.0);
    Ok(())
}

#[test]
fn a_row_that_is_read_before_an_update_and_used_after_it_costs_no_copy() -> Result<()> {
    let device = device();
    let mut x = Tensor::from_vec(Vec::from_iter((0..64 * 256).map(|at| (at / 256) as f32)), [64, 256], &device)?;
    for row in 0..32 {
        let saved = x.slice(s![row])? * 1;
        x = x.slice_set(s![row], x.slice(s![63 - row])?)?;
        x = x.slice_set(s![63 - row], saved)?;
    }
    x.wait()?;
    assert!(device.stats().peak_bytes < 64 * 256 * 4 * 3 / 2, "{:?}", device.stats());
    assert!(x.slice(s![.., 0])?.to_vec::<f32>()?.into_iter().eq((0..64).rev().map(|row| row as f32)));
    Ok(())
}

#[test]
fn a_long_scatter_has_the_same_sums_whether_or_not_its_indices_are_in_order() -> Result<()> {
    const COUNT: usize = 70_000;
    let device = device();
    let terms = noise(&[COUNT], DType::F64, 0, &device)?;
    // The last bin has no term, nor have some others. Counted from the end, the same indices are not in order.
    let bins = Vec::from_iter((0..COUNT as i64).map(|at| at / 7 * 3 / 2));
    let from_end = Vec::from_iter(bins.iter().map(|bin| if bin % 2 == 0 { *bin } else { bin - 15_000 }));
    let sums = |index: &[i64]| {
        Tensor::zeros([15_000], DType::F64, &device)?.scatter_add(&Tensor::new(index.to_vec(), &device)?, &terms, 0)
    };
    assert_eq!(bits(&sums(&bins)?)?, bits(&sums(&from_end)?)?);
    let mut expected = vec![0.0; 15_000];
    bins.iter().zip(terms.to_vec::<f64>()?).for_each(|(&bin, term)| expected[bin as usize] += term);
    assert!(sums(&bins)?.to_vec::<f64>()?.iter().zip(expected).all(|(sum, expected)| (sum - expected).abs() < 1e-14));
    Ok(())
}
