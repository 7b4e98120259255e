//! Applies a primitive: checks its shapes, then computes it on the host or records it.

use latens_cpu::{HOST_ELEMENTS, HostLanes};
use latens_ir::layout::numel;
use latens_ir::{DType, Error, Layout, MapOp, Primitive, Result};
use latens_plan::Operand;
use smallvec::SmallVec;

use crate::device::Device;
use crate::level::AsyncLevel;
use crate::recorder::NewOp;
use crate::value::{Placed, Source, Value};
use crate::window::NodeOperand;

/// An operand of a primitive.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// A tensor whose shape is known.
    Value(&'a Value),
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

impl Value {
    /// Applies `primitive` to up to three operands on `device`, converting them to `compute`.
    /// `fill` is the shape to broadcast the result to.
    #[inline]
    pub fn apply(
        device: &Device,
        primitive: Primitive,
        compute: DType,
        inputs: &[Input],
        fill: Option<&[usize]>,
        guard: Option<Guard>,
    ) -> Result<Value> {
        let mut shapes: [&[usize]; 3] = [&[]; 3];
        let mut operands = [const { Operand::Scalar(0, DType::Bool) }; 3];
        let mut all_known = guard.is_none();
        for (at, input) in inputs.iter().enumerate() {
            operands[at] = match *input {
                Input::Scalar(bits, dtype) => Operand::Scalar(bits, dtype),
                Input::Literal(bits, dtype) => Operand::Literal(bits, dtype),
                Input::Value(value) => {
                    let placed = value.placed()?;
                    (shapes[at], all_known) = (placed.shape(), all_known && placed.is_known());
                    operand(placed, matches!((primitive, at), (Primitive::Map(_), _) | (Primitive::Put, 1)))
                }
            };
        }
        let shape = primitive.shape(&shapes[..inputs.len()], fill)?;
        if all_known
            && numel(&shape) <= HOST_ELEMENTS
            && device.host_compute()
            && let Some(lanes) = compute_on_host(primitive, compute, inputs, &shape)
        {
            return Ok(Value::known(device, primitive.result_dtype(compute), shape, lanes?));
        }
        let guard = match guard {
            Some(Guard { bad, payload, describe }) => {
                Some((bad.shape()?.into(), [operand(bad.placed()?, true), operand(payload.placed()?, true)], describe))
            }
            None => None,
        };
        let op = NewOp { primitive, compute, shape, operands: &operands[..inputs.len()], guard };
        Value::recorded(device, || device.admit().op(op))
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
        let scalars: SmallVec<[_; 3]> = scalars.iter().map(|&bits| Operand::Scalar(bits, DType::I64)).collect();
        Value::recorded(device, || device.admit().part(source, dtype, shape, &scalars, part))
    }

    /// Makes this the result of `op` on itself and `other`, if that can be recorded with no new node: a
    /// chain of ops on a temporary then allocates nothing. `op` must work in this dtype, and give it.
    #[inline]
    pub fn try_update(&mut self, op: MapOp, other: Input, is_first: bool) -> bool {
        let Source::Placed(Placed { node, view: None }) = &self.source else { return false };
        let other = match other {
            Input::Scalar(bits, dtype) => Operand::Scalar(bits, dtype),
            Input::Literal(bits, dtype) => Operand::Literal(bits, dtype),
            Input::Value(value) => match value.seen().filter(|_| value.device == self.device) {
                Some(placed) if node.shape.ends_with(placed.shape()) => operand(placed, true),
                _ => return false,
            },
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
    };
    match primitive {
        Primitive::Iota => Some(Ok(std::array::from_fn(|at| at as u64))),
        Primitive::Map(op) if op.is_exact() => {
            Some(latens_cpu::evaluate(op, compute, &inputs.iter().map(lanes).collect::<Option<SmallVec<[_; 3]>>>()?))
        }
        _ => None,
    }
}
