//! Where a window closes, when the user has not closed it.
//!
//! A cut lets the device start while the caller records on. It also ends fusion, and whatever is held across it gets
//! written. So a window closes only at a [`Seam`], and only once it is due. The worse the seam, the more it must hold.
//!
//! A window is due when it is large, or when it is large beside what the device has had since it was last idle. So an
//! idle device gets work soon, and windows then grow geometrically.
//!
//! The rule sees only what is recorded, never a clock or the state of the device.

use foldhash::HashMap;
use latens_ir::cost::{Nanos, Properties};

/// A window with this many ops has spread the cost of its hand-over thinly enough.
const DUE_OPS: usize = 1024;
/// Planning takes more than linear time, so a window never has more ops than this.
const MAX_OPS: usize = 4096;
/// Nor more bytes of uploads, which stay on the host until it runs.
const MAX_UPLOAD_BYTES: usize = 16 << 20;
/// A device that runs beside the host should not be kept from this much work.
const DUE_WORK: Nanos = 1e6;
/// One that shares the host's cores gains less from an early start.
const DUE_WORK_ON_HOST: Nanos = 8e6;
/// About what it takes to record an op. A short window must keep the device busy while as many again are recorded.
const RECORDING_TIME: Nanos = 200.0;

/// A kind of place at which a window can close.
struct Seam {
    /// A window is large there with this many times [`DUE_OPS`], or times the work that is due.
    large: f64,
    /// A short one must have this many times the ops that the device has had since it was idle.
    growth: f64,
    /// It must also hold the work of this many launches, which pays for its hand-over.
    launches: f64,
}

/// The back edge of the outermost loop. Little is live there, and the same windows come again, with their plans.
const OUTER_EDGE: Seam = Seam { large: 1.0, growth: 0.5, launches: 8.0 };
/// That of an inner loop, or the end of a kernel. Either lies within a round, and leaves a rest that needs a plan too.
const WITHIN_ROUND: Seam = Seam { large: 2.0, growth: 16.0, launches: 3.0 };

/// A place in the user's code.
pub type Line = usize;

/// What an entry adds to a window.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    /// Not counting a launch.
    pub time: Nanos,
    /// Whether its result is written to memory anyway, so that a cut right after it costs no fusion.
    pub ends_kernel: bool,
    pub upload_bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    ops: usize,
    time: Nanos,
    /// That of the ops that end kernels, with their launches.
    unfused_time: Nanos,
    upload_bytes: usize,
}

/// Finds the end of a loop's body. That is the line that was the last to be seen for the first time.
#[derive(Clone, Copy, Default)]
struct LoopEnd {
    line: Line,
    /// Whether the latest call was at that line, and not for the first time.
    is_reached: bool,
}

impl LoopEnd {
    #[inline]
    fn note(&mut self, line: Line, is_new: bool) {
        self.is_reached = !is_new && line == self.line;
        if is_new {
            self.line = line;
        }
    }
}

/// The state of the rule, for one recorder.
pub struct Cuts {
    due_work: Nanos,
    launch: Nanos,
    /// Whether the device gains from short windows when it is idle.
    runs_beside_host: bool,
    /// The ops that it has had since it was last idle. Infinite if there is no such time.
    handed: f64,
    window: Tally,
    /// What has been recorded since the last cut at the outer loop's edge. Counting from there, and not from the last
    /// cut, brings the cuts inside a long body to the same places in every round.
    round: Tally,
    /// The lines since the user last closed a window, each with the number of the last window that had it.
    lines: HashMap<Line, u32>,
    number: u32,
    /// Among all of those lines.
    outer: LoopEnd,
    /// Among the lines of this window.
    inner: LoopEnd,
}

impl Cuts {
    pub fn new(device: &Properties) -> Cuts {
        Cuts {
            due_work: if device.runs_beside_host { DUE_WORK } else { DUE_WORK_ON_HOST },
            launch: device.launch,
            runs_beside_host: device.runs_beside_host,
            handed: f64::INFINITY,
            window: Tally::default(),
            round: Tally::default(),
            lines: HashMap::default(),
            number: 0,
            outer: LoopEnd::default(),
            inner: LoopEnd::default(),
        }
    }

