//! The IR of a fused kernel.
//!
//! A kernel walks a grid of rows and columns, each of which may span several axes. Reductions fold
//! the columns of a row. A kernel without one has a single row.

use std::fmt;

use smallvec::SmallVec;

use crate::cost::Cost;
use crate::layout::numel;
use crate::random::Word;
use crate::{DType, Dims, MapOp, ReduceOp, Strides};

/// On every device, the reductions of a row this long may feed its elements within one kernel.
pub const MAX_RESIDENT_ROW: usize = 8192;
/// Back ends may load this many elements at once from an [`aligned`](Access::aligned) access.
pub const VECTOR: usize = 4;

/// The result of the instruction at this position.
pub type Register = usize;

/// How often a value varies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    /// Once for each row.
    Row,
    /// Once for each element.
    Element,
}

/// A map from the grid to positions in a buffer. Its offset is a launch argument.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The stride of each row axis.
    pub rows: Strides,
    /// The stride of each column axis.
    pub columns: Strides,
    /// Whether the offset is always a multiple of [`VECTOR`].
    pub aligned: bool,
}

impl Access {
    /// How often the position varies.
    pub fn level(&self) -> Level {
        if self.columns.iter().all(|&stride| stride == 0) { Level::Row } else { Level::Element }
    }
}

/// What an instruction does. `buffer`, `access`, `Scalar` and `status` index the launch arguments.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Action {
    /// A scalar argument.
    Scalar(usize),
    /// These bits.
    Literal(u64),
    /// The position that an access maps to, as `I64`.
    Position { access: usize },
    /// The random word for that position. `stream` has the key, the draw and the first block.
    Random { access: usize, word: Word, stream: [Register; 3] },
    /// Reads a buffer.
    Load { buffer: usize, access: usize },
    /// Reads a buffer `index` (an `I64`) steps of `stride` further on. See `Primitive::Gather`.
    Gather { buffer: usize, access: usize, index: Register, len: usize, stride: isize },
    /// Converts by one [`DType::cast_step`].
    Cast(Register),
    /// A [lowered](MapOp::lowered) scalar op.
    Map(MapOp, SmallVec<[Register; 3]>),
    /// Folds each row. The order of the fold depends on the row's length alone.
    Reduce(ReduceOp, SmallVec<[Register; 3]>),
    /// Writes a buffer, once for each value of the instruction's level.
    Store { buffer: usize, access: usize, value: Register },
    /// Reports the least `payload` (an `I64`) at which `bad` is true.
    Check { status: usize, bad: Register, payload: Register },
}

impl Action {
    /// The registers that this reads.
    pub fn operands(&self) -> SmallVec<[Register; 3]> {
        match *self {
            Self::Scalar(_) | Self::Literal(_) | Self::Position { .. } | Self::Load { .. } => SmallVec::new(),
            Self::Gather { index: value, .. } | Self::Cast(value) | Self::Store { value, .. } => {
                SmallVec::from_slice(&[value])
            }
            Self::Map(_, ref operands) | Self::Reduce(_, ref operands) => operands.clone(),
            Self::Random { stream, .. } => SmallVec::from_buf(stream),
            Self::Check { bad, payload, .. } => SmallVec::from_slice(&[bad, payload]),
        }
    }
}

/// One step of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    /// What it does.
    pub action: Action,
    /// The dtype of the value that it makes or stores.
    pub dtype: DType,
    /// How often it runs. Operands of a lower level are repeated.
    pub level: Level,
}

/// A fused run of maps, gathers, reductions and checks.
///
/// A stored buffer may be a loaded one only if both use the same access or share no element, and the
/// stored value is made no earlier than the last use of the loaded one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The axes that number the rows, from the outermost.
    pub rows: Dims,
    /// The axes that number the columns.
    pub columns: Dims,
    /// The index maps.
    pub accesses: Vec<Access>,
    /// The program, each instruction after its operands.
    pub instructions: Vec<Instruction>,
}

impl Kernel {
    /// The number of rows.
    pub fn row_count(&self) -> usize {
        numel(&self.rows)
    }

    /// The length of a row.
    pub fn row_len(&self) -> usize {
        numel(&self.columns)
    }

    /// Its work. What is loaded again and again comes from a cache, and counts once.
    pub fn cost(&self) -> Cost {
        let cost = |instruction: &Instruction| {
            let is_per_element =
                instruction.level == Level::Element || matches!(instruction.action, Action::Reduce(..));
            let count = self.row_count() as f64 * if is_per_element { self.row_len() as f64 } else { 1.0 };
            let moved = match instruction.action {
                Action::Load { access, .. } | Action::Store { access, .. } => {
                    self.axes(access).filter(|&(_, stride)| stride != 0).map(|(len, _)| len as f64).product()
                }
                Action::Gather { .. } => count,
                _ => 0.0,
            };
            Cost { bytes: moved * instruction.dtype.size() as f64, flops: count }
        };
        self.instructions.iter().map(cost).sum()
    }

