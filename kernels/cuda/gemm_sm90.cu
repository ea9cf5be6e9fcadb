// Linear layers and direct convolutions on wgmma.
//
// A tile's way through a block:
//   1. One thread, the producer, asks TMA for each step's weights, which land in a ring of stages in shared memory.
//      The step's input goes into the same stage: plain rows, or one tap's windows, which TMA gathers and pads. With
//      HALOS it goes into a second ring instead, once for all taps.
//   2. A stage's `full` barrier counts the bytes as they land. Each warpgroup of consumers waits for it, and multiplies
//      its 64 rows by the weights straight from shared memory, into registers.
//   3. Each consumer warp then arrives at the stage's `empty` barrier, and the producer fills the stage again.
//   4. After the last step, the epilogue goes from those registers to global memory.
// A block computes a run of tiles, so that the next one's loads hide behind an epilogue; or else a cluster splits one
// tile's reduction, and adds up through shared memory before step 4.
//
// Defined by the host, besides those of the two headers:
//   SPLIT       the blocks of a cluster, which share a tile's reduction
//   REGISTERS   the most that a thread may use
//   PING_PONG   1 if two warpgroups take whole tiles in turn, so that one multiplies during the other's epilogue
//   HEAD        only for the epilogue of gemm_attend.cuh

#include "hopper.cuh"
#include "gemm_epilogue.cuh"
#ifdef HEAD
#include "gemm_attend.cuh"
#endif

constexpr int WARPS = TILE_M / 16, GROUPS = WARPS / 4;
constexpr int STRIPS = 1 + PING_PONG;         // of 16 rows, that a warp has in a tile
constexpr int THREADS = 32 * WARPS + 32;  // the first warp after those that multiply loads
constexpr int INPUT_BYTES = HALOS ? 0 : TILE_M * 128, STAGE_BYTES = INPUT_BYTES + TILE_N * 128;
constexpr int HALO_BYTES = 13 << 10;  // 10x10 pixels, up to a whole number of the swizzle's periods
constexpr int CELL = (HALOS ? HALO_BYTES : 64 * 128) >> 4;  // from 64 rows to the next, as a descriptor counts
constexpr int EARLY_STEPS = 2;  // whose weights are requested before the previous kernel ends; more delay the inputs
constexpr bool WIDE = STRIPS * TILE_M * TILE_N > 128 * 160;  // then a whole warpgroup stands by the loader, only to give up its registers
using Registers = RegisterShares<GROUPS, 1>;
constexpr int OTHER_REGISTERS = 28 + 8 * INT8 + 8 * (NORMALISE + ROW_STATISTICS) + (FINISH == ACTIVATE_OR_SCALE) * (TILE_N < 128 ? 8 : 32);
constexpr bool EARLY_ADDENDS = TILE_N / 8 * (4 * STRIPS + 1 + 2 * ADDEND) + OTHER_REGISTERS <= (WIDE ? Registers::CONSUMER : REGISTERS);
static_assert(TILE_K == 64 && (!PING_PONG || (GROUPS == 2 && SPLIT == 1)));

// READY: the rings' barriers are set up. TURN + g: warpgroup g may start multiplying. MEASURED + g: its strips'
// statistics are in shared memory, or have left it.
enum NamedBarrier { READY = 1, TURN, MEASURED = TURN + 2 };

struct Maps {
  TensorMap inputs[3], weights[2];  // with HEAD, keys and values take the bypass inputs' places
};

// The host's WgmmaPlan mirrors this.
struct Shared {
  static constexpr int QUADS = Strip<TILE_N>::QUADS, PARTIALS = ceil_div(WARPS, SPLIT) * (SPLIT - 1);
  char tiles[STAGES * STAGE_BYTES + HALOS * GROUPS * HALO_BYTES];
  u64 ring_barriers[2 * (STAGES + HALOS)], partials_arrived[WARPS];
  float4 rest[1];

  __device__ u32 stage(int index) const { return shared_address(tiles) + index * STAGE_BYTES; }
  __device__ u32 halo(int index, int group) const { return stage(STAGES) + (index * GROUPS + group) * HALO_BYTES; }
  __device__ float4* partial(int index) { return rest + index * 32 * QUADS + threadIdx.x % 32; }
  __device__ auto statistics() { return reinterpret_cast<float(*)[TILE_N]>(rest + PARTIALS * 32 * QUADS); }
};

