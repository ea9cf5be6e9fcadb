// GroupNorm and SiLU on channels-last images, reading one image or two side by side.
//
// A block takes a chunk of an image's pixels and a slab of whole groups. Where one block, or one cluster,
// covers every pixel, group_norm does it all. Otherwise group_norm_measure and group_norm_apply run in turn, unless
// the GEMMs that wrote the images left their statistics, which is all that group_norm_from_statistics needs.
// Sums are taken about a group's first value, so that a large mean costs no precision.
//
// Defined by the host: KERNELS (1, 2, or 0 with statistics), THREADS, HELD (the vectors that a thread has in flight,
// and keeps between measuring and applying), GROUP (its channels), SLAB (a multiple of GROUP and of 8), and UNIT,
// the greatest common divisor of GROUP and 8: a run of channels that never straddles two groups or two vectors.
// With AFFINE it only works out each channel's gain and offset, for quantise_cells.cu to apply.

#ifndef AFFINE
#define AFFINE 0
#endif

#include "primitives.cuh"
#if HAS_CLUSTERS
#include "hopper.cuh"
#endif

struct Arguments {
  const half* inputs[2];
  const half* weight;
  const half* bias;
  half* output;
  const float* statistics[2];  // [images, bands, channels / 2, 2]: sums and sums of squares
  float* affine;               // [images, channels, 2]: halved, as SiLU by tanh wants them
  float* peaks;                // [images, image_peaks], to be cleared
  float* partials;  // [images, groups, chunks, 2], between the two kernels
  int bands[2];
  int image_peaks;
  int first_channels;
  int channels;
  int pixels;
  int chunk_pixels;
  int silu;
  float eps;
};

constexpr int VECTORS = SLAB / 8, ROWS = THREADS / VECTORS, GROUPS = SLAB / GROUP, UNITS = 8 / UNIT;
constexpr int MAX_CLUSTER = 8;

// One thread's part of its block's work: one vector of 8 channels, in every ROWS-th pixel of the chunk.
struct Block {
  const Arguments& p;
  const int lane = threadIdx.x % 32, row = threadIdx.x / VECTORS, slab_channel = 8 * (threadIdx.x % VECTORS);
  const int channel = blockIdx.y * SLAB + slab_channel, first_pixel = blockIdx.x * p.chunk_pixels + row;
  const int end = row < ROWS ? min(int(blockIdx.x + 1) * p.chunk_pixels, p.pixels) : 0;
  const int rounds = ceil_div(p.chunk_pixels, ROWS * HELD);
  uint4 weight, bias, held[HELD];
  float pivots[UNITS];
  float2 sums[UNITS] = {};

  __device__ int width_of(int c) const { return c < p.first_channels ? p.first_channels : p.channels - p.first_channels; }

  __device__ const half* column(int c) const {
    return (c < p.first_channels ? p.inputs[0] + c : p.inputs[1] + (c - p.first_channels)) + u64(blockIdx.z) * p.pixels * width_of(c);
  }

  __device__ int pixel(int round, int i) const { return first_pixel + (round * HELD + i) * ROWS; }

  __device__ float2* partials_of(int group) const {
    return reinterpret_cast<float2*>(p.partials) + ((blockIdx.z * gridDim.y + blockIdx.y) * GROUPS + group) * gridDim.x;
  }

  // A unit's pivot is the first value of its group in this image, which every block agrees on.
  __device__ void start() {
    weight = load_vector(p.weight + channel), bias = load_vector(p.bias + channel);
    wait_for_predecessor();
    start_successor();
    UNROLL for (int u = 0; u < UNITS; ++u) pivots[u] = to_float(*column((channel + u * UNIT) / GROUP * GROUP));
  }

  __device__ void load(int round) {
    const half* source = column(channel);
    UNROLL for (int i = 0; i < HELD; ++i)
      if (pixel(round, i) < end) held[i] = load_vector(source + u64(pixel(round, i)) * width_of(channel));
  }

