// The product of 16-bit rows and a weight that was packed beforehand, in bf16 or as 8-bit codes.
//
// With few rows the time goes into reading the weight. So its panels pass by once, each fetched
// while the one before is multiplied, and the rows stay in the cache.
#pragma once

#include "packed_product.h"

namespace fxcast {

struct KeptProduct {
  int64_t max_threads, rows, depth, columns;
  const void* left;
  const int8_t* right;
  const float *scales, *factors, *bias;  // Each may be null.
  void* result;
};

// What a weight is stored as. `decode` gives one of the values in each unit of four bytes.
struct bf16_pairs {
  static constexpr int kParts = 2;

  static FXCAST_INLINE F32 decode(U32 units, int part) { return F32(part ? units & 0xffff0000 : units << 16); }
};

struct int8_quads {
  static constexpr int kParts = 4;

  static FXCAST_INLINE F32 decode(U32 units, int part) {
    return __builtin_convertvector(signed_byte(units, part), F32);
  }
};

// A code is NaN only if its scale is not finite, so it may be decoded as any number.
struct e4m3_quads {
  static constexpr int kParts = 4;

  static FXCAST_INLINE F32 decode(U32 units, int part) {
    const U32 top = units << (24 - 8 * part);
    const F32 as_normal = F32(((top >> 4) & 0x07f00000) + ((127 - 7) << 23));
    // A subnormal has no leading one, and twice the weight in its other bits.
    const F32 magnitude = lesser(as_normal, as_normal + as_normal - 0x1p-6f);
    return F32(U32(magnitude) | (top & 0x80000000));
  }
};

// The rule of `Vectors` that decodes in registers, and multiplies fp32 rows.
template <class Codes>
struct Decoding : Codes {
  using Sum = float;
  static constexpr int kRightOffset = 0;

  static FXCAST_INLINE U32 broadcast(const int8_t* row, int unit, int part) {
    return U32{} + read<uint32_t>(row + (unit * Codes::kParts + part) * sizeof(float));
  }
  static FXCAST_INLINE void add(F32& sum, F32 left, F32 right) { sum += left * right; }
};

// The rows, as an engine reads them.
struct Rows {
  const int8_t* first;
  const float* scales;
  int64_t steps, panel_bytes, row_bytes, step_bytes;
  float scale = 1;  // Of all rows, if they have none of their own.
};

// Rows that multiply codes are divided by this first, so that a sum overflows only if its result does.
template <class Codes>
constexpr float kHeadroom = Codes::kParts == 4 ? 0x1p16f : 1;

// A reader gives a panel of the weight as an engine takes it.
struct AsStored {
  static constexpr bool kScales = false;

  FXCAST_INLINE const int8_t* operator()(const KeptProduct&, const int8_t* panel, int64_t) { return panel; }
};

// Codes are exact in bf16.
template <class Codes>
struct AsPairs : AsStored {
  int8_t* pairs = nullptr;
  ~AsPairs() { free(pairs); }

  const int8_t* operator()(const KeptProduct&, const int8_t* panel, int64_t bytes) {
    if (!pairs && !(pairs = static_cast<int8_t*>(aligned_alloc(64, 2 * bytes)))) abort();
    for (int64_t at = 0; at < bytes; at += kRegister) {
      const int64_t tile = at / kTileBytes % 2, unit = at % kTileBytes / kStep;
      const int64_t step = at / kStepBytes * 2 + unit / 8;
      int8_t* const target = pairs + step * kStepBytes + tile * kTileBytes + unit % 8 * 2 * kStep + at % kStep;
      prefetch_ahead<U32>(panel + at);
      const U32 units = read<U32>(panel + at);
      write(target, U32(Codes::decode(units, 0)) >> 16 | U32(Codes::decode(units, 1)));
      write(target + kStep, U32(Codes::decode(units, 2)) >> 16 | U32(Codes::decode(units, 3)));
    }
    return pairs;
  }
};

// The sums of 16 rows, from those of their two digits.
constexpr float kDigitBase = 254;

FXCAST_INLINE void join_digits(const int32_t (&digits)[kPanel][kPanel], int64_t rows,
                               float (&sums)[kPanel][kPanel]) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int c = 0; c < kPanel; c += kLanes) {
      write(&sums[r][c], load_sums(&digits[2 * r][c]) + load_sums(&digits[2 * r + 1][c]) * (1 / kDigitBase));
    }
  }
}

