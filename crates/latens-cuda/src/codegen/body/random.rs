//! The code that makes a thread's random words.

use latens_ir::kernel::{Action, Instruction, Register, VECTOR};
use latens_ir::random::Word as RandomWord;

use super::{Body, Motion, Share};
use crate::codegen::Word;
use crate::codegen::writer::{emit, type_of};

const RANDOM: &str = include_str!("../../kernels/random.cu");

impl Body<'_> {
    /// A word that is the same along the row.
    pub(super) fn random_row(&mut self, at: Register, access: usize) {
        let dtype = self.kernel.instructions[at].dtype;
        let position = format!("({} + base{access})", self.out.word(Word::Offset(access)));
        let block = philox(self.random_stream(at), &format!("{position} / {}", 16 / dtype.size()));
        let word = self.random_word(at, &block, &position);
        emit!(self.out, "const {} r{at} = {word};", type_of(dtype));
    }

    /// Random words touch no memory, so they need no bounds. Neighbours share their blocks, as do the
    /// kinds of word of one draw, which lets the compiler see which values are equal.
    pub(super) fn random_share(&mut self, at: Register, access: usize) {
        let (Share { groups, width, .. }, start) = (self.share, self.out.word(Word::Offset(access)));
        let (stream, size) = (self.random_stream(at), self.kernel.instructions[at].dtype.size());
        let is_packed = width == VECTOR && matches!(self.motions[access], Motion::Packed);
        let (per_block, apart) = (16 / size, if is_packed { 16 / size } else { 1 });
        let known = self.blocks.iter().position(|known| *known == (access, stream, size));
        let number = known.unwrap_or(self.blocks.len());
        let position = match is_packed {
            true => format!("({start} + at{access}(first + step(e / {width} * {width})))"),
            false => format!("({start} + at{access}(first + step(e)))"),
        };
        // A bool says only which of a pair its element is, and needs no block.
        if known.is_none() && size > 1 {
            self.blocks.push((access, stream, size));
            let further = if is_packed { format!("e % {width} / {per_block}") } else { "0".into() };
            let block = philox(stream, &format!("{position} / {per_block} + {further}"));
            emit!(self.out, "uint4 blocks{number}[{}];", groups * width / apart);
            emit!(
                self.out,
                "UNROLLED(b, {}) {{ const int e = b * {apart}; blocks{number}[b] = {block}; }}",
                groups * width / apart
            );
        }
        let word =
            self.random_word(at, &format!("blocks{number}[e / {apart}]"), if is_packed { "e" } else { &position });
        emit!(self.out, "{} r{at}[{}];", type_of(self.kernel.instructions[at].dtype), self.size());
        emit!(self.out, "UNROLLED(e, {}) r{at}[e] = {word};", self.size());
    }

    /// The registers with the key, the draw and the first block of a random word.
    fn random_stream(&mut self, at: Register) -> [Register; 3] {
        self.out.include(RANDOM);
        let Action::Random { stream, .. } = self.kernel.instructions[at].action else { unreachable!("it is random") };
        stream
    }

    /// The word in `block` for the element at `position`, or at any that is a whole number of blocks away.
    fn random_word(&self, at: Register, block: &str, position: &str) -> String {
        let Instruction { action: Action::Random { word, .. }, dtype, .. } = self.kernel.instructions[at] else {
            unreachable!("it is random")
        };
        let number = match word {
            RandomWord::Own => position.to_owned(),
            RandomWord::First => format!("({position} & ~1)"),
            RandomWord::Second => format!("({position} | 1)"),
            RandomWord::IsSecond => return format!("{position} & 1"),
        };
        format!("word_of<{}>({block}, {number} % {})", type_of(dtype), 16 / dtype.size())
    }
}

fn philox([key, draw, first]: [Register; 3], block: &str) -> String {
    format!("philox(r{key}, r{draw}, r{first} + {block})")
}
