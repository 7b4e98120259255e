//! Device memory that is counted, and the sizes that limit it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use latens_ir::backend::Memory;
use latens_ir::{Result, err};

use crate::device::Shared;

/// The bytes of a tensor or a workspace. They count as in use until this is dropped.
pub struct Storage {
    pub memory: Box<dyn Memory>,
    pub owner: Arc<Shared>,
    /// The back end's epoch in which it was last written.
    pub epoch: AtomicU64,
}

impl Storage {
    pub fn new(memory: Box<dyn Memory>, owner: &Arc<Shared>) -> Arc<Storage> {
        owner.counters.peak_bytes.raise_to(owner.counters.bytes_in_use.add(memory.bytes()));
        Arc::new(Storage { memory, owner: owner.clone(), epoch: AtomicU64::new(u64::MAX) })
    }
}

impl Memory for Storage {
    fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    fn address(&self) -> u64 {
        self.memory.address()
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.owner.counters.bytes_in_use.subtract(self.memory.bytes());
    }
}

/// Reads a size such as `512MiB`, `8GB`, `1.5g` or `4096`. `KB` to `TB` are powers of 1000. `KiB` to
/// `TiB` are powers of 1024, and so is a bare letter, as in Docker and the JVM.
pub fn parse_size(text: &str) -> Result<u64> {
    let size = || {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) =
            lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
        let unit = unit.trim_start();
        let scale = match unit.chars().next().and_then(|letter| "kmgt".find(letter)) {
            Some(power) if matches!(&unit[1..], "" | "i" | "ib") => 1024_u128.pow(power as u32 + 1),
            Some(power) if &unit[1..] == "b" => 1000_u128.pow(power as u32 + 1),
            None if matches!(unit, "" | "b") && !number.contains('.') => 1,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        u64::try_from(digits.checked_mul(scale)? / 10_u128.checked_pow(fraction.len() as u32)?).ok()
    };
    size().ok_or_else(|| err!(InvalidArgument, "{text:?} is no size; write it like 512MiB, 8GB, 8g or 1000000"))
}
