// What the two flash attention kernels share: the problem, the tile layout, the online softmax and the output.
// Defined by the host: HEAD (its size), QUERY_TILE, KEY_TILE, STAGES, and VALUES, the part of a head that one block
// computes. It is less than HEAD only where a whole head's accumulators would not fit in registers.

#include "primitives.cuh"

struct Arguments {
  const half* inputs[3];  // query, key and value, each [batch, tokens, heads * HEAD] with strides of its own
  half* output;           // the query's shape, contiguous
  long long batch_strides[3];
  int token_strides[3];
  int queries;
  int keys;
  int heads;
  float scale;  // of the logits, to base 2
};

// Tiles are stored as panels of 64 columns in the 128-byte swizzle, which both ldmatrix and wgmma read without
// bank conflicts.
__device__ constexpr int tile_bytes(int rows, int columns) { return ceil_div(columns, 64) * rows * 128; }

__device__ inline u32 place(int rows, int row, int vector) {
  return vector / 8 * rows * 128 + row * 128 + 16 * ((vector ^ row) & 7);
}

// The running softmax of a warp's 16 queries. Each thread sees a quarter of two rows.
struct Softmax {
  // The reference follows a row's maximum only when that has grown past this many powers of two. Weights then stay
  // below 256, which fp16 holds as precisely as 1, and nearly every tile skips the shuffles and the rescaling.
  static constexpr float SLACK = 8;
  float reference[2] = {-INFINITY, -INFINITY}, total[2] = {}, fade[2];

  // Turns logits into weights, in place. Returns whether earlier sums must now be faded.
  __device__ bool weigh(float (&logits)[KEY_TILE / 2], float scale, int keys_left) {
    if (keys_left < KEY_TILE) {
      const int limit = keys_left - 2 * (threadIdx.x % 4);
      UNROLL for (int i = 0; i < KEY_TILE / 2; ++i) logits[i] = i / 4 * 8 + i % 2 < limit ? logits[i] : -INFINITY;
    }
    float peaks[4] = {logits[0], logits[1], logits[2], logits[3]};
    UNROLL for (int i = 4; i < KEY_TILE / 2; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], logits[i]);
    float peak[2] = {fmaxf(peaks[0], peaks[1]) * scale, fmaxf(peaks[2], peaks[3]) * scale};

    const bool grown = __any_sync(ALL_LANES, fmaxf(peak[0] - reference[0], peak[1] - reference[1]) > SLACK);
    if (grown) {
      UNROLL for (int h = 0; h < 2; ++h) {
        peak[h] = fmaxf(peak[h], __shfl_xor_sync(ALL_LANES, peak[h], 1));
        peak[h] = fmaxf(fmaxf(peak[h], __shfl_xor_sync(ALL_LANES, peak[h], 2)), reference[h]);
        fade[h] = fast_exp2(reference[h] - peak[h]);
        total[h] *= fade[h], reference[h] = peak[h];
      }
    }
    UNROLL for (int i = 0; i < KEY_TILE / 2; ++i) {
      logits[i] = fast_exp2(logits[i] * scale - reference[i / 2 % 2]);
      total[i / 2 % 2] += logits[i];
    }
    return grown;
  }

  __device__ void apply_fade(float (&sums)[VALUES / 2]) const {
    UNROLL for (int i = 0; i < VALUES / 2; ++i) sums[i] *= fade[i / 2 % 2];
  }
};

// An accumulator's layout is already that of the next product's left operand.
__device__ inline void to_operand(u32 (&operand)[KEY_TILE / 16][4], const float (&weights)[KEY_TILE / 2]) {
  UNROLL for (int i = 0; i < KEY_TILE / 4; ++i) operand[i / 4][i % 4] = pack(weights[2 * i], weights[2 * i + 1]);
}

// Normalises 16 rows and stores them in whole vectors, by way of the warp's own rows of the query tile.
__device__ inline void store_rows(const Arguments& p, const Softmax& softmax, const float (&sums)[VALUES / 2],
                                  char* query_tile, int tile_row, int first_column) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int h = 0; h < 2; ++h) {
    const float inverse = reciprocal(sum_over_lanes<4>(softmax.total[h]));
    UNROLL for (int j = 0; j < VALUES / 8; ++j) {
      char* target = query_tile + place(QUERY_TILE, tile_row + lane / 4 + 8 * h, j) + 4 * (lane % 4);
      *reinterpret_cast<u32*>(target) = pack(sums[4 * j + 2 * h] * inverse, sums[4 * j + 2 * h + 1] * inverse);
    }
  }
  __syncwarp();
  const int width = p.heads * HEAD, first_query = blockIdx.x * QUERY_TILE;
  half* output = p.output + (u64(blockIdx.z) * p.queries + first_query) * width + first_column;
  UNROLL for (int pass = 0; pass < ceil_div(2 * VALUES, 32); ++pass) {
    const int i = 32 * pass + lane, row = tile_row + i / (VALUES / 8), vector = i % (VALUES / 8);
    if (i < 2 * VALUES && first_query + row < p.queries)
      *reinterpret_cast<uint4*>(output + row * width + 8 * vector) =
          *reinterpret_cast<uint4*>(query_tile + place(QUERY_TILE, row, vector));
  }
}
