// Philox 4x32-10. Calls for the same block are merged by the compiler, so a thread that takes a whole
// block makes it once.

INLINE uint4 philox(u64 key, u64 draw, u64 block) {
  uint4 words = {(u32)block, (u32)(block >> 32), (u32)draw, (u32)(draw >> 32)};
  UNROLLED(round, 10) {
    const u64 left = 0xD2511F53ull * words.x, right = 0xCD9E8D57ull * words.z;
    const u32 low = (u32)key + round * 0x9E3779B9u, high = (u32)(key >> 32) + round * 0xBB67AE85u;
    words = {(u32)(right >> 32) ^ words.y ^ low, (u32)right, (u32)(left >> 32) ^ words.w ^ high, (u32)left};
  }
  return words;
}

// Word `at` of a block, counted in T.
template <class T> INLINE T word_of(uint4 words, u32 at) {
  if constexpr (sizeof(T) == 4) return at == 0 ? words.x : at == 1 ? words.y : at == 2 ? words.z : words.w;
  else return at == 0 ? words.x | (u64)words.y << 32 : words.z | (u64)words.w << 32;
}
