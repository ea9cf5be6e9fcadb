// PTX that every card from sm_75 up has. The compiler's prelude defines, as 0 or 1, BFLOAT16 and what the card has:
// HAS_WGMMA, HAS_CLUSTERS and HAS_DEPENDENT_LAUNCH. TURING has no cp.async, and smaller tensor-core instructions.
// No CUDA header is included: NVRTC alone compiles these files, and quickly.

using half = unsigned short;  // the bits of an fp16 or a bf16
using u32 = unsigned int;
using u64 = unsigned long long;

#if BFLOAT16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)

constexpr u32 ALL_LANES = 0xffffffff;
constexpr u32 ONES = BFLOAT16 ? 0x3f803f80 : 0x3c003c00;  // a pair of halves

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Divides with one multiplication. A true division would cost a kernel's first load a hundred cycles.
struct Divisor {
  u32 value, multiplier, shift;
};

__device__ inline u32 operator/(u32 n, const Divisor& d) { return u64(n) * d.multiplier >> d.shift; }
__device__ inline u32 operator%(u32 n, const Divisor& d) { return n - n / d * d.value; }

// Conversions. Memory moves in vectors of 8 halves; arithmetic is in float.

__device__ inline float to_float(half bits) {
  if (BFLOAT16) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline float2 unpack(u32 pair) {
  if (BFLOAT16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

__device__ inline u32 pack(float low, float high) {
  u32 pair;
#if TURING
  asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %2; cvt.rn.f16.f32 high, %1; mov.b32 %0, {low, high}; }"
      : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

// Adding this to a float of less than 2^22 leaves the nearest integer in its low bits, faster than a conversion does.
constexpr float ROUNDER = 0x1.8p23f;

// Four values times `gain`, which must bring them within 127, as signed bytes.
__device__ inline u32 pack_int8(const float* values, float gain) {
  const auto rounded = [&](int i) { return __float_as_uint(fmaf(values[i], gain, ROUNDER)); };
  return __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40), __byte_perm(rounded(2), rounded(3), 0x40), 0x5410);
}

struct Floats {
  float at[8];

  Floats() = default;
  __device__ explicit Floats(uint4 vector) {
    const u32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 values = unpack(pairs[i]);
      at[2 * i] = values.x, at[2 * i + 1] = values.y;
    }
  }
  __device__ uint4 packed() const { return {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])}; }
  __device__ void store(half* target) const { *reinterpret_cast<uint4*>(target) = packed(); }
};

__device__ inline uint4 load_vector(const half* source) { return *reinterpret_cast<const uint4*>(source); }

// For GEGLU: four values, and their gates.
__device__ inline uint4 load_gated(const half* source, int outputs) {
  const uint2 own = *reinterpret_cast<const uint2*>(source), gates = *reinterpret_cast<const uint2*>(source + outputs);
  return {own.x, own.y, gates.x, gates.y};
}

// Predicated, because a branch would keep the compiler from interleaving the work for neighbouring stores.
__device__ inline void store_if(bool wanted, half* target, uint4 v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               ::"r"(int(wanted)), "l"(target), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

__device__ inline void store_if(bool wanted, half* target, float4 v) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }"
               ::"r"(int(wanted)), "l"(target), "r"(pack(v.x, v.y)), "r"(pack(v.z, v.w)));
}

// Arithmetic

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float silu(float x) { return x * reciprocal(1 + fast_exp2(-1.44269504f * x)); }

// Of `count` values, from their sum and their sum of squares.
__device__ inline float inverse_spread(float count, float sum, float squares, float eps) {
  return count * rsqrtf(fmaxf(fmaf(count, squares, -sum * sum), 0) + count * count * eps);
}

// Unlike fmaxf it keeps a NaN, so that an overflow shows.
__device__ inline float relu(float x) {
#if TURING
  return x < 0 ? 0 : x;
#else
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
#endif
}

// The erf form, to within 2e-6. The normal distribution's tail is 2 to the power of a fitted polynomial.
__device__ inline float gelu(float x) {
  const float t = fminf(fabsf(x), 6);
  constexpr float coefficients[] = {-4.27853396e-4f, 6.84254708e-3f, -5.14250374e-2f, -0.460193483f, -1.15081284f, -1.00001619f};
  float exponent = coefficients[0];
  UNROLL for (int i = 1; i < 6; ++i) exponent = exponent * t + coefficients[i];
  return relu(x) - t * fast_exp2(exponent);
}

