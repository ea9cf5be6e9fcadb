// Flash attention on mma.sync.
//
// A warp reads its queries from global memory into registers, once. Keys and values stream past through two stages of
// shared memory, which cp.async fills in turn. For each tile of a stage's keys, a warp multiplies its queries by them; the
// softmax turns those logits into weights, in the same registers, which are the left operand of the product with the
// values. The exponentials take as long as the products, so tiles are small, to let the warps of several blocks overlap
// the two. The sums leave through the stages' memory.
//
// Defined by the host, besides those of attention.cuh: WARPS, BLOCKS_PER_SM, and STAGE_KEYS, a multiple of KEY_TILE.

#include "attention.cuh"

constexpr int THREADS = 32 * WARPS, STRIPS = QUERY_TILE / 16 / WARPS;
constexpr int BLOCKS = __CUDA_ARCH__ >= 1000 && BLOCKS_PER_SM > 3 ? 3 : BLOCKS_PER_SM;  // Blackwell's code spills in 128 registers

// Rows lie an odd number of vectors apart, which puts any eight in different banks.
__device__ constexpr int pitch(int columns) { return 16 * (columns / 8 | 1); }

constexpr int KEY_PITCH = pitch(KEY_COLUMNS), VALUE_PITCH = pitch(VALUES);
constexpr int KEY_BYTES = STAGE_KEYS * KEY_PITCH, STAGE_BYTES = KEY_BYTES + STAGE_KEYS * VALUE_PITCH;

// A thread copies the same vector of every PASS_ROWS-th row.
template <Input INPUT>
struct StageLoader {
  static constexpr int COLUMNS = INPUT == VALUE ? VALUES : KEY_COLUMNS, VECTORS = COLUMNS / 8, PASS_ROWS = THREADS / VECTORS;
  const int row = threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
  const half* source;

  __device__ explicit StageLoader(const Arguments& p) : source(token_of<INPUT>(p, row) + 8 * vector) {}

  // Keys past the end are zeros.
  __device__ void load(const Arguments& p, u32 tile, int keys_left) {
    const int stride = p.token_strides[INPUT];
    Copy copies[ceil_div(STAGE_KEYS, PASS_ROWS)];
    UNROLL for (int r = 0; r < STAGE_KEYS; r += PASS_ROWS)
      copies[r / PASS_ROWS].start(row < min(PASS_ROWS, STAGE_KEYS - r), tile + (row + r) * pitch(COLUMNS) + 16 * vector,
                                  source + (long long)r * stride, row + r < keys_left);
    land(copies);  // on Turing, other blocks work while this waits
    source += (long long)STAGE_KEYS * stride;
  }
};

// A strip's queries, as left operands: the upper and the lower rows of each 8 columns. Those past the end repeat the last.
struct Queries {
  u32 at[KEY_COLUMNS / 4];
  float scales[2];  // of the logits

  __device__ void load(const Arguments& p, int first) {
    UNROLL for (int h = 0; h < 2; ++h) {
      const half* row = token_of<QUERY>(p, min(first + 8 * h + threadIdx.x % 32 / 4, p.queries - 1));
      scales[h] = p.scale;
      if (INT8) quantise(row, h);
      UNROLL for (int j = 0; !INT8 && j < HEAD / 8; ++j) at[2 * j + h] = reinterpret_cast<const u32*>(row)[4 * j + threadIdx.x % 4];
    }
  }

  __device__ void quantise(const half* row, int h) {
    float values[KEY_COLUMNS / 8][4], peak = 1e-30f;
    UNROLL for (int j = 0; j < KEY_COLUMNS / 8; ++j) {
      const int column = 16 * j + 4 * (threadIdx.x % 4);
      const uint2 four = column < HEAD ? *reinterpret_cast<const uint2*>(row + column) : uint2{};
      const Floats x({four.x, four.y, 0, 0});
      UNROLL for (int i = 0; i < 4; ++i) values[j][i] = x.at[i], peak = fmaxf(peak, fabsf(x.at[i]));
    }
    peak = max_over_lanes<4>(peak), scales[h] *= peak * (1.f / 127);
    UNROLL for (int j = 0; j < KEY_COLUMNS / 8; ++j) at[2 * j + h] = pack_int8(values[j], 127 * reciprocal(peak));
  }
};

// A head of 40 ends in half a product, which needs no padding.
template <typename Sum>
__device__ void multiply_keys(Sum (&logits)[STRIPS][KEY_TILE / 2], const Queries (&queries)[STRIPS], u32 keys) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int j = 0; j + 1 < KEY_COLUMNS / 8; j += 2) {
    UNROLL for (int n = 0; n < KEY_TILE; n += 16) {
      u32 b[4];
      load_matrices(b, keys + (n + lane % 8 + lane / 16 * 8) * KEY_PITCH + 16 * (j + lane / 8 % 2));
      UNROLL for (int i = 0; i < 2 * STRIPS; ++i) mma(logits[i / 2] + n / 2 + i % 2 * 4, queries[i / 2].at + 2 * j, b + i % 2 * 2);
    }
  }
  UNROLL for (int n = 0; KEY_COLUMNS % 16 && n < KEY_TILE; n += 16) {
    u32 b[2];
    load_matrices(b, keys + (n + lane % 16) * KEY_PITCH + 2 * KEY_COLUMNS - 16);
    UNROLL for (int i = 0; i < 2 * STRIPS; ++i) half_mma(logits[i / 2] + n / 2 + i % 2 * 4, queries[i / 2].at + KEY_COLUMNS / 4 - 2, b[i % 2]);
  }
}

