//! Random kernels, run as machine code of each width, through the interpreter, and one element at a time.

use fastrand::Rng;
use latens_ir::DType::{BF16, Bool, F16, F32, F64, I32, I64, U8, U32, U64};
use latens_ir::backend::{Arguments, Program};
use latens_ir::footprint::Footprint;
use latens_ir::kernel::{Access, Action, Bundle, Instruction, Kernel, Level, Register};
use latens_ir::memory::DeviceSlice;
use latens_ir::task::Task;
use latens_ir::{DType, MapOp, Number, ReduceOp};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::code::Work;
use crate::compile::{Options, compile};
use crate::fused::Fused;
use crate::machine::Vectors;
use crate::scalar_ops;

const DTYPES: [DType; 10] = [F32, F64, I32, U32, I64, U64, Bool, U8, F16, BF16];

/// Elements in an allocation of exactly their size, so that Valgrind sees a stray access.
#[derive(Clone)]
struct Buffer {
    dtype: DType,
    bytes: Box<[u8]>,
}

impl Buffer {
    fn bits(&self, at: usize) -> u64 {
        latens_ir::number::bits_of(&self.bytes[at * self.dtype.size()..][..self.dtype.size()])
    }

    /// The bits of each element, with one pattern for every NaN.
    fn canonical(&self) -> Vec<u64> {
        let is_nan = |bits| self.dtype.is_float() && Number::decode(bits, self.dtype).to_f64().is_nan();
        let elements = (0..self.bytes.len() / self.dtype.size()).map(|at| self.bits(at));
        elements.map(|bits| if is_nan(bits) { u64::MAX } else { bits }).collect()
    }
}

fn random_bits(rng: &mut Rng, dtype: DType) -> u64 {
    const EDGES: [f64; 10] = [0.0, 0.5, 1.0, 1.5, 2.5, 1.003_906_25, 2_147_483_648.0, 1e-40, f64::INFINITY, f64::NAN];
    let size = if rng.u8(..8) == 0 {
        EDGES[rng.usize(..EDGES.len())]
    } else {
        rng.f64() * [1.0, 4.0, 4.0, 120.0, 800.0][rng.usize(..5)]
    };
    let value = if rng.bool() { size } else { -size };
    let bits = match dtype {
        Bool => rng.u64(..2),
        _ if rng.u8(..8) == 0 => rng.u64(..),
        F64 => value.to_bits(),
        F32 => (value as f32).to_bits().into(),
        F16 => half::f16::from_f64(value).to_bits().into(),
        BF16 => half::bf16::from_f64(value).to_bits().into(),
        _ => (value * 10.0) as i64 as u64,
    };
    bits & (u64::MAX >> (64 - 8 * dtype.size()))
}

/// A kernel with its arguments.
struct Case {
    rng: Rng,
    /// The dtypes that it keeps to.
    dtypes: Vec<DType>,
    kernel: Kernel,
    buffers: Vec<Buffer>,
    offsets: Vec<usize>,
    /// The registers that have values.
    values: Vec<Register>,
}

