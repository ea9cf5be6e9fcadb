// Guidance and the sampler's update: the guided prediction becomes the last term, and the next latents are the
// terms' weighted sum. Defined by the host: THREADS.

#include "primitives.cuh"

struct Arguments {
  const half* unconditional;
  const half* conditional;  // the same, without guidance
  const float* guidance;    // [images]
  float* terms;             // [count, elements]
  const float* weights;     // [count]
  half* output;
  int count;
  int elements;
  int image_elements;
};

extern "C" __global__ void __launch_bounds__(THREADS) sampler_step(const __grid_constant__ Arguments p) {
  const int i = blockIdx.x * THREADS + threadIdx.x;
  wait_for_predecessor();
  if (i >= p.elements) return;

  const float unconditional = to_float(p.unconditional[i]);
  const float guided = unconditional + p.guidance[i / p.image_elements] * (to_float(p.conditional[i]) - unconditional);
  float sum = p.weights[p.count - 1] * guided;
  _Pragma("unroll 8") for (int term = 0; term < p.count - 1; ++term) sum += p.weights[term] * p.terms[u64(term) * p.elements + i];
  p.terms[u64(p.count - 1) * p.elements + i] = guided;
  p.output[i] = half(pack(sum, 0));
}
