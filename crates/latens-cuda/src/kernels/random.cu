// Philox 4x32-10.

// The low and high halves of a product. From C++ the compiler makes a 64-bit one, with an extra add.
INLINE uint2 multiply(u32 a, u32 b) {
  uint2 halves;
  asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }" : "=r"(halves.x), "=r"(halves.y) : "r"(b), "r"(a));
  return halves;
}

INLINE uint4 philox(u64 key, u64 draw, u64 block) {
  uint4 words = {(u32)block, (u32)(block >> 32), (u32)draw, (u32)(draw >> 32)};
  UNROLLED(round, 10) {
    const uint2 left = multiply(0xD2511F53u, words.x), right = multiply(0xCD9E8D57u, words.z);
    const u32 low = (u32)key + round * 0x9E3779B9u, high = (u32)(key >> 32) + round * 0xBB67AE85u;
    words = {right.y ^ words.y ^ low, right.x, left.y ^ words.w ^ high, left.x};
  }
  return words;
}

// Word `at` of a block, counted in T.
template <class T> INLINE T word_of(uint4 words, u32 at) {
  if constexpr (sizeof(T) == 4) return at == 0 ? words.x : at == 1 ? words.y : at == 2 ? words.z : words.w;
  else return at == 0 ? words.x | (u64)words.y << 32 : words.z | (u64)words.w << 32;
}
