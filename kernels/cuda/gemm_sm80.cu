// Linear layers and direct convolutions on mma.sync.
//
// A tile's way through a block, in which every warp both loads and multiplies:
//   1. cp.async copies each step's weights into a ring of stages in shared memory, STAGES - 1 steps ahead. The step's
//      input goes into the same stage: plain rows, or one tap's windows, with zeros for the padding. With HALOS it goes
//      into one of two halo tiles instead, once for all taps, and there is no bypass.
//   2. One barrier a step says that its stage has landed, and that the stage before it may be filled again.
//   3. ldmatrix brings fragments into registers a little ahead of the products, across that barrier too, so that the
//      tensor cores have work while the warps meet.
//   4. If blocks split the reduction, they leave their sums in global memory, and the last one adds them up.
//   5. The epilogue goes from the registers to global memory.
//
// Defined by the host, besides those of the headers:
//   WARPS_M, WARPS_N   the warps down and across a tile
//   BLOCKS_PER_SM      that must fit a multiprocessor's registers

#include "gemm_epilogue.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N, WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, STRIPS = WARP_M / 16;
constexpr int VECTORS = TILE_K / 8, ROW_BYTES = 2 * TILE_K, WEIGHT_BYTES = TILE_N * ROW_BYTES;
constexpr int STAGE_BYTES = WEIGHT_BYTES + (HALOS ? 0 : TILE_M * ROW_BYTES), LAST_STAGE = (STAGES - 1) * STAGE_BYTES;
// A halo tile's pixels are padded into different banks, not swizzled, so that a tap only adds to an address.
constexpr int HALO_PIXELS = TILE_M / 64 * 100, PIXEL_BYTES = ROW_BYTES + 16;
// A halo tile is replaced while the next one is read, which with upsampling lasts only four steps.
static_assert(THREADS % 128 == 0 && WARP_M <= 64 && (!HALOS || (HALOS == 2 && STAGES <= 4)));

using Sums = Strip<WARP_N>[STRIPS];

// Puts any eight neighbouring rows in different banks. Offsets of whole kilobytes can be added afterwards.
__device__ inline u32 swizzle(u32 address) { return address ^ (address >> 3 & (ROW_BYTES - 16)); }

// The halo tiles take turns, behind the ring.
__device__ inline u32 halo_offset(const Arguments& p, u32 step) { return STAGES * STAGE_BYTES + step / p.inner_steps % 2 * PIXEL_BYTES * HALO_PIXELS; }

// A thread copies the same vector of every PASS_ROWS-th row. Within a run of steps, which is one tap's channels or
// one halo tile's taps, its pointers only move on.
struct Loader {
  static constexpr int PASS_ROWS = THREADS / VECTORS, PASS_BYTES = 16 * THREADS;
  static constexpr int INPUT_PASSES = ceil_div(HALOS ? HALO_PIXELS : TILE_M, PASS_ROWS), WEIGHT_PASSES = ceil_div(TILE_N, PASS_ROWS);
  const Arguments& p;
  const Tile& tile;
  const u32 ring;
  const int row = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
  int step, run_end, end;
  int channels_left;         // none past the last channel and past the last step, where zeros are written
  int weight_column;         // where `weights` will be when the run ends
  int pixels[INPUT_PASSES];  // that its rows come from; -1 in the padding
  const half *inputs[INPUT_PASSES], *weights[WEIGHT_PASSES];

  __device__ Loader(const Arguments& p, const Tile& tile, const Share& share, u32 ring)
      : p(p), tile(tile), ring(ring), step(share.first_step), run_end(step), end(step + share.steps) {
    if (HALOS) start_weights(false);
    const auto corner = [&](int cell) { return Window(p, pixel_of(p, min(tile.row + 64 * cell, p.rows - 64))); };
    UNROLL for (int pass = 0; HALOS && pass < INPUT_PASSES; ++pass) {
      const int cell = pass * PASS_ROWS / 100, first = pass * PASS_ROWS % 100;
      const bool next = first + PASS_ROWS > 100 && cell + 1 < TILE_M / 64 && first + row >= 100;
      const u32 index = first + row - 100 * next;
      Window window = corner(cell);
      if (const Window following = corner(cell + 1); next) window = following;
      pixels[pass] = pixel_at(window, index / 10, index % 10);
    }
  }

  __device__ int pixel_at(const Window& window, int down, int across) const {
    const u32 y = window.y + down, x = window.x + across;
    return y < p.height && x < p.width ? (window.image * p.height + y) * p.width + x : ~0u;
  }

