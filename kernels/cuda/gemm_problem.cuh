// The implicit GEMM that both kernels solve, and the walk along its reduction.
//
// A row of the product is an output pixel. The reduction runs over each tap and channel of inputs[0], then over
// the channels of up to two bypass inputs, which have a weight matrix of their own. A linear layer has one tap.
//
// Defined by the host: TILE_M, TILE_N, TILE_K, STAGES, and SPLIT, the blocks that share a tile's reduction.

#include "primitives.cuh"

// What the first load needs comes first, to lie in few lines of the constant cache.
struct Arguments {
  int run_length;  // Hopper: the tiles that a block computes in turn
  int tiles;
  Divisor band_tiles;    // tiles with the same rows: column_tiles for each phase
  Divisor column_tiles;
  int columns;  // a multiple of 32
  int steps;    // of TILE_K channels
  int channels[3];
  int pointwise;      // windows are the input's own pixels
  Divisor windows_x;  // in an image
  Divisor windows_y;
  Divisor tap_steps;
  Divisor taps_x;
  int taps_y;
  int stride_y;
  int stride_x;
  int padding_y;
  int padding_x;
  int phases;  // 4 when upsampling: each pixel of a 2x2 output cell has its own 2x2 filter
  int rows;
  int outputs;  // the output's width, a multiple of 8
  int height;
  int width;
  int silu;
  int relu;
  float eps;
  Divisor image_rows;
  Divisor rows_per_addend;  // a time embedding has a row for each image, a residual for each pixel
  Divisor addend_rows;      // after which they repeat
  int addend_stride;
  const half* inputs[3];
  const half* weights[2];
  const half* bias;
  const half* addend;
  const float* scale;
  half* output;
  float* moments;
  float* partials;  // sm_80's split K: each block's sums
  int* arrivals;    // and a counter for each tile, zero between launches
};

struct Tile {
  int row, column, phase;

  __device__ Tile(const Arguments& p, u32 index) {
    const u32 in_band = index % p.band_tiles;
    row = index / p.band_tiles * TILE_M;
    phase = in_band / p.column_tiles;
    column = in_band % p.column_tiles * TILE_N;
  }
};

// One block's part of the reduction.
struct Share {
  int first_step, steps;

  __device__ Share(const Arguments& p, u32 rank) {
    first_step = rank * p.steps / SPLIT;
    steps = (rank + 1) * p.steps / SPLIT - first_step;
  }
};

// The top left corner, in the input, of a row's convolution window.
struct Window {
  int image, y, x;

  __device__ Window(const Arguments& p, u32 row) {
    const u32 line = row / p.windows_x;
    image = line / p.windows_y;
    y = line % p.windows_y * p.stride_y - p.padding_y;
    x = row % p.windows_x * p.stride_x - p.padding_x;
  }
};

// A position in the reduction.
struct Cursor {
  int input = 0, tap_y = 0, tap_x = 0, channel = 0, channels, weight_column = 0;

  __device__ Cursor(const Arguments& p, u32 step) : channels(p.channels[0]) {
    if (SPLIT == 1) return;
    const u32 tap = step / p.tap_steps, taps = p.taps_y * p.taps_x.value;
    if (tap < taps) {
      tap_y = tap / p.taps_x, tap_x = tap % p.taps_x;
      channel = step % p.tap_steps * TILE_K, weight_column = tap * channels;
    } else {
      input = 1, channel = (step - taps * p.tap_steps.value) * TILE_K, channels = p.channels[1];
      if (channel >= channels) {
        channel -= ceil_div(channels, TILE_K) * TILE_K;
        input = 2, weight_column = channels, channels = p.channels[2];
      }
    }
    weight_column += channel;
  }

  __device__ void advance(const Arguments& p) {
    channel += TILE_K, weight_column += TILE_K;
    if (channel < channels) return;
    weight_column -= channel - channels, channel = 0;
    if (input == 0) {
      if (++tap_x < p.taps_x.value) return;
      tap_x = 0;
      if (++tap_y < p.taps_y) return;
      weight_column = 0;
    }
    channels = ++input == 1 ? p.channels[1] : p.channels[2];
  }
};
