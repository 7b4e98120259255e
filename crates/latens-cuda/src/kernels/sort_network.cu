// Sorts runs of up to TILE keys in shared memory, by a bitonic network over runs padded to a power of two. Ties are
// broken by position, which makes it stable. Defined before this: Key, KEYS_ONLY, TILE, and LAST if each row is one run.

struct Arguments {
  const Key* keys;
  Key* keys_out;     // if LAST, only if KEYS_ONLY
  void* places_out;  // i64 if LAST, or else u32
  u64 rows, len, padded_bits, runs;
};

constexpr u32 THREADS = TILE / 8;
constexpr Key LARGEST = sizeof(Key) == 4 ? (Key)~0u : (Key)(~0ull >> 1);

// Spreads strided accesses over the banks.
INLINE u32 slot(u32 at) { return at + at / 32; }

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  __shared__ Key keys[TILE + TILE / 32];
  __shared__ u16 places[TILE + TILE / 32];
  const int bits = p.padded_bits;
  const u32 mask = (1u << bits) - 1;
  // A block takes whole rows, or else one run of a row.
  const u64 first_row = LAST ? (u64)blockIdx.x * (TILE >> bits) : blockIdx.x / (u32)p.runs;
  const u32 start = LAST ? 0 : blockIdx.x % (u32)p.runs * TILE;
  UNROLLED(i, 8) {
    const u32 at = i * THREADS + threadIdx.x, column = start + (at & mask);
    const u64 row = first_row + (at >> bits);
    keys[slot(at)] = row < p.rows && column < p.len ? p.keys[row * p.len + column] : LARGEST;
    places[slot(at)] = at & mask;
  }
  // A thread takes the 8 elements that differ in three bits of their position, and runs up to three
  // stages on them in registers.
  for (int phase = 1; phase <= bits; phase++) {
    for (int top = phase; top > 0; top -= 3) {
      const int low = max(top - 3, 0);
      const u32 base = (threadIdx.x >> low << (low + 3)) | (threadIdx.x & ((1u << low) - 1));
      Key key[8];
      u32 place[8];
      __syncthreads();
      UNROLLED(i, 8) key[i] = keys[slot(base | i << low)], place[i] = places[slot(base | i << low)];
      _Pragma("unroll") for (int stage = 2; stage >= 0; stage--) {
        if (low + stage >= top) continue;
        UNROLLED(i, 8) if (!(i >> stage & 1)) {
          const int j = i | 1 << stage;
          const bool falls = ((base | i << low) & mask) >> phase & 1;
          const bool above = (key[i] > key[j]) | ((key[i] == key[j]) & (place[i] > place[j]));
          const Key a = key[i], b = key[j];
          const u32 c = place[i], d = place[j];
          const bool swaps = above != falls;
          key[i] = swaps ? b : a, key[j] = swaps ? a : b, place[i] = swaps ? d : c, place[j] = swaps ? c : d;
        }
      }
      UNROLLED(i, 8) keys[slot(base | i << low)] = key[i], places[slot(base | i << low)] = place[i];
    }
  }
  __syncthreads();
  UNROLLED(i, 8) {
    const u32 at = i * THREADS + threadIdx.x, column = start + (at & mask);
    const u64 row = first_row + (at >> bits);
    if (row >= p.rows || column >= p.len) continue;
    const u64 to = row * p.len + column;
    if (KEYS_ONLY || !LAST) p.keys_out[to] = keys[slot(at)];
    if (KEYS_ONLY) continue;
    if (LAST) ((i64*)p.places_out)[to] = places[slot(at)];
    else ((u32*)p.places_out)[to] = start + places[slot(at)];
  }
}
