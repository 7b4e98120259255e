//! A small library that Python calls, with NumPy's or PyTorch's arrays and no copy. `smooth.py` is its other half.

use std::ffi::c_char;

use latens::dlpack::Dlpack;
use latens::dlpack::ffi::{DLDeviceType, DLManagedTensorVersioned};
use latens::{Device, Error, Result, Tensor};

/// Replaces each element by the mean of it and its neighbours along the last axis, `steps` times, with periodic ends.
fn smooth(x: &Tensor, steps: u32) -> Result<Tensor> {
    (0..steps).try_fold(x.clone(), |x, _| Ok((x.roll(1, -1)? + x.roll(-1, -1)? + &x) / 3))
}

/// # Safety
/// As for [`latens_smooth`].
unsafe fn smooth_foreign(x: *mut DLManagedTensorVersioned, steps: u32) -> Result<Dlpack> {
    // SAFETY: the caller's promise.
    let x = unsafe { Dlpack::from_raw(x) }.map_err(Error::other)?;
    let place = x.validate().map_err(Error::other)?.device();
    let device =
        if place.device_type == DLDeviceType::CUDA { Device::cuda(place.device_id as usize) } else { Device::cpu() };
    // SAFETY: the caller waits for this function, which waits for the result.
    smooth(&unsafe { Tensor::from_dlpack(x, &device?) }?, steps)?.to_dlpack()
}

/// Takes over `x`, and returns the smoothed tensor. On failure it returns null, and writes a C string to `message`.
///
/// # Safety
/// `x` must be a valid tensor that does not change during the call. `message` must be `capacity` bytes of zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn latens_smooth(
    x: *mut DLManagedTensorVersioned,
    steps: u32,
    message: *mut c_char,
    capacity: usize,
) -> *mut DLManagedTensorVersioned {
    // SAFETY: the caller's promise.
    let outcome = unsafe { smooth_foreign(x, steps) };
    outcome.map(Dlpack::into_raw).unwrap_or_else(|error| {
        let text = error.to_string();
        // SAFETY: the caller's promise. The last byte stays zero.
        unsafe { message.copy_from(text.as_ptr().cast(), text.len().min(capacity.saturating_sub(1))) };
        std::ptr::null_mut()
    })
}

/// To be called before Python exits, and without its lock.
#[unsafe(no_mangle)]
pub extern "C" fn latens_smooth_close() {
    latens::dlpack::stop_releasing();
}
