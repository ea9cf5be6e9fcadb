// The input of a 3x3 convolution in INT8: a GroupNorm's gains and offsets, SiLU, the rotation, and a scale for each cell.
//
// All that an integer sum adds up must have one scale. So each cell of 8x8 outputs gets a halo tile of its own, the cell
// and its rim, and a pixel on an edge is stored again for each neighbour. A block takes 64 channels of one halo tile.
// The blocks of a tile tell each other their peaks through global memory, and wait until all have. They are neighbours
// in the grid, so they start together, and the host makes sure that they fit on the GPU at once.
//
// It always follows group_norm.cu with AFFINE, which also clears the peaks. Defined by the host: THREADS and BLOCKS_PER_SM.

#include "rotation.cuh"

struct Arguments {
  const half* inputs[2];  // side by side
  const float* affine;    // [images, channels, 2]
  float* peaks;           // [cells, channels / 64]
  char* output;           // [cells, 10, 10, channels]
  float* scales;          // [cells]
  int first_channels;
  int channels;
  int height;
  int width;
  Divisor cells_x;
};

constexpr int PASS_PIXELS = THREADS / 4, PASSES = ceil_div(100, PASS_PIXELS);

// The largest of all the tile's blocks' peaks. One of zero has not arrived yet.
__device__ float share_peak(volatile float* peaks, float peak) {
  __shared__ float warps[THREADS / 32], all;
  peak = max_over_lanes<32>(peak);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = peak;
  __syncthreads();
  if (threadIdx.x < 32) {
    UNROLL for (float other : warps) peak = fmaxf(peak, other);
    if (threadIdx.x == 0) peaks[blockIdx.x] = peak;
    __syncwarp();
    for (int block = threadIdx.x; block < gridDim.x; block += 32) {
      float theirs = peak;
      while (block != blockIdx.x && (theirs = peaks[block]) == 0) {}
      peak = fmaxf(peak, theirs);
    }
    peak = max_over_lanes<32>(peak);
    if (threadIdx.x == 0) all = peak;
  }
  __syncthreads();
  return all;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) quantise_cells(const __grid_constant__ Arguments p) {
  const int channel = 64 * blockIdx.x + 16 * (threadIdx.x % 4), cell = blockIdx.z * gridDim.y + blockIdx.y;
  const bool first = channel < p.first_channels;
  const int input_channels = first ? p.first_channels : p.channels - p.first_channels;
  const half* input = (first ? p.inputs[0] + channel : p.inputs[1] + (channel - p.first_channels)) + u64(blockIdx.z) * p.height * p.width * input_channels;
  const auto pixel = [](int pass) { return pass * PASS_PIXELS + threadIdx.x / 4; };

  // The inputs need no wait: the kernel before this one had waited for them before it let this one start.
  uint4 held[PASSES][2] = {};
  bool inside[PASSES];
  UNROLL for (int pass = 0; pass < PASSES; ++pass) {
    const u32 y = blockIdx.y / p.cells_x * 8 + pixel(pass) / 10 - 1, x = blockIdx.y % p.cells_x * 8 + pixel(pass) % 10 - 1;
    inside[pass] = pixel(pass) < 100 && y < p.height && x < p.width;
    UNROLL for (int v = 0; v < 2; ++v)
      if (inside[pass]) held[pass][v] = __ldcg(reinterpret_cast<const uint4*>(input + u64(y * p.width + x) * input_channels) + v);
  }
  wait_for_predecessor();
  start_successor();

  const float4* affine = reinterpret_cast<const float4*>(p.affine) + (blockIdx.z * p.channels + channel) / 2;
  float peak = SMALLEST_PEAK;
  UNROLL for (int pass = 0; pass < PASSES; ++pass) {
    if (!__any_sync(ALL_LANES, inside[pass])) continue;
    Channels x(held[pass]);
    UNROLL for (int c = 0; c < 16; c += 2) {
      const float4 pair = affine[c / 2];
      x.at[c] = silu(x.at[c] * pair.x + pair.y), x.at[c + 1] = silu(x.at[c + 1] * pair.z + pair.w);
    }
    x.rotate();
    if (inside[pass]) peak = fmaxf(peak, x.peak()), x.pack_into(held[pass]);  // the padding stays zero
  }

  peak = share_peak(p.peaks + cell * gridDim.x, peak);
  const float gain = 127 * reciprocal(peak);
  UNROLL for (int pass = 0; pass < PASSES; ++pass)
    if (pixel(pass) < 100) *reinterpret_cast<uint4*>(p.output + (u64(cell) * 100 + pixel(pass)) * p.channels + channel) = Channels(held[pass]).quantised(gain);
  if (blockIdx.x == 0 && threadIdx.x == 0) p.scales[cell] = peak * (1 / (127 * ROTATION_GAIN));
}
