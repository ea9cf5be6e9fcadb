// What the two kernels for a transformer's row-local layers share: the layers' order, and how the last one ends.
//
// Defined by the host: CHANNELS, LAST_TILES (how many times as wide the last layer is), and ATTENDS: 1 for the chain that
// follows self-attention, which adds residuals and ends in GEGLU, and 0 for the one before it.

#include "primitives.cuh"

enum Layer { FIRST, LAST, QUERY, OUT };

constexpr int OUTPUTS = CHANNELS * LAST_TILES / (1 + ATTENDS);

// In the last layer a thread has 8 columns of each 32. With GEGLU they are 4 values and their gates, in turn.
__device__ inline uint4 load_last_biases(const half* first) { return ATTENDS ? load_gated(first, OUTPUTS) : load_vector(first); }
__device__ constexpr int bias_index(int column) { return ATTENDS ? column / 2 + column % 2 * 4 : column; }
__device__ inline float4 gated(const float* y) { return {y[0] * gelu(y[1]), y[2] * gelu(y[3]), y[4] * gelu(y[5]), y[6] * gelu(y[7])}; }
