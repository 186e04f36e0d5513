// The library's CUDA kernels, compiled from the same source for the host, as a grid of one thread.
#include <cstring>

#define __device__
#define __global__

static const struct { unsigned x; } blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};

static float half_to_float(unsigned short bits) {
  _Float16 value;
  memcpy(&value, &bits, 2);
  return value;
}

static unsigned short float_to_half(float value) {
  _Float16 half = value;
  unsigned short bits;
  memcpy(&bits, &half, 2);
  return bits;
}

#include "../../src/device/fold.cu"