    /// Whether [`begin_call`](Self::begin_call) would close the window.
    #[inline]
    pub fn closes_before(&self, line: Line) -> bool {
        self.is_outer_edge(line) || self.is_inner_edge(line)
    }

    /// Notes a call that is about to record. Returns whether the window closes first.
    #[inline]
    pub fn begin_call(&mut self, line: Line) -> bool {
        let is_outer_edge = self.is_outer_edge(line);
        let closes = is_outer_edge || self.is_inner_edge(line);
        if closes {
            if is_outer_edge {
                self.round = Tally::default();
            }
            self.next_window();
        }
        let last_seen = self.lines.insert(line, self.number);
        self.outer.note(line, last_seen.is_none());
        self.inner.note(line, last_seen != Some(self.number));
        closes
    }

    /// Notes an entry that has been recorded. Returns whether the window closes now.
    #[inline]
    pub fn end_entry(&mut self, entry: Entry) -> bool {
        for tally in [&mut self.window, &mut self.round] {
            tally.ops += 1;
            tally.time += entry.time;
            tally.unfused_time += if entry.ends_kernel { entry.time + self.launch } else { 0.0 };
            tally.upload_bytes += entry.upload_bytes;
        }
        let is_full = self.window.ops >= MAX_OPS || self.window.upload_bytes >= MAX_UPLOAD_BYTES;
        // Where the kernels of a window end changes with its sizes. So only the op's own work counts, and its ops do not.
        let is_due = || self.is_due(&WITHIN_ROUND, &Tally { unfused_time: entry.time, ..self.window }, false);
        let closes = is_full || (entry.ends_kernel && is_due());
        if closes {
            self.next_window();
        }
        closes
    }

    /// Notes that the user has closed the window. After a read, the device `will_idle`.
    pub fn restart(&mut self, will_idle: bool) {
        self.next_window();
        self.round = Tally::default();
        self.lines.clear();
        self.outer = LoopEnd::default();
        self.handed = if will_idle && self.runs_beside_host { 0.0 } else { f64::INFINITY };
    }

    fn next_window(&mut self) {
        self.handed += self.window.ops as f64;
        self.window = Tally::default();
        self.number = self.number.wrapping_add(1);
        self.inner = LoopEnd::default();
    }

    #[inline]
    fn is_outer_edge(&self, next: Line) -> bool {
        self.outer.is_reached && self.is_due(&OUTER_EDGE, &self.round, true) && self.lines.contains_key(&next)
    }

    /// An inner loop's edge will do once the outer one is long in coming.
    #[inline]
    fn is_inner_edge(&self, next: Line) -> bool {
        let is_due = || self.is_due(&WITHIN_ROUND, &Tally { unfused_time: 0.0, ..self.window }, true);
        self.inner.is_reached && is_due() && self.lines.get(&next) == Some(&self.number)
    }

