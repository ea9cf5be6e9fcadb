"""The page's logic, without a browser. `node --test tests/web/state/*.test.mjs` runs most of it directly."""

import io
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from sdfast import web

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="needs node on the PATH")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("state").glob("*.test.mjs")), ids=lambda path: path.name
)
def test_the_state(path):
    run = subprocess.run(["node", "--test", path], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_zip_holds_its_files_byte_for_byte():
    script = f"""
        import {{ zip }} from "{Path(web.__file__).with_name("static").as_uri()}/zip.js";
        const bytes = new Uint8Array(70000).map((_, i) => i);
        const files = new Map([["a.png", new Blob([bytes])], ["b.jpg", new Blob([])]]);
        const archive = await zip(files, new Date(2030, 1, 3, 4, 5, 6));
        process.stdout.write(Buffer.from(await archive.arrayBuffer()));"""
    archive = zipfile.ZipFile(
        io.BytesIO(subprocess.check_output(["node", "--input-type=module", "-e", script]))
    )
    assert {name: archive.read(name) for name in archive.namelist()} == {
        "a.png": bytes(i % 256 for i in range(70000)),
        "b.jpg": b"",
    }
    assert archive.getinfo("a.png").date_time == (2030, 2, 3, 4, 5, 6)
