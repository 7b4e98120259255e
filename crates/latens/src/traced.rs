//! The marks that transforms put on tensors, and the order in which they see an op.
//!
//! A marked tensor wraps what it would otherwise have been, which may have the mark of an earlier transform. An op goes
//! to the latest transform among its operands, which takes its marks off and records other ops for the next.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use latens_ir::ensure;
use smallvec::SmallVec;

use crate::batch::{self, Batch};
use crate::grad::tangents::Tangent;
use crate::grad::{self, Forward, Tape};
use crate::record::{Apply, Input, Results};
use crate::tensor::Repr;
use crate::{Result, Tensor};

#[derive(Clone)]
pub struct Traced {
    pub inner: Tensor,
    pub mark: Mark,
}

#[derive(Clone)]
pub enum Mark {
    /// Reverse mode: the tensor has a slot on a tape.
    Taped { tape: Arc<Tape>, slot: usize },
    /// Forward mode: the tensor has a tangent of its shape.
    Dual { pass: Arc<Forward>, tangent: Tangent },
    /// `vmap`: the inner tensor's first axis numbers the examples. This mark never lapses, since a gradient's rule may
    /// hold the tensor after `vmap` has returned.
    Mapped { batch: Batch, untraced: OnceLock<Tensor> },
}

/// One call of a transform.
#[derive(Clone, Copy)]
pub enum Transform<'a> {
    Reverse(&'a Arc<Tape>),
    Forward(&'a Arc<Forward>),
    Batch(Batch),
}

/// The serial number of a new call of a transform. A later call has a higher one, and none has 0.
pub fn next_serial() -> u64 {
    static CALLS: AtomicU64 = AtomicU64::new(1);
    CALLS.fetch_add(1, Relaxed)
}

impl Mark {
    #[inline]
    pub fn on(self, inner: Tensor) -> Tensor {
        Tensor(Repr::Traced(Arc::new(Traced { inner, mark: self })))
    }

    #[inline]
    pub fn is_mapped(&self) -> bool {
        matches!(self, Self::Mapped { .. })
    }

    #[inline]
    pub fn transform(&self) -> Transform<'_> {
        match self {
            Self::Taped { tape, .. } => Transform::Reverse(tape),
            Self::Dual { pass, .. } => Transform::Forward(pass),
            Self::Mapped { batch, .. } => Transform::Batch(*batch),
        }
    }

    #[inline]
    fn has_lapsed(&self) -> bool {
        match self {
            Self::Taped { tape, .. } => !tape.is_open(),
            Self::Dual { pass, .. } => !pass.is_open(),
            Self::Mapped { .. } => false,
        }
    }
}

impl<'a> Transform<'a> {
    /// The latest that has marked any of `tensors`.
    #[inline]
    pub fn innermost(tensors: impl IntoIterator<Item = &'a Tensor>) -> Option<Transform<'a>> {
        let mut latest: Option<Transform> = None;
        for traced in tensors.into_iter().filter_map(Tensor::outermost) {
            let transform = traced.mark.transform();
            if latest.is_none_or(|other| other.serial() < transform.serial()) {
                latest = Some(transform);
            }
        }
        latest
    }

    #[inline]
    pub fn serial(self) -> u64 {
        match self {
            Self::Reverse(tape) => tape.serial,
            Self::Forward(pass) => pass.serial,
            Self::Batch(batch) => batch.serial,
        }
    }

    /// The tensor's wrapper, if its outermost mark is this transform's. It finds one that has lapsed too.
    #[inline]
    pub fn find(self, mut tensor: &Tensor) -> Option<&Traced> {
        while let Repr::Traced(traced) = &tensor.0 {
            if traced.mark.transform().serial() == self.serial() {
                return Some(traced);
            }
            if !traced.mark.has_lapsed() {
                break;
            }
            tensor = &traced.inner;
        }
        None
    }

    /// `tensor` without this transform's mark. It must have no later one.
    #[inline]
    pub fn below(self, tensor: &Tensor) -> &Tensor {
        self.find(tensor).map_or(tensor, |traced| &traced.inner).live()
    }

    /// The same for an op's operands.
    pub fn operands<'b>(self, inputs: &[Input<'b>]) -> SmallVec<[Input<'b>; 3]> {
        let mut operands = SmallVec::<[_; 3]>::from_slice(inputs);
        operands.iter_mut().for_each(|input| *input = input.map(|tensor| self.below(tensor)));
        operands
    }

    /// Refuses a result of the user's function that has the mark of a later transform.
    pub fn admit_result(self, result: &Tensor) -> Result<()> {
        result.check()?;
        ensure!(
            Transform::innermost([result]).is_none_or(|inner| inner.serial() <= self.serial()),
            InvalidArgument,
            "the value comes from within a later gradient call or vmap, and is not what that returned"
        );
        Ok(())
    }
}

