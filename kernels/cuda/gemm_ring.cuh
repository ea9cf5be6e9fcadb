// How the mma.sync GEMM's operands reach shared memory, and the loop over its steps. Every warp both loads and multiplies.
//
//   1. cp.async copies each step's weights into a ring of stages, a few steps ahead; on Turing they pass through
//      registers, one step ahead. The step's input goes into the same stage: plain rows, or one tap's windows, with zeros
//      for the padding. With HALOS it goes into one of two halo tiles instead, once for all taps.
//   2. One barrier a step says that its stage has landed, and that the stage before it may be filled again.

#include "gemm_epilogue.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N, WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, STRIPS = WARP_M / 16;
constexpr int VECTORS = TILE_K / 8, ROW_BYTES = 2 * TILE_K;
// A halo tile's pixels are padded into different banks, not swizzled, so that a tap only adds to an address.
constexpr int HALO_PIXELS = TILE_M / 64 * 100, PIXEL_BYTES = ROW_BYTES + 16;
// A halo tile is replaced while the next one is read, which lasts only four steps with upsampling, and three with WINOGRAD.
static_assert(THREADS % 128 == 0 && WARP_M <= 64 && (!HALOS || (HALOS == 2 && STAGES <= 4 - WINOGRAD)) && (!TURING || STAGES == 2));

// The ring of the main loop, or of the bypass's own, which takes the same memory.
template <bool BYPASS>
struct Ring {
  static constexpr bool HALO = HALOS && !BYPASS;
  static constexpr int TAPS = WINOGRAD && !BYPASS ? 3 : 1;  // in a step
  static constexpr int WEIGHT_ROWS = TAPS * TILE_N, WEIGHT_BYTES = WEIGHT_ROWS * ROW_BYTES;
  static constexpr int STAGE_BYTES = WEIGHT_BYTES + (HALO ? 0 : TILE_M * ROW_BYTES);
  static constexpr int FITTING = (STAGES * TILE_N * ROW_BYTES + 2 * HALO_PIXELS * PIXEL_BYTES) / STAGE_BYTES;
  static constexpr int COUNT = HALOS && BYPASS && !TURING ? (FITTING < 4 ? FITTING : 4) : STAGES, LAST_STAGE = (COUNT - 1) * STAGE_BYTES;
};

// Puts any eight neighbouring rows in different banks. Offsets of whole kilobytes can be added afterwards.
__device__ inline u32 swizzle(u32 address) { return address ^ (address >> 3 & (ROW_BYTES - 16)); }

// The halo tiles take turns, behind the ring.
__device__ inline u32 halo_offset(const Arguments& p, u32 step) {
  return STAGES * Ring<false>::STAGE_BYTES + step / p.inner_steps % 2 * PIXEL_BYTES * HALO_PIXELS;
}

// Where a step's tap starts in its halo tile.
__device__ inline u32 tap_corner(const Arguments& p, const Tile& tile, u32 step) {
  const u32 tap = step % p.inner_steps;
  return halo_offset(p, step) + PIXEL_BYTES * (10 * (tap / p.taps_x + tile.phase / 2) + tap % p.taps_x + tile.phase % 2);
}

// A thread copies the same vector of every PASS_ROWS-th row. Within a run of steps, which is one tap's channels or
// one halo tile's taps, its pointers only move on.
template <bool BYPASS>
struct Loader {
  using R = Ring<BYPASS>;
  static constexpr bool HALO = R::HALO;
  static constexpr int PASS_ROWS = THREADS / VECTORS, PASS_BYTES = 16 * THREADS;
  static constexpr int INPUT_PASSES = ceil_div(HALO ? HALO_PIXELS : TILE_M, PASS_ROWS), WEIGHT_PASSES = ceil_div(R::WEIGHT_ROWS, PASS_ROWS);
  const Arguments& p;
  const Tile& tile;
  const u32 ring;
  const int row = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
  int step, run_end, end;
  int channels_left;         // none past the last channel and past the last step, where zeros are written
  int weight_column;         // where `weights` will be when the run ends
  int pixels[INPUT_PASSES];  // that its rows come from; -1 in the padding
  const half *inputs[INPUT_PASSES], *weights[WEIGHT_PASSES];
  Copy copies[WEIGHT_PASSES + (HALO ? 0 : INPUT_PASSES)];

  __device__ Loader(const Arguments& p, const Tile& tile, const Share& share, u32 ring)
      : p(p), tile(tile), ring(ring), step(share.first_step), run_end(step), end(step + share.steps) {
    if (HALO) start_weights(false);
    const auto cell_at = [&](int cell) { return Cell(p, min(tile.row + 64 * cell, p.rows - 64) / 64); };
    UNROLL for (int pass = 0; HALO && pass < INPUT_PASSES; ++pass) {
      const int own = pass * PASS_ROWS / 100, first = pass * PASS_ROWS % 100;
      const bool next = first + PASS_ROWS > 100 && own + 1 < TILE_M / 64 && first + row >= 100;
      const u32 index = first + row - 100 * next;
      Cell cell = cell_at(own);
      if (const Cell following = cell_at(own + 1); next) cell = following;
      pixels[pass] = INT8 ? min(tile.row / 64 * 100 + pass * PASS_ROWS + row, p.rows / 64 * 100 - 1)
                          : pixel_at(cell.image, cell.y + index / 10 - 1, cell.x + index % 10 - 1);
    }
    _Pragma("unroll 1") for (int stage = 0; stage < R::LAST_STAGE; stage += R::STAGE_BYTES, ++step) {
      if (step == run_end) start_run();
      load(stage);
      land(copies);
    }
  }

  __device__ int pixel_at(u32 image, u32 y, u32 x) const { return y < p.height && x < p.width ? (image * p.height + y) * p.width + x : ~0u; }

