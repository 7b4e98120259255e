//! A sharded tensor's pieces, and the ways between them and a plain tensor.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use latens_ir::ensure;
use latens_runtime::Value;
use smallvec::SmallVec;

use super::Placement::{self, Partial, Replicate, Shard};
use super::placement::{Placements, Sharding};
use super::redistribute::redistribute;
use crate::record::{Region, View};
use crate::tensor::Repr;
use crate::{Device, Result, Tensor, grad};

/// What an op has gathered is kept for the next, if it has at most this many bytes.
const MAX_KEPT: usize = 1 << 20;

/// Plain tensors, one for each of this process's devices.
pub type Pieces = SmallVec<[Tensor; 1]>;

pub struct Shards {
    pub sharding: Sharding,
    pub pieces: Pieces,
    /// The first other arrangement that an op has needed.
    kept: OnceLock<Box<(Placements, Pieces)>>,
}

impl Sharding {
    pub fn holding(&self, pieces: Pieces) -> Tensor {
        self.clone().into_tensor(pieces)
    }

    #[inline]
    pub fn into_tensor(self, pieces: Pieces) -> Tensor {
        Tensor(Repr::Sharded(Arc::new(Shards { sharding: self, pieces, kept: OnceLock::new() })))
    }

    /// The tensor whose pieces `make` gives, from their devices and regions.
    pub fn make(&self, make: impl Fn(&Device, &Region) -> Result<Tensor>) -> Result<Tensor> {
        let pieces = self.mesh.devices().iter().enumerate().map(|(piece, device)| make(device, &self.region(piece)));
        self.mesh.together(|| Ok(self.holding(pieces.collect::<Result<_>>()?)))
    }

    /// The pieces of a plain tensor. Those that are to `last` do not keep the whole alive.
    pub fn scatter(&self, whole: &Tensor, last: bool) -> Result<Pieces> {
        let cut = |(piece, device): (usize, &Device)| {
            let region = self.region(piece);
            let is_whole = region.shape() == self.shape;
            let part = if is_whole { whole.clone() } else { whole.view(View::Slice(region))? };
            if last && !is_whole && device == whole.device() { part.copy() } else { part.to_device(device) }
        };
        let pieces = self.mesh.devices().iter().enumerate().map(cut).collect::<Result<_>>()?;
        redistribute(&self.with(&self.summed()), pieces, &self.placements, last)
    }
}

impl Shards {
    /// The pieces under other placements. See [`Sharding::scatter`] for `last`.
    pub fn moved(&self, target: &[Placement], last: bool) -> Result<Pieces> {
        redistribute(&self.sharding, self.pieces.clone(), target, last)
    }

    /// The same, for an op. A sum or a small gather is done only once.
    #[inline]
    pub fn as_operand(&self, target: &[Placement]) -> Result<Cow<'_, Pieces>> {
        let Sharding { mesh, shape, placements } = &self.sharding;
        let changes =
            || placements.iter().zip(target).zip(mesh.shape()).filter(|((own, new), len)| own != new && **len > 1);
        if changes().next().is_none() {
            return Ok(Cow::Borrowed(&self.pieces));
        }
        if let Some(kept) = self.kept.get().filter(|kept| *kept.0 == *target) {
            return Ok(Cow::Borrowed(&kept.1));
        }
        let (pieces, bytes) =
            (self.moved(target, false)?, latens_ir::layout::numel(shape) * self.pieces[0].dtype().size());
        let any = |is_it: fn(Placement) -> bool| changes().any(|((own, _), _)| is_it(*own));
        if any(|own| own != Replicate) && (bytes <= MAX_KEPT || !any(|own| matches!(own, Shard(_)))) {
            _ = self.kept.set(Box::new((target.into(), pieces.clone())));
        }
        Ok(Cow::Owned(pieces))
    }

    /// The whole tensor, without any collective between processes. If it must be put together, that is done
    /// on `device`, or else on the host.
    fn gathered(&self, device: Option<&Device>) -> Result<Tensor> {
        let Sharding { mesh, placements, .. } = &self.sharding;
        let spread = || placements.iter().zip(mesh.shape()).filter(|(own, len)| **own != Replicate && **len > 1);
        ensure!(
            mesh.0.link.is_none() || spread().next().is_none(),
            InvalidArgument,
            "this process has only its own part of a tensor placed {placements:?}; distribute it to Replicate on \
             every rank first, or read local_shards()"
        );
        let pieces = self.as_operand(&self.sharding.summed())?;
        if spread().all(|(own, _)| *own == Partial) {
            return Ok(pieces[0].clone());
        }
        self.assemble(&pieces, 0, device.map_or_else(|| mesh.host(), Ok)?)
    }

    /// Puts together the pieces of a block of the mesh, which spans its axes from `along` on.
    fn assemble(&self, pieces: &[Tensor], along: usize, device: &Device) -> Result<Tensor> {
        let Some(&count) = self.sharding.mesh.shape().get(along) else { return pieces[0].to_device(device) };
        let mut blocks = pieces.chunks(pieces.len() / count).map(|block| self.assemble(block, along + 1, device));
        match self.sharding.placements[along] {
            Shard(axis) if count > 1 => Tensor::concat(blocks.collect::<Result<Vec<_>>>()?, axis),
            _ => blocks.next().expect("an axis has a device"),
        }
    }
}

