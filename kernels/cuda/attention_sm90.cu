// Flash attention on wgmma. Each warpgroup serves 64 queries, and one more feeds a ring of stages by cp.async.
//
// The queries go to shared memory once. Then, for each tile of keys, a warpgroup waits until the stage is full,
// multiplies its queries by the keys, and releases the stage; the softmax turns those logits into weights, in the same
// registers, which are the left operand of the product with the values. A stage holds one tile's keys and the previous
// tile's values, so that the two products are issued together. The sums leave through the queries' shared memory.
// Defined by the host, besides those of attention.cuh: STAGES and BLOCKS_PER_SM.

#include "hopper.cuh"
#include "attention.cuh"

constexpr int WARPS = QUERY_TILE / 16, LOADERS = 128;  // warps that multiply, and threads that load
using Registers = RegisterShares<WARPS / 4, BLOCKS_PER_SM>;
constexpr bool CRAMPED = Registers::EVEN < 168;
constexpr bool HELD_QUERIES = SUM_COLUMN && BLOCKS_PER_SM == 1;  // in registers, which only a narrow head leaves
constexpr int DEPTH = ceil_div(HEAD, 16);  // products of 16 columns, the last one padded with zeros

// Tiles are stored as panels of 64 columns in the 128-byte swizzle, which both ldmatrix and wgmma read without
// bank conflicts.
__device__ constexpr int tile_bytes(int rows, int columns) { return ceil_div(columns, 64) * rows * 128; }

constexpr int QUERY_BYTES = tile_bytes(QUERY_TILE, HEAD), KEY_BYTES = tile_bytes(KEY_TILE, HEAD);
constexpr int STAGE_BYTES = KEY_BYTES + tile_bytes(KEY_TILE, VALUES);

__device__ inline u32 place(int rows, int row, int vector) {
  return vector / 8 * rows * 128 + row * 128 + 16 * ((vector ^ row) & 7);
}

// Eight threads copy a row, since TMA is five times slower on rows that end inside a panel.
template <Input INPUT, int THREADS>
struct TileLoader {
  static constexpr int ROWS = INPUT == QUERY ? QUERY_TILE : KEY_TILE, COLUMNS = INPUT == VALUE ? VALUES : HEAD;
  static constexpr int VECTORS = INPUT == VALUE ? VALUES / 8 : 2 * DEPTH;
  const int row = threadIdx.x % THREADS / 8, vector = threadIdx.x % 8;
  const half* source;

  __device__ explicit TileLoader(const Arguments& p, int first_token = 0) : source(token_of<INPUT>(p, first_token + row) + 8 * vector) {}

  // Copies the next tile, in few instructions: each is taken from the softmax.
  __device__ void load(const Arguments& p, u32 tile, int tokens_left) {
    const int rows_left = tokens_left - row, stride = p.token_strides[INPUT];
    UNROLL for (int v = 0; v < VECTORS; v += 8) {
      if (v + 8 > VECTORS && v + vector >= VECTORS) break;
      const int rows_to_read = 8 * (v + vector) < COLUMNS ? rows_left : 0;
      UNROLL for (int r = 0; r < ROWS; r += THREADS / 8)
        copy_async(tile + place(ROWS, row + r % 8, vector) + (v / 8 * ROWS + r / 8 * 8) * 128,
                   source + (long long)r * stride + 8 * v, r < rows_to_read);
    }
    source += (long long)ROWS * stride;
  }
};

template <int THREADS>
__device__ void load_queries(const Arguments& p, u32 tile) {
  const int first = blockIdx.x * QUERY_TILE;
  TileLoader<QUERY, THREADS>(p, first).load(p, tile, p.queries - first);
}

__device__ void produce(const Arguments& p, u32 stages, Pipeline<STAGES> ring) {
  TileLoader<KEY, LOADERS> keys(p);
  TileLoader<VALUE, LOADERS> values(p);
  _Pragma("unroll 1") for (int left = p.keys; left > -KEY_TILE; left -= KEY_TILE, ring.advance()) {
    const u32 stage = stages + ring.stage * STAGE_BYTES;
    ring.wait_until_empty();
    if (left > 0) keys.load(p, stage, left);
    if (left < p.keys) values.load(p, stage + KEY_BYTES, left + KEY_TILE);
    ring.full().arrive_after_copies();
  }
  wait_for_all_copies();
}