    /// Whether what has been recorded is enough for a cut at a `seam`, which may be a loop's edge.
    #[inline]
    fn is_due(&self, seam: &Seam, tally: &Tally, is_edge: bool) -> bool {
        let ops = tally.ops as f64;
        let is_large = tally.time >= seam.large * self.due_work || (is_edge && ops >= seam.large * DUE_OPS as f64);
        let pays = tally.unfused_time >= f64::max(seam.launches * self.launch, ops * RECORDING_TIME);
        is_large || (pays && ops >= seam.growth * self.handed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: Properties = Properties {
        capacity: 1 << 30,
        streams: 8,
        runs_beside_host: true,
        bytes_per_ns: 2000.0,
        flops_per_ns: 20_000.0,
        half_product_speedup: 16.0,
        launch: 2000.0,
        max_kept_row: 1 << 13,
    };
    const CPU: Properties = Properties { runs_beside_host: false, ..GPU };
    const MAP: Entry = Entry { time: 1.0, ends_kernel: false, upload_bytes: 0 };

    /// The windows of calls that record one entry each, after a read. The last one is still open.
    fn windows(device: &Properties, calls: impl IntoIterator<Item = (Line, Entry)>) -> Vec<Vec<Line>> {
        let mut cuts = Cuts::new(device);
        cuts.restart(true);
        let mut windows = vec![Vec::new()];
        for (line, entry) in calls {
            let foretold = cuts.closes_before(line);
            assert_eq!(cuts.begin_call(line), foretold);
            windows.extend(foretold.then(Vec::new));
            windows.last_mut().unwrap().push(line);
            windows.extend(cuts.end_entry(entry).then(Vec::new));
        }
        windows.retain(|window| !window.is_empty());
        windows
    }

    fn rounds(body: &[Line], count: usize) -> Vec<Line> {
        body.repeat(count)
    }

    fn maps(lines: Vec<Line>) -> impl Iterator<Item = (Line, Entry)> {
        lines.into_iter().map(|line| (line, MAP))
    }

    fn distinct(windows: &[Vec<Line>]) -> usize {
        windows.iter().collect::<std::collections::HashSet<_>>().len()
    }

    #[test]
    fn a_loop_is_cut_between_rounds_whatever_came_before_it() {
        let windows = windows(&GPU, maps([vec![90, 91, 92], rounds(&[1, 2, 3, 4, 5, 6, 7], 1000)].concat()));
        assert_eq!(windows[0].len(), 3 + 7 * 146);
        assert!(windows[1..6].iter().all(|window| *window == rounds(&[1, 2, 3, 4, 5, 6, 7], 147)));
    }

    #[test]
    fn nested_loops_are_cut_at_the_outer_edge() {
        let body = [vec![1], rounds(&[2, 3, 4], 30), vec![5, 6]].concat();
        let windows = windows(&GPU, maps(rounds(&body, 100)));
        assert!(windows[..8].iter().all(|window| *window == rounds(&body, 12)));
    }

    #[test]
    fn a_body_that_is_longer_than_a_window_is_cut_alike_in_every_round() {
        let body = [rounds(&[1, 2, 3], 1111), Vec::from_iter(100..5100), rounds(&[4, 5], 700), vec![6]].concat();
        let windows = windows(&GPU, maps(rounds(&body, 40)));
        assert!(windows.iter().all(|window| window.len() <= MAX_OPS));
        assert!(windows.len() >= 120 && distinct(&windows) <= 12, "{} of {}", distinct(&windows), windows.len());
    }

    #[test]
    fn a_loop_over_lines_that_were_seen_earlier_still_repeats_its_windows() {
        let windows = windows(&GPU, maps([vec![1, 2, 3, 4, 5, 9], rounds(&[1, 2, 3, 4, 5], 10_000)].concat()));
        assert!(windows.len() >= 12 && distinct(&windows) <= 4, "{} of {}", distinct(&windows), windows.len());
    }

    #[test]
    fn an_idle_gpu_gets_short_windows_first_and_a_cpu_does_not() {
        let product = Entry { time: 20_000.0, ends_kernel: true, upload_bytes: 0 };
        let layers = || {
            rounds(&Vec::from_iter(1..=20), 30).into_iter().map(|line| (line, if line == 3 { product } else { MAP }))
        };
        let lens = |device| Vec::from_iter(windows(device, layers()).iter().map(Vec::len));
        // Once the loop is found, a window has the fewest whole rounds that make half of what came before it.
        assert_eq!(lens(&GPU), [3, 37, 20, 40, 60, 80, 120, 180, 60]);
        assert_eq!(lens(&CPU), [600]);
    }

    #[test]
    fn maps_alone_are_not_cut_short_for_an_idle_gpu() {
        let calls = rounds(&[1, 2], 400).into_iter().map(|line| (line, Entry { time: 1000.0, ..MAP }));
        assert_eq!(windows(&GPU, calls).len(), 1);
    }

    #[test]
    fn long_work_without_a_loop_is_cut_only_where_a_kernel_ends() {
        let entry = |line: Line| Entry { time: 0.3 * DUE_WORK, ends_kernel: line.is_multiple_of(10), upload_bytes: 0 };
        let windows = windows(&GPU, (1..=30).map(|line| (line, entry(line))));
        assert_eq!(windows, [1, 11, 21].map(|first| Vec::from_iter(first..first + 10)));
    }

    #[test]
    fn uploads_close_a_window_by_their_bytes() {
        let upload = Entry { upload_bytes: 6 << 20, ..MAP };
        assert_eq!(windows(&CPU, (1..=4).map(|line| (line, upload))), [vec![1, 2, 3], vec![4]]);
    }
}
