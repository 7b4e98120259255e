//! Steps the heat equation on a square plate with a five-point stencil, and saves a picture of it.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Parser;
use latens::{DType, Device, Error, ErrorKind, Indexing, Result, Tensor, s};

/// Lets a hot ring and a hot edge warm a plate, and saves its temperature as a PNG.
///
/// The device is the one that LATENS_DEVICE names, or else a GPU if there is one.
#[derive(Parser)]
#[command(name = "heat")]
struct Options {
    /// The points along a side
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(3..=16_384))]
    size: u32,
    /// The number of time steps
    #[arg(long, default_value_t = 1000)]
    steps: u32,
    /// The PNG file to write
    #[arg(long, default_value = "heat.png")]
    out: PathBuf,
}

fn main() -> Result<()> {
    let (options, device) = (Options::parse(), Device::auto()?);
    let side = Tensor::linspace(-1.0, 1.0, options.size as usize, DType::F32, &device)?;
    let [x, y] = Tensor::meshgrid([&side, &side], Indexing::Cartesian)?;
    let ring = (x.hypot(&y)? - 0.45).abs()?.lt(0.1)?;
    let mut u = ring.cast(DType::F32)?.slice_set(s![0], 1.0)?;

    let start = Instant::now();
    for _ in 0..options.steps {
        let neighbours = u.slice(s![..-2, 1..-1])?
            + u.slice(s![2.., 1..-1])?
            + u.slice(s![1..-1, ..-2])?
            + u.slice(s![1..-1, 2..])?;
        u = u.slice_set(s![1..-1, 1..-1], 0.25 * neighbours)?;
    }
    let mean = u.mean(..)?.item::<f64>()?;
    println!(
        "{} steps on {device} in {:.3} s; mean temperature {mean:.4}",
        options.steps,
        start.elapsed().as_secs_f64()
    );

    // Black through red and yellow to white.
    let colours = (3.0 * u.expand_dims(-1)? - Tensor::arange(0..3, DType::F32, &device)?).clip(0, 1)?;
    let pixels = (255.0 * colours).round()?.cast(DType::U8)?.to_vec()?;
    let path = options.out.display();
    save(&options.out, options.size, &pixels)
        .map_err(|error| Error::new(ErrorKind::Io, format!("cannot write {path}: {error}")))?;
    println!("Wrote {path}");
    Ok(())
}

fn save(path: &Path, side: u32, pixels: &[u8]) -> Result<(), png::EncodingError> {
    let mut encoder = png::Encoder::new(BufWriter::new(File::create(path)?), side, side);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(pixels)?;
    writer.finish()
}