// On pairs in fp16, whatever the model's type.
__device__ inline u32 add_pairs(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline u32 subtract_pairs(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline u32 fma_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Positive halves are ordered as their bits are, and Hopper compares three pairs of integers in one instruction.
__device__ inline u32 max_of_positive_pairs(u32 a, u32 b) {
#if HAS_WGMMA
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  asm("max." HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
  return a;
}

template <int COUNT>
__device__ inline float sum_over_lanes(float x) {
  UNROLL for (int distance = COUNT / 2; distance; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
  return x;
}

template <int COUNT>
__device__ inline float max_over_lanes(float x) {
  UNROLL for (int distance = COUNT / 2; distance; distance /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

// Programmatic dependent launch. A kernel starts while its predecessor is finishing, so until wait_for_predecessor
// returns it writes nothing, and reads only packed weights: the host waited for whatever wrote those.

__device__ inline void wait_for_predecessor() {
#if HAS_DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void start_successor() {
#if HAS_DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// True for the last of `count` blocks, which then sees what the others wrote before. The counter is zero again.
__device__ inline bool count_arrival(int* counter, u32 count) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
  return before == count - 1;
}

// Shared memory

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Barriers for some of a block's warps, which either wait there or only pass. Number 0 is that of __syncthreads.
__device__ inline void pass(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }
__device__ inline void meet(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

#if TURING
// Copies go through registers: a Copy is on its way from start until land.
struct Copy {
  uint4 vector;
  u32 target;
  bool wanted;

  __device__ void start(bool wanted, u32 target, const void* source, bool valid) {
    this->wanted = wanted, this->target = target, vector = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w) : "l"(source), "r"(int(wanted && valid)) : "memory");
  }
  __device__ void land() const {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared.v4.b32 [%1], {%2, %3, %4, %5}; }"
                 ::"r"(int(wanted)), "r"(target), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w) : "memory");
  }
};

__device__ inline void commit_copies() {}
__device__ inline void wait_for_all_copies() {}

template <int PENDING>
__device__ inline void wait_for_copies() {}
#else
// Copies 16 bytes, or writes zeros without reading.
__device__ inline void copy_async(u32 target, const half* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid ? 16 : 0) : "memory");
}

// The same, if it is wanted. It brings the whole line into L2, for the step that will want the rest.
struct Copy {
  __device__ void start(bool wanted, u32 target, const void* source, bool valid) {
    asm volatile("{ .reg .pred p, zero; setp.ne.b32 p, %2, 0; setp.eq.b32 zero, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zero; }"
                 ::"r"(target), "l"(source), "r"(int(wanted)), "r"(int(valid)) : "memory");
  }
  __device__ void land() const {}  // it does so by itself
};

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
__device__ inline void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <int PENDING>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

template <int COUNT>
__device__ inline void land(const Copy (&copies)[COUNT]) {
  UNROLL for (const Copy& copy : copies) copy.land();
}

// Tensor cores. In a 16-row accumulator, element 4 * j + 2 * h + e of a thread is at row lane / 4 + 8 * h and
// column 8 * j + 2 * (lane % 4) + e. Hopper's wgmma keeps this layout, so both paths share their epilogues.

__device__ inline void load_matrices(u32 (&fragments)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row_address) : "memory");
}

__device__ inline void load_matrices_transposed(u32 (&fragments)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
               : "r"(row_address) : "memory");
}

__device__ inline void load_matrices(u32 (&fragments)[2], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(fragments[0]), "=r"(fragments[1]) : "r"(row_address) : "memory");
}

__device__ inline void load_matrices_transposed(u32 (&fragments)[2], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(fragments[0]), "=r"(fragments[1]) : "r"(row_address) : "memory");
}

// sums[16 x 8] += a[16 x 8] * b[8 x 8]
__device__ inline void half_mma(float* sums, const u32* a, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." HALF "." HALF ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
}

// The same in INT8, with two values where that has each half.
__device__ inline void half_mma(int* sums, const u32* a, u32 b) {
#if TURING
  UNROLL for (int h = 0; h < 2; ++h)
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[2 * h]), "+r"(sums[2 * h + 1]) : "r"(a[h]), "r"(b));
#else
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
#endif
}

// sums[16 x 8] += a[16 x 16] * b[16 x 8], or 32 deep in INT8
#if TURING
template <typename Sum>
__device__ inline void mma(Sum* sums, const u32* a, const u32* b) {
  half_mma(sums, a, b[0]), half_mma(sums, a + 2, b[1]);
}
#else
__device__ inline void mma(float* sums, const u32* a, const u32* b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

__device__ inline void mma(int* sums, const u32* a, const u32* b) {
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif
