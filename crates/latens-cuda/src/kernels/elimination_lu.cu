// L and U of each matrix in a stack, with LAPACK's pivots. No row moves: its lane only notes the place that it now has.

struct Most { INLINE T join(T a, T b) { return fmax(a, b); } };
struct Least { INLINE u32 join(u32 a, u32 b) { return min(a, b); } };

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  const Group group(p.batch);
  const u32 n = p.n, lane = group.lane;
  T row[LANES];
  load_row(row, p.matrices + group.number * n * n, n, lane);
  u32 place = lane, first_zero = 0;
  bool is_odd = false;
  UNROLLED(step, LANES) {
    if (step >= n) break;
    // A NaN, which an overflow can make, counts as zero.
    const T size = place >= step && lane < n ? fmax(fabs(row[step]), (T)0) : -1;
    const bool is_largest = size == fold_lanes<Most, LANES>(size);
    const u32 chosen = fold_lanes<Least, LANES>(is_largest ? place * LANES + lane : ~0u);
    const u32 pivot_place = chosen / LANES, pivot_lane = chosen % LANES;
    place = place == pivot_place ? step : place == step ? pivot_place : place;
    is_odd ^= pivot_place != step;
    const T pivot = from_lane(row[step], pivot_lane);
    if (first_zero == 0 && pivot == 0) first_zero = step + 1;
    const bool is_below = place > step;
    if (is_below && pivot != 0) row[step] /= pivot;
    UNROLLED(column, LANES) if (column > step) {
      const T above = from_lane(row[column], pivot_lane);
      if (is_below) row[column] = fma(-row[step], above, row[column]);
    }
  }
  if (!group.is_live || lane >= n) return;
  UNROLLED(column, LANES) if (column < n) p.results[0][(group.number * n + column) * n + place] = row[column];
  p.results[1][group.number * n + place] = lane;
  if (lane == 0) p.results[2][group.number] = is_odd ? -1 : 1, p.results[3][group.number] = first_zero;
}
