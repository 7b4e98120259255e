// Sums by index, with integer atomics, so that the order of the terms changes no bit.
//
// Floats are added in fixed point. A first pass finds each sum's key, which is the largest exponent among its terms.
// Each term is then cut into DIGITS integers of `bits` bits, of which the first starts at that exponent.
//
// With IS_MAX, the terms are unsigned, and the largest stands for their sum.
//
// Defined before this: T, Index, Count; IS_FLOAT; IS_MAX; DIGITS; ROOM, the sums that fit in shared memory; BLOCK,
// the threads of a block; SHARES_INDEX; and STAGE, the function that is the kernel.

template <int BYTES> struct Unsigned { typedef u64 Type; };
template <> struct Unsigned<4> { typedef u32 Type; };
typedef Unsigned<IS_FLOAT ? 8 : sizeof(T)>::Type Digit;

struct Arguments {
  const Index* indices;
  const T* values;
  T* result;
  Digit* totals;  // for integers, the result itself
  u32* keys;
  u64 terms, sums, terms_each, sums_each, count, inner, bins, value_stride, bits;
};

constexpr Count NO_SUM = ~(Count)0;
// The terms that a thread has in flight.
constexpr int BATCH = 4;

#define EACH_OF(at, count) for (Count at = threadIdx.x; at < (count); at += BLOCK)

// The terms or the sums that this block takes.
struct Range { Count first, len; };

INLINE Range own_range(u64 each, u64 all) {
  const u64 first = min(blockIdx.x * each, all);
  return {(Count)first, (Count)min(each, all - first)};
}

// The sum that a term goes to, or NO_SUM if its index is out of range.
INLINE Count sum_of(const Arguments& p, Count term) {
  const Count line = p.inner == 1 ? term : term / (Count)p.inner;
  const Count slab = line < p.count ? 0 : line / (Count)p.count;
  const i64 index = p.indices[SHARES_INDEX ? line - slab * (Count)p.count : term];
  const u64 bin = index < 0 ? index + p.bins : index;
  return bin < p.bins ? (slab * (Count)p.bins + (Count)bin) * (Count)p.inner + (term - line * (Count)p.inner) : NO_SUM;
}

// Neighbouring lanes whose terms go to one sum. They are joined first, or sorted indices would queue for one address.
struct Run {
  bool leads;
  u32 lanes_after;

  __device__ __forceinline__ Run(Count sum) {
    const u32 lane = threadIdx.x % 32;
    const Count before = __shfl_up_sync(~0u, sum, 1);
    const bool is_first = lane == 0 || before != sum;
    const u32 later_firsts = __ballot_sync(~0u, is_first) >> lane >> 1;
    leads = is_first && sum != NO_SUM;
    lanes_after = later_firsts ? __ffs(later_firsts) - 1 : 31 - lane;
  }

  // The values of this lane and of those after it in the run, joined.
  template <class V, class Join> __device__ __forceinline__ V fold(V value, Join join) const {
    for (u32 apart = 1; __any_sync(~0u, apart <= lanes_after); apart *= 2) {
      const V other = __shfl_down_sync(~0u, value, apart);
      if (apart <= lanes_after) value = join(value, other);
    }
    return value;
  }
};

// Calls `visit` with each of the block's terms, and its sum counted from `first_sum`. All threads call it together.
template <class Visit> INLINE void for_each_term(const Arguments& p, Count first_sum, Visit visit) {
  const Range own = own_range(p.terms_each, p.terms);
  for (Count start = 0; start < own.len; start += BATCH * BLOCK) {
    Count sums[BATCH];
    T values[BATCH];
    UNROLLED(i, BATCH) {
      // A thread past the end loads the last term, so that no load waits for a branch.
      const Count at = start + i * BLOCK + threadIdx.x, term = own.first + min(at, own.len - 1);
      values[i] = p.values[term * p.value_stride];
      const Count sum = sum_of(p, term);
      sums[i] = at < own.len && sum != NO_SUM ? sum - first_sum : NO_SUM;
    }
    UNROLLED(i, BATCH) visit(sums[i], values[i]);
  }
}

#if IS_MAX

