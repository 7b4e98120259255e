//! Fills a run with random words, many blocks at a time.

use latens_ir::random::{Word, block};

use crate::lanes::vectorised;
use crate::walk::Run;

/// The blocks that are made at once.
const BATCH: usize = 64;

/// The batches that were made last, each with its key, draw and first block. The other word of a pair
/// needs the same ones.
#[derive(Default)]
pub struct Blocks(Vec<(Option<[u64; 3]>, Batch)>);

type Batch = [[u64; 2]; BATCH];

/// The most batches that a tile needs.
const KEPT: usize = 9;

/// Fills `out` with whether each position of `run` is odd.
pub fn parities(out: &mut [u8], run: Run) {
    let pair = [run.start as u8 & 1, (run.start ^ run.stride) as u8 & 1];
    let (pairs, last) = out.as_chunks_mut();
    pairs.fill(pair);
    last.fill(pair[0]);
}

impl Blocks {
    /// Fills `out`, which is `U32` or `I64` words, for the positions of `run`.
    pub fn fill<T: bytemuck::Pod>(&mut self, out: &mut [T], run: Run, word: Word, [key, draw, first_block]: [u64; 3]) {
        let per_block = 16 / size_of::<T>() as u64;
        if run.stride != 1 || out.len() < BATCH / 2 {
            for (out, step) in out.iter_mut().zip(0..) {
                let number = word.of((run.start + step * run.stride) as u64);
                let block = block(key, draw, first_block + number / per_block);
                *out = bytemuck::cast_slice(&block)[(number % per_block) as usize];
            }
            return;
        }
        vectorised(
            #[inline(always)]
            || {
                let (mut position, mut rest, mut turn) = (run.start as u64, out, 0);
                while !rest.is_empty() {
                    if turn == self.0.len() {
                        self.0.push((None, [[0; 2]; BATCH]));
                    }
                    let ((name, batch), first) = (&mut self.0[turn], first_block + position / per_block);
                    if name.replace([key, draw, first]) != Some([key, draw, first]) {
                        for (at, out) in batch.iter_mut().enumerate() {
                            *out = block(key, draw, first.wrapping_add(at as u64));
                        }
                    }
                    let (words, skipped): (&[T], _) = (bytemuck::cast_slice(batch), (position % per_block) as usize);
                    let (now, later) = rest.split_at_mut((words.len() - skipped).min(rest.len()));
                    pick(now, words, skipped, word);
                    (position, rest, turn) = (position + now.len() as u64, later, (turn + 1) % KEPT);
                }
            },
        );
    }
}

/// Gives each element its `word`. The first element's own is number `first` of `words`, which is whole pairs.
#[inline(always)]
fn pick<T: Copy>(out: &mut [T], words: &[T], first: usize, word: Word) {
    let (head, out) = out.split_at_mut(first % 2);
    let (pairs, tail) = out.as_chunks_mut::<2>();
    let (sources, of) =
        (&words.as_chunks::<2>().0[first.div_ceil(2)..], |at: usize| words[word.of(at as u64) as usize]);
    head.iter_mut().for_each(|out| *out = of(first));
    tail.iter_mut().for_each(|out| *out = of(first + head.len() + 2 * pairs.len()));
    match word {
        Word::First => pairs.iter_mut().zip(sources).for_each(|(out, pair)| *out = [pair[0]; 2]),
        Word::Second => pairs.iter_mut().zip(sources).for_each(|(out, pair)| *out = [pair[1]; 2]),
        Word::Own | Word::IsSecond => pairs.copy_from_slice(&sources[..pairs.len()]),
    }
}
