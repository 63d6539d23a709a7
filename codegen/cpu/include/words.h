// The product of rows and a weight of int8 codes, for CPUs that have vectors but no VNNI.
//
// The rows go to int16, which is far finer than the weight. Their products with codes take half
// the instructions that decoding to fp32 does.
#pragma once

#include "kept.h"

namespace fxcast {

// Of each four values, a row holds first the even ones, which meet a unit's even bytes.
struct WordDots {
  using Sum = int32_t;
  static constexpr int kParts = 2, kRightOffset = 0;

  static FXCAST_INLINE I16 decode(U32 units, int part) { return I16(U16(units) << (part ? 0 : 8)) >> 8; }
  static FXCAST_INLINE U32 broadcast(const int8_t* row, int unit, int part) {
    return U32{} + read<uint32_t>(row + 8 * unit + 4 * part);
  }
  static FXCAST_INLINE void add(I32& sum, I32 left, I32 right) {
    sum += multiply_word_pairs(I16(left), I16(right));
    keep_in_order(sum);
  }
};

// Times a code of 128, words whose magnitudes add up to this cannot overflow a sum.
constexpr float kMostInAll = 1.6e7f;

FXCAST_INLINE float write_words(const Step* held, int64_t steps, float int8_scale, int8_t* row) {
  Floats total{};
  for (int64_t at = 0; at < steps * kStep; at += kLanes) {
    total = total + shrunk_magnitude(read<Floats>(reinterpret_cast<const float*>(held) + at));
  }
  const float least = sum_of_lanes(total) * (1 / (kShrink * kMostInAll));
  const float scale = greater(least, int8_scale / 256 + 0x1p-126f), factor = 1 / scale;
  for (int64_t at = 0; at < steps * kStep; at += kLanes) {
    const Floats x = read<Floats>(reinterpret_cast<const float*>(held) + at) * factor;
    write(row + 2 * at, narrow(U32(x.low + 0x1.8p23f) & 0xffff, U32(x.high + 0x1.8p23f) & 0xffff));
  }
  typedef int16_t Eight __attribute__((vector_size(16)));
  for (int64_t at = 0; at < 2 * steps * kStep; at += sizeof(Eight)) {
    const Eight w = read<Eight>(row + at);
    write(row + at, Eight{w[0], w[2], w[1], w[3], w[4], w[6], w[5], w[7]});
  }
  return scale;
}

template <class Stored, bool kHadamard>
void multiply_words(const KeptProduct& k) {
  // One line more, so that the rows fall into different sets of the cache.
  const int64_t steps = count_of(k.depth, kStep), row_bytes = 2 * steps * kStep + 64;
  const int64_t padded = k.rows <= 2 ? k.rows : count_of(k.rows, 8) * 8;
  const Scratch words(padded * row_bytes), scratch(k.rows * sizeof(float));
  auto* const scales = reinterpret_cast<float*>(scratch.bytes);
  __builtin_memset(words.bytes + k.rows * row_bytes, 0, (padded - k.rows) * row_bytes);
  parallel_for(k.rows, k.depth, k.max_threads, [&](int64_t begin, int64_t end) {
    const Scratch memory(steps * sizeof(Step));
    auto* const held = reinterpret_cast<Step*>(memory.bytes);
    for (int64_t r = begin; r < end; ++r) {
      const auto* const source = static_cast<const typename Stored::Element*>(k.left) + r * k.depth;
      const float scale = prepare_row<Stored, kHadamard>(source, k.factors, k.depth, held);
      scales[r] = write_words(held, steps, scale, words.bytes + r * row_bytes);
    }
  });
  const Rows rows{words.bytes, scales, steps, kPanel * row_bytes, row_bytes, 2 * kStep};
  multiply_rows<Vectors<WordDots>, Stored>(k, rows, steps * kStepBytes);
}

}  // namespace fxcast
