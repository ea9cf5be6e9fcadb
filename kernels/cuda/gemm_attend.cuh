// Cross-attention as the epilogue of the queries' projection, so that the queries never leave the registers.

#include "attend.cuh"
#include "gemm_epilogue.cuh"

static_assert(NORMALISE);

struct AttendingStrip : Heads {
  __device__ void load(const Arguments& p, const Place& place) { load_bias(p.bias + place.column); }

  // Four lanes transpose their pairs in a block of 32 columns, which gives each a whole vector.
  __device__ void store(const Arguments& p, const Place& place, int block) {
    UNROLL for (int h = 0; h < 2; ++h) {
      u32* v = pairs[h] + 4 * block;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int distance = 1 + i / 2, low = i % 2 * (3 - distance), high = low + distance;
        const bool upper = threadIdx.x & distance;
        const u32 theirs = __shfl_xor_sync(ALL_LANES, upper ? v[low] : v[high], distance);
        v[low] = upper ? theirs : v[low], v[high] = upper ? v[high] : theirs;
      }
      const int output = place.own_output(block);
      store_if(output < p.outputs, p.output + u64(place.own_row(h)) * p.outputs + output, uint4{v[0], v[1], v[2], v[3]});
    }
  }

  __device__ void finish(const Arguments& p, const Place& place, Pipeline<STAGES>& ring, u64 keys, u32 pitch) {
    UNROLL for (int head = 0; head < TILE_N / HEAD; ++head) {
      attend(head, p.keys, p.logit_scale, ring, keys, pitch);
      UNROLL for (int block = head * HEAD / 32; block < (head + 1) * HEAD / 32; ++block) store(p, place, block);
    }
  }
};
