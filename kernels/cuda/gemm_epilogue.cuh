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

// In INT8 the sums' registers hold integers. They stay so until the epilogue, unless a bypass has to add floats.
constexpr bool INTEGER_SUMS = INT8 && !BYPASS_APART;

// The weight row behind column n of the accumulators. With TMA a tensor map's strides do the same.
__device__ inline int weight_row(const Arguments& p, u32 n) {
  const int block = n / 32, j = n / 8 % 4, quarter = n / 2 % 4, e = n % 2;
  return FINISH == GEGLU ? e * p.outputs + 16 * block + 4 * quarter + j : 32 * block + 8 * quarter + 2 * j + e;
}

// Where a warp's 16 rows lie. A thread holds two of them, h = 0 and 1.
struct Place {
  int row, column, phase;
  int gap = 8;  // between those two

  __device__ int own_row(int h) const { return row + threadIdx.x % 32 / 4 + gap * h; }

  __device__ int own_output(int block) const {
    const int first = column + 32 * block + 8 * (threadIdx.x % 4);
    return FINISH == GEGLU ? first / 2 : first;
  }

  // Rows and columns past the edge are clamped, not branched around, so that all loads are in flight at once.
  __device__ u32 output_row(const Arguments& p, int h) const {
    const u32 pixel = Pixel(p, own_row(h)).index;
    return p.phases == 4 ? 2 * pixel + 2 * p.width * (pixel / p.windows_x + phase / 2) + phase % 2 : pixel;
  }

  // A thread's 8 of the values that go with each column, such as the bias.
  __device__ uint4 load_columns(const Arguments& p, const half* values, int block) const {
    if (FINISH != GEGLU) return load_vector(values + min(own_output(block), p.outputs - 8));
    return load_gated(values + min(own_output(block), p.outputs - 4), p.outputs);
  }

  // Which of those belongs to a thread's accumulator i.
  __device__ static constexpr int column_of(int i) { return FINISH == GEGLU ? i / 2 + i % 2 * 4 : i; }
};

__device__ inline float inverse_spread(const Arguments& p, float sum, float squares) {
  return inverse_spread(p.channels[0], sum, squares, p.eps);
}

// A factor for each of a thread's two rows.
struct RowScales {
  float at[2];

  // For INT8: what a 1 in the sums stands for, before each column's weight peak.
  __device__ void load_input_scales(const Arguments& p, const Place& place) {
    UNROLL for (int h = 0; h < 2; ++h) at[h] = p.input_scales[min(place.own_row(HALOS ? 0 : h), p.rows - 1) / (HALOS ? 64 : 1)] * (1.f / 127);
  }

  // For NORMALISE: the inverse of the input's spread, from the sums that the kernel which wrote it left.
  __device__ void load_spreads(const Arguments& p, const Place& place) {
    float2 sums[2] = {};
    _Pragma("unroll 1") for (int first = threadIdx.x % 4; first < p.input_strips; first += 16) {
      float2 parts[8];
      UNROLL for (int i = 0; i < 8; ++i) {
        const int strip = first + i / 2 * 4, row = min(place.own_row(i % 2), p.rows - 1);
        parts[i] = strip < p.input_strips ? reinterpret_cast<const float2*>(p.input_statistics)[strip * p.rows + row] : float2{};
      }
      UNROLL for (int i = 0; i < 8; ++i) sums[i % 2].x += parts[i].x, sums[i % 2].y += parts[i].y;
    }
    UNROLL for (int h = 0; h < 2; ++h) at[h] = inverse_spread(p, sum_over_lanes<4>(sums[h].x), sum_over_lanes<4>(sums[h].y));
  }
};

// What the epilogue reads from memory. Where registers allow, it is loaded while the products run.
template <int WIDTH>
struct Addends {
  uint4 bias[WIDTH / 32], rows[2][WIDTH / 32];
  float scale[2];

