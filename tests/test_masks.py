"""What a mask marks, as each editor saves one."""

import numpy as np
import pytest
from PIL import Image

from sdfast import Request, SdfastError
from sdfast.inputs.pictures.masks import read_mask
from sdfast.inputs.pictures.painting import read_painting

Y, X = np.mgrid[:64, :64]
DISC = np.hypot(X - 40, Y - 24) < 14
SCENE = np.dstack([4 * X, 4 * Y, 255 - 2 * X]).astype(np.uint8)
GREY_SCENE, LINES = SCENE[..., [0] * 3], np.dstack([X % 8 > 0] * 3) * np.uint8(255)


def layer(colours, visible):
    pixels = np.dstack([np.broadcast_to(colours, SCENE.shape), 255 * visible]).astype(np.uint8)
    return Image.fromarray(pixels * visible[..., None])  # editors clear what is transparent


@pytest.mark.parametrize(
    ("image", "mask", "marked"),
    [
        *((image, layer(image, ~DISC), DISC) for image in (SCENE, GREY_SCENE, LINES)),
        (SCENE, layer(SCENE, DISC), ~DISC),
        (SCENE, layer(SCENE[::-1], ~DISC), DISC),
        (SCENE, layer(0, ~DISC), DISC),
        (SCENE, layer(255, DISC), DISC),
        (SCENE, layer(255, ~DISC), ~DISC),
        (np.full_like(SCENE, 255), layer(255, DISC), DISC),
        (SCENE, layer((255, 0, 0), ~DISC), ~DISC),
        (SCENE, layer(255 * DISC[..., None], X > 4), DISC),
    ],
    ids=[
        *("a hole", "in a grey photo", "in a drawing", "around a cut-out", "in another picture", "in black"),
        *("white strokes", "over most of it", "over white", "red strokes", "white on black, with a margin"),
    ],
)
def test_transparency(image, mask, marked):
    assert (read_mask(mask, image) == 255 * marked).all()


def test_greys_count_but_for_noise_and_bright_colours():
    colours = [(10, 10, 10, 255), (102, 102, 102, 255), (255, 255, 255, 102), (245, 245, 245, 255)]
    mask = Image.fromarray(np.uint8([[*colours, (200, 0, 0, 255), *[(0, 0, 0, 0)] * 5]]))
    assert read_mask(mask, SCENE[:1, :10])[0, :6].tolist() == [0, 102, 102, 255, 255, 0]


def test_a_mask_that_could_mean_either_is_refused():
    with pytest.raises(SdfastError, match="either could mark"):
        read_mask(layer(GREY_SCENE, ~DISC), SCENE)


@pytest.mark.parametrize("marked", [DISC, DISC | (X > 44)])
def test_a_redone_hole_is_opaque_to_its_edge(marked):
    request = Request(image=layer(SCENE, ~DISC), mask=Image.fromarray(marked), size=64)
    picture = np.array(read_painting(request, 64, 8).window.paste(Image.new("RGB", (64, 64), "red")))
    assert (picture[DISC] == (255, 0, 0, 255)).all()
    assert (picture[..., 3] == 255).all() and (picture[~marked, :3] == SCENE[~marked]).all()
