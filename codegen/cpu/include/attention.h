// Attention, with its sums and its softmax in fp32.
//
// A lane holds one query, and a tile is kLanes of those. So the softmax needs no sums across lanes, and
// the keys and values need no transposing: each of their elements is broadcast in turn.
#pragma once

#include "decoding.h"
#include "terms.h"

namespace fxcast {

// The sums that stay in registers, and the tiles that share each block of decoded keys and values.
constexpr int kHeld = kRegister == 64 ? 8 : 4, kTiles = 128 / kLanes;

// Adds `units[i * across + j * along] * vectors[j]` to `sums[i]`, for each j below `count`.
template <class Terms>
FXCAST_INLINE void accumulate(const float* units, int64_t across, int64_t along, const Floats* vectors,
                              int64_t count, Floats (&sums)[kHeld]) {
#ifndef FXCAST_AVX512  // There GCC would copy the sums from register to register.
#pragma GCC unroll 2
#endif
  for (int64_t j = 0; j < count; ++j) {
    const Floats x = read<Floats>(vectors + j);
#pragma GCC unroll 8
    for (int i = 0; i < kHeld; ++i) Terms::add(sums[i], x, units + i * across + j * along);
  }
}

// The products of a tile with each of `count` rows, times `factor`. The units lie along the rows.
// Inlined, GCC would keep the sums in memory.
template <class Terms>
__attribute__((noinline)) void multiply_tile(const float* rows, int64_t count, const Floats* tile, int64_t depth,
                                             float factor, Floats* products) {
  const int64_t units = depth / Terms::kInUnit;
  for (int64_t r = 0; r < count; r += kHeld) {
    Floats sums[kHeld] = {};
    accumulate<Terms>(rows + r * units, units, 1, tile, units, sums);
#pragma GCC unroll 8
    for (int i = 0; i < kHeld; ++i) write(products + r + i, sums[i] * factor);
  }
}

// A tile becomes itself times `factors`, plus the `count` rows times their weights. The units lie across the rows.
template <class Terms>
void add_rows(const float* rows, int64_t count, const Floats* weights, int64_t depth, const Floats& factors,
              Floats* tile) {
  Floats room[kKeys / Terms::kInUnit];
  const float* const units = Terms::across(reinterpret_cast<const float*>(weights), count, kLanes, reinterpret_cast<float*>(room));
  for (int64_t d = 0; d < depth; d += kHeld) {
    Floats sums[kHeld];
#pragma GCC unroll 8
    for (int i = 0; i < kHeld; ++i) sums[i] = read<Floats>(tile + d + i) * factors;
    accumulate<Terms>(rows + d, 1, depth, reinterpret_cast<const Floats*>(units), count_of(count, Terms::kInUnit), sums);
#pragma GCC unroll 8
    for (int i = 0; i < kHeld; ++i) write(tile + d + i, sums[i]);
  }
}

// Writes `padded_count` rows in fp32, of which the first `count` come from `row(r)`. Gives their amax.
template <class Stored, class Row>
FXCAST_INLINE float widen_rows(const Attention& a, int64_t count, int64_t padded_count, float* target, Row row) {
  I32 amax{};
  const int64_t padded = a.padded_depth();
  for (int64_t r = 0; r < count; ++r) {
    const auto* const source = row(r);
    for_each_vector(0, a.depth, [&](int64_t d, int lanes) FXCAST_LAMBDA {
      const Floats x = load<Stored>(source + d, lanes);
      amax = higher_amax(higher_amax(amax, x.low), x.high);
      write(target + r * padded + d, x);
    });
  }
  __builtin_memset(target + count * padded, 0, (padded_count - count) * padded * sizeof(float));
  const int32_t bits = largest_lane(amax);
  return read<float>(&bits);
}

// kLanes rows of `width` become a tile, and are used up.
template <class Terms>
void to_tile(float* rows, int64_t width, Floats* tile) {
  Terms::along(rows, kLanes * width);
  width /= Terms::kInUnit;
  for (int r = 0; r < kLanes; r += 4) {
    for (int64_t c = 0; c < width; c += 4) {
      transpose(rows + r * width + c, width, reinterpret_cast<float*>(tile + c) + r, kLanes);
    }
  }
}

// Up to kKeys keys and their values, in fp32.
struct KeyBlock {
  int64_t count;
  float amax;

