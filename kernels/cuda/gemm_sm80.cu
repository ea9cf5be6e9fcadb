// Linear layers and convolutions on mma.sync.
//
// A tile's way through a block:
//   1. Each step's operands arrive in shared memory, as gemm_ring.cuh describes.
//   2. ldmatrix brings fragments into registers a little ahead of the products, across the step's barrier too, so that
//      the tensor cores have work while the warps meet.
//   3. If blocks split the reduction, they leave their sums in global memory, and the last one adds them up.
//   4. The epilogue goes from the registers to global memory.
//
// Defined by the host, besides those of the headers:
//   WARPS_M, WARPS_N   the warps down and across a tile
//   BLOCKS_PER_SM      that must fit a multiprocessor's registers
//   WINOGRAD           only for the main loop of gemm_winograd.cuh

#ifndef WINOGRAD
#define WINOGRAD 0
#endif

#include "gemm_ring.cuh"
#if WINOGRAD
#include "gemm_winograd.cuh"
#endif

// The rows that a lane names to ldmatrix, for each 16 channels of a step.
template <bool BYPASS>
struct Rows {
  static constexpr bool HALO = Ring<BYPASS>::HALO;
  static constexpr int STRIP_BYTES = HALO ? 2 * 10 * PIXEL_BYTES : 16 * ROW_BYTES;  // in a halo tile, two lines of pixels
  u32 inputs[TILE_K / 16], weights[TILE_K / 16];

  __device__ explicit Rows(u32 ring) {
    const Warp warp;
    const int lane = warp.lane, pixel = warp.row / 64 * 100 + (warp.row / 8 % 8 + lane / 8 % 2) * 10 + lane % 8;
    UNROLL for (int k = 0; k < TILE_K / 16; ++k) {
      weights[k] = warp.weights(ring, k);
      inputs[k] = HALO ? ring + PIXEL_BYTES * pixel + 16 * (2 * k + lane / 16)
                       : swizzle(ring + Ring<BYPASS>::WEIGHT_BYTES + (warp.row + lane % 16) * ROW_BYTES + 16 * (2 * k + lane / 16));
    }
  }
};

// A step is ITEMS fragments of weights, each 16 columns by 16 channels. A fragment is multiplied LAG items after it is
// loaded, so the first products of a step are the last of the step before. Those of the very first step add zeros.
template <bool BYPASS, typename Sums>
__device__ void multiply(Loader<BYPASS>& loader, Sums sums_of) {
  constexpr int ACROSS = WARP_N / 16, ITEMS = TILE_K / 16 * ACROSS, LAG = 2;
  const Rows<BYPASS> rows(loader.ring);
  u32 inputs[TILE_K / 16][STRIPS][4] = {}, weights[ITEMS][4] = {};
  const auto multiply_item = [&](int item) {
    UNROLL for (int i = 0; i < 2 * STRIPS; ++i) mma(sums_of(i / 2) + item % ACROSS * 8 + i % 2 * 4, inputs[item / ACROSS][i / 2], weights[item] + i % 2 * 2);
  };
  loader.for_each_step([&](u32 input_offset, u32 stage, auto load_ahead) {
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      const int k = item / ACROSS;
      UNROLL for (int s = 0; item % ACROSS == 0 && s < STRIPS; ++s)
        load_matrices(inputs[k][s], rows.inputs[k] + input_offset + s * rows.STRIP_BYTES);
      load_matrices(weights[item], rows.weights[k] + stage + item % ACROSS * 16 * ROW_BYTES);
      multiply_item((item + ITEMS - LAG) % ITEMS);
      if (item == (Ring<BYPASS>::COUNT > 2 ? ITEMS / 4 : 0)) load_ahead();
    }
  });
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

  __device__ RowScales of_strip(int s) const {
    const int lane = s % 2 * 16 + threadIdx.x % 32 / 4;
    return {__shfl_sync(ALL_LANES, inverse[s / 2], lane), __shfl_sync(ALL_LANES, inverse[s / 2], lane + 8)};
  }
};

// Split K: the block that arrives last adds up every block's sums, always in the same order.
__device__ bool gather_split(const Arguments& p, Strips& strips) {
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
  const auto place = [&](int s) { return Place{tile.row + warp.row + 16 * s, tile.column + warp.column, tile.phase}; };
  Strips strips = {};
  const auto floats = [&](int s) { return strips[s].sums; };
  WarpSpreads spreads = {};
  RowScales scales[STRIPS];

  wait_for_predecessor();
  Loader<false> loader(p, tile, main_share(p, blockIdx.y, p.split), shared_address(shared));
  if (NORMALISE) spreads.load(p, tile.row + warp.row);
#if WINOGRAD
  convolve(loader, strips);
#elif INT8
  prefetch_weight_peaks(p, tile);
  multiply(loader, [&](int s) { return strips[s].integers(); });
  UNROLL for (int s = 0; s < STRIPS; ++s) scales[s].load_input_scales(p, place(s));
  if (BYPASS_APART) dequantise(p, place(0), strips, scales);
#else
  multiply(loader, floats);
#endif
  wait_for_copies<0>();
  if (BYPASS_APART) {
    __syncthreads();  // everyone has left the ring
    Loader<true> bypass(p, tile, bypass_share(p, blockIdx.y, p.split), shared_address(shared));
    multiply(bypass, floats);
    wait_for_copies<0>();
  }
  if (GROUP_STATISTICS) __syncthreads();  // which take the ring's memory
  start_successor();
  if (p.split.value > 1 && !gather_split(p, strips)) return;

  // All addends are asked for before the first store if registers allow, and otherwise a few blocks ahead.
  constexpr bool ROOMY = STRIPS * WARP_N <= 256;
  const auto statistics = reinterpret_cast<float(*)[TILE_N]>(shared);
  Addends<WARP_N> addends[STRIPS];
  UNROLL for (int s = 0; ROOMY && s < STRIPS; ++s) addends[s].load(p, place(s));
  UNROLL for (int s = 0; s < STRIPS; ++s) {
    strips[s].finish<ROOMY, 3>(p, place(s), addends[s], NORMALISE ? spreads.of_strip(s) : scales[s]);
    if (GROUP_STATISTICS) strips[s].measure(statistics[warp.row / 16 + s] + warp.column);
  }
  if (GROUP_STATISTICS) {
    __syncthreads();
    for (int row = threadIdx.x / 128 * 64; row < TILE_M; row += THREADS / 2) store_group_statistics(p, tile, tile.row + row, statistics + row / 16);
  }
}
