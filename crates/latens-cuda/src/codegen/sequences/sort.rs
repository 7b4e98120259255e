//! The launches of a sort. It is stable, so its result does not depend on the method.

use latens_ir::DType;
use latens_ir::cost::Nanos;
use latens_ir::task::Argsort;

use super::{Launches, NOWHERE, THREADS, buffer};
use crate::codegen::{Generated, Word, type_of};

const NETWORK: &str = include_str!("../../kernels/sort_network.cu");
const MERGE: &str = include_str!("../../kernels/sort_merge.cu");
const RADIX: &str = include_str!("../../kernels/sort_radix.cu");

/// The keys that a block sorts or ranks.
const TILE: usize = 4096;
/// The same, for so few keys in all that larger tiles would leave most of a GPU idle.
const SMALL_TILE: usize = 1024;
const FEW_KEYS: usize = 1 << 16;
/// The keys that a thread of the network holds.
const NETWORK_KEYS: usize = 8;
/// The runs that one launch merges.
const WAYS: usize = 8;
const RADIX_BITS: usize = 8;

/// The time of one pass over the keys on an H100: that of its launches, and that of each key.
const NETWORK_PASS: [Nanos; 2] = [8_000.0, 0.05];
const MERGE_PASS: [Nanos; 2] = [4_000.0, 0.14];
const RADIX_PASS: [Nanos; 2] = [12_000.0, 0.014];

/// Keys, and where each was at the start.
type Pair = [Word; 2];

/// Tiles are sorted within a block, and then merged. Many long rows take a radix sort instead.
pub fn argsort(task: Argsort) -> Vec<Generated> {
    let count = task.rows * task.len;
    let tile = if count <= FEW_KEYS { SMALL_TILE } else { TILE };
    let merges = task.len.div_ceil(tile).next_power_of_two().ilog2().div_ceil(WAYS.ilog2()) as usize;
    let radix_passes = task.bits.div_ceil(RADIX_BITS).max(1);
    let time = |[launches, each]: [Nanos; 2], passes: usize| passes as f64 * (launches + each * count as f64);
    let mut sort = Sort { task, launches: Launches::default() };
    if merges == 0 || time(NETWORK_PASS, 1) + time(MERGE_PASS, merges) < time(RADIX_PASS, radix_passes) {
        sort.by_merging(tile, merges);
    } else {
        sort.by_radix(radix_passes);
    }
    sort.launches.kernels
}

struct Sort {
    task: Argsort,
    launches: Launches,
}

impl Sort {
    fn definitions(&self) -> String {
        format!("typedef {} Key;\n#define KEYS_ONLY {}\n", type_of(self.task.dtype), self.task.keys_only)
    }

    /// What the first pass reads, and then what each of the `passes` writes.
    fn buffers(&mut self, passes: usize) -> Vec<Pair> {
        let Argsort { dtype, keys_only, rows, len, .. } = self.task;
        let places = if keys_only { 0 } else { rows * len };
        let spare = |_| [self.launches.scratch(rows * len, dtype), self.launches.scratch(places, DType::U32)];
        let spare = Vec::from_iter((1..passes.min(3)).map(spare));
        let mut buffers = vec![[buffer(0, dtype), NOWHERE]];
        buffers.extend(spare.iter().cycle().take(passes - 1));
        buffers.push([buffer(1, if keys_only { dtype } else { DType::I64 }); 2]);
        buffers
    }

    fn by_merging(&mut self, tile: usize, merges: usize) {
        let Argsort { rows, len, .. } = self.task;
        let (definitions, buffers) = (self.definitions(), self.buffers(1 + merges));
        let run = len.next_power_of_two().min(tile);
        let runs = len.div_ceil(run);
        self.launches.push(
            (format!("{definitions}#define TILE {tile}\n#define LAST {}\n", merges == 0), NETWORK),
            ((rows * runs * run).next_multiple_of(tile) / NETWORK_KEYS, tile / NETWORK_KEYS),
            &[buffers[0][0], buffers[1][0], buffers[1][1]],
            &[rows, len, run.ilog2() as usize, runs],
        );
        let blocks = len.div_ceil(THREADS);
        for pass in 1..=merges {
            self.launches.push(
                (format!("{definitions}#define WAYS {WAYS}\n#define LAST {}\n", pass == merges), MERGE),
                (rows * blocks * THREADS, THREADS),
                buffers[pass..=pass + 1].as_flattened(),
                &[len, blocks, run.ilog2() as usize + (pass - 1) * WAYS.ilog2() as usize],
            );
        }
    }

    fn by_radix(&mut self, passes: usize) {
        let Argsort { rows, len, .. } = self.task;
        let (tiles, digits) = (len.div_ceil(TILE), 1 << RADIX_BITS);
        let counts = self.launches.scratch(rows * tiles * digits, DType::U32);
        let (definitions, buffers) = (self.definitions(), self.buffers(passes));
        let size = (rows * tiles * THREADS, THREADS);
        for pass in 0..passes {
            let words = [buffers[pass..=pass + 1].as_flattened(), &[counts]].concat();
            let sizes = [len, tiles, RADIX_BITS * pass];
            self.launches.push((format!("{definitions}#define COUNT\n"), RADIX), size, &words, &sizes);
            self.launches.accumulate(counts, DType::U32, rows, digits * tiles);
            let ends = format!("#define FIRST {}\n#define LAST {}\n", pass == 0, pass + 1 == passes);
            self.launches.push((definitions.clone() + &ends, RADIX), size, &words, &sizes);
        }
    }
}
