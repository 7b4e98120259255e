//! The loop of the example `train`.

use std::fs;

use latens::random::Rng;
use latens::{Device, ErrorKind, Result};

use crate::support::{Folder, TEXT, assert_fails};
use crate::train::{run::Run, sample, text::Text};

const OPTIMIZERS: [&str; 2] = ["--optimizer adamw", "--optimizer muon"];

#[test]
fn the_loss_falls_from_that_of_a_guess() -> Result<()> {
    for optimizer in OPTIMIZERS {
        let losses = Folder::with_text()?.train(&format!("{optimizer} --steps 60 --lr 0.01"))?.losses;
        assert!((losses[0] - 256_f64.ln()).abs() < 0.2, "{optimizer}: {losses:?}");
        // Knowing only how common each byte is gives 3.2.
        assert!(losses[59] < 2.0, "{optimizer}: {losses:?}");
    }
    Ok(())
}

#[test]
fn a_finished_run_that_is_extended_has_the_bits_of_an_unbroken_one() -> Result<()> {
    for optimizer in OPTIMIZERS {
        let folder = Folder::with_text()?;
        let unbroken = folder.train(&format!("{optimizer} --steps 7"))?;
        let first = folder.train(&format!("{optimizer} --steps 3 --checkpoint @run"))?;
        let second = folder.train(&format!("{optimizer} --steps 7 --checkpoint @run --resume"))?;
        assert_eq!([first.losses, second.losses.clone()].concat(), unbroken.losses);
        second.assert_same_bits(&unbroken)?;
    }
    Ok(())
}

#[test]
fn a_run_that_is_stopped_resumes_from_its_last_save_to_the_same_file() -> Result<()> {
    for optimizer in OPTIMIZERS {
        let (folder, flags) = (Folder::with_text()?, format!("{optimizer} --steps 7 --save-every 2 --checkpoint"));
        let unbroken = folder.train(&format!("{flags} @unbroken"))?;
        let (options, device) = (folder.options(&format!("{flags} @stopped"))?, Device::auto()?.isolated()?);
        let mut stopped = Run::open(&options, &device)?;
        (0..5).try_for_each(|_| stopped.step().map(drop))?;
        assert_eq!(folder.train(&format!("{flags} @stopped --resume"))?.losses, unbroken.losses[4..]);
        assert!(fs::read(folder.path("stopped"))? == fs::read(folder.path("unbroken"))?, "the files differ");
    }
    Ok(())
}

#[test]
fn a_run_under_a_memory_limit_evicts_and_has_the_same_bits() -> Result<()> {
    for optimizer in OPTIMIZERS {
        let (folder, flags) = (Folder::with_text()?, format!("{optimizer} --layers 4 --context 64 --batch 16"));
        let free = folder.train(&format!("{flags} --steps 4"))?;
        let limit = free.device.stats().peak_bytes * 6 / 10;
        let flags = format!("{flags} --memory-limit {limit} --checkpoint @run");
        let first = folder.train(&format!("{flags} --steps 2"))?;
        let second = folder.train(&format!("{flags} --steps 4 --resume"))?;
        assert_eq!([&first.losses[..], &second.losses].concat(), free.losses);
        second.assert_same_bits(&free)?;
        for stats in [first.device.stats(), second.device.stats()] {
            assert!(stats.evictions > 0 && stats.peak_bytes <= limit, "{optimizer} within {limit}: {stats:?}");
        }
    }
    Ok(())
}

#[test]
fn a_memory_limit_that_is_too_small_is_an_error() -> Result<()> {
    let error = Folder::with_text()?.train("--memory-limit 64KiB").err().expect("it cannot fit");
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    Ok(())
}

#[test]
fn the_seed_and_the_dropout_change_the_loss() -> Result<()> {
    let folder = Folder::with_text()?;
    let usual = folder.train("--steps 1")?.losses;
    assert_ne!(folder.train("--steps 1 --seed 1")?.losses, usual);
    assert_ne!(folder.train("--steps 1 --dropout 0")?.losses, usual);
    Ok(())
}

#[test]
fn the_learning_rate_rises_holds_and_falls() -> Result<()> {
    let settings = Folder::empty()?.options("--lr 0.5")?.settings;
    assert_eq!([10, 20, 500, 2000].map(|step| settings.rate_at(step)), [0.25, 0.5, 0.5, 0.25]);
    Ok(())
}

#[test]
fn a_text_of_one_row_is_every_row_of_a_batch() -> Result<()> {
    let folder = Folder::empty()?;
    fs::write(folder.path("text"), TEXT)?;
    let text = Text::load(&folder.path("text"), TEXT.len() - 1)?;
    assert_eq!(text.bytes(), TEXT);
    let batch = text.batch(3, &mut Rng::new(0), &Device::auto()?)?.to_vec::<i32>()?;
    assert_eq!(batch, Vec::from_iter(TEXT.repeat(3).into_iter().map(i32::from)));
    Ok(())
}

#[test]
fn a_text_that_is_missing_empty_short_or_huge_is_refused() -> Result<()> {
    let folder = Folder::empty()?;
    assert_fails(folder.train(""), &[&folder.path("text").to_string_lossy()]);
    for (len, cause) in [(0, "is empty"), (16, "--context 16 needs 17 bytes"), ((1 << 30) + 1, "limit of 1 GiB")] {
        fs::File::create(folder.path("text"))?.set_len(len)?;
        assert_fails(folder.train(""), &[cause]);
    }
    Ok(())
}

#[test]
fn bad_settings_are_refused() -> Result<()> {
    let folder = Folder::with_text()?;
    for (flags, cause) in [
        ("--heads 5", "multiple of --heads 5"),
        ("--heads 0", "1..=8192"),
        ("--layers 256 --width 8192", "limit of a billion"),
        ("--dropout 1", "below 1"),
        ("--lr nan", "above 0"),
        ("--memory-limit lots", "512MiB"),
        ("--resume", "--checkpoint"),
    ] {
        assert_fails(folder.train(flags), &[cause]);
    }
    Ok(())
}

#[test]
fn a_sample_outlasts_the_context_and_continues_what_was_learned() -> Result<()> {
    let folder = Folder::empty()?;
    fs::write(folder.path("text"), "abc\x1b".repeat(20))?;
    let trained = folder.train("--steps 100 --lr 0.01")?;
    assert_eq!(sample::write(trained.trainer, b'a', 40, &trained.device)?, "abc\u{fffd}".repeat(10));
    Ok(())
}
