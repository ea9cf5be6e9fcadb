"""A ControlNet: a UNet's encoder that also reads a control map, and adds to the UNet's skip connections."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from diffusers.models.controlnets.controlnet import ControlNetConditioningEmbedding
from torch import Tensor

from sdfast.backends.operands import Activation, Epilogue
from sdfast.backends.reference import Backend, repeat_batch
from sdfast.blocks.layers import FOR_GROUP_NORM
from sdfast.blocks.packing import Packer, expect, require
from sdfast.blocks.unet import UNetEncoder

SCRIBBLE_MODE = 2  # of a Union ControlNet


class ControlNet(UNetEncoder):
    def __init__(self, model: Any, packer: Packer) -> None:
        require(not model.config.global_pool_conditions, "a ControlNet variant")
        expect(model.controlnet_cond_embedding, ControlNetConditioningEmbedding)
        super().__init__(model, packer)

    def _pack_rest(self, model: Any, packer: Packer) -> None:
        embedding = model.controlnet_cond_embedding
        first, *others = map(packer.conv, (embedding.conv_in, *embedding.blocks, embedding.conv_out))
        if model.config.controlnet_conditioning_channel_order == "bgr":
            first = replace(first, weight=first.weight.flip(-1))
        self.hint_convs = [packer.keep(conv) for conv in (first, *others)]
        outputs = (*model.controlnet_down_blocks, model.controlnet_mid_block)
        self.outputs = [packer.keep(packer.conv(conv)) for conv in outputs]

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

    def _pack_rest(self, model: Any, packer: Packer) -> None:
        super()._pack_rest(model, packer)
        self._scribble_type = torch.eye(len(model.task_embedding), device=self.device)[None, SCRIBBLE_MODE]

    def add_to_time(self, time: Tensor, added: dict[str, Tensor] | None) -> Tensor:
        """`added` may also hold a `control_type` [batch, modes], which marks the modes in use."""
        types = (added or {}).get("control_type", self._scribble_type)
        waves = self.model.control_type_proj(types.flatten()).view(len(types), -1)
        return super().add_to_time(time + self.model.control_add_embedding(waves.to(time.dtype)), added)

    def embed_hint(
        self,
        ops: Backend,
        control: Tensor,
        modes: Sequence[int] = (SCRIBBLE_MODE,),
        weights: Tensor | None = None,
    ) -> Tensor:
        """`control` holds the batch of each mode in turn, and `weights` one weight for each mode."""
        model, hints = self.model, []
        for index, (maps, mode) in enumerate(zip(control.chunk(len(modes)), modes, strict=True)):
            hint, weight = super().embed_hint(ops, maps), 1 if weights is None else weights[index]
            summary = (hint.mean((1, 2)) + model.task_embedding[mode])[:, None] * weight
            for layer in model.transformer_layes:
                summary = layer(summary)
            hints.append((hint + model.spatial_ch_projs(summary)[:, None]) * weight)
        return sum(hints[1:], hints[0])
