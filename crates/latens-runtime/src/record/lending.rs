//! Memory that is lent to another library, or borrowed from one.

use std::any::Any;
use std::sync::{Arc, LazyLock};

use crossbeam_channel::{Sender, unbounded};
use latens_ir::memory::{ALIGNMENT, DeviceSlice, Memory};
use latens_ir::{DType, Layout, Result, err};
use parking_lot::Mutex;

use super::device::Device;
use super::readback::Want;
use super::value::Value;
use crate::graph::{Handle, Node, Residence, Storage};
use crate::hardware::Hardware;

/// A tensor's memory, which stays alive and unchanged for as long as this does.
pub struct Loan {
    /// That of the element whose indices are all 0.
    pub address: u64,
    /// The shape, and the strides in elements.
    pub layout: Layout,
    _storage: Kept,
}

/// Keeps memory alive, and after its drop for as long as the hardware may still be reading it.
struct Kept {
    hardware: Hardware,
    owner: Option<Box<dyn Any + Send + Sync>>,
}

/// Lets go of memory on a thread of its own. A foreign deleter may need a lock, such as Python's, whose holder is
/// waiting for the worker.
static RELEASES: LazyLock<Sender<(Hardware, Box<dyn Any + Send + Sync>)>> = LazyLock::new(|| {
    let (sender, releases) = unbounded::<(Hardware, Box<dyn Any + Send + Sync>)>();
    _ = std::thread::Builder::new().name("latens-release".into()).spawn(move || {
        for (hardware, owner) in releases {
            // A GPU that cannot be waited for runs nothing any more.
            _ = hardware.synchronize();
            let is_releasing = IS_RELEASING.lock();
            let guard = HaltOnUnwind;
            if *is_releasing {
                drop(owner)
            } else {
                std::mem::forget(owner)
            }
            std::mem::forget(guard);
        }
    });
    sender
});

/// Locked while a deleter runs.
static IS_RELEASING: Mutex<bool> = Mutex::new(true);

/// Waits for a deleter that is running, and runs no more: memory that is lent or borrowed is then kept for good.
///
/// Call it before the other library shuts down, as from Python's `atexit`. PyTorch's deleter aborts the process if it
/// runs while Python exits. The caller must hold no lock that a deleter needs, such as Python's.
pub fn stop_releasing() {
    *IS_RELEASING.lock() = false;
}

/// Stops its thread for good. Python ends a thread that asks for its lock during exit by unwinding it, and that aborts
/// the process if it reaches the start of a Rust thread.
struct HaltOnUnwind;

impl Drop for HaltOnUnwind {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let Some(owner) = self.owner.take() else { return };
        if let Err(unsent) = RELEASES.send((self.hardware, owner)) {
            _ = self.hardware.synchronize();
            drop(unsent);
        }
    }
}

struct Borrowed {
    slice: DeviceSlice,
    _owner: Kept,
}

// SAFETY: the slice is fixed and aligned. Nothing writes to it, so it may be shared.
unsafe impl Memory for Borrowed {
    fn slice(&self) -> DeviceSlice {
        self.slice
    }
}

impl Value {
    /// Computes it, waits until the device has written it, and lends its memory out.
    pub fn lend(&self) -> Result<Loan> {
        let layout = self.layout()?.into_owned();
        let storage = self.read(Want::Memory)?.wait()?.into_storage();
        let storage = storage.ok_or_else(|| err!(Internal, "a tensor came without its memory"))?;
        let address = storage.slice.address + (layout.offset * self.dtype.size()) as u64;
        Ok(Loan {
            address,
            layout,
            _storage: Kept { hardware: self.device.hardware(), owner: Some(Box::new(storage)) },
        })
    }

    /// A tensor in the memory that `owner` keeps alive, once the hardware has finished all its work. The tensor is
    /// never donated, and nothing is recomputed from it.
    ///
    /// # Safety
    /// `address` must be that of the element whose indices are all 0, and aligned for `dtype`. Every element of `layout`,
    /// which must have some, must be readable by `device`, and stay unchanged until all ops on the tensor have run.
    pub unsafe fn borrow(
        device: &Device,
        dtype: DType,
        address: u64,
        mut layout: Layout,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Value> {
        let hardware = device.hardware();
        let _owner = Kept { hardware, owner: Some(owner) };
        hardware.synchronize()?;
        let size = dtype.size();
        let reaches = layout.shape.iter().zip(&layout.strides).map(|(&len, &stride)| (len as isize - 1) * stride);
        let (below, above): (Vec<_>, Vec<_>) = reaches.partition(|&reach| reach < 0);
        let lowest = address - (below.iter().sum::<isize>().unsigned_abs() * size) as u64;
        // Kernels count on a node being aligned, so the node starts a little earlier, and the view leaves that out.
        let start = lowest - lowest % ALIGNMENT as u64;
        layout.offset = (address - start) as usize / size;
        let count = layout.offset + above.iter().sum::<isize>().unsigned_abs() + 1;
        let slice = DeviceSlice { address: start, bytes: count * size };
        // Its ledger is its own, since the bytes are not the device's.
        let storage = Storage::new(Arc::new(Borrowed { slice, _owner }), slice, &Arc::default());
        let mut node = Node::new([count][..].into(), dtype, Residence::Resident(storage));
        node.is_borrowed = true;
        Value::whole(device, Handle::new(node)).view(layout)
    }
}