// No copy ever overwrites these.
__device__ void write_sum_columns(char* stages) {
  for (int i = threadIdx.x; i < STAGES * KEY_TILE; i += 32 * WARPS + LOADERS) {
    char* values = stages + i / KEY_TILE * STAGE_BYTES + KEY_BYTES;
    *reinterpret_cast<uint4*>(values + place(KEY_TILE, i % KEY_TILE, VALUES / 8)) = {ONES, ONES, ONES, ONES};
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + LOADERS, BLOCKS_PER_SM)
    attention_sm90(const __grid_constant__ Arguments p) {
  extern __shared__ __align__(1024) char shared[];
  const u32 query_tile = shared_address(shared), stages = query_tile + QUERY_BYTES;
  const int warp = warp_index();
  if (SUM_COLUMN) write_sum_columns(shared + QUERY_BYTES);
  Pipeline<STAGES> ring{stages + STAGES * STAGE_BYTES};
  if (warp == WARPS && elect_one_lane()) ring.initialise(LOADERS, WARPS);
  __syncthreads();
  wait_for_predecessor();
  if (warp >= WARPS) {
    if constexpr (CRAMPED) Registers::give();
    return produce(p, stages, ring);
  }
  if constexpr (CRAMPED) Registers::take();

  load_queries<32 * WARPS>(p, query_tile);
  wait_for_all_copies();
  show_writes_to_tensor_cores();
  meet(1, 32 * WARPS);

  u32 held[DEPTH][4];
  UNROLL for (int k = 0; HELD_QUERIES && k < DEPTH; ++k)
    load_matrices(held[k], query_tile + place(QUERY_TILE, 16 * warp + threadIdx.x % 16, 2 * k + threadIdx.x / 16 % 2));

  Softmax softmax;
  Logits logits;
  Weights weights;
  float sums[SUMS] = {};

  const u64 first_keys = tile_descriptor(stages), first_values = tile_descriptor(stages + KEY_BYTES, KEY_TILE * 128);
  const auto wait_for_stage = [&] {
    ring.wait_until_full();
    wgmma_begin();
  };
  const auto multiply_keys = [&] {
    const u64 queries = tile_descriptor(query_tile + warp / 4 * 64 * 128);
    const u64 keys = first_keys + ring.stage * (STAGE_BYTES >> 4);
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      const u64 b = keys + k / 4 * KEY_TILE * 8 + k % 4 * 2;
      if constexpr (HELD_QUERIES) wgmma<false>(logits, held[k], b, k > 0);
      else wgmma(logits, queries + k / 4 * QUERY_TILE * 8 + k % 4 * 2, b, k > 0);
    }
  };
  const auto multiply_values = [&] {
    const u64 values = first_values + ring.stage * (STAGE_BYTES >> 4);
    UNROLL for (int k = 0; k < KEY_TILE / 16; ++k) wgmma<true>(sums, weights[k], values + k * 16 * 8);
  };

  // The first stage has only keys.
  wait_for_stage();
  multiply_keys();
  wgmma_commit();
  wgmma_wait<0>();
  pin(logits);
  ring.release(), ring.advance();
  if (p.keys < KEY_TILE) hide_keys_past_the_end(logits, p.keys);
  softmax.weigh(weights, logits, sums, p.scale, true);

  // Leaving out the loop saves a prompt 40 registers.
  _Pragma("unroll 1") for (int keys_left = p.keys - KEY_TILE; !WHOLE_PROMPT && keys_left > 0; keys_left -= KEY_TILE) {
    pin(sums);
    wait_for_stage();
    multiply_keys();
    multiply_values();
    wgmma_commit();
    wgmma_wait<0>();
    pin(logits), pin(sums);
    ring.release(), ring.advance();
    if (keys_left < KEY_TILE) hide_keys_past_the_end(logits, keys_left);
    softmax.weigh(weights, logits, sums, p.scale, false);
  }

  // The last stage has only values.
  pin(sums);
  wait_for_stage();
  multiply_values();
  wgmma_commit();
  start_successor();
  wgmma_wait<0>();
  pin(sums);
  store_rows(p, softmax, sums, 16 * warp, [&](int row, int vector) { return shared + place(QUERY_TILE, row, vector); });
}
