// The gradients of attention, on the tiles of attention.h. The weights are computed again from the log sums.
#pragma once

#include "attention.h"

namespace fxcast {

struct AttentionBackward : Attention {
  Heads of_result, of_query, of_key, of_value;
};

constexpr int kRun = kTiles * kLanes;

// A run of queries, or of their results' gradients, in the two layouts that products read.
template <class Terms>
struct Run {
  static constexpr int kUnits = kLanes / Terms::kInUnit;
  Floats *tiles, *strips;  // A strip is kLanes columns of all the rows.

  // `rows` has room for two tiles.
  template <class Stored>
  float fill(const Group& g, const Heads& heads, int64_t tile, int64_t query, float* rows) const {
    const int64_t padded = g.a.padded_depth();
    // Spare lanes get no weight. They repeat the last row, since zeros times an infinity would be NaN.
    const auto row = [&](int64_t r) { return g.of_query<Stored>(heads, lesser(query + r, g.size() - 1)); };
    const float amax = widen_rows<Stored>(g.a, kLanes, kLanes, rows, row);
    const float* const units = Terms::across(rows, kLanes, padded, rows + kLanes * padded);
    for (int64_t d = 0; d < padded; d += kLanes) {
      for (int r = 0; r < kUnits; ++r) write(strips + d / kLanes * kRun + tile * kUnits + r, read<Floats>(units + r * padded + d));
    }
    to_tile<Terms>(rows, padded, tiles + tile * padded);
    return amax;
  }

