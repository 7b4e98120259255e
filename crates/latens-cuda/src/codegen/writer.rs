//! Collects a kernel's text and its argument words.

use latens_ir::{DType, Kind, Storage};

use super::{Generated, Word};

const READBACK: &str = include_str!("../kernels/readback.cu");

/// The threads in a block, unless it keeps a long row.
pub const THREADS: usize = 256;

/// What a launch needs.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: usize,
    pub threads: usize,
    /// The most threads that the source allows.
    pub max_threads: usize,
    /// The blocks in a cluster.
    pub cluster: usize,
    pub workspace: usize,
}

impl Grid {
    /// So many ordinary blocks.
    pub fn of(blocks: usize) -> Grid {
        Grid { blocks, threads: THREADS, max_threads: THREADS, cluster: 1, workspace: 0 }
    }
}

/// A kernel for one warp, whose argument is that of `read_back`, and which does nothing else.
pub fn readback_kernel() -> String {
    Writer::new(0).finish(Grid { threads: 32, max_threads: 32, ..Grid::of(1) }).source
}

/// Appends a formatted line to a [`Writer`].
macro_rules! emit {
    ($writer:expr, $($text:tt)+) => {{
        let text = format!($($text)+);
        $writer.push(&text)
    }};
}
pub(crate) use emit;

/// The C++ type that holds a dtype.
pub fn type_of(dtype: DType) -> &'static str {
    match dtype.storage() {
        Storage::U8 => "u8",
        Storage::I8 => "i8",
        Storage::U16 => "u16",
        Storage::I16 => "i16",
        Storage::U32 => "u32",
        Storage::I32 => "i32",
        Storage::U64 => "u64",
        Storage::I64 => "i64",
        Storage::F32 => "f32",
        Storage::F64 => "f64",
    }
}

/// An expression for `value` after one [`DType::cast_step`]. A narrow float has functions that are named after it.
pub fn cast(value: &str, from: DType, to: DType) -> String {
    let is_narrow_float = |dtype: DType| dtype.is_float() && dtype.widened() != dtype;
    match to.kind() {
        _ if is_narrow_float(from) => format!("from_{from}({value})"),
        _ if is_narrow_float(to) => format!("to_{to}(round_to_odd({value}))"),
        Kind::Bool => format!("{value} != 0"),
        Kind::Integer | Kind::Float => format!("convert<{}>({value})", type_of(to)),
    }
}

/// A kernel being written. It has the types `Count` and `Offset`, of 32 bits where that is enough.
pub struct Writer {
    wide: bool,
    /// The files that stand before the kernel.
    includes: Vec<&'static str>,
    text: String,
    depth: usize,
    words: Vec<Word>,
    starts_early: bool,
    /// Whether kernels that share their code find their words by a variable.
    pub indexes_words: bool,
    part: Option<Part>,
}

/// Where one kernel of a bundle starts, in what the launch has. Its words start at `own`, which the bundle declares.
#[derive(Clone, Copy)]
struct Part {
    offset: usize,
    workspace: usize,
}

impl Writer {
    /// A writer for a kernel whose counts and offsets stay within `reach` of zero.
    pub fn new(reach: usize) -> Writer {
        // The margin covers threads past the end of the work.
        Writer::of_width(reach >= (1 << 31) - (1 << 20))
    }

    fn of_width(wide: bool) -> Writer {
        Writer {
            wide,
            includes: Vec::new(),
            text: String::new(),
            depth: 1,
            words: Vec::new(),
            starts_early: false,
            indexes_words: false,
            part: None,
        }
    }

    /// A writer for a kernel of this one's bundle, given where its offsets and its workspace start.
    pub fn part(&self, offset: usize, workspace: usize) -> Writer {
        Writer { part: Some(Part { offset, workspace }), ..Writer::of_width(self.wide) }
    }

    /// Takes the words of a `part`. Returns its text, and where those start.
    pub fn absorb(&mut self, part: Writer) -> (String, usize) {
        let start = self.words.len();
        self.words.extend(part.words);
        self.starts_early |= part.starts_early;
        part.includes.into_iter().for_each(|file| self.include(file));
        (part.text, start)
    }

    /// Puts a file before the kernel, unless it is there.
    pub fn include(&mut self, file: &'static str) {
        self.includes.extend((!self.includes.contains(&file)).then_some(file));
    }

