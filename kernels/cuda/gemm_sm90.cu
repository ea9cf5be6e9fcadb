// Linear layers and direct convolutions on wgmma. One thread feeds a ring of stages by TMA, whose im2col mode
// gathers the windows and pads them; each warpgroup multiplies 64 rows. A block computes a run of tiles, so that
// the next one's loads hide behind an epilogue; or else a cluster splits one tile's reduction.
// Defined by the host, besides those of the two headers: REGISTERS, the most that a thread may use.

#include "hopper.cuh"
#include "gemm_epilogue.cuh"

constexpr int WARPS = TILE_M / 16, THREADS = 32 * WARPS + 32;  // the first warp after those that multiply loads
constexpr int INPUT_BYTES = TILE_M * 128, STAGE_BYTES = (TILE_M + TILE_N) * 128;
constexpr int EARLY_STEPS = 2;  // whose weights are requested before the previous kernel ends; more delay the inputs
constexpr bool WIDE = TILE_M * TILE_N > 128 * 160;  // then a whole warpgroup stands by the loader, only to give up its registers
using Registers = RegisterShares<WARPS / 4, 1>;
constexpr int OTHER_REGISTERS = 28 + 16 * NORMALISE + 8 * (FINISH == ACTIVATE_OR_SCALE);
constexpr bool EARLY_ADDENDS = TILE_N / 8 * (5 + 2 * ADDEND) + OTHER_REGISTERS <= (WIDE ? Registers::CONSUMER : REGISTERS);
static_assert(TILE_K == 64);

enum NamedBarrier { READY = 1, FIRST_GROUP };

struct Maps {
  TensorMap inputs[3], weights[2];
};

// The host's GemmPlan.shared_bytes mirrors this.
struct Shared {
  static constexpr int QUADS = Strip<TILE_N>::QUADS, PARTIALS = ceil_div(WARPS, SPLIT) * (SPLIT - 1);
  char stages[STAGES][STAGE_BYTES];
  u64 ring_barriers[2 * STAGES], partials_arrived[WARPS];
  float4 rest[1];

  __device__ float4* partial(int index) { return rest + index * 32 * QUADS + threadIdx.x % 32; }
  __device__ auto moments() { return reinterpret_cast<float(*)[TILE_N]>(rest + PARTIALS * 32 * QUADS); }
};

struct Run {
  int first, end, rank = SPLIT > 1 ? blockIdx.x : 0;

  __device__ explicit Run(const Arguments& p) {
    first = blockIdx.y * p.run_length;
    end = SPLIT > 1 ? first + 1 : min(first + p.run_length, p.tiles);
  }
};

__device__ void produce(const Arguments& p, const Maps& maps, Shared& shared, Pipeline<STAGES> ring) {
  const Run run(p);
  const Share share(p, run.rank);
  const auto load_weights = [&](const Tile& tile, const Cursor& cursor, const Pipeline<STAGES>& slot) {
    slot.full().arrive_expecting(STAGE_BYTES);
    maps.weights[cursor.input > 0].load_reordered(shared_address(shared.stages[slot.stage]) + INPUT_BYTES, slot.full(),
                                                  cursor.weight_column, u32(tile.phase * p.columns + tile.column) / 32);
  };

  int index = run.first, loaded = min(share.steps, EARLY_STEPS);
  do {
    const Tile tile(p, index);
    Cursor cursor(p, share.first_step), early = cursor;
    _Pragma("unroll 1") for (int step = 0; step < loaded; ++step, early.advance(p)) load_weights(tile, early, {ring.barriers, step});
    const Window window(p, tile.row);
    if (loaded) wait_for_predecessor();
    _Pragma("unroll 1") for (int step = 0; step < share.steps; ++step, cursor.advance(p), ring.advance()) {
      const u32 target = shared_address(shared.stages[ring.stage]);
      if (step >= loaded) {
        ring.wait_until_empty();
        load_weights(tile, cursor, ring);
      }
      if (cursor.input > 0 || p.pointwise) {
        maps.inputs[cursor.input].load(target, ring.full(), cursor.channel, tile.row);
      } else {
        maps.inputs[0].load_windows(target, ring.full(), cursor.channel, window.x, window.y, window.image,
                                    cursor.tap_x + tile.phase % 2, cursor.tap_y + tile.phase / 2);
      }
    }
    loaded = 0;
  } while (++index < run.end);

  start_successor();
}

