//! The dependency graph of one window.
//!
//! It has three parts. Its [`Structure`] says what is computed from what. Its [`Sizes`] are the distinct shapes and
//! views that the structure refers to by number. Its scalars and offsets are only arguments.

mod deriving;
mod numbering;
mod op;

use std::hash::{Hash, Hasher};
use std::ops::Range;

use foldhash::fast::FixedState;
use indexmap::{Equivalent, IndexSet};
use latens_ir::cost::{Cost, Properties};
use latens_ir::layout::{is_same, numel};
use latens_ir::{Dims, Layout, Primitive, Strides};

pub(crate) use self::op::{Arg, ShapeId, ViewId};
pub use self::op::{Demand, NewOp, OffsetId, Op, OpKind, Operand, ScalarId, ValueId};

/// A graph less its sizes, offsets and scalars.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Structure {
    /// Each after its operands.
    ops: Vec<Op>,
    args: Vec<Arg>,
    literals: Vec<u64>,
}

/// A layout without its offset.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub shape: Dims,
    pub strides: Strides,
}

/// Finds a [`View`] without making one.
struct ViewKey<'a>(&'a [usize], &'a [isize]);

/// The distinct shapes and views of a graph, in order of first use.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    pub(crate) shapes: IndexSet<Dims, FixedState>,
    pub(crate) views: IndexSet<View, FixedState>,
}

/// The ops of one window.
#[derive(Debug, Default)]
pub struct Graph {
    structure: Structure,
    sizes: Sizes,
    scalars: Vec<u64>,
    offsets: Vec<usize>,
    readers: numbering::Readers,
}

impl Graph {
    /// What is computed from what.
    pub fn structure(&self) -> &Structure {
        &self.structure
    }

    /// The shapes and views.
    pub fn sizes(&self) -> &Sizes {
        &self.sizes
    }

    /// The number of values.
    #[inline]
    pub fn len(&self) -> usize {
        self.structure.ops.len()
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every value, in order.
    #[inline]
    pub fn values(&self) -> impl DoubleEndedIterator<Item = ValueId> + use<> {
        (0..self.len()).map(ValueId::new)
    }

    /// The op that makes `value`.
    #[inline]
    pub fn op(&self, value: ValueId) -> &Op {
        &self.structure.ops[value.index()]
    }

    /// The shape of `value`.
    #[inline]
    pub fn shape(&self, value: ValueId) -> &[usize] {
        &self.sizes.shapes[self.op(value).shape.index()]
    }

    /// The size of `value` in memory.
    #[inline]
    pub fn bytes(&self, value: ValueId) -> usize {
        numel(self.shape(value)) * self.op(value).dtype.size()
    }

    /// The values that the op of `value` reads.
    #[inline]
    pub fn reads(&self, value: ValueId) -> impl DoubleEndedIterator<Item = ValueId> + '_ {
        self.args(value).iter().filter_map(|arg| arg.value())
    }

