//! Turns a kernel into the instructions of the tile interpreter.

use latens_ir::kernel::{Action, Kernel, Level, MAX_RESIDENT_ROW, Register};
use latens_ir::{DType, MapOp, ReduceOp, Result};

use crate::code::{Code, Instruction, Place, Tiling, Work};
use crate::fold::{self, Fold, StrandFolder};
use crate::lanes::LANES;
use crate::machine::Vectors;
use crate::unrolling::{self, Unrolled};
use crate::walk::Walk;
use crate::{blocking, prefetch, runs, scalar_ops};

/// The elements in a tile: small enough that a few registers stay in the first-level cache.
const TILE: usize = fold::BLOCK;
/// The same where elements need no registers: they are folded in place, or one routine does all the work.
const IN_PLACE_TILE: usize = 128 * TILE;
/// With more rows than this, a tile of one column is worth its overhead.
const MAX_BAND_ROWS: usize = 128;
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

pub fn compile(kernel: &Kernel, Options { reorders, vectors }: Options) -> Result<Code> {
    if !reorders {
        return compile_as_it_is(kernel, None, vectors);
    }
    match unrolling::unrolled(kernel) {
        Some(Unrolled { kernel, origins }) => compile_as_it_is(&kernel, Some(&origins), vectors),
        None => compile_as_it_is(blocking::blocked(kernel).as_ref().unwrap_or(kernel), None, vectors),
    }
}

