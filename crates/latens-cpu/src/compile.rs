//! Turns a kernel into the instructions of the tile interpreter.

use latens_ir::kernel::{Action, Kernel, Level, Register};
use latens_ir::{DType, MapOp, Result, Width};

use crate::code::{Code, Instruction, Place, Tiling, Work};
use crate::fold::{self, Fold};
use crate::gather::{MAX_COLUMNS, MAX_NARROW_BOUND, Picks};
use crate::lanes::LANES;
use crate::machine::Vectors;
use crate::tiling::{IN_PLACE_TILE, Source, Tiles, column_dot, has_dense_rows, uncast};
use crate::walk::Walk;
use crate::{blocking, prefetch, runs, scalar_ops, unrolling};

/// A few registers that hold rows of this length stay in a core's second-level cache, or its share of the third.
pub const MAX_KEPT_ROW: usize = 1 << 17;

/// The ways to make a kernel quicker. None changes a bit.
#[derive(Clone, Copy, Default)]
pub struct Options {
    /// Whether the grid may be walked in blocks, or with its rows unrolled.
    pub reorders: bool,
    /// The instructions for machine code, if any is to be made.
    pub vectors: Option<Vectors>,
}

/// The parts of a kernel's work, which may run in any order.
pub fn compile(kernel: &Kernel, Options { reorders, vectors }: Options) -> Result<Vec<Code>> {
    let unrolled = || unrolling::unrolled(kernel).map(|variant| vec![variant]);
    let reordered = || (!has_dense_rows(kernel)).then(unrolled).flatten().or_else(|| blocking::blocked(kernel));
    match reorders.then(reordered).flatten() {
        Some(variants) => {
            variants.iter().map(|each| compile_as_it_is(&each.kernel, Some(&each.origins), vectors)).collect()
        }
        None => Ok(vec![compile_as_it_is(kernel, None, vectors)?]),
    }
}

/// Without `origins`, each access starts at its own offset.
fn compile_as_it_is(kernel: &Kernel, origins: Option<&[(usize, isize)]>, vectors: Option<Vectors>) -> Result<Code> {
    let (row_count, row_len) = (kernel.row_count(), kernel.row_len());
    let Tiles { tiling, tile, grain, in_place } = Tiles::of(kernel);
    let count = kernel.instructions.len();
    let [scalars, before, body, after] = [(); 4].map(|()| Vec::new());
    let (folds, registers) = (Vec::new(), 2 * count + 1);
    let code = Code {
        tiling,
        row_count,
        row_len,
        tile,
        grain,
        scalars,
        before,
        body,
        after,
        ahead: Vec::new(),
        folds,
        registers,
        scratch: 0,
        spare: 0,
        work: 0,
    };
    let mut stores = vec![None; count];
    for instruction in kernel.instructions.iter().rev() {
        if let Action::Store { buffer, access, value } = instruction.action {
            stores[value] = Some((buffer, access));
        }
    }
    let late = kernel.after_reduction();
    let steady = steady_lengths(kernel);
    let mut compiler = Compiler { kernel, origins, code, in_place, late, steady, stores, spread: vec![false; count] };
    for at in 0..count {
        compiler.instruction(at)?;
    }
    if tiling == Tiling::Columns && row_count * row_len >= prefetch::MIN_ELEMENTS {
        // The processor follows a few columns by itself, as streams, but not one short piece after another.
        let is_far = |place: &Place| row_len > fold::STRANDS && place.walk.even_stride() == Some(1);
        let ahead = compiler.code.body.iter().filter_map(|instruction| match &instruction.work {
            Work::Load(place) if is_far(place) => Some((place.clone(), instruction.width)),
            _ => None,
        });
        compiler.code.ahead = ahead.collect();
    }
    compiler.drop_unused_indices();
    let weights = compiler.code.body.iter().map(|instruction| weight(kernel, &compiler.code, instruction));
    compiler.code.work = weights.sum::<usize>().max(1);
    if let Some(vectors) = vectors {
        runs::replace(kernel, &mut compiler.code, vectors);
    }
    if let [Instruction { work: Work::Machine(call), .. }] = &compiler.code.body[..]
        && tiling == Tiling::Pieces
        && call.tile_operands() == 0
        && grain == 1
    {
        compiler.code.tile.1 = IN_PLACE_TILE;
    }
    Ok(compiler.assign_room())
}