// The tiles that this block computes, and its rank among those that share them.
struct Run {
  int first, end, rank = SPLIT > 1 ? blockIdx.x : 0;

  __device__ explicit Run(const Arguments& p) {
    first = blockIdx.y * p.run_spacing;
    end = SPLIT > 1 ? first + 1 : min(first + p.run_span, p.tiles);
  }
};

// A bypass has one tap, so its halo tile is the cell with no rim.
__device__ void load_halos(const Arguments& p, const Maps& maps, Shared& shared, const Tile& tile, const Cursor& cursor,
                             Pipeline<HALOS>& halos) {
  const int rim = cursor.input == 0, side = 8 + 2 * rim;
  halos.wait_until_empty();
  halos.full().arrive_expecting(GROUPS * side * side * 128);
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    const u32 index = tile.row / 64 + group, target = shared.halo(halos.stage, group);
    const Cell cell(p, index);
    if (INT8 && rim) maps.inputs[0].load_pixels(target, halos.full(), cursor.channel, 0, 0, index);
    else maps.inputs[cursor.input].load_pixels(target, halos.full(), cursor.channel, cell.x - rim, cell.y - rim, cell.image);
  }
  halos.advance();
}

// Walks a cell's 8x8 pixels over a halo tile, tap by tap. A Cursor would take longer than a small tile's products.
struct Taps {
  u64 descriptor;
  int x, left = 0;

  __device__ void start(const Arguments& p, const Tile& tile, u32 halo, u32 step) {
    const int rim = step < p.tap_steps;
    const u32 tap = SPLIT > 1 ? step % p.inner_steps : 0;
    x = tap % p.taps_x, left = rim ? p.inner_steps.value - tap : 1;
    const int corner = 10 * (tap / p.taps_x + tile.phase / 2) + x + tile.phase % 2;
    descriptor = tile_descriptor(halo + 128 * rim * corner, 16, 8 + 2 * rim);
  }

  __device__ void advance(const Arguments& p) {
    const bool wraps = ++x == p.taps_x.value;
    descriptor += (wraps ? 11 - x : 1) * (128 >> 4);
    x = wraps ? 0 : x, --left;
  }
};

