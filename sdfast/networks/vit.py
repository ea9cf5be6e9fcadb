"""A Vision Transformer, on the same operations as the diffusion networks. Its names are transformers'."""

from dataclasses import replace

import torch
from torch import Tensor

from sdfast.backends.operands import Epilogue
from sdfast.backends.protocol import Backend
from sdfast.networks.attention import keep_linear
from sdfast.networks.config import ViTConfig
from sdfast.networks.network import Network
from sdfast.networks.packing import Packer, stack


class EncoderLayer:
    def __init__(self, name: str, config: ViTConfig, packer: Packer) -> None:
        self.heads, self.activation = config.heads, config.activation
        before, after = (packer.norm(f"{name}.layernorm_{when}", config.eps) for when in ("before", "after"))
        qkv = stack([packer.linear(f"{name}.attention.{letter}_proj") for letter in "qkv"])
        self.qkv = keep_linear(packer, qkv, before)
        self.out = keep_linear(packer, packer.linear(f"{name}.attention.o_proj"))
        self.expand = keep_linear(packer, packer.linear(f"{name}.mlp.fc1"), after)
        self.contract = keep_linear(packer, packer.linear(f"{name}.mlp.fc2"))

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        return self.mlp(ops, self.merge(ops, self.attend(ops, *self.project(ops, x)), x))

    def project(self, ops: Backend, x: Tensor) -> tuple[Tensor, ...]:
        return ops.linear(x, self.qkv).tensor.chunk(3, dim=-1)

    def attend(self, ops: Backend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return ops.attention(query, key, value, self.heads)

    def merge(self, ops: Backend, attended: Tensor, x: Tensor) -> Tensor:
        return ops.linear(attended, self.out, Epilogue(residual=x)).tensor

    def mlp(self, ops: Backend, x: Tensor) -> Tensor:
        hidden = self.activation(ops.linear(x, self.expand).tensor)
        return ops.linear(hidden, self.contract, Epilogue(residual=x)).tensor


class VisionTransformer(Network):
    def _pack(self, packer: Packer) -> None:
        patches = packer.conv("embeddings.patch_embeddings.projection", padded=False)
        self.patches = packer.keep(
            replace(patches, stride=(patches.weight.shape[1], patches.weight.shape[2]))
        )
        self.class_token = packer.weights["embeddings.cls_token"]
        self.layers = [EncoderLayer(name, self.config, packer) for name in packer.numbered("layers")]
        self.norm = packer.keep(packer.norm("layernorm", self.config.eps))

    def embed(self, ops: Backend, pixels: Tensor, positions: Tensor) -> Tensor:
        patches = ops.conv2d(pixels, self.patches).tensor.flatten(1, 2)
        return torch.cat([self.class_token.expand(len(pixels), -1, -1), patches], 1) + positions

    def forward(self, ops: Backend, pixels: Tensor, positions: Tensor) -> Tensor:
        x = self.embed(ops, pixels, positions)
        for layer in self.layers:
            x = layer(ops, x)
        return ops.layer_norm(x, self.norm)
