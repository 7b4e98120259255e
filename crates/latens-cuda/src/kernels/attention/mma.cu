// The two products of attention by `mma.sync`, from sm_80. Each warp works alone, and a product is done on return.

// The warps that make a product together.
constexpr u32 TEAM_WARPS = 1;

// Loads four matrices of 8 by 8. Each lane gives the address of one of their rows.
INLINE void load_matrices(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

INLINE void load_transposed_matrices(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// Adds the product of two matrices of 16 by 16 to 8 elements of a fragment.
INLINE void add_product(f32* sums, const u32* a, const u32 (&b)[4]) {
  UNROLLED(side, 2) {
    f32* const d = sums + 4 * side;
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * side]), "r"(b[2 * side + 1]));
  }
}

// products = a bᵀ, for the first rows of each.
template <int COUNT, int A, int B, int DEPTH> INLINE void start_products(Fragment<COUNT>& products, Tile<A, DEPTH> a, Tile<B, DEPTH> b) {
  products = {};
  UNROLLED(k, DEPTH / 16) {
    u32 left[4], right[4];
    load_matrices(left, a.chunk_at(lane() % 16, 2 * k + lane() / 16));
    UNROLLED(n, COUNT / 16) {
      load_matrices(right, b.from_row(16 * n).chunk_at(lane() / 16 * 8 + lane() % 8, 2 * k + lane() / 8 % 2));
      add_product(products.at + 8 * n, left, right);
    }
  }
}

// sums += weights b, for the first rows of b.
template <int WIDTH, int COUNT, int B> INLINE void start_weighted(Fragment<WIDTH>& sums, const Narrowed<COUNT>& weights, Tile<B, WIDTH> b) {
  UNROLLED(k, COUNT / 16) UNROLLED(n, WIDTH / 16) {
    u32 right[4];
    load_transposed_matrices(right, b.from_row(16 * k).chunk_at(lane() % 16, 2 * n + lane() / 16));
    add_product(sums.at + 8 * n, weights.pairs + 4 * k, right);
  }
}

// There is nothing to wait for, or to keep in place.
template <int LATER, int WIDTH> INLINE void await_product(Fragment<WIDTH>&) {}
template <int WIDTH> INLINE void pin(Fragment<WIDTH>&) {}
