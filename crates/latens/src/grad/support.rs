//! Where a cotangent or a tangent can be other than zero.
//!
//! `select`, a slice and a gather leave some elements out, and their cotangent is zero by construction. So is the tangent
//! of a constant that `select` or a join puts in. An element-wise rule gives such an element zero too, even where its
//! slope is infinite. A zero that was computed still gives NaN.

use std::sync::Arc;

use latens_ir::{Dims, layout::numel};
use parking_lot::Mutex;

use super::cotangent::repeated_axes;
use crate::record::{Region, Source, View, op};
use crate::{DType, Device, Keep, Result, Tensor};

/// A longer chain of pending supports is evaluated, so that neither evaluating nor dropping it needs a deep stack.
const MAX_DEPTH: usize = 16;

/// How the elements of an op's result depend on those of its inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// In any way. The support of a cotangent ends there.
    Whole,
    /// Each on the elements at its own place.
    Elementwise,
    /// Each is a copy of one, or a sum of some. The rule takes `Bool`s as it does cotangents.
    Moves,
}

/// A `Bool` tensor that broadcasts with a cotangent, or `None` for all of it. Most are never needed, so it is lazy.
#[derive(Clone)]
pub struct Support {
    state: Arc<Mutex<State>>,
    depth: usize,
}

enum State {
    Pending(Box<dyn Fn() -> Result<Option<Tensor>> + Send>),
    Known(Option<Tensor>),
}

impl Support {
    pub fn known(mask: Option<Tensor>) -> Support {
        Support { state: Arc::new(Mutex::new(State::Known(mask))), depth: 0 }
    }

    /// What `derive` makes of the mask of `parent`.
    pub fn derived(
        parent: Option<&Support>,
        derive: impl Fn(Option<Tensor>) -> Result<Option<Tensor>> + Send + 'static,
    ) -> Result<Support> {
        let parent = parent.cloned();
        let depth = parent.as_ref().map_or(0, |parent| parent.depth);
        Support::pending(depth, move || derive(mask_of(parent.as_ref())?))
    }

    /// The part of `parent` where `condition` has the value `is_taken`.
    pub fn narrowed(parent: Option<&Support>, condition: Arc<Tensor>, is_taken: bool) -> Result<Support> {
        Support::derived(parent, move |mask| {
            let taken = if is_taken { Tensor::clone(&condition) } else { !&*condition };
            mask.into_iter().fold(taken, |taken, mask| taken & mask).checked().map(Some)
        })
    }

    /// What `rearrange` makes of its mask, spread over `shape`.
    pub fn moved(
        &self,
        shape: &[usize],
        rearrange: impl Fn(&Tensor) -> Result<Tensor> + Send + 'static,
    ) -> Result<Support> {
        let shape = Dims::from_slice(shape);
        Support::derived(Some(self), move |mask| mask.map(|mask| rearrange(&mask.broadcast_to(&shape)?)).transpose())
    }

    /// What `combine` makes of the masks of `parents`, which are on `device`.
    pub fn combined(
        parents: Vec<Option<Support>>,
        device: &Device,
        combine: impl Fn(&[Tensor]) -> Result<Tensor> + Send + 'static,
    ) -> Result<Support> {
        let depth = parents.iter().flatten().map(|parent| parent.depth).max().unwrap_or(0);
        let everywhere = Source::Fill(1).over(&[], DType::Bool, device)?;
        Support::pending(depth, move || {
            let mask = |parent: &Option<Support>| Ok(mask_of(parent.as_ref())?.unwrap_or_else(|| everywhere.clone()));
            combine(&parents.iter().map(mask).collect::<Result<Vec<_>>>()?).map(Some)
        })
    }

    fn pending(parent_depth: usize, make: impl Fn() -> Result<Option<Tensor>> + Send + 'static) -> Result<Support> {
        if parent_depth >= MAX_DEPTH {
            return make().map(Support::known);
        }
        Ok(Support { state: Arc::new(Mutex::new(State::Pending(Box::new(make)))), depth: parent_depth + 1 })
    }

    fn mask(&self) -> Result<Option<Tensor>> {
        let mut state = self.state.lock();
        let mask = match &*state {
            State::Known(mask) => return Ok(mask.clone()),
            State::Pending(make) => make()?,
        };
        *state = State::Known(mask.clone());
        Ok(mask)
    }
}