// The integer sums start from ROUNDER's bits, so that a subtraction makes floats of them.
__device__ void multiply_int8_keys(Logits (&logits)[STRIPS], const Queries (&queries)[STRIPS], u32 keys) {
  constexpr int COUNT = KEY_TILE / 2;
  int sums[STRIPS][COUNT];
  UNROLL for (int i = 0; i < STRIPS * COUNT; ++i) sums[i / COUNT][i % COUNT] = __float_as_int(ROUNDER);
  multiply_keys(sums, queries, keys);
  UNROLL for (int i = 0; i < STRIPS * COUNT; ++i) logits[i / COUNT][i % COUNT] = __int_as_float(sums[i / COUNT][i % COUNT]) - ROUNDER;
}

__device__ void multiply_values(float (&sums)[STRIPS][SUMS], const Weights (&weights)[STRIPS], u32 values) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int k = 0; k < KEY_TILE / 16; ++k) {
    const u32 row = values + (16 * k + lane % 16) * VALUE_PITCH;
    UNROLL for (int n = 0; n + 8 < VALUES; n += 16) {
      u32 b[4];
      load_matrices_transposed(b, row + 2 * n + lane / 16 * 16);
      UNROLL for (int i = 0; i < 2 * STRIPS; ++i) mma(sums[i / 2] + n / 2 + i % 2 * 4, weights[i / 2][k], b + i % 2 * 2);
    }
    if (VALUES % 16) {
      u32 b[2];
      load_matrices_transposed(b, row + 2 * VALUES - 16);
      UNROLL for (int s = 0; s < STRIPS; ++s) mma(sums[s] + VALUES / 2 - 4, weights[s][k], b);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_sm80(const __grid_constant__ Arguments p) {
  extern __shared__ __align__(128) char shared[];
  const int warp_row = threadIdx.x / 32 * 16 * STRIPS;
  StageLoader<KEY> keys(p);
  StageLoader<VALUE> values(p);
  const auto load_stage = [&](u32 stage, int left) { keys.load(p, stage, left), values.load(p, stage + KEY_BYTES, left); };

  wait_for_predecessor();
  load_stage(shared_address(shared), p.keys);
  Queries queries[STRIPS];
  UNROLL for (int s = 0; s < STRIPS; ++s) queries[s].load(p, blockIdx.x * QUERY_TILE + warp_row + 16 * s);

  Softmax softmax[STRIPS];
  float sums[STRIPS][SUMS] = {};
  int left = p.keys;
  u32 stage = shared_address(shared), other = stage + STAGE_BYTES;
  static_assert(!INT8 || STAGE_KEYS == 64);
  const float* key_scales = p.key_scales + (blockIdx.z * gridDim.y + blockIdx.y) * ceil_div(p.keys, 64);
  _Pragma("unroll 1") do {
    const float key_scale = INT8 ? *key_scales++ : 1;
    wait_for_all_copies();
    __syncthreads();  // this stage is full, and everyone has left the other
    if (!WHOLE_PROMPT && left > STAGE_KEYS) load_stage(other, left - STAGE_KEYS);
    UNROLL for (int key = 0; key < STAGE_KEYS; key += KEY_TILE) {
      Logits logits[STRIPS] = {};
      Weights weights[STRIPS];
      if (INT8) multiply_int8_keys(logits, queries, stage + key * KEY_PITCH);
      else multiply_keys(logits, queries, stage + key * KEY_PITCH);
      if (left < STAGE_KEYS) {
        UNROLL for (auto& strip : logits) hide_keys_past_the_end(strip, left - key);
      }
      // Against a reference of minus infinity a first tile's weights are too large, so it needs no case of its own.
      UNROLL for (int s = 0; s < STRIPS; ++s)
        softmax[s].weigh(weights[s], logits[s], sums[s], {queries[s].scales[0] * key_scale, queries[s].scales[1] * key_scale}, WHOLE_PROMPT);
      multiply_values(sums, weights, stage + KEY_BYTES + key * VALUE_PITCH);
    }
    const u32 emptied = stage;
    stage = other, other = emptied;
  } while (!WHOLE_PROMPT && (left -= STAGE_KEYS) > 0);
  start_successor();

  __syncthreads();  // everyone has left the stages
  const auto place = [&](int row, int vector) { return shared + row * VALUE_PITCH + 16 * vector; };
  UNROLL for (int s = 0; s < STRIPS; ++s) store_rows(p, softmax[s], sums[s], warp_row + 16 * s, place);
}
