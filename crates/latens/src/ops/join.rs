//! Tensors that are joined along an axis.

use latens_ir::layout::{MAX_RANK, check_shape, is_same, numel};
use latens_ir::{Dims, ensure, err};
use latens_runtime::{Input as Operand, Value};
use smallvec::SmallVec;

use super::index::gather;
use super::make::iota;
use crate::grad;
use crate::record::{Region, Source, View, call, op_many, with_axis};
use crate::traced::Transform;
use crate::{Axis, DType, Result, Tensor, Tensors};

/// Parts whose runs are no longer than this would each write only pieces of cache lines.
const NARROW: usize = 8;
/// The elements from which that matters.
const LARGE: usize = 1 << 14;

type Parts<'a> = SmallVec<[&'a Tensor; 4]>;

/// Joining.
impl Tensor {
    /// Joins tensors along an axis that they have.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let (a, b) = (Tensor::new([1, 2], &device)?, Tensor::new([3, 4], &device)?);
    /// assert_eq!(Tensor::concat([&a, &b], 0)?.to_vec::<i32>()?, [1, 2, 3, 4]);
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn concat<Form>(parts: impl Tensors<Form>, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        join("concat", parts.items(), move |parts, dtype| {
            let (first, axis) = (parts[0].shape()?, axis.among(parts[0].ndim()?)?);
            let mut total = 0_usize;
            for shape in parts.iter().map(Tensor::shape) {
                let shape = shape?;
                let fits =
                    shape.len() == first.len() && (0..shape.len()).all(|at| at == axis || shape[at] == first[at]);
                ensure!(
                    fits,
                    Shape,
                    "shapes {first:?} and {shape:?} cannot be joined along axis {axis}; their other axes must be equal"
                );
                total = total.saturating_add(shape[axis]);
            }
            let shape = with_axis(first, axis, total);
            check_shape(&shape)?;
            joined(&Parts::from_iter(parts), &shape, axis, dtype)
        })
    }

    /// Joins tensors of one shape along a new axis.
    ///
    /// ```
    /// # use latens::{Device, Tensor};
    /// # let device = Device::auto()?;
    /// let (a, b) = (Tensor::new([1, 2], &device)?, Tensor::new([3, 4], &device)?);
    /// assert_eq!(Tensor::stack([a, b], -1)?.to_string(), "[[1 3]\n [2 4]]");
    /// # latens::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn stack<Form>(parts: impl Tensors<Form>, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.number();
        join("stack", parts.items(), move |parts, dtype| {
            let (first, axis) = (parts[0].shape()?, axis.among(parts[0].ndim()? + 1)?);
            let mut shape = Dims::from_slice(first);
            shape.insert(axis, 1);
            let expand = |part: &Tensor| {
                let own = part.shape()?;
                ensure!(is_same(own, first), Shape, "shapes {first:?} and {own:?} differ; concat joins unequal parts");
                part.reshaped(&shape)
            };
            let parts = parts.iter().map(expand).collect::<Result<Vec<_>>>()?;
            shape[axis] = parts.len();
            check_shape(&shape)?;
            joined(&Parts::from_iter(&parts), &shape, axis, dtype)
        })
    }
}

/// The real `parts` side by side, under any transforms. `shape` is that of the whole.
pub fn joined(parts: &[&Tensor], shape: &[usize], axis: usize, dtype: DType) -> Result<Tensor> {
    let Some(transform) = Transform::innermost(parts.iter().copied()) else {
        return side_by_side(&Parts::from_iter(parts.iter().map(|part| part.live())), shape, axis, dtype);
    };
    let of_inner = || joined(&Parts::from_iter(parts.iter().map(|part| transform.below(part))), shape, axis, dtype);
    match transform {
        Transform::Batch(batch) => {
            let stacks = parts.iter().map(|part| batch.stack(part)).collect::<Result<Vec<_>>>()?;
            let shape = batch.ahead_of(shape);
            check_shape(&shape)?;
            Ok(batch.mark(joined(&Parts::from_iter(&stacks), &shape, axis + 1, dtype)?))
        }
        Transform::Forward(pass) => {
            let result = of_inner()?;
            let duals = Vec::from_iter(parts.iter().map(|part| (transform.below(part), pass.tangent(part))));
            let tangent = grad::tangents::of_join(&duals, axis, &result);
            Ok(pass.mark_linear(result, tangent))
        }
        Transform::Reverse(tape) => {
            let rules = regions(parts, shape, axis)?
                .into_iter()
                .map(|region| move |g: &Tensor| g.view(View::Slice(region.clone())));
            grad::note_moves(tape, parts.iter().copied().zip(rules), of_inner()?)
        }
    }
}

