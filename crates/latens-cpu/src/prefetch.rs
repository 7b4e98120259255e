//! Asks for memory before it is needed. One core reads several pages at once far quicker than one.

use smallvec::SmallVec;

const LINE: usize = 64;
const LINES_IN_PAGE: usize = 64;
const PAGES: usize = 8;
/// How far ahead a row is asked for: about what memory delivers during one miss.
const AHEAD_BYTES: usize = 1024;
/// A kernel with fewer elements finds them in the cache.
pub const MIN_ELEMENTS: usize = 1 << 19;

/// For each line of a stream that is passed, asks for one of the next group of pages, in turns.
#[inline(always)]
pub fn passed(at: *const u8, bytes: usize) {
    for line in (0..bytes / LINE).map(|line| at.addr() / LINE + line) {
        let (group, place) = (line / (PAGES * LINES_IN_PAGE) + 1, line % (PAGES * LINES_IN_PAGE));
        ask(at.with_addr(((group * PAGES + place % PAGES) * LINES_IN_PAGE + place / PAGES) * LINE));
    }
}

/// For these bytes of one of several streams that are read side by side, asks for as many further on.
#[inline(always)]
pub fn ahead(at: *const u8, bytes: usize) {
    for line in (0..bytes).step_by(LINE).map(|offset| at.wrapping_add(AHEAD_BYTES + offset)) {
        #[cfg(target_arch = "x86_64")]
        crate::widening::prefetch(line);
        _ = line;
    }
}

/// Asks for these bytes.
pub fn range(at: *const u8, bytes: usize) {
    (0..bytes).step_by(LINE).for_each(|offset| ask(at.wrapping_add(offset)));
}

/// Asks for one line, which need not exist.
#[inline(always)]
pub fn ask(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.cast());
    }
    _ = line;
}

/// The parts of streams that a tile has passed. Their turns are spread over its instructions, so that
/// memory and arithmetic overlap.
pub struct Backlog {
    parts: SmallVec<[(*const u8, usize); 4]>,
    /// The instructions to spread them over, or 0 if the kernel is not worth it.
    steps: usize,
    share: usize,
}

impl Backlog {
    /// For a kernel that streams through this many elements, with this many instructions for each. A small kernel's data
    /// is in the cache, and a short one has no arithmetic to overlap.
    pub fn new(elements: usize, instructions: usize) -> Backlog {
        let is_worth = elements >= MIN_ELEMENTS && instructions > 4;
        Backlog { parts: SmallVec::new(), steps: if is_worth { instructions - 2 } else { 0 }, share: 0 }
    }

    #[inline]
    pub fn push(&mut self, at: *const u8, bytes: usize) {
        if self.steps > 0 && self.parts.len() < self.parts.inline_size() {
            self.parts.push((at, bytes));
            self.share =
                self.parts.iter().map(|part| part.1).sum::<usize>().div_ceil(self.steps).next_multiple_of(LINE);
        }
    }

    /// Takes one instruction's turn.
    #[inline]
    pub fn step(&mut self) {
        if let Some((at, left)) = self.parts.last_mut() {
            let bytes = self.share.min(*left);
            passed(*at, bytes);
            (*at, *left) = (at.wrapping_add(bytes), *left - bytes);
            if *left == 0 {
                self.parts.pop();
            }
        }
    }
}
