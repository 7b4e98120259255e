// Scans segments of the middle axis of [outer, len, inner]. `from` may be `to`.
//
// The order is Blelloch's. What comes before position i is cut into aligned blocks, one for each bit of i. Each block
// is folded as a pairwise tree, the blocks are joined from the first, and element i is joined last. So the bits of a
// result depend on the elements up to it alone, whichever powers of two the work is shared out in.
//
// Defined before this: T, IDENTITY, join; and
//   LANES        the threads that share a segment when inner is 1, or else 0
//   LEVELS       a segment has at most 2^LEVELS tiles, each of four elements for each of those threads
//   TOTALS_ONLY  to write just each segment's total
//   SCALED       for a product of floats, whose partial results keep their exponents apart
//   From, To     T for elements, or Partial for the totals of segments

#if SCALED

struct Partial {
  T significand;
  i64 exponent;
};
INLINE Partial empty() { return {1, 0}; }
INLINE Partial combine(Partial a, Partial b) {
  const bool carries = fabs(a.significand * b.significand) >= 2;
  return {op_mul_significands(a.significand, b.significand), a.exponent + b.exponent + carries};
}
INLINE Partial exchange(Partial a, int apart) {
  return {__shfl_xor_sync(~0u, a.significand, apart), __shfl_xor_sync(~0u, a.exponent, apart)};
}
INLINE void assign(Partial& to, T from) {
  const Split<T> parts = split(from);
  to = {parts.significand, parts.exponent};
}
INLINE void assign(T& to, Partial from) {
  to = scaled(from.significand, (i32)max(min(from.exponent, (i64)FAR_EXPONENT), (i64)-FAR_EXPONENT));
}

#else

typedef T Partial;
INLINE Partial empty() { return IDENTITY; }
INLINE Partial combine(Partial a, Partial b) { return join(a, b); }
INLINE Partial exchange(Partial a, int apart) { return __shfl_xor_sync(~0u, a, apart); }

#endif

INLINE void assign(Partial& to, Partial from) { to = from; }

struct Arguments {
  const From* from;
  To* to;
  const Partial* carries;  // what comes before each segment, if there is more than one
  u64 count, len, inner, segment, segments;
  u64 is_exclusive;  // whether a result leaves its own element out, as those carries do
};

// The complete blocks among the tiles so far. Every index into `totals` is a constant, which keeps it in registers.
struct Blocks {
  Partial totals[LEVELS] = {};

  // `carry`, joined with the tiles before number `tile`.
  __device__ __forceinline__ Partial before(u32 tile, Partial carry) const {
    UNROLLED(down, LEVELS) if (tile >> (LEVELS - 1 - down) & 1) carry = combine(carry, totals[LEVELS - 1 - down]);
    return carry;
  }

  // Adds a tile, and gives the total of the largest block that ends with it.
  __device__ __forceinline__ Partial push(u32 tile, Partial total) {
    UNROLLED(level, LEVELS) {
      const u32 low = tile & ((2u << level) - 1);
      if (low == (2u << level) - 1) total = combine(totals[level], total);
      totals[level] = low == (1u << level) - 1 ? total : totals[level];
    }
    return total;
  }
};

// Scans one tile, of which this thread has four neighbours, and gives what `Blocks::push` does.
INLINE Partial scan_tile(const Partial* values, To* results, Blocks& blocks, u32 tile, Partial carry, bool is_exclusive) {
  constexpr int STEPS = LANES >= 32 ? 5 : LANES >= 16 ? 4 : LANES >= 8 ? 3 : LANES >= 4 ? 2 : LANES >= 2 ? 1 : 0;
  const Partial pair = combine(values[0], values[1]);
  Partial total = combine(pair, combine(values[2], values[3]));
  Partial siblings[STEPS + 1];
  UNROLLED(step, STEPS) {
    siblings[step] = exchange(total, 1 << step);
    total = combine(total, siblings[step]);
  }
  if (!TOTALS_ONLY) {
    Partial before[4] = {blocks.before(tile, carry)};
    UNROLLED(down, STEPS) {
      if (threadIdx.x >> (STEPS - 1 - down) & 1) before[0] = combine(before[0], siblings[STEPS - 1 - down]);
    }
    before[1] = combine(before[0], values[0]);
    before[2] = combine(before[0], pair);
    before[3] = combine(before[2], values[2]);
    UNROLLED(v, 4) assign(results[v], is_exclusive ? before[v] : combine(before[v], values[v]));
  }
  return blocks.push(tile, total);
}

