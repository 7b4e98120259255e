// A channel-last convolution of 16-bit floats, or a gradient of one. Each thread sums one element of the result.
// Defined before this: one of MAKES_INPUT, MAKES_WEIGHT and MAKES_OUTPUT; widen, narrow and THREADS.

struct Axis {
  i64 len, taps, windows, stride, padding, dilation;
};

struct Arguments {
  const u16 *a, *b;
  u16* result;
  i64 count, batch, groups, inputs, outputs;
  Axis axes[3];
};

// Takes the last digit off `rest`, which counts up to `len`.
INLINE i64 take(i64& rest, i64 len) {
  const i64 digit = rest % len;
  rest /= len;
  return digit;
}

// The place in the input that a tap of a window meets, or -1 in the padding. All three are row-major over the axes.
INLINE i64 place_of(const Axis (&axes)[3], i64 window, i64 tap) {
  i64 place = 0, apart = 1;
  for (int at = 2; at >= 0; at--) {
    const Axis& axis = axes[at];
    const i64 along = take(window, axis.windows) * axis.stride + take(tap, axis.taps) * axis.dilation - axis.padding;
    if (along < 0 || along >= axis.len) return -1;
    place += along * apart;
    apart *= axis.len;
  }
  return place;
}

// The window whose tap meets a place, or -1 if there is none.
INLINE i64 window_of(const Axis (&axes)[3], i64 place, i64 tap) {
  i64 window = 0, apart = 1;
  for (int at = 2; at >= 0; at--) {
    const Axis& axis = axes[at];
    const i64 start = take(place, axis.len) + axis.padding - take(tap, axis.taps) * axis.dilation;
    if (start < 0 || start % axis.stride != 0 || start / axis.stride >= axis.windows) return -1;
    window += start / axis.stride * apart;
    apart *= axis.windows;
  }
  return window;
}

// The sum of `count` products, whose factors are each a step apart.
INLINE f64 dot(const u16* a, i64 a_step, const u16* b, i64 b_step, i64 count) {
  f32 sum = 0;
  for (i64 at = 0; at < count; at++) sum += widen(a[at * a_step]) * widen(b[at * b_step]);
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) kernel(const __grid_constant__ Arguments p) {
  const i64 element = (i64)blockIdx.x * THREADS + threadIdx.x;
  if (element >= p.count) return;
  const i64 places = p.axes[0].len * p.axes[1].len * p.axes[2].len;
  const i64 taps = p.axes[0].taps * p.axes[1].taps * p.axes[2].taps;
  const i64 windows = p.axes[0].windows * p.axes[1].windows * p.axes[2].windows;
  i64 rest = element;
  f64 sum = 0;

#if defined(MAKES_OUTPUT)
  const i64 output = take(rest, p.outputs), group = take(rest, p.groups), window = take(rest, windows), example = rest;
  for (i64 tap = 0; tap < taps; tap++) {
    const i64 place = place_of(p.axes, window, tap);
    if (place < 0) continue;
    const u16* const inputs = p.a + ((example * places + place) * p.groups + group) * p.inputs;
    const u16* const weights = p.b + ((group * p.outputs + output) * taps + tap) * p.inputs;
    sum += dot(inputs, 1, weights, 1, p.inputs);
  }
#elif defined(MAKES_INPUT)
  const i64 input = take(rest, p.inputs), group = take(rest, p.groups), place = take(rest, places), example = rest;
  for (i64 tap = 0; tap < taps; tap++) {
    const i64 window = window_of(p.axes, place, tap);
    if (window < 0) continue;
    const u16* const weights = p.a + (group * p.outputs * taps + tap) * p.inputs + input;
    const u16* const outputs = p.b + ((example * windows + window) * p.groups + group) * p.outputs;
    sum += dot(weights, taps * p.inputs, outputs, 1, p.outputs);
  }
#else
  const i64 input = take(rest, p.inputs), tap = take(rest, taps), output = take(rest, p.outputs), group = rest;
  for (i64 window = 0; window < windows; window++) {
    const i64 place = place_of(p.axes, window, tap);
    if (place < 0) continue;
    const u16* const inputs = p.a + (place * p.groups + group) * p.inputs + input;
    const u16* const outputs = p.b + (window * p.groups + group) * p.outputs + output;
    sum += dot(inputs, places * p.groups * p.inputs, outputs, windows * p.groups * p.outputs, p.batch);
  }
#endif

  p.result[element] = narrow(round_to_odd(sum));
}
