"""From a model's name to a stock pipeline on its device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from diffusers import StableDiffusionControlNetPipeline

from sdfast.errors import SdfastError
from sdfast.models.random import random_pipeline


@dataclass
class Model:
    """A stock pipeline, and what front ends need to know about it."""

    pipe: StableDiffusionControlNetPipeline
    name: str = "custom"
    defaults: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    controlnet_name: str = "custom"
    low_memory: bool = False

    def set_loras(self, loras: Sequence[str]) -> None:
        """Replace the LoRAs with these files."""
        self.pipe.unload_lora_weights()
        names = [f"lora{i}" for i in range(len(loras))]
        for name, lora in zip(names, loras, strict=True):
            self.pipe.load_lora_weights(lora, adapter_name=name, use_safetensors=True)
        if names:
            self.pipe.set_adapters(names)


def load_model(
    name: str | Path = "sd15",
    *,
    preset: str | None = None,
    controlnet: str | Path | None = None,
    vae: str | Path | None = None,
    loras: Sequence[str] = (),
    config: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    low_memory: bool = False,
    safety_checker: bool = False,
) -> Model:
    """Load `sd15-random`, or a diffusers folder that includes its ControlNet."""
    if preset or controlnet or vae or config or safety_checker:
        raise SdfastError("presets, configs and separate model parts are not supported yet")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.float16)
    if name == "sd15-random":
        notice = "sd15-random has random weights: its pictures are noise, good only for timing and parity."
        pipe = random_pipeline("sd15", device, dtype)
        model = Model(pipe, "sd15-random", notices=[notice], controlnet_name="random")
    else:
        pipe = StableDiffusionControlNetPipeline.from_pretrained(name, dtype=dtype, use_safetensors=True)
        pipe.to(device).set_progress_bar_config(disable=True)
        model = Model(pipe, Path(name).name, controlnet_name=Path(name).name)
    model.low_memory = low_memory
    if loras:
        model.set_loras(loras)
    return model
