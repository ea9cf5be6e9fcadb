"""Which requests meant something else to the releases that wrote version 1 of a PNG's settings."""

import numpy as np

from sdfast.errors import SdfastError
from sdfast.inputs.pictures.images import open_image, read_colours
from sdfast.inputs.pictures.masks import read_mask
from sdfast.inputs.pictures.painting import read_painting
from sdfast.inputs.pictures.steps import plan_steps
from sdfast.inputs.prompts.syntax import as_plain_words
from sdfast.inputs.request import PROMPTS, Request


def has_changed(request: Request) -> bool:
    """Whether those releases read its prompts or its pictures in another way."""
    texts = (getattr(request, name) for name in PROMPTS)
    if any(as_plain_words(text) != text for text in texts):
        return True
    return not request.legacy_pictures and pictures_have_changed(request)


def pictures_have_changed(request: Request) -> bool:
    """Whether `legacy_pictures` makes a difference."""
    try:
        names = request.pictures.keys() - {"scribble", "mask"}
        colours = any(_colours_differ(request, name) for name in names)
        return colours or _mask_differs(request) or _steps_differ(request)
    except SdfastError:  # only one of the two readings may refuse it
        return True


def _colours_differ(request: Request, name: str) -> bool:
    source, as_data = request.pictures[name], name.startswith("map")
    with open_image(source) as image:  # the header settles most files
        if not image.info.get("icc_profile") and not image.mode.startswith(("I", "F")):
            return False
    then, now = (read_colours(source, as_data=as_data, legacy=each) for each in (True, False))
    return not np.array_equal(then, now)


def _mask_differs(request: Request) -> bool:
    if request.mask is None or request.image is None:
        return False
    image = read_colours(request.image)
    then, now = (read_mask(request.mask, image, legacy) for legacy in (True, False))
    covers_a_hole = image.shape[2] == 4 and image[now > 0, 3].min() < 255
    return bool(covers_a_hole) or not np.array_equal(then, now)


def _steps_differ(request: Request) -> bool:
    wanted = request.denoise * request.steps
    if request.image is None or (wanted >= 2 and wanted.is_integer()):
        return False
    painting = read_painting(request, own_side=512, cell=8)  # no model's own would change the answer
    then, now = (plan_steps(request.replace(legacy_pictures=each), painting) for each in (True, False))
    return (then.total, then.first, then.holds) != (now.total, now.first, now.holds)
