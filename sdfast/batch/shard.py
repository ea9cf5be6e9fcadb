"""One process's share of the work under torchrun or accelerate launch."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from sdfast.errors import SdfastError

_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    count: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> Self:
        rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        local_rank = os.environ.get("LOCAL_RANK", "0")
        if not (rank and count):
            return cls()
        if not all(map(str.isdecimal, (rank, count, local_rank))) or int(rank) >= int(count):
            given = f"RANK={rank}, WORLD_SIZE={count} and LOCAL_RANK={local_rank}"
            raise SdfastError(f"{given} should be whole numbers, with RANK below WORLD_SIZE")
        return cls(int(rank), int(count), int(local_rank))

    def owns(self, turn: int) -> bool:
        return turn % self.count == self.rank

    def claim_device(self, asked: str | None) -> str | None:
        """This process's own GPU, unless the user named a particular device."""
        import torch

        if self.count == 1 or (asked or "cuda").lower() != "cuda" or not torch.cuda.is_available():
            return asked
        index = self.local_rank % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return f"cuda:{index}"

    def wait_for_all(self) -> None:
        """The launcher kills every process as soon as one exits with a failure, so none may leave early."""
        if self.count == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
            return
        import torch

        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        keys = [f"sdfast/{attempt}/{rank}" for rank in range(self.count)]
        with suppress(torch.distributed.DistError):  # the launcher's store goes when its machine is done
            store, _, _ = next(torch.distributed.rendezvous("env://", timeout=_PATIENCE))
            store.set(keys[self.rank], "done")
            store.wait(keys)
