//! Applies a primitive: checks its shapes, then computes it on the host or records it.

use latens_cpu::{HOST_ELEMENTS, HostLanes};
use latens_ir::layout::{broadcast_shapes, numel};
use latens_ir::{DType, Error, Layout, MapOp, Primitive, Result};
use latens_plan::Operand;
use smallvec::SmallVec;

use super::device::Device;
use super::recorder::{self, Op};
use super::value::{Placed, Provenance, Source, Value};
use crate::graph::NodeOperand;
use crate::level::AsyncLevel;

/// An operand of a primitive.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// A tensor whose shape is known.
    Value(&'a Value),
    /// Another view of such a tensor's node, which saves making a tensor of it. See [`Value::view`].
    View(&'a Value, &'a Layout),
    /// The bits of a scalar.
    Scalar(u64, DType),
    /// The bits of a constant that never changes, so that kernels can have it compiled in.
    Literal(u64, DType),
}

/// A check that a result depends on. If `bad` is true anywhere, the result fails while running.
pub struct Guard<'a> {
    /// A `Bool` tensor.
    pub bad: &'a Value,
    /// Integers of the same shape. The least of them at a bad place goes to `describe`.
    pub payload: &'a Value,
    /// Makes the error.
    pub describe: Box<dyn FnOnce(i64) -> Error + Send>,
}