  int64_t padded_count() const { return count_of(count, kHeld) * kHeld; }

  template <class Stored>
  static KeyBlock widened(const Group& g, int64_t first, int64_t end, float* keys, float* values) {
    const int64_t count = lesser<int64_t>(kKeys, end - first);
    const auto widen = [&](const Heads& heads, float* target) {
      const auto row = [&](int64_t r) { return g.of_key<Stored>(heads, first + r); };
      return widen_rows<Stored>(g.a, count, count_of(count, kHeld) * kHeld, target, row);
    };
    return {count, widen(g.a.key, keys) + widen(g.a.value, values)};
  }
};

// What a tile of queries sees of a block of keys.
template <class Mask>
struct Sight {
  const Group& g;
  int64_t query, queries, key, keys;
  bool has_bias = false, is_masked = false;

  Sight(const Group& g, int64_t query, int64_t key, int64_t count)
      : g(g), query(query), queries(lanes_of(g.size() - query)), key(key),
        keys(lesser(count, g.keys_before(query + queries) - key)) {
    if (!g.a.mask.data) return;
    U32 some{}, all = ~U32{};
    const typename Mask::Element* previous = nullptr;
    for (int64_t q = 0; q < queries; ++q) {
      const auto* const row = g.of_query<Mask>(g.a.mask, query + q) + key;
      for (int64_t s = 0; row != previous && s < keys; s += kLanes) {
        const Floats x = load<Mask>(row + s, lanes_of(keys - s), kKeys * sizeof *row);
        some |= U32(x.low) | U32(x.high), all &= U32(x.low == kHidden) & U32(x.high == kHidden);
      }
      previous = row;
    }
    has_bias = largest_lane(I32(some >> 1)) > 0, is_masked = largest_lane(I32(~all >> 1)) == 0;
  }

  // A mask hides no NaN and no overflow in torch. So masked keys are skipped only where there is none.
  bool can_skip(const KeyBlock& block, float amax) const {
    return keys <= 0 || (is_masked && amax * block.amax * float(g.a.depth * (1 + __builtin_fabs(g.a.scale))) < 0x1p127f);
  }

  void apply(Floats* scores) const {
    if (has_bias) add_bias(scores);
    if (key + keys <= g.keys_before(query + 1)) return;
    for (int64_t s = 0; s < keys; ++s) {
      const int64_t earlier = lanes_of((key + s) * g.a.group() - query);
      for (int64_t q = 0; q < earlier; ++q) write(reinterpret_cast<float*>(scores + s) + q, kHidden);
    }
  }

