// A 3x3 convolution on wgmma by Winograd's F(2, 3) down the image: two lines of outputs take four products, not six.
//
// From four lines of inputs d and three lines of a filter g, the upper and the lower outputs are
//   (m1 + m2) + (d0 - d2) g0      where m1 = (d1 + d2) (g0 + g1 + g2) / 2
//   (m1 - m2) + (d3 - d1) g2        and m2 = (d2 - d1) (g0 - g1 + g2) / 2
// A first pass over the channels adds up m1 and m2, which then become their sum and their difference, and a second
// pass adds the rest. So there are no more accumulators than outputs. The inputs are mixed in registers, from halo tiles
// that arrive as in gemm_sm90.cu. wgmma reads its weights from shared memory, so mix_lines first writes the filter's two
// mixed lines to weights[1]. It does so for each call: kept, they would add two thirds to the weights' memory.
//
// A warp takes four lines of a cell. Its two products of a step have a stage of the ring each. While one warpgroup
// mixes its inputs, the other has the tensor cores.

#include "hopper.cuh"
#include "gemm_epilogue.cuh"

constexpr int WARPS = TILE_M / 32, CELLS = TILE_M / 64, THREADS = 32 * WARPS + 32;
constexpr int STAGE_BYTES = TILE_N * 128, HALO_BYTES = 13 << 10;
using Registers = RegisterShares<WARPS / 4, 1>;
static_assert(TILE_K == 64 && WARPS == 8 && !BFLOAT16 && !INT8);

enum NamedBarrier { READY = 1, MEASURED };
enum Pass { MIDDLE, OUTER };

struct Maps {
  TensorMap input, weights[2];
};

// The host's WinogradPlan mirrors this.
struct Shared {
  char stages[STAGES][STAGE_BYTES], halos[HALOS][CELLS][HALO_BYTES];
  u64 ring_barriers[2 * (STAGES + HALOS)];
  float statistics[2 * WARPS][TILE_N];
};

// A block takes one output's filter.
extern "C" __global__ void mix_lines(const __grid_constant__ Arguments p) {
  const int line = 3 * p.channels[0];
  const half* filter = p.weights[0] + u64(blockIdx.x) * 3 * line;
  half* mixed = const_cast<half*>(p.weights[1]) + u64(blockIdx.x) * 2 * line;
  for (int i = 8 * threadIdx.x; i < line; i += 8 * blockDim.x) {
    const Floats top(load_vector(filter + i)), middle(load_vector(filter + line + i)), bottom(load_vector(filter + 2 * line + i));
    wait_for_predecessor();
    UNROLL for (int term = 0; term < 2; ++term) {
      Floats y;
      UNROLL for (int c = 0; c < 8; ++c) y.at[c] = (top.at[c] + bottom.at[c] + (term ? -middle.at[c] : middle.at[c])) / 2;
      y.store(mixed + term * line + i);
    }
  }
  start_successor();
}

__device__ void produce(const Arguments& p, const Maps& maps, Shared& shared, Pipeline<STAGES> ring, Pipeline<HALOS> halos) {
  wait_for_predecessor();
  _Pragma("unroll 1") for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    const Tile tile(p, index);
    _Pragma("unroll 1") for (int pass = MIDDLE; pass <= OUTER; ++pass) {
      _Pragma("unroll 1") for (int channel = 0; channel < p.channels[0]; channel += TILE_K, halos.advance()) {
        halos.wait_until_empty();
        halos.full().arrive_expecting(CELLS * 100 * 128);
        _Pragma("unroll 1") for (int i = 0; i < CELLS; ++i) {
          const Cell cell(p, tile.row / 64 + i);
          maps.input.load_pixels(shared_address(shared.halos[halos.stage][i]), halos.full(), channel, cell.x - 1, cell.y - 1, cell.image);
        }
        _Pragma("unroll 1") for (int i = 0; i < 6; ++i, ring.advance()) {
          const int line = i % 2 << pass, tap = 3 * line + i / 2;
          ring.wait_until_empty();
          ring.full().arrive_expecting(STAGE_BYTES);
          maps.weights[pass == MIDDLE].load_reordered(shared_address(shared.stages[ring.stage]), ring.full(),
                                                      tap * p.channels[0] + channel, u32(tile.column) / 32);
        }
      }
    }
  }
  start_successor();
}

using Strips = Strip<TILE_N>[2];  // the upper and the lower lines of a warp's two pairs
using Inputs = u32[2][TILE_K / 16][4];