  // Adds the rows, times their weights, to the sums of each key. `counts` says how many keys each tile has weights for.
  void add_to(float* sums, int64_t padded, const Floats (&weights)[kTiles][kKeys], const int64_t (&counts)[kTiles],
              int64_t keys) const {
    for (int64_t d = 0; d < padded; d += kLanes) {
      for (int64_t s = 0; s < keys; s += kHeld) {
        Floats held[kHeld];
#pragma GCC unroll 8
        for (int i = 0; i < kHeld; ++i) held[i] = read<Floats>(sums + (s + i) * padded + d);
        for (int t = 0; t < kTiles; ++t) {
          if (s >= counts[t]) continue;
          const float* const units = reinterpret_cast<const float*>(weights[t]) + s * kUnits;
          accumulate<Terms>(units, kUnits, 1, strips + d / kLanes * kRun + t * kUnits, kUnits, held);
        }
#pragma GCC unroll 8
        for (int i = 0; i < kHeld; ++i) write(sums + (s + i) * padded + d, held[i]);
      }
    }
  }
};

template <class Stored>
float dot_with_gradient(const AttentionBackward& a, const Group& g, int64_t query) {
  Floats sums{};
  for_each_vector(0, a.depth, [&](int64_t d, int lanes) FXCAST_LAMBDA {
    sums = sums + load<Stored>(g.of_query<Stored>(a.result, query) + d, lanes, 0) *
                      load<Stored>(g.of_query<Stored>(a.of_result, query) + d, lanes, 0);
  });
  return sum_of_lanes(sums);
}

// Writes the gradients of a run of queries, and adds to those of the keys and the values.
template <class Terms, class Stored, class Mask>
void differentiate_run(const AttentionBackward& a, const Group g, int64_t begin, float* memory, float* of_keys,
                       float* of_values) {
  const int64_t padded = a.padded_depth(), end = lesser(g.size(), begin + kRun), size = kTiles * padded;
  const int64_t tiles = count_of(end - begin, kLanes), seen = g.keys_before(end);
  Floats* const of_queries = reinterpret_cast<Floats*>(memory);
  const Run<Terms> queries{of_queries + size, of_queries + 2 * size}, given{of_queries + 3 * size, of_queries + 4 * size};
  float *const keys = reinterpret_cast<float*>(of_queries + 5 * size), *const values = keys + kKeys * padded;
  alignas(64) float offsets[kRun], dots[kRun] = {}, amaxes[kTiles], amaxes_given[kTiles];
  __builtin_memset(of_queries, 0, tiles * padded * sizeof(Floats));
  for (int64_t t = 0; t < tiles; ++t) {
    amaxes[t] = queries.template fill<Stored>(g, a.query, t, begin + t * kLanes, keys);
    amaxes_given[t] = given.template fill<Stored>(g, a.of_result, t, begin + t * kLanes, keys);
  }
  for (int64_t q = 0; q < kRun; ++q) {
    offsets[q] = begin + q < end ? *g.of_query<fp32>(a.log_sums, begin + q) : -kHidden;
    if (begin + q < end) dots[q] = dot_with_gradient<Stored>(a, g, begin + q);
  }
  for (int64_t first = 0; first < seen; first += kKeys) {
    const KeyBlock block = KeyBlock::widened<Stored>(g, first, seen, keys, values);
    const float* const keys_across = Terms::across(keys, block.count, padded, values + kKeys * padded);
    for (float* const rows : {keys, values}) Terms::along(rows, block.padded_count() * padded);
    Floats weights[kTiles][kKeys], of_scores[kTiles][kKeys];
    int64_t counts[kTiles] = {};
    for (int64_t t = 0; t < tiles; ++t) {
      const Sight<Mask> sight(g, begin + t * kLanes, first, block.count);
      if (sight.can_skip(block, amaxes[t] + amaxes_given[t])) continue;
      const int64_t count = counts[t] = sight.keys;
      multiply_tile<Terms>(keys, count, queries.tiles + t * padded, padded, float(a.scale), weights[t]);
      multiply_tile<Terms>(values, count, given.tiles + t * padded, padded, 1, of_scores[t]);
      sight.apply(weights[t]);
      const Floats offset = read<Floats>(offsets + t * kLanes), dot = read<Floats>(dots + t * kLanes);
      for (int64_t s = 0; s < count; ++s) {
        const Floats weight{exponential(weights[t][s].low - offset.low), exponential(weights[t][s].high - offset.high)};
        write(&weights[t][s], weight);
        write(&of_scores[t][s], weight * (read<Floats>(&of_scores[t][s]) - dot));
      }
      for (int64_t s = count; s % kHeld; ++s) weights[t][s] = of_scores[t][s] = Floats{};
      add_rows<Terms>(keys_across, count, of_scores[t], padded, constant(0x3f800000), of_queries + t * padded);
      for (Floats* const each : {weights[t], of_scores[t]}) {
        Terms::along(reinterpret_cast<float*>(each), count_of(count, kHeld) * kHeld * kLanes);
      }
    }
    given.add_to(of_values + first * padded, padded, weights, counts, block.count);
    queries.add_to(of_keys + first * padded, padded, of_scores, counts, block.count);
  }
  for (int64_t q = 0; q < end - begin; ++q) {
    const float* const sums = reinterpret_cast<float*>(of_queries + q / kLanes * padded) + q % kLanes;
    store_row<Stored>(a, sums, kLanes, float(a.scale), g.of_query<Stored>(a.of_query, begin + q));
  }
}

// Adds up the `shares` sums of a group's keys and values, each of `size` floats.
template <class Stored>
void finish_keys(const AttentionBackward& a, const Group g, const float* sums, int64_t shares, int64_t size) {
  for (int part = 0; part < 2; ++part) {
    for (int64_t s = 0; s < a.keys; ++s) {
      for_each_vector(0, a.depth, [&](int64_t d, int lanes) FXCAST_LAMBDA {
        Floats sum{};
        for (int64_t share = 0; share < shares; ++share) {
          sum = sum + read<Floats>(sums + (2 * share + part) * size + s * a.padded_depth() + d);
        }
        store<Stored, fp32>(g.of_key<Stored>(part ? a.of_value : a.of_key, s) + d, lanes, part ? sum : sum * float(a.scale));
      });
    }
  }
}

template <class Terms, class Stored, class Mask>
void attend_backward(const AttentionBackward& a) {
  const int64_t groups = a.batch * a.key_heads, runs = count_of(a.group() * a.queries, kRun);
  const int64_t size = count_of(a.keys, kHeld) * kHeld * a.padded_depth(), bytes = 2 * size * sizeof(float);
  // Where the groups are too few to share out evenly, several threads sum for each.
  int64_t shares = 1;
  while (shares < runs && groups * shares % a.max_threads && groups * shares < 4 * a.max_threads) ++shares;
  const Scratch shared(shares > 1 ? groups * shares * bytes : 1);
  parallel_for(groups * shares, kRun * size, a.max_threads, [&](int64_t begin, int64_t end) {
    const Scratch memory((5 * kRun + 3 * kKeys) * a.padded_depth() * sizeof(float)), own(shares > 1 ? 1 : bytes);
    for (int64_t at = begin; at < end; ++at) {
      auto* const sums = reinterpret_cast<float*>(shares > 1 ? shared.bytes + at * bytes : own.bytes);
      const Group g(a, at / shares);
      __builtin_memset(sums, 0, bytes);
      for (int64_t run = at % shares; run < runs; run += shares) {
        differentiate_run<Terms, Stored, Mask>(a, g, run * kRun, reinterpret_cast<float*>(memory.bytes), sums, sums + size);
      }
      if (shares == 1) finish_keys<Stored>(a, g, sums, 1, size);
    }
  });
  parallel_for(shares > 1 ? groups : 0, shares * size, a.max_threads, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      finish_keys<Stored>(a, Group(a, at), reinterpret_cast<float*>(shared.bytes + at * shares * bytes), shares, size);
    }
  });
}

}  // namespace fxcast