  void add_bias(Floats* scores) const {
    alignas(64) float rows[kLanes][kKeys] = {};
    Floats tile[kKeys];
    for (int64_t q = 0; q < queries; ++q) {
      const auto* const row = g.of_query<Mask>(g.a.mask, query + q) + key;
      for (int64_t s = 0; s < keys; s += kLanes) write(&rows[q][s], load<Mask>(row + s, lanes_of(keys - s), 0));
    }
    to_tile<Singles>(rows[0], kKeys, tile);
    for (int64_t s = 0; s < keys; ++s) write(scores + s, read<Floats>(scores + s) + read<Floats>(tile + s));
  }
};

// Turns a tile's scores into weights, and gives the factors by which its earlier weights shrink.
inline Floats weigh(Floats* scores, int64_t count, Floats& largest, Floats& totals) {
  Floats now = largest;
  for (int64_t s = 0; s < count; ++s) now = {greater(scores[s].low, now.low), greater(scores[s].high, now.high)};
  const Floats offset{offset_for(now.low), offset_for(now.high)};
  const Floats factors{exponential(largest.low - offset.low), exponential(largest.high - offset.high)};
  Floats sums{};
  for (int64_t s = 0; s < count; ++s) {
    const Floats weights{exponential(scores[s].low - offset.low), exponential(scores[s].high - offset.high)};
    write(scores + s, weights);
    sums = sums + weights;
  }
  largest = now, totals = totals * factors + sums;
  return factors;
}

// `memory` has room for twice the tiles' queries, and two blocks of keys.
template <class Terms, class Stored, class Mask>
void attend_tiles(const Group g, int64_t begin, float* memory) {
  const Attention& a = g.a;
  const int64_t padded = a.padded_depth(), end = lesser(g.size(), begin + kTiles * kLanes);
  const int64_t tiles = count_of(end - begin, kLanes), seen = g.keys_before(end);
  Floats *const queries = reinterpret_cast<Floats*>(memory), *const results = queries + kTiles * padded;
  float *const keys = reinterpret_cast<float*>(results + kTiles * padded), *const values = keys + kKeys * padded;
  Floats largest[kTiles], totals[kTiles] = {}, scores[kKeys];
  float of_queries[kTiles];
  __builtin_memset(results, 0, tiles * padded * sizeof(Floats));
  for (int64_t t = 0, query = begin; t < tiles; ++t, query += kLanes) {
    largest[t] = {everywhere(kHidden), everywhere(kHidden)};
    const auto row = [&](int64_t r) { return g.of_query<Stored>(a.query, query + r); };
    of_queries[t] = widen_rows<Stored>(a, lanes_of(end - query), kLanes, keys, row);
    to_tile<Terms>(keys, padded, queries + t * padded);
  }
  for (int64_t first = 0; first < seen; first += kKeys) {
    const KeyBlock block = KeyBlock::widened<Stored>(g, first, seen, keys, values);
    Terms::along(keys, block.padded_count() * padded);
    Terms::across(values, block.count, padded, values);
    for (int64_t t = 0; t < tiles; ++t) {
      const Sight<Mask> sight(g, begin + t * kLanes, first, block.count);
      if (sight.can_skip(block, of_queries[t])) continue;
      multiply_tile<Terms>(keys, sight.keys, queries + t * padded, padded, float(a.scale), scores);
      sight.apply(scores);
      const Floats factors = weigh(scores, sight.keys, largest[t], totals[t]);
      add_rows<Terms>(values, sight.keys, scores, padded, factors, results + t * padded);
    }
  }
  for (int64_t q = 0; q < end - begin; ++q) {
    const float* const sums = reinterpret_cast<float*>(results + q / kLanes * padded) + q % kLanes;
    const auto of = [=](const Floats* each) { return read<float>(reinterpret_cast<const float*>(each) + q); };
    finish_query<Stored>(g, begin + q, sums, kLanes, of(largest), of(totals));
  }
}

template <class Terms, class Stored, class Mask>
void attend(const Attention& a) {
  const int64_t size = a.group() * a.queries, runs = count_of(size, kTiles * kLanes);
  if (size <= kLanes / 2) return decode<Stored, Mask>(a);
  const int64_t weight = kLanes * a.keys * a.depth;
  parallel_for(a.batch * a.key_heads * runs, weight, a.max_threads, [&](int64_t begin, int64_t end) {
    const Scratch memory(2 * (kTiles * kLanes + kKeys) * a.padded_depth() * sizeof(float));
    for (int64_t at = begin; at < end; ++at) {
      // Later queries see more keys, so they take turns with earlier ones.
      const int64_t turn = at % runs, run = turn % 2 ? turn / 2 : runs - 1 - turn / 2;
      attend_tiles<Terms, Stored, Mask>(Group(a, at / runs), run * kTiles * kLanes, reinterpret_cast<float*>(memory.bytes));
    }
  });
}

}  // namespace fxcast
