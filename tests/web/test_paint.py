"""Paint, masks, enlarging and the reference, in Chromium."""

import numpy as np
import pytest
from PIL import Image
from visitor import (
    colour_at,
    decode,
    download,
    draw,
    expect,
    fill,
    generate,
    hand_over,
    ink,
    marked,
    press,
    quick,
    reload,
    square_around,
    until,
)

RED, GREEN, BLUE, CLEAR = (220, 40, 40, 255), (50, 170, 70, 255), (40, 100, 230, 255), (0, 0, 0, 0)
LEFT, RIGHT, CORNER = (0.27, 0.35), (0.73, 0.65), (0.9, 0.1)


def pixel(image, point):
    return image.getpixel((point[0] * image.width, point[1] * image.height))


def paint(page, *points):
    layer = decode(page.evaluate("painting.toDataURL()"))
    return [pixel(layer, point) for point in points]


def dip(page, colour):
    page.locator("#swatches").get_by_label(colour).click()


def test_colour_is_live_under_the_lines_and_is_remembered(page, spy):
    page.uncheck("#live")
    fill(page, seed=1, size=128)
    draw(page, [*square_around(LEFT)[:-1], (0.1, 0.205)])  # left open by 7 pixels
    lines = ink(page)
    page.keyboard.press("g")
    for colour, point in (("red", LEFT), ("blue", CORNER)):
        dip(page, colour)
        draw(page, [point])
    until(page, lambda: paint(page, LEFT, RIGHT, (0.12, 0.5)) == [RED, BLUE, RED])
    page.get_by_role("button", name="Take them out").click()
    expect(page.locator("#prompt")).to_have_value("a glossy shape on a background")
    page.check("#live")
    until(page, lambda: [colour_at(page, point) for point in (LEFT, RIGHT)] == ["red", "blue"])

    page.click("#paint")
    dip(page, "green")
    fill(page, brush=20)
    draw(page, square_around(LEFT, 0.05), lift=False)
    until(page, lambda: colour_at(page, LEFT) == "green")
    page.mouse.up()
    expect(page.locator("#download")).to_be_enabled()
    request = spy.finished[-1].request
    assert pixel(request.image, LEFT) == GREEN and request.denoise == float(page.input_value("#denoise"))

    page.uncheck("#live")
    page.click("#eraser")
    draw(page, (LEFT, (0.02, 0.35)))
    assert paint(page, LEFT) == [CLEAR] and np.array_equal(ink(page), lines)
    page.click("#dropper")
    draw(page, [CORNER])
    expect(reload(page).locator("#colour")).to_have_value("#2864e6")
    assert paint(page, LEFT, (0.27, 0.25), CORNER) == [CLEAR, GREEN, BLUE]
    page.click("#dropper")
    draw(page, [LEFT], on="#picture")
    assert np.argmax(list(bytes.fromhex(page.input_value("#colour")[1:]))) == 1

    page.click("#clear")
    expect(page.locator("#denoise")).to_be_hidden()
    page.locator("#gallery button").first.click()
    page.click("#restore")
    until(page, lambda: paint(page, LEFT, RIGHT) == [GREEN, BLUE])
    shown = spy.finished[-1].images[0]
    fill(page, steps=4)  # as a live frame has
    generate(page)
    assert spy.finished[-1].images[0] == shown


def test_only_a_draft_has_a_coarser_kept_picture_and_an_eraser_clears_it_at_once(page, spy):
    def sent():
        return spy.finished[-1].request.image

    def distance_from_red():
        return np.abs(np.subtract(pixel(sent(), RIGHT)[:3], RED[:3])).max()

    quick(page)
    draw(page, square_around(LEFT))
    generate(page)
    page.click("#keep")
    expect(page.locator("#paint")).to_have_attribute("aria-pressed", "true")
    dip(page, "red")
    fill(page, brush=40)
    page.check("#live")
    draw(page, [RIGHT], lift=False)
    until(page, lambda: sent() and distance_from_red() < 60)
    draft = sent()
    page.mouse.up()
    until(page, lambda: distance_from_red() <= 3 and not np.array_equal(sent(), draft))

    page.click("#eraser")
    draw(page, [RIGHT], lift=False)
    until(page, lambda: pixel(sent(), RIGHT) == CLEAR)


def test_an_upload_becomes_the_paint_as_it_was_turned(page, spy, tmp_path):
    quick(page)
    photo = Image.new("RGBA", (300, 200), RED)
    photo.paste(BLUE, (150, 0, 300, 200))
    photo.save(tmp_path / "photo.png")
    expect(page.locator("#underlay")).to_be_hidden()
    hand_over(page, "drop", tmp_path / "photo.png")
    page.click("#crop")
    page.click("#rotate")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#shape")).to_have_value("512x768")
    page.click("#underlay")
    until(page, lambda: paint(page, (0.95, 0.05), (0.05, 0.95)) == [RED, BLUE])
    generate(page)
    assert np.allclose(pixel(spy.finished[-1].request.image, RIGHT), BLUE[:3], atol=3)
    page.click("#undo")
    assert paint(page, LEFT) == [CLEAR]


