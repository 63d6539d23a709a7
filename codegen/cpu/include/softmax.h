// What attention's kernels share: their job, and a softmax that takes the keys a block at a time.
#pragma once

#include "packing.h"

namespace fxcast {

// A matrix for each batch and head, whose rows are contiguous. The strides count elements.
struct Heads {
  void* data;
  int64_t batch, head, row;

  template <class Format>
  typename Format::Element* at(int64_t b, int64_t h, int64_t r) const {
    return static_cast<typename Format::Element*>(data) + b * batch + h * head + r * row;
  }
};

struct Attention {
  int64_t max_threads, batch, heads, key_heads, queries, keys, depth, is_causal;
  double scale;
  Heads query, key, value, mask, result, log_sums;  // The mask and the last may be null.

  int64_t group() const { return heads / key_heads; }
  int64_t padded_depth() const { return count_of(depth, kLanes) * kLanes; }
};

// The queries that share a head of keys, position by position.
struct Group {
  const Attention& a;
  int64_t b, key_head;

  Group(const Attention& a, int64_t number) : a(a), b(number / a.key_heads), key_head(number % a.key_heads) {}

  int64_t size() const { return a.group() * a.queries; }
  int64_t position(int64_t query) const { return query / a.group(); }
  // How many keys the queries before `end` see.
  int64_t keys_before(int64_t end) const { return a.is_causal ? lesser(a.keys, position(end - 1) + 1) : a.keys; }

  template <class Format>
  typename Format::Element* of_query(const Heads& heads, int64_t query) const {
    return heads.at<Format>(b, key_head * a.group() + query % a.group(), position(query));
  }
  template <class Format>
  typename Format::Element* of_key(const Heads& heads, int64_t key) const {
    return heads.at<Format>(b, key_head, key);
  }
};

constexpr int kKeys = 64, kFloats = kLanes / 2;
constexpr float kHidden = -__builtin_inff();

FXCAST_INLINE F32 everywhere(float x) { return x - F32{}; }

// What to subtract from scores. A query that has seen no key has no largest score.
FXCAST_INLINE F32 offset_for(F32 largest) { return F32(U32(largest) & U32(largest != kHidden)); }

// Writes every `stride`th of `sums`, times `factor`.
template <class Stored>
FXCAST_INLINE void store_row(const Attention& a, const float* sums, int64_t stride, float factor,
                             typename Stored::Element* target) {
  for_each_vector(0, a.depth, [&](int64_t d, int lanes) FXCAST_LAMBDA {
    float row[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) row[lane] = sums[(d + lane) * stride];
    store<Stored, fp32>(target + d, lanes, read<Floats>(row) * factor);
  });
}

// Ends a query, whose weighted values are `sums`. As in torch, one that sees no key gives 0.
template <class Stored>
FXCAST_INLINE void finish_query(const Group& g, int64_t query, const float* sums, int64_t stride, float largest,
                                float total) {
  store_row<Stored>(g.a, sums, stride, total == 0 ? 1 : 1 / total, g.of_query<Stored>(g.a.result, query));
  if (g.a.log_sums.data) *g.of_query<fp32>(g.a.log_sums, query) = total == 0 ? 0 : largest + __builtin_logf(total);
}

}  // namespace fxcast
