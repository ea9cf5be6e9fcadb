// A transformer's row-local layers in one kernel, on wgmma: a linear layer, perhaps cross-attention, and a wide linear
// layer behind a LayerNorm. The rows stay in shared memory from one layer to the next.
//
// A cluster takes TILE_M rows, and each of its blocks TILE_N columns of every layer.
//   1. One thread, the producer, streams all layers' weights through a ring, as in gemm_sm90.cu. It runs ahead of the
//      epilogues, so no layer waits for its first weights. The first layer's input comes with that layer's steps.
//   2. A warpgroup multiplies its 64 rows, finishes its columns in registers, and writes them over its input. It then
//      copies them, with their sums for the LayerNorm, to the same warpgroup of the other blocks.
//   3. The last layer is several tiles wide, and each tile's epilogue runs between the next one's steps.
//
// Defined by the host, besides those of chain.cuh: TILE_M, TILE_N, STAGES, and with ATTENDS those of attend.cuh.

#include "chain.cuh"
#include "hopper.cuh"
#if ATTENDS
#include "attend.cuh"
#endif

struct Maps {
  TensorMap input, weights[4], prompt[2];
};

constexpr int CLUSTER = CHANNELS / TILE_N, STEPS = CHANNELS / 64, BLOCKS = TILE_N / 32;
constexpr int WARPS = TILE_M / 16, GROUPS = WARPS / 4;
constexpr int STAGE_BYTES = TILE_N * 128, EARLY_STEPS = 2;
constexpr bool WIDE = GROUPS > 1;  // as in gemm_sm90.cu
using Registers = RegisterShares<GROUPS, 1>;

enum NamedBarrier { WRITTEN = 1 };

// The host's WgmmaPlan mirrors this.
struct Shared {
  // The first input is in panels of 64 channels. Later ones are in panels of 32, so that a block's are whole.
  char rows[GROUPS][CHANNELS / 32][64 * 64];
  char stages[STAGES][STAGE_BYTES];
  float2 sums[GROUPS][CLUSTER][64];
  u64 ring_barriers[2 * STAGES], arrived[GROUPS], read[GROUPS];
};

__device__ inline int first_token() { return blockIdx.y * TILE_M; }
__device__ inline int first_input_row(const Arguments& p) { return blockIdx.z % p.input_images * p.tokens + first_token(); }

__device__ void produce(const Arguments& p, const Maps& maps, Shared& shared, Pipeline<STAGES> ring) {
  const auto load_weights = [&](Layer layer, int tile, int step, const Pipeline<STAGES>& slot) {
    slot.full().arrive_expecting(STAGE_BYTES + (layer == FIRST) * TILE_M * 128);
    maps.weights[layer].load_reordered(shared_address(shared.stages[slot.stage]), slot.full(), 64 * step, tile * BLOCKS);
  };
  const auto load_tile = [&](Layer layer, int tile) {
    _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step, ring.advance()) {
      ring.wait_until_empty();
      load_weights(layer, tile, step, ring);
    }
  };

  UNROLL for (int step = 0; step < EARLY_STEPS; ++step) load_weights(FIRST, blockIdx.x, step, {ring.barriers, step});
  const int row = first_input_row(p);
  wait_for_predecessor();
  _Pragma("unroll 1") for (int step = 0; step < STEPS; ++step, ring.advance()) {
    if (step >= EARLY_STEPS) ring.wait_until_empty(), load_weights(FIRST, blockIdx.x, step, ring);
    UNROLL for (int group = 0; group < GROUPS; ++group)
      maps.input.load(shared_address(shared.rows[group][2 * step]), ring.full(), 64 * step, row + 64 * group);
  }
#if ATTENDS
  load_tile(QUERY, blockIdx.x);
  _Pragma("unroll 1") for (int channel = 0; channel < TILE_N; channel += PANEL, ring.advance()) {
    ring.wait_until_empty();
    load_panels(maps.prompt, shared_address(shared.stages[ring.stage]), ring.full(), blockIdx.x * TILE_N + channel, blockIdx.z);
  }
  load_tile(OUT, blockIdx.x);
#endif
  _Pragma("unroll 1") for (int tile = 0; tile < LAST_TILES; ++tile) load_tile(LAST, blockIdx.x * LAST_TILES + tile);
  start_successor();
}

// A thread has rows h = 0 and 1 of its warp's 16. Reordered weights give it 8 neighbours in each block of 32 columns.
using Sums = float[TILE_N / 2];
using Vectors = uint4[2][BLOCKS];

__device__ inline float sum_at(const Sums& sums, int block, int h, int i) { return sums[16 * block + 4 * (i / 2) + 2 * h + i % 2]; }

struct Consumer {
  const Arguments& p;
  Shared& shared;
  Pipeline<STAGES> ring;
  const int group, lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane / 4;
  const int column = blockIdx.x * TILE_N + 8 * (lane % 4), token = first_token() + 64 * group + row;
  int exchanges = 0;
  float inverse_spreads[2];