__device__ void produce(const Arguments& p, const Maps& maps, Shared& shared, Pipeline<STAGES> ring, Pipeline<HALOS> halos) {
  const Run run(p);
  const Share share = main_share(p, run.rank, SPLIT), bypass = bypass_share(p, run.rank, SPLIT);
  const auto load_weights = [&](const Tile& tile, const Cursor& cursor, const Pipeline<STAGES>& slot) {
    slot.full().arrive_expecting(STAGE_BYTES);
    maps.weights[cursor.input > 0].load_reordered(shared.stage(slot.stage) + INPUT_BYTES, slot.full(), cursor.weight_column,
                                                  u32(tile.phase * p.columns + tile.column) / 32);
  };

  // The first tile's first weights need not wait for the kernel before this one. Its inputs must.
  int index = run.first, loaded = min(share.steps, EARLY_STEPS);
  do {
    const Tile tile(p, index);
    Cursor cursor = SPLIT == 1 ? Cursor(p) : Cursor(p, share.first_step), early = cursor;
    _Pragma("unroll 1") for (int step = 0; step < loaded; ++step, early.advance(p)) load_weights(tile, early, {ring.barriers, step});
    const Window window(p, tile.row);
    if (loaded) wait_for_predecessor();
    _Pragma("unroll 1") for (int step = 0; step < share.steps + bypass.steps; ++step, cursor.advance(p), ring.advance()) {
      if (BYPASS_APART && SPLIT > 1 && step == share.steps) cursor = Cursor(p, bypass.first_step);
      if (HALOS && (step == 0 || cursor.starts_halo())) load_halos(p, maps, shared, tile, cursor, halos);
      if (step >= loaded) {
        ring.wait_until_empty();
        load_weights(tile, cursor, ring);
      }
      if (HALOS) continue;
      if (cursor.input > 0 || p.pointwise) {
        maps.inputs[cursor.input].load(shared.stage(ring.stage), ring.full(), cursor.channel, tile.row);
      } else {
        maps.inputs[0].load_windows(shared.stage(ring.stage), ring.full(), cursor.channel, window.x, window.y, window.image,
                                    cursor.tap_x + tile.phase % 2, cursor.tap_y + tile.phase / 2);
      }
    }
    loaded = 0;
#ifdef HEAD
    _Pragma("unroll 1") for (int channel = tile.column; channel < tile.column + TILE_N; channel += PANEL, ring.advance()) {
      ring.wait_until_empty();
      load_panels(maps.inputs + 1, shared.stage(ring.stage), ring.full(), channel, tile.row / p.image_rows);
    }
#endif
  } while ((index += p.run_stride) < run.end);

  start_successor();  // all loads are on their way, so the next kernel may set itself up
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

// Queues the products of a step's first DEPTH channels. A descriptor counts in 16 bytes, so 2 moves it on by 16.
template <int DEPTH, typename Sums>
__device__ void multiply(Sums sums_of, u64 inputs, u64 weights, int step) {
  wgmma_begin();
  UNROLL for (int k = 0; k < DEPTH / 16; ++k) {
    UNROLL for (int s = 0; s < STRIPS; ++s) wgmma(sums_of(s), inputs + s * CELL + 2 * k, weights + 2 * k, step + k > 0);
  }
  wgmma_commit();
}

__device__ void consume(const Arguments& p, Shared& shared, Pipeline<STAGES> ring, Pipeline<HALOS> halos, int warp) {
  const Run run(p);
  const Share share = main_share(p, run.rank, SPLIT), bypass = bypass_share(p, run.rank, SPLIT);
  const int group = warp / 4, first_cell = PING_PONG ? 0 : group, owner = warp * SPLIT / WARPS;
  const bool owns = SPLIT == 1 || run.rank == owner;
  const u64 first_stage = tile_descriptor(shared.stage(0));
  const int first_half_step = p.channels[0] / TILE_K * 9;  // in INT8, 320 channels leave half of the last halo tile empty
  RowScales scales[STRIPS];
  int index = run.first + PING_PONG * group * p.run_stride;
  if (PING_PONG && index >= run.end) return;
  wait_for_predecessor();

  _Pragma("unroll 1") do {
    const Tile tile(p, index);
    const auto place = [&](int s) { return Place{tile.row + 64 * (first_cell + s) + 16 * (warp % 4), tile.column, tile.phase}; };
    if (NORMALISE && owns && (index < run.first + STRIPS || p.run_stride > 1 || tile.column < STRIPS * TILE_N)) {  // new rows
      UNROLL for (int s = 0; s < STRIPS; ++s) scales[s].load_spreads(p, place(s));
    }
    if (PING_PONG && index > run.first) {  // past the other's tile
      ring.skip(p.steps);
#if HALOS
      halos.skip(p.tap_steps / p.inner_steps + p.steps - p.tap_steps);
#endif
      meet(TURN + group, 256);
    }
#ifdef HEAD
    Strip<TILE_N> strips[1] = {};  // sums without a first value would keep their registers through the attention
    AttendingStrip addends;
    pin(strips[0].sums);
#else
    Strip<TILE_N> strips[STRIPS];
    Addends<TILE_N> addends;
#endif

    // A stage is released one step late, so that the tensor cores always have a product queued.
    Pipeline<STAGES> previous = ring;
    Pipeline<HALOS> halo = halos, previous_halo = halos;
    int step = 0;
    const auto take_steps = [&](auto sums_of, const Share& part, bool last) {
      const int before = step;
      Taps taps;
      _Pragma("unroll 1") do {  // a loop that might not run would make the assembler serialise the products
        const bool new_halo = HALOS && taps.left == 0;
        if (new_halo) {
          previous_halo = halo, halo = halos, halos.advance();
          taps.start(p, tile, shared.halo(halo.stage, first_cell), part.first_step + step - before);
          halo.wait_until_full();
        }
        const u64 stage = first_stage + ring.stage * (STAGE_BYTES >> 4), weights = stage + (INPUT_BYTES >> 4);
        const u64 inputs = HALOS ? taps.descriptor : stage + first_cell * CELL;
        ring.wait_until_full();
        if (INT8 && HALOS && !PING_PONG && &part == &share && part.first_step + step >= first_half_step) multiply<TILE_K / 2>(sums_of, inputs, weights, step);
        else multiply<TILE_K>(sums_of, inputs, weights, step);
        if (EARLY_ADDENDS && last && step == before && owns) addends.load(p, place(0));
        if (HALOS) taps.advance(p);
        wgmma_wait<1>();  // the previous step has read its operands
        if (step > 0) previous.release();
        if (step > 0 && new_halo) previous_halo.release();
        previous = ring, ring.advance();
      } while (++step < before + part.steps);
      // With PING_PONG the other warpgroup takes the tensor cores during the epilogue.
      if (PING_PONG && last && index + p.run_stride < run.end) pass(TURN + 1 - group, 256);
      wgmma_wait<0>();
      UNROLL for (int s = 0; s < STRIPS; ++s) pin(sums_of(s));
    };
    const auto floats = [&](int s) -> auto& { return strips[s].sums; };

    if constexpr (INT8) {
      if (!PING_PONG) scales[0].load_input_scales(p, place(0));
      prefetch_weight_peaks(p, tile);
      take_steps([&](int s) -> auto& { return strips[s].integers(); }, share, !BYPASS_APART);
      UNROLL for (int s = 0; PING_PONG && s < STRIPS; ++s) scales[s].load_input_scales(p, place(s));  // it had no registers for them
      if (BYPASS_APART) dequantise(p, place(0), strips, scales);
      UNROLL for (int s = 0; BYPASS_APART && s < STRIPS; ++s) pin(strips[s].sums);
      if constexpr (BYPASS_APART) take_steps(floats, bypass, true);
    } else {
      take_steps(floats, share, true);
    }
    if (SPLIT == 1) previous.release();
    if (SPLIT == 1 && HALOS) halo.release();

    if (SPLIT > 1) gather_split(shared, run.rank, warp, owner, strips[0]);
    if (!owns) return;
#ifdef HEAD
    static_assert(EARLY_ADDENDS && !PING_PONG && SPLIT == 1);
    addends.take_queries(strips[0].sums, scales[0].at);
    addends.finish(p, place(0), ring, first_stage, STAGE_BYTES >> 4);
#else
    strips[0].finish<EARLY_ADDENDS>(p, place(0), addends, scales[0]);
    if (PING_PONG) strips[PING_PONG].finish<false>(p, place(1), addends, scales[PING_PONG]);
#endif
    // A band of 64 rows is four warps' strips, which meet in shared memory.
    UNROLL for (int s = 0; GROUP_STATISTICS && s < STRIPS; ++s) {
      if (index + s > run.first) meet(MEASURED + group, 128);
      strips[s].measure(shared.statistics()[warp]);
      meet(MEASURED + group, 128);
      store_group_statistics(p, tile, tile.row + 64 * (first_cell + s), shared.statistics() + 4 * group);
    }
  } while ((index += STRIPS * p.run_stride) < run.end);
}

extern "C" __global__ void __maxnreg__(REGISTERS)
    gemm_sm90(const __grid_constant__ Arguments p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Pipeline<STAGES> ring{shared_address(shared.ring_barriers)};
  const Pipeline<HALOS> halos{shared_address(shared.ring_barriers + 2 * STAGES)};
  const int warp = warp_index();
  if (warp >= WARPS) {  // the loader waits for nobody: the time to its first load is part of every layer
    if constexpr (WIDE) Registers::give();
    if (warp > WARPS) return;
    if (elect_one_lane()) {
      maps.weights[0].prefetch(), maps.inputs[0].prefetch();
      UNROLL for (int i = 0; SPLIT > 1 && i < WARPS; ++i) Barrier{shared_address(shared.partials_arrived + i)}.initialise(1);
      if (HALOS) halos.initialise(1, WARPS / STRIPS);
      ring.initialise(1, WARPS / STRIPS);
    }
    pass(READY, THREADS);
    if (SPLIT > 1) cluster_arrive_relaxed();
    if (elect_one_lane()) produce(p, maps, shared, ring, halos);
  } else {
    if constexpr (WIDE) Registers::take();
    meet(READY, THREADS);
    if (SPLIT > 1) cluster_arrive_relaxed();
    consume(p, shared, ring, halos, warp);
  }
}
