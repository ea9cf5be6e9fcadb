// Guidance and the sampler's update: the guided prediction becomes the last term, and the next latents are the
// terms' weighted sum. A mask blends two such sums, to hold part of a picture. Defined by the host: THREADS.

#include "primitives.cuh"

struct Arguments {
  const half* unconditional;
  const half* conditional;  // the same, without guidance
  const float* guidance;    // [images]
  float* terms;             // [count, elements]
  const float* weights[2];  // [count], for where the mask is 1 and where it is 0
  const float* mask;        // [pixels of all images], or null for 1 everywhere
  half* output;
  int count;
  int elements;
  int image_elements;
  int channels;
};

extern "C" __global__ void __launch_bounds__(THREADS) sampler_step(const __grid_constant__ Arguments p) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  wait_for_predecessor();
  if (i >= p.elements) return;

  const float unconditional = to_float(p.unconditional[i]);
  const float guided = unconditional + p.guidance[i / p.image_elements] * (to_float(p.conditional[i]) - unconditional);
  const auto weighted_sum = [&](const float* weights) {
    float sum = weights[p.count - 1] * guided;
    _Pragma("unroll 8") for (int term = 0; term < p.count - 1; ++term) sum += weights[term] * p.terms[u64(term) * p.elements + i];
    return sum;
  };
  float sum = weighted_sum(p.weights[0]);
  if (p.mask) {
    const float share = p.mask[i / p.channels];
    sum = share * sum + (1 - share) * weighted_sum(p.weights[1]);
  }
  p.terms[u64(p.count - 1) * p.elements + i] = guided;
  p.output[i] = half(pack(sum, 0));
}
