"""How sure a speed-up is, from rounds that two sides took in turn."""

import math
import statistics
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, computed_field


class SpeedUp(BaseModel):
    """The geometric mean of the rounds' ratios, and from two rounds on its 95% confidence interval."""

    times: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, theirs: Sequence[float], ours: Sequence[float]) -> Self:
        """A round's two times were taken together, so their ratio is free of slow changes in the load."""
        logarithms = [math.log(a / b) for a, b in zip(theirs, ours, strict=True)]
        mean, rounds = statistics.mean(logarithms), len(logarithms)
        if rounds == 1:
            return cls(times=math.exp(mean))
        margin = _students_t(rounds - 1) * statistics.stdev(logarithms) / math.sqrt(rounds)
        return cls(times=math.exp(mean), low=math.exp(mean - margin), high=math.exp(mean + margin))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def clear(self) -> bool:
        """Whether the interval lies wholly on one side of 1."""
        return self.low is not None and self.high is not None and not self.low <= 1 <= self.high

    def __str__(self) -> str:
        interval = "one round" if self.low is None else f"{self.low:.2f} to {self.high:.2f}"
        return f"{self.times:.2f} ({interval})" if self.clear else f"no clear difference ({interval})"


def _students_t(freedom: int) -> float:
    """The 97.5th percentile. From four degrees of freedom on, its series is right to 0.2%."""
    series = 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
    return {1: 12.706, 2: 4.303, 3: 3.182}.get(freedom, series)
