// The input of a 3x3 convolution in INT8: a GroupNorm's gains and offsets, SiLU, the rotation, and a scale for each cell.
//
// All that an integer sum adds up must have one scale. So each cell of 8x8 outputs gets a halo tile of its own, the cell
// and its rim, and a pixel on an edge is stored again for each neighbour. A block takes 64 channels of one halo tile.
// The blocks of a tile tell each other their peaks through global memory, and wait until all have. They are neighbours
// in the grid, so they start together, and the host makes sure that they fit on the GPU at once.
//
// It always follows group_norm.cu with AFFINE, which also clears the peaks. Defined by the host: BLOCKS_PER_SM.

#include "rotation.cuh"

struct Arguments {
  const half* inputs[2];  // side by side
  const float* affine;    // [images, channels, 2]: half of each gain and offset
  float* peaks;           // [cells, channels / 64]
  char* output;           // [cells, 10, 10, channels]
  float* scales;          // [cells]
  int first_channels;
  int channels;
  int height;
  int width;
  Divisor cells_x;
};

constexpr int THREADS = 128, PIXELS = 4;  // of a thread
constexpr float SMALLEST_PEAK = 1.f / 256;  // so that 127 over it is a number in fp16

// From half of each value.
__device__ u32 silu_of_pair(u32 halved) {
  u32 tanh;
  asm("tanh.approx.f16x2 %0, %1;" : "=r"(tanh) : "r"(halved));
  return fma_pairs(halved, tanh, halved);
}

// Rotating has given all of a pixel's values a NaN that any had. The scale passes it on to the output.
__device__ float peak_of(const u32 (&pairs)[8]) {
  float peak = 0;
#if TURING
  UNROLL for (u32 pair : pairs) peak = fmaxf(peak, fmaxf(fabsf(unpack_fp16(pair).x), fabsf(unpack_fp16(pair).y)));
#else
  u32 both = 0;
  UNROLL for (u32 pair : pairs) asm("{ .reg .b32 size; abs.f16x2 size, %1; max.f16x2 %0, %0, size; }" : "+r"(both) : "r"(pair));
  peak = fmaxf(unpack_fp16(both).x, unpack_fp16(both).y);
#endif
  const float first = unpack_fp16(pairs[0]).x;
  return first == first ? peak : INFINITY;
}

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
  const int cell = blockIdx.z * gridDim.y + blockIdx.y;
  const auto pixel = [](int i) { return threadIdx.x / 32 * 32 + 8 * i + threadIdx.x % 32 / 4; };
  const auto channel = [](int vector) { return 64 * blockIdx.x + input_channel(vector); };

  // The inputs need no wait: the kernel before this one had waited for them before it let this one start.
  u32 held[PIXELS][8];
  bool inside[PIXELS];
  UNROLL for (int i = 0; i < PIXELS; ++i) {
    const u32 y = blockIdx.y / p.cells_x * 8 + pixel(i) / 10 - 1, x = blockIdx.y % p.cells_x * 8 + pixel(i) % 10 - 1;
    inside[i] = pixel(i) < 100 && y < p.height && x < p.width;
    UNROLL for (int v = 0; v < 2; ++v) {
      const bool first = channel(v) < p.first_channels;
      const half* source = (first ? p.inputs[0] + channel(v) : p.inputs[1] + (channel(v) - p.first_channels))
                           + u64((blockIdx.z * p.height + y) * p.width + x) * u32(first ? p.first_channels : p.channels - p.first_channels);
      const uint4 vector = inside[i] ? __ldcg(reinterpret_cast<const uint4*>(source)) : uint4{};
      held[i][4 * v] = vector.x, held[i][4 * v + 1] = vector.y, held[i][4 * v + 2] = vector.z, held[i][4 * v + 3] = vector.w;
    }
  }
  wait_for_predecessor();
  start_successor();

  UNROLL for (int pair = 0; pair < 8; ++pair) {
    const float4 affine = reinterpret_cast<const float4*>(p.affine)[(blockIdx.z * p.channels + channel(pair / 4)) / 2 + pair % 4];
    UNROLL for (auto& pairs : held) {
      const float2 x = unpack(pairs[pair]);
      pairs[pair] = silu_of_pair(pack_fp16(x.x * affine.x + affine.y, x.y * affine.z + affine.w));
    }
  }
  rotate(held[0], held[1]), rotate(held[2], held[3]);
  float peak = SMALLEST_PEAK;
  UNROLL for (int i = 0; i < PIXELS; ++i) peak = inside[i] ? fmaxf(peak, peak_of(held[i])) : peak;
  peak = share_peak(p.peaks + cell * gridDim.x, peak);

  // In fp16, adding 1536 leaves the nearest integer in the low byte. The padding is zeros.
  const u32 gains = pack_fp16(127 * reciprocal(peak), 127 * reciprocal(peak)), rounder = 0x66006600;
  UNROLL for (int i = 0; i < PIXELS; ++i) {
    const auto bytes = [&](int j) {
      return inside[i] ? __byte_perm(fma_pairs(held[i][j], gains, rounder), fma_pairs(held[i][j + 1], gains, rounder), 0x6420) : 0;
    };
    char* target = p.output + u64(cell * 100 + pixel(i)) * p.channels + 64 * blockIdx.x + 16 * (threadIdx.x % 4);
    store_if(pixel(i) < 100, reinterpret_cast<half*>(target), uint4{bytes(0), bytes(2), bytes(4), bytes(6)});
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) p.scales[cell] = reciprocal(unpack_fp16(gains).x * ROTATION_GAIN);
}
