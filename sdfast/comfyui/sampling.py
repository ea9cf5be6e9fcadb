"""A run of ComfyUI's sampler in which our UNet answers the calls of its own."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from comfy import model_management, sampler_helpers
from comfy.controlnet import ControlNet as ComfyControlNet
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key, get_wrappers_with_key
from torch import Tensor

from sdfast.comfyui import steps
from sdfast.comfyui.attention import current_options, patched_attentions
from sdfast.comfyui.control import FastControlNet, Pending
from sdfast.comfyui.inspection import KEY, check_options
from sdfast.comfyui.notices import tell_fallback
from sdfast.comfyui.packed import load_instead, packed_for
from sdfast.comfyui.reading import Skips
from sdfast.networks.unet import UNet
from sdfast.precision import Precision
from sdfast.readers.support import Unsupported, require


def accelerate_model(model: Any, precision: Precision) -> Any:
    """A clone. Nothing is read before it samples, so that later nodes' LoRAs and patches count too."""
    fast = model.clone()
    fast.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    fast.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, partial(_around_sampling, precision))
    return fast


def _around_sampling(precision: Precision, executor: Any, *args: Any, **kwargs: Any) -> Any:
    return sample(executor.class_obj, precision, partial(executor, *args, **kwargs))


def sample(guider: Any, precision: Precision, work: Callable[[], Any]) -> Any:
    """Does the `work` of a guider's `outer_sample`. Its `model_options` are a copy, made for this run."""
    options = guider.model_options.setdefault("transformer_options", {})
    if get_wrappers_with_key(WrappersMP.PREPARE_SAMPLING, KEY, options):
        return work()  # a node has begun the run, and its precision counts before the switch's
    with ExitStack() as ending:
        add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, KEY, partial(_prepare, precision, ending), options)
        return work()


def _prepare(
    precision: Precision, ending: ExitStack, executor: Any, model: Any, shape: Any, conds: Any, **options: Any
) -> Any:
    """In the place of ComfyUI's loading of the model, and of all others that the run needs."""
    try:
        run = Run(model, precision, shape, conds, options["model_options"])
        others = run.load(conds)
    except Unsupported as error:
        tell_fallback("UNet", error)
    else:
        run.take_over(options["model_options"]["transformer_options"], ending)
        return model.model, conds, others
    return executor(model, shape, conds, **options)


