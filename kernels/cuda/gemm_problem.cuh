// The implicit GEMM that both kernels solve, and the walk along its reduction.
//
// A row of the product is an output pixel. The reduction runs over each tap and channel of inputs[0], then over
// the channels of up to two bypass inputs, which have a weight matrix of their own. A linear layer has one tap.
//
// Defined by the host: TILE_M, TILE_N, TILE_K, STAGES, and
//   HALOS   above 0 if each 64 rows are a cell of 8x8 pixels. One halo tile of the input, the cell and its rim, then
//           serves all taps, so the reduction takes taps before channels. This many are in flight
//   INT8    for fast precision only. inputs[0] and weights[0] then have two values in each half, and their channels are
//           counted in halves: so all loads stay as they are, and only the instruction changes. With HALOS, inputs[0]
//           holds each cell's halo tile in turn
//   BYPASS_APART   if the bypass has a loop of its own, since the taps' takes other numbers or other loads

#include "primitives.cuh"

#ifndef INT8
#define INT8 0
#endif
#ifndef BYPASS_APART
#define BYPASS_APART 0
#endif

// What the first load needs comes first, to lie in few lines of the constant cache.
struct Arguments {
  int run_spacing;  // wgmma: a block computes a run of tiles in turn. So far apart do runs start,
  int run_stride;   // so far apart are a run's tiles,
  int run_span;     // and so far does it reach
  int tiles;
  Divisor band_tiles;    // tiles with the same rows: column_tiles for each phase
  Divisor column_tiles;
  int columns;  // a multiple of 32
  int steps;    // of TILE_K channels
  int tap_steps;  // those of inputs[0]
  int channels[3];
  int pointwise;      // windows are the input's own pixels
  Divisor windows_x;  // in an image
  Divisor windows_y;
  Divisor cells_x;
  Divisor cells_y;
  Divisor inner_steps;  // a tap's steps, or with halo tiles the taps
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
  const half* weight_peaks;   // INT8: what 127 stands for, in each output's weights
  const float* input_scales;  // and what 1 does, in each row or cell of the input
  const half* addend;
  const float* scale;
  half* output;
  float* group_statistics;        // [bands of 64 rows, outputs / 2, 2]
  float* row_statistics;          // [strips across, rows, 2]: the output's sums and sums of squares
  const float* input_statistics;  // the same of the input
  int input_strips;
  Divisor split;    // mma.sync's split K: the blocks that share a tile,
  float* partials;  // each block's sums,
  int* arrivals;    // and a counter for each tile, zero between launches
  int keys;         // for gemm_attend.cuh
  float logit_scale;  // to base 2
};

// Neighbouring tiles share their rows, so that blocks which run together read the same input.
struct Tile {
  int row, column, phase;

  __device__ Tile(const Arguments& p, u32 index) {
    const u32 in_band = index % p.band_tiles;
    row = index / p.band_tiles * TILE_M;
    phase = in_band / p.column_tiles;
    column = in_band % p.column_tiles * TILE_N;
  }
};

// One block's part of some steps of the reduction.
struct Share {
  int first_step, steps;

  template <typename Count>
  __device__ Share(u32 first, u32 count, u32 rank, const Count& split) {
    first_step = rank * count / split;
    steps = (rank + 1) * count / split - first_step;
    first_step += first;
  }
};

// With BYPASS_APART each block has a part of the taps and a part of the bypass, so that both of its loops run.
template <typename Count>
__device__ inline Share main_share(const Arguments& p, u32 rank, const Count& split) {
  return {0, u32(BYPASS_APART ? p.tap_steps : p.steps), rank, split};
}

template <typename Count>
__device__ inline Share bypass_share(const Arguments& p, u32 rank, const Count& split) {
  return {u32(p.tap_steps), u32(BYPASS_APART ? p.steps - p.tap_steps : 0), rank, split};
}

// A cell's top left pixel. The last cells of a line or a column may reach past the image.
struct Cell {
  u32 image, y, x;

  __device__ Cell(const Arguments& p, u32 index) {
    const u32 line = index / p.cells_x;
    image = line / p.cells_y, y = line % p.cells_y * 8, x = index % p.cells_x * 8;
  }
};

// The pixel behind a row of the product. A row that has none gets one near by, which it may read but not write.
struct Pixel {
  u32 index;
  bool exists;

  __device__ Pixel(const Arguments& p, int row) : index(min(row, p.rows - 1)), exists(row < p.rows) {
    if (!HALOS) return;
    const Cell cell(p, index / 64);
    const int y = cell.y + index / 8 % 8, x = cell.x + index % 8;
    index = (cell.image * p.height + min(y, p.height - 1)) * p.width + min(x, p.width - 1);
    exists &= y < p.height && x < p.width;
  }
};

// The top left corner, in the input, of a pixel's convolution window.
struct Window {
  int image, y, x;

  __device__ Window(const Arguments& p, u32 pixel) {
    const u32 line = pixel / p.windows_x;
    image = line / p.windows_y;
    y = line % p.windows_y * p.stride_y - p.padding_y;
    x = pixel % p.windows_x * p.stride_x - p.padding_x;
  }
};

// A position in the reduction: which input, tap and channels a step reads, and where their weights start.
struct Cursor {
  int input = 0, tap_y = 0, tap_x = 0, channel = 0, channels, weight_column = 0;

  __device__ explicit Cursor(const Arguments& p) : channels(p.channels[0]) {}

  __device__ Cursor(const Arguments& p, u32 step) : Cursor(p) {
    if (step < p.tap_steps) {
      const u32 outer = step / p.inner_steps, inner = step % p.inner_steps, tap = HALOS ? inner : outer;
      tap_y = tap / p.taps_x, tap_x = tap % p.taps_x;
      channel = (HALOS ? outer : inner) * TILE_K, weight_column = tap * channels;
    } else {
      input = 1, channel = (step - p.tap_steps) * TILE_K, channels = p.channels[1];
      if (channel >= channels) {
        channel -= ceil_div(channels, TILE_K) * TILE_K;
        input = 2, weight_column = channels, channels = p.channels[2];
      }
    }
    weight_column += channel;
  }

  __device__ bool starts_halo() const { return tap_x + tap_y == 0; }

  __device__ void advance(const Arguments& p) {
    if (HALOS && input == 0) {
      weight_column += channels;
      if (next_tap(p)) return;
      weight_column = channel;
    }
    channel += TILE_K, weight_column += TILE_K;
    if (channel < channels) return;
    weight_column -= channel - channels, channel = 0;
    if (input == 0) {
      if (!HALOS && next_tap(p)) return;
      weight_column = 0;
    }
    channels = ++input == 1 ? p.channels[1] : p.channels[2];
  }

  // False if that is the first tap again.
  __device__ bool next_tap(const Arguments& p) {
    if (++tap_x < p.taps_x.value) return true;
    tap_x = 0;
    if (++tap_y < p.taps_y) return true;
    tap_y = 0;
    return false;
  }
};
