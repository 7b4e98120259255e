//! The threads that kernels run on.

use std::any::Any;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use latens_dense::NoRoom;
use latens_ir::{Error, Result, err};
use parking_lot::{Mutex, RwLock};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// The threads that a kernel may use, with the one that launches it.
pub fn count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.parse().ok());
        asked.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get)
    });
    *COUNT
}

/// A pool, unless the system refuses to start its threads. It is then asked again the next time.
///
/// It is not rayon's global one: a user's tasks could fill that while they wait for these kernels.
fn started(pool: &'static OnceLock<ThreadPool>, name: &'static str, threads: usize) -> Option<&'static ThreadPool> {
    pool.get().or_else(|| {
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        let new = builder.thread_name(move |index| format!("latens-{name}-{index}")).build().ok()?;
        Some(pool.get_or_init(|| new))
    })
}

/// The pool for work that its caller only waits for.
fn whole_pool() -> Option<&'static ThreadPool> {
    static POOL: OnceLock<ThreadPool> = OnceLock::new();
    started(&POOL, "pool", count())
}

/// That pool, unless there is only one thread to be had.
pub fn pool() -> Option<&'static ThreadPool> {
    (count() > 1).then(whole_pool).flatten()
}

/// The pool for work that its caller shares in. A busy thread of a pool wakes the others, so one more than there are
/// free cores would keep taking the caller's.
fn helpers() -> Option<&'static ThreadPool> {
    static POOL: OnceLock<ThreadPool> = OnceLock::new();
    (count() > 1).then(|| started(&POOL, "help", count() - 1)).flatten()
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

/// Work that other threads may join until its owner withdraws it.
struct Offer {
    /// A helper holds the lock for reading while it works.
    work: RwLock<Option<&'static (dyn Fn() + Sync)>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Offer {
    fn join(&self) {
        let Some(guard) = self.work.try_read() else { return };
        if let Some(work) = *guard
            && let Err(panic) = catch_unwind(AssertUnwindSafe(work))
        {
            *self.panic.lock() = Some(panic);
        }
    }
}

/// Runs `work` on this thread and on as many others as `units` pieces of work can occupy. The calling thread starts at
/// once, and waits only for the helpers that have started, so a busy core holds up one unit at most.
pub fn share(units: usize, work: impl Fn(&Queue) + Sync) {
    let queue = Queue { next: AtomicUsize::new(0), count: units };
    match (units > 1).then(helpers).flatten() {
        Some(pool) => offer(pool, count().min(units) - 1, &|| work(&queue)),
        None => work(&queue),
    }
}

/// A `rayon` scope would wait for every helper to be scheduled, even with no work left.
fn offer(pool: &ThreadPool, helpers: usize, work: &(dyn Fn() + Sync)) {
    // SAFETY: the reference is used only under the lock, and is taken out below, before this returns or unwinds.
    let unbounded = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(work) };
    let offer = Arc::new(Offer { work: RwLock::new(Some(unbounded)), panic: Mutex::new(None) });
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        for _ in 0..helpers {
            let offer = offer.clone();
            pool.spawn(move || offer.join());
        }
        work();
    }));
    *offer.work.write() = None;
    if let Some(panic) = outcome.err().or_else(|| offer.panic.lock().take()) {
        resume_unwind(panic);
    }
}

/// As [`share`], for calls of `latens-dense`. A helper that cannot get the memory for them stays out.
pub fn share_dense(units: usize, work: impl Fn(&Queue) + Sync) -> Result<()> {
    latens_dense::prepare_thread().map_err(out_of_memory)?;
    share(units, |queue| {
        if latens_dense::prepare_thread().is_ok() {
            work(queue);
        }
    });
    Ok(())
}

/// Runs calls of `latens-dense` that use the whole pool, for up to `products` products at once.
pub fn install_dense(products: usize, work: impl FnOnce() + Send) -> Result<()> {
    let pool = whole_pool().ok_or_else(|| err!(OutOfMemory, "the system refused to start the CPU's threads"))?;
    pool.install(|| latens_dense::prepare_pool(products).map(|()| work())).map_err(out_of_memory)
}

fn out_of_memory(NoRoom(bytes): NoRoom) -> Error {
    err!(OutOfMemory, "the system refused the {bytes} bytes that a thread needs for matrix products")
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

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn work_ends_while_every_helper_is_held_up() {
        let pool = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let barrier = Arc::new(Barrier::new(2));
        let held = barrier.clone();
        pool.spawn(move || _ = held.wait());
        let calls = AtomicUsize::new(0);
        offer(&pool, 1, &|| _ = calls.fetch_add(1, Ordering::Relaxed));
        barrier.wait();
        pool.install(|| ());
        assert_eq!(calls.into_inner(), 1);
    }

    #[test]
    fn a_panic_of_a_helper_reaches_the_caller() {
        let pool = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
        let barrier = Barrier::new(2);
        let work = || {
            barrier.wait();
            assert!(pool.current_thread_index().is_none());
        };
        assert!(catch_unwind(AssertUnwindSafe(|| offer(&pool, 1, &work))).is_err());
    }
}
