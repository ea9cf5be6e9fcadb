"""Calls the patches that replace a cross-attention, as IP-Adapter's do, from within our UNet."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sdfast.comfyui.card import card_of
from sdfast.comfyui.reading import Reading

# The `transformer_options` of the UNet's call that is under way.
current_options: ContextVar[Mapping[str, Any]] = ContextVar("current_options")


@dataclass(frozen=True)
class Attend:
    """One cross-attention. It holds no patch, so that new images and strengths need no packing."""

    block: tuple[str, int]  # such as ("input", 4)
    depth: int  # its place in its transformer
    transformer: int  # how many ran before that one
    heads: int

    def patch(self, options: Mapping[str, Any]) -> Any:
        patches = options.get("patches_replace", {}).get("attn2", {})
        return patches.get((*self.block, self.depth), patches.get(self.block))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return card_of(query.device).call_node(self._call_patch, query, key, value)

    def _call_patch(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options, (batch, tokens, channels) = current_options.get(), query.shape
        height, width = options["original_shape"][2:]
        while height * width > tokens:
            height, width = -(-height // 2), -(-width // 2)
        extra = {name: each for name, each in options.items() if name not in ("patches", "patches_replace")}
        extra |= {
            "block": self.block,
            "block_index": self.depth,
            "transformer_index": self.transformer,
            "activations_shape": [batch, channels, height, width],
            "n_heads": self.heads,
            "dim_head": channels // self.heads,
            "attn_precision": None,
        }
        return self.patch(options)(query, key, value, extra).to(query.dtype)


def patched_attentions(unet: Any, reading: Reading, options: Mapping[str, Any]) -> dict[str, Attend]:
    """Of ComfyUI's `unet`, under the names that a `Packer` takes for them."""
    if not options.get("patches_replace", {}).get("attn2"):
        return {}
    return {name: each for name, each in _cross_attentions(unet, reading) if each.patch(options) is not None}


def _cross_attentions(unet: Any, reading: Reading) -> Iterator[tuple[str, Attend]]:
    transformers = [(name, ours) for name, ours in reading.blocks.items() if ".attentions." in ours]
    for number, (name, ours) in enumerate(transformers):
        side = name.partition("_")[0]
        block = side, 0 if side == "middle" else int(name.split(".")[1])
        for index, layer in enumerate(unet.get_submodule(name).transformer_blocks):
            yield (
                f"{ours}.transformer_blocks.{index}.attn2.attend",
                Attend(block, index, number, layer.n_heads),
            )