  // Columns past the edge, like rows there, repeat the last ones and are never stored.
  __device__ void start_weights(bool bypass) {
    const u32 line = p.taps_x.value * p.channels[0], depth = bypass ? p.channels[1] + p.channels[2] : R::TAPS * p.taps_y * line;
    static_assert(R::TAPS == 1 || TILE_N % PASS_ROWS == 0);
    UNROLL for (int pass = 0; pass < WEIGHT_PASSES; ++pass) {
      const u32 tap_y = R::TAPS > 1 ? pass * PASS_ROWS / TILE_N : 0, column = pass * PASS_ROWS - tap_y * TILE_N + row;
      const u32 block = min(tile.column + column / 32 * 32, p.columns - 32);
      const u32 filter = tile.phase * p.columns + (FINISH == GEGLU ? block / 2 : block) + weight_row(p, column % 32);
      weights[pass] = p.weights[bypass] + (8 * vector + tap_y * line) + u64(filter) * depth;
    }
    weight_column = 0;
  }

  __device__ u32 weight_stride() const { return HALO ? p.channels[0] : TILE_K; }

  __device__ void start_run() {
    if (step == end) {
      channels_left = 0, run_end = step + R::COUNT - 1;
      return;
    }
    const Cursor cursor(p, step);
    const bool bypass = BYPASS || (!HALOS && !INT8 && cursor.input > 0);
    // A last step with fewer channels is a run of its own.
    const int length = HALO ? p.inner_steps.value - step % p.inner_steps : max(u32(cursor.channels - cursor.channel) / TILE_K, 1);
    run_end = min(step + length, end);
    channels_left = cursor.channels - cursor.channel - 8 * vector;

    if (!HALO) start_weights(bypass);
    UNROLL for (auto& row : weights) row += cursor.weight_column - weight_column;
    weight_column = cursor.weight_column + length * weight_stride();

    UNROLL for (int pass = 0; !HALO && pass < INPUT_PASSES; ++pass) pixels[pass] = Pixel(p, tile.row + row + pass * PASS_ROWS).index;
    if (!(HALOS || INT8 || NORMALISE || ROW_STATISTICS || bypass || p.pointwise)) {
      UNROLL for (int& pixel : pixels) {
        const Window window(p, pixel);
        pixel = pixel_at(window.image, window.y + cursor.tap_y + tile.phase / 2, window.x + cursor.tap_x + tile.phase % 2);
      }
    }
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass)
      inputs[pass] = p.inputs[HALO ? 0 : cursor.input] + (cursor.channel + 8 * vector) + u64(u32(pixels[pass])) * u32(cursor.channels);

    if constexpr (HALO) {
      const u32 halo = ring + halo_offset(p, step) + PIXEL_BYTES * row + 16 * vector;
      Copy pixel_copies[INPUT_PASSES];
      UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass)
        pixel_copies[pass].start(row + pass * PASS_ROWS < HALO_PIXELS, halo + PIXEL_BYTES * pass * PASS_ROWS, inputs[pass], reads(pass));
      land(pixel_copies);
    }
  }

  __device__ bool reads(int pass) const { return channels_left > 0 && pixels[pass] >= 0; }

  __device__ void load(u32 stage_offset) {
    const u32 target = swizzle(ring + 16 * threadIdx.x) + stage_offset;
    UNROLL for (int pass = 0; !HALO && pass < INPUT_PASSES; ++pass) {
      copies[WEIGHT_PASSES + pass].start(true, target + R::WEIGHT_BYTES + pass * PASS_BYTES, inputs[pass], reads(pass));
      inputs[pass] += TILE_K;
    }
    UNROLL for (int pass = 0; pass < WEIGHT_PASSES; ++pass) {
      const bool in_tile = (pass + 1) * PASS_ROWS <= R::WEIGHT_ROWS || row < R::WEIGHT_ROWS % PASS_ROWS;
      copies[pass].start(in_tile, target + pass * PASS_BYTES, weights[pass], channels_left > 0);
      weights[pass] += weight_stride();
    }
    commit_copies();
  }

  // Calls multiply(inputs, weights, load_ahead) for each step, with the offsets of its operands. The inner loop has next
  // to no other arithmetic, which on some cards takes its time from the tensor cores.
  template <typename Multiply>
  __device__ void for_each_step(Multiply multiply) {
    u32 stage = 0, free_stage = R::LAST_STAGE;
    _Pragma("unroll 1") do {
      if (step == run_end) start_run();
      int left = run_end - step;
      step = run_end;
      // Each lane works out the corner for one of these steps, from the last backwards.
      const u32 corners = tap_corner(p, tile, max(run_end - R::COUNT - int(threadIdx.x % 32), 0));
      _Pragma("unroll 1") do {
        --left;
        const u32 input_offset = HALO ? __shfl_sync(ALL_LANES, corners, left) : stage;
        wait_for_copies<R::COUNT - 2>();
        __syncthreads();
        multiply(input_offset, stage, [&] { load(free_stage); });
        land(copies);
        free_stage = stage, stage = stage == R::LAST_STAGE ? 0 : stage + R::STAGE_BYTES;
      } while (left);
    } while (step < end + R::COUNT - 1);
  }
};

// Where a warp's part of a tile starts.
struct Warp {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 / WARPS_N * WARP_M, column = threadIdx.x / 32 % WARPS_N * WARP_N;

  // The row of weights that a lane names to ldmatrix, for channels from 16 * k of a step.
  __device__ u32 weights(u32 ring, int k) const { return swizzle(ring + (column + lane % 8 + lane / 16 * 8) * ROW_BYTES + 16 * (2 * k + lane / 8 % 2)); }
};

using Strips = Strip<WARP_N>[STRIPS];
