//! How the caller and the worker wait for each other: they watch for a while, and then sleep.

use std::task::Poll;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError};

/// Asks until it is ready, or `patience` has run out.
pub fn watch<T>(patience: Duration, mut ask: impl FnMut() -> Poll<T>) -> Poll<T> {
    // The model checker has no clock, and switches threads only where they yield.
    #[cfg(test)]
    if patience > Duration::ZERO {
        loop {
            match ask() {
                Poll::Pending => crate::sync::thread::yield_now(),
                ready => return ready,
            }
        }
    }
    let mut start = None;
    loop {
        // Reading the clock takes longer than asking.
        for _ in 0..16 {
            if let ready @ Poll::Ready(_) = ask() {
                return ready;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > patience => return Poll::Pending,
            waited if waited > patience / 8 => std::thread::yield_now(),
            _ => {}
        }
    }
}

/// The next message, or `None` if there will be none.
pub fn receive<T>(channel: &Receiver<T>, patience: Duration) -> Option<T> {
    let ask = || match channel.try_recv() {
        Err(TryRecvError::Empty) => Poll::Pending,
        other => Poll::Ready(other.ok()),
    };
    if let Poll::Ready(message) = watch(patience, ask) { message } else { channel.recv().ok() }
}

/// The answer, or `None` if there will be none.
pub fn await_answer<T>(answer: oneshot::Receiver<T>, patience: Duration) -> Option<T> {
    _ = watch(patience, || if answer.has_message() || answer.is_closed() { Poll::Ready(()) } else { Poll::Pending });
    answer.recv().ok()
}
