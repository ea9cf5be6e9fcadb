// Flash attention on mma.sync. Four warps keep their queries in registers while keys and values stream past.

#include "attention.cuh"

constexpr int THREADS = 128, STRIPS = QUERY_TILE / 64;
constexpr int DEPTH = ceil_div(HEAD, 16);  // products of 16 columns, the last one padded with zeros
constexpr int QUERY_BYTES = tile_bytes(QUERY_TILE, HEAD), KEY_BYTES = tile_bytes(KEY_TILE, HEAD);
static_assert(VALUES == HEAD && STAGES == 2);

template <int ROWS>
__device__ void load_tile(const Arguments& p, int input, u32 tile, int first_token, int tokens) {
  const half* source = p.inputs[input] + blockIdx.z * p.batch_strides[input] + blockIdx.y * HEAD;
  UNROLL for (int pass = 0; pass < ceil_div(ROWS * 2 * DEPTH, THREADS); ++pass) {
    const int i = pass * THREADS + threadIdx.x, row = i / (2 * DEPTH), vector = i % (2 * DEPTH), token = first_token + row;
    if (ROWS * 2 * DEPTH % THREADS == 0 || row < ROWS)
      copy_async(tile + place(ROWS, row, vector), source + u64(token) * p.token_strides[input] + 8 * vector,
                 token < tokens && 8 * vector < HEAD);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_sm80(const __grid_constant__ Arguments p) {
  extern __shared__ __align__(128) char shared[];
  const u32 query_tile = shared_address(shared);
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16 * STRIPS;

  const auto stage_of = [&](u32 key) { return query_tile + QUERY_BYTES + key / KEY_TILE % 2 * 2 * KEY_BYTES; };
  const auto load_stage = [&](int key) {
    load_tile<KEY_TILE>(p, 1, stage_of(key), key, p.keys);
    load_tile<KEY_TILE>(p, 2, stage_of(key) + KEY_BYTES, key, p.keys);
    commit_copies();
  };

  wait_for_predecessor();
  load_tile<QUERY_TILE>(p, 0, query_tile, blockIdx.x * QUERY_TILE, p.queries);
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

    float logits[STRIPS][KEY_TILE / 2] = {};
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

    u32 weights[STRIPS][KEY_TILE / 16][4];
    UNROLL for (int s = 0; s < STRIPS; ++s) {
      if (softmax[s].weigh(logits[s], p.scale, p.keys - key)) softmax[s].apply_fade(sums[s]);
      to_operand(weights[s], logits[s]);
    }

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
  UNROLL for (int s = 0; s < STRIPS; ++s) store_rows(p, softmax[s], sums[s], shared, warp_row + 16 * s, blockIdx.y * HEAD);
}
