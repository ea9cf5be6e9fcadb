"""The stock pipeline that a set of components makes, and the ControlNets that it runs with."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
from torch import nn

from sdfast.models.family import family_of_unet


def make_pipeline(components: dict[str, Any], task: str = "") -> Any:
    """`task` is as in the names of diffusers' classes. The `controlnet` may be a list, even an empty one."""
    family, given = family_of_unet(components["unet"].config), components["controlnet"]
    steering = given if isinstance(given, list) else [given]
    union = any(isinstance(network, diffusers.ControlNetUnionModel) for network in steering)
    kind = getattr(
        diffusers, f"{family.pipeline}{'ControlNet' * bool(steering)}{'Union' * union}{task}Pipeline"
    )
    known, arguments = inspect.signature(kind).parameters, {**family.pipeline_options, **components}
    pipe = kind(**{name: value for name, value in arguments.items() if name in known})
    if "safety_checker" not in known:  # the engine runs it, not the pipeline
        pipe.safety_checker = components.get("safety_checker")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def networks(pipe: Any) -> list[nn.Module]:
    """All that its own calls may run."""
    parts = [*pipe.components.values(), getattr(pipe, "safety_checker", None)]
    return [part for part in dict.fromkeys(parts) if isinstance(part, nn.Module)]


def inpaints(pipe: Any) -> bool:
    """Whether its UNet reads a mask and the masked image, besides the latents."""
    return pipe.unet.config.in_channels > pipe.unet.config.out_channels


def own_controlnets(pipe: Any) -> list[Any]:
    controlnet = getattr(pipe, "controlnet", None)
    return [] if controlnet is None else list(getattr(controlnet, "nets", [controlnet]))


def controlnets(pipe: Any) -> list[Any]:
    """Its own, and then those that requests have added."""
    return own_controlnets(pipe) + getattr(pipe, "_added_controlnets", [])


def add_controlnet(pipe: Any, network: Any) -> int:
    """Returns its place. It is none of the pipeline's components, so `pipe(...)` works as before."""
    vars(pipe).setdefault("_added_controlnets", []).append(network)
    return len(controlnets(pipe)) - 1


def share_added_controlnets(pipe: Any, other: Any) -> None:
    other._added_controlnets = vars(pipe).setdefault("_added_controlnets", [])


@contextmanager
def configured(model: Any, **values: Any) -> Iterator[None]:
    """A model whose config has these values for a while."""
    config = model.config
    model.register_to_config(**values)
    try:
        yield
    finally:
        model._internal_dict = config