    /// The operands of the op of `value`.
    pub fn operands(&self, value: ValueId) -> impl Iterator<Item = Operand> + '_ {
        (0..self.arity(value)).map(move |index| self.operand(value, index))
    }

    /// How many those are.
    #[inline]
    pub fn arity(&self, value: ValueId) -> usize {
        self.args(value).len()
    }

    /// One of them.
    #[inline]
    pub fn operand(&self, value: ValueId, index: usize) -> Operand {
        let arg = self.args(value)[index];
        match arg {
            Arg::Scalar(scalar, dtype) => Operand::Scalar(self.scalar(scalar), dtype),
            Arg::Literal(literal, dtype) => Operand::Literal(self.literal(literal), dtype),
            Arg::Whole(value) => Operand::Value(value, None),
            Arg::View(value, ..) => Operand::Value(value, Some(self.placed(arg))),
        }
    }

    /// All the results of the op that `value` is a result of.
    #[inline]
    pub fn results(&self, value: ValueId) -> impl ExactSizeIterator<Item = ValueId> + DoubleEndedIterator + use<> {
        let is_further = |at: &usize| self.structure.ops[*at].kind == OpKind::Result;
        let first = value.index() - (0..=value.index()).rev().take_while(is_further).count();
        let further = (first + 1..self.len()).take_while(is_further).count();
        (first..first + 1 + further).map(ValueId::new)
    }

    /// What the op of `value` adds to the graph's work.
    #[inline]
    pub fn cost(&self, value: ValueId, device: &Properties) -> Cost {
        let op = self.op(value);
        let OpKind::Primitive(primitive) = op.kind else { return Cost::default() };
        let operand = self.args(value).first().map_or(&[][..], |&arg| self.arg_shape(arg));
        primitive.cost(op.compute, operand, self.shape(value), device)
    }

    /// The bits of a scalar operand.
    #[inline]
    pub fn scalar(&self, scalar: ScalarId) -> u64 {
        self.scalars[scalar.index()]
    }

    /// The offset of a view.
    #[inline]
    pub fn offset(&self, offset: OffsetId) -> usize {
        self.offsets[offset.index()]
    }

    pub(crate) fn literal(&self, literal: ScalarId) -> u64 {
        self.structure.literals[literal.index()]
    }

    /// The offsets of all its views.
    pub(crate) fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    /// The layout of an operand, with its offset.
    pub(crate) fn placed(&self, arg: Arg) -> Layout {
        Layout { offset: arg.offset().map_or(0, |at| self.offset(at)), ..self.layout(arg) }
    }

    /// Whether the op of `value` is this one.
    #[inline]
    pub(crate) fn is(&self, value: ValueId, primitive: Primitive) -> bool {
        self.op(value).kind == OpKind::Primitive(primitive)
    }

    /// How many operands read each value.
    pub(crate) fn count_readers(&self) -> Vec<usize> {
        let mut readers = vec![0; self.len()];
        self.values().flat_map(|value| self.reads(value)).for_each(|read| readers[read.index()] += 1);
        readers
    }

    #[inline]
    pub(crate) fn args(&self, value: ValueId) -> &[Arg] {
        &self.structure.args[self.op(value).arg_range()]
    }

    #[inline]
    pub(crate) fn arg_shape(&self, arg: Arg) -> &[usize] {
        match arg {
            Arg::Scalar(..) | Arg::Literal(..) => &[],
            Arg::Whole(value) => self.shape(value),
            Arg::View(_, view, _) => &self.sizes.views[view.index()].shape,
        }
    }

    /// The layout of an operand, less its offset.
    pub(crate) fn layout(&self, arg: Arg) -> Layout {
        let Arg::View(_, view, _) = arg else { return Layout::contiguous(self.arg_shape(arg)) };
        let View { shape, strides } = &self.sizes.views[view.index()];
        Layout { shape: Dims::from_slice(shape), strides: Strides::from_slice(strides), offset: 0 }
    }
}

/// Building and editing.
impl Graph {
    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        self.structure.ops.clear();
        self.structure.args.clear();
        self.structure.literals.clear();
        self.sizes.shapes.clear();
        self.sizes.views.clear();
        self.scalars.clear();
        self.offsets.clear();
        self.readers.clear();
    }

    /// Becomes a copy of `other`, in its own memory. A copy numbers no further values.
    pub fn copy_from(&mut self, other: &Graph) {
        self.clear();
        self.structure.ops.extend_from_slice(&other.structure.ops);
        self.structure.args.extend_from_slice(&other.structure.args);
        self.structure.literals.extend_from_slice(&other.structure.literals);
        self.sizes.shapes.clone_from(&other.sizes.shapes);
        self.sizes.views.clone_from(&other.sizes.views);
        self.scalars.extend_from_slice(&other.scalars);
        self.offsets.extend_from_slice(&other.offsets);
    }

    /// Appends an op. Its value starts [`Demand::Unseen`].
    pub fn push(&mut self, op: NewOp) -> ValueId {
        self.push_inlined(op)
    }

    /// The same, for a caller that knows the op's kind and its number of operands, and so needs half the time.
    #[inline(always)]
    pub fn push_inlined(&mut self, op: NewOp) -> ValueId {
        let first_arg = match self.same_draw(&op) {
            Some(sibling) => self.op(sibling).first_arg,
            None => self.push_args(op.operands),
        };
        let NewOp { kind, compute, dtype, guard, .. } = op;
        let shape = self.shape_id(&op);
        let arg_count = op.operands.len() as u32;
        self.structure.ops.push(Op {
            kind,
            compute,
            dtype,
            demand: Demand::Unseen,
            guard,
            shape,
            first_arg,
            arg_count,
        });
        self.readers.push(&op);
        ValueId::new(self.len() - 1)
    }

    /// Says how much a value is wanted.
    #[inline]
    pub fn set_demand(&mut self, value: ValueId, demand: Demand) {
        self.structure.ops[value.index()].demand = demand;
    }

    /// Takes an op out of the graph. Nothing that stays may read it.
    pub fn skip(&mut self, value: ValueId) {
        let op = &mut self.structure.ops[value.index()];
        *op = Op { kind: OpKind::Skipped, demand: Demand::Unseen, guard: None, arg_count: 0, ..*op };
    }

    #[inline(always)]
    fn push_args(&mut self, operands: &[Operand<ValueId, &Layout>]) -> u32 {
        let first = self.structure.args.len() as u32;
        for operand in operands {
            let arg = match *operand {
                Operand::Scalar(bits, dtype) => Arg::Scalar(ScalarId::new(append(&mut self.scalars, bits)), dtype),
                Operand::Literal(bits, dtype) => {
                    Arg::Literal(ScalarId::new(append(&mut self.structure.literals, bits)), dtype)
                }
                Operand::Value(value, None) => Arg::Whole(value),
                Operand::Value(value, Some(layout)) => {
                    let offset = OffsetId::new(append(&mut self.offsets, layout.offset));
                    Arg::View(value, self.sizes.view_id(layout), offset)
                }
            };
            self.structure.args.push(arg);
        }
        first
    }

    #[inline(always)]
    fn shape_id(&mut self, op: &NewOp) -> ShapeId {
        // Most results have the shape of an operand, which saves the hashing.
        for operand in op.operands {
            if let Operand::Value(read, _) = *operand
                && is_same(self.shape(read), op.shape)
            {
                return self.op(read).shape;
            }
        }
        self.sizes.shape_id(op.shape)
    }
}

