// PTX that only sm_90a has: clusters, transaction barriers, the tensor memory accelerator (TMA) and wgmma.

#include "primitives.cuh"

// Clusters

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
__device__ inline void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// The same place in the shared memory of another block of the cluster.
__device__ inline u32 peer_address(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

__device__ inline void store_to_peer(u32 address, float2 v) {
  asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(v.x), "f"(v.y) : "memory");
}

// The peer's barrier counts the bytes as they land.
__device__ inline void send_to_peer(u32 address, float4 v, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier) : "memory");
}

// From this block's shared memory to a peer's, likewise.
__device__ inline void copy_to_peer(u32 address, u32 source, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(address), "r"(source), "r"(bytes), "r"(barrier) : "memory");
}

__device__ inline void arrive_at_peer(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Barriers

struct Barrier {
  u32 address;

  __device__ void initialise(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  __device__ void wait(int parity) const {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(address), "r"(parity) : "memory");
  }
};

// A ring of shared-memory stages that producer threads fill and every consumer warp reads.
template <int STAGE_COUNT>
struct Pipeline {
  u32 barriers;  // 16 bytes for each stage
  int stage = 0, lap = 0;

  __device__ Barrier full() const { return {barriers + 16 * stage}; }
  __device__ Barrier empty() const { return {barriers + 16 * stage + 8}; }
  __device__ void advance() {
    if (++stage == STAGE_COUNT) stage = 0, lap ^= 1;
  }
  __device__ void skip(u32 count) { lap ^= (stage + count) / STAGE_COUNT % 2, stage = (stage + count) % STAGE_COUNT; }
  __device__ void wait_until_full() const { full().wait(lap); }
  __device__ void wait_until_empty() const { empty().wait(lap ^ 1); }  // passes at once on the first lap
  __device__ void release() const {
    if (threadIdx.x % 32 == 0) empty().arrive();
  }

  // One thread calls this, before a barrier of the block.
  __device__ void initialise(int producer_threads, int consumer_warps) const {
    UNROLL for (int i = 0; i < STAGE_COUNT; ++i) {
      Pipeline{barriers, i}.full().initialise(producer_threads);
      Pipeline{barriers, i}.empty().initialise(consumer_warps);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
};

// The loading warpgroup hands its registers to those that multiply. A scheduler has 512 for each lane.
template <int CONSUMER_GROUPS, int BLOCKS>
struct RegisterShares {
  static constexpr int EVEN = 512 / (BLOCKS * (CONSUMER_GROUPS + 1)) / 8 * 8, PRODUCER = 32;
  static constexpr int CONSUMER = (EVEN + (EVEN - PRODUCER) / CONSUMER_GROUPS) / 8 * 8;

  __device__ static void give() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER)); }
  __device__ static void take() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER)); }
};

// Through a shuffle, so that the compiler knows the value is uniform and keeps descriptors in uniform registers.
__device__ inline int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

__device__ inline bool elect_one_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// TMA. Each load writes rows of 64 halves in the 128-byte swizzle, with zeros for what is out of range.

#define TMA_LOAD(rank) "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"

struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
  __device__ void load(u32 target, Barrier done, int x, int y) const {
    asm volatile(TMA_LOAD(2) " [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(target), "l"(this), "r"(done.address), "r"(x), "r"(y) : "memory");
  }
  __device__ void load_pixels(u32 target, Barrier done, int channel, int x, int y, int image) const {
    asm volatile(TMA_LOAD(4) " [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 ::"r"(target), "l"(this), "r"(done.address), "r"(channel), "r"(x), "r"(y), "r"(image) : "memory");
  }
  // From a five-dimensional map whose middle three dimensions only reorder the rows of a block.
  __device__ void load_reordered(u32 target, Barrier done, int x, int block) const {
    asm volatile(TMA_LOAD(5) " [%0], [%1, {%3, %5, %5, %5, %4}], [%2];"
                 ::"r"(target), "l"(this), "r"(done.address), "r"(x), "r"(block), "r"(0) : "memory");
  }
  // One tap of consecutive convolution windows, the first of which has its corner at (x, y).
  __device__ void load_windows(u32 target, Barrier done, int channel, int x, int y, int image, int tap_x, int tap_y) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
                 ::"r"(target), "l"(this), "r"(done.address), "r"(channel), "r"(x), "r"(y), "r"(image),
                 "h"((unsigned short)tap_x), "h"((unsigned short)tap_y) : "memory");
  }
};

// wgmma: four warps multiply a[64 x 16] by b[16 x N], asynchronously. In INT8 the same bytes are 32 deep.

// Describes a tile as TMA wrote it. `panel_bytes` separates 64-column panels, and matters only when transposed.
// The swizzle follows the address alone, so a tile may start at any row, and its runs of 8 rows lie `pitch` rows apart.
__device__ inline u64 tile_descriptor(u32 address, u32 panel_bytes = 16, u32 pitch = 8) {
  constexpr u64 SWIZZLE_128 = 1ull << 62;
  return SWIZZLE_128 | u64(pitch * 128 >> 4) << 32 | ((panel_bytes >> 4) << 16 | (address & 0x3ffff) >> 4);
}

// The same for rows of 32 halves in the 64-byte swizzle.
__device__ inline u64 narrow_tile_descriptor(u32 address) {
  constexpr u64 SWIZZLE_64 = 2ull << 62;
  return SWIZZLE_64 | u64(8 * 64 >> 4) << 32 | (1 << 16 | (address & 0x3ffff) >> 4);
}

__device__ inline void show_writes_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across a wgmma_begin or a wgmma_wait.
template <int COUNT>
__device__ inline void pin(float (&sums)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int COUNT>
__device__ inline void pin(int (&sums)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(sums[i])::"memory");
}

// Inline PTX cannot loop over its operands, so the prelude spells them out for each width N that a kernel uses:
// SUMS is the accumulators' placeholders, P0 to P6 the ones after them, and EACH applies a constraint to them all.
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." HALF "." HALF
#define WGMMA_INT8(N) "wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8"
#define DEFINE_WGMMA(N, SUMS, P0, P1, P2, P3, P4, P5, P6, EACH)                                                 \
  __device__ inline void wgmma(float (&sums)[N / 2], u64 a, u64 b, bool accumulate = true) {                    \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " P2 ", 0; " WGMMA(N) " {" SUMS "}, " P0 ", " P1 ", p, 1, 1, 0, 0; }" \
                 : EACH("+f")  : "l"(a), "l"(b), "r"(int(accumulate)));                                         \
  }                                                                                                             \
  __device__ inline void wgmma(int (&sums)[N / 2], u64 a, u64 b, bool accumulate) {                             \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " P2 ", 0; " WGMMA_INT8(N) " {" SUMS "}, " P0 ", " P1 ", p; }"     \
                 : EACH("+r")  : "l"(a), "l"(b), "r"(int(accumulate)));                                         \
  }                                                                                                             \
  template <bool TRANSPOSED>                                                                                    \
  __device__ inline void wgmma(float (&sums)[N / 2], const u32 (&a)[4], u64 b, bool accumulate = true) {        \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " P5 ", 0; " WGMMA(N) " {" SUMS "}, "                          \
                 "{" P0 ", " P1 ", " P2 ", " P3 "}, " P4 ", p, 1, 1, " P6 "; }"                                 \
                 : EACH("+f")                                                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(int(TRANSPOSED))); \
  }
WGMMA_DEFINITIONS
