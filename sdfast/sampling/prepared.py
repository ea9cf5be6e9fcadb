"""The CPU's part of a request: its files read, and what each of its images asks of the loop."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from sdfast.inputs.pictures.guides import fit_map, read_map, read_reference
from sdfast.inputs.pictures.painting import Painting, read_painting
from sdfast.inputs.prompts.tokens import Prompts
from sdfast.inputs.request import MAX_STEPS, Request
from sdfast.inputs.sketches.scribble import control_map, output_size, scribble_notices
from sdfast.models import Model
from sdfast.models.family import Text, family_of
from sdfast.models.parts.extras import check_modes
from sdfast.models.parts.ip_adapter import IpAdapter
from sdfast.sampling.schedule import Sampling
from sdfast.sampling.spec import Batch, Control, ImagePrompt, ImageSpec
from sdfast.sampling.stages import Stages


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    """A request whose files have been read and whose prompts are tokenized."""

    request: Request
    control: Image.Image  # the scribble's map, at the picture's size
    prompts: Prompts
    sampling: Sampling
    first: ImageSpec  # the others differ in their seeds
    painting: Painting | None
    adapter: IpAdapter | None
    milliseconds: float

    @classmethod
    def of(cls, request: Request, model: Model, prompts: Prompts, start: float) -> Self:
        """`request` has its defaults, and `model` all that it needs. The work on it began at `start`."""
        r, maps = request, [read_map(each.map) for each in request.controls]
        painting, sampling, held, canvas = None, Sampling.of(r), list[np.ndarray](), None
        if r.image is not None:
            own_side = int(np.min(model.defaults.get("size", model.family.size)))
            painting = read_painting(r, own_side, model.pipe.vae_scale_factor)
            (sampling, held), canvas = _steps_from(painting, r.denoise, sampling), painting.picture_size
        elif r.scribble is None and maps:
            canvas = output_size(r.size, maps[0].shape[1], maps[0].shape[0], "map")
        control = control_map(r, canvas)
        controls = _controls(r, model, control, maps)
        if painting and (window := painting.window):
            controls = {key: replace(c, map=window.crop(c.map, painting.size)) for key, c in controls.items()}
        pixels = painting.pixels if painting and sampling.reads_image else None
        image_prompt = (
            ImagePrompt(read_reference(r.pictures["reference"]), r.reference_strength)
            if r.uses_reference
            else None
        )
        first = ImageSpec(r.seed, r.guidance, r.guess_mode, controls, pixels, held, image_prompt)
        adapter = model.extras.adapter if image_prompt else None
        return cls(
            r, control, prompts, sampling, first, painting, adapter, 1e3 * (time.perf_counter() - start)
        )

    @property
    def size(self) -> tuple[int, int]:
        """What the model works at. With a mask, the picture may be larger."""
        return self.painting.size if self.painting else self.control.size

    @property
    def shape(self) -> Hashable:
        """Jobs of one shape can share a batch."""
        modes = frozenset((place, control.mode) for place, control in self.first.controls.items())
        return self.size, self.prompts.shape, self.sampling, modes, self.adapter, self.request.precision

    @property
    def notices(self) -> list[str]:
        return [*self.prompts.notices, *scribble_notices(self.request, self.control)]

    def spec(self, index: int) -> ImageSpec:
        return replace(self.first, seed=self.first.seed + index) if index else self.first

    def finish(self, work: Image.Image) -> Image.Image:
        """The picture, from what the model made."""
        return self.painting.window.paste(work) if self.painting and self.painting.window else work

    def unchanged(self) -> Image.Image:
        """The picture of a request that has no step to take."""
        assert self.painting is not None
        window = self.painting.window
        return window.picture.copy() if window else Image.fromarray(self.painting.pixels)


Wanted = Sequence[tuple[PreparedRequest, int]]  # images, each by its job and its index there


def _controls(
    request: Request, model: Model, scribble: Image.Image, maps: list[np.ndarray]
) -> dict[int, Control]:
    controls = {}
    if request.scribble is not None:
        controls[0] = Control(scribble, request.strength, request.control_start, request.control_end)
    for place, each, pixels in zip(model.extras.places(request), request.controls, maps, strict=True):
        controls[place] = Control(
            fit_map(pixels, scribble.size), each.strength, each.start, each.end, each.mode
        )
    if maps:
        check_modes(model.pipe, {place: control.mode for place, control in controls.items()})
    return controls


def _steps_from(painting: Painting, denoise: float, sampling: Sampling) -> tuple[Sampling, list[np.ndarray]]:
    """The steps that keep so much of a painting, and the areas that they hold to it.

    A whole painting skips the first steps. Dabs are held through those, while the rest takes shape.
    """
    steps, whole = sampling.steps, painting.painted is None
    dabs = painting.painted if painting.painted is not None and painting.painted.any() else None
    if whole and 0 < denoise * steps < 1:  # one step of a finer schedule has about the right noise
        steps = math.ceil(min(1 / denoise, MAX_STEPS))
    elif dabs is not None and denoise < 1:
        steps = max(steps, 2)  # the first step sees only noise
    skipped = steps - max(int(steps * denoise), math.ceil(denoise))
    first, areas = skipped if whole else 0, []
    if dabs is not None and skipped:
        areas.append((skipped, dabs))
    if painting.kept is not None:
        areas.append((steps - first, painting.kept))
    holds = tuple(hold for hold, _ in areas)
    return replace(sampling, steps=steps, first=first, holds=holds), [area for _, area in areas]


def make_batch(stages: Stages, wanted: Wanted) -> Batch:
    """Encodes each job's prompts once, for all of its images."""
    first = wanted[0][0]
    encoded = {job: stages.encode_prompts(job.prompts, job.request.clip_skip) for job in dict(wanted)}
    text = Text.join([encoded[job] for job, _ in wanted])
    added = family_of(stages.pipe).added_conditioning(text, first.size)
    return Batch(
        [job.spec(index) for job, index in wanted], first.size, first.sampling, text, added, first.adapter
    )
