"""ControlNets that are stored as their difference from a UNet, so that they suit any fine-tune."""

from typing import Any

from sdfast.models.lora.shifts import own_parameter
from sdfast.models.parts.checks import tensor_shapes
from sdfast.models.parts.networks import source_of


def complete(controlnet: Any, unet: Any) -> None:
    """If it was just loaded from such a file, adds the UNet's weights to the layers that both have."""
    source = source_of(controlnet)
    if not (source and source.file and "difference" in tensor_shapes(source.file)):
        return
    layers = dict(unet.named_modules())
    for name, weight in controlnet.named_parameters():
        path, _, role = name.rpartition(".")
        if path in layers:
            # An inpainting UNet's first layer has more inputs, of which the latents come first.
            base = own_parameter(layers[path], role)[tuple(map(slice, weight.shape))]
            weight.data = weight.data + base.to(weight.device)