  // Columns past the edge, like rows there, repeat the last ones and are never stored.
  __device__ void start_weights(bool bypass) {
    const u32 depth = bypass ? p.channels[1] + p.channels[2] : p.taps_y * p.taps_x.value * p.channels[0];
    UNROLL for (int pass = 0; pass < WEIGHT_PASSES; ++pass) {
      const u32 column = pass * PASS_ROWS + row, block = min(tile.column + column / 32 * 32, p.columns - 32);
      const u32 filter = tile.phase * p.columns + (FINISH == GEGLU ? block / 2 : block) + weight_row(p, column % 32);
      weights[pass] = p.weights[bypass] + 8 * vector + u64(filter) * depth;
    }
    weight_column = 0;
  }

  __device__ u32 weight_stride() const { return HALOS ? p.channels[0] : TILE_K; }

  __device__ void start_run() {
    if (step == end) {
      channels_left = 0, run_end = step + STAGES - 1;
      return;
    }
    const Cursor cursor(p, step);
    const bool bypass = !HALOS && cursor.input > 0;
    // A last step with fewer channels is a run of its own.
    const int length = HALOS ? p.inner_steps.value - step % p.inner_steps : max(u32(cursor.channels - cursor.channel) / TILE_K, 1);
    run_end = min(step + length, end);
    channels_left = cursor.channels - cursor.channel - 8 * vector;

    if (!HALOS) start_weights(bypass);
    UNROLL for (auto& row : weights) row += cursor.weight_column - weight_column;
    weight_column = cursor.weight_column + length * weight_stride();

    UNROLL for (int pass = 0; !HALOS && pass < INPUT_PASSES; ++pass) pixels[pass] = min(tile.row + row + pass * PASS_ROWS, p.rows - 1);
    if (!(HALOS || NORMALISE || ROW_STATISTICS || bypass || p.pointwise)) {
      UNROLL for (int& pixel : pixels) pixel = pixel_at(Window(p, pixel), cursor.tap_y + tile.phase / 2, cursor.tap_x + tile.phase % 2);
    }
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass)
      inputs[pass] = p.inputs[HALOS ? 0 : cursor.input] + (cursor.channel + 8 * vector) + u64(u32(pixels[pass])) * u32(cursor.channels);

    const u32 halo = ring + halo_offset(p, step) + PIXEL_BYTES * row + 16 * vector;
    UNROLL for (int pass = 0; HALOS && pass < INPUT_PASSES; ++pass)
      copy_async_if(row + pass * PASS_ROWS < HALO_PIXELS, halo + PIXEL_BYTES * pass * PASS_ROWS, inputs[pass], reads(pass));
  }

  __device__ bool reads(int pass) const { return channels_left > 0 && pixels[pass] >= 0; }

  __device__ void load(u32 stage_offset) {
    const u32 target = swizzle(ring + 16 * threadIdx.x) + stage_offset;
    UNROLL for (int pass = 0; !HALOS && pass < INPUT_PASSES; ++pass) {
      copy_async_if(true, target + WEIGHT_BYTES + pass * PASS_BYTES, inputs[pass], reads(pass));
      inputs[pass] += TILE_K;
    }
    UNROLL for (int pass = 0; pass < WEIGHT_PASSES; ++pass) {
      const bool in_tile = (pass + 1) * PASS_ROWS <= TILE_N || row < TILE_N % PASS_ROWS;
      copy_async_if(in_tile, target + pass * PASS_BYTES, weights[pass], channels_left > 0);
      weights[pass] += weight_stride();
    }
    commit_copies();
  }

  __device__ void fill_ring() {
    _Pragma("unroll 1") for (int stage = 0; stage < LAST_STAGE; stage += STAGE_BYTES, ++step) {
      if (step == run_end) start_run();
      load(stage);
    }
  }
};

// Where a warp's part of a tile starts.
struct Warp {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 / WARPS_N * WARP_M, column = threadIdx.x / 32 % WARPS_N * WARP_N;
};

// The rows that a lane names to ldmatrix, for each 16 channels of a step.
struct Rows {
  static constexpr int STRIP_BYTES = HALOS ? 2 * 10 * PIXEL_BYTES : 16 * ROW_BYTES;  // in a halo tile, two lines of pixels
  u32 inputs[TILE_K / 16], weights[TILE_K / 16];

  __device__ explicit Rows(u32 ring) {
    const Warp warp;
    const int lane = warp.lane, pixel = warp.row / 64 * 100 + (warp.row / 8 % 8 + lane / 8 % 2) * 10 + lane % 8;
    UNROLL for (int k = 0; k < TILE_K / 16; ++k) {
      weights[k] = swizzle(ring + (warp.column + lane % 8 + lane / 16 * 8) * ROW_BYTES + 16 * (2 * k + lane / 8 % 2));
      inputs[k] = HALOS ? ring + PIXEL_BYTES * pixel + 16 * (2 * k + lane / 16)
                          : swizzle(ring + WEIGHT_BYTES + (warp.row + lane % 16) * ROW_BYTES + 16 * (2 * k + lane / 16));
    }
  }
};

