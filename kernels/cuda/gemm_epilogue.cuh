// From a warp's sums to the output, for both GEMM kernels.
//
// Weight rows are loaded reordered within blocks of 32, so that a thread's accumulators are 8 neighbouring outputs
// (with GEGLU, 4 values and their gates). The epilogue then moves whole vectors straight from registers.
//
// Defined by the host: FINISH, one of the following, and as 0 or 1:
//   ADDEND             a residual or a time embedding is added last
//   NORMALISE          each row is divided by the spread of its inputs. With centred weights, that is a LayerNorm
//   GROUP_STATISTICS   sums and sums of squares of the output are written too, for a GroupNorm
//   ROW_STATISTICS     and those of each row, for a kernel that will NORMALISE it

#include "gemm_problem.cuh"

enum Finish { PLAIN, GEGLU, ACTIVATE_OR_SCALE };

// The weight row behind column n of the accumulators. With TMA a tensor map's strides do the same.
__device__ inline int weight_row(const Arguments& p, u32 n) {
  const int block = n / 32, j = n / 8 % 4, quarter = n / 2 % 4, e = n % 2;
  return FINISH == GEGLU ? e * p.outputs + 16 * block + 4 * quarter + j : 32 * block + 8 * quarter + 2 * j + e;
}

// Where a warp's 16 rows lie. A thread holds two of them, h = 0 and 1.
struct Place {
  int row, column, phase;

  __device__ int own_row(int h) const { return row + threadIdx.x % 32 / 4 + 8 * h; }

  __device__ int own_output(int block) const {
    const int first = column + 32 * block + 8 * (threadIdx.x % 4);
    return FINISH == GEGLU ? first / 2 : first;
  }

  // Rows and columns past the edge are clamped, not branched around, so that all loads are in flight at once.
  __device__ u32 output_row(const Arguments& p, int h) const {
    const u32 pixel = pixel_of(p, min(own_row(h), p.rows - 1));
    return p.phases == 4 ? 2 * pixel + 2 * p.width * (pixel / p.windows_x + phase / 2) + phase % 2 : pixel;
  }
};

__device__ inline float inverse_spread(const Arguments& p, float sum, float squares) {
  const float count = p.channels[0];
  return count * rsqrtf(fmaxf(fmaf(count, squares, -sum * sum), 0) + count * count * p.eps);
}

// The spread of a thread's two input rows, from the sums that the kernel which wrote them left.
struct RowSpreads {
  float inverse[2];

  __device__ void load(const Arguments& p, const Place& place) {
    float2 sums[2] = {};
    _Pragma("unroll 1") for (int first = threadIdx.x % 4; first < p.input_strips; first += 16) {
      float2 parts[8];
      UNROLL for (int i = 0; i < 8; ++i) {
        const int strip = first + i / 2 * 4, row = min(place.own_row(i % 2), p.rows - 1);
        parts[i] = strip < p.input_strips ? reinterpret_cast<const float2*>(p.input_statistics)[strip * p.rows + row] : float2{};
      }
      UNROLL for (int i = 0; i < 8; ++i) sums[i % 2].x += parts[i].x, sums[i % 2].y += parts[i].y;
    }
    UNROLL for (int h = 0; h < 2; ++h) inverse[h] = inverse_spread(p, sum_over_lanes<4>(sums[h].x), sum_over_lanes<4>(sums[h].y));
  }
};

// What the epilogue reads from memory. Where registers allow, it is loaded while the products run.
template <int WIDTH>
struct Addends {
  uint4 bias[WIDTH / 32], rows[2][WIDTH / 32];
  float scale[2];

  __device__ void load(const Arguments& p, const Place& place, int block) {
    const int output = min(place.own_output(block), p.outputs - (FINISH == GEGLU ? 4 : 8));
    if constexpr (FINISH == GEGLU) {
      const half* first = p.bias + output;
      const uint2 values = *reinterpret_cast<const uint2*>(first), gates = *reinterpret_cast<const uint2*>(first + p.outputs);
      bias[block] = {values.x, values.y, gates.x, gates.y};
    } else {
      bias[block] = load_vector(p.bias + output);
    }
    UNROLL for (int h = 0; h < 2; ++h) {
      const u32 row = place.output_row(p, h);
      if (FINISH == ACTIVATE_OR_SCALE && block == 0) scale[h] = p.scale ? p.scale[row / p.image_rows] : 1;
      if (ADDEND) rows[h][block] = load_vector(p.addend + u64(row / p.rows_per_addend % p.addend_rows) * p.addend_stride + output);
    }
  }

  __device__ void load(const Arguments& p, const Place& place) {
    UNROLL for (int block = 0; block < WIDTH / 32; ++block) load(p, place, block);
  }
};

// One warp's accumulators for 16 rows.
template <int WIDTH>
struct Strip {
  static constexpr int BLOCKS = WIDTH / 32, QUADS = WIDTH / 8;
  float sums[WIDTH / 2];

  // Value i of the 8 that a thread holds in a block of columns.
  __device__ float& at(int block, int h, int i) { return sums[16 * block + 4 * (i / 2) + 2 * h + i % 2]; }

