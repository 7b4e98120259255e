// The forward pass on tensor cores. A tile of queries goes through its keys with a running softmax.
//
// Step s has the keys of tile s and the values of tile s - 1. So the product with those values can run while the new
// scores become weights.

struct Forward : UnitOfQueries {
  using Queries = Tile<ROWS, KEY_SIZE>;
  using KeyTile = Tile<COLUMNS, KEY_SIZE>;
  using ValueTile = Tile<COLUMNS, VALUE_SIZE>;
  static constexpr u32 RESIDENT_BYTES = Queries::BYTES, STAGE_BYTES = KeyTile::BYTES + ValueTile::BYTES;
  const u32 steps = key_tiles + 1;

  METHOD Forward(const Arguments& p, u32 number) : UnitOfQueries(p, number) {}

  METHOD void load_resident(u32 resident) const { load_tile(Queries{resident}, queries(), first_row); }

  METHOD void load_stage(u32 step, u32 stage) const {
    if (step < key_tiles) load_tile(KeyTile{stage}, keys(), step * COLUMNS);
    if (step > 0) load_tile(ValueTile{stage + KeyTile::BYTES}, values(), (step - 1) * COLUMNS);
  }

  METHOD u32 compute(Pipeline<Forward>& pipeline) const {
    const u32 own_tiles = own_key_tiles();
    if (own_tiles == 0) return 0;
    const u32 own_first_row = first_row + warp() * WARP_ROWS;
    const Queries own_queries = Queries{pipeline.resident}.from_row(first_row_of_team());
    const Sight sight(p, head, own_first_row);
    Softmax softmax(scale_of(p));
    Fragment<COLUMNS> scores;
    Fragment<VALUE_SIZE> sums = {};

    start_products(scores, own_queries, KeyTile{pipeline.await_stage()});
    const Keys<COLUMNS> first_keys = sight.look_at<COLUMNS>(0);
    await_product<0>(scores);
    pipeline.release_stage();
    softmax.weigh(scores, sight, first_keys);
    Narrowed<COLUMNS> weights = narrow(scores);

    KeyTile key_tile{pipeline.await_stage()};
    _Pragma("unroll 1") for (u32 step = 1; step < own_tiles; step++) {
      start_products(scores, own_queries, key_tile);
      start_weighted(sums, weights, ValueTile{key_tile.end()});
      const Keys<COLUMNS> keys = sight.look_at<COLUMNS>(step * COLUMNS);
      await_product<1>(scores);
      softmax.weigh(scores, sight, keys);
      // The assembler would move the wait for the sums above the exponentials, but cannot move it past this loop.
      pin(scores);
      key_tile = {pipeline.await_stage()};
      await_product<0>(sums);
      pipeline.release_stage();
      softmax.rescale(sums);
      weights = narrow(scores);
    }
    pipeline.release_resident();

    start_weighted(sums, weights, ValueTile{key_tile.end()});
    f32 inverses[2];
    UNROLLED(half, 2) {
      const u32 row = own_first_row + own_row(half);
      inverses[half] = inverse_of(quad_sum(softmax.sums[half]));
      if (row < p.rows && own_first_column() == 0) softmax.store_statistics(p, head, row, softmax.peaks[half], inverses[half]);
    }
    await_product<0>(sums);
    pipeline.release_stage();
    UNROLLED(i, sums.COUNT) sums.at[i] = normalised(sums.at[i], inverses[half_of(i)]);
    store_rows(mixed(), own_first_row, sums);
    return own_tiles + 1;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) kernel(const Arguments p) { run<Forward>(p); }