/// For each register, the consecutive elements of the grid that are sure to have one value.
fn steady_lengths(kernel: &Kernel) -> Vec<usize> {
    let of_access = |access: usize| {
        let axes = Vec::from_iter(kernel.axes(access));
        axes.iter().rev().take_while(|&&(len, stride)| len == 1 || stride == 0).map(|axis| axis.0).product()
    };
    let mut lengths = Vec::<usize>::with_capacity(kernel.instructions.len());
    for instruction in &kernel.instructions {
        let own = match instruction.action {
            Action::Load { access, .. }
            | Action::Gather { access, .. }
            | Action::Position { access }
            | Action::Random { access, .. } => of_access(access),
            _ => usize::MAX,
        };
        let least = instruction.action.operands().iter().map(|&operand| lengths[operand]).fold(own, usize::min);
        lengths.push(if instruction.level == Level::Row { least.max(kernel.row_len()) } else { least });
    }
    lengths
}

/// About how long an instruction takes for each element, in vector additions of 32-bit elements.
fn weight(kernel: &Kernel, code: &Code, instruction: &Instruction) -> usize {
    /// An instruction that takes its elements one at a time, or is a polynomial.
    const SLOW: usize = 12;
    /// One that shuffles them.
    const SHUFFLING: usize = 4;
    let is_formula = || match kernel.instructions[instruction.register].action {
        Action::Map(op, _) => !op.is_exact() || matches!(op, MapOp::Rem | MapOp::FloorDiv),
        _ => false,
    };
    let vectors = if instruction.width == Width::Eight { 2 } else { 1 };
    match &instruction.work {
        Work::Reduce { .. } | Work::ReduceInPlace { .. }
            if code.tiling == Tiling::Rows && code.row_len <= fold::STRANDS =>
        {
            SHUFFLING
        }
        _ if instruction.level == Level::Row => 1,
        Work::Gather { picks, .. } if picks.are_runs => SHUFFLING,
        Work::GatherColumns { .. } => SHUFFLING,
        Work::Gather { .. } | Work::Random { .. } => SLOW,
        Work::Load(place) | Work::Store(place, _) => match place.walk.roughness() {
            _ if place.walk.blocks().is_some() => SHUFFLING,
            0 => vectors,
            1 => SHUFFLING,
            _ => SLOW,
        },
        Work::Map { .. } if is_formula() => vectors * SLOW,
        _ => vectors,
    }
}

struct Compiler<'a> {
    kernel: &'a Kernel,
    origins: Option<&'a [(usize, isize)]>,
    code: Code,
    /// Whether elements are folded where they are, and never loaded.
    in_place: bool,
    late: Vec<bool>,
    /// See [`steady_lengths`].
    steady: Vec<usize>,
    /// The buffer and the access of each register's first store.
    stores: Vec<Option<(usize, usize)>>,
    /// Whether a register has been spread, into the register that is a kernel's length further on.
    spread: Vec<bool>,
}

