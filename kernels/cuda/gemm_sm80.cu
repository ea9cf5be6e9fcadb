// Linear layers and direct convolutions on mma.sync. Four warps; cp.async gathers windows straight from the image.
// Defined by the host, besides those of gemm.cuh: WARPS_N, the warps across a tile.

#include "gemm.cuh"

constexpr int THREADS = 128, WARP_M = TILE_M / (4 / WARPS_N), WARP_N = TILE_N / WARPS_N, STRIPS = WARP_M / 16;
constexpr int ROW_BYTES = 2 * TILE_K, STAGE_BYTES = (TILE_M + TILE_N) * ROW_BYTES;
constexpr int VECTORS = TILE_K / 8, ROWS_PER_PASS = THREADS / VECTORS;
static_assert(TILE_K == 32);

// Swizzled, so that the eight rows of an ldmatrix fall in different banks.
__device__ inline u32 place(int row, int vector) { return row * ROW_BYTES + 16 * (vector ^ (row / 2 % 4)); }

// A thread copies the same vector of every ROWS_PER_PASS-th row, at each step.
struct Loader {
  static constexpr int INPUT_PASSES = TILE_M / ROWS_PER_PASS, WEIGHT_PASSES = TILE_N / ROWS_PER_PASS;
  const Arguments& p;
  const Work& work;
  Cursor cursor;
  const int row = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
  int pixel[INPUT_PASSES], y[INPUT_PASSES], x[INPUT_PASSES];

  __device__ Loader(const Arguments& p, const Work& work) : p(p), work(work), cursor(p, work.first_step) {
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass) {
      const Window window(p, own_row(pass));
      y[pass] = window.y + work.phase / 2, x[pass] = window.x + work.phase % 2;
      pixel[pass] = (window.image * p.height + y[pass]) * p.width + x[pass];
    }
  }

  // Rows and columns past the edge repeat the last one, and are never stored.
  __device__ int own_row(int pass) const { return min(work.row + row + pass * ROWS_PER_PASS, p.rows - 1); }

  __device__ void load(u32 stage) {
    const int channels = p.channels[cursor.input], channel = cursor.channel + 8 * vector;
    const bool bypass = cursor.input > 0, exists = channel < channels;
    const u32 target = stage + place(row, vector);

    const half* input = p.inputs[cursor.input] + channel;
    UNROLL for (int pass = 0; pass < INPUT_PASSES; ++pass) {
      const bool inside = u32(y[pass] + cursor.tap_y) < p.height && u32(x[pass] + cursor.tap_x) < p.width;
      const int source = bypass ? own_row(pass) : pixel[pass] + cursor.tap_y * p.width + cursor.tap_x;
      copy_async(target + pass * ROWS_PER_PASS * ROW_BYTES, input + (long long)source * channels, exists && (bypass || inside));
    }

    const int depth = bypass ? p.channels[1] + p.channels[2] : p.taps_y * p.taps_x * p.channels[0];
    const half* weights = p.weights[bypass] + cursor.weight_column(p) + 8 * vector;
    UNROLL for (int pass = 0; pass < WEIGHT_PASSES; ++pass) {
      const int column = min(work.column + pass * ROWS_PER_PASS, p.columns - 32) + row;
      const int source = work.phase * p.columns + weight_row(p, column);
      copy_async(target + (TILE_M + pass * ROWS_PER_PASS) * ROW_BYTES, weights + (long long)source * depth, exists);
    }
    cursor.advance(p);
  }
};

// Split K: the warp that arrives last adds up every block's sums, always in the same order.
__device__ bool gather_split(const Arguments& p, const Work& work, Strip<WARP_N> (&strips)[STRIPS]) {
  constexpr int QUADS = Strip<WARP_N>::QUADS, PARTIAL = STRIPS * QUADS * 32;
  const int lane = threadIdx.x % 32, warp_tile = 4 * work.tile + threadIdx.x / 32;
  float4* partials = reinterpret_cast<float4*>(p.partials) + warp_tile * p.split * PARTIAL + lane;
  UNROLL for (int i = 0; i < STRIPS * QUADS; ++i)
    __stcg(partials + work.rank * PARTIAL + 32 * i, strips[i / QUADS].quad(i % QUADS));
  __threadfence();
  __syncwarp();
  const u32 earlier = lane == 0 ? atomicInc(reinterpret_cast<u32*>(p.arrivals) + warp_tile, p.split - 1) : 0;
  if (__shfl_sync(ALL_LANES, earlier, 0) != p.split - 1) return false;
  __threadfence();

  UNROLL for (auto& strip : strips) strip = {};
  for (int rank = 0; rank < p.split; ++rank) {
    UNROLL for (int i = 0; i < STRIPS * QUADS; ++i)
      strips[i / QUADS].add_quad(i % QUADS, __ldcg(partials + rank * PARTIAL + 32 * i));
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_sm80(const __grid_constant__ Arguments p) {
  extern __shared__ __align__(128) char shared[];
  const u32 stages = shared_address(shared);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = warp / WARPS_N * WARP_M, warp_column = warp % WARPS_N * WARP_N;
  const Work work(p);
  const int row = work.row + warp_row, column = work.column + warp_column;

  Loader loader(p, work);
  wait_for_predecessor();
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < work.steps) loader.load(stages + step * STAGE_BYTES);
    commit_copies();
  }

  Strip<WARP_N> strips[STRIPS];
  if (work.rank == 0) {
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      strips[s].start_with_bias(p, column);
      strips[s].add_activations(p, row + 16 * s, column, work.phase);
    }
  }

  for (u32 step = 0; step < work.steps; ++step) {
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
        if (step + STAGES - 1 < work.steps) loader.load(stages + (step + STAGES - 1) % STAGES * STAGE_BYTES);
        commit_copies();
      }
    }
  }
  start_successor();

  if (p.split > 1 && !gather_split(p, work, strips)) return;
  UNROLL for (int s = 0; s < STRIPS; ++s) strips[s].finish(p, row + 16 * s, column, work.phase);
}
