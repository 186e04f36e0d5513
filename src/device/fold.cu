// Reductions on a GPU, giving the same bits as the host's kernels. It needs no header, so NVRTC alone compiles it.
// The tests also compile it for the host, after defining the CUDA keywords and the two half-precision conversions.

typedef unsigned long long u64;

// `Arguments::new` in kernels.rs numbers them in this order.
enum Op { Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor };

// Term i is `own` if i is `own_position`, and otherwise `others + i * stride`. Mirrors `Arguments` in kernels.rs.
struct Arguments {
  char* to;
  const char* own;
  const char* others;
  u64 stride, count;
  unsigned own_position, terms, divisor, op;
};

#ifdef __CUDACC__
__device__ float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

template <class To, class From>
__device__ To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
struct Integer {
  typedef T Stored;
  typedef T Wide;
  static __device__ T load(T value, Op) { return value; }
  static __device__ T combine(T a, T b, Op op) {
    switch (op) {
      case Prod: return (T)((u64)a * (u64)b);
      case Min: return a < b ? a : b;
      case Max: return a < b ? b : a;
      case BitAnd: return a & b;
      case BitOr: return a | b;
      case BitXor: return a ^ b;
      default: return (T)((u64)a + (u64)b);
    }
  }
  static __device__ T store(T total, Op, unsigned) { return total; }
};

template <class T, class Bits, Bits QuietNan>
struct Float {
  typedef T Stored;
  typedef T Wide;
  static __device__ T load(T value, Op) { return value; }
  // Returns the lesser value. NaN wins, and -0 is less than +0.
  static __device__ T least(T a, T b) {
    return same_bits<T>(same_bits<Bits>(a < b ? a : b) | same_bits<Bits>(b < a ? b : a));
  }
  static __device__ T combine(T a, T b, Op op) {
    switch (op) {
      case Prod: return a * b;
      case Min: return least(a, b);
      case Max: return -least(-a, -b);
      default: return a + b;
    }
  }
  static __device__ T store(T total, Op op, unsigned divisor) {
    if (op == Avg) total /= (T)divisor;
    return total != total ? same_bits<T>(QuietNan) : total;
  }
};

typedef Float<float, unsigned, 0x7fc00000u> F32;
typedef Float<double, u64, 0x7ff8000000000000ull> F64;

struct F16 : F32 {
  typedef unsigned short Stored;
  static __device__ float load(Stored bits, Op) { return half_to_float(bits); }
  static __device__ Stored store(float total, Op op, unsigned divisor) {
    total = F32::store(total, op, divisor);
    return total != total ? 0x7e00 : float_to_half(total);
  }
};

