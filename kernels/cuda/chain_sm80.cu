// A transformer's row-local layers in one kernel, on mma.sync: the same two chains as chain_sm90.cu has.
//
// A block takes 64 rows, which stay in shared memory from one layer to the next. Each warp takes its own columns of a
// layer for all those rows: one head's, or in the last layer several tiles in turn. No two warps share a weight, so
// weights go from global memory straight to registers, a few steps ahead, and a layer's steps need no barrier.
//
// The host defines only chain.cuh's constants.

#include "chain.cuh"
#include "prompt_softmax.cuh"

constexpr int WARPS = 8, STRIPS = 4, STEPS = CHANNELS / 32, OCTETS = CHANNELS / WARPS / 8, KEYS = 80;

// A step is 32 channels, of which a lane takes 8 neighbours, since any order will do that both operands share. The rows
// lie as the left operands of a step's two products.
__shared__ uint4 rows[STEPS][STRIPS][2][32];
__shared__ float2 row_sums[WARPS][16 * STRIPS];

__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int row_of(int strip, int h) { return 16 * strip + 8 * h + lane() / 4; }
__device__ inline int token_of(int strip, int h) { return 16 * STRIPS * blockIdx.x + row_of(strip, h); }
__device__ inline int column_of(int octet) { return 8 * (threadIdx.x / 32 * OCTETS + octet) + 2 * (lane() % 4); }

// Rows past the end repeat the last one, and write what it does.
__device__ inline u64 row_in(const Arguments& p, int image, int strip, int h) { return image * p.tokens + min(token_of(strip, h), p.tokens - 1); }

// A pair of channels in a strip's upper and lower row.
__device__ inline uint2& pairs_at(int strip, int column) {
  return reinterpret_cast<uint2*>(&rows[column / 32][strip][column / 4 % 2][lane() / 4 * 4 + column / 8 % 4])[column / 2 % 2];
}

