"""The history, its downloads, and the files of the model folder that its pictures need, in Chromium."""

import zipfile

import numpy as np
from PIL import Image
from visitor import ACROSS, download, draw, expect, fill, generate, press, quick, reload

from sdfast.inputs.parameters.png import read_parameters
from sdfast.inputs.parameters.texts import read_texts
from sdfast.resources import resource


def test_pictures_are_starred_set_side_by_side_zipped_and_deleted(page, spy, tmp_path):
    quick(page)
    draw(page, ACROSS)
    fill(page, prompt="a <b>red</b> shape", seed=5, count=3)
    generate(page)
    page.click("#star")
    fields, _ = read_parameters(download(page, tmp_path / "one.jpg", format="jpeg"), with_scribble=True)
    assert Image.open(tmp_path / "one.jpg").format == "JPEG" and fields["prompt"] == "a <b>red</b> shape"
    assert np.array_equal(fields["scribble"].convert("L"), spy.finished[-1].control)

    reload(page).click("#open-history")
    cards = page.locator("#grid figure")
    expect(cards.first).to_contain_text("a <b>red</b> shape")
    page.get_by_label("Star seed 7").click()
    page.click("#only-starred")
    expect(cards).to_contain_text(["seed 5", "seed 7"])
    page.click("#select-all")
    page.click("#side-by-side")
    expect(page.locator("#pair img:visible")).to_have_count(2)

    for format in ("png", "webp"):
        with page.expect_download() as event:
            page.click("#zip")
            page.uncheck("#file-settings")
            page.click(f"#saving [value={format}]")
        with zipfile.ZipFile(event.value.path()) as archive:
            assert archive.namelist() == [f"sdfast-1-7.{format}", f"sdfast-2-5.{format}"]
            picture = Image.open(archive.extract(f"sdfast-2-5.{format}", tmp_path))
        assert picture.format == format.upper() and not read_texts(picture)
        assert np.abs(np.asarray(picture, int) - spy.finished[-1].images[0]).mean() <= 3 * (format != "png")

    page.click("#remove-selected")
    page.click("#only-starred")
    expect(cards).to_have_count(1)
    page.click("#offer")
    expect(cards).to_contain_text(["seed 5", "seed 6", "seed 7"])
    cards.last.get_by_alt_text("Seed 7").click()
    expect(page.locator("#history")).to_be_hidden()
    expect(page.locator("#reuse-seed")).to_have_text("Seed 7")


def test_a_controlnet_and_a_vae_are_picked_and_followed_when_they_move(page, spy, model_folder, tmp_path):
    expect(page.locator("#vae")).to_be_hidden()
    links = {part: model_folder / part / f"my-{part}" for part in ("controlnet", "vae")}
    try:
        for part, link in links.items():
            (link.parent / "moved").mkdir(parents=True)
            link.symlink_to(resource("assets", "mini", part))
        quick(reload(page))
        page.get_by_text("Advanced").click()
        for part in links:
            page.select_option(f"#{part}", f"my-{part}")
        draw(page, ACROSS)
        generate(page)
        _, labels = read_parameters(download(page, tmp_path / "picked.png"))
        assert (labels["ControlNet"], labels["VAE"]) == ("my-controlnet", "my-vae")

        links["vae"] = links["vae"].rename(model_folder / "vae/moved/my-vae")
        links["controlnet"].unlink()
        page.click("#enlarge")
        expect(page.locator("#missing label")).to_contain_text(["In place of my-controlnet"])
        press(page, "#missing [value=go]")
        assert (spy.engine.model.vae_name, spy.engine.model.controlnet_name) == ("my-vae", "mini")
    finally:
        for link in links.values():
            link.unlink(missing_ok=True)
