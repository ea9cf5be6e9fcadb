// What the two GEMM kernels share: the problem, the walk along its reduction, and the epilogue.
//
// A row of the product is an output pixel. The reduction runs over each tap and channel of inputs[0], then over
// the channels of up to two bypass inputs, which have a weight matrix of their own. A linear layer has one tap.
//
// Weight rows are loaded reordered within blocks of 32, so that a thread's accumulators are 8 neighbouring outputs
// (with GEGLU, 4 values and their gates). The epilogue then moves whole vectors straight from registers.
//
// Defined by the host: TILE_M, TILE_N, TILE_K, STAGES, and FINISH, one of the following.

#include "primitives.cuh"

enum Finish { PLAIN, GEGLU, SILU_OR_SCALE };

struct Arguments {
  const half* inputs[3];
  const half* weights[2];
  const half* bias;
  const half* shift;
  const half* residual;
  const float* scale;
  half* output;
  float* partials;  // sm_80's split K: each block's sums
  int* arrivals;    // and a counter for each warp's tile, zero between launches
  int channels[3];
  int rows;
  int columns;  // a multiple of 32
  int outputs;  // the output's width, a multiple of 8
  int height;
  int width;
  int windows_y;  // windows in an image
  int windows_x;
  int taps_y;
  int taps_x;
  int stride_y;
  int stride_x;
  int padding_y;
  int padding_x;
  int pointwise;  // windows are the input's own pixels
  int phases;     // 4 when upsampling: each pixel of a 2x2 output cell has its own 2x2 filter
  int shift_stride;
  int silu;
  int steps;  // of TILE_K channels
  int split;
};

// One block's share of the problem. Blocks that split a tile are neighbours, and so are tiles that share rows.
struct Work {
  int tile, rank, row, column, phase, first_step, steps;

  __device__ explicit Work(const Arguments& p) {
    const u32 column_tiles = ceil_div(p.columns, TILE_N), split = p.split;
    tile = blockIdx.x / split, rank = blockIdx.x - tile * split;
    const u32 band = u32(tile) / column_tiles;
    column = (tile - band * column_tiles) * TILE_N;
    phase = band & (p.phases - 1);
    row = (p.phases == 4 ? band / 4 : band) * TILE_M;
    first_step = rank * p.steps / split;
    steps = (rank + 1) * p.steps / split - first_step;
  }
};

// The top left corner, in the input, of a row's convolution window.
struct Window {
  int image, y, x;

  __device__ Window(const Arguments& p, u32 row) {
    const u32 line = row / p.windows_x;
    image = line / p.windows_y;
    y = (line - image * p.windows_y) * p.stride_y - p.padding_y;
    x = (row - line * p.windows_x) * p.stride_x - p.padding_x;
  }
};

// A position in the reduction.
struct Cursor {
  int input = 0, tap_y = 0, tap_x = 0, channel;

  __device__ Cursor(const Arguments& p, u32 step) {
    const u32 steps_per_tap = ceil_div(p.channels[0], TILE_K), tap = step / steps_per_tap;
    if (tap < p.taps_y * p.taps_x) {
      tap_y = tap / p.taps_x, tap_x = tap - tap_y * p.taps_x;
      step -= tap * steps_per_tap;
    } else {
      input = 1, step -= p.taps_y * p.taps_x * steps_per_tap;
      if (step >= ceil_div(p.channels[1], TILE_K)) input = 2, step -= ceil_div(p.channels[1], TILE_K);
    }
    channel = step * TILE_K;
  }

  __device__ void advance(const Arguments& p) {
    if ((channel += TILE_K) < p.channels[input]) return;
    channel = 0;
    if (input == 0) {
      if (++tap_x < p.taps_x) return;
      tap_x = 0;
      if (++tap_y < p.taps_y) return;
    }
    ++input;
  }

  __device__ int weight_column(const Arguments& p) const {
    if (input == 0) return (tap_y * p.taps_x + tap_x) * p.channels[0] + channel;
    return input == 1 ? channel : p.channels[1] + channel;
  }
};

// The weight row behind column n of the accumulators. On Hopper a tensor map's strides do the same.
__device__ inline int weight_row(const Arguments& p, int n) {
  const int block = n / 32, j = n / 8 % 4, quarter = n / 2 % 4, e = n % 2;
  return FINISH == GEGLU ? e * p.outputs + 16 * block + 4 * quarter + j : 32 * block + 8 * quarter + 2 * j + e;
}

// One warp's accumulators for 16 rows. Addends go in before the main loop, while the pipeline fills.
template <int WIDTH>
struct Strip {
  static constexpr int BLOCKS = WIDTH / 32;
  float sums[WIDTH / 2] = {};

  // Value i of the 8 that a thread holds in a block of columns, in its upper or lower row.
  __device__ float& at(int block, int h, int i) { return sums[16 * block + 4 * (i / 2) + 2 * h + i % 2]; }

