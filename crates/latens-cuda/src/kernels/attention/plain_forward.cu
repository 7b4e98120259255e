// The forward pass of attention, after plain_tiles.cu. STAGE is one of the three functions below.

// A row's peak, its sum and its mixed values, for one split of the keys.
INLINE W* part_of(const Arguments& p, u32 head, u32 row, u32 split) {
  return p.workspace + ((head * p.rows + row) * p.splits + split) * (2 + p.value_size);
}

// A block takes a tile of rows through one split of the keys, with a running softmax.
template <bool IS_SPLIT> INLINE void attend(const Arguments& p) {
  __shared__ Shared shared;
  const u32 row_tiles = (p.rows + ROWS - 1) / ROWS, split = blockIdx.x % (u32)p.splits, unit = blockIdx.x / (u32)p.splits;
  // The last rows see the most keys, so they go first.
  const u32 head = unit / row_tiles, first_row = (row_tiles - 1 - unit % row_tiles) * ROWS;
  const u32 rows = min((u32)p.rows - first_row, (u32)ROWS);
  const Rows<T> queries = rows_of_queries(p, p.queries, head, p.key_size);
  const Rows<T> keys = rows_of_keys(p, p.keys, head, p.key_size), values = rows_of_keys(p, p.values, head, p.value_size);
  const Rows<Mask> mask = rows_of_queries(p, p.mask, head, p.key_count);
  const W scale = scale_of(p);

  W peaks[OWN_ROWS], sums[OWN_ROWS] = {}, mixed[OWN_ROWS][OWN_SIZE] = {};
  UNROLLED(i, OWN_ROWS) peaks[i] = MINUS_INFINITY;
  const u32 end = min(reach(p, first_row + rows - 1), (split + 1) * (u32)p.split_keys);
  for (u32 first_key = split * (u32)p.split_keys; first_key < end; first_key += COLUMNS) {
    W scores[OWN_ROWS][OWN_COLUMNS];
    multiply(scores, queries, first_row, keys, first_key, shared);
    UNROLLED(i, OWN_ROWS) {
      // `fmax` leaves a NaN out. That reaches the result through its exponential.
      W peak = peaks[i];
      UNROLLED(j, OWN_COLUMNS) {
        scores[i][j] = score_of(p, mask, scores[i][j], scale, first_row + own_row(i), first_key + own_column(j));
        peak = fmax(peak, scores[i][j]);
      }
      for (int apart = 1; apart < ACROSS; apart *= 2) peak = fmax(peak, __shfl_xor_sync(~0u, peak, apart));
      const W shift = shift_of(peak), decay = exp(peaks[i] - shift);
      peaks[i] = peak;
      sums[i] *= decay;
      UNROLLED(e, OWN_SIZE) mixed[i][e] *= decay;
      UNROLLED(j, OWN_COLUMNS) {
        scores[i][j] = exp(scores[i][j] - shift);
        sums[i] += scores[i][j];
      }
    }
    add_weighted(mixed, scores, rows, values, first_key, shared);
  }

  UNROLLED(i, OWN_ROWS) for (int apart = 1; apart < ACROSS; apart *= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], apart);
  const Rows<T> results = rows_of_queries(p, p.mixed, head, p.value_size);
  const Rows<W> statistics = rows_of_queries(p, p.statistics, head, 2);
  const u32 lane = threadIdx.x % ACROSS;
  UNROLLED(i, OWN_ROWS) if (own_row(i) < rows) {
    const u32 row = first_row + own_row(i);
    if constexpr (IS_SPLIT) {
      W* const part = part_of(p, head, row, split);
      if (lane < 2) part[lane] = lane == 0 ? peaks[i] : sums[i];
      UNROLLED(e, OWN_SIZE) if (own_element(e) < p.value_size) part[2 + own_element(e)] = mixed[i][e];
    } else {
      const W inverse = inverse_of(sums[i]);
      if (lane < 2) statistics.at(row, lane) = lane == 0 ? shift_of(peaks[i]) : inverse;
      UNROLLED(e, OWN_SIZE) if (own_element(e) < p.value_size) results.at(row, own_element(e)) = NARROW(normalised(mixed[i][e], inverse));
    }
  }
}

INLINE void attend_to_all(const Arguments& p) { attend<false>(p); }
INLINE void attend_to_split(const Arguments& p) { attend<true>(p); }

// Each thread joins the splits of one element of the result, in order.
INLINE void join_splits(const Arguments& p) {
  const u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x, line = thread / p.value_size;
  if (line >= p.heads * p.rows) return;
  const u32 head = line / p.rows, row = line % p.rows, element = thread % p.value_size;
  W peak = MINUS_INFINITY, sum = 0, mixed = 0;
  for (u32 split = 0; split < p.splits; split++) peak = fmax(peak, part_of(p, head, row, split)[0]);
  for (u32 split = 0; split < p.splits; split++) {
    const W* const part = part_of(p, head, row, split);
    const W decay = exp(part[0] - shift_of(peak));
    sum = fma(part[1], decay, sum);
    mixed = fma(part[2 + element], decay, mixed);
  }
  const W inverse = inverse_of(sum);
  rows_of_queries(p, p.mixed, head, p.value_size).at(row, element) = NARROW(normalised(mixed, inverse));
  if (element > 0) return;
  const Rows<W> statistics = rows_of_queries(p, p.statistics, head, 2);
  statistics.at(row, 0) = shift_of(peak);
  statistics.at(row, 1) = inverse;
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const Arguments p) { STAGE(p); }