  __device__ bool exists(int h) const { return token + 8 * h < p.tokens; }
  __device__ u64 output_row(int h) const { return blockIdx.z * p.tokens + token + 8 * h; }
  __device__ Barrier read() const { return {shared_address(shared.read + group)}; }

  // Calls meanwhile(step) while each step's products run.
  template <typename Meanwhile>
  __device__ void multiply(Layer layer, Sums& sums, Meanwhile meanwhile) {
    const u32 rows = shared_address(shared.rows[group]);
    const u64 inputs = layer == FIRST ? tile_descriptor(rows) : narrow_tile_descriptor(rows);
    Pipeline<STAGES> previous = ring;
    UNROLL for (int step = 0; step < STEPS; ++step, previous = ring, ring.advance()) {
      const u64 weights = tile_descriptor(shared_address(shared.stages)) + ring.stage * (STAGE_BYTES >> 4);
      ring.wait_until_full();
      wgmma_begin();
      UNROLL for (int k = 0; k < 4; ++k)
        wgmma(sums, inputs + 512 * step + (layer == FIRST ? 2 * k : 256 * (k / 2) + 2 * (k % 2)), weights + 2 * k, step + k > 0);
      wgmma_commit();
      meanwhile(step);
      wgmma_wait<1>();
      if (step > 0) previous.release();
    }
    wgmma_wait<0>();
    pin(sums);
    previous.release();
  }

  // Tells every block that this warp has read its rows, so that they may be replaced.
  __device__ void let_go() const {
    if (lane < CLUSTER) arrive_at_peer(peer_address(shared.read + group, lane));
  }

  __device__ char* place(int h, int block, int vector) const {
    return shared.rows[group][blockIdx.x * BLOCKS + block] + 64 * (row + 8 * h) + 16 * (vector ^ lane / 8);
  }

  // `write` puts this block's columns in their places, and their sums too if a LayerNorm will want them.
  template <typename Write>
  __device__ void exchange(bool with_sums, Write write) {
    constexpr int ROW_BYTES = 64 * TILE_N * sizeof(half), SUM_BYTES = 64 * sizeof(float2);
    const Barrier arrived{shared_address(shared.arrived + group)};
    read().wait(exchanges % 2);
    write();
    show_writes_to_tensor_cores();
    meet(WRITTEN + group, 128);
    if (threadIdx.x % 128 == 0) {
      arrived.arrive_expecting((CLUSTER - 1) * (ROW_BYTES + with_sums * SUM_BYTES));
      UNROLL for (int i = 1; i < CLUSTER; ++i) {
        const int peer = (blockIdx.x + i) % CLUSTER;
        const auto send = [&](const void* own, int bytes) {
          copy_to_peer(peer_address(own, peer), shared_address(own), bytes, peer_address(shared.arrived + group, peer));
        };
        send(shared.rows[group][blockIdx.x * BLOCKS], ROW_BYTES);
        if (with_sums) send(shared.sums[group][blockIdx.x], SUM_BYTES);
      }
    }
    __syncwarp();
    arrived.wait(exchanges++ % 2);
  }

  // A layer that writes the residual stream, which `stream` holds before and after. `next` has the LayerNorm.
  __device__ void add_layer(Layer layer, Layer next, Vectors& stream) {
    uint4 biases[BLOCKS];
    UNROLL for (int block = 0; block < BLOCKS; ++block) biases[block] = load_vector(p.biases[layer] + column + 32 * block);
    Sums sums;
    multiply(layer, sums, [](int) {});
    let_go();

    float2 totals[2] = {};
    UNROLL for (int i = 0; i < 2 * BLOCKS; ++i) {
      const int block = i / 2, h = i % 2;
      Floats y(stream[h][block]);
      UNROLL for (int c = 0; c < 8; ++c) {
        y.at[c] = sum_at(sums, block, h, c) + Floats(biases[block]).at[c] + (ATTENDS ? y.at[c] : 0);
        totals[h].x += y.at[c], totals[h].y += y.at[c] * y.at[c];
      }
      stream[h][block] = y.packed();
    }
    UNROLL for (float2& total : totals) total = {sum_over_lanes<4>(total.x), sum_over_lanes<4>(total.y)};
    exchange(true, [&] {
      UNROLL for (int i = 0; i < 2 * BLOCKS; ++i) *reinterpret_cast<uint4*>(place(i % 2, i / 2, lane % 4)) = stream[i % 2][i / 2];
      UNROLL for (int h = 0; h < 2; ++h) shared.sums[group][blockIdx.x][row + 8 * h] = totals[h];
    });
    UNROLL for (int h = 0; h < 2; ++h) {
      float2 total = {};
      UNROLL for (const auto& part : shared.sums[group]) total.x += part[row + 8 * h].x, total.y += part[row + 8 * h].y;
      inverse_spreads[h] = inverse_spread(CHANNELS, total.x, total.y, p.eps[next]);
    }
  }

#if ATTENDS
  __device__ void attend() {
    Heads heads;
    heads.load_bias(p.biases[QUERY] + blockIdx.x * TILE_N);
    Sums sums;
    multiply(QUERY, sums, [](int) {});
    let_go();
    heads.take_queries(sums, inverse_spreads);
    UNROLL for (int head = 0; head < TILE_N / HEAD; ++head)
      heads.attend(head, p.keys, p.logit_scale, ring, tile_descriptor(shared_address(shared.stages)), STAGE_BYTES >> 4);
    exchange(false, [&] {
      UNROLL for (int i = 0; i < 2 * Heads::OCTETS; ++i)
        reinterpret_cast<u32*>(place(i % 2, i / 8, i / 2 % 4))[lane % 4] = heads.pairs[i % 2][i / 2];
    });
  }
#endif