impl Tensor {
    /// All of it as one value, to be read.
    #[inline]
    pub(crate) fn whole(&self) -> Result<Cow<'_, Value>> {
        latens_ir::ensure!(self.parts().is_none(), DType, "this does not take {}; use real() and imag()", self.dtype());
        match self.shards() {
            None if self.is_mapped() => Err(crate::batch::has_no_one_value()),
            Some(shards) if shards.sharding.mesh.size() > 1 => {
                Ok(Cow::Owned(shards.gathered(None)?.first_value().clone()))
            }
            _ => Ok(Cow::Borrowed(self.first_value())),
        }
    }

    /// A plain copy on `device`, for which a tensor across processes must be replicated.
    pub(crate) fn collected(&self, device: &Device) -> Result<Tensor> {
        grad::moving(self, &|x, _| {
            let whole = x.shards().map_or_else(|| Ok(x.clone()), |shards| shards.gathered(Some(device)))?;
            whole.first_value().to_device(&device.0).map(Tensor::plain)
        })
    }

    /// The tensor itself if it is plain. Else a plain one on `device`, which every rank must ask for.
    pub(crate) fn unsharded(&self, device: &Device) -> Result<Tensor> {
        match self.mesh() {
            Some(mesh) if mesh.0.link.is_some() => {
                self.distribute(mesh, &vec![Replicate; mesh.shape().len()])?.collected(device)
            }
            Some(_) => self.collected(device),
            None => Ok(self.clone()),
        }
    }

    /// `linear` of each device's pieces, if all of `parts` are partial sums in the same way. The result has `shape`.
    pub(crate) fn of_partial_sums(
        parts: &[&Tensor],
        shape: &[usize],
        linear: impl Fn(&[&Tensor]) -> Result<Tensor>,
    ) -> Option<Result<Tensor>> {
        let all = parts.iter().map(|part| part.shards()).collect::<Option<Vec<_>>>()?;
        let Sharding { mesh, placements, .. } = &all[0].sharding;
        let is_alike = |part: &&Tensor| part.placements() == Some(placements) && part.dtype() == parts[0].dtype();
        let is_summed = placements.contains(&Partial) && !placements.iter().any(|own| matches!(own, Shard(_)));
        (is_summed && parts.iter().all(is_alike)).then(|| {
            let piece = |at| linear(&Vec::from_iter(all.iter().map(|shards| &shards.pieces[at])));
            let sharding = Sharding::new(mesh, shape, placements)?;
            mesh.together(|| Ok(sharding.holding((0..mesh.devices().len()).map(piece).collect::<Result<_>>()?)))
        })
    }

    /// The sum over the devices of what `linear` makes of their own rows, if both tensors are sharded along their
    /// first axis and no other. Each term has `shape`.
    pub(crate) fn summed_over_rows(
        tensors: [&Tensor; 2],
        shape: &[usize],
        linear: impl Fn([&Tensor; 2]) -> Result<Tensor>,
    ) -> Option<Result<Tensor>> {
        let ([first, second], Sharding { mesh, placements, .. }) =
            ([tensors[0].shards()?, tensors[1].shards()?], &tensors[0].shards()?.sharding);
        let is_by_rows =
            placements.contains(&Shard(0)) && placements.iter().all(|own| matches!(own, Shard(0) | Replicate));
        (is_by_rows && second.sharding.placements == *placements).then(|| {
            let terms =
                Placements::from_iter(placements.iter().map(|&own| if own == Replicate { own } else { Partial }));
            let pieces = first.pieces.iter().zip(&second.pieces).map(|(first, second)| linear([first, second]));
            let sharding = Sharding::new(mesh, shape, &terms)?;
            mesh.together(|| Ok(sharding.holding(pieces.collect::<Result<_>>()?)))
        })
    }

    /// The same tensor, with its replicas cut as `like` is wherever that moves nothing.
    pub(crate) fn cut_like(&self, like: &[Placement]) -> Result<Tensor> {
        let Some(shards) = self.shards() else { return Ok(self.clone()) };
        let (own, mut placements) = (&shards.sharding.placements, shards.sharding.placements.clone());
        for (along, wanted) in like.iter().enumerate() {
            if own[along] == Replicate && matches!(wanted, Shard(_)) && !own[along..].contains(wanted) {
                placements[along] = *wanted;
            }
        }
        if placements == *own {
            return Ok(self.clone());
        }
        let cut = shards.sharding.with(&placements).into_tensor(shards.moved(&placements, false)?);
        let same = |_: &[&Tensor], _: &[Tensor]| grad::vjp(|g| Ok(vec![Some(g.clone())]));
        Ok(grad::with_moving_rule(&[self], &|_| Ok(vec![cut.clone()]), &same)?.swap_remove(0))
    }

    /// The same tensor with no `Partial`. If its last axis is to be whole, a device's share is moved to the first
    /// other axis that is long enough.
    pub(crate) fn for_sampling(&self, keeps_last_whole: bool) -> Result<Tensor> {
        let Some(Shards { sharding, .. }) = self.shards() else { return Ok(self.clone()) };
        let (mut placements, last) = (sharding.summed(), sharding.shape.len().saturating_sub(1));
        for (placement, &count) in placements.iter_mut().zip(sharding.mesh.shape()) {
            if keeps_last_whole && *placement == Shard(last) {
                *placement = sharding.shape[..last].iter().position(|&len| len >= count).map_or(Replicate, Shard);
            }
        }
        self.distribute(&sharding.mesh, &placements)
    }
}
