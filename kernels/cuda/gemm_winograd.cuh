// A 3x3 convolution by Winograd's F(2, 3) down the image: two lines of outputs take four products where they would take six.
//
// From four lines of inputs d and three lines of a filter g,
//   m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2)    m2 = (d2 - d1) (g0 - g1 + g2)    m3 = (d1 - d3) g2
// and the outputs are m0 + (m1 + m2) / 2 and (m1 - m2) / 2 - m3. Both operands are transformed in registers, so the weights
// stay as they are. A step is one column of the filter, and a warp takes one cell.

#include "gemm_ring.cuh"

static_assert(HALOS && WARP_M == 64 && !BFLOAT16 && !INT8);

__device__ void convolve(Loader<false>& loader, Strips& strips) {
  const Warp warp;
  const u32 pixels = loader.ring + PIXEL_BYTES * (warp.row / 64 * 100 + warp.lane / 16 * 10 + warp.lane % 8) + 16 * (warp.lane / 8 % 2);
  float m[4][2][WARP_N / 2] = {};  // the 16 rows of a product are two pairs of lines

  loader.for_each_step([&](u32 input_offset, u32 stage, auto load_ahead) {
    UNROLL for (int k = 0; k < TILE_K / 16; ++k) {
      u32 lines[5][4], inputs[4][2][4];
      UNROLL for (int i = 0; i < 5; ++i) load_matrices(lines[i], pixels + input_offset + 20 * PIXEL_BYTES * i + 32 * k);
      if (k == 0) load_ahead();
      UNROLL for (int i = 0; i < 8; ++i) {
        const int pair = i / 2, upper = i % 2, place = pair % 2 + 2 * upper;
        const u32 d0 = lines[pair][upper], d1 = lines[pair][2 + upper], d2 = lines[pair + 1][upper], d3 = lines[pair + 1][2 + upper];
        inputs[0][pair / 2][place] = subtract_pairs(d0, d2), inputs[1][pair / 2][place] = add_pairs(d1, d2);
        inputs[2][pair / 2][place] = subtract_pairs(d2, d1), inputs[3][pair / 2][place] = subtract_pairs(d1, d3);
      }
      UNROLL for (int n = 0; n < WARP_N; n += 16) {
        u32 weights[4][4], middle[4];
        const auto line = [&](int tap_y) { return warp.weights(loader.ring, k) + stage + (tap_y * TILE_N + n) * ROW_BYTES; };
        load_matrices(weights[0], line(0)), load_matrices(weights[3], line(2)), load_matrices(middle, line(1));
        UNROLL for (int i = 0; i < 4; ++i) {
          const u32 outer = add_pairs(weights[0][i], weights[3][i]);
          weights[1][i] = add_pairs(outer, middle[i]), weights[2][i] = subtract_pairs(outer, middle[i]);
        }
        UNROLL for (int i = 0; i < 16; ++i) {
          const int term = (i / 4 + 3) % 4;  // first those that need no arithmetic
          mma(m[term][i / 2 % 2] + n / 2 + i % 2 * 4, inputs[term][i / 2 % 2], weights[term] + i % 2 * 2);
        }
      }
    }
  });

  UNROLL for (int pair = 0; pair < 4; ++pair) {
    UNROLL for (int i = 0; i < WARP_N / 4; ++i) {
      const int first = i / 2 * 4 + i % 2;
      const auto term = [&](int which) { return m[which][pair / 2][first + pair % 2 * 2]; };
      strips[pair].sums[first] = term(0) + (term(1) + term(2)) * 0.5f;
      strips[pair].sums[first + 2] = (term(1) - term(2)) * 0.5f - term(3);
    }
  }
}