INLINE Digit join_digits(Digit a, Digit b) { return max(a, b); }

// Most terms are not the largest so far, and a look is cheaper than an atomic.
template <bool ON_CHIP> INLINE void add_to(Digit* total, Digit digit) {
  if (*(volatile Digit*)total < digit) atomicMax(total, digit);
}

#else

INLINE Digit join_digits(Digit a, Digit b) { return a + b; }

template <bool ON_CHIP> INLINE void add_to(u32* total, u32 digit) { atomicAdd(total, digit); }

// Shared memory adds only 32 bits at a time. Whoever makes the low half wrap takes the carry to the high one.
template <bool ON_CHIP> INLINE void add_to(u64* total, u64 digit) {
  if constexpr (ON_CHIP) {
    const u32 low = digit, before = atomicAdd((u32*)total, low);
    const u32 high = (u32)(digit >> 32) + (before + low < low);
    if (high != 0) atomicAdd((u32*)total + 1, high);
  } else {
    atomicAdd(total, digit);
  }
}

#endif

#if IS_FLOAT

constexpr int FRACTION_BITS = sizeof(T) == 4 ? 23 : 52;
// The key of a sum with an infinity or a NaN. It counts the positive ones in the low half of its first digit and the
// negative ones in the high half, and a NaN as both.
constexpr u32 NOT_FINITE = sizeof(T) == 4 ? 255 : 2047;
constexpr int BIAS = NOT_FINITE / 2;

INLINE u64 bits_of(f32 x) { return __float_as_uint(x); }
INLINE u64 bits_of(f64 x) { return __double_as_longlong(x); }

struct Parts {
  bool is_negative;
  // Biased. Zero and the subnormal numbers have 1, like the least normal ones.
  u32 exponent;
  u64 fraction, significand;

  __device__ __forceinline__ Parts(T x) {
    const u64 bits = bits_of(x);
    const u32 field = (bits >> FRACTION_BITS) & NOT_FINITE;
    is_negative = bits >> (8 * sizeof(T) - 1);
    exponent = max(field, 1u);
    fraction = bits & ((1ull << FRACTION_BITS) - 1);
    significand = fraction | (u64)(field != 0) << FRACTION_BITS;
  }
};

// Only -0 has the key 0, which is that of an empty sum.
INLINE u32 key_of(T value) {
  const Parts x(value);
  return x.is_negative && x.significand == 0 ? 0 : x.exponent;
}

INLINE Digit digit_of(T value, u32 key, int place, int bits) {
  const Parts x(value);
  if (key == NOT_FINITE) {
    if (place > 0 || x.exponent != NOT_FINITE) return 0;
    return (u64)(x.fraction != 0 || !x.is_negative) | (u64)(x.fraction != 0 || x.is_negative) << 32;
  }
  const int shift = bits * (place + 1) - (FRACTION_BITS + 1) - ((int)key - (int)x.exponent);
  const u64 moved = shift >= 64 || shift <= -64 ? 0 : shift >= 0 ? x.significand << shift : x.significand >> -shift;
  const u64 size = moved & ((1ull << bits) - 1);
  return x.is_negative ? 0 - size : size;
}

INLINE T value_of(const Digit* digits, u32 key, int bits) {
  if (key == 0) return -0.0;
  if (key == NOT_FINITE) {
    const bool has_positive = (u32)digits[0] != 0, has_negative = digits[0] >> 32 != 0;
    return from_bits<f64>(!has_negative ? 0x7ffull << 52 : !has_positive ? 0xfffull << 52 : 0xfffull << 51);
  }
  const f64 place_down = from_bits<f64>((u64)(1023 - bits) << 52);
  f64 sum = 0;
  UNROLLED(i, DIGITS) sum = sum * place_down + (f64)(i64)digits[DIGITS - 1 - i];
  return ldexp(sum, (int)key - BIAS + 1 - bits);
}

#else

INLINE u32 key_of(T value) { return 0; }
INLINE Digit digit_of(T value, u32 key, int place, int bits) { return value; }
INLINE T value_of(const Digit* digits, u32 key, int bits) { return digits[0]; }