template <class Engine, class Result, class Reader = AsStored, int kDigits = 1>
void multiply_rows(const KeptProduct& k, const Rows& rows, int64_t panel_bytes) {
  const float* const scales = Reader::kScales ? nullptr : k.scales;
  const PackedProduct p{0, k.rows, 0, k.columns, nullptr, nullptr, rows.scales, scales, k.bias, k.result};
  constexpr int64_t kRows = kPanel / kDigits;
  struct Worker : Engine {
    Reader reader;
  };
  const auto body = [&](Worker& worker, int64_t column, int64_t first, int64_t last) FXCAST_LAMBDA {
    alignas(64) typename Engine::Sum sums[kPanel][kPanel];
    const int8_t* const stored = k.right + column * panel_bytes;
    const int8_t* const right = worker.reader(k, stored, panel_bytes);
    // A reader that decodes has fetched ahead by itself.
    const int64_t lines = right == stored ? count_of(kStepBytes / 64, last - first) : 0;
    Prefetcher ahead{stored + (last - first > 1 ? panel_bytes : 2 * kStepBytes), lines};
    for (int64_t row = first; row < last; ++row) {
      const int8_t* const left = rows.first + row * rows.panel_bytes;
      const int64_t count = lesser(kRows, k.rows - row * kRows);
      const Block block{left, right, count * kDigits, rows.steps, rows.row_bytes, rows.step_bytes};
      worker.template multiply</*kReusesLeft=*/false>(block, sums, ahead);
      if constexpr (kDigits == 2) {
        alignas(64) float joined[kPanel][kPanel];
        join_digits(sums, count, joined);
        scale_and_store<Result>(p, joined, row * kRows, count, column * kPanel);
      } else {
        scale_and_store<Result>(p, sums, row * kRows, count, column * kPanel, rows.scale);
      }
    }
  };
  const int64_t across = count_of(k.columns, kPanel), down = count_of(k.rows, kRows);
  for_each_band<Worker>(across, down, rows.panel_bytes, k.max_threads, body);
}

// bf16 rows, for an engine that multiplies pairs of bf16.
FXCAST_INLINE int64_t bytes_of_pairs(const KeptProduct& k) { return 2 * count_of(k.depth, kStep) * kStepBytes; }

inline Rows pack_pairs(const KeptProduct& k, const Scratch& left, float headroom) {
  constexpr int64_t kPerStep = kStep / sizeof(bf16::Element);
  const int64_t bytes = bytes_of_pairs(k), steps = bytes / kStepBytes;
  parallel_for(count_of(k.rows, 16) * 16, k.depth, k.max_threads, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const auto* const source = static_cast<const bf16::Element*>(k.left) + r * k.depth;
      int8_t* const target = left.bytes + r / kPanel * bytes + r % kPanel * kStep;
      for_each_step<bf16, false>(source, k.factors, r < k.rows ? k.depth : 0, steps / 2, [&](int64_t run, auto& x) FXCAST_LAMBDA {
#pragma GCC unroll 8
        for (int at = 0; at < kStep; at += kLanes) {
          // Each factor is a power of two, so the products are still bf16.
          const Floats two = Floats{x[2 * at / kLanes], x[2 * at / kLanes + 1]} * (1 / headroom);
          int8_t* const step = target + (2 * run + at / kPerStep) * kStepBytes;
          write(step + at % kPerStep * sizeof *source, bf16::encode<bf16>(two));
        }
      });
    }
  });
  return {left.bytes, nullptr, steps, bytes, kStep, kStepBytes, headroom};
}

