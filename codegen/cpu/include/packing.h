// Quantizes a matrix to int8, straight into the layout that our products read.
//
// An operand's rows run along the sum. It is stored as panels of 32 rows. A panel is a run of steps,
// and a step is two tiles of 16 rows by 64 bytes. The right operand's tiles are transposed, in units
// of four bytes, as the instructions want. Rows and codes beyond the matrix are zeros.
#pragma once

#include "conversions.h"
#include "rows.h"
#include "scratch.h"
#include "tiles.h"

namespace fxcast {

constexpr int64_t kPanel = 32, kStep = 64, kTileBytes = 1024, kStepBytes = 2 * kTileBytes;

FXCAST_INLINE int64_t count_of(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

FXCAST_INLINE int lanes_of(int64_t left) { return greater<int64_t>(lesser<int64_t>(left, kLanes), 0); }

// For what is read again and again, and so needs no prefetch.
FXCAST_INLINE Floats load_cached(const float* source, int lanes) {
  return lanes == kLanes ? read<Floats>(source) : load<fp32>(source, lanes);
}

struct Packing {
  int64_t max_threads, rows, depth, is_right, finds_scales;
  const void* source;
  const float* factors;  // One for each column, or null.
  float* scales;
  int8_t* codes;  // Null, to find only the scales.
  // Only for contiguous rows. With a prologue, `source` is written, and may be null.
  const RowKernel* prologue;
  float* magnitudes;

  int8_t* step(int64_t panel, int64_t k) const {
    return codes + (panel * count_of(depth, kStep) + k / kStep) * kStepBytes;
  }
};

// The bits of magnitudes sort as they do, with NaN on top.
FXCAST_INLINE I32 higher_amax(I32 amax, F32 x) { return greater(amax, I32(x) & 0x7fffffff); }

FXCAST_INLINE float scale_of(int32_t amax) {
  return read<float>(&amax) * float(1.0 / 127) + 0x1p-126f;
}

FXCAST_INLINE U32 low_byte_of_nearest(F32 x) { return U32(x + 0x1.8p23f) & 0xff; }

inline void transpose_tiles(int8_t* step) {
  uint32_t words[2][16][16];
  __builtin_memcpy(words, step, sizeof words);
  for (int tile = 0; tile < 2; ++tile) {
    auto* const target = reinterpret_cast<uint32_t*>(step + tile * kTileBytes);
    for (int r = 0; r < 16; r += 4) {
      for (int c = 0; c < 16; c += 4) transpose(&words[tile][r][c], 16, target + c * 16 + r, 16);
    }
  }
}

// One of the two stages of `hadamard` in reference.py.
FXCAST_INLINE void hadamard(F32& a, F32& b, F32& c, F32& d) {
  const F32 half = ((a + b) + (c + d)) * 0.5f;
  a = half - a, b = half - b, c = half - c, d = half - d;
}

constexpr int kStepRegisters = kStep * sizeof(float) / kRegister, kQuarter = kStep / 4;

// Both stages, for a step of one row. The second mixes values that share a register.
FXCAST_INLINE void hadamard(F32 (&x)[kStepRegisters]) {
  constexpr int kApart = kStepRegisters / 4;
#pragma GCC unroll 4
  for (int at = 0; at < kApart; ++at) hadamard(x[at], x[at + kApart], x[at + 2 * kApart], x[at + 3 * kApart]);
#pragma GCC unroll 4
  for (int at = 0; at < kStepRegisters; at += kApart) {
#if defined(FXCAST_AVX512)
    const F32 pairs = x[at] + swapped<4>(x[at]);
    x[at] = (pairs + swapped<8>(pairs)) * 0.5f - x[at];
#elif defined(FXCAST_AVX2)
    const F32 half = ((x[at] + swapped<4>(x[at])) + (x[at + 1] + swapped<4>(x[at + 1]))) * 0.5f;
    x[at] = half - x[at], x[at + 1] = half - x[at + 1];
#else
    hadamard(x[at], x[at + 1], x[at + 2], x[at + 3]);
#endif
  }
}

// Calls body(step, values) for a row, of which the first `count` values exist.
template <class Stored, bool kHadamard, class Body>
FXCAST_INLINE void for_each_step(const typename Stored::Element* row, const float* factors, int64_t count,
                                 int64_t steps, Body body) {
  const auto run = [&](int64_t step, int64_t left) FXCAST_LAMBDA {
    F32 x[kStepRegisters];
#pragma GCC unroll 8
    for (int at = 0; at < kStep / kLanes; ++at) {
      const int64_t k = step * kStep + at * kLanes;
      Floats two = load<Stored>(row + k, lanes_of(left - at * kLanes));
      if (factors) two = two * load_cached(factors + k, lanes_of(left - at * kLanes));
      x[2 * at] = two.low, x[2 * at + 1] = two.high;
    }
    if (kHadamard) hadamard(x);
    body(step, x);
  };
  int64_t step = 0;
  for (; step < count / kStep; ++step) run(step, kStep);
  for (; step < steps; ++step) run(step, count - step * kStep);
}

typedef F32 Step[kStepRegisters];

// Writes the values that are to be quantized, and gives their scale.
template <class Stored, bool kHadamard>
FXCAST_INLINE float prepare_row(const typename Stored::Element* row, const float* factors, int64_t count,
                                Step* steps) {
  I32 amax[2] = {};
  for_each_step<Stored, kHadamard>(row, factors, count, count_of(count, kStep), [&](int64_t step, auto& x) FXCAST_LAMBDA {
#pragma GCC unroll 16
    for (int at = 0; at < kStepRegisters; ++at) amax[at % 2] = higher_amax(amax[at % 2], steps[step][at] = x[at]);
  });
  return scale_of(largest_lane(greater(amax[0], amax[1])));
}

FXCAST_INLINE void write_codes(int8_t* target, const Step& x, float factor) {
#pragma GCC unroll 8
  for (int at = 0; at < kStep / kLanes; ++at) {
    const U32 low = low_byte_of_nearest(x[2 * at] * factor), high = low_byte_of_nearest(x[2 * at + 1] * factor);
    write(target + at * kLanes, narrow(narrow(low, high)));
  }
}

constexpr float kShrink = 0x1p-16f, kLeastMagnitude = 0x1p-100f;

FXCAST_INLINE Floats shrunk_magnitude(Floats x) {
  return Floats{F32(I32(x.low) & 0x7fffffff), F32(I32(x.high) & 0x7fffffff)} * kShrink;
}

FXCAST_INLINE float sum_of_lanes(Floats x) {
  typedef float Four __attribute__((vector_size(16)));
  const F32 both = x.low + x.high;
  Four four{};
#pragma GCC unroll 4
  for (int j = 0; j < kRegister / 4; j += 4) four += Four{both[j], both[j + 1], both[j + 2], both[j + 3]};
  return (four[0] + four[1]) + (four[2] + four[3]);
}

// As `magnitudes` in balance.py.
template <class Stored>
FXCAST_INLINE float magnitude_of(const typename Stored::Element* row, int64_t count) {
  Floats sums{};
  for_each_vector(0, count, [&](int64_t k, int lanes) FXCAST_LAMBDA {
    sums = sums + shrunk_magnitude(load<Stored>(row + k, lanes, 0));
  });
  return sum_of_lanes(sums) + kLeastMagnitude;
}

// Each row is contiguous. `held` has room for two.
template <class Stored, bool kHadamard>
void pack_by_row(const Packing p, int64_t panel, Step* held) {
  const int64_t steps = count_of(p.depth, kStep), rows = lesser(kPanel, p.rows - panel * kPanel);
  if (p.codes && rows < kPanel) __builtin_memset(p.step(panel, 0), 0, steps * kStepBytes);
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t row = panel * kPanel + r;
    using Element = typename Stored::Element;
    auto* const source = p.source ? (Element*)p.source + row * p.depth : reinterpret_cast<Element*>(held + steps);
    if (p.prologue) p.prologue->run(row, 0, p.depth, source);
    const float scale = prepare_row<Stored, kHadamard>(source, p.factors, p.depth, held);
    if (p.magnitudes) p.magnitudes[row] = magnitude_of<Stored>(source, p.depth);
    if (p.finds_scales) p.scales[row] = scale;
    if (!p.codes) continue;
    const float factor = 1 / p.scales[row];
    int8_t* target = p.step(panel, 0) + r * kStep;
    for (int64_t step = 0; step < steps; ++step, target += kStepBytes) {
      prefetch_ahead<HalfU8>(target, 2 * kStep);
      write_codes(target, held[step], factor);
    }
  }
  if (!p.codes || !p.is_right) return;
  for (int64_t k = 0; k < p.depth; k += kStep) transpose_tiles(p.step(panel, k));
}

// Each column is contiguous, so a vector holds one element of many rows. This prepares the column `k`,
// and every fourth one after it in its step, which are those that a rotation mixes.
template <class Stored, bool kHadamard>
FXCAST_INLINE void prepare_columns(const Packing& p, int64_t row, int lanes, int64_t k, Floats* held,
                                   I32 (&amax)[2]) {
  const auto* source = static_cast<const typename Stored::Element*>(p.source) + row;
  constexpr int64_t kNextPanel = kPanel * sizeof *source;
  Floats x[4];
  const auto rotate = [&]() FXCAST_LAMBDA {
    if (!kHadamard) return;
    hadamard(x[0].low, x[1].low, x[2].low, x[3].low);
    hadamard(x[0].high, x[1].high, x[2].high, x[3].high);
  };
  for (int first = 0; first < 4; ++first) {
#pragma GCC unroll 4
    for (int at = 0; at < 4; ++at) {
      const int64_t column = k + 4 * first + kQuarter * at;
      x[at] = column < p.depth
                  ? load<Stored>(source + column * p.rows, lanes, kNextPanel) * (p.factors ? p.factors[column] : 1)
                  : Floats{};
    }
    rotate();
#pragma GCC unroll 4
    for (int at = 0; at < 4; ++at) write(held + first + 4 * at, x[at]);
  }
  for (int first = 0; first < 16; first += 4) {
#pragma GCC unroll 4
    for (int at = 0; at < 4; ++at) x[at] = read<Floats>(held + first + at);
    rotate();
#pragma GCC unroll 4
    for (int at = 0; at < 4; ++at) {
      write(held + first + at, x[at]);
      amax[0] = higher_amax(amax[0], x[at].low), amax[1] = higher_amax(amax[1], x[at].high);
    }
  }
}

constexpr int kPanelVectors = kPanel / kLanes;

// The values of a step, by byte of a unit, vector of rows, and unit.
typedef Floats PanelStep[4][kPanelVectors][16];

template <class Stored, bool kHadamard>
void pack_by_column(const Packing p, int64_t panel, PanelStep* held) {
  const int64_t steps = count_of(p.depth, kStep), first = panel * kPanel;
  I32 amax[kPanelVectors][2] = {};
  for (int64_t at = 0; at < 4 * steps; ++at) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const int64_t row = first + v * kLanes, k = at / 4 * kStep + at % 4;
      if (row + kLanes <= p.rows) {
        prepare_columns<Stored, kHadamard>(p, row, kLanes, k, held[at / 4][at % 4][v], amax[v]);
      } else {
        prepare_columns<Stored, kHadamard>(p, row, lanes_of(p.rows - row), k, held[at / 4][at % 4][v], amax[v]);
      }
    }
  }
  float factors[kPanel] = {};
  for (int64_t r = 0; r < lesser(kPanel, p.rows - first); ++r) {
    if (p.finds_scales) p.scales[first + r] = scale_of(read<int32_t>(reinterpret_cast<char*>(amax) + 4 * r));
    factors[r] = 1 / p.scales[first + r];
  }
  for (int64_t step = 0; p.codes && step < steps; ++step) {
    int8_t* const target = p.step(panel, step * kStep);
    for (int r = 0; r < kPanel; r += kLanes / 2) {
      const F32 factor = read<F32>(factors + r);
      for (int unit = 0; unit < 16; ++unit) {
        U32 word{};
#pragma GCC unroll 4
        for (int byte = 0; byte < 4; ++byte) {
          const Floats& two = held[step][byte][r / kLanes][unit];
          word |= low_byte_of_nearest((r % kLanes ? two.high : two.low) * factor) << 8 * byte;
        }
        write(target + r / 16 * kTileBytes + unit * kStep + r % 16 * 4, word);
      }
    }
    if (!p.is_right) transpose_tiles(target);
  }
}

// The matrix is read once. Its values wait in `held`, and so in the cache, until their scale is known.
template <class Stored, bool kHadamard, bool kByColumn>
void pack(const Packing& p) {
  parallel_for(count_of(p.rows, kPanel), kPanel * p.depth, p.max_threads, [&](int64_t begin, int64_t end) {
    const Scratch held(count_of(p.depth, kStep) * (kByColumn ? sizeof(PanelStep) : 2 * sizeof(Step)));
    for (int64_t panel = begin; panel < end; ++panel) {
      if constexpr (kByColumn) {
        pack_by_column<Stored, kHadamard>(p, panel, reinterpret_cast<PanelStep*>(held.bytes));
      } else {
        pack_by_row<Stored, kHadamard>(p, panel, reinterpret_cast<Step*>(held.bytes));
      }
    }
  });
}

}  // namespace fxcast