pub fn mask_of(support: Option<&Support>) -> Result<Option<Tensor>> {
    support.map_or(Ok(None), Support::mask)
}

/// `cotangent`, with zeros outside `support`.
pub fn confined(cotangent: Tensor, support: Option<&Support>) -> Result<Tensor> {
    let Some(mask) = mask_of(support)? else { return Ok(cotangent) };
    mask.select(cotangent, 0)
}

/// The supports of the terms of one gradient or tangent.
#[derive(Default)]
pub struct Union {
    is_everywhere: bool,
    dense: Vec<Support>,
    parts: Vec<(Region, Option<Support>)>,
}

impl Union {
    pub fn add(&mut self, region: Option<&Region>, support: Option<Support>) {
        match (region, support) {
            _ if self.is_everywhere => {}
            (None, None) => *self = Union { is_everywhere: true, ..Union::default() },
            (None, Some(support)) => self.dense.push(support),
            (Some(region), support) => self.parts.push((region.clone(), support)),
        }
    }

    pub fn is_everywhere(&self) -> bool {
        self.is_everywhere
    }

    /// The support of their `sum`. `shape` is the tensor's, if their masks may be of a shape that it was broadcast to.
    pub fn finish(self, shape: Option<Dims>, sum: &Tensor) -> Result<Option<Support>> {
        let Union { is_everywhere: false, mut dense, parts } = self else { return Ok(None) };
        if dense.len() == 1 && parts.is_empty() && shape.is_none() {
            return Ok(dense.pop());
        }
        if shape.as_ref().is_some_and(|shape| covers(&parts, shape)) {
            return Ok(None);
        }
        let parents = dense.iter().chain(parts.iter().filter_map(|(_, support)| support.as_ref()));
        let depth = parents.map(|parent| parent.depth).max().unwrap_or(0);
        let device = sum.device().clone();
        let make = move || {
            let mut masks = Vec::new();
            for support in &dense {
                let Some(mask) = support.mask()? else { return Ok(None) };
                masks.push(shape.as_ref().map_or(Ok(mask.clone()), |shape| anywhere_along_repeats(&mask, shape))?);
            }
            if let Some(shape) = shape.as_ref().filter(|_| !parts.is_empty()) {
                masks.push(parts.iter().try_fold(Source::Fill(0).over(shape, DType::Bool, &device)?, with_part)?);
            }
            masks.into_iter().reduce(|all, mask| all | mask).map(Tensor::checked).transpose()
        };
        Support::pending(depth, make).map(Some)
    }
}

fn with_part(mask: Tensor, (region, support): &(Region, Option<Support>)) -> Result<Tensor> {
    let inside = match mask_of(support.as_ref())? {
        Some(own) => own | mask.view(View::Slice(region.clone()))?,
        None => mask.scalar_beside(1, DType::Bool)?,
    };
    mask.update_slice(region.clone(), &inside)
}

/// The mask of a tensor of `shape`, from that of what it was broadcast to.
fn anywhere_along_repeats(mask: &Tensor, shape: &Dims) -> Result<Tensor> {
    let shape = shape.clone();
    op("grad", [mask], Ok(DType::Bool), move |[mask]| {
        let axes = repeated_axes(mask.shape()?, &shape);
        let mask = if axes.is_empty() { mask.clone() } else { mask.any(Keep(axes))? };
        mask.reshaped(&mask.shape()?[mask.ndim()?.saturating_sub(shape.len())..])
    })
}

/// Whether the parts plainly leave nothing out: they are whole but for ranges of one axis, which join up.
fn covers(parts: &[(Region, Option<Support>)], shape: &[usize]) -> bool {
    let covers_along = |axis: usize| {
        let across = numel(&crate::record::with_axis(shape, axis, 1));
        let slabs = parts.iter().filter(|(region, support)| {
            support.is_none() && region.0[axis].step == 1 && numel(&region.shape()) == across * region.0[axis].len
        });
        let mut ranges = Vec::from_iter(slabs.map(|(region, _)| (region.0[axis].start, region.0[axis].len)));
        ranges.sort_unstable();
        ranges.iter().fold(0, |end, &(start, len)| if start <= end { end.max(start + len) } else { end }) == shape[axis]
    };
    !parts.is_empty() && (0..shape.len()).any(covers_along)
}
