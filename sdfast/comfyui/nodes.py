"""The nodes as ComfyUI lists them."""

from typing import Any, get_args

from sdfast.comfyui.control import accelerate_control
from sdfast.comfyui.sampling import accelerate_model
from sdfast.comfyui.vae import accelerate_vae
from sdfast.precision import Precision, checked_precision

_PRECISION = (
    list(get_args(Precision)),
    {"tooltip": "exact gives ComfyUI's own picture but for rounding. fast rounds more, where the GPU gains."},
)


class _Node:
    CATEGORY, FUNCTION = "sdfast", "accelerate"


class SdfastModel(_Node):
    DESCRIPTION = "Runs an SD 1.5 or SDXL model on sdfast's kernels. LoRAs may come before or after it."
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "precision": _PRECISION}}

    def accelerate(self, model: Any, precision: str) -> tuple[Any]:
        return (accelerate_model(model, checked_precision(precision)),)


class SdfastControlNet(_Node):
    DESCRIPTION = "Runs a ControlNet on sdfast's kernels. It goes between the loader and Apply ControlNet."
    RETURN_TYPES = ("CONTROL_NET",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"control_net": ("CONTROL_NET",), "precision": _PRECISION}}

    def accelerate(self, control_net: Any, precision: str) -> tuple[Any]:
        return (accelerate_control(control_net, checked_precision(precision)),)


class SdfastVAE(_Node):
    DESCRIPTION = "Encodes and decodes on sdfast's kernels. It is always exact: more rounding would show."
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def accelerate(self, vae: Any) -> tuple[Any]:
        return (accelerate_vae(vae),)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (SdfastModel, SdfastControlNet, SdfastVAE)}
NODE_DISPLAY_NAME_MAPPINGS = {name: f"sdfast {name.removeprefix('Sdfast')}" for name in NODE_CLASS_MAPPINGS}
