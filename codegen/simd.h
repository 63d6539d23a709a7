// Vectors, and the few operations on them that depend on the instruction set.
//
// Arithmetic uses the vector extensions of GCC and Clang, so it is written once. The rest is named
// by instruction, because <immintrin.h> takes longer to parse than a kernel takes to compile.
#pragma once

#include <stdint.h>

#define FXCAST_INLINE inline __attribute__((always_inline))

namespace fxcast {

#if defined(FXCAST_AVX512)
constexpr int kLanes = 16;
#elif defined(FXCAST_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

template <class To, class From>
FXCAST_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// All ones in the lanes that hold NaN.
FXCAST_INLINE Words nan_mask(Floats x) { return Words(x != x); }

#if defined(FXCAST_AVX2) || defined(FXCAST_AVX512)
#define FXCAST_HARDWARE_FP16

// Each of these instructions takes its width from its operands.

FXCAST_INLINE Halves sign_extend(Bytes bytes) {
  Halves halves;
  asm("vpmovsxbw %1, %0" : "=x"(halves) : "x"(bytes));
  return halves;
}

FXCAST_INLINE Words zero_extend(Halves halves) {
  Words words;
  asm("vpmovzxwd %1, %0" : "=v"(words) : "v"(halves));
  return words;
}

FXCAST_INLINE Floats hardware_decode_fp16(Halves halves) {
  Floats floats;
  asm("vcvtph2ps %1, %0" : "=v"(floats) : "v"(halves));
  return floats;
}

FXCAST_INLINE Halves hardware_encode_fp16(Floats floats) {
  Halves halves;
  asm("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(floats));  // 0: to nearest, ties to even
  return halves;
}

#else

FXCAST_INLINE Halves sign_extend(Bytes bytes) {
  return (__builtin_convertvector(bytes, Halves) ^ 0x80) - 0x80;
}

FXCAST_INLINE Words zero_extend(Halves halves) { return __builtin_convertvector(halves, Words); }

#endif

#if defined(FXCAST_AVX2)

// AVX2 has no narrowing move: pick bytes within each 128-bit half, and then join the halves.
template <class Narrow>
FXCAST_INLINE Narrow pick(Words words, Words bytes_of_half, Words words_of_whole) {
  asm("vpshufb %2, %1, %0" : "=x"(words) : "x"(words), "x"(bytes_of_half));
  asm("vpermd %1, %2, %0" : "=x"(words) : "x"(words), "x"(words_of_whole));
  Narrow narrow;
  __builtin_memcpy(&narrow, &words, sizeof narrow);
  return narrow;
}

FXCAST_INLINE Halves high_halves(Words words) {
  constexpr uint32_t first = 0x07060302, second = 0x0f0e0b0a;
  return pick<Halves>(words, Words{first, second, 0, 0, first, second}, Words{0, 1, 4, 5});
}

FXCAST_INLINE Bytes low_bytes(Words words) {
  return pick<Bytes>(words, Words{} + 0x0c080400, Words{0, 4});
}

#else

FXCAST_INLINE Halves high_halves(Words words) {
  return __builtin_convertvector(words >> 16, Halves);
}

FXCAST_INLINE Bytes low_bytes(Words words) { return __builtin_convertvector(words, Bytes); }

#endif

FXCAST_INLINE Floats constant(uint32_t bits) { return Floats(Words{} + bits); }

// As torch.minimum and torch.maximum: NaN if either operand is.
FXCAST_INLINE Floats minimum(Floats a, Floats b) {
  return Floats(Words(a < b ? a : b) | nan_mask(a));
}

FXCAST_INLINE Floats maximum(Floats a, Floats b) {
  return Floats(Words(a > b ? a : b) | nan_mask(a));
}

}  // namespace fxcast
