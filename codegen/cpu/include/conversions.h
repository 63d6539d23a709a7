// Each format's conversions from and to fp32, a vector at a time.
//
// `encode<From>` may assume that its values are those of the format From, and skip the rounding
// that they cannot need. No result depends on arithmetic with fp32 subnormals, so flush-to-zero
// changes none.
#pragma once

#include "simd.h"

namespace fxcast {

// Drops the lowest bits, rounding to nearest with ties to even.
template <int kDropped, class Vector>
FXCAST_INLINE Vector shift_to_even(Vector x) {
  return (x + ((1 << (kDropped - 1)) - 1) + ((x >> kDropped) & 1)) >> kDropped;
}

// Keeps kMantissa bits, and sets the last of them if any below was set. A later rounding to at
// least two bits fewer then gives what a single rounding would have.
template <int kMantissa, class From>
FXCAST_INLINE Floats round_to_odd(Floats x) {
  if (From::kMantissa <= kMantissa) return x;
  constexpr uint32_t kBelow = (1 << (23 - kMantissa)) - 1;
  const auto round = [](U32 bits) { return F32((bits | ((bits & kBelow) + kBelow)) & ~kBelow); };
  return {round(U32(x.low)), round(U32(x.high))};
}

struct fp32 {
  using Element = float;
  using Vector = Floats;
  static constexpr int kMantissa = 23;

  static FXCAST_INLINE Floats decode(Floats x) { return x; }

  template <class From>
  static FXCAST_INLINE Floats encode(Floats x) {
    return x;
  }
};

struct bf16 {
  using Element = uint16_t;
  using Vector = U16;
  static constexpr int kMantissa = 7, kBias = 127;

  static FXCAST_INLINE Floats decode(U16 code) { return above_zeros(code); }

  template <class From>
  static FXCAST_INLINE U16 encode(Floats x) {
    if (From::kMantissa <= kMantissa) return narrow(U32(x.low) >> 16, U32(x.high) >> 16);
    const auto round = [](F32 value) {
      const U32 bits = U32(value);
      return ((bits + 0x7fff + ((bits >> 16) & 1)) | nan_mask(value)) >> 16;
    };
    return narrow(round(x.low), round(x.high));
  }
};

#ifndef FXCAST_HARDWARE_FP16

FXCAST_INLINE F32 from_fp16(HalfU16 code) {
  const U32 bits = __builtin_convertvector(code, U32);
  const I32 magnitude = I32(bits & 0x7fff);
  const I32 normal = (magnitude << 13) + ((127 - 15) << 23);
  const I32 subnormal = I32(__builtin_convertvector(magnitude, F32) * 0x1p-24f);
  const I32 finite = magnitude < 0x0400 ? subnormal : normal;
  const I32 special = (magnitude >= 0x7c00) & 0x7f800000;
  return F32(U32(finite | special) | ((bits & 0x8000) << 16));
}

FXCAST_INLINE HalfU16 to_fp16(F32 x) {
  constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
  const F32 magnitude = lesser(F32(U32(x) & 0x7fffffff), F32{} + 0x1p16f);
  const U32 exponent = U32(greater(magnitude, F32{} + 0x1p-14f)) & 0x7f800000;
  // In a number 2^13 times as large, fp32's last place is fp16's. Adding one makes the FPU do the
  // rounding, for subnormals too, and leaves the significand in the lowest bits.
  const U32 shifter = exponent + (13 << 23);
  const U32 significand = U32(magnitude + F32(shifter)) - shifter;
  const U32 code = significand + ((exponent - kSmallestNormal) >> 13);
  return __builtin_convertvector(code | (nan_mask(x) >> 17) | ((U32(x) >> 16) & 0x8000), HalfU16);
}

#endif

struct fp16 {
  using Element = uint16_t;
  using Vector = U16;
  static constexpr int kMantissa = 10, kBias = 15;

  static FXCAST_INLINE Floats decode(U16 code) {
    return {from_fp16(low_half(code)), from_fp16(high_half(code))};
  }

