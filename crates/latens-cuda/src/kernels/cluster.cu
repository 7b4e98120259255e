// Pairwise folds over the warps of a cluster of BLOCKS blocks, which has at most WARPS of them.
//
// Each warp writes its value into the shared memory of every block. Folds take two buffers in turn: a block
// that has passed one fold's barrier knows that all have read the buffer of the fold before.
template <int BLOCKS, int WARPS> struct Cluster {
  u64* partials;
  u32 warp, folds = 0;

  INLINE void arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
  INLINE void wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

  // `partials` has room for two words for each warp, and `warp` is this one's place in the row.
  __device__ __forceinline__ Cluster(u64* partials, u32 warp) : partials(partials), warp(warp) {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  // The lanes of a warp must agree. Every thread gets the result.
  template <class Fold, class T> __device__ __forceinline__ T fold(T value) {
    constexpr int EACH = WARPS / 32;
    T* const values = (T*)(partials + folds % 2 * WARPS);
    const u32 lane = threadIdx.x % 32, warps = BLOCKS * (blockDim.x / 32);
    // A block's memory is there only once it has started.
    if (folds++ == 0) wait();
    if (lane < BLOCKS) {
      T* remote;
      asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(values + warp), "r"(lane));
      *remote = value;
    }
    __syncwarp();
    arrive();
    wait();
    T own[EACH];
    UNROLLED(i, EACH) own[i] = lane * EACH + i < warps ? values[lane * EACH + i] : Fold::identity();
    _Pragma("unroll") for (int apart = 1; apart < EACH; apart *= 2)
      _Pragma("unroll") for (int i = 0; i < EACH; i += 2 * apart) own[i] = Fold::join(own[i], own[i + apart]);
    return fold_lanes<Fold, 32>(own[0]);
  }
};
