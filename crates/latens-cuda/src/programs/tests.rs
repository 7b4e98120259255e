//! Compiles every kind of generated kernel with NVRTC, which needs no GPU.

use std::collections::BTreeSet;

use latens_ir::cost::Properties;
use latens_ir::factor::Factor;
use latens_ir::random::Word;
use latens_ir::task::{Call, Task};
use latens_ir::tiny::{Structure, TinyMethod};
use latens_ir::{Axes, DType, Layout, MapOp, Primitive, ReduceOp};
use latens_plan::{Demand, Graph, NewOp, OpKind, Operand, Options, ValueId, plan};
use parking_lot::Mutex;

use crate::driver::Chip;
use crate::nvrtc;

const H100: Chip = Chip { architecture: 90, multiprocessors: 132 };
const DEVICE: Properties = Properties {
    capacity: 1 << 36,
    streams: 1,
    runs_beside_host: true,
    bytes_per_ns: 2500.0,
    flops_per_ns: 25_000.0,
    half_product_speedup: 14.0,
    launch: 2000.0,
    max_kept_row: 1 << 17,
};

#[derive(Default)]
struct Program(Graph);

impl Program {
    fn push(
        &mut self,
        kind: OpKind,
        compute: DType,
        shape: &[usize],
        operands: &[Operand<ValueId, &Layout>],
    ) -> ValueId {
        let dtype = if let OpKind::Primitive(primitive) = kind { primitive.result_dtype(compute) } else { compute };
        self.0.push(NewOp { compute, ..NewOp::new(kind, dtype, shape, operands) })
    }

    fn input(&mut self, dtype: DType, shape: &[usize]) -> ValueId {
        self.push(OpKind::Input, dtype, shape, &[])
    }

    fn apply(&mut self, primitive: Primitive, dtype: DType, operands: &[(ValueId, Option<&Layout>)]) -> ValueId {
        let shape_of = |&(value, view): &(ValueId, Option<&Layout>)| {
            view.map_or(self.0.shape(value).to_vec(), |view| view.shape.to_vec())
        };
        let shapes: Vec<_> = operands.iter().map(shape_of).collect();
        let shape = primitive.shape(&shapes.iter().map(Vec::as_slice).collect::<Vec<_>>(), None).unwrap();
        let operands: Vec<_> = operands.iter().map(|&(value, view)| Operand::Value(value, view)).collect();
        let value = self.push(OpKind::Primitive(primitive), dtype, &shape, &operands);
        self.0.set_demand(value, Demand::Written);
        value
    }

    fn sources(self) -> Vec<String> {
        let tasks = plan(&self.0, &Options::default(), &DEVICE).steps.into_iter().filter_map(|step| step.task);
        tasks.flat_map(|task| super::generate(&task, H100).unwrap()).map(|kernel| kernel.source).collect()
    }
}

/// A primitive on contiguous operands of these shapes.
fn call(primitive: Primitive, dtype: DType, shapes: &[&[usize]]) -> Task {
    let operands = shapes.iter().map(|shape| (Layout::contiguous(shape), dtype)).collect();
    Task::Call(Call { primitive, dtype, operands, results: primitive.results(dtype, shapes, Some(&[5])).unwrap() })
}

fn reduction(op: ReduceOp, axes: &[usize]) -> Primitive {
    Primitive::Reduce { op, axes: axes.iter().copied().collect::<Axes>(), keep: true }
}

/// Every scalar op, cast and reduction on one dtype.
fn ops_on(dtype: DType) -> Program {
    let mut program = Program::default();
    let input = program.input(dtype, &[1000]);
    let mut x = program.apply(Primitive::Map(MapOp::Maximum), dtype, &[(input, None); 2]);
    for &op in MapOp::ALL.iter().filter(|op| op.compute_dtype(dtype).is_ok_and(|compute| compute == dtype)) {
        x = program.apply(Primitive::Map(op), dtype, &vec![(x, None); op.arity()]);
    }
    for other in DType::ALL {
        let there = program.apply(Primitive::Map(MapOp::Copy), other, &[(x, None)]);
        x = program.apply(Primitive::Map(MapOp::Copy), dtype, &[(there, None)]);
    }
    let of_floats = [ReduceOp::Significands, ReduceOp::Norm].into_iter().filter(|_| dtype.is_float());
    for op in of_floats.chain([ReduceOp::Sum, ReduceOp::Dot, ReduceOp::Prod, ReduceOp::Max, ReduceOp::Min]) {
        program.apply(reduction(op, &[0]), dtype, &vec![(x, None); 1 + usize::from(op == ReduceOp::Dot)]);
    }
    program
}

