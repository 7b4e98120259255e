// The two products of attention by `wgmma`, on sm_90a. A warpgroup of four warps works on 64 rows. Its products run in
// the background, in order, and their registers may not be touched until `await_product`.

// The warps that make a product together.
constexpr u32 TEAM_WARPS = 4;

// Describes the matrix that starts `offset` bytes into a tile. The fields are in units of 16 bytes.
template <int HEIGHT, int WIDTH> INLINE u64 descriptor(Tile<HEIGHT, WIDTH> tile, u32 offset) {
  constexpr u32 LEADING = tile.PANEL_BYTES / 16, STRIDE = 8 * LINE_BYTES / 16, SWIZZLE_128_BYTES = 1;
  return (u64)(SWIZZLE_128_BYTES << 30 | STRIDE) << 32 | (tile.address / 16 + (LEADING << 16 | offset / 16));
}

// An instruction names each register of its result.
#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                           ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RESULTS_8(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])
#define RESULTS_32(d) RESULTS_8(d), RESULTS_8(d + 4), RESULTS_8(d + 8), RESULTS_8(d + 12)
#define RESULTS_64(d) RESULTS_32(d), RESULTS_32(d + 16)
#define RESULTS_128(d) RESULTS_64(d), RESULTS_64(d + 32)
#define WGMMA(N, d, operands, ...)                                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N "}, " operands ";" \
               : RESULTS_##N(d) : __VA_ARGS__)

// d = a bᵀ over 16 columns of each, plus d if ADDS.
template <int N, int ADDS> INLINE void multiply_tiles(f32* d, u64 a, u64 b) {
  static_assert(N == 32 || N == 64 || N == 128, "there is an instruction for it");
  if constexpr (N == 32) WGMMA(32, d, "%16, %17, %18, 1, 1, 0, 0", "l"(a), "l"(b), "n"(ADDS));
  if constexpr (N == 64) WGMMA(64, d, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(ADDS));
  if constexpr (N == 128) WGMMA(128, d, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(ADDS));
}

// d += a b, over 16 rows of b from its column FIRST. Each instruction takes as many columns as it can.
template <int FIRST, int B, int WIDTH> INLINE void multiply_registers(f32* d, const u32* a, Tile<B, WIDTH> tile, u32 row) {
  constexpr int LEFT = WIDTH - FIRST, N = LEFT >= 128 ? 128 : LEFT >= 64 ? 64 : 32;
  const u64 b = descriptor(tile, FIRST / PANEL * tile.PANEL_BYTES + row * LINE_BYTES);
  if constexpr (N == 32) WGMMA(32, d, "{%16, %17, %18, %19}, %20, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  if constexpr (N == 64) WGMMA(64, d, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  if constexpr (N == 128) WGMMA(128, d, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
  if constexpr (N < LEFT) multiply_registers<FIRST + N>(d + N / 2, a, tile, row);
}

// Keeps the compiler from moving work on these registers past this point, either way.
template <int WIDTH> INLINE void pin(Fragment<WIDTH>& x) { UNROLLED(i, x.COUNT) asm volatile("" : "+f"(x.at[i])::"memory"); }
template <int WIDTH> INLINE void pin(Narrowed<WIDTH>& x) { UNROLLED(i, WIDTH / 4) asm volatile("" : "+r"(x.pairs[i])::"memory"); }

INLINE void open_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// products = a bᵀ, for the first rows of each.
template <int COUNT, int A, int B, int DEPTH> INLINE void start_products(Fragment<COUNT>& products, Tile<A, DEPTH> a, Tile<B, DEPTH> b) {
  open_product();
  multiply_tiles<COUNT, 0>(products.at, descriptor(a, 0), descriptor(b, 0));
  UNROLLED(k, DEPTH / 16) if (k > 0) {
    const u32 panel = 16 * k / PANEL, within = 16 * k % PANEL * sizeof(T);
    multiply_tiles<COUNT, 1>(products.at, descriptor(a, panel * a.PANEL_BYTES + within), descriptor(b, panel * b.PANEL_BYTES + within));
  }
  close_product();
}

// sums += weights b, for the first rows of b.
template <int WIDTH, int COUNT, int B> INLINE void start_weighted(Fragment<WIDTH>& sums, Narrowed<COUNT>& weights, Tile<B, WIDTH> b) {
  pin(sums);
  pin(weights);
  open_product();
  UNROLLED(k, COUNT / 16) multiply_registers<0>(sums.at, weights.pairs + 4 * k, b, 16 * k);
  close_product();
}

// Waits for the product into `result`, after which LATER others have been started.
template <int LATER, int WIDTH> INLINE void await_product(Fragment<WIDTH>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  pin(result);
}
