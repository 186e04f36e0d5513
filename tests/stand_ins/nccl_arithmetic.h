// The stand-in NCCL's reductions.
#pragma once
#include <nccl.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

struct Bf16 {
  unsigned short bits;
  Bf16(float value = 0) {
    unsigned wide;
    memcpy(&wide, &value, 4);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    unsigned wide = unsigned(bits) << 16;
    float value;
    return memcpy(&value, &wide, 4), value;
  }
};

// As with CUDA's own types, a value that is too large becomes the largest finite one, even if it is an infinity.
template <int Mantissa, int Bias, int Largest>
struct Fp8 {
  unsigned char bits = 0;
  static float magnitude(int code) {
    int exponent = code >> Mantissa, fraction = code % (1 << Mantissa);
    return std::ldexp(float(exponent ? fraction + (1 << Mantissa) : fraction), (exponent ? exponent : 1) - Bias - Mantissa);
  }
  Fp8(float value = 0) {
    auto rounds_higher = [&] {
      float middle = (magnitude(bits) + magnitude(bits + 1)) / 2;
      return std::fabs(value) > middle || (std::fabs(value) == middle && bits % 2);
    };
    while (bits < Largest && rounds_higher()) bits++;
    bits = std::isnan(value) ? 0x7f : bits | std::signbit(value) << 7;
  }
  operator float() const {
    int code = bits & 0x7f;
    float value = code <= Largest ? magnitude(code) : Mantissa == 2 && code == Largest + 1 ? INFINITY : NAN;
    return bits >> 7 ? -value : value;
  }
};

template <class T, class Wide>
void scale(char* values, size_t bytes, const char* factor) {
  for (T* value = (T*)values; value != (T*)(values + bytes); value++) *value = T(Wide(*value) * Wide(*(const T*)factor));
}

template <class T, class Wide>
void reciprocal(char* to, int ranks) {
  *(T*)to = T(Wide(1.0 / ranks));
}

// Reduces from the last rank down, rounds at every step, and skips NaN in min and max.
template <class T, class Wide>
void reduce(char* to, const char* all, size_t bytes, int ranks, ncclRedOp_t op) {
  for (size_t at = 0; at < bytes / sizeof(T); at++) {
    T total = ((const T*)(all + (ranks - 1) * bytes))[at];
    for (int rank = ranks - 2; rank >= 0; rank--) {
      T next = ((const T*)(all + rank * bytes))[at];
      if (op == ncclMin || op == ncclMax) {
        if (total != total || (op == ncclMin ? next < total : next > total)) total = next;
      } else {
        total = T(op == ncclProd ? Wide(total) * Wide(next) : Wide(total) + Wide(next));
      }
    }
    if constexpr (std::is_integral_v<T>) total /= T(op == ncclAvg ? ranks : 1);
    ((T*)to)[at] = total;
  }
}

struct Arithmetic {
  size_t size;
  decltype(&::reduce<float, float>) reduce;
  decltype(&::scale<float, float>) scale;
  decltype(&::reciprocal<float, float>) reciprocal;
};

template <class T, class Wide>
constexpr Arithmetic arithmetic{sizeof(T), reduce<T, Wide>, scale<T, Wide>, reciprocal<T, Wide>};

// This table is indexed by ncclDataType_t.
constexpr Arithmetic BY_TYPE[] = {arithmetic<int8_t, uint64_t>,   arithmetic<uint8_t, uint64_t>, arithmetic<int32_t, uint64_t>,
                                  arithmetic<uint32_t, uint64_t>, arithmetic<int64_t, uint64_t>, arithmetic<uint64_t, uint64_t>,
                                  arithmetic<_Float16, float>,    arithmetic<float, float>,      arithmetic<double, double>,
                                  arithmetic<Bf16, float>,        arithmetic<Fp8<3, 7, 0x7e>, float>,
                                  arithmetic<Fp8<2, 15, 0x7b>, float>};
