// Solves with a triangle. A group takes a right-hand side, and each lane has one element of it in each of SLOTS.
// Defined before this: SLOTS, UPPER, UNIT.

// The columns that are loaded together. Otherwise each step would wait for memory.
constexpr int AHEAD = 8;

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  const Group group(p.batch * p.side_count);
  const u32 n = p.n, lane = group.lane;
  const u64 matrix = group.number / p.side_count;
  const T* const a = p.matrices + matrix * n * n;
  T x[SLOTS], diagonal[SLOTS];
  UNROLLED(slot, SLOTS) {
    const u32 row = slot * LANES + lane;
    x[slot] = row < n ? p.sides[group.number * n + row] : 1;
    diagonal[slot] = row < n && !UNIT ? a[row * n + row] : 1;
  }
  UNROLLED(turn, SLOTS) {
    const int own = UPPER ? SLOTS - 1 - turn : turn;
    const u32 first = own * LANES, len = first < n ? min(n - first, LANES) : 0;
    _Pragma("unroll 1") for (u32 done = 0; done < len; done += AHEAD) {
      auto owner = [&](int i) { return UPPER ? len - 1 - done - i : done + i; };
      auto is_open = [&](int i, int slot) {
        const u32 row = slot * LANES + lane, column = first + owner(i);
        return (UPPER ? slot <= own : slot >= own) && done + i < len && (UPPER ? row < column : row > column && row < n);
      };
      T columns[AHEAD][SLOTS];
      UNROLLED(i, AHEAD) UNROLLED(slot, SLOTS)
        columns[i][slot] = is_open(i, slot) ? a[(first + owner(i)) * n + slot * LANES + lane] : 0;
      UNROLLED(i, AHEAD) if (done + i < len) {
        const T solved = from_lane(UNIT ? x[own] : x[own] / diagonal[own], owner(i));
        if (lane == owner(i)) x[own] = solved;
        UNROLLED(slot, SLOTS) if (is_open(i, slot)) x[slot] = fma(-columns[i][slot], solved, x[slot]);
      }
    }
  }
  if (!group.is_live) return;
  UNROLLED(slot, SLOTS) if (slot * LANES + lane < n) p.results[0][group.number * n + slot * LANES + lane] = x[slot];
  if (lane == 0 && group.number == matrix * p.side_count) p.results[1][matrix] = 0;
}
