// The product of rows and a weight of 4-bit codes, with a scale for each 32 of them.
//
// The rows go to int8 in the same blocks, so each block's sum is exact in integers. nibbles.py
// describes the weight's layout. A lane holds one column's word: eight codes, plus 8.
#pragma once

#include "kept.h"

namespace fxcast {

constexpr int64_t kBlock = 32, kWords = kBlock / 8;

struct RowBlock {
  int8_t codes[kBlock];  // Of each eight, first the even ones, which meet the low nibbles.
  float scale;
  int32_t offset;  // What the 8 in each of the weight's codes adds to a sum, negated.
};

FXCAST_INLINE int32_t sum_of_lanes(I32 x) {
  int32_t sum = 0;
#pragma GCC unroll 16
  for (int lane = 0; lane < kRegister / 4; ++lane) sum += x[lane];
  return sum;
}

template <class Stored>
FXCAST_INLINE void quantize_block(const typename Stored::Element* source, int64_t count, RowBlock& block) {
  Floats x[kBlock / kLanes];
  I32 amax{}, sums{};
#pragma GCC unroll 4
  for (int at = 0; at < kBlock / kLanes; ++at) {
    x[at] = load<Stored>(source + at * kLanes, lanes_of(count - at * kLanes));
    amax = higher_amax(higher_amax(amax, x[at].low), x[at].high);
  }
  const int32_t largest = largest_lane(amax);
  const float scale = scale_of(largest), factor = 1 / scale;
  int8_t codes[kBlock];
#pragma GCC unroll 4
  for (int at = 0; at < kBlock / kLanes; ++at) {
    const U32 low = low_byte_of_nearest(x[at].low * factor), high = low_byte_of_nearest(x[at].high * factor);
    sums += signed_byte(low, 0) + signed_byte(high, 0);
    write(codes + at * kLanes, narrow(narrow(low, high)));
  }
  typedef int8_t Sixteen __attribute__((vector_size(16)));
  for (int at = 0; at < kBlock; at += 16) {
    const Sixteen c = read<Sixteen>(codes + at);
    write(block.codes + at, Sixteen{c[0], c[2], c[4], c[6], c[1], c[3], c[5], c[7],  //
                                    c[8], c[10], c[12], c[14], c[9], c[11], c[13], c[15]});
  }
  block.scale = largest ? scale : 0;  // The least scale would give subnormals, which are slow.
  block.offset = -8 * sum_of_lanes(sums);
}

// The rules that add four products of nibbles and bytes to each lane, over one block.

struct PlainNibbles {
  static constexpr int kMostRows = 2;

  static FXCAST_INLINE I32 start(int32_t offset) { return I32{} + offset; }
  static FXCAST_INLINE void add(I32& sum, U32 nibbles, U32 bytes) {
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) sum += signed_byte(nibbles, part) * signed_byte(bytes, part);
  }
  static FXCAST_INLINE I32 finish(I32 sum, int32_t) { return sum; }
};

#if defined(FXCAST_AVX2) || defined(FXCAST_AVX512)

// Half a block's sum is at most 16 * 15 * 127, and so fits 16 bits.
struct PairNibbles {
  static constexpr int kMostRows = kRegister == 64 ? 8 : 4;

  static FXCAST_INLINE I32 start(int32_t) { return I32{}; }
  static FXCAST_INLINE void add(I32& sum, U32 nibbles, U32 bytes) {
    sum = I32(I16(sum) + multiply_byte_pairs(nibbles, bytes));
    keep_in_order(sum);
  }
  static FXCAST_INLINE I32 finish(I32 sum, int32_t offset) { return multiply_word_pairs(I16(sum), I16{} + 1) + offset; }
};

#endif

#ifdef FXCAST_AVX512

struct QuadNibbles : PlainNibbles {
  static constexpr int kMostRows = 8;

  static FXCAST_INLINE void add(I32& sum, U32 nibbles, U32 bytes) { QuadDots::add(sum, I32(bytes), I32(nibbles)); }
};

