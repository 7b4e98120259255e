//! Finds the runs of instructions that machine code can do in one pass, and replaces each with a call.
//!
//! Any other instruction moves before the run that is open, or after it if it needs one of its values. A kernel may
//! store to what it has loaded, so nothing that writes moves up, and nothing that reads a load moves past a later store.

use latens_ir::kernel::{Action, Kernel, Level, Register};
use latens_ir::{DType, MapOp};
use smallvec::SmallVec;

use crate::code::{Call, Code, Instruction, Operand, Origin, Place, Tiling, Work};
use crate::machine::{self, Operation, Step, Vectors};

/// What an op that is a polynomial counts as.
const FORMULA_WEIGHT: usize = 16;
/// Shorter lines are quicker copied together than given a call each.
const MIN_LINE: usize = 32;

pub fn replace(kernel: &Kernel, code: &mut Code, vectors: Vectors) {
    let mut finder = Finder {
        kernel,
        vectors,
        tiling: code.tiling,
        grid: [code.row_count, code.row_len],
        uniform: uniform_registers(kernel),
        uses: code.count_uses(),
        streams: vec![None; code.registers],
        states: vec![State::Ready; code.registers],
        done: Vec::new(),
        run: Vec::new(),
        deferred: Vec::new(),
        weight: 0,
    };
    // Only a tile of columns has many rows, whose own instructions are worth it.
    if code.tiling == Tiling::Columns {
        finder.phase(&mut code.before, Level::Row);
        finder.phase(&mut code.after, Level::Row);
    }
    finder.phase(&mut code.body, Level::Element);
    let uses = code.count_uses();
    for phase in [&mut code.before, &mut code.body, &mut code.after] {
        phase.retain(|each| uses[each.register] > 0 || !matches!(each.work, Work::Load(_) | Work::Spread(_)));
    }
}

/// Whether each register has one value for the whole kernel, which the interpreter keeps as a splat.
fn uniform_registers(kernel: &Kernel) -> Vec<bool> {
    let mut uniform = Vec::with_capacity(kernel.instructions.len());
    for instruction in &kernel.instructions {
        uniform.push(match instruction.action {
            Action::Scalar(_) | Action::Literal(_) => true,
            Action::Load { access, .. } => kernel.axes(access).all(|(_, stride)| stride == 0),
            Action::Cast(value) => uniform[value],
            Action::Map(_, ref values) => values.iter().all(|&value| uniform[value]),
            _ => false,
        });
    }
    uniform
}

/// When a register is set, in relation to the open run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Ready,
    /// By an earlier run.
    Computed,
    InRun,
    Deferred,
}

struct Finder<'a> {
    kernel: &'a Kernel,
    vectors: Vectors,
    tiling: Tiling,
    /// The number of rows, and their length.
    grid: [usize; 2],
    uniform: Vec<bool>,
    uses: Vec<usize>,
    /// The loads that a routine can do itself.
    streams: Vec<Option<Box<Place>>>,
    states: Vec<State>,
    /// The instructions before the open run, in it, and after it.
    done: Vec<Instruction>,
    run: Vec<Instruction>,
    deferred: Vec<Instruction>,
    /// The instructions that the open run counts as.
    weight: usize,
}

