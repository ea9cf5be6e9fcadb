"""Linear layers and convolutions, which are one implicit GEMM: a call's contract and shape."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from sdfast.backends.contracts import check_product
from sdfast.backends.cuda import gemm_launch, gemm_sm80, gemm_sm90, winograd
from sdfast.backends.cuda.arch import Arch
from sdfast.backends.cuda.call import VENDOR, Call, Layout, Plan
from sdfast.backends.cuda.device import Device, Launch
from sdfast.backends.cuda.filters import with_copied_weights
from sdfast.backends.cuda.gemm_problem import BAND, Problem
from sdfast.backends.operands import PLAIN, Activation, Conv, Epilogue, Linear, Quantised

# A GroupNorm measures smaller images from registers anyway, and in larger ones would add up too many bands.
MEASURED_PIXELS = range(1024, 16384 + 1)


@dataclass(eq=False)
class Gemm(Call):
    x: Tensor | Quantised  # [batch, height, width, inputs], or for a linear layer [..., inputs]
    layer: Linear | Conv
    epilogue: Epilogue = PLAIN
    row_statistics: Tensor | None = None  # of `x`

    def __post_init__(self) -> None:
        epilogue = self.epilogue
        check_product(self.x, self.layer, epilogue, self.row_statistics)
        x = self.x if isinstance(self.x, Tensor) else self.x.values
        layout = Layout("conv2d" if isinstance(self.layer, Conv) else "linear", x)
        layout.packed(self.layer)
        layout.dense("the input", x)
        layout.dense("the row statistics", self.row_statistics)
        for part in epilogue.bypass:
            layout.dense("the bypass", part)
        layout.rows("the shift", epilogue.shift)
        layout.require(
            epilogue.scale is None or epilogue.scale.is_contiguous(), "the scale", "is not contiguous"
        )
        layout.dense("the residual", epilogue.residual)

    @cached_property
    def problem(self) -> Problem:
        layer, epilogue, x = self.layer, self.epilogue, self.x
        if isinstance(layer, Conv):
            conv, image, geglu, normalise = layer, tuple(x.shape[:3]), False, False
        else:
            conv, image = layer.as_conv(), (1, 1, x.shape[:-1].numel())
            geglu, normalise = layer.geglu, layer.norm is not None
        _, *pixels, outputs = layer.output_shape(x.shape)
        phases, columns, taps_y, taps_x, channels = layer.packed.weight.shape
        statistics = None if geglu or outputs % 8 else epilogue.statistics
        whole_bands = math.prod(pixels) % (BAND * phases) == 0
        banded = math.prod(pixels) in MEASURED_PIXELS and (whole_bands or conv.same_size_3x3)
        return Problem(
            image=image,
            windows=conv.windows(*image[1:]),
            taps=(taps_y, taps_x),
            stride=conv.stride,
            padding=conv.padding,
            same_size_3x3=conv.same_size_3x3,
            phases=phases,
            channels=(channels, *(part.shape[-1] for part in epilogue.bypass)),
            columns=columns,
            geglu=geglu,
            activated=epilogue.silu or epilogue.relu or epilogue.scale is not None,
            addend=epilogue.shift is not None or epilogue.residual is not None,
            normalise=normalise,
            row_statistics=statistics == "rows" and isinstance(layer, Linear),
            group_statistics=statistics == "groups" and banded,
            int8=layer.int8,
            whole_bands=whole_bands,
        )

    @cached_property
    def shape(self) -> str:
        layer, epilogue, problem = self.layer, self.epilogue, self.problem
        words = [f"linear {problem.rows}"]
        if isinstance(layer, Conv):
            taps_y, taps_x = layer.weight.shape[1:3]
            words = [f"conv2d {taps_y}x{taps_x}", "x".join(map(str, problem.image))]
            words += ["stride {},{}".format(*layer.stride)] * (layer.stride != (1, 1))
            words += ["padding {},{}".format(*layer.padding)] * (layer.padding != (taps_y // 2, taps_x // 2))
        words.append("+".join(map(str, [self.x.shape[-1], *problem.channels[1:]])) + f">{len(layer.weight)}")
        features = {
            "normalise": problem.normalise,
            "geglu": problem.geglu,
            "upsample": isinstance(layer, Conv) and layer.upsample,
            "silu": epilogue.silu,
            "relu": epilogue.relu,
            "shift": epilogue.shift is not None,
            "scale": epilogue.scale is not None,
            "residual": epilogue.residual is not None,
            "group-statistics": problem.group_statistics,
            "row-statistics": problem.row_statistics,
            "int8": problem.int8,
        }
        return " ".join(words + [name for name, present in features.items() if present])

    @property
    def flops(self) -> int:
        bypass = 0 if self.layer.bypass is None else self.layer.bypass.numel()
        return 2 * self._output_rows * (self.layer.weight.numel() + bypass)

    @property
    def weight_bytes(self) -> int:
        return self.layer.nbytes

    @property
    def bytes_moved(self) -> int:
        outputs = math.prod(self.layer.output_shape(self.x.shape))
        written = 2 * outputs * (1 + (self.epilogue.residual is not None))
        read = (self.x if isinstance(self.x, Tensor) else self.x.values).nbytes
        return read + self.weight_bytes + written + sum(part.nbytes for part in self.epilogue.bypass)

    @property
    def spares_a_pass(self) -> bool:
        return self.problem.group_statistics or self.problem.row_statistics

    def with_copied_weights(self) -> Self:
        return replace(self, layer=with_copied_weights(self.layer))

    def run_vendor(self) -> Activation:
        if isinstance(self.layer, Linear):
            return VENDOR.linear(self.x, self.layer, self.epilogue)
        return VENDOR.conv2d(self.x, self.layer, self.epilogue)

    def plans(self, arch: Arch) -> list[Plan]:
        problem, epilogue, layer = self.problem, self.epilogue, self.layer
        bypass, shifted = bool(epilogue.bypass), epilogue.shift is not None
        if (
            (isinstance(layer, Conv) and layer.upsample and (bypass or problem.phases == 1))
            or (problem.geglu and (len(layer.weight) % 32 or bypass or problem.addend or problem.activated))
            or (problem.normalise and (bypass or self.row_statistics is None))
            or (problem.int8 and isinstance(self.x, Tensor))
            or (shifted and (epilogue.residual is not None or epilogue.silu or epilogue.scale is not None))
            or any(channels % 8 for channels in problem.channels)
        ):
            return []
        kernel = gemm_sm90 if gemm_sm90.serves(problem, arch) else gemm_sm80
        plans: list[Plan] = kernel.rank_plans(problem, arch, self.paired)
        if kernel is gemm_sm90:
            plans = winograd.rank_among(plans, problem, arch, self.paired)
        return [plan for plan in plans if layer.dtype == torch.float16 or not getattr(plan, "winograd", 0)]

    def launch(self, arch: Arch, plan: Plan) -> Launch:
        return plan.launch(self.problem, arch)

    def run(self, device: Device, plan: Plan) -> Activation:
        return gemm_launch.run(
            device, plan, self.problem, self.x, self.layer, self.epilogue, self.row_statistics
        )

    @property
    def _output_rows(self) -> int:
        return math.prod(self.layer.output_shape(self.x.shape)[:-1])