impl Case {
    fn new(seed: u64) -> Case {
        let mut rng = Rng::with_seed(seed);
        let reduces = rng.bool();
        let mut axes = Vec::from_iter((0..rng.usize(1..=4)).map(|_| rng.usize(2..6)));
        for most in [80, if axes.len() < 3 { 1500 } else { 40 }] {
            let axis = if rng.bool() { axes.len() - 1 } else { rng.usize(..axes.len()) };
            axes[axis] = rng.usize(16..most);
        }
        if rng.u8(..8) == 0 {
            // Whole blocks, for the accesses that transpose.
            axes = vec![32, rng.usize(1..3), 128];
        }
        let mut steps = 70;
        if !reduces && rng.u8(..6) == 0 {
            // Blocks with margins.
            axes = vec![rng.usize(16..36), rng.usize(2049..2200)];
            steps = 8;
        }
        let mut row_axes = if reduces { rng.usize(..axes.len()) } else { 0 };
        if reduces && rng.u8(..3) == 0 {
            // Many short rows, which are unrolled.
            axes = vec![rng.usize(2..9), rng.usize(128..200), rng.usize(2..4), rng.usize(1..4)];
            steps = 8;
            row_axes = 2;
        }
        if reduces && rng.u8(..6) == 0 {
            // Rows with no more elements than there are strands.
            axes = vec![rng.usize(1..300), rng.usize(2..=32)];
            steps = 8;
            row_axes = 1;
        }
        if reduces && rng.u8(..32) == 0 {
            // Rows that are folded in several pieces, and may be kept all the same.
            axes = vec![2, rng.usize(8193..20_000)];
            steps = 8;
            row_axes = 1;
        }
        let (rows, columns) = axes.split_at(row_axes);
        let kernel = Kernel { rows: rows.into(), columns: columns.into(), ..Kernel::default() };
        let dtypes = match rng.u8(..4) {
            0 => vec![F32, Bool],
            1 => vec![F64, Bool],
            2 => vec![F32, I32, U32, F16, BF16, Bool],
            _ => DTYPES.to_vec(),
        };
        let mut case = Case { rng, dtypes, kernel, buffers: Vec::new(), offsets: Vec::new(), values: Vec::new() };
        let dtype = case.dtypes[0];
        let donor = case.access(dtype, Level::Element, false);
        case.push(Action::Load { buffer: donor, access: donor }, dtype, Level::Element);
        case.compute(steps, reduces);
        // What is made after the last use of a load may be stored over it.
        case.values.remove(0);
        let fresh = case.load(dtype);
        let other = case.value(dtype);
        let value = case.push(Action::Map(MapOp::Sub, [fresh, other][..].into()), dtype, case.level(&[fresh, other]));
        if case.level(&[value]) == Level::Element {
            case.push(Action::Store { buffer: donor, access: donor, value }, dtype, Level::Element);
        }
        case.compute(steps, reduces);
        if reduces {
            case.reduce();
        }
        (0..case.rng.usize(1..steps / 2)).for_each(|_| case.store());
        case
    }

    fn compute(&mut self, steps: usize, reduces: bool) {
        for _ in 0..self.rng.usize(1..steps) {
            match self.rng.u8(..24) {
                0 if reduces => self.reduce(),
                1 | 2 => self.store(),
                3..=6 => self.cast(),
                _ => self.map(),
            }
        }
    }

    fn level(&self, operands: &[Register]) -> Level {
        operands.iter().map(|&at| self.kernel.instructions[at].level).max().unwrap()
    }

    fn push(&mut self, action: Action, dtype: DType, level: Level) -> Register {
        let register = self.kernel.instructions.len();
        if !matches!(action, Action::Store { .. }) {
            self.values.push(register);
        }
        self.kernel.instructions.push(Instruction { action, dtype, level });
        register
    }

    /// A new buffer and its access, which have one number. It may be padded, strided, reversed or transposed.
    fn access(&mut self, dtype: DType, level: Level, may_broadcast: bool) -> usize {
        let rng = &mut self.rng;
        let lens = [&self.kernel.rows[..], &self.kernel.columns].concat();
        let mut order = Vec::from_iter(0..if level == Level::Row { self.kernel.rows.len() } else { lens.len() });
        let is_irregular = rng.u8(..4) == 0;
        if is_irregular {
            rng.shuffle(&mut order);
        } else if self.kernel.rows.is_empty() && rng.u8(..4) == 0 {
            order.reverse();
        }
        let mut strides = vec![0; lens.len()];
        let mut span = if is_irregular { rng.usize(1..5) } else { 1 };
        let mut offset = rng.usize(..3);
        let mut len = offset + 1;
        for &axis in order.iter().rev() {
            if may_broadcast && rng.u8(..6) == 0 {
                continue;
            }
            let is_reversed = is_irregular && rng.u8(..4) == 0;
            strides[axis] = if is_reversed { -(span as isize) } else { span as isize };
            offset += if is_reversed { span * (lens[axis] - 1) } else { 0 };
            len += span * (lens[axis] - 1);
            span *= lens[axis] + usize::from(rng.u8(..4) == 0);
        }
        let (rows, columns) = strides.split_at(self.kernel.rows.len());
        self.kernel.accesses.push(Access { rows: rows.into(), columns: columns.into(), aligned: false });
        let element = |_| random_bits(rng, dtype).to_le_bytes().into_iter().take(dtype.size());
        self.buffers.push(Buffer { dtype, bytes: (0..len).flat_map(element).collect() });
        self.offsets.push(offset);
        self.buffers.len() - 1
    }

