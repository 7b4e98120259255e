//! The threads that kernels run on.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Not rayon's global pool: a user's tasks could fill that one while they wait for these kernels.
static POOL: LazyLock<Option<ThreadPool>> =
    LazyLock::new(|| ThreadPoolBuilder::new().thread_name(|index| format!("latens-cpu-{index}")).build().ok());

/// The pool, unless there is only one thread to be had.
pub fn pool() -> Option<&'static ThreadPool> {
    POOL.as_ref().filter(|pool| pool.current_num_threads() > 1)
}

/// Runs `work` so that what it hands to `rayon` goes to the pool.
pub fn install<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    match &*POOL {
        Some(pool) => pool.install(work),
        None => work(),
    }
}

/// Hands out the numbers below a count, each once.
pub struct Queue {
    next: AtomicUsize,
    count: usize,
}

impl Iterator for &Queue {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        Some(self.next.fetch_add(1, Ordering::Relaxed)).filter(|&unit| unit < self.count)
    }
}

/// Runs `work` on this thread and on as many others as `units` pieces of work can occupy. The
/// calling thread starts at once, so a helper that wakes late costs only its share.
pub fn share(units: usize, work: impl Fn(&Queue) + Sync) {
    let queue = Queue { next: AtomicUsize::new(0), count: units };
    match (units > 1).then(pool).flatten() {
        Some(pool) => pool.in_place_scope(|scope| {
            for _ in 1..pool.current_num_threads().min(units) {
                scope.spawn(|_| work(&queue));
            }
            work(&queue);
        }),
        None => work(&queue),
    }
}

/// A pointer that threads may share, because each touches its own part of the memory.
#[derive(Clone, Copy)]
pub struct Shared<T>(*mut T);

// SAFETY: using the pointer is unsafe anyway, and each use says why it does not race.
unsafe impl<T> Sync for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Send for Shared<T> {}

impl<T> Shared<T> {
    pub fn new(pointer: *mut T) -> Self {
        Self(pointer)
    }

    pub fn get(&self) -> *mut T {
        self.0
    }
}
