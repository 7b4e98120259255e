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

/// Block `number` of a draw, as two pairs of words, each with its first word in the low half.
///
/// The words are kept in 64 bits, whose upper halves are ignored, so that a loop over blocks vectorises
/// without shuffles.
#[inline(always)]
pub fn block(key: u64, draw: u64, number: u64) -> [u64; 2] {
    const WORD: u64 = u32::MAX as u64;
    let ([mut a, mut b, mut c, mut d], mut keys) = ([number, number >> 32, draw, draw >> 32], [key & WORD, key >> 32]);
    for _ in 0..10 {
        let (left, right) = (0xD251_1F53 * (a & WORD), 0xCD9E_8D57 * (c & WORD));
        [a, b, c, d] = [right >> 32 ^ b ^ keys[0], right, left >> 32 ^ d ^ keys[1], left];
        keys = [keys[0] + 0x9E37_79B9, keys[1] + 0xBB67_AE85];
    }
    [a & WORD | b << 32, c & WORD | d << 32]
}

#[cfg(test)]
mod tests {
    use super::block;

    /// The vectors that the authors publish with Random123.
    #[test]
    fn philox_gives_its_known_answers() {
        assert_eq!(block(0, 0, 0), [0xe169_c58d_6627_e8d5, 0x9b00_dbd8_bc57_ac4c]);
        assert_eq!(block(u64::MAX, u64::MAX, u64::MAX), [0x41c8_3b0e_408f_276d, 0x6d54_51fd_a20b_c7c6]);
        let of_pi = block(0x299f_31d0_a409_3822, 0x0370_7344_1319_8a2e, 0x85a3_08d3_243f_6a88);
        assert_eq!(of_pi, [0x94fd_cceb_d16c_fe09, 0x2412_6ea1_5001_e420]);
    }
}
