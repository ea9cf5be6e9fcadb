"""The UNet, and the half of it that a ControlNet copies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfast.backends.layout import repeat_batch
from sdfast.backends.operands import Activation
from sdfast.backends.protocol import Backend
from sdfast.networks.attention import Transformer
from sdfast.networks.config import UNetConfig
from sdfast.networks.embeddings import apply, pack_embedding, waves
from sdfast.networks.layers import FOR_GROUP_NORM, Conditioning, OutputHead
from sdfast.networks.network import Network, pack_units, pack_upsampler, run
from sdfast.networks.packing import Packer


class UNetEncoder(Network):
    config: UNetConfig

    def _pack(self, packer: Packer) -> None:
        config = self.config
        self._time_embedding = pack_embedding("time_embedding", packer)
        self.add_embedding = pack_embedding("add_embedding", packer) if packer.has("add_embedding") else None
        self.conv_in = packer.keep(packer.conv("conv_in"))
        stages = packer.numbered("down_blocks")
        self.down = [unit for stage in stages for unit in pack_units(stage, config, packer)]
        self.middle = [layer for unit in pack_units("mid_block", config, packer) for layer in unit]
        self._pack_rest(packer)
        self._time_projections, self._text_projections = packer.time.stacks(), packer.text.stacks()
        self.keys_values_width = sum(len(layer.weight) for layer in self._text_projections)

    def _pack_rest(self, packer: Packer) -> None:
        raise NotImplementedError

    def embed_time(
        self, timesteps: Tensor, added: Mapping[str, Tensor] | None = None, condition: Tensor | None = None
    ) -> Tensor:
        """[..., texts or 1, width] from timesteps [..., texts or 1].

        `added` has SDXL's pooled text and its sizes, as `text_embeds` and `time_ids`, or joined as `y`.
        """
        time = self._time_embedding(waves(timesteps, len(self.conv_in.weight)).to(self.dtype), condition)
        if self.add_embedding is None:
            return time
        assert added is not None
        if "y" in added:
            return time + self.add_embedding(added["y"])
        pooled = added["text_embeds"]
        sizes = waves(added["time_ids"], self.config.size_width).view(len(pooled), -1)
        return time + self.add_embedding(torch.cat([pooled, sizes], dim=-1).to(self.dtype))

    def project_time(self, time: Tensor) -> Tensor:
        """Stays on PyTorch: its rows are the steps, and no step count should need a kernel choice."""
        return _side_by_side([apply(layer, F.silu(time)) for layer in self._time_projections], time)

    def project_text(self, ops: Backend, text: Tensor) -> Tensor:
        return _side_by_side([ops.linear(text, layer).tensor for layer in self._text_projections], text)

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
    def _pack_rest(self, packer: Packer) -> None:
        self.up = [
            (pack_units(stage, self.config, packer), pack_upsampler(stage, self.config, packer))
            for stage in packer.numbered("up_blocks")
        ]
        self.bottom = -1 - len(self.up[0][0])  # the first of the features that the first stage reads
        self.head = OutputHead(self.config, packer)
        units = [*self.down, self.middle, *(unit for units, _ in self.up for unit in units)]
        transformers = [layer for unit in units for layer in unit if isinstance(layer, Transformer)]
        self.cross_attentions = [block.cross_attention for each in transformers for block in each.blocks]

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
        residuals: Sequence[Tensor] = (),
        image_prompt: Tensor | None = None,
    ) -> Tensor:
        """For a host's own loop. `residuals` are its ControlNets' outputs."""
        conditioning = self.condition(ops, time, text)._replace(image_prompt=image_prompt)
        features = self.encode(ops, conditioning, latents)
        if residuals:
            features = [
                Activation(x.tensor + residual) for x, residual in zip(features, residuals, strict=True)
            ]
        x = self.decode_bottom(ops, conditioning, features[self.bottom :])
        return self.decode_rest(ops, conditioning, x, features[: self.bottom])


def _side_by_side(outputs: Sequence[Tensor], x: Tensor) -> Tensor:
    """Of layers that read `x`. There are none if the host runs every block."""
    return outputs[0] if len(outputs) == 1 else torch.cat([x[..., :0], *outputs], dim=-1)


def _like(x: Activation, skip: Activation) -> Activation:
    """A skip connection from before the first cross-attention may serve both guidance halves."""
    return skip if len(skip.tensor) == len(x.tensor) else Activation(repeat_batch(skip.tensor, len(x.tensor)))
