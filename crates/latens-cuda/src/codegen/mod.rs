//! Generates CUDA source. Sizes, strides, scalars and addresses are arguments, so one kernel serves
//! a whole class of shapes.

mod body;
mod bundle;
mod map;
mod reduce;
pub mod sequences;
#[cfg(test)]
mod tests;
mod writer;

pub use bundle::fused;
pub use reduce::max_kept_row;
pub use writer::{readback_kernel, type_of};

/// The number of counters behind [`Word::Tickets`].
pub const MAX_TICKETS: usize = 8192;

/// Where one word of a kernel's argument comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    Constant(u64),
    Scalar(usize),
    /// The offset of an access.
    Offset(usize),
    /// A buffer's address, moved on by the offset of an access in elements of `size` bytes.
    Address {
        buffer: usize,
        access: usize,
        size: usize,
    },
    /// One of the two addresses of a check's record.
    Status {
        status: usize,
        part: usize,
    },
    /// The address of this byte of the workspace.
    Workspace(usize),
    Tickets,
    /// One of the arguments of `read_back`, which a kernel of one block can call as it ends.
    Readback(usize),
    /// Whether to take the blocks from the last. Launches alternate, so that each starts on the data
    /// that the one before has left in the cache.
    Backwards,
}

/// A kernel's source, and how to launch it.
pub struct Generated {
    pub source: String,
    pub words: Vec<Word>,
    pub blocks: usize,
    pub threads: usize,
    pub workspace: usize,
    /// Whether it waits for the kernel before it by itself, so that it may be started early.
    pub starts_early: bool,
    /// The blocks in each of its clusters, as its source declares. 1 if it has none.
    pub cluster: usize,
}
