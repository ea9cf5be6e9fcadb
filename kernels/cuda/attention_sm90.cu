// Flash attention on wgmma. One thread feeds a ring of stages by TMA, which also pads heads with zeros; each
// warpgroup serves 64 queries. A stage holds one tile's keys and the previous tile's values, because a tile's
// softmax runs while the previous tile's weights multiply their values.
// Defined by the host, besides those of attention.cuh: BLOCKS_PER_SM.

#include "hopper.cuh"
#include "attention.cuh"

constexpr int WARPS = QUERY_TILE / 16;  // that multiply; one more loads
constexpr int SLICES = HEAD / VALUES, PANEL_BYTES = KEY_TILE * 128;
constexpr int QUERY_BYTES = tile_bytes(QUERY_TILE, HEAD), KEY_BYTES = tile_bytes(KEY_TILE, HEAD);
constexpr int VALUE_BYTES = tile_bytes(KEY_TILE, VALUES), STAGE_BYTES = KEY_BYTES + VALUE_BYTES;

struct Maps {
  TensorMap query, key, value;  // each (column, token, head, batch)
};

__device__ void produce(const Maps& maps, int tiles, u32 query_tile, Pipeline<STAGES> ring) {
  const int head = blockIdx.y / SLICES, first_value = blockIdx.y % SLICES * VALUES;
  const auto load = [&](const TensorMap& map, u32 target, int rows, int token, int first_column, int columns) {
    UNROLL for (int column = 0; column < columns; column += 64)
      map.load(target + tile_bytes(rows, column), ring.full(), first_column + column, token, head, blockIdx.z);
  };
  maps.query.prefetch(), maps.key.prefetch(), maps.value.prefetch();
  wait_for_predecessor();
  for (int tile = 0; tile <= tiles; ++tile, ring.advance()) {
    const u32 stage = query_tile + QUERY_BYTES + ring.stage * STAGE_BYTES;
    ring.wait_until_empty();
    ring.full().arrive_expecting((tile < tiles ? KEY_BYTES : 0) + (tile > 0 ? VALUE_BYTES : QUERY_BYTES));
    if (tile == 0) load(maps.query, query_tile, QUERY_TILE, blockIdx.x * QUERY_TILE, 0, HEAD);
    if (tile < tiles) load(maps.key, stage, KEY_TILE, tile * KEY_TILE, 0, HEAD);
    if (tile > 0) load(maps.value, stage + KEY_BYTES, KEY_TILE, (tile - 1) * KEY_TILE, first_value, VALUES);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, BLOCKS_PER_SM)
    attention_sm90(const __grid_constant__ Arguments p, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char shared[];
  const u32 query_tile = shared_address(shared), stages = query_tile + QUERY_BYTES;
  const int warp = warp_index();
  Pipeline<STAGES> ring{stages + STAGES * STAGE_BYTES};
  ring.initialise(WARPS);

  if (warp == WARPS) {
    if (elect_one_lane()) produce(maps, ceil_div(p.keys, KEY_TILE), query_tile, ring);
    return;
  }

  Softmax softmax;
  float logits[KEY_TILE / 2], sums[VALUES / 2] = {};
  u32 weights[KEY_TILE / 16][4];

  const auto multiply_keys = [&] {
    const u64 queries = tile_descriptor(query_tile + warp / 4 * 64 * 128);
    const u64 keys = tile_descriptor(stages + ring.stage * STAGE_BYTES);
    wgmma_begin();
    UNROLL for (int k = 0; k < ceil_div(HEAD, 16); ++k)
      wgmma(logits, queries + k / 4 * QUERY_TILE * 8 + k % 4 * 2, keys + k / 4 * KEY_TILE * 8 + k % 4 * 2, k > 0);
    wgmma_commit();
  };
  const auto multiply_values = [&] {
    const u64 values = tile_descriptor(stages + ring.stage * STAGE_BYTES + KEY_BYTES, PANEL_BYTES);
    pin(sums);
    wgmma_begin();
    UNROLL for (int k = 0; k < KEY_TILE / 16; ++k) wgmma_transposed(sums, weights[k], values + k * 16 * 8);
    wgmma_commit();
  };

  ring.wait_until_full();
  multiply_keys();
  wgmma_wait<0>();
  pin(logits);
  ring.release(), ring.advance();
  softmax.weigh(logits, p.scale, p.keys);
  to_operand(weights, logits);

  _Pragma("unroll 1") for (int keys_left = p.keys - KEY_TILE; keys_left > 0; keys_left -= KEY_TILE) {
    ring.wait_until_full();
    multiply_keys();
    multiply_values();
    wgmma_wait<1>();
    pin(logits);
    const bool grown = softmax.weigh(logits, p.scale, keys_left);
    pin(logits);
    wgmma_wait<0>();
    pin(sums), pin(logits);
    ring.release(), ring.advance();
    if (grown) softmax.apply_fade(sums);
    to_operand(weights, logits);
  }

  ring.wait_until_full();
  multiply_values();
  start_successor();
  wgmma_wait<0>();
  pin(sums);
  store_rows(p, softmax, sums, shared, 16 * warp, blockIdx.y * VALUES);
}
