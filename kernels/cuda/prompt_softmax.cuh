// The softmax over a prompt, all of whose logits a warp has at once.

#include "primitives.cuh"

// Turns a warp's logits into weights, and returns the inverse of each row's total.
template <int KEYS>
__device__ inline float2 softmax(int keys, float scale, float (&logits)[KEYS / 2], u32 (&weights)[KEYS / 16][4]) {
  // The first 64 keys are always there.
  UNROLL for (int i = 32; i < KEYS / 2; ++i) logits[i] = i / 4 * 8 + 2 * (threadIdx.x % 4) + i % 2 < keys ? logits[i] : -INFINITY;
  float inverse[2];
  UNROLL for (int h = 0; h < 2; ++h) {
    float peaks[2] = {logits[2 * h], logits[2 * h + 1]}, total = 0;
    UNROLL for (int i = 2; i < KEYS / 4; ++i) peaks[i % 2] = fmaxf(peaks[i % 2], logits[i / 2 * 4 + 2 * h + i % 2]);
    float peak = fmaxf(peaks[0], peaks[1]) * scale;
    UNROLL for (int distance = 1; distance < 4; distance *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, distance));
    UNROLL for (int j = 0; j < KEYS / 8; ++j) {
      const float low = fast_exp2(logits[4 * j + 2 * h] * scale - peak), high = fast_exp2(logits[4 * j + 2 * h + 1] * scale - peak);
      total += low + high, weights[j / 2][j % 2 * 2 + h] = pack(low, high);
    }
    inverse[h] = reciprocal(sum_over_lanes<4>(total));
  }
  return {inverse[0], inverse[1]};
}