#endif

// Most keys are soon as high as they get, and a look is cheaper than an atomic.
INLINE void raise_key(u32* key, u32 least) {
  if (*(volatile u32*)key < least) atomicMax(key, least);
}

INLINE void clear(Digit* totals, u32* keys, Count sums) {
  EACH_OF(at, sums * DIGITS) totals[at] = 0;
  if (IS_FLOAT) EACH_OF(at, sums) keys[at] = 0;
}

INLINE void measure(const Arguments& p, Count first_sum, u32* keys) {
  for_each_term(p, first_sum, [&](Count sum, T value) {
    const Run run(sum);
    const u32 key = run.fold(key_of(value), [](u32 a, u32 b) { return max(a, b); });
    if (run.leads) raise_key(keys + sum, key);
  });
}

template <bool ON_CHIP> INLINE void add(const Arguments& p, Count first_sum, Digit* totals, const u32* keys) {
  for_each_term(p, first_sum, [&](Count sum, T value) {
    const Run run(sum);
    const u32 key = IS_FLOAT && sum != NO_SUM ? keys[sum] : 0;
    UNROLLED(place, DIGITS) {
      const Digit digit = run.fold(digit_of(value, key, place, p.bits), [](Digit a, Digit b) { return join_digits(a, b); });
      if (run.leads && digit != 0) add_to<ON_CHIP>(totals + (u64)sum * DIGITS + place, digit);
    }
  });
}

INLINE void finish(const Arguments& p, Range own, const Digit* totals, const u32* keys) {
  EACH_OF(at, own.len) p.result[own.first + at] = value_of(totals + at * DIGITS, IS_FLOAT ? keys[at] : 0, p.bits);
}

extern __shared__ __align__(8) u8 on_chip[];

// The whole task, for a block that has all the terms of its sums.
INLINE void all_on_chip(const Arguments& p) {
  Digit* const totals = (Digit*)on_chip;
  u32* const keys = (u32*)(totals + ROOM * DIGITS);
  const Range own = own_range(p.sums_each, p.sums);
  clear(totals, keys, own.len);
  __syncthreads();
  if (IS_FLOAT) measure(p, own.first, keys);
  __syncthreads();
  add<true>(p, own.first, totals, keys);
  __syncthreads();
  finish(p, own, totals, keys);
}

INLINE void clear_in_memory(const Arguments& p) {
  const Range own = own_range(p.sums_each, p.sums);
  clear(p.totals + (u64)own.first * DIGITS, p.keys + own.first, own.len);
}

INLINE void measure_in_memory(const Arguments& p) { measure(p, 0, p.keys); }
INLINE void add_in_memory(const Arguments& p) { add<false>(p, 0, p.totals, p.keys); }

// The next two are for few sums. A block keeps all of them for its own terms, and passes them on at the end.
INLINE void measure_on_chip(const Arguments& p) {
  u32* const keys = (u32*)on_chip;
  EACH_OF(at, p.sums) keys[at] = 0;
  __syncthreads();
  measure(p, 0, keys);
  __syncthreads();
  EACH_OF(at, p.sums) raise_key(p.keys + at, keys[at]);
}

INLINE void add_on_chip(const Arguments& p) {
  Digit* const totals = (Digit*)on_chip;
  u32* const keys = (u32*)(totals + ROOM * DIGITS);
  EACH_OF(at, p.sums * DIGITS) totals[at] = 0;
  if (IS_FLOAT) EACH_OF(at, p.sums) keys[at] = p.keys[at];
  __syncthreads();
  add<true>(p, 0, totals, keys);
  __syncthreads();
  EACH_OF(at, p.sums * DIGITS) if (totals[at] != 0) add_to<false>(p.totals + at, totals[at]);
}

INLINE void finish_in_memory(const Arguments& p) {
  const Range own = own_range(p.sums_each, p.sums);
  finish(p, own, p.totals + (u64)own.first * DIGITS, p.keys + own.first);
}

extern "C" __global__ void __launch_bounds__(BLOCK) kernel(const Arguments p) {
  await_earlier_kernel(), start_next();
  STAGE(p);
}
