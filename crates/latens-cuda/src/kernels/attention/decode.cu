// The forward pass for a few queries, by `mma.sync`. A unit is 16 rows of one head, and each of its blocks takes one split
// of the keys. All the warps of a block have those rows, and each has 16 keys of every stage. Their parts are joined in
// order, and then the last block of the unit to end joins those of the splits, in order.

constexpr u32 WARP_KEYS = 16;
// The parts of this many splits fit in registers.
constexpr int SPLITS_AT_ONCE = 8;
static_assert(COLUMNS == WARPS * WARP_KEYS, "the warps share a stage");

// A part is one row's result over some of the keys: its mixed values, their peak and their sum. The padding spreads the
// rows over the banks of shared memory.
constexpr u32 PEAK = VALUE_SIZE, SUM = VALUE_SIZE + 1, PART = VALUE_SIZE + 8;

// Four neighbouring elements of a row's result, over the parts that have been joined.
constexpr u32 JOINED = 4;
struct Joined {
  f32 peak = MINUS_INFINITY, sum = 0;
  Pack<f32, JOINED> mixed = {};

  // Joins `count` parts that are `apart`. Each batch of them is loaded at once.
  template <int BATCH> METHOD void join(const Softmax& softmax, const f32* parts, u32 apart, u32 count, u32 element) {
    for (u32 first = 0; first < count; first += BATCH) {
      f32 totals[BATCH][2], terms[BATCH][JOINED];
      UNROLLED(i, BATCH) {
        const f32* const part = parts + min(first + i, count - 1) * apart;
        load_pack<2>(totals[i], part + PEAK);
        load_pack<JOINED>(terms[i], part + element);
      }
      const f32 old_peak = peak;
      UNROLLED(i, BATCH) peak = fmaxf(peak, totals[i][0]);
      sum *= softmax.decay(old_peak, peak);
      UNROLLED(e, JOINED) mixed.at[e] *= softmax.decay(old_peak, peak);
      UNROLLED(i, BATCH) if (first + i < count) {
        const f32 decay = softmax.decay(totals[i][0], peak);
        sum = fmaf(totals[i][1], decay, sum);
        UNROLLED(e, JOINED) mixed.at[e] = fmaf(terms[i][e], decay, mixed.at[e]);
      }
    }
  }
};

struct Decode {
  using Queries = Tile<WARP_ROWS, KEY_SIZE>;
  using KeyTile = Tile<COLUMNS, KEY_SIZE>;
  using ValueTile = Tile<COLUMNS, VALUE_SIZE>;
  static constexpr u32 RESIDENT_BYTES = Queries::BYTES, STAGE_BYTES = KeyTile::BYTES + ValueTile::BYTES;
  static_assert(WARPS * WARP_ROWS * PART * 4 <= STAGES * STAGE_BYTES, "the warps' parts fit where the stages were");
  const Arguments& p;
  u32 unit, split;  // `unit` counts from the launch's first
  u32 head, first_row, rows, first_key, end_key, steps;
  Rows<T> queries, keys, values, results;

  METHOD Decode(const Arguments& p, u32 block) : p(p), unit(block / (u32)p.splits), split(block % (u32)p.splits) {
    const u32 tiles = ((u32)p.rows + WARP_ROWS - 1) / WARP_ROWS, number = (u32)p.first_unit + unit;
    head = number / tiles;
    first_row = number % tiles * WARP_ROWS;
    rows = min((u32)p.rows - first_row, WARP_ROWS);
    first_key = split * (u32)p.split_keys;
    end_key = min(first_key + (u32)p.split_keys, (u32)p.key_count);
    steps = (end_key - first_key + COLUMNS - 1) / COLUMNS;
    queries = rows_of_queries(p, p.queries, head, p.key_size);
    keys = rows_of_keys(p, p.keys, head, p.key_size);
    values = rows_of_keys(p, p.values, head, p.value_size);
    results = rows_of_queries(p, p.mixed, head, p.value_size);
  }

