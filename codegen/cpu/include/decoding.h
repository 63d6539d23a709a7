// Attention for a few queries. The time goes into reading the keys and values, so they are read where
// they lie, once for all the queries that share them.
#pragma once

#include "softmax.h"

namespace fxcast {

template <int kBit, int... kLane>
FXCAST_INLINE F32 blended(F32 a, F32 b) {
  if constexpr (sizeof...(kLane) == kFloats) {
    return F32{(kLane & kBit ? b : a)[kLane]...};
  } else {
    return blended<kBit, kLane..., sizeof...(kLane)>(a, b);
  }
}

// Each lane is the sum of the lanes of one vector.
template <int kCount = kFloats>
FXCAST_INLINE F32 sums_of_lanes(const F32* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    constexpr int kHalf = kCount / 2;
    const F32 a = sums_of_lanes<kHalf>(vectors), b = sums_of_lanes<kHalf>(vectors + kHalf);
    return blended<kHalf>(a, b) + swapped<kHalf>(blended<kHalf>(b, a));
  }
}

template <int kApart = kFloats / 2>
FXCAST_INLINE F32 largest_in_each_lane(F32 x) {
  if constexpr (kApart == 0) {
    return x;
  } else {
    return largest_in_each_lane<kApart / 2>(greater(x, swapped<kApart>(x)));
  }
}

template <class Stored, int kQueries>
FXCAST_INLINE void score_in_place(const Group& g, const float* queries, int64_t first, int64_t count,
                                  float (&scores)[kQueries][kKeys]) {
  const int64_t depth = g.a.depth, padded = g.a.padded_depth();
  for (int64_t s = 0; s < count; s += kFloats) {
    F32 parts[kQueries][kFloats];
    for (int at = 0; at < kFloats; ++at) {
      const auto* const key = g.of_key<Stored>(g.a.key, first + lesser(s + at, count - 1));
      Floats sums[kQueries] = {};
      for_each_vector(0, depth, [&](int64_t d, int lanes) FXCAST_LAMBDA {
        const Floats x = load<Stored>(key + d, lanes);
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) sums[q] = sums[q] + x * read<Floats>(queries + q * padded + d);
      });
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) parts[q][at] = sums[q].low + sums[q].high;
    }
    for (int q = 0; q < kQueries; ++q) write(&scores[q][s], sums_of_lanes(parts[q]));
  }
}

// Turns a query's scores into weights, and gives the factor by which its earlier weights shrink.
inline float weigh(float (&scores)[kKeys], F32& largest, F32& totals) {
  F32 now = largest;
  for (int s = 0; s < kKeys; s += kFloats) now = greater(read<F32>(scores + s), now);
  now = largest_in_each_lane(now);
  const F32 offset = offset_for(now), factor = exponential(largest - offset);
  largest = now, totals *= factor;
  for (int s = 0; s < kKeys; s += kFloats) {
    const F32 weights = exponential(read<F32>(scores + s) - offset);
    write(scores + s, weights);
    totals += weights;
  }
  return factor[0];
}

// `memory` has room for twice the queries.
template <class Stored, class Mask, int kQueries>
void attend_few(const Group g, int64_t begin, float* memory) {
  const Attention& a = g.a;
  const int64_t padded = a.padded_depth(), keys = g.keys_before(begin + kQueries);
  float *const queries = memory, *const results = memory + kQueries * padded;
  F32 largest[kQueries], totals[kQueries] = {};
  for (int q = 0; q < kQueries; ++q) {
    largest[q] = everywhere(kHidden);
    for (int64_t d = 0; d < padded; d += kLanes) {
      const Floats x = load<Stored>(g.of_query<Stored>(a.query, begin + q) + d, lanes_of(a.depth - d));
      write(queries + q * padded + d, x * float(a.scale));
      write(results + q * padded + d, Floats{});
    }
  }
  for (int64_t first = 0; first < keys; first += kKeys) {
    const int64_t count = lesser<int64_t>(kKeys, keys - first);
    alignas(64) float scores[kQueries][kKeys];
    float factors[kQueries];
    score_in_place<Stored>(g, queries, first, count, scores);
    for (int q = 0; q < kQueries; ++q) {
      for (int64_t s = 0; a.mask.data && s < count; s += kLanes) {
        const Floats bias = load<Mask>(g.of_query<Mask>(a.mask, begin + q) + first + s, lanes_of(count - s));
        write(&scores[q][s], read<Floats>(&scores[q][s]) + bias);
      }
      const int64_t seen = g.keys_before(begin + q + 1) - first;
      for (int64_t s = greater<int64_t>(seen, 0); s < kKeys; ++s) scores[q][s] = kHidden;
      factors[q] = weigh(scores[q], largest[q], totals[q]);
    }
    for_each_vector(0, a.depth, [&](int64_t d, int lanes) FXCAST_LAMBDA {
      Floats sums[kQueries];
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) sums[q] = read<Floats>(results + q * padded + d) * factors[q];
      const auto* value = g.of_key<Stored>(a.value, first) + d;
      for (int64_t s = 0; s < count; ++s, value += a.value.row) {
        const Floats x = load<Stored>(value, lanes, kKeys * a.value.row * sizeof *value);
#pragma GCC unroll 4
        for (int q = 0; q < kQueries; ++q) sums[q] = sums[q] + x * scores[q][s];
      }
#pragma GCC unroll 4
      for (int q = 0; q < kQueries; ++q) write(results + q * padded + d, sums[q]);
    });
  }
  for (int q = 0; q < kQueries; ++q) {
    float total = 0;
    for (int lane = 0; lane < kFloats; ++lane) total += totals[q][lane];
    finish_query<Stored>(g, begin + q, results + q * padded, 1, largest[q][0], total);
  }
}

template <class Stored, class Mask>
void decode(const Attention& a) {
  const int64_t size = a.group() * a.queries, weight = 4 * a.keys * a.depth;
  parallel_for(a.batch * a.key_heads * size, weight, a.max_threads, [&](int64_t begin, int64_t end) {
    const Scratch memory(8 * a.padded_depth() * sizeof(float));
    for (int64_t at = begin, taken; at < end; at += taken) {
      taken = lesser(lesser(end - at, size - at % size), int64_t{4});
      const auto run = taken == 1   ? attend_few<Stored, Mask, 1>
                       : taken == 2 ? attend_few<Stored, Mask, 2>
                       : taken == 3 ? attend_few<Stored, Mask, 3>
                                    : attend_few<Stored, Mask, 4>;
      run(Group(a, at / size), at % size, reinterpret_cast<float*>(memory.bytes));
    }
  });
}

}  // namespace fxcast
