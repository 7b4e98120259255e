//! Shares a fused kernel's tiles between threads.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use latens_ir::Result;
use latens_ir::backend::{Arguments, Program};
use latens_ir::footprint::Footprint;
use latens_ir::kernel::{Bundle, Kernel};
use parking_lot::Mutex;

use crate::code::{Code, Tiling};
use crate::compile::{Options, compile};
use crate::fold::BLOCK;
use crate::machine::Vectors;
use crate::threads;
use crate::tile::{Bindings, Interpreter};

/// The elements that a thread takes at a time, unless each has much work.
const UNIT: usize = 32 * BLOCK;
/// How many runs of whole rows a thread gets, if there are enough. More even out the load.
const RUNS_PER_THREAD: usize = 12;
/// Below this many element-instructions, waking another thread costs more than it saves.
const MIN_SHARED_WORK: usize = 1 << 20;
/// Rows are cut into segments only when there are fewer tiles of them than this.
const FEW_TILES: usize = 32;
/// The most segments in a row, which bounds the partial results that are kept.
const MAX_SEGMENTS: usize = 256;
/// With fewer elements, it would take hundreds of launches to win back the time to make machine code.
const MIN_MACHINE_ELEMENTS: usize = 256;

pub struct Fused {
    kernels: Vec<Compiled>,
    hash: u64,
    footprint: Footprint,
}

struct Compiled {
    code: Code,
    /// The place of its first offset among the launch's.
    first_offset: usize,
    shared: bool,
    /// Launches alternate direction, so that each starts on the data that the last left in cache.
    backwards: Cell<bool>,
}

impl Fused {
    pub fn new(bundle: &Bundle, footprint: Footprint) -> Result<Fused> {
        Fused::with_options(bundle, footprint, |kernel| {
            let is_large = kernel.row_count() * kernel.row_len() >= MIN_MACHINE_ELEMENTS;
            Options { reorders: true, vectors: Vectors::available().next().filter(|_| is_large) }
        })
    }

    pub fn with_options(bundle: &Bundle, footprint: Footprint, options: impl Fn(&Kernel) -> Options) -> Result<Fused> {
        let mut hasher = DefaultHasher::new();
        let mut kernels = Vec::new();
        for (kernel, first_offset) in bundle.placed() {
            kernel.instructions.hash(&mut hasher);
            for code in compile(kernel, options(kernel))? {
                let shared = code.row_count * code.row_len * code.work >= MIN_SHARED_WORK;
                kernels.push(Compiled { code, first_offset, shared, backwards: Cell::new(false) });
            }
        }
        Ok(Fused { kernels, hash: hasher.finish(), footprint })
    }
}

impl Program for Fused {
    fn code_hash(&self) -> Option<u64> {
        Some(self.hash)
    }

    unsafe fn launch(&self, arguments: &Arguments) -> Result<()> {
        self.footprint.check(arguments, 0)?;
        // SAFETY: they have just passed the check.
        let mut bindings = unsafe { Bindings::new(arguments) };
        for kernel in &self.kernels {
            bindings.offsets = &arguments.offsets[kernel.first_offset..];
            kernel.run(&bindings);
        }
        Ok(())
    }
}

impl Compiled {
    fn run(&self, bindings: &Bindings) {
        let code = &self.code;
        let tiles = code.row_count.div_ceil(code.tile.0);
        let rows = |tile: usize| piece(tile, code.tile.0, code.row_count);
        let whole_rows = |interpreter: &mut Interpreter, tiles: Range<usize>| {
            for tile in tiles {
                interpreter.begin(rows(tile));
                interpreter.sweep(0..code.row_len);
                interpreter.end();
            }
        };
        if !self.shared {
            whole_rows(&mut Interpreter::new(code, bindings), 0..tiles);
            return;
        }
        let backwards = self.backwards.replace(!self.backwards.get());
        let share = |units: usize, work: &(dyn Fn(&mut Interpreter, usize) + Sync)| {
            threads::share_in_direction(units, backwards, &|queue| {
                let mut interpreter = Interpreter::new(code, bindings);
                queue.for_each(|unit| work(&mut interpreter, unit));
            });
        };
        let unit = (MIN_SHARED_WORK / 4 / code.work).clamp(BLOCK, UNIT);
        let segment = (unit / code.tile.0).max(code.row_len / MAX_SEGMENTS).max(BLOCK);
        let segment = segment.next_power_of_two().next_multiple_of(code.grain);
        if code.tiling == Tiling::Rows || tiles >= FEW_TILES || code.row_len <= segment {
            // Long runs keep the prefetching going.
            let runs = RUNS_PER_THREAD * threads::count();
            let each = (unit / (code.tile.0 * code.row_len)).max(tiles / runs).max(1);
            share(tiles.div_ceil(each), &|interpreter, unit| whole_rows(interpreter, piece(unit, each, tiles)));
            return;
        }
        let segments = code.row_len.div_ceil(segment);
        let totals: Vec<_> = (0..tiles * segments).map(|_| Mutex::new(Vec::new())).collect();
        share(totals.len(), &|interpreter, unit| {
            interpreter.begin(rows(unit / segments));
            interpreter.sweep(piece(unit % segments, segment, code.row_len));
            *totals[unit].lock() = interpreter.totals();
        });
        let mut interpreter = Interpreter::new(code, bindings);
        for (tile, totals) in totals.chunks(segments).enumerate() {
            interpreter.begin(rows(tile));
            for totals in totals {
                for (index, total) in totals.lock().drain(..).enumerate() {
                    interpreter.partials[index].1.push(&code.folds[index].1, total, rows(tile).len());
                }
            }
            interpreter.end();
        }
    }
}

/// Piece number `index` of `0..total`, cut every `size`.
fn piece(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}