def test_a_picture_is_redone_in_part_enlarged_and_painted_on(page, spy, tmp_path):
    quick(page)
    draw(page, square_around((0.5, 0.5), 0.3))
    fill(page, prompt="a red shape on a blue background", size=128)
    generate(page)
    first = spy.finished[-1]
    page.click("#clear")
    fill(page, prompt="words for the next drawing")

    page.click("#gallery button")
    page.click("#start-mask")
    expect(page.locator("#redo-part")).to_be_disabled()
    fill(page, mask_brush=160, part_prompt="a green shape on a blue background")
    draw(page, [(0.1, 0.9)], on="#mask")
    page.keyboard.down("Alt")
    draw(page, [(0.1, 0.9)], on="#mask")
    page.keyboard.up("Alt")
    expect(page.locator("#redo-part")).to_be_disabled()  # all of it is erased
    page.dblclick("#undo-mask")
    draw(page, ((0.4, 0.4), (0.6, 0.4)), on="#mask")
    draw(page, [(0.9, 0.9)], on="#mask")
    page.keyboard.press("Control+z")
    press(reload(page), "#redo-part")
    press(page, "#redo-part")  # another try, from the same picture
    tried, redone = spy.finished[-2:]
    changed = (np.asarray(redone.images[0]) != first.images[0]).any(axis=2)
    assert np.array_equal(redone.request.image, first.images[0]) and redone.control == first.control
    assert tried.images != redone.images and not changed[72:].any() and not changed[:30].any()
    assert [colour_at(page, point) for point in ((0.5, 0.4), (0.5, 0.7))] == ["green", "red"]

    saved = download(page, tmp_path / "redone.png")
    page.press("#part-prompt", "Escape")
    press(page, "#enlarge")
    large = spy.finished[-1]
    assert np.abs(np.asarray(large.images[0].resize((128, 128)), int) - redone.images[0]).mean() < 4
    assert large.images[0].size == (256, 256) and large.request.prompt == first.request.prompt
    assert np.array_equal(large.request.image, redone.images[0]) and marked(large.control, (0.5, 0.2))

    # Each comes again from the history, even without the picture that it was made from.
    page.locator("#gallery button").last.click()
    page.click("#remove")
    reload(page)
    for result, button in ((redone, "#redo-part"), (large, "#enlarge")):
        page.get_by_alt_text(f"Seed {result.request.seed}").last.click()
        page.click("#restore")
        press(page, button)
        assert spy.finished[-1].images == result.images
        page.keyboard.press("Escape")

    page.click("#keep")
    expect(page.locator("#size")).to_have_value("256")
    draw(page, ((0.3, 0.05), (0.7, 0.05)))
    fill(page, size=64)
    generate(page)
    image = spy.finished[-1].request.image
    assert np.abs(np.subtract(pixel(image, (0.5, 0.05)), RED[:3])).max() <= 3
    assert np.abs(np.asarray(image.resize((256, 256)), int) - large.images[0])[32:].mean() < 2
    assert marked(spy.finished[-1].control, (0.5, 0.2))

    # A PNG does not hold what it was made from, so it comes back as the paint.
    page.click("#clear")
    hand_over(page, "drop", saved)
    expect(page.get_by_role("alert")).to_contain_text("now it is the paint itself")
    assert np.argmax(paint(page, (0.5, 0.4))[0][:3]) == 1 and marked(ink(page), (0.5, 0.2))

    Image.new("RGB", (900, 600), "yellow").save(tmp_path / "style.jpg")
    page.select_option("#model", "other")
    hand_over(page, "drop", tmp_path / "style.jpg", to="reference")
    fill(page, reference_strength=1.5)
    generate(reload(page))
    request = spy.finished[-1].request
    assert request.reference_strength == 1.5 and np.allclose(request.reference, (255, 255, 0), atol=3)
    page.click("#remove-reference")
    generate(page)
    assert spy.finished[-1].request.reference is None and spy.finished[-1].images != spy.finished[-2].images


def test_a_soft_mask_a_variation_and_an_extension_under_its_lines(page, spy):
    quick(page)
    draw(page, square_around((0.5, 0.5), 0.3))
    generate(page)
    first = spy.finished[-1]
    page.click("#start-mask")
    fill(page, mask_brush=160, mask_level=0.4, mask_feather=0.03)
    draw(page, ((0.01, 0.5), (0.99, 0.5)), on="#mask")
    press(page, "#redo-part")
    mask = np.asarray(spy.finished[-1].request.mask.convert("RGBA")) / 255
    levels = mask[..., 0] * mask[..., 3]
    assert levels[32] == pytest.approx(0.4, abs=0.02)
    assert 0.05 < levels[22, 32] < 0.35 and not levels[:12].any()

    page.keyboard.press("Escape")
    page.locator("#gallery button").last.click()
    press(page, "#vary")
    varied = spy.finished[-1]
    assert varied.request.seed == first.request.seed and varied.images != first.images

    page.click("#start-extend")
    page.click("#extend-right")
    page.select_option("#extend-share", "0.5")
    press(page, "#extend")
    grown = spy.finished[-1]
    assert grown.images[0].size == (96, 64) and marked(grown.control, (0.467, 0.5))
    assert np.array_equal(np.asarray(grown.images[0])[:, -24:], np.asarray(varied.images[0])[:, -24:])
    page.click("#keep")
    expect(page.locator("#shape")).to_have_value("768x512")
    assert marked(ink(reload(page)), (0.467, 0.5)) and not marked(ink(page), (0.3, 0.5))
