// What the two kernels for a transformer's row-local layers share: their arguments, and how the last layer ends.
//
// Defined by the host: CHANNELS, LAST_TILES (how many times as wide the last layer is), and ATTENDS: 1 for the chain that
// follows self-attention, which adds residuals and ends in GEGLU, and 0 for the one before it.

#include "primitives.cuh"

enum Layer { FIRST, LAST, QUERY, OUT };

struct Arguments {
  const half* biases[4];  // by Layer, as are the eps and the weights
  float eps[4];
  const half* residual;  // of the first layer
  half* stream;          // [images, tokens, CHANNELS]: what the last layer reads
  half* output;
  int tokens;
  int input_images;  // the input and the residual repeat if they have fewer images than the prompt
  int keys;
  float logit_scale;  // to base 2

  // For mma.sync. On wgmma these operands come through tensor maps.
  const half* input;
  const half* weights[4];
  const half* prompt[2];  // keys and values
  long long batch_strides[2];
  int token_strides[2];
};

constexpr int OUTPUTS = CHANNELS * LAST_TILES / (1 + ATTENDS);

// In the last layer a thread has 8 columns of each 32. With GEGLU they are 4 values and their gates, in turn.
__device__ inline uint4 load_last_biases(const half* first) { return ATTENDS ? load_gated(first, OUTPUTS) : load_vector(first); }
__device__ constexpr int bias_index(int column) { return ATTENDS ? column / 2 + column % 2 * 4 : column; }
__device__ inline float4 gated(const float* y) { return {y[0] * gelu(y[1]), y[2] * gelu(y[3]), y[4] * gelu(y[5]), y[6] * gelu(y[7])}; }
