// One pass of a radix sort of long rows, on the 8 bits from `shift`. A block takes a tile of a row.
// Defined before this: Key, KEYS_ONLY, and either COUNT, to count each tile's digits, or FIRST and LAST, to
// move the keys to where the scanned counts say.

struct Arguments {
  const Key* keys;
  const u32* places;  // where each key was at the start; not on the first pass
  Key* keys_out;      // on the last pass, only if KEYS_ONLY
  void* places_out;   // i64 on the last pass
  u32* counts;        // [row][digit][tile]
  u64 len, tiles, shift;
};

constexpr u32 THREADS = 256, EACH = 16, TILE = THREADS * EACH, WARPS = THREADS / 32;
constexpr Key LARGEST = sizeof(Key) == 4 ? (Key)~0u : (Key)(~0ull >> 1);

// Wide keys are signed.
INLINE u32 digit_of(Key key, u32 shift) { return (u32)((key ^ ~LARGEST) >> shift) & 255; }

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Key) == 4 ? 3 : 2) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  const u32 tiles = p.tiles, row = blockIdx.x / tiles, tile = blockIdx.x % tiles, shift = p.shift;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, valid = min((u64)TILE, p.len - (u64)tile * TILE);
  const u64 row_start = row * p.len, start = row_start + (u64)tile * TILE;
  u32* const count = p.counts + ((u64)row * 256 + threadIdx.x) * tiles + tile;
  // Each warp takes consecutive keys, so that ranks in order of warp, turn and lane are stable.
  const u32 first = warp * 32 * EACH + lane;
  Key keys[EACH];
  UNROLLED(i, EACH) keys[i] = first + 32 * i < valid ? p.keys[start + first + 32 * i] : LARGEST;
#ifdef COUNT
  __shared__ u32 counts[256];
  counts[threadIdx.x] = 0;
  __syncthreads();
  UNROLLED(i, EACH) if (first + 32 * i < valid) atomicAdd(&counts[digit_of(keys[i], shift)], 1);
  __syncthreads();
  *count = counts[threadIdx.x];
#else
  __shared__ u16 counts[WARPS][256];
  __shared__ u32 jumps[256], warp_totals[WARPS], sorted_places[sizeof(Key) == 4 && !KEYS_ONLY ? TILE : 1];
  __shared__ Key sorted[TILE];
  const u32 in_earlier_tiles = threadIdx.x > 0 || tile > 0 ? count[-1] : 0;
  UNROLLED(w, WARPS) counts[w][threadIdx.x] = 0;
  __syncthreads();
  u32 ranks[EACH];
  UNROLLED(i, EACH) {
    const u32 digit = digit_of(keys[i], shift);
    u32 peers = ~0u;
    UNROLLED(bit, 8) {
      const bool set = digit >> bit & 1;
      peers &= __ballot_sync(~0u, set) ^ (set ? 0 : ~0u);
    }
    ranks[i] = counts[warp][digit] + __popc(peers & ((1u << lane) - 1));
    __syncwarp();
    if (peers >> lane == 1) counts[warp][digit] = ranks[i] + 1;
    __syncwarp();
  }
  __syncthreads();
  // Thread d works out where digit d starts in the sorted tile, for each warp.
  u32 own = 0;
  UNROLLED(w, WARPS) own += counts[w][threadIdx.x];
  u32 before = own;
  _Pragma("unroll") for (int apart = 1; apart < 32; apart *= 2) {
    const u32 left = __shfl_up_sync(~0u, before, apart);
    if (lane >= apart) before += left;
  }
  if (lane == 31) warp_totals[warp] = before;
  __syncthreads();
  before -= own;
  UNROLLED(w, WARPS) if (w < warp) before += warp_totals[w];
  jumps[threadIdx.x] = in_earlier_tiles - before;
  UNROLLED(w, WARPS) {
    const u32 of_warp = counts[w][threadIdx.x];
    counts[w][threadIdx.x] = before;
    before += of_warp;
  }
  __syncthreads();
  // Going through shared memory makes the writes of each digit consecutive. Wide keys leave no room
  // for the places, which then follow them through the same memory.
  u32* const staged = sizeof(Key) == 4 ? sorted_places : (u32*)sorted;
  auto stage_places = [&] {
    UNROLLED(i, EACH) {
      const u32 at = first + 32 * i;
      keys[i] = FIRST ? tile * TILE + at : at < valid ? p.places[start + at] : 0;
    }
    UNROLLED(i, EACH) staged[ranks[i]] = keys[i];
  };
  UNROLLED(i, EACH) {
    ranks[i] += counts[warp][digit_of(keys[i], shift)];
    sorted[ranks[i]] = keys[i];
  }
  if (sizeof(Key) == 4 && !KEYS_ONLY) stage_places();
  __syncthreads();
  u32 targets[EACH];
  UNROLLED(i, EACH) {
    const u32 at = i * THREADS + threadIdx.x;
    targets[i] = jumps[digit_of(sorted[at], shift)] + at;
    if ((!LAST || KEYS_ONLY) && at < valid) p.keys_out[row_start + targets[i]] = sorted[at];
  }
  if (KEYS_ONLY) return;
  if (sizeof(Key) != 4) {
    __syncthreads();
    stage_places();
    __syncthreads();
  }
  UNROLLED(i, EACH) {
    const u32 at = i * THREADS + threadIdx.x;
    if (at >= valid) break;
    if (LAST) ((i64*)p.places_out)[row_start + targets[i]] = staged[at];
    else ((u32*)p.places_out)[row_start + targets[i]] = staged[at];
  }
#endif
}
