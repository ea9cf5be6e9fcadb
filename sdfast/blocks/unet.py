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
from sdfast.blocks.attention import IP_PROCESSORS, Transformer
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
        projected = getattr(model, "encoder_hid_proj", None) is not None
        require(
            projected or not any(isinstance(module, IP_PROCESSORS) for module in model.modules()),
            "an IP-Adapter whose tokens are part of the text",
        )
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
        adapted = model.config.encoder_hid_dim_type == "ip_image_proj" and not hasattr(
            model, "text_encoder_hid_proj"
        )
        require(model.encoder_hid_proj is None or adapted, "conditioning other than text and an IP-Adapter's")
        for stage in model.up_blocks:
            expect(stage, stages.CrossAttnUpBlock2D, stages.UpBlock2D)
            require(not all(getattr(stage, factor, None) for factor in FREEU_FACTORS), "FreeU")
        super().__init__(model, packer)

    def _pack_rest(self, model: Any, packer: Packer) -> None:
        self.up = [(pack_units(stage, packer), pack_upsampler(stage, packer)) for stage in model.up_blocks]
        self.bottom = -1 - len(self.up[0][0])  # the first of the features that the first stage reads
        self.head = OutputHead(model, packer)
        units = [*self.down, self.middle, *(unit for units, _ in self.up for unit in units)]
        transformers = [layer for unit in units for layer in unit if isinstance(layer, Transformer)]
        self.cross_attentions = [block.cross_attention for each in transformers for block in each.blocks]
        if model.encoder_hid_proj is not None:
            whole = not packer.fallbacks and all(attention.adapter for attention in self.cross_attentions)
            require(whole, "an IP-Adapter beside layers that stay stock")

    def project_reference(
        self, tokens: Tensor, weights: Sequence[Sequence[Tensor]], scales: Tensor
    ) -> Tensor:
        """`Conditioning.reference`, from each cross-attention's key and value weights and row of scales.

        It stays on PyTorch: its rows are few, and the weights need not be packed.
        """
        assert self.text_projection is not None
        joint = tokens.new_zeros(*tokens.shape[:2], len(self.text_projection.weight))
        for attention, (to_key, to_value), scale in zip(self.cross_attentions, weights, scales, strict=True):
            key, value = joint[..., attention.keys_values].chunk(2, dim=-1)
            key.copy_(F.linear(tokens, to_key))
            value.copy_(F.linear(tokens, to_value) * scale[:, None, None])
        return joint

    def adapter_inputs(self, added: dict[str, Any] | None) -> list[Tensor]:
        """What `forward` needs for an IP-Adapter that is in the model: its tokens and its scales."""
        if self.model.encoder_hid_proj is None:
            return []
        require(added and "image_embeds" in added, "an IP-Adapter with no image")
        assert added is not None
        scales = [attention.module.processor.scale[0] for attention in self.cross_attentions]
        require(
            all(isinstance(scale, int | float) for scale in scales), "an IP-Adapter's scale for each image"
        )
        (tokens,) = self.model.encoder_hid_proj(added["image_embeds"])
        return [tokens.flatten(1, 2), torch.tensor(scales, dtype=torch.float32)[:, None].to(self.device)]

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
        self,
        ops: Backend,
        latents: Tensor,
        time: Tensor,
        text: Tensor,
        residuals: list[Tensor],
        adapter: Sequence[Tensor] = (),
    ) -> Tensor:
        conditioning = self.condition(ops, time, text)
        if adapter:
            weights = [attention.adapter for attention in self.cross_attentions]
            conditioning = conditioning._replace(
                reference=self.project_reference(adapter[0], weights, adapter[1])
            )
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