  template <class From>
  static FXCAST_INLINE U16 encode(Floats x) {
    return join(to_fp16(x.low), to_fp16(x.high));
  }
};

// An e5m2 code is the upper byte of the same number in fp16.
struct e5m2 {
  using Element = uint8_t;
  using Vector = HalfU8;
  static constexpr int kMantissa = 2, kBias = 15;
  static constexpr uint8_t kLargestCode = 0x7b, kOverflowCode = 0x7c;
  static constexpr float kLargest = 57344;

  static FXCAST_INLINE Floats decode(HalfU8 code) { return fp16::decode(sign_extend(code) << 8); }

  template <class From>
  static FXCAST_INLINE HalfU8 encode(Floats x) {
    // fp16 holds 7 bits of mantissa exactly down to 2^-17, below which e5m2 has only zero.
    U16 half = fp16::encode<From>(round_to_odd<7, From>(x));
    // Keeps the largest NaNs, positive and then negative, from rounding up into the sign.
    half = U16(lesser(I16(half), I16{} + 0x7f00));
    half = lesser(half, U16{} + 0xff00);
    return narrow(shift_to_even<8>(half));
  }
};

// Under a fifth exponent bit of zero, an e4m3 code is the fp16 number 256 times smaller.
// Whether overflow saturates or gives NaN depends on the release of torch.
template <bool kSaturates>
struct basic_e4m3 {
  using Element = uint8_t;
  using Vector = HalfU8;
  static constexpr int kMantissa = 3, kBias = 7;
  static constexpr uint8_t kLargestCode = 0x7e, kOverflowCode = kSaturates ? 0x7e : 0x7f;
  static constexpr float kLargest = 448;

  static FXCAST_INLINE Floats decode(HalfU8 code) {
    const U16 half = (sign_extend(code) << 7) & 0xbfff;
    const U16 nan = (half + 0x0080) & 0x4000;  // Only NaN's seven ones carry that far.
    return fp16::decode(half | nan) * 256.0f;
  }

  template <class From>
  static FXCAST_INLINE HalfU8 encode(Floats x) {
    constexpr int16_t kLimit = kOverflowCode << 7;
    // fp16 holds 6 bits of mantissa exactly down to 2^-18, below which e4m3 has only zero.
    const U16 half = fp16::encode<From>(round_to_odd<6, From>(x) * 0x1p-8f);
    const I16 magnitude = I16(half & 0x7fff);
    U16 code = shift_to_even<7>(U16(lesser(magnitude, I16{} + kLimit)));
    if (kSaturates) code -= U16(magnitude > 0x7c00);  // NaN is one more than the limit.
    return narrow(code | ((half >> 8) & 0x80));
  }
};

template <class Format, class From>
FXCAST_INLINE Floats round_to(Floats x) {
  return Format::decode(Format::template encode<From>(x));
}

// Loads and stores touch the first `lanes` elements only, and need no alignment unless they stream.

template <class Format>
FXCAST_INLINE Floats load(const typename Format::Element* source, int lanes, int64_t ahead = 4096) {
  prefetch_ahead<typename Format::Vector>(source, ahead);
  if (lanes == kLanes) return Format::decode(read<typename Format::Vector>(source));
  typename Format::Element padded[kLanes] = {};
  __builtin_memcpy(padded, source, lanes * sizeof *source);
  return Format::decode(read<typename Format::Vector>(padded));
}

template <class Format>
FXCAST_INLINE void store_code(typename Format::Element* target, int lanes,
                              typename Format::Vector code, bool streams = false) {
  if (lanes == kLanes) return put(target, code, streams);
  typename Format::Element padded[kLanes];
  write(padded, code);
  __builtin_memcpy(target, padded, lanes * sizeof *target);
}

template <class Format, class From>
FXCAST_INLINE void store(typename Format::Element* target, int lanes, Floats x,
                         bool streams = false) {
  store_code<Format>(target, lanes, Format::template encode<From>(x), streams);
}

// One element, in every lane.
template <class Format>
FXCAST_INLINE Floats broadcast(const typename Format::Element* source) {
  if constexpr (sizeof *source == sizeof(float)) {
    return constant(read<uint32_t>(source));
  } else {
    return Format::decode(typename Format::Vector{} + *source);
  }
}

}  // namespace fxcast
