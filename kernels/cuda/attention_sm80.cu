// Flash attention on mma.sync. Four warps keep their queries in registers while keys and values stream past.

#include "attention.cuh"

constexpr int THREADS = 128, STRIPS = QUERY_TILE / 64;
static_assert(VALUES == HEAD && STAGES == 2 && !SUM_COLUMN);

extern "C" __global__ void __launch_bounds__(THREADS) attention_sm80(const __grid_constant__ Arguments p) {
  extern __shared__ __align__(128) char shared[];
  const u32 query_tile = shared_address(shared);
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16 * STRIPS;

  const auto stage_of = [&](u32 key) { return query_tile + QUERY_BYTES + key / KEY_TILE % 2 * STAGE_BYTES; };
  const auto load_stage = [&](int key) {
    TileLoader<KEY, THREADS>(p, key).load(p, stage_of(key), p.keys - key);
    TileLoader<VALUE, THREADS>(p, key).load(p, stage_of(key) + KEY_BYTES, p.keys - key);
    commit_copies();
  };

  wait_for_predecessor();
  load_queries<THREADS>(p, query_tile);
  commit_copies();
  load_stage(0);
  wait_for_copies<1>();
  __syncthreads();
  u32 queries[STRIPS][DEPTH][4];
  UNROLL for (int s = 0; s < STRIPS; ++s)
    UNROLL for (int k = 0; k < DEPTH; ++k)
      load_matrices(queries[s][k], query_tile + place(QUERY_TILE, warp_row + 16 * s + lane % 16, 2 * k + lane / 16));

  Softmax softmax[STRIPS];
  float sums[STRIPS][HEAD / 2] = {};
  for (int key = 0; key < p.keys; key += KEY_TILE) {
    wait_for_copies<0>();
    __syncthreads();  // this stage is full, and everyone has left the other
    if (key + KEY_TILE < p.keys) load_stage(key + KEY_TILE);
    const u32 keys = stage_of(key), values = keys + KEY_BYTES;

    Logits logits[STRIPS] = {};
    UNROLL for (int k = 0; k < DEPTH; ++k) {
      UNROLL for (int n = 0; n < KEY_TILE; n += 16) {
        u32 b[4];
        load_matrices(b, keys + place(KEY_TILE, lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2) + 128 * n);
        UNROLL for (int s = 0; s < STRIPS; ++s) {
          mma(logits[s] + n / 2, queries[s][k], b);
          mma(logits[s] + n / 2 + 4, queries[s][k], b + 2);
        }
      }
    }

    Weights weights[STRIPS];
    UNROLL for (int s = 0; s < STRIPS; ++s) softmax[s].weigh(weights[s], logits[s], sums[s], p.scale, p.keys - key, key == 0);

    UNROLL for (int k = 0; k < KEY_TILE / 16; ++k) {
      UNROLL for (int n = 0; n < HEAD; n += 16) {
        u32 b[4];
        load_matrices_transposed(b, values + place(KEY_TILE, lane % 16, n / 8 + lane / 16) + 128 * 16 * k);
        UNROLL for (int s = 0; s < STRIPS; ++s) {
          mma(sums[s] + n / 2, weights[s][k], b);
          if (n + 8 < HEAD) mma(sums[s] + n / 2 + 4, weights[s][k], b + 2);
        }
      }
    }
  }
  start_successor();
  UNROLL for (int s = 0; s < STRIPS; ++s) store_rows(p, softmax[s], sums[s], shared, warp_row + 16 * s);
}
