// L of each matrix in a stack, from its lower triangle.

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  const Group group(p.batch);
  const u32 n = p.n, lane = group.lane;
  T row[LANES];
  load_row(row, p.matrices + group.number * n * n, n, lane);
  u32 bad_minor = 0;
  UNROLLED(step, LANES) {
    if (step >= n) break;
    const T pivot = from_lane(row[step], step);
    if (bad_minor == 0 && !(pivot > 0)) bad_minor = step + 1;
    // After a bad pivot the rest is that of the identity, and so stays finite.
    const T root = bad_minor == 0 ? sqrt(pivot) : 1;
    row[step] = lane == step ? root : lane < step || bad_minor != 0 ? 0 : row[step] / root;
    UNROLLED(column, LANES) if (column > step) row[column] = fma(-row[step], from_lane(row[step], column), row[column]);
  }
  if (!group.is_live || lane >= n) return;
  UNROLLED(column, LANES) if (column < n) p.results[0][(group.number * n + column) * n + lane] = row[column];
  if (lane == 0) p.results[1][group.number] = bad_minor;
}