    fn load(&mut self, dtype: DType) -> Register {
        let access = self.access(dtype, Level::Element, true);
        self.push(Action::Load { buffer: access, access }, dtype, self.kernel.accesses[access].level())
    }

    fn dtype(&mut self) -> DType {
        self.dtypes[self.rng.usize(..self.dtypes.len())]
    }

    /// An old or a new value of this dtype.
    fn value(&mut self, dtype: DType) -> Register {
        let known = Vec::from_iter(self.values.iter().filter(|&&at| self.kernel.instructions[at].dtype == dtype));
        match self.rng.u8(..16) {
            0 => {
                let bits = random_bits(&mut self.rng, dtype);
                self.push(Action::Literal(bits), dtype, Level::Row)
            }
            1 if dtype == I64 => {
                let access = self.access(U8, Level::Element, true);
                self.push(Action::Position { access }, I64, self.kernel.accesses[access].level())
            }
            2 if self.dtypes.contains(&I64) => {
                let index = self.value(I64);
                let access = self.access(dtype, Level::Element, true);
                let bytes = &mut self.buffers[access].bytes;
                let stride = (bytes.len() / dtype.size()) as isize;
                *bytes = bytes.iter().chain(bytes.rchunks(dtype.size()).flatten()).copied().collect();
                let level = self.kernel.accesses[access].level().max(self.kernel.instructions[index].level);
                self.push(Action::Gather { buffer: access, access, index, len: 2, stride }, dtype, level)
            }
            _ if known.is_empty() => self.load(dtype),
            1..=3 => self.load(dtype),
            4..=9 => *known[known.len() - 1],
            _ => *known[self.rng.usize(..known.len())],
        }
    }

    fn map(&mut self) {
        let (op, dtype) = (MapOp::ALL[self.rng.usize(..MapOp::ALL.len())], self.dtype());
        let is_lowered = op.compute_dtype(dtype).is_ok_and(|own| own == dtype) && op.lowered(dtype) == (op, dtype);
        // These would show a NaN's sign and payload, which may differ, unless they take it straight from a buffer.
        let shows_nans = matches!(op, MapOp::CopySign | MapOp::ToBits);
        if !is_lowered || (!Vectors::available().any(|vectors| vectors.has_map(op, dtype)) && self.rng.u8(..12) != 0) {
            return self.map();
        }
        let operand = |at| match op.operand_dtype(at, dtype) {
            dtype if shows_nans && at + 1 == op.arity() => self.load(dtype),
            dtype => self.value(dtype),
        };
        let operands = Vec::from_iter((0..op.arity()).map(operand));
        let level = self.level(&operands);
        self.push(Action::Map(op, operands.into()), op.result_dtype(dtype), level);
    }

    fn cast(&mut self) {
        let (from, to) = (self.dtype(), self.dtype());
        if from != to {
            let value = self.value(from);
            self.push(Action::Cast(value), from.cast_step(to), self.kernel.instructions[value].level);
        }
    }

    fn reduce(&mut self) {
        if self.kernel.row_len() <= crate::compile::MAX_KEPT_ROW {
            let dtype = self.dtypes[0];
            let op = [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Dot][self.rng.usize(..3)];
            let operands = (0..1 + usize::from(op == ReduceOp::Dot)).map(|_| self.value(dtype)).collect();
            let total = self.push(Action::Reduce(op, operands), dtype, Level::Row);
            // A kernel that uses no total again may be taken a column at a time.
            if self.rng.u8(..4) != 0 {
                self.values.pop();
            }
            self.store_value(total);
        }
    }

    fn store(&mut self) {
        let value = self.values[self.rng.usize(..self.values.len()).max(self.rng.usize(..self.values.len()))];
        self.store_value(value);
    }

    fn store_value(&mut self, value: Register) {
        let Instruction { dtype, level, .. } = self.kernel.instructions[value];
        let access = self.access(dtype, level, false);
        self.push(Action::Store { buffer: access, access, value }, dtype, level);
    }