    /// Declares `name` as the number of the block, in the order that this launch takes them.
    pub fn number_block(&mut self, name: &str) {
        let backwards = self.word(Word::Backwards);
        emit!(self, "const u32 {name} = {backwards} ? gridDim.x - 1 - blockIdx.x : blockIdx.x;");
    }

    pub fn push(&mut self, line: &str) {
        self.depth -= usize::from(line.starts_with('}'));
        self.text.extend(std::iter::repeat_n("  ", self.depth).chain([line, "\n"]));
        self.depth += usize::from(line.ends_with('{'));
    }

    /// Waits for the kernel before this one. Nothing up to here may touch memory.
    pub fn await_earlier_kernel(&mut self) {
        self.starts_early = true;
        self.push("await_earlier_kernel(); start_next();");
    }

    /// An expression for a word of the argument.
    pub fn word(&mut self, mut word: Word) -> String {
        match (&mut word, self.part) {
            (Word::Offset(access) | Word::Address { access, .. }, Some(part)) => *access += part.offset,
            (Word::Workspace(start), Some(part)) => *start += part.workspace,
            _ => {}
        }
        // Equal constants stay apart, or the source would change with the sizes.
        let known = self.words.iter().position(|&known| known == word && !matches!(word, Word::Constant(_)));
        self.words.extend(known.is_none().then_some(word));
        let start = if self.part.is_some() { "own + " } else { "" };
        format!("p.word[{start}{}]", known.unwrap_or(self.words.len() - 1))
    }

    /// An expression for a size that is an argument.
    pub fn count(&mut self, value: usize) -> String {
        format!("(Count){}", self.word(Word::Constant(value as u64)))
    }

    /// An expression for a stride. Only 0 and 1 are written into the source.
    pub fn stride(&mut self, value: isize) -> String {
        match value {
            0 | 1 => value.to_string(),
            _ => format!("(Offset){}", self.word(Word::Constant(value as u64))),
        }
    }

    /// Statements that split the count `flat` into coordinates `x0`, `x1`, … over `dims`.
    pub fn coordinates(&mut self, dims: &[usize]) -> String {
        let mut text = String::new();
        for (axis, &len) in dims.iter().enumerate().skip(1).rev() {
            let shift = len.next_power_of_two().trailing_zeros();
            let multiplier = (((1_u128 << shift) - len as u128) << 32) / len as u128 + 1;
            let (len, magic) = (self.count(len), self.word(Word::Constant(u64::from(shift) << 32 | multiplier as u64)));
            text += &format!(
                "const Count q{axis} = divide(flat, {len}, {magic}), x{axis} = flat - q{axis} * {len}; flat = q{axis}; "
            );
        }
        text + "const Count x0 = flat;"
    }

    pub fn finish(mut self, Grid { blocks, threads, max_threads, cluster, workspace }: Grid) -> Generated {
        let (count, offset) = if self.wide { ("u64", "i64") } else { ("u32", "i32") };
        if blocks == 1 {
            let [from, to, bytes, flag] = [0, 1, 2, 3].map(|part| self.word(Word::Readback(part)));
            self.include(READBACK);
            self.text = format!(
                "  [&] {{\n{}  }}();\n  if ({flag} == 0) return;\n  __syncwarp();\n  __syncthreads();\n  \
                 if (threadIdx.x < 32) read_back({from}, {to}, {bytes}, {flag});\n",
                self.text
            );
        }
        let bounds = match cluster {
            1 => format!("__launch_bounds__({max_threads})"),
            // With two blocks on a multiprocessor, one works while the other waits for its cluster.
            _ => format!("__cluster_dims__({cluster}, 1, 1) __launch_bounds__({max_threads}, {})", 1024 / max_threads),
        };
        // Without this, an argument that is indexed by a variable may be copied for each thread.
        let in_place = if self.indexes_words { "__grid_constant__ " } else { "" };
        let source = format!(
            "typedef {count} Count;\ntypedef {offset} Offset;\nstruct Arguments {{ u64 word[{}]; }};\n{}\n\
             extern \"C\" __global__ void {bounds} kernel(const {in_place}Arguments p) {{\n{}}}\n",
            self.words.len(),
            self.includes.concat(),
            self.text,
        );
        Generated { source, words: self.words, blocks, threads, workspace, starts_early: self.starts_early, cluster }
    }
}
