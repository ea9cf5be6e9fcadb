// Linear layers and direct convolutions on mma.sync. Four warps; cp.async gathers windows straight from the image.
// Defined by the host, besides those of the headers: WARPS_N, the warps across a tile.

#include "gemm_epilogue.cuh"

constexpr int THREADS = 128, WARP_M = TILE_M / (4 / WARPS_N), WARP_N = TILE_N / WARPS_N, STRIPS = WARP_M / 16;
constexpr int ROW_BYTES = 2 * TILE_K, STAGE_BYTES = (TILE_M + TILE_N) * ROW_BYTES;
constexpr int VECTORS = TILE_K / 8, ROWS_PER_PASS = THREADS / VECTORS;
constexpr bool EARLY_ADDENDS = !ADDEND || WARP_N < 160;  // all at once, if registers allow
static_assert(TILE_K == 32 && !HALOS);

// Swizzled, so that the eight rows of an ldmatrix fall in different banks.
__device__ inline u32 place(int row, int vector) { return row * ROW_BYTES + 16 * (vector ^ (row / 2 % 4)); }

// A thread copies the same vector of every ROWS_PER_PASS-th row, at each step.
struct Loader {
  static constexpr int INPUT_PASSES = TILE_M / ROWS_PER_PASS, WEIGHT_PASSES = TILE_N / ROWS_PER_PASS;
  const Arguments& p;
  const Tile& tile;
  Cursor cursor;
  const int row = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
  int pixel[INPUT_PASSES], y[INPUT_PASSES], x[INPUT_PASSES];

  __device__ Loader(const Arguments& p, const Tile& tile, int first_step) : p(p), tile(tile), cursor(p, first_step) {
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass) {
      const Window window(p, own_row(pass));
      y[pass] = window.y + tile.phase / 2, x[pass] = window.x + tile.phase % 2;
      pixel[pass] = (window.image * p.height + y[pass]) * p.width + x[pass];
    }
  }

  // Rows and columns past the edge repeat the last one, and are never stored.
  __device__ int own_row(int pass) const { return min(tile.row + row + pass * ROWS_PER_PASS, p.rows - 1); }

  __device__ void load(u32 stage) {
    const int channels = cursor.channels, channel = cursor.channel + 8 * vector;
    const bool bypass = cursor.input > 0, exists = channel < channels;
    const u32 target = stage + place(row, vector);

    const half* input = p.inputs[cursor.input] + channel;
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass) {
      const bool inside = u32(y[pass] + cursor.tap_y) < p.height && u32(x[pass] + cursor.tap_x) < p.width;
      const int source = bypass ? own_row(pass) : pixel[pass] + cursor.tap_y * p.width + cursor.tap_x;
      copy_async(target + pass * ROWS_PER_PASS * ROW_BYTES, input + (long long)source * channels, exists && (bypass || inside));
    }

    const int depth = bypass ? p.channels[1] + p.channels[2] : p.taps_y * p.taps_x.value * p.channels[0];
    const half* weights = p.weights[bypass] + cursor.weight_column + 8 * vector;
    UNROLL for (int pass = 0; pass < WEIGHT_PASSES; ++pass) {
      const int column = min(tile.column + pass * ROWS_PER_PASS, p.columns - 32) + row;
      const int source = tile.phase * p.columns + weight_row(p, column);
      copy_async(target + (TILE_M + pass * ROWS_PER_PASS) * ROW_BYTES, weights + (long long)source * depth, exists);
    }
    cursor.advance(p);
  }
};

// Split K: the block that arrives last adds up every block's sums, always in the same order.
__device__ bool gather_split(const Arguments& p, Strip<WARP_N> (&strips)[STRIPS]) {
  constexpr int QUADS = Strip<WARP_N>::QUADS, PARTIAL = STRIPS * QUADS * THREADS;
  float4* partials = reinterpret_cast<float4*>(p.partials) + blockIdx.x * SPLIT * PARTIAL + threadIdx.x;
  UNROLL for (int i = 0; i < STRIPS * QUADS; ++i)
    __stcg(partials + blockIdx.y * PARTIAL + THREADS * i, strips[i / QUADS].quad(i % QUADS));
  __threadfence();
  __syncthreads();
  u32* arrivals = reinterpret_cast<u32*>(p.arrivals) + blockIdx.x;
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(arrivals, SPLIT - 1) == SPLIT - 1)) return false;
  __threadfence();

  UNROLL for (auto& strip : strips) strip = {};
  _Pragma("unroll 1") for (int rank = 0; rank < SPLIT; ++rank) {
    UNROLL for (int i = 0; i < STRIPS * QUADS; ++i)
      strips[i / QUADS].add_quad(i % QUADS, __ldcg(partials + rank * PARTIAL + THREADS * i));
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_sm80(const __grid_constant__ Arguments p) {
  extern __shared__ __align__(128) char shared[];
  const u32 stages = shared_address(shared);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = warp / WARPS_N * WARP_M, warp_column = warp % WARPS_N * WARP_N;
  const Tile tile(p, blockIdx.x);
  const Share share(p, blockIdx.y);

  Loader loader(p, tile, share.first_step);
  wait_for_predecessor();
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < share.steps) loader.load(stages + step * STAGE_BYTES);
    commit_copies();
  }

  const auto place_of = [&](int s) { return Place{tile.row + warp_row + 16 * s, tile.column + warp_column, tile.phase}; };
  RowSpreads spreads[STRIPS];
  UNROLL for (int s = 0; NORMALISE && s < STRIPS; ++s) spreads[s].load(p, place_of(s));

  Strip<WARP_N> strips[STRIPS] = {};
  for (u32 step = 0; step < share.steps; ++step) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this step's stage is full, and everyone has left the previous one
    const u32 stage = stages + step % STAGES * STAGE_BYTES;
    UNROLL for (int k = 0; k < TILE_K / 16; ++k) {
      u32 a[STRIPS][4];
      UNROLL for (int s = 0; s < STRIPS; ++s)
        load_matrices(a[s], stage + place(warp_row + lane % 16, 2 * k + lane / 16) + 16 * s * ROW_BYTES);
      UNROLL for (int n = 0; n < WARP_N; n += 16) {
        u32 b[4];
        load_matrices(b, stage + place(warp_column + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2) + (TILE_M + n) * ROW_BYTES);
        UNROLL for (int s = 0; s < STRIPS; ++s) {
          mma(strips[s].sums + n / 2, a[s], b);
          mma(strips[s].sums + n / 2 + 4, a[s], b + 2);
        }
      }
      if (k == 0) {  // the address arithmetic hides behind the products just issued
        if (step + STAGES - 1 < share.steps) loader.load(stages + (step + STAGES - 1) % STAGES * STAGE_BYTES);
        commit_copies();
      }
    }
  }
  start_successor();

  if (SPLIT > 1 && !gather_split(p, strips)) return;
  const auto statistics = reinterpret_cast<float(*)[TILE_N]>(shared);
  if (GROUP_STATISTICS) __syncthreads();  // everyone has left the stages
  UNROLL for (int s = 0; s < STRIPS; ++s) {
    const Place place = place_of(s);
    Addends<WARP_N> addends;
    if (EARLY_ADDENDS) addends.load(p, place);
    strips[s].finish<EARLY_ADDENDS>(p, place, addends, spreads[s]);
    if (GROUP_STATISTICS) strips[s].measure(statistics[warp_row / 16 + s] + warp_column);
  }
  if (GROUP_STATISTICS) {
    __syncthreads();
    UNROLL for (int row = 0; row < TILE_M; row += 64) store_group_statistics(p, tile, tile.row + row, statistics + row / 16);
  }
}
