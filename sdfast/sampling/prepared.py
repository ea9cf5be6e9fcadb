"""The CPU's part of a request: its files read, and what each of its images asks of the loop."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from PIL import Image

from sdfast.inputs.pictures.detail import with_detail
from sdfast.inputs.pictures.guides import fit_map, read_map, read_reference
from sdfast.inputs.pictures.painting import Painting, read_painting
from sdfast.inputs.pictures.steps import plan_steps
from sdfast.inputs.prompts.syntax import as_read
from sdfast.inputs.prompts.tokens import Prompts
from sdfast.inputs.request import Request
from sdfast.inputs.sketches.scribble import control_map, output_size, scribble_notices
from sdfast.models import Model
from sdfast.models.family import Text, family_of
from sdfast.models.parts.extras import check_modes
from sdfast.models.parts.ip_adapter import IpAdapter
from sdfast.models.pipeline import inpaints
from sdfast.sampling.noise import Variation
from sdfast.sampling.schedule import Sampling
from sdfast.sampling.spec import Batch, Control, Hole, ImagePrompt, ImageSpec
from sdfast.sampling.stages import Stages

ReadPrompts = Callable[[Request, int], Prompts]  # as `Model.read_prompts`


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    """A request whose files have been read and whose prompts are tokenized."""

    request: Request
    control: Image.Image  # the scribble's map, at the picture's size
    prompts: tuple[Prompts, ...]  # each image's, since a seed may choose the words
    sampling: Sampling
    first: ImageSpec  # the others differ in their seeds
    painting: Painting | None
    adapter: IpAdapter | None
    milliseconds: float

    @classmethod
    def of(cls, request: Request, model: Model, read_prompts: ReadPrompts, start: float) -> Self:
        """`request` has its defaults, and `model` all that it needs. The work on it began at `start`."""
        r, maps = request, [read_map(each.map, request.legacy_pictures) for each in request.controls]
        painting, sampling, held, canvas = None, Sampling.of(r), None, None
        if r.image is not None:
            own_side = int(np.min(model.defaults.get("size", model.family.size)))
            painting = read_painting(r, own_side, model.pipe.vae_scale_factor)
            (steps, skipped, held, holds), canvas = plan_steps(r, painting), painting.picture_size
            sampling = replace(sampling, steps=steps, first=skipped, holds=holds)
        elif r.scribble is None and maps:
            canvas = output_size(r.size, maps[0].shape[1], maps[0].shape[0], "map")
        prompts, control = (
            _read_prompts(r, read_prompts, max(sampling.steps - sampling.first, 1)),
            control_map(r, canvas),
        )
        controls = _controls(r, model, control, maps)
        if painting and (window := painting.window):
            controls = {key: replace(c, map=window.crop(c.map, painting.size)) for key, c in controls.items()}
        pixels = painting.pixels if painting and sampling.reads_image else None
        image_prompt = (
            ImagePrompt(read_reference(r.pictures["reference"], r.legacy_pictures), r.reference_strength)
            if r.uses_reference
            else None
        )
        first = ImageSpec(
            r.seed,
            r.guidance,
            r.guess_mode,
            controls,
            pixels,
            held,
            image_prompt,
            hole=_hole(painting, painting.size if painting else control.size)
            if inpaints(model.pipe)
            else None,
            guidance_rescale=r.guidance_rescale if r.guidance > 1 else 0.0,
        )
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
        return self.size, self.prompts[0].shape, self.sampling, modes, self.adapter, self.request.precision

    @property
    def reads_image(self) -> bool:
        """Whether the VAE has something to encode."""
        return self.sampling.reads_image or self.first.hole is not None

    @property
    def notices(self) -> list[str]:
        own = (notice for prompts in dict.fromkeys(self.prompts) for notice in prompts.notices)
        return [*own, *scribble_notices(self.request, self.control)]

    def spec(self, index: int) -> ImageSpec:
        seeds, strength = self.request.seeds(index), self.request.variation_strength
        variation = Variation(seeds["variation_seed"], strength) if strength else None
        return replace(self.first, seed=seeds["seed"], variation=variation)

    def finish(self, work: Image.Image) -> Image.Image:
        """The picture, from what the model made."""
        # A picture that the safety checker withheld is black, and stays so.
        if self.painting and self.request.keep_colours and work.getbbox():
            work = with_detail(self.painting.pixels, work)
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
            fit_map(pixels, scribble.size, request.margins), each.strength, each.start, each.end, each.mode
        )
    if maps:
        check_modes(model.pipe, {place: control.mode for place, control in controls.items()})
    return controls


def _read_prompts(request: Request, read: ReadPrompts, steps: int) -> tuple[Prompts, ...]:
    """Each image's. Those whose seeds make the same choices share theirs."""
    known: dict[tuple[str, str], Prompts] = {}

    def of(alone: Request) -> Prompts:
        chosen = as_read(alone)
        if (texts := (chosen.full_prompt, chosen.negative_prompt)) not in known:
            known[texts] = read(alone, steps)
        return known[texts]

    return tuple(of(request.alone(index)) for index in range(request.count))


def _hole(painting: Painting | None, size: tuple[int, int]) -> Hole:
    if painting and (mask := painting.hole) is not None:
        return Hole.cut(mask, painting.pixels)
    return Hole.cut(np.ones(size[::-1], bool), 0)


def make_batch(stages: Stages, wanted: Wanted) -> Batch:
    """Encodes each distinct prompt once, for all of its images and steps."""
    first, specs = wanted[0][0], [job.spec(index) for job, index in wanted]
    prompts, encode = (
        [(job.prompts[index], job.request.clip_skip) for job, index in wanted],
        cache(stages.encode_prompts),
    )

    def at(step: int) -> tuple[tuple[Prompts, int | None], ...]:
        return tuple((each.at(step), clip_skip) for each, clip_skip in prompts)

    @cache
    def reading(current: tuple[tuple[Prompts, int | None], ...]) -> Batch:
        text = Text.join([encode(*each) for each in current])
        added = family_of(stages.pipe).added_conditioning(text, first.size)
        return Batch(specs, first.size, first.sampling, text, added, first.adapter)

    steps = range(1, max(len(each.by_step) for each, _ in prompts))
    return replace(
        reading(at(0)), switches={step: reading(at(step)) for step in steps if at(step) != at(step - 1)}
    )
