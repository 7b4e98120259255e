//! Interprets instructions over one tile.

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;

use latens_ir::backend::{Arguments, Status};
use latens_ir::kernel::Level;
use latens_ir::{Result, Width};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::code::{Call, Code, Instruction, Origin, Place, Tiling, Work};
use crate::fold::{self, Columns, MAX_ROW, Pairwise, Rows, Strands};
use crate::gather::{gather, gather_columns};
use crate::lanes::{Chunk, LANES, Lane, by_width};
use crate::prefetch::{self, Backlog};
use crate::threads::Shared;
use crate::{blocks, memory, moves, random};

/// How far ahead a column is asked for, so that it arrives while those before it are worked on.
const COLUMNS_AHEAD: usize = 2;

/// The least payload that a check has reported.
#[derive(Default)]
pub struct Report(Mutex<Option<i64>>);

impl Status for Report {
    fn read(&self) -> Result<Option<i64>> {
        Ok(*self.0.lock())
    }
}

/// A launch's arguments, in a form that threads can share.
pub struct Bindings<'a> {
    buffers: Vec<Shared<u8>>,
    /// From those of the kernel that is running.
    pub offsets: &'a [usize],
    scalars: &'a [u64],
    reports: Vec<&'a Report>,
}

impl<'a> Bindings<'a> {
    /// # Safety
    /// The arguments must have passed the footprint check of the code that they are used with.
    pub unsafe fn new(arguments: &Arguments<'a>) -> Bindings<'a> {
        let report = |&status: &&'a dyn Status| (status as &dyn Any).downcast_ref().expect("the status is the CPU's");
        Bindings {
            buffers: arguments.buffers.iter().map(|&buffer| Shared::new(memory::address(buffer))).collect(),
            offsets: arguments.offsets,
            scalars: arguments.scalars,
            reports: arguments.statuses.iter().map(report).collect(),
        }
    }
}

thread_local! {
    static SCRATCH: Cell<Vec<Chunk>> = const { Cell::new(Vec::new()) };
}

/// One thread's registers.
pub struct Interpreter<'a> {
    code: &'a Code,
    bindings: &'a Bindings<'a>,
    scratch: Vec<Chunk>,
    registers: Vec<Lane>,
    /// The state of each reduction that spans tiles.
    pub partials: Vec<(Strands, Pairwise)>,
    rows: Range<usize>,
    columns: Range<usize>,
    /// Whether these are the last columns that the reductions will be fed.
    last: bool,
    backlog: Backlog,
    blocks: random::Blocks,
}

impl Drop for Interpreter<'_> {
    fn drop(&mut self) {
        SCRATCH.set(std::mem::take(&mut self.scratch));
    }
}

