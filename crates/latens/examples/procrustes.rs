//! Aligns one cloud of points with another, by the polar decomposition.

use std::path::{Path, PathBuf};

use clap::Parser;
use latens::random::{Distribution::Normal, Rng};
use latens::{DType, Device, Error, ErrorKind, Result, Tensor, io, s};

/// Finds the rotation and shift that take one cloud of points nearest to another, and prints the
/// root-mean-square distance (RMSD) that is left. Without files, it makes up the clouds.
///
/// The device is the one that LATENS_DEVICE names, or else a GPU if there is one.
#[derive(Parser)]
#[command(name = "procrustes")]
struct Options {
    /// The points to move: an npy file with a row for each
    #[arg(long, requires = "target")]
    source: Option<PathBuf>,
    /// Where they should go, in the same order
    #[arg(long, requires = "source")]
    target: Option<PathBuf>,
    /// Save the moved points to this npy file
    #[arg(long)]
    out: Option<PathBuf>,
    /// Allow a reflection, where that fits better than any rotation
    #[arg(long)]
    allow_reflection: bool,
    /// The number of points to make up
    #[arg(long, default_value_t = 100_000, conflicts_with = "source", value_parser = clap::value_parser!(u32).range(1..))]
    points: u32,
    /// Their dimensions
    #[arg(long, default_value_t = 3, conflicts_with = "source", value_parser = clap::value_parser!(u16).range(1..=4096))]
    dimensions: u16,
    /// The standard deviation of the noise on each of their coordinates
    #[arg(long, default_value_t = 0.01, conflicts_with = "source")]
    #[arg(allow_negative_numbers = true, value_parser = deviation)]
    noise: f64,
    /// Make the target a mirror image
    #[arg(long, conflicts_with = "source")]
    mirror: bool,
    /// The seed
    #[arg(long, default_value_t = 0, conflicts_with = "source")]
    seed: u64,
}

fn deviation(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|number| (0.0..=1e300).contains(number));
    number.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "it must be a number from 0 to 1e300"))
}

fn main() -> Result<()> {
    let (options, device) = (Options::parse(), Device::auto()?);
    let (source, target) = match (&options.source, &options.target) {
        (Some(source), Some(target)) => (load(source, &device)?, load(target, &device)?),
        _ => make_up(&options, &device)?,
    };
    if source.shape()? != target.shape()? {
        let message = format!("the source has shape {:?}, but the target {:?}", source.shape()?, target.shape()?);
        return Err(Error::new(ErrorKind::Shape, message));
    }
    let ((from, source_spread), (to, target_spread)) = (centre(&source)?, centre(&target)?);
    let polar = source_spread.matrix_transpose()?.matmul(&target_spread)?.polar()?;
    let is_reflection = polar.u.det()?.item::<f64>()? < 0.0;
    let turn = if is_reflection && !options.allow_reflection { turn_over(&polar.u, &polar.h)? } else { polar.u };
    let shift = to - from.matmul(&turn)?;
    let moved = source.matmul(&turn)? + &shift;
    let (before, after) = (rmsd(&source, &target)?, rmsd(&moved, &target)?);
    if !(before.is_finite() && after.is_finite()) {
        return Err(Error::new(ErrorKind::InvalidArgument, "the distances overflow f64; scale both clouds down"));
    }

    let [points, dimensions] = source.dims()?;
    let (points, dimensions) = (counted(points, "point"), counted(dimensions, "dimension"));
    println!("{points} in {dimensions}, on {device}\nmoved = source @\n{turn}\n+ {shift}");
    match (is_reflection, options.allow_reflection) {
        (true, true) => println!("That is a reflection."),
        (true, false) => {
            println!("That is the best rotation. A reflection fits at least as well: see --allow-reflection.")
        }
        (false, _) => {}
    }
    println!("RMSD before {before:.6e}\nRMSD after  {after:.6e}");
    options.out.map_or(Ok(()), |path| io::save_npy(path, &moved))
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The same points with coordinates near 1, whose products neither overflow nor vanish, and the power
/// of two that they were divided by.
fn near_one(points: &Tensor) -> Result<(Tensor, f64)> {
    let largest = points.abs()?.max(..)?.item::<f64>()?;
    let unit = largest.log2().floor().clamp(-1022.0, 1023.0).exp2();
    Ok((points / unit, unit))
}

/// The mean, and the offsets from it at a scale of their own, which changes no rotation.
fn centre(points: &Tensor) -> Result<(Tensor, Tensor)> {
    let (points, unit) = near_one(points)?;
    let mean = points.mean(0)?;
    Ok((&mean * unit, near_one(&(points - mean))?.0))
}

fn rmsd(points: &Tensor, target: &Tensor) -> Result<f64> {
    let (gaps, unit) = near_one(&(points - target))?;
    Ok(gaps.square()?.sum(1)?.mean(0)?.sqrt()?.item::<f64>()? * unit)
}

/// U with the other sign of determinant: reflected along the direction in which H is weakest.
fn turn_over(u: &Tensor, h: &Tensor) -> Result<Tensor> {
    let weakest = h.eigh()?.eigenvectors.slice(s![.., ..1])?;
    Ok(u - 2.0 * u.matmul(&weakest)? * weakest.matrix_transpose()?)
}

fn make_up(options: &Options, device: &Device) -> Result<(Tensor, Tensor)> {
    let (mut rng, points, dimensions) = (Rng::new(options.seed), options.points as usize, options.dimensions.into());
    let mut draw = |rows: usize, std| rng.sample(Normal { mean: 0.0, std }, [rows, dimensions], DType::F64, device);
    let (source, polar) = (draw(points, 1.0)?, draw(dimensions, 1.0)?.polar()?);
    let is_reflection = polar.u.det()?.item::<f64>()? < 0.0;
    let turn = if is_reflection == options.mirror { polar.u } else { turn_over(&polar.u, &polar.h)? };
    let target = source.matmul(&turn)? + draw(1, 5.0)? + draw(points, options.noise)?;
    Ok((source, target))
}

fn load(path: &Path, device: &Device) -> Result<Tensor> {
    let points = io::load_npy(path, device)?.cast(DType::F64)?;
    let refuse = |kind, cause: String| Err(Error::new(kind, format!("{}: {cause}", path.display())));
    if !matches!(points.shape()?, [1..=usize::MAX, 1..=4096]) {
        let cause = format!("its shape is {:?}, not [points, dimensions] with 1 to 4096 dimensions", points.shape()?);
        return refuse(ErrorKind::Shape, cause);
    }
    match points.isfinite()?.logical_not()?.sum(..)?.item::<usize>()? {
        0 => Ok(points),
        count => refuse(ErrorKind::InvalidArgument, format!("NaN or infinity in {count} of its values")),
    }
}
