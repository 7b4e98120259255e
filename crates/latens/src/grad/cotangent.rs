//! What an op hands back to an input.

use latens_ir::layout::is_same;
use latens_ir::{Dims, ReduceOp};
use latens_runtime::Value;

use super::support::{Support, mask_of};
use crate::args::list_of;
use crate::ops::fold;
use crate::record::{Region, op};
use crate::shard::{Mesh, Placements};
use crate::{DType, Device, Keep, Result, Tensor};

pub enum Cotangent {
    /// It may be of a wider dtype than the input, and of a shape that the input was broadcast to.
    Dense(Tensor),
    /// For one region of the input. The rest is zero.
    Part(Box<Region>, Tensor),
}

/// A cotangent on its way to an input.
pub struct Flow {
    pub cotangent: Cotangent,
    /// `None` if all of it may be other than zero.
    pub support: Option<Support>,
}

/// The sum of all that has flowed to one tensor.
#[derive(Clone)]
pub struct Gradient {
    pub tensor: Tensor,
    pub support: Option<Support>,
}

impl Gradient {
    /// A tensor and then its [mask](Self::mask), as they go into a deferred op and come out of it.
    pub fn from_pair(pair: &[Tensor]) -> Gradient {
        Gradient { tensor: pair[0].clone(), support: Some(Support::known(Some(pair[1].clone()))) }
    }

    /// That of its support, even if that is all of it.
    pub fn mask(&self) -> Result<Tensor> {
        mask_of(self.support.as_ref())?.map_or_else(|| self.tensor.scalar_beside(1, DType::Bool), Ok)
    }
}

impl From<Cotangent> for Flow {
    fn from(cotangent: Cotangent) -> Flow {
        Flow { cotangent, support: None }
    }
}

impl From<Gradient> for Flow {
    fn from(Gradient { tensor, support }: Gradient) -> Flow {
        Flow { cotangent: Cotangent::Dense(tensor), support }
    }
}

impl From<Tensor> for Gradient {
    fn from(tensor: Tensor) -> Gradient {
        Gradient { tensor, support: None }
    }
}

/// Where a tensor is.
pub enum Place {
    Device(Device),
    Mesh(Mesh, Placements),
}

/// What a tensor's gradient must be like.
pub struct Target {
    pub shape: Option<Dims>,
    pub dtype: DType,
    place: Place,
}

impl Place {
    pub fn of(tensor: &Tensor) -> Place {
        let sharding = tensor.reals()[0].shards().map(|shards| &shards.sharding);
        sharding
            .map_or_else(|| Place::Device(tensor.device().clone()), |own| Place::Mesh(own.mesh.clone(), own.summed()))
    }

    pub fn receive(&self, tensor: &Tensor) -> Result<Tensor> {
        match self {
            Self::Device(device) => tensor.unsharded(device)?.to_device(device),
            Self::Mesh(mesh, placements) if tensor.mesh() == Some(mesh) => tensor.distribute(mesh, placements),
            Self::Mesh(mesh, placements) => tensor.unsharded(&mesh.devices()[0])?.distribute(mesh, placements),
        }
    }
}

impl Target {
    pub fn of(tensor: &Tensor) -> Target {
        Target { shape: tensor.known_shape().map(Dims::from_slice), dtype: tensor.dtype(), place: Place::of(tensor) }
    }

    /// Whether `tensor` is just like it, and on one device.
    #[inline]
    pub fn describes(&self, tensor: &Tensor) -> bool {
        tensor.lone_value().is_some_and(|(value, shape)| self.is_for(value, shape))
    }

    /// The same, for the [value and the shape](Tensor::lone_value) of a tensor.
    #[inline]
    pub fn is_for(&self, value: &Value, shape: &[usize]) -> bool {
        matches!(&self.place, Place::Device(device) if device.0 == *value.device())
            && self.dtype == value.dtype()
            && self.shape.as_ref().is_some_and(|own| is_same(own, shape))
    }

    /// The cotangent in the target's dtype or, to be added up before it is rounded, in the widened one.
    #[inline]
    pub fn conform(&self, cotangent: Tensor, shape: Option<&Dims>) -> Result<Tensor> {
        if self.describes(&cotangent) { Ok(cotangent) } else { self.convert(cotangent, shape) }
    }

    fn convert(&self, mut cotangent: Tensor, shape: Option<&Dims>) -> Result<Tensor> {
        cotangent.check()?;
        if let Some(shape) = shape.filter(|shape| cotangent.known_shape() != Some(shape)).cloned() {
            cotangent = op("grad", [&cotangent], Ok(cotangent.dtype().widened()), move |[cotangent]| {
                unbroadcast(cotangent, &shape)
            })?;
        }
        let cotangent =
            if cotangent.dtype() == self.dtype { cotangent } else { cotangent.cast(self.dtype.widened())? };
        match &self.place {
            Place::Device(device) => cotangent.unsharded(device),
            // Or every device would do the whole of a backward pass that starts from a replicated value.
            Place::Mesh(mesh, placements) if shape.is_some() && cotangent.mesh() == Some(mesh) => {
                cotangent.cut_like(placements)
            }
            Place::Mesh(..) => Ok(cotangent),
        }
    }
}

/// The axes of `spread` along which a tensor of `shape` was repeated.
pub fn repeated_axes(spread: &[usize], shape: &[usize]) -> Vec<usize> {
    let own = |axis: usize| (axis + shape.len()).checked_sub(spread.len()).map_or(1, |axis| shape[axis]);
    (0..spread.len()).filter(|&axis| own(axis) == 1 && spread[axis] != 1).collect()
}

fn unbroadcast(cotangent: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let axes = repeated_axes(cotangent.shape()?, shape);
    let wide = cotangent.dtype().widened();
    let total = if axes.is_empty() {
        cotangent.cast(wide)?
    } else {
        fold(ReduceOp::Sum, wide, &[cotangent], &list_of(Keep(axes)))?
    };
    let own = &total.shape()?[total.ndim()?.saturating_sub(shape.len())..];
    let total = total.reshaped(own)?;
    if own == shape { Ok(total) } else { total.broadcast_to(shape) }
}
