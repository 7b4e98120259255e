//! The instructions of the tile interpreter.

use std::sync::Arc;

use latens_ir::Width;
use latens_ir::kernel::{Kernel, Level, Register};
use latens_ir::random::Word;
use smallvec::SmallVec;

use crate::fold::{Fold, Rows, StrandFolder};
use crate::gather::Picks;
use crate::lanes::{LANES, Loop};
use crate::machine::Routine;
use crate::walk::Walk;

/// A kernel that does some or all of the work of another, with the same arguments.
pub struct Variant {
    pub kernel: Kernel,
    /// For each access, the launch's offset that it starts from, and the elements that it adds to that.
    pub origins: Vec<(usize, isize)>,
}

/// The part of the grid that the interpreter takes at a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tiling {
    /// Whole rows, one or more.
    Rows,
    /// A piece of one row.
    Pieces,
    /// One column of many rows, or a block of columns if they are folded in place.
    Columns,
    /// Several columns of all the rows, which are few. The elements of a column are neighbours in a register.
    Bands,
}

/// A buffer, and how it is walked.
#[derive(Clone)]
pub struct Place {
    pub buffer: usize,
    /// It starts at the launch's offset for this access, plus `shift` elements.
    pub access: usize,
    pub shift: isize,
    /// Over the elements of a tile.
    pub walk: Walk,
    /// Over the columns, when a tile is one column.
    pub columns: Option<Walk>,
}

/// What an instruction does. Operands are registers.
pub enum Work {
    Scalar(usize),
    Literal(u64),
    Position(Place),
    Random {
        place: Place,
        word: Word,
        stream: [Register; 3],
    },
    Load(Place),
    Gather {
        place: Place,
        index: Register,
        picks: Picks,
    },
    /// The same, where every run of the walk has the same `indices`, which are read where they lie.
    GatherColumns {
        place: Place,
        indices: Box<Place>,
        picks: Picks,
    },
    /// With `direct`, the result may be made where it will be stored.
    Map {
        body: Loop,
        operands: [Register; 3],
        direct: Option<Place>,
    },
    /// Repeats a row's value for each of its elements.
    Spread(Register),
    Reduce {
        fold: usize,
        operands: [Register; 2],
    },
    /// Folds rows where they are in their buffers. Each place walks the starts of the rows.
    ReduceInPlace {
        rows: unsafe fn(out: *mut u8, rows: Rows),
        places: Box<[(Place, Width); 2]>,
    },
    /// Folds a block of columns of a matrix, times a vector, where they are in their buffers.
    ReduceColumns {
        fold: usize,
        folder: StrandFolder,
        places: Box<[(Place, Width); 2]>,
    },
    Store(Place, Register),
    Check {
        status: usize,
        bad: Register,
        payload: Register,
    },
    /// Gives a register its room, for a routine to fill.
    Room,
    /// Does the work of several instructions, in machine code.
    Machine(Call),
}

pub struct Instruction {
    pub work: Work,
    pub level: Level,
    /// The size of an element.
    pub width: Width,
    /// The register that it sets.
    pub register: Register,
    /// Where in the scratch memory its result may go, in chunks.
    pub room: usize,
}

/// A kernel, ready to interpret.
pub struct Code {
    pub tiling: Tiling,
    pub row_count: usize,
    pub row_len: usize,
    /// The rows and the columns in a full tile.
    pub tile: (usize, usize),
    /// The columns that a thread takes of a row are a multiple of this many.
    pub grain: usize,
    /// Run once for each thread.
    pub scalars: Vec<Instruction>,
    /// Run for each tile of rows: before its columns, for each tile of them, and after them.
    pub before: Vec<Instruction>,
    pub body: Vec<Instruction>,
    pub after: Vec<Instruction>,
    /// The loads whose next columns are asked for in advance.
    pub ahead: Vec<(Place, Width)>,
    /// Each reduction, with its register.
    pub folds: Vec<(Register, Fold)>,
    /// The registers. The last is the operand that a loop does not use.
    pub registers: usize,
    /// The scratch memory, in chunks.
    pub scratch: usize,
    /// Where in it the tiles start that a routine's operands are written out to, if they turn out to be splats.
    pub spare: usize,
    /// The time of each element, in vector additions.
    pub work: usize,
}

impl Code {
    /// How many operands read each register.
    pub fn count_uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.registers];
        for instruction in self.before.iter().chain(&self.body).chain(&self.after) {
            instruction.work.operands().into_iter().for_each(|register| uses[register] += 1);
        }
        uses
    }

    /// The chunks in a register of elements.
    pub fn element_room(&self) -> usize {
        let columns = if self.tiling == Tiling::Columns { 1 } else { self.tile.1 };
        (self.tile.0 * columns).div_ceil(LANES)
    }
}

impl Work {
    /// The registers that it needs.
    pub fn operands(&self) -> SmallVec<[Register; 4]> {
        match *self {
            Self::Scalar(_) | Self::Literal(_) | Self::Position(_) | Self::Load(_) => SmallVec::new(),
            Self::GatherColumns { .. } | Self::ReduceInPlace { .. } | Self::ReduceColumns { .. } => SmallVec::new(),
            Self::Room => SmallVec::new(),
            Self::Gather { index: value, .. } | Self::Spread(value) | Self::Store(_, value) => {
                SmallVec::from_slice(&[value])
            }
            Self::Map { operands, .. } | Self::Random { stream: operands, .. } => SmallVec::from_slice(&operands),
            Self::Reduce { operands: [a, b], .. } | Self::Check { bad: a, payload: b, .. } => {
                SmallVec::from_slice(&[a, b])
            }
            Self::Machine(ref call) => call.operands.iter().filter_map(|operand| operand.origin.register()).collect(),
        }
    }
}

/// Where the elements of a routine's operand are.
#[derive(Clone)]
pub enum Origin {
    /// In a buffer, consecutive or all the same along a line.
    Buffer(Box<Place>),
    /// In a register with a value for each element of the tile.
    Tile(Register),
    /// In a register with a value for each row of the tile.
    Rows(Register),
    /// In a register that is always a splat.
    Uniform(Register),
}

impl Origin {
    fn register(&self) -> Option<Register> {
        match *self {
            Self::Buffer(_) => None,
            Self::Tile(register) | Self::Rows(register) | Self::Uniform(register) => Some(register),
        }
    }
}

pub struct Operand {
    pub origin: Origin,
    pub width: Width,
    /// The elements from the start of one line to that of the next, within a plane.
    pub line_stride: isize,
}

/// A routine, and what it is called on. It is called once for each line of a tile, so that nothing is copied.
pub struct Call {
    pub routine: Arc<Routine>,
    pub operands: Vec<Operand>,
    /// The elements over which every operand is evenly spaced.
    pub line: usize,
    /// The elements over which the lines of every operand are evenly spaced.
    pub plane: usize,
}

impl Call {
    /// The number of its operands, up to the last that is in a register of elements.
    pub fn tile_operands(&self) -> usize {
        self.operands.iter().rposition(|operand| matches!(operand.origin, Origin::Tile(_))).map_or(0, |last| last + 1)
    }
}