impl Compiler<'_> {
    fn instruction(&mut self, at: Register) -> Result<()> {
        let instructions = &self.kernel.instructions;
        let (level, dtype) = (instructions[at].level, instructions[at].dtype);
        let unused = self.code.registers - 1;
        let work = match instructions[at].action {
            Action::Scalar(index) => Work::Scalar(index),
            Action::Literal(bits) => Work::Literal(bits),
            Action::Position { access } => Work::Position(self.place(0, access, level)),
            Action::Random { access, word, stream } => {
                Work::Random { place: self.place(0, access, level), word, stream }
            }
            Action::Load { .. } | Action::Cast(_) if self.in_place && level == Level::Element => return Ok(()),
            Action::Load { buffer, access } => Work::Load(self.place(buffer, access, level)),
            Action::Gather { buffer, access, index, len, stride } => {
                let place = self.place(buffer, access, level);
                let is_along_rows =
                    level == Level::Element && matches!(self.code.tiling, Tiling::Rows | Tiling::Pieces);
                let are_runs = is_along_rows && matches!(place.walk.inner(), (run, 1) if run <= self.steady[index]);
                let index = self.narrow_index(index, at).filter(|_| len <= MAX_NARROW_BOUND).unwrap_or(index);
                let picks = Picks { bound: len, stride, dtype: instructions[index].dtype, are_runs };
                match self.shared_indices(index, &place).filter(|_| is_along_rows) {
                    Some(indices) => Work::GatherColumns { place, indices, picks },
                    None => Work::Gather { place, index: self.operand(index, level), picks },
                }
            }
            Action::Cast(value) => {
                let body = scalar_ops::cast(instructions[value].dtype, dtype)?;
                Work::Map { body, operands: [value, unused, unused], direct: self.store_of(at) }
            }
            Action::Map(op, ref values) => {
                let compute = if op == MapOp::Select { dtype } else { instructions[values[0]].dtype };
                let operands = [0, 1, 2].map(|index| values.get(index).map_or(unused, |&at| self.operand(at, level)));
                Work::Map { body: scalar_ops::map(op, compute)?, operands, direct: self.store_of(at) }
            }
            Action::Reduce(op, ref values) => {
                self.code.folds.push((at, Fold::new(op, dtype)?));
                let (fold, values) = (self.code.folds.len() - 1, [values[0], values[values.len() - 1]]);
                let sources = values.map(|value| uncast(self.kernel, value));
                let is_by_columns = self.in_place && self.code.tiling == Tiling::Columns;
                match sources.map(|source| &source.action) {
                    _ if is_by_columns && let Some((folder, sources)) = column_dot(self.kernel, at) => {
                        let place = |(buffer, access, dtype): Source| {
                            (self.place(buffer, access, Level::Element), dtype.width())
                        };
                        Work::ReduceColumns { fold, folder, places: Box::new(sources.map(place)) }
                    }
                    [&Action::Load { buffer: a, access: of_a }, &Action::Load { buffer: b, access: of_b }]
                        if self.in_place =>
                    {
                        let dtypes = sources.map(|source| source.dtype);
                        let widening = fold::widening_dot(dtypes).filter(|_| dtypes != [dtype; 2]);
                        Work::ReduceInPlace {
                            rows: widening.unwrap_or(self.code.folds[fold].1.rows),
                            places: Box::new([
                                (self.place(a, of_a, Level::Row), dtypes[0].width()),
                                (self.place(b, of_b, Level::Row), dtypes[1].width()),
                            ]),
                        }
                    }
                    _ => Work::Reduce { fold, operands: values.map(|value| self.operand(value, Level::Element)) },
                }
            }
            Action::Store { buffer, access, value } => {
                Work::Store(self.place(buffer, access, level), self.operand(value, level))
            }
            Action::Check { status, bad, payload } => {
                Work::Check { status, bad: self.operand(bad, level), payload: self.operand(payload, level) }
            }
        };
        let code = &mut self.code;
        let phase = match work {
            Work::Scalar(_) | Work::Literal(_) => &mut code.scalars,
            _ if level == Level::Element || code.tiling == Tiling::Rows => &mut code.body,
            Work::Reduce { .. } | Work::ReduceColumns { .. } => &mut code.body,
            Work::Store(..) | Work::Check { .. } => &mut code.after,
            _ if self.late[at] => &mut code.after,
            _ => &mut code.before,
        };
        phase.push(Instruction { work, level, width: dtype.width(), register: at, room: 0 });
        Ok(())
    }

    /// The 32-bit register that the `index` of a `gather` is cast from. One 64-bit value would halve a routine's lanes.
    fn narrow_index(&self, index: Register, gather: Register) -> Option<Register> {
        let instructions = &self.kernel.instructions;
        let Action::Cast(narrow) = instructions[index].action else { return None };
        // A load may be overwritten once its cast has been made.
        let writes =
            |at: Register| self.stores[at].is_some() || matches!(instructions[at].action, Action::Store { .. });
        let may_be_lost = matches!(instructions[narrow].action, Action::Load { .. }) && (index..gather).any(writes);
        (matches!(instructions[narrow].dtype, DType::I32 | DType::U32) && !may_be_lost).then_some(narrow)
    }

    /// Where the `index` of a gather at `place` is loaded from, if it picks the same columns of many short rows.
    fn shared_indices(&self, index: Register, place: &Place) -> Option<Box<Place>> {
        let Action::Load { buffer, access } = self.kernel.instructions[index].action else { return None };
        let indices = self.place(buffer, access, Level::Element);
        let (len, 1) = indices.walk.inner() else { return None };
        let is_shared = indices.walk.repeats_one_run() && place.walk.inner() == (len, 0);
        (is_shared && len <= MAX_COLUMNS).then(|| Box::new(indices))
    }

    /// Drops the casts of indices that gathers do without, and then their loads.
    fn drop_unused_indices(&mut self) {
        for _ in 0..2 {
            let uses = self.code.count_uses();
            let is_unused =
                |each: &Instruction| matches!(each.work, Work::Map { .. } | Work::Load(_)) && uses[each.register] == 0;
            for phase in [&mut self.code.before, &mut self.code.body, &mut self.code.after] {
                phase.retain(|each| !is_unused(each));
            }
        }
    }

    /// The register that holds `value` at `level`. In a tile of one row or one column, a row's
    /// value serves as it is.
    fn operand(&mut self, value: Register, level: Level) -> Register {
        let source = &self.kernel.instructions[value];
        if source.level == level || !matches!(self.code.tiling, Tiling::Rows | Tiling::Bands) || self.code.tile.0 == 1 {
            return value;
        }
        let register = value + self.spread.len();
        if !std::mem::replace(&mut self.spread[value], true) {
            let width = source.dtype.width();
            self.code.body.push(Instruction { work: Work::Spread(value), level, width, register, room: 0 });
        }
        register
    }

    fn place(&self, buffer: usize, access: usize, level: Level) -> Place {
        let strides = &self.kernel.accesses[access];
        let rows = self.kernel.rows.iter().zip(&strides.rows);
        let columns = self.kernel.columns.iter().zip(&strides.columns);
        let (walk, columns) = match (level, self.code.tiling) {
            (Level::Row, _) => (Walk::new(rows), None),
            (Level::Element, Tiling::Columns) => (Walk::new(rows), Some(Walk::new(columns))),
            (Level::Element, Tiling::Bands) => (Walk::new(columns.chain(rows)), None),
            (Level::Element, _) => (Walk::new(rows.chain(columns)), None),
        };
        let (access, shift) = self.origins.map_or((access, 0), |origins| origins[access]);
        Place { buffer, access, shift, walk, columns }
    }

    fn store_of(&self, register: Register) -> Option<Place> {
        let per_element = self.kernel.instructions[register].level == Level::Element;
        let (buffer, access) = self.stores[register].filter(|_| per_element)?;
        Some(self.place(buffer, access, Level::Element))
    }

    /// Gives each instruction scratch memory. Registers of elements reuse it after their last use.
    fn assign_room(self) -> Code {
        let mut code = self.code;
        let chunks = |elements: usize| elements.div_ceil(LANES);
        let row_room = chunks(code.tile.0);
        let element_room = code.element_room();
        let mut last_use = vec![0; code.registers];
        for (at, instruction) in code.body.iter().enumerate() {
            instruction.work.operands().into_iter().for_each(|register| last_use[register] = at);
        }
        let mut fresh = |size: usize| {
            code.scratch += size;
            code.scratch - size
        };
        let operands = |instruction: &Instruction| match &instruction.work {
            Work::Machine(call) => call.tile_operands(),
            _ => 0,
        };
        let most_operands = code.before.iter().chain(&code.body).chain(&code.after).map(operands).max();
        code.spare = fresh(most_operands.unwrap_or(0) * element_room);
        code.scalars.iter_mut().for_each(|instruction| instruction.room = fresh(1));
        code.before.iter_mut().chain(&mut code.after).for_each(|instruction| instruction.room = fresh(row_room));
        let (mut free, mut busy) = (Vec::new(), Vec::<(Register, usize)>::new());
        for (at, instruction) in code.body.iter_mut().enumerate() {
            free.extend(busy.extract_if(.., |(register, _)| last_use[*register] < at).map(|(_, room)| room));
            instruction.room = match instruction.work {
                // After its results, a reduction has room to write out operands that are splats.
                Work::Reduce { .. } => fresh(row_room + 2 * element_room),
                Work::Machine(_) | Work::Store(..) => 0,
                _ if instruction.level == Level::Row => fresh(row_room),
                _ => {
                    busy.push((instruction.register, free.pop().unwrap_or_else(|| fresh(element_room))));
                    busy[busy.len() - 1].1
                }
            };
        }
        code
    }
}
