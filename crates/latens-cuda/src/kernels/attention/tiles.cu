// Tiles of 16-bit floats in shared memory, and how rows with any strides are copied to them.
//
// Defined before this: LOADERS, the number of threads that share each copy.

// A tile is stored as panels of 64 columns, so a row of a panel is a line of 8 chunks of 16 bytes.
constexpr u32 CHUNK = 8, CHUNK_BYTES = 16, PANEL = 64, LINE_BYTES = 128;
// The swizzle repeats after 8 lines, and `wgmma` takes it from the bits of the address.
constexpr u32 TILE_ALIGNMENT = 8 * LINE_BYTES;

// Chunk c of row r is at place c ^ r of its line. This is `wgmma`'s 128-byte swizzle, and it also spares `ldmatrix`
// every bank conflict.
template <int HEIGHT, int WIDTH> struct Tile {
  static constexpr u32 PANELS = (WIDTH + PANEL - 1) / PANEL, PANEL_BYTES = HEIGHT * LINE_BYTES, BYTES = PANELS * PANEL_BYTES;
  u32 address;

  METHOD u32 chunk_at(u32 row, u32 chunk) const { return address + chunk / 8 * PANEL_BYTES + row * LINE_BYTES + (chunk ^ row) % 8 * CHUNK_BYTES; }
  // Its rows from a multiple of 8.
  METHOD Tile from_row(u32 row) const { return {address + row * LINE_BYTES}; }
  METHOD u32 end() const { return address + BYTES; }
};

// The block's dynamic shared memory, from its first address that a tile may have.
INLINE u32 shared_start() {
  extern __shared__ u8 dynamic[];
  return ((u32)__cvta_generic_to_shared(dynamic) + TILE_ALIGNMENT - 1) & -TILE_ALIGNMENT;
}

template <class E> INLINE E* shared_pointer(u32 address) { return (E*)__cvta_shared_to_generic(address); }

// Starts to copy a chunk, or else to fill it with zeros, in which case `from` is not read.
INLINE void copy_chunk(u32 to, const void* from, bool is_there) {
  asm volatile("{\n.reg .pred is_lacking;\nsetp.eq.u32 is_lacking, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, is_lacking;\n}"
               ::"r"(to), "l"(from), "r"((u32)is_there) : "memory");
}

// Whether each row is a run of whole, aligned chunks. Offsets are known only at launch.
INLINE bool has_whole_chunks(const Rows<T>& x) { return x.step == 1 && ((u64)x.start / sizeof(T) | x.head | x.token | x.size) % CHUNK == 0; }

// The rows of a tile that one pass of the loaders covers. Each thread has one chunk of a line in each pass.
constexpr u32 PASS_ROWS = LOADERS / 8;

// Copies the elements one at a time, for rows with any strides.
template <int HEIGHT, int WIDTH> INLINE void gather_tile(Tile<HEIGHT, WIDTH> tile, const Rows<T>& x, u32 first_row) {
  _Pragma("unroll 1") for (u32 column = threadIdx.x % 8 * CHUNK; column < WIDTH; column += PANEL) {
    _Pragma("unroll 1") for (u32 row = threadIdx.x % LOADERS / 8; row < HEIGHT; row += PASS_ROWS) {
      const u32 end = first_row + row < x.count ? x.size : 0;
      const T* from = &x.at(first_row + row, column);
      Pack<T, CHUNK> chunk;
      UNROLLED(i, CHUNK) {
        chunk.at[i] = column + i < end ? *from : 0;
        from += x.step;
      }
      *shared_pointer<Pack<T, CHUNK>>(tile.chunk_at(row, column / CHUNK)) = chunk;
    }
  }
}

// IS_PLAIN promises that the tile lacks nothing and that its rows are evenly spaced, which saves most of the work.
template <bool IS_PLAIN, int HEIGHT, int WIDTH> INLINE void copy_tile(Tile<HEIGHT, WIDTH> tile, const Rows<T>& x, u32 first_row) {
  const u32 row = threadIdx.x % LOADERS / 8, column = threadIdx.x % 8 * CHUNK, to = tile.chunk_at(row, column / CHUNK);
  if (HEIGHT < PASS_ROWS && row >= HEIGHT) return;
  const i32 rows_left = x.count - first_row - row;
  // A pass moves on by some tokens and some members of the group, and the members may carry into the tokens.
  const u32 members_apart = x.member_of(PASS_ROWS);
  const i64 apart = &x.at(PASS_ROWS, 0) - x.start, carry = x.token - x.group * x.head;
  u32 member = x.member_of(first_row + row);
  const T* from = &x.at(first_row + row, 0) + column;
  UNROLLED(pass, (HEIGHT + PASS_ROWS - 1) / PASS_ROWS) {
    UNROLLED(panel, tile.PANELS) if (panel * PANEL + column < WIDTH) {
      const bool is_there = (i32)(pass * PASS_ROWS) < rows_left && (panel < tile.PANELS - 1 || panel * PANEL + column < x.size);
      copy_chunk(to + panel * tile.PANEL_BYTES + pass * PASS_ROWS * LINE_BYTES, from + panel * PANEL, IS_PLAIN || is_there);
    }
    from += apart;
    member += members_apart;
    if (!IS_PLAIN && member >= x.group) {
      member -= x.group;
      from += carry;
    }
  }
}

// Starts to copy the rows of `x` from `first_row`, with zeros for the rows and the columns that it lacks.
template <int HEIGHT, int WIDTH> INLINE void load_tile(Tile<HEIGHT, WIDTH> tile, const Rows<T>& x, u32 first_row) {
  if (!has_whole_chunks(x)) gather_tile(tile, x, first_row);
  else if (x.group == 1 && x.size == WIDTH && first_row + HEIGHT <= x.count) copy_tile<true>(tile, x, first_row);
  else copy_tile<false>(tile, x, first_row);
}