  // Leaves the last round in `held`, so that a chunk of one round is read only once.
  __device__ void measure() {
    for (int round = 0; round < rounds; ++round) {
      load(round);
      UNROLL for (int i = 0; i < HELD; ++i) {
        if (pixel(round, i) >= end) break;
        const Floats x(held[i]);
        UNROLL for (int c = 0; c < 8; ++c) {
          const float offset = x.at[c] - pivots[c / UNIT];
          sums[c / UNIT].x += offset, sums[c / UNIT].y += offset * offset;
        }
      }
    }
  }

  // The producer's sums are about zero, for up to 128 values each. They are moved to the pivot as they are added.
  __device__ void read_statistics() {
    const int bands = channel < p.first_channels ? p.bands[0] : p.bands[1], width = width_of(channel);
    const float count = 2.f * p.pixels / bands;  // on average, which gives the right total
    const float* source = channel < p.first_channels ? p.statistics[0] + channel : p.statistics[1] + (channel - p.first_channels);
    source += blockIdx.z * bands * width;
    for (int first = row; first < bands; first += 3 * ROWS) {
      float4 pairs[3][2];
      UNROLL for (int i = 0; i < 6; ++i)
        pairs[i / 2][i % 2] = reinterpret_cast<const float4*>(source + min(first + i / 2 * ROWS, bands - 1) * width)[i % 2];
      UNROLL for (int i = 0; i < 12; ++i) {
        const float4 both = pairs[i / 4][i / 2 % 2];
        const float sum = i % 2 ? both.z : both.x, squares = i % 2 ? both.w : both.y, pivot = pivots[i % 4 * 2 / UNIT];
        const float offsets = fmaf(-count, pivot, sum), offset_squares = fmaf(-pivot, offsets, fmaf(-pivot, sum, squares));
        if (first + i / 4 * ROWS < bands) sums[i % 4 * 2 / UNIT].x += offsets, sums[i % 4 * 2 / UNIT].y += offset_squares;
      }
    }
  }

  // Calls publish(group, sums), in one whole warp, with each group's sum and sum of squares over the block.
  template <typename Publish>
  __device__ void gather(Publish publish) {
    constexpr int PER_ROW = GROUP / UNIT;
    __shared__ float2 shares[GROUPS][ROWS * PER_ROW];
    UNROLL for (int u = 0; u < UNITS; ++u) {
      const int unit = slab_channel / UNIT + u;
      if (row < ROWS) shares[unit / PER_ROW][row * PER_ROW + unit % PER_ROW] = sums[u];
    }
    __syncthreads();
    for (int group = threadIdx.x / 32; group < GROUPS; group += THREADS / 32)
      publish(group, add_up(shares[group], ROWS * PER_ROW));
  }

  __device__ float2 add_up(const float2* values, int count) const {
    float2 sums = {};
    _Pragma("unroll 8") for (int i = lane; i < count; i += 32) sums.x += values[i].x, sums.y += values[i].y;
    return {sum_over_lanes<32>(sums.x), sum_over_lanes<32>(sums.y)};
  }

  __device__ void store_affine(const Floats& gain, const Floats& offset) const {
    if (blockIdx.x > 0) return;
    float4* pairs = reinterpret_cast<float4*>(p.affine) + (blockIdx.z * p.channels + channel) / 2;
    UNROLL for (int c = 0; c < 8; c += 2)
      if (row == 0) pairs[c / 2] = {gain.at[c] / 2, offset.at[c] / 2, gain.at[c + 1] / 2, offset.at[c + 1] / 2};
    for (int i = blockIdx.y * THREADS + threadIdx.x; i < p.image_peaks; i += gridDim.y * THREADS) p.peaks[blockIdx.z * p.image_peaks + i] = 0;
  }

