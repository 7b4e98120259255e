//! Turns a kernel that reduces many short rows into one with no reduction, whose elements are those rows.
//!
//! Each instruction for elements is repeated for each column, and a reduction becomes the ops of the
//! [one order](crate::fold) of folding. So a row stays in registers, and vectors run across rows.

use latens_ir::kernel::{Access, Action, Instruction, Kernel, Level, Register};
use latens_ir::{DType, MapOp, ReduceOp, Strides};
use smallvec::SmallVec;

use crate::code::Variant;
use crate::fold::{BLOCK, STRANDS};

/// The longest row. A longer one fills vectors by itself.
const MAX_COLUMNS: usize = STRANDS / 2;
/// The least and the greatest limit on the new kernel's instructions, which bounds the time to compile it.
const INSTRUCTION_LIMITS: [usize; 2] = [128, 1024];
/// Between those, it may have an instruction for this many rows, so that a few launches pay for compiling it.
const ROWS_PER_INSTRUCTION: usize = 16;
/// With fewer rows, starting so many instructions costs more than running them.
const MIN_ROWS: usize = BLOCK / 4;

pub fn unrolled(kernel: &Kernel) -> Option<Variant> {
    let columns = kernel.row_len();
    let is_plain = |(_, op)| !matches!(op, ReduceOp::Significands | ReduceOp::Norm);
    let limit = (kernel.row_count() / ROWS_PER_INSTRUCTION).clamp(INSTRUCTION_LIMITS[0], INSTRUCTION_LIMITS[1]);
    let is_small = columns <= MAX_COLUMNS && columns * kernel.instructions.len() <= limit;
    if !is_small || kernel.row_count() < MIN_ROWS || !kernel.reductions().all(is_plain) {
        return None;
    }
    let mut unroller = Unroller {
        source: kernel,
        columns,
        result: Variant { kernel: Kernel { columns: kernel.rows.clone(), ..Kernel::default() }, origins: Vec::new() },
        registers: vec![0; kernel.instructions.len() * columns],
    };
    let mut is_stored = vec![false; kernel.instructions.len()];
    for instruction in &kernel.instructions {
        if let Action::Store { value, .. } = instruction.action {
            is_stored[value] = true;
        }
    }
    // Instructions for elements wait, to be taken a column at a time, which keeps few values alive.
    let mut waiting = Vec::new();
    for (at, instruction) in kernel.instructions.iter().enumerate() {
        match (&instruction.action, instruction.level) {
            (_, Level::Element) => waiting.push(at),
            (Action::Reduce(op, values), _) => {
                unroller.each_column(&mut waiting);
                unroller.reduce(at, *op, values);
            }
            (action, Level::Row) => {
                // What is stored must not be made before the last use of a load.
                if is_stored[at] || matches!(action, Action::Store { .. }) {
                    unroller.each_column(&mut waiting);
                }
                unroller.copy(at, 0);
            }
        }
    }
    unroller.each_column(&mut waiting);
    Some(unroller.result)
}

struct Unroller<'a> {
    source: &'a Kernel,
    columns: usize,
    result: Variant,
    /// The new register for each old one and each column.
    registers: Vec<Register>,
}

impl Unroller<'_> {
    fn each_column(&mut self, instructions: &mut Vec<Register>) {
        for column in 0..self.columns {
            instructions.iter().for_each(|&at| self.copy(at, column));
        }
        instructions.clear();
    }

    fn register(&self, old: Register, column: usize) -> Register {
        let column = if self.source.instructions[old].level == Level::Row { 0 } else { column };
        self.registers[old * self.columns + column]
    }

    fn copy(&mut self, at: Register, column: usize) {
        let Instruction { mut action, dtype, .. } = self.source.instructions[at].clone();
        let renumber = |register: &mut Register| *register = self.register(*register, column);
        match &mut action {
            Action::Scalar(_) | Action::Literal(_) | Action::Position { .. } | Action::Load { .. } => {}
            Action::Gather { index: value, .. } | Action::Cast(value) | Action::Store { value, .. } => renumber(value),
            Action::Map(_, values) | Action::Reduce(_, values) => values.iter_mut().for_each(renumber),
            Action::Random { stream, .. } => stream.iter_mut().for_each(renumber),
            Action::Check { bad, payload, .. } => [bad, payload].into_iter().for_each(renumber),
        }
        let mut level = Level::Row;
        if let Action::Position { access }
        | Action::Random { access, .. }
        | Action::Load { access, .. }
        | Action::Gather { access, .. }
        | Action::Store { access, .. } = &mut action
        {
            *access = self.access(*access, column);
            level = self.result.kernel.accesses[*access].level();
        }
        self.registers[at * self.columns + column] = self.push(action, dtype, level);
    }

    /// A new access, to one column of an old one.
    fn access(&mut self, old: usize, column: usize) -> usize {
        let Access { rows, columns, .. } = &self.source.accesses[old];
        let mut shift = 0;
        let mut rest = column;
        for (len, stride) in self.source.columns.iter().zip(columns).rev() {
            shift += (rest % len) as isize * stride;
            rest /= len;
        }
        self.result.kernel.accesses.push(Access { rows: Strides::new(), columns: rows.clone(), aligned: false });
        self.result.origins.push((old, shift));
        self.result.origins.len() - 1
    }

    /// The instruction has at least this level, and that of each operand.
    fn push(&mut self, action: Action, dtype: DType, level: Level) -> Register {
        let instructions = &mut self.result.kernel.instructions;
        let level = action.operands().iter().map(|&at| instructions[at].level).fold(level, Level::max);
        instructions.push(Instruction { action, dtype, level });
        instructions.len() - 1
    }

    /// Each element is a strand. Starting one from the identity would change only the sign of a zero, as joining the
    /// identity does in the end.
    fn reduce(&mut self, at: Register, op: ReduceOp, values: &[Register]) {
        let dtype = self.source.instructions[at].dtype;
        let identity = self.push(Action::Literal(op.identity(dtype)), dtype, Level::Row);
        let map = |unroller: &mut Self, op, operands: [Register; 2]| {
            unroller.push(Action::Map(op, SmallVec::from_slice(&operands)), dtype, Level::Row)
        };
        let mut strands = Vec::from_iter((0..self.columns).map(|column| {
            let operands = [values[0], values[values.len() - 1]].map(|value| self.register(value, column));
            if op == ReduceOp::Dot { map(self, MapOp::Mul, operands) } else { operands[0] }
        }));
        for upper in (1..self.columns).rev() {
            let lower = upper - (1 << upper.ilog2());
            strands[lower] = map(self, op.combiner(), [strands[lower], strands[upper]]);
        }
        self.registers[at * self.columns] = map(self, op.combiner(), [strands[0], identity]);
    }
}
