//! Keeps every thread out of NVIDIA's libraries while the process tears them down.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use latens_ir::{Result, ensure};

/// How long an exit waits for calls that are under way.
const PATIENCE: Duration = Duration::from_secs(10);

static CALLS: AtomicUsize = AtomicUsize::new(0);
static CLOSED: AtomicBool = AtomicBool::new(false);

/// Leave to call the libraries, until it is dropped.
pub struct Pass(());

impl Pass {
    pub fn new() -> Result<Pass> {
        CALLS.fetch_add(1, SeqCst);
        let pass = Pass(());
        ensure!(!CLOSED.load(SeqCst), Device, "the process is exiting");
        Ok(pass)
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}

extern "C" fn close() {
    let start = Instant::now();
    let first = !CLOSED.swap(true, SeqCst);
    while first && CALLS.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Call after a library has started up. Exit handlers run newest first, so this one then runs
/// before that library's own.
pub fn precede_library() {
    // SAFETY: `close` is a plain function that lives as long as the process.
    unsafe { libc::atexit(close) };
}

/// Call on a thread that opens a GPU. If it is the main thread, the libraries are closed as it
/// ends, which is before any exit handler, even one that a call now under way will register.
pub fn watch_thread() {
    #[cfg(target_os = "linux")]
    // SAFETY: neither call has preconditions.
    if unsafe { libc::gettid() == libc::getpid() } {
        struct Watch;
        impl Drop for Watch {
            fn drop(&mut self) {
                close();
            }
        }
        thread_local!(static WATCH: Watch = const { Watch });
        _ = WATCH.try_with(|_| ());
    }
}