/// A checked gather by position, a reduction and a map after it, on whole and strided operands.
fn template(dtype: DType, shape: [usize; 3], axes: &[usize]) -> Program {
    let mut program = Program::default();
    let input = program.input(dtype, &[shape.iter().product::<usize>() + 1]);
    let strided = Layout { offset: 1, ..Layout::contiguous(&[shape[1], shape[0], shape[2]]).permute(&[1, 0, 2]) };
    let index = program.push(OpKind::Primitive(Primitive::Iota), DType::I64, &shape, &[]);
    let bad = program.apply(Primitive::Map(MapOp::Lt), DType::I64, &[(index, None); 2]);
    program.push(OpKind::Check, DType::Bool, &shape, &[Operand::Value(bad, None), Operand::Value(index, None)]);
    let picked = program.apply(Primitive::Gather(1), dtype, &[(input, Some(&strided)), (index, None)]);
    let x =
        program.apply(Primitive::Map(MapOp::Select), dtype, &[(bad, None), (picked, None), (input, Some(&strided))]);
    if !axes.is_empty() {
        let largest = program.apply(reduction(ReduceOp::Max, axes), dtype, &[(x, None)]);
        program.apply(Primitive::Map(MapOp::Minimum), dtype, &[(x, None), (largest, None)]);
    }
    program
}

/// Every kind of random word, whole and through a view, summed.
fn random(dtype: DType, shape: [usize; 2]) -> Program {
    let (mut program, stream) = (Program::default(), [const { Operand::Scalar(0, DType::I64) }; 3]);
    let mut draw = |word, dtype| program.push(OpKind::Primitive(Primitive::Random(word)), dtype, &shape, &stream);
    let [own, first, second] = [Word::Own, Word::First, Word::Second].map(|word| draw(word, dtype));
    let is_second = draw(Word::IsSecond, DType::Bool);
    let picked =
        program.apply(Primitive::Map(MapOp::Select), dtype, &[(is_second, None), (first, None), (second, None)]);
    program.apply(reduction(ReduceOp::Sum, &[1]), dtype, &[(picked, None)]);
    program.apply(Primitive::Map(MapOp::Neg), dtype, &[(own, Some(&Layout::contiguous(&shape).permute(&[1, 0])))]);
    program
}

/// Scatters of integers and of floats: within a block, into few bins, and into many.
fn scatters() -> [Task; 7] {
    let scatter = |dtype, index: &[usize], terms: &[usize], bins| {
        let op = if matches!(dtype, DType::U32 | DType::U64) { ReduceOp::Max } else { ReduceOp::Sum };
        let primitive = Primitive::Scatter { op, axis: 0, bins };
        let index_dtype = if dtype == DType::F32 { DType::I64 } else { DType::I32 };
        let operands = [(Layout::contiguous(index), index_dtype), (Layout::contiguous(terms), dtype)];
        let results = primitive.results(dtype, &[index, terms], None).unwrap();
        Task::Call(Call { primitive, dtype, operands: operands.into(), results })
    };
    [
        scatter(DType::F32, &[100, 1], &[100, 3], 10),
        scatter(DType::U32, &[100], &[100], 10),
        scatter(DType::U64, &[1 << 20], &[1 << 20], 10),
        scatter(DType::I64, &[100, 3], &[1, 1], 10),
        scatter(DType::I32, &[1 << 20], &[1 << 20], 1000),
        scatter(DType::F32, &[1 << 20], &[1 << 20], 1000),
        scatter(DType::F64, &[1 << 30, 4], &[1 << 30, 4], 1 << 20),
    ]
}

