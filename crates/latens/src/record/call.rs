//! Public calls: the user's line, the checks on their inputs, and bodies that must wait for a shape.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use latens_ir::{Site, ensure, err};
use latens_runtime::call::within;
use latens_runtime::{HostArray, Value};
use smallvec::SmallVec;

use crate::tensor::Repr;
use crate::{AsyncLevel, DType, Result, Tensor, batch, complex, grad};

/// Records an op, given inputs whose shapes are known and the arrays that it asked for. It may run on the
/// worker, and again for a gradient, so it must use no other tensor or device.
pub type Body = Arc<dyn Fn(&[Tensor], Vec<HostArray>) -> Result<Vec<Tensor>> + Send + Sync>;

/// Runs `body` as the public call `name`: what it records, and its errors, get the caller's line.
#[track_caller]
#[inline]
pub fn call<T>(name: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    within(Site::here(name), body)
}

/// The public op `name`, whose result has `dtype`. See [`Body`] for what `body` may do.
#[track_caller]
#[inline]
pub fn op<const N: usize>(
    name: &'static str,
    inputs: [&Tensor; N],
    dtype: Result<DType>,
    body: impl Fn([&Tensor; N]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let site = Site::here(name);
    match at_once(site, inputs, dtype, &body)? {
        Break(result) => Ok(result),
        Continue(dtype) => later(site, inputs, dtype, Box::new(body)),
    }
}

type OpBody<const N: usize> = dyn Fn([&Tensor; N]) -> Result<Tensor> + Send + Sync;

/// The result of an op, or else its dtype if it has to wait. The body is dynamic, so that it is compiled only once.
#[inline(never)]
fn at_once<const N: usize>(
    site: Site,
    inputs: [&Tensor; N],
    dtype: Result<DType>,
    body: &OpBody<N>,
) -> Result<ControlFlow<Tensor, DType>> {
    within(site, || {
        let is_ordinary = are_ordinary(&inputs) && dtype.as_ref().is_ok_and(|dtype| !dtype.is_complex());
        let must_wait = !is_ordinary && must_wait(site.op, &inputs, &dtype)?;
        let dtype = dtype?;
        if must_wait {
            return Ok(Continue(dtype));
        }
        let result = body(inputs)?.checked()?;
        debug_assert_eq!(result.dtype(), dtype, "{} promised another dtype", site.op);
        if is_ordinary { Ok(result) } else { grad::distinct(result, &inputs) }.map(Break)
    })
}

#[inline(never)]
fn later<const N: usize>(site: Site, inputs: [&Tensor; N], dtype: DType, body: Box<OpBody<N>>) -> Result<Tensor> {
    let body = move |inputs: &[Tensor], _| Ok(vec![body(std::array::from_fn(|at| &inputs[at]))?]);
    within(site, || Ok(defer(&inputs, &[], &[dtype], body)?.swap_remove(0)))
}

/// Whether all are plain, on one device, and of shapes that never depended on data.
#[inline]
fn are_ordinary(inputs: &[&Tensor]) -> bool {
    inputs.iter().all(|input| {
        input.plain_value().is_some_and(|value| !value.is_shaped_by_data() && input.device() == inputs[0].device())
    })
}

/// Checks the inputs of the op `name`. Returns whether it has to go through [`defer`].
#[inline(never)]
fn must_wait(name: &str, inputs: &[&Tensor], dtype: &Result<DType>) -> Result<bool> {
    let is_known = admit(inputs)?;
    let dtype = dtype.clone()?;
    let is_complex = complex::admit(name, inputs)? || dtype.is_complex();
    Ok(!is_known || is_shaped_by_data(inputs) || (is_complex && !complex::are_plain(inputs)))
}

/// As [`op`], for any number of inputs, at least one, and `M` results.
#[track_caller]
pub fn op_many<const M: usize>(
    name: &'static str,
    inputs: &[&Tensor],
    dtypes: Result<[DType; M]>,
    body: impl Fn(&[Tensor]) -> Result<[Tensor; M]> + Send + Sync + 'static,
) -> Result<[Tensor; M]> {
    many(Site::here(name), inputs, dtypes, Box::new(body))
}

type ManyBody<const M: usize> = dyn Fn(&[Tensor]) -> Result<[Tensor; M]> + Send + Sync;

#[inline(never)]
fn many<const M: usize>(
    site: Site,
    inputs: &[&Tensor],
    dtypes: Result<[DType; M]>,
    body: Box<ManyBody<M>>,
) -> Result<[Tensor; M]> {
    let name = site.op;
    within(site, || {
        let is_known = admit(inputs)?;
        let dtypes = dtypes?;
        let is_complex = complex::admit(name, inputs)? || dtypes.iter().any(|dtype| dtype.is_complex());
        let are_plain = inputs.iter().all(|input| input.plain_value().is_some());
        if is_known && !is_shaped_by_data(inputs) && (are_plain || !is_complex) {
            let mut results = body(&SmallVec::<[_; 4]>::from_iter(inputs.iter().copied().cloned()))?;
            for result in &mut results {
                result.check()?;
                if !are_plain {
                    *result = grad::distinct(result.clone(), inputs)?;
                }
            }
            return Ok(results);
        }
        let results = defer(inputs, &[], &dtypes, move |inputs, _| body(inputs).map(Vec::from))?;
        results.try_into().map_err(|_| err!(Internal, "{name} gave the wrong number of results"))
    })
}

/// Checks that no input has failed and that they can be used together. Returns whether all have shapes,
/// which it waits for if one is sharded.
pub fn admit(inputs: &[&Tensor]) -> Result<bool> {
    let is_beside_first = |input: &&Tensor| input.lone_value().is_some_and(|_| input.device() == inputs[0].device());
    if inputs.iter().all(is_beside_first) {
        return Ok(true);
    }
    let mut is_known = true;
    for input in inputs {
        input.check()?;
        is_known &= input.known_shape().is_some();
    }
    if let Some(mesh) = inputs.iter().find_map(|input| input.mesh()) {
        return inputs.iter().try_for_each(|input| mesh.admit(input)).map(|()| true);
    }
    for input in inputs {
        let (first, other) = (inputs[0].device(), input.device());
        ensure!(first == other, Device, "the tensors are on different devices, {first} and {other}; use to_device");
    }
    Ok(is_known)
}

/// Whether an op on `inputs` may be deferred at level 2, whatever the level is now.
#[inline]
pub fn is_shaped_by_data(inputs: &[&Tensor]) -> bool {
    inputs.iter().any(|input| input.first_value().is_shaped_by_data())
}

/// Records `body` to run once `inputs` have shapes and the elements of `arrays` are on the host. Its results
/// have `dtypes`.
pub fn defer(
    inputs: &[&Tensor],
    arrays: &[&Tensor],
    dtypes: &[DType],
    body: impl Fn(&[Tensor], Vec<HostArray>) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    Tensor::defer(inputs, arrays, dtypes, Arc::new(body))
}

impl Tensor {
    /// It must be a new result. An op on a sharded tensor is never deferred, so that needs no note.
    fn note_shaped_by_data(&mut self) {
        match &mut self.0 {
            Repr::Plain(value) => value.note_shaped_by_data(),
            Repr::Traced(traced) if !traced.inner.first_value().is_shaped_by_data() => {
                Arc::make_mut(traced).inner.note_shaped_by_data();
            }
            Repr::Traced(_) | Repr::Sharded(_) | Repr::Complex(_) => {}
        }
    }

    /// See [`defer`].
    pub(crate) fn defer(inputs: &[&Tensor], arrays: &[&Tensor], dtypes: &[DType], body: Body) -> Result<Vec<Tensor>> {
        inputs.iter().chain(arrays).try_for_each(|tensor| tensor.check())?;
        if inputs.iter().chain(arrays).any(|input| input.parts().is_some()) || dtypes.iter().any(|of| of.is_complex()) {
            return complex::defer(inputs, arrays, dtypes, body);
        }
        let (device, is_sharded) =
            (inputs[0].device(), inputs.iter().chain(arrays).any(|tensor| tensor.mesh().is_some()));
        ensure!(
            !arrays.iter().any(|array| array.is_mapped()),
            Shape,
            "the shape of this op's result depends on data, which differs for each example of vmap; use select, or a loop"
        );
        let is_mapped = inputs.iter().any(|input| input.is_mapped()) || !batch::open().is_empty();
        let is_at_hand = inputs.iter().all(|input| input.known_shape().is_some())
            && arrays.iter().all(|array| array.first_value().is_known());
        let runs_now = is_at_hand || is_sharded || is_mapped || device.async_level() != AsyncLevel::Deferred;
        let is_shaped_by_data = !arrays.is_empty() || is_shaped_by_data(inputs);
        if runs_now && !grad::is_opaque(inputs, is_shaped_by_data) {
            let fetch = |array: &&Tensor| array.unsharded(device)?.first_value().fetch();
            let arrays = arrays.iter().map(fetch).collect::<Result<Vec<_>>>()?;
            let owned = inputs.iter().map(|&input| input.shape().map(|_| input.clone())).collect::<Result<Vec<_>>>()?;
            let arrays = arrays.into_iter().map(|array| array.wait()?.into_array()).collect::<Result<_>>()?;
            let finish = |result: Tensor| {
                let mut result = grad::distinct(result.checked()?, inputs)?;
                if is_shaped_by_data {
                    result.note_shaped_by_data();
                }
                Ok(result)
            };
            return body(&owned, arrays)?.into_iter().map(finish).collect();
        }
        if inputs.iter().any(|input| matches!(input.0, Repr::Traced(_))) {
            return grad::defer(inputs, arrays, dtypes, body);
        }
        let expand = move |_: &latens_runtime::Device, inputs: &[Value], arrays| {
            let results = body(&Vec::from_iter(inputs.iter().cloned().map(Tensor::plain)), arrays)?;
            Ok(results.iter().map(|result| result.first_value().clone()).collect())
        };
        let [inputs, arrays] =
            [inputs, arrays].map(|all| Vec::from_iter(all.iter().map(|tensor| tensor.first_value())));
        Ok(Value::defer(&device.0, &inputs, &arrays, dtypes, Box::new(expand))?
            .into_iter()
            .map(Tensor::plain)
            .collect())
    }
}

/// An array of what `make` gives for each position, or its first error.
pub fn try_array<const N: usize>(make: impl FnMut(usize) -> Result<Tensor>) -> Result<[Tensor; N]> {
    let tensors = (0..N).map(make).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|at| tensors[at].clone()))
}
