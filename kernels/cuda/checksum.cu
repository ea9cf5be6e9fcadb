// A checksum for each chunk of memory, at the speed of reading it. Defined by the host: THREADS.

#include "primitives.cuh"

struct Chunk {
  const unsigned char* start;
  u64 bytes;
};

struct Arguments {
  const Chunk* chunks;
  u64* sums;
};

// One-to-one in the value, so that any single change shows. The shift carries high bits downwards: without it, two
// flipped signs would cancel.
__device__ inline u64 mix(u64 value, u32 place) {
  value = (value + place) * 0x9e3779b97f4a7c15ull;
  return (value ^ value >> 32) * (2 * place + 0xd6e8feb86659fd93ull);
}

extern "C" __global__ void __launch_bounds__(THREADS) checksum(const __grid_constant__ Arguments p) {
  __shared__ u64 total;
  wait_for_predecessor();
  const Chunk chunk = p.chunks[blockIdx.x];
  const u32 vectors = u64(chunk.start) % 16 ? 0 : chunk.bytes / 16;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();

  u64 sum = 0;
  _Pragma("unroll 8") for (u32 i = threadIdx.x; i < vectors; i += THREADS) {
    const ulonglong2 words = __ldcs(reinterpret_cast<const ulonglong2*>(chunk.start) + i);
    sum += mix(words.x, 16 * i) + mix(words.y, 16 * i + 8);
  }
  for (u32 i = 16 * vectors + threadIdx.x; i < chunk.bytes; i += THREADS) sum += mix(chunk.start[i], i);

  UNROLL for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(&total, sum);
  __syncthreads();
  if (threadIdx.x == 0) p.sums[blockIdx.x] = total;
}