  __device__ void load(const Arguments& p, const Place& place, int block) {
    const int output = min(place.own_output(block), p.outputs - 8);
    bias[block] = place.load_columns(p, p.bias, block);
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

// Few tiles leave registers to hold these while the products run, so they wait in the L1 cache.
__device__ inline void prefetch_weight_peaks(const Arguments& p, const Tile& tile) {
  const int lane = threadIdx.x % 32, column = tile.column + 16 * (lane / 2 * 2 + (FINISH != GEGLU) * (lane % 2));
  const int output = FINISH == GEGLU ? min(column / 2, p.outputs - 1) + lane % 2 * p.outputs : min(column, p.outputs - 1);
  if (16 * lane < TILE_N) asm volatile("prefetch.global.L1 [%0];" ::"l"(p.weight_peaks + output));
}

// One warp's accumulators for 16 rows.
template <int WIDTH>
struct Strip {
  static constexpr int BLOCKS = WIDTH / 32, QUADS = WIDTH / 8;
  float sums[WIDTH / 2];

  // Value i of the 8 that a thread holds in a block of columns.
  __device__ float& at(int block, int h, int i) { return sums[16 * block + 4 * (i / 2) + 2 * h + i % 2]; }

  __device__ auto& integers() { return reinterpret_cast<int(&)[WIDTH / 2]>(sums); }

  __device__ void dequantise(int block, const Floats& peaks, const RowScales& scales) {
    UNROLL for (int i = 0; i < 16; ++i) {
      float& sum = at(block, i / 8, i % 8);
      sum = __float_as_int(sum) * peaks.at[Place::column_of(i % 8)] * scales.at[i / 8];
    }
  }

  // Partial sums travel between blocks four at a time.
  __device__ float4 quad(int i) const { return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}; }

  __device__ void add_quad(int i, float4 v) {
    const auto add = [](float& sum, float x) { sum = INTEGER_SUMS ? __int_as_float(__float_as_int(sum) + __float_as_int(x)) : sum + x; };
    add(sums[4 * i], v.x), add(sums[4 * i + 1], v.y), add(sums[4 * i + 2], v.z), add(sums[4 * i + 3], v.w);
  }

  // In order: dequantise or divide by the spread, add the bias, SiLU, scale, add the addend, ReLU or GEGLU,
  // round, store. Addends that are not LOADED yet are loaded so many blocks AHEAD.
  template <bool LOADED, int AHEAD = 1>
  __device__ void finish(const Arguments& p, const Place& place, Addends<WIDTH>& addends, const RowScales& scales) {
    UNROLL for (int block = 0; !LOADED && block < AHEAD; ++block) addends.load(p, place, block);
    half* outputs[2];
    const bool exists[2] = {Pixel(p, place.own_row(0)).exists, Pixel(p, place.own_row(1)).exists};
    float2 row_sums[2] = {};
    UNROLL for (int h = 0; h < 2; ++h) outputs[h] = p.output + u64(place.output_row(p, h)) * p.outputs + place.own_output(0);
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      if (!LOADED && block + AHEAD < BLOCKS) addends.load(p, place, block + AHEAD);
      if (INTEGER_SUMS) dequantise(block, Floats(place.load_columns(p, p.weight_peaks, block)), scales);
      const Floats bias(addends.bias[block]);
      UNROLL for (int h = 0; h < 2; ++h) {
        Floats y;
        UNROLL for (int i = 0; i < 8; ++i)
          y.at[i] = at(block, h, i) * (NORMALISE ? scales.at[h] : 1) + bias.at[Place::column_of(i)];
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
        const bool inside = exists[h] && place.own_output(block) < p.outputs;
        if constexpr (FINISH == GEGLU) {
          const auto gated = [&](int i) { return y.at[2 * i] * gelu(y.at[2 * i + 1]); };
          store_if(inside, outputs[h] + 16 * block, float4{gated(0), gated(1), gated(2), gated(3)});
        } else {
          store_if(inside, outputs[h] + 32 * block, y.packed());
          UNROLL for (int i = 0; GROUP_STATISTICS && i < 8; ++i) at(block, h, i) = !HALOS || exists[h] ? y.at[i] : 0;  // for measure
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

// Before a bypass. The strips have the same columns.
template <int WIDTH, int COUNT>
__device__ inline void dequantise(const Arguments& p, const Place& place, Strip<WIDTH> (&strips)[COUNT], const RowScales (&scales)[COUNT]) {
  UNROLL for (int block = 0; block < WIDTH / 32; ++block) {
    const Floats peaks(place.load_columns(p, p.weight_peaks, block));
    UNROLL for (int s = 0; s < COUNT; ++s) strips[s].dequantise(block, peaks, scales[s]);
  }
}

// 128 threads add up the statistics of four strips, which start at `row`, and store them.
__device__ inline void store_group_statistics(const Arguments& p, const Tile& tile, int row, const float (*strips)[TILE_N]) {
  float* statistics = p.group_statistics + u64(row / 64 * p.phases + tile.phase) * p.outputs + tile.column;
  UNROLL for (int first = 0; first < TILE_N; first += 128) {
    const int n = first + threadIdx.x % 128;
    if (n < TILE_N && tile.column + n < p.outputs && row < p.rows)
      statistics[n] = (strips[0][n] + strips[1][n]) + (strips[2][n] + strips[3][n]);
  }
}
