// Cross-attention as the epilogue of the queries' projection, so that the queries never leave the registers.
//
// A tile is whole heads of one image's tokens. After its last step, the ring brings that image's keys and values, in
// panels: a stage has PANEL channels of both. Unlike other layers' weights, these are not reordered, since accumulators
// in their natural order are the next product's left operand as they are. Shuffles reorder the output instead.
//
// Defined by the host: HEAD (its size), WGMMA_WIDTH_PANEL (which divides it) and WGMMA_WIDTH_KEYS (at least a prompt's).

#include "hopper.cuh"
#include "gemm_epilogue.cuh"

constexpr int PANEL = WGMMA_WIDTH_PANEL, KEYS = WGMMA_WIDTH_KEYS, PANEL_BYTES = KEYS * 128;
constexpr int HEAD_PANELS = HEAD / PANEL, PANEL_OCTETS = PANEL / 8, PANEL_DEPTH = ceil_div(PANEL, 16);
static_assert(TILE_N % HEAD == 0 && HEAD_PANELS <= STAGES && NORMALISE);

// Turns a warp's logits into weights, and returns the inverse of each row's total.
__device__ inline float2 softmax(const Arguments& p, float (&logits)[KEYS / 2], u32 (&weights)[KEYS / 16][4]) {
  // The first 64 keys are always there.
  UNROLL for (int i = 32; i < KEYS / 2; ++i) logits[i] = i / 4 * 8 + 2 * (threadIdx.x % 4) + i % 2 < p.keys ? logits[i] : -INFINITY;
  float inverse[2];
  UNROLL for (int h = 0; h < 2; ++h) {
    float peaks[2] = {logits[2 * h], logits[2 * h + 1]}, total = 0;
    UNROLL for (int i = 2; i < KEYS / 4; ++i) peaks[i % 2] = fmaxf(peaks[i % 2], logits[i / 2 * 4 + 2 * h + i % 2]);
    float peak = fmaxf(peaks[0], peaks[1]) * p.logit_scale;
    UNROLL for (int distance = 1; distance < 4; distance *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, distance));
    UNROLL for (int j = 0; j < KEYS / 8; ++j) {
      const float low = fast_exp2(logits[4 * j + 2 * h] * p.logit_scale - peak), high = fast_exp2(logits[4 * j + 2 * h + 1] * p.logit_scale - peak);
      total += low + high, weights[j / 2][j % 2 * 2 + h] = pack(low, high);
    }
    inverse[h] = reciprocal(sum_over_lanes<4>(total));
  }
  return {inverse[0], inverse[1]};
}

// A warp's 16 rows of a tile: first their queries, and then, head by head, what those attend to.
struct AttendingStrip {
  static constexpr int OCTETS = TILE_N / 8;
  u32 bias[OCTETS], pairs[2][OCTETS];  // a thread has two of each eight columns

  __device__ void load(const Arguments& p, const Place& place) {
    UNROLL for (int j = 0; j < OCTETS; ++j) bias[j] = reinterpret_cast<const u32*>(p.bias + min(place.column + 8 * j, p.outputs - 8))[threadIdx.x % 4];
  }

  __device__ void take_queries(const Strip<TILE_N>& strip, const RowScales& spreads) {
    UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
      const float2 shift = unpack(bias[i / 2]);
      const float inverse = spreads.at[i % 2];
      pairs[i % 2][i / 2] = pack(strip.sums[2 * i] * inverse + shift.x, strip.sums[2 * i + 1] * inverse + shift.y);
    }
  }

  // `keys` describes the first stage, and `pitch` leads to the next.
  __device__ void attend(const Arguments& p, int head, Pipeline<STAGES>& ring, u64 keys, u32 pitch) {
    const int first = head * HEAD / 8;
    Pipeline<STAGES> held[HEAD_PANELS];
    u32 queries[HEAD_PANELS][PANEL_DEPTH][4], weights[KEYS / 16][4];
    UNROLL for (int panel = 0; panel < HEAD_PANELS; ++panel, ring.advance()) {
      // Zeros hide the next panel's channels, which TMA brings too.
      UNROLL for (int i = 0; i < 4 * PANEL_DEPTH; ++i)
        queries[panel][i / 4][i % 4] = i / 2 < PANEL_OCTETS ? pairs[i % 2][first + panel * PANEL_OCTETS + i / 2] : 0;
      (held[panel] = ring).wait_until_full();
    }

    float logits[KEYS / 2] = {};
    pin(logits);
    wgmma_begin();
    UNROLL for (int i = 0; i < HEAD_PANELS * PANEL_DEPTH; ++i) {
      const int panel = i / PANEL_DEPTH, k = i % PANEL_DEPTH;
      wgmma<false>(logits, queries[panel][k], keys + held[panel].stage * pitch + 2 * k, i > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(logits);

    const float2 inverse = softmax(p, logits, weights);
    float sums[HEAD_PANELS][PANEL / 2] = {};
    UNROLL for (auto& panel : sums) pin(panel);
    wgmma_begin();
    UNROLL for (int i = 0; i < HEAD_PANELS * KEYS / 16; ++i) {
      const int panel = i % HEAD_PANELS, k = i / HEAD_PANELS;
      wgmma<true>(sums[panel], weights[k], keys + held[panel].stage * pitch + (PANEL_BYTES >> 4) + k * 16 * 8, k > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();

    UNROLL for (int panel = 0; panel < HEAD_PANELS; ++panel) {
      pin(sums[panel]);
      held[panel].release();
      UNROLL for (int i = 0; i < 2 * PANEL_OCTETS; ++i) {
        const float factor = i % 2 ? inverse.y : inverse.x;
        pairs[i % 2][first + panel * PANEL_OCTETS + i / 2] = pack(sums[panel][2 * i] * factor, sums[panel][2 * i + 1] * factor);
      }
    }
  }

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
      attend(p, head, ring, keys, pitch);
      UNROLL for (int block = head * HEAD / 32; block < (head + 1) * HEAD / 32; ++block) store(p, place, block);
    }
  }
};