// Where a step's tap starts in its halo tile.
__device__ inline u32 tap_corner(const Arguments& p, const Tile& tile, u32 step) {
  const u32 tap = step % p.inner_steps;
  return halo_offset(p, step) + PIXEL_BYTES * (10 * (tap / p.taps_x + tile.phase / 2) + tap % p.taps_x + tile.phase % 2);
}

// For HALF_SUMS: the sums since the last flush. Short runs bound what fp16 can lose.
struct HalfSums {
  static constexpr int STEPS = 256 / TILE_K;
  u32 pairs[STRIPS][WARP_N / 4] = {};

  __device__ void flush(Sums& strips) {
    UNROLL for (int i = 0; i < STRIPS * WARP_N / 4; ++i) {
      const int s = i / (WARP_N / 4), pair = i % (WARP_N / 4);
      const float2 values = unpack(pairs[s][pair]);
      strips[s].sums[2 * pair] += values.x, strips[s].sums[2 * pair + 1] += values.y, pairs[s][pair] = 0;
    }
  }
};

// A step is ITEMS fragments of weights, each 16 columns by 16 channels. A fragment is multiplied LAG items after it is
// loaded, so the first products of a step are the last of the step before. Those of the very first step add zeros.
// The inner loop has next to no other arithmetic, which on some cards takes its time from the products.
template <bool IN_FP8>
__device__ void multiply(const Arguments& p, const Tile& tile, Loader& loader, Sums& strips) {
  constexpr int ACROSS = WARP_N / 16, ITEMS = TILE_K / 16 * ACROSS, LAG = 2;
  const Rows rows(loader.ring);
  u32 inputs[TILE_K / 16][STRIPS][4] = {}, weights[ITEMS][4] = {};
  HalfSums half_sums;
  const auto multiply_item = [&](int item) {
    UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
      const u32 *a = inputs[item / ACROSS][i / 2], *b = weights[item] + i % 2 * 2;
      const int first = item % ACROSS * 8 + i % 2 * 4;
      if (PRODUCTS == HALF_SUMS) mma(half_sums.pairs[i / 2] + first / 2, a, b);
      else if (IN_FP8) mma_fp8(strips[i / 2].sums + first, a, b);
      else mma(strips[i / 2].sums + first, a, b);
    }
  };
  u32 stage = 0, free_stage = LAST_STAGE;
  int steps_done = 0;
  _Pragma("unroll 1") do {
    if (loader.step == loader.run_end) loader.start_run();
    int left = loader.run_end - loader.step;
    loader.step = loader.run_end;
    // Each lane works out the corner for one of these steps, from the last backwards.
    const u32 corners = tap_corner(p, tile, max(loader.run_end - STAGES - int(threadIdx.x % 32), 0));
    _Pragma("unroll 1") do {
      --left;
      const u32 input_offset = HALOS ? __shfl_sync(ALL_LANES, corners, left) : stage;
      wait_for_copies<STAGES - 2>();
      __syncthreads();
      UNROLL for (int item = 0; item < ITEMS; ++item) {
        const int k = item / ACROSS;
        UNROLL for (int s = 0; item % ACROSS == 0 && s < STRIPS; ++s)
          load_matrices(inputs[k][s], rows.inputs[k] + input_offset + s * rows.STRIP_BYTES);
        load_matrices(weights[item], rows.weights[k] + stage + item % ACROSS * 16 * ROW_BYTES);
        multiply_item((item + ITEMS - LAG) % ITEMS);
        if (item == (STAGES > 2 ? ITEMS / 4 : 0)) loader.load(free_stage);
      }
      free_stage = stage, stage = stage == LAST_STAGE ? 0 : stage + STAGE_BYTES;
      if (PRODUCTS == HALF_SUMS && ++steps_done % HalfSums::STEPS == 0) half_sums.flush(strips);
    } while (left);
  } while (loader.step < loader.end + STAGES - 1);
  UNROLL for (int item = ITEMS - LAG; item < ITEMS; ++item) multiply_item(item);
  if (PRODUCTS == HALF_SUMS) half_sums.flush(strips);
  wait_for_copies<0>();
  if (GROUP_STATISTICS) __syncthreads();  // everyone has left the ring
}

