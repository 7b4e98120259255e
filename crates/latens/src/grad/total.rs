//! The sum of the cotangents from all the ops that read one tensor.
//!
//! Its bits do not depend on when the parts that wait are added, since a deferred op takes the sum so far.

use std::ops::Range;

use latens_ir::layout::numel;
use latens_ir::{Dims, MapOp, Primitive};

use super::cotangent::{Cotangent, Flow, Gradient, Target};
use super::support::Union;
use crate::record::{Apply, Region, Source, View};
use crate::{DType, Result, Tensor};

/// A part of a tensor is small if it has at most one in so many of the elements. A pass of its own over it then costs
/// less than joining a fused pass over the whole.
const SMALL_SHARE: usize = 8;

pub fn is_small_part(part: usize, whole: usize) -> bool {
    part.saturating_mul(SMALL_SHARE) <= whole
}

/// The gradient of one tensor so far.
#[derive(Default)]
pub struct Total {
    sum: Option<Tensor>,
    /// What the sum is rounded to once it is complete. It is set by the first cotangent.
    dtype: Option<DType>,
    rare: Option<Box<Rare>>,
    is_everywhere: bool,
}

/// What only a total with a part or a support has.
struct Rare {
    shape: Option<Dims>,
    parts: Option<Parts>,
    support: Union,
}

/// Parts that do not overlap, and so can be put side by side.
struct Parts {
    /// What they all lie within.
    bounds: Vec<Range<usize>>,
    list: Vec<(Region, Tensor)>,
}

/// `cotangent` as one tensor of the target's shape. It may be in the widened dtype.
pub fn dense(cotangent: Cotangent, target: &Target) -> Result<Tensor> {
    let mut total = Total::default();
    total.add(cotangent.into(), target)?;
    Ok(total.take_unrounded()?.expect("something was added").tensor)
}

impl Total {
    pub fn add(&mut self, Flow { cotangent, support }: Flow, target: &Target) -> Result<()> {
        // An 8-bit float would round most gradients to zero.
        let dtype = *self.dtype.insert(target.dtype.computed());
        match cotangent {
            Cotangent::Dense(dense) => {
                self.is_everywhere |= support.is_none();
                if !self.is_everywhere {
                    self.rare(target).support.add(None, support);
                }
                self.add_parts()?;
                self.add_dense(target.conform(dense, target.shape.as_ref())?)
            }
            Cotangent::Part(region, part) => {
                self.rare(target).support.add(Some(&region), support);
                self.add_part(*region, target.conform(part, None)?.cast(dtype)?, target)
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sum.is_none() && self.rare.is_none()
    }

    /// The complete gradient.
    #[inline]
    pub fn take(&mut self) -> Result<Option<Gradient>> {
        let dtype = self.dtype;
        let Some((mut gradient, dtype)) = self.take_unrounded()?.zip(dtype) else { return Ok(None) };
        if gradient.tensor.dtype() != dtype {
            gradient.tensor = gradient.tensor.cast(dtype)?;
        }
        Ok(Some(gradient))
    }

    /// The sum so far, which may be in the widened dtype.
    #[inline]
    pub fn take_unrounded(&mut self) -> Result<Option<Gradient>> {
        if self.rare.is_some() {
            return self.take_with_support();
        }
        Ok(std::mem::take(self).sum.map(Gradient::from))
    }

    fn take_with_support(&mut self) -> Result<Option<Gradient>> {
        self.add_parts()?;
        let Total { sum: Some(tensor), rare, is_everywhere, .. } = std::mem::take(self) else { return Ok(None) };
        let support = rare.filter(|_| !is_everywhere).map(|rare| rare.support.finish(rare.shape, &tensor));
        Ok(Some(Gradient { support: support.transpose()?.flatten(), tensor }))
    }

    fn rare(&mut self, target: &Target) -> &mut Rare {
        let new = || Box::new(Rare { shape: target.shape.clone(), parts: None, support: Union::default() });
        self.rare.get_or_insert_with(new)
    }

    fn add_dense(&mut self, dense: Tensor) -> Result<()> {
        self.sum = Some(match self.sum.take() {
            Some(sum) => wide_sum(sum, dense)?,
            None => dense,
        });
        Ok(())
    }

    /// Adding each part to zeros of its own would take quadratic time over the slices of a loop.
    fn add_part(&mut self, region: Region, part: Tensor, target: &Target) -> Result<()> {
        let shape = target.shape.as_ref().expect("a slice is recorded on a known shape");
        let is_small = is_small_part(numel(&region.shape()), numel(shape));
        let bounds = bounds_of(&region);
        let overlaps =
            |parts: &Parts| parts.bounds.iter().zip(&bounds).all(|(a, b)| a.start < b.end && b.start < a.end);
        if self.rare(target).parts.as_ref().is_some_and(overlaps) || (is_small && self.sum.is_some()) {
            self.add_parts()?;
        }
        if let Some(sum) = self.sum.take_if(|_| is_small) {
            let sum = sum.cast(sum.dtype().widened())?;
            let inside = wide_sum(sum.view(View::Slice(region.clone()))?, part)?;
            self.sum = Some(sum.update_slice(region, &inside)?);
            return Ok(());
        }
        let parts = self.rare(target).parts.get_or_insert_with(|| Parts { bounds: bounds.clone(), list: Vec::new() });
        for (all, own) in parts.bounds.iter_mut().zip(bounds) {
            *all = all.start.min(own.start)..all.end.max(own.end);
        }
        parts.list.push((region, part));
        Ok(())
    }

    #[inline]
    fn add_parts(&mut self) -> Result<()> {
        if self.rare.is_some() { self.assemble_parts() } else { Ok(()) }
    }

    fn assemble_parts(&mut self) -> Result<()> {
        let Some(Rare { shape: Some(shape), parts, .. }) = self.rare.as_deref_mut() else { return Ok(()) };
        let Some(Parts { list, .. }) = parts.take() else { return Ok(()) };
        let covers = list.iter().map(|(region, _)| numel(&region.shape())).sum::<usize>() == numel(shape);
        let base = if covers { Source::Empty } else { Source::Fill(0) }.over(shape, list[0].1.dtype(), &list[0].1)?;
        // Added one by one, the zeros around each would have turned a -0 into 0.
        let put = |base: Tensor, (region, part): (Region, Tensor)| base.update_slice(region, &(part + 0));
        self.add_dense(list.into_iter().try_fold(base, put)?)
    }
}

fn wide_sum(sum: Tensor, term: Tensor) -> Result<Tensor> {
    let wide = sum.dtype().widened();
    if sum.dtype() == wide {
        return (sum + term).checked();
    }
    Apply::new(Primitive::Map(MapOp::Add), wide).on(&[&sum, &term])
}

fn bounds_of(region: &Region) -> Vec<Range<usize>> {
    Vec::from_iter(region.0.iter().map(|span| {
        let last = span.start.wrapping_add_signed(span.len.saturating_sub(1) as isize * span.step);
        span.start.min(last)..span.start.max(last) + 1
    }))
}