#[test]
#[ignore = "needs NVRTC; .ci/run installs it and runs this"]
fn every_kind_of_kernel_compiles() {
    let mut programs: Vec<_> = DType::ALL.into_iter().map(ops_on).collect();
    let shapes = [
        [1, 1, 1],
        [5, 7, 3],
        [4, 8, 100],
        [2, 3, 4096],
        [2, 3, 4095],
        [2, 3000, 50],
        [70_000, 3, 9000],
        [4, 4, 100_001],
        [4, 1 << 15, 1 << 16],
    ];
    let mut dtypes =
        [DType::F32, DType::U8, DType::F64, DType::BF16, DType::I64, DType::I8, DType::U64, DType::I16, DType::F8E4M3]
            .into_iter()
            .cycle();
    for shape in shapes {
        for axes in [&[][..], &[2], &[0, 1], &[0, 2]] {
            programs.push(template(dtypes.next().unwrap(), shape, axes));
        }
    }
    let mut transposed = Program::default();
    let matrix = transposed.input(DType::F32, &[100, 200]);
    transposed.apply(
        Primitive::Map(MapOp::Copy),
        DType::F32,
        &[(matrix, Some(&Layout::contiguous(&[100, 200]).permute(&[1, 0])))],
    );
    programs.push(transposed);
    let mut interior = Program::default();
    let grid = interior.input(DType::F32, &[1000, 1000]);
    let inner = Layout { shape: [998, 998][..].into(), offset: 1001, ..Layout::contiguous(&[1000, 1000]) };
    interior.apply(Primitive::Map(MapOp::Neg), DType::F32, &[(grid, Some(&inner))]);
    programs.push(interior);
    let mut side_by_side = Program::default();
    for (shape, axis) in [([5, 7], 1), ([3000, 40], 0), ([2, 30_000], 1), ([2, 40_000], 1)] {
        let table = side_by_side.input(DType::F64, &shape);
        side_by_side.apply(reduction(ReduceOp::Norm, &[axis]), DType::F64, &[(table, None)]);
    }
    programs.push(side_by_side);
    programs.extend(
        [[1, 1], [6, 7], [6, 9000]]
            .into_iter()
            .flat_map(|shape| [DType::U32, DType::I64].map(|dtype| random(dtype, shape))),
    );
    let mut sources: BTreeSet<_> = programs.into_iter().flat_map(Program::sources).collect();
    sources.insert(crate::codegen::readback_kernel());
    let mut tasks = vec![call(Primitive::Compact, DType::Bool, &[&[1 << 30]])];
    for (dtype, op) in [
        (DType::I64, ReduceOp::Sum),
        (DType::F32, ReduceOp::Sum),
        (DType::F32, ReduceOp::Prod),
        (DType::F64, ReduceOp::Prod),
        (DType::I64, ReduceOp::Max),
    ] {
        tasks.extend(
            [(5, 1), (5000, 1), (5000, 3)].map(|(len, inner)| call(Primitive::Scan(op, 1), dtype, &[&[2, len, inner]])),
        );
        tasks.push(call(Primitive::SegmentSum, dtype, &[&[2, 5000], &[2, 8]]));
    }
    for (dtype, sort) in
        [(DType::U32, Primitive::Sort(8)), (DType::U32, Primitive::Argsort(32)), (DType::I64, Primitive::Argsort(64))]
    {
        tasks.extend([100, 5000, 20_000, 1 << 20].map(|len| call(sort, dtype, &[&[2, len]])));
    }
    for (dtype, rows) in [DType::F32, DType::F64].into_iter().flat_map(|dtype| [3, 30, 300].map(|rows| (dtype, rows))) {
        let factoring = |factor| call(Primitive::Factor(factor), dtype, &[&[2, rows, rows]]);
        tasks.extend([Factor::Qr, Factor::Polar { coarse: false }].map(factoring));
    }
    tasks.extend(scatters());
    for (dtype, side) in [(DType::F32, 1), (DType::F32, 3), (DType::F64, 8)] {
        let tiny = |method, operands| call(Primitive::Tiny(method), dtype, &vec![&[2, side, side][..]; operands]);
        tasks.extend(
            [TinyMethod::Cholesky, TinyMethod::Cofactors, TinyMethod::Determinant].map(|method| tiny(method, 1)),
        );
        tasks
            .extend([Structure::Full, Structure::Lower, Structure::Upper].map(|part| tiny(TinyMethod::Solve(part), 2)));
    }
    sources.extend(tasks.iter().flat_map(|task| super::generate(task, H100).unwrap()).map(|kernel| kernel.source));
    for mark in [
        "= fold_down",
        "= fold_warps",
        "Cluster<2,",
        "Cluster<8,",
        "own = words;",
        "if (!is_last_block",
        "typedef u64 Count",
        "load_pack<4>",
        "u8 staged[",
        "lane = threadIdx.x /",
        "row = x0, run = x1;",
        "#define WAYS",
        "#define COUNT\n",
        "STAGE all_on_chip",
        "STAGE measure_on_chip",
        "STAGE measure_in_memory",
        "DIGITS 3",
    ] {
        assert!(sources.iter().any(|source| source.contains(mark)), "no kernel has `{mark}`");
    }
    // The oldest architecture differs only in scalar ops, which the widest kernels hold.
    let is_wide = |source: &&String| source.matches("= op_").count() > 12 && !source.contains("Cluster<");
    let oldest = sources.iter().filter(is_wide).map(|source| (source, 75));
    let queue = Mutex::new(sources.iter().map(|source| (source, 90)).chain(oldest));
    let compile_all = || {
        for (source, architecture) in std::iter::from_fn(|| queue.lock().next()) {
            let cubin = nvrtc::compile(source, architecture).unwrap_or_else(|error| panic!("{source}\n{error}"));
            assert!(cubin.starts_with(b"\x7fELF"));
        }
    };
    std::thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(compile_all))));
}
