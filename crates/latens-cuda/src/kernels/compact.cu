// The positions of true flags. A warp takes a tile of 1024. Defined before this: COUNT_ONLY, for the
// pass that counts each tile; the other pass reads those counts once they have been scanned.

struct Arguments {
  const u8* flags;
  i64* counts;
  i64* positions;
  u64 len, tiles, count;
};

extern "C" __global__ void __launch_bounds__(256) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  const u64 tile = ((u64)blockIdx.x * 256 + threadIdx.x) / 32;
  const u32 lane = threadIdx.x % 32;
  if (tile >= p.tiles) return;
  const u64 first = tile * 1024 + lane;
  u8 flags[32];
  UNROLLED(i, 32) flags[i] = first + 32 * i < p.len ? p.flags[first + 32 * i] : 0;
  u64 done = COUNT_ONLY || tile == 0 ? 0 : p.counts[tile - 1];
  UNROLLED(i, 32) {
    const u32 set = __ballot_sync(~0u, flags[i]);
    const u64 at = done + __popc(set & ((1u << lane) - 1));
    if (!COUNT_ONLY && flags[i] && at < p.count) p.positions[at] = first + 32 * i;
    done += __popc(set);
  }
  if (COUNT_ONLY) {
    if (lane == 0) p.counts[tile] = done;
  } else if (tile + 1 == p.tiles) {
    for (u64 at = done + lane; at < p.count; at += 32) p.positions[at] = 0;
  }
}
