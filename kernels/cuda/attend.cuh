// Attention to a prompt, for queries that are still in the registers of the GEMM that projected them.
//
// A tile is whole heads of one image's tokens. After its last step, the ring brings that image's keys and values, in
// panels: a stage has PANEL channels of both. Unlike other layers' weights, the projection's are not reordered, since
// accumulators in their natural order are the next product's left operand as they are.
//
// Defined by the host: TILE_N, STAGES, HEAD (its size), WGMMA_WIDTH_PANEL (which divides it) and WGMMA_WIDTH_KEYS (at
// least a prompt's).

#include "hopper.cuh"
#include "prompt_softmax.cuh"

constexpr int PANEL = WGMMA_WIDTH_PANEL, KEYS = WGMMA_WIDTH_KEYS, PANEL_BYTES = KEYS * 128;
constexpr int HEAD_PANELS = HEAD / PANEL, PANEL_OCTETS = PANEL / 8, PANEL_DEPTH = ceil_div(PANEL, 16);
static_assert(TILE_N % HEAD == 0 && HEAD_PANELS <= STAGES);

// Fills a stage with the keys and the values from `channel` on.
__device__ inline void load_panels(const TensorMap* maps, u32 stage, Barrier full, int channel, int image) {
  full.arrive_expecting(2 * PANEL_BYTES);
  UNROLL for (int i = 0; i < 2; ++i) maps[i].load_pixels(stage + i * PANEL_BYTES, full, channel, 0, 0, image);
}

// A warp's 16 rows of a tile: first their queries, and then, head by head, what those attend to.
struct Heads {
  static constexpr int OCTETS = TILE_N / 8;
  u32 bias[OCTETS], pairs[2][OCTETS];  // a thread has two of each eight columns

  __device__ void load_bias(const half* values) {
    UNROLL for (int j = 0; j < OCTETS; ++j) bias[j] = reinterpret_cast<const u32*>(values + 8 * j)[threadIdx.x % 4];
  }

  __device__ void take_queries(const float (&sums)[TILE_N / 2], const float (&inverse_spreads)[2]) {
    UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
      const float2 shift = unpack(bias[i / 2]);
      const float inverse = inverse_spreads[i % 2];
      pairs[i % 2][i / 2] = pack(sums[2 * i] * inverse + shift.x, sums[2 * i + 1] * inverse + shift.y);
    }
  }

  // `keys` describes the first stage, and `pitch` leads to the next. `scale` is that of the logits, to base 2.
  __device__ void attend(int head, int count, float scale, Pipeline<STAGES>& ring, u64 keys, u32 pitch) {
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

    const float2 inverse = softmax<KEYS>(count, scale, logits, weights);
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
};
