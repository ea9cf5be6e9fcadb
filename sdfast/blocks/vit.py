"""transformers' Vision Transformer, on the same operations as the diffusion networks."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.vit import modeling_vit as vit

from sdfast.backends.reference import channels_last
from sdfast.blocks.forwards import FusedForward
from sdfast.blocks.networks import Network
from sdfast.blocks.packing import Packer, expect, require, stack


def find_vit(model: Any) -> Any:
    """The model if it is a ViTModel, or else the one inside it, such as under a classifier, or None."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, vit.ViTModel)), None)


class EncoderLayer:
    def __init__(self, layer: Any, packer: Packer) -> None:
        _expect_recorded(layer, vit.ViTLayer)
        attention, mlp = layer.attention, layer.mlp
        _expect_recorded(attention, vit.ViTAttention)
        expect(mlp, vit.ViTMLP)
        self.ops, self.heads, self.activation = packer.ops, attention.num_attention_heads, mlp.activation_fn
        self.norm1, self.norm2 = packer.norm(layer.layernorm_before), packer.norm(layer.layernorm_after)
        self.qkv = stack(
            [packer.linear(each) for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
        )
        self.out = packer.linear(attention.o_proj)
        self.expand, self.contract = packer.linear(mlp.fc1), packer.linear(mlp.fc2)

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.merge(self.attend(*self.project(x)), x))

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.ops.linear(self.ops.layer_norm(x, self.norm1), self.qkv).chunk(3, dim=-1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.ops.attention(query, key, value, self.heads)

    def merge(self, attended: Tensor, x: Tensor) -> Tensor:
        return self.ops.linear(attended, self.out, residual=x)

    def mlp(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.ops.linear(self.ops.layer_norm(x, self.norm2), self.expand))
        return self.ops.linear(hidden, self.contract, residual=x)


class VisionTransformer(Network):
    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        expect(model.embeddings, vit.ViTEmbeddings)
        expect(model.embeddings.patch_embeddings, vit.ViTPatchEmbeddings)
        self.patches = packer.conv(model.embeddings.patch_embeddings.projection, feeds_norm=False)
        self.layers = [EncoderLayer(layer, packer) for layer in model.layers]
        self.norm = packer.norm(model.layernorm)

    def embed(self, pixels: Tensor, positions: Tensor) -> Tensor:
        patches = self.ops.conv2d(pixels, self.patches).flatten(1, 2)
        return (
            torch.cat([self.model.embeddings.cls_token.expand(len(pixels), -1, -1), patches], 1) + positions
        )

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        x = self.embed(pixels, positions)
        for layer in self.layers:
            x = layer(x)
        return self.ops.layer_norm(x, self.norm)


class ViTForward(FusedForward):
    network_type = VisionTransformer

    def run(
        self,
        pixel_values: Tensor,
        interpolate_pos_encoding: bool = False,
        kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> Any:
        model, embeddings = self.model, self.model.embeddings
        options = {
            name: getattr(model.config, name) for name in ("output_attentions", "output_hidden_states")
        }
        options |= {name: value for name, value in (kwargs or {}).items() if value is not None}
        as_output = options.pop("return_dict", model.config.return_dict)
        network = self._network_for_call(
            None, others | {name: on for name, on in options.items() if on is not False}
        )
        require(not model.training, "it is in training mode")
        channels, height, width = pixel_values.shape[1:]
        known_size = interpolate_pos_encoding or (height, width) == tuple(embeddings.image_size)
        require(known_size and channels == model.config.num_channels, "an image of another shape")

        positions = embeddings.position_embeddings
        if interpolate_pos_encoding:
            tokens = 1 + torch.Size(network.patches.output_size(height, width)).numel()
            positions = embeddings.interpolate_pos_encoding(
                positions[:, :1].expand(1, tokens, -1), height, width
            )
        x = self._replay(network, pixels=channels_last(pixel_values.to(positions.dtype)), positions=positions)
        output = BaseModelOutputWithPooling(
            last_hidden_state=x, pooler_output=model.pooler and model.pooler(x)
        )
        return output if as_output else output.to_tuple()


def _expect_recorded(module: Any, kind: type) -> None:
    """`expect`, but for the idle hooks that transformers leaves behind once it has returned hidden states."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    idle = all(getattr(hook, "__module__", "") == "transformers.utils.output_capturing" for hook in hooks)
    if not (hooks and idle and type(module) is kind and "forward" not in vars(module)):
        expect(module, kind)
