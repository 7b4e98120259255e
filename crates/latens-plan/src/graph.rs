//! The dependency graph of one window.

use latens_ir::kernel::VECTOR;
use latens_ir::layout::numel;
use latens_ir::{DType, Dims, Layout, Primitive, Strides};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u16);

        impl $name {
            /// The id of entry number `index`.
            #[inline]
            pub fn new(index: usize) -> Self {
                Self(u16::try_from(index).expect("windows are capped well below 2^16 entries"))
            }

            /// The entry's number.
            #[inline]
            pub fn index(self) -> usize {
                self.0.into()
            }
        }
    };
}

id! {
    /// An op of a graph, and its result.
    ValueId
}
id! {
    /// A view that an op takes of an operand.
    ViewId
}
id! {
    /// A scalar operand.
    ScalarId
}

/// Where a value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OpKind {
    /// From outside the window.
    Input,
    /// From a primitive.
    Primitive(Primitive),
    /// No value: reports the least of the second operand where the first is true. Never pruned.
    Check,
    /// It repeats an earlier op.
    Same(ValueId),
    /// It will not run, because it failed or is no longer needed.
    Skipped,
}

/// How much a value is wanted outside the window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Demand {
    /// Nobody can see it.
    Unseen,
    /// It has a handle, which a cheap recipe can satisfy too.
    Held,
    /// It must be in memory.
    Written,
}

/// An operand, as a graph's builder and readers see it.
#[derive(Clone, Debug)]
pub enum Operand<V = ValueId, L = Layout> {
    /// The bits of a scalar.
    Scalar(u64, DType),
    /// The same, for a constant of the library's own, which is compiled into the kernel.
    Literal(u64, DType),
    /// A value, whole or through a view.
    Value(V, Option<L>),
}

impl<V, L> Operand<V, L> {
    /// The same operand, with its value named in another way.
    #[inline]
    pub fn rename<'a, W, M>(&'a self, value: impl FnOnce(&'a V) -> W, view: impl FnOnce(&'a L) -> M) -> Operand<W, M> {
        match self {
            &Self::Scalar(bits, dtype) => Operand::Scalar(bits, dtype),
            &Self::Literal(bits, dtype) => Operand::Literal(bits, dtype),
            Self::Value(name, layout) => Operand::Value(value(name), layout.as_ref().map(view)),
        }
    }
}

/// An operand, as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Arg {
    Absent,
    Scalar(ScalarId, DType),
    Literal(ScalarId, DType),
    Whole(ValueId),
    View(ValueId, ViewId),
}

impl Arg {
    pub fn value(self) -> Option<ValueId> {
        match self {
            Self::Whole(value) | Self::View(value, _) => Some(value),
            Self::Absent | Self::Scalar(..) | Self::Literal(..) => None,
        }
    }

    pub fn view(self) -> Option<ViewId> {
        if let Self::View(_, view) = self { Some(view) } else { None }
    }
}

/// One node of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Op {
    /// Where its value comes from.
    pub kind: OpKind,
    /// The dtype that its operands are converted to.
    pub compute: DType,
    /// How much its value is wanted.
    pub demand: Demand,
    pub(crate) shape: u16,
    pub(crate) args: [Arg; 3],
}

impl Op {
    /// The dtype of its value.
    pub fn dtype(&self) -> DType {
        match self.kind {
            OpKind::Primitive(primitive) => primitive.result_dtype(self.compute),
            _ => self.compute,
        }
    }

    /// The values that it reads.
    pub fn reads(&self) -> impl Iterator<Item = ValueId> + use<> {
        self.args.into_iter().filter_map(Arg::value)
    }

    pub(crate) fn args(&self) -> impl Iterator<Item = Arg> + use<> {
        self.args.into_iter().take_while(|arg| *arg != Arg::Absent)
    }
}

/// A layout without its offset.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub shape: Dims,
    pub strides: Strides,
    pub aligned: bool,
    /// The offset of a `Put`'s region that covers most of its base, since the plan copies around it.
    pub fixed_offset: Option<usize>,
}

/// How far to fuse. The runtime steps down this list when a kernel fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Fusion {
    /// As far as possible.
    #[default]
    Full,
    /// Each kernel has one result, so that its failure takes no unrelated value with it.
    OneResult,
    /// Each kernel has one op, so that it needs the least memory at once.
    OneOp,
}

/// Choices that the runtime makes for the planner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// See [`Fusion`].
    pub fusion: Fusion,
    /// Fuse no further once the results that a kernel must write take this many bytes.
    pub kernel_bytes: Option<usize>,
}

/// All that a plan depends on: a graph less its scalars and offsets.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Structure {
    /// The ops, each after its operands.
    pub ops: Vec<Op>,
    /// See [`Options`].
    pub options: Options,
    pub(crate) shapes: Vec<Dims>,
    pub(crate) views: Vec<View>,
    pub(crate) literals: Vec<u64>,
}

impl Structure {
    /// The op that makes `value`.
    #[inline]
    pub fn op(&self, value: ValueId) -> &Op {
        &self.ops[value.index()]
    }

    /// The shape of `value`.
    #[inline]
    pub fn shape(&self, value: ValueId) -> &[usize] {
        &self.shapes[usize::from(self.op(value).shape)]
    }

