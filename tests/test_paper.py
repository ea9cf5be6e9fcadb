"""Photos and scans of paper give what was drawn on it, and nothing else."""

from pathlib import Path

import numpy as np
import pytest
from photos import BALLPOINT, BLUE, GREY, LIGHT_PENCIL, PEN, PENCIL, RED, Sheet, agreement
from PIL import ImageOps

from sdfast import Request
from sdfast.inputs.sketches.scribble import control_map

SCANNER = {"tint": (262, 262, 262), "tilt": 1, "zoom": 1.05, "shadow": 0, "noise": 1}


def strokes(photo, size=512):
    return np.array(control_map(Request(scribble=photo, size=size)).resize((512, 512))) > 127


def assert_read(sheet, **camera):
    photo, expected = sheet.photograph(**camera)
    found, wanted = agreement(strokes(photo), expected)
    assert found > 0.97 and wanted > 0.95


@pytest.fixture
def sheet():
    return Sheet()


@pytest.mark.parametrize(
    ("ruling", "ink", "camera"),
    [
        (
            {"pitch": 24, "colour": BLUE, "margin": RED, "width": 2},
            BALLPOINT,
            {"tilt": 6, "lean": 0.1, "curl": 0.03},
        ),
        ({"pitch": 14, "colour": GREY, "squared": True, "width": 2}, PENCIL, {"tilt": -20}),
        ({"pitch": 18, "colour": BLUE, "squared": True, "width": 2}, PEN, SCANNER),
    ],
    ids=["ruled", "squared", "scanned"],
)
def test_ruling_goes_and_a_horizon_and_a_window_on_it_stay(sheet, ruling, ink, camera):
    bars = np.linspace(190, 320, 4)
    window = [[(190, at), (320, at)] for at in bars] + [[(at, 190), (at, 320)] for at in bars]
    sheet.rule(**ruling)
    assert_read(sheet.mark([sheet.blob(), [(0, 385), (512, 385)], *window], ink, 3), **camera)


@pytest.mark.parametrize(("shift", "squared"), [(5, False), (8, False), (7, True)])
def test_ruling_that_shows_through_from_the_back_goes(sheet, shift, squared):
    for start, colour, width in ((3, BLUE, 2), (3 + shift, (220, 232, 248), 3)):
        rows = [[(0, y), (512, y)] for y in range(start, 512, 24)]
        columns = [[end[::-1] for end in row] for row in rows]
        sheet.mark(rows + columns * squared, colour, width, counts=False)
    assert_read(sheet.mark([sheet.blob(), [(0, 385), (512, 380)]], BALLPOINT, 3), tilt=3)


def test_a_sheet_full_of_lines_drawn_by_hand_is_not_ruled(sheet):
    heights = np.arange(100, 420, 30) + sheet.random.normal(0, 2.5, 11)
    assert_read(sheet.mark([[(60, y), (450, y + sheet.random.normal(0, 3))] for y in heights], PENCIL, 2))


def test_dotted_paper(sheet):
    dots = [[(x, y)] * 2 for x in range(8, 512, 18) for y in range(8, 512, 18)]
    assert_read(sheet.mark(dots, PENCIL, 3, counts=False).mark([sheet.blob()], PEN, 3))


@pytest.mark.parametrize("camera", [{}, SCANNER], ids=["photo", "scan"])
def test_light_pencil_counts_beside_pen(sheet, camera):
    assert_read(sheet.mark([sheet.blob()], LIGHT_PENCIL, 2).mark([[(80, 400), (430, 390)]], PEN, 8), **camera)


@pytest.mark.parametrize(
    ("crayon", "pitch"), [((240, 140, 50), 8), ((90, 180, 90), 5)], ids=["loose", "solid"]
)
def test_crayon_goes_and_the_lines_around_and_on_it_stay(sheet, crayon, pitch):
    face = sheet.blob()
    sheet.colour_in(face, crayon, pitch)
    assert_read(sheet.mark([face, sheet.blob(220, 200, 15), [(210, 280), (256, 300), (300, 280)]], PEN, 4))


@pytest.mark.parametrize(("crayon", "radius"), [((240, 140, 50), 14), ((70, 90, 200), 28)])
def test_solid_marks_on_crayon_stay_whole(sheet, crayon, radius):
    face, eyes = sheet.blob(radius=140), [[(215, 200)] * 2, [(300, 210)] * 2]
    assert_read(sheet.colour_in(face, crayon, 5).mark([face], PEN, 4).mark(eyes, PEN, 3 * radius))


def test_eyes_on_grainy_crayon():
    found = strokes(Path(__file__).with_name("cases") / "eyes-on-crayon.jpg")
    assert found[205:226, 205:226].all() and found[217:238, 285:306].all()
    assert not found[260:350, 180:340].any()


def test_crayon_with_no_outline_is_given_one(sheet):
    shape = sheet.blob()
    assert_read(sheet.colour_in(shape, (80, 130, 220)).mark([shape], (255, 255, 255), 3))


@pytest.mark.parametrize(("ink", "pitch"), [(PEN, 3), (PENCIL, 3)], ids=["pen", "pencil"])
def test_shading_that_reaches_the_edge_stays(sheet, ink, pitch):
    rows = [[(x, y + sheet.random.normal(0, 2)) for x in (0, 512)] for y in range(330, 520, pitch)]
    assert_read(sheet.mark([sheet.blob(y=180, radius=70), *rows], ink, 5), shadow=0.1)


@pytest.mark.parametrize(
    "camera",
    [
        {"zoom": 0.85, "tilt": 5, "finger": (215, 160, 130)},
        {"finger": (110, 70, 50)},
        {"zoom": 0.8, "tilt": -4, "table": (200, 200, 198)},
    ],
    ids=["a hand on wood", "a finger", "a white table"],
)
def test_fingers_and_the_sheets_edge_go_and_a_drawn_frame_stays(sheet, camera):
    frame = [(140, 90), (420, 90), (420, 420), (140, 420), (140, 90)]
    assert_read(sheet.mark([sheet.blob(280, 250, 90), frame], PENCIL, 3), **camera)


def test_a_shadow_beside_a_broad_marker_is_not_shading(sheet):
    assert_read(sheet.mark([sheet.blob()], (240, 150, 40), 18), shadow=0.4)


def test_chalk_at_another_size(sheet):
    photo, expected = sheet.mark([sheet.blob()], PENCIL, 4).photograph()
    assert min(agreement(strokes(ImageOps.invert(photo), size=1024), expected)) > 0.97


def test_an_empty_sheet_in_a_shadow_is_blank(sheet):
    assert not strokes(sheet.photograph(shadow=0.5, noise=4)[0]).any()
