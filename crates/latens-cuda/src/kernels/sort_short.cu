// Sorts rows of up to 4096 keys in shared memory, by a bitonic network over rows padded to a power
// of two. Ties are broken by position, which makes it stable. Defined before this: Key, KEYS_ONLY.

struct Arguments {
  const Key* keys;
  void* out;  // the keys if KEYS_ONLY, or else their order as i64
  u64 rows, len, padded_bits;
};

constexpr u32 TILE = 4096, THREADS = TILE / 8;
constexpr Key LARGEST = sizeof(Key) == 4 ? (Key)~0u : (Key)(~0ull >> 1);

// Spreads strided accesses over the banks.
INLINE u32 slot(u32 at) { return at + at / 32; }

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const Arguments p) {
  __shared__ Key keys[TILE + TILE / 32];
  __shared__ u16 places[TILE + TILE / 32];
  const int bits = p.padded_bits;
  const u32 mask = (1u << bits) - 1;
  const u64 first_row = (u64)blockIdx.x * (TILE >> bits);
  UNROLLED(i, 8) {
    const u32 at = i * THREADS + threadIdx.x, column = at & mask;
    const u64 row = first_row + (at >> bits);
    keys[slot(at)] = row < p.rows && column < p.len ? p.keys[row * p.len + column] : LARGEST;
    places[slot(at)] = column;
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
    const u32 at = i * THREADS + threadIdx.x, column = at & mask;
    const u64 row = first_row + (at >> bits);
    if (row >= p.rows || column >= p.len) continue;
    if (KEYS_ONLY) ((Key*)p.out)[row * p.len + column] = keys[slot(at)];
    else ((i64*)p.out)[row * p.len + column] = places[slot(at)];
  }
}
