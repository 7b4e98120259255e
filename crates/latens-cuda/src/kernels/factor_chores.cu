// What a factorisation needs around the libraries' calls. Defined before this: T.

struct Arguments {
  u64 chore, threads, word[14];
};

// A contiguous stack of column-major matrices, from a strided one.
INLINE void copy(u64 at, T* to, const T* from, u64 rows, u64 columns, const u64* strides) {
  const u64 line = at / rows, matrix = line / columns;
  to[at] = from[matrix * strides[0] + (line - matrix * columns) * strides[1] + (at - line * rows) * strides[2]];
}

// The order of the rows and its sign, from LAPACK's swaps.
INLINE void order_rows(const i32* pivots, T* order, T* sign, u32 n) {
  T product = 1;
  for (u32 row = 0; row < n; row++) order[row] = row;
  for (u32 row = 0; row < n; row++) {
    const u32 other = min((u32)pivots[row] - 1, n - 1);
    const T moved = order[other];
    order[other] = order[row], order[row] = moved;
    if (other != row) product = -product;
  }
  *sign = product;
}

// One column of Q, from the reflections that lie below the diagonal of `factored`.
INLINE void reflect(T* q, const T* factored, const T* scales, u32 rows, u32 column) {
  for (u32 row = 0; row < rows; row++) q[row] = row == column;
  for (int at = column; at >= 0; at--) {
    const T* const v = factored + at * rows;
    T weight = q[at];
    for (u32 row = at + 1; row < rows; row++) weight = fma(v[row], q[row], weight);
    weight *= scales[at];
    q[at] -= weight;
    for (u32 row = at + 1; row < rows; row++) q[row] = fma(-weight, v[row], q[row]);
  }
}

extern "C" __global__ void __launch_bounds__(256) kernel(const __grid_constant__ Arguments p) {
  const u64 at = (u64)blockIdx.x * 256 + threadIdx.x, *const w = p.word;
  if (at >= p.threads) return;
  switch (p.chore) {
    case 0: return copy(at, (T*)w[0], (const T*)w[1], w[2], w[3], w + 4);
    case 1: ((u64*)w[0])[at] = w[1] + at * w[4], ((u64*)w[2])[at] = w[3] + at * w[5]; return;
    case 2: ((T*)w[0])[at] = ((const i32*)w[1])[at]; return;
    case 3: return order_rows((const i32*)w[0] + at * w[3], (T*)w[1] + at * w[3], (T*)w[2] + at, w[3]);
    case 4: {
      const u64 rows = w[3], matrix = at / w[5];
      return reflect((T*)w[0] + at * rows, (const T*)w[1] + matrix * rows * w[4], (const T*)w[2] + matrix * w[5], rows, at % w[5]);
    }
  }
}