impl<'a> Interpreter<'a> {
    pub fn new(code: &'a Code, bindings: &'a Bindings<'a>) -> Interpreter<'a> {
        let mut scratch = SCRATCH.take();
        scratch.resize(scratch.len().max(code.scratch), Chunk::ZERO);
        let registers = vec![Lane::UNUSED; code.registers];
        let partials = code.folds.iter().map(|_| Default::default()).collect();
        let (backlog, blocks) = (
            Backlog::new(
                if code.tiling == Tiling::Columns { 0 } else { code.row_count * code.row_len },
                code.body.len(),
            ),
            random::Blocks::default(),
        );
        let mut interpreter = Interpreter {
            code,
            bindings,
            scratch,
            registers,
            partials,
            rows: 0..1,
            columns: 0..1,
            last: false,
            backlog,
            blocks,
        };
        interpreter.run(&code.scalars);
        interpreter
    }

    /// Moves to a tile of rows.
    pub fn begin(&mut self, rows: Range<usize>) {
        self.rows = rows;
        self.run(&self.code.before);
    }

    /// Runs the current rows over `columns`.
    pub fn sweep(&mut self, columns: Range<usize>) {
        for first in columns.clone().step_by(self.code.tile.1) {
            self.columns = first..columns.end.min(first + self.code.tile.1);
            self.last = self.columns.end == columns.end;
            self.ask_for_column(first + COLUMNS_AHEAD);
            self.run(&self.code.body);
        }
    }

    fn ask_for_column(&self, column: usize) {
        for (place, width) in self.code.ahead.iter().filter(|_| column < self.code.row_len) {
            let Some(columns) = &place.columns else { continue };
            let size = *width as usize;
            let start = columns.run(self.bindings.offsets[place.access] as isize, column, 1).start;
            let buffer = self.bindings.buffers[place.buffer].get().wrapping_offset(start * size as isize);
            prefetch::range(buffer.wrapping_add(self.rows.start * size), self.rows.len() * size);
        }
    }

    /// The result of each reduction over what it has been fed.
    pub fn totals(&mut self) -> Vec<Vec<Chunk>> {
        let folds = self.partials.iter_mut().zip(&self.code.folds);
        folds.map(|((_, blocks), (_, fold))| blocks.finish(fold, self.rows.len())).collect()
    }

    /// Finishes the current rows, once their reductions have been fed every column.
    pub fn end(&mut self) {
        if self.code.tiling != Tiling::Rows {
            let mut totals = self.totals();
            for (total, (register, fold)) in totals.iter_mut().zip(&self.code.folds) {
                // SAFETY: a total holds a value for each row, in whole chunks.
                self.registers[*register] = unsafe { lane(total.as_mut_ptr(), fold.join.size, self.rows.len()) };
            }
            self.run(&self.code.after);
            totals.into_iter().for_each(fold::recycle);
        }
    }

    fn run(&mut self, instructions: &[Instruction]) {
        for instruction in instructions {
            // SAFETY: the compiler gave each instruction room for a tile and operands of its types,
            // the launch's footprint is inside its buffers, and no two tiles store to one place.
            self.registers[instruction.register] = unsafe { self.execute(instruction) };
            self.backlog.step();
        }
    }

    /// The position in a walk of the tile's first value at `level`, and the number of values.
    #[inline]
    fn span(&self, level: Level) -> (usize, usize) {
        if level == Level::Row || self.code.tiling == Tiling::Columns {
            return (self.rows.start, self.rows.len());
        }
        if self.code.tiling == Tiling::Bands {
            return (self.columns.start * self.rows.len(), self.columns.len() * self.rows.len());
        }
        (self.rows.start * self.code.row_len + self.columns.start, self.rows.len() * self.columns.len())
    }

    #[inline]
    fn base(&self, place: &Place) -> isize {
        let offset = self.bindings.offsets[place.access] as isize + place.shift;
        place.columns.as_ref().map_or(offset, |walk| walk.run(offset, self.columns.start, 1).start)
    }

    /// The address of the tile in its buffer, if its values are consecutive there.
    #[inline]
    fn in_place(&self, place: &Place, size: usize, (first, len): (usize, usize)) -> Option<*mut u8> {
        let run = place.walk.run(self.base(place), first, len);
        let buffer = self.bindings.buffers[place.buffer].get();
        (run.stride == 1 && run.len == len && len > 1).then(|| buffer.wrapping_offset(run.start * size as isize))
    }

    #[inline(always)]
    unsafe fn execute(&mut self, instruction: &Instruction) -> Lane {
        let (first, len) = self.span(instruction.level);
        let width = instruction.width;
        let size = width as usize;
        // SAFETY: see `run`.
        unsafe {
            let room = self.scratch.as_mut_ptr().add(instruction.room);
            match &instruction.work {
                Work::Scalar(index) => {
                    room.write(Chunk::splat(self.bindings.scalars[*index], size));
                    Lane::splat(room)
                }
                Work::Literal(bits) => {
                    room.write(Chunk::splat(*bits, size));
                    Lane::splat(room)
                }
                Work::Map { body, operands, direct } => {
                    let operands = operands.map(|register| self.registers[register]);
                    if operands.iter().all(|operand| operand.is_splat()) {
                        body.run(room.cast(), &operands, LANES);
                        return Lane::splat(room);
                    }
                    let direct = direct.as_ref().and_then(|place| self.in_place(place, size, (first, len)));
                    let out = direct.inspect(|&at| self.backlog.push(at, len * size)).unwrap_or(room.cast());
                    body.run(out, &operands, len);
                    Lane { at: out, step: size }
                }
                Work::Load(place) => match self.in_place(place, size, (first, len)) {
                    Some(at) => {
                        if place.walk.is_stream() {
                            self.backlog.push(at, len * size);
                        }
                        Lane { at, step: size }
                    }
                    None => by_width!(width, T => self.load::<T>(place, room, first, len)),
                },
                Work::Store(place, value) => {
                    let value = self.registers[*value];
                    if self.in_place(place, size, (first, len)) != Some(value.at.cast_mut()) {
                        by_width!(width, T => self.store::<T>(place, value, first, len));
                    }
                    Lane::UNUSED
                }
                Work::Position(place) => {
                    moves::positions(&place.walk, (self.base(place), first, len), room.cast());
                    lane(room, size, len)
                }
                &Work::Random { ref place, word, stream } => {
                    let stream = stream.map(|register| self.registers[register].get::<u64>(0));
                    place.walk.for_each(self.base(place), first, len, |done, run| match width {
                        Width::Two => unreachable!("no random word has 16 bits"),
                        Width::One => {
                            random::parities(std::slice::from_raw_parts_mut(room.cast::<u8>().add(done), run.len), run)
                        }
                        Width::Four => self.blocks.fill(
                            std::slice::from_raw_parts_mut(room.cast::<u32>().add(done), run.len),
                            run,
                            word,
                            stream,
                        ),
                        Width::Eight => self.blocks.fill(
                            std::slice::from_raw_parts_mut(room.cast::<u64>().add(done), run.len),
                            run,
                            word,
                            stream,
                        ),
                    });
                    lane(room, size, len)
                }
                &Work::Gather { ref place, index, picks } => {
                    let indices = self.registers[index];
                    let source = self.bindings.buffers[place.buffer].get();
                    let span = (self.base(place), first, len);
                    by_width!(width, T => gather::<T>(&place.walk, span, source.cast(), picks, indices, room.cast()));
                    lane(room, size, len)
                }
                &Work::GatherColumns { ref place, ref indices, picks } => {
                    let step = picks.dtype.size();
                    let at = self.bindings.buffers[indices.buffer].get().offset(self.base(indices) * step as isize);
                    let indices = Lane { at, step };
                    let source = self.bindings.buffers[place.buffer].get();
                    let span = (self.base(place), first, len);
                    by_width!(width, T => gather_columns::<T>(&place.walk, span, source.cast(), picks, indices, room.cast()));
                    lane(room, size, len)
                }
                Work::Spread(value) => {
                    let (value, row_len) = (self.registers[*value], self.code.row_len);
                    if value.is_splat() {
                        return value;
                    }
                    by_width!(width, T => {
                        let out = std::slice::from_raw_parts_mut(room.cast::<T>(), len);
                        match self.code.tiling {
                            Tiling::Bands => moves::cycle(value, self.rows.len(), out),
                            _ => blocks::fill_runs(value.at.cast(), 1, row_len, out),
                        }
                    });
                    Lane { at: room.cast(), step: size }
                }
                Work::Reduce { fold, operands } => {
                    self.reduce(*fold, operands.map(|at| self.registers[at]), width, room)
                }
                Work::ReduceInPlace { rows, places } => {
                    let operands = places.each_ref().map(|(place, width)| {
                        let run = place.walk.run(self.base(place), first, len);
                        let buffer = self.bindings.buffers[place.buffer].get();
                        (buffer.offset(run.start * *width as isize).cast_const(), run.stride)
                    });
                    rows(room.cast(), Rows { operands, count: len, len: self.code.row_len });
                    lane(room, size, len)
                }
                Work::ReduceColumns { fold, folder, places } => {
                    let [matrix, vector] = places.each_ref().map(|(place, width)| {
                        let start = place.walk.run(self.base(place), first, len).start;
                        let buffer = self.bindings.buffers[place.buffer].get();
                        let stride = place.columns.as_ref().map_or(0, |walk| walk.inner().1);
                        (buffer.offset(start * *width as isize).cast_const(), stride)
                    });
                    let columns = Columns { matrix, vector, rows: len, count: self.columns.len() };
                    let (strands, blocks) = &mut self.partials[*fold];
                    strands.push_block(&self.code.folds[*fold].1, *folder, columns, blocks);
                    Lane::UNUSED
                }
                Work::Room => Lane { at: room.cast(), step: size },
                Work::Machine(call) => {
                    self.call(call, first, len);
                    Lane::UNUSED
                }
                Work::Check { status, bad, payload } => {
                    let (bad, payload) = (self.registers[*bad], self.registers[*payload]);
                    let flags = std::slice::from_raw_parts(bad.at, if bad.is_splat() { 1 } else { len });
                    if flags.iter().fold(0, |any, flag| any | flag) != 0 {
                        let least = (0..len).filter(|&at| bad.get::<u8>(at) != 0).map(|at| payload.get::<i64>(at));
                        let mut report = self.bindings.reports[*status].0.lock();
                        *report = least.chain(*report).min();
                    }
                    Lane::UNUSED
                }
            }
        }
    }

    /// Calls a routine on each line of the tile.
    unsafe fn call(&mut self, call: &Call, first: usize, len: usize) {
        let end = first + len;
        let mut addresses = SmallVec::<[*mut u8; 32]>::new();
        let mut steps = SmallVec::<[isize; 32]>::new();
        // SAFETY: see `run`.
        unsafe {
            self.write_out_splats(call, len);
            let mut at = first;
            while at < end {
                addresses.clear();
                steps.clear();
                for (number, operand) in call.operands.iter().enumerate() {
                    let (start, size) = self.locate(call, number, first, at);
                    addresses.push(start);
                    steps.push(operand.line_stride * size as isize);
                }
                let along = at % call.line;
                let stop = end.min(at + if along == 0 { call.plane - at % call.plane } else { call.line - along });
                loop {
                    let count = call.line.min(stop - at);
                    call.routine.run(&addresses, count);
                    at += count;
                    if at == stop {
                        break;
                    }
                    for (address, &step) in addresses.iter_mut().zip(&steps) {
                        *address = address.wrapping_offset(step);
                    }
                }
            }
        }
    }

    /// A routine was made for a value for each element, where this tile may happen to have one for all.
    unsafe fn write_out_splats(&mut self, call: &Call, len: usize) {
        for (number, operand) in call.operands.iter().enumerate() {
            let Origin::Tile(register) = operand.origin else { continue };
            let value = self.registers[register];
            if value.is_splat() {
                // SAFETY: see `run`. The register keeps its own value for whatever comes after the routine.
                unsafe {
                    let spare = self.spare(number);
                    by_width!(operand.width, T => std::slice::from_raw_parts_mut(spare.cast::<T>(), len).fill(value.get(0)));
                }
            }
        }
    }

    /// The spare tile of a routine's operand.
    fn spare(&mut self, operand: usize) -> *mut u8 {
        let chunks = self.code.element_room();
        self.scratch.as_mut_ptr().wrapping_add(self.code.spare + operand * chunks).cast()
    }

    /// The address of element number `at` of an operand, in a tile that starts at `first`, and the bytes in a step.
    #[inline]
    fn locate(&mut self, call: &Call, number: usize, first: usize, at: usize) -> (*mut u8, usize) {
        let size = call.operands[number].width as usize;
        match call.operands[number].origin {
            Origin::Buffer(ref place) => {
                let position = place.walk.run(self.base(place), at, 1).start;
                (self.bindings.buffers[place.buffer].get().wrapping_offset(position * size as isize), size)
            }
            Origin::Tile(register) => {
                let value = self.registers[register];
                let start = if value.is_splat() { self.spare(number) } else { value.at.cast_mut() };
                (start.wrapping_add((at - first) * size), size)
            }
            Origin::Rows(register) => {
                let Lane { at: start, step } = self.registers[register];
                (start.cast_mut().wrapping_add((at - first) / self.code.row_len * step), step)
            }
            Origin::Uniform(register) => (self.registers[register].at.cast_mut(), 0),
        }
    }

    unsafe fn load<T: Copy>(&self, place: &Place, room: *mut Chunk, first: usize, len: usize) -> Lane {
        let (source, base) = (self.bindings.buffers[place.buffer].get().cast::<T>(), self.base(place));
        let whole = place.walk.run(base, first, len);
        // SAFETY: see `run`.
        unsafe {
            if whole.len == len && (whole.stride == 0 || len == 1) {
                room.cast::<[T; LANES]>().write([source.offset(whole.start).read(); LANES]);
                return Lane::splat(room);
            }
            moves::load(&place.walk, (base, first, len), source, room.cast());
        }
        Lane { at: room.cast(), step: size_of::<T>() }
    }

    unsafe fn store<T: Copy>(&self, place: &Place, value: Lane, first: usize, len: usize) {
        let target = self.bindings.buffers[place.buffer].get().cast::<T>();
        // SAFETY: see `run`.
        unsafe { moves::store(&place.walk, (self.base(place), first, len), value, target) };
    }

    unsafe fn reduce(&mut self, index: usize, operands: [Lane; 2], width: Width, room: *mut Chunk) -> Lane {
        let (fold, (strands, blocks)) = (&self.code.folds[index].1, &mut self.partials[index]);
        let (rows, len, size) = (self.rows.len(), self.columns.len(), fold.join.size);
        // SAFETY: see `run`.
        unsafe {
            if self.code.tiling == Tiling::Columns {
                strands.push(fold, operands, rows, self.last, blocks);
                return Lane::UNUSED;
            }
            if self.code.tiling == Tiling::Bands {
                strands.push_band(fold, operands, [rows, len], self.last, blocks);
                return Lane::UNUSED;
            }
            let dense = [0, 1].map(|at| {
                if !operands[at].is_splat() {
                    return operands[at].at;
                }
                let spare = room.add(rows.div_ceil(LANES) + at * (rows * len).div_ceil(LANES));
                by_width!(width, T => std::slice::from_raw_parts_mut(spare.cast::<T>(), rows * len).fill(operands[at].get(0)));
                spare.cast_const().cast()
            });
            let operands = dense.map(|at| (at, len as isize));
            if self.code.tiling == Tiling::Rows && len <= MAX_ROW {
                (fold.rows)(room.cast(), Rows { operands, count: rows, len });
                return lane(room, size, rows);
            }
            for start in (0..len).step_by(MAX_ROW) {
                let operands = dense.map(|at| (at.add(start * size), 0));
                let mut partial = fold::partial_room(LANES);
                (fold.rows)(partial.as_mut_ptr().cast(), Rows { operands, count: 1, len: MAX_ROW.min(len - start) });
                // A whole chunk is quicker to join than one element.
                blocks.push(fold, partial, LANES);
            }
            if self.code.tiling != Tiling::Rows {
                return Lane::UNUSED;
            }
            let total = blocks.finish(fold, LANES);
            room.write(total[0]);
            fold::recycle(total);
            lane(room, size, 1)
        }
    }
}

/// The lane of `len` values at `room`. A single value becomes a splat, to serve a whole row.
///
/// # Safety
/// `room` must hold `len` values of `size` bytes, and at least one chunk.
unsafe fn lane(room: *mut Chunk, size: usize, len: usize) -> Lane {
    if len > 1 {
        return Lane { at: room.cast(), step: size };
    }
    // SAFETY: the caller's promise.
    unsafe { room.write(Chunk::splat((*room).0[0], size)) };
    Lane::splat(room)
}