// `pixel` is the one that this lane names to ldmatrix in the warp's first two lines of the halo tile.
template <Pass PASS>
__device__ void mix_inputs(Inputs& inputs, u32 halo, int pixel) {
  constexpr int FIRST = PASS == MIDDLE, LOADS = PASS == MIDDLE ? 2 : 3;
  UNROLL for (int k = 0; k < TILE_K / 16; ++k) {
    u32 lines[LOADS][4];
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const int row = pixel + 10 * (FIRST + 2 * i);
      load_matrices(lines[i], (halo + 128 * row + 16 * ((threadIdx.x / 8 % 2 ^ row) & 7)) ^ 32 * k);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto d = [&](int line) { return lines[(2 * (i % 2) + line - FIRST) / 2][(line - FIRST) % 2 * 2 + i / 2]; };
      inputs[0][k][i] = PASS == MIDDLE ? add_pairs(d(1), d(2)) : subtract_pairs(d(0), d(2));
      inputs[1][k][i] = PASS == MIDDLE ? subtract_pairs(d(2), d(1)) : subtract_pairs(d(3), d(1));
    }
  }
}

template <Pass PASS>
__device__ void take_pass(const Arguments& p, Shared& shared, Pipeline<STAGES>& ring, Pipeline<HALOS>& halos, int warp, Strips& strips) {
  const int first_pixel = 10 * (4 * (warp % 2) + threadIdx.x / 16 % 2) + threadIdx.x % 8;
  int channel = 0, tap = 0;
  _Pragma("unroll 1") do {
    Inputs inputs;
    if (tap == 0) halos.wait_until_full();
    mix_inputs<PASS>(inputs, shared_address(shared.halos[halos.stage][warp / 2]), first_pixel + tap);
    const Pipeline<STAGES> first = ring;
    UNROLL for (int term = 0; term < 2; ++term) {
      if (term) ring.advance();
      const u64 weights = tile_descriptor(shared_address(shared.stages)) + ring.stage * (STAGE_BYTES >> 4);
      ring.wait_until_full();
      wgmma_begin();
      UNROLL for (int k = 0; k < TILE_K / 16; ++k) wgmma<false>(strips[term].sums, inputs[term][k], weights + 2 * k);
      wgmma_commit();
    }
    if (++tap == 3) halos.release(), halos.advance(), tap = 0, channel += TILE_K;
    wgmma_wait<1>();
    first.release();
    wgmma_wait<0>();
    ring.release(), ring.advance();
  } while (channel < p.channels[0]);
  pin(strips[0].sums), pin(strips[1].sums);
}

__device__ void consume(const Arguments& p, Shared& shared, Pipeline<STAGES> ring, Pipeline<HALOS> halos, int warp) {
  wait_for_predecessor();
  int index = blockIdx.x;
  _Pragma("unroll 1") do {
    Strips strips = {};
    pin(strips[0].sums), pin(strips[1].sums);
    take_pass<MIDDLE>(p, shared, ring, halos, warp, strips);
    UNROLL for (int i = 0; i < TILE_N / 2; ++i) {
      const float first = strips[0].sums[i], second = strips[1].sums[i];
      strips[0].sums[i] = first + second, strips[1].sums[i] = first - second;
    }
    pin(strips[0].sums), pin(strips[1].sums);
    take_pass<OUTER>(p, shared, ring, halos, warp, strips);

    const Tile tile(p, index);
    if (GROUP_STATISTICS && index > blockIdx.x) meet(MEASURED + warp / 4, 128);
    const auto place = [&](int line) { return Place{tile.row + 32 * warp + 8 * line, tile.column, 0, 16}; };
    Addends<TILE_N> addends;
    strips[0].finish<false>(p, place(0), addends, {});
    if (GROUP_STATISTICS) strips[0].measure(shared.statistics[2 * warp]);
    __syncwarp();  // keeps the next strip's loads from taking registers before these are free
    strips[1].finish<false, 3>(p, place(1), addends, {});
    if (GROUP_STATISTICS) strips[1].measure(shared.statistics[2 * warp + 1]);
    if (GROUP_STATISTICS) meet(MEASURED + warp / 4, 128);
    UNROLL for (int i = 0; GROUP_STATISTICS && i < 2; ++i) {
      const int cell = warp / 4 * 2 + i;
      store_group_statistics(p, tile, tile.row + 64 * cell, shared.statistics + 4 * cell);
    }
  } while ((index += gridDim.x) < p.tiles);
}

extern "C" __global__ void __maxnreg__(Registers::EVEN)
    winograd_sm90(const __grid_constant__ Arguments p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Pipeline<STAGES> ring{shared_address(shared.ring_barriers)};
  const Pipeline<HALOS> halos{shared_address(shared.ring_barriers + 2 * STAGES)};
  const int warp = warp_index();
  if (warp >= WARPS) {
    Registers::give();
    if (warp > WARPS) return;
    if (elect_one_lane()) {
      maps.input.prefetch(), maps.weights[1].prefetch(), maps.weights[0].prefetch();
      halos.initialise(1, WARPS), ring.initialise(1, WARPS);
    }
    pass(READY, THREADS);
    if (elect_one_lane()) produce(p, maps, shared, ring, halos);
  } else {
    Registers::take();
    meet(READY, THREADS);
    consume(p, shared, ring, halos, warp);
  }
}
