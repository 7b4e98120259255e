//! The generator behind random tensors: Philox 4x32-10 (Salmon et al. 2011).

/// Which word a random element takes. A block holds four `U32` words or two `I64` ones, and the
/// element at position `p` belongs to word `p`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Word {
    /// Its own.
    Own,
    /// The first of the pair that its own is in.
    First,
    /// The second of that pair.
    Second,
    /// None: a `Bool` that says whether its own is the second.
    IsSecond,
}

impl Word {
    /// The number of the word that the element at `position` takes.
    #[inline(always)]
    pub fn of(self, position: u64) -> u64 {
        match self {
            Self::First => position & !1,
            Self::Second => position | 1,
            Self::Own | Self::IsSecond => position,
        }
    }
}

/// The four words of `N` blocks at once, as word-by-word arrays so that it vectorises.
#[inline(always)]
pub fn philox<const N: usize>(mut words: [[u32; N]; 4], key: u64) -> [[u32; N]; 4] {
    let (mut low, mut high) = (key as u32, (key >> 32) as u32);
    for _ in 0..10 {
        let [a, b, c, d] = &mut words;
        for at in 0..N {
            let (left, right) = (0xD251_1F53 * u64::from(a[at]), 0xCD9E_8D57 * u64::from(c[at]));
            (a[at], b[at]) = ((right >> 32) as u32 ^ b[at] ^ low, right as u32);
            (c[at], d[at]) = ((left >> 32) as u32 ^ d[at] ^ high, left as u32);
        }
        (low, high) = (low.wrapping_add(0x9E37_79B9), high.wrapping_add(0xBB67_AE85));
    }
    words
}

/// Blocks `first..first + N` of a draw.
#[inline(always)]
pub fn blocks<const N: usize>(key: u64, draw: u64, first: u64) -> [[u32; N]; 4] {
    let mut counters = [[0; N], [0; N], [draw as u32; N], [(draw >> 32) as u32; N]];
    for (at, block) in (0..N).map(|at| (at, first.wrapping_add(at as u64))) {
        (counters[0][at], counters[1][at]) = (block as u32, (block >> 32) as u32);
    }
    philox(counters, key)
}

#[cfg(test)]
mod tests {
    /// The vectors that the authors publish with Random123.
    #[test]
    fn philox_gives_its_known_answers() {
        let answer = |counter: [u32; 4], key| super::philox(counter.map(|word| [word]), key).map(|[word]| word);
        assert_eq!(answer([0; 4], 0), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(answer([u32::MAX; 4], u64::MAX), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
        let pi = [0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344];
        assert_eq!(answer(pi, 0x299f_31d0_a409_3822), [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]);
    }
}
