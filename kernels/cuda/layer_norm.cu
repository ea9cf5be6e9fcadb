// LayerNorm. A few lanes hold a whole row in registers, so the variance is taken about the true mean.
// Defined by the host: CHANNELS, LANES (a power of two, for each row) and THREADS.

#include "primitives.cuh"

struct Arguments {
  const half* input;
  const half* weight;
  const half* bias;
  half* output;
  int rows;
  float eps;
};

constexpr int HELD = ceil_div(CHANNELS, 8 * LANES);

extern "C" __global__ void __launch_bounds__(THREADS) layer_norm(const __grid_constant__ Arguments p) {
  const int row = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  const auto channel = [](int i) { return 8 * (i * LANES + threadIdx.x % LANES); };
  const auto exists = [&](int i) { return CHANNELS % (8 * LANES) == 0 || channel(i) < CHANNELS; };
  const auto load_row = [&](uint4 (&vectors)[HELD], const half* source) {
    UNROLL for (int i = 0; i < HELD; ++i) vectors[i] = exists(i) ? load_vector(source + channel(i)) : uint4{};
  };

  uint4 weights[HELD], biases[HELD], held[HELD];
  load_row(weights, p.weight), load_row(biases, p.bias);
  wait_for_predecessor();
  start_successor();
  load_row(held, p.input + u64(min(row, p.rows - 1)) * CHANNELS);

  Floats x[HELD];
  float sums[8] = {}, squares[8] = {};
  const auto average = [](const float (&v)[8]) {
    return sum_over_lanes<LANES>(((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]))) * (1.f / CHANNELS);
  };
  UNROLL for (int i = 0; i < HELD; ++i) {
    x[i] = Floats(held[i]);
    UNROLL for (int c = 0; c < 8; ++c) sums[c] += x[i].at[c];
  }
  const float mean = average(sums);
  UNROLL for (int i = 0; i < HELD; ++i) {
    UNROLL for (int c = 0; c < 8; ++c) {
      x[i].at[c] = exists(i) ? x[i].at[c] - mean : 0;
      squares[c] += x[i].at[c] * x[i].at[c];
    }
  }
  const float inverse_spread = rsqrtf(average(squares) + p.eps);

  UNROLL for (int i = 0; i < HELD; ++i) {
    const Floats weight(weights[i]), bias(biases[i]);
    UNROLL for (int c = 0; c < 8; ++c) x[i].at[c] = x[i].at[c] * inverse_spread * weight.at[c] + bias.at[c];
    if (row < p.rows && exists(i)) x[i].store(p.output + u64(row) * CHANNELS + channel(i));
  }
}
