//! Which part of a tensor each device holds.

use latens_ir::layout::check_shape;
use latens_ir::{Dims, ensure};
use smallvec::SmallVec;

use super::Mesh;
use crate::Result;
use crate::record::{Region, Span};

/// How a tensor is spread along one axis of a mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// This axis of the tensor is cut into chunks of ceil(n / k), so 5 over 4 devices is 2, 2, 1, 0. If several
    /// axes of the mesh cut the same one, each cuts the chunks of the one before.
    Shard(usize),
    /// Every device has all of it.
    Replicate,
    /// It is the sum of what the devices have.
    Partial,
}

pub type Placements = SmallVec<[Placement; 2]>;

/// A whole tensor's shape, and how it is spread.
#[derive(Clone)]
pub struct Sharding {
    pub mesh: Mesh,
    pub shape: Dims,
    pub placements: Placements,
}

impl Sharding {
    /// Checks what a user has given.
    pub fn new(mesh: &Mesh, shape: &[usize], placements: &[Placement]) -> Result<Sharding> {
        check_shape(shape)?;
        let (axes, given) = (mesh.shape().len(), placements.len());
        ensure!(given == axes, InvalidArgument, "{mesh:?} needs a placement for each of its {axes} axes, not {given}");
        for placement in placements {
            let fits = !matches!(placement, Placement::Shard(axis) if *axis >= shape.len());
            ensure!(fits, Shape, "{placement:?} names no axis of shape {shape:?}");
        }
        Ok(Sharding { mesh: mesh.clone(), shape: shape.into(), placements: placements.into() })
    }

    pub fn with(&self, placements: &[Placement]) -> Sharding {
        Sharding { mesh: self.mesh.clone(), shape: self.shape.clone(), placements: placements.into() }
    }

    /// Its placements once every sum has been done.
    pub fn summed(&self) -> Placements {
        self.placements.iter().map(|&own| if own == Placement::Partial { Placement::Replicate } else { own }).collect()
    }

    /// See [`Home::Beside`](crate::record::Home::Beside).
    pub fn beside(&self, shape: &[usize]) -> Result<Sharding> {
        let common = |axis: usize| {
            (axis + shape.len()).checked_sub(self.shape.len()).filter(|&own| shape[own] == self.shape[axis])
        };
        let follow = |placement: &Placement| match *placement {
            Placement::Shard(axis) => common(axis).map_or(Placement::Replicate, Placement::Shard),
            _ => Placement::Replicate,
        };
        Sharding::new(&self.mesh, shape, &self.placements.iter().map(follow).collect::<Placements>())
    }

    /// The part that this process's device number `piece` holds.
    pub fn region(&self, piece: usize) -> Region {
        let mut region = Region::whole(&self.shape);
        for (along, placement) in self.placements.iter().enumerate() {
            if let Placement::Shard(axis) = *placement {
                let own = chunk(region.0[axis].len, self.mesh.shape()[along], self.mesh.coordinate(piece, along));
                region.0[axis] = Span::from(region.0[axis].start + own.start, own.len);
            }
        }
        region
    }

    pub fn local_shape(&self, piece: usize) -> Dims {
        self.region(piece).shape()
    }
}

/// Chunk number `at` of `count`, out of `len`.
pub fn chunk(len: usize, count: usize, at: usize) -> Span {
    let size = len.div_ceil(count);
    let start = (at * size).min(len);
    Span::from(start, size.min(len - start))
}
