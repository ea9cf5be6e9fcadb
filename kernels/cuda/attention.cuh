// What the two flash attention kernels share: the problem, the online softmax and the output.
//
// Defined by the host: HEAD (its size), QUERY_TILE, KEY_TILE, and
//   VALUES       the part of a head that one block computes; less than HEAD only if that would not fit in registers
//   SUM_COLUMN   1 if the values get a column of ones, so that the tensor cores add up each row's weights
//   INT8         only if the keys come from quantise_keys.cu, and the queries are to be rounded likewise

#include "primitives.cuh"

#ifndef INT8
#define INT8 0
#endif

struct Arguments {
  const half* inputs[3];  // query, key and value, each [batch, tokens, heads * HEAD] with strides of its own
  half* output;           // [batch, queries, heads * HEAD]
  const float* key_scales;
  long long batch_strides[3];
  int token_strides[3];
  int query_batch;  // the queries repeat if there are fewer of them than of keys
  int queries;
  int keys;
  int heads;
  float scale;  // of the logits, to base 2
};

enum Input { QUERY, KEY, VALUE };

constexpr int SUMS = VALUES / 2 + 4 * SUM_COLUMN;
constexpr int KEY_COLUMNS = INT8 ? 8 * ceil_div(HEAD, 16) : HEAD;  // of a head, in halves
constexpr bool WHOLE_PROMPT = KEY_TILE == 80;  // that tile is for a prompt's 77 keys, and needs no loop

// Where a token's part for this block starts.
template <Input INPUT>
__device__ inline const half* token_of(const Arguments& p, int token) {
  const int column = INPUT == VALUE ? blockIdx.y * VALUES : blockIdx.y / (HEAD / VALUES) * (INPUT == KEY ? KEY_COLUMNS : HEAD);
  const int batch = INPUT == QUERY ? blockIdx.z % p.query_batch : blockIdx.z;
  return p.inputs[INPUT] + batch * p.batch_strides[INPUT] + column + (long long)token * p.token_strides[INPUT];
}

using Logits = float[KEY_TILE / 2];
using Weights = u32[KEY_TILE / 16][4];  // an accumulator's layout is already that of a left operand

__device__ inline void hide_keys_past_the_end(Logits& logits, int keys_left) {
  const int limit = keys_left - 2 * (threadIdx.x % 4);
  UNROLL for (int i = 0; i < KEY_TILE / 2; ++i) logits[i] = i / 4 * 8 + i % 2 < limit ? logits[i] : -INFINITY;
}

// The running softmax of a warp's 16 queries. Each thread sees a quarter of two rows.
//
// Weights are relative to a reference that follows a row's maximum only when a weight would near the top of fp16.
// So most tiles need no maximum, no shuffle and no rescaling, and those that do are weighed twice.
struct Softmax {
  static constexpr u32 LARGEST_WEIGHT = BFLOAT16 ? 0x4680 : 0x7400;  // 2^14
  float reference[2] = {-INFINITY, -INFINITY}, total[2] = {};

  __device__ void weigh(Weights& weights, const Logits& logits, float (&sums)[SUMS], float scale, bool first) {
    weigh(weights, logits, sums, {scale, scale}, first);
  }

  // With a scale for each of the two rows.
  __device__ void weigh(Weights& weights, const Logits& logits, float (&sums)[SUMS], const float (&scale)[2], bool first) {
    float added[2];
    if (!first) exponentiate(weights, added, logits, scale);
    if (first || __any_sync(ALL_LANES, too_large(weights, added))) {
      const float2 fade = follow_maximum(logits, scale);
      if (!first) {
        total[0] *= fade.x, total[1] *= fade.y;
        UNROLL for (int i = 0; i < SUMS; ++i) sums[i] *= i / 2 % 2 ? fade.y : fade.x;
      }
      exponentiate(weights, added, logits, scale);
    }
    total[0] += added[0], total[1] += added[1];
  }

  __device__ void exponentiate(Weights& weights, float (&added)[2], const Logits& logits, const float (&scale)[2]) const {
    UNROLL for (int i = 0; i < KEY_TILE / 4; ++i) {
      const float low = fast_exp2(logits[2 * i] * scale[i % 2] - reference[i % 2]);
      const float high = fast_exp2(logits[2 * i + 1] * scale[i % 2] - reference[i % 2]);
      added[i % 2] = i < 2 ? low + high : added[i % 2] + low + high;
      weights[i / 4][i % 4] = pack(low, high);
    }
  }

  __device__ static bool too_large(const Weights& weights, const float (&added)[2]) {
    if (!SUM_COLUMN) return !(added[0] + added[1] <= 1 << 14);  // where the sums are at hand, they bound the weights
    u32 peak = weights[0][0];
    UNROLL for (int i = 1; i < KEY_TILE / 4; ++i) peak = max_of_positive_pairs(peak, weights[i / 4][i % 4]);
    return max_of_positive_pairs(peak, LARGEST_WEIGHT * 0x10001) != LARGEST_WEIGHT * 0x10001;
  }

  // Returns each row's factor for what it has summed so far.
  __device__ float2 follow_maximum(const Logits& logits, const float (&scale)[2]) {
    float fade[2], peaks[4] = {logits[0], logits[1], logits[2], logits[3]};
    UNROLL for (int i = 4; i < KEY_TILE / 2; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], logits[i]);
    UNROLL for (int h = 0; h < 2; ++h) {
      float peak = fmaxf(fmaxf(peaks[2 * h], peaks[2 * h + 1]) * scale[h], reference[h]);
      peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, 2));
      fade[h] = fast_exp2(reference[h] - peak);
      reference[h] = peak;
    }
    return {fade[0], fade[1]};
  }
};

// Normalises 16 rows and stores them in whole vectors, by way of shared memory at place(row, vector).
template <typename Place>
__device__ inline void store_rows(const Arguments& p, const Softmax& softmax, const float (&sums)[SUMS], int tile_row, Place place) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int h = 0; h < 2; ++h) {
    const float inverse = reciprocal(SUM_COLUMN ? sums[SUMS - 4 + 2 * h] : sum_over_lanes<4>(softmax.total[h]));
    UNROLL for (int j = 0; j < VALUES / 8; ++j) {
      char* target = place(tile_row + lane / 4 + 8 * h, j) + 4 * (lane % 4);
      *reinterpret_cast<u32*>(target) = pack(sums[4 * j + 2 * h] * inverse, sums[4 * j + 2 * h + 1] * inverse);
    }
  }
  __syncwarp();
  const int width = p.heads * HEAD, first_query = blockIdx.x * QUERY_TILE;
  half* output = p.output + (u64(blockIdx.z) * p.queries + first_query) * width + blockIdx.y * VALUES;
  UNROLL for (int pass = 0; pass < ceil_div(2 * VALUES, 32); ++pass) {
    const int i = 32 * pass + lane, row = tile_row + i / (VALUES / 8), vector = i % (VALUES / 8);
    if (i < 2 * VALUES && first_query + row < p.queries)
      *reinterpret_cast<uint4*>(output + row * width + 8 * vector) = *reinterpret_cast<uint4*>(place(row, vector));
  }
}
