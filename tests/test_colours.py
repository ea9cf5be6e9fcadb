"""A picture is read as a viewer shows it."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from sdfast.inputs.pictures.guides import read_map, read_reference
from sdfast.inputs.pictures.images import read_colours, read_pixels

P3 = Path(__file__).with_name("cases") / "display-p3.png"
STORED, SHOWN = (93, 168, 90), (61, 170, 80)
D50 = struct.pack(">3i", 63190, 65536, 54061)


def profile(kind, space, connection, tag, content):
    """An ICC profile of one tag."""
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", 144 + len(content), 0x2100000, kind, space, connection, b"acsp"
    )
    return (header + D50).ljust(128, b"\0") + struct.pack(">I4sII", 1, tag, 144, len(content)) + content


def assert_colour(pixels, expected):
    assert abs(pixels[0, 0].astype(int) - expected).max() <= 3


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGB", "jpg"), ("RGB", "webp"), ("RGB", "avif"), ("RGB", "tiff"), ("P", "png"), ("RGBA", "png")],
)
def test_a_phones_colours(tmp_path, mode, suffix):
    with Image.open(P3) as photo:
        image, path = photo.convert(mode, palette=Image.Palette.ADAPTIVE), tmp_path / f"photo.{suffix}"
        if mode == "RGBA":
            image.putalpha(100)
        image.save(path, icc_profile=photo.info["icc_profile"], quality=100, lossless=True)
    assert_colour(read_colours(path), SHOWN + (100,) * (mode == "RGBA"))


def test_a_reference_is_converted_and_a_map_is_not():
    assert_colour(read_reference(P3), SHOWN)
    assert_colour(read_map(P3), STORED)


def test_cmyk_has_the_colours_of_its_inks(tmp_path):
    white, black, cyan = (255, 128, 128), (0, 128, 128), (140, 91, 78)  # in Lab: cyan is (55, -37, -50)
    corners = bytes((white + black) * 4 + (cyan + black) * 4)  # a press with no magenta and no yellow
    ramp, identity = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes([0] * 4 + [4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    press = profile(b"prtr", b"CMYK", b"Lab ", b"A2B0", table)
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save(tmp_path / "print.jpg", icc_profile=press)
    assert_colour(read_colours(tmp_path / "print.jpg"), (0, 151, 218))


def test_grey_has_its_profiles_curve(tmp_path):
    linear = profile(b"mntr", b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    Image.new("LA", (8, 8), (128, 9)).save(tmp_path / "grey.png", icc_profile=linear)
    assert_colour(read_colours(tmp_path / "grey.png"), (188, 188, 188, 9))


@pytest.mark.parametrize(
    "attached", [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"damaged"], ids=len
)
def test_srgb_and_a_damaged_profile_change_no_pixel(tmp_path, attached):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "plain.png", icc_profile=attached)
    assert (read_colours(tmp_path / "plain.png") == pixels).all()


@pytest.mark.parametrize(
    ("dtype", "suffix", "values", "expected"),
    [
        ("<u2", "png", [0, 8000, 16000], [0, 31, 62]),
        (">u2", "tiff", [0, 1, 250], [0, 0, 1]),
        ("<i4", "tiff", [0, 8000, 16000], [0, 31, 62]),
        ("<f4", "tiff", [0, 0.2, 1.5], [0, 51, 255]),
    ],
)
def test_deep_grey_keeps_its_brightness(tmp_path, dtype, suffix, values, expected):
    Image.fromarray(np.array([values], dtype)).save(path := tmp_path / f"dark.{suffix}")
    assert read_colours(path)[0, :, 0].tolist() == read_map(path)[0, :, 0].tolist() == expected


def test_a_sketch_that_fills_12_bits_is_on_white_paper():
    assert read_pixels(Image.fromarray(np.array([[0, 4095]], np.uint16)))[0].tolist() == [[0, 255]]
