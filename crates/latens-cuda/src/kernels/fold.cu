// Pairwise folds. Each joins neighbours first, so any way of nesting them over aligned powers of
// two gives the same tree. A `Fold` has a type `T`, an `identity()` and a commutative `join`.

// Over groups of LANES neighbouring lanes. Every lane gets the result.
template <class Fold, int LANES, class T> INLINE T fold_lanes(T value) {
  _Pragma("unroll") for (int apart = 1; apart < LANES; apart *= 2)
    value = Fold::join(value, (T)__shfl_xor_sync(~0u, value, apart));
  return value;
}

// Over the warps of a block, at most WARPS, whose lanes already agree. Every thread gets the result.
template <class Fold, int WARPS, class T> INLINE T fold_warps(T value, T* shared) {
  if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = value;
  __syncthreads();
  const u32 warp = threadIdx.x % WARPS;
  return fold_lanes<Fold, WARPS>(warp < blockDim.x / 32 ? shared[warp] : Fold::identity());
}

// A word of shared memory for each thread, which all of a kernel's folds take in turn.
template <int THREADS> INLINE u64* exchange() {
  __shared__ u64 words[THREADS];
  return words;
}

// Over the threads of a block that are ACROSS apart. The first ACROSS threads get the results.
template <class Fold, int ACROSS, int DOWN, class T> INLINE T fold_down(T value) {
  T* const shared = (T*)exchange<ACROSS * DOWN>();
  const u32 place = threadIdx.x / ACROSS;
  __syncwarp();
  if (DOWN > 1) __syncthreads();
  _Pragma("unroll") for (int apart = 1; apart < DOWN; apart *= 2) {
    if (place % (2 * apart) == apart) shared[threadIdx.x] = value;
    __syncthreads();
    if (place % (2 * apart) == 0) value = Fold::join(value, shared[threadIdx.x + apart * ACROSS]);
  }
  return value;
}

// Over fewer than 2^LEVELS values that one thread meets one after another. Every index into
// `subtrees` is a constant, which keeps it in registers.
template <class Fold, int LEVELS> struct Pairwise {
  typedef typename Fold::T T;
  T subtrees[LEVELS] = {};

  // Adds value number `index`.
  __device__ __forceinline__ void push(u32 index, T value) {
    const int height = __ffs(~index) - 1;
    UNROLLED(level, LEVELS) {
      if (level < height) value = Fold::join(subtrees[level], value);
      subtrees[level] = level == height ? value : subtrees[level];
    }
  }

  // Starts again with `count` values that other blocks have written, loading several at a time.
  // Every thread loops as far as `most`. Out of a loop that only some lanes run, CUDA 13.0's code lets
  // the others go ahead and pass the next barrier without them.
  __device__ __forceinline__ void push_all(const T* values, u32 apart, u32 count, u32 most) {
    for (u32 first = 0; first < most; first += 8) {
      T loaded[8];
      UNROLLED(i, 8) if (first + i < count) loaded[i] = __ldcg(values + (first + i) * apart);
      UNROLLED(i, 8) if (first + i < count) push(first + i, loaded[i]);
    }
  }

  __device__ __forceinline__ T total(u32 count) const {
    T value = Fold::identity();
    UNROLLED(level, LEVELS) if (count >> level & 1) value = Fold::join(subtrees[level], value);
    return value;
  }
};

// Whether this block is the last of `blocks` to have written its partial results. It leaves the
// ticket at zero for the next launch.
INLINE bool is_last_block(u32* ticket, u32 blocks) {
  __threadfence();
  __syncthreads();
  const bool last = __syncthreads_or(threadIdx.x == 0 && atomicInc(ticket, blocks - 1) == blocks - 1);
  if (last) __threadfence();
  return last;
}
