//! Attention without tensor cores, for any dtype on any GPU.

use latens_ir::DType;
use latens_ir::attention::{AttentionTask, Sizes};

use super::arguments::{Division, declarations, words};
use crate::codegen::Generated;

const TILES: &str = include_str!("../kernels/attention/plain_tiles.cu");
const FORWARD: &str = include_str!("../kernels/attention/plain_forward.cu");
const BACKWARD: &str = include_str!("../kernels/attention/plain_backward.cu");

/// A block's threads, which stand in this many rows, and the columns of its tile. See the kernel.
const THREADS: usize = 256;
const THREAD_ROWS: usize = 16;
const TILE_COLUMNS: usize = 64;
/// The kernels are compiled for sizes of heads that are powers of two, from this one.
const MIN_SIZE: usize = 64;
/// A few queries leave most multiprocessors idle, so their keys are split over up to this many blocks. The split does
/// not depend on the batch, so a shard of that gets the same bits.
const MAX_SPLITS: usize = 32;

pub fn kernels(task: &AttentionTask) -> Vec<Generated> {
    let Sizes { batch, key_heads, keys, value_size, .. } = task.sizes;
    let heads = batch * key_heads;
    let rows = task.sizes.rows();
    let has_few_rows = task.backward.is_none() && rows <= THREAD_ROWS;
    let split_keys = keys.div_ceil(if has_few_rows { MAX_SPLITS } else { 1 }).next_multiple_of(TILE_COLUMNS);
    let splits = keys.div_ceil(split_keys);
    let own_rows = if has_few_rows { 1 } else { own_rows(task) };
    let tiles = |len: usize| heads * len.div_ceil(THREAD_ROWS * own_rows);
    let part_bytes = (2 + value_size) * task.statistics.dtype.size();
    let workspace = if has_few_rows { heads * rows * splits * part_bytes } else { 0 };

    let launch = |file: &str, stage: &str, blocks: usize| Generated {
        source: format!(
            "{}#define SIZE {}\n#define OWN_ROWS {own_rows}\n#define STAGE {stage}\n{TILES}{file}",
            declarations(task),
            padded_size(&task.sizes),
        ),
        words: words(task, Division { splits, split_keys, ..Division::default() }),
        blocks,
        threads: THREADS,
        workspace,
        starts_early: false,
        cluster: 1,
    };
    if task.backward.is_some() {
        vec![launch(BACKWARD, "complete_queries", tiles(rows)), launch(BACKWARD, "complete_keys", tiles(keys))]
    } else if has_few_rows {
        let joining = (heads * rows * value_size).div_ceil(THREADS);
        vec![launch(FORWARD, "attend_to_split", heads * splits), launch(FORWARD, "join_splits", joining)]
    } else {
        vec![launch(FORWARD, "attend_to_all", tiles(rows))]
    }
}

fn padded_size(sizes: &Sizes) -> usize {
    sizes.key_size.max(sizes.value_size).next_power_of_two().max(MIN_SIZE)
}

/// The rows that each thread has. Long heads leave registers for fewer, and `F64` leaves shared memory for fewer.
fn own_rows(task: &AttentionTask) -> usize {
    if task.keys.dtype == DType::F64 || padded_size(&task.sizes) > 2 * MIN_SIZE { 2 } else { 4 }
}
