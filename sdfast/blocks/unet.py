"""The UNet, and the half of it that a ControlNet copies."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.unets import unet_2d_blocks as stages
from peft.tuners.lora import LoraLayer
from torch import Tensor

from sdfast.backends.operands import Activation
from sdfast.backends.reference import Backend, repeat_batch
from sdfast.blocks.layers import FOR_GROUP_NORM, Conditioning, OutputHead
from sdfast.blocks.network import Network, pack_units, pack_upsampler, run
from sdfast.blocks.packing import Packer, expect, require

FREEU_FACTORS = ("s1", "s2", "b1", "b2")


class UNetEncoder(Network):
    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        require(model.class_embedding is None, "class labels")
        require(
            model.config.addition_embed_type in (None, "text_time"), "conditioning other than text and sizes"
        )
        embeddings = [model.time_embedding, *filter(None, [getattr(model, "add_embedding", None)])]
        adapted = any(isinstance(layer, LoraLayer) for part in embeddings for layer in part.modules())
        require(packer.lora_scale == 1 or not adapted, "a LoRA scale for the time embedding")
        self.conv_in = packer.keep(packer.conv(model.conv_in))
        for stage in model.down_blocks:
            expect(stage, stages.CrossAttnDownBlock2D, stages.DownBlock2D)
        expect(model.mid_block, stages.UNetMidBlock2DCrossAttn)
        self.down = [unit for stage in model.down_blocks for unit in pack_units(stage, packer)]
        self.middle = [layer for unit in pack_units(model.mid_block, packer) for layer in unit]
        self._pack_rest(model, packer)
        self.time_projection, text = packer.time.take(), packer.text.take()
        self.text_projection = text and packer.keep(text)

    def _pack_rest(self, model: Any, packer: Packer) -> None:
        raise NotImplementedError

    def embed_time(self, timesteps: Tensor | float, condition: Tensor | None = None) -> Tensor:
        """[timesteps, width]: one row serves a whole batch that shares its timestep."""
        waves = self.model.time_proj(torch.as_tensor(timesteps, device=self.device).flatten())
        return self.model.time_embedding(waves.to(self.conv_in.weight.dtype), condition)

    def add_to_time(self, time: Tensor, added: dict[str, Tensor] | None) -> Tensor:
        """Adds SDXL's pooled text and sizes, by diffusers' names, and applies any activation."""
        model = self.model
        if model.config.addition_embed_type:
            require(added and added.keys() >= {"text_embeds", "time_ids"}, "no pooled text and sizes")
            assert added is not None
            sizes = model.add_time_proj(added["time_ids"].flatten()).view(len(added["text_embeds"]), -1)
            time = time + model.add_embedding(torch.cat([added["text_embeds"], sizes], dim=-1).to(time.dtype))
        activation = getattr(model, "time_embed_act", None)
        return activation(time) if activation else time

    def project_time(self, time: Tensor) -> Tensor:
        """Stays on PyTorch: its rows are the steps, and no step count should need a kernel choice."""
        layer = self.time_projection
        return F.linear(F.silu(time), layer.weight, layer.bias) if layer else time

    def project_text(self, ops: Backend, text: Tensor) -> Tensor:
        return ops.linear(text, self.text_projection).tensor if self.text_projection else text

    def condition(self, ops: Backend, time: Tensor, text: Tensor) -> Conditioning:
        return Conditioning(time, self.project_time(time), text, self.project_text(ops, text))

    def encode(
        self, ops: Backend, conditioning: Conditioning, latents: Tensor, hint: Tensor | None = None
    ) -> list[Activation]:
        """Every skip connection, then the middle's output. `latents` may stand for both guidance halves."""
        latents = repeat_batch(latents, len(conditioning.time))
        features = [ops.conv2d(latents, self.conv_in, replace(FOR_GROUP_NORM, residual=hint))]
        for unit in (*self.down, self.middle):
            features.append(run(ops, unit, conditioning, features[-1]))
        return features


class UNet(UNetEncoder):
    def __init__(self, model: Any, packer: Packer) -> None:
        require(not model.config.center_input_sample, "a centred input")
        require(model.encoder_hid_proj is None, "conditioning other than text, such as an IP-Adapter")
        for stage in model.up_blocks:
            expect(stage, stages.CrossAttnUpBlock2D, stages.UpBlock2D)
            require(not all(getattr(stage, factor, None) for factor in FREEU_FACTORS), "FreeU")
        super().__init__(model, packer)

    def _pack_rest(self, model: Any, packer: Packer) -> None:
        self.up = [(pack_units(stage, packer), pack_upsampler(stage, packer)) for stage in model.up_blocks]
        self.bottom = -1 - len(self.up[0][0])  # the first of the features that the first stage reads
        self.head = OutputHead(model, packer)

    def decode_bottom(
        self, ops: Backend, conditioning: Conditioning, features: Sequence[Activation]
    ) -> Activation:
        """The decoder's first stage, on `features[self.bottom:]`."""
        *skips, x = features
        for unit in self.up[0][0]:
            x = run(ops, unit, conditioning, x, _like(x, skips.pop()))
        return x

    def decode_rest(
        self, ops: Backend, conditioning: Conditioning, x: Activation, features: Sequence[Activation]
    ) -> Tensor:
        skips = list(features)
        for (_, upsample), (units, _) in pairwise(self.up):
            if upsample:
                x = upsample(ops, skips[-1].tensor.shape[1:3], x)
            for unit in units:
                x = run(ops, unit, conditioning, x, _like(x, skips.pop()))
        return self.head(ops, x)

    def forward(
        self, ops: Backend, latents: Tensor, time: Tensor, text: Tensor, residuals: list[Tensor]
    ) -> Tensor:
        conditioning = self.condition(ops, time, text)
        features = self.encode(ops, conditioning, latents)
        if residuals:
            features = [
                Activation(x.tensor + residual) for x, residual in zip(features, residuals, strict=True)
            ]
        x = self.decode_bottom(ops, conditioning, features[self.bottom :])
        return self.decode_rest(ops, conditioning, x, features[: self.bottom])


def _like(x: Activation, skip: Activation) -> Activation:
    """A skip connection from before the first cross-attention may serve both guidance halves."""
    return skip if len(skip.tensor) == len(x.tensor) else Activation(repeat_batch(skip.tensor, len(x.tensor)))
