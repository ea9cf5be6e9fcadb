"""Several pages at once, in Chromium."""

from visitor import download, draw, expect, generate, visit

from tools.mini.subjects import COLOURS


def test_three_pages_at_once_each_get_the_picture_that_they_get_alone(context, url, spy, tmp_path):
    # A profile each: the tabs of one profile share six connections to a server.
    pages = [context.browser.new_page(viewport={"width": 800, "height": 600}) for _ in range(3)]
    for i, (page, colour) in enumerate(zip(pages, COLOURS, strict=False)):
        visit(page, url).uncheck("#live")
        page.set_checked("#kernels", i < 2)
        page.locator("#sampler").select_option(("lcm", "ddim", "euler-a")[i], force=True)
        for control, value in {"#prompt": f"a {colour} shape", "#seed": i, "#steps": 2, "#size": 64}.items():
            page.fill(control, str(value))
        draw(page, ((0.1 + 0.1 * i, 0.2), (0.5, 0.8)))
        generate(page)

    def pictures(count):
        for page in pages:
            expect(page.locator("#gallery button")).to_have_count(count)
            yield download(page, tmp_path / "picture.png").read_bytes()

    alone = list(pictures(1))
    spy.gate.clear()
    for page in pages:
        page.click("#generate")
    expect(pages[-1].locator("#progress")).to_contain_text("Waiting for 2 other jobs")
    spy.gate.set()
    assert list(pictures(2)) == alone
    assert len(set(alone)) == 3