    /// The buffers after a launch.
    fn run(&self, options: Options) -> Vec<Buffer> {
        let bundle = Bundle::from(self.kernel.clone());
        let program = Fused::with_options(&bundle, Footprint::of(&Task::Fused(bundle.clone())), |_| options).unwrap();
        let mut buffers = self.buffers.clone();
        let slices = Vec::from_iter(buffers.iter_mut().map(|buffer| DeviceSlice {
            address: buffer.bytes.as_mut_ptr().expose_provenance() as u64,
            bytes: buffer.bytes.len(),
        }));
        let workspace = DeviceSlice { address: 0, bytes: 0 };
        let arguments = Arguments { buffers: &slices, offsets: &self.offsets, scalars: &[], statuses: &[], workspace };
        // SAFETY: the slices are those of `buffers`, which nothing else uses.
        unsafe { program.launch(&arguments) }.unwrap();
        buffers
    }

    /// The elements of the last buffer after a launch.
    fn last_buffer(&self, vectors: Option<Vectors>) -> Vec<u64> {
        self.run(Options { reorders: false, vectors }).pop().unwrap().canonical()
    }

    /// Checks what was stored for one element against the ops' own loops, with no tiles or walks.
    /// Totals are not checked, nor what is made from them.
    fn check_element(&self, element: usize, results: &[Vec<u64>], stored: &[Buffer]) {
        let position = |access: usize| {
            let axes = Vec::from_iter(self.kernel.axes(access));
            let step = |(at, rest): (isize, usize), &(len, stride): &(usize, isize)| {
                (at + (rest % len) as isize * stride, rest / len)
            };
            axes.iter().rev().fold((self.offsets[access] as isize, element), step).0 as usize
        };
        let instructions = &self.kernel.instructions;
        let mut values: Vec<u64> = Vec::new();
        for (instruction, is_late) in instructions.iter().zip(self.kernel.after_reduction()) {
            let operands = instruction.action.operands();
            let apply = |body: crate::lanes::Loop| {
                let splat = |at: usize| {
                    let at = operands[at.min(operands.len() - 1)];
                    crate::lanes::Chunk::splat(values[at], instructions[at].dtype.size())
                };
                let chunk = crate::host::run(body, &[0, 1, 2].map(splat));
                latens_ir::number::bits_of(&bytemuck::bytes_of(&chunk)[..body.size])
            };
            let value = match instruction.action {
                _ if is_late => 0,
                Action::Literal(bits) => bits,
                Action::Position { access } => position(access) as u64,
                Action::Load { buffer, access } => self.buffers[buffer].bits(position(access)),
                Action::Gather { buffer, access, index, stride, .. } => {
                    let is_second = matches!(values[index] as i64, 1 | -1);
                    self.buffers[buffer].bits(position(access) + usize::from(is_second) * stride as usize)
                }
                Action::Cast(from) => apply(scalar_ops::cast(instructions[from].dtype, instruction.dtype).unwrap()),
                Action::Map(op, _) => {
                    apply(scalar_ops::map(op, instructions[operands[operands.len() - 1]].dtype).unwrap())
                }
                Action::Store { buffer, access, value } => {
                    let bytes = values[value].to_le_bytes()[..instruction.dtype.size()].into();
                    let expected = Buffer { dtype: stored[buffer].dtype, bytes }.canonical()[0];
                    assert_eq!(
                        results[buffer][position(access)],
                        expected,
                        "r{value} at {element} of\n{}",
                        self.kernel
                    );
                    0
                }
                _ => 0,
            };
            values.push(value);
        }
    }
}

