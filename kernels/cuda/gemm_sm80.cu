// Linear layers and direct convolutions on mma.sync.
//
// A tile's way through a block, in which every warp both loads and multiplies:
//   1. cp.async copies each step's weights into a ring of stages in shared memory, STAGES - 1 steps ahead. The step's
//      input goes into a second ring: plain rows, or one tap's windows, with zeros for the padding. With HALOS two halo
//      tiles take turns in that ring's place, and each serves all taps.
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
constexpr int ROW_BYTES = 2 * TILE_K, INPUT_BYTES = TILE_M * ROW_BYTES, WEIGHT_BYTES = TILE_N * ROW_BYTES;
constexpr int HALO_ROWS = TILE_M / 64 * 100, HALO_BYTES = HALO_ROWS * ROW_BYTES;
// A halo tile is replaced while the next one is read, which with upsampling lasts only four steps.
static_assert(THREADS % 128 == 0 && WARP_M <= 64 && (!HALOS || (HALOS == 2 && STAGES <= 4)));

using Sums = Strip<WARP_N>[STRIPS];

// Puts any eight neighbouring rows in different banks. Offsets of whole kilobytes can be added afterwards.
__device__ inline u32 swizzle(u32 address) { return address ^ (address >> 3 & (ROW_BYTES - 16)); }

// Steps that one filling of the rings serves. The bypasses after halo tiles are a leg of their own.
struct Leg {
  int first, end;
  bool by_halo;
  u32 weight_ring, input_ring;

  __device__ Leg(const Arguments& p, int first, int last, u32 shared)
      : first(first), by_halo(HALOS && first < p.tap_steps), weight_ring(shared), input_ring(shared + STAGES * WEIGHT_BYTES) {
    end = by_halo ? min(last, p.tap_steps) : last;
  }

  __device__ u32 halo(const Arguments& p, u32 step) const { return input_ring + step / p.inner_steps % 2 * HALO_BYTES; }
};

// A thread copies the same vector of every PASS_ROWS-th row. Within a run of steps, which is one tap's channels or
// one halo tile's taps, its pointers only move on, so that a step needs no branch.
struct Loader {
  static constexpr int VECTORS = TILE_K / 8, PASS_ROWS = THREADS / VECTORS, PASS_BYTES = 16 * THREADS;
  static constexpr int INPUT_PASSES = TILE_M / PASS_ROWS, HALO_PASSES = ceil_div(HALO_ROWS, PASS_ROWS);
  static constexpr int COPIES = INPUT_PASSES + ceil_div(TILE_N, PASS_ROWS);
  const Arguments& p;
  const Tile& tile;
  const Leg& leg;
  const int row = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
  int step = leg.first, run_end = step;
  int columns_left = min(p.columns - tile.column, TILE_N) - row;  // none once the leg is loaded
  bool copies_input = !leg.by_halo;
  const char *input, *weights;
  int channels_left, pixel_bytes, filter_bytes;
  int pixels[HALOS ? HALO_PASSES : INPUT_PASSES];  // that its rows come from; -1 in the padding

  __device__ Loader(const Arguments& p, const Tile& tile, const Leg& leg) : p(p), tile(tile), leg(leg) {
    const auto corner = [&](int cell) { return Window(p, pixel_of(p, min(tile.row + 64 * cell, p.rows - 64))); };
    UNROLL for (int pass = 0; leg.by_halo && pass < HALO_PASSES; ++pass) {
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

  __device__ void begin_step() {
    if (step != run_end) return;
    if (step == leg.end) {
      columns_left = 0, copies_input = false;
      return;
    }
    const Cursor cursor(p, step);
    const bool bypass = cursor.input > 0;
    channels_left = cursor.channels - cursor.channel - 8 * vector, pixel_bytes = 2 * cursor.channels;
    filter_bytes = bypass ? 2 * (p.channels[1] + p.channels[2]) : p.taps_y * p.taps_x.value * pixel_bytes;
    input = reinterpret_cast<const char*>(p.inputs[cursor.input] + cursor.channel + 8 * vector);
    weights = reinterpret_cast<const char*>(p.weights[bypass] + cursor.weight_column + 8 * vector);
    weights += (long long)(tile.phase * p.columns + weight_row(p, tile.column + row)) * filter_bytes;
    if (leg.by_halo) {
      run_end = min(int(step + p.inner_steps.value - step % p.inner_steps), leg.end);
      const u32 target = swizzle(leg.halo(p, step) + 16 * threadIdx.x);
      UNROLL for (int pass = 0; pass < HALO_PASSES; ++pass) copy_pixel(row + pass * PASS_ROWS < HALO_ROWS, target, pass);
      return;
    }
    run_end = min(step + ceil_div(cursor.channels - cursor.channel, TILE_K), leg.end);
    // Rows past the edge repeat the last one, and are never stored.
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass) pixels[pass] = pixel_of(p, min(tile.row + row + pass * PASS_ROWS, p.rows - 1));
    if (HALOS || bypass || p.pointwise) return;
    UNROLL for (int& pixel : pixels) pixel = pixel_at(Window(p, pixel), cursor.tap_y + tile.phase / 2, cursor.tap_x + tile.phase % 2);
  }

  __device__ void copy_pixel(bool wanted, u32 tile, int pass) const {
    copy_async_if(wanted, tile + pass * PASS_BYTES, input + (long long)pixels[pass] * pixel_bytes, pixels[pass] >= 0 && channels_left > 0);
  }

  // One of a step's COPIES, so that they can be spread between the products.
  __device__ void copy(int stage, int index) const {
    const int pass = index - INPUT_PASSES;
    const u32 own = swizzle(leg.weight_ring + 16 * threadIdx.x);
    if (pass < 0) return copy_pixel(copies_input, own + STAGES * WEIGHT_BYTES + stage * INPUT_BYTES, index);
    copy_async_if(pass * PASS_ROWS < columns_left, own + stage * WEIGHT_BYTES + pass * PASS_BYTES,
                  weights + (long long)weight_row(p, pass * PASS_ROWS) * filter_bytes, channels_left > 0);
  }

  __device__ void end_step() {
    commit_copies();
    ++step, weights += leg.by_halo ? pixel_bytes : ROW_BYTES;
    if (!leg.by_halo) input += ROW_BYTES, channels_left -= TILE_K;
  }

  __device__ void fill_ring() {
    _Pragma("unroll 1") for (int stage = 0; stage < STAGES - 1; ++stage) {
      begin_step();
      UNROLL for (int index = 0; index < COPIES; ++index) copy(stage, index);
      end_step();
    }
  }
};

// Where a warp's part of a tile starts.
struct Warp {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 / WARPS_N * WARP_M, column = threadIdx.x / 32 % WARPS_N * WARP_N;
};

// The rows that a lane names to ldmatrix in one step, for its first 16 channels.
struct Rows {
  u32 inputs[STRIPS], weights;

