// The backward pass of attention, after plain_tiles.cu. STAGE is `complete_queries` or `complete_keys`. Each makes
// the weights again, so that one block adds up all the terms of a cotangent, in order, and needs no atomics.

struct Head {
  Rows<T> queries, keys, values, mixed_grads;
  Rows<Mask> mask;
  Rows<W> statistics, centres;
  W scale;
};

INLINE Head head_of(const Arguments& p, u32 head) {
  return {
    rows_of_queries(p, p.queries, head, p.key_size),
    rows_of_keys(p, p.keys, head, p.key_size),
    rows_of_keys(p, p.values, head, p.value_size),
    rows_of_queries(p, p.mixed, head, p.value_size),
    rows_of_queries(p, p.mask, head, p.key_count),
    rows_of_queries(p, p.statistics, head, 2),
    rows_of_queries(p, p.centres, head, 1),
    scale_of(p),
  };
}

struct Statistics {
  W shift, inverse, centre;
};

INLINE Statistics statistics_of(const Head& head, u32 row) {
  if (row >= head.queries.count) return {0, 0, 0};
  return {head.statistics.at(row, 0), head.statistics.at(row, 1), head.centres.at(row, 0)};
}

// Turns a query's `product` with a key into its weight, and that weight's cotangent in `grad` into the score's.
INLINE void differentiate(const Arguments& p, const Head& head, const Statistics& own, u32 row, u32 key, W& product, W& grad) {
  product = exp(score_of(p, head.mask, product, head.scale, row, key) - own.shift) * own.inverse;
  grad = (grad - own.centre) * product;
}

INLINE void store(const Rows<T>& to, u32 first_row, const W (&sums)[OWN_ROWS][OWN_SIZE], W factor) {
  UNROLLED(i, OWN_ROWS) UNROLLED(e, OWN_SIZE) {
    const u32 row = first_row + own_row(i);
    if (row < to.count && own_element(e) < to.size) to.at(row, own_element(e)) = NARROW(sums[i][e] * factor);
  }
}

// A block takes a tile of queries through all their keys.
INLINE void complete_queries(const Arguments& p) {
  __shared__ Shared shared;
  const u32 tiles = (p.rows + ROWS - 1) / ROWS, number = blockIdx.x / tiles, first_row = (tiles - 1 - blockIdx.x % tiles) * ROWS;
  const u32 rows = min((u32)p.rows - first_row, (u32)ROWS), end = reach(p, first_row + rows - 1);
  const Head head = head_of(p, number);
  Statistics statistics[OWN_ROWS];
  UNROLLED(i, OWN_ROWS) statistics[i] = statistics_of(head, first_row + own_row(i));

  W query_grads[OWN_ROWS][OWN_SIZE] = {};
  for (u32 first_key = 0; first_key < end; first_key += COLUMNS) {
    W weights[OWN_ROWS][OWN_COLUMNS], grads[OWN_ROWS][OWN_COLUMNS];
    multiply(weights, head.queries, first_row, head.keys, first_key, shared);
    multiply(grads, head.mixed_grads, first_row, head.values, first_key, shared);
    UNROLLED(i, OWN_ROWS) UNROLLED(j, OWN_COLUMNS) {
      differentiate(p, head, statistics[i], first_row + own_row(i), first_key + own_column(j), weights[i][j], grads[i][j]);
    }
    add_weighted(query_grads, grads, rows, head.keys, first_key, shared);
  }
  store(rows_of_queries(p, p.query_grads, number, p.key_size), first_row, query_grads, head.scale);
}

// A block takes a tile of keys through all their queries. Its tiles are transposed: their rows are keys.
INLINE void complete_keys(const Arguments& p) {
  __shared__ Shared shared;
  const u32 tiles = (p.key_count + ROWS - 1) / ROWS, number = blockIdx.x / tiles, first_key = blockIdx.x % tiles * ROWS;
  const u32 keys = min((u32)p.key_count - first_key, (u32)ROWS);
  const Head head = head_of(p, number);

  W key_grads[OWN_ROWS][OWN_SIZE] = {}, value_grads[OWN_ROWS][OWN_SIZE] = {};
  for (u32 first_row = first_row_to_reach(p, first_key); first_row < p.rows; first_row += COLUMNS) {
    W weights[OWN_ROWS][OWN_COLUMNS], grads[OWN_ROWS][OWN_COLUMNS];
    multiply(weights, head.keys, first_key, head.queries, first_row, shared);
    multiply(grads, head.values, first_key, head.mixed_grads, first_row, shared);
    UNROLLED(j, OWN_COLUMNS) {
      const u32 row = first_row + own_column(j);
      const Statistics statistics = statistics_of(head, row);
      UNROLLED(i, OWN_ROWS) differentiate(p, head, statistics, row, first_key + own_row(i), weights[i][j], grads[i][j]);
    }
    add_weighted(value_grads, weights, keys, head.mixed_grads, first_row, shared);
    add_weighted(key_grads, grads, keys, head.queries, first_row, shared);
  }
  store(rows_of_keys(p, p.key_grads, number, p.key_size), first_key, key_grads, head.scale);
  store(rows_of_keys(p, p.value_grads, number, p.value_size), first_key, value_grads, 1);
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const Arguments p) { STAGE(p); }
