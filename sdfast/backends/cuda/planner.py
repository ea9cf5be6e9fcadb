"""Chooses, for each shape, a plan for our kernel or else the vendor's. It measures and compiles nothing."""

from collections.abc import Collection, Mapping

from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import Call, Plan
from sdfast.backends.cuda.sources import Kernel
from sdfast.backends.cuda.tables import Timing

SHORTEST_PASS = 2.0  # microseconds: no norm's kernel takes less


def candidates(call: Call, arch: Arch, kernels: Collection[Kernel]) -> list[Plan]:
    """The call's plans that the standard `kernels` serve, so that no size has to compile, the best first.

    A layer that no standard kernel serves, as in a model of another width, may use any.
    """
    plans = call.plans(arch)
    return [plan for plan in plans if call.launch(arch, plan).kernel in kernels] or plans


class Planner:
    def __init__(
        self, arch: Arch, kernels: Collection[Kernel], table: Mapping[str, Timing], force: bool
    ) -> None:
        """With `force`, our kernels serve even the shapes on which the table has the vendor's faster."""
        self.arch, self.kernels, self._table, self.force = arch, kernels, table, force
        self._choices: dict[str, tuple[Plan | None, str]] = {}
        self.routes: dict[str, str] = {}

    def plan(self, call: Call) -> Plan | None:
        """None for the vendor."""
        plan, self.routes[call.key] = self._choice(call)
        return plan

    def takes(self, call: Call) -> bool:
        """Whether our kernel would serve a call that can also be made in parts. Asking leaves no route."""
        return self._choice(call)[0] is not None

    def _choice(self, call: Call) -> tuple[Plan | None, str]:
        key = call.key
        if key not in self._choices:
            self._choices[key] = self._choose(call)
        return self._choices[key]

    def _choose(self, call: Call) -> tuple[Plan | None, str]:
        plans, timing = call.plans(self.arch), self._table.get(call.key)
        if not plans:
            return None, "vendor (not covered)"
        if timing is None or tuple(timing.plan) not in plans:
            plan = next(
                (each for each in plans if call.launch(self.arch, each).kernel in self.kernels), plans[0]
            )
        elif self.force or timing.ours <= timing.vendor + SHORTEST_PASS * call.spares_a_pass:
            plan = plans[plans.index(tuple(timing.plan))]
        else:
            return None, "vendor (faster)"
        return plan, call.launch(self.arch, plan).kernel.name
