//! The tiles of the kernels that use tensor cores: the largest that fit in registers and in shared memory. They depend
//! on the sizes of the heads, and on no length.

use latens_ir::attention::Sizes;

/// A warp has this many rows of a tile. These four are the kernels' own.
pub const WARP_ROWS: usize = 16;
const PANEL: usize = 64;
const TILE_ALIGNMENT: usize = 1024;
/// The floats that the backward pass keeps for each query.
pub const TERMS: usize = 4;
/// The threads that only copy, where warps are specialised.
const PRODUCERS: usize = 128;
/// The room for that pipeline's barriers.
const BARRIER_BYTES: usize = 256;
/// A multiprocessor's registers, and the fewest that a thread needs beside its fragments.
const REGISTERS: usize = 1 << 16;
const OTHER_REGISTERS: usize = 48;
/// A stage of decoding has about this many bytes. That keeps a few blocks on each multiprocessor.
const DECODING_STAGE_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    Mma,
    Wgmma,
}

/// What a kernel makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Forward,
    Decode,
    QueryGrads,
    KeyGrads { does_keys: bool, does_values: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub job: Job,
    pub instruction: Instruction,
    pub key_size: usize,
    pub value_size: usize,
    /// Those that compute.
    pub warps: usize,
    /// The keys or the queries of one stage.
    pub columns: usize,
    /// How many stages, and how many units' resident tiles, are in shared memory at a time.
    pub stages: usize,
    pub residents: usize,
}

/// The size of a head on the chip.
pub fn padded(size: usize) -> usize {
    size.next_multiple_of(32)
}

/// The bytes of a row in shared memory.
fn row_bytes(size: usize) -> usize {
    2 * size.next_multiple_of(PANEL)
}

impl Tiling {
    pub fn new(job: Job, instruction: Instruction, sizes: &Sizes, has_full_mask: bool) -> Tiling {
        let [key_size, value_size] = [sizes.key_size, sizes.value_size].map(padded);
        let pair_bytes = row_bytes(key_size) + row_bytes(value_size);
        let decoding_warps = (DECODING_STAGE_BYTES / WARP_ROWS / pair_bytes.next_power_of_two()).max(2);
        // Each is the warps and the columns, from the fastest.
        let (shapes, max_stages): (&[_], _) = match (job, instruction) {
            (Job::Decode, _) => (&[(decoding_warps, decoding_warps * WARP_ROWS)], 3),
            // Other blocks hide these copies, so they are left the room.
            (_, Instruction::Mma) => (&[(4, 64), (4, 32), (4, 16)], 2),
            // More warpgroups hide each other's exponentials, but leave no registers for a mask.
            (Job::Forward, Instruction::Wgmma) if !has_full_mask => (&[(16, 64), (8, 128), (8, 64)], 4),
            (Job::QueryGrads, Instruction::Wgmma) if !has_full_mask => (&[(12, 64), (8, 64), (8, 32)], 4),
            (_, Instruction::Wgmma) => (&[(8, 128), (8, 64), (8, 32)], 4),
        };
        let least = |&(warps, columns)| Tiling {
            job,
            instruction,
            key_size,
            value_size,
            warps,
            columns,
            stages: 2,
            residents: 1,
        };
        let mut tiling = shapes.iter().map(least).find(Tiling::fits).expect("the last shape fits any head");
        if instruction == Instruction::Wgmma && (Tiling { residents: 2, stages: 3, ..tiling }).fits() {
            tiling.residents = 2;
        }
        while tiling.stages < max_stages && (Tiling { stages: tiling.stages + 1, ..tiling }).fits() {
            tiling.stages += 1;
        }
        tiling
    }

    /// The queries or the keys of a unit of work.
    pub fn rows(&self) -> usize {
        if self.job == Job::Decode { WARP_ROWS } else { self.warps * WARP_ROWS }
    }

    /// The threads that copy.
    pub fn loaders(&self) -> usize {
        if self.instruction == Instruction::Wgmma { PRODUCERS } else { self.threads() }
    }

    pub fn threads(&self) -> usize {
        32 * self.warps + if self.instruction == Instruction::Wgmma { PRODUCERS } else { 0 }
    }

    pub fn shared_bytes(&self) -> usize {
        let pair_bytes = row_bytes(self.key_size) + row_bytes(self.value_size);
        let (resident_row, terms) = match self.job {
            Job::Forward | Job::Decode => (row_bytes(self.key_size), 0),
            Job::QueryGrads => (pair_bytes, 0),
            Job::KeyGrads { .. } => (pair_bytes, (4 * TERMS * self.columns).next_multiple_of(TILE_ALIGNMENT)),
        };
        let barriers = if self.instruction == Instruction::Wgmma { BARRIER_BYTES } else { 0 };
        let tiles = self.residents * self.rows() * resident_row + self.stages * (self.columns * pair_bytes + terms);
        TILE_ALIGNMENT + tiles + barriers
    }

    /// The registers of a thread that hold fragments. It has half an `F32` for each column, or a quarter once rounded.
    fn fragment_registers(&self) -> usize {
        match self.job {
            Job::Forward | Job::Decode => self.value_size / 2 + self.columns / 2 + self.columns / 4,
            Job::QueryGrads => self.key_size / 2 + self.columns,
            Job::KeyGrads { does_keys, does_values } => {
                (usize::from(does_keys) * self.key_size + usize::from(does_values) * self.value_size) / 2 + self.columns
            }
        }
    }

    /// The blocks that the compiler must leave registers for on a multiprocessor. They hide each other's waits.
    pub fn min_blocks(&self, has_full_mask: bool) -> usize {
        if self.instruction == Instruction::Wgmma || self.job == Job::Decode || has_full_mask {
            return 1;
        }
        (REGISTERS / self.threads() / (self.fragment_registers() + OTHER_REGISTERS)).max(1)
    }

    fn fits(&self) -> bool {
        // The other registers hold addresses and statistics, and for `mma.sync` its operands. Every GPU that has that
        // lets a block have 99 KiB.
        let (registers, shared_bytes) = match (self.instruction, self.warps) {
            (Instruction::Mma, _) => (176, 99 << 10),
            (Instruction::Wgmma, 16) => (80, 227 << 10),
            (Instruction::Wgmma, 12) => (128, 227 << 10),
            (Instruction::Wgmma, _) => (192, 227 << 10),
        };
        self.fragment_registers() <= registers && self.shared_bytes() <= shared_bytes
    }
}
