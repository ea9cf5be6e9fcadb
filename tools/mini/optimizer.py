"""Muon for matrices and AdamW for the rest, with no step that a CUDA graph cannot repeat.

Muon (Jordan and others, 2024) orthogonalises each matrix's momentum, which pays most in short runs.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

_MUON_RATE, _ADAM_RATE = 0.015, 0.004
_MOMENTUM, _DECAY = 0.95, 0.03


def _rows(weight: Tensor) -> Tensor:
    """One row per output, in the order of channels-last memory."""
    return weight.permute(0, 2, 3, 1).flatten(1) if weight.ndim == 4 else weight


class _Stack:
    """Parameters of one shape, updated as one tensor. They become views of its copy in `dtype`."""

    def __init__(self, parameters: list[nn.Parameter], dtype: torch.dtype) -> None:
        self.parameters = parameters
        self.master = torch.stack([_rows(parameter.detach()) for parameter in parameters]).float()
        self.working = self.master.to(dtype, copy=True)
        self.point_at(self.working)

    def point_at(self, values: Tensor) -> None:
        for parameter, rows in zip(self.parameters, values, strict=True):
            if parameter.ndim == 4:
                outputs, inputs, height, width = parameter.shape
                rows = rows.view(outputs, height, width, inputs).permute(0, 3, 1, 2)
            parameter.data = rows


class Optimizer:
    """Runs the network in `dtype` and keeps float32 masters: autocast would widen every norm's traffic."""

    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        groups = defaultdict(list)
        for name, parameter in network.named_parameters():
            lookup = name.endswith(("token_embedding.weight", "position_embedding.weight"))
            is_matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= 16 and not lookup
            groups[is_matrix, _rows(parameter).shape].append(parameter)
        stacks = [(is_matrix, _Stack(group, dtype)) for (is_matrix, _), group in groups.items()]
        self._momenta = {stack: torch.zeros_like(stack.master) for is_matrix, stack in stacks if is_matrix}
        self._stacks = [stack for _, stack in stacks]

        device = self._stacks[0].master.device
        self._muon_rate, self._adam_rate = torch.zeros((), device=device), torch.zeros((), device=device)
        self._adam = torch.optim.AdamW(
            [stack.master for stack in self._stacks if stack not in self._momenta],
            lr=self._adam_rate,
            betas=(0.9, 0.99),
            weight_decay=0.0,
            fused=True,
            capturable=device.type == "cuda",
        )

    def set_pace(self, pace: float) -> None:
        """Sets the learning rates to this share of their peaks."""
        self._muon_rate.fill_(pace * _MUON_RATE)
        self._adam_rate.fill_(pace * _ADAM_RATE)

    def step(self, loss: Tensor) -> None:
        gradients = iter(torch.autograd.grad(loss, [p for stack in self._stacks for p in stack.parameters]))
        kept = 1 - _DECAY * self._muon_rate
        for stack in self._stacks:
            gradient = torch.stack([_rows(next(gradients)) for _ in stack.parameters]).float()
            gradient.nan_to_num_(0, 0, 0)
            if stack in self._momenta:
                momentum = self._momenta[stack].lerp_(gradient, 1 - _MOMENTUM)
                update = _orthogonalise(gradient.lerp_(momentum, _MOMENTUM).to(stack.working.dtype))
                tallness = max(1, update.shape[1] / update.shape[2]) ** 0.5
                stack.master.mul_(kept).addcmul_(update.float(), self._muon_rate, value=-tallness)
            else:
                stack.master.grad = gradient
        self._adam.step()
        for stack in self._stacks:
            stack.working.copy_(stack.master)

    def finish(self) -> None:
        """Leaves the network with its float32 weights."""
        for stack in self._stacks:
            stack.point_at(stack.master)
            for parameter in stack.parameters:
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Brings every singular value near 1 by Newton-Schulz iteration, with Muon's coefficients."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
