// Scans segments of the middle axis of [outer, len, inner]. `from` may be `to`.
// Defined before this: T, IDENTITY, join; TOTALS_ONLY, to write just each segment's total; and LANES,
// the threads that share a segment when inner is 1, or else 0.

struct Arguments {
  const T* from;
  T* to;
  const T* carries;  // the scanned totals, if there is more than one segment
  u64 count, len, inner, segment, segments;
};

extern "C" __global__ void __launch_bounds__(256) kernel(const Arguments p) {
  // The second pass runs backwards, to start on what the first has left in the cache.
  const u64 thread = (u64)(TOTALS_ONLY ? blockIdx.x : gridDim.x - 1 - blockIdx.x) * 256 + threadIdx.x;
#if LANES
  const u64 unit = thread / LANES, row = p.segments == 1 ? unit : unit / p.segments, part = unit - row * p.segments;
  const u32 lane = thread % LANES;
  const u64 len = unit < p.count ? min(p.segment, p.len - part * p.segment) : 0, start = row * p.len + part * p.segment;
  const T* const from = p.from + start;
  T* const to = p.to + start;
  const bool aligned = ((u64)from | (TOTALS_ONLY ? 0 : (u64)to)) % 16 == 0;
  constexpr int BATCH = LANES == 32 ? 4 : 1;
  T carry = !TOTALS_ONLY && part > 0 && len > 0 ? p.carries[unit - 1] : IDENTITY;
  // A warp that holds several short rows takes one turn, so its lanes always agree.
  for (u64 first = 0; first < (LANES == 32 ? len : 1); first += BATCH * LANES * 4) {
    T values[BATCH][4];
    const bool whole = aligned && first + (BATCH - 1) * LANES * 4 + lane * 4 + 4 <= len;
    if (whole) {
      UNROLLED(b, BATCH) load_pack<4>(values[b], from + first + (b * LANES + lane) * 4);
    } else {
      UNROLLED(b, BATCH) UNROLLED(v, 4) {
        const u64 at = first + (b * LANES + lane) * 4 + v;
        values[b][v] = at < len ? from[at] : IDENTITY;
      }
    }
    UNROLLED(b, BATCH) {
      UNROLLED(v, 3) values[b][v + 1] = join(values[b][v], values[b][v + 1]);
      T total = values[b][3];
      _Pragma("unroll") for (int apart = 1; apart < LANES; apart *= 2) {
        const T left = __shfl_up_sync(~0u, total, apart, LANES);
        if (lane >= apart) total = join(left, total);
      }
      const T left = __shfl_up_sync(~0u, total, 1, LANES), before = lane > 0 ? join(carry, left) : carry;
      UNROLLED(v, 4) values[b][v] = join(before, values[b][v]);
      carry = join(carry, __shfl_sync(~0u, total, LANES - 1, LANES));
    }
    if (!TOTALS_ONLY) UNROLLED(b, BATCH) {
      const u64 at = first + (b * LANES + lane) * 4;
      if (whole) store_pack<4>(to + at, {{values[b][0], values[b][1], values[b][2], values[b][3]}});
      else UNROLLED(v, 4) if (at + v < len) to[at + v] = values[b][v];
    }
  }
  if (TOTALS_ONLY && lane == 0 && unit < p.count) p.to[unit] = carry;
#else
  if (thread >= p.count) return;
  const u64 unit = thread / p.inner, row = p.segments == 1 ? unit : unit / p.segments, part = unit - row * p.segments;
  const u64 len = min(p.segment, p.len - part * p.segment);
  const u64 start = (row * p.len + part * p.segment) * p.inner + (thread - unit * p.inner);
  T carry = !TOTALS_ONLY && part > 0 ? p.carries[thread - p.inner] : IDENTITY;
  for (u64 first = 0; first < len; first += 8) {
    T values[8];
    UNROLLED(i, 8) values[i] = first + i < len ? p.from[start + (first + i) * p.inner] : IDENTITY;
    UNROLLED(i, 8) {
      carry = join(carry, values[i]);
      if (!TOTALS_ONLY && first + i < len) p.to[start + (first + i) * p.inner] = carry;
    }
  }
  if (TOTALS_ONLY) p.to[thread] = carry;
#endif
}
