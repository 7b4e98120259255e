//! Starts MPI once, and ends it as the process exits.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use latens_ir::{Result, ensure, err};

static PENDING: AtomicUsize = AtomicUsize::new(0);
static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);

/// Calls an MPI function and checks its result.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::session::check(stringify!($function), mpi_sys::$function($($argument),*))
    };
}
pub(crate) use call;

pub fn check(call: &str, code: c_int) -> Result<()> {
    if code == mpi_sys::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let mut text = [0_u8; 2048];
    // SAFETY: no MPI's messages are that long.
    unsafe { mpi_sys::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut 0) };
    Err(err!(Device, "{call} failed: {}", CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy()))
}

/// A collective that has been recorded and has not ended.
pub struct Pending(());

impl Default for Pending {
    fn default() -> Pending {
        PENDING.fetch_add(1, SeqCst);
        Pending(())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        PENDING.fetch_sub(1, SeqCst);
    }
}

pub fn give_up() {
    HAS_GIVEN_UP.store(true, SeqCst);
}

/// Whether MPI is running, with no request abandoned.
pub fn is_sound() -> bool {
    let mut has_ended = 0;
    // SAFETY: this may be called at any time.
    unsafe { mpi_sys::MPI_Finalized(&mut has_ended) };
    has_ended == 0 && !HAS_GIVEN_UP.load(SeqCst)
}

/// `MPI_Finalize` waits for every rank, so it is left out when one may never come. The launcher then
/// sees an abnormal end, and stops the others.
extern "C" fn finish() {
    if PENDING.load(SeqCst) == 0 && is_sound() {
        // SAFETY: no call is under way.
        unsafe { mpi_sys::MPI_Finalize() };
    }
}

/// A process that has failed leaves at once, since the others may be waiting for it in a collective. Only glibc
/// tells the status.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn finish_at_exit() {
    unsafe extern "C" {
        safe fn on_exit(handler: extern "C" fn(c_int, *mut libc::c_void), argument: *mut libc::c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut libc::c_void) {
        if status == 0 {
            finish();
        }
    }
    on_exit(handler, null_mut());
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn finish_at_exit() {
    // SAFETY: the handler is a function of this program.
    unsafe { libc::atexit(finish) };
}

/// See [`place`](crate::place). A program that has started MPI itself must end it too.
pub fn start() -> Result<[usize; 3]> {
    static PLACE: OnceLock<Result<[usize; 3]>> = OnceLock::new();
    // SAFETY: each call fills the variables that it is given, and all but the first follow MPI's start.
    let start = || unsafe {
        let (mut has_started, mut threading, needed) = (0, 0, mpi_sys::RSMPI_THREAD_MULTIPLE);
        call!(MPI_Initialized(&mut has_started))?;
        if has_started == 0 {
            call!(MPI_Init_thread(null_mut(), null_mut(), needed, &mut threading))?;
            finish_at_exit();
        }
        call!(MPI_Query_thread(&mut threading))?;
        ensure!(threading >= needed, Device, "MPI must be started with MPI_THREAD_MULTIPLE");
        let (world, mut machine, mut place) = (mpi_sys::RSMPI_COMM_WORLD, mpi_sys::RSMPI_COMM_NULL, [0; 3]);
        call!(MPI_Comm_set_errhandler(world, mpi_sys::RSMPI_ERRORS_RETURN))?;
        call!(MPI_Comm_rank(world, &mut place[0]))?;
        call!(MPI_Comm_size(world, &mut place[1]))?;
        call!(MPI_Comm_split_type(world, mpi_sys::RSMPI_COMM_TYPE_SHARED, 0, mpi_sys::RSMPI_INFO_NULL, &mut machine))?;
        call!(MPI_Comm_rank(machine, &mut place[2]))?;
        call!(MPI_Comm_free(&mut machine))?;
        Ok(place.map(|number| number as usize))
    };
    PLACE.get_or_init(start).clone()
}
