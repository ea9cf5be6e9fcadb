"""transformers' Vision Transformer, on the same operations as the diffusion networks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.vit import modeling_vit as vit

from sdfast.backends.operands import Epilogue, Linear, Norm
from sdfast.backends.reference import Backend
from sdfast.blocks import fp8
from sdfast.blocks.network import Network
from sdfast.blocks.packing import Packer, expect, stack


def find_vit(model: Any) -> Any:
    """The model if it is a ViTModel, or else the one inside it, such as under a classifier, or None."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, vit.ViTModel)), None)


def _keep_pair(norm: Norm, layer: Linear, packer: Packer) -> tuple[Norm, Linear]:
    if packer.fp8:
        folded = fp8.normalised(layer.after(norm))
        assert folded.norm is not None
        norm, layer = folded.norm, replace(folded, norm=None)
    return packer.keep(norm), packer.keep(layer)


class EncoderLayer:
    def __init__(self, layer: Any, packer: Packer) -> None:
        expect(layer, vit.ViTLayer)
        attention, mlp = layer.attention, layer.mlp
        expect(attention, vit.ViTAttention)
        expect(mlp, vit.ViTMLP)
        self.heads, self.activation = attention.num_attention_heads, mlp.activation_fn
        qkv = stack([packer.linear(each) for each in (attention.q_proj, attention.k_proj, attention.v_proj)])
        self.norm1, self.qkv = _keep_pair(packer.norm(layer.layernorm_before), qkv, packer)
        self.norm2, self.expand = _keep_pair(
            packer.norm(layer.layernorm_after), packer.linear(mlp.fc1), packer
        )
        self.out, self.contract = (packer.keep(packer.linear(each)) for each in (attention.o_proj, mlp.fc2))

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        return self.mlp(ops, self.merge(ops, self.attend(ops, *self.project(ops, x)), x))

    def project(self, ops: Backend, x: Tensor) -> tuple[Tensor, ...]:
        return ops.linear(ops.layer_norm(x, self.norm1), self.qkv).tensor.chunk(3, dim=-1)

    def attend(self, ops: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return ops.attention(query, key, value, self.heads)

    def merge(self, ops: Backend, attended: Tensor, x: Tensor) -> Tensor:
        return ops.linear(attended, self.out, Epilogue(residual=x)).tensor

    def mlp(self, ops: Backend, x: Tensor) -> Tensor:
        hidden = self.activation(ops.linear(ops.layer_norm(x, self.norm2), self.expand).tensor)
        return ops.linear(hidden, self.contract, Epilogue(residual=x)).tensor


class VisionTransformer(Network):
    def __init__(self, model: Any, packer: Packer) -> None:
        super().__init__(model, packer)
        expect(model.embeddings, vit.ViTEmbeddings)
        expect(model.embeddings.patch_embeddings, vit.ViTPatchEmbeddings)
        self.patches = packer.keep(packer.conv(model.embeddings.patch_embeddings.projection))
        self.layers = []
        for layer in model.layers:
            with packer.block(layer):
                self.layers.append(EncoderLayer(layer, packer))
        self.norm = packer.keep(packer.norm(model.layernorm))

    def embed(self, ops: Backend, pixels: Tensor, positions: Tensor) -> Tensor:
        patches = ops.conv2d(pixels, self.patches).tensor.flatten(1, 2)
        return (
            torch.cat([self.model.embeddings.cls_token.expand(len(pixels), -1, -1), patches], 1) + positions
        )

    def forward(self, ops: Backend, pixels: Tensor, positions: Tensor) -> Tensor:
        x = self.embed(ops, pixels, positions)
        for layer in self.layers:
            x = layer(ops, x)
        return ops.layer_norm(x, self.norm)
