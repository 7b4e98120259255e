//! cuDNN's plans, their cache, and the handle that runs them. All devices on a card share these.

use std::ffi::c_int;
use std::sync::{Arc, Once};

use latens_ir::convolution::Role;
use latens_ir::{Result, err};
use parking_lot::{Mutex, MutexGuard};
use quick_cache::unsync::Cache;

use super::Problem;
use super::cudnn::{Descriptor, Handle, Kind, Value};
use super::engine::{self, Choice, unique_id};
use crate::driver::{Gpu, PerGpu, Stream};
use crate::memory::{leave_room_for_driver, with_room};
use crate::{blocking, exit};

/// The host memory that one card's cached plans may take. They have none on the card.
const CACHE_BYTES: usize = 64 << 20;
/// What is allowed for a plan and its descriptors.
const PLAN_BYTES: usize = 64 << 10;

// The names of a variant pack's attributes.
const UNIQUE_IDS: c_int = 1000;
const DATA_POINTERS: c_int = 1001;
const WORKSPACE: c_int = 1003;

static PLANS: PerGpu<Plans> = PerGpu::new();
static HANDLE: PerGpu<Mutex<Option<Handle>>> = PerGpu::new();

/// `None` where cuDNN has no fit engine.
struct Plans(Mutex<Cache<Problem, Option<Arc<Plan>>>>);

impl Default for Plans {
    fn default() -> Plans {
        Plans(Mutex::new(Cache::new(CACHE_BYTES / PLAN_BYTES)))
    }
}

/// Its kernels are cuDNN's precompiled ones, so a graph that has captured them can outlive it.
pub struct Plan {
    choice: Choice,
    pub workspace: usize,
}

/// The plan for `problem`, unless cuDNN has no fit engine.
pub fn find(gpu: &'static Gpu, problem: &Problem) -> Result<Option<Arc<Plan>>> {
    // A shard with no examples still has a gradient for the weight.
    if problem.sizes.batch == 0 {
        return Ok(None);
    }
    let Plans(plans) = PLANS.get(gpu);
    if let Some(known) = plans.lock().get(problem) {
        return Ok(known.clone());
    }
    leave_room_for_driver(gpu)?;
    let choice = with_room(gpu, || {
        let _entered = gpu.enter()?;
        engine::choose(&*handle(gpu)?, problem)
    })?;
    static STARTED: Once = Once::new();
    STARTED.call_once(exit::precede_library);
    let plan = choice.map(|choice| Arc::new(Plan { workspace: choice.workspace, choice }));
    plans.lock().insert(problem.clone(), plan.clone());
    Ok(plan)
}

/// The card's handle, which no other thread has meanwhile.
fn handle(gpu: &'static Gpu) -> Result<parking_lot::MappedMutexGuard<'static, Handle>> {
    let mut handle = HANDLE.get(gpu).lock();
    if handle.is_none() {
        // Making it may wait for the whole GPU. No capture can be waiting for the handle, since there is no plan yet.
        let _alone = gpu.enter_alone()?;
        *handle = Some(Handle::new()?);
    }
    Ok(MutexGuard::map(handle, |handle| handle.as_mut().expect("it has just been made")))
}

impl Plan {
    /// Starts the convolution, given the address of each tensor.
    ///
    /// # Safety
    /// The tensors must be there and aligned, and the workspace must have [`workspace`](Self::workspace) bytes.
    pub unsafe fn execute(&self, stream: &Stream, tensors: [(Role, u64); 3], workspace: u64) -> Result<()> {
        let ids = tensors.map(|(role, _)| unique_id(role));
        let addresses = tensors.map(|(_, address)| address);
        let attributes = [
            (UNIQUE_IDS, Value::Integers(&ids)),
            (DATA_POINTERS, Value::Addresses(&addresses)),
            (WORKSPACE, Value::Addresses(&[workspace])),
        ];
        let pack = Descriptor::new(Kind::VariantPack, &attributes)?;
        let pack = pack.ok_or_else(|| err!(Device, "cuDNN has refused the addresses of a convolution"))?;
        let _entered = stream.gpu.enter()?;
        let mut handle = handle(stream.gpu)?;
        let _turn = blocking::turn();
        // SAFETY: the caller's promise.
        let outcome = unsafe { handle.execute(stream, &self.choice.plan, &pack) };
        static STARTED: Once = Once::new();
        STARTED.call_once(exit::precede_library);
        outcome
    }
}
