//! The partial results of reductions that span tiles.

use std::cell::RefCell;

use super::{BLOCK, Columns, Fold, STRANDS, StrandFolder};
use crate::lanes::{Chunk, LANES, Lane};

/// The most spare partial results that a thread keeps. None has more than a block of rows, in 8 KiB.
const MAX_SPARE: usize = 8 * STRANDS;

thread_local! {
    /// The system's allocator would give their pages back after each launch.
    static SPARE: RefCell<Vec<Vec<Chunk>>> = const { RefCell::new(Vec::new()) };
}

/// Room for a partial result of `rows` rows.
pub fn room(rows: usize) -> Vec<Chunk> {
    let mut room = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    room.resize(room.len().max(rows.div_ceil(LANES)), Chunk::ZERO);
    room
}

pub fn recycle(partial: Vec<Chunk>) {
    SPARE.with_borrow_mut(|spare| spare.extend((spare.len() < MAX_SPARE).then_some(partial)));
}

impl Fold {
    fn lane(&self, partial: &[Chunk]) -> Lane {
        Lane { at: partial.as_ptr().cast(), step: self.join.size }
    }

    /// Folds one more element into each of `len` strands.
    ///
    /// # Safety
    /// Each lane, and `out`, must hold `len` elements of its dtype.
    unsafe fn step(&self, out: *mut u8, so_far: Lane, [a, b]: [Lane; 2], len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.multiply_add {
                Some(multiply_add) => multiply_add.run(out, &[a, b, so_far], len),
                None => self.join.run(out, &[so_far, a, Lane::UNUSED], len),
            }
        }
    }

    /// `into` = `into` joined with `other`, for `len` rows.
    fn join_into(&self, into: &mut [Chunk], other: Lane, len: usize) {
        let out = into.as_mut_ptr().cast::<u8>();
        // SAFETY: every partial result has room for `len` elements.
        unsafe { self.join.run(out, &[Lane { at: out, step: self.join.size }, other, Lane::UNUSED], len) };
    }
}

/// Joins partial results pairwise, for a tile of rows at once. Each must stand for the same power
/// of two of blocks, but for the last.
#[derive(Default)]
pub struct Pairwise {
    /// Complete subtrees with their heights, tallest first.
    stack: Vec<(u32, Vec<Chunk>)>,
}

impl Pairwise {
    pub fn push(&mut self, fold: &Fold, mut partial: Vec<Chunk>, rows: usize) {
        let mut height = 0;
        while let Some((_, left)) = self.stack.pop_if(|(top, _)| *top == height) {
            fold.join_into(&mut partial, fold.lane(&left), rows);
            recycle(left);
            height += 1;
        }
        self.stack.push((height, partial));
    }

    /// The result of all that was pushed, which must be something.
    pub fn finish(&mut self, fold: &Fold, rows: usize) -> Vec<Chunk> {
        let (_, mut total) = self.stack.pop().expect("a row is never empty");
        while let Some((_, left)) = self.stack.pop() {
            fold.join_into(&mut total, fold.lane(&left), rows);
            recycle(left);
        }
        fold.join_into(&mut total, Lane::splat(&fold.identity), rows);
        total
    }
}

/// The strands of one block, for a tile of rows that is fed one column at a time.
#[derive(Default)]
pub struct Strands {
    strands: Vec<Vec<Chunk>>,
    columns: usize,
    /// All the strands, one after another, where several columns are fed at a time.
    band: Vec<Chunk>,
}

impl Strands {
    /// Folds in one column, and hands the block to `blocks` if it is full or `last`.
    ///
    /// # Safety
    /// Each operand must hold `rows` elements of the fold's dtype.
    pub unsafe fn push(&mut self, fold: &Fold, [a, b]: [Lane; 2], rows: usize, last: bool, blocks: &mut Pairwise) {
        let fresh = self.columns < STRANDS;
        if fresh {
            self.strands.push(room(rows));
        }
        let out = self.strands[self.columns % STRANDS].as_mut_ptr().cast::<u8>();
        let so_far = if fresh { Lane::splat(&fold.identity) } else { Lane { at: out, step: fold.join.size } };
        // SAFETY: the caller's promise, and a strand has room for `rows`.
        unsafe { fold.step(out, so_far, [a, b], rows) };
        self.columns += 1;
        if self.columns == BLOCK || last {
            self.finish(fold, rows, blocks);
        }
    }

    /// As [`push`](Self::push), for `count` columns that follow each other. They must start at the first strand, and
    /// not go past the end of a block.
    ///
    /// # Safety
    /// Each operand must hold `rows` elements of the fold's dtype for each column.
    pub unsafe fn push_band(
        &mut self,
        fold: &Fold,
        operands: [Lane; 2],
        [rows, count]: [usize; 2],
        last: bool,
        blocks: &mut Pairwise,
    ) {
        self.band.resize((STRANDS * rows).div_ceil(LANES), Chunk::ZERO);
        let (out, size) = (self.band.as_mut_ptr().cast::<u8>(), fold.join.size);
        let strand = |number: usize| Lane { at: out.wrapping_add(number * rows * size), step: size };
        for first in (0..count).step_by(STRANDS) {
            let operands = operands.map(|lane| Lane { at: lane.at.wrapping_add(first * rows * lane.step), ..lane });
            let so_far = if self.columns + first == 0 { Lane::splat(&fold.identity) } else { strand(0) };
            // SAFETY: the caller's promise, and the band has room for all the strands.
            unsafe { fold.step(out, so_far, operands, STRANDS.min(count - first) * rows) };
        }
        self.columns += count;
        if self.columns < BLOCK && !last {
            return;
        }
        let mut strands = STRANDS.min(std::mem::take(&mut self.columns));
        while strands > 1 {
            let half = strands.next_power_of_two() / 2;
            // SAFETY: both halves are in the band.
            unsafe { fold.join.run(out, &[strand(0), strand(half), Lane::UNUSED], (strands - half) * rows) };
            strands = half;
        }
        let mut total = room(rows);
        total[..rows.div_ceil(LANES)].copy_from_slice(&self.band[..rows.div_ceil(LANES)]);
        blocks.push(fold, total, rows);
    }

    /// Folds a whole block, and hands it to `blocks`.
    ///
    /// # Safety
    /// The columns must be of the folder's dtypes, and its totals of the fold's.
    pub unsafe fn push_block(&mut self, fold: &Fold, folder: StrandFolder, columns: Columns, blocks: &mut Pairwise) {
        for strand in 0..STRANDS.min(columns.count) {
            let mut totals = room(columns.rows);
            // SAFETY: the caller's promise, and a strand has room for the rows.
            unsafe { folder(totals.as_mut_ptr().cast(), columns, strand) };
            self.strands.push(totals);
        }
        self.finish(fold, columns.rows, blocks);
    }

    fn finish(&mut self, fold: &Fold, rows: usize, blocks: &mut Pairwise) {
        while let Some(upper) = self.strands.pop() {
            match self.strands.len() {
                0 => blocks.push(fold, upper, rows),
                at => {
                    fold.join_into(&mut self.strands[at - (1 << at.ilog2())], fold.lane(&upper), rows);
                    recycle(upper);
                }
            }
        }
        self.columns = 0;
    }
}
