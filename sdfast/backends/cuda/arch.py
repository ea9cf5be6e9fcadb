"""What a card can do. Plans are functions of this record and of shapes alone."""

from dataclasses import dataclass
from typing import Any, Self

RESERVED_BYTES = 1 << 10  # of shared memory, that each block costs beyond what it asks for, after Turing
RTX_SHARED_BYTES, RTX_THREADS = 100 << 10, 1536  # of a multiprocessor, from the RTX 30 to the RTX 50 series
TURING_SHARED_BYTES, TURING_THREADS = 64 << 10, 1024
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
    turing: bool = False  # no cp.async, and smaller tensor-core instructions
    geforce: bool = False  # its tensor cores take fp16 with sums in float32 at half of their rate

    @classmethod
    def of(cls, properties: Any, backend: str = "cuda") -> Self:
        """From PyTorch's properties. A card that may not use all that it has stands in for an RTX card."""
        target, multiprocessors = f"sm_{properties.major}{properties.minor}", properties.multi_processor_count
        limits = properties.shared_memory_per_multiprocessor, properties.max_threads_per_multi_processor
        flops, geforce = _DATA_CENTRE_FLOPS.get(target, _GEFORCE_FLOPS), "GeForce" in properties.name
        if properties.major == 7 or backend == "cuda-sm75":
            limits = TURING_SHARED_BYTES, TURING_THREADS
            return cls(target, multiprocessors, *limits, flops, turing=True, geforce=geforce)
        if properties.major != 9:
            return cls(target, multiprocessors, *limits, flops, geforce=geforce)
        if backend == "cuda-sm80":
            return cls(target, multiprocessors, mma_flops=flops)
        return cls(
            "sm_90a", multiprocessors, *limits, flops, wgmma=True, clusters=True, dependent_launch=True
        )

    @property
    def int8_speedup(self) -> int:
        return 4 if self.geforce else 2

    @property
    def backend(self) -> str:
        return "cuda" if self.wgmma else "cuda-sm75" if self.turing else "cuda-sm80"

    @property
    def path(self) -> str:
        """The name of its set of kernels."""
        return "wgmma" if self.wgmma else "turing" if self.turing else "mma.sync"

    @property
    def macros(self) -> dict[str, int]:
        """What the kernels may ask about the card."""
        features = {"WGMMA": self.wgmma, "CLUSTERS": self.clusters, "DEPENDENT_LAUNCH": self.dependent_launch}
        return {f"HAS_{name}": int(present) for name, present in features.items()} | {
            "TURING": int(self.turing)
        }

    @property
    def reserved_bytes(self) -> int:
        return 0 if self.turing else RESERVED_BYTES

    def room(self, blocks: int) -> int:
        """The shared memory for each of so many blocks on one multiprocessor."""
        return self.shared_bytes // blocks - self.reserved_bytes

    def resident(self, shared_bytes: int, threads: int, registers: int) -> int:
        """How many such blocks a multiprocessor holds at once. `registers` are those of a thread."""
        by_memory = self.shared_bytes // (shared_bytes + self.reserved_bytes)
        return min(by_memory, self.threads // threads, REGISTERS // (threads * registers))
