//! Prints the devices and libraries that were found, and how to get what is missing.

use clap::Parser;
use latens::{DType, Device, Result, Tensor};

/// Prints the devices and libraries that were found, and how to get what is missing. It then tries the device that
/// programs would get, and fails if that does not work.
#[derive(Parser)]
#[command(name = "doctor")]
struct Options;

fn main() -> Result<()> {
    Options::parse();
    for finding in latens::survey() {
        match finding.outcome {
            Ok(found) => println!("{:9} found: {found}", finding.name),
            Err(error) => println!("{:9} missing, {}: {error}", finding.name, finding.purpose),
        }
    }
    for (name, value) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("LATENS_")) {
        println!("{} is set to {value:?}", name.display());
    }
    let device = Device::auto()?;
    let ones = Tensor::ones([64, 64], DType::F32, &device)?;
    match ones.matmul(&ones)?.sum(..)?.item::<f32>()? {
        262_144.0 => println!("Device::auto() gives {device}, and a product and a sum there are right."),
        other => return Err(latens::Error::other(format!("a sum on {device} gave {other}, not 262144"))),
    }
    Ok(())
}
