// Matrices in registers, as both `mma.sync` and `wgmma` lay them out. A warp has 16 rows. Each quad of lanes has two of
// them, 8 apart, and each lane of the quad has two neighbours in every 8 columns.
//
// Defined before this: TYPE, the name of T in PTX.

constexpr u32 WARP_ROWS = 16, ALL_LANES = ~0u;

INLINE u32 lane() { return threadIdx.x % 32; }
// Tells the compiler that all lanes agree on `x`, so that what follows from it can stay in uniform registers.
INLINE u32 uniform(u32 x) { return __reduce_max_sync(ALL_LANES, x); }
INLINE u32 warp() { return uniform(threadIdx.x / 32); }

// Element i is in the lane's row `half_of(i)`, and `column_of(i)` to the right of the lane's first column.
INLINE constexpr int half_of(int i) { return i / 2 % 2; }
INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
INLINE u32 own_row(int half) { return lane() / 4 + 8 * half; }
INLINE u32 own_first_column() { return lane() % 4 * 2; }

template <int WIDTH> struct Fragment {
  static constexpr int COUNT = WIDTH / 2;
  f32 at[COUNT];
};

// A fragment that is rounded to T, two elements to a register. This is how a product takes its left operand.
template <int WIDTH> struct Narrowed {
  u32 pairs[WIDTH / 4];
};

template <int WIDTH> INLINE Narrowed<WIDTH> narrow(const Fragment<WIDTH>& x) {
  Narrowed<WIDTH> narrowed;
  UNROLLED(i, WIDTH / 4) asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(narrowed.pairs[i]) : "f"(x.at[2 * i + 1]), "f"(x.at[2 * i]));
  return narrowed;
}

INLINE f32 quad_max(f32 x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

INLINE f32 quad_sum(f32 x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Transposes the 4 by 4 words of a quad.
INLINE void transpose_in_quad(u32 (&words)[4]) {
  UNROLLED(round, 2) UNROLLED(low, 4) {
    const int apart = 1 << round, high = low | apart;
    if (low == high) continue;
    const bool is_upper = lane() & apart;
    const u32 received = __shfl_xor_sync(ALL_LANES, is_upper ? words[low] : words[high], apart);
    words[low] = is_upper ? received : words[low];
    words[high] = is_upper ? words[high] : received;
  }
}

// Stores a warp's rows of a result, as far as that has them. The lanes trade pairs, so that each stores whole chunks.
template <int WIDTH> INLINE void store_rows(const Rows<T>& to, u32 first_row, const Fragment<WIDTH>& x) {
  const Narrowed<WIDTH> narrowed = narrow(x);
  UNROLLED(half, 2) {
    const u32 row = first_row + own_row(half), size = row < to.count ? to.size : 0;
    T* const line = &to.at(row, 0);
    UNROLLED(part, WIDTH / 32) {
      Pack<u32, 4> chunk;
      UNROLLED(i, 4) chunk.at[i] = narrowed.pairs[8 * part + 2 * i + half];
      transpose_in_quad(chunk.at);
      const u32 column = 32 * part + lane() % 4 * CHUNK;
      if (has_whole_chunks(to)) {
        if (column < size) store_pack<4>((u32*)(line + column), chunk);
      } else {
        UNROLLED(i, CHUNK) if (column + i < size) line[column + i] = chunk.at[i / 2] >> i % 2 * 16;
      }
    }
  }
}
