"""From the tensor names of original checkpoints, which ComfyUI keeps, to those that our networks take.

Each function maps our name to ComfyUI's, and raises Unsupported for a tensor that no network of ours reads.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from sdfast.readers.support import Unsupported, require

Names = dict[str, str]

_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_TRANSFORMER = re.compile(
    r"norm|proj_(in|out)|transformer_blocks\.\d+\.(norm[123]|attn[12]\.to_([qkv]|out\.0)|ff\.net\.(0\.proj|2))"
)
_OUTSIDE_THE_BLOCKS = {
    "input_blocks.0.0": "conv_in",
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
    "middle_block_out.0": "controlnet_mid_block",
    "input_hint_block.0": "controlnet_cond_embedding.conv_in",
    **{f"input_hint_block.{2 * n + 2}": f"controlnet_cond_embedding.blocks.{n}" for n in range(6)},
    "input_hint_block.14": "controlnet_cond_embedding.conv_out",
}
_UNION = ("task_embedding", "transformer_layes.", "spatial_ch_projs.", "control_add_embedding.")
_BLOCK = re.compile(r"((?:input|output)_blocks\.\d+|middle_block)\.(\d+)\.(.+)")
# A tensor that tells what kind its block is.
_MARKS = {
    "in_layers.0.weight": "resnets",
    "transformer_blocks.0.norm1.weight": "attentions",
    "op.weight": "downsamplers",
    "conv.weight": "upsamplers",
}
_VAE_LAYERS = {
    "conv_in": "conv_in",
    "norm_out": "conv_norm_out",
    "conv_out": "conv_out",
    "mid.attn_1.norm": "mid_block.attentions.0.group_norm",
    **{f"mid.attn_1.{letter}": f"mid_block.attentions.0.to_{letter}" for letter in "qkv"},
    "mid.attn_1.proj_out": "mid_block.attentions.0.to_out.0",
}
_VAE_RESNET = {name: name for name in ("norm1", "conv1", "norm2", "conv2")} | {
    "nin_shortcut": "conv_shortcut"
}


def denoiser_names(names: Collection[str]) -> Names:
    """Of a UNet or a ControlNet."""
    blocks, ours = block_names(names), {}
    for name in names:
        layer, _, role = name.rpartition(".")
        if name.startswith(_UNION):
            ours[name.replace("in_proj.", "in_proj_")] = name
        else:
            require(role in ("weight", "bias"), f"it has the tensor {name}")
            ours[f"{_denoiser_layer(layer, blocks)}.{role}"] = name
    return ours


def block_names(names: Iterable[str]) -> Names:
    """The other way round: our name for each ResNet, transformer and resampler by ComfyUI's, as they run."""
    kinds: dict[tuple[str, int], str] = {}
    for match in filter(None, map(_BLOCK.fullmatch, names)):
        if match[3] in _MARKS:
            kinds[match[1], int(match[2])] = _MARKS[match[3]]
    # ComfyUI numbers the blocks straight through. A resampler ends one of our stages.
    blocks, stages, counts = {}, Counter[str](), Counter[tuple[str, str]]()
    for (block, place), kind in sorted(kinds.items(), key=lambda item: _in_order(*item[0])):
        side = {"input": "down", "middle": "mid", "output": "up"}[block.partition("_")[0]]
        stage = "mid_block" if side == "mid" else f"{side}_blocks.{stages[side]}"
        blocks[f"{block}.{place}"] = f"{stage}.{kind}.{counts[stage, kind]}"
        counts[stage, kind] += 1
        stages[side] += kind.endswith("samplers")
        paired = kind != "attentions" or counts[stage, kind] == counts[stage, "resnets"]
        require(paired, "one of its stages has attention only after its later ResNets")
    return blocks


def _in_order(block: str, place: int) -> tuple[str, int, int]:
    """As they run: input, middle and output happen to be in alphabetical order."""
    side, _, number = block.partition(".")
    return side, int(number or 0), place


def _denoiser_layer(layer: str, blocks: Mapping[str, str]) -> str:
    if layer in _OUTSIDE_THE_BLOCKS:
        return _OUTSIDE_THE_BLOCKS[layer]
    if match := re.fullmatch(r"zero_convs\.(\d+)\.0", layer):
        return f"controlnet_down_blocks.{match[1]}"
    if (match := _BLOCK.fullmatch(layer)) and (block := blocks.get(f"{match[1]}.{match[2]}")):
        if ".resnets." in block and match[3] in _RESNET:
            return f"{block}.{_RESNET[match[3]]}"
        if ".attentions." in block and _TRANSFORMER.fullmatch(match[3]):
            return f"{block}.{match[3]}"
        if "samplers." in block and match[3] in ("op", "conv"):
            return f"{block}.conv"
    raise Unsupported(f"it has the layer {layer}")


def vae_names(names: Collection[str]) -> tuple[Names, Names]:
    """Of the encoder, and of the decoder."""
    encoder: Names = {}
    decoder: Names = {}
    levels = len({name.split(".")[2] for name in names if name.startswith("decoder.up.")})
    for name in names:
        layer, _, role = name.rpartition(".")
        part, _, inner = layer.partition(".")
        require(part in ("encoder", "quant_conv", "post_quant_conv", "decoder"), f"it has the tensor {name}")
        ours = _vae_layer(inner, levels) if inner else part
        (encoder if part in ("encoder", "quant_conv") else decoder)[f"{ours}.{role}"] = name
    return encoder, decoder


def _vae_layer(layer: str, levels: int) -> str:
    if layer in _VAE_LAYERS:
        return _VAE_LAYERS[layer]
    if (match := re.fullmatch(r"mid\.block_([12])\.(\w+)", layer)) and match[2] in _VAE_RESNET:
        return f"mid_block.resnets.{int(match[1]) - 1}.{_VAE_RESNET[match[2]]}"
    if match := re.fullmatch(r"(down|up)\.(\d+)\.(?:\1sample\.conv|block\.(\d+)\.(\w+))", layer):
        side, level, index, inner = match.groups()
        # ComfyUI counts the decoder's levels from the picture, and we in the order in which they run.
        stage = f"{side}_blocks.{level if side == 'down' else levels - 1 - int(level)}"
        if index is None:
            return f"{stage}.{side}samplers.0.conv"
        if inner in _VAE_RESNET:
            return f"{stage}.resnets.{index}.{_VAE_RESNET[inner]}"
    raise Unsupported(f"it has the layer {layer}")