  __device__ void last_layer() {
    constexpr int TILE_OUTPUTS = TILE_N / (1 + ATTENDS), BLOCK_OUTPUTS = TILE_OUTPUTS / BLOCKS, PIECES = 2 * BLOCKS;
    int output = blockIdx.x * LAST_TILES * TILE_OUTPUTS + BLOCK_OUTPUTS / 4 * (lane % 4);
    Floats finished[PIECES] = {};  // the tile before
    const auto store = [&](int piece, bool wanted) {
      const float* y = finished[piece].at;
      half* target = p.output + output_row(piece % 2) * OUTPUTS + (output - TILE_OUTPUTS) + piece / 2 * BLOCK_OUTPUTS;
      wanted &= exists(piece % 2);
      if (ATTENDS) store_if(wanted, target, gated(y));
      else store_if(wanted, target, finished[piece].packed());
    };
    _Pragma("unroll 1") for (int tile = 0; tile < LAST_TILES; ++tile, output += TILE_OUTPUTS) {
      uint4 biases[BLOCKS];
      UNROLL for (int block = 0; block < BLOCKS; ++block) biases[block] = load_last_biases(p.biases[LAST] + output + block * BLOCK_OUTPUTS);
      Sums sums;
      multiply(LAST, sums, [&](int step) {
        UNROLL for (int piece = step * PIECES / STEPS; piece < (step + 1) * PIECES / STEPS; ++piece) store(piece, tile > 0);
      });
      UNROLL for (int i = 0; i < 8 * PIECES; ++i) {
        const int block = i / 16, h = i / 8 % 2, c = i % 8;
        finished[i / 8].at[c] = sum_at(sums, block, h, c) * inverse_spreads[h] + Floats(biases[block]).at[bias_index(c)];
      }
    }
    UNROLL for (int piece = 0; piece < PIECES; ++piece) store(piece, true);
  }

  __device__ void run() {
    Vectors stream = {};
    wait_for_predecessor();
#if ATTENDS
    UNROLL for (int i = 0; i < 2 * BLOCKS; ++i) {
      const int input_row = first_input_row(p) - first_token() + min(token + 8 * (i % 2), p.tokens - 1);
      stream[i % 2][i / 2] = load_vector(p.residual + u64(input_row) * CHANNELS + column + 32 * (i / 2));
    }
    add_layer(FIRST, QUERY, stream);
    attend();
#endif
    add_layer(ATTENDS ? OUT : FIRST, LAST, stream);
    let_go();  // only to say that the last copies have landed: a block must outlive those that it sent
    UNROLL for (int i = 0; i < 2 * BLOCKS; ++i)
      store_if(exists(i % 2), p.stream + output_row(i % 2) * CHANNELS + column + 32 * (i / 2), stream[i % 2][i / 2]);
    last_layer();
    read().wait(exchanges % 2);
  }
};

// Until every block has set up its barriers. The producer waits too, or compute-sanitizer's racecheck never ends.
__device__ inline void meet_cluster() { cluster_arrive_relaxed(), cluster_wait(); }

extern "C" __global__ void __maxnreg__(WIDE ? Registers::EVEN : 255)
    chain_sm90(const __grid_constant__ Arguments p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Pipeline<STAGES> ring{shared_address(shared.ring_barriers)};
  const int warp = warp_index();
  if (warp >= WARPS) {
    if constexpr (WIDE) Registers::give();
    if (warp > WARPS) return;
    if (elect_one_lane()) {
      maps.weights[FIRST].prefetch(), maps.input.prefetch(), maps.weights[LAST].prefetch();
      UNROLL for (int group = 0; group < GROUPS; ++group) {
        Barrier{shared_address(shared.arrived + group)}.initialise(1);
        Barrier{shared_address(shared.read + group)}.initialise(4 * CLUSTER);
      }
      ring.initialise(1, WARPS);
    }
    meet_cluster();
    if (elect_one_lane()) produce(p, maps, shared, ring);
  } else {
    if constexpr (WIDE) Registers::take();
    meet_cluster();
    Consumer{p, shared, ring, warp / 4}.run();
  }
}
