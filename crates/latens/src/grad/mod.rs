//! Derivatives, in reverse and in forward mode. Both are ordinary recorded ops, and both come from one VJP for each op.

mod cotangent;
mod deferred;
mod forward;
mod maps;
mod operand_vjp;
mod order;
mod own_rule;
mod products;
mod recording;
mod reverse;
mod rules;
mod scans;
mod support;
pub(crate) mod tangents;
mod tape;
mod total;
mod windows;

use latens_ir::err;

pub(crate) use self::cotangent::{Cotangent, Gradient, Place};
pub(crate) use self::deferred::{defer, is_opaque, with_positive_zeros};
pub(crate) use self::forward::{Forward, ForwardSession};
pub(crate) use self::maps::{gaussian, is_flat};
pub(crate) use self::own_rule::{
    Rule, Vjp, attach, attach_elementwise, distinct, keeping, link, moving, vjp, with_elementwise_formula,
    with_formula, with_moving_rule, with_rule, without_rule,
};
pub(crate) use self::products::slope_of_others;
pub(crate) use self::recording::Recording;
pub(crate) use self::reverse::{note_map, note_moves, note_update, note_view, record_on_tape};
pub(crate) use self::support::Reach;
pub(crate) use self::tape::{Session, Tape};
use crate::{Error, Result, Tensor};

impl Tensor {
    /// The same values, through which no gradient flows.
    ///
    /// ```
    /// # use latens::{Device, Tensor, grad};
    /// let x = Tensor::new(3.0, &Device::auto()?)?;
    /// assert_eq!(grad(&x, |x| Ok(x * x.detach()?))?.item::<f64>()?, 3.0);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn detach(&self) -> Result<Tensor> {
        self.map_parts(|part| part.untraced().clone().checked())
    }
}

fn no_rule() -> Error {
    err!(InvalidArgument, "this op has no gradient; detach its input or its result if none should flow through it")
}