/// The operands of an op, as its shape rule and the recorder need them.
#[derive(Default)]
struct Operands<'a> {
    shapes: SmallVec<[&'a [usize]; 3]>,
    nodes: SmallVec<[NodeOperand<'a>; 3]>,
    has_unknown_elements: bool,
    is_shaped_by_data: bool,
}

impl<'a> Input<'a> {
    /// Its shape, and what the recorder takes for it. See [`operand`] for `as_scalar`.
    #[inline(always)]
    fn resolve(self, as_scalar: bool) -> Result<(&'a [usize], NodeOperand<'a>)> {
        Ok(match self {
            Self::Scalar(bits, dtype) => (&[], Operand::Scalar(bits, dtype)),
            Self::Literal(bits, dtype) => (&[], Operand::Literal(bits, dtype)),
            Self::View(value, layout) => {
                let placed = value.placed()?;
                (&layout.shape, Operand::Value(&placed.node, Some(layout).filter(|_| !placed.is_filled_by(layout))))
            }
            Self::Value(value) => {
                let placed = value.placed()?;
                (placed.shape(), operand(placed, as_scalar))
            }
        })
    }

    #[inline]
    fn is_known(self) -> bool {
        match self {
            Self::Scalar(..) | Self::Literal(..) => true,
            Self::Value(value) => value.is_known(),
            Self::View(..) => false,
        }
    }

    #[inline]
    fn is_shaped_by_data(self) -> bool {
        matches!(self, Self::Value(value) | Self::View(value, _) if value.is_shaped_by_data())
    }
}

impl<'a> Operands<'a> {
    #[inline]
    fn add(&mut self, primitive: Primitive, inputs: &[Input<'a>]) -> Result<()> {
        for (at, input) in inputs.iter().enumerate() {
            let (shape, node) = input.resolve(primitive.takes_scalar(at))?;
            self.has_unknown_elements |= !input.is_known();
            self.is_shaped_by_data |= input.is_shaped_by_data();
            self.shapes.push(shape);
            self.nodes.push(node);
        }
        Ok(())
    }
}

impl<'a> Guard<'a> {
    fn resolve(self) -> Result<recorder::Guard<'a>> {
        let operands = [operand(self.bad.placed()?, true), operand(self.payload.placed()?, true)];
        Ok(recorder::Guard { shape: self.bad.shape()?, operands, describe: self.describe })
    }
}

impl Value {
    /// Applies a `primitive` with one result on `device`, converting its operands to `compute`. `fill` is the shape
    /// to broadcast the result to.
    pub fn apply(
        device: &Device,
        primitive: Primitive,
        compute: DType,
        inputs: &[Input],
        fill: Option<&[usize]>,
        guard: Option<Guard>,
    ) -> Result<Value> {
        let mut operands = Operands::default();
        operands.add(primitive, inputs)?;
        let shape = primitive.shape(&operands.shapes, fill)?;
        let dtype = primitive.result_dtype(compute);
        let provenance = Provenance {
            is_update: primitive == Primitive::UpdateSlice,
            is_shaped_by_data: operands.is_shaped_by_data,
        };
        if !operands.has_unknown_elements
            && guard.is_none()
            && numel(&shape) <= HOST_ELEMENTS
            && device.host_compute()
            && let Some(lanes) = compute_on_host(primitive, compute, inputs, &shape)
        {
            return Ok(Value { provenance, ..Value::known(device, dtype, shape, lanes?) });
        }
        let guard = guard.map(Guard::resolve).transpose()?;
        let op = Op { primitive, compute, operands: &operands.nodes, results: &[(shape, dtype)], guard };
        let mut value = Value::recorded(device, || device.admit().op(op).pop().expect("it has a result"))?;
        value.provenance = provenance;
        Ok(value)
    }

    /// The same for a primitive with any number of results.
    pub fn apply_all(
        device: &Device,
        primitive: Primitive,
        compute: DType,
        inputs: &[Input],
        fill: Option<&[usize]>,
        guard: Option<Guard>,
    ) -> Result<Vec<Value>> {
        let mut operands = Operands::default();
        operands.add(primitive, inputs)?;
        let results = primitive.results(compute, &operands.shapes, fill)?;
        let guard = guard.map(Guard::resolve).transpose()?;
        let op = Op { primitive, compute, operands: &operands.nodes, results: &results, guard };
        let mut values = Vec::new();
        Value::recorded(device, || {
            let handles = device.admit().op(op);
            values.extend(handles.iter().map(|node| Value::whole(device, node.clone())));
            handles[0].clone()
        })?;
        Ok(values)
    }

    /// The `part` of an `Iota` or a `Random` of `shape`, whose `I64` operands are `scalars`.
    pub fn generate(
        device: &Device,
        source: Primitive,
        dtype: DType,
        scalars: &[u64],
        shape: &[usize],
        part: &Layout,
    ) -> Result<Value> {
        Value::recorded(device, || device.admit().part(source, dtype, shape, scalars, part))
    }

    /// The tensor of `shape` that has `parts` side by side along `axis`, converted to `dtype`. They are values or views,
    /// and fill it. None is empty.
    pub fn join(device: &Device, dtype: DType, shape: &[usize], axis: usize, parts: &[Input]) -> Result<Value> {
        let mut provenance = Provenance { is_update: true, is_shaped_by_data: false };
        let mut operands = SmallVec::<[_; 4]>::with_capacity(parts.len());
        for &part in parts {
            let (shape, operand) = part.resolve(true)?;
            provenance.is_shaped_by_data |= part.is_shaped_by_data();
            operands.push((operand, shape[axis]));
        }
        let mut value = Value::recorded(device, || device.admit().join(dtype, shape, axis, &operands))?;
        value.provenance = provenance;
        Ok(value)
    }

    /// Itself, with the last `moved` elements along `axis` first. They are some of them but not all, and it is not empty.
    pub fn roll(&self, axis: usize, moved: usize) -> Result<Value> {
        let placed = self.placed()?;
        let shape = placed.shape();
        let rest = shape[axis] - moved;
        // Two parts that their readers cannot be cut along would have to be written out.
        if !latens_plan::can_cut(shape, axis) {
            let rotate = || self.device.admit().rotate(self.dtype, shape, axis, operand(placed, false), rest);
            let mut value = Value::recorded(&self.device, rotate)?;
            value.provenance.is_shaped_by_data = self.is_shaped_by_data();
            return Ok(value);
        }
        let mut head = placed.full_layout().into_owned();
        let mut tail = head.clone();
        head.shape[axis] = rest;
        tail.shape[axis] = moved;
        tail.offset = tail.offset.wrapping_add_signed(rest as isize * tail.strides[axis]);
        Value::join(&self.device, self.dtype, shape, axis, &[Input::View(self, &tail), Input::View(self, &head)])
    }

    /// As [`apply`](Self::apply) for a map, in the quick way that suits most: on this value and others of its device that
    /// broadcast with it. Whatever is unusual gives `None`.
    pub fn try_map<const N: usize>(&self, op: MapOp, compute: DType, inputs: &[Input; N]) -> Option<Value> {
        let mut operands = [const { Operand::Literal(0, DType::Bool) }; N];
        let mut shape = self.seen().filter(|placed| placed.node.known.is_none())?.shape();
        let mut wider;
        for (resolved, input) in operands.iter_mut().zip(inputs) {
            let own;
            (*resolved, own) = self.plain_operand(*input)?;
            if !broadcasts(own, shape) {
                wider = broadcast_shapes(shape, own).ok()?;
                shape = &wider;
            }
        }
        let device = Some(&self.device).filter(|device| device.async_level() != AsyncLevel::Sync)?;
        let node = device.admit().map(op, compute, shape, &operands);
        Some(Value::whole(device, node))
    }

    /// An operand of a map beside this value, with its shape, if it needs no special care.
    #[inline(always)]
    fn plain_operand<'a>(&self, input: Input<'a>) -> Option<(NodeOperand<'a>, &'a [usize])> {
        match input {
            Input::Scalar(bits, dtype) => Some((Operand::Scalar(bits, dtype), &[])),
            Input::Literal(bits, dtype) => Some((Operand::Literal(bits, dtype), &[])),
            Input::Value(value) => {
                let placed = value.seen().filter(|_| value.device == self.device && !value.is_shaped_by_data())?;
                Some((operand(placed, true), placed.shape()))
            }
            Input::View(..) => None,
        }
    }

    /// Makes this the result of `op` on itself and `other`, if that can be recorded with no new node: a
    /// chain of ops on a temporary then allocates nothing. `op` must work in this dtype, and give it.
    #[inline]
    pub fn try_update(&mut self, op: MapOp, other: Input, is_first: bool) -> bool {
        let Source::Placed(Placed { node, view: None }) = &self.source else { return false };
        let Some((other, _)) = self.plain_operand(other).filter(|(_, shape)| broadcasts(shape, &node.shape)) else {
            return false;
        };
        let own = Operand::Value(&**node, None);
        node.is_unshared()
            && self.device.async_level() != AsyncLevel::Sync
            && self.device.admit().map_over(node, op, &if is_first { [own, other] } else { [other, own] })
    }

    /// The same elements, row-major in a node of their own.
    pub fn copy(&self) -> Result<Value> {
        Value::apply(&self.device, Primitive::Map(MapOp::Copy), self.dtype, &[Input::Value(self)], None, None)
    }
}

