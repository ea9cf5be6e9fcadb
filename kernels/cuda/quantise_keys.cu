// Attention's keys in INT8, as in SageAttention. A block takes one head of 64 keys, which get one scale.
//
// Keys have a large part in common, which would take most of the range. Subtracting any one vector from all of them
// changes no softmax, so the mean of a few, which each block can work out by itself, does as well as the true mean.
//
// Defined by the host: HEAD (its size). A head is padded with zeros to a multiple of 16.

#include "primitives.cuh"

struct Arguments {
  const half* input;  // [batch, keys, heads * HEAD]
  char* output;       // [batch, keys, heads * padded head]
  float* scales;      // [batch, heads, tiles of 64 keys]
  long long batch_stride;
  int token_stride;
  int keys;
};

constexpr int VECTORS = 2 * ceil_div(HEAD, 16), THREADS = 16 * VECTORS, SAMPLES = 16;

extern "C" __global__ void __launch_bounds__(THREADS) quantise_keys(const __grid_constant__ Arguments p) {
  __shared__ uint4 samples[SAMPLES][VECTORS];
  __shared__ float peaks[THREADS / 32];
  const int vector = threadIdx.x % VECTORS, row = threadIdx.x / VECTORS;
  const auto key = [&](int i) { return 64 * blockIdx.x + 16 * i + row; };
  const auto load = [&](int token) {
    const half* source = p.input + blockIdx.z * p.batch_stride + (long long)token * p.token_stride + blockIdx.y * HEAD;
    return 8 * vector < HEAD ? load_vector(source + 8 * vector) : uint4{};
  };
  wait_for_predecessor();
  start_successor();
  uint4 held[4];
  UNROLL for (int i = 0; i < 4; ++i) held[i] = load(min(key(i), p.keys - 1));
  samples[row][vector] = load((row + 1) * (p.keys - 1) / (SAMPLES + 1));  // an odd count, to miss an image's one column
  __syncthreads();

  float sums[8] = {}, peak = 1e-30f;
  UNROLL for (int i = 0; i < 8 * SAMPLES; ++i) sums[i % 8] += Floats(samples[i / 8][vector]).at[i % 8];
  Floats x[4];
  UNROLL for (int i = 0; i < 32; ++i) {
    x[i / 8].at[i % 8] = fmaf(sums[i % 8], -1.f / SAMPLES, Floats(held[i / 8]).at[i % 8]);
    peak = fmaxf(peak, fabsf(x[i / 8].at[i % 8]));
  }
  peak = max_over_lanes<32>(peak);
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  UNROLL for (float other : peaks) peak = fmaxf(peak, other);

  const float gain = 127 * reciprocal(peak);
  UNROLL for (int i = 0; i < 4; ++i) {
    uint2* output = reinterpret_cast<uint2*>(p.output) + ((u64(blockIdx.z) * p.keys + key(i)) * gridDim.y + blockIdx.y) * VECTORS;
    if (key(i) < p.keys) output[vector] = {pack_int8(x[i].at, gain), pack_int8(x[i].at + 4, gain)};
  }
  if (threadIdx.x == 0) p.scales[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = peak * (1.f / 127);
}
