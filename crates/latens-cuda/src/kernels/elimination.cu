// What the kernels of `elimination.rs` share. A group of LANES neighbouring lanes takes a matrix or a right-hand side,
// and each lane keeps its rows in registers. Matrices are column-major. Defined before this: T, LANES, BLOCK.

struct Arguments {
  const T *matrices, *sides;
  T* results[4];
  u64 batch, n, side_count;
};

// The lanes of a warp shuffle together, so a group past the end repeats the last one's work and stores nothing.
struct Group {
  u32 lane;
  u64 number;
  bool is_live;

  __device__ __forceinline__ Group(u64 count) {
    const u64 own = ((u64)blockIdx.x * BLOCK + threadIdx.x) / LANES;
    lane = threadIdx.x % LANES, number = min(own, count - 1), is_live = own < count;
  }
};

template <class V> INLINE V from_lane(V value, u32 lane) { return __shfl_sync(~0u, value, lane, LANES); }

// A lane's row of a matrix, which is padded with zeros.
INLINE void load_row(T (&row)[LANES], const T* matrix, u32 n, u32 lane) {
  UNROLLED(column, LANES) row[column] = column < n && lane < n ? matrix[column * n + lane] : 0;
}