  // A cache of keys is seldom in L2. Its first stages can be fetched while the kernel before this one is running.
  METHOD void prefetch_stages() const {
    constexpr u32 PREFETCHED_STAGES = 4;
    _Pragma("unroll 1") for (u32 key = first_key + threadIdx.x; key < min(end_key, first_key + PREFETCHED_STAGES * COLUMNS); key += THREADS) {
      UNROLLED(panel, KeyTile::PANELS) prefetch(&keys.at(key, panel * PANEL));
      UNROLLED(panel, ValueTile::PANELS) prefetch(&values.at(key, panel * PANEL));
    }
  }

  METHOD void load_resident(u32 resident) const { load_tile(Queries{resident}, queries, first_row); }

  METHOD void load_stage(u32 step, u32 stage) const {
    load_tile(KeyTile{stage}, keys, first_key + step * COLUMNS);
    load_tile(ValueTile{stage + KeyTile::BYTES}, values, first_key + step * COLUMNS);
  }

  METHOD u32 compute(Pipeline<Decode>& pipeline) const {
    const Sight sight(p, head, first_row);
    const u32 own_key = warp() * WARP_KEYS;
    Softmax softmax(scale_of(p));
    Fragment<VALUE_SIZE> sums = {};
    _Pragma("unroll 1") for (u32 step = 0; step < steps; step++) {
      const Keys<WARP_KEYS> own_keys = sight.look_at<WARP_KEYS>(first_key + step * COLUMNS + own_key);
      const KeyTile key_tile{pipeline.await_stage()};
      Fragment<WARP_KEYS> scores;
      start_products(scores, Queries{pipeline.resident}, key_tile.from_row(own_key));
      softmax.weigh(scores, sight, own_keys);
      softmax.rescale(sums);
      start_weighted(sums, narrow(scores), ValueTile{key_tile.end()}.from_row(own_key));
    }

    f32* const parts = shared_pointer<f32>(pipeline.stage_of(0));
    __syncthreads();
    UNROLLED(half, 2) {
      f32* const part = parts + (warp() * WARP_ROWS + own_row(half)) * PART;
      const f32 sum = quad_sum(softmax.sums[half]);
      if (own_row(half) >= rows) continue;
      UNROLLED(i, sums.COUNT) if (half_of(i) == half) part[own_first_column() + column_of(i)] = sums.at[i];
      if (own_first_column() == 0) store_pack<2>(part + PEAK, {softmax.peaks[half], sum});
    }
    __syncthreads();
    join_warps(softmax, parts);
    if (p.splits > 1 && is_last_block(p.tickets + unit, p.splits)) join_splits(softmax);
    return steps;
  }

  METHOD f32* part_of(u32 row, u32 split) const { return p.workspace + (((u64)unit * min((u32)p.rows, WARP_ROWS) + row) * p.splits + split) * PART; }

  METHOD void join_warps(const Softmax& softmax, const f32* parts) const {
    _Pragma("unroll 1") for (u32 at = JOINED * threadIdx.x; at < rows * VALUE_SIZE; at += JOINED * THREADS) {
      const u32 row = at / VALUE_SIZE, element = at % VALUE_SIZE;
      Joined joined;
      joined.join<WARPS>(softmax, parts + row * PART, WARP_ROWS * PART, WARPS, element);
      if (p.splits == 1) {
        finish(softmax, joined, row, element);
        continue;
      }
      store_pack<JOINED>(part_of(row, split) + element, joined.mixed);
      if (element == 0) store_pack<2>(part_of(row, split) + PEAK, {joined.peak, joined.sum});
    }
  }

  METHOD void join_splits(const Softmax& softmax) const {
    _Pragma("unroll 1") for (u32 at = JOINED * threadIdx.x; at < rows * VALUE_SIZE; at += JOINED * THREADS) {
      const u32 row = at / VALUE_SIZE, element = at % VALUE_SIZE;
      Joined joined;
      joined.join<SPLITS_AT_ONCE>(softmax, part_of(row, 0), PART, p.splits, element);
      finish(softmax, joined, row, element);
    }
  }

  METHOD void finish(const Softmax& softmax, const Joined& joined, u32 row, u32 element) const {
    const f32 inverse = inverse_of(joined.sum);
    T* const to = &results.at(first_row + row, element);
    UNROLLED(e, JOINED) if (element + e < results.size) to[e] = NARROW(normalised(joined.mixed.at[e], inverse));
    if (element == 0) softmax.store_statistics(p, head, first_row + row, joined.peak, inverse);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) kernel(const Arguments p) { run<Decode>(p); }
