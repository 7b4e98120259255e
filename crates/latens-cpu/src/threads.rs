//! The threads that kernels run on.

use std::any::Any;
use std::cell::Cell;
use std::num::NonZero;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use latens_dense::NoRoom;
use latens_ir::{Error, Result, err};
use parking_lot::{Mutex, RwLock};
use rayon::{ThreadPool, ThreadPoolBuilder};
use smallvec::SmallVec;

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

/// The units that one thread starts on. It has the same ones in every launch, and so finds their data in its own cache.
struct Home {
    units: Range<usize>,
    taken: AtomicUsize,
}

/// One thread's way to the numbers below a count, each of which is handed out once: those of its home, and then any
/// that other homes have left.
pub struct Queue<'a> {
    homes: &'a [Home],
    own: usize,
    emptied: Cell<usize>,
    backwards: bool,
}

impl Iterator for &Queue<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.emptied.get() < self.homes.len() {
            let Home { units, taken } = &self.homes[(self.own + self.emptied.get()) % self.homes.len()];
            let number = taken.fetch_add(1, Ordering::Relaxed);
            if number < units.len() {
                return Some(if self.backwards { units.end - 1 - number } else { units.start + number });
            }
            self.emptied.set(self.emptied.get() + 1);
        }
        None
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
    share_in_direction(units, false, &work);
}

/// The same, where each home may be taken from its last unit to its first.
pub fn share_in_direction(units: usize, backwards: bool, work: &(dyn Fn(&Queue) + Sync)) {
    let pool = (units > 1).then(helpers).flatten();
    let threads = if pool.is_some() { count().min(units) } else { 1 };
    let home = |at: usize| Home { units: units * at / threads..units * (at + 1) / threads, taken: AtomicUsize::new(0) };
    let homes = SmallVec::<[_; 8]>::from_iter((0..threads).map(home));
    let take_part = || {
        let own = pool.and_then(ThreadPool::current_thread_index).map_or(0, |helper| helper + 1);
        work(&Queue { homes: &homes, own, emptied: Cell::new(0), backwards });
    };
    match pool {
        Some(pool) => offer(pool, threads - 1, &take_part),
        None => take_part(),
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
    fn every_unit_is_handed_out_once_in_either_direction() {
        for (units, backwards) in (0..40).flat_map(|units| [(units, false), (units, true)]) {
            let taken = Mutex::new(Vec::new());
            share_in_direction(units, backwards, &|queue| queue.for_each(|unit| taken.lock().push(unit)));
            let mut taken = taken.into_inner();
            taken.sort_unstable();
            assert_eq!(taken, Vec::from_iter(0..units));
        }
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
