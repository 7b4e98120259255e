//! Derivatives in reverse mode.

use std::borrow::Borrow;

use latens_ir::{Site, ensure};
use latens_runtime::call::within;

use super::structure::{Member, Pattern, members, parameters, rebuilt, replace};
use crate::grad::{Gradient, Recording, Session, with_positive_zeros};
use crate::record::{is_shaped_by_data, op};
use crate::{Params, Result, Tensor};

/// The value of `function` at `params`, which must be one float, and its gradient for each of them.
///
/// A parameter that the value does not depend on gets zeros. Calls nest, for higher derivatives. An op that
/// has no gradient is an error that names it, if one is needed through it.
///
/// ```
/// # use latens::{Device, Tensor};
/// let x = Tensor::new([1.0, 2.0], &Device::auto()?)?;
/// let (value, gradient) = latens::value_and_grad(&x, |x| x.square()?.sum(..))?;
/// assert_eq!((value.item::<f64>()?, gradient.to_vec::<f64>()?), (5.0, vec![2.0, 4.0]));
/// # latens::Result::<()>::Ok(())
/// ```
#[track_caller]
pub fn value_and_grad<P: Params + ?Sized>(
    params: &P,
    function: impl FnOnce(&P) -> Result<Tensor>,
) -> Result<(Tensor, P::Grads)> {
    differentiate(Site::here("value_and_grad"), params, function)
}

/// The gradient of [`value_and_grad`] alone.
///
/// ```
/// # use latens::{Device, Tensor, grad};
/// let x = Tensor::new(2.0, &Device::auto()?)?;
/// let second = grad(&x, |x| grad(x, |x| x.pow(3)))?;
/// assert_eq!(second.item::<f64>()?, 12.0);
/// # latens::Result::<()>::Ok(())
/// ```
#[track_caller]
pub fn grad<P: Params + ?Sized>(params: &P, function: impl FnOnce(&P) -> Result<Tensor>) -> Result<P::Grads> {
    differentiate(Site::here("grad"), params, function).map(|(_, grads)| grads)
}

fn differentiate<P: Params + ?Sized>(
    site: Site,
    params: &P,
    function: impl FnOnce(&P) -> Result<Tensor>,
) -> Result<(Tensor, P::Grads)> {
    let (value, Trace { parameters, recording, is_shaped_by_data }) = trace(site, params, function)?;
    let seed = within(site, || {
        let dtype = value.dtype();
        ensure!(dtype.is_float(), DType, "the function gave {dtype}, but must give one float");
        op("grad", [&value.detach()?], Ok(dtype), |[value]| {
            let shape = value.shape()?;
            ensure!(value.size()? == 1, Shape, "the function gave shape {shape:?}, but must give one float; sum it");
            value.ones_like()
        })
    })?;
    let grads = recording.into_backward(site, vec![Some(seed.into())])?;
    let grads = finished(site, grads, &parameters, is_shaped_by_data)?;
    Ok((value, rebuilt(params, grads).into()))
}

/// The results of `function` at `x`, and the map from their cotangents to those of `x`.
///
/// ```
/// # use latens::{Device, Tensor, vjp};
/// # let device = Device::auto()?;
/// let (y, pullback) = vjp(&Tensor::new([1.0, 2.0], &device)?, |x| x.square())?;
/// assert_eq!(y.to_vec::<f64>()?, [1.0, 4.0]);
/// assert_eq!(pullback.apply(&Tensor::new([1.0, 10.0], &device)?)?.to_vec::<f64>()?, [2.0, 40.0]);
/// # latens::Result::<()>::Ok(())
/// ```
#[track_caller]
pub fn vjp<X: Params + ?Sized, Y: Params>(x: &X, function: impl FnOnce(&X) -> Result<Y>) -> Result<(Y, Pullback<X>)> {
    let site = Site::here("vjp");
    let (y, mut trace) = trace(site, x, function)?;
    // The caller may keep many pullbacks.
    trace.recording.shrink();
    let results = within(site, || Pattern::of(&y))?;
    Ok((y, Pullback { x: x.to_owned(), results, trace }))
}

/// The second result of [`vjp`]. It keeps what the backward pass needs, until it is dropped.
pub struct Pullback<X: Params + ?Sized> {
    x: X::Owned,
    results: Pattern,
    trace: Trace,
}

impl<X: Params + ?Sized> Pullback<X> {
    /// The cotangent of `x`, for a cotangent `dy` with the names and the shapes of the results. What `dy` has for
    /// results that are no floats is not read.
    #[track_caller]
    pub fn apply(&self, dy: &(impl Params + ?Sized)) -> Result<X::Grads> {
        let site = Site::here("Pullback::apply");
        let seeds = within(site, || self.results.matched(dy, "cotangent"))?;
        Ok(rebuilt::<X>(self.x.borrow(), self.trace.backward(site, seeds)?).into())
    }
}

impl<X: Params + ?Sized> std::fmt::Debug for Pullback<X> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pullback").finish_non_exhaustive()
    }
}

/// One run of a function, on a tape.
pub struct Trace {
    pub parameters: Vec<Member>,
    recording: Recording,
    /// Whether a result comes from a tensor whose shape depends on data.
    is_shaped_by_data: bool,
}

pub fn trace<X: Params + ?Sized, Y: Params>(
    site: Site,
    x: &X,
    function: impl FnOnce(&X) -> Result<Y>,
) -> Result<(Y, Trace)> {
    let parameters = within(site, || parameters(x))?;
    let session = Session::open();
    let watch = |member: &Member| if member.varies() { session.watch(&member.tensor) } else { member.tensor.clone() };
    let watched = Vec::from_iter(parameters.iter().map(watch));
    let mut y = function(rebuilt(x, watched.iter().cloned()).borrow())?;
    let results = within(site, || {
        let results = Vec::from_iter(members(&y)?.into_iter().map(|member| member.tensor));
        replace(&mut y, results.iter().map(|result| session.strip(result)).collect::<Result<Vec<_>>>()?);
        Ok(results)
    })?;
    let is_shaped_by_data = is_shaped_by_data(&Vec::from_iter(&results));
    Ok((y, Trace { parameters, recording: session.close(&watched, &results), is_shaped_by_data }))
}

impl Trace {
    /// The gradient of each parameter, from the cotangent of each result that has one.
    pub fn backward(&self, site: Site, seeds: Vec<Option<Tensor>>) -> Result<Vec<Tensor>> {
        let seeds = seeds.into_iter().map(|seed| seed.map(Gradient::from)).collect();
        finished(site, self.recording.backward(site, seeds)?, &self.parameters, self.is_shaped_by_data)
    }
}

/// Each gradient with its parameter's dtype and sharding.
fn finished(
    site: Site,
    grads: Vec<Option<Gradient>>,
    parameters: &[Member],
    is_shaped_by_data: bool,
) -> Result<Vec<Tensor>> {
    let finish = |(grad, Member { tensor: parameter, .. }): (Option<Gradient>, &Member)| {
        let grad = grad.map_or_else(|| parameter.zeros_like(), |grad| grad.tensor.cast(parameter.dtype()))?;
        let grad = if is_shaped_by_data { with_positive_zeros(&grad)? } else { grad };
        match parameter.mesh().zip(parameter.placements()) {
            Some((mesh, placements)) => grad.distribute(mesh, placements),
            None => Ok(grad),
        }
    };
    within(site, || grads.into_iter().zip(parameters).map(finish).collect())
}
