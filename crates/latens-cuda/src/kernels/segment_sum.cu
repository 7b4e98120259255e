// Sums between bounds, in an order that the bounds alone decide. Defined before this: T, IDENTITY,
// join; and LEVEL, for the pass that sums each 32 values of one level into the next.

#ifdef LEVEL

struct Arguments {
  const T* below;
  T* above;
  u64 count;
};

extern "C" __global__ void __launch_bounds__(256) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  const u64 thread = (u64)blockIdx.x * 256 + threadIdx.x;
  if (thread / 32 >= p.count) return;
  T sum = p.below[thread];
  _Pragma("unroll") for (int apart = 1; apart < 32; apart *= 2) sum = join(sum, __shfl_xor_sync(~0u, sum, apart));
  if (thread % 32 == 0) p.above[thread / 32] = sum;
}

#else

struct Arguments {
  const T* levels[4];  // the values of all rows, then their sums by 32, 1024 and 32768
  const i64* bounds;
  T* sums;
  u64 count, len, segments, bounds_apart;
};

extern "C" __global__ void __launch_bounds__(256) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  const u64 thread = (u64)blockIdx.x * 256 + threadIdx.x, row = thread / p.segments;
  if (thread >= p.count) return;
  const i64* const bounds = p.bounds + row * p.bounds_apart + (thread - row * p.segments);
  u64 start = row * p.len + min((u64)max(bounds[0], 0ll), p.len), end = row * p.len + min((u64)max(bounds[1], 0ll), p.len);
  T sum = IDENTITY;
  // Take the ragged ends at each level, and what is between them from the level above.
  UNROLLED(level, 4) {
    for (; start < end && (level == 3 || start % 32 != 0); start++) sum = join(sum, p.levels[level][start]);
    for (; start < end && end % 32 != 0; end--) sum = join(sum, p.levels[level][end - 1]);
    start /= 32, end /= 32;
  }
  p.sums[thread] = sum;
}

#endif
