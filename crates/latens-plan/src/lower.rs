//! Turns groups of ops into the kernels of one launch.

use latens_ir::kernel::{Access, Action, Bundle, Instruction, Kernel, Level, Register};
use latens_ir::layout::numel;
use latens_ir::task::Task;
use latens_ir::{DType, MapOp, Primitive, ReduceOp, norm};

use crate::assembly::base_of;
use crate::graph::{Arg, Graph, OffsetId, OpKind, ValueId};
use crate::group::Group;
use crate::role::{Role, walked_layout};
use crate::step::{Output, ScalarSource, Step};
use crate::unfused::unfused;
use crate::{donors, update};

/// The step that runs `groups` and writes `results`. If it has updates, the last of them is the last result.
pub fn lower(graph: &Graph, roles: &[Role], groups: &[Group], results: &[ValueId]) -> Step {
    let mut members = Vec::from_iter(groups.iter().flat_map(|group| group.members.iter().copied()));
    members.sort_unstable();
    members.dedup();
    let first = members[0];
    let mut step = Step {
        members,
        groups: groups.iter().map(|group| group.members.clone()).collect(),
        ending: groups[groups.len() - 1].ending,
        outputs: results.iter().map(|&value| Output::new(value)).collect(),
        ..Step::default()
    };
    match roles[first.index()] {
        Role::Allocation => return step,
        Role::Unfused => return unfused(graph, first, step),
        _ => {}
    }
    // The outputs come after the inputs of all the kernels, so the stores wait for those.
    let drafts = Vec::from_iter(groups.iter().map(|group| {
        let (rows, columns) = group.domain.grid();
        let draft = Draft { kernel: Kernel { rows, columns, ..Kernel::default() }, ..Draft::default() };
        Lowering { graph, roles, group, step: &mut step, draft }.compute()
    }));
    let mut kernels = Vec::new();
    for (group, draft) in groups.iter().zip(drafts) {
        let draft = Lowering { graph, roles, group, step: &mut step, draft }.store();
        step.offsets.extend(draft.offsets);
        kernels.push(draft.kernel);
    }
    donors::offer(graph, &kernels, &mut step);
    if results.last().is_some_and(|&last| graph.is(last, Primitive::UpdateSlice)) {
        offer_base(graph, roles, &mut kernels, &mut step);
    }
    let reread_bytes = reread_bytes(graph, &kernels, &step.inputs);
    Step { task: Some(Task::Fused(Bundle { kernels })), reread_bytes, ..step }
}

fn reread_bytes(graph: &Graph, kernels: &[Kernel], inputs: &[ValueId]) -> usize {
    let mut loaded = vec![0; inputs.len()];
    for kernel in kernels {
        for instruction in &kernel.instructions {
            if let Action::Load { buffer, access } = instruction.action {
                let count: usize = kernel.axes(access).filter(|axis| axis.1 != 0).map(|axis| axis.0).product();
                loaded[buffer] += count * instruction.dtype.size();
            }
        }
    }
    loaded.into_iter().zip(inputs).map(|(bytes, &input)| bytes.saturating_sub(graph.bytes(input))).sum()
}

/// Only its base can donate to an update. If it cannot, the update starts as a copy.
fn offer_base(graph: &Graph, roles: &[Role], kernels: &mut Vec<Kernel>, step: &mut Step) {
    let output = step.outputs.last_mut().expect("an update is an output");
    let first_base = step.members.iter().find_map(|&member| base_of(graph, member));
    let base = step.inputs.iter().position(|&input| Some(input) == first_base).expect("the base is an input");
    // Nothing else reads the base of a chain of updates.
    let is_chain = base_of(graph, output.value) != first_base;
    let is_safe = is_chain
        || (!donors::is_read_late(&kernels[0], base)
            && update::is_safe_in_place(graph, roles, output.value, step.members.iter().copied()));
    step.base_reads = update::views_of_base(graph, output.value, &step.members);
    output.donors = Vec::from_iter(is_safe.then_some(base));
    let copies = if is_chain { update::Copies::whole } else { update::Copies::of }(graph, output.value);
    step.base_copy = Some(if !is_safe && copies.are_gaps && kernels[0].reductions().next().is_none() {
        copies.beside(kernels, base, step.inputs.len() + step.outputs.len() - 1)
    } else {
        copies.before(base)
    });
}

