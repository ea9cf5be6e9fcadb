"""A ControlNet: a UNet's encoder that also reads a control map, and adds to the UNet's skip connections."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.layout import repeat_batch
from sdfast.backends.operands import Activation, Epilogue, Linear, Norm
from sdfast.backends.protocol import Backend
from sdfast.networks.config import LAYER_NORM_EPS
from sdfast.networks.embeddings import apply, pack_embedding, waves
from sdfast.networks.layers import FOR_GROUP_NORM
from sdfast.networks.packing import Packer
from sdfast.networks.unet import UNetEncoder

SCRIBBLE_MODE = 2  # of a Union ControlNet


class ControlNet(UNetEncoder):
    def _pack_rest(self, packer: Packer) -> None:
        hint = "controlnet_cond_embedding"
        first, last = packer.conv(f"{hint}.conv_in"), packer.conv(f"{hint}.conv_out")
        if self.config.bgr:
            first = replace(first, weight=first.weight.flip(-1))
        inner = [packer.conv(name, 1 + n % 2) for n, name in enumerate(packer.numbered(f"{hint}.blocks"))]
        self.hint_convs = [packer.keep(conv) for conv in (first, *inner, last)]
        outputs = (*packer.numbered("controlnet_down_blocks"), "controlnet_mid_block")
        self.outputs = [packer.keep(packer.conv(name)) for name in outputs]

    def embed_hint(self, ops: Backend, control: Tensor) -> Tensor:
        for conv in self.hint_convs:
            control = ops.conv2d(control, conv, Epilogue(silu=conv is not self.hint_convs[-1])).tensor
        return control

    def fade(self, guess_mode: bool) -> Tensor:
        """[residuals]. In guess mode the map steers the fine levels less than the coarse ones."""
        return torch.logspace(-1, 0, len(self.outputs)) if guess_mode else torch.ones(len(self.outputs))

    def steer(
        self,
        ops: Backend,
        features: Sequence[Activation],
        scales: Tensor,
        targets: Sequence[Activation | None],
        part: slice = slice(None),
    ) -> list[Activation]:
        """Adds the scaled residuals to `targets`, which are that `part` of the UNet's features.

        `scales` is [residuals, batch].
        """
        steered = []
        for x, conv, scale, target in zip(
            features[part], self.outputs[part], scales[part], targets, strict=True
        ):
            epilogue = replace(FOR_GROUP_NORM, scale=scale, residual=target and target.tensor)
            steered.append(ops.conv2d(repeat_batch(x.tensor, len(scale)), conv, epilogue))
        return steered

    def forward(
        self, ops: Backend, latents: Tensor, time: Tensor, text: Tensor, scales: Tensor, **hint: Any
    ) -> list[Tensor]:
        """`hint` is what `embed_hint` takes."""
        features = self.encode(ops, self.condition(ops, time, text), latents, self.embed_hint(ops, **hint))
        return [x.tensor for x in self.steer(ops, features, scales, [None] * len(features))]


class UnionControlNet(ControlNet):
    """One ControlNet for many kinds of map, each with a mode. Without one, a map is a scribble.

    Its small transformer seems to mix the maps with the latents, but as it was trained and as diffusers runs
    it, it attends along the batch. So what it adds to a map depends on no latents, and is computed once.
    """

    def _pack_rest(self, packer: Packer) -> None:
        super()._pack_rest(packer)
        self._tasks, self._mode_embedding = (
            packer.weights["task_embedding"],
            pack_embedding("control_add_embedding", packer),
        )
        heads = self.config.union_heads
        self._mixers = [_Mixer(name, heads, packer) for name in packer.numbered("transformer_layes")]
        self._summary_projection = packer.linear("spatial_ch_projs")
        # The `control_type` of each mode alone.
        self.control_types = torch.eye(len(self._tasks), device=self._tasks.device)[:, None]

    def embed_time(
        self, timesteps: Tensor, added: Mapping[str, Tensor] | None = None, condition: Tensor | None = None
    ) -> Tensor:
        """`added` may also hold a `control_type` [batch, modes], which marks the modes in use."""
        types = (added or {}).get("control_type", self.control_types[SCRIBBLE_MODE])
        modes = self._mode_embedding(waves(types, self.config.size_width).flatten(1).to(self.dtype))
        return super().embed_time(timesteps, added, condition) + modes

    def embed_hint(
        self,
        ops: Backend,
        control: Tensor,
        modes: Sequence[int] = (SCRIBBLE_MODE,),
        weights: Tensor | None = None,
    ) -> Tensor:
        """`control` holds the batch of each mode in turn, and `weights` one weight for each mode."""
        hints = []
        for index, (maps, mode) in enumerate(zip(control.chunk(len(modes)), modes, strict=True)):
            hint, weight = super().embed_hint(ops, maps), 1 if weights is None else weights[index]
            summary = (hint.mean((1, 2)) + self._tasks[mode]) * weight
            for mixer in self._mixers:
                summary = mixer(summary)
            hints.append((hint + apply(self._summary_projection, summary)[:, None, None]) * weight)
        return sum(hints[1:], hints[0])


class _Mixer:
    """A transformer layer whose tokens are the maps' summaries: so few that it stays on PyTorch."""

    def __init__(self, name: str, heads: int, packer: Packer) -> None:
        self.heads, self.norms = heads, [packer.norm(f"{name}.ln_{n}", LAYER_NORM_EPS) for n in "12"]
        self.qkv = Linear(
            packer.weights[f"{name}.attn.in_proj_weight"], packer.weights[f"{name}.attn.in_proj_bias"]
        )
        self.out, self.expand, self.contract = (
            packer.linear(f"{name}.{layer}") for layer in ("attn.out_proj", "mlp.c_fc", "mlp.c_proj")
        )

    def __call__(self, x: Tensor) -> Tensor:
        qkv = apply(self.qkv, _normalise(x, self.norms[0])).view(len(x), 3, self.heads, -1)
        attended = F.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3))
        x = x + apply(self.out, attended.transpose(0, 1).flatten(1))
        hidden = apply(self.expand, _normalise(x, self.norms[1]))
        return x + apply(self.contract, hidden * torch.sigmoid(1.702 * hidden))  # QuickGELU


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
