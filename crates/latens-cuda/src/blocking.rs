//! Extends `CUDA_LAUNCH_BLOCKING=1`, with which the driver finishes each launch before it returns, to all threads.
//! compute-sanitizer's racecheck loses track of kernels that overlap.

use std::sync::LazyLock;

use parking_lot::{Mutex, MutexGuard};

static TURNS: LazyLock<Option<Mutex<()>>> =
    LazyLock::new(|| std::env::var_os("CUDA_LAUNCH_BLOCKING").is_some_and(|value| value == "1").then(Mutex::default));

/// If launches block, the right to make one. Take no other lock while it is held.
pub fn turn() -> Option<MutexGuard<'static, ()>> {
    TURNS.as_ref().map(Mutex::lock)
}
