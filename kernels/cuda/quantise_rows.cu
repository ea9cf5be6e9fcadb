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

using Row = u32[HELD][8];  // a lane's pairs of channels

__device__ int channel(int i) { return 16 * (i * LANES + threadIdx.x % LANES); }
__device__ bool exists(int i) { return CHANNELS % (16 * LANES) == 0 || channel(i) < CHANNELS; }

__device__ void load_row(Row& row, const half* source) {
  UNROLL for (int i = 0; i < 2 * HELD; ++i) {
    const uint4 vector = exists(i / 2) ? load_vector(source + channel(i / 2) / 64 * 64 + input_channel(i % 2)) : uint4{};
    u32* pairs = row[i / 2] + i % 2 * 4;
    pairs[0] = vector.x, pairs[1] = vector.y, pairs[2] = vector.z, pairs[3] = vector.w;
  }
}

// Leaves the row in fp16.
__device__ void normalise(Row& row, const Row& weights, float eps) {
  const auto average = [](float2 sums) { return sum_over_lanes<WARP_LANES>(sums.x + sums.y) * (1.f / CHANNELS); };
  float2 x[8 * HELD], sums = {}, squares = {};
  UNROLL for (int i = 0; i < 8 * HELD; ++i) x[i] = unpack(row[i / 8][i % 8]), sums.x += x[i].x, sums.y += x[i].y;
  const float mean = average(sums);
  UNROLL for (int i = 0; i < 8 * HELD; ++i) {
    const float shift = exists(i / 8) ? mean : 0;
    x[i].x -= shift, x[i].y -= shift, squares.x += x[i].x * x[i].x, squares.y += x[i].y * x[i].y;
  }
  const float inverse = rsqrtf(average(squares) + eps);
  UNROLL for (int i = 0; i < 8 * HELD; ++i) row[i / 8][i % 8] = fma_pairs(pack_fp16(x[i].x * inverse, x[i].y * inverse), weights[i / 8][i % 8], 0);
}

extern "C" __global__ void __launch_bounds__(THREADS) quantise_rows(const __grid_constant__ Arguments p) {
  const int row = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  Row weights, held;
  if (NORMALISE) load_row(weights, p.weight);
  UNROLL for (int i = 0; NORMALISE && BFLOAT16 && i < 8 * HELD; ++i) {
    const float2 pair = unpack(weights[i / 8][i % 8]);
    weights[i / 8][i % 8] = pack_fp16(pair.x, pair.y);
  }
  wait_for_predecessor();
  start_successor();
  load_row(held, p.input + u64(min(row, p.rows - 1)) * CHANNELS);
  if (NORMALISE) normalise(held, weights, p.eps);

  Channels x[HELD];
  float peak = 1e-30f;  // so that zeros have a scale too
  UNROLL for (int i = 0; i < HELD; ++i) x[i].rotate<NORMALISE>(held[i]), peak = fmaxf(peak, x[i].peak());
  peak = max_over_row(peak);
  if (row >= p.rows) return;
  const float gain = 127 * reciprocal(peak);
  UNROLL for (int i = 0; i < HELD; ++i)
    if (exists(i)) *reinterpret_cast<uint4*>(p.output + u64(row) * CHANNELS + channel(i)) = x[i].quantised(gain);
  if (threadIdx.x % LANES == 0) p.scales[row] = peak * (1 / (127 * ROTATION_GAIN));
}