  __device__ static int own_row(int row, int h) { return row + threadIdx.x % 32 / 4 + 8 * h; }

  __device__ static int own_output(int column, int block) {
    const int first = column + 32 * block + 8 * (threadIdx.x % 4);
    return FINISH == GEGLU ? first / 2 : first;
  }

  __device__ static int image_of(const Arguments& p, u32 row) { return row / (p.windows_y * p.windows_x); }

  __device__ static u64 output_offset(const Arguments& p, u32 row, int phase) {
    if (p.phases == 4) row = 2 * row + 2 * p.width * (row / p.width + phase / 2) + phase % 2;
    return u64(row) * p.outputs;
  }

  // Addresses past the edge are clamped, not branched around, so that all the loads are in flight at once.
  __device__ void add_row(const Arguments& p, const half* values, int column, int h) {
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const Floats addend(load_vector(values + min(own_output(column, block), p.outputs - 8)));
      UNROLL for (int i = 0; i < 8; ++i) at(block, h, i) += addend.at[i];
    }
  }

  __device__ void add_residual(const Arguments& p, int row, int column, int phase) {
    const u64 offsets[2] = {output_offset(p, min(own_row(row, 0), p.rows - 1), phase),
                            output_offset(p, min(own_row(row, 1), p.rows - 1), phase)};
    UNROLL for (int h = 0; h < 2; ++h) add_row(p, p.residual + offsets[h], column, h);
  }

  // Reads weights only, so it need not wait for the previous kernel.
  __device__ void start_with_bias(const Arguments& p, int column) {
    if (!p.bias) return;
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      if constexpr (FINISH == GEGLU) {
        const half* bias = p.bias + min(own_output(column, block), p.outputs - 4);
        const uint2 values = *reinterpret_cast<const uint2*>(bias), gates = *reinterpret_cast<const uint2*>(bias + p.outputs);
        const Floats both(uint4{values.x, values.y, gates.x, gates.y});
        UNROLL for (int i = 0; i < 8; ++i) at(block, 0, i) = at(block, 1, i) = both.at[i / 2 + 4 * (i % 2)];
      } else {
        const Floats bias(load_vector(p.bias + min(own_output(column, block), p.outputs - 8)));
        UNROLL for (int i = 0; i < 8; ++i) at(block, 0, i) = at(block, 1, i) = bias.at[i];
      }
    }
  }

  __device__ void add_activations(const Arguments& p, int row, int column, int phase) {
    if (FINISH != GEGLU && p.shift) {
      UNROLL for (int h = 0; h < 2; ++h)
        add_row(p, p.shift + image_of(p, min(own_row(row, h), p.rows - 1)) * p.shift_stride, column, h);
    }
    if (FINISH == PLAIN && p.residual) add_residual(p, row, column, phase);
  }

  __device__ void finish(const Arguments& p, int row, int column, int phase) {
    if constexpr (FINISH == SILU_OR_SCALE) {
      if (p.silu) {
        UNROLL for (float& sum : sums) sum = silu(sum);
      }
      if (p.scale) {
        UNROLL for (int h = 0; h < 2; ++h) {
          const float scale = p.scale[image_of(p, min(own_row(row, h), p.rows - 1))];
          UNROLL for (int i = 0; i < 8 * BLOCKS; ++i) at(i / 8, h, i % 8) *= scale;
        }
      }
      if (p.residual) add_residual(p, row, column, phase);
    }
    UNROLL for (int h = 0; h < 2; ++h) {
      half* output = p.output + output_offset(p, own_row(row, h), phase) + own_output(column, 0);
      const int room = own_row(row, h) < p.rows ? p.outputs - own_output(column, 0) : 0;
      UNROLL for (int block = 0; block < BLOCKS; ++block) {
        Floats y;
        if constexpr (FINISH == GEGLU) {
          UNROLL for (int i = 0; i < 4; ++i) y.at[i] = at(block, h, 2 * i) * gelu(at(block, h, 2 * i + 1));
          const uint2 packed = {pack(y.at[0], y.at[1]), pack(y.at[2], y.at[3])};
          if (16 * block < room) *reinterpret_cast<uint2*>(output + 16 * block) = packed;
        } else {
          UNROLL for (int i = 0; i < 8; ++i) y.at[i] = at(block, h, i);
          if (32 * block < room) y.store(output + 32 * block);
        }
      }
    }
  }

  // Partial sums travel between blocks four at a time.
  static constexpr int QUADS = WIDTH / 8;

  __device__ float4 quad(int i) const { return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}; }

  __device__ void add_quad(int i, float4 v) {
    sums[4 * i] += v.x, sums[4 * i + 1] += v.y, sums[4 * i + 2] += v.z, sums[4 * i + 3] += v.w;
  }
};
