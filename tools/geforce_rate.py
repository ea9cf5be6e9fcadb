"""`python -m tools.geforce_rate COMMAND ...` runs sdfast on Hopper, with mma.sync held to a GeForce's rates.

A GeForce's multiprocessor multiplies fp16 with float32 sums five times slower than Hopper's does by mma.sync,
and INT8 two and a half times slower. So each instruction is followed by others that add zeros. Memory and all
else stay Hopper's: this ranks techniques, and does not predict a real card's time. Use `--backend cuda-sm80`.
"""

import dataclasses
from typing import Any

from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.sources import Kernel

_LAST_OF_THE_PRIMITIVES = '"r"(b[0]), "r"(b[1]));\n}\n#endif\n'
_SLOWER = """
__device__ inline u32 opaque_zero() { return gridDim.x >> 31; }
template <typename Sum>
__device__ inline void slow_half_mma(Sum* sums, const u32* a, u32 b) {
  half_mma(sums, a, b);
  UNROLL for (int i = 0; i < (Sum(0.5) ? 4 : 2); ++i) half_mma(sums, a, opaque_zero());
}
template <typename Sum>
__device__ inline void slow_mma(Sum* sums, const u32* a, const u32* b) {
  const u32 zeros[2] = {opaque_zero(), opaque_zero()};
  mma(sums, a, b);
  UNROLL for (int i = 0; i < (Sum(0.5) ? 4 : 1); ++i) mma(sums, a, zeros);
  if (!Sum(0.5)) half_mma(sums, a, zeros[0]);
}
#define mma slow_mma
#define half_mma slow_half_mma
"""


def hold_to_geforce_rates() -> None:
    source, of = Kernel.source, Arch.of

    def slower(*arguments: Any) -> str:
        before, marker, after = source(*arguments).partition(_LAST_OF_THE_PRIMITIVES)
        assert marker, "primitives.cuh has changed"
        return before + marker + _SLOWER + after

    def geforce(*arguments: Any) -> Arch:
        return dataclasses.replace(of(*arguments), mma_flops=512, geforce=True)

    Kernel.source, Arch.of = slower, geforce  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    from sdfast.cli.main import main

    hold_to_geforce_rates()
    main()
