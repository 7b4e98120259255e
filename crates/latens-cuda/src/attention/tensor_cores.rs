//! Attention of 16-bit floats on tensor cores.

use latens_ir::attention::{AttentionTask, Sizes};
use latens_ir::{Result, ensure};

use super::arguments::{Division, declarations, has_full_mask, words};
use super::tiling::{Instruction, Job, TERMS, Tiling, padded};
use crate::codegen::{Generated, MAX_TICKETS};
use crate::driver::Chip;
use crate::modules::SHARED_BYTES;

macro_rules! sources {
    ($($name:literal),*) => { concat!($(include_str!(concat!("../kernels/attention/", $name, ".cu"))),*) };
}

/// Up to this many queries, as in decoding, the keys are split over blocks.
const MAX_DECODED_QUERIES: usize = 8;
/// Joining splits takes as long as one block does to read about this many keys.
const SPLIT_KEYS: usize = 512;
/// The split does not depend on the batch, so a shard of that gets the same bits.
const MAX_SPLITS: usize = 32;
/// A row's part of a split has this many floats after its mixed values. See the kernel.
const PART_TAIL: usize = 8;
/// The heads of a section read about this much, which stays in L2.
const SECTION_BYTES: usize = 16 << 20;
/// A thread has the registers to add up the cotangents of keys and of values together up to this size of the two.
const MAX_JOINT_SIZE: usize = 256;

pub fn kernels(task: &AttentionTask, instruction: Instruction, chip: Chip) -> Result<Vec<Generated>> {
    let jobs = match task.backward {
        None if task.sizes.queries <= MAX_DECODED_QUERIES => return Ok(decoding(task)),
        None => &[Job::Forward],
        Some(_) => backward_jobs(&task.sizes),
    };
    jobs.iter()
        .map(|&job| tiled(task, &Tiling::new(job, instruction, &task.sizes, has_full_mask(task)), chip))
        .collect()
}

/// The first leaves each query's terms in the workspace for the others.
pub fn backward_jobs(sizes: &Sizes) -> &'static [Job] {
    const BOTH: Job = Job::KeyGrads { does_keys: true, does_values: true };
    const KEYS: Job = Job::KeyGrads { does_keys: true, does_values: false };
    const VALUES: Job = Job::KeyGrads { does_keys: false, does_values: true };
    match padded(sizes.key_size) + padded(sizes.value_size) <= MAX_JOINT_SIZE {
        true => &[Job::QueryGrads, BOTH],
        false => &[Job::QueryGrads, KEYS, VALUES],
    }
}

fn tiled(task: &AttentionTask, tiling: &Tiling, chip: Chip) -> Result<Generated> {
    let Sizes { batch, key_heads, keys, key_size, value_size, .. } = task.sizes;
    let heads = batch * key_heads;
    let rows = task.sizes.rows();
    let (resident, streamed) = if matches!(tiling.job, Job::KeyGrads { .. }) { (keys, rows) } else { (rows, keys) };
    let units = heads * resident.div_ceil(tiling.rows());
    ensure!(units <= i32::MAX as usize, Device, "{units} tiles are more than one launch can have");
    let head_bytes = streamed * (key_size + value_size) * task.keys.dtype.size();
    let section_heads = (SECTION_BYTES / head_bytes).min(heads).max(1);
    Ok(Generated {
        source: source(task, tiling),
        words: words(task, Division { units, section_heads, ..Division::default() }),
        blocks: if tiling.instruction == Instruction::Wgmma { units.min(chip.multiprocessors) } else { units },
        threads: tiling.threads(),
        workspace: if task.backward.is_some() { 4 * heads * TERMS * rows.next_multiple_of(4) } else { 0 },
        starts_early: true,
        cluster: 1,
    })
}

/// A unit with several splits needs a ticket, so a great many take several launches.
fn decoding(task: &AttentionTask) -> Vec<Generated> {
    let Sizes { batch, key_heads, keys, .. } = task.sizes;
    let rows = task.sizes.rows();
    let tiling = Tiling::new(Job::Decode, Instruction::Mma, &task.sizes, has_full_mask(task));
    let split_keys = keys.div_ceil(keys.div_ceil(SPLIT_KEYS).min(MAX_SPLITS)).next_multiple_of(tiling.columns);
    let splits = keys.div_ceil(split_keys);
    let all_units = batch * key_heads * rows.div_ceil(tiling.rows());
    let (max_units, unit_bytes) = match splits {
        1 => (all_units.max(1), 0),
        _ => (MAX_TICKETS, 4 * rows.min(tiling.rows()) * splits * (tiling.value_size + PART_TAIL)),
    };
    let launch = |first_unit: usize| {
        let units = max_units.min(all_units - first_unit);
        Generated {
            source: source(task, &tiling),
            words: words(task, Division { splits, split_keys, first_unit, ..Division::default() }),
            blocks: units * splits,
            threads: tiling.threads(),
            workspace: units * unit_bytes,
            starts_early: true,
            cluster: 1,
        }
    };
    (0..all_units).step_by(max_units).map(launch).collect()
}

fn source(task: &AttentionTask, tiling: &Tiling) -> String {
    let &Tiling { job, instruction, key_size, value_size, warps, columns, stages, residents } = tiling;
    // A stride that is known makes each element's address an offset in its load.
    let has_mask_rows = task.mask.is_none_or(|mask| mask.strides[3] == 1 || task.sizes.keys == 1);
    let mut source = format!(
        "{SHARED_BYTES}{}\n#define TYPE \"{}\"\n#define MASK_STEP {}\n#define KEY_SIZE {key_size}\n\
         #define VALUE_SIZE {value_size}\n#define WARPS {warps}\n#define LOADERS {}\n#define COLUMNS {columns}\n\
         #define STAGES {stages}\n#define RESIDENTS {residents}\n#define MIN_BLOCKS {}\n",
        tiling.shared_bytes(),
        task.keys.dtype,
        if has_mask_rows { "1" } else { "p.mask.step" },
        tiling.loaders(),
        tiling.min_blocks(has_full_mask(task)),
    );
    if let Job::KeyGrads { does_keys, does_values } = job {
        source += &format!("#define DOES_KEYS {does_keys}\n#define DOES_VALUES {does_values}\n");
    }
    source += &declarations(task);
    source += match instruction {
        Instruction::Mma => sources!("tiles", "fragments", "mma", "lockstep", "scores"),
        Instruction::Wgmma => sources!("tiles", "fragments", "wgmma", "specialised", "scores"),
    };
    source += match job {
        Job::Forward => sources!("units", "forward"),
        Job::Decode => sources!("decode"),
        Job::QueryGrads => sources!("units", "query_grads"),
        Job::KeyGrads { .. } => sources!("units", "key_grads"),
    };
    source
}
