// What the kernels without tensor cores share. A block of 16 by 16 threads makes a tile of scores with ROWS rows and 64
// columns. Each thread has OWN_ROWS neighbouring rows, and in them every 16th column.
//
// Defined before this: SIZE, a multiple of 64 that no head's size exceeds, and OWN_ROWS.

constexpr int THREADS = 256, ACROSS = 16, ROWS = 16 * OWN_ROWS, COLUMNS = 64, OWN_COLUMNS = COLUMNS / ACROSS;
// Shared memory is read in packs of 16 bytes. A pack of padding after each row spreads the rows over its banks.
constexpr int PACK = 16 / sizeof(W), DEPTH = 8 * PACK, DEPTH_STRIDE = DEPTH + PACK, WEIGHT_STRIDE = COLUMNS + PACK;
// The elements that a thread has of each of its rows of a result, and the rows of an operand that are staged at a time.
constexpr int OWN_SIZE = SIZE / ACROSS, LINES = 16384 / (SIZE * sizeof(W));
constexpr int STAGED = (ROWS + COLUMNS) * DEPTH_STRIDE > LINES * SIZE ? (ROWS + COLUMNS) * DEPTH_STRIDE : LINES * SIZE;

struct Shared {
  alignas(16) W staged[STAGED];
  alignas(16) W weights[ROWS * WEIGHT_STRIDE];
};

// The place in its tile of a thread's row `i`, of its column `j`, and of its element `e` of a result's row.
INLINE u32 own_row(int i) { return threadIdx.x / ACROSS * OWN_ROWS + i; }
INLINE u32 own_column(int j) { return threadIdx.x % ACROSS + j * ACROSS; }
INLINE u32 own_element(int e) { return (e / PACK * ACROSS + threadIdx.x % ACROSS) * PACK + e % PACK; }

// The score of a product, or minus infinity if the key is hidden or either is past the end.
INLINE W score_of(const Arguments& p, const Rows<Mask>& mask, W product, W scale, u32 row, u32 key) {
  if (row >= p.rows || key >= reach(p, row)) return MINUS_INFINITY;
#if MASK == FLAGS || MASK == KEY_FLAGS
  return mask.at(row, key) ? product * scale : MINUS_INFINITY;
#elif MASK == BIASES
  return product * scale + WIDEN_MASK(mask.at(row, key));
#else
  return product * scale;
#endif
}

// Copies HEIGHT by WIDTH elements of `x` to shared memory, with zeros for those that it lacks.
template <int HEIGHT, int WIDTH, int STRIDE> INLINE void stage(W* to, const Rows<T>& x, u32 first_row, u32 first_column) {
  static_assert(HEIGHT * WIDTH % THREADS == 0, "each thread copies as many elements");
  UNROLLED(pass, HEIGHT * WIDTH / THREADS) {
    const u32 row = (pass * THREADS + threadIdx.x) / WIDTH, column = (pass * THREADS + threadIdx.x) % WIDTH;
    const bool is_there = first_row + row < x.count && first_column + column < x.size;
    to[row * STRIDE + column] = is_there ? WIDEN(x.at(first_row + row, first_column + column)) : (W)0;
  }
}

// The inner products of ROWS rows of `a` with COLUMNS rows of `b`. Each is summed from its first element to its last,
// so both passes get the same scores, whichever of the two is the queries.
INLINE void multiply(W (&products)[OWN_ROWS][OWN_COLUMNS], const Rows<T>& a, u32 first_a, const Rows<T>& b, u32 first_b, Shared& shared) {
  W* const staged_b = shared.staged + ROWS * DEPTH_STRIDE;
  UNROLLED(i, OWN_ROWS) UNROLLED(j, OWN_COLUMNS) products[i][j] = 0;
  for (u32 first = 0; first < a.size; first += DEPTH) {
    __syncthreads();
    stage<ROWS, DEPTH, DEPTH_STRIDE>(shared.staged, a, first_a, first);
    stage<COLUMNS, DEPTH, DEPTH_STRIDE>(staged_b, b, first_b, first);
    __syncthreads();
    if (first_a + own_row(0) >= a.count) continue;
    UNROLLED(pack, DEPTH / PACK) {
      W left[OWN_ROWS][PACK], right[OWN_COLUMNS][PACK];
      UNROLLED(i, OWN_ROWS) load_pack<PACK>(left[i], shared.staged + own_row(i) * DEPTH_STRIDE + pack * PACK);
      UNROLLED(j, OWN_COLUMNS) load_pack<PACK>(right[j], staged_b + own_column(j) * DEPTH_STRIDE + pack * PACK);
      UNROLLED(d, PACK) UNROLLED(i, OWN_ROWS) UNROLLED(j, OWN_COLUMNS) products[i][j] = fma(left[i][d], right[j][d], products[i][j]);
    }
  }
}

// Adds the product of a tile of `weights` with COLUMNS rows of `b` to `sums`. Only the first `rows` rows are wanted.
INLINE void add_weighted(W (&sums)[OWN_ROWS][OWN_SIZE], const W (&weights)[OWN_ROWS][OWN_COLUMNS], u32 rows, const Rows<T>& b, u32 first_b, Shared& shared) {
  __syncthreads();
  UNROLLED(i, OWN_ROWS) UNROLLED(j, OWN_COLUMNS) shared.weights[own_row(i) * WEIGHT_STRIDE + own_column(j)] = weights[i][j];
  for (u32 first = 0; first < COLUMNS && first_b + first < b.count; first += LINES) {
    if (first > 0) __syncthreads();
    stage<LINES, SIZE, SIZE>(shared.staged, b, first_b + first, 0);
    __syncthreads();
    if (own_row(0) >= rows) continue;
    _Pragma("unroll 2") for (u32 line = 0; line < LINES; line += PACK) {
      W factors[OWN_ROWS][PACK];
      UNROLLED(i, OWN_ROWS) load_pack<PACK>(factors[i], shared.weights + own_row(i) * WEIGHT_STRIDE + first + line);
      UNROLLED(d, PACK) UNROLLED(pack, OWN_SIZE / PACK) {
        W terms[PACK];
        load_pack<PACK>(terms, shared.staged + (line + d) * SIZE + own_element(pack * PACK));
        UNROLLED(i, OWN_ROWS) UNROLLED(e, PACK) sums[i][pack * PACK + e] = fma(factors[i][d], terms[e], sums[i][pack * PACK + e]);
      }
    }
  }
}
