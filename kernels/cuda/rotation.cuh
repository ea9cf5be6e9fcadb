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

// The tensor cores take the factors within a run of four channels and across the lanes. This is a lane's part of that
// matrix, from a pair of channels to the same pair of the run or to the other.
__device__ inline u32 signs(u32 ones, bool same_pair) {
  const int lane = threadIdx.x % 32;
  return ones ^ (lane % 4 == lane / 8 ? 0x80008000 : 0) ^ (!same_pair ? 0 : lane / 4 % 2 ? 0x80000000 : 0x8000);
}

constexpr u32 FP16_ONES = 0x3c003c00;

// A lane's 16 channels, rotated.
struct Channels {
  float at[16];

  // From pairs in the model's type, or else in FP16.
  template <bool FP16>
  __device__ void rotate(const u32 (&pairs)[8]) {
    UNROLL for (int i = 0; i < 4; ++i) {
      float sums[4] = {};
      UNROLL for (int k = 0; k < 2; ++k) {
        const u32 a[2] = {pairs[i / 2 * 2 + k], pairs[i / 2 * 2 + k + 4]}, b = signs(FP16 ? FP16_ONES : ONES, i % 2 == k);
        if (!FP16) half_mma(sums, a, b);
        else asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
      }
      UNROLL for (int j = 0; j < 4; ++j) at[j / 2 * 8 + 2 * i + j % 2] = sums[j];
    }
    UNROLL for (int first = 0; first < 4; ++first) {
      float* x = at + first;
      const float sum = (x[0] + x[4]) + (x[8] + x[12]);
      UNROLL for (int run = 0; run < 16; run += 4) x[run] = fmaf(-2, x[run], sum);
    }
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

// Values that a norm bounds are in fp16, whatever the model's type.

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

// Of two pixels, as pairs of channels, with sums in fp16 too.
__device__ inline void rotate(u32 (&upper)[8], u32 (&lower)[8]) {
  constexpr u32 MINUS_TWOS = 0xc000c000;
  UNROLL for (int run = 0; run < 8; run += 2) {
    const u32 a[4] = {upper[run], lower[run], upper[run + 1], lower[run + 1]};
    UNROLL for (int j = 0; j < 2; ++j) {
      upper[run + j] = lower[run + j] = 0;
      UNROLL for (int k = 0; k < 2; ++k)
        asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
            : "+r"(upper[run + j]), "+r"(lower[run + j]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(signs(FP16_ONES, j == k)));
    }
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    u32* x = (i / 2 ? lower : upper) + i % 2;
    const u32 sum = add_pairs(add_pairs(x[0], x[2]), add_pairs(x[4], x[6]));
    UNROLL for (int run = 0; run < 8; run += 2) x[run] = fma_pairs(x[run], MINUS_TWOS, sum);
  }
}
