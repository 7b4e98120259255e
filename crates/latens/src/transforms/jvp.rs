//! Derivatives in forward mode.

use std::borrow::Borrow;

use latens_ir::Site;
use latens_runtime::call::within;

use super::structure::{Pattern, members, parameters, rebuilt, replace};
use crate::grad::{ForwardSession, with_positive_zeros};
use crate::record::is_shaped_by_data;
use crate::{Params, Result, Tensor};

/// The results of `function` at `x`, and their derivatives in the direction `dx`, which has the names and the shapes
/// of `x`. It keeps no tape, so its memory does not grow with the number of steps.
///
/// ```
/// # use latens::{Device, Tensor, jvp};
/// # let device = Device::auto()?;
/// let (x, dx) = (Tensor::new([1.0, 2.0], &device)?, Tensor::new([1.0, 10.0], &device)?);
/// let (y, dy) = jvp(&x, &dx, |x| x.square())?;
/// assert_eq!((y.to_vec::<f64>()?, dy.to_vec::<f64>()?), (vec![1.0, 4.0], vec![2.0, 40.0]));
/// # latens::Result::<()>::Ok(())
/// ```
#[track_caller]
pub fn jvp<X: Params + ?Sized, Y: Params + Clone>(
    x: &X,
    dx: &(impl Params + ?Sized),
    function: impl FnOnce(&X) -> Result<Y>,
) -> Result<(Y, Y)> {
    let site = Site::here("jvp");
    let (primals, tangents) = within(site, || Ok((parameters(x)?, Pattern::of(x)?.matched(dx, "tangent")?)))?;
    let session = ForwardSession::open();
    let duals = primals.into_iter().zip(tangents).map(|(primal, tangent)| match tangent {
        Some(tangent) => session.dual(&primal.tensor, tangent),
        None => primal.tensor,
    });
    let mut y = function(rebuilt(x, duals).borrow())?;
    within(site, || {
        let split = |result: &Tensor| {
            let [primal, tangent] = session.split(result)?;
            Ok([primal, if is_shaped_by_data(&[result]) { with_positive_zeros(&tangent)? } else { tangent }])
        };
        let pairs = members(&y)?.iter().map(|result| split(&result.tensor)).collect::<Result<Vec<_>>>()?;
        let mut dy = y.clone();
        replace(&mut dy, pairs.iter().map(|[_, tangent]| tangent.clone()));
        replace(&mut y, pairs.into_iter().map(|[primal, _]| primal));
        Ok((y, dy))
    })
}