// bf16 has all of f32's range, so an average is scaled down, exactly, to keep its sum finite.
struct BF16 : F32 {
  typedef unsigned short Stored;
  static __device__ float load(Stored bits, Op op) {
    return same_bits<float>((unsigned)bits << 16) * (op == Avg ? 1.0f / 16384.0f : 1.0f);
  }
  static __device__ Stored store(float total, Op op, unsigned divisor) {
    if (op == Avg) total = total / (float)divisor * 16384.0f;
    unsigned bits = same_bits<unsigned>(F32::store(total, Sum, 1));
    return (Stored)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

// An 8-bit float, as in float8.rs. `Largest` has the bits of its largest finite value.
template <unsigned Mantissa, unsigned Bias, unsigned Largest, bool HasInfinity>
struct F8 : F32 {
  typedef unsigned char Stored;
  static const unsigned dropped = 23 - Mantissa, bias_gap = (127 - Bias) << Mantissa;
  // The value of the last bit of a subnormal, multiplied by 2 to the power `shift`.
  static __device__ float step(unsigned shift) { return same_bits<float>((128 + shift - Bias - Mantissa) << 23); }
  static __device__ float load(Stored bits, Op) {
    const unsigned magnitude = bits & 0x7f;
    unsigned wide = (magnitude + bias_gap) << dropped;
    if (magnitude >> Mantissa == 0) wide = same_bits<unsigned>((float)magnitude * step(0));
    if (magnitude > Largest) wide = HasInfinity && magnitude == Largest + 1 ? 0x7f800000u : 0x7fc00000u;
    return same_bits<float>(wide | (bits & 0x80u) << 24);
  }
  static __device__ Stored store(float total, Op op, unsigned divisor) {
    total = F32::store(total, op, divisor);
    if (total != total) return 0x7f;
    const unsigned bits = same_bits<unsigned>(total), magnitude = bits & 0x7fffffffu, limit = Largest + HasInfinity;
    unsigned rounded = ((magnitude + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped) - bias_gap;
    // The last bit of `step(23)` is worth one step, so the addition does the rounding.
    if (same_bits<float>(magnitude) < step(Mantissa))
      rounded = same_bits<unsigned>(same_bits<float>(magnitude) + step(23)) - same_bits<unsigned>(step(23));
    return (Stored)((rounded < limit ? rounded : limit) | (bits >> 24 & 0x80));
  }
};

typedef F8<3, 7, 0x7e, false> F8E4M3;
typedef F8<2, 15, 0x7b, true> F8E5M2;

__device__ u64 first_element() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ u64 threads_in_grid() { return (u64)gridDim.x * blockDim.x; }

template <class T>
__device__ T element(const Arguments& job, unsigned term, u64 at) {
  return ((const T*)(term == job.own_position ? job.own : job.others + term * job.stride))[at];
}

template <class Number>
__device__ void fold(const Arguments& job) {
  typedef typename Number::Stored Stored;
  const Op op = (Op)job.op;
  for (u64 at = first_element(); at < job.count; at += threads_in_grid()) {
    typename Number::Wide total = 0;
    for (unsigned term = 0; term < job.terms; term++) {
      typename Number::Wide value = Number::load(element<Stored>(job, term, at), op);
      total = term == 0 ? value : Number::combine(total, value, op);
    }
    ((Stored*)job.to)[at] = Number::store(total, op, job.divisor);
  }
}

// The true mean, truncated towards zero. The sum may need more than 64 bits, so it is kept as `high * 2^32 + low`, and
// its magnitude is divided one half after the other.
template <class T>
__device__ void average(const Arguments& job) {
  const long long half = 1ll << 32;
  for (u64 at = first_element(); at < job.count; at += threads_in_grid()) {
    long long high = 0, low = 0;
    for (unsigned term = 0; term < job.terms; term++) {
      const T value = element<T>(job, term, at);
      high += (long long)((u64)value >> 32) - (value < 0 ? half : 0);
      low += (unsigned)value;
    }
    const bool is_negative = high + (low >> 32) < 0;
    if (is_negative) high = -high, low = -low;
    const u64 upper = high + (low >> 32), lower = (upper % job.divisor) << 32 | (unsigned)low;
    const u64 magnitude = ((upper / job.divisor) << 32) + lower / job.divisor;
    ((T*)job.to)[at] = (T)(is_negative ? 0 - magnitude : magnitude);
  }
}

template <class T>
__device__ void fold_integers(const Arguments& job) {
  job.op == Avg ? average<T>(job) : fold<Integer<T>>(job);
}

#define KERNEL(name, function) \
  extern "C" __global__ void fold_##name(Arguments job) { function(job); }

KERNEL(i8, fold_integers<signed char>)
KERNEL(u8, fold_integers<unsigned char>)
KERNEL(i16, fold_integers<short>)
KERNEL(u16, fold_integers<unsigned short>)
KERNEL(i32, fold_integers<int>)
KERNEL(u32, fold_integers<unsigned>)
KERNEL(i64, fold_integers<long long>)
KERNEL(u64, fold_integers<u64>)
KERNEL(f16, fold<F16>)
KERNEL(bf16, fold<BF16>)
KERNEL(f32, fold<F32>)
KERNEL(f64, fold<F64>)
KERNEL(f8e4m3, fold<F8E4M3>)
KERNEL(f8e5m2, fold<F8E5M2>)
