import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageChops, ImageDraw, ImageOps

from sdfast import Request, SdfastError
from sdfast.inputs.parameters.png import png_info
from sdfast.inputs.sketches import strokes
from sdfast.inputs.sketches.scribble import control_map, scribble_notices


def control(image, **settings):
    return np.array(control_map(Request(scribble=image, **settings))) > 0


def assert_close(found, expected, slack=2):
    """Nearly all of each map's ink lies within `slack` pixels of the other's."""
    assert found.shape == expected.shape
    for one, other in ((found, expected), (expected, found)):
        near = cv2.dilate(other.astype(np.uint8), np.ones((2 * slack + 1,) * 2, np.uint8))
        assert near[one].mean() > 0.98


@pytest.fixture
def ink(scribble):
    return np.array(scribble.convert("L")) == 0


def test_either_polarity_gives_white_on_black_and_ink_overrides_the_guess(scribble, ink):
    assert (control(scribble) == ink).all()
    assert (control(ImageOps.invert(scribble)) == ink).all()
    assert (control(scribble, ink="light") == ~ink).all()
    assert (control(ImageOps.invert(scribble), ink="dark") == ~ink).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("colour", "hidden"), [(0, 0), (255, 255), (255, 0), (0, 255)])
def test_ink_on_a_transparent_background(ink, tmp_path, mode, colour, hidden):
    grey = np.where(ink, colour, hidden)
    image = Image.fromarray(np.dstack([grey] * 3 + [255 * ink]).astype(np.uint8))
    image.convert(mode).save(tmp_path / "drawing.png")
    assert (control(tmp_path / "drawing.png") == ink).all()


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        ("png", np.uint16, 65535),
        ("tiff", np.uint16, 4095),
        ("tiff", np.int32, 65535),
        ("tiff", np.float32, 1),
    ],
)
def test_deep_images_give_the_map_of_8_bits(ink, tmp_path, suffix, dtype, white):
    Image.fromarray((np.where(ink, 0.1, 0.95) * white).astype(dtype)).save(tmp_path / f"deep.{suffix}")
    assert (control(tmp_path / f"deep.{suffix}") == ink).all()


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        *(("png", mode) for mode in ("1", "L", "P")),
        *(("jpg", mode) for mode in ("L", "RGB", "CMYK")),
        *(("tiff", mode) for mode in ("1", "CMYK", "YCbCr", "LAB")),
        ("webp", "RGB"),
        ("BMP", "P"),
    ],
)
def test_every_format_and_mode(scribble, ink, tmp_path, suffix, mode):
    scribble.convert(mode).save(tmp_path / f"drawing.{suffix}", compression="tiff_lzw")
    assert_close(control(tmp_path / f"drawing.{suffix}"), ink, slack=0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_a_phones_rotation_is_undone(scribble, ink, tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    scribble.crop((0, 0, 400, 512)).rotate(90, expand=True).save(tmp_path / f"phone.{suffix}", exif=exif)
    assert_close(control(tmp_path / f"phone.{suffix}", size=400), ink[:, :400], slack=0)


@pytest.mark.parametrize("polarity", [lambda image: image, ImageChops.invert], ids=["dark", "light"])
def test_thin_lines_in_a_large_scan_survive(polarity):
    def drawing(side):
        image = Image.new("L", (side, side), 255)
        ImageDraw.Draw(image).ellipse([side * 0.1, side * 0.2, side * 0.9, side * 0.7], outline=0)
        ImageDraw.Draw(image).line([0, side, side, side * 0.3], fill=0)
        return image

    assert_close(control(polarity(drawing(4000))), np.array(drawing(512)) == 0)


@pytest.mark.parametrize("colour", ["yellow", "red", "cyan", "pink", "#bbb"])
def test_coloured_ink_counts_beside_black(scribble, ink, colour):
    ImageDraw.Draw(scribble).rectangle((20, 20, 200, 25), fill=colour)
    ink[20:26, 20:201] = True
    assert (control(scribble) == ink).all()


def test_a_black_fill_stays_and_a_coloured_one_keeps_the_strokes_on_it(scribble, ink):
    ImageDraw.floodfill(scribble, (200, 350), (255, 160, 0))
    ImageDraw.Draw(scribble).rectangle((180, 340, 260, 345), fill="black")
    ImageDraw.Draw(scribble).rectangle((20, 20, 110, 110), fill="black")
    ink[340:346, 180:261] = ink[20:111, 20:111] = True
    assert_close(control(scribble), ink)


def test_shading_that_reaches_the_edge_stays(scribble):
    for y in range(300, 520, 7):
        ImageDraw.Draw(scribble).line((0, y, 512, y - 4), fill="black", width=7)
    assert_close(control(scribble), np.array(scribble.convert("L")) == 0)


@pytest.mark.parametrize("colour", ["black", "white", "crimson"])
def test_a_large_sticker_is_a_shape_and_not_the_paper(colour):
    sticker = Image.new("RGBA", (512, 512))
    ImageDraw.Draw(sticker).ellipse((12, 12, 500, 500), fill=colour)
    found, disc = control(sticker), np.array(sticker)[..., 3] > 0
    rim = disc & ~cv2.erode(disc.astype(np.uint8), None).astype(bool)
    assert_close(found, disc if found[256, 256] else rim)


def test_a_digital_drawing_is_not_searched_for_ruling(scribble, monkeypatch):
    """That would take a hundred times as long, and lose a grid that the user drew."""
    monkeypatch.delattr(strokes, "read_paper")
    pixels = np.array(scribble)
    cv2.circle(pixels, (200, 200), 150, (50, 100, 200), 2, cv2.LINE_AA)
    pixels[10::24] = (120, 160, 230)
    assert control(Image.fromarray(pixels))[10::24].all()
    for side in (200, 1024):
        assert control(scribble.resize((side, side), Image.Resampling.LANCZOS)).any()


@pytest.mark.parametrize("ink_setting", ["auto", "photo"])
def test_our_own_picture_gives_its_stored_scribble(scribble, ink, tmp_path, ink_setting):
    request = Request(scribble=scribble, seed=1)
    picture = Image.radial_gradient("L").resize((512, 512))
    picture.save(tmp_path / "ours.png", pnginfo=png_info(request, control_map(request), {}, 0))
    assert (control(tmp_path / "ours.png", ink=ink_setting) == ink).all()


def test_a_photo_is_traced_on_request():
    y, x = np.mgrid[:512, :512]
    radius = np.hypot(x - 256, y - 256)
    ball = np.where(radius < 150, 200 - y / 8, 60 + x / 8) + np.random.default_rng(0).normal(0, 2, x.shape)
    assert_close(control(Image.fromarray(ball.astype(np.uint8)), ink="photo"), abs(radius - 150) < 1, slack=3)


@pytest.mark.parametrize(
    ("drawn", "size", "expected", "reported"),
    [
        ((500, 333), 512, (768, 512), False),
        ((500, 333), 333, (504, 336), True),
        ((500, 333), "500x333", (504, 336), True),
        ((1, 1), 64, (64, 64), False),
        ((3000, 2), "64x64", (64, 64), False),
    ],
)
def test_any_size_goes_in_and_a_rounded_one_is_reported(scribble, drawn, size, expected, reported):
    request = Request(scribble=scribble.resize(drawn), size=size)
    result = control_map(request)
    assert result.size == expected
    assert any("gives 504x336" in notice for notice in scribble_notices(request, result)) == reported


def test_a_single_translucent_pixel():
    """OpenCV takes so small an array for a scalar."""
    assert control(Image.new("RGBA", (1, 1), (200, 30, 90, 128)), size=64).shape == (64, 64)


def test_another_shape_gets_margins_and_is_not_stretched(scribble, ink):
    assert (control(scribble, size="640x512") == np.pad(ink, ((0, 0), (64, 64)))).all()


def test_a_panorama_past_the_largest_side_is_refused():
    with pytest.raises(SdfastError, match="gives 5120x512, past the limit"):
        control(Image.new("L", (1000, 100)))


@pytest.mark.parametrize("colour", [(255, 255, 255, 255), (0, 0, 0, 255), (90, 120, 200, 255), (0, 0, 0, 0)])
def test_a_blank_sketch_gets_a_notice(colour):
    request = Request(scribble=Image.new("RGBA", (64, 64), colour), size=64)
    (notice,) = scribble_notices(request, control_map(request))
    assert "blank" in notice


def test_a_control_map_is_its_own_control_map():
    """`--from` relies on it."""
    random = np.random.default_rng(0)
    for _ in range(30):
        size = tuple(8 * random.integers(1, 40, 2))
        image = Image.new("1", size)
        for _ in range(random.integers(8)):
            ends = list(random.uniform(0, size * 2))
            ImageDraw.Draw(image).line(ends, fill=1, width=int(random.integers(1, min(size) // 3)))
        assert (control(image, ink="light", size=size) == np.array(image)).all()