// For NORMALISE. A lane adds up whole rows, so that all loads of a warp are in flight at once.
struct WarpSpreads {
  static constexpr int ROWS = ceil_div(WARP_M, 32), BATCH = 10;
  float inverse[ROWS];

  __device__ void load(const Arguments& p, int first_row) {
    float2 sums[ROWS] = {};
    _Pragma("unroll 1") for (int first = 0; first < p.input_strips; first += BATCH) {
      UNROLL for (int i = 0; i < BATCH * ROWS; ++i) {
        const int strip = first + i / ROWS, row = min(first_row + i % ROWS * 32 + threadIdx.x % 32, p.rows - 1);
        const float2 part = reinterpret_cast<const float2*>(p.input_statistics)[min(strip, p.input_strips - 1) * p.rows + row];
        if (strip < p.input_strips) sums[i % ROWS].x += part.x, sums[i % ROWS].y += part.y;
      }
    }
    UNROLL for (int i = 0; i < ROWS; ++i) inverse[i] = inverse_spread(p, sums[i].x, sums[i].y);
  }

  __device__ RowSpreads of_strip(int s) const {
    const int lane = s % 2 * 16 + threadIdx.x % 32 / 4;
    return {__shfl_sync(ALL_LANES, inverse[s / 2], lane), __shfl_sync(ALL_LANES, inverse[s / 2], lane + 8)};
  }
};

// Split K: the block that arrives last adds up every block's sums, always in the same order.
__device__ bool gather_split(const Arguments& p, Sums& strips) {
  constexpr int QUADS = Strip<WARP_N>::QUADS, PARTIAL = STRIPS * QUADS * THREADS;
  const u32 split = p.split.value;
  float4* partials = reinterpret_cast<float4*>(p.partials) + blockIdx.x * split * PARTIAL + threadIdx.x;
  UNROLL for (int i = 0; i < STRIPS * QUADS; ++i)
    __stcg(partials + blockIdx.y * PARTIAL + THREADS * i, strips[i / QUADS].quad(i % QUADS));
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && count_arrival(p.arrivals + blockIdx.x, split))) return false;

  UNROLL for (auto& strip : strips) strip = {};
  _Pragma("unroll 1") for (int rank = 0; rank < split; ++rank) {
    UNROLL for (int i = 0; i < STRIPS * QUADS; ++i)
      strips[i / QUADS].add_quad(i % QUADS, __ldcg(partials + rank * PARTIAL + THREADS * i));
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) gemm_sm80(const __grid_constant__ Arguments p) {
  extern __shared__ __align__(1024) char shared[];
  const Warp warp;
  const Tile tile(p, blockIdx.x);
  Share share(p, blockIdx.y, p.split);
  Sums strips = {};
  WarpSpreads spreads = {};

  wait_for_predecessor();
  // The taps get a loop of their own: a choice of instruction at each product would cost registers and moves.
  if (PRODUCTS == FP8_BUT_BYPASS && share.in_fp8(p, 0)) {
    Loader loader(p, tile, share.take(p.tap_steps - share.first_step), shared_address(shared));
    loader.fill_ring();
    multiply<true>(p, tile, loader, strips);
    __syncthreads();
  }
  if (PRODUCTS != FP8_BUT_BYPASS || share.steps) {
    Loader loader(p, tile, share, shared_address(shared));
    loader.fill_ring();
    if (NORMALISE) spreads.load(p, tile.row + warp.row);
    multiply<PRODUCTS == ALL_FP8>(p, tile, loader, strips);
  }
  start_successor();
  if (p.split.value > 1 && !gather_split(p, strips)) return;

  // All addends are asked for before the first store if registers allow, and otherwise a few blocks ahead.
  constexpr bool ROOMY = STRIPS * WARP_N <= 256;
  const auto place = [&](int s) { return Place{tile.row + warp.row + 16 * s, tile.column + warp.column, tile.phase}; };
  const auto statistics = reinterpret_cast<float(*)[TILE_N]>(shared);
  Addends<WARP_N> addends[STRIPS];
  UNROLL for (int s = 0; ROOMY && s < STRIPS; ++s) addends[s].load(p, place(s));
  UNROLL for (int s = 0; s < STRIPS; ++s) {
    strips[s].finish<ROOMY, 3>(p, place(s), addends[s], NORMALISE ? spreads.of_strip(s) : RowSpreads{});
    if (GROUP_STATISTICS) strips[s].measure(statistics[warp.row / 16 + s] + warp.column);
  }
  if (GROUP_STATISTICS) {
    __syncthreads();
    for (int row = threadIdx.x / 128 * 64; row < TILE_M; row += THREADS / 2) store_group_statistics(p, tile, tile.row + row, statistics + row / 16);
  }
}