    /// The length of each row axis and then of each column axis, with the stride of an access along it.
    pub fn axes(&self, access: usize) -> impl Iterator<Item = (usize, isize)> + Clone + '_ {
        let Access { rows, columns, .. } = &self.accesses[access];
        self.rows.iter().chain(&self.columns).copied().zip(rows.iter().chain(columns).copied())
    }

    /// The reductions, with their positions.
    pub fn reductions(&self) -> impl Iterator<Item = (Register, ReduceOp)> + '_ {
        self.instructions.iter().enumerate().filter_map(|(at, instruction)| match instruction.action {
            Action::Reduce(op, _) => Some((at, op)),
            _ => None,
        })
    }

    /// For each instruction, whether it needs the result of a reduction.
    pub fn after_reduction(&self) -> Vec<bool> {
        let mut late = Vec::with_capacity(self.instructions.len());
        for instruction in &self.instructions {
            let waits = |&at: &Register| late[at] || matches!(self.instructions[at].action, Action::Reduce(..));
            late.push(instruction.action.operands().iter().any(waits));
        }
        late
    }

    /// Whether a row's elements are needed again after a reduction, so that it must be kept whole.
    pub fn keeps_rows(&self) -> bool {
        self.instructions.iter().zip(self.after_reduction()).any(|(instruction, late)| {
            late && (instruction.level == Level::Element || matches!(instruction.action, Action::Reduce(..)))
        })
    }

    /// Whether more of the memory traffic runs across rows than along them.
    pub fn runs_across_rows(&self) -> bool {
        let vote = |instruction: &Instruction| match instruction.action {
            Action::Load { access, .. } | Action::Store { access, .. } | Action::Gather { access, .. } => {
                let Access { rows, columns, .. } = &self.accesses[access];
                match (rows.last(), columns.last()) {
                    (Some(&across), Some(&along)) if across != 0 && along != 0 => (along.abs() - across.abs()).signum(),
                    _ => 0,
                }
            }
            _ => 0,
        };
        !self.keeps_rows() && self.instructions.iter().map(vote).sum::<isize>() > 0
    }
}

/// The kernels of one launch, which run side by side in any order. If there are several, none keeps its rows.
///
/// They share the launch's buffers, scalars and statuses. Its offsets are those of each kernel's accesses in turn. No
/// kernel touches an element that another writes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bundle {
    /// At least one.
    pub kernels: Vec<Kernel>,
}

impl Bundle {
    /// Each kernel, with the place of its first offset among the launch's.
    pub fn placed(&self) -> impl Iterator<Item = (&Kernel, usize)> {
        self.kernels.iter().scan(0, |next, kernel| {
            let first = *next;
            *next += kernel.accesses.len();
            Some((kernel, first))
        })
    }
}

impl From<Kernel> for Bundle {
    fn from(kernel: Kernel) -> Bundle {
        Bundle { kernels: vec![kernel] }
    }
}

impl fmt::Display for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kernels.iter().try_for_each(|kernel| kernel.fmt(f))
    }
}

/// A listing, with one instruction to a line.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "for each of rows {:?} and columns {:?}:", self.rows, self.columns)?;
        let strides = |at: usize| format!("strides {:?} {:?}", self.accesses[at].rows, self.accesses[at].columns);
        for (at, Instruction { action, dtype, .. }) in self.instructions.iter().enumerate() {
            let operands = Vec::from_iter(action.operands().iter().map(|operand| format!("r{operand}"))).join(", ");
            let text = match *action {
                Action::Scalar(number) => format!("scalar {number}"),
                Action::Literal(bits) => crate::Number::decode(bits, *dtype).to_string(),
                Action::Position { access } => format!("position by {}", strides(access)),
                Action::Random { access, .. } => format!("random({operands}) by {}", strides(access)),
                Action::Load { buffer, access } => format!("load buffer {buffer} by {}", strides(access)),
                Action::Gather { buffer, access, .. } => {
                    format!("gather({operands}) buffer {buffer} by {}", strides(access))
                }
                Action::Cast(_) => format!("cast({operands})"),
                Action::Map(op, _) => format!("{}({operands})", op.name()),
                Action::Reduce(op, _) => format!("fold {op:?}({operands})"),
                Action::Store { buffer, access, .. } => {
                    format!("store({operands}) buffer {buffer} by {}", strides(access))
                }
                Action::Check { .. } => format!("check({operands})"),
            };
            writeln!(f, "  r{at}: {dtype} = {text}")?;
        }
        Ok(())
    }
}
