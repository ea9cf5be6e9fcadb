"""A ControlNet on our network. ComfyUI still fits its hint, and decides in which steps it steers."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from comfy.controlnet import ControlNet as ComfyControlNet
from comfy.controlnet import StrengthType
from comfy.model_management import loaded_models
from comfy.patcher_extension import WrappersMP, get_wrappers_with_key
from torch import Tensor

from sdfast.comfyui.inspection import KEY
from sdfast.comfyui.notices import tell_fallback
from sdfast.comfyui.packed import Packed, load_instead, packed_for
from sdfast.comfyui.reading import Skips
from sdfast.comfyui.steps import Control, embed_hint, residuals_of
from sdfast.networks.controlnet import UnionControlNet
from sdfast.precision import Precision
from sdfast.readers.support import Unsupported, require


def accelerate_control(control: Any, precision: Precision) -> Any:
    """A copy, unless it is of a kind that only ComfyUI runs."""
    if type(control) not in (ComfyControlNet, FastControlNet):
        tell_fallback("ControlNet", f"it is a {type(control).__name__}, which sdfast has no network for")
        return control
    fast = ComfyControlNet.copy(control).set_previous_controlnet(control.previous_controlnet)
    fast.__class__, fast.precision = FastControlNet, precision
    return fast


class FastControlNet(ComfyControlNet):
    precision: Precision
    control_model: Any
    timestep_range: Any
    _packed: Packed | None = None
    _own_copy_loaded = False
    _embedded: tuple[Tensor, Tensor] | None = None  # a hint, and what the network makes of it

    def copy(self) -> Any:
        return accelerate_control(self, self.precision).set_previous_controlnet(None)

    def get_models(self) -> list[Any]:
        """Ours in the place of ComfyUI's, which then need not be on the GPU."""
        source, models = self.control_model_wrapped, super().get_models()
        try:
            self._packed = packed_for(source)
            self._packed.prepare(source, self.manual_cast_dtype or self.control_model.dtype, self.precision)
        except Unsupported as reason:
            tell_fallback("ControlNet", reason)
            self._packed = None
        self._own_copy_loaded = self._packed is None
        return [*models[:-1], self._packed or source]

    def pre_run(self, model: Any, percent_to_timestep_function: Any) -> None:
        super().pre_run(model, percent_to_timestep_function)
        self._embedded = None
        if self._packed and self.timestep_percent_range == (0, 1):
            self.timestep_range = None  # to compare a timestep with it would wait for the GPU at every step
        if self._packed and not self._packed.networks:
            self._load_own_copy(self._packed.why_empty)

    def cleanup(self) -> None:
        if self._packed:
            self._packed.card.end_run()
        self._embedded = None
        super().cleanup()

    def get_control(self, x: Tensor, t: Tensor, cond: Any, batched: int, options: dict[str, Any]) -> Any:
        if self._packed is None:
            return super().get_control(x, t, cond, batched, options)
        model, self.control_model = self.control_model, _Deferring(self, self.control_model.dtype)
        try:
            control = super().get_control(x, t, cond, batched, options)
        finally:
            self.control_model = model
        ours_follows = get_wrappers_with_key(WrappersMP.DIFFUSION_MODEL, KEY, options)
        return control if ours_follows or control is None else dict(control)

    def control_merge(self, control: Any, control_prev: Any, output_dtype: Any) -> Any:
        if not isinstance(control, Pending):
            return super().control_merge(control, control_prev, output_dtype)
        control.previous = control_prev
        return control

    @property
    def skips(self) -> Skips:
        return self._packed.reading.skips if self._packed else ()

    @property
    def only_scales(self) -> bool:
        """Whether all that ComfyUI does to its residuals is to multiply them by the strength."""
        return self.strength_type == StrengthType.CONSTANT and not self.global_average_pooling

    def on_network(self, arguments: Mapping[str, Any], strength: float) -> Control:
        """From the arguments of a call of ComfyUI's model."""
        assert self._packed is not None
        (network,), x = self._packed.loaded(), arguments["x"]
        added, modes = {}, tuple[int, ...]()
        if network.add_embedding:
            require(arguments.get("y") is not None, "it is for another family of models")
            added["y"] = arguments["y"]
        if isinstance(network, UnionControlNet):
            modes = tuple(arguments.get("control_type", ()))
            known = len(modes) <= 1 and all(0 <= mode < len(network.control_types) for mode in modes)
            require(known, f"it has no mode {modes}")
            added["control_type"] = network.control_types[modes[0]] if modes else network.control_types[0] * 0
        if self._embedded is None or self._embedded[0] is not arguments["hint"]:
            with self._packed.guarded():
                self._embedded = arguments["hint"], embed_hint(network, arguments["hint"], modes)
        inputs = {"latents": x, "timesteps": arguments["timesteps"], "text": arguments["context"]}
        scales = x.new_full((len(network.outputs), len(x)), strength, dtype=torch.float32)
        return Control(network, inputs | {"added": added, "hint": self._embedded[1], "scales": scales})

    def residuals(self, arguments: Mapping[str, Any]) -> dict[str, list[Tensor]]:
        """What ComfyUI's model returns."""
        assert self._packed is not None
        try:
            with self._packed.guarded():
                *outputs, middle = residuals_of(self.on_network(arguments, 1))
            return {"middle": [middle], "output": outputs}
        except Unsupported as error:
            reason = str(error)
        self._load_own_copy(reason)
        return self.control_model_wrapped.model(**arguments)

    def _load_own_copy(self, reason: str) -> None:
        tell_fallback("ControlNet", reason)
        if not (self._own_copy_loaded and self.control_model_wrapped in loaded_models()):
            load_instead(self.control_model_wrapped, self._packed)
            self._own_copy_loaded = True


class _Deferring:
    """Stands in for the model while ComfyUI prepares its arguments."""

    def __init__(self, control: FastControlNet, dtype: torch.dtype) -> None:
        self._control, self.dtype = control, dtype

    def __call__(self, **arguments: Any) -> "Pending":
        return Pending(self._control, arguments)


class Pending(Mapping[str, list[Tensor]]):
    """Residuals that are computed when they are read. Our UNet instead runs their network beside itself."""

    def __init__(self, control: FastControlNet, arguments: Mapping[str, Any]) -> None:
        self.control, self.arguments = control, arguments
        self.previous: Mapping[str, list[Tensor]] | None = None  # of the ControlNets before it

    @cached_property
    def _residuals(self) -> dict[str, list[Tensor]]:
        return self.control.control_merge(self.control.residuals(self.arguments), self.previous, None)

    def __getitem__(self, place: str) -> list[Tensor]:
        return self._residuals[place]

    def __iter__(self) -> Iterator[str]:
        return iter(self._residuals)

    def __len__(self) -> int:
        return len(self._residuals)
