"""Finds the layer that a LoRA's key means, however the file's format spells its path.

kohya's format joins a path with _, which cannot be undone, so all paths are compared in that form.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from sdfast.models.family import SD15, SDXL, family_by_text_width, family_of_unet

NETWORKS = ("unet", "text_encoder", "text_encoder_2")

Place = tuple[str, str]  # a network's name in the pipeline, and a layer's path in that network

_PEFT = "(?:base_model_model_)?"
_PREFIXES = {  # the first that matches decides
    "text_encoder_2": re.compile(
        f"(?:lora_te2|text_encoder_2|text_encoders_clip_g_transformer)_{_PEFT}(?:text_model_)?"
    ),
    "text_encoder": re.compile(
        f"(?:(?:lora_te1?|text_encoder|text_encoders_clip_l_transformer)_)?{_PEFT}(?:text_model_)?(?=encoder_|final_)"
    ),
    "unet": re.compile(f"(?:(?:lora_unet|lycoris|unet|(?:model_)?diffusion_model)_)?{_PEFT}"),
}
_ORIGINAL_BLOCK = re.compile(r"(?:(?:in|out)put_blocks_\d+|middle_block|time_embed|label_emb_0|out)_\d+")
_ENDINGS = {
    # The original layout's
    "in_layers_0": "norm1",
    "in_layers_2": "conv1",
    "out_layers_0": "norm2",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
    "op": "conv",
    # Those of diffusers before it used PEFT
    **{f"self_attn_to_{name}": f"self_attn_{name}_proj" for name in ("q", "k", "v", "out")},
    "to_out": "to_out_0",
}
_ENDING = re.compile(f"(?<=_)(?:{'|'.join(_ENDINGS)})$")
_READS_TEXT = re.compile(r"_attn2_(?:processor_)?to_[kv]_(?:lora_down|lora_A|hada_w1_b)")
_OWN_LAYERS = {  # those that only one family has
    SDXL.name: re.compile(
        r"^lora_te2|^text_encoder_2|(?:attentions_\d|block(?:s_\d+)?_1)_transformer_blocks_[1-9]"
    ),
    SD15.name: re.compile(r"down_blocks_0_attentions|up_blocks_[23]_attentions|input_blocks_[12]_1_"),
}


def family_of_lora(shapes: Mapping[str, Sequence[int]]) -> str | None:
    """The name of the family that a LoRA was made for, if its tensors tell."""
    joined = {key.replace(".", "_"): shape for key, shape in shapes.items()}
    by_width = (
        family_by_text_width(shape[-1]) for key, shape in joined.items() if shape and _READS_TEXT.search(key)
    )
    by_layer = (name for name, layers in _OWN_LAYERS.items() if any(map(layers.search, joined)))
    return next(filter(None, by_width), None) or next(by_layer, None)


class LayerNames:
    def __init__(self, places: Iterable[Place], unet: Any) -> None:
        self._places = {
            (network, path.removeprefix("text_model.").replace(".", "_")): (network, path)
            for network, path in places
        }
        self._blocks, self.family = dict(_original_blocks(unet)), family_of_unet(unet.config)

    def find(self, name: str) -> Place | None:
        name = name.replace(".", "_").replace("_processor_", "_")
        network, prefix = next((key, match) for key, rule in _PREFIXES.items() if (match := rule.match(name)))
        path = name[prefix.end() :]
        if block := _ORIGINAL_BLOCK.match(path):
            path = self._blocks.get(block[0], block[0]) + path[block.end() :]
        return self._places.get((network, _ENDING.sub(lambda ending: _ENDINGS[ending[0]], path)))


def _original_blocks(unet: Any) -> Iterator[tuple[str, str]]:
    """Each block's name in the original layout and in diffusers'.

    The original numbers its blocks straight through, so the names depend on the UNet's depth at each level.
    """
    yield from {"input_blocks_0_0": "conv_in", "out_0": "conv_norm_out", "out_2": "conv_out"}.items()
    for original, name in (("time_embed", "time_embedding"), ("label_emb_0", "add_embedding")):
        yield from {f"{original}_0": f"{name}_linear_1", f"{original}_2": f"{name}_linear_2"}.items()
    for slot, name in enumerate(("resnets_0", "attentions_0", "resnets_1")):
        yield f"middle_block_{slot}", f"mid_block_{name}"
    for original, side, numbers in (("input_blocks", "down", count(1)), ("output_blocks", "up", count())):
        for level, stage in enumerate(getattr(unet, f"{side}_blocks")):
            kinds = ["resnets", "attentions"] if hasattr(stage, "attentions") else ["resnets"]
            blocks = [[f"{kind}_{index}" for kind in kinds] for index in range(len(stage.resnets))]
            if getattr(stage, "downsamplers", None):
                blocks.append(["downsamplers_0"])
            if getattr(stage, "upsamplers", None):
                blocks[-1].append("upsamplers_0")
            for block, number in zip(blocks, numbers, strict=False):
                for slot, name in enumerate(block):
                    yield f"{original}_{number}_{slot}", f"{side}_blocks_{level}_{name}"
