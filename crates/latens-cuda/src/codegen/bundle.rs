//! The one CUDA kernel that runs a bundle.

use latens_ir::kernel::{Bundle, Kernel};

use super::body::reach;
use super::writer::{Grid, THREADS, Writer, emit};
use super::{Generated, MAX_TICKETS, map, reduce};

pub fn fused(bundle: &Bundle) -> Generated {
    let mut out = Writer::new(bundle.kernels.iter().map(reach).max().unwrap_or(0));
    let [kernel] = &bundle.kernels[..] else { return side_by_side(bundle, out) };
    out.number_block("block");
    let (out, grid) = if reduces(kernel) { reduce::alone(kernel, out) } else { map::alone(kernel, out) };
    out.finish(grid)
}

fn reduces(kernel: &Kernel) -> bool {
    kernel.reductions().next().is_some()
}

/// The code of some kernels that differ only in their words.
struct Code {
    text: String,
    /// Where the words of each start.
    starts: Vec<usize>,
}

/// The kernels take consecutive ranges of the blocks. Those with the same code share it, so it is compiled once.
fn side_by_side(bundle: &Bundle, mut out: Writer) -> Generated {
    out.number_block("number");
    out.push("u32 block = number, code, words;");
    let tickets = MAX_TICKETS / bundle.kernels.len();
    let mut whole = Grid::of(0);
    let mut codes = Vec::<Code>::new();
    for (at, (kernel, first_offset)) in bundle.placed().enumerate() {
        let part = out.part(first_offset, whole.workspace);
        let (part, grid) = match reduces(kernel) {
            true => reduce::beside_others(kernel, part, at * tickets..(at + 1) * tickets),
            false => map::beside_others(kernel, part),
        };
        assert_eq!(grid.threads, THREADS, "no kernel of a bundle keeps long rows");
        let (text, start) = out.absorb(part);
        let code = codes.iter().position(|code| code.text == text).unwrap_or(codes.len());
        codes.extend((code == codes.len()).then_some(Code { text, starts: Vec::new() }));
        codes[code].starts.push(start);
        let first = out.count(whole.blocks);
        let condition = if at == 0 { String::new() } else { format!("if (number >= {first}) ") };
        emit!(out, "{condition}block = number - {first}, code = {code}, words = {start};");
        whole.blocks += grid.blocks;
        whole.workspace += grid.workspace;
    }
    out.indexes_words = codes.len() < bundle.kernels.len();
    for (number, Code { text, starts }) in codes.iter().enumerate() {
        emit!(out, "if (code == {number}) {{");
        // At a constant place, a word is an operand and needs no load.
        let start = if let [only] = starts[..] { only.to_string() } else { "words".into() };
        emit!(out, "const u32 own = {start};");
        text.lines().for_each(|line| out.push(line.trim_start()));
        out.push("return;");
        out.push("}");
    }
    out.finish(whole)
}
