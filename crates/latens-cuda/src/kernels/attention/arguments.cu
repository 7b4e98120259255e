// The arguments of every kernel of attention, and the rows that they lead to.
//
// Defined before this: T, the stored type, with WIDEN and NARROW; W, the type of the arithmetic; MASK, which is one of
// the four kinds below; and Mask, with WIDEN_MASK.

#define NO_MASK 0
#define FLAGS 1
#define KEY_FLAGS 2  // flags that are the same for all the queries that meet a head of keys, as those of padding are
#define BIASES 3
#define MINUS_INFINITY ((W)from_bits<f32>(0xff800000))
#define METHOD __device__ __forceinline__

// A tensor of [batch, heads, tokens, size].
template <class E> struct Access {
  E* start;
  i64 batch, head, token, step;
};

// A count that numbers under 2^31 are divided by.
struct Divisor {
  u64 count, magic;

  METHOD u32 quotient(u32 n) const { return divide(n, (u32)count, magic); }
  METHOD u32 remainder(u32 n) const { return n - quotient(n) * (u32)count; }
};

struct Arguments {
  Access<T> queries, keys, values;
  Access<Mask> mask;
  Access<T> mixed;  // the result, or its cotangent
  Access<W> statistics, centres;
  Access<T> query_grads, key_grads, value_grads;
  const W* scale;
  W* workspace;
  u32* tickets;
  f64 usual_scale;
  Divisor key_heads, group;
  u64 heads, rows, key_count, key_size, value_size;
  i64 lead;  // token t sees the keys up to t + lead
  u64 splits, split_keys;
  u64 first_unit, units;  // a unit is a tile of one head's rows or keys
  Divisor section_units, section_heads, short_section_heads;
};

// The rows of one head of keys, or those of all the queries that meet it. Of these, row r is token r / group.
template <class E> struct Rows {
  E* start;
  i64 head, token, step;
  u32 count, size, group;
  u64 group_magic;

  METHOD u32 token_of(u32 row) const { return divide(row, group, group_magic); }
  METHOD u32 member_of(u32 row) const { return row - token_of(row) * group; }
  METHOD E& at(u32 row, u32 column) const { return start[token_of(row) * token + member_of(row) * head + column * step]; }
};

// `head` counts the heads of keys through the whole batch.
template <class E> INLINE Rows<E> rows_of_queries(const Arguments& p, const Access<E>& x, u32 head, u32 size) {
  const i64 item = p.key_heads.quotient(head), first_head = p.key_heads.remainder(head) * p.group.count;
  return {x.start + item * x.batch + first_head * x.head, x.head, x.token, x.step, (u32)p.rows, size, (u32)p.group.count, p.group.magic};
}

INLINE Rows<T> rows_of_keys(const Arguments& p, const Access<T>& x, u32 head, u32 size) {
  const i64 item = p.key_heads.quotient(head), own_head = p.key_heads.remainder(head);
  return {x.start + item * x.batch + own_head * x.head, 0, x.token, x.step, (u32)p.key_count, size, 1, 0};
}

INLINE W scale_of(const Arguments& p) { return p.scale ? *p.scale : (W)p.usual_scale; }

// How many keys, from the first, are not in the future of a row.
INLINE u32 reach(const Arguments& p, u32 row) {
  const i64 count = p.group.quotient(row) + p.lead + 1;
  return count < 0 ? 0 : count < (i64)p.key_count ? count : p.key_count;
}

// The first row that does not have a key in its future.
INLINE u32 first_row_to_reach(const Arguments& p, u32 key) { return key > p.lead ? (key - p.lead) * p.group.count : 0; }

// What is subtracted from a row's scores: their peak, or 0 if all are hidden.
INLINE W shift_of(W peak) { return peak == MINUS_INFINITY ? 0 : peak; }
INLINE W inverse_of(W sum) { return sum == 0 ? 0 : 1 / sum; }

// A row that sees nothing gives zeros, though a hidden value may be infinite.
INLINE W normalised(W mixed, W inverse) { return inverse == 0 ? (W)0 : mixed * inverse; }
