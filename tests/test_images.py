import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from sdfast import SdfastError
from sdfast.inputs.pictures.images import read_pixels


@pytest.fixture
def drawing(scribble):
    """Neither square nor symmetric, so that any turn shows."""
    return scribble.convert("L").resize((96, 64))


def assert_reads_as(source, drawing, error=0):
    pixels, _ = read_pixels(source)
    assert pixels.shape[:2] == drawing.size[::-1]
    assert abs(np.atleast_3d(pixels) - np.atleast_3d(drawing).astype(int)).mean() <= error


@pytest.mark.parametrize("suffix", ["gif", "avif", "jfif"])
def test_formats_of_the_web(drawing, tmp_path, suffix):
    drawing.save(tmp_path / f"drawing.{suffix}", quality=95)
    assert_reads_as(tmp_path / f"drawing.{suffix}", drawing, error=1)


def test_a_heic_is_turned_once():
    """Written by pillow-heif, since the decoder that we depend on cannot write: 64x96, orientation 6."""
    upright = Image.new("L", (96, 64), 255)
    upright.paste(0, (80, 0, 96, 32))
    assert_reads_as(Path(__file__).with_name("turned.heic"), upright, error=1)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_tiff_is_turned_as_a_png_is(drawing, tmp_path, orientation, compression):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    drawing.save(tmp_path / "turned.png", exif=exif)
    drawing.save(tmp_path / "turned.tiff", exif=exif, compression=compression)
    with Image.open(tmp_path / "turned.png") as turned:
        assert_reads_as(tmp_path / "turned.tiff", ImageOps.exif_transpose(turned))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_grey_pngs_transparent_level(tmp_path, dtype):
    Image.fromarray(np.array([[0, 7, 200]], dtype)).save(tmp_path / "grey.png", transparency=7)
    assert read_pixels(tmp_path / "grey.png")[1].tolist() == [[255, 0, 255]]


def test_an_editors_long_history_is_passed_over(drawing, tmp_path):
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "<step/>" * 300_000, zip=True)
    drawing.save(tmp_path / "edited.png", pnginfo=history)
    assert_reads_as(tmp_path / "edited.png", drawing)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_more(drawing, tmp_path, progressive):
    file, path = io.BytesIO(), tmp_path / "drawing.jpg"
    drawing.save(file, "JPEG", progressive=progressive)
    path.write_bytes(file.getvalue()[:-2])
    assert_reads_as(path, Image.open(file))
    path.write_bytes(file.getvalue()[:-100])
    with pytest.raises(SdfastError, match="truncated"):
        read_pixels(path)


def test_threads_may_share_an_image_that_is_not_decoded_yet(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 600), np.uint8))
    noise.save(tmp_path / "noise.png")
    with ThreadPoolExecutor(8) as threads:
        for _ in range(10):
            with Image.open(tmp_path / "noise.png") as shared:
                list(threads.map(assert_reads_as, [shared] * 8, [noise] * 8))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("size", "limit"),
    [
        *(((side, side), "64 million pixels") for side in (8001, 12000, 50000)),
        *((size, "32,768 pixels a side") for size in ((64_000_000, 1), (3, 32_769))),
    ],
)
def test_too_many_pixels_are_refused_by_the_header_alone(drawing, tmp_path, size, limit):
    drawing.save(tmp_path / "huge.png")
    content = (tmp_path / "huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    (tmp_path / "huge.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(SdfastError, match=limit):
        read_pixels(tmp_path / "huge.png")


def test_a_broken_file_is_named_with_the_cause(scribble, tmp_path):
    scribble.save(tmp_path / "whole.png")
    scribble.save(tmp_path / "other.pcx")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:500])
    (tmp_path / "empty.png").touch()
    (tmp_path / "folder").mkdir()
    causes = {
        "cut.png": "truncated",
        "empty.png": "not a PNG",
        "other.pcx": "not a PNG",
        "no.png": "No such file",
    }
    for name, cause in (causes | {"folder": "directory"}).items():
        with pytest.raises(SdfastError, match=f"{name}.*{cause}"):
            read_pixels(tmp_path / name)
