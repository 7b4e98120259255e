// What turns a warp's products of queries and keys into weights: the masks, and a running softmax.
//
// Defined before this: MASK_STEP, the mask's stride along the keys.

constexpr f32 LOG2_E = 1.44269504f;
// A weight is 2 to the power of one fused multiply-add, whose addend is the row's peak, scaled and rounded. Up to this
// addend, the rounding costs a weight under 2^-15. Past it, the peak is subtracted first.
constexpr f32 MAX_ADDEND = 512;

INLINE f32 power_of_two(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The score of a product whose key is not in its future. `mask` is read only if `is_reached`.
INLINE f32 score_of(f32 product, f32 scale, bool is_reached, const Mask* mask) {
  if constexpr (MASK == FLAGS) is_reached = is_reached ? *mask : false;
  const f32 score = MASK == BIASES ? product * scale + WIDEN_MASK(is_reached ? *mask : (Mask)0) : product * scale;
  return is_reached ? score : MINUS_INFINITY;
}

// A run of keys, as a warp's rows see it.
template <int COUNT> struct Keys {
  static constexpr int WORDS = (COUNT + 31) / 32;
  u32 first;
  u32 flags[WORDS];  // a bit for each, under KEY_FLAGS
  bool are_plain;    // whether every row sees them all, with no bias
};

// Which keys a lane's two rows see. A row past the end stands for the last.
struct Sight {
  const Arguments& p;
  u32 reaches[2], least_reach;
  const Mask* masks[2];

  METHOD Sight(const Arguments& p, u32 head, u32 first_row) : p(p), least_reach(reach(p, min(first_row, (u32)p.rows - 1))) {
    UNROLLED(half, 2) {
      const u32 row = min(first_row + own_row(half), (u32)p.rows - 1);
      reaches[half] = reach(p, row);
      masks[half] = &rows_of_queries(p, p.mask, head, p.key_count).at(MASK == KEY_FLAGS ? 0 : row, 0);
    }
  }

  template <int COUNT> METHOD Keys<COUNT> look_at(u32 first) const {
    Keys<COUNT> keys{first, {}, (MASK == NO_MASK || MASK == KEY_FLAGS) && first + COUNT <= least_reach};
    if constexpr (MASK == KEY_FLAGS) UNROLLED(word, keys.WORDS) {
      const u32 key = min(first + 32 * word + lane() % COUNT, (u32)p.key_count - 1);
      keys.flags[word] = __ballot_sync(ALL_LANES, masks[0][key * (i64)MASK_STEP]);
      keys.are_plain &= keys.flags[word] == ALL_LANES;
    }
    return keys;
  }

  // Turns products into scores.
  template <int COUNT> METHOD void score(Fragment<COUNT>& x, const Keys<COUNT>& keys, f32 scale) const {
    const u32 first = keys.first + own_first_column();
    UNROLLED(i, x.COUNT) {
      const int half = half_of(i), column = column_of(i);
      bool is_reached = column < (i32)(reaches[half] - first);
      if constexpr (MASK == KEY_FLAGS) is_reached &= keys.flags[column / 32] >> own_first_column() >> column % 32 & 1;
      x.at[i] = score_of(x.at[i], scale, is_reached, masks[half] + first * (i64)MASK_STEP + column * (i64)MASK_STEP);
    }
  }
};

// The softmax of a lane's two rows, over the keys so far.
struct Softmax {
  f32 peaks[2] = {MINUS_INFINITY, MINUS_INFINITY}, sums[2] = {};
  f32 decays[2];  // what the last keys have done to the weights of those before
  // The scale is one of these, and the other is 1. It waits for the exponent if it can, where it costs nothing.
  f32 early_scale, late_scale;

  METHOD Softmax(f32 scale) {
    const bool can_wait = MASK != BIASES && scale > 1e-30f && scale < 1e30f;
    early_scale = can_wait ? 1 : scale;
    late_scale = can_wait ? scale : 1;
  }

  METHOD f32 factor() const { return late_scale * LOG2_E; }
  METHOD f32 decay(f32 old_peak, f32 peak) const { return power_of_two((old_peak - shift_of(peak)) * factor()); }

  // Turns products into weights, of which the largest so far is 1.
  template <int COUNT> METHOD void weigh(Fragment<COUNT>& x, const Sight& sight, const Keys<COUNT>& keys) {
    if (!keys.are_plain || early_scale != 1) sight.score(x, keys, early_scale);
    // `fmaxf` leaves a NaN out. That reaches the result through its exponential.
    f32 highest[2] = {peaks[0], peaks[1]}, addends[2];
    UNROLLED(i, x.COUNT) highest[half_of(i)] = fmaxf(highest[half_of(i)], x.at[i]);
    UNROLLED(half, 2) {
      const f32 peak = quad_max(highest[half]);
      decays[half] = decay(peaks[half], peak);
      peaks[half] = peak;
      sums[half] *= decays[half];
      addends[half] = -shift_of(peak) * factor();
    }
    if (__any_sync(ALL_LANES, fmaxf(fabsf(addends[0]), fabsf(addends[1])) > MAX_ADDEND)) {
      UNROLLED(i, x.COUNT) x.at[i] -= fabsf(addends[half_of(i)]) > MAX_ADDEND ? peaks[half_of(i)] : 0;
      UNROLLED(half, 2) addends[half] = fabsf(addends[half]) > MAX_ADDEND ? 0 : addends[half];
    }
    UNROLLED(i, x.COUNT) {
      x.at[i] = power_of_two(fmaf(x.at[i], factor(), addends[half_of(i)]));
      sums[half_of(i)] += x.at[i];
    }
  }

  template <int WIDTH> METHOD void rescale(Fragment<WIDTH>& mixed) const { UNROLLED(i, mixed.COUNT) mixed.at[i] *= decays[half_of(i)]; }

  METHOD void store_statistics(const Arguments& p, u32 head, u32 row, f32 peak, f32 inverse) const {
    const Rows<f32> statistics = rows_of_queries(p, p.statistics, head, 2);
    statistics.at(row, 0) = shift_of(peak) * late_scale;
    statistics.at(row, 1) = inverse;
  }
};
