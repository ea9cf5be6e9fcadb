"""Config files as people save and type them."""

import pytest

from sdfast import SdfastError
from sdfast.models import read_catalog

CONFIG = "version = 1\n[models.mine]\nbase = 'C:\\new\\a.safetensors'\nnotice = \"From Zürich\"\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "mine.toml").write_bytes(content)
        return read_catalog(tmp_path / "mine.toml").recipe("mine")

    return read


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode("cp1252"),
        CONFIG.replace("\n", "\r\n").encode("utf-16"),
        f"```toml\n{CONFIG}```\n".encode(),
        CONFIG.replace("1", '"1"').encode(),
    ],
    ids=["windows-1252", "utf-16", "fenced", "quoted-version"],
)
def test_ordinary_variants_read_alike(read, content):
    recipe = read(content)
    assert (recipe.base, recipe.notice) == (r"C:\new\a.safetensors", "From Zürich")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (r'vae = "C:\Users\me\vae.safetensors"', "line 5.*a backslash starts an escape"),
        (r'vae = "models\new.safetensors"', "vae: .*a backslash starts an escape"),
        (r'loras = ["a", "loras\trees.safetensors"]', "loras: .*a backslash starts an escape"),
        ("hint = \u201cblue\u201d", "line 5.*curly quotes"),
        ("hint =\u00a0'blue'", "line 5.*no-break spaces"),
    ],
)
def test_a_trap_of_toml_is_named(read, line, cause):
    with pytest.raises(SdfastError, match=cause):
        read(f"{CONFIG}{line}\n".encode())