/// Where each part goes in the whole.
fn regions(parts: &[&Tensor], shape: &[usize], axis: usize) -> Result<Vec<Region>> {
    let mut end = 0;
    let next = |part: &&Tensor| {
        let len = part.shape()?[axis];
        end += len;
        Ok(Region::along(shape, axis, end - len, len))
    };
    parts.iter().map(next).collect()
}

/// No part has a mark.
fn side_by_side(parts: &[&Tensor], shape: &[usize], axis: usize, dtype: DType) -> Result<Tensor> {
    if let Some(joined) = Tensor::of_partial_sums(parts, shape, |parts| side_by_side(parts, shape, axis, dtype)) {
        return joined;
    }
    if numel(shape) >= LARGE && is_better_interleaved(parts, axis) {
        return interleave(parts, shape, axis, dtype);
    }
    let values = parts.iter().map(|part| part.plain_value().map(Operand::Value));
    let has_elements = |part: &&Tensor| part.known_shape().is_some_and(|shape| numel(shape) > 0);
    if let Some(values) = values.collect::<Option<SmallVec<[_; 4]>>>().filter(|_| parts.iter().all(has_elements)) {
        return Value::join(&parts[0].device().0, dtype, shape, axis, &values).map(Tensor::plain);
    }
    let home = parts.iter().find(|part| part.mesh().is_some()).unwrap_or(&parts[0]);
    let empty = Source::Empty.over(shape, dtype, *home)?;
    regions(parts, shape, axis)?
        .into_iter()
        .zip(parts)
        .try_fold(empty, |joined, (region, part)| joined.update_slice(region, part))
}

fn is_better_interleaved(parts: &[&Tensor], axis: usize) -> bool {
    let is_narrow = |part: &&Tensor| part.shape().is_ok_and(|shape| (1..=NARROW).contains(&numel(&shape[axis..])));
    // Equal parts are written by one kernel anyway.
    let are_equal = || parts.iter().all(|part| part.known_shape() == parts[0].known_shape());
    parts.len() <= 4 && parts.iter().all(is_narrow) && !are_equal()
}

/// Whether two parts of a tensor of `shape` may be interleaved, and its axis is so short that each is a few coordinates.
pub fn may_interleave(shape: &[usize], axis: usize) -> bool {
    numel(shape) >= LARGE && numel(&shape[axis..]) <= 2 * NARROW && shape[axis] <= 4
}

/// Joins parts in one pass, by choosing among them for each element of the result.
fn interleave(parts: &[&Tensor], shape: &[usize], axis: usize, dtype: DType) -> Result<Tensor> {
    let along = iota(&with_axis(&[1; MAX_RANK][..shape.len()], axis, shape[axis]), parts[0])?.broadcast_to(shape)?;
    let (mut joined, mut start) = (None, 0);
    for part in parts {
        let len = part.shape()?[axis];
        let spread = if len == 1 { part.broadcast_to(shape)? } else { gather(part, &(&along - start), axis, None)? }
            .cast(dtype)?;
        joined = Some(joined.map_or(Ok(spread.clone()), |before: Tensor| along.lt(start)?.select(before, spread))?);
        start += len;
    }
    joined.ok_or_else(|| err!(Internal, "there were no parts"))
}

/// The op `name` on one or more parts, whose promoted dtype `body` is given.
#[track_caller]
fn join(
    name: &'static str,
    parts: impl IntoIterator<Item: AsRef<Tensor>>,
    body: impl Fn(&[Tensor], DType) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    let parts = SmallVec::<[_; 4]>::from_iter(parts);
    let parts = Parts::from_iter(parts.iter().map(AsRef::as_ref));
    call(name, || {
        let dtype = parts.iter().map(|part| part.dtype()).reduce(DType::promote);
        let dtype = dtype.ok_or_else(|| err!(InvalidArgument, "there must be at least one tensor to join"))?;
        let [joined] =
            op_many(name, &parts, Ok([dtype]), move |parts| Ok([crate::complex::partwise(parts, dtype, &body)?]))?;
        Ok(joined)
    })
}
