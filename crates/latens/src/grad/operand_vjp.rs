//! The rule that gives one operand's cotangent. Most ops are maps, whose rules allocate nothing.

use std::sync::Arc;

use latens_ir::{MapOp, Primitive};
use smallvec::SmallVec;

use super::Cotangent;
use crate::record::{Apply, Constant, Input};
use crate::{DType, Result, Tensor};

type Closure = dyn Fn(&Tensor) -> Result<Cotangent> + Send + Sync;

#[derive(Clone)]
pub enum OperandVjp {
    /// The gradient itself.
    Same,
    /// A function of the dtype to work in, the gradient, and the tensors that are kept.
    Formula {
        formula: fn(DType, &Tensor, &[Tensor]) -> Result<Tensor>,
        wide: DType,
        kept: SmallVec<[Tensor; 1]>,
    },
    /// The gradient times a scalar, or over one.
    Scale {
        op: MapOp,
        wide: DType,
        scalar: Constant,
    },
    Closure(Arc<Closure>),
}

impl OperandVjp {
    pub fn new(rule: impl Fn(&Tensor) -> Result<Cotangent> + Send + Sync + 'static) -> OperandVjp {
        Self::Closure(Arc::new(rule))
    }

    /// That of an op with no gradient.
    pub fn missing() -> OperandVjp {
        Self::new(|_| Err(super::no_rule()))
    }

    #[inline]
    pub fn apply(&self, grad: &Tensor) -> Result<Cotangent> {
        match *self {
            Self::Same => Ok(Cotangent::Dense(grad.clone())),
            Self::Formula { formula, wide, ref kept } => formula(wide, grad, kept).map(Cotangent::Dense),
            Self::Scale { op, wide, scalar } => {
                let inputs = [Input::Tensor(grad), Input::Constant(scalar)];
                Apply::new(Primitive::Map(op), wide).to(&inputs).map(Cotangent::Dense)
            }
            Self::Closure(ref rule) => rule(grad),
        }
    }
}