#endif

// Adds one block to the sums of `kRows` rows, for the `kWidth` vectors of columns from `words` on.
template <class Rule, class Scale, int kRows, int kWidth>
FXCAST_INLINE void add_block(const RowBlock* rows, int64_t blocks, const uint32_t* words,
                             const typename Scale::Element* scales, F32 (&sums)[kRows][kWidth]) {
  I32 held[kRows][kWidth];
#pragma GCC unroll 16
  for (int at = 0; at < kRows * kWidth; ++at) held[at / kWidth][at % kWidth] = Rule::start(rows[at / kWidth * blocks].offset);
#pragma GCC unroll 8
  for (int half = 0; half < 2 * kWords; ++half) {
    U32 nibbles[kWidth];
#pragma GCC unroll 4
    for (int v = 0; v < kWidth; ++v) {
      nibbles[v] = read<U32>(words + half / 2 * kPanel + v * kLanes / 2) >> half % 2 * 4 & 0x0f0f0f0f;
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const U32 bytes = U32{} + read<uint32_t>(rows[r * blocks].codes + 4 * half);
#pragma GCC unroll 4
      for (int v = 0; v < kWidth; ++v) Rule::add(held[r][v], nibbles[v], bytes);
    }
  }
#pragma GCC unroll 2
  for (int v = 0; v < kWidth; v += 2) {
    const Floats two = Scale::decode(read<typename Scale::Vector>(scales + v * kLanes / 2));
#pragma GCC unroll 16
    for (int at = 0; at < 2 * kRows; ++at) {
      const RowBlock& row = rows[at / 2 * blocks];
      const F32 sum = __builtin_convertvector(Rule::finish(held[at / 2][v + at % 2], row.offset), F32);
      sums[at / 2][v + at % 2] += sum * ((at % 2 ? two.high : two.low) * row.scale);
    }
  }
}

template <class Rule, class Scale, int kRows>
void multiply_panel(const RowBlock* rows, int64_t blocks, const uint32_t* words,
                    const typename Scale::Element* scales, float (*result)[kPanel]) {
  constexpr int kWidth = kRegister < 64 && kRows <= 2 ? 4 : 2;
  for (int column = 0; column < kPanel; column += kWidth * kLanes / 2) {
    F32 sums[kRows][kWidth] = {};
    for (int64_t b = 0; b < blocks; ++b) {
      if (column == 0) prefetch_ahead<uint32_t[kWords * kPanel]>(words + b * kWords * kPanel);
      if (column == 0) prefetch_ahead<typename Scale::Element[kPanel]>(scales + b * kPanel, 512);
      add_block<Rule, Scale>(rows + b, blocks, words + b * kWords * kPanel + column, scales + b * kPanel + column, sums);
    }
    for (int r = 0; r < kRows; ++r) __builtin_memcpy(&result[r][column], sums[r], sizeof sums[r]);
  }
}