// Split K: each strip has one owner in the cluster. The others send it their sums, which it adds in their order.
__device__ void gather_split(Shared& shared, int rank, int warp, int owner, Strip<TILE_N>& strip) {
  const int first_partial = (warp - ceil_div(owner * WARPS, SPLIT)) * (SPLIT - 1);
  const Barrier arrived{shared_address(shared.partials_arrived + warp)};
  cluster_wait();  // every block has set up its barriers
  if (rank != owner) {
    const u32 target = peer_address(shared.partial(first_partial + rank - (rank > owner)), owner);
    const u32 barrier = peer_address(shared.partials_arrived + warp, owner);
    UNROLL for (int i = 0; i < Shared::QUADS; ++i) send_to_peer(target + 32 * i * sizeof(float4), strip.quad(i), barrier);
    return;
  }
  if (threadIdx.x % 32 == 0) arrived.arrive_expecting((SPLIT - 1) * 16 * TILE_N * sizeof(float));
  arrived.wait(0);
  _Pragma("unroll 1") for (int other = 0; other < SPLIT - 1; ++other) {
    UNROLL for (int i = 0; i < Shared::QUADS; ++i) strip.add_quad(i, shared.partial(first_partial + other)[32 * i]);
  }
}

// The swizzle only permutes a row's vectors, which sums ignore. Odd rows start halfway, in other banks.
__device__ void measure_rows(const char* rows, bool first, RowSpreads& spreads) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < 4; ++i) {
    const int h = i / 2;
    const uint4 v = *reinterpret_cast<const uint4*>(rows + 1024 * h + 128 * (lane / 4) + 16 * (lane % 8 ^ i % 2 * 4));
    if (first && i % 2 == 0) spreads.start(h, v.x);
    spreads.add(h, v.x), spreads.add(h, v.y), spreads.add(h, v.z), spreads.add(h, v.w);
  }
}

__device__ void consume(const Arguments& p, Shared& shared, Pipeline<STAGES> ring, int warp) {
  const Run run(p);
  const Share share(p, run.rank);
  const int group = warp / 4, owner = warp * SPLIT / WARPS;
  const bool owns = SPLIT == 1 || run.rank == owner;
  RowSpreads spreads;
  int index = run.first, measured_row = -1;
  wait_for_predecessor();

  _Pragma("unroll 1") do {
    const Tile tile(p, index);
    const Place place{tile.row + 16 * warp, tile.column, tile.phase};
    Strip<TILE_N> strip;
    Addends<TILE_N> addends;

    // A stage is released one step late, so that the tensor cores always have a product queued.
    Pipeline<STAGES> previous = ring;
    int step = 0;
    _Pragma("unroll 1") do {  // a loop that might not run would make the assembler serialise the products
      const u32 stage = shared_address(shared.stages[ring.stage]);
      const u64 inputs = tile_descriptor(stage + group * 64 * 128), weights = tile_descriptor(stage + INPUT_BYTES);
      ring.wait_until_full();
      wgmma_begin();
      UNROLL for (int k = 0; k < TILE_K / 16; ++k) wgmma(strip.sums, inputs + 2 * k, weights + 2 * k, step + k > 0);
      wgmma_commit();
      if (EARLY_ADDENDS && step == 0 && owns) addends.load(p, place);
      wgmma_wait<1>();
      if (step > 0) previous.release();
      if (NORMALISE && tile.row != measured_row) measure_rows(shared.stages[ring.stage] + 16 * warp * 128, step == 0, spreads);
      previous = ring, ring.advance();
    } while (++step < share.steps);
    if (NORMALISE) spreads.conclude(p), measured_row = tile.row;
    wgmma_wait<0>();
    pin(strip.sums);
    if (SPLIT == 1) previous.release();

    if (SPLIT > 1) gather_split(shared, run.rank, warp, owner, strip);
    if (!owns) return;
    strip.finish<EARLY_ADDENDS>(p, place, addends, spreads);
    if (MOMENTS) {
      if (index > run.first) meet(FIRST_GROUP + group, 128);
      strip.measure(shared.moments()[warp]);
      meet(FIRST_GROUP + group, 128);
      store_moments(p, tile, tile.row + 64 * group, shared.moments() + 4 * group);
    }
  } while (++index < run.end);
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    gemm_sm90(const __grid_constant__ Arguments p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Pipeline<STAGES> ring{shared_address(shared.ring_barriers)};
  const int warp = warp_index();
  if (warp >= WARPS) {  // the loader waits for nobody: the time to its first load is part of every layer
    if constexpr (WIDE) Registers::give();
    if (warp > WARPS) return;
    if (elect_one_lane()) {
      maps.weights[0].prefetch(), maps.inputs[0].prefetch();
      UNROLL for (int i = 0; SPLIT > 1 && i < WARPS; ++i) Barrier{shared_address(shared.partials_arrived + i)}.initialise(1);
      ring.initialise(1, WARPS);
    }
    pass(READY, THREADS);
    if (SPLIT > 1) cluster_arrive_relaxed();
    if (elect_one_lane()) produce(p, maps, shared, ring);
  } else {
    if constexpr (WIDE) Registers::take();
    meet(READY, THREADS);
    if (SPLIT > 1) cluster_arrive_relaxed();
    consume(p, shared, ring, warp);
  }
}
