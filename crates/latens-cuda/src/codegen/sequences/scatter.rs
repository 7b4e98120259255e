//! The launches of a scatter.

use latens_ir::task::Scatter;
use latens_ir::{DType, ReduceOp};

use super::{Launches, NOWHERE, buffer};
use crate::codegen::{Generated, Word, type_of};
use crate::driver::Chip;
use crate::modules::SHARED_BYTES;

const SCATTER: &str = include_str!("../../kernels/scatter.cu");

/// The threads in a block of a scatter, and the terms that they take at a time.
const SCATTER_THREADS: usize = 512;
const SCATTER_TILE: usize = 4 * SCATTER_THREADS;
/// The shared memory that a block takes, unless its sums need more. A multiprocessor then holds four blocks.
const USUAL_SHARED_BYTES: usize = 48 << 10;
/// So many of those fill a GPU. A quarter of them still occupy each multiprocessor.
const ENOUGH_BLOCKS: usize = 512;
/// One block adds this many terms in the time that three more launches would take.
const MAX_LONE_TERMS: usize = 4 * SCATTER_TILE;
/// A block's own sums cost about as much to clear and to pass on as this many terms for each.
const TERMS_FOR_OWN_SUM: usize = 4;

/// How the fixed-point sums of a scatter are kept. See the kernel.
struct FixedPoint {
    /// The integers that make up one sum.
    digits: usize,
    /// The bits of a term that go into each. The rest are for carries and the sign.
    bits: usize,
}

impl FixedPoint {
    /// What is cut off `count` terms must come to less than an ulp of the largest.
    fn new(dtype: DType, count: usize) -> FixedPoint {
        let carries = count.next_power_of_two().ilog2().max(1) as usize;
        let bits = i64::BITS as usize - 1 - carries;
        let precision = if dtype == DType::F64 { f64::MANTISSA_DIGITS } else { f32::MANTISSA_DIGITS } as usize;
        FixedPoint { digits: if dtype.is_float() { (precision + carries).div_ceil(bits) } else { 1 }, bits }
    }
}

/// How many times its usual shared memory a block can have.
fn shared_multiples(chip: Chip) -> &'static [usize] {
    match chip.architecture {
        ..80 => &[1],
        90 | 100 => &[1, 2, 4],
        _ => &[1, 2],
    }
}

/// Integer atomics, which need no order. So where the sums are kept changes no bit.
pub fn scatter(task: Scatter, chip: Chip) -> Vec<Generated> {
    let Scatter { op, dtype, index_dtype, outer, count, inner, bins, shares_index, has_one_term } = task;
    let (terms, sums, is_float) = (task.terms(), task.sums(), dtype.is_float());
    let FixedPoint { digits, bits } = FixedPoint::new(dtype, count);
    let (slab_terms, slab_sums) = (count * inner, bins * inner);
    let room_in =
        |multiple: usize| multiple * USUAL_SHARED_BYTES / if is_float { 8 * digits + 4 } else { dtype.size() };
    let is_lone = slab_terms <= MAX_LONE_TERMS || outer >= ENOUGH_BLOCKS / 4;
    let fills_gpu = terms >= TERMS_FOR_OWN_SUM * sums * ENOUGH_BLOCKS / 16;
    let kept = if is_lone {
        slab_sums
    } else if fills_gpu {
        sums
    } else {
        0
    };
    let multiple = shared_multiples(chip).iter().copied().find(|&multiple| kept <= room_in(multiple)).unwrap_or(1);
    let room = room_in(multiple);
    let definitions = format!(
        "typedef {} T;\ntypedef {} Index;\ntypedef {} Count;\n#define IS_FLOAT {}\n#define DIGITS {digits}\n\
         #define ROOM {room}\n#define BLOCK {SCATTER_THREADS}\n#define SHARES_INDEX {shares_index}\n\
         #define IS_MAX {}\n",
        type_of(dtype),
        type_of(index_dtype),
        if terms.max(sums) < 1 << 31 { "u32" } else { "u64" },
        u8::from(is_float),
        u8::from(op == ReduceOp::Max),
    );
    let result = buffer(2, dtype);
    // Each block takes `terms_each` of the terms and `sums_each` of the sums.
    let pass =
        |launches: &mut Launches, stage: &str, [totals, keys]: [Word; 2], [terms_each, sums_each]: [usize; 2]| {
            let blocks = if sums_each > 0 { sums.div_ceil(sums_each) } else { terms.div_ceil(terms_each) };
            let addresses = [buffer(0, index_dtype), buffer(1, dtype), result, totals, keys];
            let sizes = [terms, sums, terms_each, sums_each, count, inner, bins, usize::from(!has_one_term), bits];
            let shared_bytes = match stage {
                "measure_on_chip" => room * DType::U32.size(),
                "add_on_chip" | "all_on_chip" => multiple * USUAL_SHARED_BYTES,
                _ => 0,
            };
            let code = (format!("{SHARED_BYTES}{shared_bytes}\n{definitions}#define STAGE {stage}\n"), SCATTER);
            launches.push(code, (blocks * SCATTER_THREADS, SCATTER_THREADS), &addresses, &sizes);
        };

    let mut launches = Launches::default();
    if slab_sums <= room && is_lone {
        let slabs = (SCATTER_TILE / slab_terms.max(1)).clamp(1, room / slab_sums);
        pass(&mut launches, "all_on_chip", [NOWHERE; 2], [slabs * slab_terms, slabs * slab_sums]);
        return launches.kernels;
    }
    let scratch = match is_float {
        true => [launches.scratch(sums * digits, DType::I64), launches.scratch(sums, DType::U32)],
        false => [result, NOWHERE],
    };
    let (stages, terms_each) = if sums <= room && terms >= TERMS_FOR_OWN_SUM * sums {
        let terms_each = terms.div_ceil(ENOUGH_BLOCKS / multiple).max(TERMS_FOR_OWN_SUM * sums);
        (["measure_on_chip", "add_on_chip"], terms_each.next_multiple_of(SCATTER_TILE))
    } else {
        (["measure_in_memory", "add_in_memory"], SCATTER_TILE)
    };
    pass(&mut launches, "clear_in_memory", scratch, [0, SCATTER_TILE]);
    if terms > 0 {
        stages[usize::from(!is_float)..].iter().for_each(|stage| pass(&mut launches, stage, scratch, [terms_each, 0]));
    }
    if is_float {
        pass(&mut launches, "finish_in_memory", scratch, [0, SCATTER_TILE]);
    }
    launches.kernels
}
