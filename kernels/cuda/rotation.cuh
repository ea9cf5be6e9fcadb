// What the kernels that quantise share: the rotation of each 64 channels, which four lanes hold.
//
// A few channels of a trained network are far larger than the rest, and would take all of INT8's range. An orthogonal
// matrix spreads them over their neighbours, and the same one on the weights leaves each product as it was. Ours is the
// Hadamard matrix (J - 2I) x (J - 2I) x (J - 2I), where J is 4x4 ones. Its rows all have one sum, so it spreads a
// common mean too. backends/int8.py has the same.

#include "primitives.cuh"

constexpr float ROTATION_GAIN = 8;  // the matrix is not normalised here

// A thread's 16 neighbouring channels.
struct Channels {
  float at[16];

  Channels() = default;
  __device__ explicit Channels(const uint4 (&vectors)[2]) {
    UNROLL for (int i = 0; i < 16; ++i) at[i] = Floats(vectors[i / 8]).at[i % 8];
  }

  __device__ void pack_into(uint4 (&vectors)[2]) const {
    UNROLL for (int v = 0; v < 2; ++v) {
      const float* x = at + 8 * v;
      vectors[v] = {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
    }
  }

  __device__ void rotate() {
    UNROLL for (int stride = 1; stride <= 4; stride *= 4) {
      UNROLL for (int four = 0; four < 4; ++four) {
        float* x = at + four * (4 / stride);
        const float sum = (x[0] + x[stride]) + (x[2 * stride] + x[3 * stride]);
        UNROLL for (int i = 0; i < 4; ++i) x[i * stride] = fmaf(-2, x[i * stride], sum);
      }
    }
    UNROLL for (float& x : at) x = fmaf(-2, x, sum_over_lanes<4>(x));
  }

  // After rotating. That gives all values a NaN that any had, and then the scale passes it on to the output.
  __device__ float peak() const {
    float largest = at[0] == at[0] ? fabsf(at[0]) : INFINITY;
    UNROLL for (int i = 1; i < 16; ++i) largest = fmaxf(largest, fabsf(at[i]));
    return largest;
  }

  __device__ uint4 quantised(float gain) const {
    return {pack_int8(at, gain), pack_int8(at + 4, gain), pack_int8(at + 8, gain), pack_int8(at + 12, gain)};
  }
};

constexpr float SMALLEST_PEAK = 1e-30f;  // so that zeros have a scale too