/// Without `origins`, each access starts at its own offset.
fn compile_as_it_is(kernel: &Kernel, origins: Option<&[(usize, isize)]>, vectors: Option<Vectors>) -> Result<Code> {
    let (row_count, row_len) = (kernel.row_count(), kernel.row_len());
    let reduces = kernel.reductions().next().is_some();
    let short_rows = row_len < fold::STRANDS && !kernel.keeps_rows();
    let by_columns =
        row_count >= LANES && (short_rows || (kernel.runs_across_rows() && !is_smoother_along_rows(kernel)));
    let in_place = reduces && if by_columns { only_folds_columns(kernel) } else { only_folds_loads(kernel) };
    let by_bands = reduces && is_tall_and_narrow(kernel) && !(by_columns && in_place);
    let in_place = in_place && !by_bands;
    let (tiling, tile) = if by_bands {
        (Tiling::Bands, (row_count, (TILE / row_count).next_power_of_two().max(fold::STRANDS)))
    } else if by_columns {
        (Tiling::Columns, (row_count.min(TILE), if in_place { fold::BLOCK } else { 1 }))
    } else if in_place {
        (Tiling::Rows, ((IN_PLACE_TILE / row_len).next_multiple_of(fold::TOGETHER).min(TILE).min(row_count), row_len))
    } else if row_len <= TILE || (reduces && row_len <= MAX_RESIDENT_ROW) || kernel.keeps_rows() {
        (Tiling::Rows, ((TILE / row_len).clamp(1, row_count), row_len))
    } else {
        (Tiling::Pieces, (1, TILE))
    };
    let count = kernel.instructions.len();
    let [scalars, before, body, after] = [(); 4].map(|()| Vec::new());
    let (folds, registers) = (Vec::new(), 2 * count + 1);
    let code = Code {
        tiling,
        row_count,
        row_len,
        tile,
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
    let mut compiler = Compiler { kernel, origins, code, in_place, late, stores, spread: vec![false; count] };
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
    let work = compiler.code.body.iter().filter_map(|instruction| kernel.instructions.get(instruction.register));
    compiler.code.work = work.map(|instruction| weight(kernel, instruction)).sum::<usize>().max(1);
    if let Some(vectors) = vectors {
        runs::replace(kernel, &mut compiler.code, vectors);
    }
    if let [Instruction { work: Work::Machine(call), .. }] = &compiler.code.body[..]
        && tiling == Tiling::Pieces
        && call.tile_operands() == 0
    {
        compiler.code.tile.1 = IN_PLACE_TILE;
    }
    Ok(compiler.assign_room())
}

/// About how long an instruction takes, in vector additions.
fn weight(kernel: &Kernel, instruction: &latens_ir::kernel::Instruction) -> usize {
    /// An instruction that takes its elements one at a time, or is a polynomial.
    const SLOW: usize = 12;
    let is_strided = |access: usize| kernel.axes(access).all(|(_, stride)| stride.abs() != 1);
    match instruction.action {
        _ if instruction.level == Level::Row => 1,
        Action::Map(op, _) if !op.is_exact() => SLOW,
        Action::Gather { .. } | Action::Random { .. } => SLOW,
        Action::Load { access, .. } | Action::Store { access, .. } if is_strided(access) => SLOW,
        _ => 1,
    }
}

/// Whether the kernel does nothing with elements but fold them straight from evenly spaced rows, as a product
/// with a vector does.
fn only_folds_loads(kernel: &Kernel) -> bool {
    let is_plain = |instruction: &latens_ir::kernel::Instruction| match (&instruction.action, instruction.level) {
        (Action::Reduce(op, values), _) => {
            let sources = [values[0], values[values.len() - 1]].map(|at| uncast(kernel, at));
            let dtypes = sources.map(|source| source.dtype);
            let widens =
                *op == ReduceOp::Dot && instruction.dtype == DType::F32 && fold::widening_dot(dtypes).is_some();
            sources.iter().all(|source| source.level == Level::Element && matches!(source.action, Action::Load { .. }))
                && (widens || dtypes == [instruction.dtype; 2])
        }
        // Only reductions can use it, and they are checked above.
        (Action::Cast(_), Level::Element) => true,
        (&Action::Load { access, .. }, Level::Element) => {
            let strides = &kernel.accesses[access];
            Walk::new(kernel.columns.iter().zip(&strides.columns)).even_stride() == Some(1)
                && Walk::new(kernel.rows.iter().zip(&strides.rows)).even_stride().is_some()
        }
        (_, level) => level == Level::Row,
    };
    kernel.row_len() <= fold::MAX_ROW && kernel.instructions.iter().all(is_plain)
}

/// Whether the kernel does nothing with elements but multiply a matrix, whose columns are consecutive, by a vector.
fn only_folds_columns(kernel: &Kernel) -> bool {
    kernel.instructions.iter().enumerate().all(|(at, instruction)| match instruction.action {
        Action::Reduce(..) => column_dot(kernel, at).is_some(),
        Action::Load { .. } | Action::Cast(_) => true,
        _ => instruction.level == Level::Row,
    })
}

/// A buffer, an access and a dtype.
type Source = (usize, usize, DType);

/// If this reduction is such a product: its loop, its matrix and its vector.
fn column_dot(kernel: &Kernel, at: Register) -> Option<(StrandFolder, [Source; 2])> {
    let instruction = &kernel.instructions[at];
    let (Action::Reduce(ReduceOp::Dot, values), DType::F32) = (&instruction.action, instruction.dtype) else {
        return None;
    };
    let with_row_stride = |stride: isize| {
        values.iter().map(|&value| uncast(kernel, value)).find_map(|source| {
            let Action::Load { buffer, access } = source.action else { return None };
            let strides = &kernel.accesses[access];
            let is_even = Walk::new(kernel.rows.iter().zip(&strides.rows)).even_stride() == Some(stride)
                && Walk::new(kernel.columns.iter().zip(&strides.columns)).even_stride().is_some();
            is_even.then_some((buffer, access, source.dtype))
        })
    };
    let sources = [with_row_stride(1)?, with_row_stride(0)?];
    Some((fold::column_dot(sources.map(|(_, _, dtype)| dtype))?, sources))
}

/// Whether a kernel folds few long rows that lie side by side, as the sums of a table's columns do.
fn is_tall_and_narrow(kernel: &Kernel) -> bool {
    (2..=MAX_BAND_ROWS).contains(&kernel.row_count()) && kernel.row_len() > fold::STRANDS && kernel.runs_across_rows()
}

/// Whether long rows are quicker to walk than columns, as when the last row axis is a vector's few coordinates.
fn is_smoother_along_rows(kernel: &Kernel) -> bool {
    let moved = |instruction: &latens_ir::kernel::Instruction| match instruction.action {
        Action::Load { access, .. } | Action::Store { access, .. } | Action::Gather { access, .. } => {
            (instruction.level == Level::Element).then_some(&kernel.accesses[access])
        }
        _ => None,
    };
    let accesses = || kernel.instructions.iter().filter_map(moved);
    let across: usize = accesses().map(|access| Walk::new(kernel.rows.iter().zip(&access.rows)).roughness()).sum();
    let along: usize = accesses().map(|access| Walk::new(kernel.columns.iter().zip(&access.columns)).roughness()).sum();
    along < across
}

/// The instruction that sets `register`, or its operand's if it is a cast.
fn uncast(kernel: &Kernel, register: Register) -> &latens_ir::kernel::Instruction {
    match kernel.instructions[register].action {
        Action::Cast(value) => &kernel.instructions[value],
        _ => &kernel.instructions[register],
    }
}

struct Compiler<'a> {
    kernel: &'a Kernel,
    origins: Option<&'a [(usize, isize)]>,
    code: Code,
    /// Whether elements are folded where they are, and never loaded.
    in_place: bool,
    late: Vec<bool>,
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
            Action::Gather { buffer, access, index, len, stride } => Work::Gather {
                place: self.place(buffer, access, level),
                index: self.operand(index, level),
                len,
                stride,
            },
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
