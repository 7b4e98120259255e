// Merges each WAYS neighbouring sorted runs of a row. A thread takes one key, and counts those that come before it by a
// binary search of each other run. Ties go to the earlier run. Defined before this: Key, KEYS_ONLY, WAYS, LAST.

struct Arguments {
  const Key* keys;
  const u32* places;  // where each key was at the start
  Key* keys_out;      // if LAST, only if KEYS_ONLY
  void* places_out;   // i64 if LAST, or else u32
  u64 len, blocks, run_bits;
};

constexpr u32 THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  const u32 blocks = p.blocks, bits = p.run_bits, run = 1u << bits;
  const u64 column = (u64)(blockIdx.x % blocks) * THREADS + threadIdx.x, row_start = blockIdx.x / blocks * p.len;
  if (column >= p.len) return;
  const u32 own = (column >> bits) % WAYS;
  const u64 first = ((column >> bits) - own) << bits;
  const Key* const keys = p.keys + row_start + first;
  const Key key = keys[column - first];
  u32 lens[WAYS], before[WAYS];
  UNROLLED(way, WAYS) {
    const u64 start = first + ((u64)way << bits);
    lens[way] = way == own || start >= p.len ? 0 : min(p.len - start, (u64)run);
    before[way] = 0;
  }
  // The searches advance together, so that their loads are in flight together.
  for (u32 step = run; step > 0; step /= 2) {
    Key met[WAYS];
    UNROLLED(way, WAYS) met[way] = step <= lens[way] - before[way] ? keys[way * run + before[way] + step - 1] : key;
    UNROLLED(way, WAYS) {
      const bool comes_first = way < own ? met[way] <= key : met[way] < key;
      if (comes_first && step <= lens[way] - before[way]) before[way] += step;
    }
  }
  u64 to = row_start + first + (column & (run - 1));
  UNROLLED(way, WAYS) to += before[way];
  if (KEYS_ONLY || !LAST) p.keys_out[to] = key;
  if (KEYS_ONLY) return;
  const u32 place = p.places[row_start + column];
  if (LAST) ((i64*)p.places_out)[to] = place;
  else ((u32*)p.places_out)[to] = place;
}
