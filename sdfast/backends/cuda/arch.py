"""What a card can do. Plans are functions of this record and of shapes alone."""

from dataclasses import dataclass
from typing import Any, Self

RESERVED_BYTES = 1 << 10  # of shared memory, that each block costs beyond what it asks for
RTX_SHARED_BYTES, RTX_THREADS = 100 << 10, 1536  # of a multiprocessor, from the RTX 30 to the RTX 50 series
REGISTERS = 1 << 16  # of a multiprocessor

_GEFORCE_FLOPS = 512
_DATA_CENTRE_FLOPS = {"sm_80": 2048, "sm_90": 2560, "sm_100": 2048}


@dataclass(frozen=True)
class Arch:
    target: str  # to compile for, such as sm_86
    multiprocessors: int
    shared_bytes: int = RTX_SHARED_BYTES  # of a multiprocessor
    threads: int = RTX_THREADS  # that a multiprocessor holds
    mma_flops: int = _GEFORCE_FLOPS  # of a multiprocessor in a cycle, by mma.sync with sums in float32
    wgmma: bool = False  # and the tensor memory accelerator, which feeds it
    clusters: bool = False
    dependent_launch: bool = False
    fp8: bool = False
    half_sums: bool = False  # whether its products are faster with sums in fp16

    @classmethod
    def of(cls, properties: Any, wgmma: bool = True) -> Self:
        """From PyTorch's properties. A card that may not use its wgmma stands in for an RTX card."""
        target, multiprocessors = f"sm_{properties.major}{properties.minor}", properties.multi_processor_count
        limits = properties.shared_memory_per_multiprocessor, properties.max_threads_per_multi_processor
        flops = _DATA_CENTRE_FLOPS.get(target, _GEFORCE_FLOPS)
        if properties.major != 9:
            fp8, half_sums = (properties.major, properties.minor) >= (8, 9), "GeForce" in properties.name
            return cls(target, multiprocessors, *limits, flops, fp8=fp8, half_sums=half_sums)
        if not wgmma:
            return cls(target, multiprocessors, mma_flops=flops, fp8=True, half_sums=True)
        features = {"wgmma": True, "clusters": True, "dependent_launch": True, "fp8": True}
        return cls("sm_90a", multiprocessors, *limits, flops, **features)

    @property
    def path(self) -> str:
        """The instruction that its products run on, which names its set of kernels."""
        return "wgmma" if self.wgmma else "mma.sync"

    @property
    def macros(self) -> dict[str, int]:
        """What the kernels may ask about the card."""
        features = {"WGMMA": self.wgmma, "CLUSTERS": self.clusters, "DEPENDENT_LAUNCH": self.dependent_launch}
        return {f"HAS_{name}": int(present) for name, present in features.items()}

    def room(self, blocks: int) -> int:
        """The shared memory for each of so many blocks on one multiprocessor."""
        return self.shared_bytes // blocks - RESERVED_BYTES

    def resident(self, shared_bytes: int, threads: int, registers: int) -> int:
        """How many such blocks a multiprocessor holds at once. `registers` are those of a thread."""
        by_memory = self.shared_bytes // (shared_bytes + RESERVED_BYTES)
        return min(by_memory, self.threads // threads, REGISTERS // (threads * registers))
