// What the kernels that quantise share: the rotation of each 64 channels, which four lanes hold.
//
// A few channels of a trained network are far larger than the rest, and would take all of INT8's range. An orthogonal
// matrix spreads them over their neighbours, and the same one on the weights leaves each product as it was. Ours is the
// Hadamard matrix (J - 2I) x (J - 2I) x (J - 2I), where J is 4x4 ones. Its rows all have one sum, so it spreads a
// common mean too. backends/int8.py has the same.

#include "primitives.cuh"

constexpr float ROTATION_GAIN = 8;  // the matrix is not normalised here

// Where a lane's two vectors lie among the 64 inputs. Its 16 outputs are neighbours.
__device__ inline int input_channel(int vector) { return 32 * vector + 8 * (threadIdx.x % 4); }

struct Channels {
  float at[16];

  Channels() = default;
  __device__ explicit Channels(const uint4 (&vectors)[2]) {
    UNROLL for (int i = 0; i < 16; ++i) at[i] = Floats(vectors[i / 8]).at[i % 8];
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

// The same in fp16, whatever the model's type, for values that a norm bounds. It takes a third of the instructions.

__device__ inline u32 pack_fp16(float low, float high) {
#if BFLOAT16
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return pack(low, high);
#endif
}

__device__ inline float2 unpack_fp16(u32 pair) {
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

// Of two pixels, as pairs of channels. The tensor cores take the factors within a run of four and across the lanes.
__device__ inline void rotate(u32 (&upper)[8], u32 (&lower)[8]) {
  constexpr u32 ONES = 0x3c003c00, MINUS_TWOS = 0xc000c000;
  const int lane = threadIdx.x % 32;
  const u32 plain = ONES ^ (lane % 4 == lane / 8 ? 0x80008000 : 0), crossed = plain ^ (lane / 4 % 2 ? 0x80000000 : 0x8000);
  UNROLL for (int run = 0; run < 8; run += 2) {
    const u32 a[4] = {upper[run], lower[run], upper[run + 1], lower[run + 1]};
    UNROLL for (int j = 0; j < 2; ++j) {
      upper[run + j] = lower[run + j] = 0;
      UNROLL for (int k = 0; k < 2; ++k)
        asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
            : "+r"(upper[run + j]), "+r"(lower[run + j]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(j == k ? crossed : plain));
    }
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    u32* x = (i / 2 ? lower : upper) + i % 2;
    const u32 sum = add_pairs(add_pairs(x[0], x[2]), add_pairs(x[4], x[6]));
    UNROLL for (int run = 0; run < 8; run += 2) x[run] = fma_pairs(x[run], MINUS_TWOS, sum);
  }
}
