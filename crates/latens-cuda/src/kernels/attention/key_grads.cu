// The cotangents of the keys and of the values, on tensor cores. A tile of keys goes through all the queries that meet
// it and makes the weights again, so it needs no atomics. Its fragments are transposed: their rows are keys.
//
// Defined before this: DOES_KEYS and DOES_VALUES. Long heads leave registers for only one of the two at a time.

struct KeyGrads : Unit {
  using KeyTile = Tile<ROWS, KEY_SIZE>;
  using ValueTile = Tile<ROWS, VALUE_SIZE>;
  using Queries = Tile<COLUMNS, KEY_SIZE>;
  using MixedGrads = Tile<COLUMNS, VALUE_SIZE>;
  static constexpr u32 RESIDENT_BYTES = KeyTile::BYTES + ValueTile::BYTES;
  // A stage ends with its rows' terms.
  static constexpr u32 TERMS_START = Queries::BYTES + MixedGrads::BYTES;
  static constexpr u32 STAGE_BYTES = TERMS_START + (TERMS * COLUMNS * 4 + TILE_ALIGNMENT - 1) / TILE_ALIGNMENT * TILE_ALIGNMENT;
  const u32 first_key = (tiles - 1 - rank) * ROWS;
  const u32 first_row = first_row_to_reach(p, first_key) / COLUMNS * COLUMNS;
  const u32 steps = ((u32)p.rows - first_row + COLUMNS - 1) / COLUMNS;

  METHOD KeyGrads(const Arguments& p, u32 number) : Unit(p, number, p.key_count) {}

  METHOD void load_resident(u32 resident) const {
    load_tile(KeyTile{resident}, keys(), first_key);
    if (DOES_KEYS) load_tile(ValueTile{resident + KeyTile::BYTES}, values(), first_key);
  }

  METHOD void load_stage(u32 step, u32 stage) const {
    static_assert(TERMS * COLUMNS / 4 <= LOADERS, "there is a thread for each chunk of terms");
    const u32 first = first_row + step * COLUMNS, chunk = threadIdx.x % LOADERS;
    load_tile(Queries{stage}, queries(), first);
    load_tile(MixedGrads{stage + Queries::BYTES}, mixed(), first);
    if (chunk >= TERMS * COLUMNS / 4) return;
    const u32 row = first + 4 * chunk % COLUMNS;
    copy_chunk(stage + TERMS_START + chunk * CHUNK_BYTES, plane_of(p, head, 4 * chunk / COLUMNS) + row, row < p.rows);
  }

  // The first row that may see a key, which is past them all if none does.
  METHOD u32 first_row_to_see(u32 key) const {
    if (key >= p.key_count) return p.rows;
    if (MASK == KEY_FLAGS && !rows_of_queries(p, p.mask, head, p.key_count).at(0, key)) return p.rows;
    return first_row_to_reach(p, key);
  }

  // The term of the row that element i of a fragment belongs to.
  INLINE f32 term_of(const f32* terms, Term term, int i) {
    return ((const Pack<f32, 2>*)(terms + term * COLUMNS + own_first_column()))[column_of(i) / 2].at[i % 2];
  }

  // Whether each of the warp's keys is seen by all the rows from `first`, and each weight is one fused multiply-add.
  METHOD bool is_plain(u32 first, const u32 (&first_rows)[2], const f32* terms, f32 scale) const {
    bool is_plain = (MASK == NO_MASK || MASK == KEY_FLAGS) && first >= max(first_rows[0], first_rows[1]) && first + COLUMNS <= p.rows;
    UNROLLED(word, (COLUMNS + 31) / 32) is_plain &= has_small_addend(terms[SHIFT * COLUMNS + 32 * word + lane() % COLUMNS], scale);
    return __all_sync(ALL_LANES, is_plain);
  }

  METHOD u32 compute(Pipeline<KeyGrads>& pipeline) const {
    if (first_key + first_row_of_team() >= p.key_count) return 0;
    const u32 own_first_key = first_key + warp() * WARP_ROWS;
    const KeyTile own_keys = KeyTile{pipeline.resident}.from_row(first_row_of_team());
    const ValueTile own_values = ValueTile{pipeline.resident + KeyTile::BYTES}.from_row(first_row_of_team());
    const u32 first_rows[2] = {first_row_to_see(own_first_key + own_row(0)), first_row_to_see(own_first_key + own_row(1))};
    const Rows<Mask> mask = rows_of_queries(p, p.mask, head, p.key_count);
    const f32 scale = scale_of(p);

    Fragment<KEY_SIZE> key_sums = {};
    Fragment<VALUE_SIZE> value_sums = {};
    _Pragma("unroll 1") for (u32 step = 0; step < steps; step++) {
      const Queries queries{pipeline.await_stage()};
      const MixedGrads mixed_grads{queries.end()};
      const f32* const terms = shared_pointer<f32>(mixed_grads.end());
      const u32 first = first_row + step * COLUMNS;
      Fragment<COLUMNS> weights, grads;
      start_products(weights, own_keys, queries);
      if constexpr (DOES_KEYS) start_products(grads, own_values, mixed_grads);
      const bool can_fuse = is_plain(first, first_rows, terms, scale);
      await_product<DOES_KEYS>(weights);
      if (can_fuse) {
        UNROLLED(i, weights.COUNT) weights.at[i] = power_of_two(fmaf(weights.at[i], scale * LOG2_E, term_of(terms, ADDEND, i)));
      } else {
        UNROLLED(i, weights.COUNT) {
          const u32 row = first + own_first_column() + column_of(i), key = own_first_key + own_row(half_of(i));
          const f32 score = score_of(weights.at[i], scale, row >= first_rows[half_of(i)] && row < (u32)p.rows, &mask.at(row, key));
          weights.at[i] = power_of_two(exponent_of(score, term_of(terms, SHIFT, i), term_of(terms, LOG_INVERSE, i)));
        }
      }
      Narrowed<COLUMNS> score_grads;
      if constexpr (DOES_KEYS) {
        await_product<0>(grads);
        UNROLLED(i, grads.COUNT) grads.at[i] = (grads.at[i] - term_of(terms, CENTRE, i)) * weights.at[i];
        score_grads = narrow(grads);
      }
      Narrowed<COLUMNS> narrowed = narrow(weights);
      if constexpr (DOES_VALUES) start_weighted(value_sums, narrowed, mixed_grads);
      if constexpr (DOES_KEYS) start_weighted(key_sums, score_grads, queries);
      if (step == steps - 1) pipeline.release_resident();
      if constexpr (DOES_VALUES) await_product<0>(value_sums);
      if constexpr (DOES_KEYS) await_product<0>(key_sums);
      pipeline.release_stage();
    }
    if constexpr (DOES_VALUES) store_rows(rows_of_keys(p, p.value_grads, head, p.value_size), own_first_key, value_sums);
    if constexpr (DOES_KEYS) {
      UNROLLED(i, key_sums.COUNT) key_sums.at[i] *= scale;
      store_rows(rows_of_keys(p, p.key_grads, head, p.key_size), own_first_key, key_sums);
    }
    return steps;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) kernel(const Arguments p) { run<KeyGrads>(p); }