/// Whether `shape` broadcasts to `whole`.
#[inline]
fn broadcasts(shape: &[usize], whole: &[usize]) -> bool {
    shape.len() <= whole.len()
        && shape.iter().rev().zip(whole.iter().rev()).all(|(len, other)| len == other || *len == 1)
}

/// With `as_scalar`, a single known element becomes a kernel argument, which saves its upload.
#[inline]
fn operand(placed: &Placed, as_scalar: bool) -> NodeOperand<'_> {
    match &placed.node.known {
        Some(lanes) if as_scalar && numel(placed.shape()) == 1 => {
            Operand::Scalar(lanes[placed.layout().map_or(0, |layout| layout.offset)], placed.node.dtype)
        }
        _ => Operand::Value(&placed.node, placed.layout()),
    }
}

/// The result of a primitive whose every back end would give the same bits.
fn compute_on_host(
    primitive: Primitive,
    compute: DType,
    inputs: &[Input],
    shape: &[usize],
) -> Option<Result<HostLanes>> {
    let lanes = |input: &Input| match *input {
        Input::Scalar(bits, dtype) | Input::Literal(bits, dtype) => Some((dtype, [bits; HOST_ELEMENTS])),
        Input::Value(value) => Some((value.dtype, value.seen()?.known(shape)?)),
        Input::View(..) => None,
    };
    match primitive {
        Primitive::Iota => Some(Ok(std::array::from_fn(|at| at as u64))),
        Primitive::Map(op) if op.is_exact() => {
            Some(latens_cpu::evaluate(op, compute, &inputs.iter().map(lanes).collect::<Option<SmallVec<[_; 3]>>>()?))
        }
        _ => None,
    }
}