    /// The size of `value` in memory.
    pub fn bytes(&self, value: ValueId) -> usize {
        numel(self.shape(value)) * self.op(value).dtype().size()
    }

    /// Every value, in order.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = ValueId> + use<> {
        (0..self.ops.len()).map(ValueId::new)
    }

    /// The layout of an operand, less its offset.
    pub(crate) fn layout(&self, arg: Arg) -> Layout {
        match arg {
            Arg::Absent | Arg::Scalar(..) | Arg::Literal(..) => Layout::contiguous(&[]),
            Arg::Whole(value) => Layout::contiguous(self.shape(value)),
            Arg::View(_, view) => {
                let View { shape, strides, .. } = &self.views[view.index()];
                Layout { shape: shape.clone(), strides: strides.clone(), offset: 0 }
            }
        }
    }
}

/// The ops of one window, with their scalars and offsets.
#[derive(Debug, Default)]
pub struct Graph {
    /// The part that decides the plan.
    pub structure: Structure,
    pub(crate) scalars: Vec<u64>,
    pub(crate) offsets: Vec<usize>,
}

impl Graph {
    /// An empty graph with room for `ops` ops.
    pub fn with_capacity(ops: usize) -> Graph {
        let structure = Structure { ops: Vec::with_capacity(ops), ..Structure::default() };
        Graph { structure, scalars: Vec::with_capacity(ops), offsets: Vec::new() }
    }

    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        let Graph { structure: Structure { ops, options, shapes, views, literals }, scalars, offsets } = self;
        *options = Options::default();
        ops.clear();
        shapes.clear();
        views.clear();
        literals.clear();
        scalars.clear();
        offsets.clear();
    }

    /// Appends an op with up to three operands. Its value starts [`Demand::Unseen`].
    #[inline]
    pub fn push(
        &mut self,
        kind: OpKind,
        compute: DType,
        shape: &[usize],
        operands: &[Operand<ValueId, &Layout>],
    ) -> ValueId {
        let (mut args, whole) = ([Arg::Absent; 3], shape);
        for (index, (arg, operand)) in args.iter_mut().zip(operands).enumerate() {
            *arg = match *operand {
                Operand::Scalar(bits, dtype) => {
                    self.scalars.push(bits);
                    Arg::Scalar(ScalarId::new(self.scalars.len() - 1), dtype)
                }
                Operand::Literal(bits, dtype) => {
                    self.structure.literals.push(bits);
                    Arg::Literal(ScalarId::new(self.structure.literals.len() - 1), dtype)
                }
                Operand::Value(value, None) => Arg::Whole(value),
                Operand::Value(value, Some(Layout { shape, strides, offset })) => {
                    let aligned = offset.is_multiple_of(VECTOR);
                    let fixed_offset =
                        (index == 0 && kind == OpKind::Primitive(Primitive::Put) && 2 * numel(shape) > numel(whole))
                            .then_some(*offset);
                    self.structure.views.push(View {
                        shape: shape.clone(),
                        strides: strides.clone(),
                        aligned,
                        fixed_offset,
                    });
                    self.offsets.push(*offset);
                    Arg::View(value, ViewId::new(self.offsets.len() - 1))
                }
            };
        }
        let Structure { ops, shapes, .. } = &mut self.structure;
        let recent = shapes.iter().rev().take(8).position(|known| known.iter().eq(shape));
        let shape = recent.map(|age| shapes.len() - 1 - age).unwrap_or_else(|| {
            shapes.push(Dims::from_slice(shape));
            shapes.len() - 1
        });
        ops.push(Op { kind, compute, demand: Demand::Unseen, shape: shape as u16, args });
        ValueId::new(ops.len() - 1)
    }

    /// The operands of the op that makes `value`.
    pub fn operands(&self, value: ValueId) -> impl Iterator<Item = Operand> + '_ {
        self.structure.op(value).args().map(|arg| match arg {
            Arg::Scalar(scalar, dtype) => Operand::Scalar(self.scalar(scalar), dtype),
            Arg::Literal(at, dtype) => Operand::Literal(self.structure.literals[at.index()], dtype),
            Arg::Whole(value) => Operand::Value(value, None),
            Arg::View(value, view) => {
                Operand::Value(value, Some(Layout { offset: self.offset(view), ..self.structure.layout(arg) }))
            }
            Arg::Absent => unreachable!("`args` stops at the first absent operand"),
        })
    }

    /// Takes an op out of the graph. Nothing that stays may read it.
    pub fn skip(&mut self, value: ValueId) {
        self.replace(value, OpKind::Skipped);
        self.structure.ops[value.index()].demand = Demand::Unseen;
    }

    /// Turns an op into one that has no operands.
    pub fn replace(&mut self, value: ValueId, kind: OpKind) {
        let op = &mut self.structure.ops[value.index()];
        *op = Op { kind, compute: op.dtype(), args: [Arg::Absent; 3], ..*op };
    }

    /// The bits of a scalar operand.
    #[inline]
    pub fn scalar(&self, scalar: ScalarId) -> u64 {
        self.scalars[scalar.index()]
    }

    /// The offset of a view.
    #[inline]
    pub fn offset(&self, view: ViewId) -> usize {
        self.offsets[view.index()]
    }
}