impl Op {
    #[inline]
    fn arg_range(&self) -> Range<usize> {
        self.first_arg as usize..(self.first_arg + self.arg_count) as usize
    }
}

impl Structure {
    /// About the host memory that it takes.
    pub fn host_bytes(&self) -> usize {
        size_of_val(&self.ops[..]) + size_of_val(&self.args[..]) + size_of_val(&self.literals[..])
    }
}

impl Sizes {
    /// About the host memory that they take.
    pub fn host_bytes(&self) -> usize {
        self.shapes.len() * size_of::<Dims>() + self.views.len() * size_of::<View>()
    }

    fn shape_id(&mut self, shape: &[usize]) -> ShapeId {
        let known = self.shapes.get_index_of(shape);
        ShapeId::new(known.unwrap_or_else(|| self.shapes.insert_full(Dims::from_slice(shape)).0))
    }

    fn view_id(&mut self, Layout { shape, strides, .. }: &Layout) -> ViewId {
        let known = self.views.get_index_of(&ViewKey(shape, strides));
        let new =
            || self.views.insert_full(View { shape: Dims::from_slice(shape), strides: Strides::from_slice(strides) }).0;
        ViewId::new(known.unwrap_or_else(new))
    }
}

/// Every window is hashed, so this takes a word for each item: what tells most structures apart.
impl Hash for Structure {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for op in &self.ops {
            let map = if let OpKind::Primitive(Primitive::Map(map)) = op.kind { map as u64 + 1 } else { 0 };
            state.write_u64((op.shape.index() as u64) << 32 | map << 16 | (op.dtype as u64) << 8 | op.demand as u64);
        }
        for arg in &self.args {
            state.write_usize(arg.value().map_or(usize::MAX, ValueId::index));
        }
    }
}

impl PartialEq for Sizes {
    fn eq(&self, other: &Sizes) -> bool {
        self.shapes.as_slice() == other.shapes.as_slice() && self.views.as_slice() == other.views.as_slice()
    }
}

impl Eq for Sizes {}

impl Hash for Sizes {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.shapes.as_slice(), self.views.as_slice()).hash(state);
    }
}

impl Hash for View {
    fn hash<H: Hasher>(&self, state: &mut H) {
        ViewKey(&self.shape, &self.strides).hash(state);
    }
}

/// Every view that is recorded is hashed, so this takes a word for each axis.
impl Hash for ViewKey<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        for (&len, &stride) in self.0.iter().zip(self.1) {
            state.write_usize(len.rotate_left(usize::BITS / 2) ^ stride.cast_unsigned());
        }
    }
}

impl Equivalent<View> for ViewKey<'_> {
    #[inline]
    fn equivalent(&self, view: &View) -> bool {
        is_same(self.0, &view.shape) && self.1.iter().zip(&view.strides).all(|(own, other)| own == other)
    }
}

/// Pushes an item, and returns its place.
#[inline]
fn append<T>(items: &mut Vec<T>, item: T) -> usize {
    items.push(item);
    items.len() - 1
}