#[test]
fn machine_code_and_the_interpreter_give_the_bits_of_each_element_alone() {
    let config =
        Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, max_shrink_iters: 0, ..Config::default() };
    let [calls, unrolled, blocked, with_margins] = [0; 4].map(std::cell::Cell::new);
    let property = |seed| {
        let mut case = Case::new(seed);
        unrolled.set(unrolled.get() + usize::from(crate::unrolling::unrolled(&case.kernel).is_some()));
        let parts = crate::blocking::blocked(&case.kernel).map_or(0, |parts| parts.len());
        blocked.set(blocked.get() + usize::from(parts == 1));
        with_margins.set(with_margins.get() + usize::from(parts == 3));
        let interpreted = case.run(Options::default());
        let results = Vec::from_iter(interpreted.iter().map(Buffer::canonical));
        for _ in 0..16 {
            let element = case.rng.usize(..case.kernel.row_count() * case.kernel.row_len());
            case.check_element(element, &results, &interpreted);
        }
        let each_width = Vectors::available().flat_map(|vectors| [(false, Some(vectors)), (true, Some(vectors))]);
        for (reorders, vectors) in each_width.chain([(true, None)]) {
            for (number, buffer) in case.run(Options { reorders, vectors }).iter().enumerate() {
                let is_same = buffer.bytes == interpreted[number].bytes || buffer.canonical() == results[number];
                assert!(is_same, "buffer {number} with {vectors:?} of\n{}", case.kernel);
            }
        }
        for vectors in Vectors::available() {
            let code = compile(&case.kernel, Options { reorders: false, vectors: Some(vectors) }).unwrap().remove(0);
            calls.set(calls.get() + code.body.iter().filter(|each| matches!(each.work, Work::Machine(_))).count());
            let is_left = |each: &&crate::code::Instruction| match case.kernel.instructions.get(each.register) {
                Some(Instruction { action: Action::Map(op, operands), .. }) => {
                    let dtype = case.kernel.instructions[operands[operands.len() - 1]].dtype;
                    matches!(each.work, Work::Map { .. }) && each.level == Level::Element && vectors.has_map(*op, dtype)
                }
                _ => false,
            };
            assert_eq!(code.body.iter().filter(is_left).count(), 0, "a routine was not made for\n{}", case.kernel);
        }
        Ok(())
    };
    TestRunner::new(config).run(&proptest::num::u64::ANY, property).unwrap();
    assert!(unrolled.get() > 0 && blocked.get() > 0 && with_margins.get() > 0);
    assert!(calls.get() > 0 || Vectors::available().next().is_none());
}

#[test]
fn a_run_with_more_live_values_than_registers_has_the_interpreters_bits() {
    for (seed, dtype) in (0..12).zip([F32, F64, I32].into_iter().cycle()) {
        let kernel = Kernel { columns: [77][..].into(), ..Kernel::default() };
        let rng = Rng::with_seed(seed);
        let mut case = Case { rng, dtypes: vec![dtype], kernel, buffers: vec![], offsets: vec![], values: vec![] };
        let map = |case: &mut Case, op, operands: [Register; 2]| {
            case.push(Action::Map(op, operands[..].into()), dtype, case.level(&operands))
        };
        let mut terms = Vec::from_iter((0..12 + 4 * seed).map(|_| {
            let operands = [case.load(dtype), case.load(dtype)];
            map(&mut case, MapOp::Minimum, operands)
        }));
        case.rng.shuffle(&mut terms);
        let total = terms.into_iter().reduce(|total, term| map(&mut case, MapOp::Sub, [total, term]));
        case.store_value(total.unwrap());
        for vectors in Vectors::available() {
            assert_eq!(case.last_buffer(Some(vectors)), case.last_buffer(None), "{vectors:?}");
        }
    }
}

#[test]
fn a_formula_has_the_interpreters_bits_over_the_whole_range() {
    for (&op, dtype) in MapOp::ALL.iter().flat_map(|op| [(op, F32), (op, F64)]) {
        for vectors in Vectors::available().filter(|vectors| vectors.has_map(op, dtype) && op.arity() < 3) {
            let kernel = Kernel { columns: [20_001][..].into(), ..Kernel::default() };
            let rng = Rng::with_seed(0);
            let mut case = Case { rng, dtypes: vec![dtype], kernel, buffers: vec![], offsets: vec![], values: vec![] };
            let operand = |_| {
                let access = case.access(dtype, Level::Element, false);
                case.push(Action::Load { buffer: access, access }, dtype, Level::Element)
            };
            let operands = (0..op.arity()).map(operand).collect();
            let result = case.push(Action::Map(op, operands), op.result_dtype(dtype), Level::Element);
            case.store_value(result);
            assert!(case.last_buffer(Some(vectors)) == case.last_buffer(None), "{op:?} in {dtype} with {vectors:?}");
        }
    }
}