impl Finder<'_> {
    fn phase(&mut self, instructions: &mut Vec<Instruction>, level: Level) {
        for instruction in instructions.drain(..) {
            let register = instruction.register;
            let operands = instruction.work.operands();
            let needs = |state| operands.iter().any(|&operand| self.states[operand] == state);
            if instruction.level == level && self.can_join(&instruction) {
                if needs(State::Deferred) || self.weight >= self.vectors.max_run() {
                    self.close();
                }
                self.states[register] = State::InRun;
                self.weight += match self.kernel.instructions[register].action {
                    Action::Map(op, _) if !op.is_exact() => FORMULA_WEIGHT,
                    _ => 1,
                };
                self.run.push(instruction);
                continue;
            }
            let writes = matches!(instruction.work, Work::Store(..) | Work::Map { direct: Some(_), .. });
            if writes || needs(State::InRun) || needs(State::Deferred) {
                self.states[register] = State::Deferred;
                self.deferred.push(instruction);
                if operands.iter().any(|&operand| self.is_load(operand)) {
                    self.close();
                }
                continue;
            }
            if let Work::Load(place) = &instruction.work
                && matches!(place.walk.inner(), (MIN_LINE.., 0 | 1))
            {
                self.streams[register] = Some(Box::new(place.clone()));
            }
            self.done.push(instruction);
        }
        self.close();
        std::mem::swap(instructions, &mut self.done);
    }

    fn is_load(&self, register: Register) -> bool {
        self.kernel.instructions.get(register).is_some_and(|each| matches!(each.action, Action::Load { .. }))
    }

    /// The dtype of a register, which may be a spread one.
    fn dtype(&self, register: Register) -> DType {
        self.kernel.instructions[register % self.kernel.instructions.len()].dtype
    }

    fn can_join(&self, instruction: &Instruction) -> bool {
        let dtype = self.dtype(instruction.register);
        match instruction.work {
            Work::Map { operands, .. } if !self.uniform[instruction.register] => {
                match self.kernel.instructions[instruction.register].action {
                    Action::Map(MapOp::Select, _) => self.vectors.has_map(MapOp::Select, dtype),
                    Action::Map(op, _) => self.vectors.has_map(op, self.dtype(operands[0])),
                    _ => self.vectors.has_cast(self.dtype(operands[0]), dtype),
                }
            }
            // The interpreter makes its own values where they are stored, and copies long runs well.
            Work::Store(ref place, value) => {
                let is_broken = self.streams[value].as_ref().is_some_and(|load| load.walk.even_stride().is_none());
                let is_computed = matches!(self.states[value], State::InRun | State::Computed);
                matches!(place.walk.inner(), (MIN_LINE.., 1)) && (is_computed || is_broken)
            }
            _ => false,
        }
    }

    /// Ends the open run.
    fn close(&mut self) {
        let run = std::mem::take(&mut self.run);
        self.weight = 0;
        let replacement = self.translate(&run);
        let state = if replacement.is_some() { State::Computed } else { State::Ready };
        run.iter().for_each(|instruction| self.states[instruction.register] = state);
        self.deferred.iter().for_each(|instruction| self.states[instruction.register] = State::Ready);
        self.done.extend(replacement.unwrap_or(run));
        self.done.append(&mut self.deferred);
    }

    /// The rooms of the values that outlive a run, and then its call. There is none if no routine can be made.
    fn translate(&self, run: &[Instruction]) -> Option<Vec<Instruction>> {
        let last = run.last()?;
        let level = last.level;
        let inner_uses = SmallVec::<[Register; 64]>::from_iter(run.iter().flat_map(|each| each.work.operands()));
        let mut draft = Draft::default();
        let mut instructions = Vec::new();
        for instruction in run {
            let register = instruction.register;
            let dtype = self.dtype(register);
            let mut value = |register| self.step_of(register, level, &mut draft);
            let operation = match (&instruction.work, &self.kernel.instructions[register].action) {
                (Work::Store(place, stored), _) => {
                    let value = value(*stored);
                    Operation::Write { operand: draft.operand(Origin::Buffer(Box::new(place.clone())), dtype), value }
                }
                (Work::Map { operands, .. }, &Action::Map(op, _)) => {
                    Operation::Map(op, [0, 1, 2].map(|at| value(operands[at.min(op.arity() - 1)])))
                }
                (Work::Map { operands, .. }, _) => Operation::Cast(value(operands[0])),
                _ => return None,
            };
            let value = draft.define(register, Step { operation, dtype });
            if self.uses[register] > inner_uses.iter().filter(|&&used| used == register).count() {
                let operand = draft.operand(Origin::Tile(register), dtype);
                draft.steps.push(Step { operation: Operation::Write { operand, value }, dtype });
                instructions.push(Instruction { work: Work::Room, ..*instruction });
            }
        }
        let routine = machine::routine(self.vectors, &draft.steps)?;
        let (line, plane) = self.measure(&mut draft.operands, level);
        let work = Work::Machine(Call { routine, operands: draft.operands, line, plane });
        // It sets the register that nothing uses.
        instructions.push(Instruction { work, register: self.uses.len() - 1, ..*last });
        Some(instructions)
    }

    /// The step that has a register's value, which reads it if it comes from outside the run.
    fn step_of(&self, register: Register, level: Level, draft: &mut Draft) -> u16 {
        if let Some(&(_, step)) = draft.values.iter().find(|(defined, _)| *defined == register) {
            return step;
        }
        let origin = self.origin(register, level);
        let is_splat = match &origin {
            Origin::Buffer(place) => place.walk.inner().1 == 0,
            Origin::Tile(_) => false,
            Origin::Rows(_) | Origin::Uniform(_) => true,
        };
        let dtype = self.dtype(register);
        let operand = draft.operand(origin, dtype);
        draft.define(register, Step { operation: Operation::Read { operand, is_splat }, dtype })
    }

    fn origin(&self, register: Register, level: Level) -> Origin {
        let Some(instruction) = self.kernel.instructions.get(register) else {
            return match register - self.kernel.instructions.len() {
                value if self.uniform[value] => Origin::Uniform(value),
                value if self.tiling == Tiling::Rows && self.grid[1] >= MIN_LINE => Origin::Rows(value),
                _ => Origin::Tile(register),
            };
        };
        // Outside a tile of columns, a row's value is used unspread only if the tile has one row.
        let is_of_one_row = instruction.level == Level::Row && self.tiling != Tiling::Columns;
        match &self.streams[register] {
            _ if self.uniform[register] || is_of_one_row => Origin::Uniform(register),
            Some(place) if instruction.level == level => Origin::Buffer(place.clone()),
            _ => Origin::Tile(register),
        }
    }

    /// The line and the plane of a call. It sets each operand's stride between lines.
    fn measure(&self, operands: &mut [Operand], level: Level) -> (usize, usize) {
        let [row_count, row_len] = self.grid;
        let all = if level == Level::Row || self.tiling == Tiling::Columns { row_count } else { row_count * row_len };
        let run_len = |operand: &Operand| match &operand.origin {
            Origin::Buffer(place) => place.walk.inner().0,
            Origin::Rows(_) => row_len,
            Origin::Tile(_) | Origin::Uniform(_) => all,
        };
        let line = operands.iter().map(run_len).min().unwrap_or(all);
        let mut plane = all;
        for operand in operands {
            let (stride, extent) = match &operand.origin {
                Origin::Buffer(place) => place.walk.lines(line),
                Origin::Rows(_) if line == row_len => (1, all),
                Origin::Rows(_) => (0, row_len),
                Origin::Tile(_) => (line as isize, all),
                Origin::Uniform(_) => (0, all),
            };
            operand.line_stride = stride;
            plane = plane.min(extent);
        }
        (line, plane)
    }
}

/// A routine that is being put together.
#[derive(Default)]
struct Draft {
    steps: Vec<Step>,
    operands: Vec<Operand>,
    /// The step that has each register's value.
    values: Vec<(Register, u16)>,
}

impl Draft {
    fn operand(&mut self, origin: Origin, dtype: DType) -> u16 {
        self.operands.push(Operand { origin, width: dtype.width(), line_stride: 0 });
        self.operands.len() as u16 - 1
    }

    fn define(&mut self, register: Register, step: Step) -> u16 {
        let number = self.steps.len() as u16;
        self.steps.push(step);
        self.values.push((register, number));
        number
    }
}
