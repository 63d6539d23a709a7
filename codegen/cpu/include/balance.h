// `magnitudes` and `energies` of balance.py, in one read of a weight.
#pragma once

#include "packing.h"

namespace fxcast {

// Each band of rows has its own energies, so the thread count changes no sum.
constexpr int64_t kBandRows = 128;

struct Survey {
  int64_t max_threads, rows, depth;
  const void* source;
  float *magnitudes, *energies;
};

// A row that is not finite gives NaN here, and so counts as 0.
FXCAST_INLINE Floats square_or_zero(Floats x) {
  return {greater(x.low * x.low, F32{}), greater(x.high * x.high, F32{})};
}

template <class Stored>
void survey_by_row(const Survey s, int64_t begin, int64_t end, float* energies) {
  __builtin_memset(energies, 0, s.depth * sizeof(float));
  for (int64_t r = begin; r < end; ++r) {
    const auto* const row = static_cast<const typename Stored::Element*>(s.source) + r * s.depth;
    const float factor = 1 / (s.magnitudes[r] = magnitude_of<Stored>(row, s.depth));
    for_each_vector(0, s.depth, [&](int64_t k, int lanes) FXCAST_LAMBDA {
      // The next row arrives while this one is read from the cache.
      const Floats x = load<Stored>(row + k, lanes, s.depth * sizeof *row) * factor;
      const Floats sum = load_cached(energies + k, lanes) + square_or_zero(x);
      lanes == kLanes ? write(energies + k, sum) : store_code<fp32>(energies + k, lanes, sum);
    });
  }
}

template <class Stored>
void survey_by_column(const Survey s, int64_t begin, int64_t end, float* energies) {
  const auto* const first = static_cast<const typename Stored::Element*>(s.source) + begin;
  const int64_t ahead = 4 * s.rows * sizeof *first;
  Floats held[kBandRows / kLanes] = {};
  for (int64_t k = 0; k < s.depth; ++k) {
    for_each_vector(0, end - begin, [&](int64_t r, int lanes) FXCAST_LAMBDA {
      const Floats x = load<Stored>(first + k * s.rows + r, lanes, ahead);
      held[r / kLanes] = held[r / kLanes] + shrunk_magnitude(x);
    });
  }
  const Floats one = constant(0x3f800000);
  for_each_vector(0, end - begin, [&](int64_t r, int lanes) FXCAST_LAMBDA {
    const Floats magnitudes = held[r / kLanes] + one * kLeastMagnitude;
    store_code<fp32>(s.magnitudes + begin + r, lanes, magnitudes);
    held[r / kLanes] = one / magnitudes;
  });
  for (int64_t k = 0; k < s.depth; ++k) {
    Floats sums{};
    for_each_vector(0, end - begin, [&](int64_t r, int lanes) FXCAST_LAMBDA {
      sums = sums + square_or_zero(load<Stored>(first + k * s.rows + r, lanes, ahead) * held[r / kLanes]);
    });
    energies[k] = sum_of_lanes(sums);
  }
}

template <class Stored, bool kByColumn>
void survey(const Survey& s) {
  const auto run = kByColumn ? survey_by_column<Stored> : survey_by_row<Stored>;
  parallel_for(count_of(s.rows, kBandRows), kBandRows * s.depth, s.max_threads, [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      run(s, band * kBandRows, lesser((band + 1) * kBandRows, s.rows), s.energies + band * s.depth);
    }
  });
}

}  // namespace fxcast