  // Partial sums travel between blocks four at a time.
  __device__ float4 quad(int i) const { return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}; }

  __device__ void add_quad(int i, float4 v) {
    sums[4 * i] += v.x, sums[4 * i + 1] += v.y, sums[4 * i + 2] += v.z, sums[4 * i + 3] += v.w;
  }

  // In order: divide by the spread or multiply by the unit, add the bias, SiLU, scale, add the addend, ReLU or GEGLU,
  // round, store. Addends that are not LOADED yet are loaded so many blocks AHEAD.
  template <bool LOADED, int AHEAD = 1>
  __device__ void finish(const Arguments& p, const Place& place, Addends<WIDTH>& addends, const RowSpreads& spreads) {
    UNROLL for (int block = 0; !LOADED && block < AHEAD; ++block) addends.load(p, place, block);
    Output* outputs[2];
    float2 row_sums[2] = {};
    UNROLL for (int h = 0; h < 2; ++h) outputs[h] = p.output + u64(place.output_row(p, h)) * p.outputs + place.own_output(0);
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      if (!LOADED && block + AHEAD < BLOCKS) addends.load(p, place, block + AHEAD);
      const Floats bias(addends.bias[block]);
      UNROLL for (int h = 0; h < 2; ++h) {
        Floats y;
        UNROLL for (int i = 0; i < 8; ++i)
          y.at[i] = at(block, h, i) * (NORMALISE ? spreads.inverse[h] : FP8 ? p.unit : 1) + bias.at[FINISH == GEGLU ? i / 2 + i % 2 * 4 : i];
        if (FINISH == ACTIVATE_OR_SCALE) {
          if (p.silu) {
            UNROLL for (float& value : y.at) value = silu(value);
          }
          UNROLL for (float& value : y.at) value *= addends.scale[h];
        }
        if (ADDEND) {
          const Floats addend(addends.rows[h][block]);
          UNROLL for (int i = 0; i < 8; ++i) y.at[i] += addend.at[i];
        }
        if (FINISH == ACTIVATE_OR_SCALE) {
          UNROLL for (float& value : y.at) value = p.relu ? relu(value) : value;
        }
        const bool inside = place.own_row(h) < p.rows && place.own_output(block) < p.outputs;
        if constexpr (FINISH == GEGLU) {
          const auto gated = [&](int i) { return y.at[2 * i] * gelu(y.at[2 * i + 1]); };
          store_if(inside, outputs[h] + 16 * block, float4{gated(0), gated(1), gated(2), gated(3)});
        } else {
          store_if(inside, reinterpret_cast<half*>(outputs[h]) + 32 * block, y.packed());
          UNROLL for (int i = 0; GROUP_STATISTICS && i < 8; ++i) at(block, h, i) = y.at[i];  // for measure
        }
        if (ROW_STATISTICS) {
          float2 more = row_sums[h];
          UNROLL for (float value : y.at) more.x += value, more.y += value * value;
          row_sums[h] = inside ? more : row_sums[h];
        }
      }
    }
    UNROLL for (int h = 0; ROW_STATISTICS && h < 2; ++h) {
      const float2 total = {sum_over_lanes<4>(row_sums[h].x), sum_over_lanes<4>(row_sums[h].y)};
      if (threadIdx.x % 4 == 0 && place.own_row(h) < p.rows)
        reinterpret_cast<float2*>(p.row_statistics)[u32(place.column) / WIDTH * p.rows + place.own_row(h)] = total;
    }
  }

  // After finish: for each pair of columns, the sum and the sum of squares over the 16 rows, in the pair's place.
  __device__ void measure(float* statistics) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      float v[8];
      UNROLL for (int i = 0; i < 8; i += 2) {
        const float a = at(block, 0, i), b = at(block, 0, i + 1), c = at(block, 1, i), d = at(block, 1, i + 1);
        v[i] = (a + b) + (c + d), v[i + 1] = a * a + b * b + c * c + d * d;
      }
      // Each exchange halves the values that a lane is responsible for.
      UNROLL for (int count = 4; count; count /= 2) {
        const bool upper = lane & 4 * count;
        UNROLL for (int i = 0; i < count; ++i)
          v[i] = (upper ? v[i + count] : v[i]) + __shfl_xor_sync(ALL_LANES, upper ? v[i] : v[i + count], 4 * count);
      }
      statistics[32 * block + 8 * (lane % 4) + lane / 4] = v[0];
    }
  }
};

// 128 threads add up the statistics of four strips, which start at `row`, and store them.
__device__ inline void store_group_statistics(const Arguments& p, const Tile& tile, int row, const float (*strips)[TILE_N]) {
  float* statistics = p.group_statistics + u64(row / 64 * p.phases + tile.phase) * p.outputs + tile.column;
  UNROLL for (int first = 0; first < TILE_N; first += 128) {
    const int n = first + threadIdx.x % 128;
    if (n < TILE_N && tile.column + n < p.outputs && row < p.rows)
      statistics[n] = (strips[0][n] + strips[1][n]) + (strips[2][n] + strips[3][n]);
  }
}
