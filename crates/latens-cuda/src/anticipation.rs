//! Compiles kernels that may soon be wanted into the disk cache, on a thread of its own. It never touches a GPU.

use std::sync::LazyLock;
use std::sync::mpsc::{SyncSender, sync_channel};

use latens_ir::kernel::Bundle;

use crate::driver::Gpu;
use crate::{codegen, modules, nvrtc};

/// The requests that may wait. A loop has one for each of its windows, and any more are dropped.
const MAX_REQUESTS: usize = 32;

static REQUESTS: LazyLock<SyncSender<(&'static Gpu, Vec<Bundle>)>> = LazyLock::new(|| {
    let (sender, requests) = sync_channel(MAX_REQUESTS);
    let serve = move || requests.iter().for_each(|(gpu, bundles)| compile_now(gpu, bundles));
    // Without the thread, each kernel is compiled when it is needed.
    _ = std::thread::Builder::new().name("latens-compile".into()).stack_size(nvrtc::STACK_SIZE).spawn(serve);
    sender
});

pub fn compile(gpu: &'static Gpu, bundles: Vec<Bundle>) {
    if modules::has_disk_cache() {
        _ = REQUESTS.try_send((gpu, bundles));
    }
}

fn compile_now(gpu: &'static Gpu, bundles: Vec<Bundle>) {
    let mut sources = Vec::new();
    for source in bundles.iter().map(|bundle| codegen::fused(bundle).source) {
        if !sources.contains(&source) && !modules::is_loaded(gpu, &source) {
            // A failure comes again, and is reported, if the kernel is ever needed.
            _ = modules::cubin(gpu.architecture, &source);
            sources.push(source);
        }
    }
}
