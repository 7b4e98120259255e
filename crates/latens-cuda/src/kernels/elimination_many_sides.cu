// Solves with a triangle of N rows. A thread takes a right-hand side, and a block those of one triangle.
// Defined before this: N, UPPER, UNIT.

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  // The sides pass through shared memory, so that a warp reads and writes them in order. An odd pitch spreads them
  // over its banks.
  constexpr u32 PITCH = N | 1;
  __shared__ T a[N * N], sides[BLOCK * PITCH];
  const u32 blocks = gridDim.x / (u32)p.batch, matrix = blockIdx.x / blocks, first = blockIdx.x % blocks * BLOCK;
  const u32 elements = min(p.side_count - first, (u64)BLOCK) * N;
  const u64 start = (matrix * p.side_count + first) * N;
  for (u32 at = threadIdx.x; at < N * N; at += BLOCK) a[at] = p.matrices[(u64)matrix * N * N + at];
  UNROLLED(i, N) {
    const u32 at = i * BLOCK + threadIdx.x;
    sides[at / N * PITCH + at % N] = at < elements ? p.sides[start + at] : 1;
  }
  __syncthreads();
  T x[N];
  UNROLLED(row, N) x[row] = sides[threadIdx.x * PITCH + row];
  UNROLLED(step, N) {
    const int column = UPPER ? N - 1 - step : step;
    if (!UNIT) x[column] /= a[column * N + column];
    UNROLLED(row, N) if (UPPER ? row < column : row > column) x[row] = fma(-a[column * N + row], x[column], x[row]);
  }
  UNROLLED(row, N) sides[threadIdx.x * PITCH + row] = x[row];
  __syncthreads();
  UNROLLED(i, N) {
    const u32 at = i * BLOCK + threadIdx.x;
    if (at < elements) p.results[0][start + at] = sides[at / N * PITCH + at % N];
  }
  if (first == 0 && threadIdx.x == 0) p.results[1][matrix] = 0;
}
