"""Accelerates every workflow, for programs such as Krita AI that build their own."""

import os
from functools import partial, wraps
from typing import Any

from comfy.samplers import CFGGuider
from comfy.sd import VAE

from sdfast.comfyui import vae
from sdfast.comfyui.control import FastControlNet, accelerate_control
from sdfast.comfyui.notices import log, tell
from sdfast.comfyui.sampling import sample
from sdfast.errors import SdfastError
from sdfast.precision import Precision, checked_precision

VARIABLE = "SDFAST_COMFYUI"


def apply_switch() -> None:
    """If the environment names a precision."""
    if (setting := os.environ.get(VARIABLE, "").strip()).lower() in ("", "off"):
        return
    try:
        accelerate_everything(checked_precision(setting))
    except SdfastError:
        tell(f"{VARIABLE} should be exact, fast or off, not {setting!r}, so only the nodes accelerate")


def accelerate_everything(precision: Precision) -> None:
    """ComfyUI has no hook for all models, so this wraps the methods of every sampler and VAE."""
    outer_sample = CFGGuider.outer_sample

    @wraps(outer_sample)
    def accelerated(guider: Any, *args: Any, **kwargs: Any) -> Any:
        if not guider.model_patcher.get_additional_models():  # such as its copies on other GPUs
            _accelerate_controls(guider.conds, precision)
        return sample(guider, precision, partial(outer_sample, guider, *args, **kwargs))

    CFGGuider.outer_sample = accelerated
    for name in vae.METHODS:
        setattr(VAE, name, vae.on_kernels(getattr(VAE, name)))
    log.info("sdfast: accelerating every workflow, in %s precision", precision)


def _accelerate_controls(conds: dict[str, list[dict[str, Any]]], precision: Precision) -> None:
    """The entries are the run's own copies. Those that share a ControlNet still do, and so share a batch."""
    copies: dict[Any, Any] = {}
    for entry in (entry for cond in conds.values() for entry in cond):
        if "control" in entry:
            entry["control"] = _accelerate_chain(entry["control"], precision, copies)


def _accelerate_chain(control: Any, precision: Precision, copies: dict[Any, Any]) -> Any:
    if control is not None and control not in copies:
        wanted = control.precision if isinstance(control, FastControlNet) else precision
        copies[control] = fast = accelerate_control(control, wanted)
        if fast is not control:
            fast.set_previous_controlnet(_accelerate_chain(control.previous_controlnet, precision, copies))
    return copies.get(control)
