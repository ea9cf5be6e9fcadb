// The input of a linear layer in INT8: any LayerNorm, the rotation, and a scale for each row.
// Defined by the host: CHANNELS, LANES (a power of two from 4, for each row), THREADS, and NORMALISE as 0 or 1.

#include "rotation.cuh"

struct Arguments {
  const half* input;
  const half* weight;  // the norm's. Its bias is part of the layer's
  char* output;
  float* scales;
  int rows;
  float eps;
};

constexpr int HELD = ceil_div(CHANNELS, 16 * LANES), WARP_LANES = LANES < 32 ? LANES : 32, ROW_WARPS = LANES / WARP_LANES;
static_assert(!NORMALISE || ROW_WARPS == 1);

__device__ float max_over_row(float x) {
  x = max_over_lanes<WARP_LANES>(x);
  if (ROW_WARPS == 1) return x;
  __shared__ float peaks[THREADS / 32];
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = x;
  __syncthreads();
  UNROLL for (int i = 0; i < ROW_WARPS; ++i) x = fmaxf(x, peaks[threadIdx.x / LANES * ROW_WARPS + i]);
  return x;
}

extern "C" __global__ void __launch_bounds__(THREADS) quantise_rows(const __grid_constant__ Arguments p) {
  const int row = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  const auto channel = [](int i) { return 16 * (i * LANES + threadIdx.x % LANES); };
  const auto exists = [&](int i) { return CHANNELS % (16 * LANES) == 0 || channel(i) < CHANNELS; };
  const auto load_row = [&](uint4 (&vectors)[HELD][2], const half* source) {
    UNROLL for (int i = 0; i < 2 * HELD; ++i) vectors[i / 2][i % 2] = exists(i / 2) ? load_vector(source + channel(i / 2) / 64 * 64 + input_channel(i % 2)) : uint4{};
  };

  uint4 weights[HELD][2], held[HELD][2];
  if (NORMALISE) load_row(weights, p.weight);
  wait_for_predecessor();
  start_successor();
  load_row(held, p.input + u64(min(row, p.rows - 1)) * CHANNELS);
  Channels x[HELD];
  UNROLL for (int i = 0; i < HELD; ++i) x[i] = Channels(held[i]);

  float inverse_spread = 1;  // it goes into the scale
  if (NORMALISE) {
    const auto average = [](const float (&v)[4]) { return sum_over_lanes<WARP_LANES>((v[0] + v[1]) + (v[2] + v[3])) * (1.f / CHANNELS); };
    float sums[4] = {}, squares[4] = {};
    UNROLL for (int i = 0; i < 16 * HELD; ++i) sums[i % 4] += x[i / 16].at[i % 16];
    const float mean = average(sums);
    UNROLL for (int i = 0; i < HELD; ++i) {
      const Channels weight(weights[i]);
      UNROLL for (int c = 0; c < 16; ++c) {
        const float offset = x[i].at[c] - (exists(i) ? mean : 0);
        squares[c % 4] += offset * offset, x[i].at[c] = offset * weight.at[c];
      }
    }
    inverse_spread = rsqrtf(average(squares) + p.eps);
  }

  float peak = 1e-30f;  // so that zeros have a scale too
  UNROLL for (Channels& part : x) part.rotate(), peak = fmaxf(peak, part.peak());
  peak = max_over_row(peak);
  if (row >= p.rows) return;
  const float gain = 127 * reciprocal(peak);
  UNROLL for (int i = 0; i < HELD; ++i)
    if (exists(i)) *reinterpret_cast<uint4*>(p.output + u64(row) * CHANNELS + channel(i)) = x[i].quantised(gain);
  if (threadIdx.x % LANES == 0) p.scales[row] = peak * inverse_spread * (1 / (127 * ROTATION_GAIN));
}
