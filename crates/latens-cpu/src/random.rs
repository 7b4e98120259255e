//! Fills a run with random words, many blocks at a time.

use latens_ir::random::{Word, blocks};

use crate::lanes::vectorised;
use crate::walk::Run;

/// The blocks that are made at once.
const BATCH: usize = 64;

/// The batches that were made last, each with its key, draw and first block. The other word of a pair
/// needs the same ones.
#[derive(Default)]
pub struct Blocks(Vec<([u64; 3], [[u32; BATCH]; 4])>);

/// The most batches that a tile needs.
const KEPT: usize = 9;

impl Blocks {
    /// Fills `out`, which is `U32` or `I64` words, for the positions of `run`.
    pub fn fill<T: bytemuck::Pod>(&mut self, out: &mut [T], run: Run, word: Word, [key, draw, first_block]: [u64; 3]) {
        let per_block = 16 / size_of::<T>() as u64;
        if run.stride != 1 || out.len() < BATCH / 2 {
            for (out, step) in out.iter_mut().zip(0..) {
                let number = word.of((run.start + step * run.stride) as u64);
                let block = blocks::<1>(key, draw, first_block + number / per_block);
                *out = bytemuck::pod_read_unaligned(
                    &bytemuck::bytes_of(&block)[(number % per_block) as usize * size_of::<T>()..][..size_of::<T>()],
                );
            }
            return;
        }
        vectorised(
            #[inline(always)]
            || {
                let (mut position, mut rest, mut turn) = (run.start as u64, out, 0);
                while !rest.is_empty() {
                    let name = [key, draw, first_block + position / per_block];
                    if self.0.get(turn).is_none_or(|known| known.0 != name) {
                        let batch = (name, blocks::<BATCH>(key, draw, name[2]));
                        if let Some(known) = self.0.get_mut(turn) { *known = batch } else { self.0.push(batch) }
                    }
                    let [a, b, c, d] = &self.0[turn].1;
                    turn = (turn + 1) % KEPT;
                    // The source of each quarter of a block, with the choice of word already made.
                    let quarters = match (word, per_block) {
                        (Word::First, 4) => [a, a, c, c],
                        (Word::Second, 4) => [b, b, d, d],
                        (Word::First, _) => [a, b, a, b],
                        (Word::Second, _) => [c, d, c, d],
                        _ => [a, b, c, d],
                    };
                    let mut halves = [[0_u64; 2]; BATCH];
                    for (at, half) in halves.iter_mut().enumerate() {
                        let join = |low: usize| u64::from(quarters[low][at]) | u64::from(quarters[low + 1][at]) << 32;
                        *half = [join(0), join(2)];
                    }
                    let words: &[T] = &bytemuck::cast_slice(&halves)[(position % per_block) as usize..];
                    let (now, later) = rest.split_at_mut(words.len().min(rest.len()));
                    now.copy_from_slice(&words[..now.len()]);
                    (position, rest) = (position + now.len() as u64, later);
                }
            },
        );
    }
}