class Run:
    def __init__(self, model: Any, precision: Precision, shape: Any, conds: Any, model_options: Any) -> None:
        options = model_options["transformer_options"]
        check_options(options)
        _check_conditioning(conds, model_options)
        model.unpatch_model(unpatch_weights=False)  # the objects that another clone has put in
        self._model, self._packed = model, packed_for(model, "diffusion_model")
        self._unet = model.model.diffusion_model
        self._hosted = patched_attentions(self._unet, self._packed.reading, options)
        self._working, self._least_working = sampler_helpers.estimate_memory(model, shape, conds)
        self._alike = self._own_copy_loaded = False
        dtype = model.get_model_object("manual_cast_dtype") or model.model_dtype()
        self._packed.prepare(model, dtype, precision, working=self._least_working, hosted=self._hosted)

    def load(self, conds: Any) -> list[Any]:
        """Returns the other models. ComfyUI's own UNet stays where it is, and leaves if room is needed."""
        model, packed = self._model, self._packed
        load = partial(
            model_management.load_models_gpu,
            memory_required=self._working,
            minimum_memory_required=self._least_working,
        )
        if not packed.networks:
            load([packed])  # before the ControlNets, which gain less from the room
            require(packed.networks, packed.why_empty)
        others, _ = sampler_helpers.get_additional_models(conds, model.model_dtype())
        load([packed, *others, *model.model_patches_models()])
        # What ComfyUI's loading does apart from the weights.
        model.model_patches_to(model.load_device)
        model.model_patches_to(model.model_dtype())
        model.patch_model(load_weights=False)
        model.model.model_sampling.to(model.load_device)  # or each step would wait to send it its sigma
        return others

    def take_over(self, options: dict[str, Any], ending: ExitStack) -> None:
        add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, KEY, self._around_batches, options)
        add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, KEY, self._around_unet, options)
        # Any way into ComfyUI's own UNet begins with this layer, even one that passes our wrappers by.
        ending.enter_context(self._unet.time_embed.register_forward_pre_hook(self._load_own_copy))
        ending.callback(self._packed.card.end_run)

    def _load_own_copy(self, *_: Any) -> None:
        if not (self._own_copy_loaded and self._model in model_management.loaded_models()):
            load_instead(self._model, self._packed, self._least_working)
            self._own_copy_loaded = True

    def _around_batches(self, executor: Any, model: Any, conds: Any, x: Tensor, *rest: Any) -> Any:
        if self._model.object_patches and not self._model.object_patches_backup:
            self._model.patch_model(load_weights=False)  # unloading ComfyUI's copy has taken them out
        entries = [entry for cond in conds for entry in cond or ()]
        whole = not any("area" in each or "c_concat" in each["model_conds"] for each in entries)
        self._alike = whole and len(x) == 1
        try:
            return executor(model, conds, x, *rest)
        finally:
            self._alike = False

    def _around_unet(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        try:
            with self._packed.guarded():
                return self._predict(*args)
        except Unsupported as reason:
            tell_fallback("UNet", reason)
        return executor(*args, **kwargs)

    def _predict(
        self, x: Tensor, timesteps: Tensor, text: Any, y: Tensor | None, control: Any, options: dict[str, Any]
    ) -> Tensor:
        check_options(options)  # a sampler may add patches to some of its calls, as PAG does
        hosted = patched_attentions(self._unet, self._packed.reading, options)
        require(hosted == self._hosted, "a node changes its cross-attention patches during the run")
        (unet,), skips = self._packed.loaded(), self._packed.reading.skips
        usual = isinstance(text, Tensor) and len(text) == len(x) and x.dtype == unet.dtype
        require(usual and (y is None) == (unet.add_embedding is None), "it is called with unusual inputs")
        controls, control = _split_controls(unet, skips, control)
        residuals = _residuals(skips, x, control)
        inputs = {"latents": x, "timesteps": timesteps, "text": text, "added": {} if y is None else {"y": y}}
        token = current_options.set(options | {"original_shape": list(x.shape)})
        try:
            return steps.predict(unet, inputs, controls, residuals, self._alike)
        finally:
            current_options.reset(token)


def _check_conditioning(conds: Mapping[str, Any], model_options: Mapping[str, Any]) -> None:
    require("registered_hooks" not in model_options, "its conditioning has hooks")
    for entry in (entry for cond in conds.values() for entry in cond):
        require(not entry.get("hooks"), "its conditioning has hooks")
        require("gligen" not in entry, "its conditioning uses GLIGEN")
        control = entry.get("control")
        while control is not None:
            # Others read the UNet's weights, or steer it in ways of their own.
            kind = type(control)
            require(kind in (ComfyControlNet, FastControlNet), f"a {kind.__name__} steers it")
            control = control.previous_controlnet


def _split_controls(unet: UNet, skips: Skips, control: Any) -> tuple[list[steps.Control], Any]:
    """The last ControlNets, as far as they can run in the UNet's graph, and the residuals of the others."""
    joined: list[steps.Control] = []
    while isinstance(control, Pending) and control.control.only_scales:
        try:
            step = control.control.on_network(control.arguments, control.control.strength)
        except Unsupported:
            break
        if step.network.ops is not unet.ops or control.control.skips != skips:
            break
        joined.insert(0, step)
        control = control.previous
    return joined, control


def _residuals(skips: Skips, x: Tensor, control: Mapping[str, Any] | None) -> list[Tensor]:
    if control is None:
        return []
    residuals = [*control.get("output", ()), *control.get("middle", ())]
    shapes = [(len(x), channels, *(-(-side // shrink) for side in x.shape[2:])) for channels, shrink in skips]
    fit = [each is not None and each.shape for each in residuals] == shapes
    require(fit and not control.get("input"), "its ControlNet's residuals do not match its skip connections")
    return [each.to(x.dtype) for each in residuals]
