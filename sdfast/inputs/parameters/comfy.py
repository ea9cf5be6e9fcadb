"""The settings in the graph that ComfyUI stores as a PNG's `prompt` text."""

from collections import deque
from pathlib import PureWindowsPath
from typing import Any

Node = dict[str, Any]  # `class_type`, and `inputs`, each a value or a link: [node's id, its output]

_SETTINGS = ("seed", "noise_seed", "steps", "cfg", "sampler_name", "scheduler")
_VALUES = ("value", "text", "string", "prompt", "seed", "int", "float", "number")  # of a node that holds one
_CONDITIONINGS = ("conditioning", "conditioning_to", "conditioning_1", "conditioning_2")
_LATENTS = ("latent_image", "samples", "samples_to", "pixels")  # the inputs that hand on the picture itself
_REGIONS = ("ConditioningSetArea", "ConditioningSetMask")  # how the names of such nodes begin
_FILES = ("lora_name", "control_net_name", "vae_name")
_PLAIN_NODES = {
    *("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced", "KSamplerSelect"),
    *("BasicScheduler", "RandomNoise", "CFGGuider", "CheckpointLoaderSimple", "CLIPSetLastLayer"),
    *("CLIPTextEncode", "EmptyLatentImage", "VAEDecode", "SaveImage", "PreviewImage"),
}
_MAX_NODES, _MAX_PASSES = 1000, 20


def read_graph(graph: dict[str, Any]) -> dict[str, Any]:
    """The settings of the first pass, by ComfyUI's names, and as `nodes` whatever else the graph does."""
    nodes = {
        key: node
        for key, node in list(graph.items())[:_MAX_NODES]
        if isinstance(node, dict) and isinstance(node.get("inputs"), dict)
    }
    passes = [key for key, node in nodes.items() if "latent_image" in node["inputs"]]
    if not passes:
        return {}
    # A later pass has the first among its sources.
    first = min((_upstream(nodes, key) for key in passes[:_MAX_PASSES]), key=len)
    nearest = {name: value for node in reversed(first) for name, value in node["inputs"].items()}

    found = {name: _value(nodes, name, nearest[name]) for name in _SETTINGS if name in nearest}
    found |= _size(nodes, first[0])
    found |= {
        side: _prompt(nodes, side, nearest[side]) for side in ("positive", "negative") if side in nearest
    }
    if isinstance(layer := nearest.get("stop_at_clip_layer"), int):
        found["clip_skip"] = -layer
    if isinstance(name := nearest.get("ckpt_name"), str):
        found["model"] = PureWindowsPath(name).stem
    if nearest.get("denoise", 1) != 1:
        found["denoise"] = _value(nodes, "denoise", nearest["denoise"])
    if len(passes) > 1:
        found["later passes"] = len(passes) - 1
    if others := [_title(node) for node in nodes.values() if str(node.get("class_type")) not in _PLAIN_NODES]:
        found["nodes"] = ", ".join(dict.fromkeys(others))
    return found


def _source(nodes: dict[str, Node], link: Any) -> str | None:
    return str(link[0]) if isinstance(link, list) and link and str(link[0]) in nodes else None


def _upstream(nodes: dict[str, Node], start: str) -> list[Node]:
    """A node and all that feeds it, nearest first."""
    keys, seen = [start], {start}
    for key in keys:
        for link in nodes[key]["inputs"].values():
            if (source := _source(nodes, link)) and source not in seen:
                keys.append(source)
                seen.add(source)
    return [nodes[key] for key in keys]


def _value(nodes: dict[str, Node], name: str, value: Any) -> Any:
    """None for a value that the graph computes."""
    for _ in nodes:  # a longer way is a loop
        if not (source := _source(nodes, value)):
            break
        inputs = nodes[source]["inputs"]
        value = next((inputs[key] for key in (name, *_VALUES) if key in inputs), None)
    return None if isinstance(value, list) else value


def _size(nodes: dict[str, Node], sampler: Node) -> dict[str, Any]:
    """That of the latents which it starts from. Regions and SDXL's prompts have a width and a height too."""
    inputs = sampler["inputs"]
    for _ in nodes:
        source = _source(nodes, next((inputs[key] for key in _LATENTS if key in inputs), None))
        if not source or "scale_by" in (inputs := nodes[source]["inputs"]):
            break
        if inputs.keys() >= {"width", "height"}:
            return {side: _value(nodes, side, inputs[side]) for side in ("width", "height")}
    return {}


def _prompt(nodes: dict[str, Node], side: str, link: Any) -> Any:
    """The text at the start of a chain of conditionings: the whole picture's before a region's."""
    links, seen = deque([link]), set()
    while links:
        if not (source := _source(nodes, links.popleft())) or source in seen:
            continue
        seen.add(source)
        kind, inputs = str(nodes[source].get("class_type")), nodes[source]["inputs"]
        if kind == "ConditioningZeroOut":
            return ""
        if name := next((key for key in ("text", "text_g") if key in inputs), None):
            return _value(nodes, name, inputs[name])
        sources = [inputs[key] for key in (side, *_CONDITIONINGS) if key in inputs]
        if kind.startswith(_REGIONS):
            links.extend(sources)
        else:
            links.extendleft(reversed(sources))
    return None


def _title(node: Node) -> str:
    files = [PureWindowsPath(str(node["inputs"][name])).stem for name in _FILES if name in node["inputs"]]
    return " ".join([str(node.get("class_type")), *files])