#[test]
fn a_product_with_a_vector_that_is_folded_in_place_has_the_bits_of_one_that_is_loaded() {
    let dtypes = [[F32, F32], [BF16, BF16], [BF16, F32], [F16, F16], [F16, F32]];
    for ([rows, columns], dtypes) in
        [[19, 5], [1043, 161], [37, 2300]].into_iter().flat_map(|lens| dtypes.map(|dtypes| (lens, dtypes)))
    {
        for matrix_strides in [[1, rows as isize + 1], [columns as isize + 1, 1]] {
            let [in_place, loaded] = [false, true].map(|copies| {
                let kernel = Kernel { rows: [rows][..].into(), columns: [columns][..].into(), ..Kernel::default() };
                let rng = Rng::with_seed(0);
                let mut case =
                    Case { rng, dtypes: vec![F32], kernel, buffers: vec![], offsets: vec![], values: vec![] };
                let operand = |(dtype, [row, column]): (DType, [isize; 2])| {
                    let element = |_| {
                        Number::Float(case.rng.f64() - 0.5)
                            .encode(dtype)
                            .unwrap()
                            .to_le_bytes()
                            .into_iter()
                            .take(dtype.size())
                    };
                    case.buffers
                        .push(Buffer { dtype, bytes: (0..(rows + 1) * (columns + 1)).flat_map(element).collect() });
                    case.offsets.push(1);
                    let access = case.kernel.accesses.len();
                    case.kernel.accesses.push(Access {
                        rows: [row][..].into(),
                        columns: [column][..].into(),
                        aligned: false,
                    });
                    let load = case.push(Action::Load { buffer: access, access }, dtype, Level::Element);
                    let wide = if dtype == F32 { load } else { case.push(Action::Cast(load), F32, Level::Element) };
                    if copies {
                        case.push(Action::Map(MapOp::Copy, [wide][..].into()), F32, Level::Element)
                    } else {
                        wide
                    }
                };
                let operands = dtypes.into_iter().zip([matrix_strides, [0, 1]]).map(operand).collect();
                let total = case.push(Action::Reduce(ReduceOp::Dot, operands), F32, Level::Row);
                case.store_value(total);
                case.run(Options::default()).pop().unwrap().bytes
            });
            assert!(in_place == loaded, "{rows} by {columns} of {dtypes:?} with strides {matrix_strides:?}");
        }
    }
}

#[test]
fn the_columns_of_a_narrow_table_have_the_totals_of_the_rows_of_its_transpose() {
    for (rows, columns, op) in
        [(2, 33, ReduceOp::Sum), (3, 2051, ReduceOp::Dot), (17, 1030, ReduceOp::Sum), (100, 5000, ReduceOp::Sum)]
    {
        let element = |row: usize, column: usize| ((row * 31 + column * 17) % 1009) as f32 / 7.0 - 70.0;
        let [across, along] = [[1, rows], [columns, 1]].map(|[down, right]| {
            let kernel = Kernel { rows: [rows][..].into(), columns: [columns][..].into(), ..Kernel::default() };
            let rng = Rng::with_seed(0);
            let mut case = Case { rng, dtypes: vec![F32], kernel, buffers: vec![], offsets: vec![], values: vec![] };
            let of_row = case.access(F32, Level::Row, false);
            let of_row = case.push(Action::Load { buffer: of_row, access: of_row }, F32, Level::Row);
            let elements =
                Vec::from_iter((0..rows * columns).map(|at| element(at / down % rows, at / right % columns)));
            case.buffers.push(Buffer { dtype: F32, bytes: bytemuck::cast_slice(&elements).into() });
            case.offsets.push(0);
            let [down, right] = [down, right].map(|stride| [stride as isize][..].into());
            case.kernel.accesses.push(Access { rows: down, columns: right, aligned: false });
            let load = case.push(Action::Load { buffer: 1, access: 1 }, F32, Level::Element);
            let moved = case.push(Action::Map(MapOp::Sub, [load, of_row][..].into()), F32, Level::Element);
            let operands = [moved, load][..1 + usize::from(op == ReduceOp::Dot)].into();
            let total = case.push(Action::Reduce(op, operands), F32, Level::Row);
            case.store_value(total);
            case.last_buffer(Vectors::available().next())
        });
        assert_eq!(across, along, "{rows} by {columns}");
    }
}
