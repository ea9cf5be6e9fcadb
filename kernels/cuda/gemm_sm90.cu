// Linear layers and direct convolutions on wgmma. One thread feeds a ring of stages by TMA, whose im2col mode
// gathers the windows and pads them; each warpgroup multiplies 64 rows. A cluster splits a tile's reduction.
// Defined by the host, besides those of gemm.cuh: BLOCKS_PER_SM.

#include "hopper.cuh"
#include "gemm.cuh"

constexpr int WARPS = TILE_M / 16;  // that multiply; one more loads
constexpr int INPUT_BYTES = TILE_M * 128, STAGE_BYTES = (TILE_M + TILE_N) * 128;
static_assert(TILE_K == 64);

struct Maps {
  TensorMap inputs[3], weights[2];
};

__device__ void produce(const Arguments& p, const Maps& maps, const Work& work, u32 stages, Pipeline<STAGES> ring) {
  const int weight_block = (work.phase * p.columns + work.column) / 32;
  const Window window(p, work.row);

  const auto load_weights = [&](const Cursor& cursor, const Pipeline<STAGES>& slot) {
    slot.full().arrive_expecting(STAGE_BYTES);
    const u32 target = stages + slot.stage * STAGE_BYTES + INPUT_BYTES;
    maps.weights[cursor.input > 0].load_reordered(target, slot.full(), cursor.weight_column(p), weight_block);
  };

  // The first weights come from DRAM, and can be on their way while the previous kernel finishes.
  Cursor cursor(p, work.first_step), early = cursor;
  for (int step = 0; step < min(work.steps, STAGES); ++step, early.advance(p)) load_weights(early, {ring.barriers, step});
  wait_for_predecessor();

  for (int step = 0; step < work.steps; ++step, cursor.advance(p), ring.advance()) {
    if (step >= STAGES) {
      ring.wait_until_empty();
      load_weights(cursor, ring);
    }
    const u32 target = stages + ring.stage * STAGE_BYTES;
    if (cursor.input > 0 || p.pointwise) {
      maps.inputs[cursor.input].load(target, ring.full(), cursor.channel, work.row);
    } else {
      maps.inputs[0].load_windows(target, ring.full(), cursor.channel, window.x, window.y, window.image,
                                  cursor.tap_x + work.phase % 2, cursor.tap_y + work.phase / 2);
    }
  }
}

// Split K: each strip has one owner in the cluster. The others write their sums into the owner's idle stages,
// and the owner adds them in the order of their ranks.
__device__ void gather_split(const Arguments& p, const Work& work, int warp, int owner, char* shared, Strip<TILE_N>& strip) {
  constexpr int QUADS = Strip<TILE_N>::QUADS, PARTIAL = 32 * QUADS;
  const float4* partials = reinterpret_cast<float4*>(shared) + (warp - owner) * PARTIAL + threadIdx.x % 32;
  cluster_arrive_relaxed();
  cluster_wait();
  if (work.rank != owner) {
    const u32 target = peer_address(partials + work.rank * PARTIAL, owner);
    UNROLL for (int i = 0; i < QUADS; ++i) store_to_peer(target + 32 * i * sizeof(float4), strip.quad(i));
  }
  cluster_arrive();
  cluster_wait();
  if (work.rank != owner) return;
  _Pragma("unroll 1") for (int rank = 0; rank < p.split; ++rank) {
    if (rank == owner) continue;
    UNROLL for (int i = 0; i < QUADS; ++i) strip.add_quad(i, partials[rank * PARTIAL + 32 * i]);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, BLOCKS_PER_SM)
    gemm_sm90(const __grid_constant__ Arguments p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  const u32 stages = shared_address(shared);
  const int warp = warp_index();
  if (threadIdx.x == 32 * WARPS) maps.weights[0].prefetch(), maps.inputs[0].prefetch();
  Pipeline<STAGES> ring{stages + STAGES * STAGE_BYTES};
  ring.initialise(WARPS);
  const Work work(p);

  if (warp == WARPS) {
    if (elect_one_lane()) produce(p, maps, work, stages, ring);
    return;
  }

  const int row = work.row + 16 * warp, owner = u32(warp) % p.split;
  Strip<TILE_N> strip;
  if (work.rank == owner) strip.start_with_bias(p, work.column);
  wait_for_predecessor();
  if (work.rank == owner) strip.add_activations(p, row, work.column, work.phase);

  // A stage is released one step late, so that the tensor cores always have a product queued.
  Pipeline<STAGES> previous = ring;
  pin(strip.sums);
  int step = 0;
  _Pragma("unroll 1") do {  // a loop that might not run would make the assembler serialise the products
    const u32 stage = stages + ring.stage * STAGE_BYTES;
    const u64 inputs = tile_descriptor(stage + warp / 4 * 64 * 128), weights = tile_descriptor(stage + INPUT_BYTES);
    ring.wait_until_full();
    wgmma_begin();
    UNROLL for (int k = 0; k < TILE_K / 16; ++k) wgmma(strip.sums, inputs + 2 * k, weights + 2 * k);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) previous.release();
    previous = ring, ring.advance();
  } while (++step < work.steps);
  start_successor();
  wgmma_wait<0>();
  pin(strip.sums);

  if (p.split > 1) gather_split(p, work, warp, owner, shared, strip);
  if (work.rank == owner) strip.finish(p, row, work.column, work.phase);
}