impl Tensor {
    /// Itself, less the marks on top whose transforms have returned.
    #[inline]
    pub(crate) fn live(mut self: &Tensor) -> &Tensor {
        while let Repr::Traced(traced) = &self.0
            && traced.mark.has_lapsed()
        {
            self = &traced.inner;
        }
        self
    }

    /// Its wrappers that still count, from the outside in.
    fn wrappers(&self) -> impl Iterator<Item = &Traced> {
        std::iter::successors(self.outermost(), |traced| traced.inner.outermost())
    }

    #[inline]
    pub(crate) fn outermost(&self) -> Option<&Traced> {
        if let Repr::Traced(traced) = &self.live().0 { Some(traced) } else { None }
    }

    /// Whether both are one value of one transform.
    pub(crate) fn has_same_mark(&self, other: &Tensor) -> bool {
        self.outermost().zip(other.outermost()).is_some_and(|(own, other)| std::ptr::eq(own, other))
    }

    /// Whether a derivative may be asked through it.
    #[inline]
    pub(crate) fn is_traced(&self) -> bool {
        !matches!(self.0, Repr::Plain(_)) && self.derivatives().next().is_some()
    }

    /// Each transform that differentiates it.
    pub(crate) fn derivatives(&self) -> impl Iterator<Item = Transform<'_>> {
        self.wrappers().filter(|traced| !traced.mark.is_mapped()).map(|traced| traced.mark.transform())
    }

    /// The batches that it is mapped over, from the outside in.
    pub(crate) fn batches(&self) -> impl Iterator<Item = Batch> {
        self.wrappers()
            .filter_map(|traced| if let Mark::Mapped { batch, .. } = traced.mark { Some(batch) } else { None })
    }

    /// Whether it has other elements for each example of a `vmap`.
    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        !matches!(self.0, Repr::Plain(_)) && self.batches().next().is_some()
    }

    /// The same tensor, through which no derivative flows. It stays mapped.
    #[inline]
    pub(crate) fn untraced(mut self: &Tensor) -> &Tensor {
        while let Repr::Traced(traced) = &self.0 {
            match &traced.mark {
                Mark::Mapped { .. } if !matches!(traced.inner.0, Repr::Traced(_)) => break,
                Mark::Mapped { batch, untraced } => {
                    return untraced.get_or_init(|| batch.mark(traced.inner.untraced().clone()));
                }
                Mark::Taped { .. } | Mark::Dual { .. } => self = &traced.inner,
            }
        }
        self
    }

    /// The plain or sharded tensor under all marks. It has a leading axis for each batch.
    #[inline]
    pub(crate) fn unmarked(mut self: &Tensor) -> &Tensor {
        while let Repr::Traced(traced) = &self.0 {
            self = &traced.inner;
        }
        self
    }
}

/// Records an op of which a tensor has a mark, if only one that has lapsed.
pub fn record(apply: &Apply, inputs: &[Input]) -> Result<Results> {
    match Transform::innermost(apply.tensors(inputs)) {
        Some(Transform::Reverse(tape)) => grad::record_on_tape(tape, apply, inputs),
        Some(Transform::Forward(pass)) => pass.record(apply, inputs),
        Some(Transform::Batch(batch)) => batch::record(batch, apply, inputs),
        None => apply.all_to(&SmallVec::<[_; 3]>::from_iter(inputs.iter().map(|input| input.map(Tensor::live)))),
    }
}
