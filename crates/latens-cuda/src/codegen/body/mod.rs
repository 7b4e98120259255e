//! The code that every template shares: one thread's loads, arithmetic and stores.
//!
//! A thread takes a [`Share`] of one row. The template declares `row`; `first`, the share's first
//! column; `left`, the number of columns from there to the row's end, or 0 for a thread with no
//! work; and `leads`, true in one thread of each row.

mod random;

use latens_ir::kernel::{Access, Action, Instruction, Kernel, Level, Register};
use latens_ir::{DType, Layout, MapOp};

use super::Word;
use super::writer::{Writer, cast, emit, type_of};

/// The columns of one thread: `groups` runs of `width` neighbours, `apart` from each other.
#[derive(Clone, Copy)]
pub struct Share {
    pub groups: usize,
    pub width: usize,
    pub apart: usize,
}

/// How an access moves within a group of neighbours.
enum Motion {
    /// One wide load or store takes the group.
    Packed,
    /// By this stride.
    Strided(String),
    /// The group may cross the end of an axis, so each position is worked out alone.
    Irregular,
}

pub struct Body<'a> {
    pub kernel: &'a Kernel,
    pub out: Writer,
    share: Share,
    motions: Vec<Motion>,
    late: Vec<bool>,
    row_len: String,
    /// Whether each group is tested alone, being all inside its row or all outside. That spares the
    /// last warp of a short row a second path, and costs a long one some index arithmetic.
    pub is_even: bool,
    /// Whether aligned groups are loaded and stored in one piece.
    pub may_pack: bool,
    /// The most warps in a block, if all lanes of each run a share, with their groups side by side.
    pub whole_warps: Option<usize>,
    /// The blocks of random words that have been made: their access, stream and size of word.
    blocks: Vec<(usize, [Register; 3], usize)>,
}

