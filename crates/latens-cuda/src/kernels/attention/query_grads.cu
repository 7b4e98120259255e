// The cotangents of the queries, on tensor cores. A tile of queries goes through its keys and makes the weights again,
// so that one warp adds up all the terms of a row, in order, and needs no atomics.

struct QueryGrads : UnitOfQueries {
  using Queries = Tile<ROWS, KEY_SIZE>;
  using MixedGrads = Tile<ROWS, VALUE_SIZE>;
  using KeyTile = Tile<COLUMNS, KEY_SIZE>;
  using ValueTile = Tile<COLUMNS, VALUE_SIZE>;
  static constexpr u32 RESIDENT_BYTES = Queries::BYTES + MixedGrads::BYTES, STAGE_BYTES = KeyTile::BYTES + ValueTile::BYTES;
  const u32 steps = key_tiles;

  METHOD QueryGrads(const Arguments& p, u32 number) : UnitOfQueries(p, number) {}

  METHOD void load_resident(u32 resident) const {
    load_tile(Queries{resident}, queries(), first_row);
    load_tile(MixedGrads{resident + Queries::BYTES}, mixed(), first_row);
  }

  METHOD void load_stage(u32 step, u32 stage) const {
    load_tile(KeyTile{stage}, keys(), step * COLUMNS);
    load_tile(ValueTile{stage + KeyTile::BYTES}, values(), step * COLUMNS);
  }

  // Works out a row's terms. A row past the end stands for the last.
  METHOD void find_terms(f32 (&terms)[TERMS], u32 row) const {
    const Rows<f32> statistics = rows_of_queries(p, p.statistics, head, 2);
    row = min(row, (u32)p.rows - 1);
    terms[SHIFT] = statistics.at(row, 0);
    terms[LOG_INVERSE] = __log2f(statistics.at(row, 1));
    terms[CENTRE] = rows_of_queries(p, p.centres, head, 1).at(row, 0);
    terms[ADDEND] = exponent_of(0, terms[SHIFT], terms[LOG_INVERSE]);
  }

  METHOD u32 compute(Pipeline<QueryGrads>& pipeline) const {
    const u32 own_tiles = own_key_tiles();
    if (own_tiles == 0) return 0;
    const u32 own_first_row = first_row + warp() * WARP_ROWS;
    const Queries own_queries = Queries{pipeline.resident}.from_row(first_row_of_team());
    const MixedGrads own_mixed_grads = MixedGrads{pipeline.resident + Queries::BYTES}.from_row(first_row_of_team());
    const Sight sight(p, head, own_first_row);
    const f32 scale = scale_of(p);
    f32 terms[2][TERMS];
    UNROLLED(half, 2) find_terms(terms[half], own_first_row + own_row(half));
    UNROLLED(half, 2) UNROLLED(term, TERMS) {
      const u32 row = own_first_row + own_row(half);
      if (row < plane_rows(p) && own_first_column() == 0) plane_of(p, head, term)[row] = terms[half][term];
    }
    const bool can_fuse = __all_sync(ALL_LANES, has_small_addend(terms[0][SHIFT], scale) && has_small_addend(terms[1][SHIFT], scale));

    Fragment<KEY_SIZE> sums = {};
    _Pragma("unroll 1") for (u32 step = 0; step < own_tiles; step++) {
      const KeyTile key_tile{pipeline.await_stage()};
      Fragment<COLUMNS> weights, grads;
      start_products(weights, own_queries, key_tile);
      start_products(grads, own_mixed_grads, ValueTile{key_tile.end()});
      const Keys<COLUMNS> keys = sight.look_at<COLUMNS>(step * COLUMNS);
      await_product<1>(weights);
      if (keys.are_plain && can_fuse) {
        UNROLLED(i, weights.COUNT) weights.at[i] = power_of_two(fmaf(weights.at[i], scale * LOG2_E, terms[half_of(i)][ADDEND]));
      } else {
        sight.score(weights, keys, scale);
        UNROLLED(i, weights.COUNT) weights.at[i] = power_of_two(exponent_of(weights.at[i], terms[half_of(i)][SHIFT], terms[half_of(i)][LOG_INVERSE]));
      }
      await_product<0>(grads);
      if (step == own_tiles - 1) pipeline.release_resident();
      UNROLLED(i, grads.COUNT) grads.at[i] = (grads.at[i] - terms[half_of(i)][CENTRE]) * weights.at[i];
      Narrowed<COLUMNS> score_grads = narrow(grads);
      start_weighted(sums, score_grads, key_tile);
      await_product<0>(sums);
      pipeline.release_stage();
    }
    UNROLLED(i, sums.COUNT) sums.at[i] *= scale;
    store_rows(rows_of_queries(p, p.query_grads, head, p.key_size), own_first_row, sums);
    return own_tiles;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) kernel(const Arguments p) { run<QueryGrads>(p); }
