"""Nodes for the tests, which ComfyUI's server loads as a custom node."""

import json
import sys
from collections import Counter
from functools import cache

import comfy.cldm.cldm
import comfy.controlnet
import comfy.utils
import folder_paths
import torch
from comfy import model_management
from comfy.ldm.modules.attention import optimized_attention
from comfy.ldm.modules.diffusionmodules import model, openaimodel

CALLS = Counter()


def node(inputs, *outputs):
    def make(function):
        members = {
            "INPUT_TYPES": classmethod(lambda _: {"required": {n: (kind,) for n, kind in inputs.items()}}),
            "run": lambda _, **values: function(**values),
        }
        members |= {
            "RETURN_TYPES": outputs,
            "OUTPUT_NODE": not outputs,
            "FUNCTION": "run",
            "CATEGORY": "test",
        }
        return type(function.__name__, (), members)

    return make


@cache
def count_calls():
    """In ways that sdfast does not take for a node's changes."""
    from sdfast.networks import controlnet, unet, vae

    def count_theirs(layer, _):
        theirs = {comfy.cldm.cldm.ControlNet: "control", model.Encoder: "encode", model.Decoder: "decode"}
        if type(layer) in theirs:
            CALLS[f"their {theirs[type(layer)]}"] += 1

    def counted(method, name):
        return lambda *args, **kwargs: CALLS.update([name]) or method(*args, **kwargs)

    torch.nn.modules.module.register_module_forward_pre_hook(count_theirs)
    embed = openaimodel.timestep_embedding  # the UNet gives it options, and SDXL's sizes do not
    openaimodel.timestep_embedding = lambda *args, **options: (
        counted(embed, "their unet") if options else embed
    )(*args, **options)
    unet.UNet.encode = counted(unet.UNet.encode, "our unet")
    controlnet.ControlNet.encode = counted(controlnet.ControlNet.encode, "our control")
    vae.Encoder.forward = counted(vae.Encoder.forward, "our encode")
    vae.Decoder.forward = counted(vae.Decoder.forward, "our decode")


@node({"seed": "INT", "tokens": "INT", "width": "INT"}, "CONDITIONING")
def RandomText(seed, tokens, width):
    text = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(seed))
    return ([[text, {"pooled_output": text[:, 0, :1280]}]],)


@node({"sizes": "STRING"}, "CONTROL_NET")
def UnionLoader(sizes):
    """ComfyUI's own loader knows a Union ControlNet only at its full size."""
    network = comfy.cldm.cldm.ControlNet(
        **json.loads(sizes), hint_channels=3, union_controlnet_num_control_type=6
    )
    path = folder_paths.get_full_path("controlnet", "union.safetensors")
    network.load_state_dict(comfy.utils.load_torch_file(path))
    network.dtype = model_management.unet_dtype(supported_dtypes=[torch.float16, torch.float32])
    device = model_management.get_torch_device()
    return (comfy.controlnet.ControlNet(network.to(network.dtype), load_device=device),)


@node({"model": "MODEL", "weight": "FLOAT"}, "MODEL")
def Reference(model, weight):
    """Patches as IP-Adapter's nodes do, and depends on all that ComfyUI tells such a patch."""

    def attend(query, key, value, extra):
        _, _, height, width = extra["activations_shape"]
        mask = torch.linspace(0, 1, height)[:, None].expand(height, width).reshape(1, -1, 1).to(query)
        sides = query.new_tensor(extra["cond_or_uncond"]).repeat_interleave(
            len(query) // len(extra["cond_or_uncond"])
        )
        place = extra["block"][1] + extra["block_index"] + extra["transformer_index"] + extra["dim_head"] / 40
        gain = weight * place * extra["original_shape"][2] / (8 + extra["sigmas"][0])
        image = optimized_attention(query, key[:, :4], value[:, :4], extra["n_heads"])
        return optimized_attention(query, key, value, extra["n_heads"]) + image * mask * gain * (
            1 + sides[:, None, None]
        )

    patched = model.clone()
    for block in [
        ("input", 1),
        ("input", 4, 0),
        ("input", 7, 1),
        ("middle", 0),
        ("output", 1, 0),
        ("output", 3),
    ]:
        patched.set_model_attn2_replace(attend, *block)
    return (patched,)


@node({"images": "IMAGE", "path": "STRING"})
def Keep(images, path):
    torch.save(images, path)
    return ()


@node({"number": "INT"})
def Report(number):
    """The calls since the last report."""
    count_calls()
    calls, home = dict(CALLS), sys.modules["sdfast"].__file__
    CALLS.clear()
    return {"ui": {"report": [{"calls": calls, "home": home, "modules": sorted(sys.modules)}]}}


NODE_CLASS_MAPPINGS = {each.__name__: each for each in (RandomText, UnionLoader, Reference, Keep, Report)}