  __device__ Rows(const Arguments& p, const Tile& tile, const Leg& leg, u32 step, int stage) {
    const Warp warp;
    const int lane = warp.lane;
    weights = swizzle(leg.weight_ring + (warp.column + lane % 8 + lane / 16 * 8) * ROW_BYTES + lane / 8 % 2 * 16) + stage * WEIGHT_BYTES;
    // In a halo tile a strip is two lines of 8 pixels, 10 apart, and the tap moves them.
    const u32 tap = step % p.inner_steps, corner = tap + (10 - p.taps_x.value) * (tap / p.taps_x) + tile.phase / 2 * 10 + tile.phase % 2;
    const u32 in_halo = leg.halo(p, step) + (warp.row / 64 * 100 + (warp.row / 8 % 8 + lane / 8 % 2) * 10 + lane % 8 + corner) * ROW_BYTES;
    const u32 in_stage = leg.input_ring + (warp.row + lane % 16) * ROW_BYTES;
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      if (HALOS) inputs[s] = swizzle((leg.by_halo ? in_halo + 20 * s * ROW_BYTES : in_stage + (stage * TILE_M + 16 * s) * ROW_BYTES) + lane / 16 * 16);
      else inputs[s] = swizzle(in_stage + lane / 16 * 16) + (stage * TILE_M + 16 * s) * ROW_BYTES;
    }
  }
};

// A step is ITEMS fragments of weights, each 16 columns by 16 channels. A fragment is multiplied LAG items after it is
// loaded, so the first products of a step are the last of the step before. Those of the very first step add zeros.
__device__ void multiply(const Arguments& p, const Tile& tile, const Leg& leg, Loader& loader, Sums& strips) {
  constexpr int ACROSS = WARP_N / 16, ITEMS = TILE_K / 16 * ACROSS, LAG = ACROSS * STRIPS < 8 ? ACROSS : 8 / STRIPS;
#ifndef CLUMPS
#define CLUMPS 1
#endif
#ifndef FIRST
#define FIRST (STAGES > 2 ? ITEMS / 4 : 0)
#endif
  u32 inputs[TILE_K / 16][STRIPS][4] = {}, weights[ITEMS][4] = {};
  const auto multiply_item = [&](int item) {
    UNROLL for (int i = 0; i < 2 * STRIPS; ++i)
      mma(strips[i / 2].sums + item % ACROSS * 8 + i % 2 * 4, inputs[item / ACROSS][i / 2], weights[item] + i % 2 * 2);
  };
  int step = leg.first, stage = 0, free_stage = STAGES - 1;
  Rows rows(p, tile, leg, step, stage);
  // At the end of the loop's body: at its start, the assembler would move the lagging products ahead of the barrier.
  const auto begin_step = [&] {
    loader.begin_step();
    wait_for_copies<STAGES - 2>();
    __syncthreads();
  };
  begin_step();
  _Pragma("unroll 1") do {
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const int k = item / ACROSS;  // 16 channels are two vectors, which the swizzle has exchanged with others
      UNROLL for (int s = 0; item % ACROSS == 0 && s < STRIPS; ++s) load_matrices(inputs[k][s], rows.inputs[s] ^ 32 * k);
      load_matrices(weights[item], (rows.weights ^ 32 * k) + item % ACROSS * 16 * ROW_BYTES);
      multiply_item((item + ITEMS - LAG) % ITEMS);
      UNROLL for (int index = 0; index < Loader::COPIES; ++index)
        if (FIRST + index * CLUMPS / Loader::COPIES * ITEMS / 2 / CLUMPS == item) loader.copy(free_stage, index);
    }
    loader.end_step();
    free_stage = stage, stage = stage + 1 == STAGES ? 0 : stage + 1;
    rows = Rows(p, tile, leg, ++step, stage);
    begin_step();
  } while (step < leg.end);
  UNROLL for (int item = ITEMS - LAG; item < ITEMS; ++item) multiply_item(item);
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
  const Share share(p, blockIdx.y, p.split);
  Sums strips = {};
  WarpSpreads spreads = {};

  wait_for_predecessor();
  int step = share.first_step;
  _Pragma("unroll 1") do {
    const Leg leg(p, step, share.first_step + share.steps, shared_address(shared));
    Loader loader(p, tile, leg);
    loader.fill_ring();
    if (NORMALISE) spreads.load(p, tile.row + warp.row);
    multiply(p, tile, leg, loader, strips);
    step = leg.end;
  } while (HALOS && step < share.first_step + share.steps);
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