/// A kernel that is being put together.
#[derive(Default)]
struct Draft {
    kernel: Kernel,
    /// The view whose offset each access takes.
    offsets: Vec<Option<OffsetId>>,
    /// The register of each member so far.
    registers: Vec<Register>,
}

struct Lowering<'a> {
    graph: &'a Graph,
    roles: &'a [Role],
    group: &'a Group,
    step: &'a mut Step,
    draft: Draft,
}

impl Lowering<'_> {
    fn compute(mut self) -> Draft {
        for &member in &self.group.members {
            let register = self.member(member);
            self.draft.registers.push(register);
        }
        self.draft
    }

    /// Stores the group's results. Every update goes into the last output.
    fn store(mut self) -> Draft {
        for (at, &member) in self.group.members.iter().enumerate().filter(|(_, member)| self.group.owns(**member)) {
            let (output, place, view) = if self.graph.is(member, Primitive::UpdateSlice) {
                (self.step.outputs.len() - 1, self.walk(member, 0), self.graph.args(member)[0].offset())
            } else if let Some(output) = self.step.outputs.iter().position(|output| output.value == member) {
                (output, self.group.domain.natural(numel(self.graph.shape(member))), None)
            } else {
                continue;
            };
            let level = place.level();
            let (buffer, value) = (self.step.inputs.len() + output, self.draft.registers[at]);
            let action = Action::Store { buffer, access: self.access(place, view), value };
            self.draft.kernel.instructions.push(Instruction { action, dtype: self.graph.op(member).dtype, level });
        }
        self.draft
    }

    fn member(&mut self, value: ValueId) -> Register {
        let op = self.graph.op(value);
        let primitive = match op.kind {
            _ if self.roles[value.index()].is_inlined() => {
                return self.source(value, self.group.domain.natural(numel(self.graph.shape(value))), None);
            }
            OpKind::Primitive(primitive) => primitive,
            _ => {
                let (bad, payload) = (self.operand(value, 0, DType::Bool), self.operand(value, 1, DType::I64));
                self.step.checks.push(value);
                return self.emit(Action::Check { status: self.step.checks.len() - 1, bad, payload }, DType::Bool);
            }
        };
        match primitive {
            Primitive::Map(MapOp::Copy) => self.operand(value, 0, op.compute),
            Primitive::Map(map) => {
                let (lowered, wide) = map.lowered(op.compute);
                let operand = |index| self.operand(value, index, map.operand_dtype(index, op.compute));
                let operands = (0..map.arity()).map(operand).collect();
                let result = self.emit(Action::Map(lowered, operands), map.result_dtype(wide));
                self.cast(result, op.dtype)
            }
            Primitive::Reduce { op: fold, .. } => {
                let wide = op.compute.widened();
                let count = self.graph.args(value).len();
                let operands = (0..count).map(|index| self.operand(value, index, wide)).collect();
                let result = match Action::Reduce(fold, operands) {
                    Action::Reduce(ReduceOp::Norm, x) => {
                        norm::lower(x[0], wide, |action, dtype| self.emit(action, dtype))
                    }
                    reduce => self.emit(reduce, wide),
                };
                self.cast(result, op.compute)
            }
            Primitive::Gather(axis) => {
                let source = self.graph.layout(self.graph.args(value)[0]);
                let (len, stride) = (source.shape[usize::from(axis)], source.strides[usize::from(axis)]);
                let index = self.operand(value, 1, DType::I64);
                let access = self.access(self.walk(value, 0), self.graph.args(value)[0].offset());
                let buffer = self.buffer(self.graph.args(value)[0].value().expect("a gather reads a tensor"));
                self.emit(Action::Gather { buffer, access, index, len, stride }, op.compute)
            }
            Primitive::UpdateSlice => {
                let base = base_of(self.graph, value).expect("an update has a base");
                if self.step.members.binary_search(&base).is_err() {
                    self.buffer(base);
                }
                self.operand(value, 1, op.compute)
            }
            _ => unreachable!("{primitive:?} is not fusable"),
        }
    }

    /// Operand number `index` of `value`, as a `dtype`.
    fn operand(&mut self, value: ValueId, index: usize, dtype: DType) -> Register {
        let register = match self.graph.args(value)[index] {
            Arg::Scalar(scalar, dtype) => self.scalar(ScalarSource::Operand(scalar), dtype),
            Arg::Literal(at, dtype) => self.emit(Action::Literal(self.graph.literal(at)), dtype),
            arg => {
                let read = arg.value().expect("the operand is present");
                if let Some(register) = self.register_of(read) {
                    register
                } else if self.roles[read.index()].is_inlined() {
                    self.source(read, self.walk(value, index), arg.offset())
                } else {
                    let access = self.access(self.walk(value, index), arg.offset());
                    let load = Action::Load { buffer: self.buffer(read), access };
                    self.emit(load, self.graph.op(read).dtype)
                }
            }
        };
        self.cast(register, dtype)
    }

    /// The elements of an inlined value that `access` reads.
    fn source(&mut self, value: ValueId, access: Access, view: Option<OffsetId>) -> Register {
        let op = self.graph.op(value);
        match (self.roles[value.index()], self.graph.args(value).first()) {
            (Role::Constant(bits), _) => self.scalar(ScalarSource::Constant(bits), op.compute),
            _ if let OpKind::Primitive(Primitive::Random(word)) = op.kind => {
                let (stream, access) =
                    ([0, 1, 2].map(|index| self.operand(value, index, DType::I64)), self.access(access, view));
                self.emit(Action::Random { access, word, stream }, op.compute)
            }
            (_, Some(Arg::Scalar(..))) => self.operand(value, 0, op.compute),
            _ => {
                let access = self.access(access, view);
                self.emit(Action::Position { access }, DType::I64)
            }
        }
    }

    fn walk(&self, value: ValueId, index: usize) -> Access {
        let view = self.graph.args(value)[index].offset();
        let aligned = view.is_none_or(|view| self.graph.offset(view).is_multiple_of(latens_ir::kernel::VECTOR));
        let layout = walked_layout(self.graph, value, index);
        self.group.domain.access(&layout, aligned).expect("the domain was refined for every operand")
    }

    fn register_of(&self, value: ValueId) -> Option<Register> {
        self.group.members.binary_search(&value).ok().map(|at| self.draft.registers[at])
    }

    fn scalar(&mut self, source: ScalarSource, dtype: DType) -> Register {
        let at = intern(&mut self.step.scalars, source);
        self.emit(Action::Scalar(at), dtype)
    }

    fn buffer(&mut self, value: ValueId) -> usize {
        intern(&mut self.step.inputs, value)
    }

    fn access(&mut self, access: Access, view: Option<OffsetId>) -> usize {
        let mut known = self.draft.kernel.accesses.iter().zip(&self.draft.offsets);
        known.position(|pair| pair == (&access, &view)).unwrap_or_else(|| {
            self.draft.kernel.accesses.push(access);
            self.draft.offsets.push(view);
            self.draft.offsets.len() - 1
        })
    }

    fn cast(&mut self, mut register: Register, target: DType) -> Register {
        loop {
            match self.draft.kernel.instructions[register].dtype {
                dtype if dtype == target => return register,
                dtype => register = self.emit(Action::Cast(register), dtype.cast_step(target)),
            }
        }
    }

    fn emit(&mut self, action: Action, dtype: DType) -> Register {
        let operands = action.operands().into_iter().map(|at| self.draft.kernel.instructions[at].level).max();
        let level = match action {
            Action::Reduce(..) => None,
            Action::Position { access }
            | Action::Random { access, .. }
            | Action::Load { access, .. }
            | Action::Gather { access, .. } => operands.max(Some(self.draft.kernel.accesses[access].level())),
            _ => operands,
        };
        intern(&mut self.draft.kernel.instructions, Instruction { action, dtype, level: level.unwrap_or(Level::Row) })
    }
}

/// The position of `item` in `items`, where it is added if it is new.
fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