impl<'a> Body<'a> {
    /// `out` must be wide enough for the kernel's [`reach`], and have declared `block`.
    pub fn new(kernel: &'a Kernel, share: Share, mut out: Writer) -> Body<'a> {
        let row_len = out.count(kernel.row_len());
        Body {
            kernel,
            out,
            share,
            motions: Vec::new(),
            late: kernel.after_reduction(),
            row_len,
            is_even: false,
            may_pack: true,
            whole_warps: None,
            blocks: Vec::new(),
        }
    }

    /// Declares `first`, `left` and `full` for the share that starts at column `first`.
    pub fn place(&mut self, first: &str, active: &str) {
        let (row_len, end) = (&self.row_len, self.step(self.size() - 1));
        emit!(self.out, "const Count first = {first};");
        emit!(self.out, "const Count left = {active} && first < {row_len} ? {row_len} - first : 0;");
        emit!(self.out, "const bool full = left > {end};");
    }

    /// Declares the index maps of `row`, and makes the values that are the same along it. With `prefetches`, the
    /// share must have been placed, and its part of each matrix is fetched while the kernel before still runs.
    pub fn begin_row(&mut self, prefetches: bool) {
        let (kernel, Share { width, apart, .. }) = (self.kernel, self.share);
        emit!(self.out, "auto step = [](int e) {{ return (Count)(e / {width} * {apart} + e % {width}); }};");
        let (rows, columns) = (self.out.coordinates(&kernel.rows), self.out.coordinates(&kernel.columns));
        for (at, access) in kernel.accesses.iter().enumerate() {
            let (base, _) = self.index_map(&kernel.rows, &access.rows, &rows);
            emit!(self.out, "const Offset base{at} = [&](Count flat) {{ {base} }}(row);");
            let (along, stride) = self.index_map(&kernel.columns, &access.columns, &columns);
            emit!(self.out, "auto at{at} = [&](Count flat) {{ return base{at} + [&] {{ {along} }}(); }};");
            self.motions.push(match kernel.columns.last() {
                Some(inner) if inner % width != 0 && !is_linear(&kernel.columns, &access.columns) => Motion::Irregular,
                _ if self.may_pack && width > 1 && can_pack(kernel, access, width) => Motion::Packed,
                _ => Motion::Strided(stride),
            });
        }
        for (at, instruction) in kernel.instructions.iter().enumerate() {
            if let Action::Load { buffer, access }
            | Action::Gather { buffer, access, .. }
            | Action::Store { buffer, access, .. } = instruction.action
            {
                let (name, size) = (type_of(instruction.dtype), instruction.dtype.size());
                let address = self.out.word(Word::Address { buffer, access, size });
                emit!(self.out, "{name}* const p{at} = ({name}*){address};");
            }
            if let Action::Load { access, .. } = instruction.action
                && prefetches
                && matches!(self.motions[access], Motion::Packed)
                && kernel.accesses[access].rows.iter().any(|&stride| stride != 0)
            {
                let (groups, place) = (self.share.groups, format!("p{at} + at{access}(first + g * {apart})"));
                emit!(self.out, "UNROLLED(g, {groups}) if (g * {apart} < left) prefetch({place});");
            }
        }
        self.out.await_earlier_kernel();
        for at in 0..kernel.instructions.len() {
            if self.is_row_value(at) && !self.late[at] {
                self.row_instruction(at);
            }
        }
    }

    /// The body of a function from `flat` to an offset, and the stride of the innermost axis.
    fn index_map(&mut self, dims: &[usize], strides: &[isize], coordinates: &str) -> (String, String) {
        let inner = self.out.stride(strides.last().copied().unwrap_or(0));
        if is_linear(dims, strides) {
            return (format!("return (Offset)flat * {inner};"), inner);
        }
        let mut sum = format!("(Offset)x{} * {inner}", dims.len() - 1);
        for (axis, &stride) in strides[..dims.len() - 1].iter().enumerate() {
            sum += &format!(" + (Offset)x{axis} * {}", self.out.stride(stride));
        }
        (format!("{coordinates} return {sum};"), inner)
    }

    /// Runs the share. Each reduction is folded over the share into `r` and its number, and
    /// `reduce` then finishes it. With `keep_rows`, what follows from reductions is computed too.
    pub fn run_share(&mut self, keep_rows: bool, mut reduce: impl FnMut(&mut Writer, Register)) {
        let (kernel, size) = (self.kernel, self.size());
        self.load_share();
        let mut pending = Vec::new();
        for (at, Instruction { action, dtype, level }) in kernel.instructions.iter().enumerate() {
            match action {
                Action::Reduce(op, operands) => {
                    self.element_loop(&mut pending);
                    let operands: Vec<_> = operands.iter().map(|&operand| self.value(operand, "e")).collect();
                    let next = match &operands[..] {
                        [a, b] => format!("op_mul_add({a}, {b}, r{at})"),
                        _ => format!("op_{}(r{at}, {})", op.combiner().name(), operands[0]),
                    };
                    emit!(self.out, "{} r{at} = Fold{at}::identity();", type_of(*dtype));
                    let start = if self.is_even { format!("e / {0} * {0}", self.share.width) } else { "e".into() };
                    emit!(self.out, "UNROLLED(e, {size}) if (step({start}) < left) r{at} = {next};");
                    reduce(&mut self.out, at);
                }
                Action::Load { .. } | Action::Position { .. } | Action::Store { .. } => {}
                &Action::Random { access, .. } if *level == Level::Element => self.random_share(at, access),
                _ if *level == Level::Element => pending.push(at),
                _ if keep_rows && self.late[at] && self.is_row_value(at) => self.row_instruction(at),
                _ => {}
            }
        }
        self.element_loop(&mut pending);
        self.store_share();
    }

    /// Makes the row's remaining values, unless `run_share` has, and stores the row's results.
    pub fn end_row(&mut self, computed: bool) {
        for (at, instruction) in self.kernel.instructions.iter().enumerate() {
            let is_effect = matches!(instruction.action, Action::Store { .. } | Action::Check { .. });
            if (is_effect && instruction.level == Level::Row) || (!computed && self.late[at] && self.is_row_value(at)) {
                self.row_instruction(at);
            }
        }
    }

    fn is_row_value(&self, at: Register) -> bool {
        let Instruction { action, level, .. } = &self.kernel.instructions[at];
        *level == Level::Row && !matches!(action, Action::Reduce(..) | Action::Store { .. } | Action::Check { .. })
    }

    fn row_instruction(&mut self, at: Register) {
        let Instruction { ref action, dtype, .. } = self.kernel.instructions[at];
        match *action {
            Action::Store { access, value, .. } => emit!(self.out, "if (leads) p{at}[base{access}] = r{value};"),
            Action::Check { .. } => emit!(self.out, "if (leads) {}", self.expression(at, "")),
            Action::Load { access, .. } | Action::Position { access } => {
                let fetch = self.fetcher(at);
                emit!(self.out, "const {} r{at} = {};", type_of(dtype), fetch(&format!("base{access}")));
            }
            Action::Random { access, .. } => self.random_row(at, access),
            Action::Gather { access, .. } => {
                emit!(self.out, "const {} r{at} = {};", type_of(dtype), self.expression(at, &format!("base{access}")));
            }
            _ => emit!(self.out, "const {} r{at} = {};", type_of(dtype), self.expression(at, "")),
        }
    }

    /// What a load or a position makes of an offset. A gather keeps the offset for later.
    fn fetcher(&mut self, at: Register) -> Box<dyn Fn(&str) -> String> {
        match self.kernel.instructions[at].action {
            Action::Load { .. } => Box::new(move |offset| format!("p{at}[{offset}]")),
            Action::Position { access } => {
                let start = self.out.word(Word::Offset(access));
                Box::new(move |offset| format!("(i64){start} + ({offset})"))
            }
            _ => Box::new(str::to_owned),
        }
    }

    /// Issues all of the share's loads before any use, so that they are in flight together.
    fn load_share(&mut self) {
        let (Share { groups, width, apart }, size) = (self.share, self.size());
        let (mut whole, mut partial) = (Vec::new(), Vec::new());
        for (at, Instruction { action, dtype, level }) in self.kernel.instructions.iter().enumerate() {
            let (array, name, access) = match *action {
                _ if *level == Level::Row => continue,
                Action::Load { access, .. } | Action::Position { access } => {
                    (format!("r{at}"), type_of(*dtype), access)
                }
                Action::Gather { access, .. } => (format!("from{at}"), "Offset", access),
                _ => continue,
            };
            emit!(self.out, "{name} {array}[{size}];");
            let fetch = self.fetcher(at);
            whole.push(match (&self.motions[access], action) {
                (Motion::Packed, Action::Load { .. }) => {
                    format!("load_pack<{width}>({array} + g * {width}, p{at} + at{access}(column));")
                }
                _ => format!("UNROLLED(v, {width}) {array}[g * {width} + v] = {};", fetch(&self.neighbour(access))),
            });
            partial.push(format!("{array}[e] = {};", fetch(&format!("at{access}(column)"))));
        }
        if self.is_even {
            emit!(self.out, "UNROLLED(g, {groups}) {{");
            emit!(self.out, "const Count column = g * {apart} < left ? first + g * {apart} : 0;");
            whole.iter().for_each(|line| self.out.push(line));
            return self.out.push("}");
        }
        emit!(self.out, "if (full) UNROLLED(g, {groups}) {{");
        emit!(self.out, "const Count column = first + g * {apart};");
        whole.iter().for_each(|line| self.out.push(line));
        emit!(self.out, "}} else UNROLLED(e, {size}) {{");
        emit!(self.out, "const Count column = step(e) < left ? first + step(e) : 0;");
        partial.iter().for_each(|line| self.out.push(line));
        emit!(self.out, "}}");
    }

    fn store_share(&mut self) {
        let (Share { groups, width, apart }, size) = (self.share, self.size());
        let (mut whole, mut partial, mut unaligned, mut widest) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (at, instruction) in self.kernel.instructions.iter().enumerate() {
            let (Action::Store { access, value, .. }, Level::Element) = (&instruction.action, instruction.level) else {
                continue;
            };
            let element = |index: &str| self.value(*value, &format!("g * {width} + {index}"));
            let values = (0..width).map(|v| element(&v.to_string())).collect::<Vec<_>>().join(", ");
            if self.is_unaligned(*access) {
                let name = type_of(instruction.dtype);
                let (to, shared) = (format!("p{at} + at{access}(start)"), format!("({name}*)staged[threadIdx.x / 32]"));
                unaligned.push(format!("store_unaligned<{name}>({to}, {{{{{values}}}}}, count, {shared});"));
                widest = widest.max(instruction.dtype.size());
                continue;
            }
            whole.push(if let Motion::Packed = self.motions[*access] {
                format!("store_pack<{width}>(p{at} + at{access}(column), {{{{{values}}}}});")
            } else {
                format!("UNROLLED(v, {width}) p{at}[{}] = {};", self.neighbour(*access), element("v"))
            });
            partial.push(format!("p{at}[at{access}(first + step(e))] = {};", self.value(*value, "e")));
        }
        if let (Some(warps), 1..) = (self.whole_warps, widest) {
            let len = &self.row_len;
            emit!(self.out, "__shared__ __align__(16) u8 staged[{warps}][{}];", apart * widest);
            emit!(self.out, "UNROLLED(g, {groups}) {{");
            emit!(self.out, "const Count start = first - threadIdx.x % 32 * {width} + g * {apart};");
            emit!(self.out, "const u32 count = active && start < {len} ? {len} - start : 0;");
            unaligned.iter().for_each(|line| self.out.push(line));
            self.out.push("}");
        }
        match self.is_even {
            true => emit!(self.out, "UNROLLED(g, {groups}) if (g * {apart} < left) {{"),
            false => emit!(self.out, "if (full) UNROLLED(g, {groups}) {{"),
        }
        emit!(self.out, "const Count column = first + g * {apart};");
        whole.iter().for_each(|line| self.out.push(line));
        if !self.is_even {
            emit!(self.out, "}} else UNROLLED(e, {size}) if (step(e) < left) {{");
            partial.iter().for_each(|line| self.out.push(line));
        }
        emit!(self.out, "}}");
    }

    /// Whether a warp's stores are consecutive, and only their alignment keeps them from being packed.
    fn is_unaligned(&self, access: usize) -> bool {
        let strides = &self.kernel.accesses[access].columns;
        let is_consecutive = strides.last() == Some(&1) && is_linear(&self.kernel.columns, strides);
        self.whole_warps.is_some() && is_consecutive && !matches!(self.motions[access], Motion::Packed)
    }

    /// The offset of neighbour `v` in the group at `column`.
    fn neighbour(&self, access: usize) -> String {
        match &self.motions[access] {
            Motion::Packed => format!("at{access}(column) + v"),
            Motion::Strided(stride) => format!("at{access}(column) + v * {stride}"),
            Motion::Irregular => format!("at{access}(column + v)"),
        }
    }

    /// One loop over the share for a run of instructions, so that their temporaries stay few.
    fn element_loop(&mut self, pending: &mut Vec<Register>) {
        if pending.is_empty() {
            return;
        }
        let (instructions, size) = (&self.kernel.instructions, self.size());
        let is_check = |at: Register| matches!(instructions[at].action, Action::Check { .. });
        for &at in pending.iter().filter(|&&at| !is_check(at)) {
            emit!(self.out, "{} r{at}[{size}];", type_of(instructions[at].dtype));
        }
        emit!(self.out, "UNROLLED(e, {size}) {{");
        for at in pending.drain(..) {
            match self.expression(at, &format!("from{at}[e]")) {
                check if is_check(at) => emit!(self.out, "if (step(e) < left) {check}"),
                value => emit!(self.out, "r{at}[e] = {value};"),
            }
        }
        emit!(self.out, "}}");
    }

    /// The code of an instruction for element `e`. A gather starts from the offset `from`.
    fn expression(&mut self, at: Register, from: &str) -> String {
        let Instruction { ref action, dtype, .. } = self.kernel.instructions[at];
        let operands: Vec<_> = action.operands().iter().map(|&operand| self.value(operand, "e")).collect();
        match *action {
            Action::Scalar(index) => format!("from_bits<{}>({})", type_of(dtype), self.out.word(Word::Scalar(index))),
            Action::Literal(bits) => format!("from_bits<{}>({bits}ull)", type_of(dtype)),
            Action::Gather { len, stride, .. } => {
                let (len, stride) =
                    (self.out.word(Word::Constant(len as u64)), self.out.word(Word::Constant(stride as u64)));
                format!("p{at}[{from} + safe_index({}, {len}) * (i64){stride}]", operands[0])
            }
            Action::Cast(value) => cast(&operands[0], self.kernel.instructions[value].dtype, dtype),
            Action::Map(MapOp::Not, _) if dtype == DType::Bool => format!("{} ^ 1", operands[0]),
            Action::Map(op, _) if !op.is_exact() && dtype.is_float() => {
                format!("op_{}(unfoldable({}))", op.name(), operands.join("), unfoldable("))
            }
            Action::Map(op, _) => format!("op_{}({})", op.name(), operands.join(", ")),
            Action::Check { status, .. } => {
                let [word, flag] = [0, 1].map(|part| self.out.word(Word::Status { status, part }));
                format!("if ({}) report({word}, {flag}, {});", operands[0], operands[1])
            }
            _ => unreachable!("{action:?} is no expression"),
        }
    }

    fn value(&self, register: Register, index: &str) -> String {
        match self.kernel.instructions[register].level {
            Level::Row => format!("r{register}"),
            Level::Element => format!("r{register}[{index}]"),
        }
    }

    fn size(&self) -> usize {
        self.share.groups * self.share.width
    }

    /// The distance of the share's element number `e` from its first.
    fn step(&self, e: usize) -> usize {
        e / self.share.width * self.share.apart + e % self.share.width
    }
}

/// How far from zero a kernel's counts and offsets get.
pub fn reach(kernel: &Kernel) -> usize {
    let span = |access| kernel.axes(access).map(|(len, stride)| len * stride.unsigned_abs()).sum::<usize>();
    (0..kernel.accesses.len()).map(span).fold(kernel.row_count().max(kernel.row_len()), usize::max)
}

/// Whether every group of `width` neighbours is consecutive in memory, and aligned.
pub fn can_pack(kernel: &Kernel, access: &Access, width: usize) -> bool {
    let (Some((&1, outer)), Some(inner)) = (access.columns.split_last(), kernel.columns.last()) else { return false };
    let is_even = |strides: &[isize]| strides.iter().all(|stride| stride % width as isize == 0);
    let stays_aligned = is_linear(&kernel.columns, &access.columns) || (inner % width == 0 && is_even(outer));
    access.aligned && width.is_power_of_two() && is_even(&access.rows) && stays_aligned
}

/// Whether an offset is a multiple of the flat index.
pub fn is_linear(dims: &[usize], strides: &[isize]) -> bool {
    Layout { shape: dims.into(), strides: strides.into(), offset: 0 }.runs().len() <= 1
}
