// How the long kernels divide their work. A unit is a tile of ROWS queries or keys of one head, which meets the other
// kind COLUMNS at a time.
//
// Defined before this: WARPS, which compute; COLUMNS; and KEY_SIZE and VALUE_SIZE, padded to multiples of 32.

constexpr u32 ROWS = WARPS * WARP_ROWS;

// The first of the rows of a unit that this warp's team has.
INLINE u32 first_row_of_team() { return warp() / TEAM_WARPS * TEAM_WARPS * WARP_ROWS; }

// The heads are taken a section at a time, so that what its units share stays in the cache. In a section the longest
// units go first, so that the multiprocessors end together. The one section that is not full is the first.
struct Unit {
  const Arguments& p;
  u32 head;
  u32 tiles, rank;  // of its head's tiles, that with rank 0 has the least work

  METHOD Unit(const Arguments& p, u32 number, u32 length) : p(p), tiles((length + ROWS - 1) / ROWS) {
    const u32 from_end = (u32)p.units - 1 - number, within = p.section_units.remainder(from_end);
    const u32 first_head = p.section_units.quotient(from_end) * (u32)p.section_heads.count;
    const Divisor heads = first_head + p.section_heads.count <= p.heads ? p.section_heads : p.short_section_heads;
    head = first_head + heads.remainder(within);
    rank = heads.quotient(within);
  }

  METHOD Rows<T> queries() const { return rows_of_queries(p, p.queries, head, p.key_size); }
  METHOD Rows<T> mixed() const { return rows_of_queries(p, p.mixed, head, p.value_size); }
  METHOD Rows<T> keys() const { return rows_of_keys(p, p.keys, head, p.key_size); }
  METHOD Rows<T> values() const { return rows_of_keys(p, p.values, head, p.value_size); }
  // Its own copies run far enough ahead.
  METHOD void prefetch_stages() const {}
};

struct UnitOfQueries : Unit {
  u32 first_row, key_tiles;

  METHOD UnitOfQueries(const Arguments& p, u32 number) : Unit(p, number, p.rows), first_row(rank * ROWS), key_tiles(tiles_seen(first_row, ROWS)) {}

  // The tiles of keys that some rows need. Rows that see no key still take one.
  METHOD u32 tiles_seen(u32 first, u32 count) const { return max((reach(p, min(first + count, (u32)p.rows) - 1) + COLUMNS - 1) / COLUMNS, 1u); }

  // Those that this warp's team needs, which is none if its rows are past the end.
  METHOD u32 own_key_tiles() const {
    const u32 first = first_row + first_row_of_team();
    return first < p.rows ? tiles_seen(first, TEAM_WARPS * WARP_ROWS) : 0;
  }
};

// What the backward pass knows of each row. The kernel of the queries writes them for that of the keys, in planes.
enum Term { ADDEND, CENTRE, SHIFT, LOG_INVERSE, TERMS };

// A plane is padded to whole chunks.
INLINE u32 plane_rows(const Arguments& p) { return ((u32)p.rows + 3) / 4 * 4; }
INLINE f32* plane_of(const Arguments& p, u32 head, u32 term) { return p.workspace + ((u64)head * TERMS + term) * plane_rows(p); }

// The logarithm of a weight, in the way that is right for any score.
INLINE f32 exponent_of(f32 score, f32 shift, f32 log_inverse) { return fmaf(score - shift, LOG2_E, log_inverse); }

// Whether that logarithm is also one fused multiply-add of the product.
INLINE bool has_small_addend(f32 shift, f32 scale) { return fabsf(shift) * LOG2_E <= MAX_ADDEND && fabsf(scale) < 1e30f; }
