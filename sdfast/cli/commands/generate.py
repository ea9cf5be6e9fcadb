"""`sdfast generate`: one request to one or more pictures."""

import dataclasses
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from sdfast.cli.options import KernelsFlag, MetadataFlag, ModelFlags, RequestFlags, shared_flags
from sdfast.errors import SdfastError
from sdfast.inputs.files.writing import check_writable
from sdfast.inputs.legacy import pictures_have_changed
from sdfast.inputs.parameters.origins import Origin
from sdfast.inputs.parameters.png import picture_texts
from sdfast.inputs.parameters.recall import Recalled, recall
from sdfast.inputs.parameters.saving import format_of, save_picture
from sdfast.inputs.pictures.images import read_pixels
from sdfast.inputs.prompts.syntax import check_prompts
from sdfast.inputs.request import Request, format_size, overlay
from sdfast.terminal import printable

if TYPE_CHECKING:
    from sdfast.engine import Engine, Result


def register(app: typer.Typer) -> None:
    app.command()(generate)


@shared_flags
def generate(
    *,
    scribble: Annotated[
        Path | None, typer.Argument(metavar="SCRIBBLE", help=Request.model_fields["scribble"].description)
    ] = None,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .png, .jpg or .webp. Several are OUT-1.png, OUT-2.png...",
        ),
    ],
    settings: RequestFlags,
    earlier: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Reuse a picture's settings and scribble; flags win."),
    ] = None,
    save_control: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save the strokes that the model saw.")
    ] = None,
    metadata: MetadataFlag = True,
    kernels: KernelsFlag = "on",
    model: ModelFlags,
) -> None:
    """Turn a prompt, a scribble or a painting into a picture."""
    recalled = recall(earlier, with_scribble=scribble is None) if earlier else Recalled({}, {})
    if recalled is None:
        raise SdfastError(f"{earlier} carries no generation parameters")
    fields = dict(recalled.fields)
    if scribble:
        fields.pop("ink", None)  # it described the earlier scribble
        fields["scribble"] = scribble
    if earlier and not recalled.foreign:
        fields |= _find_pictures(earlier, recalled, settings) | {"extend": recalled.labels.get("Extend")}
    if not {*fields, *settings} & {"scribble", "image", "controls"}:
        if "ControlNet" in recalled.labels:  # it had one, and an editor has dropped that text
            raise SdfastError(f"{earlier} holds no scribble: name one")
        if not {*fields, *settings} & {"prompt", "reference"}:
            raise SdfastError("name a scribble file, or give --prompt or --image")
    request = Request(**overlay(fields, settings))

    # Loading a model takes long, so whatever can be refused is refused first.
    for picture in request.pictures.values():
        read_pixels(picture)
    check_prompts(request)
    _check_outputs(output, request.count, save_control, request.pictures)

    if "legacy_pictures" not in settings and _needs_legacy_pictures(recalled, request):
        request = request.replace(legacy_pictures=True)
        _note(
            "The earlier picture was made with no regard to colour profiles, erased holes, a mask's greys or "
            "fractions of a step, and so is this one. Give --no-legacy-pictures to have them count."
        )
    for notice in recalled.notices if recalled.foreign else ():
        _note(notice)
    engine = _recall_model(model, recalled).load()
    if recalled.labels:
        _compare_models(recalled, engine.model.labels)
    if engine.model.hint:
        _note(engine.model.hint)
    request = request.with_defaults(engine.model.defaults)
    # A preset may set the count.
    paths = _check_outputs(output, request.count, save_control, request.pictures)
    result = _run(engine, request, kernels == "on")

    for notice in result.notices:
        _note(notice)
    for index, (image, path) in enumerate(zip(result.images, paths, strict=True)):
        labels = engine.model.labels_for(result.request, index)
        texts = picture_texts(result.request, result.control, labels, index) if metadata else {}
        for notice in save_picture(image, path, texts):
            _note(notice)
        name, alone = printable(typer.format_filename(path)), request.alone(index)
        varied = f", variation seed {alone.variation_seed}" if alone.variation_strength else ""
        print(f"{name}: {format_size(image.size)}, seed {alone.seed}{varied}")
    if save_control:
        save_picture(result.control, save_control, {})
    code = f"the {engine.backend.name} backend" if kernels == "on" else "stock diffusers"
    code += ", in fast precision" * (result.request.precision == "fast")
    print(f"Generated in {sum(result.timings.values()) / 1000:.2f} s on {code}.", file=sys.stderr)


