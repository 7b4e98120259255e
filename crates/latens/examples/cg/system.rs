//! A user's own system, loaded and checked.

use std::path::Path;

use latens::{DType, Device, Error, ErrorKind, Result, Tensor};

/// Beside the largest element, a smaller gap between A and its transpose may be `f32` rounding.
const SYMMETRY_TOLERANCE: f64 = 1e-6;

/// A x = b, in finite `f64`.
pub struct System {
    /// Of shape `[n, n]`, with n at least 1.
    pub a: Tensor,
    /// Of shape `[n]`.
    pub b: Tensor,
    /// The shape that b has in its file.
    pub rhs_shape: Vec<usize>,
}

impl System {
    pub fn load(matrix: &Path, rhs: &Path, device: &Device) -> Result<System> {
        let (a, b) = (load_finite(matrix, device)?, load_finite(rhs, device)?);
        let n = match *a.shape()? {
            [rows, columns] if rows == columns && rows > 0 => rows,
            ref shape => {
                let cause = format!("A must be a square matrix that is not empty, but its shape is {shape:?}");
                return Err(refuse(ErrorKind::Shape, matrix, &cause));
            }
        };
        let rhs_shape = b.shape()?.to_vec();
        if rhs_shape != [n] && rhs_shape != [n, 1] {
            let cause = format!("b must have shape [{n}] or [{n}, 1] to match A, but its shape is {rhs_shape:?}");
            return Err(refuse(ErrorKind::Shape, rhs, &cause));
        }
        Ok(System { a, b: b.reshape([n])?, rhs_shape })
    }

    /// The largest gap between A and its transpose, if that is more than rounding.
    pub fn asymmetry(&self) -> Result<Option<f64>> {
        let largest = |x: &Tensor| x.maximum(-x)?.max(..)?.item::<f64>();
        let gap = largest(&(&self.a - self.a.transpose(0, 1)?))?;
        Ok((gap > SYMMETRY_TOLERANCE * largest(&self.a)?).then_some(gap))
    }
}

fn load_finite(path: &Path, device: &Device) -> Result<Tensor> {
    let x = latens::io::load_npy(path, device)?.cast(DType::F64)?;
    let finite = (x.gt(f64::NEG_INFINITY)? & x.lt(f64::INFINITY)?).sum(..)?.item::<usize>()?;
    match x.size()? - finite {
        0 => Ok(x),
        count => Err(refuse(ErrorKind::InvalidArgument, path, &format!("NaN or infinity in {count} of its values"))),
    }
}

fn refuse(kind: ErrorKind, path: &Path, cause: &str) -> Error {
    Error::new(kind, format!("{}: {cause}", path.display()))
}
