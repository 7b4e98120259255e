//! Help for testing code that uses `latens`.

use std::fmt;

use latens_runtime::Value;

use crate::record::call;
use crate::{Device, Result, Tensor};

/// An `F32` scalar that fails on the worker, with kind [`Device`](crate::ErrorKind::Device).
#[track_caller]
pub fn simulate_error(device: &Device) -> Result<Tensor> {
    call("simulate_error", || Value::fault(&device.0).map(Tensor::plain))
}

/// Holds the device's worker until the guard is dropped, to prove that a call does not wait.
/// Work that was handed over earlier still runs.
pub fn pause(device: &Device) -> Paused {
    Paused { _guard: device.0.pause() }
}

/// The guard of [`pause`].
#[must_use = "the worker goes on as soon as this is dropped"]
pub struct Paused {
    _guard: latens_runtime::Pause,
}

impl fmt::Debug for Paused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Paused")
    }
}