def _find_pictures(earlier: Path, recalled: Recalled, flags: Mapping[str, Any]) -> dict[str, Path]:
    """Those that an earlier picture was made from and no flag replaces: beside it, or in this folder."""
    found, missing = {}, []
    for name, origin in recalled.pictures.items():
        if name in flags:
            continue
        if path := origin.find(earlier.parent, Path()):
            found[name] = path
        else:
            missing.append(
                f"the {name} {origin.name}, which is missing or has changed: give it with --{name}"
            )
    for control in () if "controls" in flags else recalled.controls:  # a PNG must not choose a download
        text = ",".join(f"{key}={value}" for key, value in (control | {"map": control["map"].name}).items())
        missing.append(
            f"another ControlNet: give its source and its map, as in --control {shlex.quote(text)}"
        )
    if missing:
        raise SdfastError(f"{earlier} was made with {'; and with '.join(missing)}")
    return found


def _needs_legacy_pictures(recalled: Recalled, request: Request) -> bool:
    """Whether it is made from an earlier picture's own files, which were read in another way then."""
    origins = recalled.pictures | {f"map {n}": each["map"] for n, each in enumerate(recalled.controls, 1)}
    if not recalled.legacy_pictures or origins.keys() != request.pictures.keys() - {"scribble"}:
        return False
    same = (each.digest in (None, Origin.of(request.pictures[name]).digest) for name, each in origins.items())
    return all(same) and pictures_have_changed(request)


def _check_outputs(output: Path, count: int, control: Path | None, inputs: Mapping[str, Any]) -> list[Path]:
    """The pictures' paths, once it is known that all files can be written without harming each other."""
    extra = [control] if control else []
    for path in (output, *extra):
        format_of(path)
    paths = [output] if count == 1 else [output.with_stem(f"{output.stem}-{i + 1}") for i in range(count)]
    taken = {path.resolve(): f"the {name}" for name, path in inputs.items() if isinstance(path, Path)}
    for path in paths + extra:
        check_writable(path)
        if path.resolve() in taken:
            raise SdfastError(f"cannot write {path}: it would overwrite {taken[path.resolve()]}")
        taken[path.resolve()] = "the picture"
    return paths


def _recall_model(flags: ModelFlags, recalled: Recalled) -> ModelFlags:
    """Take an earlier picture's model and preset, but only known names: a PNG must not choose a download."""
    if not (recorded := recalled.labels):
        return flags
    from sdfast.models.catalog import read_catalog
    from sdfast.models.sources.locations import label

    catalog = read_catalog(flags.config)
    model, preset = flags.model or recorded.get("Model"), recorded.get("Preset")
    if model and not flags.model and model.lower() not in map(str.lower, catalog.models):
        if recalled.foreign:  # its very picture cannot be had anyway
            return flags
        raise SdfastError(f"the earlier picture was made with {model!r}: give that or another with --model")
    presets = catalog.presets | catalog.recipe(model or "sd15").presets
    known = preset in {name.lower() for name in presets}
    is_same = not recalled.foreign and label(model or "").lower() == recorded.get("Model", "").lower()
    return dataclasses.replace(
        flags,
        model=model,
        preset=flags.preset or (preset if known else None),
        prediction=flags.prediction or (recorded.get("Prediction") if is_same else None),
    )


def _compare_models(recalled: Recalled, labels: Mapping[str, str]) -> None:
    hashes = [key for key in ("Model hash", "VAE hash") if key in recalled.labels and key in labels]
    names = ("Model", "Prediction", "ControlNet", "VAE", "LoRAs", *hashes)
    for part in recalled.labels if recalled.foreign else names:
        then, now = recalled.labels.get(part, "none"), labels.get(part, "none")
        if then != now and (part, then) != ("ControlNet", "none"):  # a model has one even when none runs
            _note(f"The earlier picture had {part} {then!r}; this one has {now!r}.")


def _run(engine: "Engine", request: Request, kernels: bool) -> "Result":
    console = Console(stderr=True)
    columns = ("Generating", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console) as bar:
        task = bar.add_task("", total=request.steps)
        return engine.generate(
            request,
            kernels=kernels,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )


def _note(text: str) -> None:
    print("note:", printable(text), file=sys.stderr)
