//! The kernels of attention, as far as they can be checked without a GPU.

use latens_ir::attention::{Attention, MAX_SIZE, Pass, Sizes};
use latens_ir::task::Call;
use latens_ir::{DType, Layout, Primitive};

use super::tiling::{Instruction, Job, Tiling};
use crate::codegen::Generated;
use crate::driver::Chip;
use crate::nvrtc;

/// Those of six heads of queries on two of keys.
fn kernels(
    architecture: i32,
    pass: Pass,
    dtype: DType,
    mask: Option<DType>,
    [queries, keys, size]: [usize; 3],
) -> Vec<Generated> {
    let attention = Attention { pass, is_causal: true, has_mask: mask.is_some(), has_scale: false };
    let of_queries = |size| [2, 6, queries, size];
    let mut operands = vec![([2, 2, keys, size], dtype), ([2, 2, keys, size], dtype), (of_queries(size), dtype)];
    if pass == Pass::Backward {
        operands.push((of_queries(size), dtype));
        operands.extend([2, 1].map(|size| (of_queries(size), dtype.widened())));
    }
    operands.extend(mask.map(|dtype| ([2, 1, 1, keys], dtype)));
    let shapes = Vec::from_iter(operands.iter().map(|(shape, _)| &shape[..]));
    let primitive = Primitive::Attention(attention);
    let results = primitive.results(dtype, &shapes, None).unwrap();
    let operands = operands.iter().map(|(shape, dtype)| (Layout::contiguous(shape), *dtype)).collect();
    super::kernels(
        attention,
        &Call { primitive, dtype, operands, results },
        Chip { architecture, multiprocessors: 132 },
    )
    .unwrap()
}

#[test]
fn another_length_needs_no_other_kernel() {
    for architecture in [75, 80, 90] {
        let sources = |pass, queries, keys| {
            let kernels = kernels(architecture, pass, DType::BF16, Some(DType::Bool), [queries, keys, 64]);
            Vec::from_iter(kernels.into_iter().map(|kernel| kernel.source))
        };
        assert!(sources(Pass::Forward, 1, 1) == sources(Pass::Forward, 1, 100_000));
        assert!(sources(Pass::Forward, 20, 20) == sources(Pass::Forward, 5000, 7001));
        assert!(sources(Pass::Backward, 1, 3) == sources(Pass::Backward, 5000, 7001));
    }
}

#[test]
fn the_instruction_follows_from_the_dtype_and_the_gpu() {
    let instruction = |architecture, dtype, queries| {
        let source = kernels(architecture, Pass::Forward, dtype, None, [queries, 300, 64]).remove(0).source;
        ["wgmma.mma_async", "mma.sync.aligned"].into_iter().find(|instruction| source.contains(instruction))
    };
    assert_eq!(instruction(90, DType::BF16, 100), Some("wgmma.mma_async"));
    for (architecture, queries) in [(80, 100), (120, 100), (90, 1)] {
        assert_eq!(instruction(architecture, DType::F16, queries), Some("mma.sync.aligned"));
    }
    assert_eq!([instruction(75, DType::F16, 100), instruction(90, DType::F32, 100)], [None; 2]);
}

#[test]
fn every_pair_of_sizes_has_tiles_that_fit() {
    let all_sizes = || (32..=MAX_SIZE).step_by(32);
    for (key_size, value_size) in all_sizes().flat_map(|one| all_sizes().map(move |other| (one, other))) {
        let sizes = Sizes { batch: 1, key_heads: 1, group: 1, queries: 1, keys: 1, key_size, value_size };
        for (instruction, limit) in [(Instruction::Mma, 99 << 10), (Instruction::Wgmma, 227 << 10)] {
            for job in super::tensor_cores::backward_jobs(&sizes).iter().chain(&[Job::Forward]) {
                for has_full_mask in [false, true] {
                    assert!(Tiling::new(*job, instruction, &sizes, has_full_mask).shared_bytes() <= limit);
                }
            }
        }
        assert!(Tiling::new(Job::Decode, Instruction::Mma, &sizes, false).shared_bytes() <= 99 << 10);
    }
}

#[test]
#[ignore = "needs NVRTC; .ci/run installs it and runs this"]
fn every_kind_of_kernel_compiles() {
    for (dtype, mask, size, architecture) in [
        (DType::BF16, None, 64, 90),
        (DType::F16, Some(DType::F32), 224, 90),
        (DType::BF16, Some(DType::Bool), 80, 80),
        (DType::F16, Some(DType::F16), 80, 75),
        (DType::F32, Some(DType::Bool), 256, 90),
        (DType::F64, Some(DType::F64), 256, 90),
    ] {
        for (pass, queries) in [(Pass::Forward, 1), (Pass::Forward, 100), (Pass::Backward, 100)] {
            for Generated { source, words, .. } in kernels(architecture, pass, dtype, mask, [queries, 300, size]) {
                let source = format!("{source}static_assert(sizeof(Arguments) == {}, \"\");", 8 * words.len());
                let cubin = nvrtc::compile(&source, architecture).unwrap_or_else(|error| panic!("{source}\n{error}"));
                assert!(cubin.starts_with(b"\x7fELF"));
            }
        }
    }
}