template <class Engine, class Codes>
void multiply_pairs(const KeptProduct& k) {
  const int64_t bytes = bytes_of_pairs(k);
  const Scratch left(count_of(k.rows, kPanel) * bytes);
  const Rows rows = pack_pairs(k, left, kHeadroom<Codes>);
  if constexpr (Codes::kParts == 2) {
    multiply_rows<Engine, bf16>(k, rows, bytes);
  } else {
    multiply_rows<Engine, bf16, AsPairs<Codes>>(k, rows, bytes / 2);
  }
}

// Any rows, in fp32.
template <class Codes, class Stored, bool kHadamard>
void multiply_floats(const KeptProduct& k) {
  const int64_t runs = count_of(k.depth, kStep), steps = runs * 4 / Codes::kParts;
  // One line more, so that the rows fall into different sets of the cache.
  const int64_t row_bytes = runs * kStep * sizeof(float) + 64;
  const int64_t padded = k.rows <= 2 ? k.rows : count_of(k.rows, 8) * 8;
  const Scratch left(padded * row_bytes);
  parallel_for(padded, k.depth, k.max_threads, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const auto* const source = static_cast<const typename Stored::Element*>(k.left) + r * k.depth;
      for_each_step<Stored, kHadamard>(source, k.factors, r < k.rows ? k.depth : 0, runs, [&](int64_t run, auto& x) {
        for (F32& one : x) one *= 1 / kHeadroom<Codes>;
        __builtin_memcpy(left.bytes + r * row_bytes + run * sizeof x, x, sizeof x);
      });
    }
  });
  const Rows rows{left.bytes, nullptr, steps, kPanel * row_bytes, row_bytes, kStep * Codes::kParts, kHeadroom<Codes>};
  multiply_rows<Vectors<Decoding<Codes>>, Stored>(k, rows, steps * kStepBytes);
}

// Any rows, for an engine that multiplies int8. Each value is written as two int8 digits, which hold
// it to 2^-16 of its row's amax. That is far finer than the weight, and spares decoding it.
template <class Engine, class Stored, bool kHadamard>
void multiply_digits(const KeptProduct& k) {
  const int64_t steps = count_of(k.depth, kStep), bytes = steps * kStepBytes;
  const Scratch digits(count_of(2 * k.rows, kPanel) * bytes), scratch(k.rows * sizeof(float));
  auto* const scales = reinterpret_cast<float*>(scratch.bytes);
  parallel_for(k.rows, k.depth, k.max_threads, [&](int64_t begin, int64_t end) {
    const Scratch memory(steps * sizeof(Step));
    auto* const held = reinterpret_cast<Step*>(memory.bytes);
    for (int64_t r = begin; r < end; ++r) {
      const auto* const source = static_cast<const typename Stored::Element*>(k.left) + r * k.depth;
      const float factor = 1 / (scales[r] = prepare_row<Stored, kHadamard>(source, k.factors, k.depth, held));
      int8_t* const first = digits.bytes + 2 * r / kPanel * bytes + 2 * r % kPanel * kStep;
      for (int64_t step = 0; step < steps; ++step) {
        Step& x = held[step];
        write_codes(first + step * kStepBytes, x, factor);
#pragma GCC unroll 16
        for (int at = 0; at < kStepRegisters; ++at) x[at] = x[at] * factor - nearest(x[at] * factor);
        write_codes(first + step * kStepBytes + kStep, x, kDigitBase);
      }
    }
  });
  const Rows rows{digits.bytes, scales, steps, bytes, kStep, kStepBytes};
  multiply_rows<Engine, Stored, AsStored, 2>(k, rows, bytes);
}

// Any rows, rotated and quantized as the weight is.
template <class Engine, class Stored>
void multiply_quantized(const KeptProduct& k) {
  const int64_t steps = count_of(k.depth, kStep), bytes = steps * kStepBytes;
  const Scratch codes(count_of(k.rows, kPanel) * bytes), scratch(k.rows * sizeof(float));
  auto* const scales = reinterpret_cast<float*>(scratch.bytes);
  pack<Stored, true, false>({k.max_threads, k.rows, k.depth, false, true, k.left, k.factors, scales, codes.bytes});
  multiply_rows<Engine, Stored>(k, {codes.bytes, scales, steps, bytes, kStep, kStepBytes}, bytes);
}

}  // namespace fxcast