template <class Rule, class Stored, class Scale>
void multiply_nibbles(const KeptProduct& k) {
  const int64_t blocks = count_of(k.depth, kBlock);
  const Scratch memory(k.rows * blocks * sizeof(RowBlock));
  auto* const rows = reinterpret_cast<RowBlock*>(memory.bytes);
  parallel_for(k.rows, k.depth, k.max_threads, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const auto* const source = static_cast<const typename Stored::Element*>(k.left) + r * k.depth;
      int64_t b = 0;
      for (; b < k.depth / kBlock; ++b) quantize_block<Stored>(source + b * kBlock, kBlock, rows[r * blocks + b]);
      if (b < blocks) quantize_block<Stored>(source + b * kBlock, k.depth % kBlock, rows[r * blocks + b]);
    }
  });
  const PackedProduct p{0, k.rows, 0, k.columns, nullptr, nullptr, nullptr, nullptr, k.bias, k.result};
  const auto body = [&](Rule&, int64_t panel, int64_t first, int64_t last) FXCAST_LAMBDA {
    const auto* const words = reinterpret_cast<const uint32_t*>(k.right) + panel * blocks * kWords * kPanel;
    const auto* const scales = reinterpret_cast<const typename Scale::Element*>(k.scales) + panel * blocks * kPanel;
    alignas(64) float sums[kPanel][kPanel];
    for (int64_t row = first * kPanel; row < last * kPanel; row += kPanel) {
      const int64_t count = lesser(kPanel, k.rows - row);
      for (int64_t r = 0, taken; r < count; r += taken) {
        taken = count - r >= Rule::kMostRows ? Rule::kMostRows : count - r >= 2 ? 2 : 1;
        const auto run = taken == 1   ? multiply_panel<Rule, Scale, 1>
                         : taken == 2 ? multiply_panel<Rule, Scale, 2>
                                      : multiply_panel<Rule, Scale, Rule::kMostRows>;
        run(rows + (row + r) * blocks, blocks, words, scales, sums + r);
      }
      scale_and_store<Stored>(p, sums, row, count, panel * kPanel);
    }
  };
  const int64_t across = count_of(k.columns, kPanel), down = count_of(k.rows, kPanel);
  for_each_band<Rule>(across, down, kPanel * blocks * sizeof(RowBlock), k.max_threads, body);
}

// A panel's values in bf16. Each block is one step of pairs.
template <class Scale>
struct NibblesAsPairs {
  static constexpr bool kScales = true;
  static constexpr int64_t kBlockBytes = kPanel * kBlock / 2;

  int8_t* pairs = nullptr;
  ~NibblesAsPairs() { free(pairs); }

  const int8_t* operator()(const KeptProduct& k, const int8_t* panel, int64_t bytes) {
    if (!pairs && !(pairs = static_cast<int8_t*>(aligned_alloc(64, 4 * bytes)))) abort();
    const auto* scales = reinterpret_cast<const typename Scale::Element*>(k.scales) + (panel - k.right) / kBlockBytes * kPanel;
    for (int64_t b = 0; b < bytes / kBlockBytes; ++b, panel += kBlockBytes, scales += kPanel) {
      prefetch_ahead<int8_t[kBlockBytes]>(panel);
      for (int c = 0; c < kPanel; c += kLanes) {
        const Floats two = load<Scale>(scales + c, kLanes, 512);
        decode(panel, c, two.low, pairs + b * kStepBytes);
        decode(panel, c + kLanes / 2, two.high, pairs + b * kStepBytes);
      }
    }
    return pairs;
  }

  static FXCAST_INLINE void decode(const int8_t* block, int column, F32 scales, int8_t* step) {
#pragma GCC unroll 16
    for (int unit = 0; unit < kBlock / 2; ++unit) {
      const U32 words = read<U32>(block + 4 * (unit / 4 * kPanel + column));
      const auto value = [&](int at) FXCAST_LAMBDA {
        return shift_to_even<16>(U32(__builtin_convertvector(I32(words >> 4 * at & 15) - 8, F32) * scales));
      };
      const U32 pair = value(unit % 4 * 2) | value(unit % 4 * 2 + 1) << 16;
      write(step + column / 16 * kTileBytes + unit * kStep + column % 16 * 4, pair);
    }
  }
};

// Many bf16 rows, for AMX. Its sums stay in tiles, where no block's scale can reach them.
template <class Engine, class Scale>
void multiply_decoded(const KeptProduct& k) {
  const Scratch left(count_of(k.rows, kPanel) * bytes_of_pairs(k));
  Rows rows = pack_pairs(k, left, 1);
  rows.steps = count_of(k.depth, kBlock);
  multiply_rows<Engine, bf16, NibblesAsPairs<Scale>>(k, rows, rows.steps * NibblesAsPairs<Scale>::kBlockBytes);
}

}  // namespace fxcast
