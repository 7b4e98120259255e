//! What every kernel of attention starts with, and the words of its argument.

use latens_ir::DType;
use latens_ir::attention::{Access, AttentionTask, Sizes};

use crate::codegen::{Word, type_of};

const ARGUMENTS: &str = include_str!("../kernels/attention/arguments.cu");
const NOWHERE: Word = Word::Constant(0);

/// How a launch divides its work. Each kernel reads only the fields that it needs.
#[derive(Clone, Copy, Default)]
pub struct Division {
    pub splits: usize,
    pub split_keys: usize,
    pub first_unit: usize,
    pub units: usize,
    pub section_heads: usize,
}

/// Whether there is a mask that must be read for each score, rather than one flag for each key.
pub fn has_full_mask(task: &AttentionTask) -> bool {
    task.mask.is_some_and(|Access { dtype, strides: [_, head, token, _], .. }| {
        dtype != DType::Bool || token != 0 || (head != 0 && task.sizes.group > 1)
    })
}

/// The task's types and its kind of mask, and then `Arguments`.
pub fn declarations(task: &AttentionTask) -> String {
    let conversion = |way: &str, dtype: DType| match dtype.widened() == dtype {
        true => String::new(),
        false => format!("{way}_{dtype}"),
    };
    let dtype = task.keys.dtype;
    let mask_dtype = task.mask.map_or(DType::Bool, |mask| mask.dtype);
    let mask = match task.mask {
        None => "NO_MASK",
        Some(_) if mask_dtype != DType::Bool => "BIASES",
        Some(_) if has_full_mask(task) => "FLAGS",
        Some(_) => "KEY_FLAGS",
    };
    format!(
        "typedef {} T;\ntypedef {} W;\ntypedef {} Mask;\n#define WIDEN {}\n#define NARROW {}\n#define WIDEN_MASK {}\n\
         #define MASK {mask}\n{ARGUMENTS}",
        type_of(dtype),
        type_of(dtype.widened()),
        type_of(mask_dtype),
        conversion("from", dtype),
        conversion("to", dtype),
        conversion("from", mask_dtype),
    )
}

/// The fields of `Arguments`.
pub fn words(task: &AttentionTask, division: Division) -> Vec<Word> {
    let Sizes { batch, key_heads, group, queries, keys, key_size, value_size } = task.sizes;
    let Division { splits, split_keys, first_unit, units, section_heads } = division;
    let heads = batch * key_heads;
    let address = |Access { buffer, dtype, .. }| Word::Address { buffer, access: buffer, size: dtype.size() };
    let count = |count: usize| Word::Constant(count as u64);
    let signed = |number: isize| Word::Constant(number as u64);
    let backward = task.backward.as_ref().map(|own| [own.centres, own.query_grads, own.key_grads, own.value_grads]);
    let accesses = [task.queries, task.keys, task.values].map(Some).into_iter();
    let accesses = accesses.chain([task.mask, Some(task.mixed), Some(task.statistics)]);

    let mut words = Vec::new();
    for access in accesses.chain(backward.map_or([None; 4], |all| all.map(Some))) {
        words.push(access.map_or(NOWHERE, address));
        words.extend(access.map_or([0; 4], |access| access.strides).map(signed));
    }
    words.push(task.scale.map_or(NOWHERE, address));
    words.extend([Word::Workspace(0), Word::Tickets]);
    words.push(Word::Constant(task.sizes.usual_scale().to_bits()));
    words.extend([key_heads, group].into_iter().flat_map(divisor));
    words.extend([heads, task.sizes.rows(), keys, key_size, value_size].map(count));
    words.push(signed(keys as isize - if task.is_causal { queries as isize } else { 0 }));
    words.extend([splits, split_keys, first_unit, units].map(count));
    let section_units = section_heads * units.checked_div(heads).unwrap_or(0);
    let short_section_heads = heads.checked_rem(section_heads).unwrap_or(0);
    words.extend([section_units, section_heads, short_section_heads].into_iter().flat_map(divisor));
    words
}

/// The fields of a `Divisor`: a count, and what the prelude's `divide` takes to divide by it. One of 0 is never used.
fn divisor(count: usize) -> [Word; 2] {
    let count = count.max(1) as u64;
    let shift = count.next_power_of_two().ilog2();
    let multiplier = (((1 << shift) - count) << 32) / count + 1;
    [count, u64::from(shift) << 32 | multiplier].map(Word::Constant)
}
