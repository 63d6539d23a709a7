// The engines of packed products. Each multiplies a panel of rows by a panel of columns with the
// instructions of one kind of CPU. packing.h describes the panels.
#pragma once

#include "packing.h"

namespace fxcast {

// Up to 32 rows of the left operand, and 32 columns of the right one.
struct Block {
  const int8_t *left, *right;
  int64_t rows, steps;
  int64_t row_bytes, step_bytes;  // The strides of the left operand.
};

// Fetches a little of the next panel with each step.
struct Prefetcher {
  const int8_t* next;
  int64_t lines;

  // Of a step that is done in `parts`. A burst of prefetches stalls the arithmetic behind it.
  FXCAST_INLINE void step(int parts = 1) {
    for (int64_t line = 0; line < lines; line += parts, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

#define FXCAST_TILE_STEP(multiply, load_left, load_right, more)                                \
  asm volatile(load_left " (%0,%2), %%tmm4;" load_right " (%1,%3), %%tmm6;"                    \
               multiply " %%tmm6, %%tmm4, %%tmm0;" load_right " 1024(%1,%3), %%tmm7;"          \
               multiply " %%tmm7, %%tmm4, %%tmm1;" ::"r"(left), "r"(right), "r"(b.row_bytes), \
               "r"(kStep));                                                                    \
  if (more)                                                                                    \
  asm volatile(load_left " (%0,%1), %%tmm5;" multiply " %%tmm6, %%tmm5, %%tmm2;"               \
               multiply " %%tmm7, %%tmm5, %%tmm3" ::"r"(left + 16 * b.row_bytes), "r"(b.row_bytes))

// AMX. Tiles 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right one.
template <class SumType>
struct Tiles {
  using Sum = SumType;

  Tiles() {
    uint8_t shapes[64] = {1};
    for (int tile = 0; tile < 8; ++tile) shapes[16 + 2 * tile] = kStep, shapes[48 + tile] = 16;
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  ~Tiles() { asm volatile("tilerelease"); }

  // The operand that is read once should leave the other one in the first-level cache.
  template <bool kReusesLeft>
  FXCAST_INLINE void multiply(const Block b, Sum (&sums)[kPanel][kPanel], Prefetcher& ahead) {
    constexpr bool kIsInteger = __is_same(Sum, int32_t);
    asm volatile("tilezero %%tmm0; tilezero %%tmm1; tilezero %%tmm2; tilezero %%tmm3" ::: "memory");
    const int8_t *left = b.left, *right = b.right;
    for (int64_t step = 0; step < b.steps; ++step, left += b.step_bytes, right += kStepBytes) {
      if constexpr (kReusesLeft) {
        FXCAST_TILE_STEP("tdpbssd", "tileloadd", "tileloaddt1", b.rows > 16);
      } else if constexpr (kIsInteger) {
        FXCAST_TILE_STEP("tdpbssd", "tileloaddt1", "tileloadd", b.rows > 16);
      } else {
        FXCAST_TILE_STEP("tdpbf16ps", "tileloaddt1", "tileloadd", b.rows > 16);
      }
      ahead.step();
    }
    static_assert(kIsInteger || !kReusesLeft);
    asm volatile("tilestored %%tmm0, (%1,%2); tilestored %%tmm1, 64(%1,%2)"
                 : "=m"(sums)
                 : "r"(sums), "r"(sizeof sums[0]));
    if (b.rows <= 16) return;
    asm volatile("tilestored %%tmm2, 2048(%1,%2); tilestored %%tmm3, 2112(%1,%2)"
                 : "+m"(sums)
                 : "r"(sums), "r"(sizeof sums[0]));
  }
};

// Vector instructions. A lane holds one column's unit of four bytes. `Rule` says in how many parts
// a unit is multiplied, how a part is decoded, and how its product is added.
template <class Rule>
struct Vectors {
  using Sum = typename Rule::Sum;
  typedef Sum Sums __attribute__((vector_size(kRegister)));
  static constexpr int kColumns = kRegister / 4, kMostRows = kRegister == 64 ? 8 : 4;

  template <bool>
  FXCAST_INLINE void multiply(const Block b, Sum (&sums)[kPanel][kPanel], Prefetcher& ahead) {
    for (int64_t row = 0; row < b.rows; row += kMostRows) {
      const int64_t rows = b.rows - row;
      const auto run = rows == 1   ? &multiply_rows<1>
                       : rows == 2 ? &multiply_rows<2>
                       : rows <= 4 ? &multiply_rows<4>
                                   : &multiply_rows<kMostRows>;
      Prefetcher none{};
      run(b, b.left + row * b.row_bytes, sums + row, row ? none : ahead);
    }
    if constexpr (Rule::kRightOffset != 0) subtract_offset(b, sums);
  }

  template <int kRows>
  static void multiply_rows(const Block b, const int8_t* rows, Sum (*sums)[kPanel], Prefetcher& ahead) {
    constexpr int kWidth = kRegister < 64 && kRows <= 2 ? 4 : 2;
    // An addition takes about as long as eight others take to start.
    constexpr int kChains = kRows * kWidth >= 8 ? 1 : 2;
    Prefetcher fetching = ahead;
    for (int column = 0; column < kPanel; column += kWidth * kColumns) {
      Sums held[kChains][kRows][kWidth] = {};
      for (int64_t step = 0; step < b.steps; ++step) {
        const int8_t *const left = rows + step * b.step_bytes, *const right = b.right + step * kStepBytes;
        for (int pair = 0; pair < 16; pair += 2) {
          fetching.step(8 * kPanel / (kWidth * kColumns));
#pragma GCC unroll 8
          for (int at = 0; at < 2 * Rule::kParts; ++at) {
            const int unit = pair + at / Rule::kParts, part = at % Rule::kParts;
            Sums columns[kWidth];
#pragma GCC unroll 4
            for (int v = 0; v < kWidth; ++v) {
              const int c = column + v * kColumns;
              const U32 units = read<U32>(right + c / 16 * kTileBytes + unit * kStep + c % 16 * 4);
              columns[v] = Sums(Rule::decode(units, part));
            }
#pragma GCC unroll 8
            for (int r = 0; r < kRows; ++r) {
              const Sums x = Sums(Rule::broadcast(left + r * b.row_bytes, unit, part));
#pragma GCC unroll 4
              for (int v = 0; v < kWidth; ++v) Rule::add(held[at % kChains][r][v], x, columns[v]);
            }
          }
        }
      }
#pragma GCC unroll 16
      for (int at = 0; at < kRows * kWidth; ++at) {
        const int r = at / kWidth, v = at % kWidth;
        const Sums sum = kChains == 1 ? held[0][r][v] : held[0][r][v] + held[kChains - 1][r][v];
        write(&sums[r][column + v * kColumns], sum);
      }
    }
    ahead = fetching;
  }

  // Sums wrap around, so this is right whenever the true sum fits.
  void subtract_offset(const Block b, Sum (&sums)[kPanel][kPanel]) {
    for (int64_t r = 0; offset_rows != b.left && r < b.rows; ++r) {
      I32 lanes{};
      for (int64_t step = 0; step < b.steps; ++step) {
        const I32 codes = read<I32>(b.left + r * b.row_bytes + step * b.step_bytes);
        Rule::add(lanes, codes, I32(Rule::decode(U32{}, 0)));
      }
      offsets[r] = 0;
      for (int lane = 0; lane < kColumns; ++lane) offsets[r] += lanes[lane];
    }
    offset_rows = b.left;
    for (int64_t r = 0; r < b.rows; ++r) {
      for (int c = 0; c < kPanel; c += kColumns) write(&sums[r][c], read<U32>(&sums[r][c]) - offsets[r]);
    }
  }

  const int8_t* offset_rows = nullptr;
  uint32_t offsets[kPanel];
};

// The rules in which one instruction multiplies whole units.
template <class SumType>
struct WholeUnits {
  using Sum = SumType;
  static constexpr int kParts = 1, kRightOffset = 0;

  static FXCAST_INLINE U32 decode(U32 units, int) { return units; }
  static FXCAST_INLINE U32 broadcast(const int8_t* row, int unit, int) {
    return U32{} + read<uint32_t>(row + 4 * unit);
  }
};

#ifdef FXCAST_AVX512

// VNNI takes one operand without a sign.
struct QuadDots : WholeUnits<int32_t> {
  static constexpr int kRightOffset = 128;

  static FXCAST_INLINE U32 decode(U32 units, int) { return units ^ 0x80808080; }
  static FXCAST_INLINE void add(I32& sum, I32 left, I32 right) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(right), "v"(left));
  }
};

struct PairDots : WholeUnits<float> {
  static FXCAST_INLINE void add(F32& sum, F32 left, F32 right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(right), "v"(left));
  }
};

#endif

#if defined(FXCAST_AVX2) || defined(FXCAST_AVX512)

// int8 without VNNI. The left bytes take on the right ones' signs, so no sum of a pair saturates.
struct BytePairs : WholeUnits<int32_t> {
  static FXCAST_INLINE void add(I32& sum, I32 left, I32 right) {
    sum += multiply_word_pairs(multiply_byte_pairs(byte_magnitudes(right), with_byte_signs(left, right)), I16{} + 1);
    keep_in_order(sum);
  }
};

#endif

FXCAST_INLINE I32 signed_byte(U32 units, int part) { return I32(units << (24 - 8 * part)) >> 24; }

// int8 on any CPU.
struct PlainIntegers {
  using Sum = int32_t;
  static constexpr int kParts = 4, kRightOffset = 0;

  static FXCAST_INLINE I32 decode(U32 units, int part) { return signed_byte(units, part); }
  static FXCAST_INLINE I32 broadcast(const int8_t* row, int unit, int part) {
    return I32{} + row[4 * unit + part];
  }
  static FXCAST_INLINE void add(I32& sum, I32 left, I32 right) { sum += left * right; }
};

}  // namespace fxcast
