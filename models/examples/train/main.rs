//! Trains a byte-level transformer on a text file.

mod checkpoint;
mod run;
mod sample;
mod settings;
mod text;

use std::io::{Write, stdout};
use std::time::Instant;

use clap::Parser;
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use latens::{Device, Error, ErrorKind, Result};
use run::{Options, Run};

const LOSS_LINES: u64 = 10;
const SAMPLE_BYTES: usize = 240;

fn main() -> Result<()> {
    train(&Options::parse(), &Device::auto()?).map_err(|error| match error.kind() {
        ErrorKind::OutOfMemory => {
            let advice = "Lower --batch, --context, --width or --layers, or set another --memory-limit.";
            Error::new(error.kind(), format!("{}\n{advice}", error.as_async().map_or(&error, |late| late.cause())))
        }
        _ => error,
    })
}

fn train(options: &Options, device: &Device) -> Result<()> {
    let mut run = Run::open(options, device)?;
    let weights = HumanCount(settings::size_of_model(run.trainer.config) as u64);
    let text = HumanBytes(run.text.bytes().len() as u64);
    say(format!("{weights} weights, {text} of text, {} products on {device}", run.trainer.dtype));
    if options.resume {
        say(format!("Resumed after step {} of {}", run.trainer.steps, options.steps));
    }
    if run.trainer.steps < options.steps {
        take_steps(&mut run, options)?;
    }
    device.sync()?;
    let sample = sample::write(run.trainer, run.text.bytes()[0], SAMPLE_BYTES, device)?;
    let stats = device.stats();
    let limit = device.memory_limit().map(|limit| format!(" of {}, {} evictions", HumanBytes(limit), stats.evictions));
    say(format!("Peak memory {}{}", HumanBytes(stats.peak_bytes), limit.unwrap_or_default()));
    say(format!("Sample:\n{sample}"));
    Ok(())
}

/// Runs to the end, with a progress bar. Each line has the mean loss since the line before.
fn take_steps(run: &mut Run, options: &Options) -> Result<()> {
    let (first, start, mut losses) = (run.trainer.steps + 1, Instant::now(), Vec::new());
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {msg}, {eta} left").map_err(Error::other)?;
    let bar = ProgressBar::new(options.steps).with_style(style).with_position(run.trainer.steps);
    while let Some(loss) = run.step()? {
        let step = run.trainer.steps;
        losses.push(loss);
        bar.set_message(format!("loss {loss:.4}"));
        bar.set_position(step);
        if step == first || step == options.steps || step.is_multiple_of(options.steps.div_ceil(LOSS_LINES)) {
            let mean = losses.iter().sum::<f64>() / losses.len() as f64;
            bar.suspend(|| say(format!("step {step:>6}  loss {mean:.4}  {:.1} s", start.elapsed().as_secs_f64())));
            losses.clear();
        }
    }
    bar.finish_and_clear();
    if let Some(path) = &options.checkpoint {
        say(format!("Saved step {} to {}", options.steps, path.display()));
    }
    Ok(())
}

/// Unlike `println!`, it lets training go on when the reader has gone.
fn say(line: String) {
    _ = writeln!(stdout(), "{line}");
}
