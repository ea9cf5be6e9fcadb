"""The flags that several commands share.

A command decorated with `@shared_flags` gets the flags of `Request` for its parameter of type `RequestFlags`,
and those that choose a model and a backend for its parameter of type `ModelFlags`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer

from sdfast.inputs.request import PICTURES, Request, limits
from sdfast.precision import Precision

if TYPE_CHECKING:
    from sdfast.engine import Engine

_BY_MODEL = ("size", "sampler", "steps", "guidance")  # SDXL and the presets have other defaults for these


class RequestFlags(dict[str, Any]):
    """The fields of `Request` that were given as flags, as typed: `Request` itself validates them."""


def _flag(name: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help, metavar=metavar, show_default=False)


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    """Which model to load, and what to run it on."""

    model: Annotated[
        str | None,
        _flag("--model", "A name, hub id, diffusers folder or .safetensors file. Default: sd15.", "MODEL"),
    ] = None
    preset: Annotated[
        str | None,
        _flag("--preset", "quality, live, hyper, one-step, lightning (SDXL), or one from --config.", "NAME"),
    ] = None
    config: Annotated[Path | None, _flag("--config", "Your own models and presets, in TOML.", "FILE")] = None
    models: Annotated[
        Path | None, _flag("--models", "Your AUTOMATIC1111 or ComfyUI folder, to name its files.", "DIR")
    ] = None
    controlnet: Annotated[str | None, _flag("--controlnet", "Another ControlNet.", "MODEL")] = None
    vae: Annotated[str | None, _flag("--vae", "Another VAE.", "MODEL")] = None
    lora: Annotated[list[str] | None, _flag("--lora", "A LoRA; repeat for more.", "FILE[:WEIGHT]")] = None
    prediction: Annotated[
        str | None, _flag("--prediction", "epsilon, v or v-zero-snr, if the model does not say.", "TYPE")
    ] = None
    device: Annotated[
        str | None, _flag("--device", "cuda, cuda:1, mps or cpu. Default: the fastest.", "DEVICE")
    ] = None
    dtype: Annotated[
        str | None, _flag("--dtype", "fp16, bf16 or fp32. Default: fp16; fp32 on a CPU or GTX 16.", "DTYPE")
    ] = None
    low_memory: Annotated[bool, _flag("--low-memory", "Fit a 4 GB card, or SDXL an 8 GB one.")] = False
    safety_checker: Annotated[bool, _flag("--safety-checker", "Withhold explicit pictures.")] = False
    backend: Annotated[
        str | None, _flag("--backend", "What runs the operations. Default: the device's best.", "NAME")
    ] = None
    force_kernels: Annotated[
        bool, _flag("--force-kernels", "Use sdfast's kernels even where the vendor's are faster.")
    ] = False

    def __post_init__(self) -> None:
        if self.backend == "opencl" and self.device is None:  # its activations pass through the host anyway
            object.__setattr__(self, "device", "cpu")

    @property
    def options(self) -> dict[str, Any]:
        """The flags but for the model's name, as the keywords of `Engine.load`."""
        flags = dataclasses.asdict(self)
        del flags["model"]
        renamed = {"loras": flags.pop("lora") or (), "force": flags.pop("force_kernels")}
        return flags | renamed

    def load(self, precision: Precision | None = None) -> "Engine":
        """Load the model that the flags describe."""
        from sdfast.engine import Engine

        return Engine.load(self.model or "sd15", precision=precision, **self.options)


Switch = Literal["on", "off"]
KernelsFlag = Annotated[
    Switch, typer.Option(case_sensitive=False, help="off runs the stock diffusers pipeline instead.")
]

MetadataFlag = Annotated[
    bool,
    typer.Option(
        "--metadata/--no-metadata", help="Store the prompt, the settings and the sketch in each picture."
    ),
]


def shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer a command's `RequestFlags` and `ModelFlags` parameters as the flags that they stand for."""
    groups: dict[type, list[inspect.Parameter]] = {
        RequestFlags: [_request_flag(name) for name in Request.model_fields if name != "scribble"],
        ModelFlags: list(inspect.signature(ModelFlags).parameters.values()),
    }
    own = inspect.signature(command, eval_str=True).parameters.values()

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        arguments = {}
        for parameter in own:
            if parameter.annotation in (RequestFlags, ModelFlags):
                given = {flag.name: flags[flag.name] for flag in groups[parameter.annotation]}
                arguments[parameter.name] = parameter.annotation(
                    **{name: value for name, value in given.items() if value is not None}
                )
            else:
                arguments[parameter.name] = flags[parameter.name]
        command(**arguments)

    shown = [
        flag.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in own
        for flag in groups.get(parameter.annotation, [parameter])
    ]
    run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in shown}
    return run


def _request_flag(name: str) -> inspect.Parameter:
    field, flag = Request.model_fields[name], name.replace("_", "-")
    help, metavar = field.description or "", "TEXT"
    if bounds := limits(name):
        help, metavar = f"{help} From {bounds[0]} to {bounds[1]}.", "N"
    elif name in PICTURES:
        metavar = "FILE"
    elif name == "size":
        metavar = "N|WxH"
    elif name == "extend":
        metavar = "N|SIDE=N,..."
    elif get_origin(field.annotation) is Literal:
        help, metavar = f"{help} One of {', '.join(get_args(field.annotation))}.", "NAME"
    if field.annotation is bool:
        annotation: Any = Annotated[bool | None, _flag(f"--{flag}/--no-{flag}", help)]
    elif name == "controls":
        annotation = Annotated[
            list[str] | None, _flag("--control", f"{help} Repeat for more.", "KEY=VALUE,...")
        ]
    else:
        others = ", or the model's own" * (name in _BY_MODEL)
        default = f" Default: {field.default}{others}." if field.default not in ("", None) else ""
        annotation = Annotated[str | None, _flag(f"--{flag}", help + default, metavar)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