extern "C" __global__ void __launch_bounds__(256) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  // The second pass runs backwards, to start on what the first has left in the cache.
  const u64 thread = (u64)(TOTALS_ONLY ? blockIdx.x : gridDim.x - 1 - blockIdx.x) * 256 + threadIdx.x;
  const bool has_carry = !TOTALS_ONLY && p.segments > 1;
  Blocks blocks;
  // That of a whole segment. The last of a row may be shorter, and no result depends on its total.
  Partial total = empty();
#if LANES
  const u64 unit = thread / LANES, row = p.segments == 1 ? unit : unit / p.segments, part = unit - row * p.segments;
  const u32 lane = thread % LANES;
  const u64 len = unit < p.count ? min(p.segment, p.len - part * p.segment) : 0, start = row * p.len + part * p.segment;
  const From* const from = p.from + start;
  To* const to = p.to + start;
  const bool aligned = ((u64)from | (TOTALS_ONLY ? 0 : (u64)to)) % 16 == 0;
  // The tiles whose loads are in flight together.
  constexpr int BATCH = LANES < 32 ? 1 : SCALED ? 2 : 4;
  const Partial carry = has_carry && len > 0 ? p.carries[unit] : empty();
  // A warp that holds several short rows takes one turn, so its lanes always agree.
  u32 turn = 0;
  for (u64 first = 0; first < (LANES == 32 ? len : 1); first += BATCH * LANES * 4, turn++) {
    Partial values[BATCH][4];
    const bool whole = aligned && first + (BATCH - 1) * LANES * 4 + lane * 4 + 4 <= len;
    if (whole) {
      From loaded[BATCH][4];
      UNROLLED(b, BATCH) load_pack<4>(loaded[b], from + first + (b * LANES + lane) * 4);
      UNROLLED(b, BATCH) UNROLLED(v, 4) assign(values[b][v], loaded[b][v]);
    } else {
      UNROLLED(b, BATCH) UNROLLED(v, 4) {
        const u64 at = first + (b * LANES + lane) * 4 + v;
        values[b][v] = empty();
        if (at < len) assign(values[b][v], from[at]);
      }
    }
    To results[BATCH][4];
    UNROLLED(b, BATCH) total = scan_tile(values[b], results[b], blocks, turn * BATCH + b, carry, p.is_exclusive);
    if (!TOTALS_ONLY) UNROLLED(b, BATCH) {
      const u64 at = first + (b * LANES + lane) * 4;
      if (whole) store_pack<4>(to + at, {{results[b][0], results[b][1], results[b][2], results[b][3]}});
      else UNROLLED(v, 4) if (at + v < len) to[at + v] = results[b][v];
    }
  }
  if (TOTALS_ONLY && lane == 0 && unit < p.count) assign(p.to[unit], total);
#else
  if (thread >= p.count) return;
  const u64 unit = thread / p.inner, row = p.segments == 1 ? unit : unit / p.segments, part = unit - row * p.segments;
  const u64 len = min(p.segment, p.len - part * p.segment);
  const u64 start = (row * p.len + part * p.segment) * p.inner + (thread - unit * p.inner);
  const Partial carry = has_carry ? p.carries[thread] : empty();
  u32 turn = 0;
  for (u64 first = 0; first < len; first += 8, turn++) {
    From loaded[8];
    UNROLLED(i, 8) if (first + i < len) loaded[i] = p.from[start + (first + i) * p.inner];
    Partial values[8];
    UNROLLED(i, 8) {
      values[i] = empty();
      if (first + i < len) assign(values[i], loaded[i]);
    }
    To results[8];
    UNROLLED(b, 2) total = scan_tile(values + 4 * b, results + 4 * b, blocks, turn * 2 + b, carry, p.is_exclusive);
    if (!TOTALS_ONLY) UNROLLED(i, 8) if (first + i < len) p.to[start + (first + i) * p.inner] = results[i];
  }
  if (TOTALS_ONLY) assign(p.to[thread], total);
#endif
}
