//! The trace that `LATENS_TRACE` asks for, in Chrome's JSON format, which Perfetto opens.
//!
//! The file is whole after every event, so it needs no closing and survives a crash.

use std::cell::OnceCell;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use latens_ir::backend::Stamps;
use latens_ir::{Result, err};
use parking_lot::Mutex;
use serde_json::{Value, json};

/// The trace stops at this size.
const MAX_BYTES: u64 = 1 << 30;
/// The most launches whose times are awaited. Past that, the worker waits for the device.
const MAX_PENDING: usize = 1 << 14;
const END: &str = "\n]\n";

static TRACE: OnceLock<Result<Option<Trace>>> = OnceLock::new();

struct Trace {
    start: Instant,
    /// `None` once it is full or has failed.
    writer: Mutex<Option<Writer>>,
    pending: Mutex<VecDeque<(String, Label, Stamps)>>,
}

struct Writer {
    file: File,
    /// Where [`END`] starts.
    len: u64,
    /// Each track's number, and the end of its last event.
    tracks: HashMap<String, (usize, f64)>,
}

/// What an event is called, and what a click on it shows.
pub struct Label {
    pub category: &'static str,
    pub name: String,
    pub details: Value,
}

impl Label {
    pub fn new(category: &'static str, name: impl Into<String>) -> Label {
        Label { category, name: name.into(), details: json!({}) }
    }
}

/// Starts the trace, once, if one is asked for. `%p` in its path stands for the process's id.
pub fn open() -> Result<()> {
    let open = || {
        let Some(path) = std::env::var_os("LATENS_TRACE").filter(|path| !path.is_empty()) else { return Ok(None) };
        let path = path
            .to_str()
            .map_or(PathBuf::from(&path), |text| text.replace("%p", &std::process::id().to_string()).into());
        let first = json!({ "ph": "M", "name": "process_name", "pid": 1, "args": { "name": "latens" } });
        let start = |mut file: File| {
            write!(file, "[\n{first}{END}")?;
            Ok(Writer { len: file.stream_position()? - END.len() as u64, file, tracks: HashMap::new() })
        };
        let writer = File::create(&path).and_then(start).map_err(|error| {
            err!(Io, "LATENS_TRACE: {} cannot be written: {error}; name a file in a folder that exists", path.display())
        })?;
        Ok(Some(Trace { start: Instant::now(), writer: Mutex::new(Some(writer)), pending: Mutex::default() }))
    };
    TRACE.get_or_init(open).as_ref().map(drop).map_err(Clone::clone)
}

#[inline]
fn get() -> Option<&'static Trace> {
    TRACE.get()?.as_ref().ok()?.as_ref()
}

#[inline]
pub fn is_on() -> bool {
    get().is_some()
}

/// An event on this thread's track, which ends when it is dropped.
pub struct Span(Option<Box<(Label, Instant)>>);

#[inline]
pub fn span(label: impl FnOnce() -> Label) -> Span {
    Span(get().map(|_| Box::new((label(), Instant::now()))))
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        if let Some(span) = self.0.take() {
            since(span.1, span.0);
        }
    }
}

/// An event on this thread's track, from `start` until now.
#[cold]
pub fn since(start: Instant, label: Label) {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static TRACK: OnceCell<String> = const { OnceCell::new() });
    let name = || match (std::thread::current().name().unwrap_or("thread"), THREADS.fetch_add(1, Relaxed)) {
        ("latens-solver", number) => format!("solver #{number}"),
        (name, number) => match name.strip_prefix("latens-").filter(|name| *name != "reader") {
            Some(hardware) => format!("worker {hardware} #{number}"),
            None => format!("caller {name} #{number}"),
        },
    };
    if let Some(trace) = get() {
        _ = TRACK.try_with(|track| trace.write(track.get_or_init(name), label, [start, Instant::now()], true));
    }
}

/// The recording of a window, which several threads may have had a part in.
#[cold]
pub fn recorded(device: &str, start: Instant, label: Label) {
    if let Some(trace) = get() {
        trace.write(&format!("callers of {device}"), label, [start, Instant::now()], false);
    }
}

/// An event on a stream of `device`. It is written once the device has passed both stamps.
pub fn launched(device: &str, label: Label, stamps: Stamps) {
    let Some(trace) = get() else { return };
    trace.pending.lock().push_back((format!("{device} {}", stamps[0].stream()), label, stamps));
    while trace.pending.lock().len() > MAX_PENDING {
        collect();
        std::thread::yield_now();
    }
}

/// Writes the launches that have finished.
#[inline]
pub fn collect() {
    get().into_iter().for_each(Trace::collect);
}

impl Trace {
    #[cold]
    fn collect(&self) {
        let (mut pending, mut busy) = (self.pending.lock(), Vec::new());
        for (track, label, stamps) in std::mem::take(&mut *pending) {
            let time = |at: usize| if busy.contains(&track) { Ok(None) } else { stamps[at].time() };
            match (time(1), time(0)) {
                (Ok(Some(end)), Ok(Some(start))) => self.write(&track, label, [start, end], false),
                (Ok(_), Ok(_)) => {
                    busy.extend((!busy.contains(&track)).then(|| track.clone()));
                    pending.push_back((track, label, stamps));
                }
                // The device is lost, which its readers are told.
                _ => {}
            }
        }
    }

    /// Events of a stream do not nest. Its clock is not the host's, so they are kept from overlapping.
    fn write(&self, track: &str, Label { category, name, details }: Label, times: [Instant; 2], nests: bool) {
        let mut slot = self.writer.lock();
        let Some(writer) = &mut *slot else { return };
        let [start, end] = times.map(|time| time.saturating_duration_since(self.start).as_nanos() as f64);
        let (mut text, count) = (String::new(), writer.tracks.len());
        let (tid, last) = writer.tracks.entry(track.into()).or_insert_with(|| {
            let name =
                json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": count + 2, "args": { "name": track } });
            text = format!(",\n{name}");
            (count + 2, 0.0)
        });
        let start = if nests { start } else { start.max(*last) };
        *last = end.max(start);
        let event = json!({
            "ph": "X", "cat": category, "name": name, "pid": 1, "tid": *tid, "args": details,
            "ts": start / 1e3, "dur": (*last - start) / 1e3,
        });
        text += &format!(",\n{event}{END}");
        if let Err(error) = writer.append(&text) {
            tracing::warn!(%error, "the trace has stopped");
            // A write that was cut short has overwritten the end.
            _ = writer.file.set_len(writer.len).and_then(|()| writer.write_at_end(END));
            *slot = None;
        }
    }
}

impl Writer {
    fn append(&mut self, text: &str) -> std::io::Result<()> {
        if self.len + text.len() as u64 > MAX_BYTES {
            return Err(std::io::Error::other("it has reached its limit of 1 GiB"));
        }
        self.write_at_end(text).map(|()| self.len += (text.len() - END.len()) as u64)
    }

    fn write_at_end(&mut self, text: &str) -> std::io::Result<()> {
        self.file.seek(SeekFrom::Start(self.len))?;
        self.file.write_all(text.as_bytes())
    }
}