// Of an 8x8 matrix that a warp holds.
__device__ inline u32 transpose(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The weights of COUNT octets of columns. GAP leads from one octet's row to the next's, and BLOCK from the fourth on.
template <int COUNT, int AHEAD, int GAP, int BLOCK>
struct Weights {
  static_assert(STEPS % AHEAD == 0);
  uint4 held[AHEAD][COUNT];

  __device__ void load(const half* first, int step, int octet) {
    held[step % AHEAD][octet] = __ldg(reinterpret_cast<const uint4*>(first + (octet / 4 * BLOCK + octet % 4 * GAP) * CHANNELS + 32 * step));
  }

  __device__ void start(const half* first) {
    UNROLL for (int i = 0; i < AHEAD * COUNT; ++i) load(first, i / COUNT, i % COUNT);
  }

  // Starts on the `next` weights as these run out.
  __device__ void multiply(float (&sums)[STRIPS][4 * COUNT], const half* first, const half* next) {
    _Pragma("unroll 1") for (int base = 0; base < STEPS; base += AHEAD) {
      const half* following = base + AHEAD < STEPS ? first + 32 * (base + AHEAD) : next;
      UNROLL for (int step = 0; step < AHEAD; ++step) {
        uint4 inputs[STRIPS][2];
        UNROLL for (int i = 0; i < 2 * STRIPS; ++i) inputs[i % STRIPS][i / STRIPS] = rows[base + step][i % STRIPS][i / STRIPS][lane()];
        UNROLL for (int octet = 0; octet < COUNT; ++octet) {
          UNROLL for (int i = 0; i < 2 * STRIPS; ++i)
            mma(sums[i % STRIPS] + 4 * octet, &inputs[i % STRIPS][i / STRIPS].x, &held[step][octet].x + i / STRIPS * 2);
          load(following, step, octet);
        }
      }
    }
  }
};

struct Block {
  const Arguments& p;
  Weights<OCTETS, 2, 8, 32> square;
  float inverse_spreads[STRIPS][2];

  __device__ const half* weights_of(Layer layer) const { return p.weights[layer] + (column_of(0) / 8 * 8 + lane() / 4) * CHANNELS + 8 * (lane() % 4); }
  __device__ float2 bias_of(Layer layer, int octet) const { return unpack(*reinterpret_cast<const u32*>(p.biases[layer] + column_of(octet))); }

  __device__ void load_input() const {
    UNROLL for (int first = 0; first < STEPS * STRIPS; first += WARPS) {
      const int strip = threadIdx.x / 32 % STRIPS, step = (first + threadIdx.x / 32) / STRIPS;
      const auto load = [&](int h) { return load_vector(p.input + row_in(p, blockIdx.y % p.input_images, strip, h) * CHANNELS + 32 * step + 8 * (lane() % 4)); };
      const uint4 upper = load(0), lower = load(1);
      rows[step][strip][0][lane()] = {upper.x, lower.x, upper.y, lower.y}, rows[step][strip][1][lane()] = {upper.z, lower.z, upper.w, lower.w};
    }
    __syncthreads();
  }

  // A layer that writes the residual stream. `next` has the LayerNorm.
  __device__ void add_layer(Layer layer, Layer next, const half* residual, int image) {
    float sums[STRIPS][4 * OCTETS];
    UNROLL for (int i = 0; i < 2 * STRIPS * OCTETS; ++i) {
      const int strip = i / OCTETS / 2, h = i / OCTETS % 2, octet = i % OCTETS;
      const half* source = residual + row_in(p, image, strip, h) * CHANNELS + column_of(octet);
      const float2 bias = bias_of(layer, octet), added = ATTENDS ? unpack(*reinterpret_cast<const u32*>(source)) : float2{};
      sums[strip][4 * octet + 2 * h] = bias.x + added.x, sums[strip][4 * octet + 2 * h + 1] = bias.y + added.y;
    }
    square.multiply(sums, weights_of(layer), weights_of(next == LAST ? layer : next));
    __syncthreads();  // everyone has read the rows

    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      u32 pairs[2][OCTETS];
      UNROLL for (int h = 0; h < 2; ++h) {
        float2 total = {};
        UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
          const float x = sums[strip][4 * octet + 2 * h], y = sums[strip][4 * octet + 2 * h + 1];
          total.x += x + y, total.y += x * x + y * y, pairs[h][octet] = pack(x, y);
          *reinterpret_cast<u32*>(p.stream + row_in(p, blockIdx.y, strip, h) * CHANNELS + column_of(octet)) = pairs[h][octet];
        }
        total = {sum_over_lanes<4>(total.x), sum_over_lanes<4>(total.y)};
        if (lane() % 4 == 0) row_sums[threadIdx.x / 32][row_of(strip, h)] = total;
      }
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) pairs_at(strip, column_of(octet)) = {pairs[0][octet], pairs[1][octet]};
    }
    __syncthreads();
    UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
      const float2 low = row_sums[lane() % 4][row_of(i / 2, i % 2)], high = row_sums[4 + lane() % 4][row_of(i / 2, i % 2)];
      inverse_spreads[i / 2][i % 2] = inverse_spread(CHANNELS, sum_over_lanes<4>(low.x + high.x), sum_over_lanes<4>(low.y + high.y), p.eps[next]);
    }
  }

  // Eight keys' or values' channels of this warp's head. Keys past the end repeat the last, and get no weight.
  __device__ u32 load_prompt(int which, int keys, int octet) const {
    const int key = min(8 * keys + lane() / 4, p.keys - 1);
    return *reinterpret_cast<const u32*>(p.prompt[which] + blockIdx.y * p.batch_strides[which] + key * p.token_strides[which] + column_of(octet));
  }

  // The queries take the rows' place, and what they attend to takes theirs.
  __device__ void attend() {
    float sums[STRIPS][4 * OCTETS] = {};
    square.multiply(sums, weights_of(QUERY), weights_of(OUT));
    u32 keys[KEYS / 8][OCTETS], values[OCTETS][KEYS / 8];
    UNROLL for (int i = 0; i < KEYS / 8 * OCTETS; ++i) keys[i / OCTETS][i % OCTETS] = load_prompt(0, i / OCTETS, i % OCTETS);
    __syncthreads();  // everyone has read the rows
    UNROLL for (int i = 0; i < STRIPS * OCTETS; ++i) {
      const float *y = sums[i % STRIPS] + i / STRIPS * 4, *inverse = inverse_spreads[i % STRIPS];
      const float2 bias = bias_of(QUERY, i / STRIPS);
      const auto query = [&](int h) { return pack(y[2 * h] * inverse[h] + bias.x, y[2 * h + 1] * inverse[h] + bias.y); };
      pairs_at(i % STRIPS, column_of(i / STRIPS)) = {query(0), query(1)};
    }
    UNROLL for (int i = 0; i < KEYS / 8 * OCTETS; ++i) values[i % OCTETS][i / OCTETS] = transpose(load_prompt(1, i / OCTETS, i % OCTETS));

    _Pragma("unroll 1") for (int strip = 0; strip < STRIPS; ++strip) {
      float logits[KEYS / 2] = {};
      uint2 queries[OCTETS];
      u32 weights[KEYS / 16][4];
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        queries[octet] = pairs_at(strip, column_of(octet));
        UNROLL for (int n = 0; n < KEYS / 8; ++n) {
          if (octet % 2) mma(logits + 4 * n, &queries[octet - 1].x, keys[n] + octet - 1);
          else if (octet + 1 == OCTETS) half_mma(logits + 4 * n, &queries[octet].x, keys[n][octet]);
        }
      }
      const float2 inverse = softmax<KEYS>(p.keys, p.logit_scale, logits, weights);
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        float y[4] = {};
        UNROLL for (int k = 0; k < KEYS / 16; ++k) mma(y, weights[k], values[octet] + 2 * k);
        pairs_at(strip, column_of(octet)) = {pack(y[0] * inverse.x, y[1] * inverse.x), pack(y[2] * inverse.y, y[3] * inverse.y)};
      }
    }
    __syncthreads();
  }

  // In tiles of two blocks of 32 columns, each reordered as gemm_epilogue.cuh describes.
  __device__ void last_layer() const {
    constexpr int PARTS = 2, TILES = CHANNELS * LAST_TILES / 32 / PARTS, BLOCK = 32 / (1 + ATTENDS);  // outputs in 32 columns
    const int filter = ATTENDS ? lane() / 4 % 2 * OUTPUTS + lane() / 8 * 4 : lane() / 8 * 8 + lane() / 4 % 2;
    const auto weights_of = [&](int tile) { return p.weights[LAST] + (PARTS * BLOCK * min(tile, TILES - 1) + filter) * CHANNELS + 8 * (lane() % 4); };
    Weights<4 * PARTS, 1, 2 - ATTENDS, BLOCK> wide;
    wide.start(weights_of(threadIdx.x / 32));
    _Pragma("unroll 1") for (int tile = threadIdx.x / 32; tile < TILES; tile += WARPS) {
      const auto output_of = [&](int block) { return (PARTS * tile + block) * BLOCK + BLOCK / 4 * (lane() % 4); };
      uint4 biases[PARTS];
      UNROLL for (int block = 0; block < PARTS; ++block) biases[block] = load_last_biases(p.biases[LAST] + output_of(block));
      float sums[STRIPS][16 * PARTS] = {};
      wide.multiply(sums, weights_of(tile), weights_of(tile + WARPS));
      UNROLL for (int i = 0; i < 2 * PARTS * STRIPS; ++i) {
        const int strip = i / PARTS / 2, h = i / PARTS % 2, block = i % PARTS;
        Floats finished;
        float* y = finished.at;
        UNROLL for (int c = 0; c < 8; ++c)
          y[c] = sums[strip][16 * block + c / 2 * 4 + 2 * h + c % 2] * inverse_spreads[strip][h] + Floats(biases[block]).at[bias_index(c)];
        half* target = p.output + row_in(p, blockIdx.y, strip, h) * OUTPUTS + output_of(block);
        if (ATTENDS) store_if(true, target, gated(y));
        else finished.store(target);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) chain_sm80(const __grid_constant__ Arguments p) {
  Block block{p};
  block.square.start(block.weights_of(FIRST));
  block.load_input();
  block.add_layer(FIRST, ATTENDS ? QUERY : LAST, p.residual, blockIdx.y % p.input_images);
  if (ATTENDS) {
    block.attend();
    block.add_layer(OUT, LAST, p.stream, blockIdx.y);
  }
  block.last_layer();
}