  // The last round must be held already. `totals` has `parts` rows that add up to each group's sums.
  __device__ void apply(const float2 (*totals)[GROUPS], int parts) {
    const float inverse_count = reciprocal(float(p.pixels) * GROUP);
    Floats gain(weight), offset(bias);
    UNROLL for (int u = 0; u < UNITS; ++u) {
      float2 sums = {};
      _Pragma("unroll 1") for (int part = 0; part < parts; ++part) {
        const float2 share = totals[part][(slab_channel + u * UNIT) / GROUP];
        sums.x += share.x, sums.y += share.y;
      }
      const float mean = sums.x * inverse_count;
      const float inverse_spread = rsqrtf(fmaxf(sums.y * inverse_count - mean * mean, 0) + p.eps);
      UNROLL for (int c = u * UNIT; c < (u + 1) * UNIT; ++c) {
        gain.at[c] *= inverse_spread;
        offset.at[c] -= (pivots[u] + mean) * gain.at[c];
      }
    }
    if (AFFINE) return store_affine(gain, offset);
    half* output = p.output + u64(blockIdx.z) * p.pixels * p.channels + channel;
    for (int round = rounds - 1; round >= 0; --round) {
      if (round < rounds - 1) load(round);
      UNROLL for (int i = 0; i < HELD; ++i) {
        if (pixel(round, i) >= end) break;
        Floats x(held[i]);
        UNROLL for (int c = 0; c < 8; ++c) x.at[c] = x.at[c] * gain.at[c] + offset.at[c];
        if (p.silu) {
          UNROLL for (float& value : x.at) value = silu(value);
        }
        x.store(output + u64(pixel(round, i)) * p.channels);
      }
    }
  }
};

#if KERNELS == 1
extern "C" __global__ void __launch_bounds__(THREADS) group_norm(const __grid_constant__ Arguments p) {
  __shared__ float2 totals[MAX_CLUSTER][GROUPS];
  Block block{p};
#if HAS_CLUSTERS
  if (gridDim.x > 1) cluster_arrive_relaxed();
  block.start();
  if (gridDim.x > 1) cluster_wait();  // a block must have started before its memory is written
  block.measure();
  // Each block writes its sums into every block of the cluster, so that all add them in the same order.
  block.gather([&](int group, float2 sums) {
    if (gridDim.x == 1 && block.lane == 0) totals[0][group] = sums;
    else if (block.lane < gridDim.x) store_to_peer(peer_address(&totals[blockIdx.x][group], block.lane), sums);
  });
  if (gridDim.x > 1) cluster_arrive(), cluster_wait();
  else __syncthreads();
#else
  block.start();
  block.measure();
  block.gather([&](int group, float2 sums) {
    if (block.lane == 0) totals[0][group] = sums;
  });
  __syncthreads();
#endif
  block.apply(totals, gridDim.x);
}
#elif KERNELS == 2
extern "C" __global__ void __launch_bounds__(THREADS) group_norm_measure(const __grid_constant__ Arguments p) {
  Block block{p};
  block.start();
  block.measure();
  block.gather([&](int group, float2 sums) {
    if (block.lane == 0) block.partials_of(group)[blockIdx.x] = sums;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) group_norm_apply(const __grid_constant__ Arguments p) {
  __shared__ float2 totals[1][GROUPS];
  Block block{p};
  block.start();
  if (!AFFINE) block.load(block.rounds - 1);
  for (int group = threadIdx.x / 32; group < GROUPS; group += THREADS / 32) {
    const float2 sums = block.add_up(block.partials_of(group), gridDim.x);
    if (block.lane == 0) totals[0][group] = sums;
  }
  __syncthreads();
  block.apply(totals, 1);
}
#else
extern "C" __global__ void __launch_bounds__(THREADS) group_norm_from_statistics(const __grid_constant__ Arguments p) {
  __shared__ float2 totals[1][GROUPS];
  Block block{p};
  block.start();
  if (!AFFINE) block.load(block.rounds - 1);
  block.read_statistics();
  block.gather([&](int group, float2 sums) {
    if (block.lane == 0) totals[0][group] = sums;
  });
  __syncthreads();
  block.apply(totals, 1);
}
#endif
